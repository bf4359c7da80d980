"""Makes a long series of points short enough to send and draw."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array

# How many points a curve is drawn with.
POINTS = 400
# Consecutive points of a curve, summed up. ``count`` has those that are finite, ``bad_step`` is the
# step of the first that is not, or NaN, and ``step`` is the mean step of them all.
STRETCH = np.dtype(
    [(name, "f8") for name in ("first", "last", "step", "points", "count", "sum", "low", "high")]
    + [(name, "f8") for name in ("bad_step", "low_step", "high_step")]
)


def extremes(values: Array, buckets: int = 600) -> Array:
    """The indices of each bucket's lowest, highest and first non-finite value."""
    if len(values) <= 2 * buckets:
        return np.arange(len(values))
    size = math.ceil(len(values) / buckets)
    padded = np.pad(values, (0, -len(values) % size), "edge").reshape(-1, size)
    finite = np.isfinite(padded)
    picks = [
        np.where(finite, padded, np.inf).argmin(1),
        np.where(finite, padded, -np.inf).argmax(1),
    ]
    picks.append(np.where(finite.all(1), picks[0], finite.argmin(1)))
    return np.unique(np.minimum(np.array(picks) + np.arange(len(padded)) * size, len(values) - 1))


def as_stretches(steps: Array, values: Array) -> Array:
    """One for each point."""
    found, is_finite = np.empty(len(steps), STRETCH), np.isfinite(values)
    found["first"] = found["last"] = found["step"] = steps
    found["low_step"] = found["high_step"] = steps
    found["points"], found["count"], found["sum"] = 1, is_finite, np.where(is_finite, values, 0)
    found["low"] = found["high"] = np.where(is_finite, values, np.nan)
    found["bad_step"] = np.where(is_finite, np.nan, steps)
    return found


def merged(stretches: Array, size: int) -> Array:
    """Each ``size`` consecutive stretches as one."""
    starts = np.arange(0, len(stretches), size)
    found = np.empty(len(starts), STRETCH)
    merges: dict[str, Any] = {"points": np.add, "count": np.add, "sum": np.add}
    merges |= {"first": np.fmin, "low": np.fmin, "bad_step": np.fmin}
    merges |= {"last": np.fmax, "high": np.fmax}
    with np.errstate(over="ignore"):
        for name, merge in merges.items():
            found[name] = merge.reduceat(stretches[name], starts)
    for name in ("low", "high"):
        is_extreme = stretches[name] == found[name].repeat(size)[: len(stretches)]
        steps = np.where(is_extreme, stretches[f"{name}_step"], np.nan)
        found[f"{name}_step"] = np.fmin.reduceat(steps, starts)
    weighted = stretches["step"] * stretches["points"]
    found["step"] = np.add.reduceat(weighted, starts) / found["points"]
    return found
