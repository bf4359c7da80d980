"""Sums up statistics that come faster than a server wants its rows."""

from __future__ import annotations

import time

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.loggers.records import Series

_EXTREMES = {"_min": np.fmin, "_max": np.fmax}


class Thinner:
    """A rate limit on rows of statistics, which merges those that exceed it.

    It lets ``burst`` rows through at once, and ``rate`` a second from then on. A merged row has
    the mean of each name, and its extremes as ``<name>_min`` and ``<name>_max``.
    """

    def __init__(self, burst: float, rate: float) -> None:
        self._burst, self._rate = burst, rate
        self._allowance, self._checked_at = burst, time.monotonic()
        # The rows that have yet to be sent, grouped by the names that they have.
        self._waiting: dict[tuple[str, ...], Series] = {}
        self._names: set[str] = set()

    def add(self, series: Series) -> list[Series]:
        """Queue some rows, and return those that the limit lets through now."""
        now, names = time.monotonic(), tuple(series.values)
        self._allowance = min(self._allowance + (now - self._checked_at) * self._rate, self._burst)
        self._checked_at = now
        self._names.update(names)
        waiting = self._waiting.setdefault(names, Series({name: [] for name in names}, []))
        waiting.steps.extend(series.steps)
        for name, values in series.values.items():
            waiting.values[name].extend(values)
        due = []
        while self._waiting and self._allowance >= 1:  # The longest waiting goes first.
            share = max(int(self._allowance / len(self._waiting)), 1)
            due.append(self._merged(self._waiting.pop(next(iter(self._waiting))), share))
            self._allowance -= len(due[-1].steps)
        return due

    def rest(self) -> list[Series]:
        """Take all the rows that wait, merged into one for each set of names."""
        waiting, self._waiting = self._waiting, {}
        self._allowance -= len(waiting)
        return [self._merged(series, 1) for series in waiting.values()]

    def _merged(self, series: Series, rows: int) -> Series:
        """Merge a series into at most ``rows`` rows, each at the last step that it covers.

        A row may stand for a window of episodes already, and then weighs as much as they do.
        """
        if len(series.steps) <= rows:
            return series
        edges = np.linspace(0, len(series.steps), rows + 1).astype(int)
        starts = edges[:-1]
        columns = {name: np.array(values, np.float64) for name, values in series.values.items()}
        count_name = next((name for name in columns if name.endswith("/episodes")), None)
        weights = np.ones(len(series.steps)) if count_name is None else columns[count_name]

        def mean(values: Array) -> Array:
            totals: Array = np.add.reduceat(values * weights, starts)
            return totals / np.add.reduceat(weights, starts)

        merged: dict[str, Array] = {}
        with np.errstate(all="ignore"):
            for name, values in columns.items():
                measure, suffix = name[:-4], name[-4:]
                if name == count_name:
                    merged[name] = np.add.reduceat(values, starts)
                elif suffix in _EXTREMES and measure in self._names:
                    merged[name] = _EXTREMES[suffix].reduceat(values, starts)
                elif suffix == "_std" and measure in columns:
                    offsets = columns[measure] - mean(columns[measure]).repeat(np.diff(edges))
                    merged[name] = np.sqrt(mean(values**2 + offsets**2))
                else:
                    merged[name] = mean(values)
                    for ending, extreme in _EXTREMES.items():
                        if name + ending not in self._names:
                            merged[name + ending] = extreme.reduceat(values, starts)
        steps = [series.steps[stop - 1] for stop in edges[1:]]
        return Series({name: values.tolist() for name, values in merged.items()}, steps)
