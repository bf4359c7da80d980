"""Wrote this folder, with the recordkit of commit aff6cb3. Never run it again."""

from pathlib import Path

import gymnasium

from recordkit.gym import RecordEpisodes

for name in ("Reacher-v5", "CartPole-v1"):
    inner = gymnasium.make(name)
    env = RecordEpisodes(inner, Path(__file__).with_name(name))
    env.action_space.seed(0)
    for seed in (0, None):
        if seed is None and name == "CartPole-v1":
            inner.unwrapped.length = 1.5
        if seed is None and name == "Reacher-v5":
            inner.unwrapped.model.geom_rgba[0] = (0, 1, 0, 1)
        env.reset(seed=seed)
        for _ in range(4):
            env.step(env.action_space.sample())
    env.close()
