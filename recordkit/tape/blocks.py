"""Prepares a block of rows, which is a rollout, for a ring. The worker finds its resets."""

from __future__ import annotations

import numpy as np

from recordkit._base.arrays import Value, without_waiting
from recordkit._base.dtypes import Array, Key
from recordkit.tape.gates import Stretches
from recordkit.tape.lanes import Lanes
from recordkit.tape.rollouts import AFTER_GAP, NEW_CALL, SKIPPED
from recordkit.tape.rows import Arrays


def of_lanes(key: Key, value: Value, lanes: Lanes, arrays: Arrays) -> Value:
    """``[length, *batch, ...]`` with each row as a step would be copied."""
    value, axes = without_waiting(value), 1 + len(lanes.batch)
    if value.dtype == object:
        objects = value.reshape(-1, *value.shape[axes:]).tolist()
        value = arrays.as_json(key, objects).reshape(value.shape[:axes])
    if lanes.is_everything:
        return value
    by_env = value.reshape(len(value), lanes.total, *value.shape[axes:]).swapaxes(0, 1)
    return lanes.pick_flat(by_env).swapaxes(0, 1)


def marks_of(
    steps: range, is_new_call: bool, is_paused: bool, follows: bool, stretches: Stretches | None
) -> Array:
    """``follows`` says whether the row before the first was recorded, with no gap since."""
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
    """The rows to record, their neighbours, and the last."""
    is_recorded = marks & SKIPPED == 0
    is_copied = is_recorded | (marks & AFTER_GAP > 0) | np.append(is_recorded[1:], True)
    edges = np.diff(is_copied, prepend=False, append=False).nonzero()[0].tolist()
    return list(map(slice, edges[::2], edges[1::2]))
