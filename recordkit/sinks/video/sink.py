"""The worker's side of video: gives each batch to the tracks, and finished clips to the logger."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.disk import Headroom, spare_bytes
from recordkit._base.dtypes import Array
from recordkit._base.leases import Lease
from recordkit._base.names import partial_path, worker_name
from recordkit._base.worker import Inbox, Worker
from recordkit.errors import InputError
from recordkit.loggers.any_logger import AnyLogger
from recordkit.loggers.media import RAW_INTAKE
from recordkit.pictures.clip import DEFAULT_FPS, RAW_SUFFIX, Clip, RawWriter, remove_clip
from recordkit.pictures.conversion import Converter
from recordkit.pictures.encoder import encoder_bytes, lookahead_bytes, open_mp4
from recordkit.pictures.overlay import captioned_size
from recordkit.pictures.pixels import DEPTH_LIMIT, UNIT_LIMIT, is_in_range
from recordkit.sinks.budget import Budget
from recordkit.sinks.video.chooser import Rules
from recordkit.sinks.video.options import ClipOptions
from recordkit.sinks.video.tracks import Output, Track, Writer
from recordkit.tape.batch import FRAME, GAP, PAUSE, SUMMARY, Batch
from recordkit.tape.context import DEFAULT_MEMORY_BYTES, SPARE_SHARE
from recordkit.tape.ring import Forms
from recordkit.tape.tape import Sink, Tape

_MAX_THREADS = 4
_HOLD_FRAMES = 64
_HOLD_BYTES = 32 << 20


class Sender:
    """The thread that hands finished clips to the logger.

    Clips wait on disk, so a slow logger holds up neither the env nor the encoder.
    """

    def __init__(
        self, logger: AnyLogger | None, inbox: Inbox, kwargs: dict[str, Any], budget: Budget | None
    ) -> None:
        self._budget = budget
        self._logger = logger
        self._kwargs = kwargs
        self._worker = Worker("deliver", inbox)
        self.intake = (logger and logger._video_intake()) or RAW_INTAKE
        self.latest: dict[str, Path | None] = {}
        self.count = 0
        self._leases: dict[Path, Lease] = {}

    def spare_bytes(self) -> int:
        """Return the room for clips, on the disk they are written on and the one they go to."""
        spare = spare_bytes(self.intake.spool)
        run_dir = self._logger._run_dir() if self._logger and self.intake.folder is None else None
        return (
            min(spare, run_dir.files("clips").spare_bytes()) if run_dir and run_dir.path else spare
        )

    def new_clip(self, name: str) -> Path:
        """Return a path for a clip, which no budget drops until it is delivered or released."""
        path = partial_path(self.intake.spool, name, RAW_SUFFIX if self.intake.is_raw else ".mp4")
        self._leases[path] = Lease(path).take()
        return path

    def release(self, path: Path) -> None:
        if (lease := self._leases.pop(path, None)) is not None:
            lease.release()

    def send(self, track: str, name: str, clip: Clip, step: int | None) -> None:
        self._worker.submit(lambda: self._deliver(track, name, clip, step))

    def wait(self) -> None:
        self._worker.wait()

    def _deliver(self, track: str, name: str, clip: Clip, step: int | None) -> None:
        stored = None
        try:
            if self._logger is not None:
                stored = self._logger.log_video(name, clip, step, **self._kwargs)
        except BaseException as error:
            if clip.path.exists():
                error.add_note(f"The clip was not delivered. It is kept at {clip.path}.")
            self.release(clip.path)
            raise
        nbytes = clip.path.stat().st_size if self._budget else 0
        remove_clip(clip)
        self.release(clip.path)
        self.latest[track] = stored
        self.count += 1
        if self._budget is not None and self._budget.spend(nbytes):
            self._budget.make_room()


class ClipSink(Sink):
    """The sink that makes clips, with a track for each camera and group of lanes.

    ``groups`` has the lanes of each clip: all of them for a grid, and else one each.
    """

    def __init__(
        self,
        tape: Tape,
        options: ClipOptions,
        groups: Sequence[slice],
        rules: Rules,
        converters: Sequence[Converter],
        sender: Sender,
    ) -> None:
        source, selection, lanes, inbox = tape.source, tape.selection, tape.lanes, tape.inbox
        self._options = options
        self._logs_at_step = selection.global_step is not None
        self._sender = sender
        self._clips_per_camera = len(groups)
        self._ranges = RangeCheck(converters, inbox)
        # The env's rate counts steps, so `skip` lowers it. The other two rates are the clip's own.
        env_fps = (source.fps or DEFAULT_FPS) / selection.skip
        self._fps = options.fps or sender.intake.fps or env_fps
        headroom = Headroom(sender.spare_bytes, "clips", inbox)
        output = Output(
            self._open_writer,
            self.deliver,
            sender.release,
            headroom,
            inbox,
            self._fps,
            options.overlay,
        )
        is_apart = lanes.total > 1 and not options.is_grid(selection)
        self.tracks = []
        for camera, converter in zip(options.conversions, converters, strict=True):
            for group in groups:
                name, envs = options.tag, lanes.envs[group]
                if len(converters) > 1:
                    name += f"_{converter.name.replace('/', '_')}"
                if is_apart:
                    name += f"_env{envs[0]}"
                self.tracks.append(
                    Track(name, camera, group, envs, rules, output, source.warns_of_terminal_frames)
                )
        max_threads = min(os.cpu_count() or 1, _MAX_THREADS)
        threads = min(len(self.tracks), max_threads)
        self._pool = [Worker("encode", inbox) for _ in range(threads)] if threads > 1 else []
        # With several clips at once the pool is the parallelism.
        self._encoder_threads = 1 if len(self.tracks) > 1 else max_threads
        self._spare_bytes = (selection.memory_bytes or DEFAULT_MEMORY_BYTES) * SPARE_SHARE

    def needs(self, steps: Forms, resets: Forms) -> int:
        total = 0
        for key, form in (resets | steps).items():
            if key[:2] == FRAME:
                *count, height, width, _ = form.shape
                if self._options.overlay is not None:
                    height, width = captioned_size(self._options.overlay, height, width)
                pixels = math.prod(count) * height * width // self._clips_per_camera
                total += self._clips_per_camera * self._clip_bytes(pixels)
        return total

    def _looks_ahead(self, pixels: int) -> bool:
        return len(self.tracks) * lookahead_bytes(pixels) <= self._spare_bytes

    def _clip_bytes(self, pixels: int) -> int:
        """An open clip's encoder, and the frame that its track holds."""
        encoder = encoder_bytes(pixels, self._encoder_threads, self._looks_ahead(pixels))
        return 3 * pixels + (0 if self._sender.intake.is_raw else encoder)

    def prepare(self, batch: Batch) -> list[Batch]:
        return self._ranges.filter([batch])

    def held_back(self) -> list[Batch]:
        return self._ranges.filter([], final=True)

    def take(self, batch: Batch) -> None:
        self.on_tracks(lambda track: track.take(batch))

    def close(self) -> None:
        self.on_tracks(Track.dump)

    def on_tracks(self, job: Callable[[Track], object]) -> None:
        for index, track in enumerate(self.tracks):
            if self._pool:
                self._pool[index % len(self._pool)].submit(partial(job, track))
            else:
                job(track)
        for worker in self._pool:
            worker.wait()

    @property
    def nbytes(self) -> int:
        sizes = [track.film.pixels for track in self.tracks if track.film.pixels]
        return self._ranges.nbytes + sum(map(self._clip_bytes, sizes))

    def deliver(
        self, track: str, clip: Clip, suffix: str | None = None, step: int | None = None
    ) -> None:
        if step is None and self._logs_at_step:
            step = clip.info.get("global_step")
        clip.info["worker"] = worker_name()
        self._sender.send(track, track if suffix is None else f"{track}_{suffix}", clip, step)

    def _open_writer(self, name: str, shape: tuple[int, ...]) -> tuple[Writer, Path]:
        path = self._sender.new_clip(name)
        try:
            if self._sender.intake.is_raw:
                return RawWriter(path, shape, self._fps), path
            looks_ahead = self._looks_ahead(shape[0] * shape[1])
            encoding = replace(self._options.encoding, looks_ahead=looks_ahead)
            return open_mp4(path, shape, self._fps, encoding, threads=self._encoder_threads), path
        except BaseException:
            remove_clip(Clip(path, self._fps))
            self._sender.release(path)
            raise


class RangeCheck:
    """The check that settles, once per camera, whether floats are in [0, 1] or in [0, 255].

    The converter assumes [0, 1] until it sees a larger value. A dark start to a [0, 255] stream
    looks just the same, so the first frames are held back here, where they can still be corrected.
    """

    def __init__(self, converters: Sequence[Converter], inbox: Inbox) -> None:
        self._cameras = [_Camera(converter, inbox) for converter in converters]
        self._held_batches: list[Batch] = []

    @property
    def nbytes(self) -> int:
        return sum(batch.nbytes for batch in self._held_batches)

    def filter(self, batches: list[Batch], *, final: bool = False) -> list[Batch]:
        for camera in self._cameras:
            for _, summary in camera.pictures(batches):
                camera.observe(*summary.tolist())
        unsure = [camera for camera in self._cameras if camera.unsure_frames]
        if not unsure:
            return batches
        has_ended = any(
            len(batch.ends) or np.isin(batch.resets.kind, (GAP, PAUSE)).any() for batch in batches
        )
        can_wait = not (final or has_ended or self.nbytes > _HOLD_BYTES)
        if can_wait and any(camera.needs_more for camera in unsure):
            self._held_batches += [batch.copy() for batch in batches]
            return []
        batches, self._held_batches = self._held_batches + batches, []
        for camera in unsure:
            camera.decide(batches)
        return batches


class _Camera:
    """What is known so far of the range of one camera's values."""

    def __init__(self, converter: Converter, inbox: Inbox) -> None:
        self.unsure_frames = 0
        self._name = converter.name
        self._has_range = converter.conversion.value_range is not None
        self._inbox = inbox
        self._scale: float | None = None
        self._peak = 0.0
        self._has_fractions = False
        self._has_failed = False

    @property
    def needs_more(self) -> bool:
        return self._peak < DEPTH_LIMIT and self.unsure_frames < _HOLD_FRAMES

    def pictures(self, batches: list[Batch]) -> Iterator[tuple[Array, Array]]:
        """Yield each frame that has a summary, and that summary, in the order they were taken."""
        frame, summary = (*FRAME, self._name), (*SUMMARY, self._name)
        for batch in batches:
            resets = batch.resets
            if summary not in batch.steps.values and summary not in resets.values.values:
                continue
            events = zip(resets.position.tolist(), resets.slot.tolist(), strict=True)
            places = [(position, False, slot) for position, slot in events]
            for _, is_step, row in sorted(places + [(row, True, row) for row in range(len(batch))]):
                columns = batch.steps if is_step else resets.values
                if columns.has(summary, row):
                    yield columns.values[frame][row], columns.values[summary][row]

    def observe(self, low: float, high: float, nan: float, fraction: float, scale: float) -> None:
        if nan:
            self._inbox.warn_once(
                f"nan {self._name}", f"{self._name!r} has NaN pixels. They are drawn black."
            )
        if self._has_range:
            return
        if not is_in_range(low, high, scale):
            self._fail(f"has values from {low:.4g} to {high:.4g}, outside [0, 1] and [0, 255]")
        elif self._scale is None:
            self._peak = max(self._peak, high)
            self._has_fractions |= fraction > 0
            self.unsure_frames += self._peak > 0
        elif scale != self._scale:
            self._fail(f"began within [0, 1], but has now reached {high:.4g}")

    def decide(self, batches: list[Batch]) -> None:
        self.unsure_frames = 0
        pictures = list(self.pictures(batches))
        self._scale = min(float(summary[-1]) for _, summary in pictures)
        if self._has_fractions and UNIT_LIMIT < self._peak < DEPTH_LIMIT:
            self._fail(f"is one channel with values up to {self._peak:.4g}, which looks like depth")
        for frame, summary in pictures:
            if summary[-1] != self._scale:
                frame[...] = np.rint(frame / 255)

    def _fail(self, finding: str) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._inbox.fail(
                InputError(
                    f"{self._name!r} {finding}. State its range, for example value_range=(-1, 1) "
                    "or (0, 255), or value_range=(near, far) with colormap='viridis' for depth."
                )
            )
