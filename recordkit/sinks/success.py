"""Counts the episodes that succeeded: at their last step, and at any."""

from __future__ import annotations

import numpy as np

from recordkit._base.dtypes import SUCCESS_KEYS, Array
from recordkit.tape.batch import Batch

RATES = ("success_rate", "success_once_rate")
_RECENT_EPISODES = 100


class Successes:
    """An env may report a success only when it has one, so a step that reports none has none.

    With a ``window`` of 1, each episode gives the share of the latest ones.
    """

    def __init__(self, window: int) -> None:
        self._is_running_mean = window == 1
        self._is_reported = False
        # Each has a row for each of RATES: over the lanes' latest episodes, and over finished ones.
        self._carried = self._recent = np.zeros((2, 0))

    def rates(self, batch: Batch, finished: Array) -> dict[str, Array]:
        """For the episodes that the batch finishes. Empty until the env has reported anything."""
        steps, active = batch.steps, batch.active
        outcomes = np.zeros((2, len(batch.episodes.id)))
        keys = [
            key
            for key in SUCCESS_KEYS
            if (value := steps.values.get(key)) is not None
            if value.size == active.size and value.dtype.kind in "biuf"
        ]
        self._is_reported |= bool(keys)
        if self._is_reported:
            has = np.zeros(active.shape, bool)
            for key in reversed(keys):
                value = steps.values[key].reshape(active.shape)
                has = np.where(steps.present.get(key, True), (value != 0) & (value == value), has)
            outcomes[:, : self._carried.shape[1]] = self._carried
            outcomes[0, batch.episode[active]] = has[active]  # The last of an episode wins.
            outcomes[1, batch.episode[active & has]] = 1
            self._carried = outcomes[:, batch.latest_episodes()]
        found = outcomes[:, finished]
        if self._is_running_mean:
            recent = np.append(self._recent, found, 1)
            self._recent = recent[:, -_RECENT_EPISODES:]
            if self._is_reported:
                stops = np.arange(recent.shape[1] - len(finished), recent.shape[1]) + 1
                starts = np.maximum(stops - _RECENT_EPISODES, 0)
                sums = np.append(np.zeros((2, 1)), recent.cumsum(1), 1)
                found = (sums[:, stops] - sums[:, starts]) / (stops - starts)
        return dict(zip(RATES, found, strict=True)) if self._is_reported else {}
