"""Prepares a collector's batches or rollouts for a ring, and finds the resets among their steps."""

from __future__ import annotations

import math

import numpy as np

from recordkit._base.arrays import Value, without_waiting
from recordkit._base.dtypes import TRAJECTORY, Array, Key, is_float
from recordkit._base.worker import Inbox
from recordkit.tape.batch import FIRST_FRAME, FRAME, GAP, MARKS, RESET, Resets
from recordkit.tape.boundaries import joined
from recordkit.tape.columns import Columns
from recordkit.tape.gates import Stretches
from recordkit.tape.rows import RowConverter
from recordkit.tape.source import Lanes, Source

# The bits of a row's marks.
NEW_CALL = 1  # The row is the first of a call to add().
SKIPPED = 2  # The row is not recorded, and only shows whether the next begins an episode.
AFTER_GAP = 4  # No episode goes on into the row.
VALID: Key = ("collector", "mask")

_APART = (
    "A rollout does not begin with the observation that the one before it ended with, so they do "
    "not join. Only episodes that lie whole within one rollout count in the statistics. Give each "
    "env, or seed, a recorder of its own."
)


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


def of_lanes(key: Key, value: Value, lanes: Lanes, converter: RowConverter) -> Value:
    """Return the recorded lanes of a rollout's value ``[length, *batch, ...]``."""
    value, axes = without_waiting(value), 1 + len(lanes.batch)
    if value.dtype == object:
        objects = value.reshape(-1, *value.shape[axes:]).tolist()
        value = converter.as_json(key, objects).reshape(value.shape[:axes])
    if lanes.is_everything:
        return value
    by_env = value.reshape(len(value), lanes.total, *value.shape[axes:]).swapaxes(0, 1)
    return lanes.pick_flat(by_env).swapaxes(0, 1)


def marks_of(
    steps: range, is_new_call: bool, is_paused: bool, follows: bool, stretches: Stretches | None
) -> Array:
    """Return each row's marks. With ``follows``, the row before the first was recorded."""
    skipped, opens = np.full(len(steps), is_paused), np.zeros(len(steps), bool)
    if stretches is not None:
        for row, step in enumerate(steps):
            opens[row] = stretches.opens(step)
            skipped[row] |= not stretches.covers(step)
    after_gap = opens | (skipped != np.append(not follows, skipped[:-1]))
    marks = skipped * SKIPPED + after_gap * AFTER_GAP
    marks[0] |= NEW_CALL * is_new_call
    return np.asarray(marks, np.uint8)


def worth_copying(marks: Array) -> list[slice]:
    """Return slices that cover the rows to record, their neighbours, and the last row."""
    is_recorded = marks & SKIPPED == 0
    is_copied = is_recorded | (marks & AFTER_GAP > 0) | np.append(is_recorded[1:], True)
    edges = np.diff(is_copied, prepend=False, append=False).nonzero()[0].tolist()
    return list(map(slice, edges[::2], edges[1::2]))
