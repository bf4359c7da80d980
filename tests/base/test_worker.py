"""The background worker and its inbox, by themselves."""

import threading

import pytest

from recordkit import RecordkitWarning
from recordkit._base import worker as module
from recordkit._base.worker import Inbox, Worker


def fail(message):
    def job():
        raise ValueError(message)

    return job


def test_jobs_run_in_order_on_one_other_thread():
    worker, seen = Worker("test", Inbox()), []
    for number in range(500):
        worker.submit(lambda n=number: seen.append((n, threading.get_ident(), worker.is_current)))
    worker.wait()
    numbers, threads, is_current = zip(*seen, strict=True)
    assert numbers == tuple(range(500)) and all(is_current) and not worker.is_current
    assert threading.get_ident() not in threads


def test_a_failure_is_raised_once_with_later_ones_as_notes():
    inbox, ran = Inbox(), []
    worker = Worker("test", inbox)
    for job in (fail("first"), fail("second"), lambda: ran.append(True)):
        worker.submit(job)
    worker.wait()
    assert ran and inbox.has_pending
    with pytest.raises(ValueError, match="first") as caught:
        inbox.deliver()
    assert caught.value.__notes__ == ["Then: ValueError('second')"]
    assert not inbox.has_pending
    inbox.deliver()


def test_a_failure_goes_to_the_inbox_of_its_job():
    shared, own = Inbox(), Inbox()
    worker = Worker("test", shared)
    worker.submit(fail("mine"), inbox=own)
    worker.wait()
    assert own.has_pending and not shared.has_pending


def test_a_warning_that_is_an_error_hides_no_failure():
    inbox = Inbox()
    inbox.warn_once("topic", "look")
    inbox.warn_once("topic", "look again")
    inbox.fail(ValueError())
    with pytest.raises(RecordkitWarning, match=r"look$"):
        inbox.deliver()
    assert inbox.has_pending
    with pytest.raises(ValueError):
        inbox.deliver()


def test_the_bytes_that_wait_are_bounded():
    worker, done, behind = Worker("test", Inbox(), max_bytes=100), [], []
    for number in range(200):
        worker.submit(lambda: done.append(True), nbytes=40)
        behind.append(number + 1 - len(done))
    worker.submit(
        lambda: done.append(True), nbytes=1000
    )  # Too large ever to fit, so it goes alone.
    worker.wait()
    assert max(behind) <= 2 and len(done) == 201


def test_a_wait_can_time_out_and_a_job_may_wait():
    worker, gate = Worker("test", Inbox()), threading.Event()
    worker.submit(worker.wait)
    worker.submit(gate.wait)
    with pytest.raises(TimeoutError, match="test still had work"):
        worker.wait(timeout=0)
    gate.set()
    worker.wait()


def test_a_later_job_runs_once_unless_it_is_cancelled():
    worker, gate, done, ran = Worker("test", Inbox()), threading.Event(), threading.Event(), []
    worker.submit(gate.wait)
    kept, cancelled = (lambda: ran.append("kept")), (lambda: ran.append("cancelled"))
    for job in (cancelled, kept, kept, done.set):
        worker.later(0.05, job)
    worker.cancel(cancelled)
    gate.set()
    assert done.wait(60) and ran == ["kept"]


def test_the_thread_ends_when_idle_and_no_job_is_missed_meanwhile(monkeypatch):
    monkeypatch.setattr(module, "_IDLE_SECONDS", 1e-5)
    worker, threads = Worker("test", Inbox()), []
    for _ in range(2000):
        worker.submit(lambda: threads.append(threading.current_thread()))
        worker.wait(timeout=60)
    threads[-1].join(60)
    assert len(threads) == 2000 and not threads[-1].is_alive()
