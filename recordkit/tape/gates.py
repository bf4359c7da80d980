"""Decides which steps are wanted, by ``when``, ``keep`` and a flight recorder's ``lookback``."""

from __future__ import annotations

import heapq
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from recordkit._base.arrays import Value, as_numpy, device_of
from recordkit._base.dtypes import Array, Key, is_float, key_name, ranked, spelled
from recordkit._base.values import is_tensor
from recordkit._base.worker import Inbox
from recordkit.errors import InputError
from recordkit.schedules import Every, Keep
from recordkit.store.format import CUT, ENDINGS, is_hidden
from recordkit.tape.batch import ALARM, Batch, Columns, join
from recordkit.tape.selection import Outcome, Selection, TriggerFunction
from recordkit.tape.source import Lanes

T = TypeVar("T")
Shape = tuple[int, ...]
# These give a step, and a rollout's step by its row, as the user's trigger function is to see it.
GetStep = Callable[[], object]
GetRow = Callable[[int], object]
# The row at which a trigger fired, the reason, and a mask of the lanes.
Alarm = tuple[int, str, Array]
_AT_RESET = ", from the reset that followed"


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
        return Outcome(
            length=int(episodes.length[index]),
            total_reward=float(episodes.total[index]),
            end=ENDINGS[episodes.ending[index]],
            env=self._envs[lane],
            number=int(episodes.number[index]),
            last={spelled(key): _own_copy(columns.values[key][cell]) for key in keys},
        )

    def _remember_last(self, batch: Batch, visible: Columns) -> None:
        lanes = np.flatnonzero(batch.active.any(0))
        if not len(lanes):
            return
        rows = len(batch) - 1 - batch.active[::-1, lanes].argmax(0)
        count, newest = len(self._envs), visible.take((rows, lanes))
        latest = np.arange(count)
        latest[lanes] = count + np.arange(len(lanes))
        self._last = join([self._last, newest], [count, len(lanes)]).take(latest)


def _own_copy(value: object) -> object:
    """Copy an array out of its buffer. A key that changes form has its numbers as 0-d arrays."""
    return value.copy()[()] if isinstance(value, np.ndarray) else value


def ask_trigger(trigger: TriggerFunction, get_step: GetStep, lanes: Lanes, inbox: Inbox) -> Value:
    """Return a mask of the lanes for which ``trigger`` holds, on the device that it gave."""
    try:
        hits = trigger(get_step())
        hits = hits.bool() if is_tensor(hits) else np.asarray(hits, bool)
        if hits.shape[: len(lanes.batch)] == lanes.batch:
            hits = lanes.pick_flat(hits.reshape(lanes.total, -1).any(1))
        elif all(side == 1 for side in hits.shape):
            hits = hits.reshape(1).repeat(lanes.count)
        else:
            raise InputError(
                f"trigger returned shape {list(hits.shape)}. It must return one bool, or one "
                f"per sub-env: shape {list(lanes.batch)}."
            )
        return as_numpy(hits) if device_of(hits) is None else hits
    except Exception as error:  # Fire, so that the steps that broke the function are kept.
        inbox.fail(error)
        return np.ones(lanes.count, bool)


class Alarms:
    """The finder of the steps at which a trigger fires, which is at most once in an episode.

    ``names`` has the names of each key's entries. ``on_alarm`` is given the batch and each alarm.
    """

    def __init__(
        self,
        selection: Selection,
        count: int,
        names: Mapping[str, Sequence[str]],
        on_alarm: Callable[[Batch, int, str, Array], None],
    ) -> None:
        self._names = names
        self._on_alarm = on_alarm
        self._watches_numbers = selection.watches_numbers
        # For each lane, the id of the latest episode that fired.
        self._fired = np.full(count, -1)

    def find(self, batch: Batch) -> list[Alarm]:
        """Return the batch's alarms, in order."""
        reasons = self._reasons(batch)
        if not reasons:
            return []
        hits = np.stack(list(reasons.values())) & batch.chosen
        rows, lanes = hits.any(0).nonzero()
        ids = batch.episodes.id[batch.episode[rows, lanes]]
        first = np.unique(ids, return_index=True)[1]
        first = first[ids[first] != self._fired[lanes[first]]]
        rows, lanes = rows[first], lanes[first]
        np.maximum.at(self._fired, lanes, ids[first])
        groups = rows * len(reasons) + hits[:, rows, lanes].argmax(0)
        texts, everyone, alarms = list(reasons), np.arange(len(self._fired)), []
        for group in np.unique(groups).tolist():
            row, reason = divmod(group, len(texts))
            alarms.append((row, texts[reason], np.isin(everyone, lanes[groups == group])))
        for alarm in alarms:
            self._on_alarm(batch, *alarm)
        return alarms

    def _reasons(self, batch: Batch) -> dict[str, Array]:
        """For each reason to fire, the rows and lanes where it holds."""
        steps, resets, shape = batch.steps, batch.resets, batch.done.shape
        reasons = {} if ALARM not in steps.values else {"trigger": steps.values[ALARM]}
        if not self._watches_numbers:
            return reasons
        for key, value in _floats(steps):
            if not (is_finite := np.isfinite(value)).all():
                is_bad = ~is_finite.reshape(*shape, -1).all(2) & steps.present.get(key, True)
                cells = np.nonzero(is_bad)
                reasons |= self._by_entry(key_name(key), "", is_finite[cells], cells, shape)
        # A trainer may crash on the observation that a step returned from its own reset, and then
        # no later step has it.
        events, lanes = (resets.mask & (resets.position > 0)[:, None]).nonzero()
        rows, slots = resets.position[events] - 1, resets.slot[events]
        for key, value in _floats(resets.values) if len(events) else ():
            is_finite = np.isfinite(value[slots, lanes])
            is_bad = ~is_finite.reshape(len(lanes), -1).all(1) & batch.done[rows, lanes]
            if key in resets.values.present:
                is_bad &= resets.values.present[key][slots, lanes]
            cells = rows[is_bad], lanes[is_bad]
            reasons |= self._by_entry(key_name(key), _AT_RESET, is_finite[is_bad], cells, shape)
        return reasons

    def _by_entry(
        self, name: str, suffix: str, is_finite: Array, cells: tuple[Array, ...], shape: Shape
    ) -> Iterator[tuple[str, Array]]:
        """Yield the reasons for ``cells``. Each names the first bad entry, if that has a name."""
        names = self._names.get(name.removeprefix("next/"), ())
        is_named = is_finite.shape[1:] == (len(names),)
        firsts = is_finite.argmin(1) if is_named else np.zeros(len(is_finite), int)
        for first in np.unique(firsts).tolist():
            hits = np.zeros(shape, bool)
            hits[cells] = firsts == first
            entry = f"[{names[first]}]" if is_named else ""
            yield f"non-finite value in {name}{entry}{suffix}", hits


def _floats(columns: Columns) -> Iterator[tuple[Key, Array]]:
    for key, value in columns.values.items():
        if key[0] and not is_hidden(key) and is_float(value.dtype) and value.size:
            yield key, value


class Lookback:
    """A flight recorder's memory: the batches that hold the latest ``steps`` rows.

    Rows are counted from the first batch on. No row of a lane is let through twice.
    """

    def __init__(self, steps: int, count: int, alarms: Alarms) -> None:
        self._alarms = alarms
        self.nbytes = 0
        self._steps = steps
        # Each batch, with the number of rows before it.
        self._batches: deque[tuple[int, Batch]] = deque()
        self._rows = 0
        self._saved_until = np.zeros(count, np.int64)

    def filter(self, batch: Batch) -> Iterator[Batch]:
        """Hold a copy of the batch, and yield the rows that its alarms save."""
        alarms = self._alarms.find(batch)
        origin, copy = self._rows, batch.copy()
        self._batches.append((origin, copy))
        self._rows += len(batch)
        self.nbytes += copy.nbytes
        for row, reason, lanes in alarms:
            yield from self._release(lanes, reason, origin + row + 1, is_manual=False)
        # A batch that ends just where the last `steps` begin may hold the first one's reset.
        while self._batches[0][0] + len(self._batches[0][1]) < self._rows - self._steps:
            self.nbytes -= self._batches.popleft()[1].nbytes

    def release_all(self, reason: str) -> Iterator[Batch]:
        everyone = np.ones(len(self._saved_until), bool)
        return self._release(everyone, reason, self._rows, is_manual=True)

    def _release(self, lanes: Array, reason: str, stop: int, is_manual: bool) -> Iterator[Batch]:
        starts = np.where(lanes, np.maximum(self._saved_until, stop - self._steps), stop + 1)
        self._saved_until[lanes] = stop
        oldest = starts.min()
        recent = [(row, batch) for row, batch in self._batches if row + len(batch) >= oldest]
        for origin, batch in recent:
            part = _part(batch, starts - origin, stop - origin, with_later_events=is_manual)
            part.reason = reason
            if origin < stop <= origin + len(batch):
                part.final_row = stop - origin - 1
            if batch is recent[-1][1]:
                _cut_open_episodes(part, lanes, None if is_manual else part.final_row)
            yield part


def _part(batch: Batch, starts: Array, stop: int, with_later_events: bool) -> Batch:
    """Return the batch with only each lane's rows from its start to ``stop`` chosen."""
    rows, resets, episodes = np.arange(len(batch))[:, None], batch.resets, batch.episodes
    events_stop = stop + with_later_events
    mask = resets.mask & (resets.position[:, None] >= starts)
    position, event = episodes.end_position[batch.ends], episodes.end_event[batch.ends]
    has_ended = np.where(event < 0, position <= stop, position < events_stop)
    return replace(
        batch,
        chosen=batch.chosen & (rows >= starts) & (rows < stop),
        resets=replace(resets, mask=mask).take(resets.position < events_stop),
        ends=batch.ends[has_ended & (position >= starts[episodes.lane[batch.ends]])],
    )


def _cut_open_episodes(part: Batch, lanes: Array, row: int | None) -> None:
    """End the episodes of ``lanes`` as they are after ``row``, or after the whole batch."""
    episodes = part.episodes = part.episodes.take(np.arange(len(part.episodes.id)))
    if row is None:
        latest = part.latest_episodes()
        running = latest[lanes & ~np.isin(latest, part.ends)]
    else:
        going_on = lanes & ~part.done[row]
        running = part.episode[row, going_on]
        episodes.length[running] = part.step[row, going_on] + 1
        episodes.total[running] = part.total[row, going_on]
        is_same_episode = (part.active & (part.episode == part.episode[row]))[: row + 1, going_on]
        for key, sums in episodes.sums.items():
            if (values := part.steps.filled(key)) is not None:
                added = values[: row + 1, going_on].astype(np.float64)
                added[~is_same_episode] = 0
                sums[running] = part.episodes.sums_before[key][running] + added.sum(0)
    episodes.ending[running] = CUT
    part.ends, part.closes = np.concatenate([part.ends, running]), lanes
