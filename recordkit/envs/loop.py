"""``LoopRecorder``, which records any env from the user's own loop: by steps, or by rollouts."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np

from recordkit._base.arrays import Value, as_numpy, as_value, device_of
from recordkit._base.dtypes import FLAGS, Key, key_name
from recordkit._base.values import is_instance, is_tensor
from recordkit.envs.controls import EnvControls
from recordkit.envs.feed import Feed, as_tensordict, with_flags
from recordkit.envs.leaves import (
    Shapes,
    Splitter,
    as_flags,
    cameras_among,
    check_flags,
    stored_entries,
    value_leaves,
)
from recordkit.envs.options import RunOptions, Setup, run_setup
from recordkit.envs.rendering import one_picture
from recordkit.errors import InputError, whole_number
from recordkit.loggers.foreign import LoggerOrFolder
from recordkit.replay.spaces import spaces_description
from recordkit.replay.tracking import LocalTracker
from recordkit.tape.context import EnvContext
from recordkit.tape.recorder import Recorder
from recordkit.tape.rows import as_numbers
from recordkit.tape.source import (
    AUTORESET_ADVICE,
    DONE,
    RESERVED,
    TERMINATED,
    TRUNCATED,
    Autoreset,
    Objects,
    Row,
    Source,
)

if TYPE_CHECKING:
    from tensordict import TensorDict

_LAYOUT = (
    "A rollout is a dict such as {'observation': o, 'action': a, 'next': {'observation': n, "
    "'reward': r, 'done': d}}, with time as the first axis of each value."
)


class RolloutFeed:
    """The translator of rollouts into a recorder's blocks of rows."""

    def __init__(
        self, recorder: Recorder, setup: Setup, context: EnvContext, source: Source
    ) -> None:
        self._recorder, self._setup, self._context, self._source = recorder, setup, context, source
        self._is_bound = False

    def add(self, rollout: Mapping[str, Any]) -> None:
        outputs = rollout.get("next", None) if isinstance(rollout, Mapping) else None
        if not isinstance(outputs, Mapping):
            raise InputError(f"The rollout has no dict under 'next'. {_LAYOUT}")
        if "reward" in rollout and "reward" not in outputs:
            raise InputError(f"The rollout's 'reward' belongs under 'next'. {_LAYOUT}")
        flags = self._flags(outputs)
        shape = tuple(flags["next", "done"].shape)
        if not shape[0]:
            return
        outputs = self._with_info(outputs, shape)
        observations = Splitter("observation", shape)
        steps = self._leaves(rollout, observations, shape)
        output_leaves = self._leaves(outputs, observations, shape)
        steps |= {("next", *key): value for key, value in output_leaves.items()}
        steps |= flags
        if self._setup.autoreset is None and as_numpy(flags[DONE]).any():
            raise InputError(
                "An episode ends in this rollout, and its rows don't say what follows, so it is "
                f"not recorded. {AUTORESET_ADVICE} With 'none', 'next' has the true terminal "
                "observation and the following row begins an episode."
            )
        recorder = self._recorder
        if not self._is_bound:
            self._bind(_observed_shapes(rollout, outputs, observations, steps, shape), steps)
        if recorder.env_step in recorder.clock.annotations:
            recorder.clock.annotations.clear()
            raise InputError(
                "annotate() is for step(), so this rollout is not recorded. Put those values into "
                "the rollout."
            )
        recorder.add(steps, shape[0], True, partial(_step_at, steps, recorder.source))

    def _with_info(self, outputs: Mapping[str, Any], shape: tuple[int, ...]) -> Mapping[str, Any]:
        """Move the entries of ``info`` that ``step`` would store to where it would store them.

        The other entries stay under ``info``, or are dropped if the options name any entries.
        """
        info = outputs.get("info", None)
        if not isinstance(info, Mapping):
            return outputs
        named = self._setup.info_entries
        stored = {entry[0] for entry in stored_entries(info, named, shape)}
        with_entries = {name: value for name, value in outputs.items() if name != "info"}
        taken, others = RESERVED | with_entries.keys(), {}
        for name, value in info.items():
            if name in stored:
                with_entries[f"info_{name}" if name in taken else name] = value
            elif not named:
                others[name] = value
        return with_entries | {"info": others}

    def _flags(self, outputs: Mapping[str, Any]) -> dict[Key, Value]:
        """Return all three flags. ``done`` by itself means terminated, as it does in TorchRL."""
        own_flags = {name: outputs[name] for name in FLAGS if name in outputs.keys()}  # noqa: SIM118
        if not own_flags:
            raise InputError(f"The rollout has no 'done' under 'next' to end episodes. {_LAYOUT}")
        flags: dict[str, Value] = {}
        shape = (*np.shape(next(iter(own_flags.values())))[:1], *self._source.batch)
        if len(shape) == len(self._source.batch):
            raise InputError(f"The rollout's flags have no axis of time. {_LAYOUT}")
        for name, value in own_flags.items():
            flags[name] = as_flags(f"next/{name}", value, shape, next(iter(flags.values()), None))
        never = next(iter(flags.values())) & False
        terminated, done = flags.get("terminated"), flags.get("done")
        if done is None:
            done = flags.get("terminated", never) | flags.get("truncated", never)
        if terminated is None:
            terminated = done & ~flags.get("truncated", never)
        truncated = flags.get("truncated", done & ~terminated)
        return {TERMINATED: terminated, TRUNCATED: truncated, DONE: done}

    def _leaves(
        self, entries: Mapping[str, Any], observations: Splitter, shape: tuple[int, ...]
    ) -> Row:
        """Split one side of a rollout into keys. The observation gets the keys of ``step``."""
        others = {
            name: value for name, value in entries.items() if name not in ("observation", "next")
        }
        leaves = dict(value_leaves(others))
        if _has_observation(entries):
            observed = {key: value for key, value, _ in observations.split(entries["observation"])}
            if clashes := observed.keys() & leaves.keys():
                raise InputError(
                    f"{key_name(clashes.pop())!r} is also in the observation. Rename one."
                )
            leaves = observed | leaves
        return {key: _checked(key, value, shape) for key, value in leaves.items()}

    def _bind(self, shapes: Shapes, steps: Row) -> None:
        cameras = cameras_among(shapes)
        filmed = {key: layout for key, layout in cameras.items() if ("next", *key) in steps}
        if cameras and not filmed and self._setup.video is not None:
            self._recorder.inbox.warn_once(
                "no next", "The rollout has no observation under 'next', so it is not filmed."
            )
        source = replace(
            with_flags(self._source, {}),
            lacks_done=False,
            observation_keys=frozenset(shapes),
            input_keys=frozenset(shapes),
            cameras=filmed,
            autoreset=self._setup.autoreset or "none",
            is_rollouts=True,
            render=None,
            track=None,
        )
        self._recorder.bind(source, self._context)
        self._is_bound = True


def _step_at(steps: Row, source: Source, row: int) -> TensorDict:
    return as_tensordict({key: value[row] for key, value in steps.items()}, source)


def _observed_shapes(
    rollout: Mapping[str, Any],
    outputs: Mapping[str, Any],
    observations: Splitter,
    steps: Row,
    shape: tuple[int, ...],
) -> Shapes:
    """Return the observations' shapes. Any key that is both an input and an output counts."""
    on_both_sides = [key for key in steps if ("next", *key) in steps and key[0] not in RESERVED]
    shapes = {key: observations.shape_of(steps[key]) for key in on_both_sides}
    side = next(filter(_has_observation, (outputs, rollout)), None)
    return shapes | ({} if side is None else observations.shapes(side["observation"]))


def _has_observation(entries: Mapping[str, Any]) -> bool:
    return entries.get("observation", None) is not None


def _checked(key: Key, value: Value, shape: tuple[int, ...]) -> Value:
    array = value if is_tensor(value) else as_numbers(value, ())
    array = np.asarray(value, object) if isinstance(array, Objects) else array
    if array.shape[: len(shape)] != shape:
        raise InputError(
            f"{key_name(key)!r} has shape {list(array.shape)}, but in this rollout each shape must "
            f"begin with {list(shape)}: the steps, and then any sub-envs."
        )
    return array


_STEP_PARAMETERS = "action, observation, reward, terminated, truncated"


class LoopRecorder(EnvControls):
    """A recorder for any env that your own loop calls. It writes the same run as ``record``.

    Call ``reset`` and ``step`` after the env's own, with what the env returned: numpy arrays, torch
    tensors on any device, JAX arrays, or dicts of them. Each call copies its values, so the env may
    reuse them. An error from the background is raised at the end of a call, after that copy.

    Args:
        folder: the run's folder, or a logger.
        num_envs: the number of sub-envs, which is the length of every value's first axis. By
            default there is one env, and no such axis.
        autoreset: what the env does when an episode ends. ``"none"``: it waits for a reset.
            ``"same_step"``: it resets within that step, and returns the next episode's first
            observation. ``"next_step"``: its next step is the reset. By default, a step that
            follows an episode's end with no ``reset()`` between is refused as ambiguous.
        tag: the name of the recording and the clips, and the prefix of the statistics.
        observation_space, action_space: one sub-env's Gymnasium spaces, for the recording's header.
        **options: the options of ``record``. ``fps`` is also stored as the env's speed.
    """

    def __init__(
        self,
        folder: LoggerOrFolder,
        num_envs: int | None = None,
        autoreset: Autoreset | None = None,
        *,
        tag: str = "train",
        observation_space: object = None,
        action_space: object = None,
        **options: Unpack[RunOptions],
    ) -> None:
        batch = () if num_envs is None else (whole_number("num_envs", num_envs),)
        self._setup = setup = run_setup(folder, tag, autoreset, options)
        self._recorder = setup.make_recorder()
        self._recorder.check_envs(batch)
        self._recorder.holds_pending = True
        self._spaces = {"observation": observation_space, "action": action_space}
        spaces = [splitter.spaces for splitter in self._splitters(batch)]
        fps = options.get("fps")
        self._source = Source(
            batch,
            autoreset=autoreset,
            may_lack_final=True,
            fps=fps and fps * options.get("skip", 1),
            prefers_render=setup.prefers_render,
            track=lambda state, replay: LocalTracker((), batch, state, replay),
            description=spaces_description(*spaces),
        )
        self._context = EnvContext.of(self)
        self._context.source = self._source
        self._feed: Feed | RolloutFeed | None = None
        # The `frame` of the call that is being recorded. It shows the env after that call.
        self._frame: Any = None

    def _splitters(self, batch: tuple[int, ...]) -> tuple[Splitter, Splitter]:
        observations, actions = (
            Splitter(kind, batch, space) for kind, space in self._spaces.items()
        )
        return observations, actions

    def reset(
        self,
        observation: object,
        mask: object = None,
        *,
        info: Mapping[str, Any] | None = None,
        frame: object = None,
    ) -> None:
        """Record a reset, after the env has done it. The env's automatic resets need no call.

        Args:
            observation: the observation of all sub-envs, including any that were not reset.
            mask: a flag for each sub-env that says whether it was reset. By default all were.
            info: the env's info, as for ``step``.
            frame: a picture to film, or a function that returns it, as for ``step``.
        """
        _refuse_tracers("reset", "observation, mask", observation, mask)
        if mask is not None:
            mask = as_flags("mask", mask, self._source.batch, may_be_numbers=False)
        feed = self._feed_for(frame)
        try:
            feed.before_reset(mask)
            self._frame = frame
            feed.reset(observation, info, mask)
        finally:
            self._frame = None
        if self._context.has_pending:
            self._context.deliver()

    def step(
        self,
        action: object,
        observation: object,
        reward: object,
        terminated: object,
        truncated: object = False,
        final_observation: object = None,
        frame: object = None,
        *,
        info: Mapping[str, Any] | None = None,
        mask: object = None,
    ) -> None:
        """Record one step, after the env has taken it.

        Args:
            action: the action that the env was given.
            observation, reward: the observation and the reward that the env returned.
            terminated, truncated: a flag for each sub-env, or one flag for all.
            final_observation: with ``autoreset="same_step"``, the observation from before the
                reset. Only the rows of the sub-envs that are done are used. Without it, their
                terminal observations are marked missing.
            frame: a picture to film, or one for each sub-env. It is not stored with the episode.
                A function, such as ``env.render``, is called only when a clip needs the picture.
            info: the env's info. Its success, its reward terms and ``info_keys`` are stored.
            mask: a flag for each sub-env that says whether this step counts for it, as in an
                evaluation that waits for the slowest. A sub-env that is left out must be reset
                before it counts again.
        """
        recorder = self._recorder
        if mask is not None:
            mask = self._partial_mask(mask)
        was_made_step = (
            mask is None
            and recorder.ready_at == recorder.clock.steps
            and (frame is None or self._source.render is not None)
            and (recorder.done is False or recorder.source.autoreset or self._no_episode_ended())
            and recorder.made_step(
                action, observation, reward, terminated, truncated, info, final_observation
            )
        )
        if not was_made_step:
            step = (action, observation, reward, terminated, truncated, info, final_observation)
            self._general_step(step, frame, mask)
        elif recorder.keeps_observation:
            self._feed.hold(observation)  # type: ignore[union-attr]

    def _no_episode_ended(self) -> bool:
        return not np.count_nonzero(as_numpy(as_value(self._recorder.done)))

    def _partial_mask(self, mask: object) -> Value | None:
        """Return the mask as bools, or None if it is on the host and leaves no sub-env out."""
        _refuse_tracers("step", _STEP_PARAMETERS, mask)
        if self._setup.autoreset is None:
            raise InputError(f"A step with a mask needs autoreset=. {AUTORESET_ADVICE}")
        flags = as_flags("mask", mask, self._source.batch, may_be_numbers=False).reshape(-1)
        return None if device_of(flags) is None and flags.all() else flags

    def _general_step(self, step: tuple[object, ...], frame: object, mask: Value | None) -> None:
        *_, terminated, truncated, _, final_observation = step
        recorder, batch = self._recorder, self._source.batch
        _refuse_tracers("step", _STEP_PARAMETERS, *step[:5])
        check_flags("terminated", terminated, batch)
        check_flags("truncated", truncated, batch)
        if final_observation is not None and self._setup.autoreset in ("none", "next_step"):
            raise InputError(
                "final_observation is for an env that resets within its step. Drop it, or pass "
                "autoreset='same_step'."
            )
        try:
            feed = self._feed_for(frame)
            if feed.source.autoreset is None and final_observation is None:
                self._refuse_if_unclear(terminated)
            feed.before_step()
            self._frame = frame
            if mask is None:
                feed.step(*step)
            else:
                feed.general_step(*step, active=mask)
        except BaseException:
            recorder.has_raised = True
            raise
        finally:
            self._frame = None
        if self._context.has_pending:
            self._context.deliver()

    def _refuse_if_unclear(self, terminated: Value) -> None:
        """Raise unless each end is seen to be followed by ``reset()``, as no mode was declared."""
        if self._source.batch and device_of(terminated) is not None:
            raise InputError(
                "These flags are on a device, where the recorder cannot see an episode end "
                f"without making the env wait. {AUTORESET_ADVICE}"
            )
        if self._recorder.done is not False and not self._no_episode_ended():
            raise InputError(
                "This step follows the end of an episode with no reset() between, so it may be a "
                f"reset or a step of either episode. It is not recorded. {AUTORESET_ADVICE}"
            )

    def add(self, rollout: Mapping[str, Any]) -> None:
        """Record many steps at once, as ``jax.lax.scan`` or a rollout buffer has them.

        Args:
            rollout: a dict of values of shape ``[T, N, ...]``, or ``[T, ...]`` for a single env. It
                has ``observation``, ``action`` and any values of the policy's own. Under ``"next"``
                it has ``observation``, ``reward``, and ``done`` or ``terminated`` and
                ``truncated``. An episode continues from the last rollout if its first observation
                is that rollout's last. If an episode ends in it, ``autoreset`` must have been set.
        """
        _refuse_tracers("add", "rollout", rollout)
        if not isinstance(self._feed, RolloutFeed):
            self._recorder.call_attention()
            self._feed = RolloutFeed(self._recorder, self._setup, self._context, self._source)
        self._feed.add(rollout)
        self._context.deliver()

    def _feed_for(self, frame: object) -> Feed:
        """Return the feed of single steps. It renders from the first call that has a ``frame``."""
        feed = self._feed
        if not isinstance(feed, Feed):
            splitters, source = self._splitters(self._source.batch), replace(self._source)
            feed = self._feed = Feed(self._recorder, self._setup, self._context, source, splitters)
            feed.warns_if_unfilmed = feed.may_hold_observation = False
        if frame is not None and self._source.render is None:
            self._source.render = self._render
            feed.start_rendering(self._render)
        return feed

    def _render(self, envs: Sequence[int]) -> object:
        drawn = self._frame() if callable(self._frame) else self._frame
        if drawn is None:
            return []
        if not self._source.batch:
            return [one_picture(drawn)]
        is_listed = isinstance(drawn, list | tuple)
        return [one_picture(drawn[index]) for index in envs] if is_listed else as_value(drawn)

    def close(self) -> None:
        """Finish writing everything that was recorded. This also happens at exit."""
        self._close_recorder()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _refuse_tracers(method: str, parameters: str, *arguments: object) -> None:
    """Raise within a function that JAX traces, whose placeholders have no values to record."""
    if "jax" not in sys.modules:
        return
    leaves = (leaf for argument in arguments for leaf in value_leaves(argument))
    if any(is_instance(value, "jax.core", "Tracer") for _, value in leaves):
        raise InputError(
            f"{method}() was called inside jax.jit, vmap or scan, where arrays have no values yet. "
            "Have JAX call it when they do: "
            f"jax.experimental.io_callback(recorder.{method}, None, {parameters}, ordered=True). "
            "Then call jax.effects_barrier() before close(). For a vmap over seeds, see "
            "docs/recipes.md."
        )
