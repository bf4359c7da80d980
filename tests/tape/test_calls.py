"""What a step costs, in counts that no noise can move."""

import gc
import sys
from collections import Counter
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3.common.vec_env import DummyVecEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torchrl.envs import Transform, step_mdp

import recordkit
from recordkit import EpisodeStats, LoopRecorder, TensorDictRecorder, VideoRecorder, record
from recordkit.tape import transfer
from tests.support.devices import Blind, imitated_device
from tests.support.gym_painted import GymPainted, vector
from tests.support.painted import Painted, wrap
from tests.support.truth import assert_painted

PACKAGE = str(Path(recordkit.__file__).parent)


@pytest.fixture(autouse=True)
def no_timer(monkeypatch):
    """The step after a commit takes the general path."""
    monkeypatch.setattr("recordkit.tape.ring.SEAL_SECONDS", 600)


def calls_of(step):
    """The Python functions that one call enters on this thread, once it is in full flow."""
    for _ in range(5):
        step()
    entered = []
    gc.disable()  # Other libraries have callbacks there.
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code))
    try:
        step()
    finally:
        sys.setprofile(None)
        gc.enable()
    return Counter(f"{code.co_filename}:{code.co_name}" for code in entered)


def assert_adds(limit, recorded, bare):
    added = calls_of(recorded) - calls_of(bare)
    assert any(name.startswith(PACKAGE) for name in added)
    assert added.total() <= limit, added


def stepper(env):
    env.reset(seed=0)
    action = env.action_space.sample()
    return lambda: env.step(action)


GYM_ENVS = {
    "single": lambda: GymPainted(99, has_pixels=True),
    "MuJoCo": lambda: gymnasium.make("HalfCheetah-v5"),
    "next step": lambda: vector("NEXT_STEP", [99, 99], has_pixels=True),
    "same step": lambda: vector("SAME_STEP", [99, 99], has_pixels=True),
    "vector MuJoCo": lambda: gymnasium.make_vec("HalfCheetah-v5", 2, "sync"),
}


@pytest.mark.parametrize("kind", GYM_ENVS)
def test_a_step_on_gymnasium(tmp_path, kind):
    env = record(GYM_ENVS[kind](), tmp_path)
    assert_adds(3, stepper(env), stepper(GYM_ENVS[kind]()))
    env.close()


def test_stable_baselines3_keeps_to_the_made_step_where_episodes_end(tmp_path):
    makers = [lambda: GymPainted(1, index=0), lambda: GymPainted(2, index=1)]
    env = record(DummyVecEnv(makers), tmp_path, video=False)
    env.reset()
    calls = calls_of(lambda: env.step(np.zeros(2, int)))
    env.close()
    assert not [name for name in calls if name.endswith("general_step")]
    assert_painted(tmp_path, at_least=9)


@pytest.mark.parametrize(
    ("count", "autoreset"), [(None, None), (4, "none"), (4, "same_step"), (4, "next_step")]
)
def test_a_step_of_a_loop_recorder(tmp_path, count, autoreset):
    shape = () if count is None else (count,)
    observation, reward, done = np.zeros((*shape, 3)), np.ones(shape)[()], np.zeros(shape, bool)[()]
    with LoopRecorder(tmp_path, count, autoreset) as recorder:
        recorder.reset(observation)

        def step():
            recorder.step(observation, observation, reward, done, done)

        added = calls_of(step)
    assert added.total() - 1 <= 3, added


def torchrl_stepper(env):
    state = env.rand_action(env.reset())
    return lambda: env.step(state.copy())


TRANSFORMS = {
    "video": lambda logger: VideoRecorder(logger, "eval"),
    "episodes": TensorDictRecorder,
    "statistics": EpisodeStats,
}


@pytest.mark.parametrize("lengths", [99, [99, 99]])
@pytest.mark.parametrize("kind", [*TRANSFORMS, "record"])
def test_a_step_of_a_torchrl_transform(logger, kind, lengths):
    base = Painted(lengths)
    env = record(base, logger) if kind == "record" else wrap(base, TRANSFORMS[kind](logger))
    assert_adds(12, torchrl_stepper(env), torchrl_stepper(wrap(Painted(lengths), Transform())))
    env.close()


class Launches(TorchDispatchMode):
    """It lists the operators that do work on a device, as opposed to making a view."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view:
            self.names.append(operator.overloadpacket.__name__)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("keys", [1, 40])
def test_a_loop_recorder_launches_one_copy_for_each_dtype(tmp_path, monkeypatch, keys):
    """The meta device imitates a GPU."""
    monkeypatch.setattr(transfer, "transfer_for", Blind)
    with torch.device("meta"):
        observation = {f"key{index}": torch.zeros(4, 3) for index in range(keys)}
        reward, done = torch.ones(4), torch.zeros(4, dtype=torch.bool)
    with LoopRecorder(tmp_path, 4, "next_step") as recorder:
        recorder.reset(observation)
        for _ in range(3):
            with Launches() as launches:
                recorder.step(reward, observation, reward, done, done)
    assert launches.names == ["bitwise_or", "_foreach_copy_", "_foreach_copy_"]


@pytest.mark.parametrize("keys", [1, 40])
def test_a_transform_launches_one_copy_for_each_dtype(tmp_path, keys):
    with imitated_device():
        env = wrap(Painted([99, 99]), TensorDictRecorder(tmp_path))
        step = env.rand_step(env.reset())
        step["next"].update({f"key{index}": torch.zeros(2, 3) for index in range(keys)})
        step_input, output = step_mdp(step, exclude_action=False), step["next"]
        for _ in range(4):
            with Launches() as launches:
                env.transform._step(env.transform._inv_call(step_input), output)
        env.close()
    assert launches.names == ["_foreach_copy_"] * 3  # Of floats, flags and pixels.
