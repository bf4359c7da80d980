"""Marks the rows of rollouts with what only the caller's thread knows: pauses and stretches."""

from __future__ import annotations

import numpy as np

from recordkit._util.dtypes import Array
from recordkit.pipeline.gates import Stretches
from recordkit.pipeline.rollouts import AFTER_GAP, NEW_CALL, SKIPPED


def mark_rows(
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


def telling_rows(marks: Array) -> Array:
    """The rows worth copying: those to record, their neighbours, and the last."""
    is_recorded = marks & SKIPPED == 0
    return np.flatnonzero(is_recorded | (marks & AFTER_GAP > 0) | np.append(is_recorded[1:], True))
