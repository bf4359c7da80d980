"""The env's side of episodes: chooses the keys of each reset and step that are stored."""

from __future__ import annotations

import functools
import os
import platform
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import metadata as packages
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.arrays import Value, device_of, form_of
from recordkit._base.dtypes import Array, Key, key_name, matches
from recordkit._base.names import worker_name
from recordkit.errors import InputError
from recordkit.loggers.any_logger import AnyLogger
from recordkit.loggers.foreign import LoggerOrFolder, as_client
from recordkit.loggers.home import RecordingHome
from recordkit.sinks.episodes.options import EpisodeOptions
from recordkit.sinks.episodes.replay import ReplayRows, Starts
from recordkit.sinks.episodes.sink import Destination, EpisodeSink
from recordkit.store.format import MAX_COLUMNS, MAX_JSON_BYTES, MAX_VALUE_BYTES
from recordkit.store.labels import Changes
from recordkit.tape.adding import RolloutRecorder
from recordkit.tape.batch import RESET, RESTARTED
from recordkit.tape.copiers import SomeLanes
from recordkit.tape.recorder import NOTHING
from recordkit.tape.ring import Limits
from recordkit.tape.rows import KeyChoice
from recordkit.tape.selection import Selection
from recordkit.tape.source import Keys, Row, Source
from recordkit.tape.tape import Tape

# Of a reset's value this large, only the lanes that were reset are copied.
_WORTH_PICKING = 128 << 10
_WANTED_ROWS = 32
_NOT_ARGUMENTS = {"folder", "compression"}
_MAX_NAME_LENGTH = MAX_JSON_BYTES // 256


def episode_recorder(target: LoggerOrFolder, **kwargs: Any) -> Callable[[], EpisodeRecorder]:
    """Check the arguments that the adapters share, and return a picklable factory."""
    selection = Selection.take_from(kwargs)
    if unknown := kwargs.keys() - (EpisodeOptions.__dataclass_fields__.keys() - _NOT_ARGUMENTS):
        raise TypeError(f"Unknown argument(s): {', '.join(sorted(unknown))}.")
    if selection.max_frames is not None and not selection.in_stretches:
        raise InputError("For episodes, max_frames goes with when=Every.steps(n). Drop it.")
    if isinstance(target, str | os.PathLike):
        if selection.global_step == "latest":
            raise InputError("global_step='latest' needs a run. Pass its logger, not a folder.")
        logger, options = None, EpisodeOptions(Path(target).expanduser().absolute(), **kwargs)
    else:
        logger, options = as_client(target, "log_scalar"), EpisodeOptions(**kwargs)
        logger._home().files(options.tag)  # It raises if there is no run folder.
    return functools.partial(EpisodeRecorder, selection, logger, options)


@functools.cache
def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("recordkit", "torch", "tensordict", "torchrl", "gymnasium", "numpy"):
        try:
            found[name] = packages.version(name)
        except packages.PackageNotFoundError:
            continue
    return found


class EpisodeRecorder(RolloutRecorder[EpisodeSink]):
    """The recorder of episodes.

    It copies everything but a step's observation, which is the previous step's output.
    """

    def __init__(
        self, selection: Selection, logger: AnyLogger | None, options: EpisodeOptions
    ) -> None:
        super().__init__(
            selection,
            logger,
            options.tag,
            RecordingHome(options.folder) if options.folder else None,
        )
        self.options = options
        self._reset_keys = KeyChoice(self._choose_reset_keys)
        # The form of each key that a reset has had.
        self._firsts: dict[Key, Any] = {}
        self._has_large_firsts = self._has_checked_names = False
        self._closed_at = -1
        # During step_with_restarts, the sub-envs that do a reset.
        self._restarted: Array | None = None
        self._replay: ReplayRows | None = None
        # The same, unless a step needs nothing of it.
        self._replay_of_steps: ReplayRows | None = None

    def bind(self, source: Source, tape: Tape) -> None:
        self.tape.episode_recorders.discard(self)
        super().bind(source, tape)
        tape.episode_recorders.add(self)
        self._firsts = {}
        self._reset_keys.forget()
        self._replay = self._replay_of_steps = None
        if self.options.replay and source.track is not None:
            tracker = source.track(self.options.state)
            self._replay = ReplayRows(tracker, source, self.options.stores(("observation",)))
            if tracker.description["pose"] and not self._replay.skips_poses:
                self._replay_of_steps = self._replay
        if self.options.state is not None and self._replay_of_steps is None:
            self.inbox.warn_once(
                "state", "state= is not kept, since the recorder sees no simulator between steps."
            )

    def label(self, envs: Array, labels: Changes) -> None:
        """Label the running episodes of the sub-envs in a mask, if they are being recorded."""
        with self._exclusive():
            if self._frames and not self.is_open and self._closed_at == self.steps:
                raise InputError(
                    "The env has been closed, so no episode is running. Label its episodes "
                    "through open_recording()."
                )
            lanes = envs[list(self.lanes.envs)].nonzero()[0]
            if len(lanes) and not self.paused:
                self.start_counting()
                env_step = self.tape.steps + self._extra_steps
                step = self.steps if self.source.is_rollouts else env_step
                ring, sink = self._ring or self._open(), self.open_sink()
                ring.after_rows(functools.partial(sink.label, lanes, step, labels))

    def _forget_open(self) -> None:
        super()._forget_open()
        self._closed_at = self.steps

    def _limits(self) -> Limits:
        limits, budget = super()._limits(), self.options.max_bytes
        if budget is None and self._replay is not None and self._replay.picks_lanes:
            return replace(limits, wanted_rows=limits.chunk_rows)  # Its rows are mostly empty.
        if budget is None:
            return replace(limits, wanted_rows=_WANTED_ROWS)
        # A chunk is stored whole or not at all, so it must be a small part of the budget.
        parts = 16 if self.options.on_full == "stop" else 64
        return replace(limits, chunk_bytes=min(limits.chunk_bytes, budget // parts))

    def _make_sink(self) -> EpisodeSink:
        lanes, source, replay = self.lanes, self.source, self._replay
        header = {
            **source.description,
            "batch_size": source.batch,
            "envs": None if lanes.is_everything else lanes.envs,
            "fps": source.fps,
            "skip": self.selection.skip,
            "worker": worker_name(),
            "versions": _versions(),
            "metadata": self.options.metadata,
            "replay": replay.description if replay else self.options.replay and {},
        }
        destination = Destination(self.home, self.full_tag, header, self._stop_for_budget)
        starts = Starts(lanes.count, replay) if replay else None
        return EpisodeSink(
            self.options, self.selection, source, lanes.envs, destination, self.inbox, starts
        )

    def _stop_for_budget(self) -> None:
        self.stop()
        problem = (
            "or record less with compress=, in_keys=, envs= or when= (under record(), "
            "episode_keys= and episode_envs=). on_full='drop_oldest' keeps the latest instead."
            if self.options.on_full == "stop"
            else "since all that is left is spared: labelled episodes and flight recordings. "
            "`recordkit prune --no-spare` deletes those. Then start the job again."
        )
        self.inbox.warn_once(
            "budget",
            f"The recording has reached max_bytes={self.options.max_bytes:,}, so no more steps are "
            f"recorded. Raise it, {problem}",
        )

    def _reset(self, observe: Callable[[], Row], mask: Value | None) -> None:
        if self._replay is not None:
            self._replay.tracker.on_resets(mask)
        super()._reset(observe, mask)

    def _step_row(self, keys: Keys, values: Sequence[Any], active: Value | None) -> Row:
        row = self._step_keys.pick(keys, values)
        if self._restarted is not None and self._replay is not None:
            return self._replay.of_restart(*row, self._restarted)
        replay = self._replay_of_steps
        return row if replay is None else replay.of_step((keys, values), row)

    def step_with_restarts(self, keys: Keys, values: Sequence[Any]) -> None:
        if self._replay is not None:
            self._replay.tracker.on_resets(values[-1])
        self._restarted = values[-1]
        try:
            super().step_with_restarts(keys, values)
        finally:
            self._restarted = None

    def _reset_row(
        self, observe: Callable[[], Row], mask: Value | None, kind: int, is_due: bool
    ) -> Row:
        if not is_due:
            return NOTHING
        keys, values = self._reset_keys.pick(*observe())
        if self._has_large_firsts and kind == RESET and isinstance(mask, np.ndarray):
            lanes = mask.nonzero()[0]
            values = [SomeLanes(each, lanes) if _is_large(each) else each for each in values]
        if self._replay is None:
            return keys, values
        if kind != RESET:
            self._replay.tracker.on_joining()
        return self._replay.of_reset(keys, values)

    @property
    def finds_restarts(self) -> bool:
        return self._turns is None and self._stretches is None and self.lanes.is_everything

    def _choose_reset_keys(self, reset: dict[Key, Any]) -> Sequence[Key]:
        rewards = self.source.reward_keys
        keys = [key for key in reset if self._stores(key) and ("next", *key) not in rewards]
        _check_limits(keys, reset, self.lanes.total)
        firsts = self._firsts | {key: _form(reset[key]) for key in keys}
        if firsts != self._firsts:
            self._firsts = firsts
            self._step_keys.forget()
        is_flat = self.lanes.is_everything and len(self.lanes.batch) == 1
        self._has_large_firsts = is_flat and any(_is_large(reset[key]) for key in keys)
        return keys

    def _stores(self, key: Key) -> bool:
        return bool(key[0]) and self.options.stores(key)

    def _choose_step_keys(self, step: dict[Key, Any]) -> Sequence[Key]:
        self._check_names(step)
        keys = [
            key
            for key in step
            if (self._stores(key) or key in self.source.flag_keys or key == RESTARTED)
            and not self._is_derived(key, step)
        ]
        _check_limits(keys, step, self.lanes.total)
        return keys

    def _is_derived(self, key: Key, step: dict[Key, Any]) -> bool:
        """Whether the value is the previous step's output, which is stored already."""
        output = step.get(("next", *key))
        if output is None or key in self.source.input_keys:
            return False
        if key in self._firsts:
            return bool(self._firsts[key] == _form(output))
        return key in self.source.observation_keys

    def _check_names(self, step: dict[Key, Any]) -> None:
        if self._has_checked_names:
            return
        present = ", ".join(sorted(key_name(key)[:200] for key in step if key[0]))
        if not any(map(self._stores, step)):
            raise InputError(
                f"in_keys matches nothing (under record(), episode_keys). The keys present are: "
                f"{present}."
            )
        self._has_checked_names = True
        named = {"in_keys": self.options.in_keys or (), "compress": self.options.compression.named}
        for option, patterns in named.items():
            for pattern in patterns:
                is_there = any(matches(key, [pattern]) for key in (*step, *self._firsts))
                # An entry of the info may come late, and is missed only when the recorder closes.
                if not (is_there or self.selection.is_info(("next", *pattern))):
                    self.inbox.warn_once(
                        f"{option} {pattern}",
                        f"{option} names {key_name(pattern)!r}, which the first step doesn't have. "
                        f"The keys present are: {present}.",
                    )


def _form(value: Any) -> Any:
    return form_of(value)[:2] if hasattr(value, "dtype") else None


def _is_large(value: Any) -> bool:
    return getattr(value, "nbytes", 0) >= _WORTH_PICKING and device_of(value) is None


def _check_limits(keys: Sequence[Key], values: dict[Key, Any], envs: int) -> None:
    """The writer would refuse these too, but only once a ring had been made for them."""
    if len(keys) > MAX_COLUMNS:
        raise InputError(f"There are more than {MAX_COLUMNS:,} keys. Choose some with in_keys=.")
    for key, name in zip(keys, map(key_name, keys), strict=True):
        if getattr(values[key], "nbytes", 0) > MAX_VALUE_BYTES * envs:
            raise InputError(
                f"One value of {name[:200]!r} is over {MAX_VALUE_BYTES:,} bytes, which no "
                "recording can hold. Leave it out with in_keys=."
            )
        if len(name) > _MAX_NAME_LENGTH:
            raise InputError(
                f"The key {name[:40]!r}... has a name of {len(name):,} characters, and a recording "
                f"takes at most {_MAX_NAME_LENGTH:,}. Rename it, or leave it out with in_keys=."
            )
