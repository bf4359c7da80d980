"""Feeds a recorder from finished batches instead of from an env."""

from __future__ import annotations

import functools
from typing import Any

from tensordict import LazyStackedTensorDict, TensorDictBase
from tensordict.utils import is_non_tensor

from recordkit._base.dtypes import Key
from recordkit.envs.torchrl.leaves import TensorDictLeaves
from recordkit.errors import InputError
from recordkit.sinks.episodes.recorder import EpisodeRecorder
from recordkit.tape.source import Objects, Source, flag_keys
from recordkit.tape.tape import Tape


def add_batch(recorder: EpisodeRecorder, batch: Any) -> None:
    if not getattr(batch, "batch_size", None) or "next" not in batch.keys():  # noqa: SIM118
        raise InputError(
            "Expected a tensordict of transitions, with a 'next' entry and time as its last "
            "batch axis, as a collector or env.rollout() gives."
        )
    if not batch.batch_size.numel():
        return
    groups: dict[Key, dict[str, Any]] = {}
    shape, length = tuple(batch.batch_size[:-1]), batch.batch_size[-1]
    # The steps of a lazy stack may differ in their keys and shapes, so they go one at a time.
    is_lazy = _has_lazy_stack(batch)
    if is_lazy:
        blocks = [_with_time_axis(_leaves(step, groups), len(shape)) for step in batch.unbind(-1)]
    else:
        blocks = [_leaves(batch, groups)]
    _bind(recorder, shape, list(blocks[0]))
    recorder.source.groups.update(groups)
    for start, leaves in enumerate(blocks):
        for_trigger = functools.partial(_step_at, batch, start)
        recorder.add(leaves, 1 if is_lazy else length, not start, for_trigger)


def _has_lazy_stack(data: Any) -> bool:
    if isinstance(data, LazyStackedTensorDict):
        return not is_non_tensor(data)
    return isinstance(data, TensorDictBase) and any(map(_has_lazy_stack, data.values()))


def _with_time_axis(leaves: dict[Key, Any], axis: int) -> dict[Key, Any]:
    return {
        key: value if type(value) is Objects else value.unsqueeze(axis)
        for key, value in leaves.items()
    }


def _step_at(batch: Any, start: int, row: int) -> Any:
    return batch[..., start + row]


def _leaves(batch: Any, groups: dict[Key, dict[str, Any]]) -> dict[Key, Any]:
    return dict(zip(*TensorDictLeaves(groups).of_step(batch, batch.get("next")), strict=True))


def _bind(recorder: EpisodeRecorder, shape: tuple[int, ...], step: list[Key]) -> None:
    if recorder.is_bound and recorder.source.batch == shape:
        return
    outputs = [key[1:] for key in step if key[0] == "next"]
    actions = tuple(key for key in step if key[0] != "next" and "action" in (key[0], key[-1]))
    keys = flag_keys(outputs, [key for key in outputs if key[-1] == "reward"])
    if not keys["done_keys"]:
        raise InputError("The batch needs ('next', 'done'), which says where its episodes end.")
    recorder.bind(
        Source(shape, action_keys=actions, is_rollouts=True, may_be_padded=True, **keys), Tape()
    )
