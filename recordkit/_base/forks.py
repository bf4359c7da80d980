"""The one fork hook. A child has none of its parent's threads, and must leave its files alone."""

from __future__ import annotations

import ctypes
import os
import signal
import threading
from collections.abc import Callable

Hook = Callable[[], object]
_hooks: list[Hook] = []
_forking = threading.local()


def in_child(hook: Hook) -> Hook:
    """Have every forked child call ``hook`` first. It can be used as a decorator."""
    _hooks.append(hook)
    return hook


def abandon(inherited: object) -> None:
    """Make sure that an object inherited through a fork is never finalised.

    Freeing an inherited x264 encoder hangs, and closing an inherited file would write into the
    parent's. A list of survivors is not enough, because the interpreter frees it on exit.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _block_sigterm() -> None:
    """Block SIGTERM during a fork, or a child that gets it at once runs its parent's handler."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _unblock_sigterm() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _start_child() -> None:
    try:
        for hook in _hooks:
            hook()
    finally:
        _unblock_sigterm()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_block_sigterm, after_in_parent=_unblock_sigterm, after_in_child=_start_child
    )
