"""Records a ``dm_env.Environment``, such as dm_control's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from recordkit._base.arrays import own_copy
from recordkit.envs.describe import description
from recordkit.envs.feed import Feed
from recordkit.envs.leaves import Splitter, cameras_among
from recordkit.envs.options import Setup
from recordkit.envs.probe import LocalInspector, probe
from recordkit.envs.proxy import Adapter
from recordkit.envs.rendering import renderer
from recordkit.replay.layers import render_physics
from recordkit.replay.workers import tracker_for
from recordkit.tape.context import EnvContext
from recordkit.tape.source import Source


class DmEnv(Adapter):
    """The adapter for a ``dm_env.Environment``.

    A step after an episode's last is a reset. Each step's discount is stored with it.
    """

    def __init__(self, env: Any, setup: Setup) -> None:
        super().__init__(env, setup)
        traits = probe(LocalInspector(env))
        if traits.fps is None and hasattr(env, "control_timestep"):  # A wrapper passes it on.
            traits = replace(traits, fps=1 / env.control_timestep())
        splitters = (
            Splitter("observation", (), env.observation_spec()),
            Splitter("action", (), env.action_spec()),
        )
        has_cameras = bool(cameras_among(splitters[0].shapes()))  # They spare a second render.
        source = Source(
            fps=traits.fps,
            render=renderer(env, _render) if hasattr(env, "physics") else None,
            prefers_render=setup.prefers_render and not has_cameras,
            track=tracker_for(env, ()),
            description=description(env, traits, splitters[0].spaces, splitters[1].spaces),
        )
        self._recorder, context = setup.make_recorder(), EnvContext.of(env)
        self._feed = Feed(self._recorder, setup, context, source, splitters, [("discount",)])
        self._feed.bind()
        self._is_over = False

    def reset(self) -> Any:
        with self._calling():
            self._feed.before_reset()
            return self._begin(self.env.reset())

    def _begin(self, first: Any) -> Any:
        self._is_over = False
        self._feed.reset(first.observation)
        return first

    def step(self, action: Any) -> Any:
        with self._calling():
            if self._is_over:
                self._feed.before_reset()
                return self._begin(self.env.step(action))
            self._feed.before_step()
            given = own_copy(action)
            result = self.env.step(action)
            if result.first():  # It had never been reset.
                self._recorder.cancel_step()
                return self._begin(result)
            self._is_over = is_last = bool(result.last())
            terminated = is_last and not np.any(result.discount)
            flags, info = (terminated, is_last and not terminated), {"discount": result.discount}
            self._feed.step(given, result.observation, result.reward, *flags, info, None)
        return result


def _render(env: Any, envs: Sequence[int]) -> list[Any]:
    """The first camera, which follows the body, or else the free one."""
    return [render_physics(env.physics, camera_id=0 if env.physics.model.ncam else -1)]
