"""Deletes clips and episodes, singly or to hold a run within a budget, and records that it did.

A drop takes effect at one moment: a shard's when it is renamed, and a clip's when the index says
so. Readers need no repair after a kill. Whoever drops next clears what the kill has left.
"""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from recordkit._base.disk import if_there_is_room, is_disk_full
from recordkit._base.dtypes import Array
from recordkit._base.journal import Entry, append_line, append_unshared, read_lines
from recordkit._base.leases import leases_on, locked
from recordkit._base.names import is_partial
from recordkit.pictures.clip import Clip, remove_clip
from recordkit.reading.folders import DROPPED, INDEX, INDEX_VERSION, copies_of, stored_files
from recordkit.runs import stock
from recordkit.runs.stock import Item, spared_episodes
from recordkit.store import format as fmt
from recordkit.store.copying import copy_episodes
from recordkit.store.files import Folder
from recordkit.store.index import Places
from recordkit.store.labels import labels_beside, labels_locked
from recordkit.store.shard import Shard

# In the run: the line that the drop under way will add to the log.
_UNDER_WAY = ".dropping.jsonl"
# In a recording: the folder in which copies are written, and the ending of a shard that has gone.
_COPIES, _GONE_SUFFIX = ".copies", f".dropped{fmt.SHARD_SUFFIX}"
# In the temporary folder: where copies wait while a full disk has no room for them.
_REFUGE = "recordkit-spared-"


@contextmanager
def deleting_from(home: Path) -> Iterator[None]:
    """Lock out other processes that delete from this run, and clear what a kill has left."""
    with locked(home / ".dropping.lock"):
        for recording in stock.recordings_of(home):
            _clear_leftovers(recording)
        _finish_interrupted(home)
        yield
        for folder in filter(_refuge_of, stock.shards_of(home)):
            _bring_back(folder)


def _announce(home: Path, item: Item, why: str, **details: object) -> Entry:
    """Save the log entry of a drop that is about to happen, in case a kill interrupts it."""
    path = item.path.relative_to(home).as_posix()
    entry = {"time": time.time(), "path": path, "why": why, **details}
    with if_there_is_room():
        (home / DROPPED).touch()  # It shows that a folder without shards was a recording.
        append_unshared(home / _UNDER_WAY, entry)
    return entry


def _log_drop(home: Path, entry: Entry | None) -> None:
    if entry is not None:
        with if_there_is_room():  # A reader that maps the deleted files holds on to their room.
            append_unshared(home / DROPPED, entry)
    (home / _UNDER_WAY).unlink(missing_ok=True)


def _finish_interrupted(home: Path) -> None:
    entry = next(read_lines(home / _UNDER_WAY), {})
    path = home / (name := str(entry.get("path")))
    is_clip = "clips" in entry and path.resolve().is_relative_to(home.resolve() / "videos")
    if is_clip and name not in stored_files(home):
        _delete_clip(path)
    is_unlogged = entry and not path.exists() and entry not in read_lines(home / DROPPED)
    _log_drop(home, entry if is_unlogged else None)


def drop_clip(home: Path, item: Item, why: str) -> int:
    """Delete a clip, and return the bytes that are freed."""
    entry = _announce(home, item, why, bytes=item.nbytes, clips=1)
    line = {"v": INDEX_VERSION, "kind": "videos", "dropped": entry["path"]}
    try:
        append_line(home / INDEX, line)
    except OSError as error:
        if not is_disk_full(error):
            raise
        _delete_clip(item.path)
        append_line(home / INDEX, line)
    _delete_clip(item.path)
    _log_drop(home, entry)
    return item.nbytes


def _delete_clip(path: Path) -> None:
    remove_clip(Clip(path, 1.0))
    for lease in leases_on(path) if is_partial(path) else ():
        lease.unlink(missing_ok=True)


def drop_episodes(
    home: Path, item: Item, shard: Shard, kept: Callable[[Shard], Array], why: str
) -> int:
    """Replace a shard by a copy of the episodes in the mask ``kept``. Return the bytes freed.

    ``kept`` is called while nobody can label, so a label is never lost to a race. On a full
    disk only ``prune`` copies by way of the temporary folder, which may not outlast a job.
    """
    with _replacing(item.path):
        is_kept = kept(shard)
        if len(is_kept) and is_kept.all():
            return 0
        copy = _copy_anywhere if why == "prune" else _copy_here
        copied_bytes = copy(item, shard, is_kept.nonzero()[0]) if is_kept.any() else 0
        freed = max(item.nbytes - copied_bytes, 0)
        steps = shard.table("starts")["global_step"][~is_kept].tolist()
        step_range = {"first_step": min(steps), "last_step": max(steps)} if steps else {}
        entry = _announce(home, item, why, bytes=freed, episodes=len(steps), **step_range)
        is_gone = _take_away(item.path)
    try:
        for folder in filter(_refuge_of, copies_of(item.path) if copied_bytes else ()):
            _bring_back(folder)
    finally:
        _log_drop(home, entry if is_gone else None)
    return freed if is_gone else 0


@contextmanager
def _replacing(shard: Path) -> Iterator[None]:
    with labels_locked(shard.parent):
        try:
            yield
        finally:
            _clear_leftovers(shard.parent)


def _take_away(shard: Path) -> bool:
    """Hide a shard by renaming it, so that readers take its copies. False if that fails."""
    stock.let_go_of_shards()
    with suppress(PermissionError):  # On Windows, while a reader maps it.
        shard.rename(shard.with_name(f".{shard.stem}{_GONE_SUFFIX}"))
        return True
    return False


def _copy_here(item: Item, shard: Shard, episodes: Array) -> int:
    work = item.path.with_name(_COPIES)
    work.mkdir()
    return _copy(item, shard, episodes, work)


def _copy_anywhere(item: Item, shard: Shard, episodes: Array) -> int:
    """Copy beside the shard, or on a full disk into the temporary folder, with links to there."""
    with if_there_is_room():
        return _copy_here(item, shard, episodes)
    _clear_leftovers(item.path.parent)
    work, refuge = item.path.with_name(_COPIES), Path(tempfile.mkdtemp(prefix=_REFUGE))
    try:
        work.symlink_to(refuge)
        return _copy(item, shard, episodes, work)
    except OSError as error:
        shutil.rmtree(refuge)
        if not is_disk_full(error):
            raise
        raise OSError(
            error.errno,
            f"The episodes of {item.path} that are to stay must be copied first, and there is no "
            f"room beside it or in {refuge.parent}. Set TMPDIR to a folder on another disk",
        ) from error


def _copy(item: Item, shard: Shard, episodes: Array, work: Path) -> int:
    """Put copies beside the shard, where they don't count while it is there. Return their size."""
    places = Places.within(shard, episodes)
    copy_episodes(places, work, shard.schema, None, lambda done: None, durable=True)
    nbytes = Folder(work).size()
    for number, copy in enumerate(list(work.iterdir())):
        for file in copy.iterdir():
            os.utime(file, (item.time, item.time))
        name = item.path.with_name(fmt.copy_name(item.path))
        if work.is_symlink():  # A short link needs no block of the disk.
            name.symlink_to(copy.rename(work.readlink() / str(number)))
        else:
            copy.rename(name)
    if work.is_symlink():
        work.unlink()
    else:
        work.rmdir()
    return nbytes


def _refuge_of(link: Path) -> Path | None:
    """The temporary folder that a link of ours leads to, or into."""
    target = link.readlink() if link.is_symlink() else Path()
    return next((path for path in (target, target.parent) if path.name.startswith(_REFUGE)), None)


def _bring_back(link: Path) -> None:
    """Replace the link by a real copy, unless it leads to another machine's folder."""
    if (shard := stock.open_shard(link)) is None:
        return
    with _replacing(link):
        try:
            _copy_here(stock.shard_item(link), shard, np.arange(shard.count["starts"]))
        except OSError as error:
            raise OSError(
                error.errno,
                f"{error.strerror}. The episodes that were spared are in {link.readlink()}, and "
                "readable on this machine. Free some room or close any viewer, and run `recordkit "
                "prune --yes` again, which moves them back",
            ) from error
        _take_away(link)


def _clear_leftovers(recording: Path) -> None:
    """Delete the shards that were taken away, and the copies that never came to count."""
    names = os.listdir(recording)
    for name in names:
        if name.startswith(".") and name.endswith(_GONE_SUFFIX):
            shard = recording / f"{name[1:].removesuffix(_GONE_SUFFIX)}{fmt.SHARD_SUFFIX}"
            labels_beside(shard).unlink(missing_ok=True)
            _delete(recording / name)
    for name in fmt.waiting_copies([name for name in names if name.endswith(fmt.SHARD_SUFFIX)]):
        _delete(recording / name)
    if _COPIES in names:
        _delete(recording / _COPIES)


def _delete(folder: Path) -> None:
    """On NFS, a file that this machine has open stays for now, and is deleted at a later turn."""
    if not folder.is_symlink():
        shutil.rmtree(folder, ignore_errors=True)
        return
    if (refuge := _refuge_of(folder)) is not None:
        shutil.rmtree(folder.readlink(), ignore_errors=True)
        with suppress(OSError):  # It may hold another copy.
            refuge.rmdir()
    folder.unlink()


# A budget is filled to this share. The rest is for what writers add before one checks again.
_FILLED_SHARE = 0.95


class Room(NamedTuple):
    """The state of a run's budget after making room.

    ``writers`` counts the shards being written, and is at least 1. ``is_full`` if what cannot be
    dropped leaves no room.
    """

    writers: int = 1
    is_full: bool = False


def _was_put_by_user(shard: Shard) -> bool:
    """Whether a user has put the shard into the run, by an export or an import, to keep it."""
    return shard.id_stem != fmt.original_name(shard.path) or "imported" in shard.header


def make_room(home: Path, max_bytes: int) -> Room:
    """Drop the oldest clips and episodes that are not spared, until the run fits its budget."""
    if not home.is_dir():
        return Room()
    with deleting_from(home):
        items = stock.take_stock(home)
        live = [item for item in items if item.is_being_written]
        total, safe_clips = sum(item.nbytes for item in items), None
        # The bytes of the shards that can be dropped only once the disk has room again.
        deferred = 0
        for item in items:
            if total - deferred <= max_bytes * _FILLED_SHARE:
                break
            if item.is_being_written:
                continue
            if not item.is_shard:
                safe_clips = stock.spared_clips(home) if safe_clips is None else safe_clips
                total -= 0 if item.path in safe_clips else drop_clip(home, item, "max_bytes")
            elif (shard := stock.open_shard(item.path)) and not _was_put_by_user(shard):
                with if_there_is_room():  # For the copy of its spared episodes.
                    total -= drop_episodes(home, item, shard, spared_episodes, "max_bytes")
                    continue
                deferred += item.nbytes
    undroppable = total - deferred - sum(item.nbytes for item in live)
    writers = max(sum(item.is_shard for item in live), 1)
    return Room(writers, is_full=undroppable > max_bytes * _FILLED_SHARE)
