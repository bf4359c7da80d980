"""Steps as an Arrow table, with a row for each step and a column for each entry of a key."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from recordkit._base.dtypes import (
    Array,
    Key,
    KeySpelling,
    distinct,
    key_names,
    matches,
    standard,
    without_next,
)
from recordkit.errors import InputError, require
from recordkit.reading.blocks import Block, known_key, require_one_form
from recordkit.reading.meanings import find_group, listed_keys
from recordkit.reading.query.names import Names
from recordkit.reading.query.syntax import spelled_entry

if TYPE_CHECKING:
    from recordkit.reading.recording import Recording

# A key with more entries than this is one column of lists.
MOST_COLUMNS = 1024


def entry_names(episodes: Recording, key: Key) -> list[str]:
    """The index of each of a key's entries as a query spells it, by name where it has one."""
    shape, shards = episodes.schema[key].shape, episodes._places.shards
    if math.prod(shape) == 1:
        return [""]
    texts = Names(shards).dimension_names(key, shards[0])
    texts = texts if len(texts) == shape[-1] else [""] * shape[-1]
    counts = Counter(texts)
    unique = (spelled_entry(text) if counts[text] == 1 else None for text in texts)
    last = [name or str(at) for at, name in enumerate(unique)]
    return [f"[{', '.join([*map(str, at[:-1]), last[at[-1]]])}]" for at in np.ndindex(shape)]


def chosen_keys(episodes: Recording, keys: Iterable[KeySpelling] | None) -> list[Key]:
    """The keys to tabulate, each with its ``"next"`` counterpart. By default all but pictures."""
    schema = episodes.schema
    if keys is None:
        pictures = episodes[0]._meanings.pictures if len(episodes) else ()
        return [key for key in schema if without_next(key) not in pictures]
    groups = [find_group(key, schema) for key in listed_keys(keys, schema)]
    for group in groups:
        if not any(matches(key, [group]) for key in schema):
            known_key(group, schema)  # It raises, and lists the keys.
    return [key for key in schema if matches(key, groups)]


class Table:
    """Turns blocks into Arrow batches: ``episode``, ``env``, ``step``, the keys, the labels."""

    def __init__(self, episodes: Recording, keys: list[Key], labels: Mapping[str, Array]) -> None:
        self._arrow, schema = require("pyarrow", "tables"), episodes.schema
        require_one_form(episodes._places, schema, keys)
        names, taken = key_names(schema), set[str]()
        if unfit := [names[key] for key in keys if schema[key].dtype.kind == "c"]:
            raise InputError(f"Arrow has no complex numbers. Leave out {unfit[0]!r}, with keys=.")
        self._infos, key_columns = {key: schema[key] for key in keys}, []
        for key, info in self._infos.items():
            is_wide = math.prod(info.shape) > MOST_COLUMNS
            key_columns += [
                names[key] + index for index in ([""] if is_wide else entry_names(episodes, key))
            ]
        key_columns = [distinct(name, taken) for name in key_columns]
        self._names = [
            *(distinct(name, taken) for name in ("episode", "env", "step")),
            *key_columns,
        ]
        self._names += [distinct(f"label.{name}", taken) for name in labels]
        columns = (episodes.values("id"), episodes.values("env"), *labels.values())
        self._of_episodes = [self._of_objects(column.tolist()) for column in columns]

    def _of_objects(self, items: list[object]) -> Any:
        """An Arrow array of bools or of numbers, or else of text if the types are mixed."""
        kinds = set(map(type, items)) - {type(None)}
        is_small = all(abs(item) < 2**53 for item in items if type(item) is int)
        is_plain = kinds == {bool} or (kinds and kinds <= {int, float} and is_small)
        return self._arrow.array(items) if is_plain else self._as_text(items)

    def _as_text(self, items: Iterable[object]) -> Any:
        texts = (
            item if item is None or isinstance(item, str) else json.dumps(item) for item in items
        )
        safe = [text and text.encode(errors="backslashreplace") for text in texts]
        return self._arrow.array(safe, self._arrow.string())

    def batch(self, block: Block) -> Any:
        ids, envs, *labels = (column.take(block.episode) for column in self._of_episodes)
        of_keys = [column for key in self._infos for column in self._columns(block[key])]
        columns = [ids, envs, self._arrow.array(block.steps), *of_keys, *labels]
        return self._arrow.RecordBatch.from_arrays(columns, self._names)

    def _columns(self, values: Array) -> Iterator[Any]:
        arrow, flat = self._arrow, np.ma.getdata(values).reshape(len(values), -1)
        is_missing = np.ma.getmaskarray(values).reshape(flat.shape)[:, :1].any(1)
        if flat.dtype == object:
            yield from (self._as_text(np.where(is_missing, None, entry)) for entry in flat.T)  # type: ignore[call-overload]
            return
        flat = flat.astype(standard(flat.dtype), copy=False)
        if (size := flat.shape[1]) > MOST_COLUMNS:
            mask = arrow.array(is_missing)
            lists = arrow.FixedSizeListArray.from_arrays(flat.ravel(), size, mask=mask)
            # Parquet cannot store a null in a column of lists of a fixed size.
            yield lists.cast(arrow.list_(lists.type.value_type))
        else:
            yield from (
                arrow.array(entry, mask=is_missing) for entry in np.ascontiguousarray(flat.T)
            )


def to_arrow(episodes: Recording, keys: Iterable[KeySpelling] | None) -> Any:
    if not episodes.stored_steps.sum():
        raise InputError("There are no steps to make a table of. Loosen the filter.")
    chosen = chosen_keys(episodes, keys)
    table = Table(episodes, chosen, episodes.labels)
    batches = map(table.batch, episodes.blocks(chosen))
    return require("pyarrow", "tables").Table.from_batches(batches)
