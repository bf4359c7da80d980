"""One shard, as of its last valid commit."""

from __future__ import annotations

import functools
import json
import math
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np
import zstandard
from numpy.typing import DTypeLike
from zlib_ng.zlib_ng import crc32

from recordkit._base.disk import is_safe_to_map
from recordkit._base.dtypes import FLAGS, Array, Key, key_name
from recordkit.errors import FormatError
from recordkit.store import format as fmt
from recordkit.store import mapping
from recordkit.store.declarations import checked_ids, declarations, last_commit, read_part
from recordkit.store.dropped import dropped_error
from recordkit.store.forms import common_info, decode, packed_form
from recordkit.store.labels import Labels
from recordkit.store.mapping import UnmappedArray
from recordkit.store.privacy import cleaned_header

Rows = range | Array
_SMALL_BYTES, _BATCH_BYTES = 1 << 16, 16 << 20
_MALFORMED = (ValueError, TypeError, KeyError, RecursionError, zstandard.ZstdError)


class NewerFormatError(FormatError):
    """The error for a shard that a newer release wrote, which is not damage."""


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
    """The tables and columns of one shard. Its files are mapped when they are first read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.header: dict[str, Any] = {}
        self.declared = declarations(b"")
        self._folder = os.fspath(path)
        self._tables: dict[str, Array] = {}
        self._sources: dict[Key, tuple[Sequence[fmt.Column], ...]] = {}
        self._largest_entries: dict[int, int] = {}
        text, header = self._read_header()
        self._log_size = self._size_of_log()
        with self._parsing(fmt.COMMITS):
            commit, self.problems = last_commit(path)
        self.files = commit["files"]
        if (self.problems or not self.files) and not os.path.isdir(path):
            raise self.damaged(fmt.COMMITS, "it is gone")
        self.is_closed = commit.get("closed") is True
        if self.files:
            with self._parsing(fmt.HEADER):
                if header is None or self.files[fmt.HEADER] != [len(text), crc32(text)]:
                    header = json.loads(self._checked_text(fmt.HEADER))
                self.header = cleaned_header(dict(header))  # An earlier release kept secrets.
            with self._parsing(fmt.KEYS):
                keys = self._checked_text(fmt.KEYS) if fmt.KEYS in self.files else b""
                parse = declarations if len(keys) < _SMALL_BYTES else declarations.__wrapped__
                self.declared = parse(keys)
        elif any(problem.startswith(str(path / fmt.HEADER)) for problem in self.problems):
            raise FormatError(f"{self.problems[0]}, so nothing in this shard can be read.")
        self.count = {name: self._rows(f"{name}.bin", t.itemsize) for name, t in fmt.TABLES.items()}
        for column in self.all_columns:
            if self._column_rows(column) + column.from_row > self.count[column.table]:
                raise self.damaged(column.data_file, "it has more rows than its table")
        # An episode's id is a stem and a number. A copy keeps those of its original.
        self.id_stem, self._id_numbers = path.stem, None
        if (ids := self.header.pop("ids", None)) is not None:
            with self._parsing(fmt.HEADER):
                self.id_stem, self._id_numbers = checked_ids(ids, self.count["starts"])

    def __reduce__(self) -> tuple[object, ...]:
        return Shard, (self.path,)

    @property
    def identity(self) -> Hashable:
        """A value that is equal for every opening of this shard."""
        return self.path

    def exists(self) -> bool:
        """False once the shard has been dropped. From then on its labels read as empty."""
        if os.path.isdir(self.path):
            return True
        self.labels.is_known_dropped = True
        return False

    @property
    def columns(self) -> Mapping[tuple[str, Key], fmt.Column]:
        """The first column of each table and key. Values are read through ``forms``."""
        return self.declared.columns

    @property
    def forms(self) -> Mapping[tuple[str, Key], Sequence[fmt.Column]]:
        """All the columns of each table and key. A row has a value in one of them at most."""
        return self.declared.forms

    @property
    def all_columns(self) -> list[fmt.Column]:
        return [column for columns in self.forms.values() for column in columns]

    @property
    def groups(self) -> Mapping[Key, dict[str, Any]]:
        return self.declared.groups

    @functools.cached_property
    def labels(self) -> Labels:
        return Labels(self.path)

    def _size_of_log(self) -> int:
        try:
            return os.stat(f"{self._folder}/{fmt.COMMITS}").st_size
        except OSError:
            return -1

    def is_as_it_was(self) -> bool:
        """Whether the shard is undamaged, and has had no commit since it was opened."""
        return not self.problems and self._size_of_log() == self._log_size

    def _read_file(self, name: str, size: int) -> bytes:
        return read_part(f"{self._folder}/{name}", size)

    def id_numbers(self, episodes: Array | int) -> Array:
        return np.asarray(episodes if self._id_numbers is None else self._id_numbers[episodes])

    def damaged(self, name: str, why: str) -> FormatError:
        if not self.path.is_dir():
            try:
                target = self.path.readlink()
            except OSError:
                return dropped_error(self.path)
            return FormatError(
                f"{self.path} is a link to {target}, which is not on this machine. "
                "If `recordkit prune` made it on a full disk, run that again where it ran."
            )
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
        except (FileNotFoundError, *_MALFORMED) as error:
            raise self.damaged(name, str(error)) from error

    def _read_header(self) -> tuple[bytes, dict[str, Any] | None]:
        """Read the header. It comes first, as a newer format may differ in every other file."""
        try:
            if len(text := self._read_file(fmt.HEADER, _SMALL_BYTES)) == _SMALL_BYTES:
                text = self._read_file(fmt.HEADER, fmt.MAX_JSON_BYTES)
            header = json.loads(text)
        except (FileNotFoundError, ValueError, RecursionError):
            return b"", None  # Still being created, or damaged, which its checksum will show.
        if not isinstance(header, dict) or header.get("format") != fmt.NAME:
            raise self.damaged(fmt.HEADER, "it is not a recordkit header")
        if header.get("version") not in range(1, fmt.VERSION + 1):
            raise NewerFormatError(
                f"{self.path} has format version {header.get('version')!r}, but this release of "
                f"recordkit reads up to version {fmt.VERSION}. Upgrade recordkit to open it."
            )
        return text, header

    def _checked_text(self, name: str) -> bytes:
        size, crc = self.files[name]
        if size > fmt.MAX_JSON_BYTES:
            raise self.damaged(name, f"it is over the limit of {fmt.MAX_JSON_BYTES:,} bytes")
        text = self._read_file(name, size)
        if crc32(text) != crc:
            raise self.damaged(name, "its checksum is wrong")
        return text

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

    @functools.cached_property
    def _is_mapped(self) -> bool:
        return is_safe_to_map(self.path)

    def _lost(self, name: str) -> FormatError:
        return self.damaged(name, "it has shrunk or gone since it was opened")

    def _array(
        self, name: str, dtype: DTypeLike, shape: tuple[int, ...] = (), *, scattered: bool = False
    ) -> Array:
        """A file as rows of this form. Only index the result: it may be an ``UnmappedArray``."""
        size, crc = self.files.get(name, (0, 0))
        if size and not self._is_mapped:
            dtype, lost = np.dtype(dtype), functools.partial(self._lost, name)
            row_bytes = dtype.itemsize * math.prod(shape)
            rows = UnmappedArray(self.path / name, dtype, shape, row_bytes, size // row_bytes, lost)
            return cast(Array, rows)
        try:
            pages = mapping.shared(self.path, name, size, scattered, crc)
        except (FileNotFoundError, ValueError) as error:
            raise self._lost(name) from error
        values: Array = pages.view(dtype)
        return values.reshape(-1, *shape)

    def table(self, name: str) -> Array:
        """A table's records. Starts and ends are cached, so that listing outlives a drop."""
        if name == "steps":
            return self._array("steps.bin", fmt.TABLES[name])
        if name not in self._tables:
            self._tables[name] = self._read_table(name)[:]
        return self._tables[name]

    def _read_table(self, name: str) -> Array:
        """Read a table's file if it is small, which is quicker, and else map it."""
        file = f"{name}.bin"
        if not 0 < (size := self.files.get(file, [0])[0]) < _SMALL_BYTES:
            return self._array(file, fmt.TABLES[name])
        try:
            return np.frombuffer(self._read_file(file, size), fmt.TABLES[name], self.count[name])
        except (FileNotFoundError, ValueError) as error:
            raise self._lost(file) from error

    @functools.cached_property
    def end_rows(self) -> Array:
        """For each episode its row in the ends table, or -1 if it is open."""
        episodes = self.table("ends")["episode"]
        if len(episodes) and episodes.view("<u8").max() >= self.count["starts"]:  # Or negative.
            raise self.damaged("ends.bin", "it names an episode that never started")
        rows = np.full(self.count["starts"], -1)
        rows[episodes] = np.arange(len(episodes))
        return rows

    @functools.cached_property
    def outcomes(self) -> dict[str, Array]:
        """Each episode's length, total reward and end."""
        ends, rows = self.table("ends"), self.end_rows
        outcomes = {}
        for name, dtype in (("length", np.int64), ("total_reward", np.float64), ("end", np.uint8)):
            outcomes[name] = np.zeros(len(rows), dtype)
            outcomes[name][ends["episode"]] = ends[name]
        if len(ends) and (ends["end"].max() > fmt.CUT or ends["length"].min() < 0):
            raise self.damaged("ends.bin", "it has an unknown end or a negative length")
        starts, unended = self.table("starts"), (rows < 0).nonzero()[0].tolist()
        all_steps: Array = self._read_table("steps") if unended else np.zeros(0)
        for episode in unended:
            start = starts[episode]
            first, stride = int(start["row"]), int(start["stride"])
            if not (0 <= first <= self.count["steps"] and stride):
                raise self.damaged("starts.bin", f"episode {episode} lies outside the steps")
            steps = range(first, len(all_steps), stride)
            # The last step is nearly always in the last row, so search backwards in blocks.
            stop, block = len(steps), 16
            while stop > 0:
                recent = all_steps[as_index(steps[max(stop - block, 0) : stop])]
                if len(own := recent[recent["episode"] == episode]):
                    outcomes["length"][episode] = int(own["step"][-1]) + 1
                    outcomes["total_reward"][episode] = own["total_reward"][-1]
                    break
                stop, block = stop - block, min(block * 8, 1 << 20)
        return outcomes

    def row_ranges(self, episodes: Array) -> tuple[Array, Array, Array]:
        """The first row, stop and stride of the range in which each episode's steps lie."""
        starts, ends = self.table("starts"), self.end_rows[episodes]
        first, stride = starts["row"][episodes], starts["stride"][episodes].astype(np.int64)
        stop = np.full(len(episodes), self.count["steps"])
        stop[ends >= 0] = self.table("ends")["stop"][ends[ends >= 0]]
        is_sound = (first >= 0) & (first <= stop) & (stop <= self.count["steps"]) & (stride > 0)
        if not is_sound.all():
            lost = episodes[~is_sound][0]
            raise self.damaged("starts.bin", f"episode {lost} lies outside the steps")
        return first, stop, stride

    def rows_of(self, episode: int) -> Array:
        """The rows of the steps table that belong to an episode."""
        first, stop, stride = (int(bound[0]) for bound in self.row_ranges(np.array([episode])))
        own = self.table("steps")["episode"][first:stop:stride] == episode
        return np.asarray(own.nonzero()[0] * stride + first)

    @functools.cached_property
    def schema(self) -> dict[Key, fmt.KeyInfo]:
        """Each key that a step may have, be it stored with the step or derived."""
        return {key: info for key, info in self.whole_schema.items() if not fmt.is_hidden(key)}

    @functools.cached_property
    def whole_schema(self) -> dict[Key, fmt.KeyInfo]:
        """``schema`` with the hidden keys too. A changing key's entry covers all its forms."""
        keys = dict.fromkeys(key for table, key in self.forms if table != "ends")
        return {
            key: common_info([column.info for column in self._source_columns(key)]) for key in keys
        }

    @functools.cached_property
    def changing_keys(self) -> frozenset[Key]:
        """The keys whose steps may differ in dtype or shape."""
        return frozenset(
            key
            for key, info in self.whole_schema.items()
            for column in self._source_columns(key)
            if info.varies or (column.shape, column.numpy_dtype) != (info.shape, info.dtype)
        )

    def sources(self, key: Key) -> tuple[Sequence[fmt.Column], ...]:
        """A key's columns: the step's own, the first observation's, and the previous output's."""
        if key not in self._sources:
            places = (("steps", key), ("starts", key), ("steps", ("next", *key)))
            own, first, output = (self.forms.get(place, ()) for place in places)
            is_derived = bool(first) and not self.always_has(own)
            self._sources[key] = (own, first, output) if is_derived else (own, (), ())
        return self._sources[key]

    def _source_columns(self, key: Key) -> list[fmt.Column]:
        return [column for columns in self.sources(key) for column in columns]

    def may_be_json(self, key: Key) -> bool:
        return any(column.encoding == "json" for column in self._source_columns(key))

    def step_bytes(self, key: Key) -> int:
        """About how large the key's value at one step can be."""
        return max(map(self.largest_value, self._source_columns(key)), default=0)

    def largest_value(self, column: fmt.Column) -> int:
        """The bytes of one value. For an "array" column, those of its largest entry as stored."""
        if column.encoding != "array":
            return column.value_bytes
        if column.column not in self._largest_entries:
            ends = self._array(column.index_file, "<i8")[:]
            self._largest_entries[column.column] = int(np.diff(ends, prepend=0).max(initial=0))
        return self._largest_entries[column.column]

    def is_observed_output(self, key: Key) -> bool:
        """Whether the key is a step's output that a reset gives too, as an observation is."""
        is_pair = ("steps", key) in self.columns and ("starts", key[1:]) in self.columns
        is_output = key[0] == "next" and key[-1] not in FLAGS
        return is_pair and is_output and self.whole_schema[key].encoding != "json"

    @functools.cached_property
    def _table_layouts(self) -> dict[str, list[frozenset[int]]]:
        """The layouts of each table. A layout names no table, so an empty one counts for all."""
        by_table = {}
        for name in fmt.TABLES:
            own = {column.column for column in self.all_columns if column.table == name}
            layouts = self.declared.layouts
            by_table[name] = [layout for layout in layouts if not layout or own & layout]
        return by_table

    @functools.cached_property
    def _in_all_layouts(self) -> dict[str, frozenset[int]]:
        return {
            name: frozenset.intersection(*layouts) if layouts else frozenset()
            for name, layouts in self._table_layouts.items()
        }

    def always_has(self, columns: Sequence[fmt.Column]) -> bool:
        """Whether the layouts alone show that every row has a value in one of a key's columns."""
        if len(columns) < 2:
            return bool(columns) and columns[0].column in self._in_all_layouts[columns[0].table]
        numbers = {column.column for column in columns}
        return all(numbers & layout for layout in self._table_layouts[columns[0].table])

    @functools.cached_property
    def plain_columns(self) -> dict[Key, fmt.Column]:
        """The raw columns that have a value for every step, for ``take``."""
        return {
            key: column
            for (table, key), column in self.columns.items()
            if (table, column.encoding, column.from_row) == ("steps", "raw", 0)
            and self.always_has([column])
            and column.value_bytes
            and self._column_rows(column) == self.count["steps"]
        }

    def take(self, column: fmt.Column, rows: Array) -> Array:
        """``read`` without its checks, which cost more than a small batch does."""
        return self._array(column.data_file, column.numpy_dtype, column.shape).take(rows, 0)

    def present(self, column: fmt.Column, rows: Rows) -> Array:
        """Whether each of the rows has a value for the column."""
        layouts = self.table(column.table)["layout"][as_index(rows)]
        if len(layouts) and layouts.max() >= len(self.declared.layouts):
            raise self.damaged(f"{column.table}.bin", "a row has an unknown layout")
        in_layouts = [column.column in layout for layout in self.declared.layouts]
        return np.take(in_layouts, layouts).astype(bool)

    def values_at(self, table: str, row: int) -> dict[Key, Any]:
        """The values that one row has, each in its own form. Video is passed over."""
        rows = range(row, row + 1)
        return {
            column.key: self.read(column, rows)[0]
            for column in self.all_columns
            if column.table == table
            and column.encoding != "video"
            and self.present(column, rows)[0]
        }

    def forms_in(self, column: fmt.Column, rows: Array) -> list[tuple[fmt.KeyInfo, slice | Array]]:
        """Each form that the column has in these rows, with the positions among them."""
        if column.encoding != "array":
            return [(column.info, slice(None))]
        positions: dict[bytes, list[int]] = {}
        size = max(_BATCH_BYTES // (self.largest_value(column) + 1), 1)
        for start in range(0, len(rows), size):
            blobs = self.read_packed(column, rows[start : start + size])
            for position, blob in enumerate(blobs, start):
                positions.setdefault(blob.partition(b"\n")[0], []).append(position)
        with self._parsing(column.data_file):
            return [(packed_form(line), np.array(among)) for line, among in positions.items()]

    def read(
        self,
        column: fmt.Column,
        rows: Rows,
        entries: Array | None = None,
        *,
        writable: bool = False,
    ) -> Array:
        """A column's values in these rows, which must all have one. A raw range gives a view.

        ``entries`` picks from each flattened value, and needs the rows as an array.
        """
        dtype, shape, size = column.numpy_dtype, column.shape, column.value_bytes
        if not len(rows) or not size:
            return np.zeros((len(rows), *(shape if entries is None else entries.shape)), dtype)
        first, last = self._check_rows(column, rows)
        if column.encoding != "raw":
            with self._parsing(column.data_file):
                path, blob_at = f"{self._folder}/{column.data_file}", self._packed(column)
                values = decode(column, path, np.asarray(rows) - column.from_row, blob_at)
            return values if entries is None else values.reshape(len(rows), -1)[:, entries]
        if not isinstance(rows, range):
            rows = rows - column.from_row
            if entries is None:
                return self.take(column, rows)
            flat = self._array(column.data_file, dtype)
            return np.asarray(flat.take(rows[:, None] * (size // dtype.itemsize) + entries))
        if writable and self._is_mapped:
            with self._parsing(column.data_file):
                file = self.path / column.data_file
                pages = mapping.private(file, first * size, (last + 1) * size)
            if pages is not None:
                return pages.view(dtype).reshape(-1, *shape)[:: rows.step]
        whole = self._array(column.data_file, dtype, shape, scattered=rows.step > 16)
        view: Array = whole[as_index(rows, column.from_row)]
        return view.copy() if writable else view

    def _check_rows(self, column: fmt.Column, rows: Rows) -> tuple[int, int]:
        """Check that the column covers the rows, and return their first and last entry in it."""
        ends = (rows[0], rows[-1]) if isinstance(rows, range) else (rows.min(), rows.max())
        first, last = int(ends[0]) - column.from_row, int(ends[1]) - column.from_row
        if first < 0 or last >= self._column_rows(column):
            raise self.damaged(column.data_file, f"{key_name(column.key)!r} lacks promised rows")
        return first, last

    def read_packed(self, column: fmt.Column, rows: Array) -> list[bytes]:
        """A column's undecoded entries in these rows, which must all have one."""
        if len(rows):
            self._check_rows(column, rows)
        return list(map(self._packed(column), (rows - column.from_row).tolist()))

    def _packed(self, column: fmt.Column) -> Callable[[int], bytes]:
        """A function from an entry's number to its bytes, for a column that isn't raw."""
        ends, payload = self._array(column.index_file, "<u8"), self._array(column.data_file, "u1")
        return lambda entry: payload[
            int(ends[entry - 1]) if entry else 0 : int(ends[entry])
        ].tobytes()
