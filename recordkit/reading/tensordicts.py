"""Episodes as tensordicts. This is the only part of the store that needs torch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDict

from recordkit._util.dtypes import Array, Key, blanked, key_name, name_of
from recordkit.errors import warn

if TYPE_CHECKING:
    from recordkit.reading.stored import Episode


def to_torch(values: Array) -> torch.Tensor:
    """Share memory with an array, even one of a dtype that numpy itself lacks."""
    dtype = getattr(torch, name_of(values.dtype))
    bits = {1: "u1", 2: "i2", 4: "i4"}.get(values.itemsize)
    return torch.from_numpy(values if bits is None else values.view(bits)).view(dtype)


def to_tensordict(
    episode: Episode, index: slice, keys: Iterable[Key] | None = None, marked: Iterable[Key] = ()
) -> Any:
    """A missing terminal observation is blanked, and each of ``marked`` gets a mask."""
    count = len(range(len(episode._rows))[index])
    whole, partly = {}, {}
    for key in episode._keys if keys is None else keys:
        values = episode._read(key, index, writable=True)
        if not isinstance(values, np.ma.MaskedArray):
            whole[key] = values
        elif episode._lacks_terminal(key):
            whole[key] = blanked(values)
        else:
            partly[key] = (values.data, episode.present(key)[index])
    whole |= {mask_key(episode, key): episode.present(key)[index] for key in marked}
    groups = episode._shard.groups
    if not partly:
        return _nest(whole, (count,), groups, ()).refine_names("time")
    # Steps with different keys cannot share one tensor, so they are stacked lazily, as in a
    # rollout.
    steps = []
    for step in range(count):
        own = whole | {key: values for key, (values, has) in partly.items() if has[step]}
        steps.append(_nest({key: value[step, ...] for key, value in own.items()}, (), groups, ()))
    return LazyStackedTensorDict(*steps, stack_dim=0, stack_dim_name="time")


def mask_key(episode: Episode, key: Key) -> Key:
    is_taken = any(own[0] == "present" for _, own in episode._shard.columns)
    return ("_present" if is_taken else "present", *key)


def _nest(
    leaves: dict[Key, Array], lead: tuple[int, ...], groups: dict[Key, dict[str, Any]], path: Key
) -> Any:
    group = groups.get(path) or groups.get(("next", *path), {})
    batch = (*lead, *group.get("shape", ()))
    children: dict[str, Any] = {}
    for name in dict.fromkeys(key[0] for key in leaves):
        value = leaves.get((name,))
        if value is None:
            inner = {key[1:]: each for key, each in leaves.items() if key[0] == name}
            children[name] = _nest(inner, lead, groups, (*path, name))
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


def fill_buffer(
    episodes: Sequence[Episode], buffer: Any, keys: list[Key], trajectory_key: Any
) -> None:
    """Extend a replay buffer piece by piece, so that one long episode needn't fit in memory."""
    first_id, marked = 0, _marked_in_any(episodes, keys)
    if len(buffer):
        held = buffer.storage[:]
        ids = held.get(trajectory_key, None)
        first_id = 0 if ids is None else int(ids.max()) + 1
        has_mask = [key for key in keys if held.get(mask_key(episodes[0], key), None) is not None]
        if unmarked := ", ".join(key_name(key) for key in marked if key not in has_mask):
            warn(
                f"This buffer has no mask under 'present' for {unmarked}, so a missing terminal "
                "value is told only by being NaN, or 0 for integers. An empty buffer gets one."
            )
        marked = has_mask
    for number, episode in enumerate(episodes, first_id):
        for piece in _numbered_pieces(episode, keys, marked, trajectory_key, number):
            buffer.extend(piece)


def _marked_in_any(episodes: Iterable[Episode], keys: list[Key]) -> list[Key]:
    marked = {key for episode in episodes for key in episode._marked_keys}
    return [key for key in keys if key in marked]


def _numbered_pieces(
    episode: Episode, keys: list[Key], marked: list[Key], key: Any, number: int
) -> Iterator[Any]:
    for index in episode._pieces():
        piece = to_tensordict(episode, index, keys, marked).rename(None)
        yield piece.set(key, torch.full(piece.batch_size, number))


def write_memmap(
    episodes: Iterable[Episode], listed: Sequence[Episode], keys: list[Key], folder: Path
) -> None:
    """The episodes end to end, as ``TensorDict.load_memmap`` reads them.

    ``listed`` has the same episodes, to look through beforehand.
    """
    whole, start, marked = None, 0, _marked_in_any(listed, keys)
    steps = sum(len(episode._rows) for episode in listed)
    for number, episode in enumerate(episodes):
        for piece in _numbered_pieces(episode, keys, marked, ("collector", "traj_ids"), number):
            if whole is None:
                whole = piece[0].expand(steps).memmap_like(folder)
            whole[start : start + len(piece)] = piece
            start += len(piece)
