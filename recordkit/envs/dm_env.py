"""Records a ``dm_env.Environment``, such as dm_control's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from recordkit.envs.autoreset import Resetting
from recordkit.envs.describe import description
from recordkit.envs.feed import Feed
from recordkit.envs.leaves import SpaceLeaves, cameras_among
from recordkit.envs.parts import Parts
from recordkit.envs.probe import LocalInspector, probe
from recordkit.envs.proxy import Adapter
from recordkit.envs.rendering import renderer
from recordkit.envs.tracking import tracker_for
from recordkit.tape.source import Source


class DmEnv(Adapter):
    """The adapter for a ``dm_env.Environment``.

    A step after an episode's last is a reset. Each step's discount is stored with it.
    """

    def __init__(self, env: Any, parts: Parts) -> None:
        super().__init__(env, parts)
        traits = probe(LocalInspector(env))
        if traits.fps is None and hasattr(env, "control_timestep"):  # A wrapper passes it on.
            traits = replace(traits, fps=1 / env.control_timestep())
        leaves = (
            SpaceLeaves("observation", env.observation_spec()),
            SpaceLeaves("action", env.action_spec()),
        )
        has_cameras = bool(cameras_among(leaves[0].shapes()))  # They spare a second render.
        source = Source(
            fps=traits.fps,
            render=renderer(env, _render) if hasattr(env, "physics") else None,
            prefers_render=parts.prefers_render and not has_cameras,
            track=tracker_for(env, ()),
            description=description(env, traits, leaves[0].spaces, leaves[1].spaces),
        )
        self._feed = Feed(self._group, self._tape, source, leaves, Resetting("none"), ["discount"])
        self._is_over = False

    def reset(self) -> Any:
        with self._call:
            self._feed.before_reset()
            return self._begin(self.env.reset())

    def _begin(self, first: Any) -> Any:
        self._is_over = False
        self._feed.reset(first.observation)
        return first

    def step(self, action: Any) -> Any:
        with self._call:
            if self._is_over:
                self._feed.before_reset()
                return self._begin(self.env.step(action))
            self._feed.before_step(action)
            result = self.env.step(action)
            if result.first():  # It had never been reset.
                self._feed.cancel_step()
                return self._begin(result)
            self._is_over = is_last = bool(result.last())
            terminated = is_last and not np.any(result.discount)
            flags, info = (terminated, is_last and not terminated), {"discount": result.discount}
            self._feed.step(result.observation, result.reward, *flags, info)
        return result


def _render(env: Any, envs: Sequence[int]) -> list[Any]:
    """The first camera, which follows the body, or else the free one."""
    return [env.physics.render(camera_id=0 if env.physics.model.ncam else -1)]
