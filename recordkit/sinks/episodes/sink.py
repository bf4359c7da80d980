"""The worker's side of episodes: appends each batch to a shard, and commits."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from recordkit._base.disk import Headroom, is_disk_full
from recordkit._base.dtypes import Array, Key, key_name, matches, without_next
from recordkit._base.worker import Inbox
from recordkit.errors import InputError
from recordkit.pictures.encoder import encoder_bytes
from recordkit.reading.meanings import KeyMeanings
from recordkit.sinks.budget import Budget, Limit
from recordkit.sinks.episodes import parts
from recordkit.sinks.episodes.options import EpisodeOptions
from recordkit.sinks.episodes.parts import Observations, Starts
from recordkit.sinks.episodes.shards import OpenShard, Rollover, RunningLabels
from recordkit.store.format import MAX_JSON_BYTES, is_hidden
from recordkit.store.labels import Changes
from recordkit.store.writer import ShardWriter
from recordkit.tape.batch import Batch, Columns
from recordkit.tape.ring import SEAL_SECONDS, Forms, row_bytes, value_bytes
from recordkit.tape.source import Source
from recordkit.tape.tape import Sink, Tape

_COMMIT_BYTES = 8 << 20
_SLOW_COMMIT_SECONDS = 0.75
# The arrays with which one chunk is turned into a batch and written: for a few lanes, and for many.
_WORKING_BYTES = (16 << 20, 32 << 20)


class EpisodeSink(Sink):
    """The sink that stores episodes: in one shard, or in two while an old one's episodes end.

    They go into the recording ``tag``. ``on_full`` is called once ``max_bytes`` is reached.
    """

    def __init__(
        self,
        tape: Tape,
        options: EpisodeOptions,
        tag: str,
        header: dict[str, Any],
        starts: Starts | None,
        on_full: Callable[[], None],
    ) -> None:
        source, selection, count, inbox = tape.source, tape.selection, tape.lanes.count, tape.inbox
        self._options = options
        self._selection = selection
        self._groups = source.groups
        self._envs = np.array(tape.lanes.envs)
        self._files = partial(tape.recorder.run_dir.files, tag)
        self._header = header
        self._on_full = on_full
        self._inbox = inbox
        self._starts, self._stored_models = starts, 0
        self._observations = Observations(source, count, selection.is_thinned, inbox)
        self._meanings = Meanings(options, source, inbox)
        self._spool = parts.Spool(count) if selection.keep is not None else None
        self._labels = RunningLabels(count, selection.lookback or 0)
        self._shard: OpenShard | None = None
        self._old_shard: OpenShard | None = None
        # The ids of the episodes that were running in a shard when it was closed, by lane.
        self._left_open = np.full(count, -1)
        self._budget = self._limit = None
        if options.max_bytes is not None and options.on_full == "drop_oldest":
            self._budget = Budget(tape.recorder.run_dir, options.max_bytes)
        elif options.max_bytes is not None:
            self._limit = Limit(lambda: self._files().size(), options.max_bytes)
        self._rollover = Rollover(self._budget)
        self._commit_due = 0.0
        self._is_full = False
        self._headroom = Headroom(lambda: self._files().spare_bytes(), "episodes", inbox)

    def needs(self, steps: Forms, resets: Forms) -> int:
        first_bytes = row_bytes(resets)
        spooled = 2 * parts.IN_MEMORY + first_bytes if self._spool else 0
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
        self._meanings.notice(self._observations.no_rows().only(self._options.stores), axes=1)
        return [batch]

    def take(self, batch: Batch) -> None:
        selection = self._selection
        values = batch.steps.only(lambda key: key[0] and self._options.stores(key))
        self._meanings.notice(values, axes=2)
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
        options, meanings = self._options, self._meanings
        header = self._header | meanings.header() | {"env_id": env_id}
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
            self._on_full()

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
            self._on_full()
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


class Meanings:
    """The part of a header that says what the keys mean, so that no reader has to guess.

    It also names their entries. It learns the shapes of the keys on the worker.
    """

    def __init__(self, options: EpisodeOptions, source: Source, inbox: Inbox) -> None:
        self._options = options
        self._source = source
        self._inbox = inbox
        self._forms: dict[Key, tuple[tuple[int, ...], np.dtype[Any]]] = {}
        # By key, without its "next".
        self._shapes: dict[Key, tuple[int, ...]] = {}
        self._decided: KeyMeanings | None = None

    def notice(self, columns: Columns, axes: int) -> None:
        """Learn the forms of new keys, whose values begin after the first ``axes`` axes."""
        for key, value in columns.values.items():
            if key in self._forms or is_hidden(key):
                continue
            shape, plain = value.shape[axes:], without_next(key)
            self._forms[key], self._decided = (shape, value.dtype), None
            if plain not in self._shapes:
                self._shapes[plain] = shape
                if refusal := self._options.compression.refusal(plain, shape, value.dtype):
                    self._inbox.warn_once(f"video {plain}", refusal)

    def _decide(self) -> KeyMeanings:
        source = self._source
        return KeyMeanings.decide(
            self._forms,
            actions=source.action_keys,
            rewards=source.reward_keys,
            observations=source.observation_keys,
            layouts=source.cameras,
            groups=source.groups,
            terms=source.term_keys,
        )

    def compresses(self, key: Key) -> bool:
        self._decided = self._decided or self._decide()
        return self._decided.is_compressed(key, self._options.compression)

    def header(self) -> dict[str, Any]:
        return {
            "keys": self._decide().to_header(),
            "names": self._names(),
            "may_lack_terminal": self._source.may_lack_terminal,
        }

    def _names(self) -> dict[str, list[str]]:
        """Return the entries' names. The env's must fit, as a wrapper may change the values."""
        env_names = self._source.description.get("names", {})
        names = {name: texts for name, texts in env_names.items() if self._fits(name, texts)}
        for name, texts in (self._options.names or {}).items():
            names[name] = list(texts)
            if not self._fits(name, names[name]):
                shapes = {key_name(key): list(shape) for key, shape in self._shapes.items()}
                self._inbox.warn_once(
                    f"names {name}",
                    f"names has {len(texts)} for {name!r}, which fits none of the first steps' "
                    f"keys. Give one name for each entry of a key's last axis. They are: {shapes}.",
                )
        return names

    def _fits(self, name: str, texts: list[str]) -> bool:
        shape = next((shape for key, shape in self._shapes.items() if key_name(key) == name), None)
        if shape is None:
            groups = {key_name(key[:end]) for key in self._shapes for end in range(len(key))}
            return name == "agents" or name in groups
        agents = (self._options.names or {}).get("agents", ())
        is_one_per_agent = shape and agents and math.prod(shape) == shape[0] == len(agents)
        if shape and not is_one_per_agent:
            return shape[-1] == len(texts)
        spaces = self._source.description.get("spaces", {}).values()
        counts = [space[name]["n"] for space in spaces if "n" in space.get(name, ())]
        return counts in ([], [len(texts)])  # The texts name the values of a discrete space.
