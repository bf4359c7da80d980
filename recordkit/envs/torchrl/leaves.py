"""Turns tensordicts into the keys and values that the recorders take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    TensorDict,
    TensorDictBase,
    is_tensor_collection,
)
from tensordict.utils import is_non_tensor
from torch import Tensor

from recordkit._base.dtypes import Key
from recordkit.envs.torchrl.private import entries
from recordkit.errors import InputError
from recordkit.tape.maker import Call, Leaf
from recordkit.tape.source import Objects

_INTERNAL = frozenset(("_reset", "_step"))

Groups = dict[Key, dict[str, Any]]


def reset_call(output: TensorDictBase, groups: Groups) -> Call:
    """Flatten a reset. Each nested group that has batch axes of its own is added to ``groups``."""
    call = Call(arguments=(output,))
    _flatten(output, (), Leaf(0), output.batch_size, call, groups)
    return call


def step_call(inputs: TensorDictBase, output: TensorDictBase, groups: Groups) -> Call:
    """Flatten a step, with the env's ``output`` under ``"next"``. ``groups`` is as for a reset."""
    call = Call(arguments=(inputs, output))
    _flatten(inputs, (), Leaf(0), output.batch_size, call, groups)
    _flatten(output, ("next",), Leaf(1), output.batch_size, call, groups)
    return call


def _flatten(
    data: TensorDictBase,
    path: Key,
    leaf: Leaf | None,
    batch: Sequence[int],
    call: Call,
    groups: Groups,
) -> None:
    """Add the values to ``call``, with leaves only in plain tensordicts, as made steps need."""
    is_plain = type(data) is TensorDict
    leaf = leaf if is_plain else None
    if leaf is not None and not entries(data):
        call.empty.append(Leaf(leaf.root, (*leaf.path, entries)))
    for name, value in entries(data).items() if is_plain else _items(data, path, batch, groups):
        if name in _INTERNAL or (name == "next" and not path):
            continue
        key = (*path, name)
        place = None if leaf is None else Leaf(leaf.root, (*leaf.path, entries, name))
        if isinstance(value, Tensor):
            call.put(key, value, place)
        elif is_non_tensor(value):
            call.put(key, _objects(value, batch))
        elif is_tensor_collection(value):
            if len(value.batch_size) > len(batch):
                groups[key] = {"shape": list(value.batch_size[len(batch) :])}
            _flatten(value, key, place, batch, call, groups)


def _items(data: TensorDictBase, path: Key, batch: Sequence[int], groups: Groups) -> Any:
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
    common = [
        name for name, form in forms[0].items() if all(other.get(name) == form for other in forms)
    ]
    by_agent = [(str(index), member.exclude(*common)) for index, member in enumerate(members)]
    return [*((name, data.get(name)) for name in common), *by_agent]


def _form(value: Any) -> object:
    if isinstance(value, LazyStackedTensorDict):
        return [_form(member) for member in value.tensordicts]
    if isinstance(value, Tensor) or is_non_tensor(value):
        return value.shape
    return {name: _form(inner) for name, inner in value.items()}


def _objects(value: TensorDictBase, batch: Sequence[int]) -> Objects:
    if isinstance(value, NonTensorData):
        return Objects([value.data] * math.prod(batch))
    objects = [value.tolist()]
    for _ in batch:
        objects = [inner for outer in objects for inner in outer]
    return Objects(objects)
