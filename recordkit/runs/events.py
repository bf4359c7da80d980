"""TensorBoard's event files: records with checksums, and the scalars and histograms in them."""

from __future__ import annotations

import functools
import itertools
import math
import struct
import threading
from array import array
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.errors import require
from recordkit.runs.histogram import Histogram

_HEAD_BYTES, _TAIL_BYTES = 12, 4
_SESSION_START = 1
_reading_lock = threading.Lock()


def _checksum(data: bytes) -> bytes:
    # TensorBoard's own writer computes this in Python, at 6 MB/s, holding the GIL.
    crc = _crc32c()(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@functools.cache
def _crc32c() -> Any:
    return require("google_crc32c", "tensorboard").value


def event_class() -> Any:
    _crc32c()  # So that a missing package is reported now, and not at the first write.
    return require("tensorboard.compat.proto.event_pb2", "tensorboard").Event


@functools.lru_cache(maxsize=1024)
def _head(length: int) -> bytes:
    packed = struct.pack("<Q", length)
    return packed + _checksum(packed)


def as_record(body: bytes) -> bytes:
    return _head(len(body)) + body + _checksum(body)


def event_files(run: Path) -> list[Path]:
    """A run's event files, the oldest first."""
    return sorted(path for path in run.glob("*tfevents*") if path.is_file())


class EventFile:
    """One of TensorBoard's event files, as far as ``catch_up`` has read it.

    ``scalars`` has the steps, values and times of each name. A writer that resumes with
    ``purge_step`` abandons what was logged before from that step on, also in earlier files.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        # The lowest step from which a later file abandons this one's values.
        self.abandoned_from = math.inf
        self._start_over()

    def _start_over(self) -> None:
        self.scalars: dict[str, tuple[array[int], array[float], array[float]]]
        self.scalars = defaultdict(lambda: (array("q"), array("d"), array("d")))
        self._histograms: dict[str, list[tuple[int, Histogram]]] = defaultdict(list)
        self.purge_step = math.inf
        # The bytes that have been read.
        self.offset = 0
        self.is_damaged = False
        # Only a tensor's first event says which plugin it is for.
        self._plugins: dict[str, str] = {}

    def catch_up(self) -> EventFile:
        parse = event_class().FromString
        to_array = require("tensorboard.util.tensor_util", "tensorboard").make_ndarray
        for body in self._records():
            event = parse(body)
            if event.HasField("session_log") and event.session_log.status == _SESSION_START:
                self._purge(event.step)
            for value in event.summary.value:
                name, kind = value.tag, value.WhichOneof("value")
                if kind == "tensor" and value.metadata.plugin_data.plugin_name:
                    self._plugins[name] = value.metadata.plugin_data.plugin_name
                plugin = self._plugins.get(name) if kind == "tensor" else None
                if plugin == "histograms" and len(buckets := to_array(value.tensor)):
                    self._histograms[name].append((event.step, _tensor_histogram(buckets)))
                if kind == "histo" and value.histo.bucket:
                    self._histograms[name].append((event.step, _histogram(value.histo)))
                if kind == "simple_value":
                    number = value.simple_value
                elif plugin == "scalars":
                    number = float(to_array(value.tensor).item())
                else:
                    continue
                steps, values, times = self.scalars[name]
                steps.append(event.step)
                values.append(number)
                times.append(event.wall_time)
        return self

    def _purge(self, step: int) -> None:
        self.purge_step = min(self.purge_step, step)
        for name, (steps, values, times) in self.scalars.items():
            is_kept = [logged < step for logged in steps]
            self.scalars[name] = (
                array("q", itertools.compress(steps, is_kept)),
                array("d", itertools.compress(values, is_kept)),
                array("d", itertools.compress(times, is_kept)),
            )
        for pairs in self._histograms.values():
            pairs[:] = [pair for pair in pairs if pair[0] < step]

    @property
    def histograms(self) -> dict[str, list[tuple[int, Histogram]]]:
        """The step and histogram of each entry, by name."""
        with _reading_lock:
            return {
                name: [pair for pair in pairs if pair[0] < self.abandoned_from]
                for name, pairs in self._histograms.items()
            }

    def series(self, name: str) -> list[Array]:
        """A scalar's steps, values and times, as copies, since another thread may read on."""
        with _reading_lock:
            columns = [np.array(column) for column in self.scalars[name]]
            return [column[columns[0] < self.abandoned_from] for column in columns]

    @property
    def is_cut(self) -> bool:
        """Whether the last record is incomplete: it is being written, or its writer was killed."""
        return self.offset < self._size

    def _records(self) -> Iterator[bytes]:
        size = self._size = self.path.stat().st_size
        if size < self.offset:
            self._start_over()
        with self.path.open("rb") as file:
            file.seek(self.offset)
            while not self.is_damaged and len(head := file.read(_HEAD_BYTES)) == _HEAD_BYTES:
                (length,) = struct.unpack("<Q", head[:8])
                is_head_intact = head[8:] == _checksum(head[:8])
                if is_head_intact and self.offset + _HEAD_BYTES + length + _TAIL_BYTES > size:
                    return
                body = file.read(length) if is_head_intact else b""
                if is_head_intact and file.read(_TAIL_BYTES) == _checksum(body):
                    self.offset += _HEAD_BYTES + length + _TAIL_BYTES
                    yield body
                else:
                    self.is_damaged = True


def _histogram(summary: Any) -> Histogram:
    """Convert a ``HistogramProto``. Its last bucket reaches the largest float, so it is clipped."""
    edges = np.clip([summary.min, *summary.bucket_limit], summary.min, summary.max)
    return Histogram.from_counts(np.array(summary.bucket).round().astype(np.int64), edges)


def _tensor_histogram(buckets: Array) -> Histogram:
    """Convert TensorFlow 2's histogram, whose rows are a bucket's two edges and its count."""
    edges = np.append(buckets[0, 0], buckets[:, 1])
    return Histogram.from_counts(buckets[:, 2].round().astype(np.int64), edges)


@functools.lru_cache(maxsize=64)
def _cached_file(path: Path, inode: int) -> EventFile:
    return EventFile(path)


def read_events(run: Path) -> list[EventFile]:
    """Read a run's event files. They are cached, so following a live run reads each byte once."""
    with _reading_lock:
        files = [_cached_file(path, path.stat().st_ino).catch_up() for path in event_files(run)]
        purge_step = math.inf
        for file in reversed(files):
            file.abandoned_from, purge_step = purge_step, min(purge_step, file.purge_step)
        return files
