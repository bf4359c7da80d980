"""Converts the videos and images that users log."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.disk import temporary_folder
from recordkit._base.dtypes import Array
from recordkit._base.names import finished_suffix
from recordkit._base.values import as_array, is_instance
from recordkit.errors import InputError
from recordkit.pictures.clip import (
    DEFAULT_FPS,
    RAW_SUFFIX,
    Clip,
    UsersClip,
    probe,
    scratch_clip,
    write_clip,
)
from recordkit.pictures.encoder import ENCODING_OPTIONS, Encoding, Frame, check_sides, checked_fps
from recordkit.pictures.layout import CHANNELS, colour_layout
from recordkit.pictures.pixels import to_bytes, white_of

# A logging call's other keyword arguments: how to encode a clip, or what another library takes.
Options = dict[str, object]
# For users of torchrl.record.
# TorchRL's backends each take some of these options. Here they would change nothing.
IGNORED_OPTIONS = frozenset({"commit", "override_global_step", "format", "walltime"})


@dataclass(frozen=True)
class VideoIntake:
    """How a logger wants its clips: where to write them, raw or as MP4, and at what rate."""

    folder: Path | None
    is_raw: bool
    fps: float | None

    @property
    def spool(self) -> Path:
        """The folder for clips that are still being written."""
        return self.folder or temporary_folder()


RAW_INTAKE = VideoIntake(None, True, None)


class Footage(ExitStack):
    """The video of one ``log_video`` call, with the files that have been made of it.

    Each kind of file is made once, however many outputs want it, and is removed on exit.
    """

    def __init__(self, name: str, video: object) -> None:
        super().__init__()
        self._name, self._video = name, video
        self._clips: dict[tuple[bool, bool], Clip] = {}

    def clip(self, intake: VideoIntake, options: Options) -> Clip:
        key = (intake.is_raw, bool(options))
        if key not in self._clips:
            conversion = _as_clip(self._name, self._video, intake, options)
            self._clips[key] = self.enter_context(conversion)
        return self._clips[key]

    def __reduce__(self) -> tuple[object, ...]:
        return Footage, (self._name, self._video)


@contextmanager
def _as_clip(name: str, video: Any, intake: VideoIntake, options: Options) -> Iterator[Clip]:
    """The video as a file of the kind that the logger takes, converted only if it must be."""
    options = {key: value for key, value in options.items() if key not in IGNORED_OPTIONS}
    asked_fps, fps = options.pop("fps", None), intake.fps
    asked_fps = None if asked_fps is None else checked_fps("fps", asked_fps)
    encoding = Encoding.of(options)
    if unknown := options.keys() - ENCODING_OPTIONS:
        raise TypeError(f"Unknown log_video argument(s): {', '.join(sorted(unknown))}.")
    if isinstance(video, str | os.PathLike):
        path = Path(video).absolute()
        if not path.is_file():
            raise FileNotFoundError(f"The video for {name!r} does not exist: {path}")
        own_fps, count = probe(path)
        video = UsersClip(path, own_fps, {"frames": count} if count else {})
    info: dict[str, Any] = {}
    suffix = RAW_SUFFIX if intake.is_raw else ".mp4"
    if isinstance(video, Clip):
        if finished_suffix(video.path) == suffix:
            yield video
            return
        frames, fps, info = video.frames(), video.fps, video.info
    elif is_instance(video, "recordkit.reading.episode", "Episode"):
        camera = video.camera()
        frames, fps = camera.frames(), camera.fps
        info = {"drawn": True} if camera.is_drawn else {}
    elif isinstance(video, Iterator):
        raise InputError(f"The video {name!r} is an iterator. Pass a list, or the episode itself.")
    elif hasattr(video, "iter_frames"):
        fps = asked_fps or getattr(video, "fps", None) or fps or DEFAULT_FPS
        frames = (frame[..., :3] for frame in video.iter_frames(fps=fps, dtype="uint8"))
    else:
        frames = _array_frames(name, as_array(name, video), intake.is_raw)
    with scratch_clip(intake.spool, name, suffix) as scratch:
        clip = Clip(scratch, asked_fps or fps or DEFAULT_FPS)
        clip.info.update(info | write_clip(scratch, frames, clip.fps, encoding).info)
        yield clip


def _array_frames(name: str, video: Array, is_raw: bool) -> Iterator[Frame]:
    """The frames of ``[N, T, C, H, W]``, with N as a grid. N may be missing, and C may be last."""
    shape = list(video.shape)
    if video.ndim == 3 and shape[-1] not in CHANNELS:
        video = video[:, None]
    if video.ndim == 4:
        video = video[None]
    if video.ndim == 5:
        # In a tiny frame either end may be the colours, and then TorchRL's order holds.
        fallback = "CHW" if video.shape[2] < 4 else "HWC"
        if (colour_layout(video.shape[2:]) or fallback) == "CHW":
            video = video.transpose(0, 1, 3, 4, 2)
    if video.ndim != 5 or video.shape[-1] not in CHANNELS or not video.size:
        raise InputError(
            f"The video {name!r} has shape {shape}. It must be [N, T, C, H, W], [T, C, H, W] or "
            "[T, H, W, C], with at least one frame and 1, 3 or 4 channels."
        )
    count, _, height, width, channels = video.shape
    channels = 1 if is_raw and channels == 1 else 3
    columns = math.ceil(math.sqrt(count))
    sides = math.ceil(count / columns) * height, columns * width
    if not is_raw:
        check_sides(*sides)
    white = _white_level(name, video)
    for frames in video.swapaxes(0, 1):
        grid = np.zeros((*sides, channels), np.uint8)
        for index, frame in enumerate(frames):
            top, left = index // columns * height, index % columns * width
            grid[top : top + height, left : left + width] = to_bytes(frame[..., :3], 0, white)
        yield grid


def _white_level(name: str, pixels: Array) -> int:
    if pixels.dtype == np.uint8:
        return 255
    low, high = float(np.fmin.reduce(pixels, None)), float(np.fmax.reduce(pixels, None))
    if (white := white_of(low, high, pixels.dtype)) is None:
        raise InputError(
            f"{name!r} has values from {low:.4g} to {high:.4g}. Scale them to [0, 1] or [0, 255]."
        )
    return white


def as_image(name: str, image: Any) -> Frame:
    """The ``[H, W, 3 or 4]`` bytes of an HW, HWC or CHW array, a Pillow image or a figure."""
    if is_instance(image, "matplotlib.figure", "Figure"):
        from PIL import Image

        buffer = io.BytesIO()
        image.savefig(buffer, format="png")
        return np.asarray(Image.open(buffer).convert("RGB"))
    if is_instance(image, "PIL.Image", "Image"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    pixels = as_array(name, image)
    shape = list(pixels.shape)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif pixels.ndim == 3 and colour_layout(pixels.shape) == "CHW":
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[-1] not in CHANNELS or not pixels.size:
        raise InputError(f"The image {name!r} has shape {shape}; it must be HW, HWC or CHW.")
    pixels = to_bytes(pixels, 0, _white_level(name, pixels))
    return pixels.repeat(3, -1) if pixels.shape[-1] == 1 else pixels
