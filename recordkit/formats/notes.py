"""The notes that an export keeps on each episode, from which an import restores it.

They hold what the format has no place of its own for. docs/datasets.md lists their entries.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from recordkit._base.dtypes import FLAGS, Key, key_name
from recordkit.errors import FormatError, InputError
from recordkit.formats import layouts
from recordkit.formats.dataset import Arrays, Dataset, Trajectory
from recordkit.formats.job import Job
from recordkit.reading.episode import Episode
from recordkit.reading.query.names import field, starts
from recordkit.reading.recording import places_of
from recordkit.store.privacy import cleaned_start, for_sharing

# The name of the attribute, column or file that has them.
NAME = "recordkit"
Notes = dict[str, Any]
# By the path of each array in the file: the key of its first row, and for an array that has a row
# more, that of its second. Either may be None.
Places = Mapping[str, Sequence[Key | None]]
_HEADER = {"env": str, "fps": int | float, "names": dict, "metadata": dict, "keys": dict}
_TERMINATIONS = (("next", "terminated"), ("terminations",), ("terminated",))
# These hold only where the values are written as they are, with one-hot actions as such.
_SPACES = {"spaces": dict, "specs": dict, "dtypes": dict}


def is_root_flag(key: Key) -> bool:
    """Whether it is one of the env's own done flags, as against an agent's."""
    return key[key[0] == "next" :] in [(flag,) for flag in FLAGS]


def last_flags(episode: Episode) -> tuple[bool, bool]:
    """Whether it terminated, and whether it was truncated. It may have done both."""
    is_terminated, key = episode.end == "terminated", ("next", "truncated")
    did_both = is_terminated and key in episode and bool(episode.read(key, slice(-1, None)).all())
    return is_terminated, did_both or episode.end == "truncated"


def _notes(
    flags: tuple[bool, bool], start: Mapping[str, Any] | None, header: Any, places: Places | None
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
    """For a format that has flags at the last step only. Its steps begin at ``first``."""
    header, flag = job.header_of(episode), ("next", "terminated")
    if flag in episode and np.ma.filled(episode[flag], 0)[:-1].any():
        job.lose("a termination before an episode's last step is left out")
    start = cleaned_start(episode._stored_start(), for_sharing(episode.provenance))
    entries = {name: header.get(name) for name in (_HEADER if places else ("env", "metadata"))}
    is_from_reset = episode.from_reset and not first
    return _notes(last_flags(episode), start if is_from_reset else None, entries, places)


def describe_all(job: Job, places: Places) -> list[Notes]:
    """For a format that has every key as it is. It opens one episode of each shard, and no more."""
    stored, shards = places_of(job.episodes), {}
    for shard, positions, _ in stored.by_shard():
        header = job.header_of(job.episodes[int(positions[0])])
        entries = {name: header.get(name) for name in _HEADER | _SPACES}
        shards[shard] = entries, for_sharing(shard.header)
    columns = (stored.shard, field(stored, "end"), field(stored, "from_reset"), starts(stored))
    described = []
    for number, end, is_from_reset, start in zip(*columns, strict=True):
        entries, clean = shards[stored.shards[number]]
        own = cleaned_start(start, clean) if is_from_reset else None
        described.append(_notes((end == "terminated", end == "truncated"), own, entries, places))
    return described


def parse(text: Any, name: str) -> Notes | None:
    try:
        return None if text is None else dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise FormatError(f"The entry {NAME!r} of {name} is damaged: {error}.") from error


def apply(notes: Notes | None, found: Trajectory, arrays: Arrays, name: str) -> Trajectory:
    """Give a trajectory all that its notes say, but for the places of its arrays.

    The file's own flag wins if someone has changed it.
    """
    if notes is None:
        return found
    try:
        terminated, truncated = bool(notes["terminated"]), bool(notes["truncated"])
        found.is_only_done, found.from_reset = False, bool(notes["from_reset"])
        found.seed = None if notes["seed"] is None else int(notes["seed"])
        found.options, header = notes["options"], dict(notes["header"])
    except (KeyError, ValueError, TypeError) as error:
        raise FormatError(f"The entry {NAME!r} of {name} is damaged: {error!r}.") from error
    flags = next((arrays[key] for key in _TERMINATIONS if key in arrays), None)
    if flags and terminated != np.ma.filled(flags.read(len(flags) - 1, len(flags)), 0).all():
        terminated, truncated = not terminated, terminated
    found.is_terminated, found.is_truncated = terminated, truncated
    kinds = _HEADER | _SPACES
    found.header |= {key: it for key, it in header.items() if isinstance(it, kinds.get(key, ()))}
    return found


def restore(notes: Notes | None, arrays: Arrays, count: int, name: str) -> Trajectory | None:
    """The episode under its own keys, unless there are no notes or the arrays have been changed."""
    places = (notes or {}).get("places")
    if not isinstance(places, dict):
        return None
    found = apply(notes, Trajectory(count), arrays, name)
    # A cut episode's flags are made anew, since the tensordict export has truncated it.
    keeps_flags = found.is_terminated or found.is_truncated
    for path, rows in arrays.items():
        keys = places.get(key_name(path))
        if not isinstance(keys, list) or (keys and rows.shape[:1] != (count + len(keys) - 1,)):
            return None
        for first, key in enumerate(tuple(map(str, key or ())) for key in keys):
            if key and (not is_root_flag(key) or (keeps_flags and key[0] == "next")):
                group = found.outputs if key[0] == "next" else found.inputs
                group[key[key[0] == "next" :]] = rows.part(first, first + count)
    found.observation_keys = [key for key in found.meanings().observations if key in found.inputs]
    return found


# npz and tensordict have one list for all episodes. An entry has only what differs from the last.


def as_list(notes: Iterable[Notes]) -> str:
    changes = (
        {name: value for name, value in own.items() if before.get(name, ...) is not value}
        for before, own in itertools.pairwise(itertools.chain([{}], notes))
    )
    return json.dumps({"episodes": list(changes)})


def listed_dataset(format: str, text: Any, given: Arrays, name: str) -> Dataset | None:
    """Of arrays with the episodes end to end, if their rows still are as the list of notes says."""
    try:
        changes = (parse(text, name) or {}).get("episodes", ())
        listed: list[Notes] = list(itertools.accumulate(changes, lambda before, own: before | own))
        lengths = [int(notes["length"]) for notes in listed]
        # Each row has the id of its episode, in an array of this name.
        ids = given.get(tuple(listed[0]["ids"].split("/"))) if listed else None
        expected = np.repeat([int(notes["id"]) for notes in listed], lengths)
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        raise FormatError(f"The entry {NAME!r} of {name} is damaged: {error!r}.") from error
    if ids is None or not ids.shape or not np.array_equal(ids.read(0, len(ids)), expected):
        return None
    if any(notes.get("thinned") for notes in listed):
        raise InputError(f"{name} has thinned episodes, whose rows don't follow one another.")
    arrays, edges = layouts.with_masks(given), [0, *itertools.accumulate(lengths)]
    others = [key for key, rows in arrays.items() if rows.shape[:1] != (edges[-1],)]

    def one(index: int) -> Trajectory:
        own, rows = listed[index], edges[index : index + 2]
        parts = {key: array.part(*rows) for key, array in arrays.items() if key not in others}
        found = restore(own, parts, lengths[index], name)
        if found is None:  # An array was added or renamed. The counters of rows are no keys.
            values = {
                key: it for key, it in parts.items() if own["places"].get(key_name(key)) != []
            }
            found = apply(own, layouts.trajectory(values, name), values, name)
        return replace(found, left_out=found.left_out + list(map(key_name, others)))

    return Dataset(format, lengths, one)
