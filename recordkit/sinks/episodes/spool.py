"""Holds the steps of unfinished episodes until ``keep`` has decided on them."""

from __future__ import annotations

import mmap
import tempfile
from collections import deque
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.sinks.episodes.parts import Part, runs
from recordkit.store.forms import as_objects
from recordkit.tape.batch import Batch, Columns, Episodes, join

IN_MEMORY = 16 << 20
_SEGMENT = 256 << 20
_ID, _STEP, _TOTAL = ("", "id"), ("", "step"), ("", "total")


class _Piece(NamedTuple):
    """Steps of one batch. Those of the episode ``ids[i]`` are the rows from ``edges[i]`` on."""

    rows: Columns
    ids: Array
    edges: Array
    memory_bytes: int


class Spool:
    """The steps of unfinished episodes, held until ``keep`` has decided on them.

    It spills into anonymous temporary files, which vanish with the process however it ends.
    """

    def __init__(self, count: int) -> None:
        self.nbytes = 0
        self._count = count
        self._pieces: deque[_Piece] = deque()
        # The first observation of each lane's latest episode.
        self._firsts = Columns()
        self._file: IO[bytes] | None = None
        self._mapped: Array = np.zeros(0, np.uint8)

    def filter(self, batch: Batch, values: Columns, wanted: Array) -> Iterator[Part]:
        """Hold the wanted steps, and give the episodes that have ended and are kept."""
        episodes, firsts = batch.episodes, self._all_firsts(batch)
        self._firsts = firsts.take(batch.latest_episodes())
        kept = batch.ends[episodes.kept[batch.ends]]
        is_over = np.zeros(len(episodes.id), bool)
        is_over[batch.ends] = True
        if len(kept):
            is_kept = is_over & episodes.kept
            pieces = [*self._pieces, _piece(batch, values, wanted & is_kept[batch.episode])]
            yield from _joined_parts(pieces, episodes.take(kept), firsts.take(kept))
        running = wanted & ~is_over[batch.episode]
        if running.any():
            self._hold(_piece(batch, values, running))
        self._forget(episodes.id[batch.ends])

    def _all_firsts(self, batch: Batch) -> Columns:
        """The first observations of the batch's episodes, as objects where their forms differ."""
        earlier, later = self._firsts, batch.firsts
        forms = later.forms
        changed = [key for key, form in earlier.forms.items() if forms.get(key, form) != form]
        both = [
            Columns(
                part.values | {key: as_objects(part.values[key]) for key in changed}, part.present
            )
            for part in (earlier, later)
        ]
        return join(both, [self._count, len(batch.episodes.id) - self._count])

    def _hold(self, piece: _Piece) -> None:
        if self.nbytes + piece.memory_bytes > IN_MEMORY:
            piece = piece._replace(rows=piece.rows.map(self._spill), memory_bytes=0)
        self._pieces.append(piece)
        self.nbytes += piece.memory_bytes

    def _forget(self, ended: Array) -> None:
        """Drop the pieces whose episodes are all over. An id is set to -1 when its episode is."""
        if not len(ended):
            return
        for piece in self._pieces:
            piece.ids[np.isin(piece.ids, ended)] = -1
        self._pieces = deque(piece for piece in self._pieces if piece.ids.max() >= 0)
        self.nbytes = sum(piece.memory_bytes for piece in self._pieces)

    def _spill(self, array: Array) -> Array:
        """Return the same values, mapped from a file that lasts as long as any array in it."""
        if array.dtype == object or not array.nbytes:
            return array
        if self._file is None or self._file.tell() + array.nbytes > len(self._mapped):
            self.close()
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            size = self._file.truncate(max(_SEGMENT, array.nbytes))
            pages = mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_READ)
            self._mapped = np.frombuffer(pages, np.uint8)
        start = self._file.tell()
        # Not through the map, where a full disk would be SIGBUS.
        self._file.write(array.tobytes())
        self._file.flush()
        return self._mapped[start : start + array.nbytes].view(array.dtype).reshape(array.shape)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def _piece(batch: Batch, values: Columns, wanted: Array) -> _Piece:
    lanes, rows = wanted.T.nonzero()
    cells = (rows, lanes)
    columns, ids = values.take(cells), batch.episodes.id[batch.episode[cells]]
    columns.values |= {_STEP: batch.step[cells], _TOTAL: batch.total[cells]}
    starts = np.diff(ids, prepend=-1).nonzero()[0]
    return _Piece(columns, ids[starts], np.append(starts, len(ids)), columns.nbytes)


def _joined_parts(pieces: list[_Piece], episodes: Episodes, firsts: Columns) -> Iterator[Part]:
    """Yield the episodes' steps in parts as large as memory allows, to keep each together."""
    order = episodes.id.argsort()
    group: list[Columns] = []

    def part(ends: Array) -> Part:
        rows = join(group, [len(columns.values[_ID]) for columns in group])
        owner = order[episodes.id[order].searchsorted(rows.values.pop(_ID))]
        rows, owner = rows.take(by_episode := owner.argsort(kind="stable")), owner[by_episode]
        step, total = rows.values.pop(_STEP), rows.values.pop(_TOTAL)
        return Part(episodes, owner, step, total, rows, 1, *runs(owner), firsts, 0, ends)

    size = 0
    for piece in pieces:
        is_wanted, lengths = np.isin(piece.ids, episodes.id), np.diff(piece.edges)
        if not is_wanted.any() and piece is not pieces[-1]:
            continue
        rows = piece.rows.take(is_wanted.repeat(lengths))
        rows.values[_ID] = piece.ids[is_wanted].repeat(lengths[is_wanted])
        if group and (size + rows.nbytes > IN_MEMORY // 2 or rows.forms != group[-1].forms):
            yield part(order[:0])
            group, size = [], 0
        group.append(rows)
        size += rows.nbytes
    yield part(np.arange(len(order)))
