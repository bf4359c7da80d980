"""Records a batched simulator that looks like one env: Isaac Lab, mjlab or ManiSkill."""

from __future__ import annotations

from typing import Any

from recordkit.envs.gymnasium.feed import GymFeed
from recordkit.envs.parts import Parts
from recordkit.envs.proxy import Adapter


class Simulator(Adapter):
    """The adapter for a batched simulator with Gymnasium's calls.

    Its tensors stay on their device, and are never waited for.
    """

    def __init__(self, env: Any, parts: Parts) -> None:
        super().__init__(env, parts)
        options = (parts.info_keys, parts.prefers_render, parts.options.autoreset)
        self._feed = GymFeed(env, self._group, *options)
        self._group.check_envs(self._feed.source.batch)

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        with self._call:
            return self._feed.reset_env(self.env, *args, **kwargs)

    def step(self, action: Any) -> Any:
        with self._call:
            return self._feed.step_env(self.env, action)
