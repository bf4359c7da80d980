"""Holds a run's episodes and clips within a number of bytes, by dropping the oldest."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from recordkit._base.disk import if_there_is_room
from recordkit.runs.dropping import drop_clip, drop_episodes, taking_turns
from recordkit.runs.stock import (
    open_shard,
    spared_clips,
    spared_episodes,
    take_stock,
)
from recordkit.store.format import original_name
from recordkit.store.shard import Shard

# The rest is for what the writers add before one of them looks again.
_FILLED_SHARE = 0.95


class Room(NamedTuple):
    """The state of a run's budget after making room.

    ``writers`` counts the shards being written, and is at least 1. ``is_full`` if what cannot be
    dropped leaves no room.
    """

    writers: int = 1
    is_full: bool = False


def _is_users(shard: Shard) -> bool:
    """Whether a user has put it into the run, by an export or an import, to keep it."""
    return shard.id_stem != original_name(shard.path) or "imported" in shard.header


def make_room(home: Path, max_bytes: int) -> Room:
    if not home.is_dir():
        return Room()
    with taking_turns(home):
        items = take_stock(home)
        live = [item for item in items if item.is_being_written]
        total, safe_clips = sum(item.nbytes for item in items), None
        # The shards that can be dropped once the disk has room again.
        waiting = 0
        for item in items:
            if total - waiting <= max_bytes * _FILLED_SHARE:
                break
            if item.is_being_written:
                continue
            if not item.is_shard:
                safe_clips = spared_clips(home) if safe_clips is None else safe_clips
                total -= 0 if item.path in safe_clips else drop_clip(home, item, "max_bytes")
            elif (shard := open_shard(item.path)) and not _is_users(shard):
                with if_there_is_room():  # For the copy of its spared episodes.
                    total -= drop_episodes(home, item, shard, spared_episodes, "max_bytes")
                    continue
                waiting += item.nbytes
    lasting = total - waiting - sum(item.nbytes for item in live)
    writers = max(sum(item.is_shard for item in live), 1)
    return Room(writers, is_full=lasting > max_bytes * _FILLED_SHARE)
