"""Decides when a shard has grown enough.

New episodes then begin in a new shard, and the running ones end in the old. While both are open, a
batch's rows are padded in each, so that overlap must be a small part of a shard's life. An episode
that the old shard cannot wait for goes on in the new one, and readers join its pieces.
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
# A shard takes new episodes for this many times as long as the last overlap was.
_OVERLAPS = 8
# But it stops at this share of its stretched limits, which leaves the rest for its episodes to end.
_LATEST_RETIREMENT = 0.4


class Rollover:
    """The rule for when a shard takes no new episodes, and when it must be closed."""

    def __init__(self, budget: Budget | None) -> None:
        self._budget = budget
        # The fullness at which the latest shard retired, and how much it grew from then on.
        self._retired_at = self._last_overlap = 0.0

    def _fullness(self, shard: OpenShard, stretch: int = 1, stretch_in_budget: int = 1) -> float:
        """Return the shard's size or age as a share of its limit, whichever share is larger."""
        most_bytes: float = SHARD_BYTES * stretch
        if (budget := self._budget) is not None:
            share = budget.max_bytes / (_SHARDS_IN_BUDGET * budget.room.writers)
            most_bytes = min(most_bytes, share * stretch_in_budget)
        age = time.monotonic() - shard.opened
        return max(shard.writer.nbytes / most_bytes, age / (SHARD_SECONDS * stretch))

    def _stretched_fullness(self, shard: OpenShard) -> float:
        return self._fullness(shard, _STRETCH, _STRETCH_IN_BUDGET)

    def retires(self, shard: OpenShard) -> bool:
        """Whether the shard is to take no new episodes from now on."""
        fullness = self._fullness(shard)
        if fullness < 1:
            return False
        is_overlap_rare = fullness >= _OVERLAPS * self._last_overlap
        is_last_chance = self._stretched_fullness(shard) >= _LATEST_RETIREMENT
        if not (is_overlap_rare or is_last_chance):
            return False
        self._retired_at = fullness
        return True

    def on_closed(self, shard: OpenShard) -> None:
        self._last_overlap = self._fullness(shard) - self._retired_at

    def is_overdue(self, shard: OpenShard) -> bool:
        """Whether a retired shard cannot wait for its running episodes any longer."""
        return self._stretched_fullness(shard) >= 1
