"""Reads the steps of many episodes at once, as arrays in which the episodes lie end to end."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array, Key, KeySpelling, key_name, key_names
from recordkit.errors import InputError
from recordkit.reading.meanings import find_key
from recordkit.store.dropped import DroppedError, repeated_after_drops
from recordkit.store.format import KeyInfo
from recordkit.store.forms import common_info
from recordkit.store.index import Places, StepIndex
from recordkit.store.steps import Steps, exact_info, masked

_BLOCK_BYTES = 16 << 20
BLOCK_STEPS = 1 << 16
Schema = Mapping[Key, KeyInfo]


def joined_schema(places: Places) -> dict[Key, KeyInfo]:
    """For each key of the episodes' shards, describe an array that can hold all its values.

    Steps are read only for a key whose dtype or shape changes.
    """
    shards = [places.shards[number] for number in np.unique(places.shard).tolist()]
    forms: dict[Key, dict[KeyInfo, None]] = {}
    for shard in shards:
        for key, info in shard.schema.items():
            forms.setdefault(key, {})[info] = None
    changing = {key for shard in shards for key in shard.changing_keys}
    schema = {}
    for key, declared in forms.items():
        stored = _stored_forms(places, key) if key in changing else list(declared)
        schema[key] = exact_info(key, stored or list(declared), _steps_of(places))
    return schema


def _steps_of(places: Places) -> Iterator[Steps]:
    """Yield all the episodes' steps, a block of one shard at a time."""
    for shard, _, rows in places.by_shard():
        index = StepIndex(Places.within(shard, rows))
        for positions in index.slices(BLOCK_STEPS):
            [(steps, _)] = index.locate(positions)[1]
            yield steps


def _stored_forms(places: Places, key: Key) -> list[KeyInfo]:
    """List the dtypes and shapes of a key's values, stopping once no array can hold them all."""
    forms: dict[KeyInfo, None] = {}
    for steps in _steps_of(places):
        forms |= dict.fromkeys(form for form, _ in steps.forms(key))
        if forms and common_info(list(forms)).varies:
            break
    return list(forms)


def varying_error(places: Places, *keys: Key) -> InputError:
    """The error for keys whose values must share a dtype and shape, but do not."""
    forms = [form for key in keys for form in _stored_forms(places, key)]
    aspect, kinds = "shape", {str(list(form.shape)) for form in forms if not form.dtype.hasobject}
    if len(kinds) < 2:
        aspect, kinds = "dtype", {form.dtype.name for form in forms}
    listed = " and ".join(sorted(kinds)[:3]) + (" and more" if len(kinds) > 3 else "")
    return InputError(
        f"{key_name(keys[0])!r} differs in {aspect}: {listed}, at different steps, and no one "
        "array holds them all. Leave it out with keys=, or choose episodes of one kind."
    )


def require_one_form(places: Places, schema: Schema, keys: Collection[Key]) -> None:
    for key in keys:
        if schema[key].varies:
            raise varying_error(places, key)


def block_steps(places: Places, schema: Schema, keys: Collection[Key]) -> int:
    """How many steps of these keys to hold in memory at once."""
    step_bytes = sum(
        max(shard.step_bytes(key) for shard in places.shards)
        if schema[key].varies
        else math.prod(schema[key].shape) * schema[key].dtype.itemsize
        for key in keys
    )
    return min(max(_BLOCK_BYTES // (step_bytes + 1), 1), BLOCK_STEPS)


def _following_moves(read: Callable[..., Array]) -> Callable[..., Array]:
    """Decorate a block's read, to repeat it if ``prune`` or a budget has moved its episodes."""

    @functools.wraps(read)
    def following(block: Block, *args: object, **kwargs: object) -> Array:
        try:
            return read(block, *args, **kwargs)
        except DroppedError:
            block._parts = block._index_now().locate(block._positions)[1]
            raise

    return repeated_after_drops(following)


class Block:
    """A batch of steps, from any number of episodes, as ``Recording.blocks`` yields it.

    ``block[key]`` is a new array with a row for each step, masked where a step lacks the key.
    ``block.episode`` has the position of each step's episode in the ``Recording``.
    """

    def __init__(
        self,
        index: StepIndex,
        schema: Schema,
        positions: range | Array,
        index_now: Callable[[], StepIndex],
    ) -> None:
        self.episode, self._parts = index.locate(positions)
        self._schema, self._positions, self._index_now = schema, positions, index_now

    def __len__(self) -> int:
        return len(self.episode)

    @property
    @_following_moves
    def steps(self) -> Array:
        """The number of each step within its episode, from 0."""
        numbers = np.zeros(len(self), np.int64)
        for steps, at in self._parts:
            numbers[at] = steps.numbers
        return numbers

    @_following_moves
    def present(self, key: KeySpelling) -> Array:
        """A bool for each step, which says whether the step has a value for ``key``."""
        is_present, key = np.zeros(len(self), bool), find_key(key, self._schema)
        for steps, at in self._parts:
            is_present[at] = steps.present(key)
        return is_present

    @_following_moves
    def __getitem__(self, key: Any) -> Array:
        if key not in self._schema:
            key = known_key(key, self._schema)
        info = self._schema[key]
        if len(self._parts) == 1 and key in self._parts[0][0].shard.schema:
            return self._parts[0][0].read(key, info)
        parts = [(steps, at) for steps, at in self._parts if key in steps.shard.schema]
        values = np.zeros((len(self), *info.shape), info.dtype)
        is_complete = len(parts) == len(self._parts)
        for steps, at in parts:
            values[at] = shard_values = steps.read(key, info)
            is_complete &= type(shard_values) is np.ndarray  # It is not a masked array.
        return values if is_complete else masked(values, self.present(key))


def known_key(key: KeySpelling, schema: Schema) -> Key:
    """Return the key of ``schema`` that ``key`` spells, or raise a KeyError that lists them."""
    if (exact := find_key(key, schema)) not in schema:
        present = ", ".join(key_names(schema).values())
        raise KeyError(f"These episodes have no {key_name(exact)!r}. Their keys are: {present}.")
    return exact
