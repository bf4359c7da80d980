"""Makes a reset or a step into what a ring can hold: some keys, as arrays, of some sub-envs."""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from recordkit._util.dtypes import Array, Key
from recordkit._util.values import is_tensor
from recordkit._util.worker import Inbox
from recordkit.capture.arrays import Value, as_numpy, form_of
from recordkit.capture.chunk import Field
from recordkit.capture.copiers import SomeLanes
from recordkit.capture.lanes import Lanes
from recordkit.pipeline.source import Keys, Objects, Row, Source

_MAX_PLANS = 64


@functools.lru_cache(_MAX_PLANS)
def extended(keys: Keys, more: Keys) -> Keys:
    """``keys + more``, as the same tuple each time, by which a ring knows its copy plan."""
    return keys + more


class KeyChoice:
    """Picks keys out of rows. ``choose`` is asked once for each set of keys."""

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
    """Converts the values that are not arrays already, and picks the lanes."""

    def __init__(self, source: Source, lanes: Lanes, inbox: Inbox) -> None:
        self._source = source
        self._lanes = lanes
        self._inbox = inbox

    def convert(self, keys: Keys, values: Sequence[Any]) -> list[Value]:
        return [self._convert(k, v) if k[0] else v for k, v in zip(keys, values, strict=True)]

    def fields(self, keys: Keys, values: Sequence[Value]) -> dict[Key, Field]:
        """The columns that converted values need."""
        fields = {}
        for key, value in zip(keys, values, strict=True):
            whole = value.value if type(value) is SomeLanes else value
            casts = not is_tensor(whole) and self._source.dtypes.get(key) is not None
            casts = casts and whole.dtype != object
            fields[key] = Field(form_of(whole), is_tensor(whole), casts)
        return fields

    def _convert(self, key: Key, value: Any) -> Value:
        lanes, source = self._lanes, self._source
        if type(value) is SomeLanes:
            return value
        if key in source.scalar_keys:
            number = as_numpy(value) if is_tensor(value) else value
            value = np.asarray(number, source.dtypes[key]).reshape(lanes.batch)
        elif type(value) is not Objects and not is_tensor(value):
            value = as_numbers(value, source.dtypes.get(key), bool(lanes.batch))
        if type(value) is Objects:
            value = self.as_json(key, [value[env] for env in lanes.envs])
            return value.reshape(lanes.batch) if lanes.is_everything else value
        return value if lanes.is_everything else lanes.pick(value)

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


def as_numbers(value: Any, dtype: Any, is_batched: bool) -> Array | Objects:
    """An array of ``dtype`` if the value is made of numbers, and else each sub-env's object."""
    try:
        array = np.asarray(value)
    except ValueError:  # Ragged.
        array = np.empty(0, object)
    if array.dtype.kind not in "biufc" or (dtype is None and not array.size):
        return Objects(value if is_batched else [value])
    return array if dtype is None else array.astype(dtype, copy=False)
