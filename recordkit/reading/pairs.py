"""The pairs of episodes that a comparison has matched."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.reading.episode import Episode
from recordkit.reading.recording import Recording


@dataclass(frozen=True, eq=False)
class Pairs(Sequence[tuple[Episode, Episode]]):
    """A sequence of episode pairs ``(a, b)`` that began from the same start.

    ``a`` and ``b`` are the episodes of each side, and ``values`` has a row ``[a, b]`` for each
    pair, with the values that were compared. ``export`` shows each pair side by side.
    """

    a: Recording
    b: Recording
    values: Array
    # What the whole comparison found, as a page shows it.
    _report: Mapping[str, Any] | None = None

    @property
    def differences(self) -> Array:
        """For each pair, b's value minus a's."""
        return np.asarray(self.values[:, 1] - self.values[:, 0])

    @classmethod
    def none(cls) -> Pairs:
        """An empty sequence of pairs."""
        return cls(Recording.join([]), Recording.join([]), np.zeros((0, 2)))

    def __len__(self) -> int:
        return len(self.values)

    @overload
    def __getitem__(self, index: int) -> tuple[Episode, Episode]: ...

    @overload
    def __getitem__(self, index: slice | Sequence[int] | Array) -> Pairs: ...

    def __getitem__(
        self, index: int | slice | Sequence[int] | Array
    ) -> tuple[Episode, Episode] | Pairs:
        if isinstance(index, int | np.integer):
            return self.a[int(index)], self.b[int(index)]
        return Pairs(self.a[index], self.b[index], self.values[index], self._report)

    def __repr__(self) -> str:
        return f"Pairs({len(self)})"
