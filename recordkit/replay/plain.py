"""Arguments and options as JSON, from which they come back as they were, and never as code."""

from __future__ import annotations

from typing import Any

import numpy as np

from recordkit.store.privacy import cleaned_arguments

_MAX_ENTRIES = 10_000
_MAX_DEPTH = 16
_NUMBERS = "biuf"


class NotPlainError(ValueError):
    """A value that a recording could not hold. The error's text names the kind of value."""


def encode(value: Any) -> Any:
    """A value that is not plain data, or is too large, leaves only the name of its type."""
    room = _MAX_ENTRIES

    def encoded(value: Any, depth: int) -> Any:
        nonlocal room
        is_sized = isinstance(value, str | list | tuple | dict)
        room -= len(value) if is_sized else value.size if isinstance(value, np.ndarray) else 0
        if room < 0 or depth > _MAX_DEPTH:
            return {"other": f"large {type(value).__name__}"}
        if isinstance(value, float | np.floating | np.ndarray) and _is_not_finite(value):
            words = np.asarray(value).astype(str).tolist()  # JSON has no such numbers.
            kind = "array" if isinstance(value, np.ndarray) else "number"
            return {kind: words, "dtype": np.asarray(value).dtype.name}
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in _NUMBERS:
            kind = "array" if isinstance(value, np.ndarray) else "number"
            return {kind: value.tolist(), "dtype": value.dtype.name}
        if isinstance(value, np.dtype) or (
            isinstance(value, type) and issubclass(value, np.number)
        ):
            return {"dtype": np.dtype(value).name}
        if type(value) in (list, tuple):
            items = [encoded(each, depth + 1) for each in value]
            return items if isinstance(value, list) else {"tuple": items}
        if type(value) is dict and all(isinstance(name, str) for name in value):
            return {"dict": {name: encoded(each, depth + 1) for name, each in value.items()}}
        return {"other": type(value).__name__}

    return encoded(value, 0)


def _is_not_finite(value: Any) -> bool:
    return np.asarray(value).dtype.kind == "f" and not np.isfinite(value).all()


def encode_arguments(arguments: Any) -> Any:
    """The same, but an argument with a password or key in it is withheld."""
    return cleaned_arguments(encode(arguments))


def decode(value: Any) -> Any:
    try:
        return _decoded(value)
    except NotPlainError:
        raise
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise NotPlainError("malformed value") from error


def is_plain(encoded: Any) -> bool:
    try:
        decode(encoded)
    except NotPlainError:
        return False
    return True


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(each) for each in value]
    if not isinstance(value, dict):
        return value
    if "tuple" in value:
        return tuple(_decoded(value["tuple"]))
    if "dict" in value:
        return {name: _decoded(each) for name, each in value["dict"].items()}
    if "dtype" in value and (dtype := np.dtype(str(value["dtype"]))).kind in _NUMBERS:
        if "array" in value:
            return np.array(value["array"], dtype)
        return dtype.type(value["number"]) if "number" in value else dtype.type
    raise NotPlainError(str(value.get("other", "value of no known kind"))[:100])
