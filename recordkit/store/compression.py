"""The option ``compress``: which keys are stored with zstd, and which as video."""

from __future__ import annotations

import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from recordkit._base.dtypes import Key, as_key, as_keys, key_name, matches, spelled, without_next
from recordkit.errors import InputError, one_of
from recordkit.store.pictures import frame_size, is_colour

Compress = Sequence[Any] | Mapping[Any, str] | bool | None
# Words anywhere in a key, and those that count only in its last part.
_MEASUREMENT = re.compile("depth|seg|mask|instance|semantic|(label|normal|position)[^/]*$", re.I)


def is_measurement(key: Key) -> bool:
    """Whether a picture's name says that its exact values matter, and not only its look."""
    return bool(_MEASUREMENT.search(key_name(key)))


def checked_crf(crf: object) -> float:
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
    def of(cls, compress: Compress, crf: float | None = None) -> Compression:
        if isinstance(compress, Mapping):
            for key, method in compress.items():
                one_of(f"compress[{key!r}]", method, ("zstd", "video"))
            exact = tuple(as_key(key) for key in compress if compress[key] == "zstd")
            video = tuple(as_key(key) for key in compress if compress[key] == "video")
            return cls(exact, video, pictures=True).with_crf(crf)
        return (cls(pictures=True) if compress is True else cls(as_keys(compress))).with_crf(crf)

    def with_crf(self, crf: float | None) -> Compression:
        if crf is None:
            return self
        if not self.video:
            raise InputError("compress_crf is for video. Also pass compress={'pixels': 'video'}.")
        return replace(self, crf=checked_crf(crf))

    def resolved(self, find: Callable[[str | Key], Key]) -> Compression:
        """A copy with ``find`` applied to each pattern, to resolve names such as ``"a/b"``."""
        exact = tuple(find(spelled(key)) for key in self.exact)
        video = tuple(find(spelled(key)) for key in self.video)
        return replace(self, exact=exact, video=video)

    @property
    def named(self) -> tuple[Key, ...]:
        return self.exact + self.video

    def names(self, key: Key) -> bool:
        return matches(key, self.named) or matches(("next", *key), self.named)

    def is_video(self, key: Key, shape: tuple[int, ...], dtype: object) -> bool:
        """Whether a key becomes video. A gray picture may be depth, so must be named by itself."""
        plain = without_next(key)
        output = ("next", *plain)
        is_named = plain in self.video or output in self.video
        is_in_group = matches(output, self.video) and not matches(output, self.exact)
        if not (is_named or is_in_group) or is_measurement(key):
            return False
        is_picture = dtype == np.uint8 and frame_size(shape) is not None
        return is_picture and (is_named or is_colour(shape))

    def refusal(self, key: Key, shape: tuple[int, ...], dtype: object) -> str | None:
        """A warning, if the key was asked for as video by its own name and cannot be."""
        if key not in self.video or self.is_video(key, shape, dtype):
            return None
        return (
            f"{key_name(key)!r}, {dtype} {list(shape)}, is stored exactly and not as video. Only "
            "uint8 pictures in colour or gray can be, and never depth or segmentation."
        )
