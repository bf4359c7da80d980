"""Follows the last value that some keys have had in each episode."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from recordkit._base.dtypes import Key
from recordkit.tape.batch import Batch


class LatestValues:
    """The last value that some keys have had in each episode.

    It follows the keys that ``is_followed`` accepts and that hold one number for each sub-env.
    """

    def __init__(self, is_followed: Callable[[Key], bool]) -> None:
        self._is_followed = is_followed
        # The value in each lane's latest episode.
        self._carried: dict[Key, Any] = {}

    def of_episodes(self, batch: Batch) -> dict[Key, Any]:
        """For each key, an array over the batch's episodes, masked for those that never had it."""
        steps, found = batch.steps, {}
        numbers = {
            key: value.reshape(batch.active.shape)
            for key, value in steps.values.items()
            if self._is_followed(key) and value.size == batch.active.size
            if value.dtype.kind in "biuf"
        }
        for key in self._carried | numbers:
            values = found[key] = np.ma.array(np.zeros(len(batch.episodes.id)), mask=True)
            if key in self._carried:
                values[: len(self._carried[key])] = self._carried[key]
            if key in numbers:
                has = batch.active & steps.present.get(key, True)
                values[batch.episode[has]] = numbers[key][has]  # The last of an episode wins.
        if found:
            latest = batch.latest_episodes()
            self._carried = {key: values[latest] for key, values in found.items()}
        return found
