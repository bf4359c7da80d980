"""Pictures that are drawn afterwards, against those that the env showed while it ran."""

import itertools
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import SyncVectorEnv
from torchrl.envs import (
    DMControlEnv,
    DoubleToFloat,
    FrameSkipTransform,
    GymEnv,
    ObservationNorm,
    SerialEnv,
    StepCounter,
    TransformedEnv,
)

import recordkit
import recordkit.gym
from recordkit import ReplayError
from tests.support.playing import (
    DOT_STATE,
    NAMES,
    SMALL,
    Dot,
    assert_close_pictures,
    assert_equal_pictures,
    episodes_of,
    make,
    make_dot,
    play,
    psnr,
    recorded,
    without_sparks,
)


def check(name):
    return assert_close_pictures if name in ("HalfCheetah-v5", "Ant-v5") else assert_equal_pictures


@pytest.mark.parametrize("name", NAMES)
def test_under_wrappers_and_with_no_render_mode(tmp_path, name):
    twin = make(name, render_mode="rgb_array")
    live = play(twin, (3, 5), partial(without_sparks, twin))
    episodes = recorded(make(name), tmp_path, (3, 5))
    assert episodes[1].cameras() == []
    camera = episodes[1].camera()
    assert camera.is_drawn and camera.name == "drawn afterwards"
    check(name)(camera.frames(), live[1])


@pytest.mark.parametrize("name", ["CartPole-v1", "Acrobot-v1", "MountainCar-v0", "FrozenLake-v1"])
def test_with_no_wrappers(tmp_path, name):
    env = gymnasium.make(name, render_mode="rgb_array")
    live = play(recordkit.record(env, tmp_path, video=False), (4, 30), env.render)
    assert_equal_pictures(episodes_of(tmp_path)[1].frames(), live[1])


class Noting(gymnasium.Wrapper):
    """Notes each episode's pictures, whoever resets it. Like a recorder, it changes nothing."""

    def __init__(self, env):
        super().__init__(env)
        self.films = []

    def _recorders(self):
        return []

    def reset(self, **kwargs):
        result = self.env.reset(**kwargs)
        self.films.append([without_sparks(self.env)])
        return result

    def step(self, action):
        result = self.env.step(action)
        self.films[-1].append(without_sparks(self.env))
        return result


@pytest.mark.parametrize(
    "name, mode",
    [
        *itertools.product(["CartPole-v1", "LunarLander-v3"], ["NextStep", "SameStep"]),
        ("Pendulum-v1", "Disabled"),
        ("HalfCheetah-v5", "SameStep"),
        ("Ant-v5", "NextStep"),
    ],
)
def test_in_a_vector_env(tmp_path, name, mode):
    def sub(limit, is_noted):
        env = make(name, max_episode_steps=limit, render_mode="rgb_array")
        return Noting(env) if is_noted else env

    batch = SyncVectorEnv([partial(sub, 6, False), partial(sub, 8, True)], autoreset_mode=mode)
    env = recordkit.record(batch, tmp_path, video=False)
    env.action_space.seed(0)
    env.reset(seed=5)
    for _ in range(10):
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if mode == "Disabled" and (terminated | truncated).any():
            env.reset(options={"reset_mask": terminated | truncated})
    env.close()
    own = episodes_of(tmp_path).where("env == 1")
    assert [episode.seed for episode in own][:2] == [6, None] and own[1].end != "cut"
    check(name)(own[1].frames(), batch.envs[1].films[1])


@pytest.mark.parametrize("count", [3, 600])
def test_in_the_vector_env_that_is_written_in_numpy(tmp_path, count):
    batch = gymnasium.make_vec("CartPole-v1", count)
    env = recordkit.record(batch, tmp_path, video=False)
    env.reset(seed=0)
    for _ in range(25):
        env.step(np.ones(count, int))
    env.close()
    episode = episodes_of(tmp_path).where("env == 2 and number == 1")[0]
    single = gymnasium.make("CartPole-v1", render_mode="rgb_array")
    assert np.array_equal(episode.restore(single), episode["observation"][0])
    live = [single.render()]
    for action, observation in zip(episode["action"], episode["next/observation"], strict=True):
        assert np.array_equal(single.step(action)[0], observation)
        live.append(single.render())
    assert_equal_pictures(episode.frames(), live)
    assert recordkit.find_divergence(single, episode) is None


@pytest.mark.parametrize("name", ["CartPole-v1", "LunarLander-v3"])
@pytest.mark.parametrize("kind", ["single", "serial", "vector"])
def test_on_torchrl(tmp_path, name, kind):
    from torchrl.envs import GymWrapper

    noted = []

    def sub():
        noted.append(Noting(gymnasium.make(name, render_mode="rgb_array", max_episode_steps=6)))
        return noted[-1]

    base = {
        "single": lambda: GymWrapper(sub()),
        "serial": lambda: SerialEnv(2, lambda: GymWrapper(sub())),
        "vector": lambda: GymWrapper(SyncVectorEnv([sub, sub], autoreset_mode="SameStep")),
    }[kind]()
    env = recordkit.record(TransformedEnv(base, StepCounter()), tmp_path, video=False)
    env.set_seed(4)
    env.rollout(12, break_when_any_done=False)
    env.close()
    episodes = episodes_of(tmp_path).where(f"env == {int(kind != 'single')}")
    live = [film for film in noted[-1].films if len(film) > 1]
    assert episodes[0].seed is not None and episodes[1].seed is None
    assert kind != "single" or episodes[0].seed == 4
    assert_equal_pictures(episodes[1].frames(), live[-1])


@pytest.mark.parametrize("by_transform", [False, True])
def test_under_torchrls_frame_skip(tmp_path, by_transform):
    base = GymEnv("FrozenLake-v1", frame_skip=1 if by_transform else 3)
    env = TransformedEnv(base, FrameSkipTransform(3)) if by_transform else base
    env = recordkit.record(env, tmp_path, video=False)
    steps = len(env.rollout(5))
    env.close()
    assert len(list(episodes_of(tmp_path)[0].frames())) == steps + 1


def test_poses_need_none_of_the_wrappers(tmp_path):
    base = GymEnv("Pendulum-v1", render_mode="rgb_array")
    env = TransformedEnv(base, ObservationNorm(1.0, 3.0, in_keys=["observation"]))
    env = recordkit.record(env, tmp_path, video=False)
    state, live = env.reset(), [base.render()]
    for _ in range(4):
        state = env.step_mdp(env.rand_step(state))
        live.append(base.render())
    env.close()
    assert_equal_pictures(episodes_of(tmp_path)[0].frames(), live)


def test_on_stable_baselines3(tmp_path):
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    def sub():
        return Noting(gymnasium.make("CartPole-v1", render_mode="rgb_array", max_episode_steps=4))

    batch = DummyVecEnv([sub, sub])
    env = recordkit.record(VecNormalize(batch), tmp_path, video=False)
    env.reset()
    for _ in range(9):
        env.step(np.ones(2, int))
    env.close()
    episode = episodes_of(tmp_path).where("env == 1")[1]
    assert_equal_pictures(episode.frames(), batch.envs[1].films[1])


@pytest.mark.parametrize("stack", ["dm_env", "torchrl", "shimmy"])
def test_on_dm_control_whose_target_is_in_the_model(tmp_path, stack):
    from dm_control import suite

    live = []
    if stack == "shimmy":
        import shimmy  # noqa: F401

        env = gymnasium.make("dm_control/reacher-hard-v0", render_mode="rgb_array")
        live = play(recordkit.record(env, tmp_path, video=False), (1, 4), env.render)[1]
    elif stack == "dm_env":
        env = recordkit.record(suite.load("reacher", "hard"), tmp_path, video=False)
        env.reset(), env.step(np.ones(2)), env.reset()
        for _ in range(4):
            live.append(env.physics.render(camera_id=0))
            env.step(np.ones(2))
        live.append(env.physics.render(camera_id=0))
        env.close()
    else:
        base = DMControlEnv("reacher", "hard")
        env = recordkit.record(TransformedEnv(base, DoubleToFloat()), tmp_path, video=False)
        env.rollout(1)
        state = env.reset()
        for _ in range(4):
            live.append(base.physics.render(camera_id=0))
            state = env.step_mdp(env.rand_step(state))
        live.append(base.physics.render(camera_id=0))
        base.physics.free()  # Left to the cycle collector, dm_control's renderer hangs.
        env.close()
    episode = episodes_of(tmp_path)[1]
    assert_equal_pictures(episode.frames(), live)
    if stack != "shimmy":
        step = episode.restore(suite.load("reacher", "hard"), 3)
        assert np.allclose(step.observation["to_target"], episode["to_target"][3])


def test_a_size_a_camera_and_a_changed_model(tmp_path):
    env = gymnasium.make("HalfCheetah-v5", render_mode="rgb_array", camera_name="track", **SMALL)
    env.unwrapped.model.geom_rgba[1:] = (0, 1, 0, 1)
    live = play(recordkit.record(env, tmp_path, video=False), [3], env.render)[0]
    episode = episodes_of(tmp_path)[0]
    assert_close_pictures([episode.camera().picture(at)[0] for at in (3, 2, 1, 0)], live[::-1])
    free = episode.camera("free", size=(160, 200)).picture(2)[0]
    assert free.shape == live[2].shape and psnr(free, live[2]) < 25
    assert episode.camera(size=(600, 700)).picture(0)[0].shape == (600, 700, 3)
    with pytest.raises(ReplayError, match=r"no camera 'side'.*track"):
        episode.camera("side").picture(0)


@pytest.mark.parametrize(
    "options",
    [{"skip": 3}, {"keep": lambda outcome: True}, {"lookback": 4}, {"in_keys": ["reward"]}],
    ids=lambda options: next(iter(options)),
)
def test_with_options_that_store_less(tmp_path, options):
    inner = gymnasium.make("CartPole-v1", render_mode="rgb_array")
    env = recordkit.gym.RecordEpisodes(inner, tmp_path, **options)
    env.reset(seed=0)
    live = [inner.render()]
    for step in range(9):
        env.step(step % 2), env.dump()
        live.append(inner.render())
    if "lookback" in options:
        env.trigger()
    env.close()
    [episode] = recordkit.open_recording(tmp_path)
    steps = [episode.steps[0], *(episode.steps + 1)]
    assert_equal_pictures(episode.frames(), [live[step] for step in steps])
    again = gymnasium.make("CartPole-v1", render_mode="rgb_array")
    if "in_keys" not in options:
        episode.restore(again, steps[2])
        assert np.array_equal(again.render(), live[steps[2]])
        assert again._elapsed_steps == steps[2]


def test_a_replay_stops_where_hidden_randomness_shows(tmp_path):
    env = gymnasium.make("Dot-v0", shaky_from=3, render_mode="rgb_array")
    live = play(recordkit.record(env, tmp_path, video=False), [8], env.render)[0]
    episode, drawn = episodes_of(tmp_path)[0], []
    for _ in range(2):  # The second time, the first pictures are cached.
        drawn.clear()
        with pytest.raises(ReplayError, match=r"step 3, in 'next/observation'.*np_random") as info:
            drawn.extend(episode.frames())
        assert (info.value.step, info.value.key) == (3, ("next", "observation"))
        assert_equal_pictures(drawn, live[:4])
    assert "departs at step 3" in episode._repr_html_()
    with pytest.raises(ReplayError, match="step 3"):
        recordkit.export(episode, tmp_path / "out.mp4")
    assert not (tmp_path / "out.mp4").exists()


def test_state_draws_what_no_replay_can(tmp_path):
    env = Dot("rgb_array", shaky_from=0)
    live = play(recordkit.record(env, tmp_path, video=False, state=DOT_STATE), [5], env.render)[0]
    episode = episodes_of(tmp_path)[0]
    assert_equal_pictures(episode.frames(make_env=make_dot, state=DOT_STATE), live)
    with pytest.raises(ReplayError, match=r"not made by gymnasium\.make.*make_env="):
        episode.frames(state=DOT_STATE)
    with pytest.raises(ReplayError, match=r"get\(env\) does not give.*place"):
        list(episode.frames(make_env=make_dot, state=(DOT_STATE[0], lambda env, state: None)))


def test_a_random_map_and_another_ending_are_caught(tmp_path):
    episode = recorded(gymnasium.make("FrozenLake-v1", map_name=None), tmp_path / "a")[0]
    with pytest.raises(ReplayError, match="begin with different pictures"):
        next(episode.frames())
    lakes = [
        partial(gymnasium.make, "FrozenLake-v1", desc=[row], is_slippery=False)
        for row in ("SHG", "SFG")
    ]
    env = recordkit.record(lakes[0](), tmp_path, video=False)
    env.reset(), env.step(2), env.close()
    with pytest.raises(ReplayError, match="step 0, in 'next/terminated'"):
        list(episodes_of(tmp_path)[0].frames(make_env=lakes[1]))


def test_a_normaliser_is_named_as_the_cause(tmp_path):
    episode = recorded(wrappers.NormalizeObservation(gymnasium.make("Dot-v0")), tmp_path)[1]
    with pytest.raises(ReplayError, match="NormalizeObservation keeps statistics"):
        list(episode.frames())
