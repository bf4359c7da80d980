"""Picks the sub-envs that a recorder follows out of a batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from recordkit._base.arrays import Value, as_tensor
from recordkit._base.values import is_tensor
from recordkit.errors import InputError, whole_number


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
    """The sub-envs that a recorder follows. Each is a lane, numbered in the order of ``envs``."""

    def __init__(self, batch: tuple[int, ...], envs: Sequence[int] | None) -> None:
        self.batch = batch
        self.total = math.prod(batch)
        if envs is not None and max(envs) >= self.total:
            raise InputError(
                f"envs={list(envs)} is out of range: the env has {self.total} sub-env(s), "
                "numbered from 0. The same holds for episode_envs."
            )
        self.envs = tuple(range(self.total) if envs is None else envs)
        self.count = len(self.envs)
        self.is_everything = self.envs == tuple(range(self.total))
        first, stop = self.envs[0], self.envs[0] + self.count
        # Neighbouring sub-envs are picked as a view, which launches nothing on a device.
        self.span = slice(first, stop) if self.envs == tuple(range(first, stop)) else None
        self._indices: dict[Any, Value] = {}

    def pick(self, value: Value) -> Value:
        """``[*batch, ...]`` to ``[count, ...]``, on the value's own device."""
        if len(self.batch) != 1:
            value = value.reshape(self.total, *value.shape[len(self.batch) :])
        return self.pick_flat(value)

    def pick_flat(self, value: Value) -> Value:
        """``[total, ...]`` to ``[count, ...]``."""
        if self.is_everything:
            return value
        if self.span is not None:
            return value[self.span]
        if not is_tensor(value):
            return value[list(self.envs)]
        if value.device not in self._indices:
            self._indices[value.device] = as_tensor(self.envs).to(value.device, non_blocking=True)
        return value.detach()[self._indices[value.device]]
