"""Turns tensordicts into a recorder's rows: those of one reset or step, or of a whole batch."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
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
from recordkit.reading.meanings import is_named_action, is_named_reward
from recordkit.tape.context import EnvContext
from recordkit.tape.maker import Call, Leaf
from recordkit.tape.recorder import Recorder
from recordkit.tape.source import Objects, Row, Source, name_flags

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


# Finished batches, which come from no env.


def add_batch(recorder: Recorder, batch: TensorDictBase) -> None:
    if not getattr(batch, "batch_size", None) or "next" not in batch.keys():  # noqa: SIM118
        raise InputError(
            "Expected a tensordict of transitions, with a 'next' entry and time as its last "
            "batch axis, as a collector or env.rollout() gives."
        )
    if not batch.batch_size.numel():
        return
    groups: Groups = {}
    shape, length = tuple(batch.batch_size[:-1]), batch.batch_size[-1]
    # The steps of a lazy stack may differ in their keys and shapes, so they go one at a time.
    is_lazy = _has_lazy_stack(batch)
    if is_lazy:
        blocks = [_block(step, shape, None, groups) for step in batch.unbind(-1)]
    else:
        blocks = [_block(batch, shape, length, groups)]
    _bind(recorder, shape, list(blocks[0]))
    recorder.source.groups.update(groups)
    for start, block in enumerate(blocks):
        for_trigger = functools.partial(_step_at, batch, start)
        recorder.add(block, 1 if is_lazy else length, not start, for_trigger)


def _has_lazy_stack(data: object) -> bool:
    if isinstance(data, LazyStackedTensorDict):
        return not is_non_tensor(data)
    return isinstance(data, TensorDictBase) and any(map(_has_lazy_stack, data.values()))


def _step_at(batch: TensorDictBase, start: int, row: int) -> TensorDictBase:
    return batch[..., start + row]


def _block(data: TensorDictBase, shape: tuple[int, ...], length: int | None, groups: Groups) -> Row:
    """Return the values with time as their first axis. With no ``length``, ``data`` is one step."""
    block = {}
    for key, value in step_call(data, data.get("next"), groups).row.items():
        if type(value) is Objects:
            objects = np.fromiter(value, object, len(value)).reshape(*shape, length or 1)
            block[key] = np.moveaxis(objects, -1, 0)
        else:
            block[key] = value[None] if length is None else value.movedim(len(shape), 0)
    return block


def _bind(recorder: Recorder, shape: tuple[int, ...], step: list[Key]) -> None:
    if recorder.is_bound and recorder.source.batch == shape:
        return
    outputs = [key[1:] for key in step if key[0] == "next"]
    actions = tuple(filter(is_named_action, step))
    keys = name_flags(outputs, [key[1:] for key in step if is_named_reward(key)])
    if not keys["done_keys"]:
        raise InputError("The batch needs ('next', 'done'), which says where its episodes end.")
    source = Source(shape, action_keys=actions, is_rollouts=True, is_torchrl_rollouts=True, **keys)
    source.observation_keys = source.input_keys = frozenset(key for key in outputs if key in step)
    recorder.bind(source, EnvContext())
