"""What TorchRL's wrappers make of an episode's end is stored true, or else marked missing."""

import multiprocessing
import sys
import warnings
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from torchrl.envs import GymEnv, IsaacLabWrapper, VmasEnv
from torchrl.envs.utils import MarlGroupMapType

from recordkit import RecordkitWarning, TensorDictRecorder, open_recording, open_run, record
from tests.support.episodes import split
from tests.support.gym_painted import GymPainted
from tests.support.painted import read, run
from tests.support.simulators import IsaacLab2, make
from tests.support.truth import assert_painted, recording


@pytest.mark.parametrize("one_line", [False, True])
def test_unlike_agents_in_one_group(tmp_path, one_line):
    env = VmasEnv(
        "simple_crypto",
        num_envs=2,
        max_steps=5,
        group_map=MarlGroupMapType.ALL_IN_ONE_GROUP,
        seed=0,
    )
    if one_line:
        env = record(env, tmp_path, video=False)
    else:
        env = env.append_transform(TensorDictRecorder(tmp_path))
    expected = split(run(env, 15))
    env.close()
    episodes = recording(tmp_path) if one_line else open_recording(tmp_path)
    assert sorted((episode.env, episode.number) for episode in episodes) == sorted(expected)
    for episode in episodes:
        stored, steps = episode.tensordict(), expected[episode.env, episode.number]
        for group, names in (
            (("agents",), ("observation", "action")),
            (("next", "agents"), ("observation", "reward")),
        ):
            for agent in range(3):
                for name in names:
                    ours, theirs = (data[group][:, agent][name] for data in (stored, steps))
                    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        assert torch.equal(stored["next", "done"], steps["next", "done"])
        assert episode.total_reward == pytest.approx(float(steps["next", "agents", "reward"].sum()))


class Drawn(GymPainted):
    """It observes its picture, since TorchRL renders no sub-env of a ``GymEnv``."""

    def __init__(self, render_mode=None):
        super().__init__(length=3, has_pixels=True)


@pytest.fixture
def drawn(monkeypatch):
    """The id of a painted env. Workers are forked, so that they know it too."""
    forking = multiprocessing.get_context("fork")
    monkeypatch.setattr(multiprocessing, "get_context", lambda method=None: forking)
    spec = gymnasium.envs.registration.EnvSpec("Drawn-v0", Drawn)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    return spec.id


def test_a_gym_env_of_several_envs_with_pixels(tmp_path, drawn):
    env = GymEnv(drawn, num_envs=2, from_pixels=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*marked missing", RecordkitWarning)
        env = record(env, tmp_path, video=False)
        run(env, 40)
        env.close()
    ended = [episode for episode in recording(tmp_path) if episode.end == "terminated"]
    assert len(ended) >= 20 and set(open_run(tmp_path).scalars("train/length")[1]) == {3}
    for episode in ended:
        number = read(episode["pixels"][0])[1]
        states = [(0, number, step) for step in range(4)]
        assert [*map(read, episode["pixels"])] == states[:-1]
        frames, present = episode["next", "pixels"], episode.present(("next", "pixels"))
        assert present[:-1].all()
        assert [*map(read, frames[present])] == states[1 : 1 + present.sum()]


@pytest.fixture
def imitated_isaac_lab(monkeypatch):
    """TorchRL's own ``IsaacLabWrapper`` then takes the imitation for a manager-based env."""
    envs = SimpleNamespace(
        ManagerBasedEnv=IsaacLab2, DirectRLEnv=IsaacLab2, DirectMARLEnv=IsaacLab2
    )
    monkeypatch.setitem(sys.modules, "isaaclab", SimpleNamespace(envs=envs))
    monkeypatch.setitem(sys.modules, "isaaclab.envs", envs)
    for module in ("gym", "isaac_lab"):
        monkeypatch.setattr(f"torchrl.envs.libs.{module}._has_isaaclab", True)


@pytest.mark.parametrize("native_autoreset", [False, True])
def test_an_imitation_of_isaac_lab_has_its_terminal_observations_missing(
    tmp_path, imitated_isaac_lab, native_autoreset
):
    simulator = make(IsaacLab2, [2, 3, 7])
    env = IsaacLabWrapper(simulator, device="cpu", native_autoreset=native_autoreset)
    simulator.unwrapped.episodes.fill_(-1)  # The wrapper may have reset it already.
    with pytest.warns(RecordkitWarning, match="marked missing"):
        env = record(env, tmp_path, video=False)
        run(env, 42)
        env.close()
    for episode in assert_painted(tmp_path, "policy", lacks_terminal=True, at_least=41):
        assert np.isfinite(episode["policy"]).all()
