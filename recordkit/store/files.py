"""Where a recording's bytes go."""

from __future__ import annotations

import itertools
import os
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from recordkit._base.disk import spare_bytes
from recordkit._base.leases import Lease
from recordkit._base.names import naming, replace, scratch_file
from recordkit.store import format as fmt

Buffer = bytes | memoryview
_WRITE = os.O_WRONLY | getattr(os, "O_BINARY", 0)
_MAX_PIECES = 512


class Files(Protocol):
    """Where a shard's writer puts its bytes: a local folder, or one behind a logger service."""

    def write(self, name: str, offset: int, pieces: Sequence[Buffer], durable: bool) -> None:
        """Write to ``<shard>/<file>``. At offset 0 the file is created."""

    def keep_model(self, name: str, content: bytes) -> None:
        """Store a file beside the shards, whole or not at all, unless it is there."""

    def size(self) -> int: ...

    def spare_bytes(self) -> int:
        """What recording may still take of the disk."""

    def claim(self, shard: str) -> Lease | None:
        """Make a shard's folder, with a lease in it that marks the shard as being written."""


class Folder:
    """A recording's folder on this machine.

    It opens a file for each write, so many keys need no descriptors and a fork inherits none.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, name: str, offset: int, pieces: Sequence[Buffer], durable: bool) -> None:
        path = os.path.join(self.path, name)  # Path objects would cost as much as a small write.
        is_header = name.endswith(fmt.HEADER)
        if is_header and not offset:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        with naming(path):
            # Not open(), whose extra system calls each give up the GIL and wait to get it back.
            file = os.open(path, _WRITE if offset else _WRITE | os.O_CREAT | os.O_EXCL, 0o666)
            try:
                _write_at(file, offset, pieces)
                if durable:
                    _sync(file)
            finally:
                os.close(file)
        if durable and not offset and os.name == "posix":
            # A new file's name is in its folder. The header may have made all the folders above.
            for folder in Path(path).absolute().parents[: None if is_header else 1]:
                if os.access(folder, os.R_OK | os.W_OK):
                    descriptor = os.open(folder, os.O_RDONLY)
                    try:
                        os.fsync(descriptor)
                    finally:
                        os.close(descriptor)

    def keep_model(self, name: str, content: bytes) -> None:
        """Store a model's file. The recordings of one run share it by hard links, if possible."""
        if (target := self.path / Path(name).name).exists():
            return
        self.path.mkdir(parents=True, exist_ok=True)
        is_in_run = self.path.parent.name == "episodes"
        for other in self.path.parent.glob(f"*/{target.name}") if is_in_run else ():
            with suppress(OSError):
                return os.link(other, target)
        with scratch_file(self.path, "draft", fmt.MODEL_SUFFIX) as draft:
            draft.write_bytes(content)
            replace(draft, target)

    def size(self) -> int:
        total = 0
        for shard in self.path.glob(f"*{fmt.SHARD_SUFFIX}"):
            with suppress(FileNotFoundError, NotADirectoryError):  # It has just been dropped.
                total += sum(file.stat().st_size for file in shard.iterdir() if file.name[0] != ".")
        return total

    def spare_bytes(self) -> int:
        return spare_bytes(self.path)

    def claim(self, shard: str) -> Lease:
        (self.path / shard).mkdir(parents=True)
        return Lease(self.path / shard / fmt.WRITER_LOCK).take()


def _sync(file: int) -> None:
    if sys.platform == "darwin":  # There, fsync stops at the drive's cache.
        import fcntl

        with suppress(OSError):  # Network file systems lack it.
            fcntl.fcntl(file, fcntl.F_FULLFSYNC)
            return
    os.fsync(file)


def _write_at(file: int, offset: int, pieces: Sequence[Buffer]) -> None:
    rest = deque(memoryview(piece) for piece in pieces if len(piece))
    while rest:
        if hasattr(os, "pwritev"):
            count = os.pwritev(file, list(itertools.islice(rest, _MAX_PIECES)), offset)
        else:
            os.lseek(file, offset, os.SEEK_SET)
            count = os.write(file, rest[0])
        offset += count
        while rest and count >= len(rest[0]):
            count -= len(rest.popleft())
        if count:
            rest[0] = rest[0][count:]
