"""Takes the steps that are to be stored out of a batch, as rows for a shard."""

from __future__ import annotations

import math
import mmap
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import IO, NamedTuple

import numpy as np

from recordkit._base.dtypes import Array, Key
from recordkit._base.worker import Inbox
from recordkit.replay.starts import UNKNOWN_START
from recordkit.replay.tracking import Tracker
from recordkit.store.format import CHANGES, START, TABLES, is_hidden
from recordkit.tape.batch import HIDDEN, PAUSE, Batch, Columns, Episodes, alike, join
from recordkit.tape.source import TERMINAL_WARNING, Source

# A step's note on changes to its world.
NOTE = ("next", *CHANGES)
IN_MEMORY = 16 << 20
_SEGMENT = 256 << 20
_ID, _STEP, _TOTAL = ("", "id"), ("", "step"), ("", "total")


class Observations:
    """The worker's record of what each lane observed before each step.

    That is the output of the lane's latest reset or step. If it wasn't seen, it is absent.
    """

    def __init__(self, source: Source, count: int, on_every_step: bool, inbox: Inbox) -> None:
        self._inbox = inbox
        self._source = source
        self._count = count
        self._on_every_step = on_every_step
        # The shape and dtype of each key that a reset has had.
        self._forms: dict[Key, tuple[tuple[int, ...], np.dtype]] = {}
        # What each lane observed at the end of the previous batch.
        self._latest = Columns()

    @property
    def nbytes(self) -> int:
        return self._latest.nbytes

    def no_rows(self) -> Columns:
        """Return an empty column for every key that a first observation can have."""
        forms = self._forms.items()
        return Columns({key: np.zeros((0, *shape), dtype) for key, (shape, dtype) in forms})

    def complete(self, batch: Batch) -> None:
        """Add each episode's first observation, and each step's if it cannot be derived later."""
        count, episodes, everyone = self._count, batch.episodes, np.arange(self._count)
        for key, value in batch.resets.values.values.items():
            if key[0]:
                self._forms[key] = (value.shape[2:], value.dtype)
        steps = batch.steps.values
        for key in self._source.observation_keys - self._forms.keys() - steps.keys():
            if (output := steps.get(("next", *key))) is not None:  # The recorder joined late.
                self._forms[key] = (output.shape[2:], output.dtype)
        firsts = episodes.first_row[count:], episodes.lane[count:]
        batch.firsts = self._before(batch, *firsts)
        if self._on_every_step:
            before = self._before(batch, *np.divmod(np.arange(len(batch) * count), count))
            inputs = before.only(
                lambda key: ("next", *key) in steps or (*HIDDEN, "next", *key) in steps
            )
            inputs = inputs.map(lambda array: array.reshape(len(batch), count, *array.shape[1:]))
            for key in [key for key in inputs.values if key not in batch.steps.values]:
                batch.steps.put(key, inputs.values[key], inputs.present.get(key, np.ones(1, bool)))
        self._latest = self._before(batch, everyone * 0 + len(batch), everyone)
        is_hidden = any((*HIDDEN, "next", *key) in steps for key in self._source.observation_keys)
        if is_hidden and self._source.warns_of_terminal_observations:
            self._inbox.warn_once_for_env("terminal", TERMINAL_WARNING)

    def _before(self, batch: Batch, rows: Array, lanes: Array) -> Columns:
        """Return the observation before each given step. A row may be one past the last."""
        resets, steps, width = batch.resets, batch.steps, len(batch) + 1
        step = rows - 1
        if not self._on_every_step and len(batch):  # Then each row follows a whole episode.
            step = np.where(rows > 0, batch.episodes.last_row[batch.episode[step, lanes]], -1)
        elif not batch.active.all():
            taken = np.where(batch.active, np.arange(len(batch))[:, None], -1)
            step = np.where(rows > 0, np.maximum.accumulate(taken)[rows - 1, lanes], -1)
        shows = resets.cuts & (resets.kind != PAUSE)[:, None]
        event_lanes, events = np.divmod(np.flatnonzero(shows.T), max(len(resets.kind), 1))
        places = np.append(-1, event_lanes * width + resets.position[events])
        latest = places.searchsorted(lanes * width + rows, "right") - 1
        is_reset = places[latest] > lanes * width + step
        from_reset = is_reset.nonzero()[0]
        from_step = (~is_reset & (step >= 0)).nonzero()[0]
        from_before = (~is_reset & (step < 0)).nonzero()[0]
        # Flat indices, since `take` is several times faster than indexing by rows and lanes.
        in_resets = resets.slot[events[latest[from_reset] - 1]] * self._count + lanes[from_reset]
        in_steps = step[from_step] * self._count + lanes[from_step]

        observed = Columns()
        for key, (shape, dtype) in self._forms.items():
            present, pieces = np.zeros(len(rows), bool), []
            for targets, columns, name, index, axes in (
                (from_reset, resets.values, key, in_resets, 2),
                (from_step, steps, ("next", *key), in_steps, 2),
                (from_before, self._latest, key, lanes[from_before], 1),
            ):
                if (source := columns.values.get(name)) is not None and len(targets):
                    cells = source.reshape(math.prod(source.shape[:axes]), *source.shape[axes:])
                    mask = columns.present.get(name)
                    present[targets] = True if mask is None else mask.flat[index]
                    pieces.append((targets, cells.take(index, 0)))
            # A reset may give another dtype or shape than a step does.
            arrays = alike([array for _, array in pieces] or [np.zeros((0, *shape), dtype)], 1)
            value = np.zeros((len(rows), *arrays[0].shape[1:]), arrays[0].dtype)
            for (targets, _), array in zip(pieces, arrays, strict=False):
                value[targets] = array
            observed.put(key, value, present)
        return observed


class Starts:
    """Each lane's latest start, which its episode takes along into a later batch or shard."""

    def __init__(self, count: int, tracker: Tracker, skips_poses: bool) -> None:
        self._skips_poses = skips_poses
        self.models = tracker.models
        has_starts = tracker.starts is not None
        self._latest = np.full(count, UNKNOWN_START, object) if has_starts else None

    def take_from(self, batch: Batch) -> None:
        amended, notes = batch.steps.filled(START), batch.steps.filled(NOTE)
        keeps_poses = not self._skips_poses
        batch.steps = batch.steps.only(
            lambda key: not is_hidden(key) or (keeps_poses and key[-2:] not in (START, CHANGES))
        )
        if notes is not None:
            batch.steps.put(NOTE, notes, notes.astype(bool))
        if self._latest is None:
            return
        begun = len(batch.episodes.id) - len(self._latest)
        starts = batch.firsts.values.pop(START, np.full(begun, UNKNOWN_START, object))
        starts[~batch.firsts.present.pop(START, np.ones(begun, bool))] = UNKNOWN_START
        if amended is not None:
            count = len(self._latest)
            firsts = amended[batch.episodes.first_row[count:], batch.episodes.lane[count:]]
            starts = np.where(firsts.astype(bool), firsts, starts)
        batch.episodes.start = np.concatenate([self._latest, starts])
        self._latest = batch.episodes.start[batch.latest_episodes()]


@dataclass
class Part:
    """The steps of a batch that go to a shard, as rows. One episode's are ``stride`` apart."""

    episodes: Episodes
    # [rows]: an index into `episodes`, or -1 in a row that is only padding.
    owner: Array
    step: Array
    total: Array
    values: Columns
    stride: int
    # The episodes that have rows here, with the first and last of them.
    stored: Array
    first_row: Array
    last_row: Array
    # The first observations of the episodes from index `firsts_from` on.
    firsts: Columns
    firsts_from: int
    ends: Array
    reason: str | None = None

    @property
    def nbytes(self) -> int:
        """About what it adds to a shard, before any compression."""
        arrays = [*self.values.values.values(), *self.firsts.values.values()]
        return sum(array.nbytes for array in arrays) + len(self.owner) * TABLES["steps"].itemsize

    def only(self, is_wanted: Array, is_compressed: Callable[[Key], bool]) -> Part:
        """Return the rows of the episodes in a mask. In a wide part, the others become padding."""
        owner = np.where(np.append(is_wanted, False)[self.owner], self.owner, -1)
        rows: slice | Array = (owner >= 0).nonzero()[0]
        is_kept, stride = is_wanted[self.stored], self.stride
        if stride == 1:
            stored, first_row, last_row = _runs(owner[rows])
        else:
            stored, first_row, last_row = (
                self.stored[is_kept],
                self.first_row[is_kept],
                self.last_row[is_kept],
            )
            start = first_row.min() // stride * stride if len(stored) else 0
            rows = slice(start, (last_row.max(initial=-1) // stride + 1) * stride)
            first_row, last_row = first_row - start, last_row - start
        owner, values = owner[rows], self.values.take(rows)
        # A compressed value takes no room if it is absent.
        if stride > 1 and len(owner):
            for key in list(filter(is_compressed, values.values)):
                values.restrict(key, owner >= 0)
        return replace(
            self,
            owner=owner,
            step=self.step[rows],
            total=self.total[rows],
            values=values,
            stored=stored,
            first_row=first_row,
            last_row=last_row,
            ends=self.ends[is_wanted[self.ends]],
        )


def wide(batch: Batch, values: Columns) -> Part:
    """Return every lane of every row as it lies in the chunk, so that nothing is copied."""
    episodes, count = batch.episodes, batch.active.shape[1]
    stored = (episodes.last_row >= 0).nonzero()[0]
    lanes = episodes.lane[stored]
    owner = batch.episode if batch.chosen.all() else np.where(batch.chosen, batch.episode, -1)
    return Part(
        episodes,
        owner.reshape(-1),
        batch.step.reshape(-1),
        batch.total.reshape(-1),
        values.map(lambda array: array.reshape(owner.size, *array.shape[2:])),
        count,
        stored,
        np.maximum(episodes.first_row[stored], 0) * count + lanes,
        episodes.last_row[stored] * count + lanes,
        batch.firsts,
        count,
        batch.ends,
    )


def packed(batch: Batch, values: Columns, wanted: Array) -> Part:
    """Return the wanted steps only, lane by lane, so that each episode's rows are together."""
    lanes, rows = wanted.T.nonzero()
    cells = (rows, lanes)
    steps = (batch.episode[cells], batch.step[cells], batch.total[cells], values.take(cells))
    firsts = (batch.firsts, wanted.shape[1])
    return Part(batch.episodes, *steps, 1, *_runs(steps[0]), *firsts, batch.ends, batch.reason)


def _runs(owner: Array) -> tuple[Array, Array, Array]:
    """The episodes of packed rows, in the order of their indices, with their first and last row."""
    edges = np.append(np.diff(owner, prepend=-1).nonzero()[0], len(owner))
    order = owner[edges[:-1]].argsort()
    return owner[edges[:-1]][order], edges[:-1][order], edges[1:][order] - 1


class _Piece(NamedTuple):
    """Steps of one batch. Those of the episode ``ids[i]`` are the rows from ``edges[i]`` on."""

    rows: Columns
    ids: Array
    edges: Array
    memory_bytes: int


class Spool:
    """The steps of unfinished episodes, held until ``keep`` has decided on them.

    It spills into anonymous temporary files, which vanish with the process however it ends.
    """

    def __init__(self, count: int) -> None:
        self.nbytes = 0
        self._count = count
        self._pieces: deque[_Piece] = deque()
        # The first observation of each lane's latest episode.
        self._firsts = Columns()
        self._file: IO[bytes] | None = None
        self._mapped: Array = np.zeros(0, np.uint8)

    def filter(self, batch: Batch, values: Columns, wanted: Array) -> Iterator[Part]:
        """Hold the wanted steps, and give the episodes that have ended and are kept."""
        episodes, count = batch.episodes, self._count
        firsts = join([self._firsts, batch.firsts], [count, len(episodes.id) - count])
        self._firsts = firsts.take(batch.latest_episodes())
        kept = batch.ends[episodes.kept[batch.ends]]
        is_over = np.zeros(len(episodes.id), bool)
        is_over[batch.ends] = True
        if len(kept):
            is_kept = is_over & episodes.kept
            pieces = [*self._pieces, _piece(batch, values, wanted & is_kept[batch.episode])]
            yield from _joined_parts(pieces, episodes.take(kept), firsts.take(kept))
        running = wanted & ~is_over[batch.episode]
        if running.any():
            self._hold(_piece(batch, values, running))
        self._forget(episodes.id[batch.ends])

    def _hold(self, piece: _Piece) -> None:
        if self.nbytes + piece.memory_bytes > IN_MEMORY:
            piece = piece._replace(rows=piece.rows.map(self._spill), memory_bytes=0)
        self._pieces.append(piece)
        self.nbytes += piece.memory_bytes

    def _forget(self, ended: Array) -> None:
        """Drop the pieces whose episodes are all over. An id is set to -1 when its episode is."""
        if not len(ended):
            return
        for piece in self._pieces:
            piece.ids[np.isin(piece.ids, ended)] = -1
        self._pieces = deque(piece for piece in self._pieces if piece.ids.max() >= 0)
        self.nbytes = sum(piece.memory_bytes for piece in self._pieces)

    def _spill(self, array: Array) -> Array:
        """Return the same values, mapped from a file that lasts as long as any array in it."""
        if array.dtype == object or not array.nbytes:
            return array
        if self._file is None or self._file.tell() + array.nbytes > len(self._mapped):
            self.close()
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            size = self._file.truncate(max(_SEGMENT, array.nbytes))
            pages = mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_READ)
            self._mapped = np.frombuffer(pages, np.uint8)
        start = self._file.tell()
        # Not through the map, where a full disk would be SIGBUS.
        self._file.write(array.tobytes())
        self._file.flush()
        return self._mapped[start : start + array.nbytes].view(array.dtype).reshape(array.shape)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def _piece(batch: Batch, values: Columns, wanted: Array) -> _Piece:
    lanes, rows = wanted.T.nonzero()
    cells = (rows, lanes)
    columns, ids = values.take(cells), batch.episodes.id[batch.episode[cells]]
    columns.values |= {_STEP: batch.step[cells], _TOTAL: batch.total[cells]}
    starts = np.diff(ids, prepend=-1).nonzero()[0]
    return _Piece(columns, ids[starts], np.append(starts, len(ids)), columns.nbytes)


def _joined_parts(pieces: list[_Piece], episodes: Episodes, firsts: Columns) -> Iterator[Part]:
    """Yield the episodes' steps in parts as large as memory allows, to keep each together."""
    order = episodes.id.argsort()
    group: list[Columns] = []

    def part(ends: Array) -> Part:
        rows = join(group, [len(columns.values[_ID]) for columns in group])
        owner = order[episodes.id[order].searchsorted(rows.values.pop(_ID))]
        rows, owner = rows.take(by_episode := owner.argsort(kind="stable")), owner[by_episode]
        step, total = rows.values.pop(_STEP), rows.values.pop(_TOTAL)
        return Part(episodes, owner, step, total, rows, 1, *_runs(owner), firsts, 0, ends)

    size = 0
    for piece in pieces:
        is_wanted, lengths = np.isin(piece.ids, episodes.id), np.diff(piece.edges)
        if not is_wanted.any() and piece is not pieces[-1]:
            continue
        rows = piece.rows.take(is_wanted.repeat(lengths))
        rows.values[_ID] = piece.ids[is_wanted].repeat(lengths[is_wanted])
        if group and (size + rows.nbytes > IN_MEMORY // 2 or rows.forms != group[-1].forms):
            yield part(order[:0])
            group, size = [], 0
        group.append(rows)
        size += rows.nbytes
    yield part(np.arange(len(order)))
