"""Takes the steps that are to be stored out of a batch, as rows for a shard."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from recordkit._base.dtypes import Array, Key
from recordkit.store.format import TABLES
from recordkit.tape.batch import Batch, Episodes
from recordkit.tape.columns import Columns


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
        """The rows of the episodes in a mask. Among lanes side by side, the others are padding."""
        owner = np.where(np.append(is_wanted, False)[self.owner], self.owner, -1)
        rows: slice | Array = (owner >= 0).nonzero()[0]
        has, stride = is_wanted[self.stored], self.stride
        if stride == 1:
            stored, first_row, last_row = runs(owner[rows])
        else:
            stored, first_row, last_row = self.stored[has], self.first_row[has], self.last_row[has]
            start = first_row.min() // stride * stride if len(stored) else 0
            rows = slice(start, (last_row.max(initial=-1) // stride + 1) * stride)
            first_row, last_row = first_row - start, last_row - start
        owner, values = owner[rows], self.values.take(rows)
        # A compressed value takes no room if it is absent.
        for key in list(filter(is_compressed, values.values)) if stride > 1 and len(owner) else ():
            values.put(key, values.values[key], (owner >= 0) & values.present.get(key, True))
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
    """Every lane of every row, as it lies in the chunk, so that nothing is copied."""
    episodes, count = batch.episodes, batch.active.shape[1]
    stored = (episodes.last_row >= 0).nonzero()[0]
    lanes = episodes.lane[stored]
    owner = batch.episode if batch.chosen.all() else np.where(batch.chosen, batch.episode, -1)
    return Part(
        episodes,
        owner.reshape(-1),
        batch.step.reshape(-1),
        batch.total.reshape(-1),
        values.map(lambda each: each.reshape(owner.size, *each.shape[2:])),
        count,
        stored,
        np.maximum(episodes.first_row[stored], 0) * count + lanes,
        episodes.last_row[stored] * count + lanes,
        batch.firsts,
        count,
        batch.ends,
    )


def packed(batch: Batch, values: Columns, wanted: Array) -> Part:
    """The wanted steps only, lane by lane, so that each episode's are together."""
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
