"""Reads an episode that outlasted its shard, and went on in later ones, as one episode."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from recordkit._base.dtypes import Array, Key
from recordkit.store import format as fmt
from recordkit.store.declarations import Declarations
from recordkit.store.index import Places, groups
from recordkit.store.labels import Changes, Label, Labels
from recordkit.store.shard import Rows, Shard

# The fields of the starts table that the pieces of one episode share.
_SHARED_FIELDS = ["env", "number", "time", "env_step"]


class Piece(NamedTuple):
    """The part of an episode that one shard has. ``row`` is its row in the starts table."""

    shard: Shard
    row: int


class JoinedShard(Shard):
    """A view of an episode's pieces, oldest first, as a shard that has that one episode."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = pieces
        first, last = pieces[0], pieces[-1]
        self.path, self.header = last.shard.path, first.shard.header
        self.files, self.problems = {}, []
        self.id_stem = first.shard.id_stem
        self._id_numbers = first.shard.id_numbers(np.array([first.row]))
        self._tables, self._sources = {}, {}

    def __reduce__(self) -> tuple[object, ...]:
        return JoinedShard, (self.pieces,)

    @property
    def identity(self) -> Hashable:
        return self.pieces[0].shard.path, self.pieces[0].row

    def exists(self) -> bool:
        # Every piece is asked, since that is how its labels learn of a drop.
        return not [piece for piece in self.pieces if not piece.shard.exists()]

    @functools.cached_property
    def labels(self) -> Labels:
        return _JoinedLabels(self.pieces)

    @functools.cached_property
    def outcomes(self) -> dict[str, Array]:
        """The last piece's outcome, whose length and return count from the episode's start."""
        shard, row = self.pieces[-1]
        return {name: values[row : row + 1] for name, values in shard.outcomes.items()}

    @functools.cached_property
    def _columns_by_form(self) -> dict[Hashable, fmt.Column]:
        """The pieces' columns of one key and form become one column here."""
        joined: dict[Hashable, fmt.Column] = {}
        for shard, _ in self.pieces:
            for column in shard.all_columns:
                if _form(column) not in joined:
                    joined[_form(column)] = dataclasses.replace(column, column=len(joined))
        return joined

    @functools.cached_property
    def declared(self) -> Declarations:  # type: ignore[override]
        """The joined columns and groups, and the layouts of all the pieces, one after another."""
        joined, layouts = self._columns_by_form, list[frozenset[int]]()
        for shard, _ in self.pieces:
            numbers = {column.column: joined[_form(column)].column for column in shard.all_columns}
            for layout in shard.declared.layouts:
                layouts.append(frozenset(numbers[old] for old in layout if old in numbers))
        nested = {key: group for shard, _ in self.pieces for key, group in shard.groups.items()}
        return Declarations.of(joined.values(), nested, layouts)

    @functools.cached_property
    def _origins(self) -> dict[str, tuple[Array, Array]]:
        """For the rows of each table: the number of the piece that has each, and its row there."""
        first, last = self.pieces[0], self.pieces[-1]
        steps = [shard.rows_of(row) for shard, row in self.pieces]
        ends = last.shard.end_rows[last.row : last.row + 1]
        ends = ends[ends >= 0]
        return {
            "starts": (np.array([0]), np.array([first.row])),
            "steps": (np.arange(len(steps)).repeat(list(map(len, steps))), np.concatenate(steps)),
            "ends": (np.full(len(ends), len(steps) - 1), ends),
        }

    @functools.cached_property
    def count(self) -> dict[str, int]:  # type: ignore[override]
        return {table: len(rows) for table, (_, rows) in self._origins.items()}

    def table(self, name: str) -> Array:
        if name not in self._tables:
            self._tables[name] = self._read_table(name)
        return self._tables[name]

    def _read_table(self, name: str) -> Array:
        if name == "starts":  # Listing reads this table, and must not cost a pass over the steps.
            shard, row = self.pieces[0]
            start = shard.table(name)[row : row + 1].copy()
            start["row"], start["stride"] = 0, 1
            return start
        numbers, rows = self._origins[name]
        records = np.zeros(len(rows), fmt.TABLES[name])
        for number, positions in groups(numbers):
            records[positions] = self.pieces[number].shard.table(name)[rows[positions]]
            earlier_layouts = sum(len(shard.declared.layouts) for shard, _ in self.pieces[:number])
            records["layout"][positions] += earlier_layouts
        records["episode"] = 0
        if name == "ends":
            records["stop"] = self.count["steps"]
        return records

    def _located(
        self, column: fmt.Column, rows: Rows
    ) -> Iterator[tuple[Array, Shard, fmt.Column, Array]]:
        """For each piece that has some of the rows: their positions, and where they are stored."""
        numbers, stored_rows = (
            origin[np.asarray(rows, np.int64)] for origin in self._origins[column.table]
        )
        for number, positions in groups(numbers):
            shard = self.pieces[number].shard
            candidates = shard.forms[column.table, column.key]
            stored = next(other for other in candidates if _form(other) == _form(column))
            yield positions, shard, stored, stored_rows[positions]

    def largest_value(self, column: fmt.Column) -> int:
        return max(
            shard.largest_value(stored)
            for shard, _ in self.pieces
            for stored in shard.forms.get((column.table, column.key), ())
        )

    @functools.cached_property
    def plain_columns(self) -> dict[Key, fmt.Column]:
        return {}

    def read(
        self,
        column: fmt.Column,
        rows: Rows,
        entries: Array | None = None,
        *,
        writable: bool = False,
    ) -> Array:
        shape = column.shape if entries is None else entries.shape
        values = np.zeros((len(rows), *shape), column.numpy_dtype)
        for positions, shard, stored, stored_rows in self._located(column, rows):
            values[positions] = shard.read(stored, stored_rows, entries)
        return values

    def read_packed(self, column: fmt.Column, rows: Array) -> list[bytes]:
        blobs: dict[int, bytes] = {}
        for positions, shard, stored, stored_rows in self._located(column, rows):
            packed = shard.read_packed(stored, stored_rows)
            blobs.update(zip(positions.tolist(), packed, strict=True))
        return [blobs[position] for position in range(len(rows))]


def _form(column: fmt.Column) -> Hashable:
    encoding = "raw" if column.encoding == "zstd" else column.encoding
    return column.table, column.key, column.dtype, column.shape, encoding


class _JoinedLabels(Labels):
    """The labels of a joined episode. They are set on every piece, so that a budget spares all."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._pieces = pieces

    def of(self, episode: int) -> dict[str, Label]:
        labels: dict[str, Label] = {}
        for shard, row in self._pieces:
            labels |= shard.labels.of(row)
        return labels

    def names(self) -> list[str]:
        return list(self.of(0))

    def column(self, name: str, episodes: Sequence[int]) -> Array:
        return np.full(len(episodes), self.of(0).get(name), object)

    def values(self, name: str) -> list[Label | None]:
        return [self.of(0).get(name)]

    def add(self, episodes: Sequence[int], labels: Changes) -> None:
        for shard, row in self._pieces:
            shard.labels.add([row], labels)


def split_episodes(shards: Sequence[Shard]) -> list[list[Piece]]:
    """Find the episodes that lie in several of the shards, and list their pieces.

    A piece continues an open one of the same env, whose start it shares and whose steps it follows.
    """
    shards_by_env = defaultdict(list)
    for shard in sorted(shards, key=lambda shard: shard.path.name):
        if isinstance(env_id := shard.header.get("env_id"), str):
            shards_by_env[shard.path.parent, env_id].append(shard)
    chains: list[list[Piece]] = []
    for same_env in shards_by_env.values():
        # The pieces so far of each episode that is open, by its start.
        unfinished: dict[tuple[float, ...], list[Piece]] = {}
        for shard in same_env if len(same_env) > 1 else ():
            starts, is_open = shard.table("starts"), shard.outcomes["end"] == fmt.OPEN
            may_go_on = np.isin(starts["time"], [time for _, _, time, _ in unfinished])
            for row in (is_open | may_go_on).nonzero()[0].tolist():
                start, piece = starts[_SHARED_FIELDS][row].item(), Piece(shard, row)
                chain = unfinished.pop(start, None)
                if chain is None or not _follows(piece, chain[-1]):
                    chains.append(chain := [])
                chain.append(piece)
                if is_open[row]:
                    unfinished[start] = chain
    return [chain for chain in chains if len(chain) > 1]


def _follows(later: Piece, earlier: Piece) -> bool:
    [first_row], [stop], _ = later.shard.row_ranges(np.array([later.row]))
    if first_row == stop:  # The piece holds only the episode's end.
        return True
    first_step = later.shard.table("steps")["step"][first_row]
    return bool(first_step >= earlier.shard.outcomes["length"][earlier.row])


def joined(places: Places) -> Places:
    """Put each split episode of a whole recording in the place of its first piece."""
    chains = split_episodes(places.shards)
    if not chains:
        return places
    numbers, rows, is_listed = places.shard.copy(), places.row.copy(), np.ones(len(places), bool)
    positions = {shard: in_shard for shard, in_shard, _ in places.by_shard()}
    for number, chain in enumerate(chains, len(places.shards)):
        first, *others = (
            positions[shard][places.row[positions[shard]] == row] for shard, row in chain
        )
        numbers[first], rows[first], is_listed[np.concatenate(others)] = number, 0, False
    return Places([*places.shards, *map(JoinedShard, chains)], numbers[is_listed], rows[is_listed])


def unjoined(places: Places) -> Places:
    """Undo ``joined``, which has put the joined shards after the stored ones."""
    stored = [shard for shard in places.shards if not isinstance(shard, JoinedShard)]
    if len(stored) == len(places.shards):
        return places
    sizes = [len(shard.pieces) if isinstance(shard, JoinedShard) else 1 for shard in places.shards]
    counts = np.array(sizes)[places.shard]
    numbers, rows = places.shard.repeat(counts), places.row.repeat(counts)
    firsts, number_of = counts.cumsum() - counts, {shard: n for n, shard in enumerate(stored)}
    for position in (counts > 1).nonzero()[0].tolist():
        episode = places.shards[places.shard[position]]
        assert isinstance(episode, JoinedShard)
        for index, (shard, row) in enumerate(episode.pieces, firsts[position]):
            numbers[index], rows[index] = number_of[shard], row
    return Places(stored, numbers, rows)
