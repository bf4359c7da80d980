"""The one append-only log: a JSON object on each line, and perhaps a last line that a kill tore."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from recordkit._base.leases import locked
from recordkit._base.names import naming

Entry = dict[str, Any]


def _parsed(line: bytes) -> Entry | None:
    with suppress(ValueError, RecursionError):
        if isinstance(entry := json.loads(line), dict):
            return entry
    return None


def read_lines(path: Path) -> Iterator[Entry]:
    """The log's entries, or none if there is no log. A torn line is passed over."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        yield from (entry for entry in map(_parsed, file) if entry is not None)


def append_line(path: Path, *entries: Entry) -> None:
    """Add to a log that others may add to as well. On NFS, appending alone is not atomic."""
    with locked(path):
        append_unshared(path, *entries)


def append_unshared(path: Path, *entries: Entry) -> None:
    """Add to a log that has one writer, or whose lock is held. It takes every entry or none."""
    with naming(path), path.open("a+b", buffering=0) as file:
        append_to(file, *entries)


def append_to(file: io.FileIO, *entries: Entry) -> None:
    """Add every entry or none to a log that is open in mode ``a+b``, after mending a torn line."""
    data = b"".join(json.dumps(entry).encode() + b"\n" for entry in entries)
    if size := file.seek(0, os.SEEK_END):
        file.seek(-1, os.SEEK_END)
        if file.read(1) != b"\n":
            file.seek(0)
            last_line = file.readall().rpartition(b"\n")[2]
            if _parsed(last_line) is None:
                size = file.truncate(size - len(last_line))
            else:
                data = b"\n" + data
    try:
        while data:
            data = data[file.write(data) :]
    except OSError:
        file.truncate(size)
        raise


class Follower:
    """A reader of a growing log, which reads each line once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._inode: int | None = None
        self._offset = 0

    def read_on(self) -> tuple[bool, Iterator[Entry | None]]:
        """Whether the log was replaced or removed, and its new entries, with None for damaged ones.

        A last line without its newline is left for later, since its writer may add the rest.
        """
        inode, data, is_replaced = None, b"", True
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            status = os.fstat(file.fileno())
            inode = status.st_ino
            is_replaced = inode != self._inode or status.st_size < self._offset
            file.seek(0 if is_replaced else self._offset)
            data = file.read()
        whole_lines = data[: data.rfind(b"\n") + 1]
        self._inode, self._offset = inode, (0 if is_replaced else self._offset) + len(whole_lines)
        return is_replaced, map(_parsed, io.BytesIO(whole_lines))
