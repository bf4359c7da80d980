"""Reads the values of some steps of one shard, the observations that are stored once included."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from recordkit._base.dtypes import Array, Key
from recordkit.store import format as fmt
from recordkit.store.shard import Shard, as_range

_ALL = slice(None)
# A column, the positions of the steps that take their value from it, and its rows for those.
Source = tuple[fmt.Column, slice | Array, Array]


def masked(values: Array, present: Array) -> Array:
    """A masked array if some rows are not present, and else the values as they are."""
    if present.all():
        return values
    absent = ~present.reshape(-1, *[1] * (values.ndim - 1))
    return np.ma.MaskedArray(values, np.broadcast_to(absent, values.shape))


class Steps:
    """Some steps of one shard, whose values are read by key.

    ``rows`` are in any order. ``before`` gives the row of each one's previous step, or -1.
    """

    def __init__(self, shard: Shard, rows: Array, before: Callable[[], Array]) -> None:
        self.shard, self.rows, self._before = shard, rows, before

    @functools.cached_property
    def numbers(self) -> Array:
        """Each step's number within its episode."""
        return self.field("step").astype(np.int64)

    def field(self, name: str) -> Array:
        return self.shard.table("steps")[name][self.rows]

    @functools.cached_property
    def _origins(self) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        """The positions and rows of the observations that are a reset's, and a step's output."""
        table, before, numbers = self.shard.table("steps"), self._before(), self.numbers
        firsts = (numbers == 0).nonzero()[0]
        later = ((before >= 0) & (table["step"][before] == numbers - 1)).nonzero()[0]
        return (firsts, table["episode"][self.rows[firsts]]), (later, before[later])

    def _sources(self, key: Key) -> list[Source]:
        shard = self.shard
        own, first, output = shard.sources(key)
        if own is not None and shard.always_has(own):
            return [(own, _ALL, self.rows)]
        sources: list[Source] = []
        if own is not None:
            has_own = shard.present(own, self.rows)
            sources.append((own, has_own.nonzero()[0], self.rows[has_own]))
        if first is not None or output is not None:
            for column, (positions, rows) in zip((first, output), self._origins, strict=True):
                if column is not None and (own is not None or not shard.always_has(column)):
                    has = shard.present(column, rows)
                    has &= True if own is None else ~has_own[positions]
                    positions, rows = positions[has], rows[has]
                if column is not None:
                    sources.append((column, positions, rows))
        return [source for source in sources if len(source[2])]

    def present(self, key: Key) -> Array:
        """Whether each step has the key."""
        found = np.zeros(len(self.rows), bool)
        for _, positions, _ in self._sources(key):
            found[positions] = True
        return found

    def lacks_terminal(self, key: Key) -> Array:
        """Whether each step ended its episode, and has this observation as an input only."""
        lacks = ~self.present(key) & self.shard.is_observed_output(key)
        if lacks.any():
            episodes, outcomes = self.field("episode"), self.shard.outcomes
            lacks &= np.isin(outcomes["end"][episodes], (fmt.TERMINATED, fmt.TRUNCATED))
            lacks &= (self.numbers == outcomes["length"][episodes] - 1) & self.present(key[1:])
        return np.asarray(lacks)

    def read(self, key: Key, entries: Array | None = None) -> Array:
        """A copy, masked where a step lacks the key. ``entries`` picks from each flat value."""
        if entries is None and (column := self.shard.plain_columns.get(key)):
            return self.shard.take(column, self.rows)
        return self._joined(key, self._sources(key), entries)

    def view(self, key: Key, writable: bool = False) -> Array:
        """The same, but a view of the file where the steps are evenly spaced in one column."""
        sources = self._sources(key)
        if self._is_one_column(key, sources):
            return self.shard.read(sources[0][0], as_range(sources[0][2]), writable=writable)
        return self._joined(key, sources, None)

    def _is_one_column(self, key: Key, sources: list[Source]) -> bool:
        if len(sources) != 1 or len(sources[0][2]) != len(self.rows):
            return False
        return sources[0][0].numpy_dtype == self.shard.whole_schema[key].dtype

    def _joined(self, key: Key, sources: list[Source], entries: Array | None) -> Array:
        shard, count = self.shard, len(self.rows)
        if self._is_one_column(key, sources):
            return shard.read(sources[0][0], sources[0][2], entries)
        info = shard.whole_schema[key]
        values = np.zeros((count, *(info.shape if entries is None else entries.shape)), info.dtype)
        for column, positions, rows in sources:
            values[positions] = shard.read(column, rows, entries)
        is_whole = sum(len(rows) for _, _, rows in sources) == count
        return values if is_whole else masked(values, self.present(key))
