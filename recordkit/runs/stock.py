"""What a run holds on disk, and which of it is spared from deletion.

A ``home`` is a run, or a folder that is one recording.
"""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from recordkit._base.dtypes import Array
from recordkit._base.leases import EXPIRY_SECONDS, is_held
from recordkit._base.names import finished_suffix, is_partial
from recordkit.errors import FormatError
from recordkit.pictures.clip import RAW_SUFFIX, shape_file
from recordkit.reading.cameras import clips_by_env
from recordkit.reading.folders import INDEX, find_recordings, shard_folders, stored_files
from recordkit.store import format as fmt
from recordkit.store import mapping
from recordkit.store.declarations import last_commit
from recordkit.store.shard import Shard


@dataclass(frozen=True)
class Item:
    """A shard or a clip. ``time`` is that of its last write."""

    path: Path
    nbytes: int
    time: float
    is_being_written: bool

    @property
    def is_shard(self) -> bool:
        return self.path.suffix == fmt.SHARD_SUFFIX


def recordings_of(home: Path) -> list[Path]:
    is_recording = next(home.glob(f"*{fmt.SHARD_SUFFIX}"), None) is not None
    return [home] if is_recording else find_recordings(home / "episodes")


def shards_of(home: Path) -> list[Path]:
    return [folder for recording in recordings_of(home) for folder in shard_folders(recording)]


def take_stock(home: Path) -> list[Item]:
    """The shards and clips, oldest first, without links or videos that no logger put there."""
    items = []
    for folder in shards_of(home):
        with suppress(FileNotFoundError):
            items += [] if folder.is_symlink() else [shard_item(folder)]
    videos, logged = home / "videos", {home / file for file in stored_files(home)}
    for parent, _, names in () if videos.is_symlink() else os.walk(videos):
        for path in (Path(parent, name) for name in names):
            with suppress(FileNotFoundError):
                is_ours = path in logged or is_partial(path)
                if is_ours and finished_suffix(path) in (".mp4", ".pt", RAW_SUFFIX):
                    items.append(_clip_item(path))
    return sorted(items, key=lambda item: (item.time, item.path))


def shard_item(folder: Path) -> Item:
    changed = folder.stat()
    nbytes, written, is_closed = _cached_measures(folder, changed.st_mtime_ns, _log_size(folder))
    if is_closed:
        return Item(folder, nbytes, written, False)
    nbytes, written = _size_and_time(folder)
    # A writer makes the folder, then takes its lease in it, and then writes.
    is_new = not nbytes and time.time() - written < EXPIRY_SECONDS
    return Item(folder, nbytes, written, is_new or is_held(folder / fmt.WRITER_LOCK))


def _log_size(folder: Path) -> int:
    with suppress(FileNotFoundError):
        return (folder / fmt.COMMITS).stat().st_size
    return 0


@functools.lru_cache(maxsize=1 << 14)
def _cached_measures(folder: Path, changed: int, log_size: int) -> tuple[int, float, bool]:
    """A shard's size and time, and whether it is closed. A closed one is measured only once."""
    is_closed = False
    with suppress(FormatError):
        is_closed = last_commit(folder)[0].get("closed") is True
    return *_size_and_time(folder), is_closed


def _size_and_time(folder: Path) -> tuple[int, float]:
    with os.scandir(folder) as entries:
        files = [entry.stat() for entry in entries if not entry.name.startswith(".")]
    written = max((file.st_mtime for file in files), default=folder.stat().st_mtime)
    return sum(file.st_size for file in files), written


def _clip_item(path: Path) -> Item:
    status, shape = path.lstat(), shape_file(path)
    nbytes = status.st_size
    if path.suffix == RAW_SUFFIX and shape.exists():
        nbytes += shape.stat().st_size
    return Item(path, nbytes, status.st_mtime, is_partial(path) and is_held(path))


def spared_episodes(shard: Shard) -> Array:
    """A mask of the episodes that a flight recorder saved, or that have a label."""
    is_spared = np.full(shard.count["starts"], ("ends", fmt.REASON) in shard.columns)
    is_spared[[row for row in shard.labels.labelled() if 0 <= row < len(is_spared)]] = True
    return is_spared


def clips_showing(home: Path, chosen: Iterable[tuple[Shard, Array]]) -> set[Path]:
    """The clips that show a step of any episode in these masks."""
    paths: set[Path] = set()
    by_env = clips_by_env(home) if (home / INDEX).exists() else {}
    for shard, mask in chosen:
        starts, lengths = shard.table("starts")[mask], shard.outcomes["length"][mask]
        for env in np.unique(starts["env"]).tolist() if by_env else ():
            is_of_env = starts["env"] == env
            begins = starts["env_step"][is_of_env]
            ends = begins + lengths[is_of_env]
            for _, clip, first, _ in by_env.get((shard.header.get("env_id"), env), ()):
                tick, stride, count = clip.info["ticks"][-1]
                # An episode ends in the tick in which the next begins, which is no overlap.
                if ((begins < max(tick + stride * (count - 1), first + 1)) & (ends > first)).any():
                    paths.add(clip.path)
    return paths


def spared_clips(home: Path) -> set[Path]:
    """The clips that a flight recorder saved, and those that show a spared episode."""
    entries = stored_files(home).items()
    saved = {home / file for file, entry in entries if dict(entry.get("info", {})).get("reason")}
    shards = filter(None, map(open_shard, shards_of(home)))
    masks = ((shard, spared_episodes(shard)) for shard in shards)
    return saved | clips_showing(home, ((shard, mask) for shard, mask in masks if mask.any()))


def let_go_of_shards() -> None:
    """Unmap cached shards. A mapped file keeps its room on disk, and on Windows can't move."""
    _cached_shard.cache_clear()
    mapping.shared.cache_clear()


def open_shard(folder: Path) -> Shard | None:
    """The shard, or None if it is damaged or from a newer release, and so is never deleted."""
    with suppress(FormatError, FileNotFoundError):
        return _cached_shard(folder, _log_size(folder))
    return None


@functools.lru_cache(maxsize=256)
def _cached_shard(folder: Path, log_size: int) -> Shard:
    return Shard(folder)
