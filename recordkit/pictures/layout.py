"""Whether values are a picture, and which axes are its rows, columns, colours and frame stack."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from recordkit._base.dtypes import Key, is_float
from recordkit._base.values import is_tensor
from recordkit.errors import InputError

# S is a stack of frames, of which the newest is shown. SC is a stack of RGB frames on one axis.
# N is several views, such as one per agent, which are shown side by side.
LAYOUTS = ("HW", "HWC", "CHW", "SHW", "HWS", "SCHW", "SHWC", "HWSC", "NHWC", "NCHW")
CHANNELS = (1, 3, 4)
PIXELS: Key = ("pixels",)
_MIN_SIDE = 8
_CAMERA_WORDS = ("pix", "image", "rgb", "depth", "cam")


def is_rgb(shape: tuple[int, ...], dtype: Any) -> bool:
    """Whether it is a picture that can be shown as it is."""
    return len(shape) == 3 and shape[-1] == 3 and dtype == np.uint8


def is_picture(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    """A guess, for values that nobody has called a camera."""
    sides = [side for side in shape if side >= _MIN_SIDE]
    if len(shape) > 4 or len(sides) < 2 or math.prod(shape) < 256 or dtype.kind == "c":
        return False
    is_named = any(word in name.lower() for word in _CAMERA_WORDS)
    return is_named or not is_float(dtype) or len(shape) == 3


def colour_layout(shape: tuple[int, ...]) -> str | None:
    """``"HWC"`` or ``"CHW"``, if only one end of three axes can be the colours."""
    is_first, is_last = shape[0] in CHANNELS, shape[-1] in CHANNELS
    return None if is_first == is_last else "CHW" if is_first else "HWC"


def camera_layout(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> str | None:
    """The layout of an observation that can be filmed without a word from the user."""
    if dtype != np.uint8 or not is_picture(name, shape, dtype):
        return None
    if len(shape) < 4:
        return likely_layout(shape)
    inner = colour_layout(shape[1:])
    return None if inner is None else f"S{inner}"


def _clear_layout(shape: tuple[int, ...]) -> str | None:
    if len(shape) == 4 and shape[0] == 1 and (inner := _clear_layout(shape[1:])):
        return f"N{inner}"  # A batch of one.
    if len(shape) != 3:
        return "HW" if len(shape) == 2 else None
    if shape in ((1, 1, 1), (1, 1, 3)):
        return "HWC"
    # Four planes may be RGBA, but are more often a stack of gray frames.
    return None if shape[0] == 4 else colour_layout(shape)


def likely_layout(shape: tuple[int, ...]) -> str:
    """The best guess for two or three axes, where there is nobody to ask."""
    if shape[0] < shape[-1]:
        return _clear_layout(shape) or ("CHW" if shape[0] == 3 else "SHW")
    return _clear_layout(shape) or ("HWC" if shape[-1] in CHANNELS else "HWS")


def guess_layout(shape: tuple[int, ...], name: str) -> str:
    """The layout of one picture, batch axes removed, or an error if it isn't clear."""
    if layout := _clear_layout(shape):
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


def to_channels_last(frames: Any, layout: str, name: str) -> Any:
    """View ``[N, *layout]`` as ``[N, H, W, 1 or 3]``. Alpha is dropped."""
    count, *shape = frames.shape
    if layout == "SCHW" and len(shape) == 3 and shape[0] % 3 == 0:
        frames = frames.reshape(count, shape[0] // 3, 3, *shape[1:])
    elif layout == "HWSC" and len(shape) == 3 and shape[-1] % 3 == 0:
        frames = frames.reshape(count, *shape[:2], shape[2] // 3, 3)
    channels = frames.shape[layout.index("C") + 1 :][:1] if "C" in layout else (1,)
    if frames.ndim - 1 != len(layout) or channels[0] not in CHANNELS or 0 in shape:
        raise InputError(
            f"{name!r} has shape {shape} per env, which doesn't fit layout={layout!r} "
            "with 1, 3 or 4 channels."
        )
    if "N" in layout:
        frames = _permute(frames, 0, *(layout.index(axis) + 1 for axis in "HNWC"))
        frames = frames.reshape(count, frames.shape[1], -1, frames.shape[4])
    elif layout != "HWC":
        if "S" in layout:
            frames = frames[(slice(None),) * (layout.index("S") + 1) + (-1,)]
            layout = layout.replace("S", "")
        if "C" not in layout:
            frames, layout = frames[..., None], layout + "C"
        frames = _permute(frames, 0, *(layout.index(axis) + 1 for axis in "HWC"))
    return frames[..., :3] if frames.shape[-1] == 4 else frames


def _permute(value: Any, *axes: int) -> Any:
    return value.permute(axes) if is_tensor(value) else value.transpose(axes)
