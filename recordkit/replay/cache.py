"""Keeps drawn pictures and the summaries of long curves, outside any run and within a bound."""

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
# Before each zstd frame: the picture's step, height and width, and that frame's size.
_HEAD = struct.Struct("<IHHI")


def _folder() -> Path:
    return Path(os.environ.get("RECORDKIT_CACHE") or platformdirs.user_cache_dir("recordkit"))


def _bound() -> int:
    text = os.environ.get("RECORDKIT_CACHE_BYTES") or str(_DEFAULT_BYTES)
    if not text.isdecimal():
        raise InputError(f"RECORDKIT_CACHE_BYTES must be a whole number of bytes, got {text!r}.")
    return int(text)


def _private(path: str, flags: int) -> int:
    descriptor = os.open(path, flags, 0o600)
    try:
        os.chmod(path, 0o600)  # This fails if it is another user's file.
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _make_room(own: Path, wanted: int) -> int:
    """Delete other files, the longest unused first. Returns how much of ``wanted`` is free."""
    own.parent.mkdir(0o700, parents=True, exist_ok=True)
    files = []
    for path in (path for path in own.parent.iterdir() if path.suffix in _SUFFIXES):
        with suppress(FileNotFoundError, PermissionError):  # Another user's file is left out.
            path.chmod(0o600)
            status = path.stat()
            files.append((status.st_mtime_ns, status.st_size, path))
    free = _bound() - sum(size for _, size, _ in files)
    for _, size, path in sorted(files):
        if free < wanted and path != own:
            path.unlink(missing_ok=True)
            free += size
    return min(free, wanted)


def read(name: str) -> bytes:
    """What ``write`` was given, or a part of it after a kill, or nothing."""
    with suppress(OSError), open(_folder() / name, "rb", opener=_private) as file:
        os.utime(file.name)
        return file.read()
    return b""


def write(name: str, data: bytes) -> None:
    """Keep the data if it can be kept."""
    with suppress(OSError):
        if _make_room(path := _folder() / name, len(data)) == len(data):
            with open(path, "wb", opener=_private) as file:
                file.write(data)


class FrameCache:
    """The cache of one episode's drawn pictures: a file that only its user may read.

    ``key`` names the file, and must differ whenever the pictures may.
    """

    def __init__(self, key: str) -> None:
        self._path = _folder() / f"{key}.frames"
        self._bound = _bound()
        # By step: where its picture is in the file.
        self._places: dict[int, int] = {}
        self._scanned = 0
        # What may still be written before the folder is measured again.
        self._room = 0
        self._is_writable = True

    def get(self, step: int) -> Array | None:
        try:
            with self._path.open("rb") as file:
                if step not in self._places:
                    self._scan(file.fileno())
                if step not in self._places:
                    return None
                file.seek(self._places[step])
                found, height, width, size = _HEAD.unpack(file.read(_HEAD.size))
                plain = zstandard.decompress(file.read(size))
                if found == step:
                    return np.frombuffer(bytearray(plain), np.uint8).reshape(height, width, 3)
        except (zstandard.ZstdError, struct.error, ValueError):  # A writer was killed.
            with suppress(OSError):
                self._path.unlink()
        except OSError:
            pass
        self._places, self._scanned = {}, 0
        return None

    def _scan(self, descriptor: int) -> None:
        end = os.fstat(descriptor).st_size
        if end and not self._scanned:
            with suppress(OSError):
                os.utime(self._path)  # What was looked at last is dropped last.
        while self._scanned + _HEAD.size <= end:
            os.lseek(descriptor, self._scanned, os.SEEK_SET)
            step, _, _, size = _HEAD.unpack(os.read(descriptor, _HEAD.size))
            if self._scanned + _HEAD.size + size > end:
                break
            self._places[step] = self._scanned
            self._scanned += _HEAD.size + size

    def put(self, step: int, frame: Array) -> None:
        if not self._is_writable:
            return
        packed = zstandard.ZstdCompressor(level=1, write_checksum=True).compress(frame.tobytes())
        record = _HEAD.pack(step, *frame.shape[:2], len(packed)) + packed
        try:
            if self._room < len(record):
                self._room = _make_room(self._path, max(len(record), self._bound // 32))
            self._is_writable = self._room >= len(record)
            if self._is_writable:
                with locked(self._path), open(self._path, "ab", 0, opener=_private) as file:
                    file.write(record)
                self._room -= len(record)
        except OSError as error:
            self._is_writable = False
            warn(f"Drawn pictures are not cached: {error}. RECORDKIT_CACHE names another folder.")
