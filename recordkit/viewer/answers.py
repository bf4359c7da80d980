"""What the page says of two episodes or two evaluations, and of a filter's reasons and rate."""

from __future__ import annotations

import dataclasses
import functools
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.dtypes import key_names
from recordkit.errors import RecordkitError
from recordkit.page.episode import basic_fields, describe_pairs, title_of
from recordkit.reading.cameras import step_shifts
from recordkit.reading.episode import Episode
from recordkit.reading.likeness import comparable_keys, first_difference, same_start
from recordkit.reading.meanings import header_entry
from recordkit.reading.query.syntax import spelled_text
from recordkit.reading.recording import Recording, open_recording
from recordkit.viewer.library import Library, Snapshot, stamp_of_recording

_PER_RECORDING, _MOST_OFFERED = 3, 20


def offers(library: Library, episode: Episode) -> list[dict[str, Any]]:
    """The episodes that have this episode's start. Those of other recordings come first."""
    offered: list[dict[str, Any]] = []
    for name in library.contents()["recordings"]:
        with suppress(RecordkitError, OSError):  # Its own table says what is wrong with it.
            path = library.recording_path(name)
            alike = same_start(episode, open_recording(path, skip_damaged=True))
            about = {"rec": name, "run": title_of(path), "isOwn": path == episode.path}
            offered += [basic_fields(other) | about for other in alike[:_PER_RECORDING]]
    return sorted(offered, key=lambda offer: offer["isOwn"])[:_MOST_OFFERED]


def partner(current: Episode, other: Episode, successor: Episode, among: Recording) -> str | None:
    """The id of the episode to show beside ``successor``, when ``other`` was beside ``current``.

    That is an episode with the successor's start, from the point of training nearest to ``other``.
    If ``other`` did not share the start of ``current``, it was chosen as a reference, and stays.
    """
    if other not in same_start(current, Recording.join([other])):
        return other.id
    if not (alike := same_start(successor, among)):
        return None
    return min(alike, key=lambda episode: abs(episode.global_step - other.global_step)).id


def difference(first: Episode, second: Episode) -> dict[str, object]:
    """Where two episodes first differ. ``shifts`` align them, and ``lone`` keys are unshared."""
    names = key_names([*first.schema, *second.schema])
    lone = sorted(names[key] for key in first.schema.keys() ^ second.schema.keys())
    is_comparable = first.stored_steps and second.stored_steps and comparable_keys(first, second)
    shifts = step_shifts(first, second)
    about: dict[str, object] = {"isComparable": bool(is_comparable), "shifts": shifts, "lone": lone}
    change = first_difference(first, second, shifts) if is_comparable and shifts else None
    if change is None:
        return about
    step = change.step + (change.key[0] == "next")
    return about | {"step": step, "key": key_names(first.schema)[change.key], "entry": change.entry}


def evaluations(library: Library) -> list[dict[str, Any]]:
    """What can be compared: each evaluation, oldest first, and then the other recordings whole."""
    listed: list[dict[str, Any]] = []
    for name in library.contents()["recordings"]:
        with suppress(RecordkitError, OSError):  # Its own table says what is wrong with it.
            path = library.recording_path(name)
            version = hash(frozenset(stamp_of_recording(path).items()))
            about = {"rec": name, "title": title_of(path)}
            listed += [about | evaluation for evaluation in _evaluations_in(path, version)]
    return sorted(listed, key=lambda evaluation: evaluation.get("time", math.inf))


@functools.lru_cache(4096)
def _evaluations_in(path: Path, version: int) -> list[dict[str, Any]]:
    """A recording's evaluations, or else the whole of it.

    The page asks every few seconds, so a recording is opened again only for a new ``version``.
    """
    episodes = open_recording(path, skip_damaged=True)
    headers = (shard.header for shard in episodes._places.shards)
    calls = {header_entry(header, "metadata", "evaluation") for header in headers} - {None}
    listed = []
    for call in sorted(calls):
        where = f"metadata.evaluation = {spelled_text(str(call))}"
        if len(part := episodes.where(where)):
            step, time = part[0].global_step, part.values("time").max()
            listed.append({"where": where, "step": step, "time": time, "count": len(part)})
    return listed or [{"where": "", "step": None, "count": len(episodes)}]


@functools.lru_cache(4)
def comparison(a: Snapshot, where_a: str, b: Snapshot, where_b: str, on: str) -> dict[str, object]:
    """A comparison's report, and its pairs from the worst change to the best."""
    from recordkit.analysis.comparison import compare

    result = compare(a.episodes.where(where_a), b.episodes.where(where_b), on)
    pairs = result.pairs
    listed = describe_pairs(pairs[np.argsort(pairs.differences, kind="stable")]) if pairs else []
    problems = list(dict.fromkeys([*a.episodes.problems, *b.episodes.problems]))
    return {"report": result._report(), "pairs": listed, "problems": problems}


@functools.lru_cache(4)
def reasons(snapshot: Snapshot, where: str) -> list[dict[str, object]]:
    return [dataclasses.asdict(reason) for reason in snapshot.episodes.explain(where)]


@functools.lru_cache(4)
def rate(snapshot: Snapshot, where: str) -> dict[str, object]:
    points = min(max(len(snapshot.episodes) // 10, 1), 20)
    steps, share = curve = snapshot.episodes.rate(where, points)
    interval = {"low": curve.low, "high": curve.high}
    return {"steps": steps, "share": share, "episodes": curve.episodes, **interval}
