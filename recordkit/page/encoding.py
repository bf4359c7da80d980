"""How values travel to the page: as JSON, or as the bytes of typed arrays."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array, Key, is_float, key_name
from recordkit.errors import InputError
from recordkit.reading.episode import Episode

_ALIGNMENT = 8


def as_json(value: object) -> str:
    """Compact JSON of nested values and arrays. JSON has no NaN or infinity, so those are text."""
    return json.dumps(_plain(value), separators=(",", ":"))


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and np.isfinite(value).all():
        return value.tolist()
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def array_type(dtype: np.dtype[Any]) -> str:
    """The narrowest of the page's types of array that holds such values."""
    if dtype.name in ("uint8", "int64", "uint64"):
        return dtype.name
    if dtype.name == "bool":
        return "uint8"
    return "float32" if dtype.itemsize <= (4 if is_float(dtype) else 2) else "float64"


def flat_values(episode: Episode, key: Key, rows: slice) -> Array:
    """A key as ``[steps, entries]``, masked where a step lacks it. Complex numbers give moduli."""
    values = episode.read(key, rows)
    values = values.reshape(len(values), math.prod(values.shape[1:]))
    magnitudes: Array = abs(values) if values.dtype.kind == "c" else values
    return magnitudes


def rectangle(episode: Episode, key: Key, rows: range, entries: range) -> Iterator[bytes]:
    """Some entries of some steps, then a byte for each step that says whether it has the key.

    Zeros follow up to a multiple of 8 bytes, so that another rectangle can come next.
    """
    if episode.schema[key].dtype.hasobject:
        raise InputError(f"{key_name(key)!r} is no table of numbers. Ask for it as text.")
    dtype, size = np.dtype(array_type(episode.schema[key].dtype)), episode.pieces()[0].stop
    for start in range(rows.start, rows.stop, size):
        values = flat_values(episode, key, slice(start, min(start + size, rows.stop)))
        yield np.ma.getdata(values)[:, entries.start : entries.stop].astype(dtype).tobytes()
    yield episode.present(key)[rows.start : rows.stop].tobytes()
    yield bytes(-len(rows) * (len(entries) * dtype.itemsize + 1) % _ALIGNMENT)


def texts(episode: Episode, key: Key, rows: range) -> list[str | None]:
    """Each step's value as text, or None if it has none: for keys not of numbers of one shape."""
    values = np.ma.getdata(episode.read(key, slice(rows.start, rows.stop)))
    present = episode.present(key)[rows.start : rows.stop]
    return [str(value) if is_set else None for value, is_set in zip(values, present, strict=True)]
