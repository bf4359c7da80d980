"""The base of all loggers. Every call is validated and converted here, once."""

from __future__ import annotations

import copy
import functools
import json
import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from recordkit import lifecycle
from recordkit.errors import ClosedError, InputError
from recordkit.loggers import access, values
from recordkit.loggers.folder import RunFolder
from recordkit.loggers.histogram import Histogram
from recordkit.loggers.media import IGNORED_OPTIONS, VideoIntake, as_clip, as_image
from recordkit.loggers.metrics import Axes, as_metrics
from recordkit.loggers.owner import Owner, ServiceSwitch, run_all
from recordkit.loggers.setup import Nothing, choose_run, rank
from recordkit.names import scratch_file, shell_command
from recordkit.store.writer import Files, Folder
from recordkit.video.clip import Clip
from recordkit.video.encoder import checked_fps
from recordkit.worker import Inbox

Point = tuple[str, float, int]
_STATE = "run.json"
_loggers: weakref.WeakValueDictionary[str, Logger] = weakref.WeakValueDictionary()


class Logger(Owner, metaclass=ServiceSwitch):
    """Logs one run. To add a backend, implement ``write_scalars`` and any other ``write_*``.

    Videos, images, arrays, texts and hyperparameters are always kept in ``run_dir`` as well. A
    call without ``step`` takes the one after the highest so far under its name.

    Args:
        exp_name: the run's name.
        log_dir: the folder that holds the run's folder.
        video_fps: the rate of clips that don't state one. By default the env's real speed.
        x_axis: a metric whose latest value is the step of the others.
        additional_x_axes: more such metrics. ``Loss`` is logged against ``Itr`` as ``Loss/Itr``.
        if_exists: what to do if the run exists: ``"resume"``, ``"error"`` or ``"new"``.
        all_ranks: in a distributed job, give every rank a run instead of silencing all but rank 0.
        quiet: don't print where the run is. The variable ``RECORDKIT_QUIET`` does the same.
    """

    service_backend = "direct"
    # Whether a copy in another process can write too. Few SDKs allow that.
    _is_portable = False
    _keeps_raw_video = False

    def __init__(
        self,
        exp_name: str,
        log_dir: str | os.PathLike[str] | None = None,
        *,
        video_fps: float | None = None,
        x_axis: str | None = None,
        additional_x_axes: Sequence[str] | None = None,
        if_exists: Literal["resume", "error", "new"] = "resume",
        all_ranks: bool = False,
        quiet: bool = False,
    ) -> None:
        super().__init__()
        if video_fps is not None or not hasattr(self, "video_fps"):
            self.video_fps = None if video_fps is None else checked_fps("video_fps", video_fps)
        self._axes = Axes(x_axis, additional_x_axes)
        self._inbox = Inbox()
        self._is_muted = rank() > 0 and not all_ranks
        self._is_copy = False
        if rank() > 0 and all_ranks:
            exp_name = f"{exp_name}_rank{rank()}"
        self.log_dir = os.fspath("logs" if log_dir is None else log_dir)
        root = Path(self.log_dir).expanduser().absolute()
        policy = "resume" if self._is_muted else if_exists
        self.exp_name, self.run_dir, self._is_resumed = choose_run(root, exp_name, policy)
        self._folder = RunFolder(self.run_dir)
        self._saved = self._folder.read_json(_STATE)
        self._next = self._folder.next_steps
        self._load_steps(self._saved.get("steps", {}))
        _loggers[self._token] = self
        if self._is_muted:
            self.experiment = Nothing()
            return
        if (experiment := self._create_experiment()) is not None:
            self.experiment = experiment
        lifecycle.register(self, lifecycle.Stage.LOGGER)
        if not quiet and not os.environ.get("RECORDKIT_QUIET"):
            verb = "Resuming the run in" if self._is_resumed else "Logging to"
            print(f"{verb} {self.run_dir}. To view it: {self.view_command()}", file=sys.stderr)

    # What a backend implements. These are called one at a time, with checked arguments.

    def _create_experiment(self) -> Any:
        """Start the SDK's run, and return what ``experiment`` should be."""

    @functools.cached_property
    def experiment(self) -> Any:
        """The SDK's own object for this run."""
        return None

    def write_scalars(self, points: list[Point]) -> None:
        """Write ``(name, value, step)`` points."""
        raise NotImplementedError(f"{type(self).__name__} must implement write_scalars.")

    def write_histogram(self, name: str, histogram: Histogram, step: int) -> None:
        line = json.dumps({"step": step, **histogram._as_json()}).encode() + b"\n"
        self._folder.append(f"{self._folder.stem('histograms', name)}.jsonl", line)

    def write_file(self, kind: str, name: str, path: Path, step: int) -> None:
        """Take note of a finished file. ``kind`` is ``"videos"``, ``"images"`` or ``"arrays"``."""

    def write_text(self, name: str, text: str, step: int) -> None: ...

    def write_hparams(self, hparams: dict[str, Any]) -> None:
        """Write all hyperparameters so far, as nested dicts."""

    def write_recording(self, name: str, folder: Path) -> None:
        """Upload a recording, if the backend has anywhere to put one."""

    def view_command(self) -> str:
        return shell_command("recordkit", "view", self.run_dir)

    # What users call.

    def log_scalar(self, name: str, value: float, step: int | None = None, **options: Any) -> None:
        if options:
            _refuse_unknown(options)
        if type(name) is not str or not name:
            name = values.as_name(name)
        if type(value) is not float:
            value = values.as_scalar(name, value)
        self._log_scalars({name: value}, values.as_step(step))

    def log_metrics(
        self, metrics: Any, step: int | None = None, *, keys_sep: str = "/", **options: Any
    ) -> dict[str, Any]:
        """Log a nested dict or a TensorDict, and return it flat.

        If any value is bad, none is logged.
        """
        _refuse_unknown(options)
        flat, step = as_metrics(metrics, keys_sep), values.as_step(step)
        scalars = {name: value for name, value in flat.items() if isinstance(value, float)}
        if type(self).write_scalars is Logger.write_scalars:  # A subclass written for TorchRL's.
            for name, value in scalars.items():
                self.log_scalar(name, value, step=step)
        elif scalars:
            self._log_scalars(scalars, step)
        for name, each in flat.items() if len(scalars) < len(flat) else ():
            if isinstance(each, Histogram):
                self.log_histogram(name, each, step=step)
        return flat

    def _log_scalars(self, scalars: dict[str, float], step: int | None) -> None:
        with self._lock:
            if not self._writes():
                return
            extra: list[Point] = []
            if self._axes.is_used:
                step, extra = self._axes.place(scalars, step)
            points = [(n, value, self._step("scalars", n, step)) for n, value in scalars.items()]
            self.write_scalars(points + extra)
        if self._inbox.has_news:
            self._inbox.deliver()

    def log_histogram(
        self, name: str, data: Any, step: int | None = None, *, bins: Any = None, **options: Any
    ) -> None:
        """Log samples, a ``scipy.stats`` or torch distribution, or a ``Histogram``."""
        _refuse_unknown(options)
        histogram = data if isinstance(data, Histogram) else Histogram(data, bins)
        self._log("histograms", name, step, lambda n, at: self.write_histogram(n, histogram, at))

    def log_video(
        self, name: str, video: Any, step: int | None = None, **options: Any
    ) -> Path | None:
        """Log a tensor, an array, a file or a moviepy clip, and return where it is kept.

        The options are ``fps``, ``codec``, ``crf``, ``preset`` and ``lossless``.
        """
        name, step = values.as_name(name), values.as_step(step)
        if not self._writes():
            return None
        with as_clip(name, video, self._own_intake(), options) as clip:
            return self._log("videos", name, step, lambda n, at: self._store_clip(n, clip, at))

    def _store_clip(self, name: str, clip: Clip, step: int) -> Path:
        info = clip.info | {"fps": clip.fps}
        path = self._folder.store("videos", name, step, clip.path, may_link=clip.is_ours, info=info)
        self.write_file("videos", name, path, step)
        return path

    def log_image(self, name: str, image: Any, step: int | None = None) -> Path | None:
        """Log an array (HW, HWC or CHW) or a matplotlib figure, and return where it is kept."""
        from PIL import Image

        picture = Image.fromarray(np.ascontiguousarray(as_image(name, image)))
        return self._log_file("images", name, step, ".png", picture.save)

    def log_array(self, name: str, array: Any, step: int | None = None) -> Path | None:
        """Keep an array whole, as ``.npy``, and return where it is."""
        whole = values.as_array(name, array)
        return self._log_file("arrays", name, step, ".npy", lambda path: np.save(path, whole))

    def log_str(self, name: str, value: str, step: int | None = None, **options: Any) -> None:
        _refuse_unknown(options)
        if not isinstance(value, str):
            raise InputError(f"The text {name!r} must be a string, got {type(value).__name__}.")

        def write(name: str, step: int) -> None:
            self._store_text(name, value, step)
            self.write_text(name, value, step)

        self._log("texts", name, step, write)

    def _store_text(self, name: str, text: str, step: int) -> None:
        with scratch_file(self.run_dir, name, ".txt") as scratch:
            scratch.write_bytes(text.encode(errors="backslashreplace"))
            self._folder.store("texts", name, step, scratch)

    def log_hparams(self, cfg: Any) -> None:
        """Log a dict, a dataclass, an argparse Namespace or an OmegaConf config. Calls add up."""
        hparams = values.as_hparams(cfg)

        def write(name: str, step: int) -> None:
            merged = values.merged(self._folder.read_json("hparams.json"), hparams)
            self._folder.write_json("hparams.json", merged)
            lines = (f"{key}: {value}" for key, value in sorted(hparams.items()))
            self._store_text(name, "\n".join(lines), step)
            self.write_hparams(merged)

        self._log("texts", "hparams", None, write)

    def log_recording(self, name: str = "episodes") -> None:
        """Upload the recording with this tag to W&B or MLflow. Elsewhere it stays where it is."""
        run_all(feeder.commit for feeder in access.feeders(self._token))
        folder = access.recording_folder(self.run_dir, values.as_name(name))
        with self._lock:
            if self._writes():
                if not folder.is_dir():
                    raise InputError(
                        f"Nothing has been recorded under the tag {name!r}: no {folder}."
                    )
                self.write_recording(name, folder)

    def _log_file(
        self, kind: str, name: str, step: Any, suffix: str, save: Callable[[Path], object]
    ) -> Path | None:
        def write(name: str, step: int) -> Path:
            with scratch_file(self.run_dir, name, suffix) as scratch:
                save(scratch)
                path = self._folder.store(kind, name, step, scratch)
            self.write_file(kind, name, path, step)
            return path

        return self._log(kind, name, step, write)

    def _log(
        self, kind: str, name: str, step: Any, write: Callable[[str, int], Path | None]
    ) -> Path | None:
        name, step = values.as_name(name), values.as_step(step)
        with self._lock:
            if not self._writes():
                return None
            path = write(name, self._step(kind, name, self._axes.place({}, step)[0]))
        self._inbox.deliver()
        return path

    def _step(self, kind: str, name: str, step: int | None) -> int:
        following = self._next.get((kind, name))
        if following is None:
            following = self._first_step(kind, name)
        if step is None:
            step = following
        self._next[kind, name] = following if following > step else step + 1
        return step

    def _first_step(self, kind: str, name: str) -> int:
        return 0

    def _writes(self) -> bool:
        if self._is_closed or self._is_copy:
            self._check_open()
            if not self._is_portable:
                raise ClosedError(
                    f"{self!r} belongs to another process. Create it with "
                    'service_backend="process", and give the workers logger.client().'
                )
        return not self._is_muted

    # Lifecycle.

    def client(self, *, wait: bool = True) -> Self:
        """What to give to recorders and workers. For a direct logger, that is itself."""
        return self

    def _sync(self, timeout: float | None) -> None:
        with self._lock:
            if self._is_muted or (self._is_copy and not self._is_portable):
                return
            run_all([self.flush_backend, self._folder.check, self._save_state, self._inbox.deliver])

    def flush_backend(self) -> None:
        """Write out whatever the backend buffers."""
        getattr(self.__dict__.get("experiment"), "flush", lambda: None)()

    def _finish(self, timeout: float | None) -> None:
        if not (self._is_muted or self._is_copy):
            with self._lock:
                self.close_backend()

    def close_backend(self) -> None:
        """End the SDK's run."""
        experiment = self.__dict__.get("experiment")
        getattr(experiment, "finish", getattr(experiment, "close", lambda: None))()

    def _save_state(self) -> None:
        state = self._saved | {"steps": self._steps()}
        is_kept = self._next and not self._is_copy and self.run_dir.exists()
        if is_kept and state != self._folder.read_json(_STATE):
            self._folder.write_json(_STATE, state)

    def _remember(self, **facts: Any) -> None:
        """Keep facts in the run folder, such as the SDK's id, for when the run is resumed."""
        self._saved |= facts
        self._folder.write_json(_STATE, self._saved)

    def _steps(self) -> dict[str, int]:
        return {f"{kind}/{name}": step for (kind, name), step in self._next.items()}

    def _load_steps(self, steps: Mapping[str, int]) -> None:
        for joined, step in steps.items():
            kind, _, name = joined.partition("/")
            known = self._next.get((kind, name), 0)
            self._next[kind, name] = max(known, step, self._first_step(kind, name))

    def state_dict(self) -> dict[str, Any]:
        """The run's identity and step counters, for a checkpoint. It holds no logged values."""
        self.flush()
        with self._lock:
            local = copy.deepcopy(self._checkpoint_state()) | {"steps": self._steps()}
        root = str(Path(self.log_dir).expanduser().absolute())
        return {"exp_name": self.exp_name, "log_dir": root, "local": local}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        local = dict(state_dict.get("local", {}))
        with self._lock:
            self._load_steps(local.pop("steps", {}))
            self._load_checkpoint_state(local)

    def _checkpoint_state(self) -> dict[str, Any]:
        return {}

    def _load_checkpoint_state(self, state_dict: Mapping[str, Any]) -> None: ...

    def _own_intake(self) -> VideoIntake:
        return VideoIntake(self.run_dir / "videos", self._keeps_raw_video, self.video_fps)

    def _video_intake(self) -> VideoIntake | None:
        if self._is_copy:
            self._writes()
        return self._own_intake() if type(self).log_video is Logger.log_video else None

    def _recording_files(self, tag: str) -> Files:
        return Folder(access.recording_folder(self.run_dir, tag))

    def _after_fork(self) -> None:
        super()._after_fork()
        self._is_copy = True

    def __reduce__(self) -> tuple[Any, ...]:
        kept = ("exp_name", "log_dir", "run_dir", "video_fps", "_token", "_is_closed", "_is_muted")
        local = ("_lock", "_inbox", "_folder", "_next")
        state = {
            key: value
            for key, value in self.__dict__.items()
            if key in kept or (self._is_portable and key not in local)
        }
        return _revive, (type(self), state)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.exp_name!r}, log_dir={self.log_dir!r})"


def take_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Pop the keyword arguments of ``Logger``, leaving those that are meant for an SDK."""
    return {
        name: kwargs.pop(name) for name in Logger.__init__.__kwdefaults__ or () if name in kwargs
    }


def _revive(kind: type[Logger], state: dict[str, Any]) -> Logger:
    """In one process there is one logger, however often it is pickled."""
    logger = _loggers.get(state["_token"])
    if logger is None:
        logger = _loggers[state["_token"]] = object.__new__(kind)
        logger.__dict__.update(state, _lock=threading.RLock(), _inbox=Inbox(), _is_copy=True)
        logger._folder = RunFolder(logger.run_dir)
        logger._next = logger._folder.next_steps
        lifecycle.register(logger, lifecycle.Stage.LOGGER)
    return logger


def _refuse_unknown(options: Mapping[str, Any]) -> None:
    if unknown := options.keys() - IGNORED_OPTIONS:
        raise TypeError(f"Unknown argument(s): {', '.join(sorted(unknown))}.")
