"""Writes episodes as MP4, GIF or PNG files."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from recordkit.errors import InputError
from recordkit.formats.job import Job
from recordkit.video.clip import write_clip
from recordkit.video.encoder import Encoding, Frame
from recordkit.video.overlay import Overlay


def write_pictures(job: Job, format: str, camera: str | None, overlay: Overlay | None) -> None:
    from PIL import Image

    from recordkit.video.gif import write_gif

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
        frames = (frame for each in job.one_by_one() for frame in each.frames(camera, overlay))
        write(job.draft, _same_size(frames), job.episodes[0].camera(camera).fps)
        return
    job.draft.mkdir()
    for number, episode in enumerate(job.one_by_one()):
        chosen = episode.camera(camera)
        name = f"{number:04d}_{episode.id}" + ("" if format == "png" else f".{format}")
        write(job.draft / name, chosen.frames(overlay), chosen.fps)


def _same_size(frames: Iterator[Frame]) -> Iterator[Frame]:
    shape = None
    for frame in frames:
        if frame.shape != (shape := shape or frame.shape):
            raise InputError("The episodes' pictures differ in size. Export to a folder instead.")
        yield frame
