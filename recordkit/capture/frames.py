"""Turns what a pixel pipeline produces into uint8 RGB, on the frame's own device."""

from __future__ import annotations

import colorsys
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from recordkit._util.dtypes import Array
from recordkit.capture.layout import LAYOUTS, guess_layout, to_channels_last
from recordkit.capture.transfer import copy_into
from recordkit.errors import InputError, one_of, require, whole_number
from recordkit.video.pixels import UNIT_LIMIT


@dataclass(frozen=True)
class Look:
    """How one camera's values become a picture."""

    layout: str | None = None
    value_range: tuple[float, float] | None = None
    colormap: Any = None
    center_crop: int | None = None
    size: int | tuple[int, int] | None = None

    def __post_init__(self) -> None:
        one_of("layout", self.layout, (None, *LAYOUTS))
        if self.center_crop:
            whole_number("center_crop", self.center_crop)
        if self.size is not None:
            sides = self.size if isinstance(self.size, tuple | list) else (self.size, self.size)
            if len([whole_number("size", side) for side in sides]) != 2:
                raise InputError(f"size is the longer side, or (height, width); got {self.size!r}.")
        if self.value_range is not None:
            bounds = np.asarray(self.value_range)
            numeric = bounds.shape == (2,) and bounds.dtype.kind in "iuf"
            if not (numeric and np.isfinite(bounds).all() and bounds[0] < bounds[1]):
                raise InputError(f"value_range must be (low, high), got {self.value_range!r}.")
        if self.colormap is not None:
            _colours(self.colormap)


def _colours(colormap: Any) -> Array:
    """A table of RGB rows, from a name or from the user's own."""
    if not isinstance(colormap, str):
        table: Array = np.asarray(colormap)
        if table.shape[1:] != (3,) or table.dtype.kind not in "iu" or not len(table):
            raise InputError("colormap must be a name, or rows of (red, green, blue) in 0..255.")
        return np.asarray(table.clip(0, 255), dtype=np.uint8)
    if colormap == "palette":
        # Golden-ratio steps keep neighbouring ids far apart in hue. Id 0 is the background.
        hsv = [(i * 0.618034 % 1, (0.9, 0.6)[i % 2], (1, 0.85, 0.7)[i % 3]) for i in range(255)]
        rgb: Any = [(0.15, 0.15, 0.15), *(colorsys.hsv_to_rgb(*colour) for colour in hsv)]
        return np.array(np.multiply(rgb, 255), np.uint8)
    colormaps = require("matplotlib", "plots").colormaps
    if colormap not in colormaps:
        raise InputError(
            f"Unknown colormap {colormap!r}. Use 'palette' for ids, or a matplotlib name such as "
            "'viridis' or 'turbo' together with value_range."
        )
    return np.array(colormaps[colormap](np.linspace(0, 1, 256), bytes=True)[:, :3])


class Tiles:
    """Frames ``[N, H, W, 3]`` that write themselves into a grid ``[rows, H, columns, W, 3]``."""

    dtype = torch.uint8
    __slots__ = ("_frames", "device", "shape")

    def __init__(self, frames: torch.Tensor, columns: int) -> None:
        count, height, width, _ = frames.shape
        self._frames = frames
        self.device = frames.device
        self.shape: tuple[int, ...] = (-(-count // columns), height, columns, width, 3)

    def fill(self, slot: torch.Tensor) -> None:
        frames, columns = self._frames, self.shape[2]
        if columns == 1:
            copy_into(slot[:, :, 0], frames)
            return
        cells = slot.transpose(1, 2)
        rows, rest = divmod(len(frames), columns)
        copy_into(cells[:rows], torch.unflatten(frames[: rows * columns], 0, (rows, columns)))
        if rest:
            copy_into(cells[rows, :rest], frames[rows * columns :])


class Converter:
    """Converts one camera. It never reads a value on the host.

    So for anything but plain uint8 it also returns ``evidence``, which the worker judges:
    the lowest and highest value, whether any was NaN, whether any had a fraction, and the scale
    that was applied.
    """

    def __init__(self, name: str, look: Look) -> None:
        self.name = name
        self.look = look
        self._layouts: dict[torch.Size, str] = {}
        self._peak: torch.Tensor | None = None
        self._table: torch.Tensor | None = None

    def __call__(self, frames: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """``[N, ...]`` to uint8 ``[N, H, W, 3]``, perhaps as a view."""
        look = self.look
        layout = self._layouts.get(frames.shape)
        if layout is None:
            layout = look.layout or guess_layout(tuple(frames.shape[1:]), self.name)
            self._check(to_channels_last(frames, layout, self.name))
            self._layouts[frames.shape] = layout
        frames = to_channels_last(frames, layout, self.name)
        if look.center_crop:
            frames = _crop(frames, look.center_crop)
        evidence = None
        if look.colormap is not None and look.value_range is None:
            frames = self._look_up(frames.long())
        else:
            if frames.dtype != torch.uint8 or look.value_range is not None:
                frames, evidence = self._to_bytes(frames.detach())
            if look.colormap is not None:
                frames = self._look_up(frames.long(), stretch=True)
        if look.size is not None:
            frames = _resize(frames, look.size)
        return frames.expand(-1, -1, -1, 3) if frames.shape[-1] == 1 else frames, evidence

    def leaves_alone(self, frames: torch.Tensor) -> bool:
        """Whether ``[N, ...]`` is uint8 RGB already, with nothing to be done to it."""
        return self(frames)[0] is frames

    def _check(self, frames: torch.Tensor) -> None:
        look, single = self.look, frames.shape[-1] == 1
        ids = not frames.is_floating_point()
        if frames.is_complex():
            raise InputError(f"{self.name!r} is complex, so it is not a picture.")
        if look.colormap is not None and not single:
            raise InputError(f"colormap needs one channel, but {self.name!r} has colours.")
        if look.value_range is not None:
            return
        if look.colormap is not None:
            if ids and (not isinstance(look.colormap, str) or look.colormap == "palette"):
                return
            raise InputError(f"To show {self.name!r} through colormap, also pass value_range.")
        wide_integers = ids and frames.dtype not in (torch.uint8, torch.bool)
        if single and (wide_integers or (not ids and "depth" in self.name.lower())):
            raise InputError(
                f"{self.name!r} is one channel of {frames.dtype}, so its brightness has no known "
                "scale. For depth pass value_range=(near, far), with colormap='viridis' if you "
                "like; for segmentation ids pass colormap='palette'."
            )

    def _to_bytes(self, frames: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        whole = not frames.is_floating_point() and frames.dtype != torch.bool
        values = frames.float()
        has_nan = values.sum().isnan().float()
        values = values.nan_to_num(0.0)
        low, high = values.amin(), values.amax()
        if self.look.value_range is not None:
            bottom, top = self.look.value_range
            fraction = scale = torch.zeros_like(low)
            values.sub_(bottom).mul_(255 / (top - bottom))
        else:
            # Only one channel can be depth, which is what the fraction helps to tell.
            fraction = values.frac().amax() if values.shape[-1] == 1 else torch.zeros_like(low)
            known = self._peak is not None and self._peak.device == high.device
            self._peak = torch.maximum(self._peak, high) if known else high  # type: ignore[arg-type]
            scale = torch.where(self._peak > (-math.inf if whole else UNIT_LIMIT), 1.0, 255.0)
            values.mul_(scale)
        evidence = torch.stack([low, high, has_nan, fraction, scale.float()])
        return values.clamp_(0, 255).round_().to(torch.uint8), evidence

    def _look_up(self, indices: torch.Tensor, *, stretch: bool = False) -> torch.Tensor:
        if self._table is None or self._table.device != indices.device:
            table = _colours(self.look.colormap)
            if stretch:
                table = table[np.linspace(0, len(table) - 1, 256).round().astype(int)]
            self._table = torch.from_numpy(table).to(indices.device, non_blocking=True)
        return self._table[indices[..., 0] % len(self._table)]


def _crop(frames: torch.Tensor, side: int) -> torch.Tensor:
    rows, columns = (max(side - length, 0) for length in frames.shape[1:3])
    if rows or columns:  # As torchvision does: a frame that is too small gets a black border.
        margins = (0, 0, columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)
        frames = functional.pad(frames, margins)
    top, left = (round((length - side) / 2) for length in frames.shape[1:3])
    return frames[:, top : top + side, left : left + side]


def _resize(frames: torch.Tensor, size: int | tuple[int, int]) -> torch.Tensor:
    height, width = frames.shape[1:3]
    if not isinstance(size, tuple | list):
        ratio = size / max(height, width)
        size = (max(1, round(height * ratio)), max(1, round(width * ratio)))
    planes = frames.permute(0, 3, 1, 2)
    if size[0] >= height and size[1] >= width:  # Enlarged pixels stay crisp.
        planes = functional.interpolate(planes, size, mode="nearest-exact")
    elif planes.is_cpu:  # Only the CPU can filter uint8, and it is several times faster.
        planes = functional.interpolate(planes, size, mode="bilinear", antialias=True)
    else:
        planes = functional.interpolate(planes.float(), size, mode="bilinear", antialias=True)
        planes = planes.round_().to(torch.uint8)
    return planes.permute(0, 2, 3, 1)
