"""Imitations of the envs of Isaac Lab 2.3 and 3, which need a GPU to run for real.

They follow the calls of the real classes: a batch that is no VectorEnv, a reset within the step,
buffers that are written in place, and a final observation that stays in the extras.
tests/interop/mjlab/test_isaaclab.py compares their methods with the real ones.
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
    max_episode_length = 9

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

    def restart_some(self, env_ids):
        mask = torch.zeros_like(self.ids, dtype=torch.bool)
        is_all = env_ids is None or isinstance(env_ids, slice)
        self.restart(~mask if is_all else mask.index_fill_(0, env_ids, True))
        self.obs_buf = self.observe()
        return self.obs_buf, self.extras

    def reset(self, seed=None, options=None):
        return self.restart_some(None)

    def step(self, action):
        self.episode_length_buf = self.episode_length_buf + 1
        self.reward_buf[:] = self.episode_length_buf / 2 + self.ids
        done = self.episode_length_buf >= self.lengths
        self.extras["log"] = {"Episode_Reward/alive": self.reward_buf.mean(), "count": 3}
        if getattr(self.cfg, "compute_final_obs", False) and done.any():
            self.extras["final_obs"] = self.observe()
        self.restart(done)
        self.obs_buf, timed_out = self.observe(), done & (self.ids % 2 == 1)
        return self.obs_buf, self.reward_buf, done & ~timed_out, timed_out, self.extras

    def render(self, recompute=False):
        """One picture of the scene, which here shows the first sub-env."""
        self.renders += 1
        return paint(0, int(self.episodes[0]), int(self.episode_length_buf[0])).numpy()

    def close(self):
        pass


class IsaacLab2(Scene, gymnasium.Env):
    """As a DirectRLEnv, which has no managers."""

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


class RewardManager:
    """Its terms are those of one second."""

    active_terms = ("age", "total_index")

    def compute(self, env):
        self._step_reward = torch.stack([env.reward_buf - env.ids, env.ids], 1) / env.step_dt


class TerminationManager:
    """As in Isaac Lab 2.3, a sub-env's cause stays set until its next episode ends."""

    active_terms = ("time_out", "fell_over")

    def __init__(self, env):
        self._term_dones = torch.zeros(env.num_envs, 2, dtype=torch.bool, device=env.device)

    def compute(self, terminated, truncated):
        self.dones, causes = terminated | truncated, torch.stack([truncated, terminated], 1)
        self._term_dones = torch.where(self.dones[:, None], causes, self._term_dones)

    def get_term(self, name):
        return self._term_dones[:, self.active_terms.index(name)]


class ObservationManager:
    def __init__(self):
        self.active_terms = {"policy": ["index", "counts"]}
        self.group_obs_term_dim = {"policy": [(1,), (2,)]}
        self.group_obs_concatenate = {"policy": True}
        self._group_obs_term_cfgs = {"policy": [SimpleNamespace(func=len, params={})] * 2}


class ActionManager:
    active_terms, action_term_dim, total_action_dim = ("joints",), (2,), 2

    def get_term(self, name):
        return SimpleNamespace(_joint_names=["hip", "knee"])


class IsaacLab3(IsaacLab2):
    """As a ManagerBasedRLEnv."""

    metadata = IsaacLab2.metadata | {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.reward_manager, self.termination_manager = RewardManager(), TerminationManager(self)
        self.observation_manager, self.action_manager = ObservationManager(), ActionManager()
        self.reward_manager.compute(self)

    def reset(self, env_ids=slice(None), *, seed=None, options=None):
        return self.restart_some(env_ids)

    def reset_to(self, state, env_ids=slice(None), seed=None, is_relative=False):
        return self.restart_some(env_ids)

    def step(self, action):
        result = super().step(action)
        self.reward_manager.compute(self)
        self.termination_manager.compute(*result[2:4])
        return result

    def render(self, recompute=False):
        return None


def make(kind, lengths, **options):
    """As its users get it: from ``gymnasium.make``, under a wrapper."""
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
