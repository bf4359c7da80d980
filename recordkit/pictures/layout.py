"""Whether values are a picture, and which axes are its rows, columns, colours and frame stack."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from recordkit._base.arrays import Value
from recordkit._base.dtypes import Key, is_float
from recordkit._base.values import is_tensor
from recordkit.errors import InputError

# S is a stack of frames, of which the newest is shown. SC is a stack of RGB frames on one axis.
# N is several views, such as one per agent, which are shown side by side.
LAYOUTS = ("HW", "HWC", "CHW", "SHW", "HWS", "SCHW", "SHWC", "HWSC", "NHWC", "NCHW")
_ONE_VIEW = tuple(layout for layout in LAYOUTS if "N" not in layout)
CHANNELS = (1, 3, 4)
PIXELS: Key = ("pixels",)
_MIN_SIDE = 8
_CAMERA_WORDS = ("pix", "image", "rgb", "depth", "cam")


def is_rgb(shape: tuple[int, ...], dtype: object) -> bool:
    """Whether values of this shape and dtype are a picture that needs no conversion."""
    return len(shape) == 3 and shape[-1] == 3 and dtype == np.uint8


def picture_layout(
    name: str, shape: tuple[int, ...], dtype: np.dtype[Any], has_agents: bool = False
) -> str | None:
    """The layout of values that nobody has described, or None if they don't look like a picture.

    With ``has_agents``, the first axis is known to have an entry for each agent.
    """
    if has_agents:
        per_agent = picture_layout(name, shape[1:], dtype)
        return None if per_agent is None or "N" in per_agent else f"N{per_agent}"
    sides = [side for side in shape if side >= _MIN_SIDE]
    if len(shape) > 4 or len(sides) < 2 or math.prod(shape) < 256 or not _is_real(dtype):
        return None
    is_named = any(word in name.lower() for word in _CAMERA_WORDS)
    if is_float(dtype) and not is_named and len(shape) != 3:
        return None
    if len(shape) < 4:
        return _likely_layout(shape)
    inner = _likely_layout(shape[1:])
    return f"N{inner}" if "S" in inner else f"S{inner}"


def fits_layout(layout: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    """Whether such values can be shown in this layout, which may have N before one of LAYOUTS."""
    if layout not in LAYOUTS and layout.removeprefix("N") not in _ONE_VIEW:
        return False
    return _is_real(dtype) and _axes(layout, shape) is not None


def _is_real(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu" or (is_float(dtype) and dtype.kind != "c")


def _axes(layout: str, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The size of each of the layout's axes, or None if the shape doesn't fit it."""
    if layout == "SCHW" and len(shape) == 3 and shape[0] % 3 == 0:
        shape = (shape[0] // 3, 3, *shape[1:])
    elif layout == "HWSC" and len(shape) == 3 and shape[-1] % 3 == 0:
        shape = (*shape[:2], shape[2] // 3, 3)
    if len(shape) != len(layout) or 0 in shape:
        return None
    return shape if "C" not in layout or shape[layout.index("C")] in CHANNELS else None


def colour_layout(shape: tuple[int, ...]) -> str | None:
    """``"HWC"`` or ``"CHW"``, if only one end of three axes can be the colours."""
    is_first, is_last = shape[0] in CHANNELS, shape[-1] in CHANNELS
    return None if is_first == is_last else "CHW" if is_first else "HWC"


def camera_layout(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> str | None:
    """The layout of an observation that can be filmed without a word from the user."""
    layout = picture_layout(name, shape, dtype) if dtype == np.uint8 else None
    return layout if layout in LAYOUTS else None


def _unambiguous_layout(shape: tuple[int, ...]) -> str | None:
    if len(shape) == 4 and shape[0] == 1 and (inner := _unambiguous_layout(shape[1:])):
        return f"N{inner}"  # A batch of one.
    if len(shape) != 3:
        return "HW" if len(shape) == 2 else None
    if shape in ((1, 1, 1), (1, 1, 3)):
        return "HWC"
    # Four planes may be RGBA, but are more often a stack of gray frames.
    return None if shape[0] == 4 else colour_layout(shape)


def _likely_layout(shape: tuple[int, ...]) -> str:
    """The best guess for two or three axes, where there is nobody to ask."""
    if shape[0] < shape[-1]:
        return _unambiguous_layout(shape) or ("CHW" if shape[0] == 3 else "SHW")
    return _unambiguous_layout(shape) or ("HWC" if shape[-1] in CHANNELS else "HWS")


def guess_layout(shape: tuple[int, ...], name: str) -> str:
    """The layout of one picture, batch axes removed, or an error if it isn't clear."""
    if layout := _unambiguous_layout(shape):
        return layout
    if len(shape) in (3, 4):
        raise InputError(
            f"The axes of {name!r}, of shape {list(shape)}, are ambiguous. Pass layout='HWC' or "
            "'CHW' for gray, RGB or RGBA; 'SHW' or 'HWS' for a stack of gray frames, as from "
            "CatFrames; 'SCHW', 'SHWC' or 'HWSC' for a stack of RGB frames; 'NHWC' or 'NCHW' for "
            "several views side by side."
        )
    raise InputError(
        f"{name!r} has shape {list(shape)} per env, which is not a picture. Point in_keys at the "
        "pixels, or create the env with render_mode='rgb_array' (and without from_pixels, if it "
        "is a vector env) so that the recorder can render it."
    )


def to_channels_last(frames: Value, layout: str, name: str) -> Value:
    """View ``[N, *layout]`` as ``[N, H, W, 1 or 3]``. Alpha is dropped."""
    count, *shape = frames.shape
    axes = _axes(layout, tuple(shape))
    if axes is None:
        raise InputError(
            f"{name!r} has shape {shape} per env, which doesn't fit layout={layout!r} "
            "with 1, 3 or 4 channels."
        )
    if len(axes) != len(shape):
        frames = frames.reshape(count, *axes)
    if "S" in layout:
        frames = frames[(slice(None),) * (layout.index("S") + 1) + (-1,)]
        layout = layout.replace("S", "")
    if "C" not in layout:
        frames, layout = frames[..., None], layout + "C"
    if "N" in layout:
        frames = _permute(frames, 0, *(layout.index(axis) + 1 for axis in "HNWC"))
        frames = frames.reshape(count, frames.shape[1], -1, frames.shape[4])
    elif layout != "HWC":
        frames = _permute(frames, 0, *(layout.index(axis) + 1 for axis in "HWC"))
    return frames[..., :3] if frames.shape[-1] == 4 else frames


def _permute(value: Value, *axes: int) -> Value:
    return value.permute(axes) if is_tensor(value) else value.transpose(axes)
