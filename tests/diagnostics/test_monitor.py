import threading

import numpy as np
import pytest
import torch
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.data import LazyTensorStorage, ReplayBuffer

from recordkit import Every, InputError, LoggerMonitor, RecordkitWarning, VideoRecorder, open_run
from tests.support.painted import Painted, wrap
from tests.support.processes import eventually
from tests.support.warned import our_count


class Source:
    def __init__(self, **values):
        self.values, self.polls = values, threading.Semaphore(0)

    def stats(self):
        self.polls.release()
        return dict(self.values)


def series(logger, name):
    return list(
        zip(*(each.tolist() for each in open_run(logger.run_dir).scalars(name)), strict=True)
    )


@pytest.mark.parametrize("kind", [Collector, MultiSyncCollector])
def test_real_collectors_buffers_and_recorders(logger, kind):
    recorder = VideoRecorder(logger, "eval")
    collector = kind(
        wrap(Painted(), recorder) if kind is Collector else [Painted],
        frames_per_batch=10,
        total_frames=50,
    )
    buffer = ReplayBuffer(storage=LazyTensorStorage(99))
    with LoggerMonitor(logger, background=False, on_error="raise") as monitor:
        monitor.watch(collector, name="c", schedule=Every.counter("frames", 20))
        monitor.watch(buffer, step="write_count"), monitor.watch(recorder)
        monitor.step()
        for batch in collector:
            buffer.extend(batch.reshape(-1))
            monitor.step()
    collector.shutdown()
    assert series(logger, "c/frames") == [(0, 0), (20, 20), (40, 40), (50, 50)]
    assert [step for step, _ in series(logger, "replaybuffer/writes_per_second")] == [
        10,
        20,
        30,
        40,
        50,
    ]
    assert series(logger, "videorecorder/frames")[-1][1] == (50 if kind is Collector else 0)


def test_rates_and_kinds_of_value(logger, monkeypatch):
    clock, source = (
        [100.0],
        Source(frames=np.int64(0), loss=torch.tensor([0.5]), name="x", on=np.True_),
    )
    monkeypatch.setattr(
        "recordkit.analysis.monitor.time", type("time", (), {"monotonic": lambda: clock[0]})
    )
    monitor = LoggerMonitor(logger, background=False)
    monitor.watch(source, schedule=Every.seconds(4), step="frames")
    assert monitor.step() == {"source": {"source/frames": 0, "source/loss": 0.5, "source/on": 1}}
    source.values["frames"], clock[0] = 10, 103
    assert monitor.step() == {}
    clock[0] = 105
    assert monitor.step()["source"]["source/frames_per_second"] == 2
    clock[0] = 105.001
    monitor.stop()
    assert series(logger, "source/frames_per_second") == [(10, 2)]
    assert series(logger, "source/frames") == [(0, 0), (10, 10)]


def test_a_mistyped_counter_lists_the_names(logger):
    monitor = LoggerMonitor(logger, background=False, on_error="ignore")
    monitor.watch(
        Source(frames=1, batches=2), schedule=Every.counter("frame", 5), log_on_close=False
    )
    with pytest.raises(InputError, match=r"'frame'.*batches, frames"):
        monitor.step()


def test_a_schedule_shorter_than_the_poll_interval_is_honoured(logger):
    source = Source(frames=1)
    with LoggerMonitor(logger, poll_interval=3600) as monitor:
        monitor.watch(source, schedule=Every.seconds(0.02))
        assert all(source.polls.acquire(timeout=60) for _ in range(4))
    assert len(series(logger, "source/frames")) >= 3


def test_error_policies(logger):
    def broken():
        failed.set()
        raise LookupError("down")

    failed, quiet = threading.Event(), LoggerMonitor(logger, background=False)
    quiet.watch(None, name="bad", stats_fn=broken), quiet.watch(Source(a=1))
    with pytest.warns(RecordkitWarning, match="'bad'.*down") as caught:
        assert [list(quiet.step()) for _ in range(2)] == [["source"]] * 2
    assert our_count(caught) == 1
    quiet.unwatch("bad")
    failed.clear()
    with pytest.raises(LookupError, match="down"), LoggerMonitor(logger, on_error="raise") as loud:
        loud.watch(None, stats_fn=broken, log_on_close=False)
        eventually(failed.is_set)


def test_bad_watches(logger):
    monitor = LoggerMonitor(logger)
    assert [monitor.watch(Source()) for _ in range(2)] == ["source", "source_1"]
    with pytest.raises(TypeError, match="stats_fn"):
        monitor.watch(object())
    with pytest.raises(InputError, match="already"):
        monitor.watch(Source(), name="source")
    with pytest.raises(InputError, match=r"Every\.seconds"):
        monitor.watch(Source(), schedule=Every.episodes(2))
    with pytest.raises(InputError, match="positive"):
        Every.seconds(0)
