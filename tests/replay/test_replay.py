"""Running recorded episodes again."""

import gymnasium
import pytest
import torch
from torchrl.envs import GymEnv, RewardSum, StepCounter, VmasEnv, check_env_specs

from recordkit import InputError, ReplayEnv, TensorDictRecorder, find_divergence, open_recording
from recordkit.gym import RecordEpisodes
from tests.support.episodes import Edit, assert_same
from tests.support.painted import Painted, wrap


def test_replay_env(episodes):
    source = episodes.best()
    env = ReplayEnv(source)
    check_env_specs(env)
    assert_same(env.rollout(99).exclude("truncated", ("next", "truncated")), source.tensordict())
    rollout = wrap(ReplayEnv(source), RewardSum()).rollout(
        99, lambda td: td.set("action", torch.zeros(2))
    )
    assert rollout["next", "episode_reward"][-1] == source.total_reward


def test_replay_of_agents_cut_short(tmp_path):
    env = wrap(VmasEnv("navigation", num_envs=1, n_agents=2), TensorDictRecorder(tmp_path))
    rollout = env.rollout(4)[0]
    env.close()
    replayed = ReplayEnv(open_recording(tmp_path)[0]).rollout(99)
    assert replayed["next", "truncated"][:, 0].tolist() == [False, False, False, True]
    assert_same(replayed["next", "agents"], rollout["next", "agents"])


def test_finding_where_an_env_diverges(tmp_path):
    env = wrap(GymEnv("Pendulum-v1"), StepCounter(20), TensorDictRecorder(tmp_path / "a"))
    env.set_seed(3), env.rollout(99), env.close()
    [recorded] = open_recording(tmp_path / "a")
    assert find_divergence(wrap(GymEnv("Pendulum-v1"), StepCounter(20)), recorded, seed=3) is None
    for other, seed, expected in (
        (GymEnv("Pendulum-v1"), 4, "observation"),
        (GymEnv("Pendulum-v1", g=9), 3, ("next", "observation")),
    ):
        divergence = find_divergence(other, recorded, seed=seed)
        assert (divergence.step, divergence.key) == (0, expected)
    env = wrap(Painted(9), TensorDictRecorder(tmp_path / "b"))
    env.rollout(9), env.close()
    changed = Edit(lambda data, step: step == 6 and data["reward"].add_(0.01))
    assert "step 5 in 'next/reward'" in str(
        find_divergence(wrap(Painted(9), changed), open_recording(tmp_path / "b")[0])
    )
    assert (
        find_divergence(
            wrap(Painted(9), changed.clone()), open_recording(tmp_path / "b")[0], atol=0.1
        )
        is None
    )


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_divergence_on_plain_gymnasium(tmp_path, name):
    env = RecordEpisodes(gymnasium.make(name), tmp_path)
    env.action_space.seed(0)
    for seed in (3, 4):
        env.reset(seed=seed), [env.step(env.action_space.sample()) for _ in range(7)]
    env.close()
    second = open_recording(tmp_path)[1]
    assert find_divergence(gymnasium.make(name), second, seed=4) is None
    assert find_divergence(gymnasium.make(name), second, seed=3).key == "observation"
    with pytest.raises(InputError, match="single"):
        find_divergence(gymnasium.make_vec(name, 2), second)
    assert find_divergence(GymEnv(name), second) is None
