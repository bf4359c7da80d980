"""Turns arguments and options into JSON, from which they come back unchanged, and never as code.

A value is *plain* if it consists of numbers, text, None, numeric arrays, lists, tuples and dicts.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from recordkit.store.privacy import cleaned_arguments

_MAX_ENTRIES = 10_000
_MAX_DEPTH = 16
_NUMBERS = "biuf"


class NotPlainError(ValueError):
    """A value that a recording could not hold. The error's text names the kind of value."""


def encode(value: object) -> Any:
    """The value as JSON data. Of a part that is not plain, or too large, only the type is named."""
    room = _MAX_ENTRIES

    def encoded(value: Any, depth: int) -> object:
        nonlocal room
        has_length = isinstance(value, str | list | tuple | dict)
        room -= len(value) if has_length else value.size if isinstance(value, np.ndarray) else 0
        if room < 0 or depth > _MAX_DEPTH:
            return {"other": f"large {type(value).__name__}"}
        kind = "array" if isinstance(value, np.ndarray) else "number"
        if isinstance(value, float | np.floating | np.ndarray) and _is_not_finite(value):
            words = np.asarray(value).astype(str).tolist()  # JSON has no NaN or infinity.
            return {kind: words, "dtype": np.asarray(value).dtype.name}
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in _NUMBERS:
            return {kind: value.tolist(), "dtype": value.dtype.name}
        is_number_type = isinstance(value, type) and issubclass(value, np.number)
        if is_number_type or isinstance(value, np.dtype):
            return {"dtype": np.dtype(value).name}
        if type(value) in (list, tuple):
            items = [encoded(item, depth + 1) for item in value]
            return items if isinstance(value, list) else {"tuple": items}
        if type(value) is dict and all(isinstance(name, str) for name in value):
            return {"dict": {name: encoded(item, depth + 1) for name, item in value.items()}}
        return {"other": type(value).__name__}

    return encoded(value, 0)


def _is_not_finite(value: Any) -> bool:
    return np.asarray(value).dtype.kind == "f" and not np.isfinite(value).all()


def encode_arguments(arguments: object) -> object:
    """Encode arguments as ``encode`` does, but withhold any that has a password or key in it."""
    return cleaned_arguments(encode(arguments))


def decode(value: object) -> Any:
    """The value that was encoded. Raises ``NotPlainError`` if any part of it was left out."""
    try:
        return _decoded(value)
    except NotPlainError:
        raise
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise NotPlainError("malformed value") from error


def is_plain(encoded: object) -> bool:
    try:
        decode(encoded)
    except NotPlainError:
        return False
    return True


def _decoded(value: object) -> Any:
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "tuple" in value:
        return tuple(_decoded(value["tuple"]))
    if "dict" in value:
        return {name: _decoded(item) for name, item in value["dict"].items()}
    if "dtype" in value and (dtype := np.dtype(str(value["dtype"]))).kind in _NUMBERS:
        if "array" in value:
            return np.array(value["array"], dtype)
        return dtype.type(value["number"]) if "number" in value else dtype.type
    raise NotPlainError(str(value.get("other", "value of no known kind"))[:100])
