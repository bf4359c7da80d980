"""The worker's side of episodes: appends each batch to a shard, and commits."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from recordkit._base.disk import Headroom, is_disk_full
from recordkit._base.dtypes import Array, matches
from recordkit._base.worker import Inbox
from recordkit.errors import InputError
from recordkit.loggers.run_dir import RunDir
from recordkit.pictures.encoder import encoder_bytes
from recordkit.sinks.budget import Budget, Limit
from recordkit.sinks.episodes import parts, spool
from recordkit.sinks.episodes.labels import RunningLabels
from recordkit.sinks.episodes.meanings import Meanings
from recordkit.sinks.episodes.options import EpisodeOptions
from recordkit.sinks.episodes.parts import Observations
from recordkit.sinks.episodes.replay import Starts
from recordkit.sinks.episodes.shards import OpenShard, Rollover
from recordkit.store.files import Files
from recordkit.store.format import MAX_JSON_BYTES
from recordkit.store.labels import Changes
from recordkit.store.writer import ShardWriter
from recordkit.tape.batch import Batch
from recordkit.tape.ring import SEAL_SECONDS, Forms, row_bytes, value_bytes
from recordkit.tape.selection import Selection
from recordkit.tape.source import Source
from recordkit.tape.tape import Sink

_COMMIT_BYTES = 8 << 20
_SLOW_COMMIT_SECONDS = 0.75
# The arrays with which one chunk is turned into a batch and written: for a few lanes, and for many.
_WORKING_BYTES = (16 << 20, 32 << 20)


@dataclass(frozen=True)
class Destination:
    """Where shards go. ``on_full`` is called once ``max_bytes`` is reached."""

    run_dir: RunDir
    tag: str
    header: dict[str, Any]
    on_full: Callable[[], None]


class EpisodeSink(Sink):
    """The sink that stores episodes: in one shard, or in two while an old one's episodes end."""

    def __init__(
        self,
        options: EpisodeOptions,
        selection: Selection,
        source: Source,
        envs: tuple[int, ...],
        destination: Destination,
        inbox: Inbox,
        starts: Starts | None,
    ) -> None:
        count = len(envs)
        self._options = options
        self._selection = selection
        self._groups = source.groups
        self._envs = np.array(envs)
        self._destination = destination
        self._inbox = inbox
        self._starts, self._stored_models = starts, 0
        self._observations = Observations(source, count, selection.is_thinned, inbox)
        self._meanings = Meanings(options, source, inbox)
        self._spool = spool.Spool(count) if selection.keep is not None else None
        self._labels = RunningLabels(count, selection.lookback or 0)
        self._shard: OpenShard | None = None
        self._old_shard: OpenShard | None = None
        # The ids of the episodes that were running in a shard when it was closed, by lane.
        self._left_open = np.full(count, -1)
        self._budget = self._limit = None
        if options.max_bytes is not None and options.on_full == "drop_oldest":
            self._budget = Budget(destination.run_dir, options.max_bytes)
        elif options.max_bytes is not None:
            self._limit = Limit(lambda: self._files().size(), options.max_bytes)
        self._rollover = Rollover(self._budget)
        self._commit_due = 0.0
        self._is_full = False
        self._headroom = Headroom(lambda: self._files().spare_bytes(), "episodes", inbox)

    def _files(self) -> Files:
        return self._destination.run_dir.files(self._destination.tag)

    def needs(self, steps: Forms, resets: Forms) -> int:
        first_bytes = row_bytes(resets)
        spooled = 2 * spool.IN_MEMORY + first_bytes if self._spool else 0
        # A column of video has an encoder for its first observations too.
        video = self._options.compression.video
        filmed = [value_bytes(key, form) for key, form in steps.items() if matches(key, video)]
        encoders = sum(2 * encoder_bytes(size // len(self._envs) // 3, 1, False) for size in filmed)
        working = _WORKING_BYTES[len(self._envs) > 32]
        return _COMMIT_BYTES + working + 2 * first_bytes + spooled + encoders

    def prepare(self, batch: Batch) -> list[Batch]:
        self._labels.notice(batch)
        self._observations.complete(batch)
        if self._starts is not None:
            self._starts.take_from(batch)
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
        with self._abandon_shards_on_error():
            before = self._stored_bytes
            if self._spool is not None:
                for part in self._spool.filter(batch, values, wanted):
                    self._write(part, batch.env_id)
            elif selection.skip == 1 and not selection.by_episode:
                self._write(parts.wide(batch, values), batch.env_id)
            else:
                self._write(parts.packed(batch, values, wanted), batch.env_id)
            is_room_due = self._budget and self._budget.spend(self._stored_bytes - before)
            self._roll_over()
        if is_room_due:
            self._make_room()

    def label(self, lanes: Array, env_step: int, labels: Changes) -> None:
        if not self._is_full:
            self._labels.add(lanes, env_step, labels)

    @property
    def _shards(self) -> list[OpenShard]:
        return list(filter(None, (self._old_shard, self._shard)))

    @property
    def _stored_bytes(self) -> int:
        return sum(shard.writer.nbytes for shard in self._shards)

    @property
    def nbytes(self) -> int:
        writers = [shard.writer for shard in self._shards]
        pending = sum(writer.pending_bytes + writer.declared_bytes for writer in writers)
        return pending + (self._spool.nbytes if self._spool else 0) + self._observations.nbytes

    def settle(self) -> None:
        with self._abandon_shards_on_error():
            self._commit()

    def close(self) -> None:
        if self._spool is not None:
            self._spool.close()
        with self._abandon_shards_on_error():
            for shard in self._shards:
                self._close(shard)
        if self._budget is not None:
            self._budget.make_room()

    def _close(self, shard: OpenShard) -> None:
        self._commit()
        shard.writer.commit(closed=True)
        self._left_open = np.maximum(self._left_open, shard.open_ids)
        self._forget(shard)

    def _forget(self, shard: OpenShard) -> None:
        self._shard, self._old_shard = (
            None if other is shard else other for other in (self._shard, self._old_shard)
        )
        self._labels.forget_shard(shard.writer)
        shard.writer.release()

    @contextmanager
    def _abandon_shards_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if is_disk_full(error):
                self._headroom.on_refusal()
            try:
                # Data that was refused leaves the writer sound, so what came before can be kept.
                if isinstance(error, InputError):
                    self._commit()
            finally:
                for shard in self._shards:
                    self._forget(shard)
            error.add_note(
                "Committed steps are safe. The steps being written (under a second's worth) are "
                "lost, and recording goes on in a new shard."
            )
            raise

    def _write(self, part: parts.Part, env_id: str) -> None:
        if self._is_full:
            return
        pending_bytes = sum(shard.writer.pending_bytes for shard in self._shards)
        if not self._headroom.admits(part.nbytes, pending_bytes):
            for shard in self._shards:
                self._close(shard)
            return
        models = self._starts.models if self._starts else {}
        for name in list(models)[self._stored_models :]:
            self._files().keep_model(name, models[name]())
            self._stored_models += 1
        firsts = self._observations.no_rows().only(self._options.stores)
        if (old := self._old_shard) is not None:
            is_old = old.has_open(part)
            old.write(part.only(is_old, self._meanings.compresses), firsts)
            part = part.only(~is_old, self._meanings.compresses)
        if len(ending := self._ending_elsewhere(part)):
            (self._shard or self._open(env_id)).take_over(part, ending)
        if len(part.stored) or self._shard:
            (self._shard or self._open(env_id)).write(part, firsts)
        self._commit_if_due()

    def _ending_elsewhere(self, part: parts.Part) -> Array:
        """Return the episodes that end in this part, but whose steps are all in closed shards."""
        episodes, ends = part.episodes, part.ends
        ids = episodes.id[ends]
        ends = ends[(self._left_open[episodes.lane[ends]] == ids) & (ids >= 0)]
        if len(ends) and self._shard is not None:
            ends = ends[~self._shard.has_open(part)[ends]]
        return np.setdiff1d(ends, part.stored) if len(ends) else ends

    def _open(self, env_id: str) -> OpenShard:
        options, destination, meanings = self._options, self._destination, self._meanings
        header = destination.header | meanings.header() | {"env_id": env_id}
        writer = ShardWriter(
            self._files(),
            header,
            meanings.compresses,
            durable=options.durable,
            live=True,
            video=options.compression,
        )
        self._shard = OpenShard(writer, self._envs, self._labels)
        return self._shard

    def _roll_over(self) -> None:
        if self._old_shard is None and self._shard and self._rollover.retires(self._shard):
            self._old_shard, self._shard = self._shard, None
        old = self._old_shard
        if old is not None and (not old.is_in_use or self._rollover.is_overdue(old)):
            self._rollover.on_closed(old)
            self._close(old)

    def _make_room(self) -> None:
        assert self._budget is not None
        self.settle()
        self._budget.make_room()
        if self._budget.room.is_full and not self._is_full:
            self._is_full = True
            self._destination.on_full()

    def _commit_if_due(self) -> None:
        """Commit only now and then: it touches every file, which is too slow for each chunk."""
        for shard in self._shards:
            if shard.writer.declared_bytes > MAX_JSON_BYTES // 2:
                self._close(shard)
        if self._limit is not None or time.monotonic() > self._commit_due:
            self._commit()
            return
        for shard in self._shards:
            shard.writer.spill()
        if sum(shard.writer.pending_bytes for shard in self._shards) > _COMMIT_BYTES:
            self._commit()

    def _commit(self) -> None:
        writers, started = [shard.writer for shard in self._shards], time.monotonic()
        if not writers or self._is_full:
            return
        for writer in writers:
            writer.describe_groups(self._groups.copy())
        # The allowance covers each commit's own line.
        changed = [writer for writer in writers if writer.pending_bytes]
        nbytes = sum(writer.pending_bytes + 2 * writer.commit_bytes for writer in changed)
        if self._limit is not None and not self._limit.admits(nbytes):
            for writer in writers:
                writer.discard()
            self._is_full = True
            self._destination.on_full()
            return
        for writer in writers:
            writer.commit()
        self._commit_due = time.monotonic() + SEAL_SECONDS
        if (seconds := time.monotonic() - started) > _SLOW_COMMIT_SECONDS:
            self._inbox.warn_once(
                "commit",
                f"A commit of the recording took {seconds:.1f} s, so a kill may lose several "
                "seconds of steps. Write to a faster disk, or store fewer keys (in_keys=).",
            )
