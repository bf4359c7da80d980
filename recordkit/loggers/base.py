"""The base of all backends: gives each record its step, keeps its files, and calls the hooks."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base import values
from recordkit._base.names import scratch_file
from recordkit.errors import InputError
from recordkit.loggers import records
from recordkit.loggers.backend import Backend, Point
from recordkit.loggers.backend import _revive as _revive  # Pickles may name it here.
from recordkit.loggers.media import IGNORED_OPTIONS, VideoIntake
from recordkit.loggers.owner import ServiceSwitch
from recordkit.pictures.clip import Clip, UsersClip
from recordkit.runs.folder import recording_folder
from recordkit.runs.histogram import Histogram

_NUMBERS = frozenset((float, int))


class Logger(Backend, metaclass=ServiceSwitch):
    """The base class of the backends, each of which logs one run.

    To add a backend, implement ``write_scalars`` and any other ``write_*``.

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
        close_on_sigterm: on SIGTERM, finish every file and then end as the signal would.
    """

    _keeps_raw_video = False

    def _submit(self, record: records.Record) -> Any:
        if self._is_closed or self._is_copy or self._is_muted:
            with self._lock:
                if not self._writes():
                    return None
        result = _HANDLERS[type(record)](self, record)
        if self._inbox.has_news:
            self._inbox.deliver()
        return result

    def _take_scalar(self, record: records.Scalar) -> None:
        name, value, step, options = record
        if options:
            _refuse_unknown(options)
        if self._axes.is_used:
            self._log_scalars({name: value}, step)
            return
        with self._lock:
            self._write_points(
                [(name, float(value), self._default_steps.take("scalars", name, step))]
            )

    def _take_metrics(self, record: records.Metrics) -> None:
        flat, step, options = record
        if options:
            _refuse_unknown(options)
        scalars: Any = flat
        if not _NUMBERS.issuperset(map(type, flat.values())):
            scalars = {name: it for name, it in flat.items() if not isinstance(it, Histogram)}
        if self._is_written_for_torchrl:
            for name, value in scalars.items():
                self.log_scalar(name, value, step=step)
        elif scalars:
            self._log_scalars(scalars, step)
        if len(scalars) < len(flat):
            for name, each in flat.items():
                if isinstance(each, Histogram):
                    self.log_histogram(name, each, step=step)

    @property
    def _is_written_for_torchrl(self) -> bool:
        """Whether a subclass implements ``log_scalar``, as for TorchRL, and not our hook."""
        return type(self).write_scalars is Logger.write_scalars

    def _log_scalars(self, scalars: dict[str, float], step: int | None) -> None:
        with self._lock:
            extra: list[Point] = []
            if self._axes.is_used:
                step, extra = self._axes.place(scalars, step)
            points = self._default_steps.points(scalars, step)
            self._write_points(points + extra if extra else points)

    def _write_points(self, points: list[Point]) -> None:
        self.write_scalars(points)

    def _take_series(self, record: records.Series) -> None:
        if self._axes.is_used or self._is_written_for_torchrl:
            for row in record.rows():
                self._take_metrics(row)
            return
        with self._lock:
            for name in record.values:
                self._default_steps.take("scalars", name, max(record.steps))
            self._write_series(record)

    def _write_series(self, series: records.Series) -> None:
        self.write_scalars(points_of(series))

    def _take_distribution(self, record: records.Distribution) -> None:
        _refuse_unknown(record.options)
        with self._lock:
            step = self._step_of("histograms", record.name, record.step)
            self._write_distribution(record.name, record.histogram, step)

    def _write_distribution(self, name: str, histogram: Histogram, step: int) -> None:
        self.write_histogram(name, histogram, step)

    def _take_video(self, record: records.Video) -> Path:
        clip = record.footage.clip(self._video_intake(), record.options)
        with self._lock:
            step = self._step_of("videos", record.name, record.step)
            return self._store_clip(record.name, clip, step)

    def _store_clip(self, name: str, clip: Clip, step: int) -> Path:
        info = clip.info | {"fps": clip.fps}
        may_link = not isinstance(clip, UsersClip)
        path = self._folder.store("videos", name, step, clip.path, may_link=may_link, info=info)
        self._forward(self.write_file, "videos", name, path, step)
        return path

    def _take_image(self, record: records.Image) -> Path:
        from PIL import Image

        picture = Image.fromarray(np.ascontiguousarray(record.pixels))
        return self._log_file("images", record.name, record.step, ".png", picture.save)

    def _take_array(self, record: records.WholeArray) -> Path:
        name, array, step = record
        return self._log_file("arrays", name, step, ".npy", lambda path: np.save(path, array))

    def _log_file(
        self, kind: str, name: str, step: int | None, suffix: str, save: Callable[[Path], object]
    ) -> Path:
        with self._lock:
            step = self._step_of(kind, name, step)
            with scratch_file(self.run_dir, name, suffix) as scratch:
                save(scratch)
                path = self._folder.store(kind, name, step, scratch)
            self._forward(self.write_file, kind, name, path, step)
        return path

    def _take_text(self, record: records.Text) -> None:
        _refuse_unknown(record.options)
        with self._lock:
            step = self._store_text(record.name, record.text, record.step)
            self._forward(self.write_text, record.name, record.text, step)

    def _store_text(self, name: str, text: str, step: int | None) -> int:
        step = self._step_of("texts", name, step)
        with scratch_file(self.run_dir, name, ".txt") as scratch:
            scratch.write_bytes(text.encode(errors="backslashreplace"))
            self._folder.store("texts", name, step, scratch)
        return step

    def _take_hparams(self, record: records.Hparams) -> None:
        as_json = json.loads(json.dumps(record.values))
        with self._lock:
            merged = values.merged(self._folder.read_json("hparams.json"), as_json)
            self._folder.write_json("hparams.json", merged)
            lines = (f"{key}: {value}" for key, value in sorted(record.values.items()))
            self._store_text("hparams", "\n".join(lines), None)
            self._forward(self.write_hparams, merged)

    def _take_upload(self, record: records.Upload) -> None:
        folder = recording_folder(self.run_dir, record.name)
        if not folder.is_dir():
            raise InputError(
                f"Nothing has been recorded under the tag {record.name!r}: no {folder}."
            )
        with self._lock:
            self._forward(self.write_recording, record.name, folder)

    def _forward(self, hook: Callable[..., object], *args: Any) -> None:
        """Give the backend what the run folder has already."""
        hook(*args)

    def _step_of(self, kind: str, name: str, step: int | None) -> int:
        return self._default_steps.take(kind, name, self._axes.place({}, step)[0])

    def _video_intake(self) -> VideoIntake:
        if self._is_copy:
            self._writes()
        return VideoIntake(self.run_dir / "videos", self._keeps_raw_video, self.video_fps)


_HANDLERS: dict[type, Callable[[Logger, Any], Any]] = {
    records.Scalar: Logger._take_scalar,
    records.Metrics: Logger._take_metrics,
    records.Series: Logger._take_series,
    records.Distribution: Logger._take_distribution,
    records.Video: Logger._take_video,
    records.Image: Logger._take_image,
    records.WholeArray: Logger._take_array,
    records.Text: Logger._take_text,
    records.Hparams: Logger._take_hparams,
    records.Upload: Logger._take_upload,
}


def points_of(series: records.Series) -> list[Point]:
    return [
        (name, float(each[index]), step)
        for index, step in enumerate(series.steps)
        for name, each in series.values.items()
    ]


def _refuse_unknown(options: Mapping[str, Any]) -> None:
    if unknown := options.keys() - IGNORED_OPTIONS:
        raise TypeError(f"Unknown argument(s): {', '.join(sorted(unknown))}.")
