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
from recordkit.runs.restarts import note_restart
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

    def __init__(self, run: Path | None, origin: Origin) -> None:
        self.run, self.origin = run, origin
        self._saved, self._is_released = Position(number=origin.number), False
        self._readers: list[weakref.WeakMethod[Callable[[], Position]]] = []
        # Pairs of this writer's frames, and the frames that its peers had added by then.
        self._marks: list[tuple[int, int]] = [(0, 0)]
        self._lock = threading.Lock()
        _counters.add(self)

    def follow(self, reader: Callable[[], Position]) -> None:
        """Take the position from ``reader``, a bound method, for as long as its object lives."""
        self._readers.append(weakref.WeakMethod(reader))

    def position(self) -> Position:
        live = (reader() for ref in self._readers if (reader := ref()) is not None)
        return Position(*map(max, zip(self._saved, *live, strict=True)))

    def step(self) -> int:
        """The highest step that this writer knows it has reached."""
        frames, _, given_step = self.position()
        return max(self.origin.step + frames + self._marks[-1][1] if frames else 0, given_step)

    def save(self, reported: Position | None = None) -> int:
        """Save the position, and return the peers' frames. A remote writer's is ``reported``."""
        with self._lock:
            if (position := reported or self.position()) != self._saved:
                others = max(self._exchange(position), self._marks[-1][1])
                if position.frames > self._saved.frames:
                    earlier = self._marks[:-1] if self._marks[-1][1] == others else self._marks
                    self._marks = [*earlier[-_MAX_MARKS:], (position.frames, others)]
                self._saved = position
            return self._marks[-1][1]

    def in_run(self, steps: Array) -> Array:
        """Add the peers' frames to steps that count this writer's alone. Call ``save`` first."""
        frames, others = np.array(self._marks).T
        marks = frames.searchsorted(steps - self.origin.step, "right")
        return steps + others.take(marks, mode="clip")  # type: ignore[no-any-return]

    def _exchange(self, position: Position) -> int:
        """Tell the other writers this one's position, and return the frames they have added."""
        return 0

    def release(self) -> None:
        """Note that the writer has closed. It may be used again later."""
        self._is_released = True


_counters: weakref.WeakSet[Counter] = weakref.WeakSet()


def _counters_of(run: Path | None) -> list[Counter]:
    return [counter for counter in list(_counters) if counter.run == run]


class _RunCounter(Counter):
    """A count that is saved in its writer's lease. ``others`` are its peers' frames so far."""

    def __init__(self, writer: Writer, roll: Roll, others: int) -> None:
        entry = writer.entry
        super().__init__(writer.run, Origin(entry.base + others, entry.number, entry.index))
        self.writer, self._roll, self._others_at_origin = writer, roll, others

    def _exchange(self, position: Position) -> int:
        if self._is_released and self.writer.run.is_dir():
            self.writer, self._is_released = Writer(self.writer.run, self.writer.entry), False
        writer = self.writer
        writer.update(**position._asdict())
        return _frames_of_peers(self._roll.look(writer.path), writer.entry) - self._others_at_origin

    def release(self) -> None:
        with self._lock, suppress(FileNotFoundError):  # The run may have been deleted.
            if not self._is_released:
                super().release()
                with taking_turns(self.writer.run):
                    self.writer.leave()


def _frames_of_peers(roll: Roll, own: Entry) -> int:
    others = (entry for entry in roll.of(own.tag) if entry.id != own.id)
    return sum(entry.frames for entry in others if entry.attempt == own.attempt)


def join(
    run: Path, tag: str, start_step: int | None, end_of_data: Callable[[], Origin | None]
) -> Counter:
    """Add a writer to a tag, and return its counter.

    If the run knows no earlier writer of the tag, ``end_of_data`` says where its data ends.
    """
    earlier = [counter for counter in _counters_of(run) if isinstance(counter, _RunCounter)]
    for counter in earlier:
        counter.save()
    # A writer in this process that has stepped already is no peer, even if it was never closed.
    predecessors = {counter.writer.entry.id for counter in earlier if counter.writer.entry.frames}
    roll, writer = Roll(run), Writer(run, Entry(tag))
    silent = set() if start_step is None else roll.look().watch_other_machines()
    with taking_turns(run):
        roll.look().bury(silent)
        known = roll.of(tag)
        if not known and (end := _legacy_count(run, tag) or end_of_data()):
            known = [Entry(tag, start=0, index=-1, number=end.number, base=end.step)]
            roll.note(*known)
        begun = (entry for entry in roll.live(tag) if entry.start is not None)
        peers = {entry.id: entry for entry in begun if entry.id not in predecessors}
        last = max(known, key=lambda entry: entry.attempt, default=Entry())
        attempt, base = last.attempt, last.base
        under_way = {(peer.attempt, peer.base) for peer in peers.values()}
        if start_step is not None and (attempt, start_step) not in under_way:
            attempt, base = attempt + 1, start_step
            if known:
                apart = sorted(_tags_with_frames(roll) - {tag})
                note_restart(run, start_step, tag=tag, apart=apart)
        writer.update(
            start=roll.start,
            index=max((entry.index for entry in known), default=-1) + 1,
            number=max((entry.number for entry in known if entry.id not in peers), default=0),
            attempt=attempt,
            base=base,
        )
        roll.note(writer.entry)
    return _RunCounter(writer, roll, _frames_of_peers(roll, writer.entry))


def _tags_with_frames(roll: Roll) -> set[str]:
    return {entry.tag for entry in roll.entries.values() if entry.tag is not None and entry.frames}


def _legacy_count(run: Path, tag: str | None) -> Origin | None:
    """Where a tag stopped in a run of format version 2, which keeps its counts in ``.counts``.

    Without a ``tag``, this gives the highest of all tags.
    """
    counts = filter(None, map(read_json, (run / ".counts").glob("*.json")))
    positions = [count["position"] for count in counts if tag in (None, count.get("tag"))]
    return Origin(*map(max, zip(*positions, strict=True))) if positions else None


def latest_in_process(run: Path | None) -> int:
    counters = (counter for counter in _counters_of(run) if not counter._is_released)
    return max((counter.step() for counter in counters), default=0)


def latest(run: Path, roll: Roll) -> int:
    """The highest step that any process has logged or recorded, and no start_step has undone."""
    steps, undone_before = [latest_in_process(run)], 0
    for tag in {entry.tag for entry in roll.entries.values()} - {None}:
        writers = roll.of(tag)
        attempt = max((writer.attempt for writer in writers), default=0)
        if writers := [writer for writer in writers if writer.attempt == attempt]:
            steps += [writers[0].base + sum(writer.frames for writer in writers)]
            steps += [writer.step for writer in writers]
            first_start = min(writer.start or 0 for writer in writers)
            undone_before = max(undone_before, first_start if attempt else 0)
    steps += [writer.step for writer in roll.of(None) if (writer.start or 0) >= undone_before]
    if not undone_before and (logged := _legacy_count(run, None)):
        steps.append(logged.step)
    return max(steps)


@forks.in_child
def _disown_all() -> None:
    """Forget the parent's counters, and renew their locks, which a thread may have held."""
    for counter in list(_counters):
        counter._lock = threading.Lock()
    _counters.clear()
