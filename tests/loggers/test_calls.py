"""One type of logger, odd arguments, and files that a crash or another tool has written."""

import json
import sys
import threading
import types

import cloudpickle
import numpy as np
import pytest
import torch
import torchrl.record
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensordict import MemoryMappedTensor
from torch.utils.tensorboard import SummaryWriter

from recordkit import (
    AnyLogger,
    CSVLogger,
    InputError,
    MultiLogger,
    RecordkitWarning,
    TensorboardLogger,
    TensorDictRecorder,
    open_run,
)
from recordkit.loggers.records import METHODS
from recordkit.store.files import Folder
from tests.support.painted import Painted, wrap
from tests.support.warned import our_count


def points(run_dir, name):
    return list(zip(*(each.tolist() for each in open_run(run_dir).scalars(name)), strict=True))


def test_every_logger_is_one_type_whose_calls_are_written_once(tmp_path, logger):
    with CSVLogger("hosted", tmp_path, service_backend="process") as owner:
        for each in (logger, MultiLogger([logger]), logger.with_prefix("a"), owner, owner.client()):
            assert isinstance(each, AnyLogger)
            assert all(getattr(type(each), it) is getattr(AnyLogger, it) for it in METHODS.values())


def test_outputs_that_share_a_folder_write_a_value_once_while_another_thread_logs(tmp_path):
    class Interrupted(CSVLogger):
        def log_scalar(self, name, value, step=None):
            thread.start()
            assert reached.wait(30)
            super().log_scalar(name, value, step)

        def log_str(self, name, value, step=None):
            reached.set()

    reached = threading.Event()
    with MultiLogger([CSVLogger("run", tmp_path), Interrupted("run", tmp_path)]) as logger:
        thread = threading.Thread(target=logger.log_str, args=("note", "text"))
        logger.log_scalar("x", 1, 0)
        thread.join()
    assert points(tmp_path / "run", "x") == [(0, 1)]


def test_a_subclasss_own_call_is_reached_through_any_wrapper(tmp_path):
    class Doubling(CSVLogger):
        def log_scalar(self, name, value, step=None):
            super().log_scalar(name, 2 * value, step)

    logger = Doubling("run", tmp_path)
    MultiLogger([logger.with_prefix("a")]).with_prefix("b").log_scalar("x", 1)
    assert points(logger.run_dir, "a/b/x") == [(0, 2)]


def test_a_pickled_multilogger_keeps_its_class_and_its_filters(logger):
    class Doubling(MultiLogger):
        def log_scalar(self, name, value, step=None):
            super().log_scalar(name, 2 * value, step)

    copy = cloudpickle.loads(cloudpickle.dumps(Doubling().add(logger, exclude="y")))
    copy.log_scalar("x", 1), copy.log_scalar("y", 1)
    assert points(logger.run_dir, "x") == [(0, 2)] and open_run(logger.run_dir).names() == ["x"]


def test_a_prefixed_output_ends_as_its_multilogger_does(logger):
    multi = MultiLogger([logger.with_prefix("a")])
    with pytest.raises(LookupError):
        try:
            raise LookupError
        finally:
            multi.close(timeout=60)  # With a timeout, another thread closes the outputs.
    assert open_run(logger.run_dir).status == "failed"


def test_none_is_left_out_with_one_warning(logger):
    with pytest.warns(RecordkitWarning, match="'bar/rate'") as caught:
        for step in range(3):
            assert logger.log_metrics({"bar": {"rate": None, "n": step}}) == {"bar/n": step}
    assert our_count(caught) == 1 and open_run(logger.run_dir).names() == ["bar/n"]


def test_a_prefixed_recording_and_too_many_bins(tmp_path):
    class Uploading(CSVLogger):
        def write_recording(self, name, folder):
            self.uploaded = name, len(list(folder.glob("*.shard")))

    logger = Uploading("run", tmp_path)
    wrap(Painted(2), TensorDictRecorder(logger.with_prefix("a"))).rollout(2)
    logger.with_prefix("a").log_recording()
    assert logger.uploaded == ("a/episodes", 1)
    with pytest.raises(InputError, match="at most 512 bins"):
        logger.log_histogram("h", [1, 2], bins=10**9)


@pytest.mark.parametrize("service", ["direct", "process"])
@pytest.mark.parametrize("kind", ["pt", "memmap"])
def test_gray_video_is_read_back_as_it_was_logged(tmp_path, kind, service):
    video = torch.randint(255, (1, 3, 1, 8, 6), dtype=torch.uint8)
    path = CSVLogger("run", tmp_path, kind, service_backend=service).log_video("v", video)
    raw = {"dtype": torch.uint8, "shape": video.shape}
    stored = torch.load(path) if kind == "pt" else MemoryMappedTensor.from_filename(path, **raw)
    assert torch.equal(stored, video)
    [(_, clip)] = open_run(tmp_path / "run").clips("v")
    assert np.array_equal(clip.array(), video.expand(1, 3, 3, 8, 6))
    assert next(clip.frames()).shape == (8, 6, 3)


def test_a_tuple_in_the_hyperparameters_text_is_as_in_torchrl(tmp_path):
    for kind, name in ((CSVLogger, "ours"), (torchrl.record.CSVLogger, "theirs")):
        kind(name, str(tmp_path)).log_hparams({"betas": (1, 2)})
    assert open_run(tmp_path / "ours").texts("hparams") == [(0, "betas: (1, 2)")]


def test_a_live_tensorboard_sees_every_point(tmp_path):
    logger = TensorboardLogger("run", tmp_path)
    live = EventAccumulator(str(logger.run_dir))
    for step in range(3):
        logger.log_scalar("ours", step), logger.experiment.add_scalar("direct", step, step)
        logger.experiment.close() if step == 1 else live.Reload()
    logger.close(), TensorboardLogger("run", tmp_path).log_scalar("ours", 3), live.Reload()
    assert [[each.step for each in live.Scalars(name)] for name in ("ours", "direct")] == [
        [0, 1, 2, 3],
        [0, 1, 2],
    ]


def test_the_scalars_of_another_tools_tensorboard_run(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        for step in range(3):
            writer.add_scalar("old", step / 2, step), writer.add_text("note", "x", step)
            writer.add_scalar("new", step / 4, step, new_style=True)
    assert open_run(tmp_path).names() == ["new", "old"]
    assert points(tmp_path, "new") == [(0, 0), (1, 0.25), (2, 0.5)]
    [file] = tmp_path.iterdir()
    data = file.read_bytes()
    file.write_bytes(data[:-5])
    with pytest.warns(RecordkitWarning, match="a part of a record"):
        assert len(points(tmp_path, "new")) == 2
    file.write_bytes(data[:-9] + b"x" * 9)
    with pytest.warns(RecordkitWarning, match="damaged"):
        assert len(points(tmp_path, "old")) == 3


def test_durable_reaches_the_disk_on_macos(tmp_path, monkeypatch):
    """An imitation of its ``fcntl``."""
    calls = []
    fcntl = types.SimpleNamespace(F_FULLFSYNC=51, fcntl=lambda file, command: calls.append(command))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "fcntl", fcntl), patch.setattr(sys, "platform", "darwin")
        Folder(tmp_path).write("a.shard/header.json", 0, [b"{}"], durable=True)
    assert calls == [51]


def test_an_element_of_a_vector_replaces_no_other_metric(logger):
    for metrics in ({"a": [1, 2], "a/0": 3}, {"a/0": 3, "a": [1, 2]}):
        with pytest.raises(InputError, match="'a/0'"):
            logger.log_metrics(metrics)


def test_only_an_exception_from_after_its_start_fails_a_run(tmp_path):
    def status(logger):
        return json.loads((logger.run_dir / "run.json").read_text())["status"]

    try:
        raise LookupError
    except LookupError:
        ended, later = CSVLogger("ended", tmp_path), CSVLogger("later", tmp_path)
        ended.close()
        address = id(sys.exception())
    # Python gives the address of a freed exception to a new one.
    errors = [LookupError() for _ in range(1000)]
    with pytest.raises(LookupError), later:
        raise next((each for each in errors if id(each) == address), errors[0])
    assert (status(ended), status(later)) == ("finished", "failed")
