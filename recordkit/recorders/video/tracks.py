"""A track makes one clip after another, of one camera and of one lane or the whole grid."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from recordkit._util.dtypes import Array, Key
from recordkit._util.worker import Inbox
from recordkit.pipeline.events import Begin, End, Event, Gap, LateFrame, Span
from recordkit.pipeline.source import Autoreset
from recordkit.store.format import ENDINGS
from recordkit.video.clip import Clip
from recordkit.video.encoder import Frame
from recordkit.video.overlay import Caption, Overlay, draw

# Even a lossy codec cannot show anything darker.
_BLACK = 8


class Writer(Protocol):
    frames: int

    def write(self, frame: Frame) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Rules:
    """What the tracks of one recorder have in common."""

    open_writer: Callable[[str, tuple[int, ...]], tuple[Writer, Path]]
    deliver: Callable[[str, Clip], None]
    inbox: Inbox
    env_id: str
    fps: float
    skip: int
    max_frames: int | None
    part_frames: int | None
    ends_on_reset: bool
    ends_on_done: bool
    ends_on_gap: bool
    needs_verdict: bool
    # What the frames of terminal steps are worth: "none" if they can be trusted.
    autoreset: Autoreset
    is_rendered: bool
    overlay: Overlay | None


@dataclass
class _Shot:
    """A frame as ``[rows, H, columns, W, 3]``. It is written one step late, so it can be mended."""

    tiles: Array
    is_due: bool
    tick: int
    captions: list[Caption] | None
    is_owned: bool = False
    is_missing: bool = False

    def own(self) -> None:
        if not self.is_owned:
            self.tiles, self.is_owned = self.tiles.copy(), True

    def mend(self, other: Array, lanes: Array) -> None:
        """Take the tiles of ``lanes`` from ``other``."""
        if other.shape == self.tiles.shape:
            self.own()
            rows, columns = np.divmod(lanes.nonzero()[0], other.shape[2])
            self.tiles[rows, :, columns] = other[rows, :, columns]


class Track:
    def __init__(self, rules: Rules, name: str, key: Key, lanes: slice, envs: Sequence[int]):
        self.name = name
        self._rules = rules
        self._key = key
        self._lanes = lanes
        self._envs = list(envs)
        self._rows = lanes if len(envs) == 1 else slice(None)
        self._first: Array | None = None
        # The picture of a step that ended all episodes, if it shows the start of the next ones.
        self._early_first: Array | None = None
        self._held: _Shot | None = None
        self._steps = 0
        self._tick = 0
        # The env step of each frame, as runs of [first, stride, count].
        self._ticks: list[list[int]] = []
        self._episode: int | None = None
        self._verdict: bool | None = None
        self._writer: Writer | None = None
        self._path = Path()
        self._shape: tuple[int, ...] = ()
        self._last: Frame | None = None
        self._info: dict[str, Any] = {}
        self._is_black = True
        self._is_broken = False
        self._finish_at_end = False
        self._late_captions: list[Caption] | None = None

    def take(self, events: Sequence[Event], verdicts: dict[int, Array]) -> None:
        for position, event in enumerate(events):
            if isinstance(event, Span):
                self._on_span(event)
            elif isinstance(event, Begin):
                self._on_begin(event)
            elif isinstance(event, End):
                self._on_end(event, verdicts.get(position))
            elif isinstance(event, LateFrame):
                self._on_late_frame(event)
            elif isinstance(event, Gap) and event.mask[self._lanes].any():
                self._first, self._early_first, self._steps = None, None, 0
                self._info |= {"reason": event.reason} if event.reason else {}
                self.finish() if self._rules.ends_on_gap else self._release(is_last=True)
        if self._held is not None:
            self._held.own()  # The chunk is about to be reused.

    def _on_begin(self, event: Begin) -> None:
        rules, mask = self._rules, event.mask[self._lanes]
        if not mask.any():
            return
        tiles = event.values.get(self._key)
        tiles = self._early_first if tiles is None else tiles[self._rows]
        if rules.autoreset == "next_step" and not event.is_total:
            if self._held is not None and tiles is not None and not rules.is_rendered:
                self._held.mend(tiles, mask)
                self._held.is_missing = False
            tiles = None
        if mask.all():
            self.finish() if rules.ends_on_reset else self._release(is_last=True)
            self._first = None if tiles is None else tiles.copy()
            self._steps, self._episode = 0, None

    def _on_span(self, span: Span) -> None:
        rules, lane = self._rules, self._lanes.start
        if not span.active[self._lanes].any():
            return
        start, self._early_first = span.starts[lane], None
        if len(self._envs) == 1:
            # A lane that steps on after it was done has started an episode without a reset.
            if self._episode not in (None, start["episode"]) and rules.needs_verdict:
                self.finish()
            self._episode, self._steps = int(start["episode"]), int(span.steps_before[lane])
        if not self._info:
            self._info = self._describe(span)
        self._tick = int(start["env_step"]) + self._steps if len(self._envs) == 1 else span.env_step
        if self._first is not None:
            self._release(is_last=True)
            self._held = _Shot(
                self._first, True, self._tick, self._captions(span, None), is_owned=True
            )
            self._first = None
        frames = span.values.get(self._key)
        for row in range(len(span)):
            self._steps += 1
            self._tick += 1
            if frames is None:
                self._release(is_last=False)
                self._captions(span, row)
                continue
            done = (
                span.done[self._lanes] if span.done is not None and row == len(span) - 1 else None
            )
            is_due = self._steps % rules.skip == 0 or (self._held is None and self._writer is None)
            shot = _Shot(frames[row][self._rows], is_due, self._tick, self._captions(span, row))
            if done is not None and done.any():
                self._hide_foreign_tiles(shot, done)
            self._release(is_last=shot.is_missing)
            if self._writer and self._writer.frames >= (rules.part_frames or np.inf):
                self.finish()
                self._info = self._describe(span, row)
            self._held = shot
        if rules.ends_on_done and span.done is not None and span.done[self._lanes].all():
            self._finish_at_end = True

    def _hide_foreign_tiles(self, shot: _Shot, done: Array) -> None:
        rules = self._rules
        if rules.autoreset == "none" or (rules.autoreset == "next_step" and rules.is_rendered):
            return
        shot.is_missing = bool(done.all())
        if shot.is_missing and rules.autoreset == "native" and rules.is_rendered:
            self._early_first = shot.tiles.copy()
        if self._held is not None:
            shot.mend(self._held.tiles, done)
        if rules.autoreset != "next_step":
            self._warn_of_missing_frame()

    def _warn_of_missing_frame(self) -> None:
        self._rules.inbox.warn_once(
            "terminal",
            f"The clips of {self.name!r} lack their terminal frames, because the env resets "
            "itself before it shows them. With Gymnasium, use autoreset_mode=DISABLED.",
        )

    def _on_end(self, event: End, kept: Array | None) -> None:
        if len(self._envs) == 1 and self._info:
            for index in (event.lanes == self._lanes.start).nonzero()[0]:
                self._verdict = None if kept is None else bool(kept[self._lanes.start])
                if event.starts["episode"][index] == self._episode and self._rules.ends_on_reset:
                    self._info |= {
                        "length": int(event.lengths[index]),
                        "total_reward": float(event.totals[index]),
                        "end": ENDINGS[event.endings[index]],
                    }
        if self._finish_at_end:
            self.finish()

    def _on_late_frame(self, event: LateFrame) -> None:
        if self._info and self._held is None and self._key in event.values:
            self._held = _Shot(
                event.values[self._key][self._rows], False, self._tick, self._late_captions
            )

    def _describe(self, span: Span, row: int = 0) -> dict[str, Any]:
        """What links a clip to its episode, and a frame to its step."""
        start = span.starts[self._lanes.start]
        info: dict[str, Any] = {"envs": self._envs, "env_id": self._rules.env_id}
        info |= {"track": self.name, "global_step": span.global_steps[row]}
        info["overlay"] = self._rules.overlay is not None
        info["from_reset"] = self._first is not None
        if len(self._envs) == 1 and self._rules.ends_on_reset:
            info |= {"number": int(start["number"])}
            info["global_step"] = int(start["global_step"])
        return info

    def _captions(self, span: Span, row: int | None) -> list[Caption] | None:
        overlay = self._rules.overlay
        if overlay is None:
            return None
        captions = []
        for lane in range(self._lanes.start, self._lanes.stop):
            number, before = int(span.starts["number"][lane]), int(span.steps_before[lane])
            if row is None:
                captions.append(Caption(number, before))
                continue
            values = {k: np.array(v[row, lane]) for k, v in span.values.items() if k[0]}
            reward, total = float(span.rewards[row, lane]), float(span.returns[row, lane])
            captions.append(Caption(number, before + row + 1, reward, total, values))
        self._late_captions = captions
        return captions

    def _release(self, *, is_last: bool) -> None:
        """Write the held frame if it is due, or is the last of its episode."""
        shot, self._held = self._held, None
        if shot is None or not (shot.is_due or is_last) or self._is_broken:
            return
        if shot.is_missing:
            self._warn_of_missing_frame()
            return
        if self._writer and self._writer.frames >= (self._rules.max_frames or np.inf):
            return
        self._is_black = self._is_black and shot.tiles.max() < _BLACK
        tiles = shot.tiles
        if self._rules.overlay is not None and shot.captions is not None:
            tiles = draw(self._rules.overlay, tiles, shot.captions)
        rows, height, columns, width, _ = tiles.shape
        self._write(tiles.reshape(rows * height, columns * width, 3))
        self._info["tiles"] = [rows, height, columns, width]
        run = self._ticks[-1] if self._ticks else None
        if run and (run[2] == 1 or shot.tick == run[0] + run[1] * run[2]):
            run[1:] = (shot.tick - run[0]) // run[2], run[2] + 1
        else:
            self._ticks.append([shot.tick, 0, 1])

    def _write(self, frame: Frame) -> None:
        rules = self._rules
        if self._writer is not None and frame.shape != self._shape:
            rules.inbox.warn_once(
                "size",
                f"The frames of {self.name!r} changed from {self._shape[:2]} to {frame.shape[:2]}, "
                "so the clip was ended and another begun. size=(height, width) keeps them in one.",
            )
            info, self._verdict = self._info, True
            self.finish()
            self._info = {
                key: info[key] for key in ("envs", "env_id", "track", "global_step") if key in info
            }
        try:
            if self._writer is None:
                self._writer, self._path = rules.open_writer(self.name, frame.shape)
                self._shape = frame.shape
            self._writer.write(frame)
            self._last = frame if rules.overlay is not None else None
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        """Stop this clip, leave what was written where it is, and try again with the next."""
        writer, self._writer, self._is_broken = self._writer, None, True
        if writer is not None:
            error.add_note(f"The frames written so far are in {self._path}.")
            with suppress(Exception):
                writer.close()
        self._rules.inbox.fail(error)

    def peek(self) -> Clip | None:
        """The clip so far, which can be read if it is raw."""
        self._release(is_last=True)
        return Clip(self._path, self._rules.fps) if self._writer else None

    def finish(self, deliver: Callable[[str, Clip], None] | None = None) -> None:
        """End the clip and hand it over. With ``keep``, an unfinished episode goes on instead."""
        rules = self._rules
        if rules.needs_verdict and self._verdict is None:
            return
        self._release(is_last=True)
        if self._writer is not None and self._last is not None and rules.overlay is not None:
            for _ in range(round(rules.overlay.hold * rules.fps)):
                self._write(self._last)
        writer, info, verdict, is_black = self._writer, self._info, self._verdict, self._is_black
        self._writer, self._info, self._verdict, self._is_black = None, {}, None, True
        self._is_broken = self._finish_at_end = False
        ticks, self._ticks = self._ticks, []
        if writer is None:
            return
        try:
            writer.close()
        except Exception as error:
            error.add_note(f"The frames written so far are in {self._path}.")
            rules.inbox.fail(error)
            return
        clip = Clip(self._path, rules.fps, info | {"frames": writer.frames, "ticks": ticks})
        if verdict is False:
            clip.remove()
            return
        if is_black:
            rules.inbox.warn_once(
                "black",
                f"Every frame of a clip of {self.name!r} is black. Check the env's rendering; if "
                "the values are small numbers or ids, pass value_range or colormap='palette'.",
            )
        (deliver or rules.deliver)(self.name, clip)
