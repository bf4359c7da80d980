"""Reads datasets that are Python objects: dicts, lists, tensordicts and replay buffers."""

from __future__ import annotations

import math
import pickle
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._util.dtypes import Array, Key, as_key, key_name
from recordkit._util.values import as_array, is_instance, is_tensor
from recordkit.errors import FormatError, InputError
from recordkit.formats import layouts
from recordkit.formats.dataset import ArrayRows, Dataset, Rows


def leaves(tree: Any, path: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        key = path + (name if isinstance(name, tuple) else (str(name),))
        if isinstance(value, Mapping | tuple):
            yield from leaves(value, key)
        elif value is not None:
            yield key, value


def arrays_of(tree: Any) -> dict[Key, Rows]:
    found: dict[Key, Rows] = {}
    for key, value in leaves(tree):
        if is_tensor(value):
            found[key] = _TensorRows(key, value, value.shape[:1]) if value.ndim else _NO_ROWS
            continue
        if isinstance(value, list):
            value = [as_array(key_name(key), it) if is_tensor(it) else it for it in value]
        try:
            found[key] = ArrayRows(value if isinstance(value, np.ndarray) else np.asarray(value))
        except ValueError as error:
            if layouts.has_role(key[0]):
                raise InputError(f"The rows of {key_name(key)!r} differ in shape.") from error
            found[key] = _NO_ROWS  # So that it is left out, and named.
    return found


_NO_ROWS = ArrayRows(np.zeros(()))


class _TensorRows(Rows):
    """A tensor, with its first axes, those of ``batch``, read as one."""

    def __init__(self, key: Key, tensor: Any, batch: Sequence[int]) -> None:
        self._name, self._tensor, self._batch = key_name(key), tensor, tuple(batch)
        self.shape = (math.prod(batch), *tensor.shape[len(batch) :])
        self.dtype = as_array(self._name, tensor.new_zeros(1)).dtype

    def read(self, start: int, stop: int) -> Array:
        index = np.unravel_index(np.arange(start, min(stop, len(self))), self._batch)
        return as_array(self._name, self._tensor[tuple(each.tolist() for each in index)])


def _of_tensordict(data: Any) -> Dataset:
    batch = tuple(data.batch_size)
    if not batch or 0 in batch:
        return of_list([])
    found = ((as_key(key), value) for key, value in data.items(True, True))
    arrays = {key: _TensorRows(key, value, batch) for key, value in found if is_tensor(value)}
    return layouts.flat_dataset("tensordict", arrays, "The dataset", batch[-1])


def _columns(given: Any) -> Mapping[Any, Any]:
    """A dict of arrays as it is, or a list of transitions turned into one."""
    if isinstance(given, Mapping):
        return given
    if not (isinstance(given, Sequence) and given and all(isinstance(it, Mapping) for it in given)):
        raise InputError("Each trajectory must be a dict of arrays, or a list of transition dicts.")
    steps = [dict(leaves(step)) for step in given]
    return {key: [step.get(key) for step in steps] for key in steps[0]}


def of_list(given: Sequence[Any]) -> Dataset:
    if given and isinstance(given[0], Mapping) and layouts.is_transition(arrays_of(given[0])):
        return layouts.flat_dataset("Python", arrays_of(_columns(given)), "The dataset")
    trees = [arrays_of(_columns(each)) for each in given]
    lengths = [layouts.steps_of(tree, f"Trajectory {at}") for at, tree in enumerate(trees)]
    return Dataset("Python", lengths, lambda at: layouts.trajectory(trees[at], f"trajectory {at}"))


def read_object(source: Any) -> Dataset:
    if is_instance(source, "torchrl.data", "ReplayBuffer"):
        source = source.storage[:] if len(source) else []
    if is_instance(source, "tensordict", "TensorDictBase"):
        return _of_tensordict(source)
    if isinstance(source, Mapping):
        return layouts.flat_dataset("Python", arrays_of(source), "The dataset")
    if not isinstance(source, Sequence):
        raise InputError(f"Cannot read a dataset from a {type(source).__name__}.")
    return of_list(source)


def unpickled(path: Path, allow_pickle: bool) -> Any:
    if not allow_pickle:
        raise InputError(
            f"{path} is a pickle, and loading one runs code. If you trust it, pass "
            "--allow-pickle (allow_pickle=True)."
        )
    try:
        with path.open("rb") as stream:
            return pickle.load(stream)
    except (pickle.UnpicklingError, EOFError) as error:
        raise FormatError(f"{path} is cut short, or is no pickle: {error}.") from error
