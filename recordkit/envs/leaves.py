"""Gives nested observations, actions and infos the keys that TorchRL would."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np

from recordkit._base.arrays import as_numpy, as_tensor, form_of, without_waiting
from recordkit._base.dtypes import Array, Key, is_float
from recordkit._base.values import is_tensor
from recordkit.errors import InputError
from recordkit.pictures.layout import PIXELS, camera_layout, is_rgb
from recordkit.simulation.spaces import space_leaves
from recordkit.store.format import MAX_DEPTH
from recordkit.tape.rows import as_numbers, extended
from recordkit.tape.source import RESERVED, Keys, Objects, Row

_IMMUTABLE = (np.generic, int, float)
# Gymnasium's spaces whose values differ in size or kind from step to step.
_SHAPELESS = ("Sequence", "Graph", "OneOf")

Shapes = dict[Key, tuple[tuple[int, ...], Any]]


def _root(kind: str, is_mapping: bool, is_picture: bool) -> Key:
    """A dict of observations goes to the root, and an RGB picture is "pixels"."""
    if kind != "observation":
        return (kind,)
    return () if is_mapping else PIXELS if is_picture else (kind,)


def _apart(key: Key, taken: Set[str], prefix: str) -> Key:
    return (f"{prefix}_{key[0]}", *key[1:]) if key[0] in taken else key


class SpaceLeaves:
    """A splitter of values into keys, as their space says.

    ``kind`` is "observation" or "action".
    """

    def __init__(self, kind: str, space: Any) -> None:
        leaves = dict(space_leaves(space))
        is_mapping = isinstance(getattr(space, "spaces", space), Mapping)
        root = _root(kind, is_mapping, () in leaves and is_rgb(*_shape_of(space)))
        keys = [(*root, *map(str, path)) for path in leaves]
        self.keys: Keys = tuple(key if root else _apart(key, RESERVED, kind) for key in keys)
        self.spaces = dict(zip(self.keys, leaves.values(), strict=True))
        self.is_one_value = list(leaves) == [()]
        self.dtypes = {
            key: dtype
            for key, leaf in self.spaces.items()
            if (dtype := _dtype_of(leaf)) is not None
        }
        self._paths = list(leaves)

    def shapes(self, value: Any = None) -> Shapes:
        return {key: _shape_of(leaf) for key, leaf in self.spaces.items()}

    def split(self, value: Any) -> Row:
        leaves = []
        for path in self._paths:
            leaf = value
            for name in path:
                leaf = leaf[name]
            leaves.append(leaf)
        return self.keys, leaves


def _shape_of(space: Any) -> tuple[tuple[int, ...], Any]:
    return tuple(getattr(space, "shape", None) or ()), _dtype_of(space)


def _dtype_of(space: Any) -> Any:
    if type(space).__name__ in _SHAPELESS:
        return np.dtype(object)
    dtype = getattr(space, "dtype", None)
    return dtype if isinstance(dtype, np.dtype) and dtype.kind in "biuf" else None


class ValueLeaves:
    """A splitter of values into keys by their own nesting, where no space can be trusted."""

    is_one_value = False

    def __init__(self, kind: str, batch: tuple[int, ...]) -> None:
        self.dtypes: dict[Key, Any] = {}
        self._kind = kind
        self._batch = batch
        self._root: Key | None = None

    def shapes(self, value: Any) -> Shapes:
        keys, values = self.split(value)
        return {key: self.shape_of(leaf) for key, leaf in zip(keys, values, strict=True)}

    def shape_of(self, leaf: Any) -> tuple[tuple[int, ...], Any]:
        if not hasattr(leaf, "dtype") or isinstance(leaf, Mapping):
            return (), None
        dtype = form_of(leaf).numpy_dtype if is_tensor(leaf) else leaf.dtype
        return tuple(leaf.shape[len(self._batch) :]), dtype

    def split(self, value: Any) -> Row:
        if self._root is None:
            is_picture = is_rgb(*self.shape_of(value))
            self._root = _root(self._kind, isinstance(value, Mapping), is_picture)
        leaves = dict(value_leaves(value, self._root, is_batched=bool(self._batch)))
        keys = tuple(key if self._root else _apart(key, RESERVED, self._kind) for key in leaves)
        return extended((), keys), list(leaves.values())


Leaves = SpaceLeaves | ValueLeaves


def value_leaves(value: Any, key: Key, is_batched: bool) -> Iterator[tuple[Key, Any]]:
    """The values within dicts and tuples, each with its key.

    Unlike ``trees.leaves``, it uses a named tuple's field names, and in a batch it takes a tuple of
    single values as one value with an entry for each sub-env.
    """
    if isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, tuple) and (not is_batched or all(map(_is_batch, value))):
        items = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True)).items()
    else:
        yield key or ("observation",), value
        return
    if len(key) > MAX_DEPTH:
        raise InputError(f"{key[0]!r} has more than {MAX_DEPTH} levels. Flatten it.")
    for name, inner in items:
        yield from value_leaves(inner, (*key, str(name)), is_batched)


def _is_batch(value: Any) -> bool:
    return isinstance(value, Mapping | tuple | list) or bool(getattr(value, "ndim", 0))


def cameras_among(shapes: Shapes) -> dict[Key, str]:
    """The observations that can be filmed, with their layouts."""
    layouts = {key: camera_layout(key[-1], *shape) for key, shape in shapes.items()}
    return {key: layout for key, layout in layouts.items() if layout is not None}


def own_copy(value: Any) -> Any:
    """A value that the env can no longer change."""
    if type(value) is np.ndarray:
        return value.copy()
    if isinstance(value, _IMMUTABLE):
        return value
    if isinstance(value, Mapping):
        return {name: own_copy(inner) for name, inner in value.items()}
    if type(value) is tuple:
        return tuple(map(own_copy, value))
    return value.detach().clone() if is_tensor(value) else copy.deepcopy(value)


def for_each_env(value: Any, batch: tuple[int, ...]) -> Any:
    """A loose value, of an info or an annotation, as an array ``[*batch, ...]`` or as objects.

    One that is not of the batch's shape is taken to hold for all sub-envs.
    """
    leaf: Any = value if is_tensor(value) else as_numbers(value, None, batch)
    if type(leaf) is Objects:
        return leaf
    if leaf.shape[: len(batch)] != batch:
        shape = (*batch, *leaf.shape)
        leaf = leaf.expand(shape) if is_tensor(leaf) else np.broadcast_to(leaf, shape)
    return leaf


def as_flags(
    name: str, value: Any, shape: tuple[int, ...], beside: Any = None, may_be_numbers: bool = True
) -> Any:
    """Bools of this shape, on the host unless they or the flags ``beside`` them are on a device."""
    flags: Any = without_waiting(value) if is_tensor(value) else np.asarray(value)
    is_bool = "bool" in str(flags.dtype)
    if not flags.shape and shape:  # One flag for all.
        flags = flags.expand(shape) if is_tensor(flags) else np.broadcast_to(flags, shape)
    if tuple(flags.shape) not in (shape, (*shape, 1)) or not (is_bool or may_be_numbers):
        raise InputError(
            f"{name} must be flags of shape {list(shape)}, one for each sub-env, but it is "
            f"{flags.dtype} of shape {list(flags.shape)}. Is num_envs= right?"
        )
    flags = flags.reshape(shape) if is_bool else flags.reshape(shape) != 0
    if is_tensor(beside):
        return as_tensor(flags).to(beside.device, non_blocking=True)
    return as_numpy(flags) if beside is not None and is_tensor(flags) else flags


def as_steady_dtype(leaf: Any, batch: tuple[int, ...]) -> Any:
    """Floats and single numbers as float64, since one often starts as the int 0."""
    if type(leaf) is Objects:
        return leaf
    form = form_of(leaf)
    is_single = form.dtype in ("int32", "int64") and len(form.shape) == len(batch)
    if not (is_single or (is_float(form.numpy_dtype) and "complex" not in form.dtype)):
        return leaf
    if not is_tensor(leaf):
        return leaf.astype(np.float64)
    return leaf.float() if leaf.device.type == "mps" else leaf.double()  # MPS has no float64.


def info_leaves(
    info: Mapping[str, Any], names: Sequence[str], batch: tuple[int, ...], taken: Set[str]
) -> tuple[dict[Key, Any], dict[Key, Array]]:
    """The named entries, and for those that some sub-envs did not give, a mask of these."""
    found, absent = {}, {}
    for name in names:
        for path, value, mask in _info_entries((), info, name) if name in info else ():
            key = _apart(path, taken, "info")
            found[key] = as_steady_dtype(for_each_env(value, batch), batch)
            if batch and isinstance(mask, np.ndarray) and not mask.all():
                absent[key] = ~mask
    return found, absent


def _info_entries(key: Key, info: Mapping[Any, Any], name: Any) -> Iterator[tuple[Key, Any, Any]]:
    """A vector env adds a mask "_name" beside each entry, of the sub-envs that gave it."""
    key, value = (*key, str(name)), info[name]
    if not isinstance(value, Mapping):
        yield key, value, info.get(f"_{name}")
        return
    for inner in value.keys():  # noqa: SIM118 - a TensorDict iterates over its rows
        if not (str(inner)[:1] == "_" and str(inner)[1:] in value):
            yield from _info_entries(key, value, inner)
