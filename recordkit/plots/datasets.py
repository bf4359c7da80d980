"""Draws a seeded sample of transitions from any kind of offline dataset, without loading it all."""

from __future__ import annotations

import math
import os
import pickle
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._util.dtypes import FLAGS, Array, Key, as_key, key_name
from recordkit._util.values import as_array, is_instance
from recordkit.errors import FormatError, InputError, require
from recordkit.reading.episode import Episode
from recordkit.reading.folders import find_recordings
from recordkit.reading.recording import open_recording

_SPELLINGS = {
    "states": ("observation", "observations", "obs", "state", "states", "pixels", "images"),
    "actions": ("action", "actions", "act", "acts"),
    "rewards": ("reward", "rewards", "rew", "rews"),
}
_NOT_STATES = (*FLAGS, "step_count", "is_init", "episode_reward")
_PICTURE_SIDE = 32


@dataclass(frozen=True)
class Sample:
    states: Array
    actions: Array
    rewards: Array
    total: int


@dataclass(frozen=True)
class _Part:
    """Some transitions: a trajectory, or a whole flat dataset. ``read`` takes sorted indices."""

    keys: Sequence[Key]
    read: Callable[[Key, Array], Any]


def sample(source: Any, count: int, seed: int, allow_pickle: bool) -> Sample:
    with ExitStack() as stack:
        lengths, part_at = _open(source, allow_pickle, stack)
        ends = np.cumsum(lengths, dtype=np.int64)
        total = int(ends[-1]) if len(ends) else 0
        if not total:
            raise InputError("The dataset has no transitions.")
        chosen = np.sort(
            np.random.default_rng(seed).choice(total, min(count, total), replace=False)
        )
        owners = np.searchsorted(ends, chosen, "right")
        found: dict[str, list[Array]] = {role: [] for role in _SPELLINGS}
        for owner in np.unique(owners).tolist():
            part, indices = part_at(owner), chosen[owners == owner] - (ends[owner] - lengths[owner])
            for role, pieces in found.items():
                values = [_rows(key, part.read(key, indices)) for key in _keys_for(role, part.keys)]
                pieces.append(np.concatenate(values, 1))
    try:
        states, actions, rewards = (np.concatenate(pieces) for pieces in found.values())
    except ValueError as error:
        raise InputError(f"The trajectories differ in shape: {error}") from error
    return Sample(states, actions, rewards.sum(1), total)


def _rows(key: Key, values: Any) -> Array:
    array = as_array(key_name(key), values)
    # Pictures are thinned at once, which is what keeps the sample small.
    if array.ndim > 2:
        array = array[
            (
                slice(None),
                *(slice(None, None, math.ceil(n / _PICTURE_SIDE)) for n in array.shape[1:]),
            )
        ]
    return array.reshape(len(array), -1).astype(np.float32)


def _keys_for(role: str, keys: Sequence[Key]) -> list[Key]:
    now = [key for key in keys if key[0] != "next"]
    for pool in (now, [key for key in keys if key[0] == "next"] if role == "rewards" else []):
        for name in _SPELLINGS[role]:
            if found := [
                key for key in pool if name in key and not key[0].startswith(("info", "next_"))
            ]:
                return found
    # In TorchRL's layout, the state is whatever the env returns again under "next".
    if role == "states" and (
        found := [k for k in now if ("next", *k) in keys and k[-1] not in _NOT_STATES]
    ):
        return found
    raise InputError(
        f"The dataset has no {role}: looked for {', '.join(_SPELLINGS[role])} among "
        f"{', '.join(map(key_name, keys[:40]))}."
    )


Opened = tuple[Sequence[int] | Array, Callable[[int], _Part]]


def _open(source: Any, allow_pickle: bool, stack: ExitStack) -> Opened:
    if isinstance(source, str | os.PathLike):
        return _open_path(Path(source), allow_pickle, stack)
    if is_instance(source, "minari", "MinariDataset"):
        indices = list(source.episode_indices)
        lengths = [each["total_steps"] for each in source.storage.get_episode_metadata(indices)]
        return lengths, lambda index: _tree(vars(source[index]))
    if is_instance(source, "torchrl.data", "ReplayBuffer"):
        source = source.storage[:] if len(source) else []
    if is_instance(source, "tensordict", "TensorDictBase"):
        shape, keys = tuple(source.batch_size), [as_key(key) for key in source.keys(True, True)]
        return [math.prod(shape) * bool(shape)], lambda _: _Part(
            keys,
            lambda key, at: source.get(key)[
                tuple(each.tolist() for each in np.unravel_index(at, shape))
            ],
        )
    if isinstance(source, Episode | Mapping):
        source = [source]
    if not isinstance(source, Sequence):
        raise InputError(f"Cannot read a dataset from a {type(source).__name__}.")
    if len(source) and isinstance(source[0], Episode):
        lengths = (
            source.summary()["length"] if hasattr(source, "summary") else [e.length for e in source]
        )
        return lengths, lambda index: _episode(source[index])
    trees = [_trajectory(each) for each in source]
    if trees and np.ndim(_leaf(trees[0], "rewards")) == 0:  # Single transitions, not trajectories.
        trees = [_trajectory(source)]
    return [len(_leaf(tree, "rewards")) for tree in trees], lambda index: _tree(trees[index])


def _open_path(path: Path, allow_pickle: bool, stack: ExitStack) -> Opened:
    if not path.exists():
        raise FileNotFoundError(f"There is no dataset at {path}.")
    suffix = path.suffix.lower()
    if (path / "data" / "metadata.json").is_file():
        source = require("minari", "minari").MinariDataset(path / "data")
    elif (path / "meta.json").is_file():
        source = require("tensordict", "all").TensorDict.load_memmap(path)
    elif path.is_dir():
        source = open_recording(found[0] if len(found := find_recordings(path)) == 1 else path)
    elif suffix in (".h5", ".hdf5"):
        file = stack.enter_context(require("h5py", "plots").File(path, "r"))
        root = file["data"] if isinstance(file.get("data"), Mapping) else file
        is_flat = any(name in root for name in _SPELLINGS["rewards"]) or not len(root)
        source = (
            root
            if is_flat
            else [each for each in root.values() if isinstance(each, Mapping)] or root
        )
    elif suffix == ".npz":
        if not zipfile.is_zipfile(path):
            raise FormatError(f"{path} is not an .npz file.")
        archive = stack.enter_context(zipfile.ZipFile(path))
        source = {
            tuple(name[:-4].split("/")): _Zipped(archive, name) for name in archive.namelist()
        }
    elif suffix in (".pkl", ".pickle"):
        if not allow_pickle:
            raise InputError(
                f"{path} is a pickle, and loading one runs code. If you trust it, pass "
                "--allow-pickle (allow_pickle=True)."
            )
        with path.open("rb") as stream:
            source = pickle.load(stream)
    else:
        raise InputError(
            f"Cannot read {path}. Datasets are folders, .h5, .hdf5, .npz or .pkl files."
        )
    return _open(source, allow_pickle, stack)


def _episode(episode: Episode) -> _Part:
    def read(key: Key, indices: Array) -> Array:
        stored = indices * episode.stored_steps // episode.length  # The same, unless it is thinned.
        return np.stack([np.ma.filled(episode.read(key, at), 0) for at in stored.tolist()])

    return _Part(list(episode.schema), read)


def _leaves(tree: Any, path: Key = ()) -> Iterator[tuple[Key, Any]]:
    items: Iterable[Any] = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    for name, value in items:
        key = path + (name if isinstance(name, tuple) else (str(name),))
        if isinstance(value, Mapping | tuple):
            yield from _leaves(value, key)
        elif value is not None:
            yield key, value


def _trajectory(given: Any) -> Any:
    """A dict of arrays as it is, or a list of transitions turned into one."""
    if isinstance(given, Mapping):
        return given
    if not (
        isinstance(given, Sequence) and given and all(isinstance(each, Mapping) for each in given)
    ):
        raise InputError("Each trajectory must be a dict of arrays, or a list of transition dicts.")
    steps = [dict(_leaves(step)) for step in given]
    return {key: [step.get(key) for step in steps] for key in steps[0]}


def _leaf(tree: Any, role: str) -> Any:
    leaves = dict(_leaves(tree))
    return leaves[_keys_for(role, list(leaves))[0]]


def _tree(tree: Any) -> _Part:
    leaves = dict(_leaves(tree))

    def read(key: Key, indices: Array) -> Any:
        values = leaves[key]
        if len(values) <= indices[-1]:
            raise InputError(
                f"{key_name(key)!r} has {len(values)} rows, fewer than there are rewards."
            )
        return [values[at] for at in indices] if isinstance(values, list) else values[indices]

    return _Part(list(leaves), read)


class _Zipped:
    """An array in an .npz file, from which rows are read without loading the rest."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self._archive, self._name = archive, name
        with archive.open(name) as file:
            is_first = np.lib.format.read_magic(file) == (1, 0)
            header = (
                np.lib.format.read_array_header_1_0
                if is_first
                else np.lib.format.read_array_header_2_0
            )
            self.shape, self._is_fortran, self._dtype = header(file)
            self._start = file.tell()
        self.ndim = len(self.shape)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, indices: Array) -> Array:
        if self._dtype.hasobject:
            raise InputError(f"{self._name} holds Python objects. Save it as a numeric array.")
        size = math.prod(self.shape[1:]) * self._dtype.itemsize
        with self._archive.open(self._name) as file:
            if self._is_fortran:
                return np.asarray(np.lib.format.read_array(file)[indices])
            rows = bytearray()
            for index in indices.tolist():
                file.seek(self._start + index * size)
                rows += file.read(size)
        return np.frombuffer(rows, self._dtype).reshape(len(indices), *self.shape[1:])
