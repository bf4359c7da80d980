"""Streams RGB frames into an MP4 that stays playable if the process is killed."""

from __future__ import annotations

import functools
import io
import math
import numbers
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordkit.errors import InputError
from recordkit.pictures.colours import converter

Frame = NDArray[np.uint8]

_CODECS = ("libx264", "libx265", "libvpx-vp9", "libsvtav1", "mpeg4", "h264_nvenc", "hevc_nvenc")
_FRAGMENT_FRAMES = 25
# Negative offsets start a clip with B-frames at time 0. So would delay_moov, but before FFmpeg 8.1
# it gives files that don't decode.
_MOVFLAGS = "hybrid_fragmented+empty_moov+default_base_moof+negative_cts_offsets"
ENCODING_OPTIONS = frozenset(("codec", "crf", "preset", "lossless", "video_codec", "options"))
MAX_SIDE = 16_384  # x264 takes no more.
# Rendered frames have no grain to preserve and few cuts or fades, so these only cost time.
_X264_TUNING = "bframes=0:aq-mode=0:psy=0:scenecut=0:weightp=0:me=dia"
# Bounds the frames that a player must decode to seek.
_KEYFRAME_INTERVAL = 120
# H.273 code points. Renderers emit sRGB. The BT.601 matrix is also what a player that ignores the
# tags assumes at these sizes.
_BT601_MATRIX, _BT709_PRIMARIES, _SRGB_TRANSFER, _LIMITED_RANGE = 6, 1, 13, 1


@dataclass(frozen=True)
class Encoding:
    """How a clip is compressed. ``None`` picks a default that suits the codec."""

    codec: str | None = None
    crf: float | None = None
    preset: str | None = None
    lossless: bool = False
    options: tuple[tuple[str, str], ...] = ()
    # Without its lookahead x264 holds under half the memory, and its clips are half as large again.
    looks_ahead: bool = True

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Encoding:
        """The encoding that these keyword arguments ask for, checked to work."""
        options = dict(keywords.get("options") or {})  # For users of torchrl.record.
        codec = keywords.get("video_codec") or keywords.get("codec")  # For users of torchrl.record.
        crf, preset = (options.pop(name, keywords.get(name)) for name in ("crf", "preset"))
        extra = tuple((str(name), str(value)) for name, value in options.items())
        encoding = cls(codec, crf, preset, bool(keywords.get("lossless")), extra)
        if encoding != cls():
            encoding._check()
        return encoding

    def _check(self) -> None:
        if self.lossless and (self.codec is not None or self.crf is not None):
            raise InputError("lossless=True picks its own codec and quality: drop codec and crf.")
        if self.crf is not None and not 0 <= _as_float(self.crf) <= 63:
            raise InputError(f"crf must be between 0 (best) and 63, got {self.crf!r}.")
        if self.codec is not None and not _can_encode(Encoding(self.codec)):
            usable = ", ".join(name for name in _CODECS if _can_encode(Encoding(name)))
            raise InputError(f"The codec {self.codec!r} is not usable here. Use one of: {usable}.")
        if not _can_encode(self):
            raise InputError(
                f"The encoder refused preset={self.preset!r}, crf={self.crf!r}, "
                f"options={dict(self.options)}. x264's presets are ultrafast, superfast, veryfast, "
                "faster, fast, medium, slow, slower and veryslow."
            )

    def _resolved(self, height: int, width: int, threads: int) -> tuple[str, str, dict[str, str]]:
        """The codec, its pixel format and its options."""
        codec = "libx264rgb" if self.lossless else self.codec or "libx264"
        options = {"g": str(_KEYFRAME_INTERVAL)}
        # Small frames are enlarged to be watched, and cost little, so they get more quality.
        default_crf = 16 if height * width <= 256 * 256 else 22
        quality = "0" if self.lossless else str(default_crf if self.crf is None else self.crf)
        if codec.endswith("_nvenc") and not float(quality):  # To NVENC, cq=0 means automatic.
            options |= {"rc": "constqp", "qp": "0"}
        elif codec.endswith("_nvenc"):
            options |= {"rc": "vbr", "cq": quality, "b": "0"}
        elif codec == "mpeg4":
            options |= {"qmax": str(max(2, round(float(quality) / 5)))}
        else:
            options["crf"] = quality
        if codec in ("libx264", "h264", "libx264rgb") and self.preset is None:
            tuning = _X264_TUNING if self.looks_ahead else f"{_X264_TUNING}:rc-lookahead=0"
            options |= {"preset": "veryfast", "x264-params": tuning}
        elif codec == "libx265":
            # With B-frames, x265 gives a wrong timestamp to a clip of one or two frames.
            options["x265-params"] = f"log-level=none:pools={threads}:bframes=0"
            if width < 64:  # Its cutree writes past its own buffer for frames 34 to 48 wide.
                options["x265-params"] += ":cutree=0"
        elif codec == "libvpx-vp9":
            options |= {"b": "0", "deadline": "realtime", "cpu-used": "6"}
        if self.preset is not None:
            options["preset"] = str(self.preset)
        options |= dict(self.options)
        default = {"libx264rgb": "rgb24", "ffv1": "bgr0"}.get(codec, "yuv420p")
        return codec, options.pop("pixel_format", default), options


def lookahead_bytes(pixels: int) -> int:
    return 40 * pixels


def encoder_bytes(pixels: int, threads: int, looks_ahead: bool) -> int:
    """About what an open x264 encoder holds, with the default options, for frames of this size."""
    return (1 << 20) + (16 + 10 * threads) * pixels + looks_ahead * lookahead_bytes(pixels)


def _as_float(value: float | str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan


def checked_fps(name: str, fps: object) -> float:
    if not isinstance(fps, numbers.Real) or isinstance(fps, bool) or not 1e-3 <= float(fps) <= 1e5:
        raise InputError(f"{name} must be a positive number of frames per second, got {fps!r}.")
    return float(fps)


@functools.cache
def _can_encode(encoding: Encoding) -> bool:
    """Whether a trial encode works. FFmpeg lists NVENC even where there is no GPU."""
    import av

    try:
        writer = Mp4Writer(io.BytesIO(), 256, 256, 30, encoding, threads=1)
        writer.write(np.zeros((256, 256, 3), np.uint8))
        writer.close()
    except (av.FFmpegError, ValueError, TypeError, AttributeError):
        return False
    return True


@contextmanager
def _without_real_time() -> Iterator[None]:
    """Undo the real-time scheduling that SVT-AV1 sets as root on Linux, which starves all else."""
    policy = os.sched_getscheduler(0) if sys.platform == "linux" else 0
    try:
        yield
    finally:
        if sys.platform == "linux" and os.sched_getscheduler(0) != policy:
            for thread in map(int, os.listdir("/proc/self/task")):
                with suppress(OSError):  # The thread has ended.
                    if os.sched_getscheduler(thread) == os.SCHED_FIFO:
                        os.sched_setscheduler(thread, policy, os.sched_param(0))


def open_mp4(
    path: Path, shape: tuple[int, ...], fps: float, encoding: Encoding, *, threads: int = 0
) -> Mp4Writer:
    check_sides(*shape[:2])
    return Mp4Writer(path, shape[0], shape[1], fps, encoding, threads)


def check_sides(height: int, width: int) -> None:
    if max(height, width) > MAX_SIDE:
        raise InputError(
            f"A frame of {height} by {width} is too large: a video has at most {MAX_SIDE:,} "
            "pixels a side. Shrink it with size=, or tile fewer sub-envs with envs=."
        )


class _ErrorKeepingFile(io.FileIO):
    """A file that keeps a write's error in ``error``, and does not raise it.

    Given the error, PyAV would leak its own file or disguise it.
    """

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        try:
            while rest and self.error is None:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = OSError(error.errno, error.strerror, str(self.name))
        return len(data)


class Mp4Writer:
    """An MP4 encoder that writes fragments as it goes, and makes an ordinary MP4 on ``close``."""

    def __init__(
        self,
        target: Path | io.BytesIO,
        height: int,
        width: int,
        fps: float,
        encoding: Encoding,
        threads: int = 0,
    ) -> None:
        # Imported late: loading av before cv2 can hang cv2's windows.
        import av

        self.frames = 0
        threads = threads or min(os.cpu_count() or 1, 4)
        codec, self._format, options = encoding._resolved(height, width, threads)
        is_subsampled = self._format.startswith(("yuv420", "yuv422"))
        self._padding = (height % 2, width % 2) if is_subsampled else (0, 0)
        self._key_frame = av.video.frame.PictureType.I
        self._wrap = av.VideoFrame.from_numpy_buffer
        self._file = _ErrorKeepingFile(target, "w") if isinstance(target, Path) else target
        self._container = av.open(
            self._file,
            "w",
            format="mp4",
            container_options={
                "movflags": _MOVFLAGS,
                "frag_duration": str(min(round(1e6 * _FRAGMENT_FRAMES / fps), 2**31 - 1)),
                "flush_packets": "1",
            },
        )
        rate = Fraction(fps).limit_denominator(1001)
        self._stream: Any = self._container.add_stream(codec, rate=rate, options=options)
        context: Any = self._stream.codec_context
        context.height, context.width = height + self._padding[0], width + self._padding[1]
        context.pix_fmt = self._format
        context.thread_count, context.thread_type = threads, "FRAME"
        context.color_primaries, context.color_trc = _BT709_PRIMARIES, _SRGB_TRANSFER
        colours = {}
        if self._format.startswith("yuv"):
            context.colorspace, context.color_range = _BT601_MATRIX, _LIMITED_RANGE
            colours = {"dst_colorspace": "itu601", "dst_color_range": "MPEG"}
        self._convert = converter(format=self._format, interpolation="AREA", **colours)
        try:
            with _without_real_time():
                self._container.start_encoding()
            self._raise_write_error()
        except BaseException:
            with self._file, suppress(Exception):
                self._container.close()
            if isinstance(target, Path):
                target.unlink(missing_ok=True)
            raise

    def _raise_write_error(self) -> None:
        if isinstance(self._file, _ErrorKeepingFile) and self._file.error is not None:
            raise self._file.error

    def write(self, frame: Frame, is_key: bool = False) -> None:
        """Encode one ``[H, W, 3]`` frame, perhaps as a key frame. The array may then be reused."""
        if any(self._padding):
            rows, columns = self._padding
            frame = np.pad(frame, ((0, rows), (0, columns), (0, 0)), mode="edge")
        # An RGB encoder gets the array itself and may still hold it after this call.
        frame = frame.copy() if self._format == "rgb24" else np.ascontiguousarray(frame)
        picture = self._convert(self._wrap(frame, "rgb24"))
        picture.pts = self.frames
        if is_key:
            picture.pict_type = self._key_frame
        self._container.mux(self._stream.encode(picture))
        self._raise_write_error()
        self.frames += 1

    def close(self) -> None:
        with self._file, self._container:
            self._container.mux(self._stream.encode())
        self._raise_write_error()
