"""Finds recordings and their shards on disk."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from recordkit.errors import FormatError
from recordkit.store import format as fmt
from recordkit.store.run_folder import INDEX


def shard_folders(path: Path) -> list[Path]:
    """The shards of a recording, oldest first, or an error that says what ``path`` is instead."""
    if not path.exists():
        raise FileNotFoundError(f"There is no recording at {path}: the folder does not exist.")
    if not path.is_dir():
        raise FormatError(f"{path} is a file, but a recording is a folder.")
    entries = [entry for entry in sorted(path.iterdir()) if not entry.name.startswith(".")]
    shards = [entry for entry in entries if entry.suffix == fmt.SHARD_SUFFIX and entry.is_dir()]
    if entries and not shards:
        inside = ", ".join(map(str, find_recordings(path)[:5]))
        hint = f" There are recordings inside it: {inside}" if inside else ""
        raise FormatError(
            f"{path} is not a recording: it has no *{fmt.SHARD_SUFFIX} folders.{hint}"
        )
    return shards


def find_indexed_runs(root: Path) -> list[Path]:
    """Every run at or below ``root`` that has an index of its files."""
    return [folder for folder, _, files in _walk(root) if INDEX in files]


def find_recordings(root: Path) -> list[Path]:
    """Every recording at or below ``root``."""
    return sorted(folder for folder, has_shards, _ in _walk(root) if has_shards)


def _walk(root: Path) -> Iterator[tuple[Path, bool, list[str]]]:
    """Each folder that is no shard and isn't hidden, whether it has shards, and its files."""
    for folder, names, files in os.walk(root):
        yield Path(folder), any(name.endswith(fmt.SHARD_SUFFIX) for name in names), files
        names[:] = [n for n in names if not n.endswith(fmt.SHARD_SUFFIX) and not n.startswith(".")]
