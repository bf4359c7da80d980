"""What a name in a query stands for: a field, a label, an entry of the metadata, or a key."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array, Key, is_float, key_names
from recordkit._base.values import flatten
from recordkit.reading.meanings import names_of, rank_of, writer_of
from recordkit.reading.query.syntax import (
    Name,
    QueryError,
    nearest,
    spelled_name,
    spelled_number,
    spelled_text,
)
from recordkit.reading.query.values import Precision, Value, of_objects, precision_of
from recordkit.store import format as fmt
from recordkit.store.index import Places
from recordkit.store.shard import Shard

_STARTS = {"env": "env", "number": "number", "start_time": "time", "global_step": "global_step"}
_OF_WRITER = ("writer", "rank")
FIELDS = ("length", "total_reward", "end", *_STARTS, "worker", *_OF_WRITER)
# Users often give a label or an entry of the metadata one of these names, and then theirs is meant.
_OUTRANKED = (*_OF_WRITER, "seed")
_SHORT = {"return": "total_reward", "step": "global_step", "time": "start_time"}
# The fields as a user would write them.
SHORT_FIELDS = (*_SHORT, *(name for name in FIELDS if name not in _SHORT.values()), "seed", "id")
_LABEL, _METADATA = "label.", "metadata."


def field(places: Places, name: str) -> Array:
    """One of ``FIELDS``, ``"id"``, ``"from_reset"``, or ``"end_code"`` for the end as stored."""
    if name == "end":
        return np.asarray(np.array(fmt.ENDINGS, object)[field(places, "end_code")])
    if name == "worker":
        workers = [str(shard.header.get("worker", "")) for shard in places.shards]
        return np.asarray(np.array(workers, object)[places.shard])
    if name in _OF_WRITER:
        numbers = [(writer_of if name == "writer" else rank_of)(s.header) for s in places.shards]
        return np.asarray(np.array(numbers, object if None in numbers else np.int64)[places.shard])
    if name == "id":
        ids = np.empty(len(places), object)
        for shard, at, rows in places.by_shard():
            ids[at] = [f"{shard.id_stem}-{number}" for number in shard.id_numbers(rows).tolist()]
        return ids
    name, of_start = name.removesuffix("_code"), _STARTS | {"from_reset": "whole"}
    parts = [
        shard.table("starts")[of_start[name]] if name in of_start else shard.outcomes[name]
        for shard in places.shards
    ]
    offsets = np.cumsum([0, *map(len, parts)])
    joined = np.concatenate(parts) if parts else np.zeros(0, np.int64)
    values: Array = joined[offsets[places.shard] + places.row]
    return values.astype(np.int64) if name == "env" else values


def starts(places: Places) -> Array:
    """How each episode's reset began. It is empty where that was not stored, or not its start."""
    found = np.full(len(places), {})
    for shard, at, rows in places.by_shard():
        if (column := shard.columns.get(("starts", fmt.START))) is not None:
            has = shard.present(column, rows) & shard.table("starts")["whole"][rows].astype(bool)
            found[at[has]] = [
                it if isinstance(it, dict) else {} for it in shard.read(column, rows[has])
            ]
    return found


def _reward_precision(places: Places) -> Precision:
    """A return is compared as the sum of its rewards is."""
    shards: dict[np.dtype[Any], Array] = {}
    for number, shard in enumerate(places.shards):
        for (table, key), column in shard.columns.items():
            is_reward = (table, key[-1]) == ("steps", "reward")
            for dtype in precision_of(column.numpy_dtype) if is_reward else ():
                shards.setdefault(dtype, np.zeros(len(places.shards), bool))[number] = True
    return {dtype: has[places.shard] for dtype, has in shards.items()}


def label_column(places: Places, name: str) -> Array:
    values = np.empty(len(places), object)
    for shard, at, rows in places.by_shard():
        values[at] = shard.labels.column(name, rows.tolist())
    return values


def label_names(shards: Sequence[Shard]) -> list[str]:
    return list(dict.fromkeys(name for shard in shards for name in shard.labels.names()))


class Names:
    """The names of a whole recording, so that a query means the same on any selection of it."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = shards

    @functools.cached_property
    def keys(self) -> dict[str, Key]:
        named = key_names(key for shard in self._shards for key in shard.schema)
        return {name: key for key, name in named.items()}

    @functools.cached_property
    def _metadata(self) -> list[dict[str, Any]]:
        given = (shard.header.get("metadata") for shard in self._shards)
        return [flatten(each, ".") if isinstance(each, dict) else {} for each in given]

    @functools.cached_property
    def _own(self) -> dict[str, str]:
        """The full name of each label and entry of the metadata, by the name without its prefix."""
        metadata = {name: _METADATA + name for each in self._metadata for name in each}
        return metadata | {name: _LABEL + name for name in label_names(self._shards)}

    @property
    def own_names(self) -> list[str]:
        """The full name of each label and entry of the metadata."""
        return list(self._own.values())

    def full(self, text: str) -> str | None:
        """The name of what each episode has one of, or None if the text is no such name."""
        if text in (*FIELDS, "id", *_SHORT) and text not in _OUTRANKED:
            return _SHORT.get(text, text)
        if text.startswith(_LABEL) or text in self._own.values():
            return text
        lower = text.lower()
        is_field = text not in self.keys and lower in (*FIELDS, "seed", "id", *_SHORT)
        return self._own.get(text) or (_SHORT.get(lower, lower) if is_field else None)

    def read(self, places: Places, name: str) -> Value:
        """The value of a name that ``full`` has given, for each episode."""
        if name.startswith(_LABEL):
            name = name.removeprefix(_LABEL)
            everything = [each for shard in self._shards for each in shard.labels.values(name)]
            return of_objects(label_column(places, name), everything)
        if name.startswith(_METADATA):
            found = [each.get(name.removeprefix(_METADATA)) for each in self._metadata]
            return of_objects(np.fromiter(found, object)[places.shard], found)
        if name == "seed":
            seeds = (start.get("seed", start.get("set_seed")) for start in starts(places))
            return of_objects(np.fromiter(seeds, object), [0])
        column = field(places, name)
        if name == "writer":
            return of_objects(column, [0])
        return Value(
            column[:, None], True, _reward_precision(places) if name == "total_reward" else {}
        )

    def unknown(self, name: Name, is_in_step: bool) -> QueryError:
        known = [*self.keys, *_SHORT, *FIELDS, "seed", "id", *self._own, *self._own.values()]
        hint = nearest(name.text, sorted(self.keys, key=len) if is_in_step else known)
        if self.full(name.text.partition("/")[0]):
            hint = " To divide, put spaces around the /."
        elif name.is_bare and not is_in_step:
            hint += f" For a label that no episode has yet, write label.{name.text}."
        problem = f"there is no key, field or label {name.text!r}.{hint}"
        return QueryError(problem, name.position)

    def label_texts(self) -> list[str]:
        """The texts that labels have as their values."""
        values = (
            value
            for name in label_names(self._shards)
            for shard in self._shards
            for value in shard.labels.values(name)
        )
        return sorted({value for value in values if isinstance(value, str)})

    def advice_on_quotes(self, query: str) -> str:
        """A sentence on a name or a label's text that the query has without the quotes it needs."""
        spellings = {text: spelled_text(text) for text in self.label_texts()}
        spellings |= {name: spelled_name(name) for name in (*self.keys, *self._own)}
        for text, spelled in spellings.items():
            is_bare = re.search(rf"(?<![\w`'\"/]){re.escape(text)}(?![\w`'\"/])", query)
            if is_bare and spelled and spelled_name(text) != text and spelled_number(text) is None:
                return f" Write {text} with its quotes: {spelled}"
        return ""

    def is_text(self, key: Key) -> bool:
        infos = (shard.schema.get(key) for shard in self._shards)
        return next(filter(None, infos)).encoding == "json"

    def is_known(self, text: str) -> bool:
        return text in self.keys or self.full(text) is not None

    def value_names(self, key: Key) -> list[str]:
        """The names of what a discrete key chooses among."""
        shard = next(each for each in self._shards if key in each.schema)
        info, names = shard.schema[key], self.dimension_names(key, shard)
        is_per_entry = is_float(info.dtype) and math.prod(info.shape) > 1
        return [] if is_per_entry else names

    def is_one_hot(self, key: Key) -> bool:
        """Whether its names are for the entries of its last axis, and not for their values."""
        shape = next(each.schema[key].shape for each in self._shards if key in each.schema)
        return len(self.value_names(key)) > 1 and shape[-1:] == (len(self.value_names(key)),)

    def dimension_names(self, key: Key, shard: Shard) -> list[str]:
        found = (names_of(key, each.header) for each in (shard, *self._shards))
        return next(filter(None, found), [])

    def entries(self, name: Name, key: Key, shard: Shard, shape: tuple[int, ...]) -> Array | None:
        """What the name's index picks from the key's flattened value, or None for all of it."""
        if not name.index:
            return None
        problem = f"{name.text!r} has shape {list(shape)} at each step, which lacks this index."
        if shard.schema[key].varies:
            problem = (
                f"{name.text!r} has shape {list(shape)} at some steps, which lacks this index. "
                f"Reduce over all its entries, as with max({name.text})."
            )
        if len(name.index) > len(shape):
            raise QueryError(problem, name.position)
        index: list[Any] = [*name.index, *[slice(None)] * (len(shape) - len(name.index))]
        named = [(axis, each) for axis, each in enumerate(index) if isinstance(each, str)]
        for axis, _ in named:
            index[axis] = slice(None)
        for _, text in named:
            axis, entry = self._named_entry(text, name, key, shard, shape)
            if index[axis] != slice(None):
                raise QueryError(
                    f"{text!r} is on an axis that has an index already.", name.position
                )
            index[axis] = entry
        try:
            entries = np.arange(math.prod(shape)).reshape(shape)[tuple(index)].reshape(-1)
        except IndexError:
            raise QueryError(problem, name.position) from None
        if not len(entries):
            raise QueryError(problem, name.position)
        return np.asarray(entries)

    def _named_entry(
        self, text: str, name: Name, key: Key, shard: Shard, shape: tuple[int, ...]
    ) -> tuple[int, int]:
        """A dimension's name is for the last axis, and an agent's for the first."""
        known: list[str] = []
        for axis, of in ((-1, key), (0, ("agents",))):
            if len(texts := self.dimension_names(of, shard)) == shape[axis]:
                if text in texts:
                    return axis, texts.index(text)
                known += map(str, texts)
        hint = nearest(text, known) or " Its dimensions have no names: use a number, or names=."
        raise QueryError(f"{name.text!r} has no dimension {text!r}.{hint}", name.position)
