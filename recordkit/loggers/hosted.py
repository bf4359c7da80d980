"""What the loggers for tracking servers share: a run that has an id of its own there."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock

from recordkit._util.names import safe_stem
from recordkit.errors import InputError
from recordkit.loggers.base import Logger
from recordkit.loggers.setup import rank

_LOCK = ".lock"


def restricted(name: str, forbidden: str, limit: int) -> str:
    """The name if the SDK allows it; else a legible one that no other name maps to."""
    parts = [re.sub(forbidden, "_", part) for part in name.split("/") if part.strip(". ")]
    allowed = "/".join(parts)[:limit].rstrip("/")
    if allowed == name:
        return name
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:8]
    return f"{allowed[: limit - 9]}-{digest}"


class HostedLogger(Logger):
    """Resumes a run by the id in its folder, unless another logger is writing to it right now.

    Several seeds often share a name on such servers, and must not end up in one run.
    """

    id: str | None = None

    def __init__(self, exp_name: str, log_dir: str | os.PathLike[str], **options: Any) -> None:
        self._claim: filelock.BaseFileLock | None = None
        if (
            options.get("if_exists", "resume") == "resume"
            and isinstance(exp_name, str)
            and not rank()
        ):
            folder = Path(log_dir).expanduser() / safe_stem(exp_name)
            if not self._try_claim(folder):
                options["if_exists"] = "new"
        super().__init__(exp_name, log_dir, **options)
        if self._claim is None and not self._is_muted:
            self._try_claim(self.run_dir)

    def _try_claim(self, folder: Path) -> bool:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            self._claim = (
                filelock.FileLock(folder / _LOCK, thread_local=False).acquire(timeout=0).lock
            )
        except filelock.Timeout:
            return False
        except (NotImplementedError, OSError):  # A file system without locks.
            pass
        return True

    def _finish(self, timeout: float | None) -> None:
        try:
            super()._finish(timeout)
        finally:
            if self._claim is not None and not self._is_copy:
                self._claim.release()

    def _checkpoint_state(self) -> dict[str, Any]:
        return {"id": self.id}

    def _load_checkpoint_state(self, state_dict: Mapping[str, Any]) -> None:
        saved = state_dict.get("id")
        if saved and self.id and saved != self.id:
            raise InputError(
                f"The checkpoint is from run {saved!r}, but this logger writes to {self.id!r}. "
                "Resume it with get_logger(..., state_dict=state)."
            )
