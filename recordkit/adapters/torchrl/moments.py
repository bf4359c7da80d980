"""Presents tensordicts to the recorders."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tensordict import LazyStackedTensorDict, NonTensorData, TensorDict, is_tensor_collection
from tensordict.utils import is_non_tensor
from torch import Tensor

from recordkit._util.dtypes import Key
from recordkit.errors import InputError

Renderer = Callable[[Sequence[int]], Any]
_INTERNAL = ("_reset", "_step")


class TensorDictMoment:
    """A reset's output, or a step's ``output`` together with the ``given`` tensordict."""

    __slots__ = ("_given", "_output", "_renderer", "continues", "is_autoreset")

    def __init__(self, given: Any, output: Any, renderer: Renderer | None = None) -> None:
        self._given, self._output, self._renderer = given, output, renderer
        self.continues, self.is_autoreset = True, False

    def get(self, key: Key) -> Any | None:
        data = self._output
        if self._given is not None:
            data, key = (data, key[1:]) if key[0] == "next" else (self._given, key)
        if len(key) == 1 and type(data) is TensorDict:
            value = data._tensordict.get(key[0])  # Several times faster than get().
        else:
            value = data.get(key, None) if key else None
        if value is None or isinstance(value, Tensor):
            return value
        return _objects(value, data.batch_size) if is_non_tensor(value) else None

    def leaves(self) -> dict[Key, Any]:
        found: dict[Key, Any] = {}
        self._walk(found, {})
        return found

    def groups(self) -> dict[Key, dict[str, Any]]:
        found: dict[Key, dict[str, Any]] = {}
        self._walk({}, found)
        return found

    def _walk(self, leaves: dict[Key, Any], groups: dict[Key, dict[str, Any]]) -> None:
        batch = self._output.batch_size
        if self._given is None:
            _flatten(self._output, (), batch, leaves, groups)
        else:
            _flatten(self._given, (), batch, leaves, groups)
            _flatten(self._output, ("next",), batch, leaves, groups)

    def tensordict(self) -> Any:
        return self._given.copy().set("next", self._output)

    def renderer(self) -> Renderer | None:
        return self._renderer


def _flatten(
    data: Any,
    path: Key,
    batch: Sequence[int],
    leaves: dict[Key, Any],
    groups: dict[Key, dict[str, Any]],
) -> None:
    is_plain = type(data) is TensorDict
    for name, value in data._tensordict.items() if is_plain else _items(data, path, batch, groups):
        if name in _INTERNAL or (name == "next" and not path):
            continue
        key = (*path, name)
        if isinstance(value, Tensor):
            leaves[key] = value
        elif is_non_tensor(value):
            leaves[key] = _objects(value, batch)
        elif is_tensor_collection(value):
            if len(value.batch_size) > len(batch):
                groups[key] = {"shape": list(value.batch_size[len(batch) :])}
            _flatten(value, key, batch, leaves, groups)


def _items(data: Any, path: Key, batch: Sequence[int], groups: dict[Key, dict[str, Any]]) -> Any:
    if not isinstance(data, LazyStackedTensorDict):
        return data.items()
    members = data.tensordicts
    forms = [{name: _form(value) for name, value in member.items()} for member in members]
    if all(form == forms[0] for form in forms):
        return data.items()
    if data.stack_dim != len(batch):
        raise InputError(
            "The sub-envs have different keys or shapes, so they cannot share a recording. "
            "Put a recorder inside each sub-env instead."
        )
    # What differs between agents is stored agent by agent, and stacked again on reading.
    groups[path] = {"stacked": len(members)}
    common = [name for name, form in forms[0].items() if all(f.get(name) == form for f in forms)]
    own = [(str(index), member.exclude(*common)) for index, member in enumerate(members)]
    return [*((name, data.get(name)) for name in common), *own]


def _form(value: Any) -> Any:
    if isinstance(value, LazyStackedTensorDict):
        return [_form(member) for member in value.tensordicts]
    if isinstance(value, Tensor) or is_non_tensor(value):
        return value.shape
    return {name: _form(inner) for name, inner in value.items()}


def _objects(value: Any, batch: Sequence[int]) -> list[Any]:
    """One Python object per sub-env."""
    if isinstance(value, NonTensorData):
        return [value.data] * math.prod(batch)
    objects = [value.tolist()]
    for _ in batch:
        objects = [inner for outer in objects for inner in outer]
    return objects
