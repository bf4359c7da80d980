"""Checks the video arguments that the adapters share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from recordkit._base.dtypes import Key, as_key, key_name
from recordkit.errors import InputError, whole_number
from recordkit.loggers.any_logger import AnyLogger
from recordkit.pictures.conversion import Conversion
from recordkit.pictures.encoder import Encoding, checked_fps
from recordkit.pictures.layout import PIXELS
from recordkit.pictures.overlay import Overlay, as_overlay
from recordkit.sinks.budget import OnFull, check_budget
from recordkit.tape.selection import Selection
from recordkit.tape.source import Source


@dataclass(frozen=True)
class ClipOptions:
    """The options that say what is filmed and how. ``clip_options`` makes them of arguments."""

    tag: str
    conversions: dict[Key, Conversion]
    may_render: bool = True
    # Whether to film the cameras that the env has, if it has no "pixels".
    finds_cameras: bool = False
    make_grid: bool | None = None
    fps: float | None = None
    dump_on_done: bool = False
    dump_on_reset: bool = True
    part_frames: int = 1000
    overlay: Overlay | None = None
    max_bytes: int | None = None
    on_full: OnFull = "stop"
    encoding: Encoding = field(default_factory=Encoding)
    log_kwargs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        whole_number("part_frames", self.part_frames)
        check_budget(self.max_bytes, self.on_full)
        if self.max_bytes is not None and self.on_full == "stop":
            raise InputError("For clips, max_bytes goes with on_full='drop_oldest'.")
        object.__setattr__(self, "overlay", as_overlay(self.overlay))
        if self.fps is not None:
            object.__setattr__(self, "fps", checked_fps("fps", self.fps))

    def for_env(self, source: Source) -> ClipOptions:
        """The same, with the env's own cameras if none was named and it is not to be rendered."""
        if source.cameras.get(PIXELS) in ("HWS", "SHW") and PIXELS in self.conversions:
            conversion = self.conversions[PIXELS]  # Three gray frames would pass for one in colour.
            stacked = replace(conversion, layout=conversion.layout or source.cameras[PIXELS])
            is_filmed = not (source.render and source.prefers_render)
            return (
                replace(self, conversions=self.conversions | {PIXELS: stacked})
                if is_filmed
                else self
            )
        has_other = PIXELS in source.observation_keys or (source.render and source.prefers_render)
        if has_other or not (self.finds_cameras and source.cameras):
            return self
        conversion = self.conversions[PIXELS]
        conversions = {
            key: replace(conversion, layout=conversion.layout or layout)
            for key, layout in source.cameras.items()
        }
        return replace(self, conversions=conversions, may_render=False)

    def can_film(self, source: Source) -> bool:
        has_pixels = PIXELS in source.observation_keys
        return bool(has_pixels or source.cameras or source.render or not self.finds_cameras)

    def is_grid(self, selection: Selection) -> bool:
        """Whether the lanes share one clip."""
        return not selection.by_episode if self.make_grid is None else self.make_grid


_GIVEN_BY_NAME = {each.name for each in fields(ClipOptions)} - {
    "tag",
    "conversions",
    "may_render",
    "finds_cameras",
    "encoding",
    "log_kwargs",
}


def clip_options(
    logger: AnyLogger | None,
    tag: Any,
    in_keys: Sequence[Any] | None,
    selection: Selection,
    kwargs: dict[str, Any],
) -> ClipOptions:
    if not (isinstance(tag, str) and tag) and not (tag is None and logger is None):
        raise InputError(f"tag must be a non-empty string that names the clips, got {tag!r}.")
    listed = [in_keys] if isinstance(in_keys, str) else in_keys
    keys = [PIXELS] if listed is None else [as_key(key) for key in listed]
    if not keys:
        raise InputError("in_keys is empty. Name the pixel keys, or leave it out.")
    conversions = _conversions(
        keys, {name: kwargs.pop(name, None) for name in Conversion.__dataclass_fields__}
    )
    own = {name: kwargs.pop(name) for name in _GIVEN_BY_NAME & kwargs.keys()}
    if logger is None:  # The frames are there for to_animation(), so a reset must not drop them.
        own["dump_on_reset"] = False
    upstream = {name: kwargs[name] for name in ("video_codec", "options") if name in kwargs}
    encoding = Encoding.take_from(kwargs)
    if logger is not None and logger._video_intake() is None:
        kwargs |= upstream | ({} if own.get("fps") is None else {"fps": own["fps"]})
    else:
        kwargs.pop("format", None)
        if kwargs:
            raise TypeError(f"Unknown recorder argument(s): {', '.join(sorted(kwargs))}.")
    own |= {"may_render": keys == [PIXELS], "finds_cameras": in_keys is None}
    options = ClipOptions(tag or "video", conversions, encoding=encoding, log_kwargs=kwargs, **own)
    if selection.by_episode and options.make_grid:
        raise InputError(
            "when, keep and lookback choose episodes, but a grid shows many at once. Drop "
            "make_grid=True, or use when=Every.steps(n) with max_frames."
        )
    if logger is not None and not options.dump_on_reset and (selection.keep or selection.lookback):
        raise InputError("keep and lookback deliver clips by themselves: drop dump_on_reset=False.")
    return options


def _conversions(keys: list[Key], options: dict[str, Any]) -> dict[Key, Conversion]:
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
    return {key: Conversion(**{name: by_key[name].get(key) for name in options}) for key in keys}
