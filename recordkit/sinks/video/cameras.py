"""Finds or renders the frames of one reset or step, and converts them for the ring."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from recordkit._base.arrays import Value, as_value, stack
from recordkit._base.dtypes import Key, key_name
from recordkit.errors import InputError
from recordkit.pictures.conversion import Converter
from recordkit.sinks.video.options import ClipOptions
from recordkit.tape.batch import FRAME, SUMMARY
from recordkit.tape.lanes import Lanes
from recordkit.tape.source import Keys, Objects, Row, Source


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
        # The shape and dtype of a frame that needs nothing done to it.
        self._plain: tuple[Any, Any] | None = None
        self._plain_keys: Keys = ((*FRAME, converters[0].name),)

    def find(self, row: dict[Key, Any], prefix: Key) -> list[Any]:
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

    def read(self, values: Any) -> Row:
        """Convert one value for each camera."""
        lanes, first = self._lanes, values[0]
        if type(first) is not Objects and (first.shape, first.dtype) == self._plain:
            return self._plain_keys, values
        cameras = []
        for value in values:
            if type(value) is not Objects:
                cameras.append(lanes.pick(value))
            elif all(each is value[0] for each in value):
                cameras.append(self._one_for_all(as_value(value[0])))
            else:
                cameras.append(stack([as_value(value[env]) for env in lanes.envs]))
        keys, frames = self._convert(cameras)
        is_stack = lanes.is_everything and len(lanes.batch) < 2 and type(first) is not Objects
        if is_stack and len(frames) == 1 and frames[0] is cameras[0]:
            self._plain = (first.shape, first.dtype)
            return self._plain_keys, values
        return keys, frames

    def render(self) -> Row:
        assert self._source.render is not None
        picture = self._source.render(self._lanes.envs)
        if picture is None or (isinstance(picture, list) and any(each is None for each in picture)):
            raise _no_pixels(self._present, "There is no 'pixels' key, and render() returned None")
        if isinstance(picture, list) and not picture:  # There is none of this step.
            return (), ()
        if not isinstance(picture, list):
            return self._convert([self._one_for_all(as_value(picture))])
        frames = [as_value(each) for each in picture]
        if len({frame.shape for frame in frames}) > 1:
            raise InputError("The sub-envs render at different sizes. Give each its own recorder.")
        return self._convert([stack(frames)])

    def _one_for_all(self, picture: Value) -> Value:
        """One array from the whole batch: a picture per sub-env, or one picture of them all."""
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
        row = {}
        for converter, frames in zip(self._converters, cameras, strict=True):
            row[(*FRAME, converter.name)], summary = converter(frames)
            if summary is not None:
                row[(*SUMMARY, converter.name)] = summary
        return tuple(row), list(row.values())


def _no_pixels(keys: Iterable[Key], problem: str) -> InputError:
    present = ", ".join(sorted(map(key_name, keys)))
    return InputError(
        f"{problem}. The keys present are: {present}. Name the pixels with in_keys=, or create "
        "the env with render_mode='rgb_array' so that the recorder can render it."
    )
