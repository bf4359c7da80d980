"""Writes an animated GIF one frame at a time."""

from __future__ import annotations

from collections.abc import Iterable
from typing import IO

import numpy as np
from PIL import GifImagePlugin, Image

from recordkit.pictures.encoder import Frame

# GIF counts in hundredths of a second, and browsers slow down anything shorter than two.
_MIN_DURATION = 2


def write_gif(
    file: IO[bytes], frames: Iterable[Frame], fps: float, *, every: int = 1, side: int | None = None
) -> tuple[int, int]:
    """Write every ``every``-th frame and the last, at the clip's own speed. Returns (H, W).

    Each frame has its own palette and covers only what changed.
    """
    shown: Frame | None = None
    pending: Frame | None = None  # A frame waits until the next one settles its duration.
    frame: Frame | None = None
    pending_time = pending_number = count = 0
    for count, frame in enumerate(frames, 1):
        now = round(100 * (count - 1) / fps)
        is_due = count - pending_number >= every and now - pending_time >= _MIN_DURATION
        if pending is None or is_due:
            if pending is not None:
                shown = _append(file, _fit(pending, side), shown, now - pending_time)
            pending, pending_time, pending_number = frame.copy(), now, count
    if pending is None or frame is None:
        raise ValueError("A GIF needs at least one frame.")
    time_left = round(100 * count / fps) - pending_time
    if pending_number < count:
        last_duration = max(round(100 / fps), _MIN_DURATION)
        if time_left - last_duration >= _MIN_DURATION:
            shown = _append(file, _fit(pending, side), shown, time_left - last_duration)
            time_left = last_duration
        pending = frame
    shown = _append(file, _fit(pending, side), shown, max(time_left, _MIN_DURATION))
    file.write(b";")
    return shown.shape[0], shown.shape[1]


def _fit(frame: Frame, side: int | None) -> Frame:
    if side is None or max(frame.shape[:2]) <= side:
        return frame
    image = Image.fromarray(frame)
    image.thumbnail((side, side), Image.Resampling.BOX)
    return np.asarray(image)


def _append(file: IO[bytes], frame: Frame, shown: Frame | None, hundredths: int) -> Frame:
    top, left, patch = 0, 0, frame
    if shown is not None:
        changed = (frame != shown).reshape(len(frame), -1)
        rows, columns = changed.any(1).nonzero()[0], changed.any(0).nonzero()[0] // 3
        top, bottom, left, right = (
            (rows[0], rows[-1], columns[0], columns[-1]) if len(rows) else (0, 0, 0, 0)
        )
        patch = frame[top : bottom + 1, left : right + 1]
    image = Image.fromarray(patch).quantize(256, Image.Quantize.FASTOCTREE)
    if shown is None:
        file.writelines(GifImagePlugin.getheader(image, info={"loop": 0})[0])
    options = {"duration": 10 * min(hundredths, 65535), "disposal": 1, "include_color_table": True}
    file.writelines(GifImagePlugin.getdata(image, (int(left), int(top)), **options))
    return frame
