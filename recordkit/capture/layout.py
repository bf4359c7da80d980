"""Works out which axes of a picture are its rows, columns, channels and frame stack."""

from __future__ import annotations

import torch

from recordkit.errors import InputError

# S is a stack of frames, of which the newest is shown. SC is a stack of RGB frames on one axis.
# N is several views, such as one per agent, which are shown side by side.
LAYOUTS = ("HW", "HWC", "CHW", "SHW", "HWS", "SCHW", "SHWC", "HWSC", "NHWC", "NCHW")


def guess_layout(shape: tuple[int, ...], name: str) -> str:
    """The layout of one picture, batch axes removed, or an error if it isn't clear."""
    if len(shape) == 2:
        return "HW"
    if len(shape) == 3:
        first, last = shape[0], shape[-1]
        if last in (1, 3, 4) and first not in (1, 3, 4):
            return "HWC"
        if first in (1, 3) and last not in (1, 3, 4):
            return "CHW"
        if shape[:2] == (1, 1) and last in (1, 3):
            return "HWC"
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


def to_channels_last(frames: torch.Tensor, layout: str, name: str) -> torch.Tensor:
    """View ``[N, *layout]`` as ``[N, H, W, 1 or 3]``. Alpha is dropped."""
    shape = list(frames.shape[1:])
    if layout == "SCHW" and len(shape) == 3 and shape[0] % 3 == 0:
        frames = torch.unflatten(frames, 1, (-1, 3))
    elif layout == "HWSC" and len(shape) == 3 and shape[-1] % 3 == 0:
        frames = torch.unflatten(frames, 3, (-1, 3))
    channels = frames.shape[layout.index("C") + 1 :][:1] if "C" in layout else (1,)
    if frames.ndim - 1 != len(layout) or channels[0] not in (1, 3, 4) or 0 in shape:
        raise InputError(
            f"{name!r} has shape {shape} per env, which doesn't fit layout={layout!r} "
            "with 1, 3 or 4 channels."
        )
    if "N" in layout:
        frames = frames.permute(0, *(layout.index(axis) + 1 for axis in "HNWC")).flatten(2, 3)
    elif layout != "HWC":
        if "S" in layout:
            frames, layout = frames.select(layout.index("S") + 1, -1), layout.replace("S", "")
        if "C" not in layout:
            frames, layout = frames.unsqueeze(-1), layout + "C"
        frames = frames.permute(0, *(layout.index(axis) + 1 for axis in "HWC"))
    return frames[..., :3] if frames.shape[-1] == 4 else frames
