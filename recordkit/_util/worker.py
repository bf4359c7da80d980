"""The one background worker: ordered jobs, a byte bound, a barrier, and the first error kept."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable

from recordkit._util import lifecycle
from recordkit.errors import warn

Job = Callable[[], object]
_IDLE_SECONDS = 2.0
_MAX_NOTES = 20


class Inbox:
    """Carries errors and warnings from background threads to the caller's thread."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.has_news = False
        self._error: BaseException | None = None
        self._warnings: deque[str] = deque()
        self._said: set[str] = set()

    def fail(self, error: BaseException) -> None:
        first = self._error
        if first is None:
            self._error = error
        elif len(getattr(first, "__notes__", ())) < _MAX_NOTES:
            first.add_note(" ".join([f"Then: {error!r}", *getattr(error, "__notes__", ())]))
        self.has_news = True

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._warnings.append(message)
            self.has_news = True

    def deliver(self) -> None:
        """Emit the waiting warnings, then raise the waiting error, once."""
        while self._warnings:
            warn(self._warnings.popleft())
        self.has_news = False
        error, self._error = self._error, None
        if error is not None:
            raise error


class Worker:
    """Runs jobs in order on one thread, which exists only while there is work.

    A job that fails reports to the inbox, and the jobs after it still run.
    """

    def __init__(self, name: str, inbox: Inbox, max_bytes: float = float("inf")) -> None:
        self._name = name
        self._inbox = inbox
        self._max_bytes = max_bytes
        self._clear()
        _workers.add(self)

    def _clear(self) -> None:
        self.queued_bytes = 0
        self._jobs: deque[tuple[Job, int]] = deque()
        self._timer: tuple[float, Job] | None = None
        self._submitted = 0
        self._finished = 0
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def submit(self, job: Job, nbytes: int = 0) -> None:
        """Queue a job. Blocks only while the bytes already queued leave no room for it."""
        with self._changed:
            while self.queued_bytes and self.queued_bytes + nbytes > self._max_bytes:
                self._changed.wait()
            self._jobs.append((job, nbytes))
            self.queued_bytes += nbytes
            self._submitted += 1
            awake = self._wake()
        if not awake:
            self._run(linger=False)

    def later(self, seconds: float, job: Job) -> None:
        """Run ``job`` after a delay, unless a delayed job is already waiting."""
        with self._changed:
            if self._timer is None:
                self._timer = (time.monotonic() + seconds, job)
                if self._finished == self._submitted:  # Else it will see this after its next job.
                    self._wake()

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def wait(self, timeout: float | None = None) -> None:
        """Return once every job submitted so far has run."""
        if self.is_current:
            return
        with self._changed:
            goal = self._submitted
            if not self._changed.wait_for(lambda: self._finished >= goal, timeout):
                raise TimeoutError(f"{self._name} still had work after {timeout} s.")

    def _wake(self) -> bool:
        self._changed.notify_all()
        if self._thread is None:
            thread = threading.Thread(target=self._run, name=f"recordkit-{self._name}", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # Python 3.12 starts no threads while it exits.
                return False
            self._thread = thread
        return True

    def _run(self, linger: bool = True) -> None:
        while self._run_next(linger):
            pass

    def _run_next(self, linger: bool) -> bool:
        with self._changed:
            if linger and not self._jobs and self._timer is None:
                self._changed.wait(_IDLE_SECONDS)
            delay = None if self._timer is None else self._timer[0] - time.monotonic()
            queued = False
            if self._timer is not None and delay is not None and delay <= 0:
                job, nbytes, self._timer = self._timer[1], 0, None
            elif self._jobs:
                (job, nbytes), queued = self._jobs.popleft(), True
            elif delay is not None and linger:
                self._changed.wait(delay)
                return True
            else:
                self._thread = None
                return False
        try:
            job()
        except BaseException as error:
            self._inbox.fail(error)
        with self._changed:
            self.queued_bytes -= nbytes
            self._finished += queued
            self._changed.notify_all()
        return True


_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


def _clear_all() -> None:
    """A forked child has none of the threads, and the jobs are the parent's to run."""
    for worker in list(_workers):
        lifecycle.abandon((worker._jobs, worker._timer))
        worker._clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_clear_all)
