"""Finds the resets in a collector's batches or in rollouts, which hold only steps."""

from __future__ import annotations

import math

import numpy as np

from recordkit._base.dtypes import TRAJECTORY, Array, Key, is_float
from recordkit.tape.batch import ABSENT, GAP, MARKS, MASK, RESET, Resets
from recordkit.tape.boundaries import joined
from recordkit.tape.columns import Columns
from recordkit.tape.source import Source

# The bits of a row's marks: it is the first of a call to add(); it is not to be recorded, and is
# here only to show whether the next begins an episode; no episode goes on into it.
NEW_CALL, SKIPPED, AFTER_GAP = 1, 2, 4
VALID: Key = ("collector", "mask")


class Rollouts:
    """The stage that finds the resets in rollouts, from their flags, ids and observations.

    It runs on the worker, so that ``add()`` never has to read a value from a device.
    """

    def __init__(self, source: Source, count: int) -> None:
        self.batch = source.batch
        self._source = source
        self._count = count
        # The row before the chunk, and what was worked out about it.
        self._previous = Columns()
        self._was_done = np.ones(count, bool)
        self._was_active = self._was_long = np.zeros(count, bool)
        self._had_ended = self._was_restart = np.zeros(count, bool)
        # Whether a terminal step's observation is its own, once the data has shown it.
        self._shows_terminal: bool | None = None

    def read(self, steps: Columns, keeps_inputs: bool) -> Resets:
        """Add the mask of real steps, drop inputs that can be derived, and return the resets."""
        marks = steps.values[MARKS]
        shape = (len(marks), self._count)
        is_new_call, is_skipped, is_after_gap = (
            (marks & bit != 0)[:, None] for bit in (NEW_CALL, SKIPPED, AFTER_GAP)
        )
        inputs = [key for key in steps.values if ("next", *key) in steps.values]
        inputs = [key for key in inputs if ("next", *key) not in self._source.reward_keys]
        jumps = {key: self._differs(steps, key, ("next", *key)) for key in inputs}

        done = np.asarray(joined(self._source.done_keys, steps, shape, bool).all(2))
        starts = _shifted(done, self._was_done)
        if TRAJECTORY in steps.values:
            starts |= self._differs(steps, TRAJECTORY, TRAJECTORY)
        else:
            # Without ids, only the data can tell a new rollout from the rest of the last one.
            for key in inputs:
                if steps.values[key].dtype != object:
                    starts |= jumps[key] & is_new_call
        active = joined([VALID], steps, shape, bool)[..., 0] | (VALID not in steps.values)
        follows_end = _shifted(done, self._had_ended)
        if self._source.autoreset == "next_step":  # Such a row is a reset, and the next begins.
            starts |= _shifted(follows_end, self._was_restart)
            active &= ~follows_end
        elif TRAJECTORY not in steps.values and self._source.may_be_padded:
            active &= ~self._padding(steps, inputs, starts, done & ~is_new_call, active)
        active &= ~is_skipped
        follows = _shifted(active, self._was_active)

        self._previous = steps.take(slice(-1, None)).copy()
        self._was_done, self._was_active = done[-1], active[-1]
        self._had_ended, self._was_restart = done[-1], follows_end[-1]
        if self._source.autoreset in ("same_step", "unknown"):
            self._mark_terminal(steps, jumps, done, follows_end, is_new_call)
        events = (starts.any(1) | is_after_gap[:, 0]).nonzero()[0]
        kind = np.where(is_after_gap[events, 0], GAP, RESET)
        firsts = steps.only(set(inputs).__contains__)
        for key in inputs:
            if not keeps_inputs:
                # A batch may have been edited or shuffled, and then the input must be stored.
                is_needed = (jumps[key] | ~follows) & active & ~starts
                steps.put(key, steps.values[key], is_needed & steps.present.get(key, True))
        steps.values[MASK] = active
        return Resets(kind, events, starts[events], np.zeros(len(events), bool), events, firsts)

    def _mark_terminal(
        self,
        steps: Columns,
        jumps: dict[Key, Array],
        done: Array,
        follows_end: Array,
        is_new: Array,
    ) -> None:
        """If an episode begins with the observation that the last one ended with, that was false.

        A jump between two rollouts shows nothing, since the env may have been reset there.
        """
        keys = [key for key in jumps if key in self._source.observation_keys]
        if keys and not self._shows_terminal:
            jumped = np.logical_or.reduce([jumps[key] for key in keys])
            if (jumped & follows_end & ~is_new).any():
                self._shows_terminal = True
            elif (follows_end & ~jumped).any():
                self._shows_terminal = False
        is_expected = self._source.autoreset != "same_step"
        if is_expected if self._shows_terminal is None else self._shows_terminal:
            return
        for key in (("next", *key) for key in self._source.observation_keys):
            if key in steps.values:
                steps.put(key, steps.values[key], ~done & steps.present.get(key, True))
                steps.values[(*ABSENT, *key)] = done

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
        """``break_when_all_done`` pads a finished sub-env by repeating its last transition.

        An episode of one step may really be followed by its twin, but a longer one cannot.
        """
        repeats = starts & done
        for key in inputs:
            for each in (key, ("next", *key)):
                if repeats.any() and steps.values[each].dtype != object:
                    repeats &= ~self._differs(steps, each, each)
        is_long = np.concatenate([self._was_long[None], ~starts | ~valid])
        rows = np.arange(1, len(starts) + 1)[:, None]
        original = np.maximum.accumulate(np.where(repeats, 0, rows))
        was_long = np.take_along_axis(is_long, original, 0)
        self._was_long = was_long[-1]
        return np.asarray(repeats & was_long)


def _unequal(one: Array, other: Array) -> Array:
    """For each row and lane, whether any entry differs. NaN equals NaN."""
    unequal = (one != other).reshape(*one.shape[:2], math.prod(one.shape[2:]))
    found = np.zeros(one.shape[:2], bool)
    # Few differ, and finding those is several times quicker than any() along a short axis.
    found.reshape(-1)[unequal.reshape(-1).nonzero()[0] // max(unequal.shape[2], 1)] = True
    if is_float(one.dtype) and found.any():
        is_nan = np.isnan(one[found]) & np.isnan(other[found])
        found[found] = (unequal[found] & ~is_nan.reshape(len(is_nan), -1)).any(1)
    return found


def _shifted(values: Array, first: Array) -> Array:
    """Each row's predecessor."""
    return np.concatenate([first[None], values[:-1]])
