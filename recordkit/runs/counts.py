"""How far each tag of a run has counted, so that a resumed run goes on from there.

Each writer has a small file of its own, which it overwrites, and holds a lock while it lives.
"""

from __future__ import annotations

import json
import os
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from recordkit._base import forks
from recordkit._base.leases import Lease, is_held, locked

FOLDER = ".counts"
# A recorder that starts within this time of a live one with its tag starts where that one did.
TOGETHER_SECONDS = 60.0
_WRITE = os.O_WRONLY | getattr(os, "O_BINARY", 0)


class Position(NamedTuple):
    """How far a tag has counted: a step, and the number of the next episode."""

    step: int = 0
    number: int = 0


class Counter:
    """One writer's count. This base class keeps it in memory only.

    ``run`` identifies the run within this process, and ``stopped`` is where the tag had got to, if
    this writer is the first to take it up again.
    """

    def __init__(self, run: object, origin: Position, stopped: Position | None = None) -> None:
        self.run, self.origin, self.stopped = run, origin, stopped
        self._saved, self._is_released = origin, False
        self._readers: list[weakref.WeakMethod[Callable[[], Position]]] = []
        self._lock = threading.Lock()
        _counters.add(self)

    def follow(self, reader: Callable[[], Position]) -> None:
        """``reader`` is a method that says how far its object has got."""
        self._readers.append(weakref.WeakMethod(reader))

    def position(self) -> Position:
        live = (method() for each in self._readers if (method := each()) is not None)
        return Position(*map(max, zip(self._saved, *live, strict=True)))

    @property
    def has_moved(self) -> bool:
        return bool(self._readers) and not self._is_released and self.position() != self.origin

    def save(self, told: Position | None = None) -> None:
        """``told`` is the position of a writer in another process."""
        with self._lock:
            if (position := told or self.position()) != self._saved:
                self._write(position)
                self._saved = position

    def _write(self, position: Position) -> None: ...

    def release(self) -> None:
        """Whoever starts from now on goes on from this writer's end."""


_counters: weakref.WeakSet[Counter] = weakref.WeakSet()


def latest_in_process(run: object) -> int:
    counters = (each for each in list(_counters) if each.run == run and not each._is_released)
    return max((each.position().step for each in counters), default=0)


class _Entry(NamedTuple):
    """What a writer's file says. The tag of a logger is None."""

    path: Path
    tag: str | None
    position: Position
    origin: Position
    started: float

    @property
    def lock_path(self) -> Path:
        return self.path.with_suffix(".lock")

    def text(self) -> bytes:
        """Always of one length, so that overwriting it needs no room on a full disk."""
        rest = json.dumps({"tag": self.tag, "origin": self.origin, "started": self.started})
        return b'{"position": [%20d, %20d], %s\n' % (*self.position, rest[1:].encode())


class FileCounter(Counter):
    """A count that is saved in a file of its own, whose lock shows that its writer lives."""

    def __init__(self, run: Path, entry: _Entry, stopped: Position | None) -> None:
        super().__init__(run, entry.origin, stopped)
        self._entry, self._alive = entry, Lease(entry.lock_path)
        self._alive.take()
        entry.path.write_bytes(entry.text())
        self._pid = os.getpid()

    def _write(self, position: Position) -> None:
        with suppress(FileNotFoundError):  # The run has been deleted.
            if self._pid != os.getpid():  # A forked worker counts apart from its parent.
                self._entry = self._entry._replace(path=_new_path(self._entry.path.parent))
                self._alive, self._pid = Lease(self._entry.lock_path), os.getpid()
                self._is_released = True
            if self._is_released and self._entry.path.parent.is_dir():
                self._is_released = not self._alive.take()
                self._entry.path.touch()
            file = os.open(self._entry.path, _WRITE)
            try:
                os.write(file, self._entry._replace(position=position).text())
            finally:
                os.close(file)

    def release(self) -> None:
        self._is_released = True
        self._alive.release()


def _new_path(folder: Path) -> Path:
    return folder / f"{uuid.uuid4().hex[:12]}.json"


def _entries(run: Path) -> Iterator[_Entry]:
    for path in (run / FOLDER).glob("*.json"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads(path.read_bytes())
            position, origin = (Position(*map(int, saved[key])) for key in ("position", "origin"))
            yield _Entry(path, saved["tag"], position, origin, float(saved["started"]))


def latest(run: Path) -> int:
    """The highest step that any process has logged or recorded."""
    return max([latest_in_process(run), *(entry.position.step for entry in _entries(run))])


def join(
    run: Path,
    tag: str | None,
    start_step: int | None = None,
    derive: Callable[[], Position | None] = lambda: None,
) -> Counter:
    """Start to count. ``derive`` works out from the data where a tag with no count has stopped."""
    folder = run / FOLDER
    folder.mkdir(parents=True, exist_ok=True)
    # One of this process that has stepped already came before, even if it was never closed.
    earlier = [it for it in list(_counters) if it.run == run and it.has_moved and tag is not None]
    for counter in earlier:
        counter.save()
    passed = {it._entry.path for it in earlier if isinstance(it, FileCounter)}
    with locked(folder / "turn.lock"):
        everyone = list(_entries(run))
        own = [each for each in everyone if each.tag == tag]
        dead = [each for each in own if not is_held(each.lock_path)]
        since = 0 if tag is None else time.time() - TOGETHER_SECONDS
        peers = [each for each in own if each not in dead and each.started > since]
        peers = [] if any(each.path in passed for each in peers) else peers
        stopped, started = None, time.time()
        if peers:
            origin, started = peers[0].origin, peers[0].started
        elif own:
            origin = stopped = Position(*map(max, zip(*(e.position for e in own), strict=True)))
        else:
            stopped = derive()
            origin = stopped or Position()
        if tag is None:
            origin = Position()
        elif start_step is not None:
            origin = origin._replace(step=start_step)
        entry = _Entry(_new_path(folder), tag, origin, origin, started)
        counter = FileCounter(run, entry, stopped)
        if stopped is not None and tag is not None and origin.step < stopped.step:
            # What earlier loggers reached has been taken back too.
            dead += [each for each in everyone if each.tag is None and not is_held(each.lock_path)]
        elif dead:
            furthest = [max(dead, key=lambda each: each.position[part]) for part in (0, 1)]
            dead = [each for each in dead if each not in furthest]
        for each in dead:
            each.path.unlink(missing_ok=True)
            each.lock_path.unlink(missing_ok=True)
    return counter


@forks.in_child
def _disown_all() -> None:
    """Another thread may have held a counter's lock at the fork."""
    for counter in list(_counters):
        counter._lock = threading.Lock()
    _counters.clear()
