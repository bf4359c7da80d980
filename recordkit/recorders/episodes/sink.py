"""The worker's side of episodes: turns events into the rows of a shard."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from recordkit._util.dtypes import FLAGS, Array, Key, is_float
from recordkit.capture.ring import SEAL_SECONDS
from recordkit.errors import InputError
from recordkit.pipeline.events import FIRST, Begin, End, Event, Span
from recordkit.pipeline.session import Sink
from recordkit.pipeline.source import Source
from recordkit.pipeline.spool import Spool
from recordkit.store.format import REASON, TABLES
from recordkit.store.writer import ShardWriter

if TYPE_CHECKING:
    from recordkit.recorders.episodes.recorder import EpisodeRecorder

_COMMIT_BYTES = 16 << 20


class Observations:
    """Remembers what each lane last observed, which is what its next step starts from."""

    def __init__(self, source: Source, lanes: int, on_every_step: bool) -> None:
        self._source = source
        self._on_every_step = on_every_step
        self._values: dict[Key, Array] = {}
        self._key_sets: dict[tuple[Key, ...], int] = {(): 0}
        self._key_set_of = np.zeros(lanes, np.int64)

    def begin(self, event: Begin) -> None:
        values = {key[len(FIRST) :]: value for key, value in event.values.items()}
        if self._source.autoreset == "native":  # TorchRL clears the flags only after this hook.
            values |= {key: np.zeros_like(v) for key, v in values.items() if key[-1] in FLAGS}
        self._remember(values, slice(None) if event.is_total else event.mask.nonzero()[0])

    def complete(self, span: Span) -> None:
        """Give a span its first observations, and one per step if they cannot be derived later."""
        fresh = (span.steps_before == 0).nonzero()[0]
        fresh = fresh[span.active[fresh] & span.starts["whole"][fresh]]
        for keys, number in self._key_sets.items() if len(fresh) else ():
            if len(lanes := fresh[self._key_set_of[fresh] == number]):
                span.firsts.append((lanes, {key: self._values[key][lanes] for key in keys}))
        if span.done is None and not self._on_every_step:
            return
        outputs = {
            key: output
            for key, known in self._values.items()
            if (output := span.values.get(("next", *key))) is not None
            and (output.shape[1:], output.dtype) == (known.shape, known.dtype)
        }
        if self._on_every_step:
            roots = {k: np.concatenate([self._values[k][None], v[:-1]]) for k, v in outputs.items()}
            span.values = roots | span.values
        moved = span.active if self._on_every_step or span.done is None else span.done
        lanes = moved.nonzero()[0]
        self._remember({key: output[-1] for key, output in outputs.items()}, lanes)
        if self._source.autoreset == "native" and span.done is not None:
            ended = lanes if moved is span.done else span.done
            # These belong to the next episode. TorchRL's rollouts blank them in the same way.
            for key, output in outputs.items():
                if output.dtype != object and key[-1] not in FLAGS:
                    output[-1, ended] = np.nan if is_float(output.dtype) else 0

    def _remember(self, values: dict[Key, Array], lanes: slice | Array) -> None:
        for key, value in values.items():
            if key not in self._values:
                self._values[key] = value.copy()
            self._values[key][lanes] = value[lanes]
        self._key_set_of[lanes] = self._key_sets.setdefault(tuple(values), len(self._key_sets))


class EpisodeSink(Sink):
    def __init__(self, recorder: EpisodeRecorder) -> None:
        selection, count = recorder.selection, recorder.lanes.count
        self._recorder = recorder
        self._envs = np.array(recorder.lanes.envs)
        self._skip = selection.skip
        # Whole rows of all lanes are written as they are. Anything more selective is packed.
        self._is_wide = selection.skip == 1 and not selection.by_episode
        self._observations = Observations(recorder.source, count, selection.is_thinned)
        self._spool = Spool(recorder.judge, count) if recorder.judge else None
        self._writer: ShardWriter | None = None
        self._commit_due = 0.0
        self._room: float | None = None
        # For each lane, the episode that the shard has open, and its row in the starts table.
        self._episodes = np.full(count, -1)
        self._ids = np.full(count, -1)

    def prepare(self, found: list[Event]) -> list[Event]:
        for event in found:
            if isinstance(event, Begin):
                self._observations.begin(event)
            elif isinstance(event, Span):
                self._observations.complete(event)
        return [event for event in found if not isinstance(event, Begin)]

    def take(self, found: list[Event]) -> None:
        with self._guarded():
            self._write(self._spool.filter(found) if self._spool else found)

    def settle(self) -> None:
        if self._writer is not None and not self._recorder.is_stopped:
            with self._guarded():
                self._commit(self._writer)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            writer, self._writer, self._episodes[:] = self._writer, None, -1
            # Data that was refused leaves the writer sound, so what came before it can be kept.
            if writer is not None and isinstance(error, InputError):
                self._commit(writer)
            error.add_note(
                "Committed steps are safe. The steps being written (under a second's worth) are "
                "lost, and recording goes on in a new shard."
            )
            raise

    def close(self) -> None:
        if self._spool is not None:
            self._spool.close()
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.commit(closed=True)

    def _write(self, found: Iterable[Event]) -> None:
        for event in found:
            if self._recorder.is_stopped:
                return
            if isinstance(event, Span) and event.active.any():
                self._write_span(self._writer or self._open(), event)
            elif isinstance(event, End) and self._writer is not None:
                self._write_end(self._writer, event)
            if self._writer is not None and self._writer.pending_bytes > _COMMIT_BYTES:
                self._commit(self._writer)
        if self._writer is None:
            return
        # A commit touches every file, which is too dear for each chunk of a wide batch.
        if self._room is not None or time.monotonic() > self._commit_due:
            self._commit(self._writer)
        else:
            self._writer.spill()

    def _open(self) -> ShardWriter:
        recorder = self._recorder
        budget, files = recorder.options.max_bytes, recorder.files()
        self._room = None if budget is None else budget - files.size()
        self._writer = ShardWriter(
            files, recorder.header(), recorder.compresses, durable=recorder.options.durable
        )
        return self._writer

    def _commit(self, writer: ShardWriter) -> None:
        self._commit_due = time.monotonic() + SEAL_SECONDS
        writer.describe_groups(self._recorder.groups)
        if self._room is not None and writer.pending_bytes:
            # The allowance covers the commit's own line.
            self._room -= writer.pending_bytes + 2 * writer.commit_bytes
            if self._room < 0:
                writer.discard()
                self._recorder.stop_for_budget()
                return
        writer.commit()

    def _write_span(self, writer: ShardWriter, span: Span) -> None:
        rows, count = span.returns.shape
        steps = span.steps_before + np.arange(rows)[:, None]
        values = span.values
        if self._recorder.options.in_keys:
            values = {key: value for key, value in values.items() if self._recorder.stores(key)}
        writer.check("steps", values, axes=2)  # First, so that a refusal starts no episode.
        if self._is_wide:
            self._write_starts(writer, span, span.active, count)
            records = np.empty((rows, count), TABLES["steps"])
            records["episode"] = np.where(span.active, self._ids, -1)
            records["step"], records["total_reward"] = steps, span.returns
            values = {key: v.reshape(rows * count, *v.shape[2:]) for key, v in values.items()}
        else:
            wanted = steps % self._skip == 0
            wanted[-1] |= span.is_final or (span.done is not None and span.done)
            wanted &= span.active
            self._write_starts(writer, span, wanted.any(0), 1)
            lanes, at = wanted.T.nonzero()
            records = np.empty(len(lanes), TABLES["steps"])
            records["episode"] = self._ids[lanes]
            records["step"], records["total_reward"] = steps[at, lanes], span.returns[at, lanes]
            values = {key: value[at, lanes] for key, value in values.items()}
        if records.size:
            writer.append("steps", records.reshape(-1), values)

    def _write_starts(self, writer: ShardWriter, span: Span, stored: Array, stride: int) -> None:
        new = self._episodes != span.starts["episode"]
        unknown = new.nonzero()[0]
        if not len(unknown):
            return
        new[unknown] = stored[unknown]
        for group, firsts in [*span.firsts, (unknown, {})]:
            chosen = new[group]
            lanes = group[chosen]
            if not len(lanes):
                continue
            new[lanes] = False
            starts, records = span.starts[lanes], np.empty(len(lanes), TABLES["starts"])
            for name in ("number", "time", "global_step", "env_step", "whole"):
                records[name] = starts[name]
            records["env"], records["stride"] = self._envs[lanes], stride
            records["row"] = writer.rows["steps"] + (lanes if self._is_wide else 0)
            self._episodes[lanes] = starts["episode"]
            self._ids[lanes] = np.arange(writer.rows["starts"], writer.rows["starts"] + len(lanes))
            if len(lanes) < len(group):
                firsts = {key: value[chosen] for key, value in firsts.items()}
            writer.append("starts", records, firsts)

    def _write_end(self, writer: ShardWriter, end: End) -> None:
        is_stored = self._episodes[end.lanes] == end.starts["episode"]
        if not is_stored.all():
            mask = np.zeros(len(self._envs), bool)
            mask[end.lanes[is_stored]] = True
            end = end.only(mask)
        if not len(end.lanes):
            return
        records = np.empty(len(end.lanes), TABLES["ends"])
        records["episode"], records["stop"] = self._ids[end.lanes], writer.rows["steps"]
        records["length"], records["total_reward"] = end.lengths, end.totals
        records["end"] = end.endings
        values = dict(end.sums)
        if end.reason is not None:
            values[REASON] = np.array([json.dumps(end.reason).encode()] * len(records), object)
        writer.append("ends", records, values)
        self._episodes[end.lanes] = -1
