"""Imitations of Isaac Lab 2.3, Isaac Lab 3 and mjlab, which need a GPU to run for real.

They follow the calls of the real classes: a batch that is no VectorEnv, a reset within the step,
buffers that are written in place, and a final observation that stays in the extras.
"""

from types import SimpleNamespace

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from tests.support.painted import HEIGHT, WIDTH, paint


class Scene:
    """Each sub-env observes (env, episode, step), and is terminated or timed out at its length."""

    step_dt = 0.02

    def __init__(self, lengths, device="cpu", has_camera=False, render_mode=None, **cfg):
        self.num_envs, self.device, self.render_mode = len(lengths), device, render_mode
        self.cfg, self.has_camera, self.renders = SimpleNamespace(**cfg), has_camera, 0
        self.lengths = torch.tensor(lengths, device=device)
        self.ids = torch.arange(len(lengths), device=device)
        self.episodes = torch.full_like(self.ids, -1)
        self.episode_length_buf = torch.zeros_like(self.ids)
        self.reward_buf, self.extras = torch.zeros(len(lengths), device=device), {}

    def observe(self):
        state = (self.ids, self.episodes, self.episode_length_buf)
        seen = {"policy": torch.stack(state, 1).float()}
        return seen | {"cameras": {"wrist": paint(*state)}} if self.has_camera else seen

    def restart(self, mask):
        self.episodes = self.episodes + mask
        self.episode_length_buf = self.episode_length_buf * ~mask

    def reset(self, *, seed=None, env_ids=None, options=None):
        mask = torch.zeros_like(self.ids, dtype=torch.bool)
        self.restart(~mask if env_ids is None else mask.index_fill_(0, env_ids, True))
        return self.observe(), self.extras

    def step(self, action):
        self.episode_length_buf = self.episode_length_buf + 1
        self.reward_buf[:] = self.episode_length_buf / 2 + self.ids
        done = self.episode_length_buf >= self.lengths
        self.extras["log"] = {"Episode_Reward/alive": self.reward_buf.mean(), "count": 3}
        if getattr(self.cfg, "compute_final_obs", False) and done.any():
            self.extras["final_obs"] = self.observe()
        if getattr(self.cfg, "auto_reset", True):
            self.restart(done)
        timed_out = done & (self.ids % 2 == 1)
        return self.observe(), self.reward_buf, done & ~timed_out, timed_out, self.extras

    def render(self):
        """One picture of the scene, which here shows the first sub-env."""
        self.renders += 1
        return paint(0, int(self.episodes[0]), int(self.episode_length_buf[0])).numpy()

    def close(self):
        pass


class IsaacLab2(Scene, gymnasium.Env):
    metadata = {"render_modes": [None, "human", "rgb_array"]}  # noqa: RUF012

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        groups = {"policy": spaces.Box(-np.inf, np.inf, (3,))}
        if self.has_camera:  # The real one also calls every term float32.
            groups["cameras"] = spaces.Dict(wrist=spaces.Box(-np.inf, np.inf, (HEIGHT, WIDTH, 3)))
        self.single_observation_space = spaces.Dict(groups)
        self.single_action_space = spaces.Box(-np.inf, np.inf, (2,))
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)


class IsaacLab3(IsaacLab2):
    metadata = IsaacLab2.metadata | {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}

    def render(self):
        return None


class Mjlab(Scene):
    """A plain class, with spaces of its own kind."""

    is_vector_env = True
    metadata = {"render_modes": [None, "rgb_array"]}  # noqa: RUF012

    def __init__(self, *args, auto_reset=True, **options):
        super().__init__(*args, auto_reset=auto_reset, **options)

        def box(*shape):
            return SimpleNamespace(shape=shape, dtype="float32", low=-np.inf, high=np.inf)

        self.single_observation_space = SimpleNamespace(spaces={"policy": box(3)})
        self.observation_space = SimpleNamespace(spaces={"policy": box(self.num_envs, 3)})
        self.single_action_space, self.action_space = box(2), box(self.num_envs, 2)

    @property
    def unwrapped(self):
        return self


def make(kind, lengths, **options):
    """As its users get it: Isaac Lab's come from ``gymnasium.make``, under a wrapper."""
    if kind is Mjlab:
        return kind(lengths, **options)
    spec = gymnasium.envs.registration.EnvSpec("Imitation-v0", kind, disable_env_checker=True)
    return gymnasium.make(spec, lengths=lengths, **options)


class Balls(gymnasium.Env):
    """An imitation of a batched simulator, which resets within its step and has no seed."""

    single_observation_space = gymnasium.spaces.Box(0, 99, (1,))
    single_action_space = gymnasium.spaces.Box(0, 9, (1,))

    def __init__(self, num_envs=1):
        self.num_envs, self.place = num_envs, torch.zeros(num_envs, 1)
        self.observation_space = gymnasium.spaces.Box(0, 99, (num_envs, 1))
        self.age = torch.zeros(num_envs, dtype=torch.int64)

    def reset(self, *, seed=None, options=None):
        self.place = torch.rand(self.num_envs, 1) * 9
        return self.place.clone(), {}

    def step(self, action):
        self.age += 1
        done = self.age > torch.arange(self.num_envs) + 2
        self.place = torch.where(done[:, None], 0, self.place + action + torch.rand(1))
        self.age *= ~done
        return self.place.clone(), self.place[:, 0], done, done & False, {}

    def render(self):
        return self.place.to(torch.uint8).reshape(-1, 1, 1, 1).expand(-1, 4, 4, 3)


def put_balls(env, state):
    env.place, env.age = state
