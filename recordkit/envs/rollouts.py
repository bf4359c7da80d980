"""Feeds a run's recorders from whole rollouts, for ``LoopRecorder.add``."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from recordkit._base.arrays import Value, as_numpy
from recordkit._base.dtypes import FLAGS, Key, key_name
from recordkit._base.values import is_tensor
from recordkit.envs.feed import as_tensordict, with_flags
from recordkit.envs.leaves import (
    Shapes,
    Splitter,
    as_flags,
    cameras_among,
    is_number_for_each,
    value_leaves,
)
from recordkit.envs.options import Setup
from recordkit.errors import InputError
from recordkit.tape.context import EnvContext
from recordkit.tape.recorder import Recorder
from recordkit.tape.rows import as_numbers
from recordkit.tape.source import (
    AUTORESET_ADVICE,
    DONE,
    RESERVED,
    TERMINATED,
    TRUNCATED,
    Objects,
    Row,
    Source,
)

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
        steps |= {("next", *k): v for k, v in self._leaves(outputs, observations, shape).items()}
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
        """The entries of ``info`` that ``step`` would store go where it would put them.

        The others stay under ``info``, unless the options name the entries that are wanted.
        """
        info = outputs.get("info", None)
        if not isinstance(info, Mapping):
            return outputs
        named = {entry[0] for entry in self._setup.info_entries}
        wanted = {entry[0] for entry in self._setup.info_entries_in(info.keys())}
        placed = {name: value for name, value in outputs.items() if name != "info"}
        taken, others = RESERVED | placed.keys(), {}
        for name, value in info.items():
            if name in named or (name in wanted and is_number_for_each(value, shape)):
                placed[f"info_{name}" if name in taken else name] = value
            elif not named:
                others[name] = value
        return placed | {"info": others}

    def _flags(self, outputs: Mapping[str, Any]) -> dict[Key, Value]:
        """All three, from whichever are given. ``done`` alone means terminated, as in TorchRL."""
        given = {name: outputs[name] for name in FLAGS if name in outputs.keys()}  # noqa: SIM118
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
        return {TERMINATED: terminated, TRUNCATED: truncated, DONE: done}

    def _leaves(
        self, entries: Mapping[str, Any], observations: Splitter, shape: tuple[int, ...]
    ) -> dict[Key, Any]:
        """The observation gets the keys that ``step`` would give it."""
        others = {
            name: each for name, each in entries.items() if name not in ("observation", "next")
        }
        leaves = dict(value_leaves(others))
        if _observes(entries):
            observed = {key: value for key, value, _ in observations.split(entries["observation"])}
            if twice := observed.keys() & leaves.keys():
                raise InputError(
                    f"{key_name(twice.pop())!r} is also in the observation. Rename one."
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


def _step_at(steps: Row, source: Source, row: int) -> Any:
    return as_tensordict({key: value[row] for key, value in steps.items()}, source)


def _observed_shapes(
    rollout: Mapping[str, Any],
    outputs: Mapping[str, Any],
    observations: Splitter,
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


def _checked(key: Key, value: Any, shape: tuple[int, ...]) -> Value:
    array = value if is_tensor(value) else as_numbers(value, ())
    array = np.asarray(value, object) if isinstance(array, Objects) else array
    if array.shape[: len(shape)] != shape:
        raise InputError(
            f"{key_name(key)!r} has shape {list(array.shape)}, but in this rollout each shape must "
            f"begin with {list(shape)}: the steps, and then any sub-envs."
        )
    return array
