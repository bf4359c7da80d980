"""Hands finished clips to a logger, off the encoder's thread."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from recordkit._base.disk import spare_bytes
from recordkit._base.leases import Lease
from recordkit._base.names import partial_path
from recordkit._base.worker import Inbox, Worker
from recordkit.loggers.any_logger import AnyLogger
from recordkit.loggers.media import RAW_INTAKE
from recordkit.pictures.clip import RAW_SUFFIX, Clip, remove_clip
from recordkit.sinks.budget import Budget


class Sender:
    """The thread that hands finished clips to the logger.

    Clips wait on disk, so a slow logger holds up neither the env nor the encoder.
    """

    def __init__(
        self, logger: AnyLogger | None, inbox: Inbox, kwargs: dict[str, Any], budget: Budget | None
    ) -> None:
        self._budget = budget
        self._logger = logger
        self._kwargs = kwargs
        self._worker = Worker("deliver", inbox)
        self.intake = (logger and logger._video_intake()) or RAW_INTAKE
        self.latest: dict[str, Path | None] = {}
        self.count = 0
        self._leases: dict[Path, Lease] = {}

    def spare_bytes(self) -> int:
        """What clips may take: of the disk that they are written on, and of the one they go to."""
        spare = spare_bytes(self.intake.spool)
        home = self._logger._home() if self._logger and self.intake.folder is None else None
        return min(spare, home.files("clips").spare_bytes()) if home and home.path else spare

    def new_clip(self, name: str) -> Path:
        """The path for a clip, which no budget drops until it is delivered or let go."""
        path = partial_path(self.intake.spool, name, RAW_SUFFIX if self.intake.is_raw else ".mp4")
        self._leases[path] = Lease(path).take()
        return path

    def let_go(self, path: Path) -> None:
        if (lease := self._leases.pop(path, None)) is not None:
            lease.release()

    def send(self, track: str, name: str, clip: Clip, step: int | None) -> None:
        self._worker.submit(lambda: self._deliver(track, name, clip, step))

    def wait(self) -> None:
        self._worker.wait()

    def _deliver(self, track: str, name: str, clip: Clip, step: int | None) -> None:
        stored = None
        try:
            if self._logger is not None:
                stored = self._logger.log_video(name, clip, step, **self._kwargs)
        except BaseException as error:
            if clip.path.exists():
                error.add_note(f"The clip was not delivered. It is kept at {clip.path}.")
            self.let_go(clip.path)
            raise
        nbytes = clip.path.stat().st_size if self._budget else 0
        remove_clip(clip)
        self.let_go(clip.path)
        self.latest[track] = stored
        self.count += 1
        if self._budget is not None and self._budget.spend(nbytes):
            self._budget.make_room()
