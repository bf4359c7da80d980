"""Turns what a pixel pipeline produces into uint8 RGB, on the frame's own device."""

from __future__ import annotations

import colorsys
import math
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from recordkit._base.arrays import Value, as_tensor, dtype_name
from recordkit._base.dtypes import Array
from recordkit._base.values import is_tensor
from recordkit.errors import InputError, one_of, require, whole_number
from recordkit.pictures.encoder import MAX_SIDE
from recordkit.pictures.layout import LAYOUTS, guess_layout, to_channels_last
from recordkit.pictures.pixels import UNIT_LIMIT


@dataclass(frozen=True)
class Conversion:
    """The options by which one camera's values become a picture."""

    layout: str | None = None
    value_range: tuple[float, float] | None = None
    colormap: ArrayLike | None = None  # A name, or rows of RGB.
    center_crop: int | None = None
    size: int | tuple[int, int] | None = None

    def __post_init__(self) -> None:
        one_of("layout", self.layout, (None, *LAYOUTS))
        if self.center_crop:
            _check_side("center_crop", self.center_crop)
        if self.size is not None:
            sides = self.size if isinstance(self.size, tuple | list) else (self.size, self.size)
            for side in sides:
                _check_side("size", side)
            if len(sides) != 2:
                raise InputError(f"size is the longer side, or (height, width); got {self.size!r}.")
        if self.value_range is not None:
            bounds = np.asarray(self.value_range)
            is_pair = bounds.shape == (2,) and bounds.dtype.kind in "iuf"
            if not (is_pair and np.isfinite(bounds).all() and bounds[0] < bounds[1]):
                raise InputError(f"value_range must be (low, high), got {self.value_range!r}.")
        if self.colormap is not None:
            _colour_table(self.colormap)


def _check_side(name: str, pixels: int) -> None:
    if whole_number(name, pixels) > MAX_SIDE:
        raise InputError(
            f"{name} can be at most {MAX_SIDE:,} pixels, a video's limit; got {pixels}."
        )


def _colour_table(colormap: object) -> Array:
    """A table of RGB rows, from a colormap's name or from the user's own rows."""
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


class Converter:
    """The converter of one camera's frames, with numpy or on the tensor's own device.

    It never waits for a device. So for anything but plain uint8 it also returns a summary of the
    values, which the worker checks: the lowest and highest, whether any was NaN, whether any had a
    fraction, and the scale that was applied.
    """

    def __init__(self, name: str, conversion: Conversion) -> None:
        self.name = name
        self.conversion = conversion
        self._layouts: dict[tuple[int, ...], str] = {}
        self._peak: Value | None = None
        self._table: Value | None = None

    def __call__(self, frames: Value) -> tuple[Value, Value | None]:
        """Return ``[N, ...]`` as uint8 ``[N, H, W, 1 or 3]``, perhaps a view, and the summary."""
        conversion = self.conversion
        layout = self._layouts.get(frames.shape)
        if layout is None:
            layout = conversion.layout or guess_layout(tuple(frames.shape[1:]), self.name)
            self._check(to_channels_last(frames, layout, self.name))
            self._layouts[frames.shape] = layout
        frames = to_channels_last(frames, layout, self.name)
        if conversion.center_crop:
            frames = _crop(frames, conversion.center_crop)
        summary = None
        if conversion.colormap is not None and conversion.value_range is None:
            frames = self._look_up(frames)
        else:
            if dtype_name(frames) != "uint8" or conversion.value_range is not None:
                with np.errstate(all="ignore"):
                    frames, summary = self._to_bytes(frames)
            if conversion.colormap is not None:
                frames = self._look_up(frames, stretch=True)
        if conversion.size is not None:
            frames = _resize(frames, conversion.size)
        return frames, summary

    def _check(self, frames: Value) -> None:
        colormap, dtype = self.conversion.colormap, dtype_name(frames)
        is_float, has_one_channel = "float" in dtype, frames.shape[-1] == 1
        if not (is_float or "int" in dtype or dtype == "bool"):
            raise InputError(f"{self.name!r} is {dtype}, so it is not a picture.")
        if colormap is not None and not has_one_channel:
            raise InputError(f"colormap needs one channel, but {self.name!r} has colours.")
        if self.conversion.value_range is not None:
            return
        if colormap is not None:
            is_for_ids = not isinstance(colormap, str) or colormap == "palette"
            if is_for_ids and not is_float:
                return
            raise InputError(f"To show {self.name!r} through colormap, also pass value_range.")
        lacks_scale = "depth" in self.name.lower() if is_float else dtype not in ("uint8", "bool")
        if has_one_channel and lacks_scale:
            raise InputError(
                f"{self.name!r} is one channel of {dtype}, so its brightness has no known "
                "scale. For depth pass value_range=(near, far), with colormap='viridis' if you "
                "like; for segmentation ids pass colormap='palette'."
            )

    def _to_bytes(self, frames: Value) -> tuple[Value, Value]:
        library = _library(frames)
        values = _cast(frames, "float32")
        has_nan = library.isnan(values.sum())
        values = library.nan_to_num(values)
        low, high = library.amin(values), library.amax(values)
        fraction = scale = library.zeros_like(low)
        if self.conversion.value_range is not None:
            bottom, top = self.conversion.value_range
            values -= bottom
            values *= 255 / (top - bottom)
        else:
            if values.shape[-1] == 1:  # Only one channel can be depth, which fractions give away.
                fraction = library.amax(values % 1)
            has_peak = self._peak is not None and _on_same_device(self._peak, high)
            self._peak = library.maximum(self._peak, high) if has_peak else high
            limit = -math.inf if "int" in dtype_name(frames) else UNIT_LIMIT
            scale = library.where(self._peak > limit, 1.0, 255.0)
            values *= scale
        summary = [_cast(number, "float32") for number in (low, high, has_nan, fraction, scale)]
        library.round(library.clip(values, 0, 255, out=values), out=values)
        return _cast(values, "uint8"), library.stack(summary)

    def _look_up(self, indices: Value, *, stretch: bool = False) -> Value:
        if self._table is None or not _on_same_device(self._table, indices):
            table: Value = _colour_table(self.conversion.colormap)
            if stretch:
                table = table[np.linspace(0, len(table) - 1, 256).round().astype(int)]
            if is_tensor(indices):
                table = as_tensor(table).to(indices.device, non_blocking=True)
            self._table = table
        return self._table[_cast(indices[..., 0], "int64") % len(self._table)]


def _library(value: Value) -> ModuleType:
    """numpy or torch, for the functions that both have under one name."""
    return sys.modules["torch"] if is_tensor(value) else np


def _cast(value: Value, dtype: str) -> Value:
    if is_tensor(value):
        return value.detach().to(getattr(_library(value), dtype))
    return value.astype(dtype, copy=False)


def _on_same_device(first: Value, second: Value) -> bool:
    """Whether both are numpy's, or both are tensors on one device."""
    devices = [value.device if is_tensor(value) else None for value in (first, second)]
    return devices[0] == devices[1]


def _crop(frames: Value, side: int) -> Value:
    rows, columns = (max(side - length, 0) for length in frames.shape[1:3])
    if rows or columns:  # As torchvision does: a frame that is too small gets a black border.
        above, beside = (rows // 2, rows - rows // 2), (columns // 2, columns - columns // 2)
        if is_tensor(frames):
            frames = _library(frames).nn.functional.pad(frames, (0, 0, *beside, *above))
        else:
            frames = np.pad(frames, ((0, 0), above, beside, (0, 0)))
    top, left = (round((length - side) / 2) for length in frames.shape[1:3])
    return frames[:, top : top + side, left : left + side]


def _resize(frames: Value, size: int | tuple[int, int]) -> Value:
    height, width = frames.shape[1:3]
    if not isinstance(size, tuple | list):
        ratio = size / max(height, width)
        size = (max(1, round(height * ratio)), max(1, round(width * ratio)))
    stays_crisp = size[0] >= height and size[1] >= width
    if not is_tensor(frames):
        from PIL import Image

        method = Image.Resampling.NEAREST if stays_crisp else Image.Resampling.BILINEAR
        pictures = map(Image.fromarray, frames[..., 0] if frames.shape[-1] == 1 else frames)
        resized = [np.asarray(picture.resize((size[1], size[0]), method)) for picture in pictures]
        return np.stack(resized).reshape(len(frames), *size, -1)
    interpolate, planes = _library(frames).nn.functional.interpolate, frames.permute(0, 3, 1, 2)
    if stays_crisp:
        planes = interpolate(planes, size, mode="nearest-exact")
    elif planes.is_cpu:  # Only the CPU can filter uint8, and it is several times faster.
        planes = interpolate(planes, size, mode="bilinear", antialias=True)
    else:
        planes = interpolate(planes.float(), size, mode="bilinear", antialias=True)
        planes = _cast(planes.round_(), "uint8")
    return planes.permute(0, 2, 3, 1)
