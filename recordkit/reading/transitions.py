"""Any steps of some episodes as one tensordict, in which every row has the same keys."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from recordkit._base.dtypes import TRAJECTORY, Array, Key, blanked, key_name, key_names
from recordkit.errors import FormatError, InputError
from recordkit.reading.blocks import (
    BLOCK_STEPS,
    Block,
    Coverage,
    block_steps,
    coverage,
    require_one_form,
)
from recordkit.reading.declared import declared_dtypes, rounded
from recordkit.reading.header import find_group
from recordkit.reading.refreshing import followed
from recordkit.reading.tensordicts import mask_key, nest, to_torch
from recordkit.store.index import StepIndex

if TYPE_CHECKING:
    from tensordict import TensorDictBase

    from recordkit.reading.recording import Recording


def checked_positions(index: Any, count: int) -> Array:
    """An index or a mask of any kind, as positions from 0."""
    positions = index.cpu().numpy() if isinstance(index, torch.Tensor) else np.asarray(index)
    if positions.dtype == bool and positions.shape == (count,):
        return positions.nonzero()[0]
    if not positions.size:
        return positions.astype(np.int64)
    low = positions.min()
    if positions.dtype.kind not in "iu" or low < -count or positions.max() >= count:
        raise IndexError(f"An index must be a whole number that is in range for {count:,} items.")
    return positions.astype(np.int64, copy=False) if low >= 0 else positions % np.int64(count)


class Transitions:
    """The steps of some episodes, for reading as tensordicts whose rows all have the same keys.

    A value that is missing is blanked, and each of the ``marked`` keys gets a mask.

    ``wanted`` has keys or groups, or is None for all. ``keys`` has those of them that any step has.
    A view that ``is_lazy`` reads as little as it can when it is opened.
    """

    def __init__(
        self, episodes: Recording, wanted: Sequence[Any] | None, is_lazy: bool = False
    ) -> None:
        self.index, self.schema = episodes._steps, episodes.schema
        if not len(self.index):
            raise InputError(f"There are no episodes with steps in {episodes.path}.")
        self.trajectory_key: Key = TRAJECTORY
        self.first_trajectory = 0
        self.coverage = coverage(self.index, self._named(wanted))
        self.keys = [key for key, has in self.coverage.items() if has != Coverage.NONE]
        shards = [shard for shard, _, _ in self.index.places.by_shard()]
        require_one_form(self.index.places, self.schema, self.keys)
        self._dtypes = declared_dtypes(shards, lambda: self.index, self.schema, self.keys, is_lazy)
        self._groups = {key: group for shard in shards for key, group in shard.groups.items()}
        # These keep their masks in a selection that happens to lack no terminal observation.
        doubted = [shard for shard in shards if shard.header.get("may_lack_terminal")]
        self.marked = [
            key
            for key in self.keys
            if self.coverage[key] != Coverage.ALL or any(s.is_observed_output(key) for s in doubted)
        ]

    def _named(self, wanted: Sequence[Any] | None) -> list[Key]:
        if wanted is None:
            return list(self.schema)
        found: list[Key] = []
        is_one = isinstance(wanted, str) or (isinstance(wanted, tuple) and wanted in self.schema)
        given: Any
        for given in [wanted] if is_one else wanted:
            start = given if given in self.schema else find_group(given, self.schema)
            keys = [key for key in self.schema if key[: len(start)] == start]
            if not keys and start != TRAJECTORY:
                present = ", ".join(key_names(self.schema).values())
                raise InputError(f"There is no key {key_name(start)!r}. The keys are: {present}.")
            found += keys
        return list(dict.fromkeys(found))

    def leave_out(self, keys: Sequence[Key]) -> str:
        """Drop these keys, and return their names for a message."""
        self.keys = [key for key in self.keys if key not in keys]
        self.marked = [key for key in self.marked if key not in keys]
        return ", ".join(map(key_name, keys))

    @property
    def partial_keys(self) -> list[Key]:
        """Those that some steps lack, a terminal observation aside."""
        return [key for key in self.keys if self.coverage[key] == Coverage.SOME]

    @property
    def absent_keys(self) -> list[Key]:
        """Those that only other episodes of the recording have."""
        return [key for key, has in self.coverage.items() if has == Coverage.NONE]

    @property
    def text_keys(self) -> list[Key]:
        return [key for key in self.keys if self.schema[key].encoding == "json"]

    @functools.cached_property
    def _mask_group(self) -> Key:
        return mask_key((), self.schema)

    def mask_of(self, key: Key) -> Key:
        return (*self._mask_group, *key)

    def block(self, positions: range | Array) -> Block:
        return Block(self.index, self.schema, positions)

    def leaves(self, block: Block, only: Key = ()) -> dict[Key, Array]:
        """The steps' arrays by key: all, or those of the key or group ``only``."""
        try:
            return self._leaves(block, only)
        except FormatError:
            if not self._follow():
                raise
        return self._leaves(self.block(block._positions), only)

    def _follow(self) -> bool:
        """Whether any of the episodes, spared by a budget, has had to be found in another shard."""
        old, new = self.index.places, followed(self.index.places)
        self.index = self.index if new is old else StepIndex(new)
        return new is not old

    def __getstate__(self) -> dict[str, Any]:
        self._follow()
        return vars(self)

    def _leaves(self, block: Block, only: Key) -> dict[Key, Array]:
        found = {}
        for key in self.keys:
            if key[: len(only)] == only:
                values = block[key]
                if key in self._dtypes:
                    values = rounded(key, values, self._dtypes[key])
                found[key] = values if type(values) is np.ndarray else blanked(values)
        for key in self.marked:
            if self.mask_of(key)[: len(only)] == only:
                found[self.mask_of(key)] = block.present(key)
        if self.trajectory_key[: len(only)] == only:
            found[self.trajectory_key] = block.episode + self.first_trajectory
        return found

    def tensordict(self, positions: range | Array) -> TensorDictBase:
        return nest(self.leaves(self.block(positions)), (len(positions),), self._groups)

    def value(self, block: Block, key: Key) -> Any:
        """One key or group of the tensordict, or None if there is none."""
        leaves = self.leaves(block, key)
        if key in leaves and leaves[key].dtype != object:
            return to_torch(leaves[key])
        return nest(leaves, (len(block),), self._groups).get(key) if leaves else None

    def column(self, key: Key) -> Any:
        """The same for all the steps."""
        if key == self.trajectory_key:
            ids = np.arange(len(self.index.places)) + self.first_trajectory
            return torch.from_numpy(ids.repeat(np.diff(self.index.edges)))
        values = [self.value(self.block(each), key) for each in self.index.slices(BLOCK_STEPS)]
        return None if values[0] is None else torch.cat(values)

    def pieces(self, most_steps: int | None = None) -> Iterator[tuple[range, Any]]:
        """All the steps, in tensordicts that are small enough to hold in memory."""
        size = min(block_steps(self.index, self.schema, self.keys), most_steps or len(self.index))
        return ((positions, self.tensordict(positions)) for positions in self.index.slices(size))
