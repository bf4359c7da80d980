"""Appends to one shard, and commits what it has appended."""

from __future__ import annotations

import dataclasses
import json
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np
import zstandard
from zlib_ng.zlib_ng import crc32

from recordkit._base.dtypes import Array, Key, key_name, name_of
from recordkit._base.locks import Lock
from recordkit.errors import InputError
from recordkit.store import format as fmt
from recordkit.store.compression import Compression
from recordkit.store.files import Files
from recordkit.store.labels import Changes, label_line
from recordkit.store.pictures import Encoder

_ZEROS = bytes(1 << 20)
_JOIN_BELOW = 1 << 16


class ShardWriter:
    """The writer of one new shard. Readers see what it appends after the next ``commit``.

    Arrays given to ``append`` must stay unchanged until ``spill`` or ``commit``.

    After an ``OSError`` the shard stays valid up to its last commit, and the writer must be
    released. One that is ``live`` claims its shard, so that nobody deletes it. ``video`` says which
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
        self._video = video if video is not None and video.video else None
        self._encoders: dict[int, Encoder] = {}
        self._durable = durable
        self._is_live, self._is_closed = live, False
        self._claim: Lock | None = None
        self._compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
        self._columns: dict[tuple[str, Key], fmt.Column] = {}
        self._column_rows: dict[int, int] = {}
        self._payload_bytes: dict[int, int] = defaultdict(int)
        self._layouts: dict[bytes, int] = {}
        self._groups: dict[Key, dict[str, Any]] = {}
        # Each piece is a buffer, or the length of a hole.
        self._pending: dict[str, list[Any]] = defaultdict(list)
        self._borrowers: set[str] = set()
        self._has_spilled = False
        self._written: dict[str, tuple[int, int]] = {}
        self._log_size = self._labels_size = 0
        self._labels: list[bytes] = []
        version = fmt.VERSION if self._video is None else fmt.VIDEO_VERSION
        whole = {"format": fmt.NAME, "version": version, "created": now.isoformat(), **header}
        text = json.dumps(whole, indent=1).encode()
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
        self._labels.append(label_line(episodes, labels))
        self.pending_bytes += len(self._labels[-1])

    def widened(self, table: str, key: Key, value: Array) -> Array:
        """The rows in the dtype of the key's column, if that holds every value of theirs."""
        column = self._columns.get((table, key))
        if column is None or column.numpy_dtype == value.dtype:
            return value
        is_plain = {column.numpy_dtype.kind, value.dtype.kind} <= set("biuf")
        if is_plain and np.can_cast(value.dtype, column.numpy_dtype):
            wide = value.astype(column.numpy_dtype)
            return wide if value.dtype.kind == "f" or (abs(wide) < 2**53).all() else value
        return value

    def misfit(self, table: str, key: Key, value: Array) -> InputError | None:
        """Why the rows ``value`` cannot go into the key's column, if they cannot."""
        column = self._columns.get((table, key))
        if column is None or (column.numpy_dtype, column.shape) == (value.dtype, value.shape[1:]):
            return None
        return InputError(
            f"{key_name(key)!r} was {column.dtype} {list(column.shape)} and is now "
            f"{name_of(value.dtype)} {list(value.shape[1:])}. Pad or cast the value, or leave it "
            "out with in_keys= (under record(), episode_keys=)."
        )

    def append(
        self,
        table: str,
        records: Array,
        values: Mapping[Key, Array],
        present: Mapping[Key, Array] | None = None,
        packets: Mapping[Key, Sequence[bytes]] | None = None,
    ) -> None:
        """Add rows to a table. Each value is ``[rows, ...]``; an object array holds JSON bytes.

        ``present`` has a mask of the rows for each key that some of them lack. ``packets``
        has video that is encoded already, and then the key's value gives only its form.
        """
        present, packets = present or {}, packets or {}
        columns = {
            key: self._column(table, key, value, key in packets) for key, value in values.items()
        }
        if not len(records):
            return
        records["layout"] = self._layouts_of(columns, present)
        self._add(f"{table}.bin", records)
        start = self.rows[table]
        self.rows[table] = start + len(records)
        for key, column in columns.items():
            value, has, blobs = values[key], present.get(key), packets.get(key)
            if column.encoding == "video" and blobs is None:
                blobs = self._as_video(column, records, start, value, has)
            self._append_column(column, start, value, has, blobs)

    def _as_video(
        self, column: fmt.Column, records: Array, start: int, value: Array, has: Array | None
    ) -> list[bytes]:
        assert self._video is not None
        if column.column not in self._encoders:
            self._encoders[column.column] = Encoder(column.shape, self._video.crf)
        rows = np.arange(len(value))
        episodes = records["episode"] if column.table == "steps" else start + rows
        wanted = rows if has is None else rows[has]
        return self._encoders[column.column].encode(value, wanted, start, episodes)

    def _append_column(
        self, column: fmt.Column, start: int, value: Array, has: Array | None, blobs: Any
    ) -> None:
        if has is not None:
            rows = has.nonzero()[0]
            if not len(rows):
                return
            start, used = start + int(rows[0]), slice(rows[0], rows[-1] + 1)
            value, has = value[used], has[used]
        absent = start - self._column_rows[column.column]
        self._column_rows[column.column] = start + len(value)
        if column.encoding != "raw":
            self._append_encoded(column, value, has, absent, blobs)
            return
        if absent and column.value_bytes:
            self._add(column.data_file, b"\0")  # A file is created only by a write at its start.
            self._pending[column.data_file].append(absent * column.value_bytes - 1)
        if has is not None:
            value = value.copy()
            value[~has] = 0
        self._add(column.data_file, value)

    def _append_encoded(
        self, column: fmt.Column, value: Array, has: Array | None, absent: int, blobs: Any
    ) -> None:
        rows = np.arange(len(value)) if has is None else has.nonzero()[0]
        if column.encoding == "json":
            blobs = value[rows].tolist()
        elif column.encoding == "zstd":
            plain = _as_bytes(value).reshape(len(value), column.value_bytes)
            blobs = self._compress([plain[row].data for row in rows.tolist()])
        sizes = np.zeros(absent + len(value), "<u8")
        sizes[absent + rows] = list(map(len, blobs))
        ends = sizes.cumsum(dtype="<u8") + np.uint64(self._payload_bytes[column.column])
        self._payload_bytes[column.column] = int(ends[-1])
        self._add(column.data_file, b"".join(blobs))
        self._add(column.index_file, ends)

    def _compress(self, values: list[Any]) -> list[Any]:
        """One zstd frame each, in one call: each call gives up the GIL and waits to get it back."""
        if not len(values[0]):
            return [self._compressor.compress(b"")] * len(values)
        frames = self._compressor.multi_compress_to_buffer(values)
        return [frames[index].tobytes() for index in range(len(values))]

    def _layouts_of(self, columns: dict[Key, fmt.Column], present: Mapping[Key, Array]) -> Any:
        """Each row's layout: the number of the set of columns that it has."""
        always = [column.column for key, column in columns.items() if key not in present]
        if not present:
            return self._layout(always)
        # Each mask splits the rows further. Counting the patterns is far quicker than sorting them.
        pattern_of, patterns = np.zeros(1, np.intp), [always]
        for key, mask in present.items():
            split = 2 * pattern_of + mask
            is_used = np.bincount(split) > 0
            pattern_of = (is_used.cumsum() - 1)[split]
            patterns = [
                patterns[each // 2] + [columns[key].column] * (each % 2)
                for each in is_used.nonzero()[0].tolist()
            ]
        return np.take([self._layout(each) for each in patterns], pattern_of)

    def _layout(self, columns: list[int]) -> int:
        signature = np.array(columns, np.uint16).tobytes()
        if signature not in self._layouts:
            self._declare({"layout": len(self._layouts), "columns": columns})
            self._layouts[signature] = len(self._layouts)
        return self._layouts[signature]

    def _declare(self, entry: dict[str, Any]) -> None:
        line = fmt.json_line(entry)
        if self.declared_bytes + len(line) > fmt.MAX_JSON_BYTES:
            raise InputError(
                f"The keys of this recording take over {fmt.MAX_JSON_BYTES:,} bytes to list. "
                "Shorten their names, or choose fewer with in_keys=."
            )
        self.declared_bytes += len(line)
        self._add(fmt.KEYS, line)

    def _column(self, table: str, key: Key, value: Array, is_video: bool) -> fmt.Column:
        if error := self.misfit(table, key, value):
            raise error
        column = self._columns.get((table, key))
        if column is None:
            dtype, shape = name_of(value.dtype), value.shape[1:]
            squeezed = table != "ends" and self._compresses(key)
            encoding = "json" if dtype == "object" else "zstd" if squeezed else "raw"
            video = self._video if table != "ends" else None
            if is_video or (video and video.is_video(key, shape, value.dtype)):
                encoding = "video"
            try:
                column = fmt.Column(
                    len(self._columns), table, key, dtype, shape, encoding, self.rows[table]
                )
            except ValueError as error:
                raise InputError(
                    f"Cannot record this: {error}. Choose keys with in_keys=."
                ) from None
            self._declare(dataclasses.asdict(column))
            self._columns[table, key] = column
            self._column_rows[column.column] = column.from_row
        return column

    def _add(self, name: str, piece: Array | bytes) -> None:
        if not isinstance(piece, bytes):
            if piece.nbytes < _JOIN_BELOW:
                piece = piece.tobytes()
            else:
                piece = _as_bytes(piece)
                self._borrowers.add(name)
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
            self._claim.release(remove=self._is_closed)

    @property
    def commit_bytes(self) -> int:
        """An upper bound on the size of a commit's line."""
        return 64 + 48 * len(self._written.keys() | self._pending.keys())

    def discard(self) -> None:
        """Forget what is not committed. Nothing may be appended afterwards."""
        self._pending.clear()
        self._labels.clear()
        self._borrowers.clear()

    def spill(self) -> None:
        """Write the large arrays, so that they may change. The many small files can wait."""
        if self._borrowers:
            # The header goes first, because it makes the folder.
            first = [fmt.HEADER] if fmt.HEADER in self._pending else []
            self._write_pending([*first, *self._borrowers])

    def _write_pending(self, names: list[str]) -> None:
        for name in names:
            pieces = self._pending.pop(name)
            self.pending_bytes -= sum(len(each) for each in pieces if not isinstance(each, int))
            self._write(name, pieces)
            if name == fmt.HEADER and self._is_live:
                self._claim = self._files.claim(self.name)
        self._borrowers.clear()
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
        self._log_size, self._is_closed = self._log_size + len(line), closed

    def _write(self, name: str, pieces: list[Any]) -> None:
        size, crc = self._written.get(name, (0, 0))
        run: list[Any] = []
        for piece in [*pieces, 0]:
            if not isinstance(piece, int):
                run.append(piece)
                continue
            if all(isinstance(each, bytes) for each in run):
                run = [b"".join(run)]
            if length := sum(map(len, run)):
                self._files.write(f"{self.name}/{name}", size, run, self._durable)
            for each in run:
                crc = crc32(each, crc)
            for start in range(0, piece, len(_ZEROS)):
                crc = crc32(memoryview(_ZEROS)[: piece - start], crc)
            size, run = size + length + piece, []
        if size:
            self._written[name] = (size, crc)


def _as_bytes(value: Array) -> Array:
    return np.ascontiguousarray(value).reshape(-1).view(np.uint8)
