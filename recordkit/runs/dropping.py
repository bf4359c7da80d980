"""Deletes one clip, or some episodes of one shard, and records that it did."""

from __future__ import annotations

import os
import shutil
import time
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from recordkit._base.dtypes import Array
from recordkit._base.journal import append_line, read_lines
from recordkit._base.leases import locked
from recordkit.pictures.clip import Clip, remove_clip
from recordkit.reading.logged import DROPPED, INDEX, INDEX_VERSION
from recordkit.runs.stock import Item, let_go_of_shards
from recordkit.store import format as fmt
from recordkit.store.copying import copy_episodes
from recordkit.store.files import Folder
from recordkit.store.index import Places
from recordkit.store.shard import Shard

# A folder beside the shard that is being dropped, and a file in the run that names that shard.
_WORK, _UNDER_WAY = ".dropping", ".dropping.json"


def taking_turns(home: Path) -> AbstractContextManager[None]:
    """Only one process at a time deletes from a run."""
    return locked(home / ".dropping.lock")


def _log_drop(home: Path, item: Item, why: str, **details: Any) -> None:
    path = item.path.relative_to(home).as_posix()
    append_line(home / DROPPED, {"time": time.time(), "path": path, "why": why, **details})


def drop_clip(home: Path, item: Item, why: str) -> int:
    """Return the bytes that are freed."""
    _log_drop(home, item, why, bytes=item.nbytes, clips=1)
    file = item.path.relative_to(home).as_posix()
    append_line(home / INDEX, {"v": INDEX_VERSION, "kind": "videos", "dropped": file})
    remove_clip(Clip(item.path, 1.0))
    return item.nbytes


def drop_episodes(
    home: Path, item: Item, shard: Shard, kept: Callable[[Shard], Array], why: str
) -> int:
    """Replace a shard by a copy of the episodes in the mask ``kept``. Return the bytes freed.

    The mask is asked for while nobody can label, so a label is never lost to a race.
    """
    work = item.path.parent / _WORK
    with shard.labels.held():
        is_kept = kept(shard)
        if len(is_kept) and is_kept.all():
            return 0
        shutil.rmtree(work, ignore_errors=True)
        append_line(home / _UNDER_WAY, {"shard": item.path.relative_to(home).as_posix()})
        copies = work / "kept"
        copies.mkdir(parents=True)
        places = Places.within(shard, is_kept.nonzero()[0])
        copy_episodes(places, copies, shard.schema, None, lambda done: None, durable=True)
        freed = max(item.nbytes - Folder(copies).size(), 0)
        for copy in list(copies.iterdir()):
            for file in copy.iterdir():
                os.utime(file, (item.time, item.time))
            name = f"{fmt.original_name(item.path)}~{uuid.uuid4().hex[:8]}{fmt.SHARD_SUFFIX}"
            copy.rename(copies / name)
        steps = shard.table("starts")["global_step"][~is_kept].tolist()
        step_range = {"first_step": min(steps), "last_step": max(steps)} if steps else {}
        let_go_of_shards()
        try:
            item.path.rename(work / "gone")
        except PermissionError:  # On Windows, while a reader maps it.
            finish_dropping(home)
            return 0
        try:
            _log_drop(home, item, why, bytes=freed, episodes=len(steps), **step_range)
        finally:
            finish_dropping(home)
    return freed


def finish_dropping(home: Path) -> None:
    """Also after a kill: the copies count once their original has been moved away."""
    for entry in read_lines(home / _UNDER_WAY):
        shard = home / str(entry.get("shard"))
        work = shard.parent / _WORK
        if not (
            work.exists() and os.path.normpath(work).startswith(os.path.normpath(home) + os.sep)
        ):
            continue
        if (work / "gone").exists():
            for copy in (work / "kept").glob(f"*{fmt.SHARD_SUFFIX}"):
                copy.rename(shard.parent / copy.name)
            shard.with_suffix(f".{fmt.LABELS}").unlink(missing_ok=True)
        shutil.rmtree(work)
    (home / _UNDER_WAY).unlink(missing_ok=True)
