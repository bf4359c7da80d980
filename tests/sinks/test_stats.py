"""EpisodeStats."""

import numpy as np
import pytest
import torch
from torchrl.envs import StepCounter, VmasEnv

from recordkit import (
    EpisodeStats,
    RecordkitWarning,
    open_run,
)
from tests.support.episodes import Edit
from tests.support.painted import (
    Painted,
    run,
    total_reward,
    wrap,
)


def curve(logger, name):
    return [column.tolist() for column in open_run(logger.run_dir).scalars(name)]


def test_episode_stats(logger):
    bonus = Edit(lambda data, step: data.set(("info", "bonus"), torch.full([2], 2.0)))
    env = wrap(
        Painted([2, 9]),
        bonus,
        EpisodeStats(logger, "train", reward_keys=[("info", "bonus")]),
        StepCounter(3),
    )
    run(env, 7), env.close()
    assert curve(logger, "train/length") == [[4, 8, 12], [2, 2, 2]]
    assert curve(logger, "train/return")[1] == [1.5] * 3
    assert curve(logger, "train/reward/info/bonus")[1] == [4] * 3
    # The recorder comes before the StepCounter, so it sees only that the other env is reset.
    assert curve(logger, "train/cut/length") == [[6, 12], [3, 3]]
    assert curve(logger, "train/cut/return")[1] == [6, 6]
    assert curve(logger, "train/cut/reward/info/bonus")[1] == [6, 6]
    with pytest.warns(RecordkitWarning, match="reward_keys names 'bonus'"):
        wrap(Painted(), EpisodeStats(logger, reward_keys=["bonus"])).rollout(1)


def test_episode_stats_per_agent(logger):
    env = wrap(VmasEnv("navigation", num_envs=1, n_agents=2, max_steps=4), EpisodeStats(logger))
    sums = env.rollout(4)["next", "agents", "reward"].sum((0, 1, 3)).tolist()
    env.close()
    assert [curve(logger, f"episode/return/agents/{i}")[1][0] for i in range(2)] == pytest.approx(
        sums, abs=1e-6
    )


def test_episode_stats_of_thousands_of_envs_are_windowed(logger):
    env = wrap(Painted([3] * 2048, pixels=None), EpisodeStats(logger))
    run(env, 6), env.close()
    returns = np.array([total_reward(index, 3) for index in range(2048)])
    for suffix, statistic in (("", np.mean), ("_min", np.min), ("_max", np.max), ("_std", np.std)):
        assert curve(logger, f"episode/return{suffix}") == [[6144, 12288], [statistic(returns)] * 2]
