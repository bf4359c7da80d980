"""Recordings whose outcomes are known, since their causes are planted."""

import gymnasium
import numpy as np

import recordkit


class Dice(gymnasium.Env):
    """One step, whose reward is the action plus the luck that its start shows."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def __init__(self, heeds_seed=True, spread=1.0):
        self.heeds_seed, self.spread = heeds_seed, spread

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.luck = (
            self.spread
            * (self.np_random if self.heeds_seed else np.random.default_rng()).normal(size=1)
            + 0.0
        )
        return self.luck, {}

    def step(self, action):
        reward = float(self.luck[0] + action[0])
        return self.luck, reward, True, False, {"is_success": True} if reward > 0 else {}


def planted(folder, is_bad, count=1000, steps=10, size=50, seed=0):
    """Random walks. ``is_bad`` is given their observations, ``[steps + 1, count, size]``."""
    random, names = np.random.default_rng(seed), {"observation": [f"x{n}" for n in range(size)]}
    with recordkit.LoopRecorder(
        folder, num_envs=500, autoreset="none", video=False, names=names
    ) as recorder:
        for _ in range(count // 500):
            walks = random.standard_normal((steps + 1, 500, size), np.float32)
            walks[1:] /= np.sqrt(steps)
            walks = walks.cumsum(0)
            outcome = np.where(is_bad(walks), -10.0, 10.0) + random.normal(size=500)
            recorder.reset(walks[0])
            for step in range(1, steps + 1):
                ends = np.full(500, step == steps)
                recorder.step(np.zeros(500, int), walks[step], outcome * ends, ends, ends & False)
    return recordkit.open_recording(f"{folder}/episodes/train")


CAUSES = {
    "a start": lambda walks: walks[0, :, 7] > 0.8,
    "an extreme": lambda walks: walks[1:, :, 31].min(0) < -1.5,
    "two at once": lambda walks: (walks[0, :, 3] > 0) & (walks[-1, :, 40] < -0.3),
    "either of two": lambda walks: (walks[1:, :, 12].max(0) > 2) | (walks[0, :, 20] < -1.2),
    "a band": lambda walks: np.abs(walks[-1, :, 5]) > 1.5,
}


def f1(episodes, reason, condition):
    picked, wanted = (episodes.values(it).astype(bool) for it in (reason.query, condition))
    return 2 * (picked & wanted).sum() / (picked.sum() + wanted.sum())
