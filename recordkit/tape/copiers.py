"""The parts of a copy plan: for each key, a function that checks a value and copies it.

A copier raises if the value is not of the form that its column was made for.
"""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from recordkit._base.arrays import Value, as_numpy
from recordkit._base.dtypes import Array

Copier = Callable[[int, Any], None]

# numpy lets go of the GIL to copy more elements than this. That hands it to the worker, and the env
# then waits far longer to get it back than the copy takes. Memoryviews and _memmove keep it.
_NUMPY_KEEPS_GIL = 500
_memmove = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)


class MisfitError(Exception):
    """The signal that a row has a key which the chunk lacks, or a value of another form."""


class SomeLanes:
    """A value on the host, of which only ``lanes`` are copied. The rest of its row is stale."""

    __slots__ = ("lanes", "value")

    def __init__(self, value: Value, lanes: Array) -> None:
        self.value, self.lanes = value, lanes


def host_copier(column: Array, tensor_dtype: str | None, casts: bool) -> Copier:
    """For tensors of ``tensor_dtype``, or else numpy values.

    With ``casts`` it also takes values of any dtype that the column's own holds without loss.
    """
    if tensor_dtype is not None:
        return _tensor_copier(column, tensor_dtype)
    if casts and column.ndim == 1:
        return _number_copier(column)
    shape, dtype = column.shape[1:], column.dtype
    is_large = column[:1].size > _NUMPY_KEEPS_GIL and dtype.kind in "biuf"
    target, size = column.data.cast("B") if is_large else memoryview(b""), column[:1].nbytes

    def copy_small(row: int, value: Any) -> None:
        if value.shape != shape or not (value.dtype == dtype or (casts and dtype >= value.dtype)):
            raise MisfitError
        column[row] = value

    def copy(row: int, value: Any) -> None:
        if type(value) is SomeLanes:
            _copy_lanes(column, row, value)
        elif value.shape != shape or not (value.dtype == dtype or (casts and dtype >= value.dtype)):
            raise MisfitError
        elif is_large and value.dtype == dtype and value.flags.c_contiguous:
            target[row * size : row * size + size] = value.data.cast("B")
        else:
            column[row, ...] = value  # A bare index would store a 0-d array of objects as one.

    return copy if column[:1].size > _NUMPY_KEEPS_GIL or dtype.hasobject else copy_small


def _number_copier(column: Array) -> Copier:
    """For one number at a time, of Python's or numpy's. A column of floats is float64."""
    if column.dtype.kind not in "iu":
        return functools.partial(operator.setitem, column)
    whole, limits = operator.index, np.iinfo(column.dtype)
    low, high = int(limits.min), int(limits.max)

    def copy(row: int, value: Any) -> None:
        if not low <= whole(value) <= high:  # It raises for a float, which numpy would truncate.
            raise MisfitError
        column[row] = value

    return copy


def _tensor_copier(column: Array, dtype_name: str) -> Copier:
    import torch

    shape, dtype = column.shape[1:], getattr(torch, dtype_name)
    start, size = column.ctypes.data, column[:1].nbytes
    is_complex = dtype.is_complex

    def copy(row: int, value: Any) -> None:
        if type(value) is SomeLanes:
            _copy_lanes(column, row, value)
        elif value.shape != shape or value.dtype is not dtype or not value.is_cpu:
            raise MisfitError
        # Conjugation and negation may be lazy, and then the bytes are not the values.
        elif value.is_contiguous() and not (is_complex or value.is_neg()) and row < len(column):
            _memmove(start + row * size, value.data_ptr(), size)
        else:
            column[row] = as_numpy(value)  # Not copy_(): torch's pool queues behind the encoder.

    return copy


def _copy_lanes(column: Array, row: int, some: SomeLanes) -> None:
    value = as_numpy(some.value)
    if value.shape != column.shape[1:] or value.dtype != column.dtype:
        raise MisfitError
    column[row, some.lanes] = value[some.lanes]
