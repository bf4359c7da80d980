"""The embedded default: plain files in TorchRL's layout."""

from __future__ import annotations

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from recordkit._base.names import publish, scratch_file
from recordkit.errors import one_of
from recordkit.loggers import records
from recordkit.loggers.backend import Point
from recordkit.loggers.base import Logger
from recordkit.loggers.foreign import LoggerLike, LoggerOrFolder
from recordkit.loggers.setup import reopening
from recordkit.pictures.clip import Clip, shape_file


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

    _is_portable = _has_folder = True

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
        self._folder.add_points(points)

    def _write_series(self, series: records.Series) -> None:
        if type(self).write_scalars is CSVLogger.write_scalars:
            self._folder.add_series(*series)
        else:
            super()._write_series(series)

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

    def __reduce__(self) -> tuple[Any, ...]:
        revive, (kind, state) = super().__reduce__()
        state.pop("experiment", None)
        return revive, (kind, state)


def logger_for(
    target: LoggerOrFolder, global_step: object = None, is_visit: bool = False
) -> LoggerLike:
    """A ``CSVLogger`` whose run is ``target`` if that is a folder, and else ``target`` itself.

    A visit to a run is no restart of it. An evaluation at the latest step is always one.
    """
    if not isinstance(target, str | os.PathLike):
        return target
    folder = Path(target).expanduser().absolute()
    is_visit = is_visit or global_step == "latest"
    with reopening([(folder.name, folder)]) if is_visit else nullcontext():
        logger = CSVLogger(folder.name, folder.parent)
    logger._is_for_recorders = True
    return logger


# For users of torchrl.record.
class CSVExperiment:
    """A ``CSVLogger``'s ``experiment``, with the methods that scripts written for TorchRL call."""

    def __init__(self, logger: CSVLogger) -> None:
        self.log_dir = str(logger.run_dir)
        self._logger = logger

    def add_scalar(self, name: str, value: float, global_step: int | None = None) -> None:
        self._logger.log_scalar(name, value, global_step)

    def add_video(
        self, tag: str, vid_tensor: Any, global_step: int | None = None, **kwargs: Any
    ) -> None:
        self._logger.log_video(tag, vid_tensor, global_step, **kwargs)

    def add_text(self, tag: str, text: str, global_step: int | None = None) -> None:
        self._logger.log_str(tag, text, global_step)
