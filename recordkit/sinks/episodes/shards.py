"""Fills the open shards with episodes and their labels, each until it has grown enough.

New episodes then begin in a new shard, and the running ones end in the old. While both are open, a
batch's rows are padded in each, so that overlap must be a small part of a shard's life. An episode
that the old shard cannot wait for goes on in the new one, and readers join its pieces.
"""

from __future__ import annotations

import json
import time
from dataclasses import dataclass, replace

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.sinks.budget import Budget
from recordkit.sinks.episodes.parts import Part
from recordkit.store.format import REASON, START, TABLES
from recordkit.store.labels import Changes
from recordkit.store.writer import ShardWriter
from recordkit.tape.batch import Batch, Columns, Episodes

SHARD_BYTES = 4 << 30
SHARD_SECONDS = 3600.0
_SHARDS_IN_BUDGET = 16
# A shard may grow to this many times its limits for a running episode. That is its hard limit.
_OVERRUN, _OVERRUN_IN_BUDGET = 48, 5
# A shard takes new episodes for this many times as long as the last overlap was.
_OVERLAPS = 8
# But it stops at this share of its hard limit, which leaves the rest for its episodes to end.
_LATEST_RETIREMENT = 0.4


class OpenShard:
    """A shard that is being written, with the episode that each lane has open in it."""

    def __init__(self, writer: ShardWriter, envs: Array, labels: RunningLabels) -> None:
        self.writer = writer
        self.opened = time.monotonic()
        self._envs, self._labels = envs, labels
        # For each lane: the id of the episode that the shard has open, that episode's row in the
        # starts table, and the row after its latest in the steps table.
        self.open_ids = np.full(len(envs), -1)
        self._start_rows = np.zeros(len(envs), np.int64)
        self._stop_rows = np.zeros(len(envs), np.int64)

    def has_open(self, part: Part) -> Array:
        """Return a mask of the part's episodes that are open in this shard."""
        ids = part.episodes.id
        return np.asarray((self.open_ids[part.episodes.lane] == ids) & (ids >= 0))

    @property
    def is_in_use(self) -> bool:
        """Whether an episode in it is running, or may still get a label."""
        return bool((self.open_ids >= 0).any()) or self._labels.may_label(self.writer)

    def take_over(self, part: Part, ending: Array) -> None:
        """Open here the episodes of a closed shard that end with no step, to store their ends."""
        writer, lanes = self.writer, part.episodes.lane[ending]
        ids, rows = part.episodes.id[ending], writer.rows["starts"] + np.arange(len(ending))
        self._write_starts(part, Columns(), ending, np.full(len(ending), writer.rows["steps"]))
        self.open_ids[lanes], self._start_rows[lanes] = ids, rows
        self._stop_rows[lanes] = writer.rows["steps"]
        self._labels.write(writer, ids, lanes, rows)

    def write(self, part: Part, firsts: Columns) -> None:
        """Append a part. ``firsts`` has an empty column for each key of a first observation."""
        writer, episodes = self.writer, part.episodes
        origin = writer.rows["steps"]
        # Each episode's row in the starts table, with a last entry of -1 for padding to index.
        start_rows = np.where(self.has_open(part), self._start_rows[episodes.lane], -1)
        start_rows = np.append(start_rows, -1)
        is_new = start_rows[part.stored] < 0
        new = part.stored[is_new]
        start_rows[new] = writer.rows["starts"] + np.arange(len(new))
        stop_rows = self._stop_rows[episodes.lane]
        stop_rows[part.stored] = origin + part.last_row + 1

        if len(part.stored):
            # Declared first, so that a key that is refused starts no episode.
            values = part.values
            writer.append("steps", np.empty(0, TABLES["steps"]), values.values, values.present)
            # A reader derives only the keys that have a column here, even if no first one was seen.
            writer.append("starts", np.empty(0, TABLES["starts"]), firsts.values, firsts.present)
            self._write_starts(part, firsts, new, origin + part.first_row[is_new])
            records = np.empty(len(part.owner), TABLES["steps"])
            records["episode"] = start_rows.take(part.owner)
            records["step"], records["total_reward"] = part.step, part.total
            writer.append("steps", records, values.values, values.present)
            stored = part.stored
            self._labels.write(
                writer, episodes.id[stored], episodes.lane[stored], start_rows[stored]
            )
        ends = part.ends[start_rows[part.ends] >= 0]
        self._write_ends(part, ends, start_rows[ends], stop_rows[ends])

        self.open_ids[episodes.lane[ends]] = -1
        is_running = np.ones(len(episodes.id), bool)
        is_running[ends] = False
        running = part.stored[is_running[part.stored]]
        lanes = episodes.lane[running]
        self.open_ids[lanes], self._start_rows[lanes] = episodes.id[running], start_rows[running]
        self._stop_rows[lanes] = stop_rows[running]

    def _write_starts(self, part: Part, known: Columns, new: Array, rows: Array) -> None:
        if not len(new):
            return
        episodes = part.episodes
        # Episodes that began in an earlier batch come first, and have no first observation here.
        has_first = new >= part.firsts_from
        firsts = part.firsts.only(known.values.__contains__)
        firsts = firsts.take(new[has_first] - part.firsts_from)
        records = np.empty(len(new), TABLES["starts"])
        for name in ("number", "time", "global_step", "env_step", "whole"):
            records[name] = getattr(episodes, name)[new]
        records["env"], records["row"] = self._envs[episodes.lane[new]], rows
        records["stride"] = part.stride
        starts = {START: episodes.start[new]} if episodes.start.dtype.hasobject else {}
        earlier, later = (Columns(starts).take(rows).values for rows in (~has_first, has_first))
        self.writer.append("starts", records[~has_first], earlier)
        self.writer.append("starts", records[has_first], firsts.values | later, firsts.present)

    def _write_ends(self, part: Part, ends: Array, starts: Array, stops: Array) -> None:
        if not len(ends):
            return
        episodes = part.episodes
        records = np.empty(len(ends), TABLES["ends"])
        records["episode"], records["stop"] = starts, stops
        records["length"], records["total_reward"] = episodes.length[ends], episodes.total[ends]
        records["end"] = episodes.ending[ends]
        values = Columns(episodes.sums).take(ends).values
        if part.reason is not None:
            values[REASON] = np.full(len(ends), json.dumps(part.reason).encode(), object)
        self.writer.append("ends", records, values)


class Rollover:
    """The rule for when a shard takes no new episodes, and when it must be closed."""

    def __init__(self, budget: Budget | None) -> None:
        self._budget = budget
        # The fullness at which the latest shard retired, and how much it grew from then on.
        self._retired_at = self._last_overlap = 0.0

    def _fullness(self, shard: OpenShard, factor: int = 1, factor_in_budget: int = 1) -> float:
        """Return the shard's size or age as a share of its limit, whichever share is larger."""
        most_bytes: float = SHARD_BYTES * factor
        if (budget := self._budget) is not None:
            share = budget.max_bytes / (_SHARDS_IN_BUDGET * budget.room.writers)
            most_bytes = min(most_bytes, share * factor_in_budget)
        age = time.monotonic() - shard.opened
        return max(shard.writer.nbytes / most_bytes, age / (SHARD_SECONDS * factor))

    def _hard_fullness(self, shard: OpenShard) -> float:
        return self._fullness(shard, _OVERRUN, _OVERRUN_IN_BUDGET)

    def retires(self, shard: OpenShard) -> bool:
        """Whether the shard is to take no new episodes from now on."""
        fullness = self._fullness(shard)
        if fullness < 1:
            return False
        is_overlap_rare = fullness >= _OVERLAPS * self._last_overlap
        is_last_chance = self._hard_fullness(shard) >= _LATEST_RETIREMENT
        if not (is_overlap_rare or is_last_chance):
            return False
        self._retired_at = fullness
        return True

    def on_closed(self, shard: OpenShard) -> None:
        self._last_overlap = self._fullness(shard) - self._retired_at

    def is_overdue(self, shard: OpenShard) -> bool:
        """Whether a retired shard cannot wait for its running episodes any longer."""
        return self._hard_fullness(shard) >= 1


@dataclass
class _Request:
    """Labels for the episodes ``ids``, or for those that ``lanes`` will begin at ``env_step``."""

    labels: Changes
    env_step: int
    lanes: Array
    ids: Array


class RunningLabels:
    """The labels given while recording, each held until its episode is in a shard.

    A label is for a lane's latest episode, or for its next if the lane has been reset since. Under
    ``keep`` or ``lookback`` that episode may never be stored.
    """

    def __init__(self, count: int, lookback: int) -> None:
        self._lookback = lookback
        self._waiting: list[_Request] = []
        # For each lane: its latest episode's id, or -1 if it has been reset since.
        self._running = np.full(count, -1)
        # For each lane: its latest stored episode's id, that episode's row of starts, and its
        # shard.
        self._stored, self._rows = np.full(count, -2), np.zeros(count, np.int64)
        self._writers = np.full(count, None)
        # What has been written for running episodes, in case they go on in another shard.
        self._written: list[_Request] = []

    def add(self, lanes: Array, env_step: int, labels: Changes) -> None:
        """Label the lanes' running episodes, once all rows before ``env_step`` have been read."""
        ids = self._running[lanes]
        is_stored = ids == self._stored[lanes]
        stored = lanes[is_stored]
        for writer in set(self._writers[stored]):
            writer.label(self._rows[stored[self._writers[stored] == writer]].tolist(), labels)
        self._remember_written(labels, ids[is_stored])
        if not is_stored.all():
            self._waiting.append(
                _Request(labels, env_step, lanes[ids < 0], ids[~is_stored & (ids >= 0)])
            )

    def notice(self, batch: Batch) -> None:
        episodes, resets, count = batch.episodes, batch.resets, len(self._running)
        if len(batch):
            self._follow(episodes, int(batch.env_step[0]), int(batch.env_step[-1]))
        latest = batch.latest_episodes()
        last_rows = episodes.last_row[latest]
        self._running = np.where(last_rows >= 0, episodes.id[latest], self._running)
        events, lanes = np.divmod(resets.cuts.reshape(-1).nonzero()[0], count)
        is_after = resets.position[events] > last_rows[lanes]
        self._running[lanes[is_after]] = -1

    def _follow(self, episodes: Episodes, first_step: int, last_step: int) -> None:
        """Find the episodes that have begun, and forget those that can no longer be stored."""
        begun = slice(len(self._running), None)
        for request in self._waiting:
            if len(request.lanes):
                is_meant = np.isin(episodes.lane[begun], request.lanes)
                is_meant &= episodes.env_step[begun] == request.env_step
                request.ids = np.append(request.ids, episodes.id[begun][is_meant])
                request.lanes = request.lanes[:0]
            if np.isin(request.ids, episodes.id).any():
                request.env_step = last_step
        oldest = first_step - self._lookback
        self._waiting = [
            request for request in self._waiting if len(request.ids) and request.env_step >= oldest
        ]

    def write(self, writer: ShardWriter, ids: Array, lanes: Array, rows: Array) -> None:
        """Write the labels that wait for these episodes, whose starts are in ``rows`` now."""
        self._stored[lanes], self._rows[lanes], self._writers[lanes] = ids, rows, writer
        for request in self._waiting:
            if (is_meant := np.isin(ids, request.ids)).any():
                writer.label(rows[is_meant].tolist(), request.labels)
                self._remember_written(request.labels, ids[is_meant])
                request.ids = np.setdiff1d(request.ids, ids)

    def _remember_written(self, labels: Changes, ids: Array) -> None:
        """Remember written labels. A name's latest value replaces the rest, to bound memory."""
        for request in self._written:
            is_live = np.isin(request.ids, self._running)
            is_replaced = np.isin(request.ids, ids) & (request.labels.keys() <= labels.keys())
            request.ids = request.ids[is_live & ~is_replaced]
        self._written = [request for request in self._written if len(request.ids)]
        self._written.append(_Request(labels, 0, ids[:0], ids))

    def may_label(self, writer: ShardWriter) -> bool:
        """Whether a label that came now could be for an episode in this shard."""
        return bool(((self._writers == writer) & (self._stored == self._running)).any())

    def forget_shard(self, writer: ShardWriter) -> None:
        """Have a closed shard's labels written again for the episodes that go on in another."""
        in_shard = self._writers == writer
        going_on = self._stored[in_shard & (self._stored == self._running)]
        again = (
            replace(request, ids=np.intersect1d(request.ids, going_on)) for request in self._written
        )
        self._waiting[:0] = [request for request in again if len(request.ids)]
        self._stored[in_shard], self._writers[in_shard] = -2, None
