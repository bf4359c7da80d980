"""Takes the steps that are to be stored out of a batch, as rows for a shard."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from recordkit._base.dtypes import Array, Key
from recordkit._base.worker import Inbox
from recordkit.store.format import TABLES
from recordkit.tape.batch import HIDDEN, PAUSE, Batch, Columns, Episodes, alike
from recordkit.tape.source import TERMINAL_WARNING, Source


class Observations:
    """The worker's record of what each lane observed before each step.

    That is the output of the lane's latest reset or step. If it wasn't seen, it is absent.
    """

    def __init__(self, source: Source, count: int, on_every_step: bool, inbox: Inbox) -> None:
        self._inbox = inbox
        self._source = source
        self._count = count
        self._on_every_step = on_every_step
        # The shape and dtype of each key that a reset has had.
        self._forms: dict[Key, tuple[tuple[int, ...], np.dtype]] = {}
        # What each lane observed at the end of the previous batch.
        self._latest = Columns()

    @property
    def nbytes(self) -> int:
        return self._latest.nbytes

    def no_rows(self) -> Columns:
        """Return an empty column for every key that a first observation can have."""
        forms = self._forms.items()
        return Columns({key: np.zeros((0, *shape), dtype) for key, (shape, dtype) in forms})

    def complete(self, batch: Batch) -> None:
        """Add each episode's first observation, and each step's if it cannot be derived later."""
        count, episodes, everyone = self._count, batch.episodes, np.arange(self._count)
        for key, value in batch.resets.values.values.items():
            if key[0]:
                self._forms[key] = (value.shape[2:], value.dtype)
        steps = batch.steps.values
        for key in self._source.observation_keys - self._forms.keys() - steps.keys():
            if (output := steps.get(("next", *key))) is not None:  # The recorder joined late.
                self._forms[key] = (output.shape[2:], output.dtype)
        firsts = episodes.first_row[count:], episodes.lane[count:]
        batch.firsts = self._before(batch, *firsts)
        if self._on_every_step:
            before = self._before(batch, *np.divmod(np.arange(len(batch) * count), count))
            inputs = before.only(
                lambda key: ("next", *key) in steps or (*HIDDEN, "next", *key) in steps
            )
            inputs = inputs.map(lambda array: array.reshape(len(batch), count, *array.shape[1:]))
            for key in [key for key in inputs.values if key not in batch.steps.values]:
                batch.steps.put(key, inputs.values[key], inputs.present.get(key, np.ones(1, bool)))
        self._latest = self._before(batch, everyone * 0 + len(batch), everyone)
        is_hidden = any((*HIDDEN, "next", *key) in steps for key in self._source.observation_keys)
        if is_hidden and self._source.warns_of_terminal_observations:
            self._inbox.warn_once_for_env("terminal", TERMINAL_WARNING)

    def _before(self, batch: Batch, rows: Array, lanes: Array) -> Columns:
        """Return the observation before each given step. A row may be one past the last."""
        resets, steps, width = batch.resets, batch.steps, len(batch) + 1
        step = rows - 1
        if not self._on_every_step and len(batch):  # Then each row follows a whole episode.
            step = np.where(rows > 0, batch.episodes.last_row[batch.episode[step, lanes]], -1)
        elif not batch.active.all():
            taken = np.where(batch.active, np.arange(len(batch))[:, None], -1)
            step = np.where(rows > 0, np.maximum.accumulate(taken)[rows - 1, lanes], -1)
        shows = resets.cuts & (resets.kind != PAUSE)[:, None]
        event_lanes, events = np.divmod(np.flatnonzero(shows.T), max(len(resets.kind), 1))
        places = np.append(-1, event_lanes * width + resets.position[events])
        latest = places.searchsorted(lanes * width + rows, "right") - 1
        is_reset = places[latest] > lanes * width + step
        from_reset = is_reset.nonzero()[0]
        from_step = (~is_reset & (step >= 0)).nonzero()[0]
        from_before = (~is_reset & (step < 0)).nonzero()[0]
        # Flat indices, since `take` is several times faster than indexing by rows and lanes.
        in_resets = resets.slot[events[latest[from_reset] - 1]] * self._count + lanes[from_reset]
        in_steps = step[from_step] * self._count + lanes[from_step]

        observed = Columns()
        for key, (shape, dtype) in self._forms.items():
            present, pieces = np.zeros(len(rows), bool), []
            for targets, columns, name, index, axes in (
                (from_reset, resets.values, key, in_resets, 2),
                (from_step, steps, ("next", *key), in_steps, 2),
                (from_before, self._latest, key, lanes[from_before], 1),
            ):
                if (source := columns.values.get(name)) is not None and len(targets):
                    cells = source.reshape(math.prod(source.shape[:axes]), *source.shape[axes:])
                    mask = columns.present.get(name)
                    present[targets] = True if mask is None else mask.flat[index]
                    pieces.append((targets, cells.take(index, 0)))
            # A reset may give another dtype or shape than a step does.
            arrays = alike([array for _, array in pieces] or [np.zeros((0, *shape), dtype)], 1)
            value = np.zeros((len(rows), *arrays[0].shape[1:]), arrays[0].dtype)
            for (targets, _), array in zip(pieces, arrays, strict=False):
                value[targets] = array
            observed.put(key, value, present)
        return observed


@dataclass
class Part:
    """The steps of a batch that go to a shard, as rows. One episode's are ``stride`` apart."""

    episodes: Episodes
    # [rows]: an index into `episodes`, or -1 in a row that is only padding.
    owner: Array
    step: Array
    total: Array
    values: Columns
    stride: int
    # The episodes that have rows here, with the first and last of them.
    stored: Array
    first_row: Array
    last_row: Array
    # The first observations of the episodes from index `firsts_from` on.
    firsts: Columns
    firsts_from: int
    ends: Array
    reason: str | None = None

    @property
    def nbytes(self) -> int:
        """About what it adds to a shard, before any compression."""
        arrays = [*self.values.values.values(), *self.firsts.values.values()]
        return sum(array.nbytes for array in arrays) + len(self.owner) * TABLES["steps"].itemsize

    def only(self, is_wanted: Array, is_compressed: Callable[[Key], bool]) -> Part:
        """Return the rows of the episodes in a mask. In a wide part, the others become padding."""
        owner = np.where(np.append(is_wanted, False)[self.owner], self.owner, -1)
        rows: slice | Array = (owner >= 0).nonzero()[0]
        is_kept, stride = is_wanted[self.stored], self.stride
        if stride == 1:
            stored, first_row, last_row = runs(owner[rows])
        else:
            stored, first_row, last_row = (
                self.stored[is_kept],
                self.first_row[is_kept],
                self.last_row[is_kept],
            )
            start = first_row.min() // stride * stride if len(stored) else 0
            rows = slice(start, (last_row.max(initial=-1) // stride + 1) * stride)
            first_row, last_row = first_row - start, last_row - start
        owner, values = owner[rows], self.values.take(rows)
        # A compressed value takes no room if it is absent.
        if stride > 1 and len(owner):
            for key in list(filter(is_compressed, values.values)):
                values.restrict(key, owner >= 0)
        return replace(
            self,
            owner=owner,
            step=self.step[rows],
            total=self.total[rows],
            values=values,
            stored=stored,
            first_row=first_row,
            last_row=last_row,
            ends=self.ends[is_wanted[self.ends]],
        )


def wide(batch: Batch, values: Columns) -> Part:
    """Return every lane of every row as it lies in the chunk, so that nothing is copied."""
    episodes, count = batch.episodes, batch.active.shape[1]
    stored = (episodes.last_row >= 0).nonzero()[0]
    lanes = episodes.lane[stored]
    owner = batch.episode if batch.chosen.all() else np.where(batch.chosen, batch.episode, -1)
    return Part(
        episodes,
        owner.reshape(-1),
        batch.step.reshape(-1),
        batch.total.reshape(-1),
        values.map(lambda array: array.reshape(owner.size, *array.shape[2:])),
        count,
        stored,
        np.maximum(episodes.first_row[stored], 0) * count + lanes,
        episodes.last_row[stored] * count + lanes,
        batch.firsts,
        count,
        batch.ends,
    )


def packed(batch: Batch, values: Columns, wanted: Array) -> Part:
    """Return the wanted steps only, lane by lane, so that each episode's rows are together."""
    lanes, rows = wanted.T.nonzero()
    cells = (rows, lanes)
    steps = (batch.episode[cells], batch.step[cells], batch.total[cells], values.take(cells))
    firsts = (batch.firsts, wanted.shape[1])
    return Part(batch.episodes, *steps, 1, *runs(steps[0]), *firsts, batch.ends, batch.reason)


def runs(owner: Array) -> tuple[Array, Array, Array]:
    """The episodes of packed rows, in the order of their indices, with their first and last row."""
    edges = np.append(np.diff(owner, prepend=-1).nonzero()[0], len(owner))
    order = owner[edges[:-1]].argsort()
    return owner[edges[:-1]][order], edges[:-1][order], edges[1:][order] - 1
