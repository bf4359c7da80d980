"""An episode's pictures, decoded here so that they are right in any browser and from any codec."""

from __future__ import annotations

import io
import struct
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from PIL import Image

from recordkit.errors import InputError
from recordkit.page.encoding import as_json
from recordkit.pictures.encoder import Frame
from recordkit.reading.cameras import Camera
from recordkit.replay.drawn import DrawnCamera
from recordkit.viewer.opened import Opened

# A request takes about this long at most, so that the page can show progress, or ask for others.
_TURN_SECONDS = 0.25
# Smaller pictures are sent exactly, which costs little.
_EXACT_PIXELS = 1 << 16
_JPEG_QUALITY = 85
# A replay whose page has not asked for this long has been given up.
_PATIENCE_SECONDS = 2.0


class _Turns:
    """All episodes share the processes that draw, so a replay that has begun goes first.

    Otherwise replays would take each other's processes, and each would begin again and again.
    """

    def __init__(self) -> None:
        self.lock = threading.Condition()
        self._first, self._until = "", 0.0

    def reach(self, camera: DrawnCamera, position: int) -> int:
        """Call this with the lock held."""

        def is_free() -> bool:
            return self._first in ("", camera.version) or time.monotonic() > self._until

        if not self.lock.wait_for(is_free, _TURN_SECONDS):
            return -1
        self._first = ""
        self.lock.notify_all()
        if (reached := camera.draw_towards(position, _TURN_SECONDS)) < position:
            self._first, self._until = camera.version, time.monotonic() + _PATIENCE_SECONDS
        return reached


_turns = _Turns()


@contextmanager
def camera_of(opened: Opened, number: int) -> Iterator[Camera]:
    if not opened.cameras:
        raise InputError(f"This episode has no pictures. {opened.obstacle}")
    camera = opened.cameras[min(number, len(opened.cameras) - 1)]
    with _turns.lock if isinstance(camera, DrawnCamera) else opened.lock:
        yield camera


def reach(camera: Camera, position: int) -> int:
    """A replay needs the steps before a picture. Returns how far it is after one turn."""
    if isinstance(camera, DrawnCamera):
        return _turns.reach(camera, position)
    return position


def as_png(frame: Frame) -> bytes:
    encoded = io.BytesIO()
    Image.fromarray(frame).save(encoded, "PNG", compress_level=1)
    return encoded.getvalue()


def _compact(frame: Frame, side: int) -> tuple[bytes, bool]:
    """A picture of at most ``side`` pixels a side, or of any if that is 0; and if it is exact."""
    if frame.shape[0] * frame.shape[1] <= _EXACT_PIXELS:
        return as_png(frame), True
    image, encoded = Image.fromarray(frame), io.BytesIO()
    if side:
        image.thumbnail((side, side))
    image.save(encoded, "JPEG", quality=_JPEG_QUALITY)
    return encoded.getvalue(), False


def batch(camera: Camera, positions: Sequence[int], side: int) -> bytes:
    """The pictures of as many of the positions as one turn allows.

    First comes the length of a JSON list, then that list, and then the image files end to end.
    """
    deadline, files = time.monotonic() + _TURN_SECONDS, []
    listed: list[dict[str, Any]] = []
    for position in positions:
        if (reached := reach(camera, position)) < position:
            listed.append({"reached": reached})
            break
        found = camera.picture(position)
        if found is None and side and position:  # For a thumbnail, the last picture that there is.
            found = camera.picture(position - 1)
        file, is_exact = (b"", True) if found is None else _compact(found[0], side)
        step = None if found is None else found[1]
        listed.append({"at": position, "step": step, "bytes": len(file), "isExact": is_exact})
        files.append(file)
        if time.monotonic() > deadline:
            break
    head = as_json(listed).encode()
    return b"".join([struct.pack("<I", len(head)), head, *files])
