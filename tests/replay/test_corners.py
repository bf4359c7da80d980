"""Corners of making an episode again: rare dtypes, forks, and the advice in errors."""

import numpy as np
import pytest
import torch
from torchrl.envs import DMControlEnv, DTypeCastTransform, GymEnv, StepCounter, TransformedEnv

import recordkit
from recordkit import ReplayError, find_divergence
from tests.support.playing import episodes_of, make, recorded
from tests.support.processes import python


def test_bfloat16_observations(tmp_path):
    def make_env():
        cast = DTypeCastTransform(torch.float32, torch.bfloat16, in_keys=["observation"])
        return TransformedEnv(GymEnv("CartPole-v1"), cast)

    env = recordkit.record(make_env(), tmp_path, video=False)
    env.set_seed(0)
    rollout = env.rollout(4, lambda td: td.set("action", torch.tensor([1, 0])))
    env.close()
    [episode] = episodes_of(tmp_path)
    assert find_divergence(make_env(), episode) is None
    assert find_divergence(make_env(), episode, seed=1).key == "observation"
    assert torch.equal(episode.restore(make_env(), 2)["observation"], rollout[2]["observation"])


def test_dm_control_is_built_with_its_frame_skip(tmp_path):
    base = DMControlEnv("cartpole", "balance", frame_skip=3)
    env = recordkit.record(TransformedEnv(base, StepCounter(4)), tmp_path / "a", video=False)
    env.set_seed(0)
    env.rollout(9, lambda td: td.set("action", torch.ones(1, dtype=torch.float64)))
    env.close()
    [episode] = episodes_of(tmp_path / "a")
    recordkit.run_again(episode, lambda observation: np.ones(1), tmp_path / "b")
    [again] = recordkit.open_recording(next((tmp_path / "b/episodes").iterdir()))
    assert again.length == 4 and again.total_reward == pytest.approx(episode.total_reward)
    np.testing.assert_allclose(again["next", "position"], episode["next", "position"])


def test_another_overlay_is_another_clip(tmp_path):
    episode = recorded(make("CartPole-v1"), tmp_path, (2,))[0]
    first = recordkit.film(episode)
    second = recordkit.film(episode, overlay=["observation"])
    assert first != second == recordkit.film(episode, overlay=["observation"])


def test_an_error_of_the_users_is_not_blamed_on_opengl(tmp_path):
    def make_env():
        raise ValueError("a single joint has no angle")

    episode = recorded(make("HalfCheetah-v5", visual_options={0: True}), tmp_path, (1,))[0]
    with pytest.raises(ReplayError, match=r"no angle$"):
        episode.camera(make_env=make_env).picture(0)


FORK = """
import os, recordkit
camera = recordkit.open_recording("episodes/train")[0].camera()
camera.picture(0)
[inherited] = camera._studio._processes
if not (pid := os.fork()):
    camera.picture(1)
    is_shared = inherited in camera._studio._processes
    camera._studio.close()
    os._exit(is_shared)
assert os.waitpid(pid, 0)[1] == 0 and camera.picture(2)
"""


def test_a_forked_child_draws_in_a_process_of_its_own(tmp_path):
    recorded(make("CartPole-v1"), tmp_path, (3,))
    assert python(FORK, tmp_path).returncode == 0
