"""Makes a long series of points short enough to send and draw."""

from __future__ import annotations

import math

import numpy as np

from recordkit._base.dtypes import Array

# How many points a curve is drawn with.
POINTS = 400
# Consecutive points of a curve, summed up. ``count`` counts the finite ones, ``bad_step`` is the
# step of the first that is not finite, or NaN, and ``step`` is the mean step of them all.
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


def as_columns(steps: Array, values: Array) -> dict[str, Array]:
    """The fields of a stretch for each point. Merging these is quicker than merging stretches."""
    steps, is_finite = steps.astype(float), np.isfinite(values)
    finite = np.where(is_finite, values, np.nan)
    return dict.fromkeys(("first", "last", "step", "low_step", "high_step"), steps) | {
        "points": np.ones(len(steps)),
        "count": is_finite * 1.0,
        "sum": np.where(is_finite, values, 0),
        "low": finite,
        "high": finite,
        "bad_step": np.where(is_finite, np.nan, steps),
    }


def as_stretches(steps: Array, values: Array) -> Array:
    """A stretch for each point."""
    stretches = np.empty(len(steps), STRETCH)
    for name, column in as_columns(steps, values).items():
        stretches[name] = column
    return stretches


def merged(stretches: Array | dict[str, Array], size: int) -> Array:
    """Merge each ``size`` consecutive stretches into one."""
    count = len(stretches["step"])
    starts = np.arange(0, count, size)
    result = np.empty(len(starts), STRETCH)
    merges: dict[str, np.ufunc] = {"points": np.add, "count": np.add, "sum": np.add}
    merges |= {"first": np.fmin, "low": np.fmin, "bad_step": np.fmin}
    merges |= {"last": np.fmax, "high": np.fmax}
    with np.errstate(over="ignore"):
        for name, merge in merges.items():
            result[name] = merge.reduceat(stretches[name], starts)
    for name in ("low", "high"):
        # Where several have the extreme value, any of their steps will do.
        extremes = np.flatnonzero(stretches[name] == result[name].repeat(size)[:count])[::-1]
        result[f"{name}_step"] = np.nan
        result[f"{name}_step"][extremes // size] = stretches[f"{name}_step"][extremes]
    weighted = stretches["step"] * stretches["points"]
    result["step"] = np.add.reduceat(weighted, starts) / result["points"]
    return result
