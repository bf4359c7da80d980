"""Reads datasets that are Python objects: dicts, lists, tensordicts and replay buffers."""

from __future__ import annotations

import math
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array, Key, as_key, key_name
from recordkit._base.values import as_array, is_instance, is_tensor
from recordkit.errors import InputError
from recordkit.formats import layouts
from recordkit.formats.dataset import ArrayRows, Dataset, ReadOptions, Rows, as_format_error
from recordkit.replay import trees
from recordkit.store.steps import masked

# Stands for a value that has no row for each step, so that it is left out and named in a warning.
_NO_ROWS = ArrayRows(np.zeros(()))


def _leaves(tree: object) -> dict[Key, Any]:
    leaves = trees.leaves(tree, has_nested_keys=True)
    return {key: value for key, value in leaves if value is not None}


def arrays_of(tree: object) -> dict[Key, Rows]:
    arrays: dict[Key, Rows] = {}
    for key, value in _leaves(tree).items():
        if is_tensor(value):
            arrays[key] = _TensorRows(key, value, value.shape[:1]) if value.ndim else _NO_ROWS
            continue
        if isinstance(value, list):
            value = [as_array(key_name(key), row) if is_tensor(row) else row for row in value]
        try:
            arrays[key] = ArrayRows(value if isinstance(value, np.ndarray) else np.asarray(value))
        except ValueError as error:
            if key[0] in layouts.ROLES:
                raise InputError(f"The rows of {key_name(key)!r} differ in shape.") from error
            arrays[key] = _NO_ROWS
    return arrays


class _TensorRows(Rows):
    """The rows of a tensor, whose first axes, those of ``batch``, are read as one.

    The last of those axes is time. It begins at ``first``, and wraps around.
    """

    def __init__(self, key: Key, tensor: Any, batch: Sequence[int], first: int = 0) -> None:
        self._name, self._tensor, self._batch = key_name(key), tensor, tuple(batch)
        self._first = first
        self.shape = (math.prod(batch), *tensor.shape[len(batch) :])
        self.dtype = as_array(self._name, tensor.new_zeros(1)).dtype

    def read(self, start: int, stop: int) -> Array:
        *envs, time = np.unravel_index(np.arange(start, min(stop, len(self))), self._batch)
        index = (*envs, (time + self._first) % self._batch[-1])
        return as_array(self._name, self._tensor[tuple(axis.tolist() for axis in index)])


def tensordict_arrays(data: Any, first: int = 0) -> dict[Key, Rows]:
    from tensordict import is_leaf_nontensor

    arrays: dict[Key, Rows] = {}
    for name, value in data.items(True, True, is_leaf=is_leaf_nontensor):
        key, batch = as_key(name), data.batch_size
        arrays[key] = _TensorRows(key, value, batch, first) if is_tensor(value) else _NO_ROWS
    return arrays


def _of_tensordict(data: Any, options: ReadOptions, first: int = 0) -> Dataset:
    if not (batch := tuple(data.batch_size)) or 0 in batch:
        return _of_list([], options)
    arrays = tensordict_arrays(data, first)
    return layouts.flat_dataset("tensordict", arrays, "The dataset", options, batch[-1])


def _columns(source: object) -> object:
    """A dict of arrays as it is, or a list of transitions turned into one."""
    if isinstance(source, Mapping):
        return source
    transitions = source if isinstance(source, Sequence) else ()
    if not (transitions and all(isinstance(step, Mapping) for step in transitions)):
        raise InputError("Each trajectory must be a dict of arrays, or a list of transition dicts.")
    steps = list(map(_leaves, transitions))
    keys = dict.fromkeys(key for step in steps for key in step)
    return {key: _column(key, [step.get(key) for step in steps]) for key in keys}


def _column(key: Key, values: list[object]) -> list[object] | Array:
    """One key of all transitions, masked where a transition lacks it."""
    present = np.array([value is not None for value in values])
    if present.all():
        return values
    seen = arrays_of({key: [value for value in values if value is not None]})[key]
    if not seen.shape:  # They differ in shape.
        return np.zeros(())
    whole = np.zeros((len(values), *seen.shape[1:]), seen.dtype)
    whole[present] = seen.read(0, len(seen))
    return masked(whole, present)


def _of_list(
    items: Sequence[object], options: ReadOptions, row_length: int | None = None
) -> Dataset:
    """Read a list of transitions, or a list of trajectories."""
    is_of_dicts = items and isinstance(items[0], Mapping)
    if is_of_dicts and layouts.is_transition(options.with_names(arrays_of(items[0]))):
        arrays = arrays_of(_columns(items))
        return layouts.flat_dataset("Python", arrays, "The dataset", options, row_length)
    named = [options.with_names(arrays_of(_columns(item))) for item in items]
    lengths = [layouts.steps_of(arrays, f"Trajectory {at}") for at, arrays in enumerate(named)]
    return Dataset("Python", lengths, lambda at: layouts.trajectory(named[at], f"trajectory {at}"))


def _of_replay_buffer(buffer: Any, options: ReadOptions) -> Dataset:
    """A storage has time as its first axis. Once it is full, its oldest step is at the cursor."""
    from tensordict import TensorDict, is_tensor_collection

    stored = buffer.storage[:] if len(buffer) else []
    first = getattr(buffer.writer, "_cursor", 0)
    if isinstance(stored, list):
        return _of_list(stored[first:] + stored[:first], options, len(stored))
    if isinstance(stored, dict):
        stored = TensorDict(stored).auto_batch_size_(buffer.storage.ndim)
    if not is_tensor_collection(stored):
        raise InputError("The replay buffer's values have no names. Store tensordicts or dicts.")
    if stored.ndim > buffer.storage.ndim:  # Each entry is a whole rollout.
        return _of_tensordict(stored, options)
    return _of_tensordict(stored.permute(*range(1, stored.ndim), 0), options, first)


def read_object(source: object, options: ReadOptions) -> Dataset:
    if is_instance(source, "torchrl.data", "ReplayBuffer"):
        return _of_replay_buffer(source, options)
    if is_instance(source, "tensordict", "TensorDictBase"):
        return _of_tensordict(source, options)
    if isinstance(source, Mapping):
        return layouts.flat_dataset("Python", arrays_of(source), "The dataset", options)
    if not isinstance(source, Sequence):
        raise InputError(f"Cannot read a dataset from a {type(source).__name__}.")
    return _of_list(source, options)


def read_pickle(path: Path, options: ReadOptions) -> Dataset:
    if not options.allow_pickle:
        raise InputError(
            f"{path} is a pickle, and loading one runs code. If you trust it, pass "
            "--allow-pickle (allow_pickle=True)."
        )
    problem = f"{path} is cut short, or is no pickle"
    with as_format_error(problem, pickle.UnpicklingError, EOFError), path.open("rb") as stream:
        source = pickle.load(stream)
    return read_object(source, options)
