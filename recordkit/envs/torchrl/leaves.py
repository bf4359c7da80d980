"""Turns tensordicts into the keys and values that the recorders take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensordict import LazyStackedTensorDict, NonTensorData, TensorDict, is_tensor_collection
from tensordict.utils import is_non_tensor
from torch import Tensor

from recordkit._base.dtypes import Key
from recordkit.envs.torchrl.private import entries
from recordkit.errors import InputError
from recordkit.tape.source import Keys, Objects, Row

_INTERNAL = frozenset(("_reset", "_step"))
_ONLY_TENSORS = {Tensor}


class TensorDictLeaves:
    """A splitter of tensordicts into keys and values.

    It adds each nested group that has batch axes of its own to ``groups``.
    """

    def __init__(self, groups: dict[Key, dict[str, Any]]) -> None:
        self._groups = groups
        # The names in the latest flat step and reset, and their keys.
        self._step: tuple[Any, Keys] = (None, ())
        self._reset: tuple[Any, Keys] = (None, ())

    def of_reset(self, output: Any) -> Row:
        is_flat = (
            type(output) is TensorDict and {*map(type, entries(output).values())} == _ONLY_TENSORS
        )
        if is_flat and [*entries(output)] == self._reset[0]:
            return self._reset[1], [*entries(output).values()]
        leaves: dict[Key, Any] = {}
        _flatten(output, (), output.batch_size, leaves, self._groups)
        if is_flat and len(leaves) == len(entries(output)):
            self._reset = ([*entries(output)], tuple(leaves))
        return tuple(leaves), [*leaves.values()]

    def of_step(self, given: Any, output: Any) -> Row:
        """The env's ``output`` goes under ``"next"``."""
        names = None
        if type(given) is TensorDict and type(output) is TensorDict:
            inputs, outputs = entries(given), entries(output)
            values = [*inputs.values(), *outputs.values()]
            if {*map(type, values)} == _ONLY_TENSORS:
                names = [*inputs, None, *outputs]
                if names == self._step[0]:
                    return self._step[1], values
        leaves: dict[Key, Any] = {}
        _flatten(given, (), output.batch_size, leaves, self._groups)
        _flatten(output, ("next",), output.batch_size, leaves, self._groups)
        if names is not None and len(leaves) == len(names) - 1:
            self._step = (names, tuple(leaves))
        return tuple(leaves), [*leaves.values()]


def _flatten(
    data: Any,
    path: Key,
    batch: Sequence[int],
    leaves: dict[Key, Any],
    groups: dict[Key, dict[str, Any]],
) -> None:
    is_plain = type(data) is TensorDict
    for name, value in entries(data).items() if is_plain else _items(data, path, batch, groups):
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


def _objects(value: Any, batch: Sequence[int]) -> Objects:
    if isinstance(value, NonTensorData):
        return Objects([value.data] * math.prod(batch))
    objects = [value.tolist()]
    for _ in batch:
        objects = [inner for outer in objects for inner in outer]
    return Objects(objects)
