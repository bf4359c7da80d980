"""The worker's side of episodes: appends each batch to a shard, and commits."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from recordkit._util.dtypes import Array, Key
from recordkit._util.worker import Inbox
from recordkit.capture.columns import Columns
from recordkit.capture.ring import SEAL_SECONDS, Fields
from recordkit.errors import InputError
from recordkit.pipeline.batch import Batch
from recordkit.pipeline.selection import Selection
from recordkit.pipeline.source import Source
from recordkit.pipeline.stages import Sink
from recordkit.recorders.episodes import parts, spool
from recordkit.recorders.episodes.labels import RunningLabels
from recordkit.recorders.episodes.meanings import Meanings
from recordkit.recorders.episodes.observations import Observations
from recordkit.recorders.episodes.options import EpisodeOptions
from recordkit.store.format import MAX_JSON_BYTES, REASON, TABLES
from recordkit.store.labels import Changes
from recordkit.store.writer import Files, ShardWriter

_COMMIT_BYTES = 8 << 20
_SLOW_COMMIT_SECONDS = 0.75
# The arrays with which one chunk is turned into a batch and written.
_WORKING_BYTES = 16 << 20


@dataclass(frozen=True)
class Destination:
    """Where shards go. ``on_full`` is called once ``max_bytes`` is reached."""

    files: Callable[[], Files]
    header: dict[str, Any]
    on_full: Callable[[], None]


class EpisodeSink(Sink):
    def __init__(
        self,
        options: EpisodeOptions,
        selection: Selection,
        source: Source,
        envs: tuple[int, ...],
        destination: Destination,
        inbox: Inbox,
    ) -> None:
        count = len(envs)
        self._options = options
        self._selection = selection
        self._groups = source.groups
        self._envs = np.array(envs)
        self._destination = destination
        self._inbox = inbox
        self._observations = Observations(source, count, selection.is_thinned, inbox)
        self._meanings = Meanings(options, source, inbox)
        self._spool = spool.Spool(count) if selection.keep is not None else None
        self._labels = RunningLabels(count, selection.lookback or 0)
        self._writer: ShardWriter | None = None
        self._commit_due = 0.0
        self._room: float | None = None
        self._is_full = False
        self._misfits: set[Key] = set()
        # For each lane: the id of the episode that the shard has open, that episode's row in the
        # starts table, and the row after its latest in the steps table.
        self._open_ids = np.full(count, -1)
        self._start_rows = np.zeros(count, np.int64)
        self._stop_rows = np.zeros(count, np.int64)

    def needs(self, steps: Fields, resets: Fields) -> int:
        row_bytes = sum(field.nbytes for field in resets.values())
        spooled = 2 * spool.IN_MEMORY + row_bytes if self._spool else 0
        return _COMMIT_BYTES + _WORKING_BYTES + 2 * row_bytes + spooled

    def prepare(self, batch: Batch) -> list[Batch]:
        self._labels.notice(batch)
        self._observations.complete(batch)
        self._meanings.notice_firsts(self._observations.no_rows())
        return [batch]

    def take(self, batch: Batch) -> None:
        selection = self._selection
        values = batch.steps.only(lambda key: key[0] and self._options.stores(key))
        self._meanings.notice(values)
        wanted = batch.chosen
        if selection.skip > 1:
            is_final = (np.arange(len(batch)) == batch.final_row)[:, None]
            wanted = wanted & ((batch.step % selection.skip == 0) | batch.done | is_final)
        with self._guarded():
            if self._spool is not None:
                for part in self._spool.filter(batch, values, wanted):
                    self._write(part, batch.env_id)
            elif selection.skip == 1 and not selection.by_episode:
                self._write(parts.wide(batch, values), batch.env_id)
            else:
                self._write(parts.packed(batch, values, wanted), batch.env_id)

    def label(self, lanes: Array, env_step: int, labels: Changes) -> None:
        if not self._is_full:
            self._labels.add(lanes, env_step, labels, self._writer)

    @property
    def nbytes(self) -> int:
        writer = self._writer
        pending = writer.pending_bytes + writer.declared_bytes if writer else 0
        return pending + (self._spool.nbytes if self._spool else 0) + self._observations.nbytes

    def settle(self) -> None:
        with self._guarded():
            self._commit()

    def close(self) -> None:
        if self._spool is not None:
            self._spool.close()
        self.settle()
        self._close_shard()

    def _close_shard(self) -> None:
        writer, self._writer, self._open_ids[:] = self._writer, None, -1
        if writer is not None:
            writer.commit(closed=True)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            try:
                # Data that was refused leaves the writer sound, so what came before can be kept.
                if isinstance(error, InputError):
                    self._commit()
            finally:
                self._writer, self._open_ids[:] = None, -1
            error.add_note(
                "Committed steps are safe. The steps being written (under a second's worth) are "
                "lost, and recording goes on in a new shard."
            )
            raise

    def _write(self, part: parts.Part, env_id: str) -> None:
        if self._is_full or not (len(part.stored) or self._writer):
            return
        writer = self._writer or self._open(env_id)
        episodes, origin = part.episodes, writer.rows["steps"]
        # Each episode's row in the starts table, with a last entry of -1 for padding to index.
        is_open = self._open_ids[episodes.lane] == episodes.id
        start_rows = np.append(np.where(is_open, self._start_rows[episodes.lane], -1), -1)
        is_new = start_rows[part.stored] < 0
        new = part.stored[is_new]
        start_rows[new] = writer.rows["starts"] + np.arange(len(new))
        stop_rows = self._stop_rows[episodes.lane]
        stop_rows[part.stored] = origin + part.last_row + 1

        if len(part.stored):
            # Declared first, so that a key that is refused starts no episode.
            values = self._fitting("steps", part.values)
            writer.append("steps", np.empty(0, TABLES["steps"]), values.values)
            self._write_starts(writer, part, new, origin + part.first_row[is_new])
            records = np.empty(len(part.owner), TABLES["steps"])
            records["episode"] = start_rows.take(part.owner)
            records["step"], records["total_reward"] = part.step, part.total
            writer.append("steps", records, values.values, values.present)
            stored = part.stored
            self._labels.write(
                writer, episodes.id[stored], episodes.lane[stored], start_rows[stored]
            )
        ends = part.ends[start_rows[part.ends] >= 0]
        self._write_ends(writer, part, ends, start_rows[ends], stop_rows[ends])

        self._open_ids[episodes.lane[ends]] = -1
        is_running = np.ones(len(episodes.id), bool)
        is_running[ends] = False
        running = part.stored[is_running[part.stored]]
        lanes = episodes.lane[running]
        self._open_ids[lanes], self._start_rows[lanes] = episodes.id[running], start_rows[running]
        self._stop_rows[lanes] = stop_rows[running]
        self._commit_if_due(writer)

    def _write_starts(self, writer: ShardWriter, part: parts.Part, new: Array, rows: Array) -> None:
        episodes = part.episodes
        # A reader derives only the keys that have a column here, even if no first one was seen.
        known = self._fitting("starts", self._observations.no_rows().only(self._options.stores))
        writer.append("starts", np.empty(0, TABLES["starts"]), known.values)
        if not len(new):
            return
        # Episodes that began in an earlier batch come first, and have no first observation here.
        has_first = new >= part.firsts_from
        firsts = part.firsts.only(self._options.stores).take(new[has_first] - part.firsts_from)
        firsts = self._fitting("starts", firsts)
        records = np.empty(len(new), TABLES["starts"])
        for name in ("number", "time", "global_step", "env_step", "whole"):
            records[name] = getattr(episodes, name)[new]
        records["env"], records["row"] = self._envs[episodes.lane[new]], rows
        records["stride"] = part.stride
        writer.append("starts", records[~has_first], {})
        writer.append("starts", records[has_first], firsts.values, firsts.present)

    def _write_ends(
        self, writer: ShardWriter, part: parts.Part, ends: Array, starts: Array, stops: Array
    ) -> None:
        if not len(ends):
            return
        episodes = part.episodes
        records = np.empty(len(ends), TABLES["ends"])
        records["episode"], records["stop"] = starts, stops
        records["length"], records["total_reward"] = episodes.length[ends], episodes.total[ends]
        records["end"] = episodes.ending[ends]
        values = self._fitting("ends", Columns(episodes.sums).take(ends)).values
        if part.reason is not None:
            values[REASON] = np.full(len(ends), json.dumps(part.reason).encode(), object)
        writer.append("ends", records, values)

    def _fitting(self, table: str, columns: Columns) -> Columns:
        """Leave out the keys that have changed shape or dtype, so that the others are kept."""
        assert self._writer is not None
        misfits, columns = set(), Columns(dict(columns.values), columns.present)
        for key, value in columns.values.items():
            value = columns.values[key] = self._writer.widened(table, key, value)
            if error := self._writer.misfit(table, key, value):
                misfits.add(key)
                if key[-1:] not in self._misfits:
                    self._misfits.add(key[-1:])
                    error.add_note("Steps are stored without that key for as long as it differs.")
                    self._inbox.fail(error)
        return columns.only(lambda key: key not in misfits) if misfits else columns

    def _open(self, env_id: str) -> ShardWriter:
        options, files = self._options, self._destination.files()
        self._room = None if options.max_bytes is None else options.max_bytes - files.size()
        self._labels.forget_shard()
        meanings = self._meanings
        header = self._destination.header | meanings.header() | {"env_id": env_id}
        self._writer = ShardWriter(files, header, meanings.compresses, durable=options.durable)
        return self._writer

    def _commit_if_due(self, writer: ShardWriter) -> None:
        """A commit touches every file, which is too dear for each chunk of a wide batch."""
        if writer.declared_bytes > MAX_JSON_BYTES // 2:
            self._commit()
            self._close_shard()
            self._inbox.warn_once(
                "layouts",
                "The keys come and go in so many combinations that a shard's list of them is full. "
                "Recording goes on in a new shard, where an episode that was running appears "
                "again, as a thinned one. To avoid that, give such keys a value at every step.",
            )
        elif self._room is not None or time.monotonic() > self._commit_due:
            self._commit()
        else:
            writer.spill()
            if writer.pending_bytes > _COMMIT_BYTES:
                self._commit()

    def _commit(self) -> None:
        writer, started = self._writer, time.monotonic()
        if writer is None or self._is_full:
            return
        writer.describe_groups(self._groups.copy())
        if self._room is not None and writer.pending_bytes:
            # The allowance covers the commit's own line.
            self._room -= writer.pending_bytes + 2 * writer.commit_bytes
            if self._room < 0:
                writer.discard()
                self._is_full = True
                self._destination.on_full()
                return
        writer.commit()
        self._commit_due = time.monotonic() + SEAL_SECONDS
        if (seconds := time.monotonic() - started) > _SLOW_COMMIT_SECONDS:
            self._inbox.warn_once(
                "commit",
                f"A commit of the recording took {seconds:.1f} s, so a kill may lose several "
                "seconds of steps. Write to a faster disk, or store fewer keys (in_keys=).",
            )
