"""A clip on disk, as an MP4 or as raw frames, finished or not.

A finished clip's ``info`` is in its run's index. Until then it is in a file of lines beside the
clip: first that ``info``, and then a line whenever the spacing of the frames' env steps changes.
"""

from __future__ import annotations

import itertools
import json
import math
import pickle
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from recordkit._base.disk import is_safe_to_map
from recordkit._base.journal import Entry, append_unshared, read_lines
from recordkit._base.leases import Lease
from recordkit._base.names import finished_suffix, naming, partial_path
from recordkit.errors import FormatError, InputError
from recordkit.pictures.colours import converter
from recordkit.pictures.encoder import Encoding, Frame, open_mp4

if TYPE_CHECKING:
    from av.container import InputContainer

DEFAULT_FPS = 30.0
RAW_SUFFIX = ".memmap"


@dataclass(frozen=True)
class Clip:
    """A video file. ``info`` holds what is known about the episode that it shows."""

    path: Path
    fps: float
    info: dict[str, Any] = field(default_factory=dict)

    @property
    def is_raw(self) -> bool:
        """Whether the file is a ``.memmap`` of exact frames."""
        return self.path.suffix == RAW_SUFFIX

    def array(self) -> NDArray[np.uint8]:
        """All frames as ``[1, T, 3, H, W]``: a view of the file if it is raw and in colour."""
        video = self._as_logged()
        return video.repeat(3, 2) if video.ndim == 5 and video.shape[2] == 1 else video

    def _as_logged(self) -> NDArray[np.uint8]:
        """All frames as ``[videos, T, C, H, W]``. A raw clip that was logged gray has ``C`` = 1."""
        is_mapped = is_safe_to_map(self.path)
        if self.path.suffix == ".pt":
            import torch

            try:
                return np.asarray(torch.load(self.path, mmap=is_mapped, weights_only=True))
            except (FileNotFoundError, PermissionError):
                raise
            except (OSError, RuntimeError, EOFError, TypeError, pickle.UnpicklingError) as error:
                raise FormatError(f"{self.path} is damaged, or holds no tensor.") from error
        if not self.is_raw:
            return np.stack(list(self.frames())).transpose(0, 3, 1, 2)[None]
        try:
            frame_shape = json.loads(shape_file(self.path).read_bytes())["shape"][-3:]
            # The size gives the length, so a clip that was cut short opens too.
            shape = (1, self.path.stat().st_size // math.prod(frame_shape), *frame_shape)
            if is_mapped:
                return np.memmap(self.path, np.uint8, "c", shape=shape)
            return np.fromfile(self.path, np.uint8, math.prod(shape)).reshape(shape)
        except (FileNotFoundError, ValueError, KeyError, TypeError, ZeroDivisionError) as error:
            raise FormatError(
                f"{self.path} holds no frames of a known shape ({error}). "
                f"It needs {shape_file(self.path).name} beside it."
            ) from error

    def frames(self) -> Iterator[Frame]:
        """The frames one by one, each ``[H, W, 3]``. The videos of a batch are side by side."""
        if self.path.suffix in (RAW_SUFFIX, ".pt"):
            videos = self._as_logged()
            if videos.dtype != np.uint8 or videos.ndim != 5 or videos.shape[2] not in (1, 3):
                raise FormatError(
                    f"{self.path} holds {videos.dtype} of shape {list(videos.shape)}, but a clip "
                    "is uint8 [videos, time, 3, height, width]. Convert it before it is logged."
                )
            for batch in videos.swapaxes(0, 1):
                yield _as_rgb(batch[0] if len(batch) == 1 else np.concatenate(batch, -1))
            return
        to_rgb = converter(format="rgb24")
        with _open_video(self.path) as container:
            for picture in container.decode(video=0):
                yield np.asarray(to_rgb(picture).to_ndarray(), np.uint8)


def _as_rgb(planes: NDArray[np.uint8]) -> Frame:
    return np.broadcast_to(planes, (3, *planes.shape[1:])).transpose(1, 2, 0)


class UsersClip(Clip):
    """A user's own file. It may be written to again, so it is copied and never linked."""


def remove_clip(clip: Clip) -> None:
    with suppress(PermissionError):  # On Windows, while someone still maps it.
        clip.path.unlink(missing_ok=True)
        progress_file(clip.path).unlink(missing_ok=True)
        if clip.is_raw:
            shape_file(clip.path).unlink(missing_ok=True)


@contextmanager
def scratch_clip(folder: Path, name: str, suffix: str) -> Iterator[Path]:
    """A partial path for a clip, which no budget drops meanwhile. It is removed afterwards."""
    path = partial_path(folder, name, suffix)
    lease = Lease(path).take()
    try:
        yield path
    finally:
        remove_clip(Clip(path, DEFAULT_FPS))
        lease.release()


class Seeker:
    """A reader of a clip's frames in any order. The next frame costs one decode."""

    def __init__(self, clip: Clip) -> None:
        self._clip = clip
        self._index = -1
        self._pictures: Iterator[Any] = iter(())
        self._picture: Any = None
        self._raw: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._container = _open_video(clip.path) if finished_suffix(clip.path) == ".mp4" else None
        if self._container is not None:
            self._to_rgb = converter(format="rgb24")

    def frame(self, index: int) -> Frame:
        if self._container is None:
            if index >= len(self._raw):  # An unfinished clip grows.
                self._raw = self._clip._as_logged()[0]
            return _as_rgb(self._raw[index])
        import av

        stream: Any = self._container.streams.video[0]  # An MP4's always has a time base.
        period = 1 / (Fraction(self._clip.fps).limit_denominator(1001) * stream.time_base)
        start = stream.start_time or 0  # A killed clip with B-frames starts late.
        try:
            if self._picture is None or not 0 <= index - self._index <= 30:
                self._container.seek(start + int(index * period), stream=stream)
                self._pictures, self._index = self._container.decode(stream), -1
            while self._index < index:
                self._picture = next(self._pictures)
                self._index = round((self._picture.pts - start) / period)
        except (StopIteration, av.FFmpegError) as error:
            self._picture = None
            raise FormatError(
                f"{self._clip.path} is damaged: frame {index} cannot be decoded."
            ) from error
        return np.asarray(self._to_rgb(self._picture).to_ndarray())


def _open_video(path: Path) -> InputContainer:
    import av

    try:
        container = av.open(f"file:{path}")
    except (av.error.InvalidDataError, av.error.EOFError) as error:
        raise FormatError(f"{path} is not a video that FFmpeg can read.") from error
    if not container.streams.video:
        container.close()
        raise FormatError(f"{path} holds no video stream.")
    # A forked child would hang on a decoder's threads, even if it only collected it as garbage.
    container.streams.video[0].thread_count = 1
    return container


def probe(path: Path) -> tuple[float, int]:
    """The frame rate of an encoded file, and its number of frames (0 if it doesn't say)."""
    with _open_video(path) as container:
        stream = container.streams.video[0]
        return float(stream.average_rate or stream.guessed_rate or DEFAULT_FPS), stream.frames


def own_fps(path: Path) -> float:
    """The rate of a clip that nothing else describes. Only an MP4 that can be read has one."""
    with suppress(FormatError, OSError):
        if finished_suffix(path) == ".mp4":
            return probe(path)[0]
    return DEFAULT_FPS


def count_frames(path: Path) -> int:
    """The number of whole frames in a file, even one that was cut short. Nothing is decoded."""
    if finished_suffix(path) != ".mp4":
        return int(Clip(path, DEFAULT_FPS)._as_logged().shape[1])
    import av

    count = 0
    with _open_video(path) as container, suppress(av.FFmpegError):
        for packet in container.demux(video=0):
            count += packet.size > 0 and not packet.is_corrupt
    return count


def shape_file(path: Path) -> Path:
    return path.with_suffix(".json")


def progress_file(path: Path) -> Path:
    """Where an unfinished clip says which steps it shows."""
    return path.with_suffix(".progress")


class RawWriter:
    """A writer of exact frames, in TorchRL's video layout, with their shape in a file beside."""

    def __init__(self, path: Path, shape: tuple[int, ...], fps: float) -> None:
        self.frames = 0
        self._path, self._shape, self._fps = path, (shape[2], *shape[:2]), fps
        self._describe(None)
        self._file = path.open("xb")

    def write(self, frame: Frame) -> None:
        with naming(self._path):
            self._file.write(np.ascontiguousarray(frame.transpose(2, 0, 1)).data)
            self._file.flush()
        self.frames += 1

    def close(self) -> None:
        with naming(self._path):
            self._file.close()
            self._describe(self.frames)

    def _describe(self, count: int | None) -> None:
        description = {"shape": [1, count, *self._shape], "dtype": "uint8", "fps": self._fps}
        shape_file(self._path).write_text(json.dumps(description))


def write_clip(path: Path, frames: Iterable[Frame], fps: float, encoding: Encoding) -> Clip:
    """Write at least one frame to ``path``, raw or encoded as its suffix says."""
    frames = iter(frames)
    first = next(frames, None)
    if first is None:
        raise InputError("A video needs at least one frame.")
    shape, is_raw = first.shape, path.suffix == RAW_SUFFIX
    writer = RawWriter(path, shape, fps) if is_raw else open_mp4(path, shape, fps, encoding)
    with closing(writer):
        writer.write(first)
        for frame in frames:
            writer.write(frame)
    return Clip(path, fps, {"frames": writer.frames})


class ProgressLog:
    """The file beside an unfinished clip that says which steps it shows.

    If the disk refuses a line, the log is removed: a wrong one would be worse than none.
    """

    def __init__(self, clip: Path, info: Entry) -> None:
        self._path: Path | None = progress_file(clip)
        self._latest: tuple[int, int] | None = None
        self._append(info)

    def note(self, ticks: list[list[int]]) -> None:
        """Log a change of spacing. ``ticks`` lists the steps as ``[first, stride, count]``."""
        first, stride, _ = ticks[-1]
        if self._latest != (len(ticks), stride):
            self._latest = len(ticks), stride
            frame = sum(count for _, _, count in ticks[:-1])
            self._append({"frame": frame, "tick": first, "stride": stride})

    def _append(self, entry: Entry) -> None:
        if self._path is not None:
            try:
                append_unshared(self._path, entry)
            except OSError:
                self.remove()

    def remove(self) -> None:
        path, self._path = self._path, None
        if path is not None:
            with suppress(OSError):
                path.unlink()


def read_unfinished(path: Path) -> Clip:
    """The clip so far. Its ``info`` has ``unfinished``, and whatever its log says."""
    info: dict[str, Any] = {}
    with suppress(OSError, ValueError, KeyError, TypeError, FormatError):
        first_line, *lines = read_lines(progress_file(path))
        count = count_frames(path)
        changes = {line["frame"]: line for line in lines if line["frame"] < count}
        ticks = [
            [changes[start]["tick"], changes[start]["stride"], stop - start]
            for start, stop in itertools.pairwise([*changes, count])
        ]
        info = first_line | {"frames": count, "ticks": ticks}
    return Clip(path, info.get("fps", DEFAULT_FPS), info | {"unfinished": True})
