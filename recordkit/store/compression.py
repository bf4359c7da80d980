"""The option ``compress``: which keys are stored with zstd, and which as video."""

from __future__ import annotations

import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from recordkit._base.dtypes import Key, as_key, as_keys, key_name, matches
from recordkit.errors import InputError, one_of
from recordkit.store.pictures import frame_size, is_colour

Compress = Sequence[Any] | Mapping[Any, str] | bool | None
# Words anywhere in a key, and those that count only in its last part.
_MEASUREMENT = re.compile("depth|seg|mask|instance|semantic|(label|normal|position)[^/]*$", re.I)


def is_measurement(key: Key) -> bool:
    """Whether a picture's name says that its values count, and not its look."""
    return bool(_MEASUREMENT.search(key_name(key)))


def checked_crf(crf: Any) -> float:
    if isinstance(crf, bool) or not (isinstance(crf, numbers.Real) and 1 <= float(crf) <= 51):
        raise InputError(f"compress_crf must be between 1 (best) and 51, got {crf!r}.")
    return float(crf)


@dataclass(frozen=True)
class Compression:
    """The option ``compress``, checked: how each key is to be stored.

    ``exact`` has the patterns of the keys that get zstd, and ``video`` of those that become video.
    With ``pictures``, every other picture gets zstd too.
    """

    exact: tuple[Key, ...] = ()
    video: tuple[Key, ...] = ()
    pictures: bool = False
    crf: float | None = None

    @classmethod
    def of(cls, compress: Any, crf: float | None = None) -> Compression:
        if isinstance(compress, Mapping):
            for key, way in compress.items():
                one_of(f"compress[{key!r}]", way, ("zstd", "video"))
            exact, video = (
                tuple(as_key(key) for key in compress if compress[key] == way)
                for way in ("zstd", "video")
            )
            found = cls(exact, video, pictures=True)
        else:
            found = cls(pictures=True) if compress is True else cls(as_keys(compress))
        return found.with_crf(crf)

    def with_crf(self, crf: float | None) -> Compression:
        if crf is None:
            return self
        if not self.video:
            raise InputError("compress_crf is for video. Also pass compress={'pixels': 'video'}.")
        return replace(self, crf=checked_crf(crf))

    def resolved(self, find: Callable[[Any], Key]) -> Compression:
        """With ``find`` applied to each pattern, as for names such as ``"a/b"``."""
        exact, video = (
            tuple(find(key[0] if len(key) == 1 else key) for key in keys)
            for keys in (self.exact, self.video)
        )
        return replace(self, exact=exact, video=video)

    @property
    def named(self) -> tuple[Key, ...]:
        return self.exact + self.video

    def names(self, key: Key) -> bool:
        return matches(key, self.named) or matches(("next", *key), self.named)

    def is_video(self, key: Key, shape: tuple[int, ...], dtype: Any) -> bool:
        """A gray picture may be a depth map, so it must be named by itself, not by its group."""
        plain = key[key[0] == "next" :]
        output = ("next", *plain)
        is_named = plain in self.video or output in self.video
        if not (is_named or (matches(output, self.video) and not matches(output, self.exact))):
            return False
        is_fit = dtype == np.uint8 and frame_size(shape) is not None and not is_measurement(key)
        return is_fit and (is_named or is_colour(shape))

    def refusal(self, key: Key, shape: tuple[int, ...], dtype: Any) -> str | None:
        """A warning, if the key was asked for as video by its own name and cannot be."""
        if key not in self.video or self.is_video(key, shape, dtype):
            return None
        return (
            f"{key_name(key)!r}, {dtype} {list(shape)}, is stored exactly and not as video. Only "
            "uint8 pictures in colour or gray can be, and never depth or segmentation."
        )
