"""A recorder that has seen no step says so, unless it was only a pattern for others."""

import copy
import gc
import warnings

import gymnasium
import pytest
from torchrl.envs import GymEnv, ParallelEnv, SerialEnv, TransformedEnv

from recordkit import LoopRecorder, RecordkitWarning, TensorDictRecorder, record
from recordkit.gym import RecordStats
from tests.support.processes import python

pytestmark = pytest.mark.filterwarnings("error:A recorder is closing")


def cartpole(folder):
    return record(gymnasium.make("CartPole-v1"), folder)


def transformed(folder):
    return TransformedEnv(GymEnv("CartPole-v1"), TensorDictRecorder(folder))


RECORDERS = {
    "record": cartpole,
    "wrapper": lambda folder: RecordStats(gymnasium.make("CartPole-v1"), folder),
    "loop": LoopRecorder,
    "transform": transformed,
}


@pytest.mark.parametrize("make", RECORDERS.values(), ids=RECORDERS)
def test_closing_says_so_once(tmp_path, make):
    with warnings.catch_warnings(action="ignore"):
        gc.collect()  # Of the unused recorders that earlier tests left.
    recorder = make(tmp_path)
    with pytest.warns(RecordkitWarning, match="seen no step") as caught:
        recorder.close()
        del recorder
        gc.collect()
    assert len([warning for warning in caught if warning.category is RecordkitWarning]) == 1


def test_one_that_is_gone_round_and_never_closed_says_so_at_exit(tmp_path):
    script = f"""
        import gymnasium, recordkit
        env = recordkit.record(gymnasium.make("CartPole-v1"), {str(tmp_path)!r})
        env.unwrapped.reset()
        env.unwrapped.step(0)
    """
    assert "seen no step" in python(script, tmp_path).stderr


@pytest.mark.slow
def test_the_env_that_a_batch_makes_to_read_its_spaces_is_silent(tmp_path):
    for batch in (
        gymnasium.vector.AsyncVectorEnv([lambda: cartpole(tmp_path / "a")]),
        ParallelEnv(1, lambda: transformed(tmp_path / "b"), mp_start_method="fork"),
    ):
        batch.reset()
        batch.close()


def test_clones_in_a_serial_env_are_silent(tmp_path):
    recorder = TensorDictRecorder(tmp_path)
    batch = SerialEnv(1, lambda: TransformedEnv(GymEnv("CartPole-v1"), recorder.clone()))
    batch.rollout(2)
    batch.close()


def test_a_recorder_that_was_copied_is_silent(tmp_path):
    env = cartpole(tmp_path)
    twin = copy.deepcopy(env)
    twin.reset()
    twin.step(0)
    twin.close()
    env.close()
