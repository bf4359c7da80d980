"""Makes a reset or a step into what a ring can hold: some keys, as arrays, of some sub-envs."""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from recordkit._base.arrays import Value, form_of
from recordkit._base.dtypes import DTYPE_NAMES, Array, Key, key_name, standard
from recordkit._base.values import is_tensor
from recordkit._base.worker import Inbox
from recordkit.errors import InputError
from recordkit.store.format import START
from recordkit.tape.batch import ABSENT
from recordkit.tape.chunk import Field
from recordkit.tape.columns import Columns
from recordkit.tape.copiers import SomeLanes
from recordkit.tape.lanes import Lanes
from recordkit.tape.source import Keys, Objects, Row, Source

_MAX_PLANS = 64


@functools.lru_cache(_MAX_PLANS)
def extended(keys: Keys, more: Keys) -> Keys:
    """``keys + more``, as the same tuple each time, by which a ring knows its copy plan."""
    return keys + more


class KeyChoice:
    """A cached choice of keys out of rows. ``choose`` is asked once for each set of keys.

    The mark of where a key is absent comes along with that key, at the front of the row.
    """

    def __init__(self, choose: Callable[[dict[Key, Any]], Sequence[Key]]) -> None:
        self._choose = choose
        self.forget()

    def forget(self) -> None:
        self._plans: dict[Keys, tuple[Keys, Any]] = {}
        self._latest: tuple[Keys | None, Keys, Any] = (None, (), None)

    def pick(self, keys: Keys, values: Sequence[Any]) -> Row:
        given, chosen, pick = self._latest
        if given is not keys:
            chosen, pick = self._plans.get(keys) or self._plan(keys, values)
            self._latest = (keys, chosen, pick)
        return chosen, values if pick is None else pick(values)

    def _plan(self, keys: Keys, values: Sequence[Any]) -> tuple[Keys, Any]:
        chosen = tuple(self._choose(dict(zip(keys, values, strict=True))))
        chosen = (*(key for key in keys if key[:2] == ABSENT and key[2:] in chosen), *chosen)
        places = {key: index for index, key in enumerate(keys)}
        indices = [places[key] for key in chosen]
        pick: Any = None
        if len(indices) < 2:  # An itemgetter would give a bare value, or refuse.
            pick = operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))
        elif chosen != keys:
            pick = operator.itemgetter(*indices)
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
        self._plans[keys] = (chosen, pick)
        return chosen, pick


class Arrays:
    """The converter of a row's values into arrays of the recorded lanes.

    A number keeps all its bits in the ring. The worker casts it to the dtype that the env declares,
    so that checking the cast costs the env nothing.
    """

    def __init__(self, source: Source, lanes: Lanes, inbox: Inbox) -> None:
        self._source = source
        self._lanes = lanes
        self._inbox = inbox
        # For each key that is cast, a dtype that holds all the values that it has had.
        self._wide: dict[Key, np.dtype[Any]] = {}

    def convert(self, keys: Keys, values: Sequence[Any]) -> list[Value]:
        return [self._convert(key, value) for key, value in zip(keys, values, strict=True)]

    def fields(self, keys: Keys, values: Sequence[Value]) -> dict[Key, Field]:
        """The columns that converted values need."""
        fields = {}
        for key, value in zip(keys, values, strict=True):
            whole = value.value if type(value) is SomeLanes else value
            casts = key in self._wide and not is_tensor(whole) and whole.dtype != object
            fields[key] = Field(form_of(whole), is_tensor(whole), casts, key[-2:] == START)
        return fields

    def _convert(self, key: Key, value: Any) -> Value:
        lanes = self._lanes
        if not key[0] or type(value) is SomeLanes:
            return lanes.pick_flat(value) if key[:2] == ABSENT else value
        if key[-2:] != START and type(value) is not Objects and not is_tensor(value):
            value = self._as_array(key, value)
        if type(value) is Objects:
            value = self.as_json(key, [value[env] for env in lanes.envs])
            return value.reshape(lanes.batch) if lanes.is_everything else value
        if value.shape[: len(lanes.batch)] != lanes.batch:
            raise InputError(
                f"{key_name(key)!r} has shape {list(value.shape)}, but it must have a value for "
                f"each sub-env: a shape that begins with {list(lanes.batch)}."
            )
        return value if lanes.is_everything else lanes.pick(value)

    def _as_array(self, key: Key, value: Any) -> Array | Objects:
        batch, declared = self._lanes.batch, self._source.dtypes.get(key)
        array = as_numbers(value, declared, batch)
        if declared is None or isinstance(array, Objects):
            return array
        if key in self._source.scalar_keys and array.size == self._lanes.total:
            array = array.reshape(batch)
        elif key in self._source.scalar_keys and not array.ndim:
            array = np.broadcast_to(array, batch)
        wide = self._wide.get(key, declared)
        if wide != array.dtype:
            wide = np.result_type(wide, standard(array.dtype))
        if not array.ndim and wide.kind == "f":  # The next may be one of Python's floats.
            wide = np.dtype(np.float64)
        self._wide[key] = wide
        return array.astype(wide, copy=False)

    def by_lane(self, columns: Columns) -> Columns:
        """On the worker: give the env's keys their dtype, and the axes ``[rows, lanes, ...]``."""
        lanes, scalar_keys = self._lanes, self._source.scalar_keys
        batch_axes = len(lanes.batch) if lanes.is_everything else 1
        for key, value in columns.values.items():
            if key[0]:
                own = value.shape[1 + batch_axes :] or ((1,) if key in scalar_keys else ())
                if key in self._wide or key in scalar_keys:
                    value = self._narrowed(key, value)
                columns.values[key] = value.reshape(len(value), lanes.count, *own)
        for key, mask in columns.present.items():
            columns.present[key] = np.broadcast_to(mask[:, None], (len(mask), lanes.count))
        for mark in [key for key in columns.values if key[:2] == ABSENT]:
            key, absent = mark[2:], columns.filled(mark)
            if key in columns.values and absent is not None:
                columns.put(key, columns.values[key], ~absent & columns.present.get(key, True))
        return columns

    def _narrowed(self, key: Key, value: Array) -> Array:
        dtype = self._source.dtypes[key]
        if value.dtype in (dtype, object):
            return value
        with np.errstate(all="ignore"):
            cast = value.astype(dtype)
        if dtype.kind == "f":
            is_changed = np.isinf(cast).any() and (np.isinf(cast) != np.isinf(value)).any()
        else:  # A flag may be any number that is not zero.
            is_changed = key not in self._source.scalar_keys and (cast != value).any()
        if is_changed:
            name = key_name(key[key[0] == "next" :])
            self._inbox.warn_once_for_env(
                f"cast {name}",
                f"{name!r} is stored as {dtype}, which the env declares for it, but it has "
                f"{value.dtype} values that this cannot hold. They are changed in the recording. "
                "Give the env's space a dtype that holds them.",
            )
        return cast

    def as_json(self, key: Key, objects: Sequence[Any]) -> Array:
        def fallback(inner: Any) -> Any:
            if hasattr(inner, "tolist"):
                return inner.tolist()
            self._inbox.warn_once(
                f"repr {key}",
                f"{key[-1]!r} holds a {type(inner).__name__}, which is recorded as its repr() "
                "only. Convert it to tensors, numbers or strings to keep it exactly.",
            )
            return repr(inner)

        def encode(value: Any) -> bytes:
            try:
                return json.dumps(value, default=fallback).encode()
            except (TypeError, ValueError):  # Dict keys that JSON lacks, or a cycle.
                return json.dumps(fallback(value)).encode()

        return np.array([encode(each) for each in objects], object)


def as_numbers(value: Any, declared: Any, batch: tuple[int, ...]) -> Array | Objects:
    """An array if the value is made of numbers, and else each sub-env's object.

    ``declared`` is its space's dtype, if known: ``object`` if its values have no fixed shape.
    """
    try:
        array = np.asarray(value) if declared != np.dtype(object) else np.empty(0, object)
    except ValueError:  # Ragged.
        array = np.empty(0, object)
    is_numeric = array.dtype.kind in "biufc" or array.dtype.name in DTYPE_NAMES
    if is_numeric and (declared is not None or array.size):
        return array
    if not batch:
        return Objects([value])
    is_listed = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return Objects(value if is_listed and len(value) == batch[0] else [value] * batch[0])
