"""The options of video."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from recordkit._base.dtypes import Key, as_key, as_keys, key_name
from recordkit.errors import InputError, whole_number
from recordkit.pictures.conversion import Conversion
from recordkit.pictures.encoder import Encoding, checked_fps
from recordkit.pictures.layout import PIXELS
from recordkit.pictures.overlay import Overlay, as_overlay
from recordkit.sinks.budget import OnFull, check_budget
from recordkit.tape.selection import Selection
from recordkit.tape.source import Source


@dataclass(frozen=True)
class ClipOptions:
    """The checked options that say what is filmed and how.

    ``converting`` has the options of a ``Conversion``, each one value for all cameras or a dict by
    key. ``conversions`` is what they come to for each camera, once ``for_env`` knows the keys.
    """

    tag: str
    in_keys: object = None
    converting: Mapping[str, Any] = field(default_factory=dict)
    conversions: dict[Key, Conversion] = field(default_factory=dict)
    may_render: bool = True
    # Whether to film the cameras that the env has, if it has no "pixels".
    finds_cameras: bool = False
    # Whether to leave an env unfilmed that has no pictures, instead of raising an error.
    is_optional: bool = False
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

    def with_keys(self, known: Collection[Key] | None) -> ClipOptions:
        """Return a copy with a conversion for each camera. ``known`` has the env's keys, if any."""
        keys = [PIXELS] if self.in_keys is None else list(as_keys(self.in_keys, known or ()))
        if not keys:
            raise InputError("in_keys is empty. Name the pixel keys, or leave it out.")
        if known is None and isinstance(self.in_keys, tuple):  # It may yet turn out to be several.
            keys += map(as_key, self.in_keys)
        conversions = _conversions(keys, self.converting)
        overlay = self.overlay._among(known) if self.overlay and known else self.overlay
        return replace(self, conversions=conversions, may_render=keys == [PIXELS], overlay=overlay)

    def for_env(self, source: Source) -> ClipOptions:
        """Return a copy for an env, with the env's cameras if there is nothing else to film."""
        options = self.with_keys(source.known_keys)
        conversions, renders = options.conversions, source.render and source.prefers_render
        # The env knows what its shapes cannot say, such as that three planes are gray frames.
        layout = source.cameras.get(PIXELS, "")
        if "S" in layout and PIXELS in conversions and not (options.may_render and renders):
            stacked = replace(conversions[PIXELS], layout=conversions[PIXELS].layout or layout)
            return replace(options, conversions=conversions | {PIXELS: stacked})
        has_pictures = PIXELS in source.observation_keys or renders
        if has_pictures or not (options.finds_cameras and source.cameras):
            return options
        conversions = {
            key: replace(conversions[PIXELS], layout=conversions[PIXELS].layout or layout)
            for key, layout in source.cameras.items()
        }
        return replace(options, conversions=conversions, may_render=False)

    def can_film(self, source: Source) -> bool:
        has_pixels = PIXELS in source.observation_keys and not source.is_rollouts
        return bool(has_pixels or source.cameras or source.render or not self.finds_cameras)

    def is_grid(self, selection: Selection) -> bool:
        """Whether the lanes share one clip."""
        return not selection.by_episode if self.make_grid is None else self.make_grid


def _conversions(keys: list[Key], options: Mapping[str, Any]) -> dict[Key, Conversion]:
    """Return each camera's conversion. An option is one value for all, or a dict by key."""
    by_key = {}
    for name, value in options.items():
        if isinstance(value, Mapping):
            by_key[name] = {as_key(key): setting for key, setting in value.items()}
            if unknown := set(by_key[name]) - set(keys):
                raise InputError(
                    f"{name} names {key_name(unknown.pop())!r}, which is not in in_keys."
                )
        else:
            by_key[name] = dict.fromkeys(keys, value)
    return {key: Conversion(**{name: by_key[name].get(key) for name in options}) for key in keys}
