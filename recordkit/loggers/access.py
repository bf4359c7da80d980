"""How recorders and services deal with a logger, whether it is ours or anyone's."""

from __future__ import annotations

import itertools
import os
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Protocol, cast

from recordkit._util import lifecycle
from recordkit.errors import InputError
from recordkit.loggers.media import VideoIntake
from recordkit.store.run_folder import recording_folder
from recordkit.store.writer import Files, Folder
from recordkit.video.clip import Clip

RAW_INTAKE = VideoIntake(None, True, None)


class Endpoint:
    """What our loggers, their prefixed views and their clients offer to a recorder."""

    _is_muted = False
    # True if it was made from a folder that a user gave to a recorder.
    _is_for_recorders = False

    def _video_intake(self) -> VideoIntake | None:
        """``None`` if ``log_video`` takes tensors only."""
        raise NotImplementedError

    def _recording_files(self, tag: str) -> Files:
        raise NotImplementedError

    def _log_series(self, series: dict[str, list[float]], steps: list[int]) -> bool:
        """Log a point of each series at each step, if at once is quicker. Say whether it did."""
        return False

    def _tokens(self) -> Iterable[str]:
        """Identifies the loggers whose shutdown ends this one."""
        raise NotImplementedError

    def _class_names(self) -> list[str]:
        return [kind.__name__ for kind in type(self).__mro__]

    @property
    def _logger_cls(self) -> type | None:
        """TorchRL's ``isinstance`` checks look here, so we pass without importing torch."""
        loggers = sys.modules.get("torchrl.record.loggers")
        for name in self._class_names() if loggers else ():
            found = getattr(loggers, name, None)
            if isinstance(found, type) and issubclass(found, loggers.Logger):  # type: ignore[union-attr]
                return found
        return getattr(loggers, "Logger", None)


class Feeder(Protocol):
    """What feeds a logger. One that buffers also has ``commit``."""

    def close(self) -> None: ...


_feeders: dict[str, weakref.WeakSet[Feeder]] = defaultdict(weakref.WeakSet)
_steps_lock = threading.Lock()
_steps_used: dict[int, dict[str, set[int]]] = {}


def attach(logger: Any, feeder: Feeder) -> None:
    """Have ``feeder`` closed before the logger shuts down, so that it loses nothing."""
    for token in tokens(logger):
        attach_to(token, feeder)
    if isinstance(logger, Endpoint) and logger._is_for_recorders:
        lifecycle.register(cast(lifecycle.Resource, logger), lifecycle.Stage.LOGGER)


def detach(logger: Any, feeder: Feeder) -> None:
    """A logger that was made for recorders lets go of its files with the last of them."""
    for token in tokens(logger):
        _feeders[token].discard(feeder)
        if not _feeders[token]:
            del _feeders[token]
            if logger._is_for_recorders:
                lifecycle.unregister(logger)
                logger.flush()


def attach_to(token: str, feeder: Feeder) -> None:
    _feeders[token].add(feeder)


def tokens(logger: Any) -> Iterable[str]:
    return logger._tokens() if isinstance(logger, Endpoint) else ()


def feeders(token: str) -> list[Feeder]:
    return list(_feeders.get(token, ()))


def commits(token: str) -> list[Callable[[], None]]:
    return [feeder.commit for feeder in feeders(token) if hasattr(feeder, "commit")]


def is_muted(logger: Any) -> bool:
    return isinstance(logger, Endpoint) and logger._is_muted


def as_client(logger: Any, method: str) -> Any:
    if callable(getattr(logger, "client", None)):
        logger = logger.client()
    if not callable(getattr(logger, method, None)):
        raise InputError(
            f"Expected a logger, such as CSVLogger('name'), but {logger!r} has no {method} method."
        )
    return logger


def log_series(logger: Any, series: dict[str, list[float]], steps: list[int]) -> None:
    """Log a point of each series at each step."""
    if isinstance(logger, Endpoint) and logger._log_series(series, steps):
        return
    for step, *values in zip(steps, *series.values(), strict=True):
        metrics = dict(zip(series, values, strict=True))
        if hasattr(logger, "log_metrics"):
            logger.log_metrics(metrics, step=step)
        else:
            for name, value in metrics.items():
                logger.log_scalar(name, value, step=step)


def video_intake(logger: Any) -> VideoIntake | None:
    return logger._video_intake() if isinstance(logger, Endpoint) else None


def run_dir_of(logger: Any) -> Path | None:
    if folder := getattr(logger, "run_dir", None):
        return Path(folder)
    if isinstance(folder := getattr(getattr(logger, "experiment", None), "log_dir", None), str):
        return Path(folder).absolute()
    folder, name = getattr(logger, "log_dir", None), getattr(logger, "exp_name", None)
    is_local = isinstance(folder, str | os.PathLike) and "://" not in str(folder)
    return Path(folder, name).absolute() if is_local and isinstance(name, str) else None  # type: ignore[arg-type]


def recording_files(logger: Any, tag: str) -> Files:
    if isinstance(logger, Endpoint):
        return logger._recording_files(tag)
    run_dir = run_dir_of(logger)
    if run_dir is None:
        raise InputError(
            f"{type(logger).__name__} has no run folder to record into. Pass a folder."
        )
    return Folder(recording_folder(run_dir, tag))


def hand_over(
    logger: Any, name: str, clip: Clip, step: int | None, options: dict[str, Any]
) -> Path | None:
    """Log a clip: as the file to our loggers, and to others as the tensor that they expect."""
    if video_intake(logger) is not None:
        stored = logger.log_video(name, clip, step, **options)
    else:
        import torch

        name, step = _unused(logger, name, step)
        video = torch.from_numpy(clip.array())
        stored = logger.log_video(name=name, video=video, step=step, **options)
    return Path(stored) if isinstance(stored, str | os.PathLike) else None


def _unused(logger: Any, name: str, step: int | None) -> tuple[str, int]:
    """Other loggers overwrite a clip that has the same name and step, so never repeat the pair."""
    with _steps_lock:
        used = _steps_used.get(id(logger))
        if used is None:
            used = _steps_used[id(logger)] = defaultdict(set)
            if hasattr(type(logger), "__weakref__"):
                weakref.finalize(logger, _steps_used.pop, id(logger), None)
        if step is None:
            step = max(used[name], default=-1) + 1
        names = itertools.chain([name], (f"{name}_{count}" for count in itertools.count(2)))
        name = next(each for each in names if step not in used[each])
        used[name].add(step)
    return name, step
