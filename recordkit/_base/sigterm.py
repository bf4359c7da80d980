"""Finishes the files on SIGTERM, and then lets the signal end the process."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from types import FrameType

from recordkit._base import lifecycle
from recordkit.errors import warn

# Slurm and Kubernetes send SIGKILL 30 seconds after SIGTERM.
GRACE_SECONDS = 25.0
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# The env's own step runs within these, with no lock held and no row half written.
_ADAPTERS = os.path.join(_PACKAGE, "envs", "")


def close_on_sigterm() -> None:
    """Install the handler, unless the program has one of its own or ignores the signal."""
    if signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        return
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, _Handler())
    else:
        warn("close_on_sigterm has no effect here: only the main thread can handle a signal.")


class _Handler:
    """The SIGTERM handler, which closes everything and then ends the process.

    A signal that lands within recordkit's own code is sent again until it lands outside.
    """

    def __init__(self) -> None:
        self._deadline: float | None = None
        self._is_closing = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if id(signal.getsignal(signal.SIGTERM)) != id(self):
            return  # The program has since set a handler of its own, which calls the one before.
        if self._deadline is None:
            self._deadline = time.monotonic() + GRACE_SECONDS
            threading.Thread(target=self._repeat, args=(self._deadline,), daemon=True).start()
        if time.monotonic() >= self._deadline:
            late = f"recordkit: the files were not finished {GRACE_SECONDS:g} s after SIGTERM.\n"
            os.write(2, late.encode())
            _end_by_signal()
        elif not (self._is_closing or _is_within_recordkit(frame)):
            self._is_closing = True
            try:
                lifecycle.close_all("killed")
                sys.stderr.flush()
            finally:
                _end_by_signal()

    def _repeat(self, deadline: float) -> None:
        while True:
            time.sleep(0.002)
            if not self._is_closing or time.monotonic() >= deadline:
                _signal_main_thread()


def _signal_main_thread() -> None:
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGTERM)
    else:  # Only a signal to that very thread ends a wait in it.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _is_within_recordkit(frame: FrameType | None) -> bool:
    while frame is not None:
        path = frame.f_code.co_filename
        if path.startswith(_PACKAGE) and not path.startswith(_ADAPTERS):
            return True
        frame = frame.f_back
    return False


def _end_by_signal() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)
    os._exit(128 + signal.SIGTERM)  # A container's first process outlives its own signal.
