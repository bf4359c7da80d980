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
def episodes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    with (
        pytest.warns(RecordkitWarning, match="missing"),
        record(IsaacLab2([3, 1], has_camera=True), folder, video=False) as env,
    ):
        env.reset()
        for _ in range(4):
            env.step(torch.zeros(2, 2))
    return recording(folder).sort(lambda episode: episode.end == "cut")


def assert_marked(steps):
    assert steps[MASK].tolist() == steps["present", *PICTURE].tolist() == PRESENT
    assert (~steps[STATE].isnan().any(1)).tolist() == PRESENT
    assert steps[PICTURE].flatten(1).any(1).tolist() == PRESENT


def test_the_reader(episodes):
    assert [has for episode in episodes for has in episode.present(STATE)] == PRESENT
    assert (
        episodes[0][STATE].mask[:, 0].tolist() == [False, False, True]
        and episodes[1][STATE].mask.all()
    )
    assert_marked(torch.cat([episode.tensordict() for episode in episodes]))


def assert_fit_for_training(steps):
    """The terminated step stays, and the four timed-out ones are left out."""
    assert steps[MASK].tolist() == steps["present", *PICTURE].tolist() == [1, 1, 0, 1]
    assert steps[STATE].tolist() == [[0, 0, 1], [0, 0, 2], [0, 0, 0], [0, 1, 1]]
    assert steps[PICTURE].flatten(1).any(1).tolist() == [1, 1, 0, 1]
    assert steps["next", "terminated"][:, 0].tolist() == [0, 0, 1, 0]
    assert steps["next", "truncated"][:, 0].tolist() == [0, 0, 0, 1]


def test_the_replay_buffer(episodes):
    assert_fit_for_training(episodes.to_replay_buffer()[:])
    buffer = episodes[-1:].to_replay_buffer(ReplayBuffer(storage=LazyTensorStorage(99)))
    assert_fit_for_training(episodes.to_replay_buffer(buffer)[1:5])


def test_a_buffer_needs_no_mask_for_terminated_steps(episodes):
    buffer = ReplayBuffer(storage=LazyTensorStorage(99))
    buffer.extend(episodes.to_replay_buffer()[:].exclude("present", "index"))
    steps = episodes.to_replay_buffer(buffer)[:]
    assert "present" not in steps and torch.equal(steps[STATE][4:], steps[STATE][:4])


@pytest.mark.filterwarnings("ignore:In the tensordict export")
def test_the_exports(episodes, tmp_path):
    exported = export(episodes, tmp_path / "memmap", "tensordict")
    assert_fit_for_training(TensorDict.load_memmap(exported))
    copied = open_recording(export(episodes, tmp_path / "copy", "recording"))
    assert_marked(torch.cat([episode.tensordict() for episode in copied]))
    assert np.load(export(episodes, tmp_path / "a.npz"))["present/next/policy"].tolist() == PRESENT
    with export(episodes, tmp_path / "a.csv", keys=["policy"]).open(encoding="utf-8-sig") as file:
        assert [bool(row["next/policy/0"]) for row in csv.DictReader(file)] == PRESENT
    assert len(decode(export(episodes[0], tmp_path / "a.mp4", overlay=False))) == 3


def test_replaying(episodes):
    assert ReplayEnv(episodes[0]).rollout(9)[STATE][:, 2].nan_to_num(-1).tolist() == [1, 2, -1]
