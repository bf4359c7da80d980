"""Reads the values of some steps of one shard, the observations that are stored once included."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from recordkit._base.dtypes import Array, Key
from recordkit.store import format as fmt
from recordkit.store.forms import as_objects, common_info, fits_exactly, varying_info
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

    ``rows`` are in any order. ``find_previous`` gives the row of the step before each, or -1.
    """

    def __init__(self, shard: Shard, rows: Array, find_previous: Callable[[], Array]) -> None:
        self.shard, self.rows, self._find_previous = shard, rows, find_previous

    @functools.cached_property
    def _previous_rows(self) -> Array:
        return self._find_previous()

    def take(self, positions: Array) -> Steps:
        return Steps(self.shard, self.rows[positions], lambda: self._previous_rows[positions])

    @functools.cached_property
    def numbers(self) -> Array:
        """Each step's number within its episode."""
        return self.field("step").astype(np.int64)

    def field(self, name: str) -> Array:
        return self.shard.table("steps")[name][self.rows]

    @functools.cached_property
    def _origins(self) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        """Positions and source rows of the steps that follow a reset, and that follow a step."""
        table, previous, numbers = self.shard.table("steps"), self._previous_rows, self.numbers
        firsts = (numbers == 0).nonzero()[0]
        later = ((previous >= 0) & (table["step"][previous] == numbers - 1)).nonzero()[0]
        return (firsts, table["episode"][self.rows[firsts]]), (later, previous[later])

    def _sources(self, key: Key) -> list[Source]:
        shard = self.shard
        own, first, output = shard.sources(key)
        if len(own) == 1 and shard.always_has(own):
            return [(own[0], _ALL, self.rows)]
        sources: list[Source] = []
        has_own = np.zeros(len(self.rows), bool)
        for column in own:
            present = shard.present(column, self.rows)
            sources.append((column, present.nonzero()[0], self.rows[present]))
            has_own |= present
        if first:
            for columns, (positions, rows) in zip((first, output), self._origins, strict=True):
                if not own and len(columns) == 1 and shard.always_has(columns):
                    sources.append((columns[0], positions, rows))
                    continue
                for column in columns:
                    is_used = shard.present(column, rows) & ~has_own[positions]
                    sources.append((column, positions[is_used], rows[is_used]))
        return [(column, positions, rows) for column, positions, rows in sources if len(rows)]

    def forms(self, key: Key) -> list[tuple[fmt.KeyInfo, Array]]:
        """Each form in which the steps have the key, with their positions. A form may recur."""
        everywhere = np.arange(len(self.rows))
        return [
            (form, everywhere[positions][among])
            for column, positions, rows in self._sources(key)
            for form, among in self.shard.forms_in(column, rows)
        ]

    def info(self, key: Key) -> fmt.KeyInfo:
        """Describe the one array that holds these steps' values of the key exactly."""
        if key not in self.shard.changing_keys:
            return self.shard.whole_schema[key]
        forms = [form for form, _ in self.forms(key)]
        return exact_info(key, forms, [self]) if forms else self.shard.whole_schema[key]

    def present(self, key: Key) -> Array:
        """Whether each step has the key."""
        has_key = np.zeros(len(self.rows), bool)
        for _, positions, _ in self._sources(key):
            has_key[positions] = True
        return has_key

    def ends(self, ending: int) -> Array:
        """Whether each step is the last of an episode that ended in this way."""
        episodes, outcomes = self.field("episode"), self.shard.outcomes
        is_last = self.numbers == outcomes["length"][episodes] - 1
        return np.asarray(is_last & (outcomes["end"][episodes] == ending))

    def lacks_terminal(self, key: Key) -> Array:
        """Whether each step ended its episode, and has this observation as an input only."""
        lacks = ~self.present(key) & self.shard.is_observed_output(key)
        if lacks.any():
            is_end = self.ends(fmt.TERMINATED) | self.ends(fmt.TRUNCATED) | self.ends(fmt.CUT)
            lacks &= is_end & self.present(key[1:])
        return np.asarray(lacks)

    def read(self, key: Key, info: fmt.KeyInfo, entries: Array | None = None) -> Array:
        """Copy a key's values, masked where absent. ``entries`` picks from each flat value.

        ``info`` is the form of the result: the key's over these steps, or over a superset of them.
        """
        column = self.shard.plain_columns.get(key)
        if entries is None and column and column.numpy_dtype == info.dtype:
            return self.shard.take(column, self.rows)
        return self._joined(key, info, self._sources(key), entries)

    def view(self, key: Key, info: fmt.KeyInfo, writable: bool = False) -> Array:
        """Like ``read``, but a view of the file if the steps are evenly spaced in one column."""
        sources = self._sources(key)
        if self._is_one_column(info, sources):
            [(column, _, rows)] = sources
            return self.shard.read(column, as_range(rows), writable=writable)
        return self._joined(key, info, sources, None)

    def _is_one_column(self, info: fmt.KeyInfo, sources: list[Source]) -> bool:
        if len(sources) != 1:
            return False
        [(column, _, rows)] = sources
        return len(rows) == len(self.rows) and column.numpy_dtype == info.dtype

    def _joined(
        self, key: Key, info: fmt.KeyInfo, sources: list[Source], entries: Array | None
    ) -> Array:
        shard, count = self.shard, len(self.rows)
        if self._is_one_column(info, sources):
            [(column, _, rows)] = sources
            return shard.read(column, rows, entries)
        values = np.zeros((count, *(info.shape if entries is None else entries.shape)), info.dtype)
        for column, positions, rows in sources:
            if info.varies:
                values[positions] = as_objects(shard.read(column, rows))
            elif column.encoding == "array":
                arrays = np.array(shard.read(column, rows).tolist(), info.dtype)
                picked = arrays if entries is None else arrays.reshape(len(rows), -1)[:, entries]
                values[positions] = picked
            else:
                values[positions] = shard.read(column, rows, entries)
        is_whole = sum(len(rows) for _, _, rows in sources) == count
        return values if is_whole else masked(values, self.present(key))


def exact_info(key: Key, forms: Sequence[fmt.KeyInfo], blocks: Iterable[Steps]) -> fmt.KeyInfo:
    """Describe the one array that holds all values of a key in some blocks of steps exactly.

    ``forms`` are the key's forms there. Values are read only if 64-bit integers mix with floats.
    """
    info = common_info(forms)
    doubtful = [form for form in forms if form.dtype.kind in "iu" and form.dtype.itemsize == 8]
    for steps in blocks if doubtful and info.dtype.kind in "fc" else ():
        for form, positions in steps.forms(key):
            integers = steps.take(positions).read(key, form) if form in doubtful else None
            if integers is not None and not fits_exactly(integers, np.dtype(np.float64)):
                return varying_info(info.is_lossy)
    return info
