"""Finds episodes that start alike or that a clip shows, and where two episodes first differ."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from recordkit._base.dtypes import FLAGS, TRAJECTORY, Array, Key
from recordkit.reading.episode import Episode
from recordkit.reading.recording import Recording
from recordkit.store.format import START, Column
from recordkit.store.shard import Shard

# The most episodes that are compared one by one, of those that pass the test in ``_candidates``.
_MOST_CANDIDATES = 200
_VALUES_AT_ONCE = 1 << 20


class Difference(NamedTuple):
    """Where two episodes first differ. ``entry`` is an index into the key's flattened value."""

    step: int
    key: Key
    entry: int


def same_start(episode: Episode, among: Recording) -> list[Episode]:
    """The other episodes with this first observation: same seed first, then the newest."""
    if not episode.from_reset:
        return []
    start = episode._stored_start()
    candidates = itertools.islice(_candidates(episode, among), _MOST_CANDIDATES)
    matches = [other for other in candidates if other != episode and _starts_alike(episode, other)]
    return sorted(matches, key=lambda other: other._stored_start() != start)


def first_shown(among: Recording, info: dict[str, Any]) -> Episode | None:
    """The episode in which a clip with this ``info`` begins."""
    for shard, _, rows in among._places.by_shard():
        if shard.header.get("env_id") == info["env_id"]:
            starts = shard.table("starts")[rows]
            steps = info["ticks"][0][0] - starts["env_step"]
            is_running = (steps >= 0) & (steps < shard.outcomes["length"][rows])
            for row in rows[is_running & (starts["env"] == info["envs"][0])].tolist():
                return Episode(shard, row)
    return None


def _shared_start_columns(shard: Shard, other: Shard) -> list[tuple[Column, Column]]:
    """The first observation's columns that both shards store losslessly, in one shape."""
    pairs = [
        (columns[0], other.columns[place])
        for place, columns in shard.forms.items()
        if len(columns) == len(other.forms.get(place, ())) == 1
    ]
    return [
        (ours, theirs)
        for ours, theirs in pairs
        if ours.table == "starts" and ours.key != START and ours.key[-1] not in FLAGS
        if ours.shape == theirs.shape and {ours.encoding, theirs.encoding} <= {"raw", "zstd"}
    ]


def _changing_start_keys(shard: Shard, other: Shard) -> list[Key]:
    """The first observation's shared keys whose dtype or shape changes in either shard."""
    return [
        key
        for (table, key), columns in shard.forms.items()
        if table == "starts" and (table, key) in other.forms and key[-1] not in FLAGS
        if len(columns) > 1 or len(other.forms[table, key]) > 1
    ]


def _candidates(episode: Episode, among: Recording) -> Iterator[Episode]:
    """Yield the episodes whose uncompressed first values match, testing a shard at a time."""
    our_shard, our_row = episode._shard, np.array([episode._index])
    for shard, _, rows in reversed(list(among._places.by_shard())):
        columns = _shared_start_columns(our_shard, shard)
        for ours, theirs in columns:
            if theirs.encoding == "raw" and our_shard.present(ours, our_row)[0] and len(rows):
                rows, value = rows[shard.present(theirs, rows)], our_shard.read(ours, our_row)
                parts = np.array_split(rows, len(rows) * value.size // _VALUES_AT_ONCE + 1)
                differs = [_differs(shard.read(theirs, part), value).any(1) for part in parts]
                rows = rows[~np.concatenate(differs)]
        if columns or _changing_start_keys(our_shard, shard):
            yield from (Episode(shard, row) for row in reversed(rows.tolist()))


def _starts_alike(episode: Episode, other: Episode) -> bool:
    our_shard, their_shard = episode._shard, other._shard
    our_row, their_row = np.array([episode._index]), np.array([other._index])
    differences = [
        bool(_differs(our_shard.read(ours, our_row), their_shard.read(column, their_row)).any())
        for ours, column in _shared_start_columns(our_shard, their_shard)
        if our_shard.present(ours, our_row)[0] and their_shard.present(column, their_row)[0]
    ]
    if changing := _changing_start_keys(our_shard, their_shard):
        first = our_shard.values_at("starts", episode._index)
        second = their_shard.values_at("starts", other._index)
        shared = [key for key in changing if key in first and key in second]
        differences += [_value_differs(first[key], second[key]) for key in shared]
    return other.from_reset and bool(differences) and not any(differences)


def _value_differs(first: object, second: object) -> bool:
    """Whether two values of any forms differ. Each is an array, or an object read from JSON."""
    arrays = [value for value in (first, second) if isinstance(value, np.ndarray | np.generic)]
    if len(arrays) < 2:
        return bool(arrays) or first != second
    ours, theirs = (np.asarray(array)[None] for array in arrays)
    return ours.shape != theirs.shape or bool(_differs(ours, theirs).any())


def _differs(first: Array, second: Array) -> Array:
    """Mark the entries that differ, as ``[rows, entries]``. Masked ones and two NaNs don't.

    Floats are compared at the lower of their precisions, since a vector env may round them.
    """
    if first.dtype.kind == second.dtype.kind == "f":
        lower = min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)
        with np.errstate(over="ignore"):
            first, second = first.astype(lower, copy=False), second.astype(lower, copy=False)
    differs = (first != second) & ((first == first) | (second == second))
    return np.asarray(np.ma.filled(differs, False)).reshape(len(first), math.prod(first.shape[1:]))


def comparable_keys(first: Episode, second: Episode) -> list[Key]:
    """The keys that both store losslessly: observations, actions, annotations, then outputs."""
    actions = first.action_keys
    keys = [
        key
        for key, info in first.schema.items()
        if (other := second.schema.get(key)) and key != TRAJECTORY
        if other.shape == info.shape or info.varies or other.varies
        if not (info.is_lossy or other.is_lossy)
    ]
    observed = [key for key in keys if ("next", *key) in first.schema and key not in actions]
    acted = [key for key in keys if key in actions]
    annotated = [key for key in keys if key[0] != "next" and key not in observed + acted]
    return observed + acted + annotated + [key for key in keys if key[0] == "next"]


def first_difference(
    first: Episode, second: Episode, shifts: tuple[int, int] = (0, 0)
) -> Difference | None:
    """The first difference at a step that both have stored, with ``shifts`` added, or None."""
    keys, size = comparable_keys(first, second), min(first.pieces()[0].stop, 256)
    steps, ours, theirs = np.intersect1d(
        first.steps + shifts[0], second.steps + shifts[1], return_indices=True
    )
    for start in range(0, len(steps), size):
        part, differences = slice(start, start + size), []
        for key in keys:
            pair = _rows(first, key, ours[part]), _rows(second, key, theirs[part])
            if first.schema[key].varies or second.schema[key].varies:
                has_both = first.present(key)[ours[part]] & second.present(key)[theirs[part]]
                unequal = np.fromiter(map(_value_differs, *map(np.ma.getdata, pair)), bool)
                differs = (unequal & has_both)[:, None]
            else:
                differs = _differs(*pair)
            if differs.any():
                row, entry = np.unravel_index(differs.argmax(), differs.shape)
                differences.append(Difference(int(steps[part][row]), key, int(entry)))
        if differences:
            return min(differences, key=lambda difference: difference.step)
    return None


def _rows(episode: Episode, key: Key, rows: Array) -> Array:
    return episode.read(key, slice(rows[0], rows[-1] + 1))[rows - rows[0]]  # type: ignore[no-any-return]
