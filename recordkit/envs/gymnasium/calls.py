"""Calls an env's Gymnasium-style ``reset`` and ``step``, and tells a recorder what they did."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from recordkit._base.arrays import Value, as_value, device_of, own_copy
from recordkit._base.dtypes import key_name
from recordkit._base.values import is_instance, is_tensor
from recordkit.envs import managers
from recordkit.envs.controls import EnvControls
from recordkit.envs.feed import NO_INFO, Feed
from recordkit.envs.gymnasium import envs
from recordkit.envs.leaves import Splitter, stack_layouts
from recordkit.envs.managers import shown_env
from recordkit.envs.options import Setup
from recordkit.envs.probe import Inspector, probe
from recordkit.envs.rendering import renderer
from recordkit.replay.spaces import spaces_description
from recordkit.replay.workers import tracker_for
from recordkit.tape.batch import AGED
from recordkit.tape.context import EnvContext
from recordkit.tape.maker import Call, Leaf
from recordkit.tape.recorder import ATTENTION, Recorder
from recordkit.tape.source import Source


class SimulatorFeed(Feed):
    """The feed of a batched simulator, which also reads the terms of its managers.

    It ignores the spaces, which call every value float32. ``base`` is the unwrapped simulator.
    """

    def __init__(self, recorder: Recorder, setup: Setup, source: Source, base: Any) -> None:
        splitters = (Splitter("observation", source.batch), Splitter("action", source.batch))
        super().__init__(recorder, setup, EnvContext.of(base), source, splitters)
        self._base = weakref.proxy(base)
        self._terms = terms = managers.Terms.of(base)
        if terms is not None:
            source.term_keys, source.cause_keys = terms.reward_keys, terms.cause_keys
            source.description["names"] = managers.entry_names(base)
        if is_instance(base, "mjlab.envs", "ManagerBasedRlEnv"):
            source.warns_of_terminal_frames = source.warns_of_terminal_observations = False
        # ManiSkill takes the action of a batch of one without that batch's axis.
        is_lone = source.batch == (1,)
        self._lone_action_shape = base.single_action_space.shape if is_lone else None
        # True between a reset of all sub-envs and the next step.
        self._may_be_aged = False
        # The sub-envs whose episode began at a random age, until their first step is recorded.
        self._aged: Value | None = None

    def bind(self, observation: object = None) -> None:
        source = self.source
        # Isaac Lab 3 still takes a render_mode, but draws nothing.
        if source.prefers_render and source.render is not None and source.render([0]) is None:
            source.render = None
        super().bind(observation)

    def reset(self, observation: object, info: object = NO_INFO, mask: Value | None = None) -> None:
        super().reset(observation, info, mask)
        if mask is None and hasattr(self._base, "episode_length_buf"):
            self._may_be_aged = True
            self.recorder.call_attention()

    def before_step(self) -> None:
        """Also note the random ages that rsl_rl or the env gives episodes to spread time-outs."""
        super().before_step()
        self._aged = self._base.episode_length_buf != 0 if self._may_be_aged else None
        if self._may_be_aged:
            self._may_be_aged = False
            self.recorder.call_attention()

    def general_step(self, action: object, *results: object, **options: Value) -> None:
        shape = self._lone_action_shape
        is_lone = shape is not None and getattr(action, "shape", None) == shape
        super().general_step(as_value(action)[None] if is_lone else action, *results, **options)

    def _add_side_values(self, call: Call) -> None:
        if self._aged is not None:
            call.row[AGED], self._aged = self._aged, None
        if self._terms is not None:
            for key, value in self._terms.read().items():
                call.put(key, value, Leaf(self._terms.read, (key,)))

    def _info_call(self, info: object, leaf: Leaf) -> Call:
        """Drop the entries that have one value for the whole batch, as ``extras["log"]`` does."""
        call = super()._info_call(info, leaf)
        # The leaf of such an entry ends in the function that repeats it for each sub-env.
        for key in [key for key, place in call.leaves.items() if callable(place.path[-1])]:
            call.empty.append(call.leaves.pop(key).parent.parent)
            del call.row[key]
            entries = (entry for entry in self._info_entries if entry == key[: len(entry)])
            self.recorder.inbox.warn_once_for_env(
                f"info {next(entries, key)}",
                f"{key_name(key)!r} in the env's info describes the whole batch, and no one "
                "sub-env, so it is not stored. Drop it from info_keys. The terms of a reward or "
                "termination manager are stored for each sub-env without being named.",
            )
        return call


# The types of action that the env cannot change, and that therefore need no copy.
_NUMBERS = frozenset((int, float, np.int64, np.int32, np.float32, np.float64))


class GymCalls(EnvControls):
    """The recorded ``reset`` and ``step`` of an env that has Gymnasium's calls.

    The env may be single, a vector env, or a batched simulator that looks like one env.
    """

    env: Any

    def _follow(self, setup: Setup) -> None:
        """Make the recorder and the feed for ``self.env``."""
        env = self.env
        traits, batch = probe(Inspector(env)), envs.batch_of(env)
        self._is_simulator = envs.is_simulator(env)
        space_owner = env.unwrapped if self._is_simulator else env
        prefix = "single_" if batch else ""
        observations, actions = (
            Splitter(kind, batch, getattr(space_owner, f"{prefix}{kind}_space"))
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
            description=traits.description(env.unwrapped)
            | spaces_description(observations.spaces, actions.spaces),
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
        self, reset: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Call ``reset``, which is one of the env's ways to reset, and record the result."""
        feed, recorder = self._feed, self._recorder
        arguments = (
            inspect.signature(reset).bind_partial(*args).arguments | kwargs if args else kwargs
        )
        mask = self._reset_mask(arguments) if feed.source.batch else None
        feed.before_reset(mask)
        try:
            if (tracker := recorder.tracker) is not None:
                tracker.before_reset(arguments.get("seed"), arguments.get("options"))
            observation, info = result = reset(*args, **kwargs)
            feed.reset(observation, info, mask)
        except BaseException:
            recorder.has_raised = True
            raise
        return result

    def _reset_mask(self, arguments: Mapping[str, Any]) -> Value | None:
        """Return the mask of the sub-envs that a reset's arguments name, or None for all."""
        options, batch = arguments.get("options") or {}, self._feed.source.batch
        if (mask := options.get("reset_mask")) is not None:
            return own_copy(mask)  # The vector env removes the mask from the options.
        ids = arguments.get("env_ids", options.get("env_idx") if self._is_simulator else None)
        if ids is None or (isinstance(ids, slice) and ids == slice(None)):
            return None
        if is_tensor(ids) and device_of(ids) is not None:
            return ids.new_zeros(batch).index_fill_(0, ids.long().reshape(-1), 1)
        mask = np.zeros(batch, bool)
        mask[ids if isinstance(ids, slice) else np.asarray(ids, np.int64)] = True
        return mask

    def step(self, action: Value) -> Any:
        # This is Feed.before_step and Feed.step, inlined because every call costs speed.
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
            # The env may change its action in place, so the action is copied first.
            if (action_type := type(action)) in _NUMBERS:
                action_copy = action
            else:
                action_copy = action.copy() if action_type is np.ndarray else own_copy(action)
            observation, reward, terminated, truncated, info = result = self._callee.step(action)
            if not recorder.made_step(
                action_copy, observation, reward, terminated, truncated, info, None
            ):
                self._feed.general_step(action_copy, *result)
            elif recorder.keeps_observation:
                self._feed.hold(observation)
            else:
                recorder.observation = observation
        except BaseException:
            recorder.has_raised = True
            raise
        return result
