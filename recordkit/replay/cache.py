"""Caches drawn pictures and the summaries of long curves, outside any run and up to a size."""

from __future__ import annotations

import os
import struct
from contextlib import suppress
from pathlib import Path

import numpy as np
import platformdirs
import zstandard

from recordkit._base.dtypes import Array
from recordkit._base.leases import locked
from recordkit.errors import InputError, warn

_DEFAULT_BYTES = 2 << 30
_SUFFIXES = (".frames", ".curve")
# What precedes each compressed picture: its step, height and width, and its compressed size.
_HEADER = struct.Struct("<IHHI")


def _folder() -> Path:
    return Path(os.environ.get("RECORDKIT_CACHE") or platformdirs.user_cache_dir("recordkit"))


def _max_bytes() -> int:
    text = os.environ.get("RECORDKIT_CACHE_BYTES") or str(_DEFAULT_BYTES)
    if not text.isdecimal():
        raise InputError(f"RECORDKIT_CACHE_BYTES must be a whole number of bytes, got {text!r}.")
    return int(text)


def _open_privately(path: str, flags: int) -> int:
    descriptor = os.open(path, flags, 0o600)
    try:
        os.chmod(path, 0o600)  # This fails if it is another user's file.
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _make_room(kept_path: Path, wanted_bytes: int) -> int:
    """Delete other files, least recently used first. Returns how many wanted bytes are free."""
    kept_path.parent.mkdir(0o700, parents=True, exist_ok=True)
    files = []
    for path in (path for path in kept_path.parent.iterdir() if path.suffix in _SUFFIXES):
        with suppress(FileNotFoundError, PermissionError):  # Another user's file is left out.
            path.chmod(0o600)
            status = path.stat()
            files.append((status.st_mtime_ns, status.st_size, path))
    free = _max_bytes() - sum(size for _, size, _ in files)
    for _, size, path in sorted(files):
        if free < wanted_bytes and path != kept_path:
            path.unlink(missing_ok=True)
            free += size
    return min(free, wanted_bytes)


def read(name: str) -> bytes:
    """The data cached under a name. Empty if there is none, and cut short after a kill."""
    with suppress(OSError), open(_folder() / name, "rb", opener=_open_privately) as file:
        os.utime(file.name)
        return file.read()
    return b""


def write(name: str, data: bytes) -> None:
    """Cache the data under a name, unless there is no room or the folder cannot be written."""
    with suppress(OSError):
        if _make_room(path := _folder() / name, len(data)) == len(data):
            with open(path, "wb", opener=_open_privately) as file:
                file.write(data)


class FrameCache:
    """The cache of one episode's drawn pictures: a file that only its user may read.

    ``key`` names the file, and must differ whenever the pictures may.
    """

    def __init__(self, key: str) -> None:
        self._path = _folder() / f"{key}.frames"
        self._max_bytes = _max_bytes()
        # By step: where its picture is in the file. The first `_scanned` bytes have been indexed.
        self._offsets: dict[int, int] = {}
        self._scanned = 0
        # How many bytes may still be written before the folder is measured again.
        self._room = 0
        self._is_writable = True

    def get(self, step: int) -> Array | None:
        try:
            with self._path.open("rb") as file:
                if step not in self._offsets:
                    self._scan(file.fileno())
                if step not in self._offsets:
                    return None
                file.seek(self._offsets[step])
                stored_step, height, width, size = _HEADER.unpack(file.read(_HEADER.size))
                pixels = zstandard.decompress(file.read(size))
                if stored_step == step:
                    return np.frombuffer(bytearray(pixels), np.uint8).reshape(height, width, 3)
        except (zstandard.ZstdError, struct.error, ValueError):  # A writer was killed.
            with suppress(OSError):
                self._path.unlink()
        except OSError:
            pass
        self._offsets, self._scanned = {}, 0
        return None

    def _scan(self, descriptor: int) -> None:
        end = os.fstat(descriptor).st_size
        if end and not self._scanned:
            with suppress(OSError):
                os.utime(self._path)  # So that `_make_room` sees that the file was used.
        while self._scanned + _HEADER.size <= end:
            os.lseek(descriptor, self._scanned, os.SEEK_SET)
            step, _, _, size = _HEADER.unpack(os.read(descriptor, _HEADER.size))
            if self._scanned + _HEADER.size + size > end:
                break
            self._offsets[step] = self._scanned
            self._scanned += _HEADER.size + size

    def put(self, step: int, frame: Array) -> None:
        if not self._is_writable:
            return
        packed = zstandard.ZstdCompressor(level=1, write_checksum=True).compress(frame.tobytes())
        record = _HEADER.pack(step, *frame.shape[:2], len(packed)) + packed
        try:
            if self._room < len(record):
                self._room = _make_room(self._path, max(len(record), self._max_bytes // 32))
            self._is_writable = self._room >= len(record)
            if self._is_writable:
                with locked(self._path), open(self._path, "ab", 0, opener=_open_privately) as file:
                    file.write(record)
                self._room -= len(record)
        except OSError as error:
            self._is_writable = False
            warn(f"Drawn pictures are not cached: {error}. RECORDKIT_CACHE names another folder.")
