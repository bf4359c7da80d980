"""Says so when a recorder ends without having seen a step, as when a wrapper has gone round it."""

from __future__ import annotations

import os
import sys
import traceback
import weakref

from recordkit.errors import warn

_MESSAGE = (
    "A recorder is closing that has seen no step in this process. Step the env that has the "
    "recorder. If a wrapper goes round it, record outside that wrapper."
)
# These make an env only to read its spaces, and then close it.
_FACTORIES = tuple(
    os.path.join(*parts)
    for parts in (
        ("gymnasium", "vector", "async_vector_env.py"),
        ("tianshou", "env", "worker", "subproc.py"),
        ("torchrl", "envs", "env_creator.py"),
        ("torchrl", "envs", "batched_envs.py"),
        ("torchrl", "collectors", ""),
    )
)


class UnusedWarning:
    """The warning that a recorder has seen no step. It is given once, unless it is called off.

    A recorder that is copied, as to a worker, is a template for others and need not step itself.
    """

    def __init__(self) -> None:
        # A finalizer cannot refer to this object, so they share a list.
        self._pending = [] if _is_in_factory() else [_MESSAGE]
        self._finalizer: object = None

    def call_off(self) -> None:
        self._pending.clear()

    def give(self) -> None:
        if self._pending and not _is_in_factory():
            _give(self._pending)

    def give_when_dropped(self) -> None:
        """Warn when the recorder is collected, or at exit, if nobody has closed it."""
        self._finalizer = self._finalizer or weakref.finalize(self, _give, self._pending)

    def __reduce__(self) -> tuple[object, ...]:
        self.call_off()
        return UnusedWarning, (), {"_pending": []}


def _is_in_factory() -> bool:
    paths = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    return any(factory in path for path in paths for factory in _FACTORIES)


def _give(pending: list[str]) -> None:
    has_failed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    if pending and not has_failed:
        warn(pending.pop())
