"""Tells whether files have changed, from their status alone."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

# By path: each file's inode, size and time of change.
Stamp = dict[str, tuple[int, int, int]]


def of_files(paths: Iterable[str | Path]) -> Stamp:
    found = {}
    for path in paths:
        with suppress(FileNotFoundError):
            status = os.stat(path)
            found[os.fspath(path)] = status.st_ino, status.st_size, status.st_mtime_ns
    return found


def of_folder(folder: Path) -> Stamp:
    """The files directly in it that are not hidden."""
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        return of_files([it.path for it in entries if it.name[0] != "." and it.is_file()])
    return {}


def has_only_grown(before: Stamp, now: Stamp) -> bool:
    """Whether each file is as it was, or longer."""
    return all(
        (new := now.get(path)) and (new == old or (new[0] == old[0] and new[1] > old[1]))
        for path, old in before.items()
    )
