"""Answers the page's questions about selections of episodes: their tables and comparisons."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array, key_names
from recordkit.analysis.charts import binned
from recordkit.errors import InputError, RecordkitError
from recordkit.page.encoding import basic_fields, describe_pairs, title_of
from recordkit.reading.cameras import step_shifts
from recordkit.reading.episode import Episode
from recordkit.reading.likeness import comparable_keys, first_difference, same_start
from recordkit.reading.meanings import header_entry
from recordkit.reading.query.names import FIELDS
from recordkit.reading.query.syntax import parse_order, spelled_text
from recordkit.reading.recording import Recording, open_recording, sorted_by
from recordkit.viewer.library import Library, Snapshot, stamp_of_recording

PAGE_ROWS = 50
_PER_RECORDING, _MOST_OFFERED = 3, 20


# One selection.


def page_within(page: int, count: int, per_page: int) -> int:
    return min(page, max(count - 1, 0) // per_page)


# A page asks again and again, so nothing is worked out twice while the files stay as they are.
@functools.lru_cache(4)
def _matching(snapshot: Snapshot, where: str) -> Recording:
    return snapshot.episodes.where(where)


@functools.lru_cache(4)
def _ordered(snapshot: Snapshot, where: str, sort: str) -> Recording:
    return sorted_by(_matching(snapshot, where), sort)


@functools.lru_cache(4)
def _about_all(snapshot: Snapshot, where: str) -> dict[str, object]:
    chosen = _matching(snapshot, where)
    by_step = chosen.sort("global_step")
    steps, returns = by_step.values("global_step"), by_step.values("total_reward")
    kept = extremes(returns, 300)
    ids = by_step[kept].values("id")
    trend = binned(steps, returns, min(40, len(steps) // 5)) if len(steps) >= 20 else []
    return {
        "total": len(snapshot.episodes),
        "matching": len(chosen),
        "points": list(zip(steps[kept].tolist(), returns[kept].tolist(), ids, strict=True)),
        "trend": np.transpose(trend),
        "worst": chosen.worst().id if len(chosen) else None,
        "best": chosen.best().id if len(chosen) else None,
        "problems": snapshot.episodes.problems,
    }


@functools.lru_cache(4)
def table(
    snapshot: Snapshot, where: str, sort: str, page: int, own_columns: Sequence[str]
) -> dict[str, object]:
    ordered = _ordered(snapshot, where, sort)
    page = page_within(page, len(ordered), PAGE_ROWS)
    shown = ordered[page * PAGE_ROWS : (page + 1) * PAGE_ROWS]
    # The columns besides the fixed fields: the query that gives each, and its title.
    columns = {"success": "Success"} if "success" in shown.summary() else {}
    labels = {f"`label.{name}`": name for name in shown.labels if "`" not in name}
    columns |= {query: name for query, name in labels.items() if name != "success"}
    columns |= {query: query for query in own_columns if query not in columns}
    by, is_descending = parse_order(sort)
    if by not in (*columns, *FIELDS, "time", "return", "step"):
        columns[by] = by
    values, mistakes = {}, []
    for query in columns:
        try:
            values[query] = _column(shown, query)
        except InputError as error:
            mistakes.append(f"The column {query} is left empty. {error}")
    rows = []
    for at, episode in enumerate(shown):
        cells = {query: column[at] for query, column in values.items()}
        rows.append(basic_fields(episode) | {"labels": episode.labels, "cells": cells})
    return _about_all(snapshot, where) | {
        "page": page,
        "pageRows": PAGE_ROWS,
        "rows": rows,
        "columns": list(columns.items()),
        "mistakes": mistakes,
        "order": [by, is_descending],
    }


def extremes(values: Array, buckets: int) -> Array:
    """The indices of each bucket's lowest, highest and first non-finite value."""
    if len(values) <= 2 * buckets:
        return np.arange(len(values))
    size = math.ceil(len(values) / buckets)
    padded = np.pad(values, (0, -len(values) % size), "edge").reshape(-1, size)
    finite = np.isfinite(padded)
    picks = [
        np.where(finite, padded, np.inf).argmin(1),
        np.where(finite, padded, -np.inf).argmax(1),
    ]
    picks.append(np.where(finite.all(1), picks[0], finite.argmin(1)))
    return np.unique(np.minimum(np.array(picks) + np.arange(len(padded)) * size, len(values) - 1))


def _column(episodes: Recording, query: str) -> Array | list[object]:
    """A query's cells. A query has numbers for flags and NaN for unset labels; a table doesn't."""
    values, label = episodes.values(query), re.fullmatch(r"label\.(\w+)|`label\.([^`]+)`", query)
    if query == "success":
        return [{0: "no", 1: "yes"}.get(flag, flag if flag == flag else None) for flag in values]
    return [episode.labels.get(label[1] or label[2]) for episode in episodes] if label else values


def neighbours(snapshot: Snapshot, where: str, sort: str, identifier: str) -> dict[str, object]:
    """An episode's position in a selection, or None if it is not in it, and its neighbours' ids."""
    ordered = _ordered(snapshot, where, sort)
    at = ordered._places.find(identifier)
    return {
        "at": at,
        "matching": len(ordered),
        "pageRows": PAGE_ROWS,
        "previous": ordered[at - 1].id if at else None,
        "next": ordered[at + 1].id if at is not None and at + 1 < len(ordered) else None,
    }


@functools.lru_cache(4)
def reasons(snapshot: Snapshot, where: str) -> list[dict[str, object]]:
    return [dataclasses.asdict(reason) for reason in snapshot.episodes.explain(where)]


@functools.lru_cache(4)
def rate(snapshot: Snapshot, where: str) -> dict[str, object]:
    points = min(max(len(snapshot.episodes) // 10, 1), 20)
    steps, share = curve = snapshot.episodes.rate(where, points)
    interval = {"low": curve.low, "high": curve.high}
    return {"steps": steps, "share": share, "episodes": curve.episodes, **interval}


# Two episodes.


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


# Two evaluations.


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
