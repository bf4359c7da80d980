"""Writes the frames of one track into one clip after another."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from recordkit._base.disk import Headroom, is_disk_full
from recordkit._base.dtypes import Array
from recordkit._base.worker import Inbox
from recordkit.pictures.clip import Clip, remove_clip
from recordkit.pictures.encoder import Frame
from recordkit.pictures.overlay import Caption, Overlay, draw
from recordkit.pictures.unfinished import ProgressLog

# Even a lossy codec cannot show anything darker.
_BLACK = 8
Deliver = Callable[[str, Clip], None]


class Writer(Protocol):
    """An open clip's file, encoded or raw. ``frames`` is how many have been written."""

    frames: int

    def write(self, frame: Frame) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Output:
    """What the films of one recorder have in common."""

    open_writer: Callable[[str, tuple[int, ...]], tuple[Writer, Path]]
    deliver: Deliver
    # Called for a clip that will never be delivered.
    abandon: Callable[[Path], None]
    headroom: Headroom
    inbox: Inbox
    fps: float
    overlay: Overlay | None


def tiled(pictures: Array) -> Array:
    """``[N, H, W, 1 or 3]`` as a grid ``[rows, H, columns, W, 3]``."""
    count, height, width, channels = pictures.shape
    if count == 1 and channels == 3:
        return pictures[:, :, None]
    columns = math.ceil(math.sqrt(count))
    rows, rest = divmod(count, columns)
    tiles = np.zeros((rows + bool(rest), height, columns, width, 3), np.uint8)
    cells = tiles.swapaxes(1, 2)
    cells[:rows] = pictures[: rows * columns].reshape(rows, columns, *pictures.shape[1:])
    cells[-1, :rest] = pictures[rows * columns :]
    return tiles


def add_tick(ticks: list[list[int]], env_step: int) -> None:
    """Add a frame's env step to runs of ``[first, stride, count]``."""
    run = ticks[-1] if ticks else None
    if run and (run[2] == 1 or env_step == run[0] + run[1] * run[2]):
        run[1:] = (env_step - run[0]) // run[2], run[2] + 1
    else:
        ticks.append([env_step, 0, 1])


class Film:
    """The writer of one track's clips, one after another.

    ``info`` describes the open clip. It is filled in by the track, and delivered with it.
    """

    def __init__(self, name: str, output: Output) -> None:
        self.name = name
        self.info: dict[str, Any] = {}
        # The pixels in a frame of the open clip, or 0 if there is none.
        self.pixels = 0
        self._output = output
        self._writer: Writer | None = None
        self._path = Path()
        self._shape: tuple[int, ...] = ()
        self._last: Frame | None = None
        # The env step of each frame, as runs of [first, stride, count].
        self._ticks: list[list[int]] = []
        self._log: ProgressLog | None = None
        self._is_black = True
        self._is_broken = False

    def add(self, pictures: Array, env_step: int, captions: list[Caption] | None) -> None:
        # A clip that has had to stop takes no more frames, and ends with those that it has.
        self._is_broken = self._is_broken or not self._output.headroom.admits(pictures.nbytes)
        if self._is_broken:
            return
        tiles = tiled(pictures)
        if self._output.overlay is not None and captions is not None:
            tiles = draw(self._output.overlay, tiles, captions)
        rows, height, columns, width, _ = tiles.shape
        self._write(tiles.reshape(rows * height, columns * width, 3))
        self._is_black = self._is_black and pictures.max() < _BLACK
        self.info["tiles"] = [rows, height, columns, width]
        add_tick(self._ticks, env_step)
        if self._writer is not None:
            self._log = self._log or ProgressLog(self._path, self.info | {"fps": self._output.fps})
            self._log.note(self._ticks)

    def _write(self, frame: Frame) -> None:
        output = self._output
        if self._writer is not None and frame.shape != self._shape:
            output.inbox.warn_once(
                "size",
                f"The frames of {self.name!r} changed from {self._shape[:2]} to {frame.shape[:2]}, "
                "so the clip was ended and another begun. size=(height, width) keeps them in one.",
            )
            lasting = ("envs", "env_id", "track", "global_step")
            info = {key: self.info[key] for key in lasting if key in self.info}
            self.finish()
            self.info = info
        try:
            if self._writer is None:
                self._writer, self._path = output.open_writer(self.name, frame.shape)
                self._shape, self.pixels = frame.shape, frame.size // 3
            self._writer.write(frame)
            self._last = frame if output.overlay is not None else None
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        """Stop this clip, leave what was written where it is, and try again with the next."""
        writer, self._writer, self._is_broken = self._writer, None, True
        if writer is not None:
            with suppress(Exception):
                writer.close()
            self._leave(error)
        self._report(error)

    def _leave(self, error: Exception) -> None:
        error.add_note(f"The frames written so far are in {self._path}.")
        self._output.abandon(self._path)

    def _report(self, error: Exception) -> None:
        if is_disk_full(error):
            self._output.headroom.on_refusal()
        self._output.inbox.fail(error)

    def clip_so_far(self) -> Clip | None:
        """The clip so far, which can be read if it is raw."""
        return Clip(self._path, self._output.fps) if self._writer else None

    def finish(
        self, deliver: Deliver | None = None, *, is_kept: bool = True, about: str = ""
    ) -> None:
        """End the clip and hand it over. ``about`` names its episode, for a warning."""
        output = self._output
        if self._writer is not None and self._last is not None and output.overlay is not None:
            for _ in range(round(output.overlay.hold * output.fps)):
                self._write(self._last)
        writer, info, ticks, is_black = self._writer, self.info, self._ticks, self._is_black
        self._writer, self.info, self._ticks, self._is_black = None, {}, [], True
        self._last, self.pixels, self._is_broken = None, 0, False
        log, self._log = self._log, None
        if writer is None:
            return
        try:
            writer.close()
        except Exception as error:
            self._leave(error)
            self._report(error)
            return
        if log is not None:
            log.remove()
        clip = Clip(self._path, output.fps, info | {"frames": writer.frames, "ticks": ticks})
        if not is_kept:
            remove_clip(clip)
            output.abandon(clip.path)
            return
        if is_black:
            output.inbox.warn_once(
                "black",
                f"Every frame of a clip of {self.name!r}{about} is black. Check the env's "
                "rendering; if the values are small numbers or ids, pass value_range or "
                "colormap='palette'.",
            )
        (deliver or output.deliver)(self.name, clip)
