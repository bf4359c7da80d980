"""Gives Gymnasium's observations, actions and info the keys that TorchRL would."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np

from recordkit._util.dtypes import Key
from recordkit._util.values import is_tensor
from recordkit.pipeline.rows import as_numbers
from recordkit.pipeline.source import Objects
from recordkit.recorders.video.options import PIXELS
from recordkit.video.layout import is_rgb

_IMMUTABLE = (np.generic, int, float)
# The names of a step's own values. An entry of the same name gets a prefix.
RESERVED = frozenset(("action", "reward", "done", "terminated", "truncated", "next"))


def is_image(space: Any) -> bool:
    return is_rgb(getattr(space, "shape", None) or (), getattr(space, "dtype", None))


class SpaceLeaves:
    """The leaves of a space. A Dict of observations goes to the root, and a picture is "pixels"."""

    def __init__(self, kind: str, space: Any, hidden: Key | None = None) -> None:
        root: Key = (kind,)
        if kind == "observation":
            root = () if isinstance(space, Mapping) else PIXELS if is_image(space) else root
        leaves = _walk(root, (), space)
        if not root:
            leaves = [(_apart(key, RESERVED, kind), path, leaf) for key, path, leaf in leaves]
        self.spaces = {key: leaf for key, _, leaf in leaves}
        self.keys = tuple(key for key in self.spaces if key != hidden)
        self._paths = [path for key, path, _ in leaves if key != hidden]
        self.is_one_value = self._paths == [()]
        dtypes = {key: getattr(leaf, "dtype", None) for key, leaf in self.spaces.items()}
        self.dtypes = {k: d for k, d in dtypes.items() if d is not None and d.kind in "biuf"}

    def split(self, value: Any) -> list[Any]:
        leaves = []
        for path in self._paths:
            leaf = value
            for name in path:
                leaf = leaf[name]
            leaves.append(leaf)
        return leaves


def _apart(key: Key, taken: Set[str], prefix: str) -> Key:
    return (f"{prefix}_{key[0]}", *key[1:]) if key[0] in taken else key


def _walk(key: Key, path: tuple[Any, ...], space: Any) -> list[tuple[Key, tuple[Any, ...], Any]]:
    if not isinstance(space, Mapping | Sequence):
        return [(key, path, space)]
    names = space.keys() if isinstance(space, Mapping) else range(len(space))
    return [leaf for name in names for leaf in _walk((*key, str(name)), (*path, name), space[name])]


def own_copy(value: Any) -> Any:
    """A value that the env can no longer change."""
    if type(value) is np.ndarray:
        return value.copy()
    if isinstance(value, _IMMUTABLE):
        return value
    return value.detach().clone() if is_tensor(value) else copy.deepcopy(value)


def info_leaves(
    info: Mapping[str, Any], names: Sequence[str], is_vector: bool, taken: Set[str]
) -> dict[Key, Any]:
    found = {}
    for name in names:
        for key, value in _info_entries((name,), info[name]) if name in info else ():
            leaf: Any = value if is_tensor(value) else as_numbers(value, None, is_vector)
            if type(leaf) is not Objects:
                dtype = str(leaf.dtype).removeprefix("torch.")
                # Info often starts as the int 0 and goes on as a float.
                if "float" in dtype or (dtype in ("int32", "int64") and leaf.ndim <= is_vector):
                    leaf = leaf.double() if is_tensor(leaf) else leaf.astype(np.float64)
            found[_apart(key, taken, "info")] = leaf
    return found


def _info_entries(key: Key, value: Any) -> list[tuple[Key, Any]]:
    if not isinstance(value, Mapping):
        return [(key, value)]
    # A vector env adds a mask "_name" beside each entry.
    names = [name for name in value if not (str(name)[:1] == "_" and str(name)[1:] in value)]
    return [leaf for name in names for leaf in _info_entries((*key, str(name)), value[name])]
