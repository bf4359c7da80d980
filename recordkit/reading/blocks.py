"""Many episodes' steps at once, end to end."""

from __future__ import annotations

import enum
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array, Key, key_name, key_names
from recordkit.errors import InputError
from recordkit.reading.header import find_key
from recordkit.store.format import KeyInfo
from recordkit.store.index import Places, StepIndex
from recordkit.store.shard import Shard
from recordkit.store.steps import masked

_BLOCK_BYTES = 16 << 20
BLOCK_STEPS = 1 << 16
Schema = Mapping[Key, KeyInfo]


def joined_schema(shards: Collection[Shard]) -> dict[Key, KeyInfo]:
    """Each key of any shard, with a dtype that holds its values in all."""
    found: dict[Key, KeyInfo] = {}
    for shard in shards:
        for key, info in shard.schema.items():
            first = found.setdefault(key, info)
            if info.is_lossy and not first.is_lossy:
                first = found[key] = KeyInfo(first.shape, first.dtype, info.encoding)
            if info.dtype != first.dtype and {info.dtype.kind, first.dtype.kind} <= set("biuf"):
                dtype = np.result_type(first.dtype, info.dtype)
                found[key] = KeyInfo(first.shape, dtype, first.encoding)
    return found


def block_steps(schema: Schema, keys: Collection[Key]) -> int:
    """How many steps of these keys to hold in memory at once."""
    step_bytes = sum(math.prod(schema[key].shape) * schema[key].dtype.itemsize for key in keys)
    return min(max(_BLOCK_BYTES // (step_bytes + 1), 1), BLOCK_STEPS)


class Block:
    """Steps of any number of episodes. ``block[key]`` is a copy, masked where a step lacks it.

    ``episode`` has the position of each step's episode in the ``Recording`` that gave the block.
    """

    def __init__(self, index: StepIndex, schema: Schema, positions: range | Array) -> None:
        self.episode, self._parts = index.locate(positions)
        self._schema, self._positions = schema, positions

    def __len__(self) -> int:
        return len(self.episode)

    @property
    def steps(self) -> Array:
        """The number of each step within its episode, from 0."""
        numbers = np.zeros(len(self), np.int64)
        for steps, at in self._parts:
            numbers[at] = steps.numbers
        return numbers

    def present(self, key: Any) -> Array:
        """Whether each step has the key."""
        found, key = np.zeros(len(self), bool), find_key(key, self._schema)
        for steps, at in self._parts:
            found[at] = steps.present(key)
        return found

    def __getitem__(self, key: Any) -> Array:
        if key not in self._schema:
            key = known_key(key, self._schema)
        info = self._schema[key]
        if len(self._parts) == 1 and self._parts[0][0].shard.schema.get(key) is info:
            return self._parts[0][0].read(key)
        parts = [(steps, at) for steps, at in self._parts if key in steps.shard.schema]
        values, is_whole = (
            np.zeros((len(self), *info.shape), info.dtype),
            len(parts) == len(self._parts),
        )
        for steps, at in parts:
            own = steps.read(key)
            if own.shape[1:] != info.shape or not own.dtype <= info.dtype:
                raise InputError(
                    f"{key_name(key)!r} differs in shape or dtype between the episodes. Choose "
                    "episodes of one kind, or leave it out with keys."
                )
            values[at], is_whole = own, is_whole and type(own) is np.ndarray
        return values if is_whole else masked(values, self.present(key))


def known_key(key: Any, schema: Schema) -> Key:
    if (found := find_key(key, schema)) not in schema:
        present = ", ".join(key_names(schema).values())
        raise KeyError(f"These episodes have no {key_name(found)!r}. Their keys are: {present}.")
    return found


class Coverage(enum.Enum):
    """Which of some episodes' steps have a key."""

    NONE = enum.auto()
    SOME = enum.auto()
    ALL_BUT_TERMINAL = enum.auto()
    ALL = enum.auto()


def coverage(index: StepIndex, keys: Collection[Key]) -> dict[Key, Coverage]:
    """The steps are looked at only where a shard's layouts leave a doubt."""
    # For each key, the steps that have it, and the terminal steps that lack it.
    tallies = {key: np.zeros(2, np.int64) for key in keys}
    stored = np.diff(index.edges)
    for shard, positions, rows in index.places.by_shard():
        is_thinned = (stored[positions] != shard.outcomes["length"][rows]).any()
        doubtful = [key for key in keys if not _is_surely_whole(shard, key, is_thinned)]
        for key in set(keys) - set(doubtful):
            tallies[key][0] += stored[positions].sum()
        for key, tally in _tallies(shard, rows, doubtful):
            tallies[key] += tally
    found = {}
    for key, (present, terminal) in tallies.items():
        if present + terminal == len(index):
            found[key] = Coverage.ALL_BUT_TERMINAL if terminal else Coverage.ALL
        else:
            found[key] = Coverage.SOME if present + terminal else Coverage.NONE
    return found


def _is_surely_whole(shard: Shard, key: Key, is_thinned: bool) -> bool:
    own, first, output = (each and shard.always_has(each) for each in shard.sources(key))
    return bool(own or (first and output and not is_thinned))


def _tallies(shard: Shard, rows: Array, keys: list[Key]) -> Iterator[tuple[Key, list[int]]]:
    if keys := [key for key in keys if key in shard.schema]:
        index = StepIndex(Places.within(shard, rows))
        for positions in index.slices(BLOCK_STEPS):
            [(steps, _)] = index.locate(positions)[1]
            for key in keys:
                yield key, [steps.present(key).sum(), steps.lacks_terminal(key).sum()]
