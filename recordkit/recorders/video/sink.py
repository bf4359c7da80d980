"""The worker's side of video: spreads events over tracks, on a bounded pool of threads."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from recordkit._util.names import partial_path, worker_name
from recordkit._util.worker import Worker
from recordkit.pipeline.events import FRAME, End, Event
from recordkit.pipeline.session import Sink
from recordkit.recorders.video.ranges import RangeCheck
from recordkit.recorders.video.tracks import Rules, Track, Writer
from recordkit.video.clip import DEFAULT_FPS, RAW_SUFFIX, Clip, RawWriter
from recordkit.video.encoder import open_mp4

if TYPE_CHECKING:
    from recordkit.recorders.video.recorder import ClipRecorder

_MAX_THREADS = 4


class ClipSink(Sink):
    def __init__(self, recorder: ClipRecorder) -> None:
        options, selection, envs = recorder.options, recorder.selection, recorder.lanes.envs
        self._options = options
        self._logs_at_step = selection.global_step is not None
        self._courier = recorder.courier
        self._ranges = RangeCheck(recorder.cameras.converters, recorder.inbox)
        self._judge = recorder.judge
        # Only the env's own rate is per step. The other two are the rate of the clip itself.
        env_fps = (recorder.source.fps or DEFAULT_FPS) / selection.skip
        self._fps = options.fps or self._courier.intake.fps or env_fps
        is_grid = recorder.is_grid and len(envs) > 1
        spans_resets = selection.in_windows or selection.lookback is not None
        autoreset = recorder.source.autoreset
        rules = Rules(
            open_writer=self._open_writer,
            deliver=self.deliver,
            inbox=recorder.inbox,
            env_id=recorder.source.clock.id,
            fps=self._fps,
            skip=selection.skip,
            max_frames=selection.max_frames,
            part_frames=options.part_frames if is_grid and options.dump_on_reset else None,
            ends_on_reset=options.dump_on_reset and not spans_resets,
            ends_on_done=options.dump_on_done,
            ends_on_gap=options.dump_on_reset,
            needs_verdict=self._judge is not None,
            autoreset=autoreset,
            is_rendered=recorder.cameras.renders,
            overlay=options.overlay,
        )
        groups = [slice(0, len(envs))] if is_grid else [slice(i, i + 1) for i in range(len(envs))]
        self.tracks = []
        for converter in recorder.cameras.converters:
            for lanes in groups:
                name = options.tag
                if len(options.looks) > 1:
                    name += f"_{converter.name.replace('/', '_')}"
                if recorder.lanes.total > 1 and not recorder.is_grid:
                    name += f"_env{envs[lanes.start]}"
                self.tracks.append(Track(rules, name, (*FRAME, converter.name), lanes, envs[lanes]))
        threads = min(len(self.tracks), os.cpu_count() or 1, _MAX_THREADS)
        self._pool = (
            [Worker("encode", recorder.inbox) for _ in range(threads)] if threads > 1 else []
        )

    def prepare(self, found: list[Event]) -> list[Event]:
        return self._ranges.filter(found)

    def take(self, found: list[Event]) -> None:
        verdicts = {
            position: self._judge.kept(event)
            for position, event in enumerate(found)
            if self._judge and isinstance(event, End)
        }
        self.on_tracks(lambda track: track.take(found, verdicts))

    def held_back(self) -> list[Event]:
        return self._ranges.filter([], final=True)

    def close(self) -> None:
        self.on_tracks(Track.finish)

    def on_tracks(self, job: Callable[[Track], object]) -> None:
        for index, track in enumerate(self.tracks):
            if self._pool:
                self._pool[index % len(self._pool)].submit(partial(job, track))
            else:
                job(track)
        for worker in self._pool:
            worker.wait()

    def deliver(
        self, track: str, clip: Clip, suffix: str | None = None, step: int | None = None
    ) -> None:
        if step is None and self._logs_at_step:
            step = clip.info.get("global_step")
        clip.info["worker"] = worker_name()
        self._courier.send(track, track if suffix is None else f"{track}_{suffix}", clip, step)

    def _open_writer(self, name: str, shape: tuple[int, ...]) -> tuple[Writer, Path]:
        if self._courier.intake.is_raw:
            path = partial_path(self._courier.intake.spool, name, RAW_SUFFIX)
            return RawWriter(path, shape, self._fps), path
        path = partial_path(self._courier.intake.spool, name, ".mp4")
        # With several clips at once the pool is the parallelism. Trying NVENC starts CUDA, which
        # would break fork for a program that doesn't otherwise use it.
        threads = 1 if len(self.tracks) > 1 else 0
        hardware = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        encoding = self._options.encoding
        return open_mp4(
            path, shape, self._fps, encoding, threads=threads, try_hardware=hardware
        ), path
