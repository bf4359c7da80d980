"""A chunk: room for a fixed number of rows of every key, in one buffer per device."""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from recordkit._util.dtypes import Array, Key, numpy_dtype
from recordkit.capture.tensors import dtype_name
from recordkit.capture.transfer import Arrival, Transfer

_ALIGNMENT = 64
# Columns below this size cross to the host together, whole. Larger ones go alone, as far as used.
_SMALL_COLUMN = 1 << 20


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass
class Block:
    """Consecutive rows with the same keys, on the host. Each value is ``[rows, ...]``."""

    notes: list[Any]
    values: dict[Key, Array]


class Chunk:
    """Each key fills its own column, so a row takes room only in the keys that it has."""

    def __init__(
        self, specs: Mapping[Key, Spec], capacity: int, transfers: Mapping[torch.device, Transfer]
    ) -> None:
        self.specs = specs
        self.nbytes = 0
        self._capacity = capacity
        self.rows: list[tuple[tuple[Key, ...], Any]] = []
        self._transfers = transfers
        self._buffers: dict[torch.device, tuple[torch.Tensor, torch.Tensor]] = {}
        self._extents: dict[Key, slice] = {}
        self._columns: dict[Key, torch.Tensor] = {}
        self._mirrors: dict[Key, Array] = {}
        self._slots: dict[Key, tuple[torch.Tensor, ...]] = {}
        self._arrivals: list[Arrival] = []
        self.free_slots: dict[Key, Iterator[torch.Tensor]] = {}
        # Ordinary tensors, even under inference_mode: they outlive it.
        with torch.inference_mode(False):
            for device in {spec.device for spec in specs.values()}:
                self._allocate(device, capacity)

    def _allocate(self, device: torch.device, capacity: int) -> None:
        keys = [key for key, spec in self.specs.items() if spec.device == device]
        end = 0
        for key in sorted(keys, key=lambda key: self.specs[key].nbytes):
            start = end + -end % _ALIGNMENT
            end = start + self.specs[key].nbytes * capacity
            self._extents[key] = slice(start, end)
        buffer, mirror = self._buffers[device] = self._transfers[device].allocate(end)
        self.nbytes += end
        for key in keys:
            spec, extent = self.specs[key], self._extents[key]
            shape = (capacity, *spec.shape)
            self._columns[key] = buffer[extent].view(spec.dtype).view(shape)
            host = mirror.numpy()[extent]
            self._mirrors[key] = host.view(numpy_dtype(dtype_name(spec.dtype))).reshape(shape)

    @staticmethod
    def size(specs: Mapping[Key, Spec], capacity: int) -> int:
        """An upper bound on ``nbytes``."""
        return sum(spec.nbytes * capacity + _ALIGNMENT for spec in specs.values())

    def rewind(self) -> None:
        """Point each key at the slot after those that ``rows`` holds."""
        if not self._slots:
            with torch.inference_mode(False):
                self._slots = {key: column.unbind() for key, column in self._columns.items()}
        used = self._used()
        self.free_slots = {key: iter(slots[used[key] :]) for key, slots in self._slots.items()}

    def is_full(self) -> bool:
        """Resets and steps mostly fill different columns, so there may be more rows than slots."""
        has_free = all(map(operator.length_hint, self.free_slots.values()))
        return not has_free or len(self.rows) >= 2 * self._capacity

    def _used(self) -> Counter[Key]:
        used: Counter[Key] = Counter()
        for keys, count in Counter([keys for keys, _ in self.rows]).items():
            used.update(dict.fromkeys(keys, count))
        return used

    def send(self) -> None:
        """Start the copy to the host."""
        used = self._used()
        self._arrivals = []
        for device, (buffer, mirror) in self._buffers.items():
            parts, small_end = [], 0
            for key, count in used.items():
                spec, extent = self.specs[key], self._extents[key]
                if spec.device != device:
                    continue
                if extent.stop - extent.start < _SMALL_COLUMN:
                    small_end = max(small_end, extent.stop)
                else:
                    parts.append(slice(extent.start, extent.start + count * spec.nbytes))
            parts += [slice(0, small_end)] if small_end else []
            self._arrivals.append(self._transfers[device].start(buffer, mirror, parts))

    def receive(self) -> list[Block]:
        """Wait for the copy. The blocks are views, valid until the chunk is used again."""
        for arrived in self._arrivals:
            arrived()
        blocks = []
        used = dict.fromkeys(self.specs, 0)
        for keys, rows in itertools.groupby(self.rows, key=lambda row: row[0]):
            notes = [note for _, note in rows]
            values: dict[Key, np.ndarray[Any, Any]] = {}
            for key in keys:
                start = used[key]
                used[key] = stop = start + len(notes)
                values[key] = self._mirrors[key][start:stop]
            blocks.append(Block(notes, values))
        return blocks
