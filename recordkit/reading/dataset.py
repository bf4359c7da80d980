"""A recording as a torch dataset of sequences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from recordkit.errors import InputError, warn, whole_number
from recordkit.reading.tensordicts import to_torch
from recordkit.reading.transitions import Transitions, checked_positions


class Sequences(Dataset[dict[str, Any]]):
    """A torch dataset of sequences of ``length`` steps, each within one episode.

    It pickles as the places of its episodes, so each worker maps the files for itself.
    """

    def __init__(self, steps: Transitions, length: int, stride: int) -> None:
        self._steps = steps
        self._length, self._stride = whole_number("length", length), whole_number("stride", stride)
        if texts := steps.leave_out(steps.text_keys):
            warn(f"Left out of the dataset, which holds numbers only: {texts}.")
        stored = np.diff(steps.index.edges)
        if length > stored.max():
            raise InputError(
                f"length={length}, but the longest episode has {stored.max()} stored steps."
            )
        # The number of each episode's first sequence, and then the number of sequences.
        self._edges = np.append(0, np.maximum((stored - length) // stride + 1, 0).cumsum())

    def __len__(self) -> int:
        return int(self._edges[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """A ``DataLoader`` asks for a whole batch through this."""
        numbers = checked_positions(indices, len(self))
        episodes = self._edges.searchsorted(numbers, "right") - 1
        firsts = (
            self._steps.index.edges[episodes] + (numbers - self._edges[episodes]) * self._stride
        )
        positions = firsts[:, None] + np.arange(self._length)
        items: list[dict[str, Any]] = [{} for _ in numbers]
        block = self._steps.block(positions.reshape(-1))
        for key, values in self._steps.leaves(block).items():
            sequences = to_torch(values.reshape(*positions.shape, *values.shape[1:]))
            for group, sequence in zip(items, sequences.unbind(), strict=True):
                for name in key[:-1]:
                    group = group.setdefault(name, {})
                group[key[-1]] = sequence
        return items
