"""What the page is sent of an episode: its description as JSON, and its values as typed arrays."""

from __future__ import annotations

import json
import math
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.dtypes import (
    Array,
    Key,
    is_float,
    is_one_hot,
    key_name,
    key_names,
    ranked,
    without_next,
)
from recordkit.errors import InputError
from recordkit.pictures.clip import read_unfinished
from recordkit.reading import meanings
from recordkit.reading.cameras import Camera, find, run_of, steps_and_end, unfinished_clips
from recordkit.reading.episode import Episode
from recordkit.reading.facts import places_of
from recordkit.reading.folders import home_of
from recordkit.reading.pairs import Pairs
from recordkit.reading.query.names import seed_of, starts

_ALIGNMENT = 8
_MOST_CHOICES = 256
# The usual names of keys that have an entry for each action.
_PER_ACTION = ("logits", "probs", "action_value", "q_values", "action_mask")


def as_json(value: object) -> str:
    """Compact JSON of nested values and arrays. JSON has no NaN or infinity, so those are text."""
    return json.dumps(_plain(value), separators=(",", ":"))


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and np.isfinite(value).all():
        return value.tolist()
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def array_type(dtype: np.dtype[Any]) -> str:
    """The narrowest of the page's types of array that holds such values."""
    if dtype.name in ("uint8", "int64", "uint64"):
        return dtype.name
    if dtype.name == "bool":
        return "uint8"
    return "float32" if dtype.itemsize <= (4 if is_float(dtype) else 2) else "float64"


def flat_values(episode: Episode, key: Key, rows: slice) -> Array:
    """A key as ``[steps, entries]``, masked where a step lacks it. Complex numbers give moduli."""
    values = episode.read(key, rows)
    values = values.reshape(len(values), math.prod(values.shape[1:]))
    magnitudes: Array = abs(values) if values.dtype.kind == "c" else values
    return magnitudes


def rectangle(episode: Episode, key: Key, rows: range, entries: range) -> Iterator[bytes]:
    """Some entries of some steps, then a byte for each step that says whether it has the key.

    Zeros follow up to a multiple of 8 bytes, so that another rectangle can come next.
    """
    if episode.schema[key].dtype.hasobject:
        raise InputError(f"{key_name(key)!r} is no table of numbers. Ask for it as text.")
    dtype, size = np.dtype(array_type(episode.schema[key].dtype)), episode.pieces()[0].stop
    for start in range(rows.start, rows.stop, size):
        values = flat_values(episode, key, slice(start, min(start + size, rows.stop)))
        yield np.ma.getdata(values)[:, entries.start : entries.stop].astype(dtype).tobytes()
    yield episode.present(key)[rows.start : rows.stop].tobytes()
    yield bytes(-len(rows) * (len(entries) * dtype.itemsize + 1) % _ALIGNMENT)


def texts(episode: Episode, key: Key, rows: range) -> list[str | None]:
    """Each step's value as text, or None if it has none: for keys not of numbers of one shape."""
    values = np.ma.getdata(episode.read(key, slice(rows.start, rows.stop)))
    present = episode.present(key)[rows.start : rows.stop]
    return [str(value) if is_set else None for value, is_set in zip(values, present, strict=True)]


def _describe_key(episode: Episode, key: Key, name: str) -> dict[str, Any]:
    actions, info, names = episode.action_keys, episode.schema[key], episode.names(key)
    kind, role = _kind(episode, key, key in actions), _role(episode, key, actions)
    is_per_action = (kind == "probabilities" and role == "other") or key[-1] in _PER_ACTION
    if is_per_action and names is None and actions:
        names = episode.names(actions[0])
    do_names_fit = kind == "choice" or info.shape[-1:] == (len(names or ()),)
    return {
        "name": name,
        "shape": info.shape,
        "type": array_type(info.dtype),
        "kind": kind,
        "role": role,
        "isResult": key[0] == "next",
        "names": names if do_names_fit else None,
        "rows": _row_names(episode, key, kind),
        "start": meanings.space_of(key, episode.provenance).get("start", 0),
    }


def _kind(episode: Episode, key: Key, is_action: bool) -> str:
    """One of text, picture, one-hot, flag, choice, probabilities and number."""
    info = episode.schema[key]
    if info.dtype.hasobject:
        return "text"
    if episode._meanings.layout(key):
        return "picture"
    is_wide = bool(info.shape) and 1 < info.shape[-1] <= _MOST_CHOICES
    space = meanings.space_of(key, episode.provenance).get("type")
    is_by_entry = space in ("Box", "MultiBinary", "MultiDiscrete")
    may_choose = is_action and is_wide and not is_by_entry and "Categorical" not in str(space)
    if may_choose and is_one_hot(_sample(episode, key)):
        return "one-hot"
    if info.dtype.kind == "b":
        return "flag"
    if info.dtype.kind in "iu":
        names = episode.names(key)
        names_entries = is_wide and info.shape[-1] == len(names or ())
        is_choice = (is_action and space != "Box") or (names and not names_entries)
        return "choice" if is_choice and not (names_entries and is_by_entry) else "number"
    is_shares = is_wide and is_float(info.dtype) and _sums_to_one(_sample(episode, key))
    return "probabilities" if is_shares else "number"


def _sample(episode: Episode, key: Key) -> Array:
    """The values of the first steps that have the key."""
    first = int(episode.present(key).argmax())
    values = episode.read(key, slice(first, first + min(episode.pieces()[0].stop, 256)))
    present = ~np.ma.getmaskarray(values).reshape(len(values), -1).any(1)
    return np.asarray(np.ma.getdata(values)[present].real, np.float64)


def _sums_to_one(values: Array) -> bool:
    """Values that are all 0 or 1 are a code, and not probabilities."""
    is_graded = ((values > 0) & (values < 1)).any()
    return bool(is_graded and (values >= 0).all() and np.allclose(values.sum(-1), 1, atol=0.02))


def _role(episode: Episode, key: Key, actions: list[Key]) -> str:
    """One of action, reward, term (a part of the reward), observation and other."""
    if key in actions:
        return "action"
    if key in episode.reward_keys:
        return "reward"
    if key in episode._meanings.reward_terms:
        return "term"
    return "observation" if key[0] == "next" or ("next", *key) in episode else "other"


def _row_names(episode: Episode, key: Key, kind: str) -> list[str] | None:
    """The names of the agents along a key's first axis, or None if that axis is not of agents."""
    shape = episode.schema[key].shape
    path = without_next(key)
    if kind in ("text", "picture") or not shape:
        return None
    entry_names = episode.names(key)
    if len(shape) == 1 and kind != "choice" and entry_names and len(entry_names) == shape[0]:
        return None
    groups = [path[:end] for end in range(len(path) - 1, 0, -1)]
    is_grouped = any(episode._group_shape(group)[:1] == shape[:1] for group in groups)
    for group in [*groups, ("agents",)]:
        names = meanings.names_of(group, episode.provenance)
        if not names or len(names) != shape[0] or len(names) == 1 or path[0] in names:
            continue
        is_one_each = kind in ("choice", "flag") or key in episode.reward_keys
        if is_grouped or group in groups or len(shape) > 1 or is_one_each:
            return list(map(str, names))
    return [f"{path[0]} {index}" for index in range(shape[0])] if is_grouped else None


def size_of(episode: Episode, key: Key) -> int:
    return math.prod(episode.schema[key].shape)


_BASIC = ("id", "total_reward", "length", "end", "env", "number", "worker", "global_step", "reason")


def basic_fields(episode: Episode) -> dict[str, object]:
    """What the page shows of an episode in any list."""
    return {name: getattr(episode, name) for name in _BASIC}


def describe_pairs(pairs: Pairs) -> list[dict[str, object]]:
    """What the page lists of each pair: its episodes' ids and values, and the seed of its start."""
    seeds = map(seed_of, starts(places_of(pairs.a)))
    names = ("a", "b", "valueA", "valueB", "difference", "seed")
    columns = pairs.a.values("id"), pairs.b.values("id"), *pairs.values.T, pairs.differences, seeds
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def stored_cameras(episode: Episode) -> list[Camera]:
    """Its cameras, unfinished clips included, with a picture for each stored step and the end."""
    run = run_of(episode.path) or home_of(episode.path)
    return find(episode, steps_and_end(episode), [*map(read_unfinished, unfinished_clips(run))])


def title_of(recording: Path) -> str:
    """The name of a recording's run, with the recording's tag unless that is a default."""
    home = home_of(recording)
    is_plain = home == recording or recording.name in ("train", "episodes")
    return home.name if is_plain else f"{home.name} · {recording.name}"


def overview(
    episode: Episode, cameras: Sequence[Camera], obstacle: str | None, shown: Container[Key]
) -> dict[str, Any]:
    """All that the page needs to open an episode, for the keys in ``shown``.

    ``obstacle`` says why there are no cameras, if there are none.
    """
    names = key_names(episode.schema)
    described = {key: _describe_key(episode, key, names[key]) for key in names if key in shown}
    steps, rewards = steps_and_end(episode), episode.rewards
    faults = _non_finite(episode, [key for key in described if described[key]["kind"] != "picture"])
    is_even = steps[-1] - steps[0] == episode.stored_steps
    return basic_fields(episode) | {
        "run": title_of(episode.path),
        "name": episode.provenance.get("env"),
        "labels": episode.labels,
        "count": episode.stored_steps,
        "thinned": episode.thinned,
        "firstStep": steps[0],
        "steps": None if is_even else steps,
        "fps": episode._playing_fps,
        "knowsRate": episode.fps is not None,
        "cameras": [camera.name for camera in cameras],
        "drawn": [camera.name for camera in cameras if camera.is_drawn],
        "unfinished": [
            camera.name
            for camera in cameras
            if any("unfinished" in clip.info for clip in camera.clips)
        ],
        "obstacle": obstacle,
        "described": list(described.values()),
        "returns": {
            key_name(key if isinstance(key, tuple) else (key,)): sums.ravel()
            for key, sums in episode.returns.items()
        },
        "faults": faults,
        "lowest": steps[ranked(rewards).argmin()] + 1 if len(rewards) else 0,
        "fromReset": episode.from_reset,
    }


def totals(episode: Episode, rows: range) -> bytes:
    """For each step its reward over all agents, and the return after it, as float64."""
    both = np.stack([episode.rewards, episode.running_return], 1)[rows.start : rows.stop]
    return both.astype(np.float64).tobytes()


def _non_finite(episode: Episode, keys: Sequence[Key]) -> list[dict[str, Any]]:
    """Each key's first NaN or infinity: its entry, and the step at which it was seen or reached."""
    names, faults = key_names(episode.schema), []
    for key in keys:
        if not (is_float(episode.schema[key].dtype) and size_of(episode, key)):
            continue
        is_new = np.ones(episode.stored_steps, bool)
        if ("next", *key) in episode:  # What the step before gave has been counted there.
            is_new[1:] = (np.diff(episode.steps) != 1) | ~episode.present(("next", *key))[:-1]
        for piece in episode.pieces():
            rows = np.flatnonzero(is_new[piece]) + piece.start
            if not len(rows):
                continue
            values = flat_values(episode, key, slice(rows[0], rows[-1] + 1))
            is_bad = ~np.isfinite(np.ma.filled(values, 0))
            hits = np.intersect1d(np.flatnonzero(is_bad.any(1)) + rows[0], rows)
            if len(hits):
                step = episode.steps[hits[0]] + (key[0] == "next")
                first = {"step": step, "entry": is_bad[hits[0] - rows[0]].argmax()}
                faults.append({"key": names[key], **first})
                break
    return sorted(faults, key=lambda fault: fault["step"])
