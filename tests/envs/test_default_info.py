"""Success and Gymnasium's reward terms are kept without being named."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv

from recordkit import open_run, record
from tests.support.truth import recording

LENGTH, EPISODES = 5, 12


class Reporting(gymnasium.Env):
    """``report`` gives the info from the episode's number and its step."""

    observation_space = action_space = gymnasium.spaces.Box(0, 99, (1,))

    def __init__(self, report):
        self.report, self.number = report, -1

    def reset(self, *, seed=None, options=None):
        self.number, self.age = self.number + 1, 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.age += 1
        info = self.report(self.number, self.age)
        return np.ones(1, np.float32), 1.0, self.age == LENGTH, False, info


BATCHES = {
    "single": lambda make: make(),
    "next step": lambda make: SyncVectorEnv([make] * 2),
    "same step": lambda make: SyncVectorEnv([make] * 2, autoreset_mode=AutoresetMode.SAME_STEP),
    "SB3": lambda make: DummyVecEnv([make] * 2),
}


def play(folder, report, batch="single", **options):
    env = record(BATCHES[batch](lambda: Reporting(report)), folder, video=False, **options)
    env.reset()
    for _ in range(EPISODES):
        for _ in range(LENGTH + (batch == "next step")):
            env.step(np.zeros(1 if batch == "single" else (2, 1), np.float32))
        if batch == "single":
            env.reset()
    env.close()
    return recording(folder).filter(env=0).sort("number")


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("name", ["success", "is_success"])
def test_success_and_terms_are_kept_also_if_they_first_come_late(tmp_path, batch, name):
    def report(number, age):
        late = {name: True, "reward_goal": 7.0} if number == 9 and age == LENGTH else {}
        return {"reward_ctrl": -age / 2, "x_position": 3.0} | late

    episodes = play(tmp_path, report, batch)
    assert [episode.number for episode in episodes.where("success")] == [9]
    assert [episode.number for episode in episodes.where("sum(next/reward_goal) == 7")] == [9]
    for episode in episodes:
        assert episode["next", "reward_ctrl"].tolist() == [-0.5, -1, -1.5, -2, -2.5]
        assert ("next", "x_position") not in episode and list(episode.returns) == ["reward"]
    run = open_run(tmp_path)
    assert set(run.scalars("train/reward/reward_ctrl")[1]) == {-7.5}
    assert max(run.scalars("train/reward/reward_goal")[1]) == 7


def test_a_success_that_is_none_until_it_is_known_is_kept(tmp_path):
    episodes = play(tmp_path, lambda number, age: {"success": None if number < 9 else number == 10})
    assert [episode.number for episode in episodes.where("success")] == [10]


def test_what_only_has_such_a_name_is_left_out(tmp_path):
    odd = {
        "reward_model": object(),
        "reward_info": {"a": 1},
        "reward_sum": 3.0,
        7: 1,
        "success": "no",
    }
    episode = play(tmp_path, lambda number, age: odd)[0]
    assert {key[-1] for key in episode.schema} == {
        *("observation", "action", "reward", "done", "terminated", "truncated")
    }


def test_episode_keys_leave_them_out_of_the_episodes_but_not_of_the_curves(tmp_path):
    episodes = play(tmp_path, lambda *_: {"success": 1, "reward_a": 2}, episode_keys=["action"])
    assert list(episodes[0].schema) == [("action",)]
    run = open_run(tmp_path)
    assert set(run.scalars("train/success_rate")[1]) == {1}
    assert set(run.scalars("train/reward/reward_a")[1]) == {10}


def test_the_terms_of_half_cheetah_add_up_to_its_reward(tmp_path):
    env = record(gymnasium.make("HalfCheetah-v5", max_episode_steps=30), tmp_path)
    env.reset(seed=0)
    for _ in range(30):
        env.step(env.action_space.sample())
    env.close()
    episode = recording(tmp_path)[0]
    terms = episode["next", "reward_forward"] + episode["next", "reward_ctrl"]
    np.testing.assert_allclose(terms, episode["next", "reward"][:, 0], atol=1e-6)
