"""Takes nested observations and states apart, and fills them with stored values."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array, Key, standard
from recordkit._base.values import as_array, is_tensor


def _branches(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, tuple) else None


def leaves(value: Any, path: Key = (), has_nested_keys: bool = False) -> Iterator[tuple[Key, Any]]:
    """The values within dicts and tuples, each with its path.

    With ``has_nested_keys``, a dict's key that is a tuple is a path itself, as in a tensordict.
    """
    if (branches := _branches(value)) is None:
        yield path, value
        return
    for name, inner in branches:
        parts = name if has_nested_keys and isinstance(name, tuple) else (str(name),)
        yield from leaves(inner, path + parts, has_nested_keys)


def filled(model: Any, find: Callable[[Key], Array | None], path: Key = ()) -> Any:
    """A value like ``model``, with what ``find`` gives for each path in every sub-env's place."""
    if (branches := _branches(model)) is None:
        return model if (stored := find(path)) is None else _like(model, np.array(stored))
    inner = {name: filled(each, find, (*path, str(name))) for name, each in branches}
    if isinstance(model, tuple):
        return getattr(model, "_make", tuple)(inner.values())
    result = copy.copy(model)
    result.update(inner)
    return result


def _like(model: Any, stored: Array) -> Any:
    if type(model) in (bool, int, float):
        return type(model)(stored.item())
    shape = tuple(np.shape(model))
    whole = stored.reshape(shape) if stored.size == np.prod(shape) else stored
    whole = np.array(np.broadcast_to(whole, shape))
    if is_tensor(model):
        return new_tensor(model, whole)
    return whole.astype(getattr(model, "dtype", whole.dtype))[()]


def on_host(value: Any) -> Array:
    """Any value as an array. A tensor of bfloat16 or float8 becomes float32."""
    return as_array("A tensor", value) if is_tensor(value) else np.asarray(value)


def new_tensor(model: Any, values: Array) -> Any:
    """A tensor with the dtype and device of ``model``. Torch takes no array of bfloat16."""
    return model.new_tensor(values.astype(standard(values.dtype), copy=False))
