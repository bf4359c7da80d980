"""Applies ``when`` and ``keep``: which episodes, or which stretches of steps, are wanted."""

from __future__ import annotations

import heapq
import math
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from recordkit._base.dtypes import Array, ranked, spelled
from recordkit._base.worker import Inbox
from recordkit.schedules import Every, Keep
from recordkit.store.format import ENDINGS, is_hidden
from recordkit.tape.batch import Batch
from recordkit.tape.columns import Columns
from recordkit.tape.selection import Outcome, Selection

T = TypeVar("T")


def ask(function: Callable[[T], object], argument: T, inbox: Inbox) -> bool:
    """Call a user's predicate. If it raises, report that and say yes, so that nothing is lost."""
    try:
        return bool(function(argument))
    except Exception as error:
        inbox.fail(error)
        return True


class Gate:
    """The ``when`` option at work: it decides whether each new episode is due to be recorded."""

    def __init__(self, when: Every | Callable[[int], bool], count: int, inbox: Inbox) -> None:
        self._when = when
        self._inbox = inbox
        self._next_turn = np.full(count, -np.inf)

    def decide(self, lanes: Array, numbers: Array, env_steps: Array, times: Array) -> Array:
        """Return which new episodes are due. They come in order, and a lane may have several."""
        when = self._when
        if not isinstance(when, Every):
            return np.array([ask(when, number, self._inbox) for number in numbers.tolist()], bool)
        if when.kind == "episodes":
            return np.asarray(numbers % when.interval == 0)
        clock = env_steps if when.kind == "steps" else times
        due = np.zeros(len(lanes), bool)
        while len(late := ((clock >= self._next_turn[lanes]) & ~due).nonzero()[0]):
            first = late[np.unique(lanes[late], return_index=True)[1]]
            due[first] = True
            overshoot = clock[first] % when.interval if when.kind == "steps" else 0
            self._next_turn[lanes[first]] = clock[first] - overshoot + when.interval
        return due


class Turns:
    """The number of each lane's running episode, and whether that episode is due.

    It asks a gate at each reset, on the env's thread, so nothing is copied while none is due. Its
    methods take the count of the env's steps, so a step of all lanes needs no call.
    """

    def __init__(self, gate: Gate, count: int, first_number: int) -> None:
        self.first_number = first_number
        self._gate = gate
        self._begun = np.full(count, -1)
        # The count of steps at which each lane's episode had no step yet. A reset that no step
        # follows starts no episode, so the next one takes over its turn.
        self._unstepped_at = np.full(count, -1)
        # Each lane's episode number, or -1 if that episode is not due.
        self.numbers = np.full(count, -1)
        self.is_any_due = False
        self._has_joined = False

    def next_number(self, steps: int) -> int:
        return self.first_number + int((self._begun + (self._unstepped_at != steps)).max())

    def sit_out(self, lanes: Array, steps: int) -> None:
        """Note that these lanes take no part in the step that follows the first ``steps``."""
        self._unstepped_at[lanes & (self._unstepped_at == steps)] += 1

    def reset(self, mask: Array | None, steps: int) -> None:
        has_stepped = self._unstepped_at != steps
        lanes = (has_stepped if mask is None else has_stepped & mask).nonzero()[0]
        self._unstepped_at[lanes] = steps
        self._begun[lanes] += 1
        numbers = self._begun[lanes] + self.first_number
        clocks = np.full(len(lanes), steps), np.full(len(lanes), time.time())
        self.numbers[lanes] = np.where(self._gate.decide(lanes, numbers, *clocks), numbers, -1)
        self.is_any_due = bool(self.numbers.max() >= 0)

    def end(self, lanes: Array) -> None:
        """Nothing more of these lanes is due until they are reset."""
        self.numbers[lanes] = -1
        self.is_any_due = bool(self.numbers.max() >= 0)

    def join(self, steps: int) -> None:
        """Give a turn to the lanes whose reset came before the recorder did."""
        if not self._has_joined:
            self.reset(self._begun < 0, steps)
            self._has_joined = True


class Stretches:
    """The schedule of a recorder that records stretches of steps, which run across resets."""

    def __init__(self, selection: Selection, inbox: Inbox) -> None:
        self._selection = selection
        self._inbox = inbox
        self._end = 0
        self._next_time = -math.inf
        self._answer = (-1, False)  # The step last asked about, and whether it opens a stretch.

    def opens(self, step: int) -> bool:
        """Whether a stretch begins with this step. It may be asked about one step many times."""
        if self._answer[0] != step:
            selection = self._selection
            is_new, frames = self._is_due(step), selection.max_frames
            if is_new:
                self._end = step + (frames * selection.skip if frames else 2**62)
            self._answer = (step, is_new)
        return self._answer[1]

    def covers(self, step: int) -> bool:
        return self.opens(step) or step < self._end

    def reset(self, step: int) -> None:
        """Note a reset. Without ``max_frames``, a stretch ends with its episode."""
        if self._selection.max_frames is None and self._answer[0] != step:
            self._end = 0

    def _is_due(self, step: int) -> bool:
        when = self._selection.when
        if self._selection.step_trigger is not None:
            return ask(self._selection.step_trigger, step, self._inbox)
        assert isinstance(when, Every)
        if when.kind == "steps":
            return step % when.interval == 0
        if step < self._end or time.time() < self._next_time:
            return False
        self._next_time = time.time() + when.interval
        return True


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
        self._ranking = ranking
        # Each lane's latest step, for an episode that a reset ends in a later batch.
        self._last = Columns()

    def apply(self, batch: Batch) -> None:
        episodes, ends = batch.episodes, batch.ends
        if isinstance(self._keep, Keep):
            if len(ends):
                episodes.kept[ends] = self._rank(self._keep, episodes.total[ends])
            return
        visible = batch.steps.only(lambda key: key[0] and not is_hidden(key))
        for index in ends.tolist():
            outcome = self._outcome(batch, visible, index)
            episodes.kept[index] = ask(self._keep, outcome, self._inbox)
        self._remember_last(batch, visible)

    def _rank(self, keep: Keep, totals: Array) -> Array:
        """Return which returns were among the best, or worst, ``k`` when their episode ended."""
        scores = ranked(totals) if keep.kind == "best" else -ranked(totals)
        kept, heap = np.zeros(len(scores), bool), self._ranking
        free = min(keep.k - len(heap), len(scores))
        for score in scores[:free].tolist():
            heapq.heappush(heap, score)
        kept[:free] = True
        for index in free + np.flatnonzero(scores[free:] > heap[0]):
            if scores[index] > heap[0]:
                heapq.heapreplace(heap, float(scores[index]))
                kept[index] = True
        return kept

    def _outcome(self, batch: Batch, visible: Columns, index: int) -> Outcome:
        episodes = batch.episodes
        row, lane = int(episodes.last_row[index]), int(episodes.lane[index])
        columns, cell = (self._last, (lane,)) if row < 0 else (visible, (row, lane))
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

    def _remember_last(self, batch: Batch, visible: Columns) -> None:
        lanes = np.flatnonzero(batch.active.any(0))
        if not len(lanes):
            return
        rows = len(batch) - 1 - batch.active[::-1, lanes].argmax(0)
        last, newest = self._last, visible.take((rows, lanes))
        for present in last.present.values():
            present[lanes] = False
        count, forms = len(self._envs), last.forms
        for key, value in newest.values.items():
            if forms.get(key) != (value.shape[1:], value.dtype):
                last.values[key] = np.zeros((count, *value.shape[1:]), value.dtype)
                last.present[key] = np.zeros(count, bool)
            last.values[key][lanes] = value
            last.present[key][lanes] = newest.present.get(key, True)
