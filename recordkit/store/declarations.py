"""Parses what a shard declares: its columns, groups and layouts, and its episodes' ids."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from recordkit._base.dtypes import Array, Key
from recordkit.store import format as fmt


def checked_ids(ids: dict[str, Any], count: int) -> tuple[str, Array]:
    stem, numbers = ids["stem"], np.array(ids["numbers"])
    is_listed = numbers.ndim == 1 and numbers.dtype.kind == "i" and len(numbers) >= count
    # Exports name files after ids.
    if not (is_listed and isinstance(stem, str) and not set(stem) & set("/\\\0")):
        raise ValueError("its ids don't name its episodes")
    return stem, numbers


class Declarations(NamedTuple):
    """What a shard's ``keys.jsonl`` declares. A layout is the set of columns that a row has.

    By table and key, ``forms`` has a column for each form, and ``columns`` the first of those.
    """

    columns: Mapping[tuple[str, Key], fmt.Column]
    forms: Mapping[tuple[str, Key], Sequence[fmt.Column]]
    groups: Mapping[Key, dict[str, Any]]
    layouts: Sequence[frozenset[int]]

    @classmethod
    def of(
        cls,
        columns: Iterable[fmt.Column],
        groups: Mapping[Key, dict[str, Any]],
        layouts: Sequence[frozenset[int]],
    ) -> Declarations:
        forms: dict[tuple[str, Key], list[fmt.Column]] = {}
        for column in columns:
            forms.setdefault((column.table, column.key), []).append(column)
        return cls({place: listed[0] for place, listed in forms.items()}, forms, groups, layouts)


@functools.lru_cache(maxsize=32)
def declarations(text: bytes) -> Declarations:
    """The shards of a recording mostly have the same keys, so these are parsed once."""
    columns, groups, layouts = [], {}, []
    for entry in map(json.loads, text.splitlines()):
        if "layout" in entry:
            layouts.append(frozenset(entry["columns"]))
        elif "group" in entry:
            groups[tuple(entry["group"])] = entry
        else:
            entry.update(key=tuple(entry["key"]), shape=tuple(entry["shape"]))
            columns.append(fmt.Column(**entry))
    return Declarations.of(columns, groups, layouts)
