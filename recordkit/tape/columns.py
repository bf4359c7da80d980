"""Rows of many keys on the host, where a key may be absent from some rows."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from recordkit._base.dtypes import Array, Key

# What picks rows out of a column, or cells by row and lane.
Index = int | slice | Array | tuple[int | Array, ...]


@dataclass
class Columns:
    """Rows of many keys, as an array ``[rows, ...]`` or ``[rows, lanes, ...]`` for each.

    ``present`` has a mask over those first axes for each key that is absent somewhere. What the
    array holds there means nothing.
    """

    values: dict[Key, Array] = field(default_factory=dict)
    present: dict[Key, Array] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        arrays = list(self.values.values())
        objects = [array for array in arrays if array.dtype.hasobject]
        object_bytes = sum(sum(map(sys.getsizeof, array.flat)) for array in objects)
        return object_bytes + sum(array.nbytes for array in arrays)

    def put(self, key: Key, value: Array, present: Array) -> None:
        """Set a key, or remove it if it is present nowhere."""
        self.values[key], self.present[key] = value, present
        if present.all():
            del self.present[key]
        elif not present.any():
            del self.values[key], self.present[key]

    def restrict(self, key: Key, mask: Array) -> None:
        """Mark a key as absent outside ``mask``."""
        self.put(key, self.values[key], mask & self.present.get(key, True))

    def has(self, key: Key, index: Index) -> bool:
        mask = self.present.get(key)
        return key in self.values and (mask is None or bool(mask[index].all()))

    def filled(self, key: Key) -> Array | None:
        """The key's values, with zeros where it is absent."""
        value = self.values.get(key)
        if value is not None and key in self.present:
            value = value.copy()
            value[~self.present[key]] = 0
        return value

    def only(self, wanted: Callable[[Key], object]) -> Columns:
        return Columns(
            {key: value for key, value in self.values.items() if wanted(key)},
            {key: mask for key, mask in self.present.items() if wanted(key)},
        )

    def map(self, change: Callable[[Array], Array]) -> Columns:
        """Index, reshape or copy the first axes of every key alike."""
        return Columns(
            {key: change(value) for key, value in self.values.items()},
            {key: change(mask) for key, mask in self.present.items()},
        )

    def take(self, index: Index) -> Columns:
        if isinstance(index, np.ndarray) and index.dtype.kind == "i":
            return self.map(lambda array: array.take(index, 0))  # Several times faster for rows.
        return self.map(lambda array: array[index])

    def copy(self) -> Columns:
        return self.map(np.array)

    @property
    def forms(self) -> dict[Key, tuple[tuple[int, ...], np.dtype]]:
        return {key: (value.shape[1:], value.dtype) for key, value in self.values.items()}


def join(parts: Sequence[Columns], lengths: Sequence[int], axes: int = 1) -> Columns:
    """Concatenate the parts' rows. The masks of what is present have ``axes`` axes."""
    joined = Columns()
    for key in {key: None for part in parts for key in part.values}:
        arrays = alike([part.values[key] for part in parts if key in part.values], axes)
        example, values, masks = arrays[0], [], []
        for part, length in zip(parts, lengths, strict=True):
            has_key = key in part.values
            shape = (length, *example.shape[1:])
            values.append(arrays.pop(0) if has_key else np.zeros(shape, example.dtype))
            masks.append(part.present.get(key, np.full(shape[:axes], has_key)))
        joined.put(key, np.concatenate(values), np.concatenate(masks))
    return joined


def alike(arrays: list[Array], axes: int) -> list[Array]:
    """The arrays with one dtype and shape past their first ``axes`` axes, and no value changed.

    If they differ, each becomes an array of objects, with an array of its own in each cell.
    """
    if len({(array.shape[axes:], array.dtype) for array in arrays}) == 1:
        return arrays
    return [_boxed(array, axes) for array in arrays]


def _boxed(array: Array, axes: int) -> Array:
    if array.dtype.hasobject:
        return array
    boxed = np.empty(array.shape[:axes], object)
    for cell in np.ndindex(boxed.shape):
        boxed[cell] = np.array(array[cell])
    return boxed
