"""The adapter for another library's logger."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from recordkit.errors import InputError
from recordkit.loggers import records
from recordkit.loggers.any_logger import AnyLogger, View, overridden_calls
from recordkit.loggers.run_dir import RunDir

if TYPE_CHECKING:
    import torch


class _LogsScalars(Protocol):
    """Another library's logger that takes scalars."""

    def log_scalar(self, name: str, value: float, step: Any) -> object: ...


class _LogsVideo(Protocol):
    """Another library's logger that takes clips."""

    def log_video(self, name: str, video: torch.Tensor, step: Any) -> object: ...


LoggerLike = AnyLogger | _LogsScalars | _LogsVideo
LoggerOrFolder = LoggerLike | str | os.PathLike[str]


def adapted(logger: object) -> AnyLogger:
    """The logger itself if it takes records, or else an adapter that calls its ``log_*``."""
    if not isinstance(logger, AnyLogger):
        return Foreign(logger)
    return View(logger) if overridden_calls(logger) else logger


def as_client(logger: object, method: str) -> AnyLogger:
    """What a recorder should log to. Raises if the logger lacks the method that it needs."""
    if callable(client := getattr(logger, "client", None)):
        logger = client()
    if not (target := adapted(logger))._offers(method):
        raise InputError(
            f"Expected a logger, such as CSVLogger('name'), but {logger!r} has no {method} method."
        )
    return target


class Foreign(AnyLogger):
    """An adapter that turns each record back into a call of another library's logger."""

    def __init__(self, logger: object) -> None:
        self._logger = logger

    def _submit(self, record: records.Record) -> Path | None:
        return records.call(self._logger, record)

    def _offers(self, method: str) -> bool:
        sufficient = (method, "log_scalar") if method == "log_metrics" else (method,)
        return any(callable(getattr(self._logger, name, None)) for name in sufficient)

    def _video_intake(self) -> None:
        return None

    def _run_dir(self) -> RunDir:
        return RunDir(run_dir_of(self._logger))

    def _tokens(self) -> Iterable[str]:
        return ()

    def __repr__(self) -> str:
        return repr(self._logger)


def run_dir_of(logger: object) -> Path | None:
    """The local folder of any library's logger, if its attributes show one."""
    if folder := getattr(logger, "run_dir", None):
        return Path(folder)
    if isinstance(folder := getattr(getattr(logger, "experiment", None), "log_dir", None), str):
        return Path(folder).absolute()
    folder, name = getattr(logger, "log_dir", None), getattr(logger, "exp_name", None)
    if isinstance(folder, str | os.PathLike) and isinstance(name, str) and "://" not in str(folder):
        return Path(folder, name).absolute()
    return None
