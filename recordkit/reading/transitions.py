"""The steps of some episodes for training, as tensordicts in which every row has the same keys."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from recordkit._base.dtypes import FLAGS, TRAJECTORY, Array, Key, key_name, key_names
from recordkit.errors import FormatError, InputError
from recordkit.reading.blocks import BLOCK_STEPS, Block, Schema, block_steps, require_one_form
from recordkit.reading.declared import declared_dtypes, rounded
from recordkit.reading.header import find_group
from recordkit.reading.tensordicts import mask_key, nest, to_torch
from recordkit.reading.trajectories import Trajectories
from recordkit.store.dropped import repeated_after_drops
from recordkit.store.index import StepIndex
from recordkit.store.steps import masked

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


class Batch(Block):
    """Some steps of a ``Transitions``. ``episode`` has the position of each one's trajectory."""

    def __init__(
        self, trajectories: Trajectories, schema: Schema, positions: range | Array
    ) -> None:
        super().__init__(trajectories.index, schema, positions)
        self._trajectories = trajectories
        self._flags: dict[Key, dict[Key, Array]] = {}

    @functools.cached_property
    def _is_last(self) -> Array:
        """Whether each step ends its trajectory."""
        positions = self._positions
        if isinstance(positions, range):
            positions = np.arange(positions.start, positions.stop)
        return np.asarray(self._trajectories.index.edges[1:].take(self.episode) == positions + 1)

    def flags(self, group: Key, shape: tuple[int, ...]) -> dict[Key, Array]:
        """A group's three done flags. A trajectory's last step is done, if only by truncation.

        A flag that is not stored follows from the others, and from how the episode ended.
        """
        if group not in self._flags:
            keys, column = [(*group, name) for name in FLAGS], (-1, *[1] * len(shape))
            done, terminated, truncated = (self._stored_flag(key, shape) for key in keys)
            is_last = self._is_last.reshape(column)
            truncated = np.ma.filled(truncated, False)
            if type(done) is not np.ndarray:
                implied = np.ma.filled(terminated, False) | truncated
                done = np.where(np.ma.getmaskarray(done), implied, done)
            done = done | is_last
            if type(terminated) is not np.ndarray:
                ends_so = self._trajectories.is_terminated.take(self.episode).reshape(column)
                implied = done & ~truncated & (ends_so | ~is_last)
                terminated = np.where(np.ma.getmaskarray(terminated), implied, terminated)
            flags = done, terminated, truncated | (done & ~terminated)
            self._flags[group] = dict(zip(keys, flags, strict=True))
        return self._flags[group]

    def _stored_flag(self, key: Key, shape: tuple[int, ...]) -> Array:
        """Masked where a step lacks it."""
        if key not in self._schema:
            return masked(np.zeros((len(self), *shape), bool), np.zeros(len(self), bool))
        values = self[key].astype(bool, copy=False)
        if values.shape[1:] != shape:
            raise InputError(
                f"{key_name(key)!r} has shape {list(values.shape[1:])}, and the done flag beside "
                f"it {list(shape)}. Record them in one shape, or leave them out with keys=."
            )
        return values


class Transitions:
    """The steps of some episodes as a learner needs them, in rows that all have the same keys.

    The rows are those of ``trajectories``, each of which ends done. A value that is missing is
    zeros, and each of the ``marked`` keys gets a mask.

    ``wanted`` has keys or groups, or is None for all. ``keys`` has those of them that any step has,
    but for the done flags. ``flag_shapes`` has each group that gets those. A view that ``is_lazy``
    reads as little as it can when it is opened.
    """

    def __init__(
        self, episodes: Recording, wanted: Sequence[Any] | None, is_lazy: bool = False
    ) -> None:
        self.schema = episodes.schema
        if not len(stored := episodes._steps):
            raise InputError(f"There are no episodes with steps in {episodes.path}.")
        named = self._named(wanted)
        self.trajectories = found = Trajectories(stored, named)
        self.trajectory_key: Key = TRAJECTORY
        self.ids = found.ids
        self.flag_shapes = self._flag_shapes(named, wanted is None)
        flags = {(*group, name) for group in self.flag_shapes for name in FLAGS}
        self.keys = [
            key
            for key in named
            if key not in flags
            and (found.lacking[key] < len(self.index) or found.lacking_terminal[key])
        ]
        self.absent_keys = [key for key in named if key not in flags and key not in self.keys]
        shards = [shard for shard, _, _ in self.index.places.by_shard()]
        require_one_form(self.index.places, self.schema, [*self.keys, *flags & self.schema.keys()])
        self._dtypes = declared_dtypes(shards, lambda: self.index, self.schema, self.keys, is_lazy)
        self._groups = {key: group for shard in shards for key, group in shard.groups.items()}
        # These keep their masks in a selection that happens to lack no terminal observation.
        doubted = [shard for shard in shards if shard.header.get("may_lack_terminal")]
        self.marked = [
            key
            for key in self.keys
            if found.lacking[key] or any(shard.is_observed_output(key) for shard in doubted)
        ]

    @property
    def index(self) -> StepIndex:
        return self.trajectories.index

    def _flag_shapes(self, named: list[Key], wants_all: bool) -> dict[Key, tuple[int, ...]]:
        """One flag brings the other two, since TorchRL takes ``done`` alone for a termination.

        A next observation brings them as well, since nothing else says when it has no value.
        """
        shapes: dict[Key, tuple[int, ...]] = {}
        bootstraps = wants_all or any(key[0] == "next" for key in self.trajectories.observations)
        for key in [*named, *(key for key in self.schema if bootstraps and key[:-1] == ("next",))]:
            is_flag = key[0] == "next" and key[-1] in FLAGS and "info" not in key
            if is_flag and (len(key) == 2 or self.schema[key].dtype == bool):
                shapes.setdefault(key[:-1], self.schema[key].shape)
        return {("next",): (1,)} | shapes if bootstraps else shapes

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
    def text_keys(self) -> list[Key]:
        return [key for key in self.keys if self.schema[key].encoding == "json"]

    @functools.cached_property
    def _mask_group(self) -> Key:
        return mask_key((), self.schema)

    def mask_of(self, key: Key) -> Key:
        return (*self._mask_group, *key)

    def batch(self, positions: range | Array) -> Batch:
        return Batch(self.trajectories, self.schema, positions)

    def leaves(self, batch: Batch, only: Key = ()) -> dict[Key, Array]:
        """The steps' arrays by key: all, or those of the key or group ``only``."""
        while True:
            try:
                return self._leaves(batch, only)
            except FormatError:
                self._follow()
                if batch._index is self.index:
                    raise
                batch = self.batch(batch._positions)

    @repeated_after_drops
    def _follow(self) -> None:
        self.trajectories.follow()

    def __getstate__(self) -> dict[str, Any]:
        self.trajectories.follow()
        return vars(self)

    def _leaves(self, batch: Batch, only: Key) -> dict[Key, Array]:
        found, depth = {}, len(only)
        for key in self.keys:
            if key[:depth] == only:
                values = batch[key]
                if type(values) is not np.ndarray:
                    values = np.ma.getdata(values)  # The reader leaves zeros under the mask.
                if key in self._dtypes:
                    values = rounded(key, values, self._dtypes[key])
                found[key] = values
        for group, shape in self.flag_shapes.items():
            for key in ((*group, name) for name in FLAGS):
                if key[:depth] == only:
                    found[key] = batch.flags(group, shape)[key].copy()
        for key in self.marked:
            if self.mask_of(key)[:depth] == only:
                found[self.mask_of(key)] = batch.present(key)
        if self.trajectory_key[:depth] == only:
            found[self.trajectory_key] = self.ids.take(batch.episode)
        return found

    def tensordict(self, batch: Batch) -> TensorDictBase:
        return nest(self.leaves(batch), (len(batch),), self._groups)

    def value(self, batch: Batch, key: Key) -> Any:
        """One key or group of the tensordict, or None if there is none."""
        leaves = self.leaves(batch, key)
        if key in leaves and leaves[key].dtype != object:
            return to_torch(leaves[key])
        return nest(leaves, (len(batch),), self._groups).get(key) if leaves else None

    def column(self, key: Key) -> Any:
        """The same for all the steps."""
        if key == self.trajectory_key:
            return torch.from_numpy(self.ids.repeat(np.diff(self.index.edges)))
        values = [self.value(self.batch(each), key) for each in self.index.slices(BLOCK_STEPS)]
        return None if values[0] is None else torch.cat(values)

    def pieces(self, most_steps: int | None = None) -> Iterator[tuple[range, Any]]:
        """All the steps, in tensordicts that are small enough to hold in memory."""
        size = min(block_steps(self.index, self.schema, self.keys), most_steps or len(self.index))
        for positions in self.index.slices(size):
            yield positions, self.tensordict(self.batch(positions))
