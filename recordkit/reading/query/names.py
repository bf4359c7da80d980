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
    FUNCTIONS,
    Name,
    QueryError,
    nearest,
    spelled_entry,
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
# Users often give these names to a label or an entry of the metadata, which then takes precedence.
_OVERRIDABLE = (*_OF_WRITER, "seed")
_ALIASES = {"return": "total_reward", "step": "global_step", "time": "start_time"}
_FIELD_NAMES = (*_ALIASES, *FIELDS, "seed", "id")
_MOST_TEXTS = 500
_LABEL, _METADATA = "label.", "metadata."


def field(places: Places, name: str) -> Array:
    """A field's value for each episode.

    ``name`` is one of ``FIELDS``, ``"id"``, ``"from_reset"``, or ``"end_code"`` for the end as the
    number that is stored.
    """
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
    """A dict for each episode, with its reset's seed or random state and options, if known."""
    dicts = np.full(len(places), {})
    for shard, at, rows in places.by_shard():
        if (column := shard.columns.get(("starts", fmt.START))) is not None:
            has = shard.present(column, rows) & shard.table("starts")["whole"][rows].astype(bool)
            stored = shard.read(column, rows[has])
            dicts[at[has]] = [start if isinstance(start, dict) else {} for start in stored]
    return dicts


def seed_of(start: dict[str, Any]) -> int | None:
    """The seed that a reset was given, or else that a ``GymEnv``'s ``set_seed`` was just before."""
    return start.get("seed", start.get("set_seed"))


def _reward_precision(places: Places) -> Precision:
    """The precision of each episode's rewards, at which its return is compared."""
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
    def _metadata(self) -> list[dict[str, object]]:
        per_shard = (shard.header.get("metadata") for shard in self._shards)
        return [flatten(entries, ".") if isinstance(entries, dict) else {} for entries in per_shard]

    @functools.cached_property
    def _prefixed(self) -> dict[str, str]:
        """The full name of each label and entry of the metadata, by the name without its prefix."""
        metadata = {name: _METADATA + name for entries in self._metadata for name in entries}
        return metadata | {name: _LABEL + name for name in label_names(self._shards)}

    @property
    def user_names(self) -> list[str]:
        """The full name of each label and entry of the metadata."""
        return list(self._prefixed.values())

    def full(self, text: str) -> str | None:
        """The full name of a field, label or metadata entry. None for any other text."""
        if text in _FIELD_NAMES and text not in _OVERRIDABLE:
            return _ALIASES.get(text, text)
        if text.startswith(_LABEL) or text in self._prefixed.values():
            return text
        lower = text.lower()
        is_field = text not in self.keys and lower in _FIELD_NAMES
        return self._prefixed.get(text) or (_ALIASES.get(lower, lower) if is_field else None)

    def read(self, places: Places, name: str) -> Value:
        """The value of a name that ``full`` has given, for each episode."""
        if name.startswith(_LABEL):
            name = name.removeprefix(_LABEL)
            return of_objects(label_column(places, name), self._label_values(name))
        if name.startswith(_METADATA):
            per_shard = [entries.get(name.removeprefix(_METADATA)) for entries in self._metadata]
            return of_objects(np.fromiter(per_shard, object)[places.shard], per_shard)
        if name == "seed":
            return of_objects(np.fromiter(map(seed_of, starts(places)), object), [0])
        column = field(places, name)
        if name == "writer":
            return of_objects(column, [0])
        precision = _reward_precision(places) if name == "total_reward" else {}
        return Value(column[:, None], True, precision)

    def unknown(self, name: Name, is_in_step: bool) -> QueryError:
        """The error for a name that means nothing, with a hint at what was meant."""
        known = [*self.keys, *_FIELD_NAMES, *self._prefixed, *self.user_names]
        hint = nearest(name.text, sorted(self.keys, key=len) if is_in_step else known)
        if self.full(name.text.partition("/")[0]):
            hint = " To divide, put spaces around the /."
        elif name.is_bare and not is_in_step:
            hint += f" For a label that no episode has yet, write label.{name.text}."
        problem = f"there is no key, field or label {name.text!r}.{hint}"
        return QueryError(problem, name.position)

    def _label_values(self, name: str) -> list[object]:
        return [value for shard in self._shards for value in shard.labels.values(name)]

    def _label_texts(self) -> list[str]:
        """The texts that labels have as their values."""
        values = (value for name in label_names(self._shards) for value in self._label_values(name))
        return sorted({value for value in values if isinstance(value, str)})

    def advice_on_quotes(self, query: str) -> str:
        """A hint for an error, if the query has a name or text without the quotes it needs."""
        spellings = {text: spelled_text(text) for text in self._label_texts()}
        spellings |= {name: spelled_name(name) for name in (*self.keys, *self._prefixed)}
        for text, spelled in spellings.items():
            is_bare = re.search(rf"(?<![\w`'\"/]){re.escape(text)}(?![\w`'\"/])", query)
            if is_bare and spelled and spelled_name(text) != text and spelled_number(text) is None:
                return f" Write {text} with its quotes: {spelled}"
        return ""

    def completions(self, has_success: bool) -> list[tuple[str, str]]:
        """What a query can name, as it must be written, each with its kind."""
        fields = [name for name in _FIELD_NAMES if name not in _ALIASES.values()]
        words = [(name, "field") for name in fields + ["success"] * has_success]
        for full in self.user_names:
            kind, _, name = full.partition(".")
            words.append((f"{kind}.{spelled_name(name)}", kind))
        texts = filter(None, map(spelled_text, self._label_texts()[:_MOST_TEXTS]))
        words += [(text, "text of a label") for text in texts]
        words += [(f"{function}(", "function") for function in FUNCTIONS]
        entries = []
        for name, key in self.keys.items():
            shard = self.first_shard_with(key)
            shape, written = list(shard.schema[key].shape), spelled_name(name)
            words.append((written, f"key {shape}" if shape else "key"))
            if shape[-1:] == [len(dimensions := self.dimension_names(key, shard))]:
                quoted = filter(None, (spelled_entry(str(dimension)) for dimension in dimensions))
                entries += [(f"{written}[{entry}]", "entry") for entry in quoted]
        return words + entries

    def first_shard_with(self, key: Key) -> Shard:
        return next(shard for shard in self._shards if key in shard.schema)

    def is_known(self, text: str) -> bool:
        return text in self.keys or self.full(text) is not None

    def value_names(self, key: Key) -> list[str]:
        """The names of the values that a discrete key can take."""
        shard = self.first_shard_with(key)
        info, names = shard.schema[key], self.dimension_names(key, shard)
        is_per_entry = is_float(info.dtype) and math.prod(info.shape) > 1
        return [] if is_per_entry else names

    def is_one_hot(self, key: Key) -> bool:
        """Whether a discrete key has one entry for each of its named values."""
        shape = self.first_shard_with(key).schema[key].shape
        return len(self.value_names(key)) > 1 and shape[-1:] == (len(self.value_names(key)),)

    def dimension_names(self, key: Key, shard: Shard) -> list[str]:
        candidates = (names_of(key, source.header) for source in (shard, *self._shards))
        return next(filter(None, candidates), [])

    def entries(self, name: Name, key: Key, shard: Shard, shape: tuple[int, ...]) -> Array | None:
        """The positions that the name's index picks in the key's flattened value. None for all."""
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
        index = [slice(None) if isinstance(part, str) else part for part in name.index]
        index += [slice(None)] * (len(shape) - len(index))
        for text in (part for part in name.index if isinstance(part, str)):
            axis, entry = self._named_entry(text, name, key, shard, shape)
            if index[axis] != slice(None):
                problem = f"{text!r} is on an axis that has an index already."
                raise QueryError(problem, name.position)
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
        """The axis and index of a name: a dimension on the last axis, an agent on the first."""
        known: list[str] = []
        for axis, named_key in ((-1, key), (0, ("agents",))):
            if len(texts := self.dimension_names(named_key, shard)) == shape[axis]:
                if text in texts:
                    return axis, texts.index(text)
                known += map(str, texts)
        hint = nearest(text, known) or " Its dimensions have no names: use a number, or names=."
        raise QueryError(f"{name.text!r} has no dimension {text!r}.{hint}", name.position)
