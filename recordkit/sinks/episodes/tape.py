"""The tape of episodes: chooses the keys of each reset and step that are stored."""

from __future__ import annotations

import platform
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib import metadata as packages

from recordkit._base.arrays import Value, form_of
from recordkit._base.dtypes import Array, Key, key_name, matches
from recordkit._base.jobs import rank
from recordkit._base.names import shell_command, worker_name
from recordkit.errors import InputError
from recordkit.replay.tracking import Tracker
from recordkit.sinks.episodes.options import EpisodeOptions
from recordkit.sinks.episodes.parts import NOTE, Starts
from recordkit.sinks.episodes.sink import EpisodeSink
from recordkit.sinks.stats import StatsOptions, StatsTape
from recordkit.store.format import (
    MAX_COLUMNS,
    MAX_JSON_BYTES,
    MAX_VALUE_BYTES,
    START,
)
from recordkit.store.labels import Changes
from recordkit.tape.batch import FINAL, GIVEN, RESET, Batch
from recordkit.tape.maker import Call, Leaf, Observe, Own
from recordkit.tape.recorder import Recorder
from recordkit.tape.ring import Limits
from recordkit.tape.selection import Selection
from recordkit.tape.source import Row, Source
from recordkit.tape.tape import KeyChoice, Sink

_MAX_NAME_LENGTH = MAX_JSON_BYTES // 256
_MAX_REPORTS = 10


@cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("recordkit", "torch", "tensordict", "torchrl", "gymnasium", "numpy"):
        with suppress(packages.PackageNotFoundError):
            versions[name] = packages.version(name)
    return versions


class EpisodeTape(StatsTape):
    """The tape that stores episodes. With ``statistics``, it also logs their statistics.

    It copies everything but a step's observation, which is the previous step's output.
    """

    advice = (
        "Record less (envs=, in_keys=, when=; under record(), episode_envs= and episode_keys=), or "
        "write to a faster disk."
    )
    # What follows the recorder's tag in the name of the recording.
    tag_suffix = ""

    def __init__(
        self,
        recorder: Recorder,
        selection: Selection,
        options: EpisodeOptions,
        statistics: StatsOptions | None = None,
    ) -> None:
        super().__init__(recorder, selection, statistics)
        self.options = options
        self.tag = recorder.full_tag + self.tag_suffix
        self._reset_keys = KeyChoice(self._choose_reset_keys)
        # The shape and dtype of each key that a reset has had.
        self._reset_forms: dict[Key, tuple[tuple[int, ...], str] | None] = {}
        self._has_checked_names = self._is_full = False
        self._replay: ReplayRows | None = None
        self._sink: EpisodeSink | None = None

    def bind(self, source: Source) -> None:
        super().bind(source)
        self.options = options = replace(self.options, known_keys=source.known_keys)
        self._reset_forms, self._replay, tracker = {}, None, self.recorder.tracker
        self._reset_keys.forget()
        if options.replay and tracker is not None:
            is_observed, takes_all = options.stores(("observation",)), self.lanes.is_everything
            self._replay = ReplayRows(tracker, source, is_observed, takes_all)
        if options.state is not None and not (self._replay and self._replay.description["pose"]):
            raise InputError(
                "state= cannot be kept, since the recorder sees no simulator between steps. Drop "
                "it, or record each sub-env where it runs, one step at a time."
            )

    def label(self, envs: Array, labels: Changes) -> None:
        """Label the running episodes of the sub-envs in a mask, if they are being recorded."""
        recorder = self.recorder
        with recorder.exclusive():
            if self.frames and self.ring is None and recorder.closed_at == recorder.env_step:
                raise InputError(
                    "The env has been closed, so no episode is running. Label its episodes "
                    "through open_recording()."
                )
            lanes = envs[list(self.lanes.envs)].nonzero()[0]
            if len(lanes) and self.is_on:
                recorder.count.start()
                ring = self.open()
                assert self._sink is not None
                ring.after_rows(partial(self._sink.label, lanes, recorder.env_step, labels))

    def _limits(self) -> Limits:
        limits, budget = super()._limits(), self.options.max_bytes
        if budget is None:
            return replace(limits, prefers_many_rows=True)
        # A chunk is stored whole or not at all, so it must be a small part of the budget.
        parts = 16 if self.options.on_full == "stop" else 64
        return replace(limits, chunk_bytes=min(limits.chunk_bytes, budget // parts))

    def _entry_names(self) -> Mapping[str, Sequence[str]]:
        return {**super()._entry_names(), **(self.options.names or {})}

    def _make_sinks(self) -> Sequence[Sink]:
        lanes, source, replay, recorder = self.lanes, self.source, self._replay, self.recorder
        header = {
            **source.description,
            "batch_size": source.batch,
            "envs": None if lanes.is_everything else lanes.envs,
            "fps": source.fps,
            "skip": self.selection.skip,
            "worker": worker_name(),
            "writer": recorder.count.origin.writer,
            "rank": rank(),
            "versions": _versions(),
            "metadata": self.options.metadata,
            "info_keys": recorder.selection.info_keys,
            "replay": replay.description if replay else self.options.replay and {},
        }
        starts = Starts(lanes.count, replay.tracker, replay.skips_poses) if replay else None
        self._sink = EpisodeSink(
            self, self.options, self.tag, header, starts, self._stop_for_budget
        )
        sinks = super()._make_sinks()
        return sinks if self._is_full and sinks else [*sinks, self._sink]

    def forget_open(self) -> None:
        super().forget_open()
        self._sink = None

    def _stop_for_budget(self) -> None:
        """On the worker: store no more steps. Statistics go on, and only their keys are copied."""
        self._is_full, self.is_stopped = True, self._statistics is None
        self.recorder.context.request(self._forget_choices)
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

    def _forget_choices(self) -> None:
        self._step_keys.forget()
        self._reset_keys.forget()
        self.recorder.forget_plans()

    def _step_row(self, row: Row, active: Value | None) -> Row:
        chosen = self._step_keys.pick(row)
        return chosen if self._replay is None else chosen | self._replay.values(is_reset=False)

    def step_leaves(self, call: Call) -> dict[Key, Leaf]:
        leaves = super().step_leaves(call)
        return leaves if self._replay is None else leaves | self._replay.leaves(is_reset=False)

    def _reset_row(self, observe: Observe, mask: Value | None, kind: int, is_due: bool) -> Row:
        if not is_due:
            return {}
        chosen = self._reset_keys.pick(observe().row)
        if self._replay is None:
            return chosen
        if kind != RESET:
            self._replay.tracker.on_joining()
        return chosen | self._replay.values(is_reset=True)

    def reset_leaves(self, call: Call) -> dict[Key, Leaf]:
        leaves = call.leaves_of(self._reset_keys.pick(call.row))
        return leaves if self._replay is None else leaves | self._replay.leaves(is_reset=True)

    def _choose_reset_keys(self, reset: Row) -> Sequence[Key]:
        rewards = self.source.reward_keys
        keys = [key for key in reset if self._stores(key) and ("next", *key) not in rewards]
        _check_limits(keys, reset, self.lanes.total)
        forms = self._reset_forms | {key: _shape_and_dtype(reset[key]) for key in keys}
        if forms != self._reset_forms:
            self._reset_forms = forms
            self._step_keys.forget()
            self.recorder.forget_plans()
        return keys

    def _stores(self, key: Key) -> bool:
        return self.options.stores(key) and not self._is_full

    def _choose_step_keys(self, step: Row) -> Sequence[Key]:
        self._check_names(step)
        keys = [
            key
            for key in step
            if (self._stores(key) or key in self.source.flag_keys)
            and not self._is_derived(key, step)
        ]
        _check_limits(keys, step, self.lanes.total)
        return [*keys, *super()._choose_step_keys(step)]

    def _is_derived(self, key: Key, step: Row) -> bool:
        """Whether the value is the previous step's output, which is stored already."""
        output = step.get(("next", *key))
        if output is None or key in self.source.input_keys:
            return False
        if key in self._reset_forms:
            return self._reset_forms[key] == _shape_and_dtype(output)
        return key in self.source.observation_keys

    def _check_names(self, step: Row) -> None:
        if self._has_checked_names:
            return
        present = ", ".join(sorted(key_name(key)[:200] for key in step if key[0]))
        known = (*step, *self._reset_forms, *self.source.flag_keys, *self.source.observation_keys)
        if not any(map(self.options.stores, known)):
            raise InputError(
                f"in_keys matches nothing (under record(), episode_keys). The keys present are: "
                f"{present}."
            )
        self._has_checked_names = True
        named = {"in_keys": self.options.stored_keys, "compress": self.options.compression.named}
        for option, patterns in named.items():
            for pattern in patterns:
                is_there = any(matches(key, [pattern]) for key in known)
                # An entry of the info may come late, and is missed only when the recorder closes.
                if not (is_there or self.selection.is_info(("next", *pattern))):
                    self.inbox.warn_once(
                        f"{option} {pattern}",
                        f"{option} names {key_name(pattern)!r}, which the first step doesn't have. "
                        f"The keys present are: {present}.",
                    )


def _shape_and_dtype(value: object) -> tuple[tuple[int, ...], str] | None:
    return form_of(value)[:2] if hasattr(value, "dtype") else None


def _check_limits(keys: Sequence[Key], values: Row, envs: int) -> None:
    """Refuse what no recording can hold. The writer would too, but after a ring was made."""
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


class FlightTape(EpisodeTape):
    """A tape of episodes that saves into a recording of its own, and says when it has."""

    tag_suffix = "-flight"
    advice = "Lower the size of the batch, or drop episode_lookback."
    _reported: frozenset[str] = frozenset()

    def _on_alarm(self, batch: Batch, row: int, reason: str, lanes: Array) -> None:
        """Warn once for each reason, since a sub-env that has blown up may never recover."""
        if reason in self._reported or len(self._reported) == _MAX_REPORTS:
            return
        self._reported |= {reason}
        first, *others = lanes.nonzero()[0].tolist()
        run = self.recorder.run_dir.path
        assert run is not None
        self.inbox.warn_once(
            reason,
            f"Sub-env {self.lanes.envs[first]}{f' and {len(others):,} more' if others else ''} had "
            f"a {reason}. That was at step {batch.step[row, first]} of its episode, step "
            f"{batch.env_step[row]} of the env and training step {batch.global_step[row]}. Its "
            f"last {self.selection.lookback} steps are in the recording {self.tag!r}. See them "
            f"with: {shell_command('recordkit', 'view', run)}",
        )


class ReplayRows:
    """The starts and poses that the env's thread adds to each row, to make its episode again.

    Where the stored observation is the pose, no step's pose is stored. A reset's pose is then
    stored, with all its digits, only if there is no start from which it follows. ``takes_all`` says
    whether every sub-env is recorded.
    """

    def __init__(
        self, tracker: Tracker, source: Source, stores_observation: bool, takes_all: bool
    ) -> None:
        self.tracker = tracker
        self.skips_poses = tracker.pose_is_observed and stores_observation
        self.description = tracker.description | {"pose_is_observation": self.skips_poses}
        self._source = source
        self._takes_all = takes_all
        if not self.skips_poses and source.hides_terminal_pose:
            tracker.keep_last_poses()

    def _has_starts_and_poses(self, is_reset: bool) -> tuple[bool, bool]:
        """Whether a row has starts, and poses. A step that may be a reset is treated as one."""
        may_be_reset = is_reset or self._source.autoreset in ("same_step", "next_step")
        has_starts = may_be_reset and self.tracker.starts is not None
        return has_starts, not self.skips_poses or (may_be_reset and not has_starts)

    def values(self, is_reset: bool) -> Row:
        has_starts, has_poses = self._has_starts_and_poses(is_reset)
        prefix = () if is_reset else ("next",)
        values = self.tracker.pose() if has_poses else {}
        if has_starts:
            values[START] = self.tracker.starts
        row = {(*prefix, *key): value for key, value in values.items()} | self._notes(is_reset)
        if not is_reset and self._source.hides_terminal_pose and (last := self.tracker.last_pose()):
            poses, lanes = last
            for key, pose in poses.items():
                row[(*FINAL, "next", *key)] = pose
                if lanes is not None:
                    row[(*GIVEN, *FINAL, "next", *key)] = lanes
        return row

    def _notes(self, is_reset: bool) -> Row:
        """Return a step's notes on changes to its world. Most envs change that only at a reset."""
        tracker = self.tracker
        is_noted = tracker.has_notes and not is_reset
        return {START: tracker.amended, NOTE: tracker.notes} if is_noted else {}

    def leaves(self, is_reset: bool) -> dict[Key, Leaf]:
        """Return where a made function finds what ``values`` returns."""
        has_starts, has_poses = self._has_starts_and_poses(is_reset)
        prefix, leaves = () if is_reset else ("next",), {}
        if has_poses:
            read, paths = self.tracker.pose_reader(may_be_bytes=self._takes_all)
            leaves = {key: Leaf(read, path) for key, path in paths.items()}
        if has_starts and self.tracker.starts is not None:
            leaves[START] = Leaf(Own(self.tracker.starts))
        notes = {key: Leaf(Own(array)) for key, array in self._notes(is_reset).items()}
        return {(*prefix, *key): leaf for key, leaf in leaves.items()} | notes
