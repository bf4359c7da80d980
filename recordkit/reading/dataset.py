"""A recording as a torch dataset of sequences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from recordkit._base.dtypes import Array, key_name
from recordkit.errors import InputError, warn, whole_number
from recordkit.reading.tensordicts import to_torch
from recordkit.reading.transitions import Transitions, checked_positions

# TorchRL's losses pass over the rows where this is false.
PADDING_MASK = ("collector", "mask")
# Before 0.14.1 they read no mask, but those for replay buffers weigh each row by this.
_WEIGHT = ("priority_weight",)


class Sequences(Dataset[dict[str, Any]]):
    """A torch dataset of sequences of ``length`` consecutive steps, each within one trajectory.

    With ``pad``, a sequence may reach past its trajectory's end. It then repeats the last step with
    no reward, so that every row is a valid input for a network. ``PADDING_MASK`` is false there.

    It pickles as the places of its episodes, so each worker maps the files for itself.
    """

    def __init__(self, steps: Transitions, length: int, stride: int, pad: bool) -> None:
        self._steps, self._pad = steps, pad
        self._length, self._stride = whole_number("length", length), whole_number("stride", stride)
        if texts := ", ".join(map(key_name, steps.drop_text_keys())):
            warn(f"Left out of the dataset, which holds numbers only: {texts}.")
        sizes = np.diff(steps.index.edges)
        if pad:  # Enough sequences to cover the last step. None of them begins in the padding.
            counts = 1 + np.clip(-((length - sizes) // stride), 0, (sizes - 1) // stride)
        else:
            counts = np.maximum((sizes - length) // stride + 1, 0)
            self._report_short_episodes(sizes)
        # The number of each trajectory's first sequence, and then the number of sequences.
        self._edges = np.append(0, counts.cumsum())

    def _report_short_episodes(self, sizes: Array) -> None:
        """Warn of episodes that give no sequence. They are often failures, so that is a bias."""
        episodes, length = self._steps.trajectories.episode, self._length
        advice = "pad=True keeps them, with the padding masked."
        if length > sizes.max():
            raise InputError(
                f"length={length}, but the longest episode has {sizes.max():,} consecutive stored "
                f"steps, and shorter ones are left out. {advice}"
            )
        count = len(np.unique(episodes))
        if short := count - len(np.unique(episodes[sizes >= length])):
            warn(
                f"{short:,} of {count:,} episodes have fewer than {length:,} consecutive stored "
                f"steps, and are left out of the dataset. {advice}"
            )

    def __len__(self) -> int:
        return int(self._edges[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Read several sequences at once. A ``DataLoader`` calls this for each batch."""
        numbers = checked_positions(indices, len(self))
        steps, owners = self._steps, self._edges.searchsorted(numbers, "right") - 1
        firsts = steps.index.edges[owners] + (numbers - self._edges[owners]) * self._stride
        positions = firsts[:, None] + np.arange(self._length)
        lasts = steps.index.edges[owners + 1, None] - 1
        leaves = steps.leaves(steps.batch(np.minimum(positions, lasts).reshape(-1)))
        if self._pad:
            leaves[PADDING_MASK] = is_real = (positions <= lasts).reshape(-1)
            for key in steps.trajectories.rewards & leaves.keys():
                leaves[key][~is_real] = 0
            # With a reward for each agent, those losses would refuse a weight for each step.
            if np.size(leaves.get(("next", "reward"), ())) == len(is_real):
                leaves.setdefault(_WEIGHT, np.ones(len(is_real), np.float32))[~is_real] = 0
        items: list[dict[str, Any]] = [{} for _ in numbers]
        for key, values in leaves.items():
            sequences = to_torch(values.reshape(*positions.shape, *values.shape[1:]))
            for group, sequence in zip(items, sequences.unbind(), strict=True):
                for name in key[:-1]:
                    group = group.setdefault(name, {})
                group[key[-1]] = sequence
        return items
