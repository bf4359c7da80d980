"""TensorBoard, through its own protocol buffers, with neither torch nor TensorFlow."""

from __future__ import annotations

import functools
import io
import json
import math
import os
import struct
import time
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._util.names import shell_command
from recordkit._util.values import flatten
from recordkit._util.worker import Worker
from recordkit.errors import require
from recordkit.loggers.backend import Point
from recordkit.loggers.base import Logger
from recordkit.store.histogram import Histogram
from recordkit.video.clip import Clip, probe

_GIF_FRAMES, _GIF_SIDE, _GIF_BYTES = 240, 320, 8 << 20


class TensorboardLogger(Logger):
    """Writes an event file in the run folder.

    TensorBoard cannot play MP4, so a background thread makes a GIF of each clip: at most 240
    frames, 320 pixels a side and 8 MB, at the clip's own speed. The full MP4 stays in ``run_dir``.
    """

    def __init__(
        self, exp_name: str, log_dir: str | os.PathLike[str] = "tb_logs", **options: Any
    ) -> None:
        self._event = require("tensorboard.compat.proto.event_pb2", "tensorboard").Event
        # TensorBoard's own writer computes this checksum in Python, at 6 MB/s, holding the GIL.
        self._crc = require("google_crc32c", "tensorboard").value
        super().__init__(exp_name, log_dir, **options)

    def _create_experiment(self) -> None:
        self._file = f"events.out.tfevents.{int(time.time())}.{uuid.uuid4().hex[:8]}"
        self._animator = Worker("gif", self._inbox)
        self._write(self._event(file_version="brain.Event:2"))

    @functools.cached_property
    def experiment(self) -> Any:
        """A ``torch.utils.tensorboard.SummaryWriter`` on the same run, made when first used."""
        return require("torch.utils.tensorboard", "tensorboard").SummaryWriter(str(self.run_dir))

    def view_command(self) -> str:
        return shell_command("tensorboard", "--logdir", self.run_dir)

    def _write(self, event: Any) -> None:
        event.wall_time = time.time()
        body = event.SerializeToString()
        length = struct.pack("<Q", len(body))
        record = b"".join([length, self._masked(length), body, self._masked(body)])
        self._folder.append(self._file, record, is_text=False)

    def _masked(self, data: bytes) -> bytes:
        crc = self._crc(data)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    def write_scalars(self, points: list[Point]) -> None:
        events: dict[int, Any] = {}
        for name, value, step in points:
            if step not in events:
                events[step] = self._event(step=step)
            events[step].summary.value.add(tag=name, simple_value=value)
        for event in events.values():
            self._write(event)

    def write_histogram(self, name: str, histogram: Histogram, step: int) -> None:
        counts, edges = histogram.counts, histogram.edges
        middles = (edges[1:] + edges[:-1]) / 2
        event = self._event(step=step)
        summary = event.summary.value.add(tag=name).histo
        summary.min, summary.max, summary.num = edges[0], edges[-1], counts.sum()
        with np.errstate(over="ignore"):
            summary.sum, summary.sum_squares = counts @ middles, counts @ middles**2
        summary.bucket_limit.extend(edges[1:].tolist())
        summary.bucket.extend(counts.tolist())
        self._write(event)

    def write_text(self, name: str, text: str, step: int) -> None:
        summary = require("tensorboard.plugins.text.summary_v2", "tensorboard").text_pb(name, text)
        self._write(self._event(step=step, summary=summary))

    def write_hparams(self, hparams: dict[str, Any]) -> None:
        plugin = require("tensorboard.plugins.hparams.summary_v2", "tensorboard")
        flat = {
            name: value if isinstance(value, bool | int | float | str) else json.dumps(value)
            for name, value in flatten(hparams, "/").items()
        }
        self._write(self._event(summary=plugin.hparams_pb(flat)))

    def write_file(self, kind: str, name: str, path: Path, step: int) -> None:
        if kind == "videos":
            self._animator.submit(lambda: self._animate(name, path, step))
        elif kind == "images":
            from PIL import Image

            with Image.open(path) as image:
                self._write_image(name, path.read_bytes(), image.size[::-1], step)

    def _animate(self, name: str, path: Path, step: int) -> None:
        from recordkit.video.gif import write_gif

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
        event = self._event(step=step)
        image = event.summary.value.add(tag=name).image
        image.height, image.width, image.colorspace = *size, 3
        image.encoded_image_string = encoded
        self._write(event)

    def _sync(self, timeout: float | None) -> None:
        if not (self._is_muted or self._is_copy):
            self._animator.wait(timeout)  # Before the lock is taken, since it needs it too.
        super()._sync(timeout)
