"""Finishes the files on SIGTERM, and then lets the signal end the process.

Python runs a handler only when the main thread returns from native code, so there are three ways
to the end. Usually the main thread closes everything. If it hangs, another thread does. And if it
hangs while holding the GIL, so that no Python can run, a shell that has been waiting kills it.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import ctypes
import faulthandler
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

from recordkit._base import forks

# Slurm and Kubernetes send SIGKILL 30 seconds after SIGTERM.
GRACE_SECONDS = 25.0
# How long the main thread has to begin closing, before it is taken to hang.
HANG_SECONDS = 3.0
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# The user's env and policy run within these, with no lock held and no row half written.
_CALLERS = tuple(
    _PACKAGE + name.replace("/", os.sep)
    for name in ("envs/", "replay/", "cli/", "analysis/evaluation", "analysis/workers")
)
# Its input gets a line at the signal, and ends with the process. It passes that line on.
_WATCHDOG = """
trap '' TERM INT HUP
exec 3<&0
(
    read -r line || exit
    echo
    (sleep "$2"; kill -KILL "$1") >/dev/null &
    cat >/dev/null
    kill -KILL $!
) <&3 &
"""

_is_wanted = True
_handler: _Handler | None = None


def choose(is_wanted: bool | None) -> None:
    """A user's ``close_on_sigterm``, which holds for the whole process."""
    global _is_wanted
    if is_wanted is not None:
        _is_wanted = is_wanted
    if not _is_wanted and threading.current_thread() is threading.main_thread():
        _remove()


def handle(close: Callable[[], object]) -> None:
    """Have SIGTERM call ``close``, unless the program has a handler of its own or ignores it.

    Call it now and then, since a program that drops its handler puts the default back.
    """
    global _handler
    if _is_wanted and _is_free() and threading.current_thread() is threading.main_thread():
        if _handler is None:
            _handler = _Handler()
            _handler.prepare(close)
        _handler.install()


def _is_free() -> bool:
    """Python doesn't know of a native library's handler. That of pygame's SDL only swallows it."""
    current = _signal.getsignal(signal.SIGTERM)
    if current is _handler or current != signal.SIG_DFL:
        return False
    return "pygame" in sys.modules or not ctypes.pythonapi.PyOS_getsig(int(signal.SIGTERM))


@forks.in_child
def _remove() -> None:
    global _handler
    if (handler := _handler) is not None:
        _handler = None
        handler.remove()


class _Handler(int):
    """The handler. A signal that lands in recordkit's code is sent again until it is out.

    It is the number 0, so the ``signal`` module reports it as ``SIG_DFL``. A program that looks
    at the handler before its own, to call it or to leave it be, then does as without recordkit.
    """

    def prepare(self, close: Callable[[], object]) -> None:
        self._close = close
        self._closing, self._is_signalled = threading.Lock(), threading.Lock()
        self._main_has_stopped = False
        self._pipe: int | None = None
        if os.name == "posix":
            with suppress(OSError, RuntimeError):  # There may be no shell, or no more threads.
                self._start_watchdog()

    def _start_watchdog(self) -> None:
        (its_input, pipe), (alarm, its_output) = os.pipe(), os.pipe()
        try:
            command = ["/bin/sh", "-c", _WATCHDOG, "recordkit-sigterm"]
            command += [str(os.getpid()), f"{GRACE_SECONDS + 2:.0f}"]
            subprocess.run(
                command,
                stdin=its_input,
                stdout=its_output,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )
        finally:
            os.close(its_input)
            os.close(its_output)
        threading.Thread(target=self._listen, args=(alarm,), name="sigterm", daemon=True).start()
        self._pipe = pipe

    def install(self) -> None:
        """``faulthandler`` writes at the very signal, and needs neither the GIL nor Python."""
        if self._pipe is not None:
            faulthandler.unregister(signal.SIGTERM)
        _signal.signal(signal.SIGTERM, self)  # signal.signal would make a plain 0 of it.
        if self._pipe is not None:
            faulthandler.register(signal.SIGTERM, self._pipe, all_threads=False, chain=True)

    def remove(self) -> None:
        """A handler that the program has set since stays."""
        current = signal.getsignal(signal.SIGTERM)
        if self._pipe is not None:
            faulthandler.unregister(signal.SIGTERM)
            os.close(self._pipe)
        if current is not None:
            signal.signal(signal.SIGTERM, current)

    def _listen(self, alarm: int) -> None:
        with open(alarm, "rb", buffering=0) as pipe:
            if pipe.read(1):
                self._see_to_the_end()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not self._is_signalled.locked():
            threading.Thread(target=self._see_to_the_end, daemon=True).start()
        if not (self._main_has_stopped or _is_within_recordkit(frame)):
            self._main_has_stopped = True
            self._close_and_end()

    def _see_to_the_end(self) -> None:
        if not self._is_signalled.acquire(blocking=False):
            return
        started = time.monotonic()
        stand_in = threading.Thread(target=self._close_and_end, daemon=True)
        while (waited := time.monotonic() - started) < GRACE_SECONDS:
            time.sleep(0.002 if waited < 1 else 0.05)
            if not self._main_has_stopped:
                _signal_main_thread()
            if waited > HANG_SECONDS and not self._main_has_stopped and stand_in.ident is None:
                stand_in.start()
        late = f"recordkit: the files were not finished {GRACE_SECONDS:g} s after SIGTERM.\n"
        os.write(2, late.encode())
        _end_by_signal()

    def _close_and_end(self) -> None:
        """A main thread that comes second waits here, so that it takes no further step."""
        with self._closing:
            try:
                self._close()
                sys.stderr.flush()
            finally:
                _end_by_signal()


def _signal_main_thread() -> None:
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGTERM)
    else:  # Only a signal to that very thread ends a wait in it.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _is_within_recordkit(frame: FrameType | None) -> bool:
    while frame is not None:
        path = frame.f_code.co_filename
        if path.startswith(_PACKAGE) and not path.startswith(_CALLERS):
            return True
        frame = frame.f_back
    return False


def _end_by_signal() -> None:
    """Any thread may call it, which ``signal.signal`` would not allow."""
    ctypes.pythonapi.PyOS_setsig(int(signal.SIGTERM), ctypes.c_void_p(int(signal.SIG_DFL)))
    signal.raise_signal(signal.SIGTERM)
    os._exit(128 + signal.SIGTERM)  # A container's first process outlives its own signal.
