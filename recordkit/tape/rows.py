"""Makes a reset or a step into what a ring can hold, and a ring's columns into lanes."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from recordkit._base.arrays import Form, Value, without_waiting
from recordkit._base.dtypes import DTYPE_NAMES, FLAGS, Array, Key, key_name
from recordkit._base.values import is_tensor
from recordkit._base.worker import Inbox
from recordkit.errors import InputError
from recordkit.store.format import CHANGES, START
from recordkit.tape.batch import AGED, FINAL, FIRST_FRAME, FRAME, GIVEN, RESET_COUNT, Columns
from recordkit.tape.ring import Forms
from recordkit.tape.source import Lanes, Objects, Row, Source

# A float64 holds every whole number up to this.
EXACT_IN_FLOAT = 2**53


def env_key(key: Key) -> Key:
    """The key whose form a column's values have: a final value has that of the step's own."""
    return key[2:] if key[:2] == FINAL else key


def has_all_envs(key: Key) -> bool:
    """Whether a row has the key's value for all sub-envs, and not just for the recorded lanes."""
    return bool(env_key(key)[0]) or key[:2] == GIVEN or key in (RESET_COUNT, AGED)


class RowConverter:
    """The converter of a row's values into arrays of the recorded lanes, with no value changed."""

    def __init__(self, source: Source, lanes: Lanes, inbox: Inbox) -> None:
        self._source = source
        self._lanes = lanes
        self._inbox = inbox

    def convert(self, row: Row, forms: Forms) -> Row:
        """Convert a row for columns that have ``forms``. A tensor on a device stays a tensor."""
        return {key: self._convert(key, value, forms.get(key)) for key, value in row.items()}

    def convert_rollout(self, key: Key, value: Value) -> Value:
        """Return the recorded lanes of a rollout's value ``[length, *batch, ...]``."""
        lanes = self._lanes
        value, axes = without_waiting(value), 1 + len(lanes.batch)
        if value.dtype == object:
            objects = value.reshape(-1, *value.shape[axes:]).tolist()
            value = self._as_json(key, objects).reshape(value.shape[:axes])
        if lanes.is_everything:
            return value
        by_env = value.reshape(len(value), lanes.total, *value.shape[axes:]).swapaxes(0, 1)
        return lanes.pick_flat(by_env).swapaxes(0, 1)

    def _convert(self, key: Key, value: Any, form: Form | None) -> Value:
        lanes, source, name = self._lanes, self._source, env_key(key)
        if is_tensor(value):
            value = without_waiting(value)
        elif not has_all_envs(key) or key[-2:] in (START, CHANGES):
            value = np.asarray(value)
        elif type(value) is not Objects:
            value = self._as_array(name, value, form)
        if not has_all_envs(key):
            return value
        if type(value) is Objects:
            value = self._as_json(key, [value[env] for env in lanes.envs])
            return value.reshape(lanes.batch) if lanes.is_everything else value
        if name in source.scalar_keys:
            if name[-1] in FLAGS and isinstance(value, np.ndarray):
                value = value.astype(bool, copy=False)
            if not value.ndim:
                value = for_all_envs(value, lanes.batch)
        if value.shape[: len(lanes.batch)] != lanes.batch:
            raise InputError(
                f"{key_name(name)!r} has shape {list(value.shape)}, but it must have a value for "
                f"each sub-env: a shape that begins with {list(lanes.batch)}."
            )
        return value if lanes.is_everything else lanes.pick(value)

    def _as_array(self, key: Key, value: Any, form: Form | None) -> Array | Objects:
        """Convert a value. A Python number takes its column's dtype, if that holds it exactly."""
        source = self._source
        if type(value) in (int, float) and abs(value) < EXACT_IN_FLOAT:
            is_reward = key in source.reward_keys
            dtype = form.dtype if form else "float64" if is_reward else None
            if dtype in ("float32", "float64") and float(number := np.array(value, dtype)) == value:
                return number
        if value is None and key in source.scalar_keys and key[-1] in FLAGS:
            return np.array(False)
        name = key[key[0] == "next" :]
        return as_numbers(value, source.batch, is_object=name in source.object_keys)

    def by_lane(self, columns: Columns) -> Columns:
        """On the worker: give the values the axes ``[rows, lanes, ...]``, and the masks two."""
        lanes, scalar_keys = self._lanes, self._source.scalar_keys
        batch_axes = len(lanes.batch) if lanes.is_everything else 1
        for key, value in columns.values.items():
            name = env_key(key)
            if has_all_envs(key):
                value_shape = value.shape[1 + batch_axes :] or ((1,) if name in scalar_keys else ())
                if name in scalar_keys and name[-1] in FLAGS:
                    value = value.astype(bool, copy=False)
                columns.values[key] = value.reshape(len(value), lanes.count, *value_shape)
            elif name[:2] in (FRAME, FIRST_FRAME) and value.ndim == 4:  # A lone env's, as it came.
                columns.values[key] = value[:, None]
        for key, mask in columns.present.items():
            columns.present[key] = np.broadcast_to(mask[:, None], (len(mask), lanes.count))
        for mark in [key for key in columns.values if key[:2] == GIVEN]:
            has_value = columns.values.pop(mark) | ~columns.present.pop(mark, np.True_)
            if (key := mark[2:]) in columns.values:
                columns.restrict(key, has_value)
        return columns

    def _as_json(self, key: Key, objects: Sequence[object]) -> Array:
        def fallback(inner: object) -> object:
            if hasattr(inner, "tolist"):
                return inner.tolist()
            self._inbox.warn_once(
                f"repr {key}",
                f"{key[-1]!r} holds a {type(inner).__name__}, which is recorded as its repr() "
                "only. Convert it to tensors, numbers or strings to keep it exactly.",
            )
            return repr(inner)

        def encode(value: object) -> bytes:
            try:
                return json.dumps(value, default=fallback).encode()
            except (TypeError, ValueError):  # Dict keys that JSON lacks, or a cycle.
                return json.dumps(fallback(value)).encode()

        return np.array([encode(value) for value in objects], object)


def for_all_envs(value: Value, batch: tuple[int, ...]) -> Value:
    """A view in which each sub-env has the whole value."""
    shape = (*batch, *value.shape)
    return value.expand(shape) if is_tensor(value) else np.broadcast_to(value, shape)


def as_numbers(value: Any, batch: tuple[int, ...], is_object: bool = False) -> Array | Objects:
    """Return an array if the value is made of numbers, and else each sub-env's object.

    ``is_object`` says that the value's space gives it no fixed shape.
    """
    try:
        array = np.empty(0, object) if is_object else np.asarray(value)
    except ValueError:  # Ragged.
        array = np.empty(0, object)
    is_numeric = array.dtype.kind in "biufc" or array.dtype.name in DTYPE_NAMES
    if is_numeric and (array.size or hasattr(value, "dtype")):
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    if not batch:
        return Objects([value])
    is_listed = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return Objects(value if is_listed and len(value) == batch[0] else [value] * batch[0])
