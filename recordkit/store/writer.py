"""Appends to one shard, and commits what it has appended."""

from __future__ import annotations

import dataclasses
import json
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
import zstandard
from zlib_ng.zlib_ng import crc32

from recordkit._base.dtypes import Array, Key, name_of, numpy_dtype
from recordkit._base.leases import Lease
from recordkit.errors import InputError
from recordkit.store import format as fmt
from recordkit.store.compression import Compression
from recordkit.store.files import Buffer, Files
from recordkit.store.forms import as_objects, pack_array, split_by_form
from recordkit.store.labels import Changes, label_entry
from recordkit.store.pictures import Encoder
from recordkit.store.privacy import cleaned_header

_ZEROS = bytes(1 << 20)
_JOIN_BELOW = 1 << 16


class Cells(NamedTuple):
    """The values ``[rows, ...]`` of one key that go into one column.

    ``present`` masks the rows that have a value. ``encoding`` is ``"array"`` for an object array of
    arrays. It is ``"video"`` for encoded ``packets``, and then ``values`` gives only their form.
    With any other encoding, the form gets a column of its own, compressed as the writer is told.
    """

    key: Key
    values: Array
    present: Array | None = None
    encoding: str | None = None
    packets: Sequence[bytes] | None = None


class ShardWriter:
    """The writer of one new shard. Readers see what it appends after the next ``commit``.

    Arrays given to ``append`` must stay unchanged until ``spill`` or ``commit``.

    After an ``OSError`` the shard stays valid up to its last commit, and the writer must be
    released. A ``live`` writer claims its shard, so that nobody deletes it. ``video`` says which
    pictures are stored as video.
    """

    def __init__(
        self,
        files: Files,
        header: Mapping[str, Any],
        compresses: Callable[[Key], bool] = lambda key: False,
        *,
        durable: bool = False,
        live: bool = False,
        video: Compression | None = None,
    ) -> None:
        now = datetime.now(UTC)
        self.name = f"{now:%Y%m%d-%H%M%S-%f}-{uuid.uuid4().hex[:8]}{fmt.SHARD_SUFFIX}"
        self.rows = dict.fromkeys(fmt.TABLES, 0)
        self.pending_bytes = 0
        # The size of the list of keys and layouts, which a reader limits.
        self.declared_bytes = 0
        self._files = files
        self._compresses = compresses
        self._video = video or Compression()
        self._encoders: dict[int, Encoder] = {}
        self._durable = durable
        self._is_live = live
        self._claim: Lease | None = None
        self._compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
        self._columns: dict[tuple[str, Key], list[fmt.Column]] = defaultdict(list)
        self._column_rows: dict[int, int] = {}
        self._payload_bytes: dict[int, int] = defaultdict(int)
        self._layouts: dict[bytes, int] = {}
        self._groups: dict[Key, dict[str, Any]] = {}
        # Each piece is a buffer, or the length of a hole.
        self._pending: dict[str, list[Buffer | int]] = defaultdict(list)
        # The files whose pending pieces include a caller's array, which was too large to copy.
        self._borrowing_files: set[str] = set()
        self._has_spilled = False
        self._written: dict[str, tuple[int, int]] = {}
        self._log_size = self._labels_size = 0
        self._labels: list[bytes] = []
        header = {"format": fmt.NAME, "version": fmt.VERSION, "created": now.isoformat(), **header}
        text = json.dumps(cleaned_header(header), indent=1).encode()
        if len(text) > fmt.MAX_JSON_BYTES:
            raise InputError(
                f"The env's specs and the metadata take over {fmt.MAX_JSON_BYTES:,} bytes, which "
                "no recording can hold. Shorten the names of the keys, or the metadata."
            )
        self._add(fmt.HEADER, text)

    def describe_groups(self, groups: Mapping[Key, dict[str, Any]]) -> None:
        for key, group in groups.items():
            if key not in self._groups:
                self._declare({"group": key, **group})
                self._groups[key] = group

    def label(self, episodes: Sequence[int], labels: Changes) -> None:
        """Label rows of the starts table, with the next commit."""
        self._labels.append(fmt.json_line(label_entry(episodes, labels)))
        self.pending_bytes += len(self._labels[-1])

    def append(
        self,
        table: str,
        records: Array,
        values: Mapping[Key, Array],
        present: Mapping[Key, Array] | None = None,
    ) -> None:
        """Add rows to a table. Each value is ``[rows, ...]``, in any dtype and shape.

        An object array has, for each row, either JSON as bytes or an array of any form. ``present``
        has a mask of the rows for each key that some of them lack.
        """
        cells: list[Cells] = []
        for key, value in values.items():
            mask = present.get(key) if present else None
            if not len(value) and self._columns.get((table, key)):
                continue  # A key is declared once, and a further form only by a value.
            if value.dtype.hasobject and not _is_json(value if mask is None else value[mask]):
                cells += self._by_form(table, key, value, mask)
            else:
                cells.append(Cells(key, value, mask))
        self.append_cells(table, records, cells)

    def _by_form(self, table: str, key: Key, entries: Array, mask: Array | None) -> Iterator[Cells]:
        """Split an object array among the key's columns."""
        is_left_over = np.zeros(len(entries), bool)
        for has_form, alike in split_by_form(entries, mask):
            if isinstance(alike[0], bytes):
                yield Cells(key, entries, has_form)
                continue
            example = np.asarray(alike[0], numpy_dtype(name_of(alike[0].dtype)))[None]
            if self._column(table, Cells(key, example)).encoding == "array":
                is_left_over |= has_form
                continue
            stacked = np.zeros((len(entries), *example.shape[1:]), example.dtype)
            stacked[has_form] = np.stack(alike)
            yield Cells(key, stacked, has_form)
        if is_left_over.any():
            yield Cells(key, entries, is_left_over, "array")

    def append_cells(self, table: str, records: Array, cells: Sequence[Cells]) -> None:
        """Add rows whose values are split by form already. A row has one value of a key at most."""
        columns = [(self._column(table, part), part) for part in cells]
        if not len(records):
            return
        records["layout"] = self._layouts_of([(column, part.present) for column, part in columns])
        self._add(f"{table}.bin", records)
        start = self.rows[table]
        self.rows[table] = start + len(records)
        for column, part in columns:
            if column.encoding == "video" and part.packets is None:
                part = part._replace(packets=self._as_video(column, records, start, part))
            self._append_column(column, start, part)

    def _as_video(
        self, column: fmt.Column, records: Array, start: int, cells: Cells
    ) -> list[bytes]:
        if column.column not in self._encoders:
            self._encoders[column.column] = Encoder(column.shape, self._video.crf)
        rows = np.arange(len(cells.values))
        episodes = records["episode"] if column.table == "steps" else start + rows
        wanted = rows if cells.present is None else rows[cells.present]
        return self._encoders[column.column].encode(cells.values, wanted, start, episodes)

    def _append_column(self, column: fmt.Column, start: int, cells: Cells) -> None:
        value, mask = cells.values, cells.present
        if mask is not None:
            rows = mask.nonzero()[0]
            if not len(rows):
                return
            start, used = start + int(rows[0]), slice(rows[0], rows[-1] + 1)
            value, mask = value[used], mask[used]
        gap = start - self._column_rows[column.column]
        self._column_rows[column.column] = start + len(value)
        if column.encoding != "raw":
            self._append_encoded(column, value, mask, gap, cells.packets or ())
            return
        if gap and column.value_bytes:
            self._add(column.data_file, b"\0")  # A file is created only by a write at its start.
            self._pending[column.data_file].append(gap * column.value_bytes - 1)
        if mask is not None:
            value = value.copy()
            value[~mask] = 0
        self._add(column.data_file, value)

    def _append_encoded(
        self, column: fmt.Column, value: Array, mask: Array | None, gap: int, blobs: Sequence[bytes]
    ) -> None:
        """Append entries after ``gap`` rows that have none. Only video comes with ``blobs``."""
        rows = np.arange(len(value)) if mask is None else mask.nonzero()[0]
        if column.encoding == "json":
            blobs = value[rows].tolist()
        elif column.encoding == "array":
            compressor = self._compressor if self._is_compressed(column.table, column.key) else None
            blobs = [pack_array(entry, compressor) for entry in as_objects(value[rows])]
        elif column.encoding == "zstd":
            plain = _as_bytes(value).reshape(len(value), column.value_bytes)
            blobs = self._compress([plain[row].data for row in rows.tolist()])
        sizes = np.zeros(gap + len(value), "<u8")
        sizes[gap + rows] = list(map(len, blobs))
        ends = sizes.cumsum(dtype="<u8") + np.uint64(self._payload_bytes[column.column])
        self._payload_bytes[column.column] = int(ends[-1])
        self._add(column.data_file, b"".join(blobs))
        self._add(column.index_file, ends)

    def _compress(self, values: list[Any]) -> list[bytes]:
        """One zstd frame each, in one call: each call gives up the GIL and waits to get it back."""
        if not len(values[0]):
            return [self._compressor.compress(b"")] * len(values)
        frames = self._compressor.multi_compress_to_buffer(values)
        return [frames[index].tobytes() for index in range(len(values))]

    def _layouts_of(self, columns: list[tuple[fmt.Column, Array | None]]) -> Array | int:
        """Each row's layout: the number of the set of columns that it has."""
        always = [column.column for column, mask in columns if mask is None]
        masks = [(column.column, mask) for column, mask in columns if mask is not None]
        if not masks:
            return self._layout(always)
        # Each mask splits the rows further. Counting the patterns is far quicker than sorting them.
        pattern_of, patterns = np.zeros(1, np.intp), [always]
        for number, mask in masks:
            split = 2 * pattern_of + mask
            is_used = np.bincount(split) > 0
            pattern_of = (is_used.cumsum() - 1)[split]
            patterns = [
                patterns[code // 2] + [number] * (code % 2)
                for code in is_used.nonzero()[0].tolist()
            ]
        return np.take([self._layout(pattern) for pattern in patterns], pattern_of)

    def _layout(self, columns: list[int]) -> int:
        signature = np.array(columns, np.uint16).tobytes()
        if signature not in self._layouts:
            self._declare({"layout": len(self._layouts), "columns": columns})
            self._layouts[signature] = len(self._layouts)
        return self._layouts[signature]

    def _declare(self, entry: Mapping[str, object]) -> None:
        line = fmt.json_line(entry)
        if self.declared_bytes + len(line) > fmt.MAX_JSON_BYTES:
            raise InputError(
                f"The keys of this recording take over {fmt.MAX_JSON_BYTES:,} bytes to list. "
                "Shorten their names, or choose fewer with in_keys=."
            )
        self.declared_bytes += len(line)
        self._add(fmt.KEYS, line)

    def _is_compressed(self, table: str, key: Key) -> bool:
        return table != "ends" and self._compresses(key)

    def _column(self, table: str, cells: Cells) -> fmt.Column:
        """Return the column for these values, and declare it if it is new."""
        key, dtype, shape = cells.key, cells.values.dtype, cells.values.shape[1:]
        columns = self._columns[table, key]
        if cells.encoding != "array":
            for column in columns:
                is_same = column.shape == shape and column.numpy_dtype == dtype
                if is_same and column.encoding != "array":
                    return column
        encoding = self._encoding(table, cells)
        name = name_of(dtype)
        try:
            number, row = len(self._column_rows), self.rows[table]
            if encoding == "array":
                if not dtype.hasobject:  # The limits on one value hold there too.
                    fmt.Column(0, table, key, name, shape, "raw", 0)
                name, shape = "object", ()
                if shared := [column for column in columns if column.encoding == "array"]:
                    return shared[0]
            column = fmt.Column(number, table, key, name, shape, encoding, row)
        except ValueError as error:
            raise InputError(f"Cannot record this: {error}. Choose keys with in_keys=.") from None
        self._declare(dataclasses.asdict(column))
        columns.append(column)
        self._column_rows[column.column] = column.from_row
        return column

    def _encoding(self, table: str, cells: Cells) -> str:
        """Choose how to store a form that the key has not had before."""
        key, dtype, shape = cells.key, cells.values.dtype, cells.values.shape[1:]
        if cells.encoding in ("array", "video"):
            return cells.encoding
        if dtype.hasobject:
            return "json"
        own_columns = sum(column.dtype != "object" for column in self._columns[table, key])
        if cells.encoding is None and own_columns >= fmt.MAX_FORMS:
            return "array"
        if table != "ends" and self._video.is_video(key, shape, dtype):
            return "video"
        return "zstd" if self._is_compressed(table, key) else "raw"

    def _add(self, name: str, data: Array | bytes) -> None:
        if isinstance(data, bytes):
            piece: Buffer = data
        elif data.nbytes < _JOIN_BELOW:
            piece = data.tobytes()
        else:
            piece = _as_bytes(data).data
            self._borrowing_files.add(name)
        self._pending[name].append(piece)
        self.pending_bytes += len(piece)

    @property
    def nbytes(self) -> int:
        """The shard's size, with what is pending."""
        written = sum(size for size, _ in self._written.values())
        return written + self._log_size + self.pending_bytes

    def release(self) -> None:
        self._encoders.clear()
        if self._claim is not None:
            self._claim.release()

    @property
    def commit_bytes(self) -> int:
        """An upper bound on the size of a commit's line."""
        return 64 + 48 * len(self._written.keys() | self._pending.keys())

    def discard(self) -> None:
        """Forget what is not committed. Nothing may be appended afterwards."""
        self._pending.clear()
        self._labels.clear()
        self._borrowing_files.clear()

    def spill(self) -> None:
        """Write the large arrays, so that they may change. The many small files can wait."""
        if self._borrowing_files:
            # The header goes first, because it makes the folder.
            first = [fmt.HEADER] if fmt.HEADER in self._pending else []
            self._write_pending([*first, *self._borrowing_files])

    def _write_pending(self, names: list[str]) -> None:
        for name in names:
            pieces = self._pending.pop(name)
            self.pending_bytes -= sum(len(piece) for piece in pieces if not isinstance(piece, int))
            if name == fmt.HEADER and self._is_live:
                self._claim = self._files.claim(self.name)
            self._write(name, pieces)
        self._borrowing_files.clear()
        self._has_spilled = True

    def commit(self, *, closed: bool = False) -> None:
        """Write what was appended, and then the record that makes it visible."""
        if not (self._pending or self._has_spilled or self._labels or (closed and self._written)):
            return
        self._write_pending(list(self._pending))
        self._has_spilled = False
        if lines := b"".join(self._labels):
            name = f"{self.name}/{fmt.LABELS}"
            self._files.write(name, self._labels_size, [lines], self._durable)
            self._labels, self._labels_size = [], self._labels_size + len(lines)
            self.pending_bytes -= len(lines)
        line = fmt.commit_line({"closed": closed, "files": self._written})
        self._files.write(f"{self.name}/{fmt.COMMITS}", self._log_size, [line], self._durable)
        self._log_size += len(line)

    def _write(self, name: str, pieces: list[Buffer | int]) -> None:
        size, crc = self._written.get(name, (0, 0))
        buffers: list[Buffer] = []
        for piece in [*pieces, 0]:  # The buffers before each hole go out in one write.
            if not isinstance(piece, int):
                buffers.append(piece)
                continue
            if all(isinstance(buffer, bytes) for buffer in buffers):
                buffers = [b"".join(buffers)]
            if length := sum(map(len, buffers)):
                self._files.write(f"{self.name}/{name}", size, buffers, self._durable)
            for buffer in buffers:
                crc = crc32(buffer, crc)
            for start in range(0, piece, len(_ZEROS)):
                crc = crc32(memoryview(_ZEROS)[: piece - start], crc)
            size, buffers = size + length + piece, []
        if size:
            self._written[name] = (size, crc)


def _is_json(entries: Array) -> bool:
    return all(issubclass(kind, bytes) for kind in set(map(type, entries.flat)))


def _as_bytes(value: Array) -> Array:
    return np.ascontiguousarray(value).reshape(-1).view(np.uint8)
