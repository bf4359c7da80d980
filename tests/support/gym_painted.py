"""The painted env for Gymnasium."""

from functools import partial

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.support.frames import HEIGHT, WIDTH, frame


class GymPainted(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    action_space = spaces.Discrete(3)

    def __init__(self, length=3, index=0, has_pixels=False):
        self.length, self.index, self.has_pixels = length, index, has_pixels
        self.episode, self.steps, self.renders = -1, 0, 0
        self.render_mode = None if has_pixels else "rgb_array"
        state = spaces.Box(0, 9999, (3,))
        picture = spaces.Box(0, 255, (HEIGHT, WIDTH, 3), np.uint8)
        self.observation_space = picture if has_pixels else state

    def _observe(self):
        state = np.array([self.index, self.episode, self.steps], np.float32)
        return self.render() if self.has_pixels else state

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.steps = self.episode + 1, 0
        return self._observe(), {}

    def step(self, action):
        self.steps += 1
        done = self.steps >= self.length
        return (
            self._observe(),
            self.steps / 2 + self.index,
            done,
            False,
            {"bonus": self.steps * 1.5},
        )

    def render(self):
        self.renders += 1
        return frame(self.index, self.episode, self.steps)


def vector(mode, lengths, has_pixels=False):
    makers = [partial(GymPainted, length, i, has_pixels) for i, length in enumerate(lengths)]
    return gymnasium.vector.SyncVectorEnv(
        makers, autoreset_mode=gymnasium.vector.AutoresetMode[mode]
    )


def play(env, steps=6):
    env.reset(seed=0)
    for _ in range(steps):
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if isinstance(env, gymnasium.Env) and (terminated or truncated):
            env.reset()
    env.close()


class Giving(gymnasium.Env):
    """It gives the observations and rewards that it is made with, in turn."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, observations, rewards=None):
        self.observation_space, self.observations, self.rewards = space, observations, rewards

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observations[0], {}

    def step(self, action):
        self.t += 1
        reward = self.rewards[self.t - 1] if self.rewards else 1
        return self.observations[self.t], reward, self.t + 1 == len(self.observations), False, {}
