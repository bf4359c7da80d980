"""Applies ``keep`` to finished episodes."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence

import numpy as np

from recordkit._base.dtypes import Array, ranked, spelled
from recordkit._base.worker import Inbox
from recordkit.schedules import Keep
from recordkit.store.format import ENDINGS, is_hidden
from recordkit.tape.batch import Batch
from recordkit.tape.columns import Columns
from recordkit.tape.gates import ask
from recordkit.tape.selection import Outcome


class Keeper:
    """The ``keep`` option at work: it sets ``kept`` on the episodes that end in a batch.

    ``ranking`` is a heap of the best scores so far, which outlasts the keeper.
    """

    def __init__(
        self,
        keep: Keep | Callable[[Outcome], bool],
        envs: Sequence[int],
        ranking: list[float],
        inbox: Inbox,
    ) -> None:
        self._keep = keep
        self._envs = envs
        self._inbox = inbox
        self._scores = ranking
        # Each lane's latest step, for an episode that a reset ends in a later batch.
        self._last = Columns()

    def apply(self, batch: Batch) -> None:
        episodes, ends = batch.episodes, batch.ends
        if isinstance(self._keep, Keep):
            if len(ends):
                episodes.kept[ends] = self._rank(self._keep, episodes.total[ends])
            return
        shown = batch.steps.only(lambda key: key[0] and not is_hidden(key))
        for index in ends.tolist():
            outcome = self._outcome(batch, shown, index)
            episodes.kept[index] = ask(self._keep, outcome, self._inbox)
        self._remember_last(batch, shown)

    def _rank(self, keep: Keep, totals: Array) -> Array:
        scores = ranked(totals) if keep.kind == "best" else -ranked(totals)
        kept, heap = np.zeros(len(scores), bool), self._scores
        free = min(keep.k - len(heap), len(scores))
        for score in scores[:free].tolist():
            heapq.heappush(heap, score)
        kept[:free] = True
        for index in free + np.flatnonzero(scores[free:] > heap[0]):
            if scores[index] > heap[0]:
                heapq.heapreplace(heap, float(scores[index]))
                kept[index] = True
        return kept

    def _outcome(self, batch: Batch, shown: Columns, index: int) -> Outcome:
        episodes = batch.episodes
        row, lane = int(episodes.last_row[index]), int(episodes.lane[index])
        columns, cell = (self._last, (lane,)) if row < 0 else (shown, (row, lane))
        keys = [key for key in columns.values if columns.has(key, cell)]
        last = {key: columns.values[key][*cell[:-1], lane : lane + 1] for key in keys}
        return Outcome(
            length=int(episodes.length[index]),
            total_reward=float(episodes.total[index]),
            end=ENDINGS[episodes.ending[index]],
            env=self._envs[lane],
            number=int(episodes.number[index]),
            last={spelled(key): value.copy()[0] for key, value in last.items()},
        )

    def _remember_last(self, batch: Batch, shown: Columns) -> None:
        lanes = np.flatnonzero(batch.active.any(0))
        if not len(lanes):
            return
        rows = len(batch) - 1 - batch.active[::-1, lanes].argmax(0)
        last, newest = self._last, shown.take((rows, lanes))
        for present in last.present.values():
            present[lanes] = False
        count, forms = len(self._envs), last.forms
        for key, value in newest.values.items():
            if forms.get(key) != (value.shape[1:], value.dtype):
                last.values[key] = np.zeros((count, *value.shape[1:]), value.dtype)
                last.present[key] = np.zeros(count, bool)
            last.values[key][lanes] = value
            last.present[key][lanes] = newest.present.get(key, True)
