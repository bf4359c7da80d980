"""A terminal observation that the env never showed is marked, wherever the episode goes."""

import csv

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer

from recordkit import RecordkitWarning, ReplayEnv, export, open_recording, record
from tests.support.painted import decode
from tests.support.simulators import IsaacLab2
from tests.support.truth import recording

STATE, MASK = ("next", "policy"), ("present", "next", "policy")
PICTURE = ("next", "cameras", "wrist")
# Episodes of 3 steps, of 1 step three times, and two that closing has cut.
PRESENT = [1, 1, 0, 0, 0, 0, 0, 1]


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    with (
        pytest.warns(RecordkitWarning, match="missing"),
        record(IsaacLab2([3, 1], has_camera=True), folder, video=False) as env,
    ):
        env.reset()
        for _ in range(4):
            env.step(torch.zeros(2, 2))
    return recording(folder).sort(lambda each: each.end == "cut")


def assert_marked(steps):
    assert steps[MASK].tolist() == steps["present", *PICTURE].tolist() == PRESENT
    assert (~steps[STATE].isnan().any(1)).tolist() == PRESENT
    assert steps[PICTURE].flatten(1).any(1).tolist() == PRESENT


def test_the_reader(found):
    assert [has for each in found for has in each.present(STATE)] == PRESENT
    assert (
        found[0][STATE].mask[:, 0].tolist() == [False, False, True] and found[1][STATE].mask.all()
    )
    assert_marked(torch.cat([each.tensordict() for each in found]))


def assert_fit_for_training(steps):
    """The terminated step stays, and the four timed-out ones are left out."""
    assert steps[MASK].tolist() == steps["present", *PICTURE].tolist() == [1, 1, 0, 1]
    assert steps[STATE].tolist() == [[0, 0, 1], [0, 0, 2], [0, 0, 0], [0, 1, 1]]
    assert steps[PICTURE].flatten(1).any(1).tolist() == [1, 1, 0, 1]
    assert steps["next", "terminated"][:, 0].tolist() == [0, 0, 1, 0]
    assert steps["next", "truncated"][:, 0].tolist() == [0, 0, 0, 1]


def test_the_replay_buffer(found):
    assert_fit_for_training(found.to_replay_buffer()[:])
    buffer = found[-1:].to_replay_buffer(ReplayBuffer(storage=LazyTensorStorage(99)))
    assert_fit_for_training(found.to_replay_buffer(buffer)[1:5])


def test_a_buffer_needs_no_mask_for_terminated_steps(found):
    buffer = ReplayBuffer(storage=LazyTensorStorage(99))
    buffer.extend(found.to_replay_buffer()[:].exclude("present", "index"))
    steps = found.to_replay_buffer(buffer)[:]
    assert "present" not in steps and torch.equal(steps[STATE][4:], steps[STATE][:4])


@pytest.mark.filterwarnings("ignore:In the tensordict export")
def test_the_exports(found, tmp_path):
    exported = export(found, tmp_path / "memmap", "tensordict")
    assert_fit_for_training(TensorDict.load_memmap(exported))
    copied = open_recording(export(found, tmp_path / "copy", "recording"))
    assert_marked(torch.cat([each.tensordict() for each in copied]))
    assert np.load(export(found, tmp_path / "a.npz"))["present/next/policy"].tolist() == PRESENT
    with export(found, tmp_path / "a.csv", keys=["policy"]).open(encoding="utf-8-sig") as file:
        assert [bool(row["next/policy/0"]) for row in csv.DictReader(file)] == PRESENT
    assert len(decode(export(found[0], tmp_path / "a.mp4", overlay=False))) == 3


def test_replaying(found):
    assert ReplayEnv(found[0]).rollout(9)[STATE][:, 2].nan_to_num(-1).tolist() == [1, 2, -1]
