"""The life of anything that owns a logger: start, flush, shutdown, and the end of the process."""

from __future__ import annotations

import abc
import functools
import itertools
import threading
import uuid
from collections.abc import Callable, Iterable
from typing import Any, Self

from recordkit._util import lifecycle
from recordkit._util.public import public
from recordkit.errors import ClosedError, InputError, one_of
from recordkit.loggers import access
from recordkit.loggers.prefix import with_prefix


def run_all(jobs: Iterable[Callable[[], object]]) -> None:
    """Run every job even if some fail, and then raise the first error."""
    errors = []
    for job in jobs:
        try:
            job()
        except Exception as error:
            errors.append(error)
    for other in errors[1:]:
        errors[0].add_note(f"Also failed: {other!r}")
    if errors:
        raise errors[0]


class ServiceSwitch(abc.ABCMeta):
    """Gives every logger class ``service_backend=``.

    It must be a metaclass, since a user's own ``__init__`` doesn't know the argument.
    """

    def __call__(
        cls,
        *args: Any,
        service_backend: str | None = None,
        service_backend_options: dict[str, Any] | None = None,
        use_ray_service: bool = False,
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
            return super().__call__(*args, **kwargs)
        for theirs, ours in (("context", "mp_context"), ("actor_options", "ray_actor_options")):
            if theirs in options:
                options[ours] = options.pop(theirs)
        service = public("ProcessLogger" if backend == "process" else "RayLogger")
        known = service.__init__.__kwdefaults__ or {}
        for option in options:
            one_of("A service option", option, known)
        return service(cls, *args, **options, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        hosted = getattr(instance, "__dict__", {}).get("_hosted_class")
        return super().__instancecheck__(instance) or (
            hosted is not None and issubclass(hosted, cls)
        )


class Owner(access.Endpoint):
    def __init__(self) -> None:
        self._token = uuid.uuid4().hex
        self._is_closed = False
        self._lock = threading.RLock()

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
        return not self._is_closed

    def start(self) -> Self:
        self._check_open()
        return self

    def with_prefix(self, prefix: str) -> Any:
        """A view that logs ``name`` as ``prefix/name``."""
        return with_prefix(self, prefix)

    def flush(self, timeout: float | None = None) -> None:
        """Return once everything logged so far is with the backend, or raise what went wrong."""
        if not self._is_closed:
            self._sync(timeout)

    def shutdown(self, timeout: float | None = None) -> None:
        """Collect what this process's recorders still hold, flush, and end the run."""
        if self._is_closed:
            return
        # Twice, because closing a recorder may put calls into a client's batch.
        closers = (feeder.close for _ in range(2) for feeder in access.feeders(self._token))
        try:
            ends = (functools.partial(end, timeout) for end in (self.flush, self._finish))
            run_all(itertools.chain(closers, ends))
        finally:
            self._is_closed = True
            lifecycle.unregister(self)

    def close(self, timeout: float | None = None) -> None:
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
