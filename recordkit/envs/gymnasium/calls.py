"""Makes Gymnasium's ``reset`` and ``step``, and tells a recorder what they did."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from recordkit._base.arrays import device_of, own_copy
from recordkit._base.values import is_tensor
from recordkit.envs.controls import EnvControls
from recordkit.envs.describe import description
from recordkit.envs.feed import Feed
from recordkit.envs.gymnasium import envs
from recordkit.envs.gymnasium.simulator_feed import SimulatorFeed
from recordkit.envs.leaves import Splitter, stack_layouts
from recordkit.envs.managers import shown_env
from recordkit.envs.options import Setup
from recordkit.envs.probe import LocalInspector, probe
from recordkit.envs.rendering import renderer
from recordkit.replay.workers import tracker_for
from recordkit.tape.context import EnvContext
from recordkit.tape.recorder import ATTENTION
from recordkit.tape.source import Source

_NUMBERS = frozenset((int, float, np.int64, np.int32, np.float32, np.float64))


class GymCalls(EnvControls):
    """The recorded ``reset`` and ``step`` of an env that has Gymnasium's calls.

    The env may be single, a vector env, or a batched simulator that looks like one env.
    """

    env: Any

    def _follow(self, setup: Setup) -> None:
        env = self.env
        traits, batch = probe(LocalInspector(env)), envs.batch_of(env)
        self._is_simulator = envs.is_simulator(env)
        holder, prefix = env.unwrapped if self._is_simulator else env, "single_" if batch else ""
        observations, actions = (
            Splitter(kind, batch, getattr(holder, f"{prefix}{kind}_space"))
            for kind in ("observation", "action")
        )
        autoreset = setup.autoreset or envs.autoreset_of(env, traits)
        source = Source(
            batch,
            autoreset=autoreset,
            may_lack_final=self._is_simulator,
            ends_at_termination=not (envs.is_maniskill(env) and autoreset == "none"),
            fps=traits.fps,
            cameras=stack_layouts(observations.shapes(), envs.stacked_frames(env)),
            render=None if traits.renderer == "none" else renderer(env, envs.draw_for(env, batch)),
            prefers_render=setup.prefers_render,
            track=tracker_for(env, batch, sees_resets=autoreset in ("none", None)),
            description=description(env, traits, observations.spaces, actions.spaces),
        )
        if self._is_simulator and source.render is not None:
            setup = setup.filming(shown_env(env.unwrapped))
        self._callee, self._recorder = env, setup.make_recorder()
        self._recorder.check_envs(batch)
        self._recorder.close_when_dropped(self)
        if self._is_simulator:
            self._feed: Feed = SimulatorFeed(self._recorder, setup, source, env.unwrapped)
        else:
            context, splitters = EnvContext.of(env.unwrapped), (observations, actions)
            self._feed = Feed(self._recorder, setup, context, source, splitters)
            self._feed.bind()
        self._feed.trusts_final = envs.trusts_final(env)

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        return self._reset_by(self._callee.reset, args, kwargs)

    def _reset_by(
        self, reset: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        feed, recorder = self._feed, self._recorder
        named = inspect.signature(reset).bind_partial(*args).arguments | kwargs if args else kwargs
        mask = self._reset_mask(named) if feed.source.batch else None
        feed.before_reset(mask)
        try:
            if (tracker := recorder.tracker) is not None:
                tracker.before_reset(named.get("seed"), named.get("options"))
            observation, info = result = reset(*args, **kwargs)
            feed.reset(observation, info, mask)
        except BaseException:
            recorder.has_raised = True
            raise
        return result

    def _reset_mask(self, arguments: Mapping[str, Any]) -> Any:
        """The sub-envs that a reset is for: each stack has its own way to say so."""
        options, batch = arguments.get("options") or {}, self._feed.source.batch
        if (mask := options.get("reset_mask")) is not None:
            return own_copy(mask)  # The vector env removes it.
        ids = arguments.get("env_ids", options.get("env_idx") if self._is_simulator else None)
        if ids is None or (isinstance(ids, slice) and ids == slice(None)):
            return None
        if is_tensor(ids) and device_of(ids) is not None:
            return ids.new_zeros(batch).index_fill_(0, ids.long().reshape(-1), 1)
        mask = np.zeros(batch, bool)
        mask[ids if isinstance(ids, slice) else np.asarray(ids, np.int64)] = True
        return mask

    def step(self, action: Any) -> Any:
        # This is Feed.before_step and Feed.step, spelled out: each call here shows in the speed.
        recorder = self._recorder
        if recorder.ready_at != recorder.clock.steps:
            self._feed.before_step()
        else:
            recorder.ready_at, recorder.call = ATTENTION, "step"
            if recorder.look_at_world is not None:
                try:
                    for world in recorder.tracker.worlds:  # type: ignore[union-attr]
                        if is_touched := world.needs_look or world.snapshot() != world.settled:
                            break
                except Exception:  # An attribute has become an array, for example.
                    is_touched = True
                if is_touched:
                    recorder.look_at_world()
        try:
            kind = type(action)  # The env may change its action, so that is copied first.
            given = (
                action
                if kind in _NUMBERS
                else action.copy()
                if kind is np.ndarray
                else own_copy(action)
            )
            observation, reward, terminated, truncated, info = result = self._callee.step(action)
            if not recorder.made_step(
                given, observation, reward, terminated, truncated, info, None
            ):
                self._feed.general_step(given, *result)
            elif recorder.keeps_observation:
                self._feed.hold(observation)
            else:
                recorder.observation = observation
        except BaseException:
            recorder.has_raised = True
            raise
        return result
