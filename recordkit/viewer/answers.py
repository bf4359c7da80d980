"""What the page says of two episodes or two evaluations, and of a filter's reasons and rate."""

from __future__ import annotations

import dataclasses
import functools
from contextlib import suppress
from typing import Any

import numpy as np

from recordkit._base.dtypes import key_names
from recordkit.errors import RecordkitError
from recordkit.page.episode import basic_fields, title_of
from recordkit.reading.episode import Episode
from recordkit.reading.likeness import comparable_keys, first_difference, same_start, step_shifts
from recordkit.reading.meanings import header_entry
from recordkit.reading.query.syntax import spelled_text
from recordkit.reading.recording import Recording, open_recording
from recordkit.viewer.library import Library, Snapshot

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


def evaluations(library: Library) -> list[dict[str, Any]]:
    """What can be compared: each evaluation, oldest first, and then the other recordings whole."""
    found: list[dict[str, Any]] = []
    others = []
    for name in library.contents()["recordings"]:
        with suppress(RecordkitError, OSError):  # Its own table says what is wrong with it.
            episodes = open_recording(library.recording_path(name), skip_damaged=True)
            about = {"rec": name, "title": title_of(episodes.path), "where": ""}
            headers = (shard.header for shard in episodes._places.shards)
            calls = {header_entry(header, "metadata", "evaluation") for header in headers} - {None}
            own = [f"metadata.evaluation = {spelled_text(str(call))}" for call in sorted(calls)]
            parts = {where: part for where in own if len(part := episodes.where(where))}
            for where, part in parts.items():
                figures = {"step": part[0].global_step, "time": part.values("time").max()}
                found.append(about | figures | {"where": where, "count": len(part)})
            if not parts:
                others.append(about | {"step": None, "count": len(episodes)})
    return sorted(found, key=lambda evaluation: evaluation["time"]) + others


@functools.lru_cache(4)
def comparison(a: Snapshot, where_a: str, b: Snapshot, where_b: str, on: str) -> dict[str, Any]:
    """Its report, and its pairs from the worst change to the best."""
    from recordkit.analysis.comparison import compare

    result = compare(a.episodes.where(where_a), b.episodes.where(where_b), on)
    pairs, listed = result.pairs, []
    if len(pairs):
        pairs = pairs[np.argsort(pairs.differences, kind="stable")]
        columns = {"a": pairs.a.values("id"), "b": pairs.b.values("id")}
        columns |= {"seed": pairs.a.values("seed"), "difference": pairs.differences}
        columns |= {"valueA": pairs.values[:, 0], "valueB": pairs.values[:, 1]}
        rows = zip(*columns.values(), strict=True)
        listed = [dict(zip(columns, row, strict=True)) for row in rows]
    problems = list(dict.fromkeys([*a.episodes.problems, *b.episodes.problems]))
    return {"report": result._report(), "pairs": listed, "problems": problems}


@functools.lru_cache(4)
def reasons(snapshot: Snapshot, where: str) -> list[dict[str, Any]]:
    return [dataclasses.asdict(reason) for reason in snapshot.episodes.explain(where)]


@functools.lru_cache(4)
def rate(snapshot: Snapshot, where: str) -> dict[str, Any]:
    points = min(max(len(snapshot.episodes) // 10, 1), 20)
    found = snapshot.episodes.rate(where, points)
    interval = {"low": found.low, "high": found.high}
    return {"steps": found[0], "share": found[1], "episodes": found.episodes} | interval
