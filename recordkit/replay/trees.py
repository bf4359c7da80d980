"""Takes nested observations and states apart, and fills them with stored values."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from recordkit._base.arrays import Value
from recordkit._base.dtypes import Array, Key, standard
from recordkit._base.values import as_array, is_tensor


def _branches(value: object) -> list[tuple[object, object]] | None:
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, tuple) else None


def leaves(
    value: object, path: Key = (), has_nested_keys: bool = False
) -> Iterator[tuple[Key, Any]]:
    """The values within dicts and tuples, each with its path.

    With ``has_nested_keys``, a dict's key that is a tuple is a path itself, as in a tensordict.
    """
    if (branches := _branches(value)) is None:
        yield path, value
        return
    for name, inner in branches:
        parts = name if has_nested_keys and isinstance(name, tuple) else (str(name),)
        yield from leaves(inner, path + parts, has_nested_keys)


def filled(template: Any, value_at: Callable[[Key], Array | None], path: Key = ()) -> Any:
    """A copy of ``template`` whose leaves are those of ``value_at``, repeated for each sub-env."""
    if (branches := _branches(template)) is None:
        return template if (stored := value_at(path)) is None else _like(template, np.array(stored))
    inner = {name: filled(branch, value_at, (*path, str(name))) for name, branch in branches}
    if isinstance(template, tuple):
        return getattr(template, "_make", tuple)(inner.values())
    result = copy.copy(template)
    result.update(inner)
    return result


def _like(template: Any, stored: Array) -> Any:
    if type(template) in (bool, int, float):
        return type(template)(stored.item())
    shape = tuple(np.shape(template))
    values = stored.reshape(shape) if stored.size == np.prod(shape) else stored
    values = np.array(np.broadcast_to(values, shape))
    if is_tensor(template):
        return new_tensor(template, values)
    return values.astype(getattr(template, "dtype", values.dtype))[()]


def on_host(value: object) -> Array:
    """Any value as an array. A tensor of bfloat16 or float8 becomes float32."""
    return as_array("A tensor", value) if is_tensor(value) else np.asarray(value)


def new_tensor(template: Value, values: Array) -> Value:
    """A tensor with the dtype and device of ``template``. Torch takes no array of bfloat16."""
    return template.new_tensor(values.astype(standard(values.dtype), copy=False))
