"""Maps files for reading, without holding a file descriptor for each."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import weakref
from pathlib import Path

import numpy as np

from recordkit._base.dtypes import Array

# Linux allows a process 65,530 maps by default, so most are left to the rest of the program.
_MOST_PRIVATE = 16_384
_private: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()


@functools.cache
def _libc() -> ctypes.CDLL:
    libc, region = ctypes.CDLL(None, use_errno=True), (ctypes.c_void_p, ctypes.c_size_t)
    libc.mmap.argtypes = (*region, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes, libc.madvise.argtypes = region, (*region, ctypes.c_int)
    return libc


class _Pages:
    """Mapped bytes, for numpy to view. Before Python 3.13, an ``mmap`` keeps its file open."""

    def __init__(self, file: int, offset: int, size: int, is_private: bool, advice: int) -> None:
        access = mmap.PROT_READ | mmap.PROT_WRITE * is_private
        sharing = mmap.MAP_PRIVATE if is_private else mmap.MAP_SHARED
        address = _libc().mmap(None, size, access, sharing, file, offset)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        # Not at exit, when a daemon thread may still be reading.
        weakref.finalize(self, _libc().munmap, address, size).atexit = False
        _libc().madvise(address, size, advice)
        data = (address, not is_private)
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": data}


def _map(path: Path, offset: int, size: int, is_private: bool, scattered: bool = False) -> Array:
    with path.open("rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size < offset + size:
            raise ValueError(f"{path} is shorter than it was")
        if sys.platform == "win32":
            access = mmap.ACCESS_COPY if is_private else mmap.ACCESS_READ
            pages = mmap.mmap(file.fileno(), size, access=access, offset=offset)
            return np.frombuffer(pages, np.uint8)
        # One lane of a wide shard is a sliver of each row: read-ahead would fetch all the others.
        advice = mmap.MADV_RANDOM if scattered else mmap.MADV_NORMAL
        return np.asarray(_Pages(file.fileno(), offset, size, is_private, advice))


@functools.lru_cache(maxsize=1024)
def shared(path: Path, name: str, size: int, scattered: bool, identity: int) -> Array:
    """A file's first ``size`` bytes, read-only. ``identity`` tells it from one that it replaced."""
    return _map(path / name, 0, size, False, scattered) if size else np.frombuffer(b"", np.uint8)


def private(path: Path, start: int, stop: int) -> Array | None:
    """A copy-on-write view of a range, which nothing else sees; ``None`` if maps are scarce."""
    if start == stop or len(_private) >= _MOST_PRIVATE:
        return None
    offset = start - start % mmap.ALLOCATIONGRANULARITY
    try:
        pages = _map(path, offset, stop - offset, True)
    except OSError:  # The system won't promise memory for a range this large.
        return None
    _private[id(pages)] = pages
    return pages[start - offset :]
