"""The tape of video: takes the frames, and ends clips on request."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from recordkit._base.arrays import (
    Value,
    as_numpy,
    as_value,
    device_of,
    dtype_name,
    stack,
    without_waiting,
)
from recordkit._base.dtypes import Array, Key, key_name
from recordkit.errors import InputError
from recordkit.pictures.clip import Clip, remove_clip
from recordkit.pictures.conversion import Converter
from recordkit.pictures.encoder import Frame
from recordkit.pictures.layout import PIXELS
from recordkit.pictures.overlay import shown_keys
from recordkit.schedules import Every
from recordkit.sinks.budget import Budget
from recordkit.sinks.video.chooser import RenderPlan, Rules
from recordkit.sinks.video.options import ClipOptions
from recordkit.sinks.video.sink import ClipSink, Sender
from recordkit.tape.batch import FINAL, FIRST_FRAME, FRAME, GAP, GIVEN, LATE_FRAME, SUMMARY
from recordkit.tape.maker import Call, CannotMakeError, Leaf, Observe
from recordkit.tape.recorder import Recorder
from recordkit.tape.ring import Limits
from recordkit.tape.selection import Selection
from recordkit.tape.source import Lanes, Objects, Row, Source
from recordkit.tape.tape import Sink, Tape

# Each open clip holds a file and an encoder.
_MAX_CLIPS = 256
# Values with more elements per sub-env are pictures, which keep= and trigger= are not shown.
_SMALL_VALUE = 4096
_STRETCH_FRAMES = 300


class ClipTape(Tape):
    """The tape of video. It copies the env's frames, or renders those that a clip will keep."""

    is_slow = True
    advice = (
        "The encoder is what slows it. Record fewer or smaller frames (skip=, size=, envs=, "
        "when=), or pass preset='ultrafast'."
    )

    def __init__(self, recorder: Recorder, selection: Selection, options: ClipOptions) -> None:
        super().__init__(recorder, selection)
        self.options = self.asked_options = options
        # If set, it says whether the pixels are more than placeholders.
        self.has_pictures: Callable[[], bool] | None = None
        self._sink: ClipSink | None = None
        self._asked_selection = selection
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
        budget = None if max_bytes is None else Budget(self.recorder.run_dir, max_bytes)
        return Sender(self.recorder.logger, self.inbox, self.options.log_kwargs, budget)

    def bind(self, source: Source) -> None:
        self.is_bound = False
        if self.asked_options.is_optional and not self.asked_options.can_film(source):
            return
        self.options = self.asked_options.for_env(source)
        by_name = {key_name(key): how for key, how in self.options.conversions.items()}
        if by_name != {converter.name: converter.conversion for converter in self._converters}:
            self._converters = [Converter(name, conversion) for name, conversion in by_name.items()]
        self.selection = self._selection_for(source)
        super().bind(source)
        count, is_grid = self.lanes.count, self.options.is_grid(self.selection)
        self._groups = [slice(0, count)] if is_grid else [slice(i, i + 1) for i in range(count)]
        if self.track_count > _MAX_CLIPS and not is_grid:
            self.is_bound = False
            raise InputError(
                f"A clip for each of {count} sub-envs is too many at once (at most {_MAX_CLIPS}). "
                "Pick some with envs=[0, 1, 2, 3], or tile them with make_grid=True and size=."
            )
        self._pick = None if self.lanes.is_everything else operator.itemgetter(self.lanes.span)
        self._cameras = Cameras(self.options, self._converters, source, self.lanes, is_grid)

    def _selection_for(self, source: Source) -> Selection:
        """Return the selection for an env, with stretches of steps if its masks are on a device.

        Choosing whole episodes there would mean rendering every step.
        """
        asked, when = self._asked_selection, self._asked_selection.when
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
        options, selection = self.options, self.selection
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
        )

    def _make_sinks(self) -> Sequence[Sink]:
        self._sink = ClipSink(
            self, self.options, self._groups, self._rules(), self._converters, self._sender
        )
        return [self._sink]

    def _hides_terminal(self, key: Key) -> bool:
        cameras = self._cameras
        if key not in cameras.frame_keys:
            return super()._hides_terminal(key)
        if cameras.renders:
            return self.source.hides_terminal_pose
        return self.source.hides_terminal(cameras.keys[cameras.frame_keys.index(key)])

    # Taking frames.

    def _find_cameras(self, row: Row, prefix: Key) -> None:
        self._checks_first_frame = any(
            hasattr(value, "dtype") and device_of(value) is None and dtype_name(value) != "uint8"
            for value in self._cameras.find(row, prefix)
        )

    def _render_plan(self) -> RenderPlan | None:
        """Return the forecast of frames to render, or ``None`` if every step is rendered."""
        if self._plan is None and self._spares_renders:
            self._plan = RenderPlan(self._rules(), self._groups)
        return self._plan

    @property
    def _spares_renders(self) -> bool:
        """Whether some steps need no render. With lookback all do: any may fire the trigger."""
        selection = self.selection
        if not (self._cameras.renders and self.source.resets_on_host) or selection.lookback:
            return False
        is_grid = len(self._groups) < self.lanes.count
        return bool(selection.skip > 1 or selection.max_frames or is_grid)

    @property
    def forecasts(self) -> bool:
        return super().forecasts or self._spares_renders

    def before_reset(self, mask: Value | None) -> None:
        if self._plan is not None:
            # A later transform may have ended the episode on a step that `skip` left unrendered.
            self._render_late(None if mask is None else self.lanes.pick_flat(as_numpy(mask)))
        self._rendered = None

    @property
    def takes_every_reset(self) -> bool:
        return super().takes_every_reset and not self._cameras.renders

    def reset(self, observe: Observe, mask: Value | None) -> None:
        super().reset(observe, mask)
        if self._checks_first_frame and not self.frames:
            # Costs nothing on the CPU, and a wrong range is then reported at the first frame.
            self._checks_first_frame = False
            self.catch_up()
            self.reports_now = True

    def _is_showing(self) -> bool:
        return self.has_pictures is None or self.has_pictures()

    def _reset_row(self, observe: Observe, mask: Value | None, kind: int, is_due: bool) -> Row:
        cameras, row = self._cameras, {}
        if is_due and not cameras.renders:
            row = observe().row
            # After a gap, a camera that a later transform changes is known only from the next step.
            is_hidden = kind == GAP and any(
                key in self.source.observation_keys and key not in row for key in cameras.keys
            )
            if not cameras.are_found and not is_hidden and (row or kind != GAP):
                self._find_cameras(row, ())
        if kind == GAP and mask is None:
            return {}
        if not cameras.renders:
            values = [row.get(key) for key in cameras.keys]
            is_there = all(value is not None for value in values) and self._is_showing()
            return cameras.read(values) if is_there else {}
        if (plan := self._render_plan()) is not None:
            is_due &= plan.reset(None if mask is None else as_numpy(mask), is_gap=kind == GAP)
        if self.turns is not None and mask is not None:
            is_due &= bool(self.turns.numbers[mask].max(initial=-1) >= 0)
        return (self._rendered or cameras.render()) if is_due else {}

    def reset_leaves(self, call: Call) -> dict[Key, Leaf]:
        return self._frame_leaves(call.leaves_of(self._cameras.keys), ())

    def step_leaves(self, call: Call) -> dict[Key, Leaf]:
        return self._frame_leaves(super().step_leaves(call), ("next",))

    def _frame_leaves(self, leaves: dict[Key, Leaf], prefix: Key) -> dict[Key, Leaf]:
        """Put the cameras' leaves under their frame keys, if the frames can be copied as is."""
        cameras = self._cameras
        if cameras.renders or not cameras.are_plain or self.has_pictures:
            raise CannotMakeError
        names = {
            (*mark, *prefix, *camera): (*mark, *frame_key)
            for camera, frame_key in zip(cameras.keys, cameras.frame_keys, strict=True)
            for mark in ((), FINAL)
        }
        return {
            names.get(key, key): leaf.at(self._pick) if key in names and self._pick else leaf
            for key, leaf in leaves.items()
        }

    def _choose_step_keys(self, step: Row) -> Sequence[Key]:
        source, cameras = self.source, self._cameras
        if not cameras.are_found:
            self._find_cameras(step, ("next",))
        pictures = [] if cameras.renders else [("next", *key) for key in cameras.keys]
        if missing := [key for key in pictures if key not in step]:
            name = key_name(missing[0][1:])
            raise InputError(f"{name!r} was there before, but is missing from this step.")
        return [*source.flag_keys, *self._shown_keys(step), *pictures]

    def _shown_keys(self, step: Row) -> list[Key]:
        """The values besides frames that the overlay, ``keep`` or the trigger will look at."""
        keys: list[Key] = []
        if overlay := self.options.overlay:
            for key in shown_keys(overlay):
                if key not in step and ("next", *key) not in step and not self.frames:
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
                if key[0] == "next" or ("next", *key) not in step
            ]
        return keys

    def _step_row(self, row: Row, active: Value | None) -> Row:
        chosen, cameras = self._step_keys.pick(row), self._cameras
        if cameras.renders:
            plan, is_stale = self._render_plan(), self.source.hides_terminal_pose
            is_wanted = plan is None or plan.step(self._filmed(active), self._done(row), is_stale)
            self._rendered = cameras.render() if is_wanted else None
            return chosen | (self._rendered or {})
        keys = [("next", *key) for key in cameras.keys]
        values = [chosen.pop(key) for key in keys]
        finals = [chosen.pop((*FINAL, *key), None) for key in keys]
        marks = [chosen.pop((*GIVEN, *FINAL, *key), None) for key in keys]
        if not self._is_showing():
            return chosen
        if all(final is not None for final in finals):
            frames = cameras.read(finals)
            for key, mark in zip(cameras.frame_keys, marks, strict=True):
                chosen[(*FINAL, *key)] = frames[key]
                if mark is not None:
                    chosen[(*GIVEN, *FINAL, *key)] = mark
        return chosen | cameras.read(values)

    def _block(self, block: Row, length: int) -> Row:
        chosen, cameras = super()._block(block, length), self._cameras
        for prefix, name in ((("next",), FRAME), ((), FIRST_FRAME)):
            if any((*prefix, *key) not in block for key in cameras.keys):
                continue
            values = [block[(*prefix, *key)] for key in cameras.keys]
            rows = [cameras.read([value[row] for value in values]) for row in range(length)]
            for key in rows[0] if name == FRAME else cameras.frame_keys:
                column = (*name, *key[2:]) if key[:2] == FRAME else key
                chosen[column] = without_waiting(stack([row[key] for row in rows]))
        return chosen

    def _filmed(self, active: Value | None) -> Array | None:
        stepped = None if active is None else as_numpy(active)
        if self.turns is None:
            return stepped
        due = self.turns.numbers >= 0
        return due if stepped is None else due & stepped

    def _done(self, row: Row) -> Array:
        source, lanes = self.source, self.lanes
        keys = source.ending_keys
        flags = [as_numpy(as_value(row[key])) for key in keys if row.get(key) is not None]
        masks = np.zeros((max(len(flags), 1), lanes.total), bool)
        for mask, flag in zip(masks, flags, strict=False):
            mask[:] = flag.reshape(min(flag.size, lanes.total), -1).all(1)
        done = masks.any(0) if source.lacks_done else masks.all(0)
        return np.asarray(lanes.pick_flat(done))

    def before_step(self, observe: Observe) -> None:
        super().before_step(observe)
        self._rendered = None

    def _render_late(self, mask: Array | None = None) -> None:
        if self._plan is not None and self.ring is not None and self._plan.takes_late_frame(mask):
            try:
                self.write_event(LATE_FRAME, self._cameras.render())
            except Exception as error:
                self.inbox.fail(error)

    def render_last_frame(self) -> None:
        """Render the latest step if it was skipped, while the env still can."""
        with self.recorder.lock:
            if self.recorder.call is None:
                self._render_late()

    def _before_gap(self, may_render: bool) -> None:
        if may_render:
            self._render_late()
        if self._plan is not None:
            self._plan.gap()

    # Ending clips.

    def dump(self, suffix: str | None, step: int | None) -> None:
        """Deliver the open clips."""
        if (sink := self._sink) is None or self.stages is None:
            return
        deliver = partial(sink.deliver, suffix=suffix, step=step)
        self.render_last_frame()
        if self._plan is not None:
            self._plan.dump()
        while self._finished:
            deliver(*self._finished.pop(0))
        self.catch_up(
            self.stages.release_held, lambda: sink.on_tracks(lambda track: track.dump(deliver))
        )

    def take_paths(self) -> list[Path]:
        """Return the path of each track's latest clip, if it was delivered since the last call."""
        latest, self._sender.latest = self._sender.latest, {}
        order = sorted(latest, key=lambda name: (len(name), name))
        return [path for name in order if (path := latest[name]) is not None]

    def wait_for_logger(self) -> None:
        self._sender.wait()

    def close(self) -> None:
        while self._finished and self._sink is not None:
            self._sink.deliver(*self._finished.pop(0))
        super().close()

    def forget_open(self) -> None:
        super().forget_open()
        self._plan = self._rendered = self._sink = None

    def frames_so_far(self, *, discard: bool) -> Iterator[Frame]:
        """The frames of the current clip, or else of the last one delivered."""
        clips: list[Clip] = []
        with self.recorder.exclusive():
            if self._sink is not None and self.stages is not None:
                track = self._sink.tracks[0]
                self.render_last_frame()
                self.catch_up(self.stages.release_held)
                if self._sender.intake.is_raw and not discard:
                    self.catch_up(lambda: clips.extend(filter(None, [track.clip_so_far()])))
                else:  # An encoder gives up its last frames only by ending the clip.
                    self.catch_up(lambda: track.dump(lambda *done: self._finished.append(done)))
                    clips = [clip for _, clip in self._finished]
                    if self._plan is not None:
                        self._plan.dump()
            self.wait_for_logger()
            self.inbox.deliver()
            latest = [Clip(path, 1.0) for path in self._sender.latest.values() if path]
            for clip in clips or latest[:1]:
                yield from clip.frames()
            while discard and self._finished:
                _, clip = self._finished.pop()
                remove_clip(clip)
                self._sender.release(clip.path)

    def stats(self) -> dict[str, float]:
        return super().stats() | {"clips": self._sender.count}

    def after_fork(self) -> None:
        super().after_fork()
        self._finished = []
        self._sender = self._make_sender()


class Cameras:
    """The cameras of one env. ``prefix`` is where a row has the env's outputs."""

    def __init__(
        self,
        options: ClipOptions,
        converters: list[Converter],
        source: Source,
        lanes: Lanes,
        is_grid: bool,
    ) -> None:
        self.keys = list(options.conversions)
        self._converters = converters
        self._may_render = options.may_render and source.render is not None
        self.are_found = self.renders = self._may_render and source.prefers_render
        self._source = source
        self._lanes = lanes
        self._is_grid = is_grid
        self._present = list(source.observation_keys)
        # The column of each camera's frames.
        self.frame_keys = [(*FRAME, converter.name) for converter in converters]
        # The shapes and dtypes of the latest frames, if nothing needed doing to them.
        self._plain: list[tuple[object, object]] | None = None

    def find(self, row: Row, prefix: Key) -> list[Value]:
        """Decide whether to read the frames or to render them, and return those that are there."""
        values, self._present = [row.get((*prefix, *key)) for key in self.keys], list(row)
        # TorchRL puts the state under "pixels" for a vector env made with from_pixels=True.
        is_state = getattr(values[0], "ndim", 99) - len(self._lanes.batch) < 2
        self.renders = self._may_render and (values[0] is None or is_state)
        for key, value in zip(self.keys, values, strict=True):
            if value is None and not self.renders:
                raise _no_pixels(row, f"There is no {key_name(key)!r} to record")
        self.are_found = True
        return [] if self.renders else values

    @property
    def are_plain(self) -> bool:
        """Whether the latest frames that were read could be copied as they came, lanes aside."""
        return self._plain is not None

    def read(self, values: list[Value]) -> Row:
        """Convert one value for each camera."""
        lanes = self._lanes
        values = [value if type(value) is Objects else as_value(value) for value in values]
        forms = [(getattr(value, "shape", None), getattr(value, "dtype", None)) for value in values]
        if forms == self._plain:
            return dict(zip(self.frame_keys, map(lanes.pick_flat, values), strict=True))
        cameras = []
        for value in values:
            if type(value) is not Objects:
                cameras.append(lanes.pick(value))
            elif all(picture is value[0] for picture in value):
                cameras.append(self._lanes_of(as_value(value[0])))
            else:
                cameras.append(stack([as_value(value[env]) for env in lanes.envs]))
        row, self._plain = self._convert(cameras), None
        is_stack = lanes.span and len(lanes.batch) < 2 and Objects not in map(type, values)
        if is_stack and len(row) == len(cameras) and all(map(operator.is_, row.values(), cameras)):
            self._plain = forms
            return self.read(values)
        return row

    def render(self) -> Row:
        assert self._source.render is not None
        picture = self._source.render(self._lanes.envs)
        if picture is None or (isinstance(picture, list) and any(tile is None for tile in picture)):
            raise _no_pixels(self._present, "There is no 'pixels' key, and render() returned None")
        if isinstance(picture, list) and not picture:  # There is none of this step.
            return {}
        if not isinstance(picture, list):
            return self._convert([self._lanes_of(as_value(picture))])
        frames = [as_value(tile) for tile in picture]
        if len({frame.shape for frame in frames}) > 1:
            raise InputError("The sub-envs render at different sizes. Give each its own recorder.")
        return self._convert([stack(frames)])

    def _lanes_of(self, picture: Value) -> Value:
        """Return the lanes' pictures from one array: a picture per sub-env, or one of them all."""
        lanes = self._lanes
        if lanes.batch and picture.ndim > 3:
            if picture.shape[: len(lanes.batch)] == lanes.batch:
                return lanes.pick(picture)
            if len(picture) == lanes.total:
                return lanes.pick_flat(picture)
        if not self._is_grid and lanes.count > 1:
            raise InputError(
                "The env gives one picture for all its sub-envs, so they cannot have a clip each. "
                "Use make_grid=True, without when, keep or lookback."
            )
        return picture[None]

    def _convert(self, cameras: list[Value]) -> Row:
        row: Row = {}
        for converter, frames in zip(self._converters, cameras, strict=True):
            row[(*FRAME, converter.name)], summary = converter(frames)
            if summary is not None:
                row[(*SUMMARY, converter.name)] = summary
        return row


def _no_pixels(keys: Iterable[Key], problem: str) -> InputError:
    present = ", ".join(sorted(map(key_name, keys)))
    return InputError(
        f"{problem}. The keys present are: {present}. Name the pixels with in_keys=, or create "
        "the env with render_mode='rgb_array' so that the recorder can render it."
    )
