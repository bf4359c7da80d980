"""Writes episodes as MP4, GIF or PNG files."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from recordkit.errors import InputError
from recordkit.formats.job import Job
from recordkit.pictures.clip import DEFAULT_FPS, write_clip
from recordkit.pictures.encoder import Encoding, Frame
from recordkit.pictures.overlay import Overlay
from recordkit.replay.drawn import Drawing

_GAP = 4


def write_pictures(
    job: Job, format: str, drawings: list[Drawing], overlay: Overlay | None, rate: float | None
) -> None:
    """``drawings`` has one drawing, or for pairs one for each side."""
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

    def film(first: int) -> tuple[str, Iterator[Frame], float]:
        """The name, frames and rate of the episode or pair that begins at position ``first``."""
        job.report(first)
        episodes = job.episodes[first : first + len(drawings)]

        def report(frames: int, total: int) -> None:
            job.report(first + len(drawings) * frames / total)

        sides = zip(drawings, episodes, strict=True)
        cameras = [drawing.camera(episode, report) for drawing, episode in sides]
        is_drawn = any(camera.is_drawn for camera in cameras)
        name = "_".join(episodes.values("id")) + "_drawn" * is_drawn
        lacks_rate = any(episode.fps is None for episode in episodes) and not cameras[0].clips
        if lacks_rate and rate is None and format != "png":
            job.lose(
                f"episodes with no known rate play at {DEFAULT_FPS:g} steps a second: pass fps="
            )
        frames, fps = [camera.frames(overlay) for camera in cameras], rate or cameras[0].fps
        return name, frames[0] if job.pairs is None else _side_by_side(frames), fps

    films = map(film, range(0, len(job.episodes), len(drawings)))
    if format != "png" and job.draft.suffix.lower() == f".{format}":
        frames = itertools.chain.from_iterable(frames for _, frames, _ in films)
        write(job.draft, _same_size(frames), rate or drawings[0].camera(job.episodes[0]).fps)
        return
    job.draft.mkdir()
    suffix = "" if format == "png" else f".{format}"
    for number, (name, film_frames, fps) in enumerate(films):
        write(job.draft / f"{number:04d}_{name}{suffix}", film_frames, fps)


def _side_by_side(films: list[Iterator[Frame]]) -> Iterator[Frame]:
    """Join two films, left and right. The film that ends first rests on its last frame."""
    latest = [np.zeros((0, 0, 3), np.uint8)] * len(films)
    for frames in itertools.zip_longest(*films):
        latest = [last if new is None else new for new, last in zip(frames, latest, strict=True)]
        height, (left, right) = max(map(len, latest)), latest
        joined = np.full((height, left.shape[1] + _GAP + right.shape[1], 3), 128, np.uint8)
        joined[: len(left), : left.shape[1]] = left
        joined[: len(right), left.shape[1] + _GAP :] = right
        yield joined


def _same_size(frames: Iterator[Frame]) -> Iterator[Frame]:
    shape = None
    for frame in frames:
        if frame.shape != (shape := shape or frame.shape):
            raise InputError("The episodes' pictures differ in size. Export to a folder instead.")
        yield frame
