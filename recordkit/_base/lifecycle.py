"""Closes recorders and loggers when the process ends, and disowns them in a forked child."""

from __future__ import annotations

import atexit
import contextlib
import enum
import functools
import multiprocessing.util
import os
import sys
import threading
import traceback
from typing import Literal, NoReturn, Protocol

from recordkit._base import forks, sigterm

Outcome = Literal["finished", "failed", "killed"]
PATIENCE_SECONDS = 3.0
# What a program's own handler exits with, after Ctrl-C and after SIGTERM.
_CODES_OF_SIGNALS = (130, 143)


class Stage(enum.IntEnum):
    """The order of closing: whatever feeds a logger goes before it."""

    RECORDER = 0
    CLIENT = 1
    LOGGER = 2


class Resource(Protocol):
    """Something to close at exit and to disown after a fork, such as a recorder or a logger."""

    def _at_exit(self) -> None: ...

    def _after_fork(self) -> None: ...


_open: dict[int, tuple[Stage, Resource]] = {}
_closing_lock = threading.RLock()
_finalizer_pid: int | None = None
# How the process is ending, once it is.
ending: Outcome | None = None
_uncaught_exit: SystemExit | None = None


def outcome_of(error: BaseException | None) -> Outcome:
    error = error or _uncaught_exit
    code = error.code if isinstance(error, SystemExit) else 1
    if isinstance(error, KeyboardInterrupt) or code in _CODES_OF_SIGNALS or _has_lost_parent():
        return "killed"
    return "finished" if error is None or not code or type(error) is GeneratorExit else "failed"


def _has_lost_parent() -> bool:
    """Whether this worker's main process is dead, which ends it quietly or with a broken pipe."""
    parent = multiprocessing.parent_process()
    return parent is not None and not parent.is_alive()


class _ExitWitness:
    """An attribute of a ``SystemExit``. If it is freed with no frame left, the exit is uncaught."""

    def __init__(self, code: object) -> None:
        self._code = code

    def __del__(self) -> None:
        global _uncaught_exit
        if sys._getframe().f_back is None and threading.current_thread() is threading.main_thread():
            _uncaught_exit = SystemExit(self._code)


def _watch_exit_codes() -> None:
    """Wrap ``sys.exit``: Hydra and others report errors by its code, which exit hooks can't see."""
    real_exit = sys.exit

    @functools.wraps(real_exit)
    def watched_exit(status: str | int | None = None, /) -> NoReturn:
        try:
            real_exit(status)
        except SystemExit as error:
            vars(error)["_recordkit_witness"] = _ExitWitness(error.code)
            raise

    sys.exit = watched_exit


def register(resource: Resource, stage: Stage) -> None:
    """Keep ``resource`` alive until it is unregistered, and close it at exit."""
    global _finalizer_pid
    _open[id(resource)] = (stage, resource)
    watch_sigterm()
    if _finalizer_pid is None:
        _watch_exit_codes()
    # Exit hooks run newest first, and this one must precede those of the SDKs that it feeds.
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    if _finalizer_pid != os.getpid():
        # A forked multiprocessing worker skips atexit, but runs these.
        _finalizer_pid = os.getpid()
        multiprocessing.util.Finalize(None, _at_worker_exit, exitpriority=100)


def watch_sigterm() -> None:
    sigterm.handle(functools.partial(close_all, "killed"))


def is_registered(resource: Resource) -> bool:
    return id(resource) in _open


def unregister(resource: Resource) -> None:
    _open.pop(id(resource), None)


def close_all(outcome: Outcome = "finished") -> None:
    """Close everything. A failure is printed, so that the user's own exit code stands."""
    global ending
    with _closing_lock:  # SIGTERM may come while the process is ending already.
        while _open:
            # The earliest stage goes first, and within a stage the newest resource.
            _, resource = min(reversed(list(_open.values())), key=lambda entry: entry[0])
            unregister(resource)
            reminder = threading.Timer(PATIENCE_SECONDS, _say_what_waits, [resource])
            reminder.daemon = True
            with contextlib.suppress(RuntimeError):  # Python 3.12 starts no threads while it exits.
                reminder.start()
            try:
                ending = outcome
                resource._at_exit()
            except OSError as error:
                notes = "".join(f" {note}" for note in getattr(error, "__notes__", ()))
                print(f"recordkit, while closing at exit: {error}{notes}", file=sys.stderr)
            except Exception:
                print("recordkit: an error occurred while closing at exit:", file=sys.stderr)
                traceback.print_exc()
            finally:
                ending = None
                reminder.cancel()


def _say_what_waits(resource: Resource) -> None:
    logger = getattr(resource, "logger", resource)
    what = "a recorder" if logger is None else repr(logger)
    print(f"recordkit: waiting for {what} to finish. Ctrl-C gives up.", file=sys.stderr, flush=True)


def _at_worker_exit() -> None:
    close_all(outcome_of(sys.exception()))


def _at_exit() -> None:
    is_interactive = hasattr(sys, "ps1")  # There, the last error did not end the process.
    close_all(outcome_of(None if is_interactive else getattr(sys, "last_value", None)))
    if getattr(sys, "last_type", None) is KeyboardInterrupt and not is_interactive:
        # Python forgets an unhandled Ctrl-C when it next evaluates a string, as many imports do,
        # and would exit with 1 instead of by the signal. Evaluating this one reminds it.
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


@forks.in_child
def _disown_all() -> None:
    global _closing_lock
    inherited, _closing_lock = list(_open.values()), threading.RLock()
    _open.clear()
    for _, resource in inherited:
        resource._after_fork()
