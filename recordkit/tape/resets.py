"""The one stage that knows how envs reset. It runs on the worker.

It turns each way of resetting into steps, resets and ``present`` masks, so no later stage knows a
mode. A reset is seen or declared, and never inferred from values.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from recordkit._base.arrays import Value
from recordkit._base.dtypes import FLAGS, TRAJECTORY, Array, Key, is_float
from recordkit._base.worker import Inbox
from recordkit.store.format import CHANGES, START, is_hidden
from recordkit.tape.batch import (
    AFTER_GAP,
    ENDED,
    FINAL,
    FIRST_FRAME,
    FRAME,
    GAP,
    HIDDEN,
    KIND,
    MARKS,
    MASK,
    NEW_CALL,
    NUMBER,
    POSITION,
    RESET,
    RESET_COUNT,
    SKIPPED,
    SUMMARY,
    Columns,
    Resets,
    alike,
    join,
)
from recordkit.tape.boundaries import Moves, joined
from recordkit.tape.source import (
    AUTORESET_ADVICE,
    DONE,
    FLAG_KEYS,
    TERMINATED,
    TRUNCATED,
    Autoreset,
    Source,
)

VALID: Key = ("collector", "mask")
_APART = (
    "A rollout does not begin with the observation that the one before it ended with, so they do "
    "not join. Only episodes that lie whole within one rollout count in the statistics. Give each "
    "env, or seed, a recorder of its own."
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
        is_false = begins & (counts == _shifted(counts, self._reset_counts))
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


class Rollouts:
    """The part of the resets stage for rollouts, in which the row after an end begins an episode.

    With ``keeps_inputs`` every step keeps its observation, since the one before may not be stored.
    """

    def __init__(self, source: Source, count: int, keeps_inputs: bool, inbox: Inbox) -> None:
        self.batch = source.batch
        self.keeps_inputs = keeps_inputs
        self.inbox = inbox
        self._source = source
        self._count = count
        # The row before the chunk, and what was worked out about it.
        self._previous = Columns()
        self._is_first = True
        self._was_done = self._was_restart = np.zeros(count, bool)
        self._was_active = self._was_long = np.zeros(count, bool)
        # Whether any rollout has failed to go on from the one before it.
        self._are_apart = False

    def read(self, steps: Columns, active: Array, done: Array) -> Resets:
        """Return the resets, update ``active``, and drop the inputs that can be derived."""
        source, marks = self._source, steps.values[MARKS]
        is_new_call, is_skipped, is_after_gap = (
            (marks & bit != 0)[:, None] for bit in (NEW_CALL, SKIPPED, AFTER_GAP)
        )
        inputs = [key for key in steps.values if ("next", *key) in steps.values]
        inputs = [key for key in inputs if ("next", *key) not in source.reward_keys]
        jumps = {key: self._differs(steps, key, ("next", *key)) for key in inputs}
        if VALID in steps.values:
            active &= joined([VALID], steps, done.shape, bool)[..., 0]

        follows_end = starts = _shifted(done, self._was_done)
        has_ids = TRAJECTORY in steps.values
        cuts = np.zeros_like(done) if has_ids else self._breaks(steps, jumps, is_new_call, starts)
        if source.autoreset == "next_step":  # The row after an end is a reset, and the next begins.
            follows_end = follows_end & ~cuts  # An end in another env's rollout resets nothing.
            starts = _shifted(follows_end, self._was_restart)
            active &= ~follows_end
        starts = starts.copy()
        if has_ids:
            starts |= self._differs(steps, TRAJECTORY, TRAJECTORY)
        if self._is_first:
            starts[0], cuts[0] = True, False
        if source.is_torchrl_rollouts:
            starts, cuts = starts | cuts, np.zeros_like(cuts)
        elif self._are_apart or cuts.any():
            are_apart = self._are_apart | np.logical_or.accumulate(cuts.any(1))[:, None]
            cuts |= starts & is_new_call & are_apart
            starts &= ~cuts
            self._are_apart = True
            self.inbox.warn_once("apart", _APART)
        if not has_ids and source.is_torchrl_rollouts:
            active &= ~self._padding(steps, inputs, starts, done & ~is_new_call, active)
        active &= ~is_skipped
        follows = _shifted(active, self._was_active)

        self._previous, self._is_first = steps.take(slice(-1, None)).copy(), False
        self._was_done, self._was_restart = done[-1].copy(), follows_end[-1]
        self._was_active = active[-1].copy()
        cuts |= starts | is_after_gap
        firsts = steps.only(set(inputs).__contains__)
        for key in [key for key in steps.values if key[:2] == FIRST_FRAME]:
            firsts.values[(*FRAME, *key[2:])] = steps.values.pop(key)
        for key in inputs if not self.keeps_inputs else ():
            # A batch may have been edited or shuffled, and then the input must be stored.
            is_needed = (jumps[key] | ~follows) & active & ~starts
            steps.restrict(key, is_needed)
        events = np.flatnonzero(cuts.any(1))
        is_gap = (cuts & ~starts)[events].any(1) | is_after_gap[events, 0]
        return Resets(
            np.where(is_gap, GAP, RESET), events, starts[events], cuts[events], events, firsts
        )

    def _breaks(
        self, steps: Columns, jumps: dict[Key, Array], is_new_call: Array, follows_end: Array
    ) -> Array:
        """Where a rollout does not begin with the observation that the one before it ended with."""
        breaks = np.zeros_like(follows_end)
        for key, jumped in jumps.items():
            if steps.values[key].dtype != object:
                breaks |= jumped & is_new_call
        # After an end, an env that was reset from outside gives another observation.
        return breaks & ~follows_end if self._source.autoreset != "next_step" else breaks

    def _differs(self, steps: Columns, key: Key, earlier_key: Key) -> Array:
        """Where a key's value is not what ``earlier_key`` held one row before."""
        value, earlier = steps.values[key], steps.values[earlier_key]
        differs = np.ones(value.shape[:2], bool)
        pairs = [
            (slice(0, 1), self._previous.values.get(earlier_key)),
            (slice(1, None), earlier[:-1]),
        ]
        for rows, before in pairs:
            if before is not None and before.shape == value[rows].shape:
                differs[rows] = _unequal(value[rows], before)
        if earlier_key in steps.present:
            differs[1:] |= ~steps.present[earlier_key][:-1]
        return differs

    def _padding(
        self, steps: Columns, inputs: list[Key], starts: Array, done: Array, valid: Array
    ) -> Array:
        """Return the rows with which ``break_when_all_done`` repeats a sub-env's last step.

        An episode of one step may really be followed by an identical one, but a longer one cannot.
        """
        repeats = starts & done
        for key in inputs:
            for name in (key, ("next", *key)):
                if repeats.any() and steps.values[name].dtype != object:
                    repeats &= ~self._differs(steps, name, name)
        is_long = np.concatenate([self._was_long[None], ~starts | ~valid])
        rows = np.arange(1, len(starts) + 1)[:, None]
        original = np.maximum.accumulate(np.where(repeats, 0, rows))
        was_long = np.take_along_axis(is_long, original, 0)
        self._was_long = was_long[-1]
        return np.asarray(repeats & was_long)


def _unequal(first: Array, second: Array) -> Array:
    """For each row and lane, whether any entry differs. NaN equals NaN."""
    unequal = (first != second).reshape(*first.shape[:2], math.prod(first.shape[2:]))
    differs = np.zeros(first.shape[:2], bool)
    # Few differ, and finding those is several times quicker than any() along a short axis.
    differs.reshape(-1)[unequal.reshape(-1).nonzero()[0] // max(unequal.shape[2], 1)] = True
    if is_float(first.dtype) and differs.any():
        is_nan = np.isnan(first[differs]) & np.isnan(second[differs])
        differs[differs] = (unequal[differs] & ~is_nan.reshape(len(is_nan), -1)).any(1)
    return differs


def _shifted(values: Array, first: Array) -> Array:
    """Return each row's predecessor, with ``first`` before the first row."""
    return np.concatenate([first[None], values[:-1]])
