"""Draws the episode, step, reward and chosen values in a panel under each picture."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array, Key, as_key, as_keys, key_name
from recordkit.errors import InputError

# Smaller pictures are enlarged, by a whole factor, so that text fits under them.
_MIN_WIDTH = 208
_MAX_LISTED = 4
_PANEL, _TEXT, _BAR, _CHOSEN = (24, 26, 32), (240, 240, 240), (86, 180, 233), (230, 159, 0)


@dataclass(frozen=True)
class Caption:
    """The values to print under one frame. The first frame of an episode has no reward yet."""

    episode: int
    step: int
    reward: float | None = None
    total_reward: float = 0.0
    values: dict[Key, Array] = field(default_factory=dict)

    def find(self, key: Key) -> Array | None:
        """The value that goes with the picture: the env's output, or else the policy's."""
        return self.values.get(("next", *key), self.values.get(key))


@dataclass(frozen=True)
class Overlay:
    """What ``overlay=`` draws besides the episode, step, reward and return.

    Args:
        keys: values to print, one line each.
        probs: a key whose values are drawn as bars, with the chosen action marked. If its name
            has "logit" in it a softmax is applied; values outside [0, 1] are scaled to fit.
        hold: seconds for which the last frame stays.
    """

    keys: Sequence[Any] = ()
    probs: Any = None
    hold: float = 0.0

    def __post_init__(self) -> None:
        is_several = isinstance(self.keys, tuple) and self.keys[:1] != ("next",)
        object.__setattr__(self, "keys", as_keys(list(self.keys) if is_several else self.keys))
        object.__setattr__(self, "probs", None if self.probs is None else as_key(self.probs))
        if not (isinstance(self.hold, int | float) and 0 <= self.hold <= 60):
            raise InputError(f"hold must be between 0 and 60 seconds, got {self.hold!r}.")

    def _among(self, known: Collection[Key]) -> Overlay:
        """This overlay, with a tuple in ``keys`` read as one nested key if that is ``known``."""
        nested = tuple(name for key in self.keys for name in key)
        is_nested = nested in known or ("next", *nested) in known
        return replace(self, keys=[nested] if is_nested else list(as_keys([*self.keys], known)))


def as_overlay(option: Overlay | Sequence[object] | bool | None) -> Overlay | None:
    if option is None or isinstance(option, Overlay):
        return option
    if isinstance(option, bool):
        return Overlay() if option else None
    return Overlay(option)


def shown_keys(overlay: Overlay) -> list[Key]:
    return [*overlay.keys, *([overlay.probs] if overlay.probs else [])]


def _font_size(width: int) -> int:
    return min(max(width // 20, 13), 22)


def captioned_size(
    overlay: Overlay, height: int, width: int, is_drawn: bool = False
) -> tuple[int, int]:
    """The height and width of a picture once it is enlarged and has its panel."""
    zoom = math.ceil(_MIN_WIDTH / width)
    lines = 2 + is_drawn + len(overlay.keys) + (3 if overlay.probs else 0)
    return zoom * height + (_font_size(zoom * width) + 4) * lines + 6, zoom * width


def draw(
    overlay: Overlay, tiles: Array, captions: Sequence[Caption], is_drawn: bool = False
) -> Array:
    """Add a panel under each tile of ``[rows, H, columns, W, 3]``. ``is_drawn`` marks a replay."""
    full_height, width = captioned_size(overlay, tiles.shape[1], tiles.shape[3], is_drawn)
    if (zoom := width // tiles.shape[3]) > 1:
        tiles = _enlarged(tiles, zoom)
    rows, height, columns, width, _ = tiles.shape
    font_size = _font_size(width)
    line_height = font_size + 4
    canvas = np.empty((rows, full_height, columns, width, 3), np.uint8)
    canvas[:, :height], canvas[:, height:] = tiles, _PANEL
    for index, caption in enumerate(captions[: rows * columns]):
        area = canvas[index // columns, height + 3 : -3, index % columns, 5:-5]
        lines = _lines(overlay, caption) + ["drawn afterwards"] * is_drawn
        for number, text in enumerate(lines):
            _print(area[number * line_height :], text, font_size)
        if overlay.probs and (scores := caption.find(overlay.probs)) is not None:
            heights = bar_heights(scores, is_logits="logit" in overlay.probs[-1])
            _bars(area[len(lines) * line_height + 2 :], heights, caption.values.get(("action",)))
    return canvas


def _enlarged(tiles: Array, zoom: int) -> Array:
    """Repeat each pixel. Copying channel by channel takes a quarter of the time of ``repeat``."""
    wide = np.empty((*tiles.shape[:4], zoom, 3), np.uint8)
    for copy, channel in np.ndindex(zoom, 3):
        wide[..., copy, channel] = tiles[..., channel]
    return wide.reshape(*tiles.shape[:3], -1, 3).repeat(zoom, 1)


def _lines(overlay: Overlay, caption: Caption) -> list[str]:
    reward = "-" if caption.reward is None else f"{caption.reward:.3g}"
    return [
        f"episode {caption.episode}   step {caption.step}",
        f"reward {reward}   return {caption.total_reward:.5g}",
        *(f"{key_name(key)} {_text(caption.find(key))}" for key in overlay.keys),
    ]


def _text(value: Array | None) -> str:
    if value is None:
        return "-"
    words = map(_word, value.reshape(-1)[:_MAX_LISTED].tolist())
    return " ".join(words) + (" ..." if value.size > _MAX_LISTED else "")


def _word(item: object) -> str:
    if isinstance(item, bytes):  # It is JSON.
        return item.decode().strip('"')
    return f"{item:.3g}" if isinstance(item, float) else str(item)


def bar_heights(scores: Array, *, is_logits: bool) -> Array:
    """Heights in [0, 1] for probabilities, logits or Q-values."""
    scores = scores.astype(np.float64).reshape(-1)
    finite = np.isfinite(scores)
    if not finite.any():
        return np.zeros(len(scores))
    low, high = scores[finite].min(), scores[finite].max()
    if is_logits:
        scores = np.exp(np.where(finite, scores - high, -np.inf))
        scores /= scores.sum()
    elif low < 0 or high > 1:
        scores = 0.1 + 0.9 * (scores - low) / ((high - low) or 1)
    return np.where(finite, scores, 0.0)


def _bars(area: Array, heights: Array, action: Array | None) -> None:
    chosen = None
    if action is not None and action.size in (1, len(heights)):
        chosen = action.item() if action.size == 1 else action.argmax()
    pitch = max(area.shape[1] // len(heights), 1)
    for index, height in enumerate(heights):
        top = len(area) - max(round(height * len(area)), 1)
        bar = slice(index * pitch, index * pitch + max(pitch * 4 // 5, 1))
        area[top:, bar] = _CHOSEN if index == chosen else _BAR


def _print(area: Array, text: str, size: int) -> None:
    ink = np.concatenate([_glyph(character, size) for character in text], 1)[:, : area.shape[1]]
    area[: len(ink), : ink.shape[1]] = ink[: len(area)]


@functools.lru_cache(maxsize=1024)
def _glyph(character: str, size: int) -> Array:
    # Pasting cached glyphs is several times faster than having Pillow set each line.
    from PIL import Image, ImageDraw, ImageFont

    font = ImageFont.load_default(size)
    width = max(math.ceil(font.getlength(character)), 1)
    image = Image.new("RGB", (width, size + 4), _PANEL)
    ImageDraw.Draw(image).text((0, 0), character, _TEXT, font)
    return np.asarray(image)
