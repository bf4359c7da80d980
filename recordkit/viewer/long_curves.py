"""Sums up a long CSV file of scalars once, and after that reads only what it gains."""

from __future__ import annotations

import hashlib
import io
import itertools
import os
import threading
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.replay import cache
from recordkit.runs.restarts import MOST_UNLOGGED, rows_that_go_back
from recordkit.runs.scalar_file import parse_rows
from recordkit.viewer.thinning import POINTS, STRETCH, as_columns, as_stretches, merged

# A file above this size is summed up.
LONG_BYTES = 1 << 19
# Parsing holds the GIL, so other requests get their turn between pieces.
_PIECE_BYTES = 1 << 18
_STRETCH_ROWS = 128
_SAMPLES, _SAMPLE_BYTES = 400, 512
# The first and the last step to show.
StepRange = tuple[float, float]


class LongFile:
    """A long CSV file, kept as stretches, each with the offset at which its rows start.

    The stretches are cached on disk, so that the next viewer need not read the file again. Rows
    that are not as a logger writes them give a ValueError.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, threading.Lock()
        self._cache_name = f"{hashlib.sha256(os.fsencode(path)).hexdigest()[:32]}.curve"
        # Whether the latest reading met a row that only the scalar reader can judge.
        self.is_odd = False
        self._start_over()
        with suppress(ValueError, KeyError, EOFError, zipfile.BadZipFile):
            self._take(np.load(io.BytesIO(cache.read(self._cache_name))))

    def _start_over(self) -> None:
        self._stretches, self._offsets = np.zeros(0, STRETCH), np.zeros(1, np.int64)
        # The offsets of the first few rows whose step is below that of the row before.
        self._backwards = np.zeros(0, np.int64)
        # The last rows that were read, and the file's inode, size and time of change then.
        self._tail, self._stamp = b"", (0, 0, 0)

    def _take(self, kept: np.lib.npyio.NpzFile) -> None:
        parts = [kept[name] for name in ("stretches", "offsets", "backwards", "tail", "stamp")]
        if parts[0].dtype == STRETCH:
            self._stretches, self._offsets, self._backwards = parts[:3]
            self._tail, self._stamp = parts[3].tobytes(), tuple(parts[4].tolist())

    def _keep(self) -> None:
        np.savez(
            packed := io.BytesIO(),
            stretches=self._stretches,
            offsets=self._offsets,
            backwards=self._backwards,
            tail=np.frombuffer(self._tail, np.uint8),
            stamp=np.array(self._stamp, np.uint64),
        )
        cache.write(self._cache_name, packed.getvalue())

    @property
    def unread_bytes(self) -> int:
        return self.path.stat().st_size - int(self._offsets[-1])

    def catch_up(self) -> bool:
        """Read the new rows. Returns whether the file ends in a whole row."""
        with self.path.open("rb") as file:
            status = os.fstat(file.fileno())
            stamp = status.st_ino, status.st_size, status.st_mtime_ns
            has_grown = stamp[0] == self._stamp[0] and stamp[1] > self._stamp[1]
            file.seek(self._offsets[-1] - len(self._tail))
            if file.read(len(self._tail)) != self._tail or not (has_grown or stamp == self._stamp):
                self._start_over()  # It was cut, edited, or written anew.
                file.seek(0)
            unread = self.unread_bytes
            try:
                is_whole, self.is_odd = self._read_on(file), False
            except ValueError:
                self.is_odd = True
                raise
        self._stamp = stamp
        if unread > LONG_BYTES:
            self._keep()
        return is_whole

    def _read_on(self, file: io.BufferedReader) -> bool:
        stretches, offsets, backwards = [self._stretches], [self._offsets], [self._backwards]
        tail = self._tail
        while piece := (data := file.read(_PIECE_BYTES))[: data.rfind(b"\n") + 1]:
            ends = np.flatnonzero(np.frombuffer(piece, np.uint8) == ord("\n")) + 1
            steps, values = parse_rows(piece)
            if len(steps) != len(ends):
                raise ValueError("it has empty rows")
            stretches.append(merged(as_columns(steps, values), _STRETCH_ROWS))
            before = int(tail.splitlines()[-1].partition(b",")[0]) if tail else steps[0]
            row_starts = offsets[-1][-1] + np.append(0, ends[:-1])
            backwards.append(row_starts[np.diff(steps, prepend=before) < 0][: MOST_UNLOGGED + 1])
            stops = np.append(ends[_STRETCH_ROWS - 1 : -1 : _STRETCH_ROWS], ends[-1])
            offsets.append(offsets[-1][-1] + stops)
            tail = piece[-256:]
            file.seek(offsets[-1][-1])
        if len(data) == _PIECE_BYTES:
            raise ValueError("its rows do not end in newlines")
        self._stretches, self._offsets = np.concatenate(stretches), np.concatenate(offsets)
        self._backwards, self._tail = np.concatenate(backwards)[: MOST_UNLOGGED + 1], tail
        return not data

    def attempts(self, bounds: StepRange, restarts: Sequence[int] | None) -> list[Array]:
        """The stretches of each attempt near a range of steps, or its points if those are few.

        ``restarts`` has the file's size at each restart, or is None if the run keeps no such log.
        """
        all_of = self._stretches
        is_near = (all_of["last"] >= bounds[0]) & (all_of["first"] <= bounds[1])
        is_coarse, found = is_near.sum() > POINTS, []
        with self.path.open("rb") as file:
            if restarts is None:
                starts = self._backwards.tolist() if len(self._backwards) <= MOST_UNLOGGED else []
            else:
                starts = [_row_start(file, size) for size in restarts]
            for start, stop in itertools.pairwise([0, *starts, self._offsets[-1]]):
                edges = np.clip(self._offsets, start, stop)
                is_own = np.diff(edges) > 0
                is_whole = is_own & (np.diff(edges) == np.diff(self._offsets))
                is_read = is_own & (~is_whole | (is_near & ~is_coarse))
                rows = b"".join(
                    _between(file, *edges[at : at + 2]) for at in np.flatnonzero(is_read)
                )
                points = [as_stretches(*parse_rows(rows))] if rows else []
                found.append(np.concatenate([all_of[is_own & ~is_read], *points]))
        return found

    def sample(self, restarts: Sequence[int] | None) -> list[Array]:
        """Some points of each attempt, to show until all of the file has been read."""
        pieces = {}  # By the offset of its first row.
        with self.path.open("rb") as file:
            last = self.path.stat().st_size - _SAMPLE_BYTES
            for start in np.linspace(0, last, _SAMPLES).astype(int).tolist():
                data = _between(file, start, start + _SAMPLE_BYTES)
                skipped = data.find(b"\n") + 1 if start else 0
                pieces[start + skipped] = data[skipped : data.rfind(b"\n") + 1]
        steps, values = parse_rows(b"".join(pieces.values()))

        def rows_before(size: int) -> int:
            return sum(rows.count(b"\n", 0, max(size - at, 0)) for at, rows in pieces.items())

        starts = rows_that_go_back(steps) if restarts is None else [*map(rows_before, restarts)]
        return np.split(as_stretches(steps, values), starts)


def _between(file: io.BufferedReader, start: int, stop: int) -> bytes:
    file.seek(start)
    return file.read(stop - start)


def _row_start(file: io.BufferedReader, offset: int) -> int:
    """A kill may have left a part of a row, which the restart then wrote over."""
    first = max(offset - _SAMPLE_BYTES, 0)
    return first + _between(file, first, offset).rfind(b"\n") + 1
