"""Histograms, from samples or from a distribution."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array
from recordkit._base.values import as_array, is_instance
from recordkit.errors import InputError

_DEFAULT_BINS = 64
# The most bins that W&B and Trackio take.
_MAX_BINS = 512
_SAMPLE_COUNT = 4096


class Histogram:
    """Counts per bin. As a value in ``log_metrics``, it is logged as a histogram.

    Args:
        data: samples, a frozen ``scipy.stats`` distribution or a torch distribution. A
            distribution is summarised by 4,096 points, and no random state is disturbed.
        bins: a number of bins or their edges. By default 64, or one per value for whole numbers.

    Attributes:
        counts, edges: as from ``numpy.histogram``.
        non_finite: how many samples were NaN or infinite, and so are in no bin.
    """

    def __init__(self, data: Any, bins: Any = None) -> None:
        if isinstance(bins, int | np.integer) and bins > _MAX_BINS:
            raise InputError(f"A histogram has at most {_MAX_BINS} bins, got {bins}.")
        samples = _samples(data)
        finite = samples[np.isfinite(samples)]
        self.non_finite = len(samples) - len(finite)
        try:
            self.counts, self.edges = np.histogram(finite, _edges(finite, bins))
        except (ValueError, TypeError) as error:
            raise InputError(f"bins must be a count or rising edges, got {bins!r}.") from error
        if len(self.counts) > _MAX_BINS:
            raise InputError(f"A histogram has at most {_MAX_BINS} bins, got {len(self.counts)}.")

    @classmethod
    def from_counts(cls, counts: Any, edges: Any, non_finite: int = 0) -> Histogram:
        """A histogram of values that are binned already.

        Args:
            counts: how many values each bin has.
            edges: the edges of the bins, one more than there are counts.
            non_finite: how many values were NaN or infinite, and so are in no bin.
        """
        histogram = cls.__new__(cls)
        histogram.counts, histogram.edges = np.asarray(counts), np.asarray(edges, np.float64)
        histogram.non_finite = non_finite
        if histogram.edges.shape != (histogram.counts.size + 1,):
            raise InputError("A histogram needs one more edge than it has counts.")
        return histogram

    def _as_json(self) -> dict[str, object]:
        counts, edges = self.counts.tolist(), self.edges.tolist()
        return {"counts": counts, "edges": edges, "non_finite": self.non_finite}

    def __repr__(self) -> str:
        return f"Histogram({self.counts.sum()} values, {self.edges[0]:.4g} to {self.edges[-1]:.4g})"


def _edges(finite: Array, bins: Any) -> Array:
    if bins is not None and not isinstance(bins, str | int | np.integer):
        return as_array("bins", bins)
    low, high = (finite.min(), finite.max()) if len(finite) else (0.0, 0.0)
    if bins is None or isinstance(bins, str):
        if high - low < _DEFAULT_BINS and abs(high) < 2**50 and (finite == finite.round()).all():
            return np.arange(low - 0.5, high + 1)
        bins = _DEFAULT_BINS
    if high - low <= 1e-12 * abs(high):
        margin = max(0.5, 1e-9 * abs(high))
        low, high = low - margin, high + margin
    if bins < 1:
        raise ValueError
    return np.linspace(low, high, bins + 1)


def _samples(data: Any) -> Array:
    if is_instance(data, "torch.distributions", "Distribution"):
        torch = sys.modules["torch"]
        with torch.random.fork_rng(
            range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        ):
            draw_size = max(data.batch_shape.numel() * data.event_shape.numel(), 1)
            data = data.sample((max(_SAMPLE_COUNT // draw_size, 1),))
    elif hasattr(data, "ppf") or hasattr(data, "icdf"):
        quantile = getattr(data, "ppf", None) or data.icdf
        data = quantile((np.arange(_SAMPLE_COUNT) + 0.5) / _SAMPLE_COUNT)
    elif hasattr(data, "rvs"):
        data = data.rvs(size=_SAMPLE_COUNT, random_state=0)
    samples = as_array("A histogram's data", data)
    if not samples.size or samples.dtype.kind == "c":
        raise InputError("A histogram needs at least one real sample.")
    return samples.astype(np.float64).reshape(-1)
