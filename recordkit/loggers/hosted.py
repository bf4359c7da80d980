"""What the loggers for tracking servers share: the run folder gets every value first."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any

from recordkit.errors import InputError
from recordkit.loggers.base import Logger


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

    def _begin(self) -> None:
        is_new = not (self._has_begun or self._is_muted or self._is_copy)
        super()._begin()
        if is_new:
            self._remember(name=self.exp_name, ended=None)

    def _finish(self, timeout: float | None) -> None:
        """``ended`` is saved apart from ``status``, which a later logger may change."""
        try:
            super()._finish(timeout)
        finally:
            if self.run_dir.exists() and not (self._is_muted or self._is_copy):
                self._remember(name=self.exp_name, ended=self._outcome)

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
    _is_exclusive = True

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
