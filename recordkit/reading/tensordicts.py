"""Episodes as tensordicts."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
)

from recordkit._base.dtypes import Array, Key, blanked, name_of
from recordkit.reading.declared import rounded
from recordkit.reading.meanings import Groups

if TYPE_CHECKING:
    from recordkit.reading.episode import Episode


def to_torch(values: Array) -> torch.Tensor:
    """A tensor that shares an array's memory, even for a dtype such as bfloat16."""
    if values.dtype.isbuiltin == 1 and not values.dtype.metadata:
        return torch.from_numpy(values)
    dtype = getattr(torch, name_of(values.dtype))
    bits = {1: "u1", 2: "i2", 4: "i4"}.get(values.itemsize)
    return torch.from_numpy(values if bits is None else values.view(bits)).view(dtype)


def to_tensordict(
    episode: Episode, index: slice, keys: Iterable[Key] | None = None, marked: Iterable[Key] = ()
) -> TensorDictBase:
    """A slice of an episode's steps as a tensordict, with a mask for each ``marked`` key.

    A missing terminal observation is NaN, or 0 for integers.
    """
    count = len(range(episode.stored_steps)[index])
    uniform, irregular = {}, {}
    for key in episode.schema if keys is None else keys:
        values = episode._read(key, index, writable=True)
        if (dtype := episode._declared_dtypes.get(key)) is not None:
            values = rounded(key, values, dtype)
        if episode.schema[key].varies:
            irregular[key] = (np.ma.getdata(values), episode.present(key)[index])
        elif not isinstance(values, np.ma.MaskedArray):
            uniform[key] = values
        elif episode.lacks_terminal(key):
            uniform[key] = blanked(values)
        else:
            irregular[key] = (values.data, episode.present(key)[index])
    uniform |= {mask_key(key, episode._shard.schema): episode.present(key)[index] for key in marked}
    groups = episode._shard.groups
    if not irregular:
        return nest(uniform, (count,), groups).refine_names("time")
    # Steps with different keys or shapes cannot share one tensor, so they are stacked lazily, as in
    # a rollout.
    steps = []
    for step in range(count):
        of_step = uniform | {
            key: values for key, (values, is_present) in irregular.items() if is_present[step]
        }
        steps.append(nest({key: _at(value, step) for key, value in of_step.items()}, (), groups))
    return LazyStackedTensorDict(*steps, stack_dim=0, stack_dim_name="time")


def _at(values: Array, step: int) -> Array:
    value = values[step]
    return value if isinstance(value, np.ndarray) else values[step, ...]


def mask_key(key: Key, keys: Collection[Key]) -> Key:
    """The key of a key's mask: under "present", or under "_present" if that name is taken."""
    is_taken = any(other[0] == "present" for other in keys)
    return ("_present" if is_taken else "present", *key)


def nest(
    leaves: Mapping[Key, Array], lead: tuple[int, ...], groups: Groups, path: Key = ()
) -> TensorDictBase:
    """Nest arrays whose shapes begin with ``lead`` into a tensordict, by their keys."""
    group = groups.get(path) or groups.get(("next", *path), {})
    batch = (*lead, *group.get("shape", ()))
    children: dict[str, Any] = {}
    for name in dict.fromkeys(key[0] for key in leaves):
        value = leaves.get((name,))
        if value is None:
            inner = {key[1:]: leaf for key, leaf in leaves.items() if key[0] == name}
            children[name] = nest(inner, lead, groups, (*path, name))
        elif value.dtype != object:
            children[name] = to_torch(value)
        else:
            items = [NonTensorData(item, batch_size=batch[len(lead) :]) for item in value.flat]
            children[name] = NonTensorStack(*items) if lead else items[0]
    if group.get("stacked"):
        members = [
            children.pop(str(n), TensorDict(batch_size=lead)) for n in range(group["stacked"])
        ]
        return LazyStackedTensorDict(*members, stack_dim=len(lead)).update(children)
    return TensorDict(children, batch_size=batch)
