"""Feeds a recorder from finished batches instead of from an env."""

from __future__ import annotations

import functools

import numpy as np
from tensordict import LazyStackedTensorDict, TensorDictBase
from tensordict.utils import is_non_tensor

from recordkit._base.dtypes import Key
from recordkit.envs.torchrl.leaves import Groups, step_call
from recordkit.errors import InputError
from recordkit.reading.meanings import is_named_action, is_named_reward
from recordkit.tape.context import EnvContext
from recordkit.tape.recorder import Recorder
from recordkit.tape.source import Objects, Row, Source, name_flags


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
