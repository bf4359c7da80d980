"""What the page says of two episodes together."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from recordkit._base.dtypes import key_names
from recordkit.errors import RecordkitError
from recordkit.page.episode import basic_fields, title_of
from recordkit.reading.episode import Episode
from recordkit.reading.likeness import comparable_keys, first_difference, same_start
from recordkit.reading.recording import open_recording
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


def difference(first: Episode, second: Episode) -> dict[str, Any]:
    if not (first.stored_steps and second.stored_steps and comparable_keys(first, second)):
        return {"isComparable": False}
    if (found := first_difference(first, second)) is None:
        return {"isComparable": True}
    name = key_names(first.schema)[found.key]
    return {"isComparable": True, "step": found.step, "key": name, "entry": found.entry}
