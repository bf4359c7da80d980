"""A tag's step: the frames that all its writers have recorded, on top of its ``start_step``."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from recordkit._base import forks
from recordkit._base.dtypes import Array
from recordkit.runs.folder import read_json
from recordkit.runs.restarts import note_start_step
from recordkit.runs.writers import Entry, Roll, Writer, taking_turns

# How far back a writer remembers what the others had recorded, for a tape that lags behind.
_MAX_MARKS = 1024


class Position(NamedTuple):
    """How far a writer has got: its own frames, its next episode, and any step it was given."""

    frames: int = 0
    number: int = 0
    step: int = 0


class Origin(NamedTuple):
    """Where a writer begins: the tag's step, its first episode's number, and its own number."""

    step: int = 0
    number: int = 0
    writer: int | None = None


class Counter:
    """One writer's count. This base class has no run folder, and so counts alone.

    ``run`` identifies the run within this process.
    """

    def __init__(self, run: object, origin: Origin) -> None:
        self.run, self.origin = run, origin
        self._saved, self._is_released = Position(number=origin.number), False
        self._readers: list[weakref.WeakMethod[Callable[[], Position]]] = []
        # Up to each of these own frames, the frames that the others had added since the origin.
        self._marks: list[tuple[int, int]] = [(0, 0)]
        self._lock = threading.Lock()
        _counters.add(self)

    def follow(self, reader: Callable[[], Position]) -> None:
        """``reader`` is a method that says how far its object has got."""
        self._readers.append(weakref.WeakMethod(reader))

    def position(self) -> Position:
        live = (method() for each in self._readers if (method := each()) is not None)
        return Position(*map(max, zip(self._saved, *live, strict=True)))

    def step(self) -> int:
        """The highest step that this writer knows it has reached."""
        frames, _, given = self.position()
        return max(self.origin.step + frames + self._marks[-1][1] if frames else 0, given)

    def save(self, told: Position | None = None) -> int:
        """Return the others' frames. ``told`` is the position of a writer in another process."""
        with self._lock:
            if (position := told or self.position()) != self._saved:
                others = max(self._exchange(position), self._marks[-1][1])
                if position.frames > self._saved.frames:
                    earlier = self._marks[:-1] if self._marks[-1][1] == others else self._marks
                    self._marks = [*earlier[-_MAX_MARKS:], (position.frames, others)]
                self._saved = position
            return self._marks[-1][1]

    def in_run(self, steps: Array) -> Array:
        """Add the others' frames to steps that count this writer's alone. ``save`` comes first."""
        frames, others = np.array(self._marks).T
        marks = frames.searchsorted(steps - self.origin.step, "right")
        return steps + others.take(marks, mode="clip")  # type: ignore[no-any-return]

    def _exchange(self, position: Position) -> int:
        """Tell the other writers this one's position, and return the frames they have added."""
        return 0

    def release(self) -> None:
        """The writer has closed. It may yet go on."""
        self._is_released = True


_counters: weakref.WeakSet[Counter] = weakref.WeakSet()


class _RunCounter(Counter):
    """A count that is saved in its writer's lease. ``others`` were its peers' frames at first."""

    def __init__(self, writer: Writer, roll: Roll, others: int) -> None:
        entry = writer.entry
        super().__init__(writer.run, Origin(entry.base + others, entry.number, entry.index))
        self.writer, self._roll, self._first_others = writer, roll, others

    def _exchange(self, position: Position) -> int:
        if self._is_released and self.writer.run.is_dir():
            self.writer, self._is_released = Writer(self.writer.run, self.writer.entry), False
        writer = self.writer
        writer.update(**position._asdict())
        return _frames_of_peers(self._roll.look(writer.path), writer.entry) - self._first_others

    def release(self) -> None:
        with self._lock, suppress(FileNotFoundError):  # The run may have been deleted.
            if not self._is_released:
                super().release()
                with taking_turns(self.writer.run):
                    self.writer.leave()


def _frames_of_peers(roll: Roll, own: Entry) -> int:
    peers = (it for it in roll.of(own.tag) if it.attempt == own.attempt and it.id != own.id)
    return sum(peer.frames for peer in peers)


def join(
    run: Path, tag: str, start_step: int | None, end_of_data: Callable[[], Origin | None]
) -> Counter:
    """Start to count. ``end_of_data`` says where a tag has stopped that has had no writer."""
    earlier = [it for it in list(_counters) if isinstance(it, _RunCounter) and it.run == run]
    for counter in earlier:
        counter.save()
    # One of this process that has stepped already came before, even if it was never closed.
    passed = {it.writer.entry.id for it in earlier if it.writer.entry.frames}
    roll, writer = Roll(run), Writer(run, Entry(tag))
    silent = set() if start_step is None else roll.look().watch_other_machines()
    with taking_turns(run):
        roll.look().bury(silent)
        known = roll.of(tag)
        if not known and (end := _counted_earlier(run, tag) or end_of_data()):
            known = [Entry(tag, start=0, index=-1, number=end.number, base=end.step)]
            roll.note(*known)
        peers = {it.id: it for it in roll.live(tag) if it.start is not None and it.id not in passed}
        last = max(known, key=lambda entry: entry.attempt, default=Entry())
        attempt, base = last.attempt, last.base
        is_under_way = any((it.attempt, it.base) == (attempt, start_step) for it in peers.values())
        if start_step is not None and not is_under_way:
            attempt, base = attempt + 1, start_step
            if known:
                note_start_step(run, start_step, tag, _tags_with_frames(roll) - {tag})
        writer.update(
            start=roll.start,
            index=max((it.index for it in known), default=-1) + 1,
            number=max((it.number for it in known if it.id not in peers), default=0),
            attempt=attempt,
            base=base,
        )
        roll.note(writer.entry)
    return _RunCounter(writer, roll, _frames_of_peers(roll, writer.entry))


def _tags_with_frames(roll: Roll) -> set[str]:
    return {it.tag for it in roll.entries.values() if it.tag is not None and it.frames}


def _counted_earlier(run: Path, tag: str | None) -> Origin | None:
    """Runs of format version 2 have each writer's step and episode number in ``.counts``.

    Without a ``tag``, this gives the highest of all.
    """
    saved = map(read_json, (run / ".counts").glob("*.json"))
    positions = [each["position"] for each in saved if each and tag in (None, each.get("tag"))]
    return Origin(*map(max, zip(*positions, strict=True))) if positions else None


def latest_in_process(run: object) -> int:
    counters = (each for each in list(_counters) if each.run == run and not each._is_released)
    return max((each.step() for each in counters), default=0)


def latest(run: Path, roll: Roll) -> int:
    """The highest step that any process has logged or recorded, and no start_step has undone."""
    steps, undone_before = [latest_in_process(run)], 0
    for tag in {entry.tag for entry in roll.entries.values()} - {None}:
        writers = roll.of(tag)
        attempt = max((it.attempt for it in writers), default=0)
        if writers := [it for it in writers if it.attempt == attempt]:
            steps += [writers[0].base + sum(it.frames for it in writers)]
            steps += [it.step for it in writers]
            first_start = min(it.start or 0 for it in writers)
            undone_before = max(undone_before, first_start if attempt else 0)
    steps += [it.step for it in roll.of(None) if (it.start or 0) >= undone_before]
    if not undone_before and (logged := _counted_earlier(run, None)):
        steps.append(logged.step)
    return max(steps)


@forks.in_child
def _disown_all() -> None:
    """Another thread may have held a counter's lock at the fork."""
    for counter in list(_counters):
        counter._lock = threading.Lock()
    _counters.clear()
