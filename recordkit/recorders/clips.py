"""The env's side of video: finds or renders the frames, and converts them into the ring."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from recordkit.capture.frames import Converter, Look, Tiles
from recordkit.capture.tensors import as_tensor, on_host
from recordkit.dtypes import Key, as_key, key_name
from recordkit.errors import InputError, whole_number
from recordkit.loggers.access import as_client, video_intake
from recordkit.recorders.base import Recorder, Row
from recordkit.recorders.clip_sink import ClipSink
from recordkit.recorders.delivery import Courier
from recordkit.recorders.events import EVIDENCE, FRAME, Kind
from recordkit.recorders.selection import Selection
from recordkit.recorders.source import Moment, Source
from recordkit.video.clip import Clip
from recordkit.video.encoder import Encoding, Frame, checked_fps
from recordkit.video.overlay import Overlay

PIXELS: Key = ("pixels",)
# Each open clip holds a file and an encoder.
_MAX_CLIPS = 256
# Values with more elements per sub-env are pictures, which keep= and trigger= are not shown.
_SMALL_VALUE = 4096
_LOOK_OPTIONS = ("layout", "value_range", "colormap", "center_crop", "size")


@dataclass(frozen=True)
class ClipOptions:
    tag: str
    looks: dict[Key, Look]
    may_render: bool = True
    make_grid: bool | None = None
    fps: float | None = None
    dump_on_done: bool = False
    dump_on_reset: bool = True
    part_frames: int = 1000
    overlay: Overlay | None = None
    encoding: Encoding = field(default_factory=Encoding)
    log_kwargs: dict[str, Any] = field(default_factory=dict)


def clip_recorder(
    logger: Any, tag: Any, in_keys: Sequence[Any] | None, selection: Selection, **kwargs: Any
) -> Callable[[], ClipRecorder]:
    """Check the arguments that the adapters share, and return a picklable factory."""
    logger = as_client(logger, "log_video") if logger is not None else None
    if not (isinstance(tag, str) and tag) and not (tag is None and logger is None):
        raise InputError(f"tag must be a non-empty string that names the clips, got {tag!r}.")
    keys = [PIXELS] if in_keys is None else [as_key(key) for key in in_keys]
    if not keys:
        raise InputError("in_keys is empty. Name the pixel keys, or leave it out.")
    looks = _looks(keys, {name: kwargs.pop(name, None) for name in _LOOK_OPTIONS})
    fps = kwargs.pop("fps", None)
    own = {
        "make_grid": kwargs.pop("make_grid", None),
        "dump_on_done": kwargs.pop("dump_on_done", False),
        # With no logger the frames are there for to_animation(), so a reset must not drop them.
        "dump_on_reset": kwargs.pop("dump_on_reset", True) and logger is not None,
        "part_frames": whole_number("part_frames", kwargs.pop("part_frames", 1000)),
        "overlay": Overlay.from_option(kwargs.pop("overlay", None)),
        "fps": None if fps is None else checked_fps("fps", fps),
    }
    upstream = {name: kwargs[name] for name in ("video_codec", "options") if name in kwargs}
    encoding = Encoding.take_from(kwargs)
    if logger is not None and video_intake(logger) is None:
        kwargs |= upstream | ({} if fps is None else {"fps": fps})
    else:
        kwargs.pop("format", None)
        if kwargs:
            raise TypeError(f"Unknown recorder argument(s): {', '.join(sorted(kwargs))}.")
    if selection.by_episode and own["make_grid"]:
        raise InputError(
            "when, keep and lookback choose episodes, but a grid shows many at once. Drop "
            "make_grid=True, or use when=Every.steps(n) with max_frames."
        )
    if logger is not None and not own["dump_on_reset"] and (selection.keep or selection.lookback):
        raise InputError("keep and lookback deliver clips by themselves: drop dump_on_reset=False.")
    options = ClipOptions(
        tag or "video", looks, keys == [PIXELS], encoding=encoding, log_kwargs=kwargs, **own
    )
    return partial(ClipRecorder, selection, logger, options)


def where(paths: list[Path], recorders: Sequence[ClipRecorder]) -> Path | list[Path] | None:
    """What ``dump()`` returns. Its type follows from the options, not from what was recorded."""
    several = any(len(r.converters) > 1 or (not r.is_grid and r.lanes.count > 1) for r in recorders)
    return paths if several else paths[-1] if paths else None


def _looks(keys: list[Key], options: dict[str, Any]) -> dict[Key, Look]:
    """Each option is one value for all cameras, or a dict by key."""
    by_key = {}
    for name, value in options.items():
        if isinstance(value, Mapping):
            by_key[name] = {as_key(key): each for key, each in value.items()}
            if unknown := set(by_key[name]) - set(keys):
                raise InputError(
                    f"{name} names {key_name(unknown.pop())!r}, which is not in in_keys."
                )
        else:
            by_key[name] = dict.fromkeys(keys, value)
    return {key: Look(**{name: by_key[name].get(key) for name in options}) for key in keys}


class ClipRecorder(Recorder[ClipSink]):
    chunk_bytes = 8 << 20
    max_default_budget = 128 << 20
    advice = (
        "The encoder is what slows it. Record fewer or smaller frames (skip=, size=, envs=, "
        "when=), or pass preset='ultrafast'."
    )

    def __init__(self, selection: Selection, logger: Any, options: ClipOptions) -> None:
        super().__init__(selection, logger)
        self.options = options
        self.courier = Courier(logger, self.inbox, options.log_kwargs)
        self.converters = [Converter(key_name(key), look) for key, look in options.looks.items()]
        self.renders = False
        self.is_grid = False
        self._keys: list[Key] | None = None
        self._extra_keys: tuple[Key, ...] | None = None
        self._columns = 1
        self._ready: dict[Any, bool] = {}
        self._ages = np.zeros(1, np.int64)
        self._skipped_on: int | None = None
        self._checks_first_frame = False
        self._has_dumped = self._has_dumped_early = False
        self._finished: list[tuple[str, Clip]] = []

    def bind(self, source: Source) -> None:
        super().bind(source)
        count, grid = self.lanes.count, self.options.make_grid
        self.is_grid = not self.selection.by_episode if grid is None else grid
        if not self.is_grid and count * len(self.converters) > _MAX_CLIPS:
            self.is_bound = False
            raise InputError(
                f"A clip for each of {count} sub-envs is too many at once (at most {_MAX_CLIPS}). "
                "Pick some with envs=[0, 1, 2, 3], or tile them with make_grid=True and size=."
            )
        self._columns = math.ceil(math.sqrt(count)) if self.is_grid else 1
        self._ages = np.zeros(1 if self.is_grid else count, np.int64)
        self._keys = self._extra_keys = None
        self._ready = {}

    def _make_sink(self) -> ClipSink:
        return ClipSink(self)

    def _begin_row(self, moment: Moment, mask: torch.Tensor | None) -> Row:
        if self._keys is None:
            self._find_cameras(moment, ())
        self._skipped_on = None
        if not self.renders:
            return self._pictures([moment.get(key) for key in self._keys or ()])
        visible = None if mask is None else on_host(mask)
        if self.is_grid and visible is not None and not visible.all():
            return {}  # A grid shows one frame per step, and none for the reset of a part.
        self._ages[slice(None) if visible is None or self.is_grid else visible] = 0
        self._has_dumped = self._has_dumped_early = False
        return self._rendered(moment)

    def _step_row(self, moment: Moment) -> Row:
        if self._keys is None:
            self._find_cameras(moment, ("next",))
        if self._extra_keys is None:
            self._extra_keys = self._find_extra_keys(moment)
        row = self._flags(moment, self._extra_keys)
        if not self.renders:
            return row | self._pictures([moment.get(("next", *key)) for key in self._keys or ()])
        return row | self._rendered(moment) if self._is_worth_rendering(row) else row

    def begin(self, moment: Moment | None, mask: torch.Tensor | None) -> None:
        super().begin(moment, mask)
        if self._checks_first_frame:
            # Costs nothing on the CPU, and a wrong range is then reported at the first frame.
            self._checks_first_frame = False
            super().commit()

    def _find_cameras(self, moment: Moment, prefix: Key) -> None:
        keys = list(self.options.looks)
        values = [moment.get((*prefix, *key)) for key in keys]
        # TorchRL puts the state under "pixels" for a vector env made with from_pixels=True.
        is_state = (
            isinstance(values[0], torch.Tensor) and values[0].ndim - len(self.source.batch) < 2
        )
        self.renders = self.options.may_render and (values[0] is None or is_state)
        if self.renders and moment.renderer() is None:
            self.renders = False
        if not self.renders and any(value is None for value in values):
            missing = next(key for key, value in zip(keys, values, strict=True) if value is None)
            raise self._no_pixels(moment, f"There is no {key_name(missing)!r} to record")
        self._keys = keys
        self._checks_first_frame = any(
            isinstance(v, torch.Tensor) and v.is_cpu and v.dtype != torch.uint8 for v in values
        )

    def _no_pixels(self, moment: Moment, problem: str) -> InputError:
        present = ", ".join(sorted(key_name(key) for key in moment.leaves()))
        return InputError(
            f"{problem}. The keys present are: {present}. Name the pixels with in_keys=, or create "
            "the env with render_mode='rgb_array' so that the recorder can render it."
        )

    def _find_extra_keys(self, moment: Moment) -> tuple[Key, ...]:
        """The values besides frames that the overlay, ``keep`` or the trigger will look at."""
        keys: list[Key] = []
        if overlay := self.options.overlay:
            for key in overlay.named_keys:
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
        is_capped = is_one_episode and not self._has_windows and not self._has_dumped_early
        if limit and is_capped and (ages > limit * skip).all():
            return False
        if starts_clip or (ages % skip == 0).any() or done[due].any():
            return True
        self._skipped_on = threading.get_ident()
        return False

    def _rendered(self, moment: Moment) -> Row:
        render = moment.renderer()
        picture = render(self.lanes.envs) if render else None
        if picture is None or (isinstance(picture, list) and any(each is None for each in picture)):
            raise self._no_pixels(moment, "There is no 'pixels' key, and render() returned None")
        if not isinstance(picture, list):
            return self._convert([self._one_for_all(as_tensor(picture))])
        frames = [as_tensor(each) for each in picture]
        if len({frame.shape for frame in frames}) > 1:
            raise InputError("The sub-envs render at different sizes. Give each its own recorder.")
        return self._convert([frames[0][None] if len(frames) == 1 else torch.stack(frames)])

    def _one_for_all(self, picture: torch.Tensor) -> torch.Tensor:
        """One array from the whole batch: a picture per sub-env, or one picture of them all."""
        if self.source.batch and picture.ndim > 3:
            if picture.shape[: len(self.source.batch)] == self.source.batch:
                return self.lanes.pick(picture)
            if len(picture) == self.lanes.total:
                return self.lanes.pick_flat(picture)
        if not self.is_grid and self.lanes.count > 1:
            raise InputError(
                "The env gives one picture for all its sub-envs, so they cannot have a clip each. "
                "Use make_grid=True, without when, keep or lookback."
            )
        return picture[None]

    def _pictures(self, values: list[Any]) -> Row:
        if len(values) == 1 and isinstance(value := values[0], torch.Tensor):
            form = (value.shape, value.dtype)
            if form not in self._ready:
                is_stack = (
                    self.lanes.is_everything and self._columns == 1 and len(self.lanes.batch) < 2
                )
                self._ready[form] = is_stack and self.converters[0].leaves_alone(
                    self.lanes.pick(value)
                )
            if self._ready[form]:  # The usual case, in which the frame is only copied.
                return {(*FRAME, self.converters[0].name): value}
        frames = []
        for key, value in zip(self._keys or (), values, strict=True):
            if value is None:
                raise InputError(
                    f"{key_name(key)!r} was there before, but is missing from this step."
                )
            if type(value) is not list:
                frames.append(self.lanes.pick(value))
            elif all(each is value[0] for each in value):
                frames.append(self._one_for_all(as_tensor(value[0])))
            else:
                frames.append(torch.stack([as_tensor(value[env]) for env in self.lanes.envs]))
        return self._convert(frames)

    def _convert(self, cameras: list[torch.Tensor]) -> Row:
        row: Row = {}
        for converter, frames in zip(self.converters, cameras, strict=True):
            frames, evidence = converter(frames)
            row[(*FRAME, converter.name)] = Tiles(frames, min(self._columns, len(frames)))
            if evidence is not None:
                row[(*EVIDENCE, converter.name)] = evidence
        return row

    @property
    def owes_frame(self) -> bool:
        """Whether the latest step went unrendered, and this is the thread that can render it."""
        return self._skipped_on == threading.get_ident() and not self.paused

    def render_late(self, moment: Moment) -> None:
        """Render the latest step after all, because an episode or a clip ends with it."""
        with self.exclusive():
            self._skipped_on = None
            if self._session is not None:
                self._write(Kind.LATE_FRAME, self._rendered(moment))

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
