"""What ``compare``, ``explain`` and ``rate`` say, for the page."""

from __future__ import annotations

import dataclasses
import functools
from contextlib import suppress
from typing import Any

import numpy as np

from recordkit.errors import RecordkitError
from recordkit.page.episode import title_of
from recordkit.reading.header import header_entry
from recordkit.reading.query.syntax import spelled_text
from recordkit.reading.recording import open_recording
from recordkit.viewer.library import Library, Snapshot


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
