"""Finds episodes that start alike or that a clip shows, and where two episodes part."""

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

# How many episodes of a recording are looked at one by one, after the quick test has passed them.
_MOST_CANDIDATES = 200
_VALUES_AT_ONCE = 1 << 20


class Difference(NamedTuple):
    """Where two episodes first differ. ``entry`` is an index into the key's flattened value."""

    step: int
    key: Key
    entry: int


def same_start(episode: Episode, among: Recording) -> list[Episode]:
    """Others with the same first observation. Those with its seed come first, then the newest."""
    if not episode.from_reset:
        return []
    start = episode._stored_start()
    candidates = itertools.islice(_candidates(episode, among), _MOST_CANDIDATES)
    found = [each for each in candidates if each != episode and _starts_alike(episode, each)]
    return sorted(found, key=lambda each: each._stored_start() != start)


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


def _shared_columns(own: Shard, other: Shard) -> list[tuple[Column, Column]]:
    """The columns of the first observation that both store exactly, in one shape for all."""
    pairs = [
        (columns[0], other.columns[place])
        for place, columns in own.forms.items()
        if len(columns) == len(other.forms.get(place, ())) == 1
    ]
    return [
        (ours, theirs)
        for ours, theirs in pairs
        if ours.table == "starts" and ours.key != START and ours.key[-1] not in FLAGS
        if ours.shape == theirs.shape and {ours.encoding, theirs.encoding} <= {"raw", "zstd"}
    ]


def _changing_firsts(own: Shard, other: Shard) -> list[Key]:
    """The keys of the first observation that both have, and either has in several forms."""
    return [
        key
        for (table, key), columns in own.forms.items()
        if table == "starts" and (table, key) in other.forms and key[-1] not in FLAGS
        if len(columns) > 1 or len(other.forms[table, key]) > 1
    ]


def _candidates(episode: Episode, among: Recording) -> Iterator[Episode]:
    """Those whose uncompressed values agree, which is found for a whole shard at once."""
    own, own_row = episode._shard, np.array([episode._index])
    for shard, _, rows in reversed(list(among._places.by_shard())):
        columns = _shared_columns(own, shard)
        for ours, theirs in columns:
            if theirs.encoding == "raw" and own.present(ours, own_row)[0] and len(rows):
                rows, value = rows[shard.present(theirs, rows)], own.read(ours, own_row)
                parts = np.array_split(rows, len(rows) * value.size // _VALUES_AT_ONCE + 1)
                differs = [_differs(shard.read(theirs, part), value).any(1) for part in parts]
                rows = rows[~np.concatenate(differs)]
        if columns or _changing_firsts(own, shard):
            yield from (Episode(shard, row) for row in reversed(rows.tolist()))


def _starts_alike(episode: Episode, other: Episode) -> bool:
    own, theirs = episode._shard, other._shard
    own_row, their_row = np.array([episode._index]), np.array([other._index])
    differences = [
        _differs(own.read(ours, own_row), theirs.read(column, their_row)).any()
        for ours, column in _shared_columns(own, theirs)
        if own.present(ours, own_row)[0] and theirs.present(column, their_row)[0]
    ]
    if changing := _changing_firsts(own, theirs):
        first = own.values_at("starts", episode._index)
        second = theirs.values_at("starts", other._index)
        shared = [key for key in changing if key in first and key in second]
        differences += [_value_differs(first[key], second[key]) for key in shared]
    return other.from_reset and bool(differences) and not any(differences)


def _value_differs(first: Any, second: Any) -> Any:
    """Whether two values of any forms differ. Each is an array, or an object read from JSON."""
    are_arrays = [isinstance(value, np.ndarray | np.generic) for value in (first, second)]
    if not all(are_arrays):
        return any(are_arrays) or first != second
    return first.shape != second.shape or _differs(first[None], second[None]).any()


def _differs(first: Array, second: Array) -> Array:
    """``[rows, entries]``. NaN equals NaN, and what is missing differs from nothing.

    Floats are compared at the lower of their precisions, since a vector env may round them.
    """
    if first.dtype.kind == second.dtype.kind == "f":
        lower = min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)
        with np.errstate(over="ignore"):
            first, second = first.astype(lower, copy=False), second.astype(lower, copy=False)
    differs = (first != second) & ((first == first) | (second == second))
    return np.asarray(np.ma.filled(differs, False)).reshape(len(first), math.prod(first.shape[1:]))


def comparable_keys(first: Episode, second: Episode) -> list[Key]:
    """In the order of a step: what was seen, done and noted, and then what followed."""
    actions = first.action_keys
    keys = [
        key
        for key, info in first.schema.items()
        if (other := second.schema.get(key)) and key != TRAJECTORY
        if other.shape == info.shape or info.varies or other.varies
        if not (info.is_lossy or other.is_lossy)
    ]
    seen = [key for key in keys if ("next", *key) in first.schema and key not in actions]
    done = [key for key in keys if key in actions]
    noted = [key for key in keys if key[0] != "next" and key not in seen + done]
    return seen + done + noted + [key for key in keys if key[0] == "next"]


def step_shifts(first: Episode, second: Episode) -> tuple[int, int] | None:
    """What to add to each one's steps, so that equal steps are equally long after a reset.

    One that was joined late, as a flight recording is, counts its steps from there. That can be
    made up for only if the other is the same episode. Otherwise the result is None.
    """
    if first.from_reset and second.from_reset:
        return 0, 0
    envs = [(it._shard.header.get("env_id"), it.env) for it in (first, second)]
    later = int(second._start["env_step"]) - int(first._start["env_step"])
    if envs[0] != envs[1] or envs[0][0] is None or not -second.length < later < first.length:
        return None
    return max(-later, 0), max(later, 0)


def first_difference(
    first: Episode, second: Episode, shifts: tuple[int, int] = (0, 0)
) -> Difference | None:
    """Among the steps that both have stored, once ``shifts`` are added to them."""
    keys, size = comparable_keys(first, second), min(first.pieces()[0].stop, 256)
    steps, ours, theirs = np.intersect1d(
        first.steps + shifts[0], second.steps + shifts[1], return_indices=True
    )
    for start in range(0, len(steps), size):
        part, found = slice(start, start + size), []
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
                found.append(Difference(int(steps[part][row]), key, int(entry)))
        if found:
            return min(found, key=lambda each: each.step)
    return None


def _rows(episode: Episode, key: Key, rows: Array) -> Array:
    return episode.read(key, slice(rows[0], rows[-1] + 1))[rows - rows[0]]  # type: ignore[no-any-return]
