import copy
import signal

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl.envs import GymEnv, ParallelEnv

from recordkit import (
    Every,
    InputError,
    RecordkitWarning,
    TensorDictRecorder,
    open_recording,
    open_run,
    record,
)
from recordkit.gym import RecordEpisodes, RecordStats, RecordVideo
from tests.support.episodes import assert_same, observed, stored
from tests.support.gym_painted import GymPainted, vector
from tests.support.painted import Rendered, clips, episode, read_grid, run, total_reward, wrap
from tests.support.processes import python

MODES = ["DISABLED", "NEXT_STEP", "SAME_STEP"]


def play(env, steps):
    env.reset(seed=0)
    for _ in range(steps):
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        done = terminated | truncated
        if isinstance(env, gymnasium.Env):
            done and env.reset()
        elif done.any() and env.metadata["autoreset_mode"].name == "DISABLED":
            env.reset(options={"reset_mask": done})
    env.close()


def test_a_single_env(logger):
    env = RecordEpisodes(
        RecordVideo(GymPainted(3), logger, "eval", skip=2), logger, info_keys=["bonus"]
    )
    assert isinstance(env, gymnasium.Wrapper) and isinstance(env.env, RecordVideo)
    play(copy.deepcopy(env), 7)
    assert clips(logger) == [episode(0, 0, [0, 2, 3]), episode(0, 1, [0, 2, 3]), episode(0, 2, 1)]
    assert observed(logger) == [episode(0, 0, 3), episode(0, 1, 3), episode(0, 2, 1)]
    assert stored(logger)[0]["next", "bonus"].tolist() == [1.5, 3, 4.5]
    assert open_run(logger.run_dir).clips("eval")[0][1].fps == 5


@pytest.mark.parametrize("mode", MODES)
def test_vector_episodes_and_stats(logger, mode):
    env = RecordStats(vector(mode, [2, 5]), logger, reward_keys=["bonus"])
    play(RecordEpisodes(env, logger, info_keys=["bonus"]), 12)
    finished = stored(logger).filter(end="terminated")
    assert [len(finished.filter(env=i)) for i in range(2)] == [4 if mode == "NEXT_STEP" else 6, 2]
    for stored_episode, seen in zip(stored(logger), observed(logger), strict=True):
        assert seen == episode(stored_episode.env, stored_episode.number, stored_episode.length)
        assert stored_episode.total_reward == total_reward(
            stored_episode.env, stored_episode.length
        )
        assert stored_episode["next", "bonus"].tolist() == [
            1.5 * (t + 1) for t in range(stored_episode.length)
        ]
    assert set(open_run(logger.run_dir).scalars("episode/reward/bonus")[1]) == {4.5, 22.5}


@pytest.mark.parametrize("has_pixels", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_vector_clips(logger, mode, has_pixels):
    env = RecordVideo(vector(mode, [2, 5], has_pixels), logger, "eval", make_grid=False)
    lacks = mode == "SAME_STEP" and not has_pixels
    if lacks:
        with pytest.warns(RecordkitWarning, match="terminal frames"):
            play(env, 12)
    else:
        play(env, 12)
    for index, length in enumerate((2, 5)):
        assert clips(logger, f"eval_env{index}")[:2] == [
            episode(index, n, length - lacks) for n in (0, 1)
        ]


def test_a_vector_grid(logger):
    play(RecordVideo(vector("NEXT_STEP", [2, 9]), logger, "eval"), 4)
    [grid] = clips(logger, reader=read_grid)
    assert [tiles[0] for tiles in grid] == episode(0, 0, 2) + episode(0, 1, 1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"episode_trigger": lambda n: n == 1}, [episode(0, 1, 4)]),
        ({"episode_trigger": lambda n: n == 2, "video_length": 2}, [episode(0, 2, 1)]),
        (
            {"step_trigger": lambda n: n == 2, "video_length": 3},
            [[(0, 0, 3), (0, 0, 4), (0, 1, 0)]],
        ),
        ({"step_trigger": lambda n: n == 5}, [episode(0, 1, [2, 3, 4])]),
        ({"when": Every.episodes(2)}, [episode(0, 0, 4), episode(0, 2, 4)]),
    ],
)
def test_gymnasiums_triggers(tmp_path, options, expected):
    play(RecordVideo(GymPainted(4), tmp_path / "run", "eval", **options), 12)
    assert clips(tmp_path / "run") == expected


def test_two_triggers_are_refused(logger):
    with pytest.raises(InputError, match="only one"):
        RecordVideo(GymPainted(), logger, episode_trigger=bool, step_trigger=bool)
    with pytest.raises(InputError, match="Gymnasium env"):
        RecordEpisodes("CartPole-v1", logger)


class Nested(gymnasium.Env):
    observation_space = spaces.Dict(
        arm=spaces.Tuple([spaces.Discrete(9), spaces.Box(0, 9, (2,))]), say=spaces.Text(9)
    )
    action_space = spaces.Dict(grip=spaces.MultiBinary(2))

    def reset(self, *, seed=None, options=None):
        self.t = -1
        return self.step(None)[0], {}

    def step(self, action):
        self.t += 1
        observation = {"arm": (self.t, np.full(2, self.t, np.float32)), "say": f"t{self.t}"}
        return (
            observation,
            1,
            False,
            self.t == 2,
            {"stats": {"speed": self.t and self.t / 2}, "note": "ok"},
        )


@pytest.mark.parametrize("mode", [None, *MODES])
def test_dict_tuple_and_text_spaces(tmp_path, mode):
    modes = gymnasium.vector.AutoresetMode
    env = (
        gymnasium.vector.SyncVectorEnv([Nested] * 2, autoreset_mode=modes[mode])
        if mode
        else Nested()
    )
    play(RecordEpisodes(env, tmp_path, info_keys=["stats"]), 5)
    episode = open_recording(tmp_path)[2 if mode else 1]
    assert episode.end == "truncated" and episode["arm", "0"].tolist() == [0, 1]
    assert episode["next", "say"].tolist() == ["t1", "t2"] and episode["next", "arm", "1"][
        -1
    ].tolist() == [2, 2]
    assert episode["next", "stats", "speed"].tolist() == [0.5, 1] and episode[
        "action", "grip"
    ].shape == (2, 2)


def test_the_keys_and_values_are_torchrls(tmp_path):
    ours = RecordEpisodes(gymnasium.make("Pendulum-v1"), tmp_path / "gym")
    theirs = wrap(GymEnv("Pendulum-v1"), TensorDictRecorder(tmp_path / "torchrl"))
    theirs.base_env._env.reset(seed=0)
    rollout = theirs.rollout(5)
    ours.reset(seed=0), ours.reset()
    for action in rollout["action"]:
        ours.step(action.numpy())
    ours.close()
    assert_same(open_recording(tmp_path / "gym")[0].tensordict(), rollout)


def test_under_stable_baselines3(tmp_path):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    def make():
        return record(gymnasium.make("CartPole-v1", render_mode="rgb_array"), tmp_path / "run")

    env = make_vec_env(make, 2)
    model = PPO("MlpPolicy", env, n_steps=64, seed=0).learn(256)
    env.close()
    run = open_run(tmp_path / "run")
    recording = run.recordings("train")
    assert recording.summary()["length"].sum() == 256 and len(run.clips("train")) == 2
    lengths = sorted(info["l"] for info in model.ep_info_buffer)
    assert sorted(e.length for e in recording.filter(end="terminated")) == lengths
    assert sorted(run.scalars("train/length")[1]) == lengths


def test_ctrl_c_keeps_its_exit_code(tmp_path):
    script = """
        import gymnasium, signal, recordkit
        env = recordkit.record(gymnasium.make("CartPole-v1", render_mode="rgb_array"), "run")
        env.reset(), env.step(0)
        signal.raise_signal(signal.SIGINT)
    """
    assert python(script, tmp_path, check=False).returncode == -signal.SIGINT
    assert open_run(tmp_path / "run").clips("train")[0][1].info["frames"] == 2


@pytest.mark.parametrize(
    "make",
    [lambda: Rendered(3), lambda: ParallelEnv(2, lambda: Rendered(3), mp_start_method="fork")],
)
def test_one_line_on_torchrl(tmp_path, make):
    env = record(make(), tmp_path / "run")
    run(env, 6), env.close()
    logged = open_run(tmp_path / "run")
    [name] = logged.names("clips")
    assert [clip.info["frames"] for _, clip in logged.clips(name)] == [4]
    assert (
        len(logged.recordings("train"))
        == len(logged.scalars("train/return")[0])
        == 2 * env.batch_size.numel()
    )


def test_one_line_without_pictures(tmp_path):
    with pytest.warns(RecordkitWarning, match="render_mode"):
        env = record(GymEnv("CartPole-v1"), tmp_path / "run", video=True)
    rollout = env.rollout(3)
    env.close()
    assert torch.equal(
        open_run(tmp_path / "run").recordings("train")[0].tensordict()["action"], rollout["action"]
    )


def test_no_reward_keys_may_be_spelled_as_on_torchrl(tmp_path):
    env = RecordStats(GymPainted(1), tmp_path, reward_keys=None)
    env.reset()
    env.step(0)
    env.close()
    assert list(open_run(tmp_path).scalars("episode/length")[1]) == [1]
