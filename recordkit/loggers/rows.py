"""What W&B and Trackio share: every value, of any kind, is an entry of one step's row."""

from __future__ import annotations

from typing import Any

from recordkit.loggers.hosted import HostedLogger
from recordkit.loggers.steps import Point
from recordkit.runs.histogram import Histogram


class RowLogger(HostedLogger):
    """A hosted logger whose SDK takes a dict of values at a step.

    The SDK sends in the background, and keeps a backlog of its own during an outage.
    """

    _sdk: Any

    def _log_row(self, row: dict[str, Any], step: int) -> None:
        raise NotImplementedError

    def write_scalars(self, points: list[Point]) -> None:
        # Episodes that end at one step repeat their names, so each of them gets a row.
        rows: list[tuple[dict[str, Any], int]] = []
        latest: dict[int, dict[str, Any]] = {}
        for name, value, step in points:
            if step not in latest or name in latest[step]:
                latest[step] = {}
                rows.append((latest[step], step))
            latest[step][name] = value
        for row, step in rows:
            self._log_row(row, step)

    def write_histogram(self, name: str, histogram: Histogram, step: int) -> None:
        value = self._sdk.Histogram(np_histogram=(histogram.counts, histogram.edges))
        self._log_row({name: value}, step)
