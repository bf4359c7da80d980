"""A chunk: room for a fixed number of steps and resets, with a column for each key."""

from __future__ import annotations

import bisect
import math
import operator
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from recordkit._base.arrays import Form, Value
from recordkit._base.dtypes import Array, Key
from recordkit.store.format import CHANGES, START
from recordkit.tape.columns import Columns
from recordkit.tape.source import Keys, Row

if TYPE_CHECKING:
    from recordkit.tape.transfer import Transfer

# numpy lets go of the GIL to copy more elements than this. That hands it to the worker, and the env
# then waits far longer to get it back than the copy takes. A memoryview keeps it.
NUMPY_KEEPS_GIL = 500
_ALIGNMENT = 64
# Columns below this size cross to the host together, whole. Larger ones go alone, as far as used.
_SMALL_COLUMN = 1 << 20
# If a reset's value has this many bytes, only the lanes that were reset are copied.
_WORTH_PICKING = 128 << 10
# What a Python object is taken to cost, since its size is not known in advance. A start or a note
# on a world costs less, because most of their cells share one of a few short texts.
_OBJECT_BYTES, _REPLAY_BYTES = 4096, 32

Forms = dict[Key, Form]


def value_bytes(key: Key, form: Form) -> int:
    """The room that one row of a key takes."""
    dtype = form.numpy_dtype
    object_bytes = _REPLAY_BYTES if key[-2:] in (START, CHANGES) else _OBJECT_BYTES
    return math.prod(form.shape) * (object_bytes if dtype.hasobject else dtype.itemsize)


def row_bytes(forms: Forms) -> int:
    return sum(value_bytes(key, form) for key, form in forms.items())


class Count(NamedTuple):
    """A step's number on the env's clock and in the run, and the frames that each step adds."""

    env_step: int = 0
    global_step: int = 0
    frames: int = 0

    def after(self, steps: int) -> Count:
        return Count(self.env_step + steps, self.global_step + steps * self.frames, self.frames)


class Rows(NamedTuple):
    """Some rows of a table, on the host. They are valid until their chunk is used again."""

    columns: Columns
    env_step: Array
    global_step: Array


class Table:
    """The steps of a chunk, or its resets: a column for each key.

    A row exists once ``rows`` counts it, so a write that is interrupted leaves nothing behind. Only
    the env's thread changes ``rows``, and the worker may read the rows below it at any time.

    Rows come in runs, which have the same keys and follow each other with no step between. So
    nothing but its values is written for a row.
    """

    def __init__(self, forms: Forms, capacity: int, transfers: Mapping[object, Transfer]) -> None:
        self.forms = forms
        self.capacity = capacity
        self.transfers = transfers
        # The columns that the env's thread writes, on the host or on a device.
        self.columns: dict[Key, Value] = {}
        self._host: dict[Key, Array] = {}
        self._extents: dict[Key, slice] = {}
        self._buffers: dict[Transfer, tuple[Value, Value]] = {}
        self.clear()
        for key, form in forms.items():
            if form.device is None:  # numpy's zeros take no memory until they are written to.
                zeros = np.zeros((capacity, *form.shape), form.numpy_dtype)
                self.columns[key] = self._host[key] = zeros
        for device in {form.device for form in forms.values()} - {None}:
            self._allocate(transfers[device])

    def _allocate(self, transfer: Transfer) -> None:
        import torch

        forms = {key: form for key, form in self.forms.items() if form.device == transfer.device}
        end = 0
        for size, key in sorted((value_bytes(key, form), key) for key, form in forms.items()):
            start = end + -end % _ALIGNMENT
            end = start + size * self.capacity
            self._extents[key] = slice(start, end)
        # Ordinary tensors, even under inference_mode: they outlive it.
        with torch.inference_mode(False):
            try:
                buffer, mirror = self._buffers[transfer] = transfer.allocate(end)
            except torch.OutOfMemoryError as error:
                raise MemoryError(str(error)) from error
            for key, form in forms.items():
                extent, shape = self._extents[key], (self.capacity, *form.shape)
                self.columns[key] = buffer[extent].view(getattr(torch, form.dtype)).view(shape)
                self._host[key] = mirror.numpy()[extent].view(form.numpy_dtype).reshape(shape)

    def clear(self) -> None:
        self.rows = 0
        # The keys of the latest run, and for each run its first row, keys and count.
        self.keys: Keys | None = None
        self._runs: list[tuple[int, Keys, Count]] = []

    def begin_run(self, keys: Keys, count: Count | None = None) -> None:
        """Say which keys the coming rows have and, for steps, the count of the first of them."""
        if self._runs:
            first_row, latest_keys, latest_count = self._runs[-1]
            is_next = count is None or latest_count.after(self.rows - first_row) == count
            if latest_keys == keys and is_next:
                self.keys = keys
                return
        self.keys = None
        self._runs.append((self.rows, keys, count or Count()))
        self.keys = keys

    def fits(self, row: Row) -> bool:
        """Whether each of the arrays, or tensors on a device, has a column of its form."""
        for key, value in row.items():
            column = self.columns.get(key)
            if column is None or value.shape != column.shape[1:] or value.dtype != column.dtype:
                return False
            if key in self._extents and value.device != column.device:
                return False
        return True

    def write(self, row: Row, lanes: Array | None = None) -> None:
        """Copy a row that ``fits``. With ``lanes``, only those lanes of large values are copied."""
        index, queued = self.rows, defaultdict(list)
        for key, value in row.items():
            column = self.columns[key]
            if key in self._extents:
                queued[self.forms[key].device].append((column[index], value))
            elif lanes is not None and key[0] and value.nbytes >= _WORTH_PICKING:
                column[index, lanes] = value[lanes]
            elif value.size > NUMPY_KEEPS_GIL and is_plain_memory(value):
                column[index].data.cast("B")[:] = value.data.cast("B")
            else:  # A bare index would store a 0-d array of objects as one object.
                column[index, ...] = value
        for device, copies in queued.items():
            self.transfers[device].write(copies)
        self.rows = index + 1

    def write_block(self, block: Row, length: int) -> None:
        """Copy values ``[length, ...]``. The caller has checked the forms and the room."""
        rows, queued = slice(self.rows, self.rows + length), defaultdict(list)
        for key, value in block.items():
            if key in self._extents:
                queued[self.forms[key].device].append((self.columns[key][rows], value))
            else:
                self.columns[key][rows] = value
        for device, copies in queued.items():
            self.transfers[device].write(copies)
        self.rows = rows.stop

    def read(self, start: int, stop: int) -> Rows:
        """On the worker: return the rows, after waiting for any on a device to reach the host."""
        if start == stop:
            return Rows(Columns(), np.zeros(0, np.int64), np.zeros(0, np.int64))
        self._bring_to_host(start, stop)
        first_row = operator.itemgetter(0)
        first = bisect.bisect_right(self._runs, start, key=first_row) - 1
        last = bisect.bisect_left(self._runs, stop, key=first_row)
        first_rows, keys_of_runs, counts = zip(*self._runs[first:last], strict=True)
        lengths = np.diff([start, *first_rows[1:], stop])
        offsets = np.arange(start, stop) - np.repeat(first_rows, lengths)
        env_step, global_step, frames = np.array(counts, np.int64).repeat(lengths, 0).T

        numbers = {keys: number for number, keys in enumerate(dict.fromkeys(keys_of_runs))}
        run_numbers, key_sets = [numbers[keys] for keys in keys_of_runs], list(map(set, numbers))
        columns = Columns()
        for key in self.forms:
            has_key = [key in keys for keys in key_sets]
            if all(has_key):
                columns.values[key] = self._host[key][start:stop]
            elif any(has_key):
                present = np.take(has_key, run_numbers).repeat(lengths)
                columns.put(key, self._host[key][start:stop], present)
        return Rows(columns, env_step + offsets, global_step + offsets * frames)

    def _bring_to_host(self, start: int, stop: int) -> None:
        arrivals = []
        for transfer, (buffer, mirror) in self._buffers.items():
            parts, small_end = [], 0
            for key, extent in self._extents.items():
                if self.forms[key].device != transfer.device:
                    continue
                if extent.stop - extent.start < _SMALL_COLUMN:
                    small_end = max(small_end, extent.stop)
                else:
                    size = value_bytes(key, self.forms[key])
                    parts.append(slice(extent.start + start * size, extent.start + stop * size))
            if small_end:
                parts.append(slice(0, small_end))
            arrivals.append(transfer.start(buffer, mirror, parts))
        for wait in arrivals:
            wait()


def is_plain_memory(array: Array) -> bool:
    """Whether a memoryview can copy the array as bytes."""
    return array.dtype.kind in "biuf" and array.dtype.isnative and array.flags.c_contiguous


class Chunk(NamedTuple):
    """Room for some steps and resets. Each has its own table, so the steps are one block."""

    steps: Table
    resets: Table


STEPS, RESETS = 0, 1  # The indices of a chunk's tables.
