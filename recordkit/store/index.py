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
        if not (number.isdecimal() and len(number) < 19):  # Any longer may not fit an int64.
            return None
        for index, shard in enumerate(self.shards):
            if shard.id_stem == stem:
                positions = (self.shard == index).nonzero()[0]
                if len(hits := positions[shard.id_numbers(self.row[positions]) == int(number)]):
                    return int(hits[0])
        return None

    def by_shard(self) -> Iterator[tuple[Shard, Array, Array]]:
        """Each shard that has some of the episodes, with their positions here and rows in it."""
        for number, positions in groups(self.shard):
            yield self.shards[number], positions, self.row[positions]


def groups(numbers: Array) -> Iterator[tuple[int, Array]]:
    """Each number that occurs, in rising order, with the positions at which it does."""
    order = numbers.argsort(kind="stable")
    edges = np.flatnonzero(np.diff(numbers[order], prepend=-1, append=-1)).tolist()
    for start, stop in itertools.pairwise(edges):
        yield int(numbers[order[start]]), order[start:stop]


def ranges(firsts: Array, counts: Array, strides: Array | int = 1) -> Array:
    """The concatenation of ``range(first, first + count * stride, stride)`` for each entry."""
    values = np.arange(counts.sum())
    values *= strides if isinstance(strides, int) else strides.repeat(counts)
    values += (firsts - (counts.cumsum() - counts) * strides).repeat(counts)
    return values


class _Spans(NamedTuple):
    """Spans of evenly spaced rows of the steps table, each within one episode.

    ``owner`` is the position of a span's episode among those that were asked for.
    """

    owner: Array
    row: Array
    stride: Array
    size: Array

    @classmethod
    def joined(cls, parts: Sequence[_Spans]) -> _Spans:
        """Concatenate spans, and sort them by their owners."""
        empty = cls(*np.zeros((4, 0), np.int64))
        spans = cls(*map(np.concatenate, zip(empty, *parts, strict=True)))
        return spans.take(spans.owner.argsort(kind="stable"))

    def take(self, index: Array) -> _Spans:
        return _Spans(*(field[index] for field in self))


def _spans_by_episode(shard: Shard, episodes: Array, candidates: _Spans) -> Iterator[_Spans]:
    """Find the episodes' spans by checking which rows of each one's range belong to it."""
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
        # This sum rises by 1 from a row to the next only within one span.
        firsts = np.flatnonzero(np.diff(own + source, prepend=-2) != 1)
        source, sizes = source[firsts], np.diff(firsts, append=len(own))
        yield _Spans(part.owner[source], rows[own[firsts]], part.stride[source], sizes)


def _spans_by_scan(shard: Shard, episodes: Array, start: int, stop: int) -> Iterator[_Spans]:
    """Find the episodes' spans in one pass over the table, for when their ranges overlap."""
    for low in range(start, stop, _ROWS_AT_ONCE):
        owners = shard.table("steps")["episode"][low : min(low + _ROWS_AT_ONCE, stop)]
        firsts = np.flatnonzero(np.append(True, owners[1:] != owners[:-1]))
        owner = episodes.searchsorted(owners[firsts]).clip(max=len(episodes) - 1)
        sizes = np.diff(firsts, append=len(owners))
        spans = _Spans(owner, firsts + low, np.ones_like(owner), sizes)
        yield spans.take(episodes[owner] == owners[firsts])


def _spans_in(shard: Shard, wanted: Array, only_ends: bool) -> _Spans:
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
        parts = _spans_by_scan(shard, episodes, low, high)
    else:
        candidates = _Spans(np.arange(len(episodes)), first, stride, sizes)
        parts = _spans_by_episode(shard, episodes, candidates.take(sizes > 0))
    spans = _Spans.joined(list(parts))
    edges = spans.owner.searchsorted(np.arange(len(episodes) + 1))
    counts = np.diff(edges)[position]
    spans = spans.take(ranges(edges[position], counts))
    return spans._replace(owner=np.arange(len(wanted)).repeat(counts))


# The steps that one shard has, and their positions among those that were asked for.
Part = tuple[Steps, slice | Array]


class StepIndex:
    """A numbering of some episodes' stored steps, end to end, that finds each step's row.

    The index holds a few numbers for each episode, and none for each step. With ``only_ends`` it
    may leave out all but the last two steps of an episode, which is quicker.
    """

    def __init__(self, places: Places, only_ends: bool = False) -> None:
        shard_spans = []
        for shard, positions, rows in places.by_shard():
            spans = _spans_in(shard, rows, only_ends)
            shard_spans.append(spans._replace(owner=positions[spans.owner]))
        spans = _Spans.joined(shard_spans)
        previous_rows = np.full(len(spans.row), -1)
        follows = np.flatnonzero(spans.owner[1:] == spans.owner[:-1])
        previous_rows[follows + 1] = (spans.row + (spans.size - 1) * spans.stride)[follows]
        self._is_one_shard = len(shard_spans) == 1
        self._set_spans(places, spans, previous_rows)

    def _set_spans(self, places: Places, spans: _Spans, previous_rows: Array) -> None:
        """Index the spans. ``previous_rows`` has the row of the step before each, or -1."""
        self.places, self._spans, self._previous_rows = places, spans, previous_rows
        self._starts = np.append(0, spans.size.cumsum())
        # The position of each episode's first step, and then the number of steps.
        self.edges = self._starts[spans.owner.searchsorted(np.arange(len(places) + 1))]
        self._shards = places.shard[spans.owner]

    def parts(self, episodes: Array, offsets: Array, sizes: Array) -> StepIndex:
        """An index of parts of these episodes, in which each part stands for an episode.

        A part has ``size`` stored steps, at least one, from the one at ``offset`` in its episode.
        """
        starts = self.edges[episodes] + offsets
        first_spans = self._starts.searchsorted(starts, "right") - 1
        counts = self._starts.searchsorted(starts + sizes) - first_spans
        span, owner = ranges(first_spans, counts), np.arange(len(starts)).repeat(counts)
        skipped = np.maximum(starts[owner] - self._starts[span], 0)
        size = np.minimum((starts + sizes)[owner] - self._starts[span], self._spans.size[span])
        stride = self._spans.stride[span]
        rows = self._spans.row[span] + skipped * stride
        index = copy.copy(self)
        index._set_spans(
            self.places.take(episodes),
            _Spans(owner, rows, stride, size - skipped),
            self._rows_before(span, skipped, rows, stride),
        )
        return index

    def __len__(self) -> int:
        return int(self._starts[-1])

    def slices(self, size: int) -> Iterator[range]:
        return (range(start, min(start + size, len(self))) for start in range(0, len(self), size))

    def locate(self, positions: range | Array) -> tuple[Array, list[Part]]:
        """For the steps at these positions: each one's episode, and the steps shard by shard."""
        spans, starts = self._spans, self._starts
        if isinstance(positions, range):
            low, high = starts.searchsorted([positions.start + 1, positions.stop])
            edges = starts[low - 1 : high + 1].clip(positions.start, positions.stop)
            span = np.arange(low - 1, high).repeat(np.diff(edges))
            offset = np.arange(positions.start, positions.stop) - starts.take(span)
        else:
            span = starts.searchsorted(positions, "right") - 1
            offset = positions - starts.take(span)
        if self._is_one_shard and len(span):
            return spans.owner.take(span), [(self._steps(span, offset), slice(None))]
        parts: list[Part] = [
            (self._steps(span[in_shard], offset[in_shard]), in_shard)
            for _, in_shard in groups(self._shards.take(span))
        ]
        return spans.owner.take(span), parts

    def _steps(self, span: Array, offset: Array) -> Steps:
        stride = self._spans.stride.take(span)
        rows = self._spans.row.take(span) + offset * stride
        find_previous = functools.partial(self._rows_before, span, offset, rows, stride)
        return Steps(self.places.shards[self._shards[span[0]]], rows, find_previous)

    def _rows_before(self, span: Array, offset: Array, rows: Array, stride: Array) -> Array:
        return np.where(offset, rows - stride, self._previous_rows.take(span))
