"""The worker's side of a recorder: a chunk becomes a batch, is masked, and goes to the sinks."""

from __future__ import annotations

import abc
import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array, Key
from recordkit.errors import InputError
from recordkit.tape.batch import GAP, MASK, RESET, Batch, Resets
from recordkit.tape.boundaries import Boundaries, Times
from recordkit.tape.chunk import Rows
from recordkit.tape.columns import Columns
from recordkit.tape.gates import Gate
from recordkit.tape.keep import Keeper
from recordkit.tape.lanes import Lanes
from recordkit.tape.lookback import Alarms, Lookback
from recordkit.tape.restarts import with_restarts
from recordkit.tape.ring import Fields
from recordkit.tape.rollouts import Rollouts
from recordkit.tape.rows import Arrays
from recordkit.tape.selection import Selection
from recordkit.tape.source import Source
from recordkit.tape.tape import Memory

_MAX_LOOKBACK_BYTES = 1 << 30
# What a batch adds to each lane's step: its episode, step, reward, return and masks.
_CELL_BYTES = 36


class Sink(abc.ABC):
    """Where batches end up. It is used on the worker only."""

    @property
    def nbytes(self) -> int:
        """What it holds in memory now. This alone is read from other threads."""
        return 0

    def needs(self, steps: Fields, resets: Fields) -> int:
        """The most memory that it will hold, for rows of these keys."""
        return 0

    def prepare(self, batch: Batch) -> list[Batch]:
        """Adjust a batch, or hold it back, before a flight recorder sees it."""
        return [batch]

    def held_back(self) -> list[Batch]:
        """Give up the batches that ``prepare`` has not returned yet."""
        return []

    @abc.abstractmethod
    def take(self, batch: Batch) -> None:
        """The batch's values are valid only during this call."""

    def settle(self) -> None:  # noqa: B027 - optional
        """Finish what ``take`` put off."""

    @abc.abstractmethod
    def close(self) -> None: ...


class Stages:
    """A ring's reader, which makes a batch of each chunk, masks it and gives it to the sink.

    ``guest_sink`` is a second sink, of a neighbour that shares the ring's copy. ``on_batch`` is
    given the number of the next episode, before any sink has the batch.
    """

    def __init__(
        self,
        sink: Sink,
        source: Source,
        lanes: Lanes,
        arrays: Arrays,
        selection: Selection,
        memory: Memory,
        gate: Gate | None,
        keeper: Keeper | None,
        rollouts: Rollouts | None,
        summed_keys: Sequence[Key],
        first_number: int,
        on_batch: Callable[[int], None],
    ) -> None:
        self.sink = sink
        self.guest_sink: Sink | None = None
        self.env_id = ""
        self._source = source
        self._lanes = lanes
        self._by_lane = arrays.by_lane
        self._selection = selection
        self._memory = memory
        self._keeper = keeper
        self._boundaries = Boundaries(source, lanes.count, gate, summed_keys, first_number)
        self._on_batch = on_batch
        self._alarms = Alarms(selection, source, lanes.count)
        self._lookback = Lookback(selection.lookback, lanes.count) if selection.lookback else None
        self._rollouts = rollouts

    @property
    def nbytes(self) -> int:
        return self.sink.nbytes + (self._lookback.nbytes if self._lookback else 0)

    def reserve(self, steps: Fields, resets: Fields, ring_bytes: int) -> None:
        selection, held = self._selection, 0
        if selection.lookback:
            step_bytes, reset_bytes = (sum(f.nbytes for f in t.values()) for t in (steps, resets))
            held = selection.lookback * max(step_bytes, reset_bytes)
            limit = selection.memory_bytes or selection.buffer_bytes or _MAX_LOOKBACK_BYTES
            if held > limit:
                raise InputError(
                    f"lookback={selection.lookback} needs {held:,} bytes, over the budget of "
                    f"{limit:,}. Lower lookback, record less (envs=, size=, in_keys=), or raise "
                    "buffer_bytes."
                )
            held += selection.lookback * self._lanes.count * _CELL_BYTES + ring_bytes // 2
        needed = ring_bytes + held + self.sink.needs(steps, resets)
        asked = (selection.memory_bytes, selection.buffer_bytes)
        self._memory.reserve(
            self, needed, asked, lambda share: self._advice(share, ring_bytes / needed)
        )

    def _advice(self, share: float, ring_share: float) -> str:
        # The ring may stay as large with fewer lanes, so only the rest is counted on to shrink.
        fitting = int(self._lanes.count * (share - ring_share) / max(1 - ring_share, 1e-9))
        if fitting < 1:
            return "Record less (size=, in_keys=, lookback=), lower buffer_bytes"
        return f"Record fewer sub-envs (envs=range({fitting})) or smaller frames (size=)"

    def read(self, steps: Rows, resets: Rows) -> None:
        none = np.zeros(0, np.int64)
        times = Times(*map(np.array, steps.row_infos)) if len(steps) else Times(none, none, none)
        columns = self._by_lane(steps.columns)
        if self._rollouts is not None and len(steps):
            events = self._rollouts.read(columns, keeps_inputs=self._selection.is_thinned)
        else:
            events = with_restarts(self._events(resets), columns, self._source)
        with np.errstate(all="ignore"):
            batch = self._boundaries.read(columns, times, events, self.env_id)
            self._on_batch(int(batch.episodes.number.max()) + 1)
            if self.guest_sink is not None:
                self.guest_sink.take(batch)
            if self._keeper is not None:
                self._keeper.apply(batch)
            self._pass_on(self.sink.prepare(batch))

    def _events(self, rows: Rows) -> Resets:
        position, kind = (np.array(each, np.int64) for each in rows.row_infos or ((), ()))
        values = self._by_lane(rows.columns)
        has_mask: Any = (
            values.present[MASK][:, 0] if MASK in values.present else MASK in values.values
        )
        is_total: Array = (kind == RESET) & ~np.asarray(has_mask)
        given = values.filled(MASK)
        mask = np.zeros((len(kind), self._lanes.count), bool) if given is None else given.copy()
        mask[is_total] = True
        return Resets(kind, position, mask, is_total, np.arange(len(kind)), values)

    def _pass_on(self, batches: Iterable[Batch]) -> None:
        for batch in batches:
            if self._lookback is None:
                self.sink.take(batch)
                continue
            for part in self._lookback.filter(batch, self._alarms.find(batch)):
                self.sink.take(part)

    def settle(self) -> None:
        self.sink.settle()

    def release_held(self) -> None:
        self._pass_on(self.sink.held_back())

    def save_lookback(self, reason: str) -> None:
        self.release_held()
        assert self._lookback is not None
        for part in self._lookback.release_all(reason):
            self.sink.take(part)
        self.sink.settle()

    def go_on_from(self, other: Stages) -> None:
        """Take up the episodes that ``other`` has open."""
        self._boundaries = copy.copy(other._boundaries)

    def cut(self) -> None:
        """End the open episodes."""
        self.read(Rows(Columns(), []), Rows(Columns(), [(0,), (GAP,)]))
        self.release_held()

    def close(self) -> None:
        self._memory.release(self)
        self.sink.close()
