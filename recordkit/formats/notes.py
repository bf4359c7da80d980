"""The notes that an export keeps on each episode, from which an import restores it.

They hold what the format has no place of its own for. docs/datasets.md lists their entries.
"""

from __future__ import annotations

import itertools
import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from recordkit._base.dtypes import FLAGS, Key, key_name, without_next
from recordkit.errors import InputError
from recordkit.formats import layouts
from recordkit.formats.dataset import Arrays, Dataset, Trajectory, as_format_error
from recordkit.formats.job import Job
from recordkit.reading.episode import Episode
from recordkit.reading.facts import places_of
from recordkit.reading.query.names import field, starts
from recordkit.store.privacy import cleaned_start, for_sharing

# The name of the attribute, column or file that has the notes.
NAME = "recordkit"
Notes = dict[str, Any]
# By the path of each array in the file: the key that the array holds. An array with a row more than
# there are steps has two keys, which begin at its first and its second row. Either may be None.
Places = Mapping[str, Sequence[Key | None]]
_HEADER = {"env": str, "fps": int | float, "names": dict, "metadata": dict, "keys": dict}
_TERMINATIONS = (("next", "terminated"), ("terminations",), ("terminated",))
# These entries are true only of an export that keeps values as they are, one-hot actions included.
_SPACES = {"spaces": dict, "specs": dict, "dtypes": dict}


def is_root_flag(key: Key) -> bool:
    """Whether a key is one of the env's own done flags, as against an agent's."""
    return without_next(key) in [(flag,) for flag in FLAGS]


def last_flags(episode: Episode) -> tuple[bool, bool]:
    """Whether the episode terminated, and whether it was truncated. It may have done both."""
    is_terminated, key = episode.end == "terminated", ("next", "truncated")
    did_both = is_terminated and key in episode and bool(episode.read(key, slice(-1, None)).all())
    return is_terminated, did_both or episode.end == "truncated"


def _notes(
    flags: tuple[bool, bool], start: Mapping[str, Any] | None, header: object, places: Places | None
) -> Notes:
    """``start`` is None if the export doesn't begin at the episode's reset."""
    return {
        "terminated": flags[0],
        "truncated": flags[1],
        "from_reset": start is not None,
        "seed": start.get("seed", start.get("set_seed")) if start else None,
        "options": start.get("options") if start else None,
        "header": header,
        "places": places,
    }


def describe(job: Job, episode: Episode, places: Places | None, first: int = 0) -> Notes:
    """An episode's notes, for a format with flags only at the end. It begins at step ``first``."""
    header, flag = job.header_of(episode), ("next", "terminated")
    if flag in episode and np.ma.filled(episode[flag], 0)[:-1].any():
        job.lose("a termination before an episode's last step is left out")
    start = cleaned_start(episode._stored_start(), for_sharing(episode.provenance))
    entries = {name: header.get(name) for name in (_HEADER if places else ("env", "metadata"))}
    is_from_reset = episode.from_reset and not first
    return _notes(last_flags(episode), start if is_from_reset else None, entries, places)


def describe_all(job: Job, places: Places) -> list[Notes]:
    """All episodes' notes, for a format that keeps every key. One episode a shard is opened."""
    stored, shards = places_of(job.episodes), {}
    for shard, positions, _ in stored.by_shard():
        header = job.header_of(job.episodes[int(positions[0])])
        entries = {name: header.get(name) for name in _HEADER | _SPACES}
        shards[shard] = entries, for_sharing(shard.header)
    columns = (stored.shard, field(stored, "end"), field(stored, "from_reset"), starts(stored))
    described = []
    for number, end, is_from_reset, start in zip(*columns, strict=True):
        entries, clean = shards[stored.shards[number]]
        kept_start = cleaned_start(start, clean) if is_from_reset else None
        described.append(
            _notes((end == "terminated", end == "truncated"), kept_start, entries, places)
        )
    return described


def _reading(name: str) -> AbstractContextManager[None]:
    errors = KeyError, ValueError, TypeError, AttributeError
    return as_format_error(f"The entry {NAME!r} of {name} is damaged", *errors)


def parse(text: str | bytes | None, name: str) -> Notes | None:
    with _reading(name):
        return None if text is None else dict(json.loads(text))


def apply(notes: Notes | None, trajectory: Trajectory, arrays: Arrays, name: str) -> Trajectory:
    """Give a trajectory all that its notes say, but for the places of its arrays.

    If someone has changed the file's last termination flag, that flag wins over the notes.
    """
    if notes is None:
        return trajectory
    with _reading(name):
        terminated, truncated = bool(notes["terminated"]), bool(notes["truncated"])
        trajectory.is_only_done, trajectory.from_reset = False, bool(notes["from_reset"])
        trajectory.seed = None if notes["seed"] is None else int(notes["seed"])
        trajectory.options, header = notes["options"], dict(notes["header"])
    flags = next((arrays[key] for key in _TERMINATIONS if key in arrays), None)
    if flags and terminated != np.ma.filled(flags.read(len(flags) - 1, len(flags)), 0).all():
        terminated, truncated = not terminated, terminated
    trajectory.is_terminated, trajectory.is_truncated = terminated, truncated
    kinds = _HEADER | _SPACES
    trajectory.header |= {
        key: value for key, value in header.items() if isinstance(value, kinds.get(key, ()))
    }
    return trajectory


def restore(notes: Notes | None, arrays: Arrays, count: int, name: str) -> Trajectory | None:
    """The episode under its original keys, or None if it has no notes or its arrays changed."""
    places = (notes or {}).get("places")
    if not isinstance(places, dict):
        return None
    trajectory = apply(notes, Trajectory(count), arrays, name)
    # A cut episode's flags are made anew, since the tensordict export has truncated it.
    keeps_flags = trajectory.is_terminated or trajectory.is_truncated
    for path, rows in arrays.items():
        keys = places.get(key_name(path))
        if not isinstance(keys, list) or (keys and rows.shape[:1] != (count + len(keys) - 1,)):
            return None
        for first, key in enumerate(tuple(map(str, key or ())) for key in keys):
            if key and (not is_root_flag(key) or (keeps_flags and key[0] == "next")):
                group = trajectory.outputs if key[0] == "next" else trajectory.inputs
                group[without_next(key)] = rows.part(first, first + count)
    observed = trajectory.meanings().observations
    trajectory.observation_keys = [key for key in observed if key in trajectory.inputs]
    return trajectory


def as_list(notes: Iterable[Notes]) -> str:
    """All notes as one list, for npz and tensordict. An entry has what differs from the last."""
    changes = (
        {name: value for name, value in after.items() if before.get(name, ...) is not value}
        for before, after in itertools.pairwise(itertools.chain([{}], notes))
    )
    return json.dumps({"episodes": list(changes)})


def listed_dataset(format: str, text: bytes | None, stored: Arrays, name: str) -> Dataset | None:
    """Episodes that lie end to end, or None if the rows are no longer as the list of notes says."""
    with _reading(name):
        changes = (parse(text, name) or {}).get("episodes", ())
        listed: list[Notes] = list(itertools.accumulate(changes, operator.or_))
        lengths = [int(notes["length"]) for notes in listed]
        # Each row has the id of its episode, in an array of this name.
        ids = stored.get(tuple(listed[0]["ids"].split("/"))) if listed else None
        expected = np.repeat([int(notes["id"]) for notes in listed], lengths)
    if ids is None or not ids.shape or not np.array_equal(ids.read(0, len(ids)), expected):
        return None
    if any(notes.get("thinned") for notes in listed):
        raise InputError(f"{name} has thinned episodes, whose rows don't follow one another.")
    edges = [0, *itertools.accumulate(lengths)]
    arrays, left_out = layouts.with_row_count(layouts.with_masks(stored), edges[-1])

    def read(index: int) -> Trajectory:
        notes, (start, stop) = listed[index], edges[index : index + 2]
        parts = {key: rows.part(start, stop) for key, rows in arrays.items()}
        trajectory = restore(notes, parts, lengths[index], name)
        if trajectory is None:  # An array was added or renamed. The counters of rows are no keys.
            parts = {key: parts[key] for key in parts if notes["places"].get(key_name(key)) != []}
            trajectory = apply(notes, layouts.trajectory(parts, name), parts, name)
        trajectory.left_out += left_out
        return trajectory

    return Dataset(format, lengths, read)
