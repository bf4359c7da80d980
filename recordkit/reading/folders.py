"""Finds recordings, their shards and a run's other files on disk."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from recordkit._base.journal import read_lines
from recordkit.errors import FormatError
from recordkit.store import format as fmt

INDEX, STATE, DROPPED = "index.jsonl", "run.json", "dropped.jsonl"
HPARAMS = "hparams.json"
INDEX_VERSION = 1


def stored_files(run: Path) -> dict[str, dict[str, Any]]:
    """The index's entry for each file that was logged, and has not been dropped since."""
    entries = {}
    for entry in read_lines(run / INDEX):
        if "file" in entry and isinstance(entry.get("step"), int):
            entries[str(entry["file"])] = entry
        elif "dropped" in entry:
            entries.pop(str(entry["dropped"]), None)
    return entries


_FOREIGN_SUFFIXES = {".h5": "HDF5", ".hdf5": "HDF5", ".npz": "npz"}
_FOREIGN_SUFFIXES |= {".pkl": "pickle", ".pickle": "pickle"}
_FOREIGN_FILES = {
    "LeRobot": "meta/info.json",
    "Minari": "data/metadata.json",
    "tensordict": "meta.json",
}


def shard_folders(path: Path) -> list[Path]:
    """The shards of a recording, oldest first, or an error that says what ``path`` is instead."""
    return [path / name for name in shard_names(path)]


def shard_names(path: Path) -> list[str]:
    if not path.exists():
        raise FileNotFoundError(f"There is no recording at {path}: the folder does not exist.")
    if not path.is_dir():
        refuse_foreign(path)
        raise FormatError(f"{path} is a file, but a recording is a folder.")
    # While a shard is replaced by its copy, whose name has a "~", a listing may miss both. So
    # list until no entry has gone and no copy has appeared since the listing before.
    earlier, entries = _listed(path), _listed(path)
    while earlier.keys() - entries or any("~" in name for name in entries.keys() - earlier):
        earlier, entries = entries, _listed(path)
    shards = {name for name, is_shard in entries.items() if is_shard}
    if entries and not shards:
        refuse_foreign(path)
        inside = ", ".join(map(str, find_recordings(path)[:5]))
        is_emptied = (path / DROPPED).exists() and not (path / "episodes").exists()
        hint = f" There are recordings inside it: {inside}" if inside else ""
        if not is_emptied:
            raise FormatError(
                f"{path} is not a recording: it has no *{fmt.SHARD_SUFFIX} folders.{hint}"
            )
    return sorted(shards - fmt.waiting_copies(shards))


def _listed(path: Path) -> dict[str, bool]:
    """Whether each entry is a shard. Labels and models, which outlast shards, are skipped."""
    with os.scandir(path) as listing:
        return {
            entry.name: entry.name.endswith(fmt.SHARD_SUFFIX)
            and (entry.is_symlink() or entry.is_dir())
            for entry in listing
            if not entry.name.startswith(".")
            and not entry.name.endswith((f".{fmt.LABELS}", fmt.MODEL_SUFFIX))
        }


def copies_of(shard: Path) -> list[Path]:
    """The shards that have taken the place of one that was dropped."""
    folder, start = shard.parent, f"{fmt.original_name(shard)}~"
    names = shard_names(folder) if folder.is_dir() else ()
    return [folder / name for name in names if name.startswith(start)]


def foreign_format(path: Path) -> str | None:
    """The name of the path's format if it looks like a dataset to import, or else None."""
    if not path.is_dir():
        return _FOREIGN_SUFFIXES.get(path.suffix.lower())
    return next((name for name, file in _FOREIGN_FILES.items() if (path / file).is_file()), None)


def refuse_foreign(path: Path) -> None:
    """If the path is a dataset in another format, raise an error that says how to import it."""
    if path.exists() and (format := foreign_format(path)) and not find_recordings(path):
        target = f"{path.absolute().with_suffix('')}-recording"
        raise FormatError(
            f"{path} is no recording, but looks like a dataset ({format}). To make one of it, run: "
            f"{shlex.join(['recordkit', 'import', str(path), '-o', target])}"
        )


def home_of(recording: Path) -> Path:
    """The run that a recording is part of, or else the recording itself."""
    runs = (folder.parent for folder in recording.parents if folder.name == "episodes")
    for folder in (recording, *runs):
        if (folder / INDEX).is_file() or (folder / STATE).is_file():
            return folder
    return recording


def find_indexed_runs(root: Path) -> list[Path]:
    """Every run at or below ``root`` that has an index of its files."""
    return [folder for folder, _, files in _walk(root) if INDEX in files]


def find_recordings(root: Path) -> list[Path]:
    """Every recording at or below ``root``."""
    return sorted(folder for folder, has_shards, _ in _walk(root) if has_shards)


def _walk(root: Path) -> Iterator[tuple[Path, bool, list[str]]]:
    """Yield each visible folder that is not a shard, whether it has shards, and its files."""
    for folder, names, files in os.walk(root):
        yield Path(folder), any(name.endswith(fmt.SHARD_SUFFIX) for name in names), files
        names[:] = [n for n in names if not n.endswith(fmt.SHARD_SUFFIX) and not n.startswith(".")]
