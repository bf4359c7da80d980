"""Real robots' success is kept, and can be asked for, with no option."""

import gymnasium
import gymnasium_robotics
import metaworld.policies
import numpy as np
import pytest
from tianshou.env import DummyVectorEnv

from recordkit import open_run, record
from tests.support.truth import recording
from tests.support.worlds import differing_pixels

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN", "ignore:Constant.s. may be too high")
gymnasium.register_envs(gymnasium_robotics)
STEPS = 80


def fetch():
    return gymnasium.make("FetchReach-v4", max_episode_steps=STEPS)


def reach_goal(observation):
    return np.clip([*10 * (observation["desired_goal"] - observation["achieved_goal"]), 0], -1, 1)


def meta_world():
    return gymnasium.make("Meta-World/MT1", env_name="reach-v3", seed=0, max_episode_steps=STEPS)


ROBOTS = {
    "Fetch": (fetch, reach_goal, "is_success"),
    "Meta-World": (meta_world, metaworld.policies.SawyerReachV3Policy().get_action, "success"),
}


@pytest.mark.parametrize("is_batch", [False, True], ids=["alone", "in Tianshou's batch"])
@pytest.mark.parametrize("robot", ROBOTS)
def test_success_is_kept_by_default(tmp_path, robot, is_batch):
    make, expert, name = ROBOTS[robot]
    env, reported = (
        record(DummyVectorEnv([make]) if is_batch else make(), tmp_path, video=False),
        [],
    )

    def step(action):
        return [rows[0] for rows in env.step(action[None])] if is_batch else env.step(action)

    for number in range(4):
        observation = env.reset(seed=number)[0]
        observation, steps = observation[0] if is_batch else observation, []
        for _ in range(STEPS):
            observation, reward, *_, info = step(expert(observation) if number % 2 else -np.ones(4))
            steps.append((reward, info[name]))
        reported.append(np.array(steps).T)
    env.close()
    episodes = recording(tmp_path)
    for episode, (rewards, successes) in zip(episodes, reported, strict=True):
        assert episode.total_reward == pytest.approx(rewards.sum(), rel=1e-5)
        assert episode["next", name].tolist() == successes.tolist()
    assert [episode.number for episode in episodes.where("success")] == [1, 3]
    assert [episode.number for episode in episodes.where("not success")] == [0, 2]
    assert open_run(tmp_path).scalars("train/success_rate")[1][-1] == 0.5


def test_meta_world_is_drawn_with_its_goal_and_restored(tmp_path):
    def make():
        sizes = {"render_mode": "rgb_array", "width": 128, "height": 128, "camera_name": "corner2"}
        return gymnasium.make("Meta-World/MT1", env_name="push-v3", seed=0, **sizes)

    env, expert = record(make(), tmp_path, video=False), metaworld.policies.SawyerPushV3Policy()
    for _ in range(3):
        observation, live = env.reset()[0], [env.render()]
        for _ in range(6):
            observation = env.step(expert.get_action(observation))[0]
            live.append(env.render())
    env.close()
    episode = recording(tmp_path)[2]
    assert max(differing_pixels(*pair) for pair in zip(episode.frames(), live, strict=True)) <= 2
    assert differing_pixels(live[0], live[-1]) > 50
    for step in (0, 4):
        other = make()
        np.testing.assert_allclose(episode.restore(other, step), episode["observation"][step])
        after = other.step(episode["action"][step])[0]
        np.testing.assert_allclose(after, episode["next", "observation"][step], atol=1e-6)
