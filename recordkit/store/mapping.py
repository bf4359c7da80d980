"""Maps files for reading, without running out of file descriptors."""

from __future__ import annotations

import functools
import mmap
import sys
import weakref
from pathlib import Path

import numpy as np

from recordkit._util.dtypes import Array

_live: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def _most_maps() -> int:
    """Each map holds a descriptor, so leave most of them to the rest of the program."""
    if sys.platform == "win32":
        return 4096
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 16384 if limit < 0 else min(limit // 4, 16384)


@functools.lru_cache(maxsize=64)
def shared(path: Path, size: int, scattered: bool, identity: int) -> Array:
    """The first ``size`` bytes, read-only. ``identity`` tells a replaced file from the old one."""
    if not size:
        return np.frombuffer(b"", np.uint8)
    with path.open("rb") as file:
        pages = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    if scattered and hasattr(mmap, "MADV_RANDOM"):
        # One lane of a wide shard is a sliver of each row: read-ahead would fetch all the others.
        pages.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(pages, np.uint8)


def private(path: Path, start: int, stop: int) -> Array | None:
    """A copy-on-write view of a range, which nothing else sees; ``None`` if maps are scarce."""
    if start == stop or len(_live) >= _most_maps():
        return None
    offset = start - start % mmap.ALLOCATIONGRANULARITY
    with path.open("rb") as file:
        try:
            pages = mmap.mmap(file.fileno(), stop - offset, access=mmap.ACCESS_COPY, offset=offset)
        except OSError:  # The system won't promise memory for a range this large.
            return None
    _live.add(pages)
    return np.frombuffer(pages, np.uint8)[start - offset :]
