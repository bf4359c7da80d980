"""Takes the labels that are given while recording to their episodes' rows in the shard."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.store.labels import Changes
from recordkit.store.writer import ShardWriter
from recordkit.tape.batch import Batch, Episodes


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
