"""Splits nested observations, actions and infos into values under the keys that TorchRL uses."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from functools import partial
from typing import Any

import numpy as np

from recordkit._base.arrays import Value, as_numpy, as_tensor, as_value, form_of, without_waiting
from recordkit._base.dtypes import Key, key_name
from recordkit._base.values import is_tensor
from recordkit.errors import InputError
from recordkit.pictures.layout import PIXELS, camera_layout, is_rgb
from recordkit.reading.meanings import SUCCESS, is_gymnasium_term
from recordkit.replay.spaces import space_leaves
from recordkit.store.format import MAX_DEPTH
from recordkit.tape.batch import GIVEN
from recordkit.tape.maker import Call, Leaf
from recordkit.tape.rows import as_numbers, for_all_envs
from recordkit.tape.source import RESERVED, Objects

# Gymnasium's spaces whose values differ in size or kind from step to step.
_SHAPELESS = ("Sequence", "Graph", "OneOf")
_WHOLE = Leaf(0)

# The shape of a value for one sub-env, and its dtype, which is None unless it holds plain numbers.
ShapeAndDtype = tuple[tuple[int, ...], Any]
Shapes = dict[Key, ShapeAndDtype]
# Each value within a nested value, with its key and the leaf at which it was found.
Split = Iterator[tuple[Key, Value, Leaf]]


def _prefixed_if_taken(key: Key, taken: Set[str], prefix: str) -> Key:
    return (f"{prefix}_{key[0]}", *key[1:]) if key[0] in taken else key


class Splitter:
    """A splitter of an env's observations, or its actions, into keys.

    It follows each value's own nesting, so a key that the space omits is kept. The ``space``, if
    there is one, only settles what a value cannot: whether a tuple or list is one value or several.
    ``kind`` is ``"observation"`` or ``"action"``.
    """

    def __init__(self, kind: str, batch: tuple[int, ...], space: object = None) -> None:
        self._kind = kind
        self._batch = batch
        self._root: Key | None = None if kind == "observation" else (kind,)
        self.spaces: dict[Key, object] = {}
        if space is not None:
            leaves = dict(space_leaves(space))
            is_mapping = isinstance(getattr(space, "spaces", space), Mapping)
            self._choose_root(is_mapping, () in leaves and is_rgb(*_shape_of(space)))
            self.spaces = {self._key(map(str, path)): leaf for path, leaf in leaves.items()}
        self.object_keys = frozenset(
            key for key, leaf in self.spaces.items() if type(leaf).__name__ in _SHAPELESS
        )
        # The keys that the space nests other keys under.
        self._groups = {key[:end] for key in self.spaces for end in range(len(key))}

    def _choose_root(self, is_mapping: bool, is_picture: bool) -> None:
        """A dict's entries become top-level keys, and a lone RGB picture is called "pixels"."""
        if self._root is None:
            self._root = () if is_mapping else PIXELS if is_picture else (self._kind,)

    def _key(self, names: Iterable[str]) -> Key:
        key = (*(self._root or ()), *names)
        if self._root:
            return key
        return _prefixed_if_taken(key or (self._kind,), RESERVED, self._kind)

    @property
    def dtypes(self) -> dict[str, str]:
        """The dtype that the space declares for each key, by its name."""
        shapes = {key: _shape_of(space) for key, space in self.spaces.items()}
        return {
            key_name(key): dtype.name for key, (_, dtype) in shapes.items() if dtype is not None
        }

    def shapes(self, value: object = None) -> Shapes:
        """Each key's shape and dtype for one sub-env: in ``value``, or else in the space."""
        if value is None:
            return {key: _shape_of(space) for key, space in self.spaces.items()}
        return {key: self.shape_of(inner) for key, inner, _ in self.split(value)}

    def shape_of(self, value: Value) -> ShapeAndDtype:
        if not hasattr(value, "dtype") or isinstance(value, Mapping):
            return (), None
        dtype = form_of(value).numpy_dtype if is_tensor(value) else value.dtype
        return tuple(value.shape[len(self._batch) :]), dtype

    def split(
        self,
        value: object,
        leaf: Leaf = _WHOLE,
        is_one_env: bool = False,
        empty: list[Leaf] | None = None,
    ) -> Split:
        """Yield each value within ``value``, with its key and its place under ``leaf``.

        With ``is_one_env``, ``value`` belongs to one sub-env and not to the whole batch. The place
        of each dict or tuple that has nothing in it is appended to ``empty``.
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
        elif key in self.spaces:  # The space says that this sequence is one value.
            branches = None
        else:
            branches = [(str(index), index) for index in range(len(value))]
        if branches is None:
            yield key, value, leaf
            return
        _check_depth(key)
        if not branches:
            empty.append(leaf)
        for name, index in branches:
            inner = (value[index], (*names, name), leaf.at(index))
            yield from self._split(*inner, is_batched, empty)


def _shape_of(space: object) -> ShapeAndDtype:
    dtype = getattr(space, "dtype", None)
    is_plain = isinstance(dtype, np.dtype) and dtype.kind in "biuf"
    return tuple(getattr(space, "shape", None) or ()), dtype if is_plain else None


def branches_of(value: object, is_batched: bool) -> list[tuple[str, Any]] | None:
    """Return the name and index of each entry of a dict or tuple, or None for a single value.

    In a batch, a tuple of scalars is a single value, with an entry for each sub-env.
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


def value_leaves(value: Any, key: Key = ()) -> Iterator[tuple[Key, Value]]:
    """Yield the values within a batch's dicts and tuples, each with its key."""
    if (branches := branches_of(value, is_batched=True)) is None:
        yield key, value
        return
    _check_depth(key)
    for name, index in branches:
        yield from value_leaves(value[index], (*key, name))


def _is_batch(value: object) -> bool:
    return isinstance(value, Mapping | tuple | list) or bool(getattr(value, "ndim", 0))


def cameras_among(shapes: Shapes) -> dict[Key, str]:
    """The observations that can be filmed, with their layouts."""
    layouts = {key: camera_layout(key[-1], *shape) for key, shape in shapes.items()}
    return {key: layout for key, layout in layouts.items() if layout is not None}


def stack_layouts(shapes: Shapes, count: int) -> dict[Key, str]:
    """Return the layouts of the pictures that a wrapper has stacked ``count`` deep.

    Their shapes alone would not tell, since a stack of gray frames can look like colours.
    """
    # By the length and the position of the shortest axis.
    stacks = {(count, 0): "SHW", (count, 2): "HWS", (3 * count, 0): "SCHW", (3 * count, 2): "HWSC"}
    layouts = {}
    for key, (shape, _) in shapes.items():
        is_stack = count > 1 and len(shape) == 3 and sorted(shape)[1] >= 8
        if is_stack and (layout := stacks.get((min(shape), shape.index(min(shape))))):
            layouts[key] = layout
    return layouts


def for_each_env(value: object, batch: tuple[int, ...]) -> Value:
    """Return an info's entry or an annotation with a row for each sub-env.

    A value whose shape does not begin with the batch's is taken to hold for all sub-envs.
    """
    if not batch:
        return value
    rows: Value = value if is_tensor(value) else as_numbers(value, batch)
    if type(rows) is Objects or rows.shape[: len(batch)] == batch:
        return rows
    return for_all_envs(rows, batch)


def as_flags(
    name: str,
    value: object,
    shape: tuple[int, ...],
    beside: Value = None,
    may_be_numbers: bool = True,
) -> Value:
    """Return bools of this shape, on the device of ``beside``, or else on the value's own."""
    flags: Value = without_waiting(value) if is_tensor(value) else np.asarray(value)
    check_flags(name, flags, shape, may_be_numbers)
    flags = flags.reshape(shape) if flags.shape else for_all_envs(flags, shape)
    flags = flags if "bool" in str(flags.dtype) else flags != 0
    if is_tensor(beside):
        return as_tensor(flags).to(beside.device, non_blocking=True)
    return as_numpy(flags) if beside is not None and is_tensor(flags) else flags


def check_flags(
    name: str, value: object, shape: tuple[int, ...], may_be_numbers: bool = True
) -> None:
    """Raise unless the value has a flag for each sub-env, or one flag for all."""
    flags = as_value(value)
    is_bool = "bool" in str(flags.dtype)
    if tuple(flags.shape) not in ((), shape, (*shape, 1)) or not (is_bool or may_be_numbers):
        raise InputError(
            f"{name} must be flags of shape {list(shape)}, one for each sub-env, but it is "
            f"{flags.dtype} of shape {list(flags.shape)}. Is num_envs= right?"
        )


def _is_number_for_each(value: Value, batch: tuple[int, ...]) -> bool:
    """Whether a value has one number for each sub-env, unlike an average over the batch."""
    numbers = value if is_tensor(value) else as_numbers(value, batch)
    return not isinstance(numbers, Objects) and tuple(numbers.shape) in (batch, (*batch, 1))


def is_stored_unnamed(name: object) -> bool:
    """Whether an info's entry of this name is stored by default, as a success or a reward term."""
    return name in SUCCESS or is_gymnasium_term(name)


def stored_entries(
    info: Mapping[str, object], named: Sequence[Key], batch: tuple[int, ...]
) -> tuple[Key, ...]:
    """Return the ``named`` entries, and then those of this info that are stored by default."""
    names = (name for name in filter(is_stored_unnamed, info.keys()) if (name,) not in named)
    return (*named, *((str(name),) for name in names if _is_number_for_each(info[name], batch)))


def info_call(
    info: object, leaf: Leaf, entries: Sequence[Key], batch: tuple[int, ...], taken: Set[str]
) -> Call:
    """Return the named entries of an info, with masks for those that only some sub-envs gave.

    An entry whose name is in ``taken`` gets the prefix ``info_``.
    """
    call = Call()
    for entry in entries:
        parent, place = info, leaf
        for depth, name in enumerate(entry):
            lacking = call.lacking.setdefault(place, [])
            if not isinstance(parent, Mapping) or name not in parent.keys():  # noqa: SIM118
                lacking.append(name)
                break
            if depth == len(entry) - 1:
                key = _prefixed_if_taken(entry, taken, "info")
                _add_entry(call, key, parent, name, place, batch)
            parent, place = parent[name], place.at(name)
    return call


def _add_entry(
    call: Call, key: Key, parent: Mapping[str, Any], name: str, place: Leaf, batch: tuple[int, ...]
) -> None:
    """Add an entry, with the mask ``_<name>`` in which a vector env says which sub-envs gave it."""
    value, leaf, mask_name = parent[name], place.at(name), f"_{name}"
    if isinstance(value, Mapping):
        names = list(value.keys())
        call.lacking.pop(leaf, None)
        if not names:
            call.empty.append(leaf)
        for inner in names:
            is_mask = str(inner)[:1] == "_" and str(inner)[1:] in names
            if not is_mask:
                _add_entry(call, (*key, str(inner)), value, inner, leaf, batch)
        return
    if batch and np.shape(value if is_tensor(value) else as_numbers(value, batch))[:1] != batch:
        leaf = leaf.at(partial(for_each_env, batch=batch))
    call.put(key, for_each_env(value, batch), leaf)
    if batch and isinstance(mask := parent.get(mask_name, None), np.ndarray):
        call.put((*GIVEN, *key), mask, place.at(mask_name))
    elif batch and place in call.lacking:
        call.lacking[place].append(mask_name)
