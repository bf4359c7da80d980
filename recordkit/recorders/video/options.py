"""Checks the video arguments that the adapters share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from recordkit._util.dtypes import Key, as_key, key_name
from recordkit.capture.frames import Look
from recordkit.errors import InputError, whole_number
from recordkit.loggers.access import video_intake
from recordkit.pipeline.selection import Selection
from recordkit.video.encoder import Encoding, checked_fps
from recordkit.video.overlay import Overlay, as_overlay

PIXELS: Key = ("pixels",)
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


def clip_options(
    logger: Any,
    tag: Any,
    in_keys: Sequence[Any] | None,
    selection: Selection,
    kwargs: dict[str, Any],
) -> ClipOptions:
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
        "overlay": as_overlay(kwargs.pop("overlay", None)),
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
    return ClipOptions(
        tag or "video", looks, keys == [PIXELS], encoding=encoding, log_kwargs=kwargs, **own
    )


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
