"""What the loggers for tracking servers share: the run folder gets every value first."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from recordkit._base.leases import Lease
from recordkit.errors import InputError
from recordkit.loggers import records
from recordkit.loggers.backend import Point
from recordkit.loggers.base import Logger, points_of
from recordkit.runs.histogram import Histogram

CLAIM = ".lock"


def restricted(name: str, forbidden: str, limit: int) -> str:
    """The name if the SDK allows it; else a legible one that no other name maps to."""
    parts = [re.sub(forbidden, "_", part) for part in name.split("/") if part.strip(". ")]
    allowed = "/".join(parts)[:limit].rstrip("/")
    if allowed == name:
        return name
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:8]
    return f"{allowed[: limit - 9]}-{digest}"


class HostedLogger(Logger):
    """A logger for a tracking server, which writes each value to the run folder first.

    Since nothing depends on the SDK alone, its errors are a warning, and training goes on.
    """

    _has_folder = True

    def _join_run(self) -> bool:
        is_restart = super()._join_run()
        self._remember(name=self.exp_name, ended=None)
        return is_restart

    def _save_outcome(self) -> None:
        """``ended`` is saved apart from ``status``, which a later logger may change."""
        super()._save_outcome()
        if self.run_dir.exists():
            self._remember(ended=self._outcome)

    def _write_points(self, points: list[Point]) -> None:
        self._folder.add_points(points)
        self._forward(self.write_scalars, points)

    def _write_series(self, series: records.Series) -> None:
        self._folder.add_series(*series)
        self._forward(self._send_series, series)

    def _send_series(self, series: records.Series) -> None:
        self.write_scalars(points_of(series))

    def _write_distribution(self, name: str, histogram: Histogram, step: int) -> None:
        self._folder.add_histogram(name, histogram, step)
        self._forward(self.write_histogram, name, histogram, step)

    def write_histogram(self, name: str, histogram: Histogram, step: int) -> None: ...

    def _forward(self, hook: Callable[..., object], *args: Any) -> None:
        try:
            hook(*args)
        except Exception as error:
            self._inbox.warn_once(
                type(error).__name__,
                f"{self!r} could not pass a value on to its SDK: {error!r}. Logging goes on, and "
                f"every value is in {self.run_dir}.",
            )


class LoggerWithId(HostedLogger):
    """A hosted logger that resumes its run by the id in its folder.

    If another logger is writing to that run right now, it starts a new one: several seeds often
    share a name on such servers, and must not end up in one run.
    """

    id: str | None = None
    _claim: Lease | None = None

    def _claim_folder(self, folder: Path) -> bool:
        folder.mkdir(parents=True, exist_ok=True)
        self._claim = Lease(folder / CLAIM)
        return self._claim.take_alone()

    def _let_go(self) -> None:
        super()._let_go()
        if self._claim is not None:
            self._claim.release()

    def _checkpoint_state(self) -> dict[str, Any]:
        return {"id": self.id}

    def _load_checkpoint_state(self, state_dict: Mapping[str, Any]) -> None:
        saved = state_dict.get("id")
        if saved and self.id and saved not in (self.id, *self._saved.get("former_ids", ())):
            raise InputError(
                f"The checkpoint is from run {saved!r}, but this logger writes to {self.id!r}. "
                "Resume it with get_logger(..., state_dict=state)."
            )

    def _report_replaced(self, former: str, why: str) -> None:
        self._remember(former_ids=[*self._saved.get("former_ids", ()), former])
        self._inbox.warn_once(former, f"The run {former} {why}, so logging goes on in a new one.")
