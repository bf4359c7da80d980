"""A logger in a Ray actor, for clients on any node."""

from __future__ import annotations

import sys
import threading
from typing import Any

from recordkit._base import forks
from recordkit.errors import ServiceError, require
from recordkit.loggers.service.client import DEFAULT_TIMEOUT, ServiceOwner
from recordkit.loggers.service.host import Host, error_reply
from recordkit.loggers.service.wire import Address, Server, SocketChannel, too_slow

_NAMESPACE = "recordkit"
# Whether this process was forked from one that had joined Ray, and so cannot use Ray itself.
_was_forked = False


@forks.in_child
def _after_fork() -> None:
    global _was_forked
    _was_forked = _was_forked or _is_connected()


def _is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


class RayChannel:
    """A client's channel to the actor, found by name: a handle cannot be unpickled outside Ray.

    A process that is not part of Ray, such as a ParallelEnv worker, goes through the owner's relay
    if that is on this machine, and otherwise joins the cluster.
    """

    shares_disk = False

    def __init__(self, name: str, cluster: str, relay: Address) -> None:
        self._name, self._cluster = name, cluster
        self._relay = SocketChannel(relay)
        self._actor: Any = None

    def __reduce__(self) -> tuple[object, ...]:
        return RayChannel, (self._name, self._cluster, self._relay.address)

    def exchange(self, request: bytes, timeout: float) -> bytes:
        if _was_forked or (not _is_connected() and self._relay.address.is_from_here):
            return self._relay.exchange(request, timeout)
        return self.ask_actor(request, timeout)

    def ask_actor(self, request: bytes, timeout: float) -> bytes:
        ray = require("ray", "ray")
        try:
            if not ray.is_initialized():
                ray.init(address=self._cluster, log_to_driver=False)
            self._actor = self._actor or ray.get_actor(self._name, _NAMESPACE)
            return bytes(ray.get(self._actor.handle.remote(request), timeout=timeout))
        except ray.exceptions.GetTimeoutError:
            raise too_slow(timeout) from None
        except (ray.exceptions.RayError, ValueError, ConnectionError) as error:
            raise ServiceError(
                "The logger's Ray actor is gone: it was shut down or killed."
            ) from error


class RayLogger(ServiceOwner):
    """A logger that runs in a Ray actor, for clients on any node. They need not share its disk.

    Args:
        logger_cls: the logger's class, or a function that makes it.
        args, kwargs: its arguments, which must be picklable.
        ray_actor_options: options for ``ray.remote``, such as the node to run on.
        ray_init_config: arguments for ``ray.init``, if Ray is not running yet.
        max_queue_size: the most calls that a ``client(wait=False)`` holds before it waits.
        startup_timeout: seconds for the logger to be made.
        timeout: the deadline of each call, in seconds. A logger that has this argument gets it.
        close_on_sigterm: False leaves SIGTERM alone. By default every file is finished first.
    """

    service_backend = "ray"

    def __init__(
        self,
        logger_cls: type,
        *args: object,
        ray_actor_options: dict[str, Any] | None = None,
        ray_init_config: dict[str, Any] | None = None,
        max_queue_size: int = 1000,
        startup_timeout: float = 60.0,
        timeout: float = DEFAULT_TIMEOUT,
        close_on_sigterm: bool | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__(logger_cls, args, kwargs, timeout, max_queue_size, close_on_sigterm)
        ray = self._ray = require("ray", "ray")
        if not ray.is_initialized():
            ray.init(**ray_init_config or {})
        # It mostly waits, and must not take a core that a collector needs.
        options = {
            "num_cpus": 0,
            **(ray_actor_options or {}),
            "name": self._token,
            "namespace": _NAMESPACE,
        }
        self._actor = ray.remote(Host).options(**options).remote()
        self._address, self._stopped = Address.create(), threading.Event()
        channel = RayChannel(self._token, ray.get_runtime_context().gcs_address, self._address)

        def relay(request: bytes) -> bytes:
            try:
                return channel.ask_actor(request, self._timeout)
            except ServiceError as error:
                return error_reply(error)

        serve, is_over = Server(self._address).serve, self._stopped.is_set
        self._relay = threading.Thread(target=serve, args=(relay, is_over), daemon=True)
        self._relay.start()
        try:
            self._create(channel, startup_timeout)
        except BaseException:
            self._stop()
            raise

    @property
    def ray(self) -> Any:
        """The ``ray`` module."""
        return self._ray

    def _stop(self) -> None:
        self._stopped.set()
        self._relay.join()
        self._address.remove()
        if self._ray.is_initialized():
            self._ray.kill(self._actor)
