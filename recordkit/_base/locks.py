"""Locks on files, which the system frees when their process dies."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from recordkit._base import lifecycle

_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


class Lock:
    """A lock on a file, between processes. On a file system without locks it is always free."""

    def __init__(self, path: Path) -> None:
        from filelock import FileLock

        self._lock = FileLock(path, thread_local=False)
        self._pid = os.getpid()
        _locks.add(self)

    def take(self, *, wait: bool = False) -> bool:
        from filelock import Timeout

        try:
            self._lock.acquire(timeout=-1 if wait else 0, poll_interval=0.005)
        except Timeout:
            return False
        except NotImplementedError:
            pass
        return True

    def release(self, *, remove: bool = False) -> None:
        if self._pid == os.getpid():
            with suppress(OSError):  # Its folder may have been deleted.
                self._lock.release()
                if remove:
                    os.unlink(self._lock.lock_file)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    lock = Lock(path)
    try:
        lock.take(wait=True)
        yield
        lock.release()
    finally:  # Also after a Ctrl-C within that release, whose traceback would keep the lock alive.
        lock.release()


def is_held(path: Path) -> bool:
    """Asking takes the lock for a moment, so those who ask must take turns."""
    lock = Lock(path)
    if path.exists() and not lock.take():
        return True
    lock.release()
    return False


def _abandon_all() -> None:
    """Freeing an inherited lock would release the parent's."""
    for lock in list(_locks):
        lifecycle.abandon(lock)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_all)
