"""The flight recorder: holds recent batches back, and lets parts through when a trigger fires."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from recordkit._base.arrays import Value, as_numpy, device_of
from recordkit._base.dtypes import Array, Key, is_float, key_name
from recordkit._base.values import is_tensor
from recordkit._base.worker import Inbox
from recordkit.errors import InputError
from recordkit.store.format import CUT, is_hidden
from recordkit.tape.batch import ALARM, Batch
from recordkit.tape.columns import Columns
from recordkit.tape.selection import Selection, TriggerFunction
from recordkit.tape.source import Lanes

Shape = tuple[int, ...]
# These give a step, and a rollout's step by its row, as the user's trigger function is to see it.
GetStep = Callable[[], object]
GetRow = Callable[[int], object]
# The row at which a trigger fired, the reason, and a mask of the lanes.
Alarm = tuple[int, str, Array]
_AT_RESET = ", from the reset that followed"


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
