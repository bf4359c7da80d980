"""Feeds a run's recorders from whole rollouts, for ``LoopRecorder.add``."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from recordkit._base.arrays import Value, as_numpy
from recordkit._base.dtypes import Key, key_name
from recordkit._base.values import is_tensor
from recordkit.envs.autoreset import Resetting
from recordkit.envs.feed import FLAGS, REWARD, Feed, under_next, with_flags
from recordkit.envs.leaves import (
    Shapes,
    ValueLeaves,
    as_flags,
    cameras_among,
    own_copy,
    value_leaves,
)
from recordkit.envs.parts import Parts
from recordkit.errors import InputError
from recordkit.sinks.group import Group
from recordkit.tape.rows import as_numbers
from recordkit.tape.source import RESERVED, Objects, Source
from recordkit.tape.tape import Tape

_LAYOUT = (
    "A rollout is a dict such as {'observation': o, 'action': a, 'next': {'observation': n, "
    "'reward': r, 'done': d}}, with time as the first axis of each value."
)


class RolloutFeed:
    """A feed of whole rollouts. Episodes and statistics take each whole, and video step by step."""

    def __init__(self, group: Group, tape: Tape, source: Source, parts: Parts) -> None:
        self._group, self._tape, self._source = group, tape, source
        self._mode = parts.options.autoreset
        self._info_keys = parts.info_keys
        self._resetting = Resetting("next_step" if self._mode == "next_step" else "none")
        self._resetting.hides_terminal = self._mode == "same_step"
        self._is_bound = False
        self._film: Feed | None = None
        self._cameras: list[Key] = []
        # The sub-envs that were done at the latest step, or None before the first.
        self._done: Value | None = None

    def add(self, rollout: Mapping[str, Any]) -> None:
        outputs = rollout.get("next", None) if isinstance(rollout, Mapping) else None
        if not isinstance(outputs, Mapping):
            raise InputError(f"The rollout has no dict under 'next'. {_LAYOUT}")
        if "reward" in rollout and "reward" not in outputs:
            raise InputError(f"The rollout's 'reward' belongs under 'next'. {_LAYOUT}")
        outputs = self._with_info(outputs)
        flags = self._flags(outputs)
        shape = tuple(flags["next", "done"].shape)
        if not shape[0]:
            return
        observations = ValueLeaves("observation", shape)
        steps = self._leaves(rollout, observations, shape)
        steps |= {("next", *k): v for k, v in self._leaves(outputs, observations, shape).items()}
        steps |= flags
        if not self._is_bound:
            self._bind(_observed_shapes(rollout, outputs, observations, steps, shape))
        if self._tape.annotation is not None and self._tape.annotation[0] == self._tape.steps:
            self._group.inbox.warn_once(
                "annotate", "annotate() is for step(). Put a rollout's values into the rollout."
            )
        first_step = self._tape.steps
        self._group.add({key: _time_last(each, shape) for key, each in steps.items()}, shape[0])
        if self._film is not None:
            self._film_steps(self._film, steps, shape[0])
        self._tape.steps = first_step + shape[0]

    def _with_info(self, outputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """The entries of ``info`` that ``info_keys`` names go where ``step`` would put them."""
        info = outputs.get("info", None)
        if not (self._info_keys and isinstance(info, Mapping)):
            return outputs
        others = {name: each for name, each in outputs.items() if name != "info"}
        taken = RESERVED | others.keys()
        named = (name for name in self._info_keys if name in info.keys())  # noqa: SIM118
        return others | {f"info_{name}" if name in taken else name: info[name] for name in named}

    def _flags(self, outputs: Mapping[str, Any]) -> dict[Key, Value]:
        """All three, from whichever are given. ``done`` alone means terminated, as in TorchRL."""
        given = {name: outputs[name] for (name,) in FLAGS if name in outputs.keys()}  # noqa: SIM118
        if not given:
            raise InputError(f"The rollout has no 'done' under 'next' to end episodes. {_LAYOUT}")
        flags: dict[str, Value] = {}
        shape = (*np.shape(next(iter(given.values())))[:1], *self._source.batch)
        if len(shape) == len(self._source.batch):
            raise InputError(f"The rollout's flags have no axis of time. {_LAYOUT}")
        for name, value in given.items():
            flags[name] = as_flags(f"next/{name}", value, shape, next(iter(flags.values()), None))
        never = next(iter(flags.values())) & False
        terminated, done = flags.get("terminated"), flags.get("done")
        if done is None:
            done = flags.get("terminated", never) | flags.get("truncated", never)
        if terminated is None:
            terminated = done & ~flags.get("truncated", never)
        truncated = flags.get("truncated", done & ~terminated)
        return dict(zip(under_next(FLAGS), (terminated, truncated, done), strict=True))

    def _leaves(
        self, entries: Mapping[str, Any], observations: ValueLeaves, shape: tuple[int, ...]
    ) -> dict[Key, Any]:
        """The observation gets the keys that ``step`` would give it."""
        others = {
            name: each for name, each in entries.items() if name not in ("observation", "next")
        }
        leaves = dict(value_leaves(others, (), is_batched=True))
        if _observes(entries):
            observed = dict(zip(*observations.split(entries["observation"]), strict=True))
            if twice := observed.keys() & leaves.keys():
                raise InputError(
                    f"{key_name(twice.pop())!r} is also in the observation. Rename one."
                )
            leaves = observed | leaves
        return {key: _checked(key, value, shape) for key, value in leaves.items()}

    def _bind(self, shapes: dict[Key, Any]) -> None:
        group, mode, keys = self._group, self._mode, frozenset(shapes)
        source = replace(
            with_flags(self._source),
            track=None,
            observation_keys=keys,
            input_keys=keys,
            autoreset=mode or "unknown",
            is_rollouts=True,
            render=None,
        )
        group.bind_values(source, self._tape)
        if group.video is not None:
            group.video.close()
            if group.episodes is not None:  # Their warning says more.
                group.video.inbox.mute("terminal")
            named = group.video.asked_options
            self._cameras = [
                *cameras_among(shapes),
                *(key for key in named.conversions if key in keys),
            ]
            if self._cameras:
                self._film = self._video_feed()
        self._is_bound = True

    def _video_feed(self) -> Feed:
        """A rollout has each episode's first observation, as if the env were reset from outside."""
        video, batch = self._group.video, self._source.batch
        assert video is not None
        video.steps = self._tape.steps
        leaves = ValueLeaves("observation", batch), ValueLeaves("action", batch)
        source = replace(self._source, render=None)
        return Feed(video, self._tape, source, leaves, self._resetting, ())

    def _notice_resets(self, steps: dict[Key, Any]) -> None:
        """A terminal picture that the next episode begins with was never the terminal one."""
        key, done = self._cameras[0], as_numpy(steps["next", "done"][:-1])
        if done.any() and key in steps and ("next", *key) in steps:
            row, *lane = np.argwhere(done)[0].tolist()
            last, first = steps["next", *key][row, *lane], steps[key][row + 1, *lane]
            self._resetting.hides_terminal = bool((last == first).all())

    def _film_steps(self, film: Feed, steps: dict[Key, Any], length: int) -> None:
        if self._mode is None:
            self._notice_resets(steps)
        for row in range(length):
            before, after = (
                _cameras_at(steps, each, self._cameras, row) for each in ((), ("next",))
            )
            if before and (self._done is None or self._mode != "next_step"):
                film.before_reset(self._done)
                film.reset(before, mask=self._done)
            terminated, truncated, self._done = (steps[key][row] for key in under_next(FLAGS))
            action = steps.get(("action",))
            film.before_step({} if action is None else action[row])
            reward = steps[REWARD][row] if REWARD in steps else 0.0
            if not after:
                self._group.inbox.warn_once(
                    "no next", "The rollout has no observation under 'next', so it is not filmed."
                )
                film.cancel_step()
                break
            film.step(after, reward, terminated, truncated | (self._done & ~terminated))
        self._done, film.observation = own_copy(self._done), None  # The rollout may be reused.


def _observed_shapes(
    rollout: Mapping[str, Any],
    outputs: Mapping[str, Any],
    observations: ValueLeaves,
    steps: dict[Key, Any],
    shape: tuple[int, ...],
) -> Shapes:
    """Whatever its name, a value that is both given to a step and returned by it is observed."""
    twice = [key for key in steps if ("next", *key) in steps and key[0] not in RESERVED]
    shapes = {key: observations.shape_of(steps[key]) for key in twice}
    holder = next(filter(_observes, (outputs, rollout)), None)
    return shapes | ({} if holder is None else observations.shapes(holder["observation"]))


def _observes(entries: Mapping[str, Any]) -> bool:
    return entries.get("observation", None) is not None


def _cameras_at(steps: dict[Key, Any], prefix: Key, cameras: list[Key], row: int) -> Any:
    nested: dict[str, Any] = {}
    for key in cameras:
        if (value := steps.get((*prefix, *key))) is not None:
            group = nested
            for name in key[:-1]:
                group = group.setdefault(name, {})
            group[key[-1]] = value[row]
    return nested


def _checked(key: Key, value: Any, shape: tuple[int, ...]) -> Value:
    array = value if is_tensor(value) else as_numbers(value, None, ())
    array = np.asarray(value, object) if isinstance(array, Objects) else array
    if array.shape[: len(shape)] != shape:
        raise InputError(
            f"{key_name(key)!r} has shape {list(array.shape)}, but in this rollout each shape must "
            f"begin with {list(shape)}: the steps, and then any sub-envs."
        )
    return array


def _time_last(value: Value, shape: tuple[int, ...]) -> Any:
    """``[T, *batch, ...]`` as a view ``[*batch, T, ...]``, which is how a recorder takes it."""
    value = value.swapaxes(0, len(shape) - 1)
    if is_tensor(value) or value.dtype != object:
        return value
    return Objects(value.reshape(-1, *value.shape[len(shape) :]).tolist())
