"""The one background worker: ordered jobs, a byte bound, a barrier, and the first error kept."""

from __future__ import annotations

import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

from recordkit._base import forks
from recordkit.errors import warn

Job = Callable[[], object]
_IDLE_SECONDS = 2.0
_MAX_NOTES = 20


def run_all(jobs: Iterable[Job]) -> None:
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


class Inbox:
    """The errors and warnings of background threads, waiting to reach the caller's thread."""

    def __init__(self) -> None:
        self.on_pending: Job = lambda: None
        # The topics that any of the env's recorders has warned of.
        self.warned_of_env: set[str] = set()
        self.clear()

    def clear(self) -> None:
        self.has_pending = False
        self._errors: deque[BaseException] = deque()
        self._warnings: deque[str] = deque()
        self._warned_topics: set[str] = set()

    def fail(self, error: BaseException) -> None:
        if len(self._errors) <= _MAX_NOTES:
            self._errors.append(error)
        self._announce()

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_topics:
            self._warned_topics.add(topic)
            self._warnings.append(message)
            self._announce()

    def warn_once_for_env(self, topic: str, message: str) -> None:
        """Warn of something that all the recorders of an env would notice."""
        if topic not in self.warned_of_env and topic not in self._warned_topics:
            self.warned_of_env.add(topic)
            self.warn_once(topic, message)

    def _announce(self) -> None:
        self.has_pending = True
        self.on_pending()

    def emit_warnings(self) -> None:
        while self._warnings:
            warn(self._warnings.popleft())

    def deliver(self) -> None:
        """Emit the waiting warnings, then raise the first waiting error, with the rest as notes."""
        self.has_pending = False
        try:
            self.emit_warnings()
            if self._errors:
                first, *later = (self._errors.popleft() for _ in range(len(self._errors)))
                for error in later:
                    first.add_note(" ".join([f"Then: {error!r}", *getattr(error, "__notes__", ())]))
                raise first
        finally:
            if self._errors or self._warnings:  # A warning filter may have raised.
                self._announce()


class Worker:
    """A thread that runs jobs in order, and exists only while there is work.

    A job that fails reports to its inbox, and the jobs after it still run. Callers touch only a
    queue and plain locks, each in one C call, so a Ctrl-C cannot leave the worker half changed.
    """

    def __init__(self, name: str, inbox: Inbox, max_bytes: float = float("inf")) -> None:
        self._name = name
        self._inbox = inbox
        self._max_bytes = max_bytes
        self._clear()
        _workers.add(self)

    def _clear(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Job, Inbox]] = queue.SimpleQueue()
        self._deadlines: dict[Job, tuple[float, Inbox]] = {}
        self._running = threading.Lock()
        self._thread_id: int | None = None
        self._bytes_submitted = self._bytes_finished = 0

    def submit(self, job: Job, nbytes: int = 0, inbox: Inbox | None = None) -> None:
        """Queue a job. Blocks only while the bytes already queued leave no room for it."""
        queued = self._bytes_submitted - self._bytes_finished
        if nbytes and queued > 0 and queued + nbytes > self._max_bytes:
            self.wait()
        self._jobs.put((job, inbox or self._inbox))
        if nbytes:
            total = self._bytes_submitted + nbytes
            self._jobs.put((lambda: setattr(self, "_bytes_finished", total), self._inbox))
            self._bytes_submitted = total
        self._wake()

    def later(self, seconds: float, job: Job, inbox: Inbox | None = None) -> None:
        """Run ``job`` after a delay, unless it is scheduled already."""
        if job not in self._deadlines:
            self._deadlines[job] = (time.monotonic() + seconds, inbox or self._inbox)
            self.submit(lambda: None)

    def cancel(self, job: Job) -> None:
        self._deadlines.pop(job, None)

    @property
    def is_current(self) -> bool:
        return threading.get_ident() == self._thread_id

    def wait(self, timeout: float | None = None) -> None:
        """Return once every job submitted so far has run."""
        if self.is_current:
            return
        reached = threading.Lock()
        reached.acquire()
        self.submit(reached.release)
        if not reached.acquire(timeout=-1 if timeout is None else timeout):
            raise TimeoutError(f"{self._name} still had work after {timeout} s.")

    def _wake(self) -> None:
        if self._running.locked():
            return
        thread = threading.Thread(target=self._run, name=f"recordkit-{self._name}", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # Python 3.12 starts no threads while it exits.
            self._run(lingers=False)

    def _run(self, lingers: bool = True) -> None:
        # A job may arrive just as the thread gives up, so the queue is checked again.
        while not self._jobs.empty() and self._running.acquire(blocking=False):
            self._thread_id = threading.get_ident()
            try:
                while self._run_next(lingers):
                    pass
            finally:
                self._thread_id = None
                self._running.release()

    def _run_next(self, lingers: bool) -> bool:
        """Run one job, waiting for it if ``lingers``. Return whether the thread should go on."""
        timeout = _IDLE_SECONDS
        for job, (deadline, inbox) in self._deadlines.copy().items():
            timeout = min(timeout, deadline - time.monotonic())
            if timeout <= 0:
                self.cancel(job)
                _run_job(job, inbox)
                return True
        with suppress(queue.Empty):
            _run_job(*self._jobs.get(lingers, timeout))
            return True
        return lingers and bool(self._deadlines)


def _run_job(job: Job, inbox: Inbox) -> None:
    try:
        job()
    except BaseException as error:
        inbox.fail(error)


_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


@forks.in_child
def _clear_all() -> None:
    """A forked child has none of the threads, and the jobs are the parent's to run."""
    for worker in list(_workers):
        forks.abandon((worker._jobs, worker._deadlines))
        worker._clear()
