"""Writes episodes as MP4, GIF or PNG files."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from recordkit.errors import InputError
from recordkit.formats.job import Job
from recordkit.pictures.clip import write_clip
from recordkit.pictures.encoder import Encoding, Frame
from recordkit.pictures.overlay import Overlay
from recordkit.reading.cameras import Camera
from recordkit.replay.drawn import Drawing


def write_pictures(job: Job, format: str, drawing: Drawing, overlay: Overlay | None) -> None:
    from PIL import Image

    from recordkit.pictures.gif import write_gif

    def write(path: Path, frames: Iterator[Frame], fps: float) -> None:
        if format == "mp4":
            write_clip(path, frames, fps, Encoding())
        elif format == "gif":
            with path.open("wb") as file:
                write_gif(file, frames, fps)
        else:
            path.mkdir()
            for index, frame in enumerate(frames):
                Image.fromarray(frame).save(path / f"{index:06d}.png", compress_level=1)

    if format != "png" and job.draft.suffix.lower() == f".{format}":
        cameras = (camera for _, camera in _cameras(job, drawing))
        frames = (frame for camera in cameras for frame in camera.frames(overlay))
        write(job.draft, _same_size(frames), drawing.camera(job.episodes[0]).fps)
        return
    job.draft.mkdir()
    for number, (identifier, camera) in enumerate(_cameras(job, drawing)):
        name = f"{number:04d}_{identifier}" + "_drawn" * camera.is_drawn
        name += "" if format == "png" else f".{format}"
        write(job.draft / name, camera.frames(overlay), camera.fps)


def _cameras(job: Job, drawing: Drawing) -> Iterator[tuple[str, Camera]]:
    for done, episode in enumerate(job.one_by_one()):

        def report(frames: int, total: int, done: int = done) -> None:
            job.report(done + frames / total)

        yield episode.id, drawing.camera(episode, report)


def _same_size(frames: Iterator[Frame]) -> Iterator[Frame]:
    shape = None
    for frame in frames:
        if frame.shape != (shape := shape or frame.shape):
            raise InputError("The episodes' pictures differ in size. Export to a folder instead.")
        yield frame
