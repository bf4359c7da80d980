"""Decides when a shard has grown enough.

New episodes then begin in a new shard, and the running ones end in the old, so none is split.
While both are open, a batch's rows are padded in each, which is why that must be rare.
"""

from __future__ import annotations

import time

from recordkit.sinks.budget import Budget
from recordkit.sinks.episodes.shards import OpenShard

SHARD_BYTES = 4 << 30
SHARD_SECONDS = 3600.0
_SHARDS_IN_BUDGET = 16
# How many times over its limits a shard may grow for the sake of a running episode.
_STRETCH, _STRETCH_IN_BUDGET = 48, 5
# A shard lasts this many times as long as the last one's running episodes took to end.
_OVERLAPS = 8


class Rollover:
    """The rule for when a shard takes no new episodes, and when it must be closed."""

    def __init__(self, budget: Budget | None) -> None:
        self._budget = budget
        self._overlap = self._retired_at = 0.0

    def _fullness(self, shard: OpenShard, stretched: bool = False) -> float:
        """1 at its limits of size and age, or at the furthest that these stretch."""
        stretch = _STRETCH if stretched else 1
        most: float = SHARD_BYTES * stretch
        if (budget := self._budget) is not None:
            share = budget.max_bytes / (_SHARDS_IN_BUDGET * budget.room.writers)
            most = min(most, share * (_STRETCH_IN_BUDGET if stretched else 1))
        age = time.monotonic() - shard.opened
        return max(shard.writer.nbytes / most, age / (SHARD_SECONDS * stretch))

    def retires(self, shard: OpenShard) -> bool:
        """Whether it is to take no new episodes from now on."""
        fullness = self._fullness(shard)
        if fullness < 1 or (
            fullness < _OVERLAPS * self._overlap and self._fullness(shard, stretched=True) < 0.4
        ):
            return False
        self._retired_at = fullness
        return True

    def on_closed(self, shard: OpenShard) -> None:
        self._overlap = self._fullness(shard) - self._retired_at

    def is_overdue(self, shard: OpenShard) -> bool:
        """Whether it cannot wait for its running episodes any longer."""
        return self._fullness(shard, stretched=True) >= 1
