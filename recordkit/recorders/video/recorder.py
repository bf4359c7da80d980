"""The env's side of video: chooses the frames to take, and ends clips on request."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from recordkit._util.dtypes import Key, key_name
from recordkit.capture.frames import Converter
from recordkit.capture.ring import Limits
from recordkit.capture.tensors import on_host
from recordkit.errors import InputError
from recordkit.loggers.access import as_client
from recordkit.pipeline.events import Kind
from recordkit.pipeline.rows import Row
from recordkit.pipeline.selection import Selection
from recordkit.pipeline.source import Moment, Source
from recordkit.recorders.base import Recorder
from recordkit.recorders.video.cameras import Cameras
from recordkit.recorders.video.delivery import Courier
from recordkit.recorders.video.options import ClipOptions, clip_options
from recordkit.recorders.video.sink import ClipSink
from recordkit.video.clip import Clip
from recordkit.video.encoder import Frame
from recordkit.video.overlay import shown_keys

# Each open clip holds a file and an encoder.
_MAX_CLIPS = 256
# Values with more elements per sub-env are pictures, which keep= and trigger= are not shown.
_SMALL_VALUE = 4096


def clip_recorder(
    logger: Any, tag: Any, in_keys: Sequence[Any] | None, **kwargs: Any
) -> Callable[[], ClipRecorder]:
    """Check the arguments that the adapters share, and return a picklable factory."""
    selection = Selection.take_from(kwargs)
    logger = as_client(logger, "log_video") if logger is not None else None
    options = clip_options(logger, tag, in_keys, selection, kwargs)
    return partial(ClipRecorder, selection, logger, options)


def where(paths: list[Path], recorders: Sequence[ClipRecorder]) -> Path | list[Path] | None:
    """What ``dump()`` returns. Its type follows from the options, not from what was recorded."""
    several = any(each.track_count > 1 for each in recorders)
    return paths if several else paths[-1] if paths else None


class ClipRecorder(Recorder[ClipSink]):
    # Few rows, since whatever a chunk holds at the end of a clip has yet to be encoded.
    limits = Limits(chunk_rows=16, max_default_budget=128 << 20)
    advice = (
        "The encoder is what slows it. Record fewer or smaller frames (skip=, size=, envs=, "
        "when=), or pass preset='ultrafast'."
    )

    def __init__(self, selection: Selection, logger: Any, options: ClipOptions) -> None:
        super().__init__(selection, logger)
        self.options = options
        self.courier = Courier(logger, self.inbox, options.log_kwargs)
        self.is_grid = False
        # These outlast a change of env or batch, since they remember the range of float frames.
        converters = [Converter(key_name(key), look) for key, look in options.looks.items()]
        self.cameras = Cameras(options, converters, self.lanes, self.is_grid)
        self._extra_keys: tuple[Key, ...] | None = None
        self._ages = np.zeros(1, np.int64)
        self._skipped_on: int | None = None
        self._checks_first_frame = self._has_drawn_step = False
        self._has_dumped = self._has_dumped_early = False
        self._finished: list[tuple[str, Clip]] = []

    def bind(self, source: Source) -> None:
        super().bind(source)
        count, grid = self.lanes.count, self.options.make_grid
        self.is_grid = not self.selection.by_episode if grid is None else grid
        if self.track_count > _MAX_CLIPS and not self.is_grid:
            self.is_bound = False
            raise InputError(
                f"A clip for each of {count} sub-envs is too many at once (at most {_MAX_CLIPS}). "
                "Pick some with envs=[0, 1, 2, 3], or tile them with make_grid=True and size=."
            )
        self.cameras = Cameras(self.options, self.cameras.converters, self.lanes, self.is_grid)
        self._ages = np.zeros(1 if self.is_grid else count, np.int64)
        self._extra_keys = None

    @property
    def track_count(self) -> int:
        """How many clips are open at once."""
        return len(self.options.looks) * (1 if self.is_grid else self.lanes.count)

    def _make_sink(self) -> ClipSink:
        return ClipSink(self)

    def _begin_row(self, moment: Moment, mask: torch.Tensor | None) -> Row:
        if not self.cameras.are_found:
            self._find_cameras(moment, ())
        self._skipped_on = None
        if not self.cameras.renders:
            return self.cameras.read(moment, ())
        visible = None if mask is None else on_host(mask)
        if self.is_grid and visible is not None and not visible.all():
            return {}  # A grid shows one frame per step, and none for the reset of a part.
        self._ages[slice(None) if visible is None or self.is_grid else visible] = 0
        self._has_dumped = self._has_dumped_early = False
        # With masks on a device this comes after every step, whose picture the track can reuse.
        is_drawn = moment.is_autoreset and self._has_drawn_step and self._is_following
        return {} if is_drawn and self.is_grid else self.cameras.render(moment)

    def _step_row(self, moment: Moment) -> Row:
        if not self.cameras.are_found:
            self._find_cameras(moment, ("next",))
        if self._extra_keys is None:
            self._extra_keys = self._find_extra_keys(moment)
        row = self._flags(moment, self._extra_keys)
        if not self.cameras.renders:
            return row | self.cameras.read(moment, ("next",))
        self._has_drawn_step = self._is_worth_rendering(row)
        return row | self.cameras.render(moment) if self._has_drawn_step else row

    def begin(self, moment: Moment | None, mask: torch.Tensor | None) -> None:
        super().begin(moment, mask)
        if self._checks_first_frame:
            # Costs nothing on the CPU, and a wrong range is then reported at the first frame.
            self._checks_first_frame = False
            super().commit()

    def _find_cameras(self, moment: Moment, prefix: Key) -> None:
        self._checks_first_frame = any(
            isinstance(value, torch.Tensor) and value.is_cpu and value.dtype != torch.uint8
            for value in self.cameras.find(moment, prefix)
        )

    def _find_extra_keys(self, moment: Moment) -> tuple[Key, ...]:
        """The values besides frames that the overlay, ``keep`` or the trigger will look at."""
        keys: list[Key] = []
        if overlay := self.options.overlay:
            for key in shown_keys(overlay):
                if moment.get(key) is None and moment.get(("next", *key)) is None:
                    present = ", ".join(sorted(map(key_name, moment.leaves())))
                    raise InputError(
                        f"overlay names {key_name(key)!r}, but the keys are: {present}."
                    )
                keys += [key, ("next", *key)]
            keys += [("action",)] if overlay.probs else []
        if callable(self.selection.keep) or self.selection.watches_numbers:
            limit = _SMALL_VALUE * self.lanes.total
            keys += [
                key
                for key, value in moment.leaves().items()
                if isinstance(value, torch.Tensor) and value.numel() <= limit
                if key[0] == "next" or moment.get(("next", *key)) is None
            ]
        return tuple(keys)

    def _is_worth_rendering(self, row: Row) -> bool:
        """``_ages`` must count as the tracks do, or the frames drawn won't be the frames kept."""
        skip, limit = self.selection.skip, self.selection.max_frames
        starts_clip, self._has_dumped = not self._is_following or self._has_dumped, False
        self._skipped_on = None
        if not self._is_following:
            self._ages[:] = 0
        self._ages += 1
        # Any step may be the one that fires a trigger.
        if (skip == 1 and not limit) or self.selection.lookback or not self.source.resets_on_host:
            return True
        flags = [on_host(self.lanes.pick(row[key])) for key in self.source.done_keys if key in row]
        done: Any = np.full(self.lanes.count, bool(flags))
        for flag in flags:
            done &= flag is None or flag.reshape(len(done), -1).all(1)
        done = done.all(keepdims=True) if self.is_grid else done
        due = slice(None) if self._gate is None else self._gate.schedule[0]
        ages = self._ages[due].copy()
        if not self.is_grid or self.lanes.count == 1:
            self._ages[done] = 0
        is_one_episode = self.options.dump_on_reset and self.lanes.count == 1
        is_capped = is_one_episode and self._windows is None and not self._has_dumped_early
        if limit and is_capped and (ages > limit * skip).all():
            return False
        if starts_clip or (ages % skip == 0).any() or done[due].any():
            return True
        self._skipped_on = threading.get_ident()
        return False

    @property
    def owes_frame(self) -> bool:
        """Whether the latest step went unrendered, and this is the thread that can render it."""
        return self._skipped_on == threading.get_ident() and not self.paused

    def render_late(self, moment: Moment) -> None:
        """Render the latest step after all, because an episode or a clip ends with it."""
        with self.exclusive():
            self._skipped_on = None
            if self._session is not None:
                self._write(Kind.LATE_FRAME, self.cameras.render(moment))

    def dump(self, suffix: str | None = None, step: int | None = None) -> list[Path]:
        """Deliver the open clips, and return where the latest clip of each track is."""
        with self.exclusive():
            self._has_dumped = self._has_dumped_early = True
            if session := self._session:
                deliver = partial(session.sink.deliver, suffix=suffix, step=step)
                session.catch_up(session.release_held)
                while self._finished:
                    deliver(*self._finished.pop(0))
                session.catch_up(
                    lambda: session.sink.on_tracks(lambda track: track.finish(deliver))
                )
        self.courier.wait()
        latest, self.courier.latest = self.courier.latest, {}
        self.inbox.deliver()
        order = sorted(latest, key=lambda name: (len(name), name))
        return [path for name in order if (path := latest[name]) is not None]

    def commit(self) -> None:
        super().commit()
        self.courier.wait()
        self.inbox.deliver()

    def close(self) -> None:
        with self.exclusive():
            self._skipped_on = None
            while self._finished and self._session is not None:
                self._session.sink.deliver(*self._finished.pop(0))
            try:
                super().close()
            finally:
                self.courier.wait()
        self.inbox.deliver()

    def frames_so_far(self, *, discard: bool) -> Iterator[Frame]:
        """The frames of the current clip, or else of the last one delivered."""
        clips: list[Clip] = []
        with self.exclusive():
            if session := self._session:
                session.catch_up(session.release_held)
                track = session.sink.tracks[0]
                if self.courier.intake.is_raw and not discard:
                    session.catch_up(lambda: clips.extend(filter(None, [track.peek()])))
                else:  # An encoder gives up its last frames only by ending the clip.
                    session.catch_up(
                        lambda: track.finish(lambda *done: self._finished.append(done))
                    )
                    clips = [clip for _, clip in self._finished]
            self.courier.wait()
            self.inbox.deliver()
            latest = [Clip(path, 1.0) for path in self.courier.latest.values() if path]
            for clip in clips or latest[:1]:
                yield from clip.frames()
            while discard and self._finished:
                self._finished.pop()[1].remove()

    def stats(self) -> dict[str, float]:
        return super().stats() | {"clips": self.courier.count}

    def _after_fork(self) -> None:
        super()._after_fork()
        self._finished = []
        self.courier = Courier(self.logger, self.inbox, self.options.log_kwargs)
