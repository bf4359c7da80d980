"""The numbers of each episode among which ``explain`` searches, each with its query."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import stats

from recordkit._base.dtypes import FLAGS, SUCCESS_KEYS, Array, Key, key_names
from recordkit.reading.meanings import mentions_reward
from recordkit.reading.query.names import Names
from recordkit.reading.query.syntax import names_in, parse, spelled_name, spelled_text
from recordkit.reading.recording import Recording
from recordkit.reading.tables import MOST_COLUMNS, entry_names

_MOST_TEXTS = 32
_BOOKKEEPING = (*FLAGS, "is_init", "step_count", "traj_ids", "traj_count")


class Feature(NamedTuple):
    """A query with its value in each episode. ``source`` is the entry or label that it reads."""

    query: str
    values: Array
    source: str
    is_of_start: bool
    is_condition: bool = False

    def beyond(self, sign: int, limit: float) -> str:
        """The query for its being above ``limit``, or for ``sign`` -1 below it."""
        if self.is_condition:
            return self.query if sign > 0 else f"not {self.query}"
        if not np.nansum(self.values % 1):
            whole = math.floor(limit) + 1 if sign > 0 else math.ceil(limit) - 1
            return f"{self.query} {'>=' if sign > 0 else '<='} {whole}"
        return f"{self.query} {'>' if sign > 0 else '<'} {limit}"


def features_of(episodes: Recording, condition: str) -> list[Feature]:
    """Those that merely restate the condition, the reward or the length are left out."""
    named = _named_in(episodes, condition)
    found = [*_of_steps(episodes), *_of_labels(episodes)]
    found = [it for it in found if it.source not in named and len(np.unique(it.values)) > 1]
    if not found:
        return []
    ranks = stats.rankdata([np.nan_to_num(it.values) for it in found], axis=1)
    restates = np.zeros(len(found), bool)
    for outcome in map(episodes.values, ("return", "length")):
        own = stats.rankdata(np.nan_to_num(outcome))
        # A yes or no that decides the return is a cause, and not the return under another name.
        if len(np.unique(own)) > 2:
            with np.errstate(all="ignore"):
                restates |= np.abs(stats.zscore(ranks, axis=1) @ stats.zscore(own)) > 0.9999 * len(
                    own
                )
    timed_out = episodes.values("end = truncated")
    restates |= [np.array_equal(it.values, timed_out) and not it.is_of_start for it in found]
    return [feature for feature, is_out in zip(found, restates, strict=True) if not is_out]


def _source(key: Key, entry: int) -> str:
    return f"{key[key[0] == 'next' :]} {entry}"


def _named_in(episodes: Recording, condition: str) -> set[str]:
    names, sources = Names(episodes._places.shards), {"label.original_return"}
    for name in names_in(parse(condition)):
        sources |= {names.full(name.text) or "", f"label.{name.text}"}
        if (key := names.keys.get(name.text)) in episodes.schema:
            assert key is not None
            shard = next(it for it in episodes._places.shards if key in it.schema)
            shape = episodes.schema[key].shape
            entries = names.entries(name, key, shard, shape)
            chosen = range(math.prod(shape)) if entries is None else entries.tolist()
            sources |= {_source(key, entry) for entry in chosen}
    return sources


def _of_steps(episodes: Recording) -> Iterator[Feature]:
    schema, names, meanings = episodes.schema, key_names(episodes.schema), episodes[0]._meanings
    for key, info in schema.items():
        own = key[key[0] == "next" :]
        is_outcome = key in (*SUCCESS_KEYS, *meanings.rewards) or mentions_reward(key)
        is_small = not info.varies and 0 < math.prod(info.shape) <= MOST_COLUMNS
        if is_outcome or key[-1] in _BOOKKEEPING or own in meanings.pictures or "`" in names[key]:
            continue
        if not is_small or info.dtype.kind not in "biuf":
            continue
        # An observation is read at the start, and from then on as the steps give it.
        is_start = key == own and ("next", *key) in schema
        functions = ("first",) if is_start else ("last", "min", "max")
        for function, table in _reduced(episodes, key, functions).items():
            for entry, index in enumerate(entry_names(episodes, key)):
                text = f"{function}({spelled_name(names[key])}{index})"
                source = _source(key, entry)
                yield Feature(text, table[:, entry], source, is_start, info.dtype == bool)


def _reduced(episodes: Recording, key: Key, functions: tuple[str, ...]) -> dict[str, Array]:
    shape = (len(episodes), math.prod(episodes.schema[key].shape))
    tables, is_new = (
        {name: np.full(shape, np.nan) for name in functions},
        np.ones(len(episodes), bool),
    )
    for block in episodes.blocks([key]):
        values = block[key].reshape(len(block), -1)
        if np.ma.isMaskedArray(values):
            values = np.ma.filled(values.astype(float), np.nan)
        firsts = np.flatnonzero(np.diff(block.episode, prepend=-1))
        at = block.episode[firsts]
        if "first" in tables:
            tables["first"][at[is_new[at]]], is_new[at] = values[firsts[is_new[at]]], False
            continue
        tables["last"][at] = values[np.append(firsts[1:], len(values)) - 1]
        for name, merge in (("min", np.fmin), ("max", np.fmax)):
            tables[name][at] = merge(tables[name][at], merge.reduceat(values, firsts))
    return {name: table.clip(-1e300, 1e300) for name, table in tables.items()}


def _of_labels(episodes: Recording) -> Iterator[Feature]:
    for name, column in episodes.labels.items():
        source, kinds = f"label.{name}", set(map(type, column)) - {type(None)}
        text = f"label.{spelled_name(name)}"
        if "`" in name or name == "success":
            continue
        if str not in kinds:
            values = episodes.values(text).astype(float)
            is_flag = kinds == {bool}
            yield Feature(text, np.nan_to_num(values) if is_flag else values, source, True, is_flag)
            continue
        words = Counter(word for word in column if isinstance(word, str) and spelled_text(word))
        for word, count in words.most_common(_MOST_TEXTS):
            if count > 1:
                values = (column == word).astype(float)
                yield Feature(f"{text} = {spelled_text(word)}", values, source, True, True)
