"""Finds the rows of many episodes at once, and numbers their steps end to end."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.store.shard import Shard
from recordkit.store.steps import Steps

# The rows that are looked at in one go: enough to hide Python's cost, few enough for the cache.
_ROWS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Places:
    """Where some episodes are stored: each one's index in ``shards``, and its row there."""

    shards: Sequence[Shard]
    shard: Array
    row: Array

    @classmethod
    def within(cls, shard: Shard, rows: Array) -> Places:
        return cls([shard], np.zeros(len(rows), np.int64), rows)

    def __len__(self) -> int:
        return len(self.row)

    def take(self, index: slice | Sequence[int] | Array) -> Places:
        return Places(self.shards, self.shard[index], self.row[index])

    def find(self, identifier: str) -> int | None:
        """The position of the episode with this id."""
        stem, _, number = identifier.rpartition("-")
        for index, shard in enumerate(
            self.shards if number.isdecimal() and len(number) < 19 else ()
        ):
            if shard.id_stem == stem:
                own = (self.shard == index).nonzero()[0]
                if len(found := own[shard.id_numbers(self.row[own]) == int(number)]):
                    return int(found[0])
        return None

    def by_shard(self) -> Iterator[tuple[Shard, Array, Array]]:
        """Each shard that has any, with their positions here and their rows there."""
        for number, positions in groups(self.shard):
            yield self.shards[number], positions, self.row[positions]


def groups(numbers: Array) -> Iterator[tuple[int, Array]]:
    """Each number that occurs, in rising order, with the positions at which it does."""
    order = numbers.argsort(kind="stable")
    edges = np.flatnonzero(np.diff(numbers[order], prepend=-1, append=-1)).tolist()
    for start, stop in itertools.pairwise(edges):
        yield int(numbers[order[start]]), order[start:stop]


def ranges(firsts: Array, counts: Array, strides: Array | int = 1) -> Array:
    """``range(first, first + count * stride, stride)`` for each, end to end."""
    values = np.arange(counts.sum())
    values *= strides if isinstance(strides, int) else strides.repeat(counts)
    values += (firsts - (counts.cumsum() - counts) * strides).repeat(counts)
    return values


class _Runs(NamedTuple):
    """Runs of evenly spaced rows of the steps table, each within one episode.

    ``owner`` is the position of a run's episode among those that were asked for.
    """

    owner: Array
    row: Array
    stride: Array
    size: Array

    @classmethod
    def joined(cls, parts: Sequence[_Runs]) -> _Runs:
        """In the order of their owners."""
        none = cls(*np.zeros((4, 0), np.int64))
        runs = cls(*map(np.concatenate, zip(none, *parts, strict=True)))
        return runs.take(runs.owner.argsort(kind="stable"))

    def take(self, index: Array) -> _Runs:
        return _Runs(*(each[index] for each in self))


def _own_parts(shard: Shard, episodes: Array, candidates: _Runs) -> Iterator[_Runs]:
    """The parts of each episode's range of rows that are its own."""
    owners, ends = shard.table("steps")["episode"], candidates.size.cumsum()
    edges = np.flatnonzero(np.diff(ends // _ROWS_AT_ONCE, prepend=-1, append=-1)).tolist()
    for start, stop in itertools.pairwise(edges):
        part = candidates.take(np.arange(start, stop))
        rows = ranges(part.row, part.size, part.stride)
        is_own = owners[rows] == episodes[part.owner].repeat(part.size)
        if is_own.all():
            yield part
            continue
        own = is_own.nonzero()[0]
        source = np.arange(stop - start).repeat(part.size)[own]
        # Within one range and with no row between, this sum rises by 1.
        firsts = np.flatnonzero(np.diff(own + source, prepend=-2) != 1)
        source, sizes = source[firsts], np.diff(firsts, append=len(own))
        yield _Runs(part.owner[source], rows[own[firsts]], part.stride[source], sizes)


def _scanned(shard: Shard, episodes: Array, start: int, stop: int) -> Iterator[_Runs]:
    """The same by one pass over the table, for packed episodes whose ranges overlap."""
    for low in range(start, stop, _ROWS_AT_ONCE):
        owners = shard.table("steps")["episode"][low : min(low + _ROWS_AT_ONCE, stop)]
        firsts = np.flatnonzero(np.append(True, owners[1:] != owners[:-1]))
        owner = episodes.searchsorted(owners[firsts]).clip(max=len(episodes) - 1)
        runs = _Runs(owner, firsts + low, np.ones_like(owner), np.diff(firsts, append=len(owners)))
        yield runs.take(episodes[owner] == owners[firsts])


def _runs_in(shard: Shard, wanted: Array, only_ends: bool) -> _Runs:
    episodes, position = np.unique(wanted, return_inverse=True)
    first, stop, stride = shard.row_ranges(episodes)
    sizes = -((first - stop) // stride)
    if only_ends:  # The last two steps, where they are sure to be in the last two rows.
        long = np.flatnonzero(sizes > 2)
        tail = first[long] + (sizes[long] - 2) * stride[long]
        owners = shard.table("steps")["episode"]
        is_own = (owners[tail] == episodes[long]) & (owners[tail + stride[long]] == episodes[long])
        first[long[is_own]], sizes[long[is_own]] = tail[is_own], 2
    low, high = int(first.min()), int(stop.max())
    if sizes.sum() > 2 * (high - low):
        found = _scanned(shard, episodes, low, high)
    else:
        candidates = _Runs(np.arange(len(episodes)), first, stride, sizes)
        found = _own_parts(shard, episodes, candidates.take(sizes > 0))
    runs = _Runs.joined(list(found))
    edges = runs.owner.searchsorted(np.arange(len(episodes) + 1))
    counts = np.diff(edges)[position]
    runs = runs.take(ranges(edges[position], counts))
    return runs._replace(owner=np.arange(len(wanted)).repeat(counts))


# The steps that one shard has, and their positions among those that were asked for.
Part = tuple[Steps, slice | Array]


class StepIndex:
    """A numbering of some episodes' stored steps, end to end, that finds each step's row.

    It holds a few numbers for each episode, and none for each step.

    With ``only_ends`` it may leave out all but the last two steps of an episode, which is quicker.
    """

    def __init__(self, places: Places, only_ends: bool = False) -> None:
        found = []
        for shard, positions, rows in places.by_shard():
            runs = _runs_in(shard, rows, only_ends)
            found.append(runs._replace(owner=positions[runs.owner]))
        runs = _Runs.joined(found)
        before = np.full(len(runs.row), -1)
        follows = np.flatnonzero(runs.owner[1:] == runs.owner[:-1])
        before[follows + 1] = (runs.row + (runs.size - 1) * runs.stride)[follows]
        self._is_one_shard = len(found) == 1
        self._set_runs(places, runs, before)

    def _set_runs(self, places: Places, runs: _Runs, before: Array) -> None:
        """``before`` has the row of the stored step before each run, or -1."""
        self.places, self._runs, self._before = places, runs, before
        self._starts = np.append(0, runs.size.cumsum())
        # The position of each episode's first step, and then the number of steps.
        self.edges = self._starts[runs.owner.searchsorted(np.arange(len(places) + 1))]
        self._shards = places.shard[runs.owner]

    def parts(self, episodes: Array, offsets: Array, sizes: Array) -> StepIndex:
        """An index of parts of these episodes, in which each part stands for an episode.

        A part has ``size`` stored steps, at least one, from the one at ``offset`` in its episode.
        """
        starts = self.edges[episodes] + offsets
        first_runs = self._starts.searchsorted(starts, "right") - 1
        counts = self._starts.searchsorted(starts + sizes) - first_runs
        run, owner = ranges(first_runs, counts), np.arange(len(starts)).repeat(counts)
        skipped = np.maximum(starts[owner] - self._starts[run], 0)
        size = np.minimum((starts + sizes)[owner] - self._starts[run], self._runs.size[run])
        stride = self._runs.stride[run]
        rows = self._runs.row[run] + skipped * stride
        index = copy.copy(self)
        index._set_runs(
            self.places.take(episodes),
            _Runs(owner, rows, stride, size - skipped),
            self._rows_before(run, skipped, rows, stride),
        )
        return index

    def __len__(self) -> int:
        return int(self._starts[-1])

    def slices(self, size: int) -> Iterator[range]:
        return (range(start, min(start + size, len(self))) for start in range(0, len(self), size))

    def locate(self, positions: range | Array) -> tuple[Array, list[Part]]:
        """For the steps at these positions: each one's episode, and the steps shard by shard."""
        runs, starts = self._runs, self._starts
        if isinstance(positions, range):
            low, high = starts.searchsorted([positions.start + 1, positions.stop])
            edges = starts[low - 1 : high + 1].clip(positions.start, positions.stop)
            run = np.arange(low - 1, high).repeat(np.diff(edges))
            offset = np.arange(positions.start, positions.stop) - starts.take(run)
        else:
            run = starts.searchsorted(positions, "right") - 1
            offset = positions - starts.take(run)
        if self._is_one_shard and len(run):
            return runs.owner.take(run), [(self._steps(run, offset), slice(None))]
        found = groups(self._shards.take(run))
        return runs.owner.take(run), [(self._steps(run[at], offset[at]), at) for _, at in found]

    def _steps(self, run: Array, offset: Array) -> Steps:
        stride = self._runs.stride.take(run)
        rows = self._runs.row.take(run) + offset * stride
        before = functools.partial(self._rows_before, run, offset, rows, stride)
        return Steps(self.places.shards[self._shards[run[0]]], rows, before)

    def _rows_before(self, run: Array, offset: Array, rows: Array, stride: Array) -> Array:
        return np.where(offset, rows - stride, self._before.take(run))
