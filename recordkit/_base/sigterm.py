"""Finishes the files on SIGTERM, and then lets the signal end the process.

Python runs a handler only when the main thread returns from native code, so there are three ways
to the end. Usually the main thread closes everything. If it hangs, another thread does. And if it
hangs while holding the GIL, so that no Python can run, a watchdog shell kills the process.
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
_CALLERS_OF_USER_CODE = tuple(
    _PACKAGE + name.replace("/", os.sep)
    for name in ("envs/", "replay/", "cli/", "analysis/evaluation")
)
# The watchdog's input gets a line at the signal, and ends with the process. The watchdog answers
# with a line, which wakes a thread, and kills process $1 unless that ends within $2 seconds.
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
    """Apply a user's ``close_on_sigterm``, which holds for the whole process."""
    global _is_wanted
    if is_wanted is not None:
        _is_wanted = is_wanted
    if not _is_wanted and threading.current_thread() is threading.main_thread():
        _remove()


def handle(close: Callable[[], object]) -> None:
    """Have SIGTERM call ``close``, unless the program has a handler of its own or ignores it.

    Call this now and then, since a program that drops its handler puts the default back.
    """
    global _handler
    if _is_wanted and _has_no_handler() and threading.current_thread() is threading.main_thread():
        if _handler is None:
            _handler = _Handler()
            _handler.prepare(close)
        _handler.install()


def _has_no_handler() -> bool:
    """Whether no Python or C code handles SIGTERM. pygame's SDL only swallows it, so is ignored."""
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
    """The SIGTERM handler. The signal is sent again until it lands outside recordkit's code.

    The handler is the number 0, so ``signal`` reports it as ``SIG_DFL``. A program that checks for
    an earlier handler, to call it or to leave it in place, then behaves as without recordkit.
    """

    def prepare(self, close: Callable[[], object]) -> None:
        self._close = close
        self._closing_lock, self._supervisor_lock = threading.Lock(), threading.Lock()
        self._main_has_stopped = False
        self._pipe: int | None = None
        if os.name == "posix":
            with suppress(OSError, RuntimeError):  # There may be no shell, or no more threads.
                self._start_watchdog()

    def _start_watchdog(self) -> None:
        (shell_input, pipe), (alarm, shell_output) = os.pipe(), os.pipe()
        try:
            command = ["/bin/sh", "-c", _WATCHDOG, "recordkit-sigterm"]
            command += [str(os.getpid()), f"{GRACE_SECONDS + 2:.0f}"]
            subprocess.run(
                command,
                stdin=shell_input,
                stdout=shell_output,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )
        finally:
            os.close(shell_input)
            os.close(shell_output)
        threading.Thread(target=self._listen, args=(alarm,), name="sigterm", daemon=True).start()
        self._pipe = pipe

    def install(self) -> None:
        """Set the handler. ``faulthandler`` alerts the watchdog, as it needs no GIL to write."""
        if self._pipe is not None:
            faulthandler.unregister(signal.SIGTERM)
        _signal.signal(signal.SIGTERM, self)  # signal.signal would make a plain 0 of it.
        if self._pipe is not None:
            faulthandler.register(signal.SIGTERM, self._pipe, all_threads=False, chain=True)

    def remove(self) -> None:
        """Dismiss the watchdog, and restore the default unless the program has set a handler."""
        current = signal.getsignal(signal.SIGTERM)
        if self._pipe is not None:
            faulthandler.unregister(signal.SIGTERM)
            os.close(self._pipe)
        if current is not None:
            signal.signal(signal.SIGTERM, current)

    def _listen(self, alarm: int) -> None:
        with open(alarm, "rb", buffering=0) as pipe:
            if pipe.read(1):
                self._supervise_closing()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not self._supervisor_lock.locked():
            threading.Thread(target=self._supervise_closing, daemon=True).start()
        if not (self._main_has_stopped or _is_within_recordkit(frame)):
            self._main_has_stopped = True
            self._close_and_end()

    def _supervise_closing(self) -> None:
        if not self._supervisor_lock.acquire(blocking=False):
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
        """Close everything and die. A main thread that comes second waits, and takes no step."""
        with self._closing_lock:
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
        if path.startswith(_PACKAGE) and not path.startswith(_CALLERS_OF_USER_CODE):
            return True
        frame = frame.f_back
    return False


def _end_by_signal() -> None:
    """Die of SIGTERM, from any thread. ``signal.signal`` would work on the main thread only."""
    ctypes.pythonapi.PyOS_setsig(int(signal.SIGTERM), ctypes.c_void_p(int(signal.SIG_DFL)))
    signal.raise_signal(signal.SIGTERM)
    os._exit(128 + signal.SIGTERM)  # A container's first process outlives its own signal.
