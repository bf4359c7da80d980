"""The folder that recorders write into, as they need it: its recordings, counts and budget."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from recordkit.errors import FormatError, InputError
from recordkit.loggers.steps import highest_in_process
from recordkit.reading.folders import shard_folders
from recordkit.runs import counts
from recordkit.runs.counts import Counter, Origin
from recordkit.runs.dropping import Room, make_room
from recordkit.runs.experiments import Claim
from recordkit.runs.folder import RunFolder, recording_folder
from recordkit.runs.writers import Roll
from recordkit.store.files import Files, Folder
from recordkit.store.shard import Shard

# Takes a claim and whether that is final, and raises if the run holds another experiment.
Admit = Callable[[Claim, bool], None]


class RunDir:
    """The run folder that recorders write into. ``path`` is None if a logger has none.

    ``admit`` is None for another library's logger, whose recorders each count from 0.
    """

    def __init__(self, path: Path | None, admit: Admit | None = None) -> None:
        self.path = path
        self.admit = admit
        self._roll: Roll | None = None

    def _folder(self) -> Path:
        if self.path is None:
            raise InputError("This logger has no run folder to record into. Pass a folder.")
        return self.path

    def recording(self, tag: str) -> Path:
        return recording_folder(self._folder(), tag)

    def files(self, tag: str) -> Files:
        return Folder(self.recording(tag))

    def join(self, tag: str, start_step: int | None) -> Counter:
        if self.path is None or self.admit is None:
            return Counter(self.path, Origin(start_step or 0))
        return counts.join(self.path, tag, start_step, partial(self._end_of_data, tag))

    def _end_of_data(self, tag: str) -> Origin | None:
        """Where a tag's data ends, for a run that is older than counts or was copied without."""
        run, ends = self._folder(), []
        if step := RunFolder(run).last_step("scalars", f"{tag}/return"):
            ends.append(Origin(step))
        with suppress(FileNotFoundError, FormatError):
            for folder in shard_folders(self.recording(tag)):
                ends += _end_of_shard(Shard(folder))
        steps, numbers = [end.step for end in ends], [end.number for end in ends]
        return Origin(max(steps), max(numbers)) if ends else None

    def latest(self) -> int:
        """The highest step that any logger or recorder of the run has reached."""
        if self.path is None or self.admit is None:
            return counts.latest_in_process(self.path)
        self._roll = self._roll or Roll(self.path)
        return max(counts.latest(self.path, self._roll.look()), highest_in_process(self.path))

    def make_room(self, max_bytes: int) -> Room:
        return make_room(self._folder(), max_bytes)


class RecordingDir(RunDir):
    """A folder that is one recording, and no run."""

    def recording(self, tag: str) -> Path:
        return self._folder()


def _end_of_shard(shard: Shard) -> list[Origin]:
    starts = shard.table("starts")
    if not len(starts):
        return []
    sub_envs = math.prod(shard.header.get("batch_size") or ())
    stops = starts["global_step"] + shard.outcomes["length"] * sub_envs
    return [Origin(int(stops.max()), int(starts["number"].max()) + 1)]
