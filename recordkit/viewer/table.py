"""A selection of episodes: its table and its order."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.analysis.charts import binned
from recordkit.errors import InputError
from recordkit.page.episode import basic_fields
from recordkit.reading.query.names import FIELDS
from recordkit.reading.query.syntax import parse_order
from recordkit.reading.recording import Recording, sorted_by
from recordkit.viewer.library import Snapshot
from recordkit.viewer.thinning import extremes

PAGE_ROWS = 50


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
