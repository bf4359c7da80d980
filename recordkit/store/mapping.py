"""Reads a shard's files: by mapping them where that is safe, and else by copying rows."""

from __future__ import annotations

import ctypes
import dataclasses
import errno
import functools
import itertools
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array

# Linux allows a process 65,530 maps by default, so most are left to the rest of the program.
_MAX_PRIVATE_MAPS = 16_384
_private_maps: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()


@functools.cache
def _libc() -> ctypes.CDLL:
    libc, region = ctypes.CDLL(None, use_errno=True), (ctypes.c_void_p, ctypes.c_size_t)
    libc.mmap.argtypes = (*region, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes, libc.madvise.argtypes = region, (*region, ctypes.c_int)
    return libc


class _Pages:
    """Mapped bytes, for numpy to view. Before Python 3.13, an ``mmap`` keeps its file open."""

    def __init__(self, file: int, offset: int, size: int, is_private: bool, advice: int) -> None:
        access = mmap.PROT_READ | mmap.PROT_WRITE * is_private
        sharing = mmap.MAP_PRIVATE if is_private else mmap.MAP_SHARED
        address = _libc().mmap(None, size, access, sharing, file, offset)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        # Not at exit, when a daemon thread may still be reading.
        weakref.finalize(self, _libc().munmap, address, size).atexit = False
        _libc().madvise(address, size, advice)
        data = (address, not is_private)
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": data}


def _map(path: Path, offset: int, size: int, is_private: bool, scattered: bool = False) -> Array:
    with path.open("rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size < offset + size:
            raise ValueError(f"{path} is shorter than it was")
        if sys.platform == "win32":
            access = mmap.ACCESS_COPY if is_private else mmap.ACCESS_READ
            pages = mmap.mmap(file.fileno(), size, access=access, offset=offset)
            return np.frombuffer(pages, np.uint8)
        # One lane of a wide shard is a sliver of each row: read-ahead would fetch all the others.
        advice = mmap.MADV_RANDOM if scattered else mmap.MADV_NORMAL
        return np.asarray(_Pages(file.fileno(), offset, size, is_private, advice))


@functools.lru_cache(maxsize=1024)
def shared(path: Path, name: str, size: int, scattered: bool, identity: int) -> Array:
    """A file's first ``size`` bytes, read-only. ``identity`` keeps a replaced file's map apart."""
    return _map(path / name, 0, size, False, scattered) if size else np.frombuffer(b"", np.uint8)


def private(path: Path, start: int, stop: int) -> Array | None:
    """A copy-on-write view of a range, which nothing else sees; ``None`` if maps are scarce."""
    if start == stop or len(_private_maps) >= _MAX_PRIVATE_MAPS:
        return None
    offset = start - start % mmap.ALLOCATIONGRANULARITY
    try:
        pages = _map(path, offset, stop - offset, True)
    except OSError:  # The system won't promise memory for a range this large.
        return None
    _private_maps[id(pages)] = pages
    return pages[start - offset :]


# Rows that lie this close are fetched by one read, of at most about this size.
_GAP_BYTES, _READ_BYTES = 32 << 10, 16 << 20


@dataclasses.dataclass(frozen=True)
class UnmappedArray:
    """Stands in for a file's mapped array. Indexing it reads those rows, and gives a copy.

    ``lost`` makes the error for a file that has shrunk or gone.
    """

    path: Path
    dtype: np.dtype[Any]
    row_shape: tuple[int, ...]
    row_bytes: int
    length: int
    lost: Callable[[], Exception]
    field: str | None = None

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: str | int | slice | Array) -> Any:
        if isinstance(index, str):
            return dataclasses.replace(self, field=index)
        if not isinstance(index, slice):
            return self.take(np.asarray(index))[()]
        start, stop, step = index.indices(self.length)
        if step != 1 or (stop - start) * self.row_bytes > _READ_BYTES:
            return self.take(np.arange(start, stop, step))
        with self._opened() as file:
            return self._read(file, start, max(start, stop))

    def take(self, rows: Array, axis: int = 0) -> Array:
        if rows.size and not -self.length <= rows.min() <= rows.max() < self.length:
            raise IndexError(f"{self.path} has only {self.length:,} rows.")
        wanted = rows.reshape(-1) % max(self.length, 1)
        order = wanted.argsort()
        ordered = wanted[order]
        offsets = ordered * self.row_bytes
        is_apart = (np.diff(offsets) > _GAP_BYTES) | (np.diff(offsets // _READ_BYTES) > 0)
        edges = [0, *(is_apart.nonzero()[0] + 1).tolist(), len(ordered)] if rows.size else []
        dtype = self.dtype if self.field is None else self.dtype[self.field]
        values = np.empty((len(ordered), *self.row_shape), dtype)
        with self._opened() as file:
            for start, stop in itertools.pairwise(edges):
                near = ordered[start:stop]
                span = self._read(file, int(near[0]), int(near[-1]) + 1)
                values[order[start:stop]] = span[near - near[0]]
        return values.reshape((*rows.shape, *self.row_shape))

    @contextmanager
    def _opened(self) -> Iterator[int]:
        try:
            with self.path.open("rb", buffering=0) as file:
                yield file.fileno()
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                raise self.lost() from error
            raise

    def _read(self, file: int, start: int, stop: int) -> Array:
        size = (stop - start) * self.row_bytes
        if len(data := os.pread(file, size, start * self.row_bytes)) < size:
            raise self.lost()
        values = np.frombuffer(data, self.dtype).reshape(-1, *self.row_shape)
        return values if self.field is None else values[self.field]
