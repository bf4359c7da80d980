"""Takes nested observations and states apart, and fills them with stored values."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from recordkit._util.dtypes import Array, Key
from recordkit._util.values import is_tensor


def _branches(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, tuple) else None


def leaves(value: Any, path: Key = ()) -> Iterator[tuple[Key, Any]]:
    """The values within dicts and tuples, each with its path."""
    if (branches := _branches(value)) is None:
        yield path, value
        return
    for name, inner in branches:
        yield from leaves(inner, (*path, str(name)))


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
        return model.new_tensor(whole)
    return whole.astype(getattr(model, "dtype", whole.dtype))[()]


def on_host(value: Any) -> Array:
    return np.asarray(value.detach().cpu() if is_tensor(value) else value)
