"""What users hand over that is not quite the plain case, and calls that go around the recorder."""

import gymnasium
import numpy as np
import pytest
import torch
from dm_control import suite
from dm_control.suite.wrappers import action_scale
from mpe2 import simple_spread_v4
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from recordkit import (
    CSVLogger,
    InputError,
    LoopRecorder,
    RecordkitWarning,
    annotate,
    open_run,
    record,
)
from tests.support.gym_painted import GymPainted
from tests.support.truth import recording

DONE = np.array([False, False, True, False])


def rollout(name="observation", seen=None, **outputs):
    """The env resets within its third step, to 10."""
    seen = np.array([0.0, 1, 2, 10, 11]) if seen is None else seen
    outputs = {name: seen[1:], "reward": np.ones(4), "done": DONE} | outputs
    return {name: seen[:-1], "action": np.zeros(4), "next": outputs}


def brightness(folder, name="train"):
    clip = open_run(folder).clips(name)[0][1]
    return [int(frame.mean()) for frame in clip.frames()]


def test_an_observation_of_another_name(tmp_path):
    with (
        pytest.warns(RecordkitWarning, match="missing"),
        LoopRecorder(tmp_path, None, "same_step") as recorder,
    ):
        recorder.add(rollout("obs"))
    assert recording(tmp_path)[0]["next", "obs"].tolist() == [1, 2, None]


def test_the_reset_in_a_rollout_is_not_filmed_as_its_terminal_frame(tmp_path):
    pictures = (
        np.array([20, 40, 60, 120, 140], np.uint8)
        .reshape(5, 1, 1, 1)
        .repeat(16, 1)
        .repeat(16, 2)
        .repeat(3, 3)
    )
    logger = CSVLogger("run", tmp_path, "memmap")
    with (
        pytest.warns(RecordkitWarning, match="lack their terminal frames"),
        LoopRecorder(logger, autoreset="same_step", overlay=False) as recorder,
    ):
        recorder.add(rollout(seen=pictures))
    assert brightness(logger.run_dir) == [20, 40, 60]


def test_a_rollouts_info_and_misplaced_values(tmp_path):
    with LoopRecorder(tmp_path, None, "none", info_keys=["success"]) as recorder:
        misplaced = rollout()
        misplaced["reward"] = misplaced["next"].pop("reward")
        with pytest.raises(InputError, match="belongs under 'next'"):
            recorder.add(misplaced)
        annotate(recorder, value=1.0)
        with pytest.raises(InputError, match="annotate"):
            recorder.add(rollout())
        recorder.add(rollout(info={"success": DONE}))
    assert open_run(tmp_path).scalars("train/last/success")[1].tolist() == [1]


def test_an_annotation_that_starts_as_the_int_0(tmp_path):
    env = record(GymPainted(9), tmp_path, video=False)
    env.reset()
    for value in (0, torch.tensor(0.5), np.float32(0.25), 0.1):
        annotate(env, value=value), env.step(0)
    env.close()
    assert recording(tmp_path)[0]["value"].tolist() == [0, 0.5, 0.25, 0.1]


def test_annotating_through_a_wrapper_with_slots(tmp_path):
    inner = record(suite.load("cartpole", "balance"), tmp_path, video=False)
    env = action_scale.Wrapper(inner, -2, 2)
    env.reset(), annotate(env, value=3.0), env.step(np.zeros(1)), inner.close()
    assert recording(tmp_path)[0]["value"].tolist() == [3]


def test_a_parallel_step_after_the_end_is_no_episode(tmp_path):
    env = record(simple_spread_v4.parallel_env(max_cycles=1), tmp_path, video=False)
    env.reset(seed=0)
    env.step(dict.fromkeys(env.agents, 0)), env.step({}), env.close()
    assert [episode.length for episode in recording(tmp_path)] == [1]


def test_a_reset_through_env_method_cuts_the_episode(tmp_path):
    env = record(DummyVecEnv([lambda: GymPainted(9)]), tmp_path, video=False)
    env.reset(), env.step(np.zeros(1, int)), env.env_method("reset"), env.step(np.zeros(1, int))
    env.close()
    assert [(episode.length, episode.end) for episode in recording(tmp_path)] == [(1, "cut")] * 2


class Gray(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (32, 32, 1), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.level = 20
        return np.full((32, 32, 1), self.level, np.uint8), {}

    def step(self, action):
        self.level += 40
        return np.full((32, 32, 1), self.level, np.uint8), 0.0, self.level > 100, False, {}


@pytest.mark.parametrize("count", [3, 4])
def test_a_stack_of_gray_frames_is_not_taken_for_colours(tmp_path, count):
    logger = CSVLogger("run", tmp_path, "memmap")
    env = record(VecFrameStack(DummyVecEnv([Gray]), count), logger, overlay=False)
    env.reset(), [env.step(np.zeros(1, int)) for _ in range(3)], env.close()
    assert brightness(logger.run_dir) == [20, 60, 100, 140]
