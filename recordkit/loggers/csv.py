"""The default backend, which needs no SDK: plain files in TorchRL's layout."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from recordkit._base import lifecycle
from recordkit._base.disk import if_there_is_room
from recordkit._base.names import publish, scratch_file
from recordkit._base.worker import run_all
from recordkit.errors import InputError, one_of
from recordkit.loggers import records
from recordkit.loggers.any_logger import AnyLogger, Feeder, feeders_of
from recordkit.loggers.base import Logger
from recordkit.loggers.foreign import LoggerLike, LoggerOrFolder
from recordkit.loggers.media import RAW_INTAKE
from recordkit.loggers.setup import IfExists, reopening
from recordkit.loggers.steps import Point
from recordkit.pictures.clip import Clip, shape_file
from recordkit.reading.folders import STATE
from recordkit.runs.experiments import Claim


class CSVLogger(Logger):
    """A logger of plain files: ``scalars/<name>.csv`` with ``step,value`` rows, and one per clip.

    A value is in its file when the call returns. ``open_run`` reads the folder back.

    Args:
        exp_name: the run's name.
        log_dir: the folder that holds the run's folder. By default ``csv_logs``.
        video_format: ``"mp4"``; ``"memmap"`` for exact frames, with their shape in a JSON file
            beside them; or ``"pt"`` for a tensor that ``torch.load`` reads.
        video_fps: the rate of clips that don't state one. By default the env's real speed.
        options: the other arguments of :class:`Logger`.
    """

    _is_portable = True

    def __init__(
        self,
        exp_name: str,
        log_dir: str | os.PathLike[str] | None = None,
        video_format: str = "mp4",
        video_fps: float | None = None,
        **options: Any,
    ) -> None:
        one_of("video_format", video_format, ("mp4", "memmap", "pt"))
        self.video_format = video_format
        self._keeps_raw_video = video_format != "mp4"
        super().__init__(exp_name, log_dir or "csv_logs", video_fps=video_fps, **options)

    def _create_experiment(self) -> CSVExperiment:
        for kind in ("scalars", "videos", "texts"):
            (self.run_dir / kind).mkdir(parents=True, exist_ok=True)
        return CSVExperiment(self)

    def write_scalars(self, points: list[Point]) -> None:
        """Do nothing, since the run folder has the points already."""

    def _send_series(self, series: records.Series) -> None:
        if type(self).write_scalars is not CSVLogger.write_scalars:
            super()._send_series(series)

    def _store_clip(self, name: str, clip: Clip, step: int) -> Path:
        if self.video_format == "pt":
            import torch

            with scratch_file(self.run_dir, name, ".pt") as scratch, scratch.open("wb") as file:
                torch.save(torch.from_numpy(clip._as_logged()), file)
                file.close()
                return super()._store_clip(name, Clip(scratch, clip.fps, clip.info), step)
        path = super()._store_clip(name, clip, step)
        if clip.is_raw:
            publish(shape_file(clip.path), shape_file(path))
        return path

    # For users of torchrl.record.
    def print_log_dir(self) -> None:
        """Print the path of everything in the run folder."""
        for path in sorted(self.run_dir.rglob("*")):
            print(path.relative_to(self.run_dir))


class FolderLogger(CSVLogger):
    """The logger of recorders that were given a folder. It leaves the run when the last closes.

    It writes on every rank, since only recorders log to it.
    """

    # The muted logger that this one stands in for, which admits the recorders and closes them.
    _muted_logger: AnyLogger | None = None

    def _made_for_recorders(self) -> bool:
        return True

    def _attach(self, feeder: Feeder) -> None:
        super()._attach(feeder)
        lifecycle.register(self, lifecycle.Stage.LOGGER)
        self._begin()

    def _detach(self, feeder: Feeder) -> None:
        """Leave the run with the last recorder. Don't close, since that may be used again."""
        super()._detach(feeder)
        if not feeders_of(self._token):
            lifecycle.unregister(self)
            if not self._is_closed:
                run_all([self.flush, partial(self._leave, self._outcome_now())])

    def _save_state(self) -> None:
        with if_there_is_room():
            super()._save_state()

    def _tokens(self) -> Iterable[str]:
        return (self._token, *(self._muted_logger._tokens() if self._muted_logger else ()))

    def _admit(self, claim: Claim, is_final: bool) -> None:
        if self._muted_logger is None or (admit := self._muted_logger._run_dir().admit) is None:
            super()._admit(claim, is_final)
        else:
            admit(claim, is_final)


def logger_for(
    target: LoggerOrFolder, if_exists: IfExists = None, is_visit: bool = False
) -> LoggerLike:
    """What recorders write to: a logger of the folder ``target``, or else ``target`` itself.

    A visit to a run, as for an evaluation, is no restart of it and doesn't change its status.
    """
    if isinstance(target, str | os.PathLike):
        folder = Path(target).expanduser().absolute()
        is_visit = is_visit and if_exists in (None, "resume") and (folder / STATE).exists()
        with reopening([(folder.name, folder)]) if is_visit else nullcontext():
            return FolderLogger(folder.name, folder.parent, if_exists=if_exists)
    if if_exists in ("new", "error"):
        raise InputError(f"The logger has chosen its run already. Give it if_exists={if_exists!r}.")
    if isinstance(target, AnyLogger) and target._is_muted and (run_dir := target._run_dir()).path:
        return _stand_in(target, run_dir.path)
    return target


def _stand_in(muted: AnyLogger, folder: Path) -> AnyLogger:
    """A logger by which recorders above rank 0 write into a muted logger's run folder."""
    intake = muted._video_intake() or RAW_INTAKE
    video_format = getattr(muted, "video_format", "memmap" if intake.is_raw else "mp4")
    with reopening([(folder.name, folder)]):
        logger = FolderLogger(folder.name, folder.parent, video_format, intake.fps)
    logger._muted_logger = muted
    prefixed: AnyLogger = logger.with_prefix(muted._full_name("x").removesuffix("x"))
    return prefixed


# For users of torchrl.record.
class CSVExperiment:
    """A ``CSVLogger``'s ``experiment``, with the methods that scripts written for TorchRL call."""

    def __init__(self, logger: CSVLogger) -> None:
        self.log_dir = str(logger.run_dir)
        self._logger = logger

    def add_scalar(self, name: str, value: float, global_step: int | None = None) -> None:
        self._logger.log_scalar(name, value, global_step)

    def add_video(
        self, tag: str, vid_tensor: object, global_step: int | None = None, **kwargs: object
    ) -> None:
        self._logger.log_video(tag, vid_tensor, global_step, **kwargs)

    def add_text(self, tag: str, text: str, global_step: int | None = None) -> None:
        self._logger.log_str(tag, text, global_step)
