"""Casts stored values to the dtypes that the env declared, where the cast only rounds them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array, Key, is_float, key_name, standard, without_next
from recordkit.errors import InputError
from recordkit.reading.blocks import Block, Schema, block_steps
from recordkit.reading.meanings import declared_dtype
from recordkit.store.forms import fits_exactly
from recordkit.store.index import StepIndex
from recordkit.store.shard import Shard


def declared_dtypes(
    shards: Sequence[Shard],
    get_index: Callable[[], StepIndex],
    schema: Schema,
    keys: Collection[Key],
    is_lazy: bool = False,
) -> dict[Key, np.dtype[Any]]:
    """Return the declared dtype of each key that should be cast to it for training.

    A key and its counterpart under "next" are cast together or not at all. With ``is_lazy``, floats
    are assumed to fit float32 without being read, and ``rounded`` raises later if one does not.
    """
    pairs: dict[Key, list[Key]] = {}
    for key in keys:
        pairs.setdefault(without_next(key), []).append(key)
    casts: dict[Key, np.dtype[Any]] = {}
    for pair in pairs.values():
        dtype = _agreed_dtype(shards, pair[0])
        if dtype is None or any(schema[key].encoding == "json" for key in pair):
            continue
        differing = [key for key in pair if schema[key].dtype != dtype]
        unsure = [
            key for key in differing if not _fits_without_reading(schema[key].dtype, dtype, is_lazy)
        ]
        arrays = (array for key in unsure for array in _arrays(get_index(), schema, key))
        if all(_only_rounds(array, dtype) for array in arrays):
            casts |= dict.fromkeys(differing, dtype)
    return casts


def _agreed_dtype(shards: Sequence[Shard], key: Key) -> np.dtype[Any] | None:
    """The dtype that all shards declare for a key. One that declares none must store that."""
    declared = {shard: declared_dtype(key, shard.header) for shard in shards if key in shard.schema}
    if all(dtype is None for dtype in declared.values()):
        return None
    dtypes = {
        shard.schema[key].dtype if dtype is None else dtype for shard, dtype in declared.items()
    }
    return dtypes.pop() if len(dtypes) == 1 else None


def _fits_without_reading(stored: np.dtype[Any], declared: np.dtype[Any], is_lazy: bool) -> bool:
    """Whether the two dtypes alone show that the cast is allowed."""
    if stored.kind != "f" or declared.kind != "f":
        return False
    return declared.itemsize >= (4 if is_lazy else stored.itemsize)


def _arrays(index: StepIndex, schema: Schema, key: Key) -> Iterator[Array]:
    """Yield all of a key's values, a block at a time. A missing value is 0."""
    for positions in index.slices(block_steps(index.places, schema, [key])):
        values = np.ma.getdata(Block(index, schema, positions, lambda: index)[key])
        if schema[key].varies:
            yield from (value for value in values if isinstance(value, np.ndarray))
        else:
            yield values


def _only_rounds(values: Array, dtype: np.dtype[Any]) -> bool:
    if values.dtype.kind == "c" and dtype.kind != "c":
        return False
    if not (is_float(values.dtype) and is_float(dtype)):
        return dtype.kind != "c" and fits_exactly(values.astype(standard(values.dtype)), dtype)
    with np.errstate(all="ignore"):
        return not _has_overflowed(values, values.astype(dtype))


def _has_overflowed(values: Array, cast: Array) -> bool:
    is_finite = np.isfinite(np.ma.getdata(cast))
    return not is_finite.all() and bool((np.isfinite(np.ma.getdata(values)) & ~is_finite).any())


def rounded(key: Key, values: Array, dtype: np.dtype[Any]) -> Array:
    """Cast a key's values, and raise rather than turn a finite number into an infinite one."""
    if values.dtype.hasobject:
        entries = np.ma.getdata(values)
        cast = (rounded(key, v, dtype) if isinstance(v, np.ndarray) else v for v in entries)
        return np.fromiter(cast, object, len(entries))
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
    if _has_overflowed(values, result):
        raise InputError(
            f"{key_name(key)!r} has a value that is too large for {dtype.name}. Leave out the key "
            "with keys=, or its episode with where(). to_replay_buffer() keeps the stored dtype."
        )
    return result
