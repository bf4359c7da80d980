"""What W&B and Trackio share: every value, of any kind, is an entry of one step's row."""

from __future__ import annotations

from typing import Any

from recordkit.loggers.backend import Point
from recordkit.loggers.hosted import HostedLogger
from recordkit.store.histogram import Histogram


class RowLogger(HostedLogger):
    """Its SDK sends in the background, and keeps a backlog of its own during an outage."""

    _sdk: Any

    def _log_row(self, row: dict[str, Any], step: int) -> None:
        raise NotImplementedError

    def write_scalars(self, points: list[Point]) -> None:
        rows: dict[int, dict[str, Any]] = {}
        for name, value, step in points:
            rows.setdefault(step, {})[name] = value
        for step, row in rows.items():
            self._log_row(row, step)

    def write_histogram(self, name: str, histogram: Histogram, step: int) -> None:
        value = self._sdk.Histogram(np_histogram=(histogram.counts, histogram.edges))
        self._log_row({name: value}, step)
