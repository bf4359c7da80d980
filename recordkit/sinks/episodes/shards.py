"""A shard that is being written: puts each part's episodes into its three tables."""

from __future__ import annotations

import json
import time

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.sinks.episodes.labels import RunningLabels
from recordkit.sinks.episodes.parts import Part
from recordkit.store.format import REASON, START, TABLES
from recordkit.store.writer import ShardWriter
from recordkit.tape.columns import Columns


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
        """A mask of the part's episodes."""
        ids = part.episodes.id
        return np.asarray((self.open_ids[part.episodes.lane] == ids) & (ids >= 0))

    @property
    def is_in_use(self) -> bool:
        """Whether an episode in it is running, or may still get a label."""
        return bool((self.open_ids >= 0).any()) or self._labels.may_label(self.writer)

    def take_over(self, part: Part, ending: Array) -> None:
        """Open episodes of a closed shard that end with no further step, to store their ends."""
        writer, lanes = self.writer, part.episodes.lane[ending]
        ids, rows = part.episodes.id[ending], writer.rows["starts"] + np.arange(len(ending))
        self._write_starts(part, Columns(), ending, np.full(len(ending), writer.rows["steps"]))
        self.open_ids[lanes], self._start_rows[lanes] = ids, rows
        self._stop_rows[lanes] = writer.rows["steps"]
        self._labels.write(writer, ids, lanes, rows)

    def write(self, part: Part, firsts: Columns) -> None:
        """``firsts`` has no rows, but every key that a first observation can have."""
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
