"""TensorBoard, through its own protocol buffers, with neither torch nor TensorFlow."""

from __future__ import annotations

import functools
import io
import json
import math
import os
import time
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.names import shell_command
from recordkit._base.values import flatten
from recordkit._base.worker import Worker
from recordkit.errors import require
from recordkit.loggers.base import Logger
from recordkit.loggers.steps import Point
from recordkit.pictures.clip import Clip, probe
from recordkit.runs import events
from recordkit.runs.histogram import Histogram

_GIF_FRAMES, _GIF_SIDE, _GIF_BYTES = 240, 320, 8 << 20


class TensorboardLogger(Logger):
    """A logger that writes a TensorBoard event file in the run folder.

    TensorBoard's scalars are float32. The run folder has the exact values too, for ``open_run``.

    TensorBoard cannot play MP4, so a background thread makes a GIF of each clip: at most 240
    frames, 320 pixels a side and 8 MB, at the clip's own speed. The full MP4 stays in ``run_dir``.

    Args:
        exp_name: the run's name.
        log_dir: the folder that holds the run's folder.
        options: the other arguments of :class:`Logger`.
    """

    def __init__(
        self, exp_name: str, log_dir: str | os.PathLike[str] = "tb_logs", **options: Any
    ) -> None:
        self._new_event = events.event_class()
        super().__init__(exp_name, log_dir, **options)

    def _create_experiment(self) -> None:
        # A live TensorBoard follows only the file whose name sorts last.
        self._file_name = f"events.out.tfevents.{time.time():.6f}.{uuid.uuid4().hex[:8]}"
        self._animator = Worker("gif", self._inbox)
        self._write(self._new_event(file_version="brain.Event:2"))

    @functools.cached_property
    def experiment(self) -> Any:
        """A ``torch.utils.tensorboard.SummaryWriter`` that writes into this logger's own file."""
        board = require("torch.utils.tensorboard.writer", "tensorboard")
        file_writer = object.__new__(board.FileWriter)
        file_writer.event_writer = _EventWriter(self)

        def only_file_writer(writer: Any) -> Any:
            if writer.all_writers is None:
                writer.file_writer, writer.all_writers = file_writer, {writer.log_dir: file_writer}
            return file_writer

        overrides = {"_get_file_writer": only_file_writer}
        return type("SummaryWriter", (board.SummaryWriter,), overrides)(str(self.run_dir))

    def view_command(self) -> str:
        return shell_command("tensorboard", "--logdir", self.run_dir)

    def _first_step(self, kind: str, name: str) -> int:
        may_have_events = kind in ("scalars", "histograms") and self._is_resumed
        if may_have_events and not self._is_muted and self._folder.last_step(kind, name) is None:
            self._copy_earlier_events(kind, name)
        return super()._first_step(kind, name)

    def _copy_earlier_events(self, kind: str, name: str) -> None:
        """Begin a name's own file with its events, which that file hides from ``open_run``."""
        for file in events.read_events(self.run_dir):
            if kind == "histograms":
                for step, histogram in file.histograms.get(name, ()):
                    self._folder.add_histogram(name, histogram, step)
            elif name in file.scalars:
                steps, values, _ = file.series(name)
                self._folder.add_series({name: values.tolist()}, steps.tolist())

    def _take_event(self, event: Any) -> None:
        """Write an event from ``experiment``. Its scalars join those from ``log_scalar``."""
        scalars = {
            value.tag: value.simple_value
            for value in event.summary.value
            if value.HasField("simple_value")
        }
        with self._lock:
            self._begin()
            self._folder.add_points(self._default_steps.points(scalars, event.step))
            self._write(event)

    def _write(self, event: Any) -> None:
        event.wall_time = event.wall_time or time.time()
        record = events.as_record(event.SerializeToString())
        self._folder.append(self._file_name, record, is_text=False)

    def write_scalars(self, points: list[Point]) -> None:
        by_step: dict[int, Any] = {}
        for name, value, step in points:
            if (event := by_step.get(step)) is None:
                event = by_step[step] = self._new_event()
                event.step, event.wall_time = step, time.time()
            scalar = event.summary.value.add()  # Setting fields is quicker than passing keywords.
            scalar.tag, scalar.simple_value = name, value
        records = [events.as_record(event.SerializeToString()) for event in by_step.values()]
        self._folder.append(self._file_name, b"".join(records), is_text=False)

    def write_histogram(self, name: str, histogram: Histogram, step: int) -> None:
        counts, edges = histogram.counts, histogram.edges
        middles = (edges[1:] + edges[:-1]) / 2
        event = self._new_event(step=step)
        summary = event.summary.value.add(tag=name).histo
        summary.min, summary.max, summary.num = edges[0], edges[-1], counts.sum()
        with np.errstate(over="ignore"):
            summary.sum, summary.sum_squares = counts @ middles, counts @ middles**2
        summary.bucket_limit.extend(edges[1:].tolist())
        summary.bucket.extend(counts.tolist())
        self._write(event)

    def write_text(self, name: str, text: str, step: int) -> None:
        summary = require("tensorboard.plugins.text.summary_v2", "tensorboard").text_pb(name, text)
        self._write(self._new_event(step=step, summary=summary))

    def write_hparams(self, hparams: dict[str, Any]) -> None:
        plugin = require("tensorboard.plugins.hparams.summary_v2", "tensorboard")
        flat = {
            name: value if isinstance(value, bool | int | float | str) else json.dumps(value)
            for name, value in flatten(hparams, "/").items()
        }
        self._write(self._new_event(summary=plugin.hparams_pb(flat)))

    def write_file(self, kind: str, name: str, path: Path, step: int) -> None:
        if kind == "videos":
            self._animator.submit(lambda: self._animate(name, path, step))
        elif kind == "images":
            from PIL import Image

            with Image.open(path) as image:
                self._write_image(name, path.read_bytes(), image.size[::-1], step)

    def _animate(self, name: str, path: Path, step: int) -> None:
        from recordkit.pictures.gif import write_gif

        fps, count = probe(path)
        count = count or sum(1 for _ in Clip(path, fps).frames())
        every, side = math.ceil(count / (_GIF_FRAMES - 1)), _GIF_SIDE
        while True:
            gif = io.BytesIO()
            size = write_gif(gif, Clip(path, fps).frames(), fps, every=every, side=side)
            if gif.tell() <= _GIF_BYTES:
                break
            side = int(max(size) * 0.9 * math.sqrt(_GIF_BYTES / gif.tell()))
        with self._lock:
            self._write_image(name, gif.getvalue(), size, step)

    def _write_image(self, name: str, encoded: bytes, size: tuple[int, ...], step: int) -> None:
        event = self._new_event(step=step)
        image = event.summary.value.add(tag=name).image
        image.height, image.width, image.colorspace = *size, 3
        image.encoded_image_string = encoded
        self._write(event)

    def _sync(self, timeout: float | None) -> None:
        if not (self._is_muted or self._is_copy):
            self._animator.wait()  # Before the lock is taken, since the animator needs it too.
        super()._sync(timeout)


class _EventWriter:
    """A ``SummaryWriter``'s output, which puts its events in the logger's own file.

    A second file would hide the first from a live TensorBoard.
    """

    def __init__(self, logger: TensorboardLogger) -> None:
        self._logger = logger

    def get_logdir(self) -> str:
        return str(self._logger.run_dir)

    def add_event(self, event: Any) -> None:
        self._logger._take_event(event)

    def flush(self) -> None: ...

    def close(self) -> None: ...
