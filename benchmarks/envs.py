"""Envs that cost next to nothing, so that what is measured is the recorder."""

import time

import gymnasium
import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import Composite, Unbounded
from torchrl.envs import Compose, EnvBase, Transform, TransformedEnv


class Playback(EnvBase):
    """Returns ``values`` in turn under ``key``. Sub-env i ends every ``length`` steps, staggered."""

    def __init__(self, key, values, batch=(), length=10**9):
        super().__init__(batch_size=batch)
        self.key, self.values, self.count, self.length = key, values.unbind(), 0, length
        self.observation_spec = Composite(
            {key: Unbounded(values.shape[1:], dtype=values.dtype)}, shape=batch
        )
        self.action_spec, self.reward_spec = Unbounded((*batch, 8)), Unbounded((*batch, 1))
        self.phase = torch.arange(self.batch_size.numel()).reshape(*batch, 1) % length
        self.reward, self.no = torch.ones(*batch, 1), torch.zeros(*batch, 1, dtype=torch.bool)

    def _output(self, done):
        value = self.values[self.count % len(self.values)]
        return TensorDict(
            {self.key: value, "done": done, "terminated": done.clone()}, self.batch_size
        )

    def _reset(self, tensordict=None, **kwargs):
        return self._output(self.no.clone())

    def _step(self, tensordict):
        self.count += 1
        return self._output(self.phase == self.count % self.length).set("reward", self.reward)

    def _set_seed(self, seed):
        pass


class GymPlayback(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012
    render_mode = "rgb_array"
    observation_space = gymnasium.spaces.Box(-9, 9, (48,))
    action_space = gymnasium.spaces.Box(-9, 9, (8,))

    def __init__(self, frames=None, length=10**9):
        self.frames, self.count, self.length = frames, 0, length

    def reset(self, *, seed=None, options=None):
        return np.zeros(48, np.float32), {}

    def step(self, action):
        self.count += 1
        return np.zeros(48, np.float32), 1.0, self.count % self.length == 0, False, {}

    def render(self):
        return self.frames[self.count % len(self.frames)].copy()


class Hook(Transform):
    """Calls a function with each step; without one, it is the empty transform."""

    def __init__(self, function=None):
        super().__init__()
        self.function = function

    def _step(self, tensordict, next_tensordict):
        if self.function:
            self.function(tensordict, next_tensordict)
        return next_tensordict


def with_transforms(env, *transforms):
    return TransformedEnv(env, Compose(*transforms))


def driver(env, pause=0.0):
    """A function that takes some steps, and gives the seconds spent in them and their resets."""
    action, state = env.action_spec.zero(), env.reset()

    def take(steps):
        nonlocal state
        spent = 0.0
        for _ in range(steps):
            state.set("action", action)
            started = time.perf_counter()
            _, state = env.step_and_maybe_reset(state)
            spent += time.perf_counter() - started
            if pause:
                time.sleep(pause)
        return spent

    return take


def drive(env, steps, pause=0.0):
    return driver(env, pause)(steps)


def turn(env, take, steps, *, counts_flush=True):
    """The µs per step of a driver's turn. It ends with a flush, so no work spills into another's."""
    spent, started = take(steps), time.perf_counter()
    for recorder in getattr(env.transform[0], "_recorders", list)():
        recorder.commit()
    return (spent + counts_flush * (time.perf_counter() - started)) / steps * 1e6
