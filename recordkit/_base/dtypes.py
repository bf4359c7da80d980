"""Tensordict's keys and torch's dtypes, as tuples and arrays, without importing either."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

# Keys are paths into a nested tensordict, such as ("next", "agents", "reward").
Key = tuple[str, ...]
# A key as a user may write it: "action", "next/reward", or a tuple such as ("next", "reward").
KeySpelling = str | tuple["KeySpelling", ...]
Array = np.ndarray[Any, np.dtype[Any]]

FLAGS = ("done", "terminated", "truncated")
TRAJECTORY = ("collector", "traj_ids")
SUCCESS_KEYS = tuple(
    ("next", *group, name) for group in ((), ("info",)) for name in ("success", "is_success")
)

_PLAIN = {"bool", "float16", "float32", "float64", "complex64", "complex128"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_FLOAT8_KINDS = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_EXTENDED = {"bfloat16", *(f"float8_{kind}" for kind in _FLOAT8_KINDS)}
# numpy has nothing like these, so they are read as their bits.
_BITS = {"complex32": "<u4", "float4_e2m1fn_x2": "u1"}

DTYPE_NAMES = frozenset(_PLAIN | _EXTENDED | set(_BITS))


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """The little-endian numpy dtype for one of ``DTYPE_NAMES``, or for ``"object"``."""
    if name in _EXTENDED:
        import ml_dtypes

        extended: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return extended
    if name in _BITS:
        return np.dtype(_BITS[name], metadata={"name": name})
    return np.dtype(np.dtype(name).newbyteorder("<").str)


def name_of(dtype: np.dtype[Any]) -> str:
    """The inverse of ``numpy_dtype``."""
    return str(dtype.metadata.get("name", dtype.name) if dtype.metadata else dtype.name)


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "fc" or dtype.name in _EXTENDED


def as_key(key: object) -> Key:
    """Flatten a key in any of tensordict's spellings: ``"a"``, ``("a", ("b", "c"))``."""
    if isinstance(key, str):
        return (key,)
    if isinstance(key, tuple) and key:
        return tuple(part for inner in key for part in as_key(inner))
    raise TypeError(f"A key is a string or a tuple of strings, got {key!r}.")


def without_next(key: Key) -> Key:
    return key[1:] if key[0] == "next" else key


def key_name(key: Key) -> str:
    return "/".join(key)


def distinct(name: str, taken: set[str]) -> str:
    """Return ``name``, or ``name~2`` and so on if that is in ``taken``, and add it to ``taken``."""
    free, count = name, 1
    while free in taken:
        count += 1
        free = f"{name}~{count}"
    taken.add(free)
    return free


def key_names(keys: Iterable[Key]) -> dict[Key, str]:
    """A distinct name for each key. Beside the key ``"a/b"``, ``("a", "b")`` is ``a/b~2``."""
    names, taken = dict.fromkeys(keys, ""), set[str]()
    return names | {key: distinct(key_name(key), taken) for key in sorted(names, key=len)}


def as_keys(keys: Any, existing: Collection[Key] = ()) -> tuple[Key, ...]:
    """The keys that an option names: a list of them, or one by itself.

    A tuple is one nested key, unless ``existing`` shows that it lists several. Text with a ``/`` is
    a nested key too, if that is how it exists.
    """
    known = {prefix for key in existing for prefix in _prefixes(key)}
    if isinstance(keys, tuple) and keys and _lists_several(keys, known, existing):
        keys = list(keys)
    listed = [keys] if isinstance(keys, str | tuple) and keys else keys or ()
    by_name = {key_name(key): key for key in known}
    named = map(as_key, listed)
    return tuple(key if key in known else by_name.get(key_name(key), key) for key in named)


def _prefixes(key: Key) -> list[Key]:
    """The key and each group around it, with and without a leading "next"."""
    starts = (0, 1) if key[0] == "next" else (0,)
    return [key[start:stop] for start in starts for stop in range(start + 1, len(key) + 1)]


def _lists_several(keys: tuple[object, ...], known: set[Key], existing: Collection[Key]) -> bool:
    if keys[0] == "next" or as_key(keys) in known:
        return False
    first, *others = parts = [as_key(key) for key in keys]
    is_leaf = first in existing or ("next", *first) in existing
    if first in known and not is_leaf:
        return all(part in known for part in parts)
    return is_leaf or any(part in known for part in others)


def spelled(key: Key) -> str | Key:
    """A key as tensordict writes it."""
    return key[0] if len(key) == 1 else key


def matches(key: Key, patterns: Sequence[Key]) -> bool:
    """Whether a pattern names the key or a group around it, with or without the key's "next"."""
    spellings = (key, key[1:]) if key[0] == "next" else (key,)
    return any(path[: len(pattern)] == pattern for pattern in patterns for path in spellings)


def standard(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """float32 in place of bfloat16 and float8, which other programs cannot read."""
    return np.dtype(np.float32) if dtype.name.startswith(("bfloat", "float8")) else dtype


def blanked(values: Array) -> Array:
    """A plain copy of a masked array, with NaN for masked floats and else 0, as in TorchRL."""
    plain = np.array(np.ma.getdata(values))
    plain[np.ma.getmaskarray(values)] = np.nan if is_float(plain.dtype) else 0
    return plain


def ranked(values: Array) -> Array:
    """Values to sort by, in which NaN is lower than any number."""
    return np.where(np.isnan(values), -np.inf, values) if values.dtype.kind == "f" else values


def is_one_hot(values: Array) -> bool:
    """Whether ``[rows, ..., n]`` has a single 1 along its last axis, and else zeros."""
    is_wide = values.ndim > 1 and values.shape[-1] > 1
    return is_wide and bool(((values == 0) | (values == 1)).all() and (values.sum(-1) == 1).all())
