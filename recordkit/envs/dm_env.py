"""Records a ``dm_env.Environment``, such as dm_control's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from recordkit._base.arrays import own_copy
from recordkit._base.dtypes import Array
from recordkit.envs.feed import Feed
from recordkit.envs.leaves import Splitter, cameras_among
from recordkit.envs.options import Setup
from recordkit.envs.probe import Inspector, probe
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
        traits = probe(Inspector(env))
        # A wrapper may forward this method without listing it, which hides it from `probe`.
        if traits.fps is None and hasattr(env, "control_timestep"):
            traits = replace(traits, fps=1 / env.control_timestep())
        observations = Splitter("observation", (), env.observation_spec())
        actions = Splitter("action", (), env.action_spec())
        # Filming a picture among the observations saves rendering a second one.
        has_cameras = bool(cameras_among(observations.shapes()))
        base = getattr(env, "unwrapped", env)
        source = Source(
            fps=traits.fps,
            render=renderer(env, _render) if hasattr(env, "physics") else None,
            prefers_render=setup.prefers_render and not has_cameras,
            track=tracker_for(env, ()),
            description=traits.description(base, observations.spaces, actions.spaces),
        )
        self._recorder, context = setup.make_recorder(), EnvContext.of(env)
        splitters = (observations, actions)
        self._feed = Feed(self._recorder, setup, context, source, splitters, [("discount",)])
        self._feed.bind()
        self._is_over = False

    def reset(self) -> Any:
        with self._calling():
            self._feed.before_reset()
            return self._record_reset(self.env.reset())

    def _record_reset(self, time_step: Any) -> Any:
        self._is_over = False
        self._feed.reset(time_step.observation)
        return time_step

    def step(self, action: object) -> Any:
        with self._calling():
            if self._is_over:
                self._feed.before_reset()
                return self._record_reset(self.env.step(action))
            self._feed.before_step()
            action_copy = own_copy(action)
            time_step = self.env.step(action)
            if time_step.first():  # The env had never been reset.
                self._recorder.cancel_step()
                return self._record_reset(time_step)
            self._is_over = is_last = bool(time_step.last())
            terminated = is_last and not np.any(time_step.discount)
            flags, info = (terminated, is_last and not terminated), {"discount": time_step.discount}
            self._feed.step(
                action_copy, time_step.observation, time_step.reward, *flags, info, None
            )
        return time_step


def _render(env: Any, envs: Sequence[int]) -> list[Array]:
    """Render the first camera, which follows the body, or else the free camera."""
    return [render_physics(env.physics, camera_id=0 if env.physics.model.ncam else -1)]
