"""Small tensor operations that never wait for a device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from recordkit._util.dtypes import Array
from recordkit.errors import InputError, whole_number


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_tensor(value: Any) -> torch.Tensor:
    """Wrap an array without copying where torch can: not with negative strides, or read-only."""
    if isinstance(value, torch.Tensor):
        return value
    array = np.asarray(value)
    if not array.flags.writeable or any(stride < 0 for stride in array.strides):
        array = array.copy()
    return torch.from_numpy(array)


def on_host(tensor: torch.Tensor) -> Array | None:
    """The tensor's values if they can be read without waiting, else ``None``."""
    return tensor.detach().numpy() if tensor.is_cpu else None


def checked_envs(envs: Any) -> tuple[int, ...] | None:
    if envs is None:
        return None
    listed = envs.tolist() if hasattr(envs, "tolist") else envs
    listed = listed if isinstance(listed, Sequence) else [listed]
    picked = tuple(whole_number("Each index in envs", index, least=0) for index in listed)
    if not picked or len(set(picked)) < len(picked):
        raise InputError(f"envs must list one or more different sub-envs, got {envs!r}.")
    return picked


class Lanes:
    """The sub-envs that a recorder follows, out of a batch."""

    def __init__(self, batch: tuple[int, ...], envs: tuple[int, ...] | None) -> None:
        self.batch = batch
        self.total = int(np.prod(batch))
        if envs is not None and max(envs) >= self.total:
            raise InputError(
                f"envs={list(envs)} is out of range: the env has {self.total} sub-env(s), "
                "numbered from 0."
            )
        self.envs = tuple(range(self.total)) if envs is None else envs
        self.count = len(self.envs)
        self.is_everything = self.envs == tuple(range(self.total))
        self._is_range = self.envs == tuple(range(self.envs[0], self.envs[0] + self.count))
        self._indices: dict[torch.device, torch.Tensor] = {}

    def pick(self, value: torch.Tensor) -> torch.Tensor:
        """``[*batch, ...]`` to ``[count, ...]``, on the value's own device."""
        if len(self.batch) != 1:
            value = value.reshape(self.total, *value.shape[len(self.batch) :])
        return self.pick_flat(value)

    def pick_flat(self, value: torch.Tensor) -> torch.Tensor:
        """``[total, ...]`` to ``[count, ...]``."""
        if self.is_everything:
            return value
        if self._is_range:
            return value[self.envs[0] : self.envs[0] + self.count]
        index = self._indices.get(value.device)
        if index is None:
            index = torch.tensor(self.envs).to(value.device, non_blocking=True)
            self._indices[value.device] = index
        return value.detach()[index]
