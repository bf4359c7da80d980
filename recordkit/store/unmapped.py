"""Reads rows of a file that is not safe to map, since another machine may delete it."""

from __future__ import annotations

import dataclasses
import errno
import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array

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
