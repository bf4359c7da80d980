"""The statistics that LeRobot normalises with, of each episode and of all, in flat memory."""

from __future__ import annotations

import numpy as np

from recordkit._base.dtypes import Array

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_SAMPLED_VALUES = 1 << 19
_LEVELS = np.arange(256) / 255


class ValueStats:
    """The running statistics of a feature of numbers.

    The quantiles over all episodes are those of an evenly spaced sample of rows. The rest is exact.
    """

    def __init__(self) -> None:
        self._count, self._stride = 0, 1
        self._sample: list[Array] = []
        self._sampled = 0
        self._low, self._high = np.array(np.inf), np.array(-np.inf)
        # The mean, and the sum of squared distances from it.
        self._mean, self._squares = np.array(0.0), np.array(0.0)

    def add(self, rows: Array) -> dict[str, object]:
        """Take in an episode's rows, and return the statistics of those rows alone."""
        values, count = rows.astype(np.float64), len(rows)
        with np.errstate(all="ignore"):
            low, high, mean, spread = values.min(0), values.max(0), values.mean(0), values.var(0)
            self._low, self._high = np.minimum(self._low, low), np.maximum(self._high, high)
            shift, total = mean - self._mean, self._count + count
            squares = spread * count + shift**2 * self._count * count / total
            self._squares, self._mean = self._squares + squares, self._mean + shift * count / total
        self._keep(values[-self._count % self._stride :: self._stride].copy())
        self._count = total
        return _listed(low, high, mean, spread, values, count)

    def _keep(self, rows: Array) -> None:
        """Add rows to the sample. When the sample is too large, every other row is dropped."""
        self._sample.append(rows)
        self._sampled += rows.size + 16
        if self._sampled > _SAMPLED_VALUES:
            joined = np.concatenate(self._sample)
            if joined.size > _SAMPLED_VALUES // 2:
                joined, self._stride = joined[::2].copy(), self._stride * 2
            self._sample, self._sampled = [joined], joined.size

    def result(self) -> dict[str, object]:
        spread, sample = self._squares / self._count, np.concatenate(self._sample)
        return _listed(self._low, self._high, self._mean, spread, sample, self._count)


def _listed(
    low: Array, high: Array, mean: Array, variance: Array, sample: Array, count: int
) -> dict[str, object]:
    with np.errstate(all="ignore"):
        quantiles = np.quantile(sample, list(_QUANTILES.values()), 0)
    stats = {"min": low, "max": high, "mean": mean, "std": np.sqrt(variance)}
    stats |= dict(zip(_QUANTILES, quantiles, strict=True))
    return {name: values.tolist() for name, values in stats.items()} | {"count": [count]}


class PictureStats:
    """The running statistics of a camera, for each colour, in 0..1.

    They come from a histogram of some pixels of the frames that it is given.
    """

    def __init__(self) -> None:
        self._counts, self._frames = np.zeros((3, 256), np.int64), 0

    def add(self, frame: Array) -> None:
        stride = max(max(frame.shape[:2]) // 64, 1)
        for colour, counts in enumerate(self._counts):
            counts += np.bincount(frame[::stride, ::stride, colour].reshape(-1), minlength=256)
        self._frames += 1

    def join(self, other: PictureStats) -> None:
        self._counts, self._frames = self._counts + other._counts, self._frames + other._frames

    def result(self) -> dict[str, object]:
        shares = self._counts / self._counts.sum(1, keepdims=True)
        mean, below = shares @ _LEVELS, shares.cumsum(1)
        stats = {
            "min": _LEVELS[(shares > 0).argmax(1)],
            "max": _LEVELS[::-1][(shares[:, ::-1] > 0).argmax(1)],
            "mean": mean,
            "std": np.sqrt(((_LEVELS - mean[:, None]) ** 2 * shares).sum(1)),
            **{name: _LEVELS[(below >= share).argmax(1)] for name, share in _QUANTILES.items()},
        }
        listed = {name: values.reshape(3, 1, 1).tolist() for name, values in stats.items()}
        return listed | {"count": [self._frames]}
