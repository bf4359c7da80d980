"""Stores a column of pictures as H.264, one packet for each row. docs/format.md has the layout."""

from __future__ import annotations

import struct
import threading
from collections import OrderedDict
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.pictures.colours import converter
from recordkit.pictures.encoder import MAX_SIDE

# Before each packet: how many rows back its reference frame is, or 0 for a key frame.
_LINK = struct.Struct("<I")
# A read decodes half as many frames as this, on average, before the frame that it wants.
_KEYFRAME_INTERVAL = 12
_MAX_KEYFRAME_INTERVAL = 256
# Each frame gives its packet at once, so that a commit has all its rows. Without CABAC and
# deblocking, decoding is much faster.
_X264 = (
    "bframes=0:keyint=infinite:scenecut=0:ref=1:cabac=0:no-deblock=1:"
    "aq-mode=0:psy=0:weightp=0:me=dia:subme=4"
)
_COLOURS = {"colorspace": "itu601", "color_range": "MPEG"}
_OPEN_DECODERS = 4


def _colour_axis(shape: tuple[int, ...]) -> int | None:
    if len(shape) < 3:
        return None
    return -1 if shape[-1] == 3 else -3 if shape[-3] == 3 else None


def is_colour(shape: tuple[int, ...]) -> bool:
    return _colour_axis(shape) is not None


def frame_size(shape: tuple[int, ...]) -> tuple[int, int] | None:
    """The height and width of the frame for one value, or None. A stack is laid out top down."""
    sides = list(shape)
    if (axis := _colour_axis(shape)) is not None:
        del sides[axis]
    elif len(sides) > 2 and sides[-1] == 1:
        del sides[-1]
    if len(sides) < 2 or min(sides[-2:]) < 8 or 0 in sides:
        return None
    size = int(np.prod(sides[:-1])), sides[-1]
    return size if max(size) <= MAX_SIDE else None


def relinked(blob: bytes, distance: int) -> bytes:
    """The same packet, for a table in which its reference frame is ``distance`` rows back."""
    return _LINK.pack(distance) + blob[_LINK.size :] if blob[: _LINK.size].strip(b"\0") else blob


class Encoder:
    """The H.264 encoder of a whole column, so that memory doesn't grow with the sub-envs.

    A frame is predicted only from the one before it in its episode, and only if it is encoded next.
    """

    def __init__(self, shape: tuple[int, ...], crf: float | None) -> None:
        import av

        size = frame_size(shape)
        assert size is not None
        # Small pictures cost little, and each of their pixels counts for more.
        crf = crf or (18 if size[0] * size[1] <= 256 * 256 else 24)
        self._av, self._size, self._axis = av, size, _colour_axis(shape)
        self._context = context = av.CodecContext.create("libx264", "w")
        context.height, context.width = (side + side % 2 for side in size)
        context.pix_fmt, context.time_base, context.thread_count = "yuv420p", Fraction(1, 30), 1
        context.options = {"preset": "veryfast", "tune": "zerolatency", "crf": str(crf)}
        context.options |= {"forced-idr": "1", "x264-params": _X264}
        colours = {f"dst_{name}": value for name, value in _COLOURS.items()}
        self._convert = converter(format="yuv420p", interpolation="AREA", **colours)
        # The episode and row of the latest frame, the frames since a key frame, and all frames.
        self._episode = self._row = -1
        self._since_key_frame = self._frames = 0

    def encode(self, values: Array, indices: Array, first_row: int, episodes: Array) -> list[bytes]:
        """Encode ``values[indices]``. ``episodes`` has each value's episode, or -1 for padding."""
        blobs = dict.fromkeys(indices.tolist(), b"")
        for index in indices[episodes[indices].argsort(kind="stable")].tolist():
            episode, row = int(episodes[index]), first_row + index
            if episode < 0:
                continue
            follows = episode == self._episode and self._since_key_frame < _KEYFRAME_INTERVAL
            packet = self._packet(values[index], is_key=not follows)
            blobs[index] = _LINK.pack(row - self._row if follows else 0) + packet
            self._episode, self._row = episode, row
            self._since_key_frame = self._since_key_frame + 1 if follows else 1
        return list(blobs.values())

    def _packet(self, value: Array, is_key: bool) -> bytes:
        height, width = self._size
        planes = value[..., None] if self._axis is None else np.moveaxis(value, self._axis, -1)
        frame = np.broadcast_to(planes.reshape(height, width, -1), (height, width, 3))
        if height % 2 or width % 2:
            frame = np.pad(frame, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
        rgb = self._av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(frame), "rgb24")
        picture = self._convert(rgb)
        kinds = self._av.video.frame.PictureType
        picture.pts, picture.pict_type = self._frames, kinds.I if is_key else kinds.P
        self._frames += 1
        [packet] = self._context.encode(picture)
        return bytes(packet)


class Decoder:
    """The H.264 decoder of a column.

    It remembers its latest frame, so that the next of an episode costs one decode.
    """

    _per_thread = threading.local()

    def __init__(self, shape: tuple[int, ...]) -> None:
        import av

        size = frame_size(shape)
        if size is None:
            raise ValueError("a video's values are not pictures")
        self._av, self._shape, self._size = av, shape, size
        self._context = av.CodecContext.create("h264", "r")
        self._context.thread_count = 1
        self._context.options = {"flags": "low_delay", "err_detect": "explode"}
        self._context.options |= {"max_pixels": str((size[0] + 128) * (size[1] + 128))}
        colours = {f"src_{name}": value for name, value in _COLOURS.items()}
        self._convert = converter(format="rgb24", **colours)
        self._row = -1
        self._picture: av.VideoFrame

    @classmethod
    def of(cls, file: str, shape: tuple[int, ...]) -> Decoder:
        """This thread's decoder for a column's file."""
        decoders = vars(cls._per_thread).setdefault("decoders", OrderedDict())
        decoder: Decoder = decoders.pop((file, shape), None) or cls(shape)
        decoders[file, shape] = decoder
        if len(decoders) > _OPEN_DECODERS:
            decoders.popitem(last=False)
        return decoder

    def read(self, row: int, blob_at: Callable[[int], bytes]) -> Array:
        """Decode a row, from its key frame or from the latest frame, whichever is nearer."""
        blobs, reference = [], row
        try:
            while reference != self._row:
                blobs.append(blob_at(reference))
                if not (distance := _LINK.unpack_from(blobs[-1])[0]):
                    break
                reference -= distance
                if reference < 0 or len(blobs) > _MAX_KEYFRAME_INTERVAL:
                    raise ValueError("a frame has no key frame before it")
            self._row = -1
            for blob in reversed(blobs):
                [self._picture] = self._context.decode(self._av.Packet(blob[_LINK.size :]))
        except (self._av.FFmpegError, struct.error) as error:
            raise ValueError(f"a frame cannot be decoded: {error}") from error
        self._row = row
        return self._as_value(self._convert(self._picture).to_ndarray())

    def _as_value(self, frame: Array) -> Array:
        (height, width), shape = self._size, self._shape
        if frame.shape != (height + height % 2, width + width % 2, 3):
            raise ValueError("a frame has the wrong size")
        frame, axis = frame[:height, :width], _colour_axis(shape)
        if axis != -3:
            return (frame[..., 1] if axis is None else frame).reshape(shape)
        return np.moveaxis(frame.reshape(*shape[:-3], *shape[-2:], 3), -1, -3)
