"""The base of all loggers. Every call is validated and converted here, once."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._util import values
from recordkit._util.names import scratch_file
from recordkit.errors import InputError
from recordkit.loggers import access
from recordkit.loggers.backend import Backend, Point
from recordkit.loggers.backend import _revive as _revive  # Pickles may name it here.
from recordkit.loggers.media import IGNORED_OPTIONS, VideoIntake, as_clip, as_image
from recordkit.loggers.metrics import as_metrics
from recordkit.loggers.owner import ServiceSwitch, run_all
from recordkit.store.histogram import Histogram
from recordkit.store.run_folder import recording_folder
from recordkit.video.clip import Clip, UsersClip


class Logger(Backend, metaclass=ServiceSwitch):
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

    _keeps_raw_video = False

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
            take = self._default_steps.take
            points = [(n, value, take("scalars", n, step)) for n, value in scalars.items()]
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
        """Log a tensor, an array, a file, an episode or a moviepy clip, and return its path.

        The options are ``fps``, ``codec``, ``crf``, ``preset`` and ``lossless``.
        """
        name, step = values.as_name(name), values.as_step(step)
        if not self._writes():
            return None
        with as_clip(name, video, self._own_intake(), options) as clip:
            return self._log("videos", name, step, lambda n, at: self._store_clip(n, clip, at))

    def _store_clip(self, name: str, clip: Clip, step: int) -> Path:
        info = clip.info | {"fps": clip.fps}
        may_link = not isinstance(clip, UsersClip)
        path = self._folder.store("videos", name, step, clip.path, may_link=may_link, info=info)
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
        run_all(access.commits(self._token))
        folder = recording_folder(self.run_dir, values.as_name(name))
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
            path = write(name, self._default_steps.take(kind, name, self._axes.place({}, step)[0]))
        self._inbox.deliver()
        return path

    def _own_intake(self) -> VideoIntake:
        return VideoIntake(self.run_dir / "videos", self._keeps_raw_video, self.video_fps)

    def _video_intake(self) -> VideoIntake | None:
        if self._is_copy:
            self._writes()
        return self._own_intake() if type(self).log_video is Logger.log_video else None


def _refuse_unknown(options: Mapping[str, Any]) -> None:
    if unknown := options.keys() - IGNORED_OPTIONS:
        raise TypeError(f"Unknown argument(s): {', '.join(sorted(unknown))}.")
