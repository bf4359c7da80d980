"""One shard, as of its last valid commit."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import zstandard
from zlib_ng.zlib_ng import crc32

from recordkit._util.dtypes import Array, Key, key_name
from recordkit.errors import FormatError
from recordkit.store import format as fmt
from recordkit.store import mapping
from recordkit.store.commits import last_commit

Rows = range | Array


class NewerFormatError(FormatError):
    pass


def as_index(rows: Rows, origin: int = 0) -> slice | Array:
    if isinstance(rows, range):
        return slice(rows.start - origin, rows.stop - origin, rows.step) if rows else slice(0, 0)
    return rows - origin


def as_range(rows: Array) -> Rows:
    """Evenly spaced rows as a range, which numpy can serve as a view."""
    if len(rows) == 0:
        return range(0)
    stride = int(rows[1] - rows[0]) if len(rows) > 1 else 1
    if stride > 0 and (np.diff(rows) == stride).all():
        return range(int(rows[0]), int(rows[-1]) + 1, stride)
    return rows


class Shard:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.header: dict[str, Any] = {}
        self.columns: dict[tuple[str, Key], fmt.Column] = {}
        self.groups: dict[Key, dict[str, Any]] = {}
        self._layouts: list[frozenset[int]] = []
        self._check_version()
        commit, self.problems = last_commit(path)
        self.files: dict[str, list[int]] = commit["files"]
        self.is_closed = commit.get("closed") is True
        if self.files:
            with self._parsing(fmt.HEADER):
                self.header = dict(json.loads(self._checked_text(fmt.HEADER)))
            with self._parsing(fmt.KEYS):
                for line in (
                    self._checked_text(fmt.KEYS).splitlines() if fmt.KEYS in self.files else ()
                ):
                    self._declare(json.loads(line))
        elif any(problem.startswith(str(path / fmt.HEADER)) for problem in self.problems):
            raise FormatError(f"{self.problems[0]}, so nothing in this shard can be read.")
        self.count = {name: self._rows(f"{name}.bin", t.itemsize) for name, t in fmt.TABLES.items()}
        for column in self.columns.values():
            if self._column_rows(column) + column.from_row > self.count[column.table]:
                raise self.damaged(column.data_file, "it has more rows than its table")

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self.path,)

    def damaged(self, name: str, why: str) -> FormatError:
        return FormatError(
            f"{self.path / name} is damaged: {why}. `recordkit verify` checks the whole recording, "
            "and open_recording(..., skip_damaged=True) opens its other shards."
        )

    @contextmanager
    def _parsing(self, name: str) -> Iterator[None]:
        try:
            yield
        except FormatError:
            raise
        except (ValueError, TypeError, KeyError, RecursionError, zstandard.ZstdError) as error:
            raise self.damaged(name, str(error)) from error

    def _check_version(self) -> None:
        """Before anything else, since a newer shard may differ in every other file."""
        try:
            with (self.path / fmt.HEADER).open("rb") as file:
                header = json.loads(file.read(fmt.MAX_JSON_BYTES))
        except (FileNotFoundError, ValueError, RecursionError):
            return  # Still being created, or damaged, which its checksum will show.
        if not isinstance(header, dict) or header.get("format") != fmt.NAME:
            raise self.damaged(fmt.HEADER, "it is not a recordkit header")
        if header.get("version") != fmt.VERSION:
            raise NewerFormatError(
                f"{self.path} has format version {header.get('version')!r}, but this release of "
                f"recordkit reads version {fmt.VERSION}. Upgrade recordkit to open it."
            )

    def _checked_text(self, name: str) -> bytes:
        size, crc = self.files[name]
        if size > fmt.MAX_JSON_BYTES:
            raise self.damaged(name, f"it is over the limit of {fmt.MAX_JSON_BYTES:,} bytes")
        with (self.path / name).open("rb") as file:
            text = file.read(size)
        if crc32(text) != crc:
            raise self.damaged(name, "its checksum is wrong")
        return text

    def _declare(self, entry: dict[str, Any]) -> None:
        if "layout" in entry:
            self._layouts.append(frozenset(entry["columns"]))
        elif "group" in entry:
            self.groups[tuple(entry["group"])] = entry
        else:
            entry.update(key=tuple(entry["key"]), shape=tuple(entry["shape"]))
            column = fmt.Column(**entry)
            self.columns[column.table, column.key] = column

    def _rows(self, name: str, row_bytes: int) -> int:
        rows, rest = divmod(self.files.get(name, [0])[0], row_bytes)
        if rest:
            raise self.damaged(name, f"its size is not a multiple of {row_bytes:,} bytes")
        return rows

    def _column_rows(self, column: fmt.Column) -> int:
        if column.encoding != "raw":
            return self._rows(column.index_file, 8)
        if not column.value_bytes:
            return max(self.count[column.table] - column.from_row, 0)
        return self._rows(column.data_file, column.value_bytes)

    def _bytes(self, name: str, *, scattered: bool = False) -> Array:
        size, crc = self.files.get(name, (0, 0))
        try:
            return mapping.shared(self.path / name, size, scattered, crc)
        except (FileNotFoundError, ValueError) as error:
            raise self.damaged(name, "it has shrunk or gone since it was opened") from error

    def table(self, name: str) -> Array:
        return self._bytes(f"{name}.bin").view(fmt.TABLES[name])

    @functools.cached_property
    def end_rows(self) -> Array:
        """For each episode its row in the ends table, or -1 if it is open."""
        episodes = self.table("ends")["episode"]
        if len(episodes) and not 0 <= episodes.min() <= episodes.max() < self.count["starts"]:
            raise self.damaged("ends.bin", "it names an episode that never started")
        rows = np.full(self.count["starts"], -1)
        rows[episodes] = np.arange(len(episodes))
        return rows

    @functools.cached_property
    def outcomes(self) -> dict[str, Array]:
        """Each episode's length, total reward and end."""
        ends, rows = self.table("ends"), self.end_rows
        found = {}
        for name, dtype in (("length", np.int64), ("total_reward", np.float64), ("end", np.uint8)):
            found[name] = np.zeros(len(rows), dtype)
            found[name][ends["episode"]] = ends[name]
        if len(ends) and (ends["end"].max() > fmt.CUT or ends["length"].min() < 0):
            raise self.damaged("ends.bin", "it has an unknown end or a negative length")
        for episode in (rows < 0).nonzero()[0].tolist():
            steps = self.table("steps")[as_index(self._candidates(episode))]
            # The last step is nearly always in the last row, so search backwards in blocks.
            stop, block = len(steps), 16
            while stop > 0:
                recent = steps[max(stop - block, 0) : stop]
                if len(own := recent[recent["episode"] == episode]):
                    found["length"][episode] = int(own["step"][-1]) + 1
                    found["total_reward"][episode] = own["total_reward"][-1]
                    break
                stop, block = stop - block, min(block * 8, 1 << 20)
        return found

    def _candidates(self, episode: int) -> range:
        start, end = self.table("starts")[episode], self.end_rows[episode]
        stop = int(self.table("ends")["stop"][end]) if end >= 0 else self.count["steps"]
        if not (0 <= start["row"] <= stop <= self.count["steps"] and start["stride"]):
            raise self.damaged("starts.bin", f"episode {episode} lies outside the steps")
        return range(int(start["row"]), stop, int(start["stride"]))

    def rows_of(self, episode: int) -> Rows:
        """The rows of the steps table that belong to an episode."""
        span = self._candidates(episode)
        own = (self.table("steps")["episode"][as_index(span)] == episode).nonzero()[0]
        return as_range(own * span.step + span.start)

    def present(self, column: fmt.Column, rows: Rows) -> Array:
        """Whether each of the rows has a value for the column."""
        layouts = self.table(column.table)["layout"][as_index(rows)]
        if len(layouts) and layouts.max() >= len(self._layouts):
            raise self.damaged(f"{column.table}.bin", "a row has an unknown layout")
        return np.take([column.column in layout for layout in self._layouts], layouts).astype(bool)

    def read(self, column: fmt.Column, rows: Rows, *, writable: bool = False) -> Array:
        """The values in ascending rows that all have one: a view, for a range of a raw column."""
        dtype, shape = column.numpy_dtype, column.shape
        if not len(rows) or not column.value_bytes:
            return np.zeros((len(rows), *shape), dtype)
        first, last = int(rows[0]) - column.from_row, int(rows[-1]) - column.from_row
        if first < 0 or last >= self._column_rows(column):
            raise self.damaged(column.data_file, f"{key_name(column.key)!r} lacks promised rows")
        if column.encoding != "raw":
            return self._decode(column, np.asarray(rows) - column.from_row)
        size = column.value_bytes
        if writable and isinstance(rows, range):
            own = mapping.private(self.path / column.data_file, first * size, (last + 1) * size)
            if own is not None:
                return own.view(dtype).reshape(-1, *shape)[:: rows.step]
        scattered = isinstance(rows, range) and rows.step > 16
        values = self._bytes(column.data_file, scattered=scattered).view(dtype).reshape(-1, *shape)
        values = values[as_index(rows, column.from_row)]
        return values.copy() if writable and not values.flags.writeable else values

    def _decode(self, column: fmt.Column, rows: Array) -> Array:
        ends, payload = self._bytes(column.index_file).view("<u8"), self._bytes(column.data_file)
        decompressor = zstandard.ZstdDecompressor()
        values = np.empty((len(rows), *column.shape), column.numpy_dtype)
        with self._parsing(column.data_file):
            for index, row in enumerate(rows.tolist()):
                blob = payload[int(ends[row - 1]) if row else 0 : int(ends[row])].tobytes()
                if column.encoding == "json":
                    values[index] = json.loads(blob)
                elif zstandard.frame_content_size(blob) != column.value_bytes:
                    raise ValueError("a compressed value has the wrong size")
                else:
                    plain = np.frombuffer(decompressor.decompress(blob), column.numpy_dtype)
                    values[index] = plain.reshape(column.shape)
        return values
