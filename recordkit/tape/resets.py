"""The one stage that knows how envs reset. It runs on the worker.

It turns each way of resetting into steps, resets and ``present`` masks, so no later stage knows a
mode. A reset is seen or declared, and never inferred from values.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from recordkit._base.arrays import Value
from recordkit._base.dtypes import FLAGS, Array, Key
from recordkit._base.worker import Inbox
from recordkit.store.format import CHANGES, START, is_hidden
from recordkit.tape.batch import (
    ENDED,
    FINAL,
    FRAME,
    GAP,
    HIDDEN,
    KIND,
    MASK,
    NUMBER,
    POSITION,
    RESET,
    RESET_COUNT,
    SUMMARY,
    Resets,
)
from recordkit.tape.boundaries import Moves, joined
from recordkit.tape.columns import Columns, alike, join
from recordkit.tape.rollouts import Rollouts
from recordkit.tape.source import (
    AUTORESET_ADVICE,
    DONE,
    FLAG_KEYS,
    TERMINATED,
    TRUNCATED,
    Autoreset,
    Source,
)

_UNDECLARED = (
    "The env was stepped after an episode had ended, with no reset between, and it does not say "
    "how it resets. Until the next reset, its steps are stored as episodes that are not from a "
    f"reset, and are in no statistic. {AUTORESET_ADVICE}"
)


def self_resets(
    autoreset: Autoreset | None, done: Value, done_before: Value
) -> tuple[Value, Value]:
    """The lanes that did a reset in place of a step, and those that begin an episode after it.

    ``done`` and ``done_before`` are the flags of that step and of the one before. Either result is
    False where it holds for no lane. A recorder that forecasts what to copy applies this rule too.
    """
    if autoreset == "next_step":
        return done_before, done_before
    return False, done if autoreset == "same_step" else False


class ResetStage:
    """The stage that makes plain steps and resets of a chunk.

    ``hides_terminal`` is true of a key under which a terminal step lacks the terminal value.
    """

    def __init__(
        self,
        source: Source,
        count: int,
        hides_terminal: Callable[[Key], bool],
        rollouts: Rollouts | None,
        inbox: Inbox,
    ) -> None:
        self._source = source
        self._count = count
        self._hides_terminal = hides_terminal
        self._rollouts = rollouts
        self._inbox = inbox
        # Each lane's state after the previous chunk: whether its latest step was done, and whether
        # that step was followed by a reset that never reached its simulator.
        self._was_done = self._was_not_reset = np.zeros(count, bool)
        self._reset_counts = np.full(count, -1)
        # Whether the env, which declares nothing, has gone on from an end with its flags cleared.
        self._resets_unseen = False

    def read(self, steps: Columns, length: int, events: Columns) -> Moves:
        source, shape = self._source, (length, self._count)
        if source.lacks_done and length:
            steps.values[DONE] = steps.values[TERMINATED] | steps.values[TRUNCATED]
        flags = joined(source.done_keys, steps, shape, bool)
        done = flags[..., 0] if flags.shape[2] == 1 else np.asarray(flags.all(2))
        active = np.ones(shape, bool)
        if MASK in steps.values:
            np.copyto(active, steps.values[MASK], where=steps.present.get(MASK, True))
        if self._rollouts is not None and length:
            resets = self._rollouts.read(steps, active, done)
        else:
            resets, done = self._find_resets(steps, active, done, self._read_events(events))
        if NUMBER in steps.values:
            active &= steps.values[NUMBER] >= 0
        done = done & active
        self._set_terminal_values(steps, done)
        if source.lacks_done or source.announces_resets:
            _clear_flags(resets.values, self._count, adds=source.lacks_done)
        return Moves(steps, resets, active, done)

    def _read_events(self, values: Columns) -> Resets:
        none = np.zeros(0, np.int64)
        kind, position = (values.values.pop(key, none) for key in (KIND, POSITION))
        mask = np.repeat((kind == RESET)[:, None], self._count, 1)
        if MASK in values.values:
            np.copyto(mask, values.values[MASK], where=values.present.get(MASK, True))
        return Resets.of(kind.copy(), position, mask, np.arange(len(kind)), values)

    def _find_resets(
        self, steps: Columns, active: Array, done: Array, events: Resets
    ) -> tuple[Resets, Array]:
        """Return all the resets and the steps that end an episode, and update ``active``."""
        autoreset = self._source.autoreset
        done_before, self._was_done = _before_each_row(done, self._was_done, active, events, ENDED)
        if autoreset in ("none", None):
            # Flags that stay set end nothing more, so what follows an end is not many episodes.
            if autoreset is None and done_before.any():
                self._inbox.warn_once_for_env("undeclared", _UNDECLARED)
                self._resets_unseen |= bool((done_before & ~done & active).any())
            if self._resets_unseen and autoreset is None and len(done):
                self._doubt_observations(steps, done, done_before)
            return events, done & ~done_before
        restarts, begins = self_resets(autoreset, done & active, done_before & active)
        if RESET_COUNT in steps.values:
            self._notice_false_resets(steps, begins, done, active, events)
        if restarts is not False:
            active &= ~restarts
        return self._with_self_resets(events, begins, steps), done

    def _doubt_observations(self, steps: Columns, done: Array, done_before: Array) -> None:
        """Mark terminal observations as missing, for an env that resets without saying when.

        Such an env goes on with its flags cleared, so the observation may be either episode's.
        """
        is_doubtful = done.copy()
        is_doubtful[:-1] &= done_before[1:]
        for name in self._source.observation_keys if is_doubtful.any() else ():
            if name[-1] not in FLAGS and (key := ("next", *name)) in steps.values:
                steps.restrict(key, ~is_doubtful)

    def _notice_false_resets(
        self, steps: Columns, begins: Array, done: Array, active: Array, resets: Resets
    ) -> None:
        """Drop the start of an episode whose reset a wrapper kept from the simulator.

        If its first step is done too, drop that step: the wrapper only repeats the last end.
        """
        counts = steps.values[RESET_COUNT]
        is_false = begins & (counts == np.concatenate([self._reset_counts[None], counts[:-1]]))
        self._reset_counts = counts[-1].copy()
        follows, self._was_not_reset = _before_each_row(
            is_false, self._was_not_reset, active, resets
        )
        active &= ~(follows & done)
        if (key := ("next", *START)) in steps.values:
            steps.restrict(key, ~is_false)

    def _with_self_resets(self, events: Resets, begins: Array, steps: Columns) -> Resets:
        """Add the env's own resets to ``events``. Their values are their steps' outputs."""
        rows = np.flatnonzero(begins.any(1))
        if not len(rows):
            return events
        values = Columns()
        for key, value in steps.values.items():
            if key[:2] in (FRAME, SUMMARY):  # The check of their range may correct them in place.
                name, value = key, value.copy()
            elif key[0] == "next" and self._shows_reset(key, steps):
                name = key[1:]
            else:
                continue
            if key in steps.present and not (steps.present[key] & begins).any():
                continue
            values.values[name] = value
            if key in steps.present:
                values.present[name] = steps.present[key]
        added = Resets.of(np.full(len(rows), RESET), rows + 1, begins[rows], rows, values)
        if not len(events.kind):
            return added
        names = ("kind", "position", "mask", "cuts")
        both = {
            name: np.concatenate([getattr(added, name), getattr(events, name)]) for name in names
        }
        values = join([values.take(rows), events.values], [len(rows), len(events.kind)], axes=2)
        merged = replace(added, **both, slot=np.arange(len(both["kind"])), values=values)
        return merged.take(merged.position.argsort(kind="stable"))

    def _shows_reset(self, key: Key, steps: Columns) -> bool:
        """Whether an output belongs to the new episode, in a step at which the env reset itself."""
        if key[1:] == CHANGES:
            return False
        if self._source.autoreset == "next_step":
            return key not in self._source.reward_keys
        is_observed = key[1:] in self._source.observation_keys or is_hidden(key)
        return is_observed or (*FINAL, *key) in steps.values

    def _set_terminal_values(self, steps: Columns, done: Array) -> None:
        """Put in the final values that the env gave, and mark those that it did not as missing."""
        finals = {key[2:]: key for key in steps.values if key[:2] == FINAL}
        hidden = [key for key in steps.values if self._hides_terminal(key)]
        for key in dict.fromkeys([*hidden, *finals]) if done.any() else ():
            lacks = done
            if key in finals:
                has_final = done & steps.present.get(finals[key], True)
                lacks = done & ~has_final
                _put_final(steps, key, steps.values[finals[key]], has_final)
            lacks = lacks & steps.present.get(key, True) if key[0] else lacks
            if lacks.any() and key in steps.values:
                steps.values[(*HIDDEN, *key)] = lacks
                if key[0]:
                    steps.restrict(key, ~lacks)
        for key in finals.values():
            steps.values.pop(key), steps.present.pop(key, None)


def _put_final(steps: Columns, key: Key, final: Array, lanes: Array) -> None:
    """Put final values into a copy of the key's column, since the resets share the original."""
    present = steps.present.get(key, key in steps.values)
    value = steps.values.get(key, final)
    if not key[0] and value.shape[:2] != lanes.shape:  # One picture of all the sub-envs.
        return
    if final.shape == value.shape and np.can_cast(final.dtype, value.dtype):
        final = final.astype(value.dtype, copy=False)
    value, final = alike([value, final], axes=2)
    value = value.copy()
    value[lanes] = final[lanes]
    steps.put(key, value, lanes | present)


def _before_each_row(
    flags: Array, carried: Array, active: Array, events: Resets, at_gaps: Key = ()
) -> tuple[Array, Array]:
    """Return each lane's flag from its latest step before each row, and after the last row.

    A reset clears the flag. So does a gap, unless the gap's values have it under ``at_gaps``.
    """
    before = np.concatenate([carried[None], flags])
    is_known = np.concatenate([np.ones_like(carried)[None], active])
    event_rows, lanes = (events.mask | (events.kind == GAP)[:, None]).nonzero()
    cells = events.position[event_rows], lanes
    gap_flags = events.values.filled(at_gaps)
    # Of several events in one place, the last wins.
    before[cells] = False if gap_flags is None else gap_flags[event_rows, lanes]
    is_known[cells] = True
    if not is_known.all():  # A lane that sits a step out stays as it was.
        rows = np.where(is_known, np.arange(len(before))[:, None], 0)
        before = np.take_along_axis(before, np.maximum.accumulate(rows), 0)
    return before[:-1], before[-1].copy()


def _clear_flags(values: Columns, count: int, adds: bool) -> None:
    """Clear the resets' flags, since no episode begins done. With ``adds``, create the flags."""
    rows = next((len(value) for key, value in values.values.items() if key[0]), None)
    if rows is None:
        return
    if adds:
        for key in FLAG_KEYS:
            values.values[key] = np.zeros((rows, count, 1), bool)
            values.present.pop(key, None)
        return
    for key in [key for key in values.values if key[0] and key[-1] in FLAGS]:
        values.values[key] = np.zeros_like(values.values[key])
