"""Finds or renders the frames of one moment, and converts them for the ring."""

from __future__ import annotations

import math
from typing import Any

import torch

from recordkit._util.dtypes import Key, key_name
from recordkit.capture.frames import Converter, Tiles
from recordkit.capture.tensors import Lanes, as_tensor
from recordkit.errors import InputError
from recordkit.pipeline.events import EVIDENCE, FRAME
from recordkit.pipeline.rows import Row
from recordkit.pipeline.source import Moment
from recordkit.recorders.video.options import ClipOptions


class Cameras:
    """The cameras of one env. ``prefix`` is where a moment has the env's outputs."""

    def __init__(
        self, options: ClipOptions, converters: list[Converter], lanes: Lanes, is_grid: bool
    ) -> None:
        self.converters = converters
        self.are_found = False
        self.renders = False
        self._keys = list(options.looks)
        self._may_render = options.may_render
        self._lanes = lanes
        self._is_grid = is_grid
        self._columns = math.ceil(math.sqrt(lanes.count)) if is_grid else 1
        self._ready: dict[Any, bool] = {}

    def find(self, moment: Moment, prefix: Key) -> list[Any]:
        """Decide whether to read the frames or to render them, and return those that are there."""
        values = [moment.get((*prefix, *key)) for key in self._keys]
        # TorchRL puts the state under "pixels" for a vector env made with from_pixels=True.
        first = values[0]
        is_state = isinstance(first, torch.Tensor) and first.ndim - len(self._lanes.batch) < 2
        wants_render = self._may_render and (first is None or is_state)
        self.renders = wants_render and moment.renderer() is not None
        for key, value in zip(self._keys, values, strict=True):
            if value is None and not self.renders:
                raise _no_pixels(moment, f"There is no {key_name(key)!r} to record")
        self.are_found = True
        return values

    def read(self, moment: Moment, prefix: Key) -> Row:
        lanes, values = self._lanes, [moment.get(prefix + key) for key in self._keys]
        if len(values) == 1 and isinstance(value := values[0], torch.Tensor):
            form = (value.shape, value.dtype)
            if form not in self._ready:
                is_stack = lanes.is_everything and self._columns == 1 and len(lanes.batch) < 2
                self._ready[form] = is_stack and self.converters[0].leaves_alone(lanes.pick(value))
            if self._ready[form]:  # The usual case, in which the frame is only copied.
                return {(*FRAME, self.converters[0].name): value}
        frames = []
        for key, value in zip(self._keys, values, strict=True):
            if value is None:
                raise InputError(
                    f"{key_name(key)!r} was there before, but is missing from this step."
                )
            if type(value) is not list:
                frames.append(lanes.pick(value))
            elif all(each is value[0] for each in value):
                frames.append(self._one_for_all(as_tensor(value[0])))
            else:
                frames.append(torch.stack([as_tensor(value[env]) for env in lanes.envs]))
        return self._convert(frames)

    def render(self, moment: Moment) -> Row:
        render = moment.renderer()
        picture = render(self._lanes.envs) if render else None
        if picture is None or (isinstance(picture, list) and any(each is None for each in picture)):
            raise _no_pixels(moment, "There is no 'pixels' key, and render() returned None")
        if not isinstance(picture, list):
            return self._convert([self._one_for_all(as_tensor(picture))])
        frames = [as_tensor(each) for each in picture]
        if len({frame.shape for frame in frames}) > 1:
            raise InputError("The sub-envs render at different sizes. Give each its own recorder.")
        return self._convert([frames[0][None] if len(frames) == 1 else torch.stack(frames)])

    def _one_for_all(self, picture: torch.Tensor) -> torch.Tensor:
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

    def _convert(self, cameras: list[torch.Tensor]) -> Row:
        row: Row = {}
        for converter, frames in zip(self.converters, cameras, strict=True):
            frames, evidence = converter(frames)
            row[(*FRAME, converter.name)] = Tiles(frames, min(self._columns, len(frames)))
            if evidence is not None:
                row[(*EVIDENCE, converter.name)] = evidence
        return row


def _no_pixels(moment: Moment, problem: str) -> InputError:
    present = ", ".join(sorted(key_name(key) for key in moment.leaves()))
    return InputError(
        f"{problem}. The keys present are: {present}. Name the pixels with in_keys=, or create "
        "the env with render_mode='rgb_array' so that the recorder can render it."
    )
