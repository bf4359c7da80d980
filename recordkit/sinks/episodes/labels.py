"""Takes the labels that are given while recording to their episodes' rows in the shard."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.store.labels import Changes
from recordkit.store.writer import ShardWriter
from recordkit.tape.batch import Batch, Episodes


@dataclass
class _Waiting:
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
        self._waiting: list[_Waiting] = []
        # For each lane: its latest episode's id, or -1 if it has been reset since.
        self._running = np.full(count, -1)
        # For each lane: the id of its latest stored episode, its row in a starts table, and whose.
        self._stored, self._rows = np.full(count, -2), np.zeros(count, np.int64)
        self._writers = np.full(count, None)
        # What has been written for running episodes, in case they go on in another shard.
        self._written: list[_Waiting] = []

    def add(self, lanes: Array, env_step: int, labels: Changes) -> None:
        """``env_step`` is that of the coming step. Every row before it has been seen."""
        ids = self._running[lanes]
        is_stored = ids == self._stored[lanes]
        stored = lanes[is_stored]
        for writer in set(self._writers[stored]):
            writer.label(self._rows[stored[self._writers[stored] == writer]].tolist(), labels)
        self._remember_written(labels, ids[is_stored])
        if not is_stored.all():
            self._waiting.append(
                _Waiting(labels, env_step, lanes[ids < 0], ids[~is_stored & (ids >= 0)])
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
        for each in self._waiting:
            if len(each.lanes):
                is_meant = np.isin(episodes.lane[begun], each.lanes)
                is_meant &= episodes.env_step[begun] == each.env_step
                each.ids, each.lanes = (
                    np.append(each.ids, episodes.id[begun][is_meant]),
                    each.lanes[:0],
                )
            if np.isin(each.ids, episodes.id).any():
                each.env_step = last_step
        oldest = first_step - self._lookback
        self._waiting = [
            each for each in self._waiting if len(each.ids) and each.env_step >= oldest
        ]

    def write(self, writer: ShardWriter, ids: Array, lanes: Array, rows: Array) -> None:
        """These episodes, in order, have got steps in the shard, and have these rows there."""
        self._stored[lanes], self._rows[lanes], self._writers[lanes] = ids, rows, writer
        for each in self._waiting:
            if (is_meant := np.isin(ids, each.ids)).any():
                writer.label(rows[is_meant].tolist(), each.labels)
                self._remember_written(each.labels, ids[is_meant])
                each.ids = np.setdiff1d(each.ids, ids)

    def _remember_written(self, labels: Changes, ids: Array) -> None:
        """Only the latest value of a name counts, so labelling at every step takes no memory."""
        for each in self._written:
            is_live = np.isin(each.ids, self._running)
            is_replaced = np.isin(each.ids, ids) & (each.labels.keys() <= labels.keys())
            each.ids = each.ids[is_live & ~is_replaced]
        self._written = [each for each in self._written if len(each.ids)]
        self._written.append(_Waiting(labels, 0, ids[:0], ids))

    def may_label(self, writer: ShardWriter) -> bool:
        """Whether a label that came now could be for an episode in this shard."""
        return bool(((self._writers == writer) & (self._stored == self._running)).any())

    def forget_shard(self, writer: ShardWriter) -> None:
        is_its = self._writers == writer
        going_on = self._stored[is_its & (self._stored == self._running)]
        again = (replace(each, ids=np.intersect1d(each.ids, going_on)) for each in self._written)
        self._waiting[:0] = [each for each in again if len(each.ids)]
        self._stored[is_its], self._writers[is_its] = -2, None
