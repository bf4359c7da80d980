"""A chunk: room for a fixed number of steps and resets, with a column for each key."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from recordkit._base.arrays import Form, Value, as_numpy
from recordkit._base.dtypes import Array, Key
from recordkit.tape.columns import Columns
from recordkit.tape.copiers import Copier, MisfitError, host_copier

_ALIGNMENT = 64
# Columns below this size cross to the host together, whole. Larger ones go alone, as far as used.
_SMALL_COLUMN = 1 << 20
# What a Python object is taken to cost, since its size is not known in advance.
_OBJECT_BYTES, _SHARED_OBJECT_BYTES = 4096, 32


class Field(NamedTuple):
    """The kind of value that a column is made for.

    With ``casts``, it takes numpy values of narrower dtypes too.
    """

    form: Form
    is_tensor: bool
    casts: bool = False
    # Whether most rows have the very objects that the row before had.
    is_shared: bool = False

    @property
    def nbytes(self) -> int:
        dtype = self.form.numpy_dtype
        object_bytes = _SHARED_OBJECT_BYTES if self.is_shared else _OBJECT_BYTES
        return math.prod(self.form.shape) * (object_bytes if dtype.hasobject else dtype.itemsize)


@dataclass
class Rows:
    """The filled part of a table, on the host. It is valid until its chunk is used again."""

    columns: Columns
    # The rows' infos, transposed: for each of their items, its value in every row.
    row_infos: list[tuple[Any, ...]]

    def __len__(self) -> int:
        return len(self.row_infos[0]) if self.row_infos else 0


class Table:
    """The steps of a chunk, or its resets: a column for each key, and a tuple for each row.

    That tuple, the row's info, holds the recorder's own numbers, such as the time of a step. A row
    exists once its info is appended, so a write that is interrupted leaves nothing behind.
    """

    def __init__(self, fields: Mapping[Key, Field], capacity: int, transfers: Mapping[Any, Any]):
        self.capacity = capacity
        self.row_infos: list[tuple[Any, ...]] = []
        self._fields = fields
        self._host: dict[Key, Array] = {}
        self._on_device: dict[Key, Value] = {}
        self._copiers: dict[Key, Copier] = {}
        self._extents: dict[Key, slice] = {}
        self._buffers: dict[Any, tuple[Value, Value]] = {}
        self._arrivals: list[Any] = []
        # The latest row's keys, and its copy plan: their copiers.
        self._planned: Sequence[Key] | None = None
        self._plan: list[Copier] = []
        # For each row at which the keys changed, whether each field is among them.
        self._present_from: dict[int, bytes] = {}
        for key, field in fields.items():
            if field.form.device is None:
                # numpy's zeros take no memory until they are written to.
                self._host[key] = np.zeros((capacity, *field.form.shape), field.form.numpy_dtype)
                tensor_dtype = field.form.dtype if field.is_tensor else None
                self._copiers[key] = host_copier(self._host[key], tensor_dtype, field.casts)
        for device in {field.form.device for field in fields.values()} - {None}:
            self._allocate(transfers[device])

    def _allocate(self, transfer: Any) -> None:
        import torch

        fields = {k: f for k, f in self._fields.items() if f.form.device == transfer.device}
        end = 0
        for key in sorted(fields, key=lambda key: fields[key].nbytes):
            start = end + -end % _ALIGNMENT
            end = start + fields[key].nbytes * self.capacity
            self._extents[key] = slice(start, end)
        # Ordinary tensors, even under inference_mode: they outlive it.
        with torch.inference_mode(False):
            try:
                buffer, mirror = self._buffers[transfer] = transfer.allocate(end)
            except torch.OutOfMemoryError as error:
                raise MemoryError(str(error)) from error
            for key, field in fields.items():
                form, extent = field.form, self._extents[key]
                shape = (self.capacity, *form.shape)
                self._on_device[key] = buffer[extent].view(getattr(torch, form.dtype)).view(shape)
                self._host[key] = mirror.numpy()[extent].view(form.numpy_dtype).reshape(shape)
                self._copiers[key] = transfer.copier(self._on_device[key])

    def write(self, keys: Sequence[Key], values: Sequence[Any], row_info: tuple[Any, ...]) -> bool:
        """Copy one row, and return whether the table is now full."""
        row = len(self.row_infos)
        if row == self.capacity:  # A Ctrl-C came before the chunk could be handed over.
            raise MisfitError
        try:
            if self._planned is not keys:
                self._plan_for(keys)
            if self._buffers:
                self._write_with_devices(self._plan, row, values)
            else:
                for copy, value in zip(self._plan, values):  # noqa: B905 - strict= is slower
                    copy(row, value)
        except Exception as error:
            raise MisfitError from error
        self.row_infos.append(row_info)
        return row + 1 == self.capacity

    def _plan_for(self, keys: Sequence[Key]) -> None:
        self._planned = None
        self._plan = [self._copiers[key] for key in keys]
        self._present_from[len(self.row_infos)] = bytes(map(set(keys).__contains__, self._fields))
        self._planned = keys

    def clear(self) -> None:
        self.row_infos, self._present_from, self._planned = [], {}, None

    def _write_with_devices(self, copiers: list[Copier], row: int, values: Sequence[Any]) -> None:
        for transfer in self._buffers:
            transfer.queued.clear()  # A row that failed halfway may have left some.
        for copy, value in zip(copiers, values, strict=True):
            copy(row, value)
        for transfer in self._buffers:
            transfer.write()

    def write_rows(self, values: Mapping[Key, Value], row_infos: Sequence[tuple[Any, ...]]) -> None:
        """Copy as many rows as there are infos. The caller has checked the forms and the room."""
        rows = slice(len(self.row_infos), len(self.row_infos) + len(row_infos))
        for transfer in self._buffers:
            transfer.queued.clear()
            for key, value in values.items():
                if self._fields[key].form.device == transfer.device:
                    transfer.queued[value.dtype].append(
                        (self._on_device[key][rows], value.detach())
                    )
            transfer.write()
        for key, value in values.items():
            if key not in self._on_device:
                self._host[key][rows] = as_numpy(value)
        self._plan_for(tuple(values))
        self.row_infos += row_infos

    def send(self) -> None:
        """Start the copy to the host."""
        arrivals = []
        for transfer, (buffer, mirror) in self._buffers.items() if self.row_infos else ():
            parts, small_end = [], 0
            for key, extent in self._extents.items():
                field = self._fields[key]
                if field.form.device != transfer.device:
                    continue
                if extent.stop - extent.start < _SMALL_COLUMN:
                    small_end = max(small_end, extent.stop)
                else:
                    parts.append(
                        slice(extent.start, extent.start + len(self.row_infos) * field.nbytes)
                    )
            if small_end:
                parts.append(slice(0, small_end))
            arrivals.append(transfer.start(buffer, mirror, parts))
        self._arrivals = arrivals

    def receive(self) -> Rows:
        """Wait for the copy to the host."""
        for arrived in self._arrivals:
            arrived()
        count, columns = len(self.row_infos), Columns()
        if not count:
            return Rows(columns, [])
        starts = [row for row in self._present_from if row < count]
        patterns = b"".join(self._present_from[row] for row in starts)
        masks = np.frombuffer(patterns, bool).reshape(len(starts), -1)
        always, lengths = np.asarray(masks.all(0)).tolist(), np.diff([*starts, count])
        for key, is_always, mask in zip(self._fields, always, masks.T, strict=True):
            if is_always:
                columns.values[key] = self._host[key][:count]
            else:
                columns.put(key, self._host[key][:count], mask.repeat(lengths))
        # Not zip(), whose iterator for each row would set off the garbage collector.
        items = map(operator.itemgetter, range(len(self.row_infos[0])))
        return Rows(columns, [tuple(map(item, self.row_infos)) for item in items])


class Chunk(NamedTuple):
    """Room for some steps and resets. Each has its own table, so the steps are one block."""

    steps: Table
    resets: Table


STEPS, RESETS = 0, 1
