"""What process and Ray services share on the owner's side."""

from __future__ import annotations

import inspect
import multiprocessing
import multiprocessing.util
from collections.abc import Mapping
from functools import partial
from typing import Any

import cloudpickle

from recordkit._base import jobs, lifecycle, sigterm
from recordkit._base.worker import run_all
from recordkit.errors import ClosedError, InputError, whole_number
from recordkit.loggers.any_logger import AnyLogger, feeders_of
from recordkit.loggers.service.client import Batcher, Channel, Client, Connection
from recordkit.loggers.service.wire import too_slow
from recordkit.loggers.setup import Runs

# One float object, so that `is` tells the default from a timeout=60.0 that the user gave.
DEFAULT_TIMEOUT = float(60)


def own_arguments(cls: object) -> set[str]:
    """The names that a logger class's constructors take."""
    inits = [vars(base).get("__init__") for base in getattr(cls, "__mro__", ())]
    signatures = map(inspect.signature, filter(inspect.isfunction, inits))
    return {name for signature in signatures for name in signature.parameters}


class ServiceOwner(Client):
    """A client that can also flush and end the service.

    A pickled or forked copy is only a client.
    """

    def __init__(
        self,
        logger_cls: type,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        timeout: float,
        max_queue_size: int,
        close_on_sigterm: bool | None,
    ) -> None:
        AnyLogger.__init__(self)
        if not callable(logger_cls):
            raise InputError(f"Pass the logger's class, then its arguments; got {logger_cls!r}.")
        if timeout is not DEFAULT_TIMEOUT and "timeout" in own_arguments(logger_cls):
            kwargs, timeout = kwargs | {"timeout": timeout}, DEFAULT_TIMEOUT
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise InputError(f"timeout must be a positive number of seconds, got {timeout!r}.")
        hosted = getattr(logger_cls, "func", logger_cls)
        self._hosted_class = hosted if isinstance(hosted, type) else object
        self._runs: Runs = []
        sigterm.choose(close_on_sigterm)
        self._timeout = timeout
        self._max_queue_size = whole_number("max_queue_size", max_queue_size)
        self._is_copy = False
        try:
            self._recipe = cloudpickle.dumps((logger_cls, args, kwargs))
        except Exception as error:
            raise InputError(
                f"The logger's class and arguments must be picklable: {error}"
            ) from error
        # These tell the service its rank, since it is outside the process group.
        self._rank_variables = jobs.variables()

    def _create(self, channel: Channel, timeout: float) -> None:
        connection = Connection(channel, self._token, self._timeout, self._max_queue_size)
        profile = connection.call("create", self._recipe, self._runs, timeout=timeout)
        Client.__init__(self, connection, profile)
        self._runs = profile.runs
        lifecycle.register(self, lifecycle.Stage.LOGGER)

    def _stop(self) -> None:
        raise NotImplementedError

    def _class_names(self) -> list[str]:
        return [cls.__name__ for cls in self._hosted_class.__mro__]

    def client(self, *, wait: bool = True) -> Client:
        """A picklable handle for recorders and workers.

        With ``wait=False`` its calls are batched.
        """
        self._check_open()
        return Client(self._connection, self._profile, wait)

    def _check_owner(self) -> None:
        if self._is_copy:
            raise ClosedError("Only the process that made this logger can flush or end it.")

    def _sync(self, timeout: float | None) -> None:
        self._check_owner()
        batchers = [feeder for feeder in feeders_of(self._token) if isinstance(feeder, Batcher)]
        flush = partial(self._connection.call, "flush", timeout=timeout)
        run_all([*(batcher.commit for batcher in batchers), flush])

    def _too_slow(self, timeout: float) -> Exception:
        return too_slow(timeout)

    def shutdown(self, timeout: float | None = None) -> None:
        if not self._is_copy:
            AnyLogger.shutdown(self, timeout)

    def _finish(self, timeout: float | None) -> None:
        try:
            self._connection.call("shutdown", self._outcome, timeout=timeout)
        finally:
            self._stop()

    def state_dict(self) -> Any:
        """Flush, and return the hosted logger's ``state_dict()``, for a checkpoint."""
        self.flush()
        return self._connection.call("state_dict")

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Give a checkpoint's ``state_dict`` to the hosted logger."""
        self._connection.call("load_state_dict", dict(state_dict))

    def _at_exit(self) -> None:
        if not multiprocessing.active_children():
            self.close()
            return
        # Workers that are still up deliver when they end, which multiprocessing waits for before it
        # runs finalizers of negative priority.
        self._outcome = lifecycle.ending
        multiprocessing.util.Finalize(None, self.close, exitpriority=-100)
        self.flush()

    def _after_fork(self) -> None:
        self._is_copy = True

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._hosted_class.__name__})"
