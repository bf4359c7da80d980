import copy

import gymnasium
import numpy as np
import pytest
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from recordkit import annotate, open_run, record
from tests.support.gym_painted import GymPainted
from tests.support.painted import clips, episode
from tests.support.truth import Truth, assert_painted, recording


def forked(makers):
    return SubprocVecEnv(makers, start_method="fork")


@pytest.mark.parametrize("place", ["plain", "under", "over"])
@pytest.mark.parametrize("kind", [DummyVecEnv, forked])
def test_it_stores_what_the_vec_env_returned(tmp_path, kind, place):
    def make():
        return make_vec_env(
            "CartPole-v1", 3, 0, env_kwargs={"max_episode_steps": 15}, vec_env_cls=kind
        )

    options = {"video": False, "info_keys": ["episode"]}
    if place == "over":
        env, twin = record(VecNormalize(make()), tmp_path, **options), VecNormalize(make())
    else:
        env, twin = record(make(), tmp_path, **options), make()
    env = VecNormalize(env) if place == "under" else env
    truth, before, random = Truth(), twin.reset(), np.random.default_rng(0)
    env.reset()
    for step in range(40):
        actions = random.integers(2, size=3)
        annotate(env, value=actions / 2)
        if step % 2:
            env.step(actions)
        else:
            env.step_async(actions)
            env.step_wait()
        after, rewards, dones, infos = twin.step(actions)
        for i, info in enumerate(infos):
            values = {"observation": before[i], "action": actions[i], "value": actions[i] / 2}
            values["next", "observation"] = info.get("terminal_observation", after[i])
            values["next", "reward"] = rewards[i]
            values |= {("next", "episode", "r"): info["episode"]["r"]} if dones[i] else {}
            timed_out = info["TimeLimit.truncated"]
            truth.step(i, values, dones[i] and not timed_out, timed_out)
        before = after
    env.close()
    twin.close()
    episodes = truth.assert_stored(tmp_path)
    assert {"terminated", "truncated"} <= set(truth.ends.values())
    assert (episodes[0].provenance["env"], episodes[0].provenance["fps"]) == ("CartPole-v1", 50)
    assert len(open_run(tmp_path).scalars("train/last/episode/l")[0]) == len(truth.ends)


def test_steps_match_num_timesteps(tmp_path):
    env = record(make_vec_env("CartPole-v1", 4, seed=0), tmp_path, video=False)
    model = PPO("MlpPolicy", env, n_steps=512, n_epochs=1, batch_size=2048, seed=0).learn(2048)
    env.close()
    episodes, (steps, lengths) = recording(tmp_path), open_run(tmp_path).scalars("train/length")
    assert episodes.summary()["length"].sum() == model.num_timesteps == 2048
    assert set(episodes.summary()["env"]) == {0, 1, 2, 3}
    ended = episodes.filter(end="terminated")
    assert sorted(steps) == sorted(episode.global_step + 4 * episode.length for episode in ended)
    assert 1900 < steps[-1] <= 2048
    assert sorted(lengths) == sorted(info["l"] for info in model.ep_info_buffer)


@pytest.mark.parametrize("place", ["under", "over"])
def test_its_trainer_finds_the_normalisation(tmp_path, place):
    base = make_vec_env("CartPole-v1", 2, seed=0)
    if place == "over":
        env = record(VecNormalize(base), tmp_path, video=False)
    else:
        env = VecNormalize(record(base, tmp_path, video=False))
    evaluated = VecNormalize(make_vec_env("CartPole-v1", 1, seed=0), training=False)
    model = DQN("MlpPolicy", env, learning_starts=20, buffer_size=100, seed=0)
    model.learn(60, callback=EvalCallback(evaluated, eval_freq=20, n_eval_episodes=1, verbose=0))
    model.get_vec_normalize_env().save(tmp_path / "statistics.pkl")
    assert (
        VecNormalize.load(tmp_path / "statistics.pkl", base).obs_rms.count
        > evaluated.obs_rms.count
        > 40
    )
    env.training, count = False, env.obs_rms.count
    env.step(np.zeros(2, int))
    assert env.obs_rms.count == count


@pytest.mark.parametrize("kind", [DummyVecEnv, forked])
def test_only_the_filmed_sub_env_is_rendered(tmp_path, kind):
    env = record(
        kind([lambda: GymPainted(3, 0), lambda: GymPainted(2, 1)]), tmp_path, overlay=False
    )
    env.reset()
    for _ in range(9):
        env.step(np.zeros(2, int))
    assert env.get_attr("renders") == [4, 0]
    env.close()
    assert clips(tmp_path, "train_env0") == [episode(0, 0, 2)]
    assert_painted(tmp_path, at_least=7)


@pytest.mark.parametrize("kind", [None, DummyVecEnv, forked])
def test_pong_under_a_frame_skip(tmp_path, kind):
    import ale_py
    from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv

    gymnasium.register_envs(ale_py)

    def make():
        return gymnasium.wrappers.TransformObservation(
            MaxAndSkipEnv(gymnasium.make("ALE/Pong-v5", frameskip=1), skip=4),
            lambda frame: frame[30:198:2, :84, :1],
            gymnasium.spaces.Box(0, 255, (84, 84, 1), np.uint8),
        )

    env = record(kind([make]) if kind else make(), tmp_path)
    env.reset()
    env.step(np.zeros(1, int) if kind else 0)
    env.close()
    [(_, clip)] = open_run(tmp_path).clips("train")
    first = recording(tmp_path)[0]
    assert clip.fps == first.provenance["fps"] == 15 and clip.info["frames"] == 2
    assert first.provenance["names"]["action"][:3] == ["NOOP", "FIRE", "RIGHT"]
    assert first["observation"].shape == (1, 84, 84, 1)
    assert {
        column.encoding
        for (_, key), column in first._shard.columns.items()
        if key[-1] == "observation"
    } == {"zstd"}


def test_annotations_reach_sub_envs_that_are_recorded_each_by_itself(tmp_path):
    env = DummyVecEnv(
        [lambda i=i: record(GymPainted(3, i), tmp_path, video=False) for i in range(2)]
    )
    env.reset()
    annotate(env, value=np.array([5.0, 6.0]))
    env.step(np.zeros(2, int))
    env.close()
    assert sorted(
        (episode["observation"][0, 0], episode["value"][0]) for episode in recording(tmp_path)
    ) == [(0, 5), (1, 6)]


def test_a_copy_of_a_paused_env_is_paused(tmp_path):
    env = record(DummyVecEnv([GymPainted]), tmp_path, video=False)
    env.pause()
    twin = copy.deepcopy(env)
    twin.reset(), twin.step(np.zeros(1, int))
    assert twin.stats()["frames"] == 0
    twin.close(), env.close()


class Reporting(gymnasium.Wrapper):
    """Its second sub-env succeeds in its third episode, and says so only at the end."""

    def step(self, action):
        *outputs, terminated, truncated, info = self.env.step(action)
        info |= {"reward_ctrl": -0.5, "reward_model": "large"}
        info |= {"is_success": (self.env.index, self.env.episode) == (1, 2)} if terminated else {}
        return *outputs, terminated, truncated, info


@pytest.mark.parametrize("kind", [DummyVecEnv, forked])
def test_success_and_reward_terms_are_kept_by_default(tmp_path, kind):
    makers = [lambda i=i: Reporting(GymPainted(3 + i, i)) for i in range(2)]
    env = record(kind(makers), tmp_path, video=False)
    env.reset()
    for _ in range(24):
        env.step(np.zeros(2, int))
    env.close()
    episodes = recording(tmp_path)
    assert [(episode.env, episode.number) for episode in episodes.where("success")] == [(1, 2)]
    assert {key[-1] for key in episodes[0].schema}.isdisjoint({"bonus", "reward_model"})
    assert set(open_run(tmp_path).scalars("train/reward/reward_ctrl")[1]) == {-1.5, -2}
