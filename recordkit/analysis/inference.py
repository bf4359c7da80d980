"""The tests and 95% intervals for a difference of means, and for a share."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from recordkit._base.dtypes import Array

LEVEL = 0.05
_Z = stats.norm.ppf(1 - LEVEL / 2)
# Random numbers are drawn in batches of about this many, and about ten batches in all.
_DRAWS = 2_000_000
_MOST_WIDENING = 2


class Difference(NamedTuple):
    """The mean of b minus that of a, with its 95% interval and the test's p-value and name."""

    mean: float
    interval: tuple[float, float]
    p_value: float
    test: str

    @property
    def is_clear(self) -> bool:
        return self.p_value < LEVEL and not self.interval[0] <= 0 <= self.interval[1]


def is_yes_or_no(*samples: Array) -> bool:
    return all(np.isin(sample, (0, 1)).all() for sample in samples)


def share_interval(count: int, total: int) -> tuple[float, float]:
    """Wilson's 95% interval for the share ``count / total``."""
    low, high = stats.binomtest(int(count), int(total)).proportion_ci(1 - LEVEL, "wilson")
    return float(low), float(high)


def difference(a: Array, b: Array, is_paired: bool) -> Difference:
    """Test b against a: exactly if all values are 0 or 1, and otherwise by permutation."""
    mean, samples = float(b.mean() - a.mean()), (b - a,) if is_paired else (b, a)
    if is_yes_or_no(a, b):
        low, high, p_value = _paired_shares(b - a) if is_paired else _shares(a, b)
        test = "exact McNemar" if is_paired else "Fisher's exact"
    else:
        (low, high), p_value = _interval_of_means(samples), _permutation_p_value(samples)
        test = "paired permutation" if is_paired else "permutation"
    if p_value >= LEVEL:  # The interval claims no more than the test.
        low, high = min(low, 0), max(high, 0)
    return Difference(mean, (float(low), float(high)), float(p_value), test)


def _paired_shares(changes: Array) -> tuple[float, float, float]:
    """The interval and p-value for paired shares.

    The interval is Bonett and Price's, which adds one pair that changed each way.
    """
    gained, lost, total = int((changes > 0).sum()), int((changes < 0).sum()), len(changes) + 2
    centre = (gained - lost) / total
    reach = _Z * math.sqrt(((gained + lost + 2) / total - centre**2) / total)
    p_value = stats.binomtest(gained, gained + lost).pvalue if gained + lost else 1
    return max(centre - reach, -1), min(centre + reach, 1), p_value


def _shares(a: Array, b: Array) -> tuple[float, float, float]:
    """Newcombe's interval, and Fisher's p-value, for the difference of two unpaired shares."""
    (low_a, high_a), (low_b, high_b) = (share_interval(side.sum(), len(side)) for side in (a, b))
    below = math.hypot(b.mean() - low_b, high_a - a.mean())
    above = math.hypot(high_b - b.mean(), a.mean() - low_a)
    p_value = stats.fisher_exact([[side.sum(), len(side) - side.sum()] for side in (a, b)]).pvalue
    return b.mean() - a.mean() - below, b.mean() - a.mean() + above, p_value


def _mean_and_error(*samples: Array) -> tuple[Any, Any]:
    """The mean and its standard error along the last axis, of one sample or a difference."""
    mean = samples[0].mean(-1) - sum(sample.mean(-1) for sample in samples[1:])
    return mean, np.sqrt(sum(sample.var(-1, ddof=1) / sample.shape[-1] for sample in samples))


def _resample_counts(samples: tuple[Array, ...]) -> tuple[int, int]:
    """How many resamples to draw, and how many at once."""
    at_once = max(_DRAWS // sum(map(len, samples)), 1)
    return min(max(10 * at_once, 999), 9999), at_once


def _permutation_p_value(samples: tuple[Array, ...]) -> float:
    if min(map(len, samples)) < 2:
        return 1.0

    def statistic(*drawn: Array, axis: int) -> Any:
        """Two samples that spread differently need their difference in units of its error."""
        mean, error = _mean_and_error(*drawn)
        return mean if len(drawn) == 1 else np.arctan2(mean, error)

    count, at_once = _resample_counts(samples)
    kind = "samples" if len(samples) == 1 else "independent"
    options = {"permutation_type": kind, "n_resamples": count, "batch": at_once, "rng": 0}
    return float(stats.permutation_test(samples, statistic, vectorized=True, **options).pvalue)


def _interval_of_means(samples: tuple[Array, ...]) -> tuple[float, float]:
    """Student's interval, widened to the bootstrap-t interval on a side where that is wider."""
    if (least := min(map(len, samples))) < 2:
        return -math.inf, math.inf
    (mean, error), (count, at_once) = _mean_and_error(*samples), _resample_counts(samples)
    random, scores = np.random.default_rng(0), [np.zeros(1)]
    for start in range(0, count, at_once):
        drawn = (random.choice(side, (min(at_once, count - start), len(side))) for side in samples)
        means, errors = _mean_and_error(*drawn)
        spreads = errors > 1e-9 * error
        scores.append((means[spreads] - mean) / errors[spreads])
    low, high = np.quantile(np.concatenate(scores), [LEVEL / 2, 1 - LEVEL / 2])
    student = stats.t.ppf(1 - LEVEL / 2, least - 1)
    # With a few values that are nearly all equal, the bootstrap's scores have no bound.
    below, above = np.clip([high, -low], student, _MOST_WIDENING * student)
    return mean - error * below, mean + error * above
