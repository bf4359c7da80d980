"""The env's side of video: takes the frames, and ends clips on request."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.arrays import Value, as_numpy, device_of, dtype_name
from recordkit._base.dtypes import Array, Key, key_name
from recordkit.errors import InputError
from recordkit.loggers.any_logger import AnyLogger
from recordkit.loggers.foreign import LoggerLike, as_client
from recordkit.pictures.clip import Clip, remove_clip
from recordkit.pictures.conversion import Converter
from recordkit.pictures.encoder import Frame
from recordkit.pictures.layout import PIXELS
from recordkit.pictures.overlay import shown_keys
from recordkit.schedules import Every
from recordkit.sinks.budget import Budget
from recordkit.sinks.video.cameras import Cameras
from recordkit.sinks.video.chooser import Rules
from recordkit.sinks.video.delivery import Sender
from recordkit.sinks.video.options import ClipOptions, clip_options
from recordkit.sinks.video.rendering import RenderPlan
from recordkit.sinks.video.sink import ClipSink
from recordkit.tape.batch import ABSENT, FRAME, GAP, LATE_FRAME
from recordkit.tape.recorder import NOTHING, Recorder
from recordkit.tape.ring import Limits
from recordkit.tape.rows import extended
from recordkit.tape.selection import Selection
from recordkit.tape.source import Keys, Row, Source
from recordkit.tape.tape import Tape

# Each open clip holds a file and an encoder.
_MAX_CLIPS = 256
# Values with more elements per sub-env are pictures, which keep= and trigger= are not shown.
_SMALL_VALUE = 4096
_STRETCH_FRAMES = 300


def clip_recorder(
    logger: LoggerLike | None, tag: Any, in_keys: Sequence[Any] | None, **kwargs: Any
) -> Callable[[], ClipRecorder]:
    """Check the arguments that the adapters share, and return a picklable factory."""
    selection = Selection.take_from(kwargs)
    client = as_client(logger, "log_video") if logger is not None else None
    options = clip_options(client, tag, in_keys, selection, kwargs)
    return partial(ClipRecorder, selection, client, options)


def dump_result(paths: list[Path], recorders: Sequence[ClipRecorder]) -> Path | list[Path] | None:
    """What ``dump()`` returns. Its type follows from the options, not from what was recorded."""
    several = any(each.track_count > 1 for each in recorders)
    return paths if several else paths[-1] if paths else None


class ClipRecorder(Recorder[ClipSink]):
    """The recorder of video. It copies the env's frames, or renders those that a clip will keep."""

    encodes = True
    advice = (
        "The encoder is what slows it. Record fewer or smaller frames (skip=, size=, envs=, "
        "when=), or pass preset='ultrafast'."
    )

    def __init__(
        self, selection: Selection, logger: AnyLogger | None, options: ClipOptions
    ) -> None:
        super().__init__(selection, logger, options.tag)
        self.options = self.asked_options = options
        # False while the pixels are only placeholders.
        self.has_pictures: Callable[[], bool] = lambda: True
        self._asked = selection
        self._sender = self._make_sender()
        # These outlast a change of env or batch, since they remember the range of float frames.
        self._converters: list[Converter] = []
        self._groups = [slice(0, 1)]
        self._plan: RenderPlan | None = None
        # The latest step's render, which also shows a reset that the env did within that step.
        self._rendered: Row | None = None
        self._checks_first_frame = False
        self._finished: list[tuple[str, Clip]] = []

    def _make_sender(self) -> Sender:
        max_bytes = self.options.max_bytes
        budget = None if max_bytes is None else Budget(self.home, max_bytes)
        return Sender(self.logger, self.inbox, self.options.log_kwargs, budget)

    def bind(self, source: Source, tape: Tape) -> None:
        self.close()
        self.options = self.asked_options.for_env(source)
        conversions = {
            key_name(key): conversion for key, conversion in self.options.conversions.items()
        }
        if conversions != {converter.name: converter.conversion for converter in self._converters}:
            self._converters = [
                Converter(name, conversion) for name, conversion in conversions.items()
            ]
        self.selection = self._selection_for(source)
        super().bind(source, tape)
        count, is_grid = self.lanes.count, self.options.is_grid(self.selection)
        self._groups = [slice(0, count)] if is_grid else [slice(i, i + 1) for i in range(count)]
        if self.track_count > _MAX_CLIPS and not is_grid:
            self.is_bound = False
            raise InputError(
                f"A clip for each of {count} sub-envs is too many at once (at most {_MAX_CLIPS}). "
                "Pick some with envs=[0, 1, 2, 3], or tile them with make_grid=True and size=."
            )
        self._cameras = Cameras(self.options, self._converters, source, self.lanes, is_grid)

    def _selection_for(self, source: Source) -> Selection:
        """With masks on a device, choosing episodes would render every step: take stretches."""
        asked, when = self._asked, self._asked.when
        renders = self.options.may_render and source.render is not None
        renders &= source.prefers_render or PIXELS not in source.observation_keys
        is_timed = isinstance(when, Every) and when.kind != "episodes"
        if source.resets_on_host or not (renders and is_timed) or asked.keep or asked.lookback:
            return asked
        self.options = replace(self.options, make_grid=self.options.is_grid(asked))
        frames = asked.max_frames or _STRETCH_FRAMES
        return replace(asked, max_frames=frames, prefers_stretches=True)

    @property
    def track_count(self) -> int:
        """How many clips are open at once."""
        return len(self.options.conversions) * len(self._groups)

    def _limits(self) -> Limits:
        # Few rows, since whatever the ring holds at the end of a clip has yet to be encoded.
        return replace(super()._limits(), chunk_rows=64, max_default_bytes=128 << 20)

    def _rules(self) -> Rules:
        options, selection, autoreset = self.options, self.selection, self.source.autoreset
        has_parts = self.lanes.count > len(self._groups) and options.dump_on_reset
        spans_resets = selection.in_stretches or selection.lookback is not None
        return Rules(
            skip=selection.skip,
            max_frames=selection.max_frames or math.inf,
            part_frames=options.part_frames if has_parts else math.inf,
            ends_on_reset=options.dump_on_reset and not spans_resets,
            ends_on_done=options.dump_on_done,
            ends_on_gap=options.dump_on_reset and selection.lookback is None,
            is_whole_episodes=selection.keep is not None,
            is_rendered=self._cameras.renders,
            lacks_terminal=autoreset in ("native", "same_step"),
        )

    def _make_sink(self) -> ClipSink:
        where_from = (self.source, self.lanes, self._groups, self._rules(), self._converters)
        return ClipSink(self.options, self.selection, *where_from, self._sender, self.inbox)

    # Taking frames.

    def _find_cameras(self, row: dict[Key, Any], prefix: Key) -> None:
        self._checks_first_frame = any(
            hasattr(value, "dtype") and device_of(value) is None and dtype_name(value) != "uint8"
            for value in self._cameras.find(row, prefix)
        )

    def _render_plan(self) -> RenderPlan | None:
        """There is none if every step is rendered. Any step may be the one that fires a trigger."""
        selection = self.selection
        is_sparing = (
            selection.skip > 1 or selection.max_frames or len(self._groups) < self.lanes.count
        )
        if (
            self._plan is None
            and is_sparing
            and self.source.resets_on_host
            and not selection.lookback
        ):
            self._plan, self._reads_masks = RenderPlan(self._rules(), self._groups), True
        return self._plan

    def before_reset(self, mask: Value | None = None) -> None:
        was_in_call = self.is_in_call
        super().before_reset(mask)
        if self._plan is not None and not was_in_call:
            # A later transform may have ended the episode on a step that `skip` left unrendered.
            self._render_late(None if mask is None else self.lanes.pick_flat(as_numpy(mask)))
        self._rendered = None

    def reset(self, observe: Callable[[], Row], mask: Value | None = None) -> None:
        super().reset(observe, mask)
        if self._checks_first_frame and not self._frames:
            # Costs nothing on the CPU, and a wrong range is then reported at the first frame.
            self._checks_first_frame = False
            self.commit()

    def _reset_row(
        self, observe: Callable[[], Row], mask: Value | None, kind: int, is_due: bool
    ) -> Row:
        cameras, row = self._cameras, {}
        if is_due and not cameras.renders:
            row = dict(zip(*observe(), strict=True))
            # After a gap, a camera that a later transform changes is known only from the next step.
            is_hidden = kind == GAP and any(
                key in self.source.observation_keys and key not in row for key in cameras.keys
            )
            if not cameras.are_found and not is_hidden:
                self._find_cameras(row, ())
        if kind == GAP and mask is None:
            return NOTHING
        if not cameras.renders:
            values = [row.get(key) for key in cameras.keys]
            is_there = all(value is not None for value in values) and self.has_pictures()
            return cameras.read(values) if is_there else NOTHING
        if (plan := self._render_plan()) is not None:
            is_due &= plan.reset(None if mask is None else as_numpy(mask), is_gap=kind == GAP)
        if self._turns is not None and mask is not None:
            is_due &= bool(self._turns.numbers[mask].max() >= 0)
        return (self._rendered or cameras.render()) if is_due else NOTHING

    def _choose_step_keys(self, step: dict[Key, Any]) -> Sequence[Key]:
        """The done flags first, and the cameras last."""
        source, cameras = self.source, self._cameras
        if not cameras.are_found:
            self._find_cameras(step, ("next",))
        pictures = [] if cameras.renders else [("next", *key) for key in cameras.keys]
        if missing := [key for key in pictures if key not in step]:
            name = key_name(missing[0][1:])
            raise InputError(f"{name!r} was there before, but is missing from this step.")
        stale = [(*ABSENT, *FRAME)] if cameras.renders else []
        keys = dict.fromkeys((*source.flag_keys, *self._shown_keys(step), *stale))
        return [*(key for key in keys if key in step), *pictures]

    def _shown_keys(self, step: dict[Key, Any]) -> list[Key]:
        """The values besides frames that the overlay, ``keep`` or the trigger will look at."""
        keys: list[Key] = []
        if overlay := self.options.overlay:
            for key in shown_keys(overlay):
                if key not in step and ("next", *key) not in step and not self._frames:
                    present = ", ".join(sorted(map(key_name, step)))
                    raise InputError(
                        f"overlay names {key_name(key)!r}, but the keys are: {present}."
                    )
                keys += [key, ("next", *key)]
            keys += [("action",)] if overlay.probs else []
        if callable(self.selection.keep) or self.selection.watches_numbers:
            limit = _SMALL_VALUE * self.lanes.total
            keys += [
                key
                for key, value in step.items()
                if not isinstance(value, list) and math.prod(getattr(value, "shape", ())) <= limit
                if key[0] == "next" or (key[0] and ("next", *key) not in step)
            ]
        return keys

    def _step_row(self, keys: Keys, values: Sequence[Any], active: Value | None) -> Row:
        keys, values = self._step_keys.pick(keys, values)
        cameras = self._cameras
        if cameras.renders:
            plan = self._render_plan()
            is_wanted = plan is None or plan.step(self._filmed(active), self._done(keys, values))
            self._rendered = cameras.render() if is_wanted else None
            others, (frame_keys, frames) = len(keys), self._rendered or NOTHING
        else:
            others = len(keys) - len(cameras.keys)
            frame_keys, frames = cameras.read(values[others:]) if self.has_pictures() else NOTHING
        return extended(keys[:others], frame_keys), [*values[:others], *frames]

    def _filmed(self, active: Value | None) -> Array | None:
        stepped = None if active is None else as_numpy(active)
        if self._turns is None:
            return stepped
        due = self._turns.numbers >= 0
        return due if stepped is None else due & stepped

    def _done(self, keys: Keys, values: Sequence[Any]) -> Array:
        lanes, done_keys = self.lanes, self.source.done_keys
        flags = [value for key, value in zip(keys, values, strict=True) if key in done_keys]
        done = np.full(lanes.total, bool(flags))
        for flag in flags:
            host = as_numpy(flag) if hasattr(flag, "numpy") else np.asarray(flag)
            done &= host.reshape(lanes.total, -1).all(1)
        return np.asarray(lanes.pick_flat(done))

    def pass_step(self, active: Value | None = None) -> None:
        self._rendered = None
        super().pass_step(active)

    def _render_late(self, mask: Array | None = None) -> None:
        with self.lock:
            if self._plan is not None and self.is_open and self._plan.takes_late_frame(mask):
                try:
                    self._write_event(LATE_FRAME, self._cameras.render())
                except Exception as error:
                    self.inbox.fail(error)

    def render_last_frame(self) -> None:
        """Render the latest step if it was skipped, while the env still can."""
        if not self.is_in_call:
            self._render_late()

    def _before_gap(self, may_render: bool) -> None:
        if may_render:
            self._render_late()
        if self._plan is not None:
            self._plan.gap()

    # Ending clips.

    def dump(self, suffix: str | None = None, step: int | None = None) -> list[Path]:
        """Deliver the open clips, and return where the latest clip of each track is."""
        with self._exclusive():
            if (sink := self._sink) is not None:
                deliver = partial(sink.deliver, suffix=suffix, step=step)
                self._end_clips(deliver, first=self._finished)
        self._wait_for_logger()
        latest, self._sender.latest = self._sender.latest, {}
        self.inbox.deliver()
        order = sorted(latest, key=lambda name: (len(name), name))
        return [path for name in order if (path := latest[name]) is not None]

    def _end_clips(
        self, deliver: Callable[[str, Clip], None], first: list[tuple[str, Clip]]
    ) -> None:
        sink, stages = self._sink, self._stages
        assert sink is not None and stages is not None
        self.render_last_frame()
        if self._plan is not None:
            self._plan.dump()
        while first:
            deliver(*first.pop(0))
        self._catch_up(
            stages.release_held, lambda: sink.on_tracks(lambda track: track.dump(deliver))
        )

    def _wait_for_logger(self) -> None:
        self._sender.wait()

    def close(self) -> None:
        with self._exclusive():
            while self._finished and self._sink is not None:
                self._sink.deliver(*self._finished.pop(0))
            super().close()

    def _forget_open(self) -> None:
        super()._forget_open()
        self._plan = self._rendered = None

    def frames_so_far(self, *, discard: bool) -> Iterator[Frame]:
        """The frames of the current clip, or else of the last one delivered."""
        clips: list[Clip] = []
        with self._exclusive():
            if self._sink is not None and self._stages is not None:
                track = self._sink.tracks[0]
                self.render_last_frame()
                self._catch_up(self._stages.release_held)
                if self._sender.intake.is_raw and not discard:
                    self._catch_up(lambda: clips.extend(filter(None, [track.clip_so_far()])))
                else:  # An encoder gives up its last frames only by ending the clip.
                    self._catch_up(lambda: track.dump(lambda *done: self._finished.append(done)))
                    clips = [clip for _, clip in self._finished]
                    if self._plan is not None:
                        self._plan.dump()
            self._wait_for_logger()
            self.inbox.deliver()
            latest = [Clip(path, 1.0) for path in self._sender.latest.values() if path]
            for clip in clips or latest[:1]:
                yield from clip.frames()
            while discard and self._finished:
                remove_clip(self._finished.pop()[1])

    def stats(self) -> dict[str, float]:
        return super().stats() | {"clips": self._sender.count}

    def _after_fork(self) -> None:
        super()._after_fork()
        self._finished = []
        self._sender = self._make_sender()
