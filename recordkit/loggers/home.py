"""The folder that recorders write into, as they need it: its recordings, counts and budget."""

from __future__ import annotations

import math
from contextlib import suppress
from functools import partial
from pathlib import Path

from recordkit.errors import FormatError, InputError
from recordkit.reading.folders import shard_folders
from recordkit.runs import counts
from recordkit.runs.budget import Room, make_room
from recordkit.runs.counts import Counter, Position
from recordkit.runs.folder import RunFolder, recording_folder
from recordkit.runs.restarts import note_restart
from recordkit.store.files import Files, Folder
from recordkit.store.shard import Shard


class Home:
    """The run folder that recorders write into. ``path`` is None if a logger has none.

    Unless it ``keeps_counts``, every recorder counts its steps and episodes from 0.
    """

    def __init__(self, path: Path | None, keeps_counts: bool = True) -> None:
        self.path = path
        self.keeps_counts = keeps_counts

    def _folder(self) -> Path:
        if self.path is None:
            raise InputError("This logger has no run folder to record into. Pass a folder.")
        return self.path

    def recording(self, tag: str) -> Path:
        return recording_folder(self._folder(), tag)

    def files(self, tag: str) -> Files:
        return Folder(self.recording(tag))

    def join(self, tag: str, start_step: int | None) -> Counter:
        if self.path is None or not self.keeps_counts:
            return Counter(self.path, Position(start_step or 0))
        counter = counts.join(self.path, tag, start_step, partial(self._end_of_data, tag))
        if start_step is not None and counter.stopped is not None:
            note_restart(self.path, start_step, tag)
        return counter

    def _end_of_data(self, tag: str) -> Position | None:
        """For a run from before counts were kept, or one that was copied without them."""
        run, found = self._folder(), []
        if step := RunFolder(run).last_step("scalars", f"{tag}/return"):
            found.append(Position(step))
        with suppress(FileNotFoundError, FormatError):
            for folder in shard_folders(self.recording(tag)):
                found += _end_of_shard(Shard(folder))
        return Position(*map(max, zip(*found, strict=True))) if found else None

    def latest(self) -> int:
        if self.path is None or not self.keeps_counts:
            return counts.latest_in_process(self.path)
        return counts.latest(self.path)

    def make_room(self, max_bytes: int) -> Room:
        return make_room(self._folder(), max_bytes)


class RecordingHome(Home):
    """A folder that is one recording, and no run."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, keeps_counts=False)

    def recording(self, tag: str) -> Path:
        return self._folder()


def _end_of_shard(shard: Shard) -> list[Position]:
    starts = shard.table("starts")
    if not len(starts):
        return []
    sub_envs = math.prod(shard.header.get("batch_size") or ())
    stops = starts["global_step"] + shard.outcomes["length"] * sub_envs
    return [Position(int(stops.max()), int(starts["number"].max()) + 1)]
