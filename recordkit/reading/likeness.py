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
from recordkit.store.format import START
from recordkit.store.shard import Shard

# The most episodes that are compared one by one, of those that pass the test in ``_candidates``.
_MOST_CANDIDATES = 200
_VALUES_AT_ONCE = 1 << 20
_Values = dict[Key, object]


class Difference(NamedTuple):
    """Where two episodes first differ. ``entry`` is an index into the key's flattened value."""

    step: int
    key: Key
    entry: int


def same_start(episode: Episode, among: Recording) -> list[Episode]:
    """The other episodes with this first observation: same seed first, then the newest."""
    if not episode.from_reset:
        return []
    first, start = episode._shard.values_at("starts", episode._index), episode._stored_start()
    candidates = itertools.islice(_candidates(episode, first, among), _MOST_CANDIDATES)
    matches = [other for other, wanted in candidates if _starts_with(other, wanted)]
    others = [other for other in matches if other != episode]
    return sorted(others, key=lambda other: other._stored_start() != start)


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


def _can_compare_starts(key: Key, shard: Shard, other: Shard) -> bool:
    """Whether both shards store a key of the first observation, in changing or in like forms."""
    ours, theirs = shard.forms["starts", key], other.forms.get(("starts", key))
    if not theirs or key == START or key[-1] in FLAGS:
        return False
    is_lossless = {ours[0].encoding, theirs[0].encoding} <= {"raw", "zstd"}
    return len(ours) > 1 or len(theirs) > 1 or (is_lossless and ours[0].shape == theirs[0].shape)


def _candidates(
    episode: Episode, first: _Values, among: Recording
) -> Iterator[tuple[Episode, _Values]]:
    """Yield the episodes whose uncompressed first values match, testing a shard at a time.

    Each comes with those of the episode's ``first`` values that it can be compared in.
    """
    for shard, _, rows in reversed(list(among._places.by_shard())):
        wanted = {
            key: first[key] for key in first if _can_compare_starts(key, episode._shard, shard)
        }
        for key in wanted:
            column, *later_forms = shard.forms["starts", key]
            is_plain = len(episode._shard.forms["starts", key]) == 1 and not later_forms
            if is_plain and column.encoding == "raw" and len(rows):
                rows, value = rows[shard.present(column, rows)], np.asarray(wanted[key])[None]
                parts = np.array_split(rows, len(rows) * value.size // _VALUES_AT_ONCE + 1)
                differs = [_differs(shard.read(column, part), value).any(1) for part in parts]
                rows = rows[~np.concatenate(differs)]
        if wanted:
            yield from ((Episode(shard, row), wanted) for row in reversed(rows.tolist()))


def _starts_with(episode: Episode, wanted: _Values) -> bool:
    first = episode._shard.values_at("starts", episode._index)
    differences = [_value_differs(wanted[key], first[key]) for key in wanted if key in first]
    return episode.from_reset and bool(differences) and not any(differences)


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
