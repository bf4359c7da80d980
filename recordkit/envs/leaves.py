"""Gives nested observations, actions and infos the keys that TorchRL would."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Set
from functools import partial
from typing import Any

import numpy as np

from recordkit._base.arrays import as_numpy, as_tensor, as_value, form_of, without_waiting
from recordkit._base.dtypes import Key, key_name
from recordkit._base.values import is_tensor
from recordkit.errors import InputError
from recordkit.pictures.layout import PIXELS, camera_layout, is_rgb
from recordkit.replay.spaces import space_leaves
from recordkit.store.format import MAX_DEPTH
from recordkit.tape.batch import GIVEN
from recordkit.tape.maker import Call, Leaf
from recordkit.tape.rows import as_numbers, for_all_envs
from recordkit.tape.source import RESERVED, Objects

# Gymnasium's spaces whose values differ in size or kind from step to step.
_SHAPELESS = ("Sequence", "Graph", "OneOf")
_WHOLE = Leaf(0)

Shapes = dict[Key, tuple[tuple[int, ...], Any]]
# Each value within a nested one, with its key and where it was found.
Split = Iterator[tuple[Key, Any, Leaf]]


def _apart(key: Key, taken: Set[str], prefix: str) -> Key:
    return (f"{prefix}_{key[0]}", *key[1:]) if key[0] in taken else key


class Splitter:
    """A splitter of an env's observations, or its actions, into keys.

    It goes by each value's own nesting, so a key that the space omits is kept. The ``space``, if
    there is one, only settles what a value cannot: whether a tuple or list is one value or several.
    """

    def __init__(self, kind: str, batch: tuple[int, ...], space: Any = None) -> None:
        self._kind = kind
        self._batch = batch
        self._root: Key | None = None if kind == "observation" else (kind,)
        self.spaces: dict[Key, Any] = {}
        if space is not None:
            leaves = dict(space_leaves(space))
            is_mapping = isinstance(getattr(space, "spaces", space), Mapping)
            self._choose_root(is_mapping, () in leaves and is_rgb(*_shape_of(space)))
            self.spaces = {self._key(map(str, path)): leaf for path, leaf in leaves.items()}
        self.object_keys = frozenset(
            key for key, leaf in self.spaces.items() if type(leaf).__name__ in _SHAPELESS
        )
        self._groups = {key[:end] for key in self.spaces for end in range(len(key))}

    def _choose_root(self, is_mapping: bool, is_picture: bool) -> None:
        """A dict of observations goes to the root, and an RGB picture is "pixels"."""
        if self._root is None:
            self._root = () if is_mapping else PIXELS if is_picture else (self._kind,)

    def _key(self, names: Any) -> Key:
        key = (*(self._root or ()), *names)
        return key if self._root else _apart(key or (self._kind,), RESERVED, self._kind)

    @property
    def dtypes(self) -> dict[str, str]:
        """The dtype that the space declares for each key, by its name."""
        shapes = {key: _shape_of(space) for key, space in self.spaces.items()}
        return {
            key_name(key): dtype.name for key, (_, dtype) in shapes.items() if dtype is not None
        }

    def shapes(self, value: Any = None) -> Shapes:
        """Each key's shape and dtype for one sub-env: in ``value``, or else in the space."""
        if value is None:
            return {key: _shape_of(space) for key, space in self.spaces.items()}
        return {key: self.shape_of(inner) for key, inner, _ in self.split(value)}

    def shape_of(self, value: Any) -> tuple[tuple[int, ...], Any]:
        if not hasattr(value, "dtype") or isinstance(value, Mapping):
            return (), None
        dtype = form_of(value).numpy_dtype if is_tensor(value) else value.dtype
        return tuple(value.shape[len(self._batch) :]), dtype

    def split(
        self,
        value: Any,
        leaf: Leaf = _WHOLE,
        is_one_env: bool = False,
        empty: list[Leaf] | None = None,
    ) -> Split:
        """With ``is_one_env``, the value is that of one sub-env of the batch.

        Where a dict or tuple has nothing in it, its place is added to ``empty``.
        """
        if self._root is None:
            self._choose_root(isinstance(value, Mapping), is_rgb(*self.shape_of(value)))
        is_batched = bool(self._batch) and not is_one_env
        return self._split(value, (), leaf, is_batched, [] if empty is None else empty)

    def _split(
        self, value: Any, names: Key, leaf: Leaf, is_batched: bool, empty: list[Leaf]
    ) -> Split:
        key = self._key(names)
        if not isinstance(value, Mapping | tuple | list) or key in self.object_keys:
            branches = None
        elif isinstance(value, Mapping) or not (key in self._groups or key in self.spaces):
            branches = branches_of(value, is_batched)
        else:
            branches = None if key in self.spaces else [(str(i), i) for i in range(len(value))]
        if branches is None:
            yield key, value, leaf
            return
        _check_depth(key)
        if not branches:
            empty.append(leaf)
        for name, index in branches:
            inner = (value[index], (*names, name), leaf.at(index))
            yield from self._split(*inner, is_batched, empty)


def _shape_of(space: Any) -> tuple[tuple[int, ...], Any]:
    dtype = getattr(space, "dtype", None)
    is_plain = isinstance(dtype, np.dtype) and dtype.kind in "biuf"
    return tuple(getattr(space, "shape", None) or ()), dtype if is_plain else None


def branches_of(value: Any, is_batched: bool) -> list[tuple[str, Any]] | None:
    """The name and index of each entry of a dict or tuple, or None for what is one value.

    In a batch, a tuple of single values is one value, with an entry for each sub-env.
    """
    if isinstance(value, Mapping):
        return [(str(name), name) for name in value.keys()]  # noqa: SIM118 - for a TensorDict
    if isinstance(value, tuple) and (not is_batched or all(map(_is_batch, value))):
        indices = range(len(value))
        return list(zip(map(str, getattr(value, "_fields", indices)), indices, strict=True))
    return None


def _check_depth(key: Key) -> None:
    if len(key) > MAX_DEPTH:
        raise InputError(f"{key[0]!r} has more than {MAX_DEPTH} levels. Flatten it.")


def value_leaves(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """The values within a batch's dicts and tuples, each with its key."""
    if (branches := branches_of(value, is_batched=True)) is None:
        yield key, value
        return
    _check_depth(key)
    for name, index in branches:
        yield from value_leaves(value[index], (*key, name))


def _is_batch(value: Any) -> bool:
    return isinstance(value, Mapping | tuple | list) or bool(getattr(value, "ndim", 0))


def cameras_among(shapes: Shapes) -> dict[Key, str]:
    """The observations that can be filmed, with their layouts."""
    layouts = {key: camera_layout(key[-1], *shape) for key, shape in shapes.items()}
    return {key: layout for key, layout in layouts.items() if layout is not None}


def stack_layouts(shapes: Shapes, count: int) -> dict[Key, str]:
    """The layouts of pictures stacked ``count`` deep by a wrapper. They may look like colours."""
    layouts = {}
    for key, (shape, _) in shapes.items():
        if len(shape) == 3 and sorted(shape)[1] >= 8 and count > 1:
            ends = {(count, 0): "SHW", (count, 2): "HWS", (3 * count, 0): "SCHW"}
            ends[3 * count, 2] = "HWSC"
            if layout := ends.get((min(shape), shape.index(min(shape)))):
                layouts[key] = layout
    return layouts


def for_each_env(value: Any, batch: tuple[int, ...]) -> Any:
    """A loose value, of an info or an annotation, as one that has an entry for each sub-env.

    One that is not of the batch's shape is taken to hold for all sub-envs.
    """
    if not batch:
        return value
    leaf: Any = value if is_tensor(value) else as_numbers(value, batch)
    if type(leaf) is Objects or leaf.shape[: len(batch)] == batch:
        return leaf
    return for_all_envs(leaf, batch)


def as_flags(
    name: str, value: Any, shape: tuple[int, ...], beside: Any = None, may_be_numbers: bool = True
) -> Any:
    """Bools of this shape, on the host unless they or the flags ``beside`` them are on a device."""
    flags: Any = without_waiting(value) if is_tensor(value) else np.asarray(value)
    check_flags(name, flags, shape, may_be_numbers)
    flags = flags.reshape(shape) if flags.shape else for_all_envs(flags, shape)
    flags = flags if "bool" in str(flags.dtype) else flags != 0
    if is_tensor(beside):
        return as_tensor(flags).to(beside.device, non_blocking=True)
    return as_numpy(flags) if beside is not None and is_tensor(flags) else flags


def check_flags(name: str, value: Any, shape: tuple[int, ...], may_be_numbers: bool = True) -> None:
    """There must be a flag for each sub-env, or one for all."""
    flags = as_value(value)
    is_bool = "bool" in str(flags.dtype)
    if tuple(flags.shape) not in ((), shape, (*shape, 1)) or not (is_bool or may_be_numbers):
        raise InputError(
            f"{name} must be flags of shape {list(shape)}, one for each sub-env, but it is "
            f"{flags.dtype} of shape {list(flags.shape)}. Is num_envs= right?"
        )


def is_number_for_each(value: Any, batch: tuple[int, ...]) -> bool:
    """Whether a value has one number for each sub-env, as a whole batch's average has not."""
    numbers = value if is_tensor(value) else as_numbers(value, batch)
    return not isinstance(numbers, Objects) and tuple(numbers.shape) in (batch, (*batch, 1))


def info_call(
    info: Any, leaf: Leaf, entries: Sequence[Key], batch: tuple[int, ...], taken: Set[str]
) -> Call:
    """The named entries of an info, and for those that only some sub-envs gave, a mask of these.

    An entry whose name is ``taken`` gets a prefix.
    """
    call = Call()
    for entry in entries:
        holder, place = info, leaf
        for depth, name in enumerate(entry):
            lacking = call.lacking.setdefault(place, [])
            if not isinstance(holder, Mapping) or name not in holder.keys():  # noqa: SIM118
                lacking.append(name)
                break
            if depth == len(entry) - 1:
                _add_entry(call, _apart(entry, taken, "info"), holder, name, place, batch)
            holder, place = holder[name], place.at(name)
    return call


def _add_entry(
    call: Call, key: Key, holder: Any, name: Any, place: Leaf, batch: tuple[int, ...]
) -> None:
    """A vector env adds a mask "_name" beside each entry, of the sub-envs that gave it."""
    value, leaf, mask_name = holder[name], place.at(name), f"_{name}"
    if isinstance(value, Mapping):
        names = list(value.keys())
        call.lacking.pop(leaf, None)
        if not names:
            call.empty.append(leaf)
        for inner in names:
            if not (str(inner)[:1] == "_" and str(inner)[1:] in names):
                _add_entry(call, (*key, str(inner)), value, inner, leaf, batch)
        return
    if batch and np.shape(value if is_tensor(value) else as_numbers(value, batch))[:1] != batch:
        leaf = leaf.at(partial(for_each_env, batch=batch))
    call.put(key, for_each_env(value, batch), leaf)
    if batch and isinstance(mask := holder.get(mask_name, None), np.ndarray):
        call.put((*GIVEN, *key), mask, place.at(mask_name))
    elif batch and place in call.lacking:
        call.lacking[place].append(mask_name)
