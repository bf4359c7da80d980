"""Converts pictures between RGB and a codec's own pixel format."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from av import VideoFrame


def converter(**options: Any) -> Callable[[VideoFrame], VideoFrame]:
    """A function that converts frames with no threads. PyAV's cached scaler hangs after a fork."""
    import av
    from av.video.reformatter import VideoReformatter

    if int(av.__version__.split(".")[0]) >= 17:  # Earlier releases start no threads.
        options["threads"] = 1
    return functools.partial(VideoReformatter().reformat, **options)
