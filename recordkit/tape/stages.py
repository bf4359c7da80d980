"""The worker's side of a tape: a chunk becomes a batch, is masked, and goes to the sinks."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from recordkit._base.dtypes import Array
from recordkit._base.worker import run_all
from recordkit.errors import InputError
from recordkit.store.format import CHANGES, START
from recordkit.tape.batch import FINAL, GIVEN, KIND, PAUSE, POSITION, TIME, Batch
from recordkit.tape.boundaries import Boundaries, Times
from recordkit.tape.chunk import Forms, Rows, row_bytes
from recordkit.tape.columns import Columns
from recordkit.tape.context import Memory
from recordkit.tape.gates import Keeper
from recordkit.tape.lookback import Lookback
from recordkit.tape.resets import ResetStage
from recordkit.tape.rows import RowConverter
from recordkit.tape.selection import Selection

_MAX_LOOKBACK_BYTES = 1 << 30
# What a batch adds to each lane's step: its episode, step, reward, return and masks.
_CELL_BYTES = 36


class Sink(abc.ABC):
    """Where batches end up. It is used on the worker only."""

    @property
    def nbytes(self) -> int:
        """The bytes that the sink holds now. Only this property is read from other threads."""
        return 0

    def needs(self, steps: Forms, resets: Forms) -> int:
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


@dataclass(eq=False)
class Stages:
    """A ring's reader, which makes a batch of each chunk, masks it and gives it to the sinks.

    ``on_batch`` is given the number of the next episode, before any sink has the batch. ``in_run``
    adds the frames of the run's other writers to this recorder's steps.
    """

    sinks: Sequence[Sink]
    selection: Selection
    count: int
    converter: RowConverter
    resets: ResetStage
    boundaries: Boundaries
    keeper: Keeper | None
    lookback: Lookback | None
    memory: Memory
    env_id: Callable[[], str]
    on_batch: Callable[[int], None]
    in_run: Callable[[Array], Array]

    @property
    def nbytes(self) -> int:
        lookback_bytes = self.lookback.nbytes if self.lookback else 0
        return lookback_bytes + sum(sink.nbytes for sink in self.sinks)

    def reserve(self, steps: Forms, resets: Forms, ring_bytes: int) -> None:
        selection, nbytes = self.selection, 0
        if selection.lookback:
            kept = {key: form for key, form in steps.items() if key[:2] not in (FINAL, GIVEN)}
            # Notes on a world may begin at any step, which must not be refused for their few bytes.
            kept = {key: form for key, form in kept.items() if key != START and key[1:] != CHANGES}
            nbytes = selection.lookback * max(row_bytes(kept), row_bytes(resets))
            limit = selection.memory_bytes or selection.buffer_bytes or _MAX_LOOKBACK_BYTES
            if nbytes > limit:
                raise InputError(
                    f"lookback={selection.lookback} needs {nbytes:,} bytes, over the budget of "
                    f"{limit:,}. Lower lookback, record less (envs=, size=, in_keys=), or raise "
                    "buffer_bytes."
                )
            nbytes += selection.lookback * self.count * _CELL_BYTES + ring_bytes // 2
        needed = ring_bytes + nbytes + sum(sink.needs(steps, resets) for sink in self.sinks)
        self.memory.reserve(
            self, needed, selection, lambda share: self._advice(share, ring_bytes / needed)
        )

    def _advice(self, share: float, ring_share: float) -> str:
        # The ring may stay as large with fewer lanes, so only the rest is counted on to shrink.
        fitting = int(self.count * (share - ring_share) / max(1 - ring_share, 1e-9))
        if fitting < 1:
            return "Record less (size=, in_keys=, lookback=), lower buffer_bytes"
        return f"Record fewer sub-envs (envs=range({fitting})) or smaller frames (size=)"

    def read(self, steps: Rows, events: Rows) -> None:
        columns, length = self.converter.by_lane(steps.columns), len(steps.env_step)
        is_counted = length and not self.selection.asks_step
        global_step = self.in_run(steps.global_step) if is_counted else steps.global_step
        times = Times(steps.env_step, np.array(columns.values.pop(TIME, ())), global_step)
        with np.errstate(all="ignore"):
            moves = self.resets.read(columns, length, self.converter.by_lane(events.columns))
            batch = self.boundaries.read(moves, times, self.env_id())
            self.on_batch(int(batch.episodes.number.max()) + 1)
            if self.keeper is not None:
                self.keeper.apply(batch)
            run_all(partial(self._give, sink, batch) for sink in self.sinks)

    def _give(self, sink: Sink, batch: Batch) -> None:
        self._pass_on(sink, sink.prepare(batch))

    def _pass_on(self, sink: Sink, batches: Iterable[Batch]) -> None:
        """Give batches to a sink, through the lookback if any. A flight recorder has one sink."""
        for batch in batches:
            for part in [batch] if self.lookback is None else self.lookback.filter(batch):
                sink.take(part)

    def settle(self) -> None:
        run_all(sink.settle for sink in self.sinks)

    def release_held(self) -> None:
        for sink in self.sinks:
            self._pass_on(sink, sink.held_back())

    def save_lookback(self, reason: str) -> None:
        self.release_held()
        assert self.lookback is not None
        for part in self.lookback.release_all(reason):
            self.sinks[0].take(part)
        self.settle()

    def cut(self) -> None:
        """End the open episodes."""
        none = np.zeros(0, np.int64)
        event = Columns({KIND: np.array([PAUSE]), POSITION: np.array([0])})
        self.read(Rows(Columns(), none, none), Rows(event, none, none))
        self.release_held()

    def close(self) -> None:
        self.memory.release(self)
        run_all(sink.close for sink in self.sinks)
