"""The one place that works out where episodes begin and end. It runs on the worker."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from recordkit._util.dtypes import Array, Key, is_float, key_name
from recordkit.capture.chunk import Block
from recordkit.capture.tensors import Lanes
from recordkit.pipeline import events
from recordkit.pipeline.events import Alarm, Begin, End, Event, Gap, Kind, LateFrame, Note, Span
from recordkit.pipeline.gates import Gate
from recordkit.pipeline.selection import Selection
from recordkit.pipeline.source import Source
from recordkit.store.format import CUT, TERMINATED, TRUNCATED


class Boundaries:
    """Turns rows into events, and keeps each lane's length and return.

    An episode opens with its first step, so a reset that no step follows leaves no trace. It ends
    when all its done flags are set, or else at its lane's next reset.

    An operation on all lanes gives up the GIL, and handing that back and forth slows the env more
    than the work does. So what concerns a few lanes is done on their indices.
    """

    def __init__(
        self,
        source: Source,
        lanes: Lanes,
        selection: Selection,
        gate: Gate | None,
        summed_keys: Sequence[Key] = (),
    ) -> None:
        count = self.count = lanes.count
        self._source = source
        self._gate = gate
        self._sees_all = lanes.count == lanes.total
        self._watches_numbers = selection.watches_numbers
        self._remembers_last = callable(selection.keep)
        self._batch_axes = len(lanes.batch) if lanes.is_everything else 1
        self._summed_keys = (*source.reward_keys, *summed_keys)
        self._all = np.ones(count, bool)
        self._open = np.zeros(count, bool)
        self._primed = np.zeros(count, bool)
        self._alarmed = np.zeros(count, bool)
        self._endings = np.full(count, CUT, np.uint8)
        self._sums: dict[Key, Array] = {}
        self._last: dict[Key, Array] = {}
        self._episodes = 0
        # Spans refer to these three, so they are replaced and never changed.
        self._starts = np.zeros(count, events.START)
        self._starts["number"] = -1
        self._lengths = np.zeros(count, np.int64)
        self._totals = np.zeros(count)

    def read(self, blocks: Iterable[Block]) -> list[Event]:
        found: list[Event] = []
        with np.errstate(all="ignore"):
            for block in blocks:
                for notes, values in self._runs(block):
                    if notes[0].kind is Kind.STEP:
                        found += self._steps(notes, values)
                        continue
                    for row, note in enumerate(notes):
                        found += self._other(note, {key: v[row] for key, v in values.items()})
        return found

    def cut(self) -> list[Event]:
        """End the open episodes."""
        return self._end(self._open.nonzero()[0])

    def _end(self, lanes: Array, by_reset: bool = False) -> list[Event]:
        if not len(lanes):
            return []
        self._open[lanes] = False
        return [self._describe(lanes, by_reset)]

    def _runs(self, block: Block) -> Iterator[tuple[list[Note], dict[Key, Array]]]:
        """Split a block into rows of one kind and one set of keys, as ``[rows, lanes, ...]``."""
        start, axes = 0, self._batch_axes
        for _, group in itertools.groupby(
            block.notes, lambda note: (note.kind, note.objects and tuple(note.objects))
        ):
            notes = list(group)
            lead, values = (len(notes), self.count), {}
            for key, column in block.values.items():
                value = column[start : start + len(notes)]
                if key[:2] == events.FRAME and value.ndim < 6:  # Copied as it came: one column.
                    value = value.reshape(len(notes), -1, value.shape[-3], 1, *value.shape[-2:])
                as_given = not key[0] and key[:2] != events.FIRST
                values[key] = value if as_given else value.reshape(lead + value.shape[1 + axes :])
            for key in notes[0].objects or ():
                values[key] = np.array([note.objects[key] for note in notes], object)
            start += len(notes)
            yield notes, values

    def _other(self, note: Note, values: dict[Key, Array]) -> list[Event]:
        if note.kind is Kind.LATE_FRAME:
            return [LateFrame(values)]
        if note.kind is Kind.ALARM:
            return [Alarm(self._all, note.reason or "", self._describe(self._open.nonzero()[0]))]
        if note.kind is Kind.GAP:
            self._primed[:] = False
            return [*self.cut(), Gap(self._all)]
        mask = values.pop(events.RESET_MASK, None)
        mask = self._all if mask is None else mask.copy()
        if self._gate is not None:
            self._gate.begin(mask, note.env_step, note.time)
        lanes = mask.nonzero()[0]
        self._primed[lanes] = True
        is_total = mask is self._all or (self._sees_all and len(lanes) == self.count)
        return [*self._end(lanes[self._open[lanes]], by_reset=True), Begin(mask, values, is_total)]

    def _steps(self, notes: list[Note], values: dict[Key, Array]) -> list[Event]:
        rows = len(notes)
        stepped = values.pop(events.STEP_MASK, None)
        rewards = self._rewards(values, rows)
        flags = self._joined(self._source.done_keys, values, rows)
        terminated = self._joined(self._source.terminated_keys, values, rows)
        is_shared = flags.shape[2] > 1
        done = np.asarray(flags.all(2)) if is_shared else flags[..., 0].astype(bool)
        alarms = self._alarms(values, done)
        stops = np.asarray(done.any(1)) if stepped is None and rows > 1 else np.ones(rows, bool)
        for hits in alarms.values():
            stops |= hits.any(1)
        stops[-1] = True

        schedule = self._gate.schedule if self._gate is not None else notes[0].schedule
        due = self._all if schedule is None else schedule[0]
        found: list[Event] = []
        start = 0
        for last in stops.nonzero()[0].tolist():
            part = slice(start, last + 1)
            active = due if stepped is None else due & stepped[last]
            self._start(active, notes[start], schedule)
            piece = values if rows == last + 1 - start else {k: v[part] for k, v in values.items()}
            ends = done[last] if active is self._all else done[last] & active
            ended = ends.nonzero()[0]
            found.append(
                self._advance(
                    piece, active, rewards[part], ends if len(ended) else None, notes[part]
                )
            )
            # With several agents, a reset may come when only some of them are done.
            if len(judged := active.nonzero()[0] if is_shared else ended):
                ending = np.where(flags[last][judged].any(1), TRUNCATED, CUT)
                ending[terminated[last][judged].any(1)] = TERMINATED
                self._endings[judged] = ending
            self._primed[ended] = True
            found += self._end(ended)
            for reason, hits in alarms.items():
                fired = hits[last] & active & ~self._alarmed
                if fired.any():
                    self._alarmed |= fired
                    so_far = self._describe((fired & self._open).nonzero()[0])
                    found.append(Alarm(fired, reason, so_far))
            start = last + 1
        return found

    def _rewards(self, values: dict[Key, Array], rows: int) -> Array:
        parts = self._flat(self._source.reward_keys, values)
        if len(parts) == 1 and parts[0].shape[2] == 1:
            return parts[0][..., 0].astype(np.float64)
        return sum((part.sum(2, np.float64) for part in parts), np.zeros((rows, self.count)))

    def _flat(self, keys: Iterable[Key], values: dict[Key, Array]) -> list[Array]:
        return [values[key].reshape(*values[key].shape[:2], -1) for key in keys if key in values]

    def _joined(self, keys: Iterable[Key], values: dict[Key, Array], rows: int) -> Array:
        flags = self._flat(keys, values) or [np.zeros((rows, self.count, 1), bool)]
        return flags[0] if len(flags) == 1 else np.concatenate(flags, 2)

    def _alarms(self, values: dict[Key, Array], done: Array) -> dict[str, Array]:
        """For each reason to fire, the rows and lanes where it holds."""
        alarms = {}
        if events.ALARM_MASK in values:
            alarms["trigger"] = values.pop(events.ALARM_MASK)
        for key, value in values.items() if self._watches_numbers else ():
            if key[0] and is_float(value.dtype):
                hits = ~np.asarray(np.isfinite(value).reshape(*done.shape, -1).all(2))
                blanked = key[0] == "next" and key not in self._source.reward_keys
                if blanked and self._source.autoreset != "none":
                    hits &= ~done  # TorchRL itself writes NaN for a missing terminal observation.
                if hits.any():
                    alarms[f"non-finite value in {key_name(key)}"] = hits
        return alarms

    def _start(self, active: Array, note: Note, schedule: tuple[Array, Array] | None) -> None:
        lanes = (active > self._open).nonzero()[0]
        if not len(lanes):
            return
        # As bytes, since numpy copies records field by field.
        starts = self._starts = self._starts.view(np.uint8).copy().view(events.START)
        starts["episode"][lanes] = np.arange(self._episodes, self._episodes + len(lanes))
        self._episodes += len(lanes)
        numbers = starts["number"]
        numbers[lanes] = numbers[lanes] + 1 if schedule is None else schedule[1][lanes]
        starts["time"][lanes] = note.time
        starts["global_step"][lanes] = note.global_step
        starts["env_step"][lanes] = note.env_step
        starts["whole"][lanes] = self._primed[lanes]
        self._lengths, self._totals = self._lengths.copy(), self._totals.copy()
        for each in (self._lengths, self._totals, self._primed, self._alarmed):
            each[lanes] = 0
        for each in self._sums.values():
            each[lanes] = 0
        self._open[lanes] = True
        self._endings[lanes] = CUT

    def _advance(
        self,
        values: dict[Key, Array],
        active: Array,
        rewards: Array,
        done: Array | None,
        notes: list[Note],
    ) -> Span:
        returns = self._totals + (rewards if len(rewards) == 1 else rewards.cumsum(0))
        steps = notes[0].env_step, [note.global_step for note in notes]
        span = Span(values, active, self._starts, self._lengths, returns, rewards, done, *steps)
        lanes: slice | Array = slice(None) if active is self._all else active
        if active is self._all:
            self._lengths, self._totals = self._lengths + len(rewards), returns[-1]
        else:
            self._lengths = self._lengths + active * len(rewards)
            self._totals = np.where(active, returns[-1], self._totals)
        for key in self._summed_keys:
            if key in values:
                if key not in self._sums:
                    self._sums[key] = np.zeros(values[key].shape[1:])
                added = values[key][0] if len(rewards) == 1 else values[key].sum(0, np.float64)
                self._sums[key][lanes] += added[lanes]
        for key, value in values.items() if self._remembers_last else ():
            if key[0]:
                if key not in self._last or self._last[key].shape != value.shape[1:]:
                    self._last[key] = np.zeros_like(value[-1])
                self._last[key][lanes] = value[-1][lanes]
        return span

    def _describe(self, lanes: Array, by_reset: bool = False) -> End:
        return End(
            lanes,
            self._starts[lanes],
            self._lengths[lanes],
            self._totals[lanes],
            self._endings[lanes],
            {key: value[lanes] for key, value in self._sums.items()},
            {key: value[lanes] for key, value in self._last.items()},
            by_reset,
        )
