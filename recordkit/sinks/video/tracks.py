"""A track cuts one camera of one lane, or of the whole grid, out of each batch, into clips."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.disk import Headroom, is_disk_full
from recordkit._base.dtypes import Array, Key, key_name
from recordkit._base.worker import Inbox
from recordkit.pictures.clip import Clip, ProgressLog, RawWriter, remove_clip
from recordkit.pictures.encoder import Frame, Mp4Writer
from recordkit.pictures.overlay import Caption, Overlay, draw
from recordkit.sinks.video.chooser import FrameChooser, Rules
from recordkit.store.format import ENDINGS
from recordkit.tape.batch import FRAME, GAP, HIDDEN, LATE_FRAME, PAUSE, Batch, Columns
from recordkit.tape.source import TERMINAL_WARNING

# Even a lossy codec cannot show anything darker.
_BLACK = 8
Deliver = Callable[[str, Clip], None]
Writer = RawWriter | Mp4Writer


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
            self._abandon_file(error)
        self._report(error)

    def _abandon_file(self, error: Exception) -> None:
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
            self._abandon_file(error)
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


@dataclass
class _Frame:
    """Each lane's picture, ``[N, H, W, C]``, with what a clip that begins here would be told."""

    pictures: Array | None
    env_step: int = 0
    captions: list[Caption] | None = None
    info: dict[str, Any] | None = None
    is_owned: bool = False

    def own(self) -> None:
        if self.pictures is not None and not self.is_owned:
            self.pictures, self.is_owned = self.pictures.copy(), True

    def patch(self, other: Array | None, lanes: Array) -> None:
        """Take the pictures of ``lanes`` from ``other``."""
        if self.pictures is None or other is None or other.shape != self.pictures.shape:
            return
        self.own()
        chosen = lanes if len(other) == len(lanes) else slice(None)
        self.pictures[chosen] = other[chosen]


class Track:
    """The clips of one camera for one lane, or for the whole grid, cut out of each batch."""

    def __init__(
        self,
        name: str,
        camera: Key,
        lanes: slice,
        envs: Sequence[int],
        rules: Rules,
        output: Output,
        warns_of_missing_frames: bool,
    ) -> None:
        self.film = Film(name, output)
        self._key = (*FRAME, key_name(camera))
        # The column with the lanes whose picture of a terminal step shows the next episode.
        self._stale_key = (*HIDDEN, *self._key)
        self._lanes = lanes
        self._envs = list(envs)
        self._rules = rules
        self._output = output
        self._warns_of_missing_frames = warns_of_missing_frames
        self._chooser: FrameChooser[_Frame] = FrameChooser(rules, self._write, self._end_clip)
        self._latest: _Frame | None = None
        # The id of the episode that is being filmed, its name, and whether it is to be kept.
        self._episode, self._about, self._is_kept = -1, "", True
        self._outcome: dict[str, Any] = {}
        self._deliver: Deliver | None = None

    def take(self, batch: Batch) -> None:
        lanes, resets = self._lanes, batch.resets
        rows = np.flatnonzero(batch.chosen[:, lanes].any(1)).tolist()
        is_gap = ((resets.kind == GAP) | (resets.kind == PAUSE)) & resets.cuts[:, lanes].all(1)
        concerns = resets.mask[:, lanes].any(1) | is_gap | (resets.kind == LATE_FRAME)
        events = concerns.nonzero()[0]
        timeline = [(row, True, row) for row in rows]
        timeline += zip(
            resets.position[events].tolist(), [False] * len(events), events.tolist(), strict=True
        )
        own_ends = batch.ends[batch.episodes.lane[batch.ends] == lanes.start]
        ends = dict(zip(batch.episodes.id[own_ends].tolist(), own_ends.tolist(), strict=True))
        is_done = np.asarray(batch.done[:, lanes].all(1)).tolist()
        self._read_outcome(batch, ends)
        for _, is_step, index in sorted(timeline):
            if is_step:
                self._on_step(batch, index, is_done[index], ends)
            else:
                self._on_event(batch, index, is_gap[index])
        if batch.closes is not None and batch.closes[lanes].any():
            self._outcome = {"reason": batch.reason}
            self._chooser.gap(ends_clip=True)
            self._outcome = {}
        # The chunk is about to be reused.
        may_need_latest = self._rules.skip > 1 or len(self._envs) > 1
        for frame in (self._chooser.first, self._latest if may_need_latest else None):
            if frame is not None:
                frame.own()

    def _pictures(self, columns: Columns, row: int) -> Array | None:
        if not columns.has(self._key, row):
            return None
        pictures = columns.values[self._key][row]
        return np.asarray(pictures[self._lanes] if len(self._envs) == 1 else pictures)

    def _on_event(self, batch: Batch, event: int, is_gap: bool) -> None:
        resets, chooser = batch.resets, self._chooser
        kind, mask = resets.kind[event], resets.mask[event, self._lanes]
        pictures = self._pictures(resets.values, resets.slot[event])
        if kind == LATE_FRAME:
            if self._latest is not None and self._latest.pictures is None and pictures is not None:
                self._latest.pictures = pictures
                chooser.late_frame(self._latest)
            return
        if is_gap:
            chooser.gap()
            self._latest = None
        first = None if pictures is None else _Frame(pictures)
        if mask.all() and is_gap:
            chooser.first = first
        elif mask.all():
            chooser.reset(first)
            self._latest = None
        elif chooser.first is not None:
            chooser.first.patch(pictures, mask)

    def _on_step(self, batch: Batch, row: int, is_done: bool, ends: dict[int, int]) -> None:
        chooser, lane, rules = self._chooser, self._lanes.start, self._rules
        index, step = int(batch.episode[row, lane]), int(batch.step[row, lane])
        env_step = int(batch.env_step[row])
        if len(self._envs) == 1:
            chooser.steps, env_step = step, int(batch.episodes.env_step[index]) + step
            if batch.episodes.id[index] != self._episode:
                if rules.is_whole_episodes:  # A lane may step on after it was done, with no reset.
                    chooser.dump()
                self._begin_episode(batch, index, ends)
        pictures = self._pictures(batch.steps, row)
        if pictures is None and not rules.is_rendered:  # Its source is switched off.
            chooser.steps += 1
            return
        frame = _Frame(pictures, env_step + 1, self._captions(batch, row, is_first=False))
        if chooser.first is not None:
            chooser.first.env_step = env_step
            chooser.first.captions = self._captions(batch, row, is_first=True)
            chooser.first.info = self._describe(batch, row, from_reset=True)
        if not chooser.count or chooser.count >= rules.part_frames:
            frame.info = self._describe(batch, row, from_reset=False)
        stale = batch.steps.values.get(self._stale_key)
        if is_stale := stale is not None and bool(stale[row, self._lanes].any()):
            self._replace_stale_pictures(frame, stale[row, self._lanes])
        self._latest = frame
        chooser.step(None if pictures is None else frame, is_done, is_stale)

    def _begin_episode(self, batch: Batch, index: int, ends: dict[int, int]) -> None:
        self._episode, self._is_kept, self._outcome = int(batch.episodes.id[index]), True, {}
        self._about = f" (episode {batch.episodes.number[index]} of sub-env {self._envs[0]})"
        self._read_outcome(batch, ends)

    def _read_outcome(self, batch: Batch, ends: dict[int, int]) -> None:
        """Read the episode's outcome as its last batch begins. No dump can come before its end."""
        index, episodes = ends.get(self._episode), batch.episodes
        if index is None:
            return
        self._is_kept = bool(episodes.kept[index])
        if self._rules.ends_on_reset:
            self._outcome = {
                "length": int(episodes.length[index]),
                "total_reward": float(episodes.total[index]),
                "end": ENDINGS[episodes.ending[index]],
            }

    def _replace_stale_pictures(self, frame: _Frame, done: Array) -> None:
        """A lane that reset itself shows a blank or its next episode: repeat its last picture."""
        before = self._chooser.first or self._latest
        if before is not None and not done.all() and len(done) > 1:
            frame.patch(before.pictures, done)
        if self._warns_of_missing_frames:
            self._output.inbox.warn_once_for_env("terminal", TERMINAL_WARNING)

    def _describe(self, batch: Batch, row: int, from_reset: bool) -> dict[str, Any]:
        """Return the info that links a clip to its episode, and a frame to its step."""
        info: dict[str, Any] = {"envs": self._envs, "env_id": batch.env_id, "track": self.film.name}
        info["global_step"] = int(batch.global_step[row])
        info |= {"overlay": self._output.overlay is not None, "from_reset": from_reset}
        if len(self._envs) == 1 and self._rules.ends_on_reset:
            index = batch.episode[row, self._lanes.start]
            info["number"] = int(batch.episodes.number[index])
            info["global_step"] = int(batch.episodes.global_step[index])
        return info

    def _captions(self, batch: Batch, row: int, is_first: bool) -> list[Caption] | None:
        if self._output.overlay is None:
            return None
        captions, steps = [], batch.steps
        for lane in range(self._lanes.start, self._lanes.stop):
            number = int(batch.episodes.number[batch.episode[row, lane]])
            step = int(batch.step[row, lane]) + 1
            if is_first:
                captions.append(Caption(number, step - int(batch.active[row, lane])))
                continue
            keys = [key for key in steps.values if key[0] and steps.has(key, (row, lane))]
            values = {key: np.array(steps.values[key][row, lane]) for key in keys}
            reward, total = float(batch.reward[row, lane]), float(batch.total[row, lane])
            captions.append(Caption(number, step, reward, total, values))
        return captions

    def _write(self, frame: _Frame) -> None:
        self.film.info = self.film.info or dict(frame.info or {})
        if frame.pictures is not None:
            self.film.add(frame.pictures, frame.env_step, frame.captions)

    def _end_clip(self) -> None:
        film = self.film
        if film.info:
            film.info |= self._outcome
        about = self._about or f" (from step {film.info.get('global_step')})"
        film.finish(self._deliver, is_kept=self._is_kept, about=about)

    def dump(self, deliver: Deliver | None = None) -> None:
        """End the clip and hand it over. With ``keep``, an unfinished episode goes on instead."""
        self._deliver = deliver
        try:
            self._chooser.dump()
        finally:
            self._deliver = None

    def clip_so_far(self) -> Clip | None:
        self._chooser.keep_last()
        return self.film.clip_so_far()
