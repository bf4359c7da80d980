"""Finds or renders the frames of one reset or step, and converts them for the ring."""

from __future__ import annotations

import operator
import threading
from collections.abc import Iterable, Sequence

import numpy as np

from recordkit._base.arrays import Value, as_value, stack
from recordkit._base.dtypes import Array, Key, key_name
from recordkit.errors import InputError
from recordkit.pictures.conversion import Converter
from recordkit.sinks.video.chooser import FrameChooser, Rules
from recordkit.sinks.video.options import ClipOptions
from recordkit.tape.batch import FRAME, SUMMARY
from recordkit.tape.source import Lanes, Objects, Row, Source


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


class RenderPlan:
    """The env's thread's forecast of which frames the clips will keep.

    It runs the tracks' choosers ahead of them, with ``True`` for a frame.
    """

    def __init__(self, rules: Rules, groups: Sequence[slice]) -> None:
        self._groups = groups
        self._choosers: list[FrameChooser[bool]] = [FrameChooser(rules) for _ in groups]
        self._thread = threading.get_ident()

    def _by_clip(self, mask: Array | None, test: np.ufunc) -> list[bool]:
        """For each clip, whether any or all of its lanes are in the mask."""
        if mask is None:
            return [True] * len(self._groups)
        return test.reduce(mask.reshape(len(self._groups), -1), 1).tolist()  # type: ignore[no-any-return]

    def reset(self, mask: Array | None, is_gap: bool) -> bool:
        """Note a reset, and return whether to render it. A grid shows only resets of all lanes."""
        is_wanted = False
        some, every = self._by_clip(mask, np.logical_or), self._by_clip(mask, np.logical_and)
        for chooser, has_some, has_all in zip(self._choosers, some, every, strict=True):
            if has_all and is_gap:
                chooser.first = True
            elif has_all:
                chooser.reset(True)
            is_wanted |= has_some and chooser.first is not None
        return is_wanted

    def step(self, active: Array | None, done: Array, is_stale: bool) -> bool:
        """Note a step, and return whether to render it. ``FrameChooser`` explains ``is_stale``."""
        self._thread = threading.get_ident()
        is_done = self._by_clip(done if active is None else done & active, np.logical_and)
        moved = zip(self._choosers, is_done, self._by_clip(active, np.logical_or), strict=True)
        stepping = [(chooser, ends) for chooser, ends, has_moved in moved if has_moved]
        is_wanted = any(chooser.wants(ends) for chooser, ends in stepping)
        for chooser, ends in stepping:
            chooser.step(is_wanted or None, ends, is_stale)
        return is_wanted

    def takes_late_frame(self, mask: Array | None) -> bool:
        """Whether to render the latest step now, because the clips of these lanes may end with it.

        Only the thread that steps the env can: a GL context belongs to one thread.
        """
        ending = zip(self._choosers, self._by_clip(mask, np.logical_and), strict=True)
        is_needed = any(ends and chooser.lacks_last_frame for chooser, ends in ending)
        if not is_needed or self._thread != threading.get_ident():
            return False
        for chooser in self._choosers:
            chooser.late_frame(True)
        return True

    def gap(self) -> None:
        for chooser in self._choosers:
            chooser.gap()

    def dump(self) -> None:
        for chooser in self._choosers:
            chooser.dump()
