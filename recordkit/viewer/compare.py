"""What the page says of two episodes together."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from recordkit._base.dtypes import key_names
from recordkit.errors import RecordkitError
from recordkit.page.episode import basic_fields, title_of
from recordkit.reading.episode import Episode
from recordkit.reading.likeness import comparable_keys, first_difference, same_start, step_shifts
from recordkit.reading.recording import Recording, open_recording
from recordkit.viewer.library import Library

_PER_RECORDING, _MOST_OFFERED = 3, 20


def offers(library: Library, episode: Episode) -> list[dict[str, Any]]:
    """Episodes with the same start. Those of other recordings come first."""
    found = []
    for name in library.contents()["recordings"]:
        with suppress(RecordkitError, OSError):  # Its own table says what is wrong with it.
            path = library.recording_path(name)
            alike = same_start(episode, open_recording(path, skip_damaged=True))
            about = {"rec": name, "run": title_of(path), "isOwn": path == episode.path}
            found += [basic_fields(each) | about for each in alike[:_PER_RECORDING]]
    return sorted(found, key=lambda each: each["isOwn"])[:_MOST_OFFERED]


def partner(own: Episode, other: Episode, successor: Episode, among: Recording) -> str | None:
    """The id of the episode to show beside ``successor``, when ``other`` was beside ``own``.

    That is one with its start, from the nearest point of training. If ``other`` had another start,
    it was chosen as a reference, and stays.
    """
    if other not in same_start(own, Recording.join([other])):
        return other.id
    alike = same_start(successor, among)
    return min(alike, key=lambda it: abs(it.global_step - other.global_step)).id if alike else None


def difference(first: Episode, second: Episode) -> dict[str, Any]:
    """``shifts`` align their steps, and ``lone`` has the keys that only one of them has."""
    names = key_names([*first.schema, *second.schema])
    lone = sorted(names[key] for key in first.schema.keys() ^ second.schema.keys())
    is_comparable = first.stored_steps and second.stored_steps and comparable_keys(first, second)
    shifts = step_shifts(first, second)
    about = {"isComparable": bool(is_comparable), "shifts": shifts, "lone": lone}
    if not (is_comparable and shifts) or (found := first_difference(first, second, shifts)) is None:
        return about
    step = found.step + (found.key[0] == "next")
    return about | {"step": step, "key": key_names(first.schema)[found.key], "entry": found.entry}
