"""``restore``, ``find_divergence`` with no seed, and ``run_again``."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from torchrl.envs import GymEnv, RewardSum, StepCounter, TransformedEnv

import recordkit
from recordkit import InputError, ReplayError, find_divergence, run_again
from tests.support.playing import DOT_STATE, NAMES, Dot, episodes_of, make, make_dot, play, recorded


def assert_goes_on_as_recorded(env, episode, step):
    for action, seen in zip(episode["action"][step:], episode["next/observation"][step:]):  # noqa: B905
        assert np.array_equal(env.step(action)[0], seen)


@pytest.mark.parametrize("name", NAMES)
def test_the_recorded_actions_then_give_the_recorded_observations(tmp_path, name):
    episode = recorded(make(name), tmp_path, (5, 150))[1]
    env = make(name)
    for step in (episode.length // 2, 0):
        env.reset(seed=99)
        assert np.array_equal(episode.restore(env, step=step), episode["observation"][step])
        assert_goes_on_as_recorded(env, episode, step)
    assert np.array_equal(episode.restore(env, -1), episode["observation"][-1])
    assert np.array_equal(episode.restore(env, episode.length), episode["next/observation"][-1])
    assert find_divergence(make(name), episode) is None
    with pytest.raises(InputError, match="no stored step"):
        episode.restore(env, episode.length + 1)


def test_the_time_limit_is_restored_too(tmp_path):
    episode = recorded(gymnasium.make("Pendulum-v1"), tmp_path, [200])[0]
    env = gymnasium.make("Pendulum-v1")
    episode.restore(env, 198)
    assert [env.step(action)[3] for action in episode["action"][198:]] == [False, True]


def test_poses_keep_a_replay_from_drifting(tmp_path):
    """An action that is off by a rounding error imitates another machine."""
    episode = recorded(gymnasium.make("HalfCheetah-v5"), tmp_path, [600])[0]
    env = wrappers.TransformAction(gymnasium.make("HalfCheetah-v5"), lambda it: it * scale, None)
    scale = np.float64(1 + 1e-7)
    assert find_divergence(env, episode, atol=0.01) is not None
    assert np.allclose(episode.restore(env, 590), episode["observation"][590], atol=1e-5)
    scale = 1.1
    with pytest.raises(ReplayError, match="departs at step 0"):
        episode.restore(env, 590)


def test_hidden_randomness_is_caught_even_with_poses(tmp_path):
    def shaky():
        env = gymnasium.make("Pendulum-v1")
        noise = np.random.default_rng()
        return wrappers.TransformAction(env, lambda it: it / 2 + noise.uniform(0.1, 1), None)

    episode = recorded(shaky(), tmp_path)[1]
    with pytest.raises(ReplayError, match="departs at step"):
        episode.restore(shaky(), 6)
    with pytest.raises(ReplayError, match="under TransformAction, which this env lacks"):
        episode.restore(gymnasium.make("Pendulum-v1"), 6)


def test_under_a_normaliser_the_pose_is_what_is_checked(tmp_path):
    def normalised():
        return wrappers.NormalizeReward(wrappers.NormalizeObservation(make("HalfCheetah-v5")))

    episode, plain = recorded(normalised(), tmp_path)[1], make("HalfCheetah-v5")
    env = normalised()
    episode.restore(env, 5)
    play(plain, (6, 5))
    assert np.array_equal(env.unwrapped.data.qpos, plain.unwrapped.data.qpos)


def test_a_start_that_was_set_by_hand(tmp_path):
    class Tilted(gymnasium.Wrapper):
        def reset(self, **kwargs):
            self.env.reset(**kwargs)
            self.unwrapped.state = np.random.default_rng().uniform(-0.1, 0.1, 4)
            return self.unwrapped.state.astype(np.float32), {}

    episode = recorded(Tilted(gymnasium.make("CartPole-v1")), tmp_path)[1]
    env = gymnasium.make("CartPole-v1")
    episode.restore(env, 2)
    assert_goes_on_as_recorded(env, episode, 2)


def test_sizes_that_a_wrapper_drew_are_set_again(tmp_path):
    class Randomised(gymnasium.Wrapper):
        def reset(self, **kwargs):
            self.unwrapped.length = self.np_random.uniform(0.3, 1.5)
            return self.env.reset(**kwargs)

    inner, env = (Randomised(gymnasium.make("CartPole-v1")) for _ in range(2))
    episode = recorded(inner, tmp_path)[1]
    episode.restore(env, 2)
    assert env.unwrapped.length == inner.unwrapped.length
    assert_goes_on_as_recorded(env, episode, 2)


def test_an_episode_that_was_joined_late_gets_its_target_back(tmp_path):
    from dm_control import suite

    env = recordkit.record(suite.load("reacher", "hard"), tmp_path, video=False)
    env.pause(), env.reset(), env.step(np.ones(2)), env.resume()
    env.step(np.ones(2)), env.step(np.ones(2)), env.close()
    episode = episodes_of(tmp_path)[0]
    seen = episode.restore(suite.load("reacher", "hard"), 1).observation
    assert not episode.from_reset and np.allclose(seen["to_target"], episode["to_target"][1])


def test_run_again_keeps_each_kind_of_time_limit(tmp_path):
    from dm_control import suite

    counted = TransformedEnv(GymEnv("Pendulum-v1", frame_skip=2), StepCounter(12))
    counted = recordkit.record(counted, tmp_path / "a", video=False)
    counted.rollout(99), counted.close()
    task = suite.load("pendulum", "swingup", {"time_limit": 0.1})
    task = recordkit.record(task, tmp_path / "b", video=False)
    task.reset(), task.step(np.zeros(1)), task.close()
    batch = gymnasium.make_vec("CartPole-v1", 2, max_episode_steps=7)
    batch = recordkit.record(batch, tmp_path / "c", video=False)
    batch.reset(), batch.step(np.ones(2, int)), batch.close()
    policies = [lambda _: np.zeros(1, "f4"), lambda _: np.zeros(1), balance]
    lengths = [
        run_again(episodes_of(tmp_path / name)[0], policy, tmp_path / name)[0].length
        for name, policy in zip("abc", policies, strict=True)
    ]
    assert lengths[0] == episodes_of(tmp_path / "a")[0].length
    assert lengths[1:] == [5, 7]


def test_run_again_refuses_before_it_runs(tmp_path):
    episodes = recorded(wrappers.NormalizeObservation(gymnasium.make("CartPole-v1")), tmp_path)
    for policy, make_env in ((None, None), (balance, "CartPole-v1")):
        with pytest.raises(InputError, match="must be a function"):
            run_again(episodes, policy, tmp_path, make_env=make_env)
    with pytest.raises(recordkit.ReplayError, match="no statistics"):
        run_again(episodes, balance, tmp_path, max_steps=2)


def test_options_are_given_again(tmp_path):
    env = recordkit.record(gymnasium.make("Dot-v0"), tmp_path, video=False)
    play(env, (2, 4), options={"shift": np.float32(50), "unused": (1, np.arange(2))})
    episode = episodes_of(tmp_path)[1]
    assert episode.restore(Dot()) == episode["observation"][0] > 50
    env = recordkit.record(gymnasium.make("Dot-v0"), tmp_path / "b", video=False)
    play(env, [2], options={"then": print})
    with pytest.raises(ReplayError, match="builtin_function_or_method among its options"):
        episodes_of(tmp_path / "b")[0].restore(Dot())


@pytest.mark.parametrize("name", ["CartPole-v1", "LunarLander-v3", "FrozenLake-v1"])
def test_on_torchrl_and_across_the_two_libraries(tmp_path, name):
    def make_env():
        return TransformedEnv(GymEnv(name), StepCounter()).append_transform(RewardSum())

    env = recordkit.record(make_env(), tmp_path, video=False)
    env.set_seed(1)
    env.rollout(3), env.rollout(8)
    env.close()
    episode, env = episodes_of(tmp_path)[1], make_env()
    state, steps = episode.restore(env, 1), episode.tensordict()
    assert state["step_count"] == 1 and state["episode_reward"] == steps[1]["episode_reward"]
    stepped = env.step(state.set("action", steps[1]["action"]))
    assert torch.equal(stepped["next", "observation"], steps[1]["next", "observation"])
    assert find_divergence(make_env(), episode) is None
    assert find_divergence(gymnasium.make(name), episode) is None


def test_state_restores_what_no_replay_can(tmp_path):
    env = recordkit.record(Dot(shaky_from=0), tmp_path, video=False, state=DOT_STATE)
    play(env, [9])
    episode, other = episodes_of(tmp_path)[0], Dot(shaky_from=0)
    with pytest.raises(ReplayError, match=r"departs at step 0.*state="):
        episode.restore(other, 7)
    assert episode.restore(other, 7, state=DOT_STATE) == other.place == episode["observation"][7]
    assert other.steps == 7
    # The env that is being recorded knows its functions, and stores what it then truly does.
    seen = episode.restore(env, 4)
    after = env.step(1)[0]
    env.close()
    last = episodes_of(tmp_path)[-1]
    assert last["observation"] == seen == episode["observation"][4]
    assert last["next/observation"] == after


def test_the_wrong_env_is_refused(tmp_path):
    episode = recorded(gymnasium.make("CartPole-v1"), tmp_path)[0]
    for env, words in (
        (gymnasium.make("MountainCar-v0"), "departs at step 0"),
        (gymnasium.make_vec("CartPole-v1", 2, "sync"), "not a batch"),
        ("CartPole-v1", "not in a str"),
    ):
        with pytest.raises(ReplayError, match=words):
            episode.restore(env, 2)


def balance(observation):
    return int(observation[2] + observation[3] > 0)


def test_run_again_pairs_two_policies_on_the_same_starts(tmp_path):
    chosen = recorded(gymnasium.make("CartPole-v1"), tmp_path, [99] * 6).worst(3)
    good = run_again(chosen, balance, tmp_path, max_steps=60)
    bad = run_again(chosen, lambda observation: 0, tmp_path)
    for original, better, worse in zip(chosen, good, bad, strict=True):
        labels = {"original": original.id, "original_return": original.total_reward}
        assert better.labels == worse.labels == labels
        assert np.array_equal(better["observation"][0], original["observation"][0])
        assert np.array_equal(worse["observation"][0], original["observation"][0])
        assert (better.length, better.end, worse.end) == (60, "cut", "terminated")
        assert find_divergence(gymnasium.make("CartPole-v1"), better) is None
    assert len(good.where("return > label.original_return")) == 3
    assert len(episodes_of(tmp_path, "again")) == 6


def test_run_again_on_torchrl_and_with_own_envs(tmp_path):
    chosen = recorded(gymnasium.make("Pendulum-v1"), tmp_path)

    def still(state):
        return state.set("action", torch.zeros(1))

    again = run_again(chosen, still, tmp_path / "b", make_env=lambda: GymEnv("Pendulum-v1"))
    assert [episode.length for episode in again] == [200, 200]
    assert np.array_equal(again[1]["observation"][0], chosen[1]["observation"][0])
    dots = recorded(Dot(), tmp_path / "c")
    with pytest.raises(ReplayError, match="make_env="):
        run_again(dots, lambda observation: 1, tmp_path / "c")
    again = run_again(dots[::-1], lambda observation: 1, tmp_path / "c", make_env=make_dot)
    assert again[0]["observation"][0] == dots[1]["observation"][0]


@pytest.mark.parametrize(("step", "repeated"), [(3, 3), (-2, 4), (-50, 0)])
def test_run_again_hands_over_at_a_step_and_is_no_restart(tmp_path, step, repeated):
    [episode] = recorded(gymnasium.make("LunarLander-v3"), tmp_path, [6])
    [again] = run_again(episode, lambda observation: 2, tmp_path, step=step, max_steps=5)
    assert again["action"].tolist() == [*episode["action"][:repeated], *[2] * 5]
    assert np.array_equal(
        again["observation"][: repeated + 1], episode["observation"][: repeated + 1]
    )
    assert find_divergence(gymnasium.make("LunarLander-v3"), again) is None
    assert not recordkit.open_run(tmp_path).restarts
    with pytest.raises(InputError, match="shorter"):
        run_again(episode, balance, tmp_path, step=6)
