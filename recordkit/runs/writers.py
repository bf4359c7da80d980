"""Who writes to a run. Each logger and each recorder holds one lease, which has its entry in it.

A writer adds its entry to a log when it begins and when it leaves. So the log and the leases
together say what every writer has done, also one that was killed.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from recordkit._base import jobs, journal, leases
from recordkit._base.disk import if_there_is_room
from recordkit._base.leases import Lease
from recordkit._base.lifecycle import Outcome

FOLDER = ".writers"
Kind = Literal["logger", "recorder"]
_WRITE = os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0)
# An entry is padded to a multiple of this, so that overwriting it needs no room on a full disk.
_PADDING = 1024
# Another machine's writer is taken to be gone if it misses this many beats while it is watched.
_MISSED_BEATS = 6


@dataclass(frozen=True, slots=True)
class Entry:
    """What one writer says of itself. A logger has no ``tag``."""

    tag: str | None = None
    id: str = field(default_factory=lambda: os.urandom(8).hex())
    job: str = field(default_factory=jobs.job)
    rank: int = field(default_factory=jobs.rank)
    # The highest step that it was given.
    step: int = 0

    # A logger's part in the run: an owner decides its status, and a visitor makes no restart.
    role: Literal["owner", "copy", "visitor"] = "owner"
    # Whether no other such logger may share the run.
    is_exclusive: bool = False
    # Whether it writes only what recorders give it, as the ranks above 0 do.
    is_muted: bool = False
    # Which start of the run it is part of, from 0. It is None until the writer has begun.
    start: int | None = None
    outcome: Outcome | None = None

    # A recorder's number among those of its tag, its frames, and its next episode's number.
    index: int = 0
    frames: int = 0
    number: int = 0
    # Each start_step begins a new attempt, whose writers count on together from `base`.
    attempt: int = 0
    base: int = 0


def _parsed(fields: Any) -> Entry | None:
    """The entry with these fields, or None. Texts are interned, since many entries share them."""
    with suppress(TypeError, AttributeError):
        texts = {name: sys.intern(value) for name, value in fields.items() if type(value) is str}
        return Entry(**fields | texts)
    return None


def taking_turns(run: Path) -> AbstractContextManager[None]:
    """The lock under which one writer at a time begins, leaves or adds to the log."""
    return leases.locked(run / "writers")


class Roll:
    """The entries of a run's writers, by id, as they were at the latest ``look``."""

    def __init__(self, run: Path, kinds: tuple[Kind, ...] = ("logger", "recorder")) -> None:
        self.entries: dict[str, Entry] = {}
        # The lease of each writer that has not left. The writer may have died.
        self.leases: dict[str, Path] = {}
        self._subjects = [run / FOLDER / kind for kind in kinds]
        self._log = journal.Follower(run / FOLDER / "log.jsonl")

    def look(self, skipped: Path | None = None) -> Roll:
        """Read the leases and then the log, so that a writer which leaves meanwhile is seen."""
        leased = {}
        for path in (path for subject in self._subjects for path in leases.leases_on(subject)):
            with suppress(FileNotFoundError, ValueError):
                if path != skipped and (entry := _parsed(json.loads(path.read_bytes()))):
                    leased[entry.id] = (path, entry)
        is_another_log, lines = self._log.read_on()
        if is_another_log:
            self.entries = {}
        for entry in filter(None, map(_parsed, lines)):
            self.entries[entry.id] = entry
        for _, entry in leased.values():
            if entry.frames >= self.entries.get(entry.id, entry).frames:
                self.entries[entry.id] = entry
        self.leases = {writer_id: path for writer_id, (path, _) in leased.items()}
        return self

    def of(self, tag: str | None) -> list[Entry]:
        """The writers of a tag, or the loggers, that have begun."""
        begun = (entry for entry in self.entries.values() if entry.start is not None)
        return [entry for entry in begun if entry.tag == tag]

    def live(self, tag: str | None) -> list[Entry]:
        """The writers of a tag, or the loggers, that are alive, whether they have begun or not."""
        leased = ((self.entries[writer_id], path) for writer_id, path in self.leases.items())
        return [entry for entry, path in leased if entry.tag == tag and leases.is_alive(path)]

    @property
    def start(self) -> int:
        """The run's latest start."""
        return max((entry.start or 0 for entry in self.entries.values()), default=0)

    def note(self, *entries: Entry) -> bool:
        """Add entries to the log, under ``taking_turns``. Returns whether the disk had room."""
        self.entries |= {entry.id: entry for entry in entries}
        with if_there_is_room():
            journal.append_unshared(self._log.path, *map(asdict, entries))
            return True
        return False

    def bury(self, silent: set[Path]) -> None:
        """Move the entries of dead and ``silent`` leases to the log, under ``taking_turns``."""
        for writer_id, path in list(self.leases.items()):
            if path in silent or not leases.is_alive(path):
                entry = self.entries[writer_id]
                if entry.start is None or not path.exists() or self.note(entry):
                    path.unlink(missing_ok=True)
                del self.leases[writer_id]

    def watch_other_machines(self) -> set[Path]:
        """Wait until each writer elsewhere has beaten twice, and return the leases that didn't.

        After that, those writers have seen this process's lease.
        """
        elsewhere = [path for path in self.leases.values() if not leases.is_local(path)]
        touches = {path: {leases.touched(path)} for path in elsewhere if leases.is_alive(path)}
        deadline = time.monotonic() + _MISSED_BEATS * leases.BEAT_SECONDS
        # A lease that has gone has the time None.
        while waiting := [
            path for path, times in touches.items() if len(times) < 3 and None not in times
        ]:
            if time.monotonic() > deadline:
                return {path for path in waiting if len(touches[path]) == 1}
            time.sleep(leases.BEAT_SECONDS / 20)
            for path in waiting:
                touches[path].add(leases.touched(path))
        return set()


class Writer(Lease):
    """One writer's lease on a run. ``entry`` is what it last saved there."""

    def __init__(self, run: Path, entry: Entry) -> None:
        super().__init__(run / FOLDER / ("logger" if entry.tag is None else "recorder"))
        self.run, self.entry = run, entry
        # The live loggers on other machines. Appends that they may make too need the lock.
        self.neighbours: list[Entry] = []
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._lock = threading.Lock()
        self.take()
        self.update()

    def update(self, **changes: Any) -> None:
        with self._lock, if_there_is_room(), suppress(FileNotFoundError):  # The run may be gone.
            self.entry = replace(self.entry, **changes)
            if self.is_taken:
                text = json.dumps(asdict(self.entry)).encode()
                file = os.open(self.path, _WRITE, 0o666)
                try:
                    os.write(file, text.ljust(len(text) + -len(text) % _PADDING))
                finally:
                    os.close(file)

    def release(self) -> None:
        with self._lock:
            super().release()

    def beat(self) -> None:
        """Look for neighbours, then beat. So a neighbour that sees two beats has been seen."""
        if self.entry.tag is None:
            self.look_for_neighbours()
        if not self.path.exists():  # It was silent for so long that it was buried.
            self.update()
        super().beat()

    def look_for_neighbours(self) -> None:
        if all(map(leases.is_local, leases.leases_on(self.run / FOLDER / "logger"))):
            self.neighbours = []
            return
        roll = Roll(self.run, ("logger",)).look()
        loggers = roll.live(None)
        self.neighbours = [entry for entry in loggers if not leases.is_local(roll.leases[entry.id])]

    def leave(self) -> None:
        """Move the entry to the log, under ``taking_turns``. On a full disk the lease keeps it."""
        if self.entry.start is not None and not Roll(self.run).note(self.entry):
            self.path.rename(leases.as_dead(self.path))
        self.release()
