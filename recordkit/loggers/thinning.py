"""Averages statistics that come faster than a server wants its rows."""

from __future__ import annotations

import time

import numpy as np

from recordkit.loggers.records import Series

_REDUCERS = {"_min": np.minimum, "_max": np.maximum}


class Thinner:
    """A rate limit on rows of statistics, which merges those that exceed it.

    It lets ``burst`` rows through at once, and ``rate`` a second from then on.
    """

    def __init__(self, burst: float, rate: float) -> None:
        self._burst, self._rate = burst, rate
        self._allowance, self._checked = burst, time.monotonic()
        # By the names that they have: the rows that wait.
        self._held: dict[tuple[str, ...], Series] = {}

    def add(self, series: Series) -> list[Series]:
        """What is to be sent now."""
        now, names = time.monotonic(), tuple(series.values)
        self._allowance = min(self._allowance + (now - self._checked) * self._rate, self._burst)
        self._checked = now
        held = self._held.setdefault(names, Series({name: [] for name in names}, []))
        held.steps.extend(series.steps)
        for name, values in series.values.items():
            held.values[name].extend(values)
        due = []
        while self._held and self._allowance >= 1:  # The longest waiting goes first.
            share = max(int(self._allowance / len(self._held)), 1)
            due.append(_merged(self._held.pop(next(iter(self._held))), share))
            self._allowance -= len(due[-1].steps)
        return due

    def rest(self) -> list[Series]:
        """All that waits, merged into one row for each set of names."""
        held, self._held = self._held, {}
        self._allowance -= len(held)
        return [_merged(series, 1) for series in held.values()]


def _merged(series: Series, rows: int) -> Series:
    """At most ``rows`` rows, each at the last step of those that it stands for."""
    if len(series.steps) <= rows:
        return series
    edges = np.linspace(0, len(series.steps), rows + 1).astype(int)
    merged = {}
    for name, values in series.values.items():
        reducer = _REDUCERS.get(name[-4:], np.add)
        with np.errstate(all="ignore"):
            each = reducer.reduceat(np.array(values, np.float64), edges[:-1])
        is_mean = reducer is np.add and not name.endswith("/episodes")
        merged[name] = (each / np.diff(edges) if is_mean else each).tolist()
    return Series(merged, [series.steps[stop - 1] for stop in edges[1:]])
