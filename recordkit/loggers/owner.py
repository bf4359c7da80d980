"""The life of anything that owns a logger: start, flush, shutdown, and the end of the process."""

from __future__ import annotations

import abc
import functools
import inspect
import itertools
import sys
import threading
import uuid
from collections.abc import Iterable
from typing import Any, Self

import recordkit
from recordkit._base import lifecycle, sigterm
from recordkit._base.lifecycle import Outcome
from recordkit._base.worker import Inbox, Job, Worker, run_all
from recordkit.errors import ClosedError, InputError, one_of
from recordkit.loggers import feeders
from recordkit.loggers.any_logger import AnyLogger

# An exception that was being handled when a logger was made is no failure of that logger's run. It
# lists such loggers' tokens in this attribute: a reference to it would keep its frames' tensors
# alive, and its id may be given to a later exception.
_MADE_WHILE_HANDLED = "_recordkit_loggers"


def own_arguments(kind: Any) -> set[str]:
    """The names that a logger class's constructors take."""
    constructors = [vars(each).get("__init__") for each in getattr(kind, "__mro__", ())]
    found = (inspect.signature(each) for each in constructors if inspect.isfunction(each))
    return {name for signature in found for name in signature.parameters}


class ServiceSwitch(abc.ABCMeta):
    """The metaclass that gives every logger ``service_backend=`` and ``close_on_sigterm=``.

    It must be a metaclass, since a user's own ``__init__`` doesn't know the arguments.
    """

    def __call__(
        cls,
        *args: Any,
        service_backend: str | None = None,
        service_backend_options: dict[str, Any] | None = None,
        use_ray_service: bool = False,  # For users of torchrl.record.
        close_on_sigterm: bool = False,
        **kwargs: Any,
    ) -> Any:
        backend = service_backend or ("ray" if use_ray_service else "direct")
        one_of("service_backend", backend, ("direct", "process", "ray"))
        options = dict(service_backend_options or {})
        if backend == "direct":
            if options:
                raise InputError(
                    "service_backend_options needs service_backend='process' or 'ray'."
                )
            if close_on_sigterm:
                sigterm.close_on_sigterm()
            return super().__call__(*args, **kwargs)
        # For users of torchrl.record.
        for theirs, ours in (("context", "mp_context"), ("actor_options", "ray_actor_options")):
            if theirs in options:
                options[ours] = options.pop(theirs)
        service: Any = recordkit.ProcessLogger if backend == "process" else recordkit.RayLogger
        known = service.__init__.__kwdefaults__ or {}
        for option in options:
            one_of("A service option", option, known)
        own = {name: kwargs.pop(name) for name in known.keys() & kwargs.keys() & own_arguments(cls)}
        options |= {"close_on_sigterm": True} if close_on_sigterm else {}
        return service(functools.partial(cls, **own), *args, **options, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        hosted = getattr(instance, "__dict__", {}).get("_hosted_class")
        return super().__instancecheck__(instance) or (
            hosted is not None and issubclass(hosted, cls)
        )


class Owner(AnyLogger):
    """A logger that can be flushed and ended."""

    # How its run has ended, from the moment that it begins to close.
    _outcome: Outcome | None = None

    def __init__(self) -> None:
        self._token = uuid.uuid4().hex
        self._is_closed = False
        self._lock = threading.RLock()
        if (error := sys.exception()) is not None:
            vars(error).setdefault(_MADE_WHILE_HANDLED, []).append(self._token)

    def _sync(self, timeout: float | None) -> None:
        raise NotImplementedError

    def _finish(self, timeout: float | None) -> None:
        raise NotImplementedError

    def _tokens(self) -> Iterable[str]:
        return (self._token,)

    def _check_open(self) -> None:
        if self._is_closed:
            raise ClosedError(f"{self!r} has been shut down. Make a new logger to log more.")

    @property
    def is_alive(self) -> bool:
        """Whether it can still log: it has not been shut down."""
        return not self._is_closed

    def start(self) -> Self:
        """Return the logger, which started when it was made. Raises if it has been shut down."""
        self._check_open()
        return self

    def flush(self, timeout: float | None = None) -> None:
        """Return once everything logged so far is with the backend, or raise what went wrong.

        After ``timeout`` seconds it raises ``TimeoutError``, and the flush goes on by itself.
        """
        if not self._is_closed:
            self._within(timeout, functools.partial(self._sync, timeout))

    def shutdown(self, timeout: float | None = None) -> None:
        """Collect what this process's recorders still hold, flush, and end the run.

        If an exception is on its way, the run is marked as failed. ``timeout`` is as for ``flush``.
        """
        error = sys.exception()
        if self._token in getattr(error, _MADE_WHILE_HANDLED, ()):
            error = None
        self._end(timeout, self._outcome or lifecycle.ending or lifecycle.outcome_of(error))

    def _end(self, timeout: float | None, outcome: Outcome) -> None:
        def end() -> None:
            if self._is_closed:
                return
            # Twice, because closing a recorder may put calls into a client's batch.
            closers = (feeder.close for _ in range(2) for feeder in feeders.of(self._token))
            ends = (self.flush, functools.partial(self._finish_as, outcome, timeout))
            try:
                run_all(itertools.chain(closers, ends))
            finally:
                self._is_closed = True

        try:
            self._within(timeout, end)
        finally:
            lifecycle.unregister(self)

    def _finish_as(self, outcome: Outcome, timeout: float | None) -> None:
        self._outcome = outcome
        self._finish(timeout)

    def _within(self, timeout: float | None, job: Job) -> None:
        if timeout is None:
            job()
            return
        inbox = Inbox()
        worker = Worker("wait", inbox)
        worker.submit(job)
        try:
            worker.wait(timeout)
        except TimeoutError:
            raise self._too_slow(timeout) from None
        inbox.deliver()

    def _too_slow(self, timeout: float) -> Exception:
        return TimeoutError(f"{self!r} has not finished within {timeout:g} s.")

    def close(self, timeout: float | None = None) -> None:
        """The same as ``shutdown(timeout)``."""
        self.shutdown(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def _at_exit(self) -> None:
        self.close()

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
