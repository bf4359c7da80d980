"""Converts pictures between RGB and a codec's own pixel format."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


def converter(**options: Any) -> Callable[[Any], Any]:
    """Converts ``av.VideoFrame``s on this thread. PyAV's cached scaler hangs after a fork."""
    import av
    from av.video.reformatter import VideoReformatter

    if int(av.__version__.split(".")[0]) >= 17:  # Earlier ones start no threads.
        options["threads"] = 1
    return functools.partial(VideoReformatter().reformat, **options)
