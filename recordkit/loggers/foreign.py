"""The adapter for another library's logger, and for a subclass that overrides a logging call."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from recordkit.errors import InputError
from recordkit.loggers import records
from recordkit.loggers.any_logger import AnyLogger
from recordkit.loggers.media import RAW_INTAKE, VideoIntake
from recordkit.loggers.run_dir import RunDir


class _LogsScalars(Protocol):
    """Another library's logger that takes scalars."""

    def log_scalar(self, name: str, value: float, step: Any) -> object: ...


class _LogsVideo(Protocol):
    """Another library's logger that takes clips."""

    def log_video(self, name: str, video: Any, step: Any) -> object: ...


LoggerLike = AnyLogger | _LogsScalars | _LogsVideo
LoggerOrFolder = LoggerLike | str | os.PathLike[str]

_steps_lock = threading.Lock()
# By a logger's id and a name: the steps at which it has been given a clip.
_steps_used: dict[int, dict[str, set[int]]] = {}


def adapted(logger: object) -> AnyLogger:
    """The logger itself if it takes records, or else an adapter that calls its ``log_*``."""
    if isinstance(logger, AnyLogger) and not _overridden(logger):
        return logger
    return Foreign(logger)


def as_client(logger: object, method: str) -> AnyLogger:
    """What a recorder should log to. Raises if the logger lacks the method that it needs."""
    if callable(client := getattr(logger, "client", None)):
        logger = client()
    if not (target := adapted(logger))._offers(method):
        raise InputError(
            f"Expected a logger, such as CSVLogger('name'), but {logger!r} has no {method} method."
        )
    return target


def _overridden(logger: AnyLogger) -> set[str]:
    cls, methods = type(logger), records.METHODS.values()
    return {name for name in methods if getattr(cls, name) is not getattr(AnyLogger, name)}


class Foreign(AnyLogger):
    """An adapter that turns each record back into the call that TorchRL's loggers take."""

    def __init__(self, logger: object) -> None:
        self._logger: Any = logger
        self._ours = logger if isinstance(logger, AnyLogger) else None
        # The methods that a subclass of ours has not overridden. Their records pass unchanged.
        self._inherited: set[str] = set()
        if self._ours is not None:
            self._inherited = set(records.METHODS.values()) - _overridden(self._ours)
            self._is_muted = self._ours._is_muted

    def _submit(self, record: records.Record) -> Path | None:
        logger, method = self._logger, records.METHODS[type(record)]
        if self._ours is not None and method in self._inherited:
            return self._ours._submit(record)
        result = None
        match record:
            case records.Series():
                for row in record.rows():
                    self._submit(row)
            case records.Metrics(values, step, options) if hasattr(logger, method):
                logger.log_metrics(values, step=step, **options)
            case records.Metrics(values, step, _):
                for name, metric in values.items():
                    logger.log_scalar(name, metric, step=step)
            case records.Scalar(name, value, step, options) | records.Text(
                name, value, step, options
            ):
                getattr(logger, method)(name, value, step=step, **options)
            case records.Distribution(name, _, step, options, data, bins):
                bins_option = {} if bins is None else {"bins": bins}
                logger.log_histogram(name, data, step=step, **bins_option, **options)
            case records.Video():
                result = self._log_tensor(record)
            case records.Image(name, array, step) | records.WholeArray(name, array, step):
                result = getattr(logger, method)(name, array, step=step)
            case records.Hparams() | records.Upload():
                getattr(logger, method)(*record)
        return Path(result) if isinstance(result, str | os.PathLike) else None

    def _log_tensor(self, record: records.Video) -> object:
        import torch

        video = torch.from_numpy(record.footage.clip(RAW_INTAKE, {})._as_logged())
        name, step = _unused_name_and_step(self._logger, record.name, record.step)
        return self._logger.log_video(name=name, video=video, step=step, **record.foreign_options)

    def _offers(self, method: str) -> bool:
        sufficient = (method, "log_scalar") if method == "log_metrics" else (method,)
        return any(callable(getattr(self._logger, name, None)) for name in sufficient)

    def _video_intake(self) -> VideoIntake | None:
        return self._ours._video_intake() if self._ours and "log_video" in self._inherited else None

    def _run_dir(self) -> RunDir:
        if self._ours is not None:
            return self._ours._run_dir()
        return RunDir(run_dir_of(self._logger))

    def _tokens(self) -> Iterable[str]:
        return self._ours._tokens() if self._ours else ()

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


def _unused_name_and_step(logger: object, name: str, step: int | None) -> tuple[str, int]:
    """A name and step for a clip. Other libraries overwrite a clip if that pair is repeated."""
    with _steps_lock:
        used = _steps_used.get(id(logger))
        if used is None:
            used = _steps_used[id(logger)] = defaultdict(set)
            if hasattr(type(logger), "__weakref__"):
                weakref.finalize(logger, _steps_used.pop, id(logger), None)
        if step is None:
            step = max(used[name], default=-1) + 1
        names = itertools.chain([name], (f"{name}_{count}" for count in itertools.count(2)))
        name = next(candidate for candidate in names if step not in used[candidate])
        used[name].add(step)
    return name, step
