"""Says how each key of an episode is best shown, and what its entries are called."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array, Key, is_float, is_one_hot, key_names
from recordkit.page.encoding import array_type
from recordkit.reading import header
from recordkit.reading.episode import Episode

_MOST_CHOICES = 256
# The usual names of keys that have an entry for each action.
_PER_ACTION = ("logits", "probs", "action_value", "q_values", "action_mask")


def describe_keys(episode: Episode) -> list[dict[str, Any]]:
    actions = episode.action_keys
    described = []
    for key, name in key_names(episode.schema).items():
        info, kind = episode.schema[key], _kind(episode, key, key in actions)
        names = episode.names(key)
        role = _role(episode, key, actions)
        is_per_action = kind == "probabilities" and role == "other"
        if (is_per_action or key[-1] in _PER_ACTION) and names is None and actions:
            names = episode.names(actions[0])
        is_per_entry = kind != "choice" and info.shape[-1:] == (len(names or ()),)
        described.append(
            {
                "name": name,
                "shape": info.shape,
                "type": array_type(info.dtype),
                "kind": kind,
                "role": role,
                "isResult": key[0] == "next",
                "names": names if is_per_entry or kind == "choice" else None,
                "rows": _row_names(episode, key, kind),
                "start": header.space_of(key, episode.provenance).get("start", 0),
            }
        )
    return described


def _kind(episode: Episode, key: Key, is_action: bool) -> str:
    """One of text, picture, one-hot, flag, choice, probabilities and number."""
    info = episode.schema[key]
    if info.dtype.hasobject:
        return "text"
    if episode._meanings.layout(key):
        return "picture"
    is_wide = bool(info.shape) and 1 < info.shape[-1] <= _MOST_CHOICES
    space = header.space_of(key, episode.provenance).get("type")
    is_by_entry = space in ("Box", "MultiBinary", "MultiDiscrete")
    may_choose = is_action and is_wide and not is_by_entry and "Categorical" not in str(space)
    if may_choose and is_one_hot(_sample(episode, key)):
        return "one-hot"
    if info.dtype.kind == "b":
        return "flag"
    if info.dtype.kind in "iu":
        names = episode.names(key)
        names_entries = is_wide and info.shape[-1] == len(names or ())
        is_choice = (is_action and space != "Box") or (names and not names_entries)
        return "choice" if is_choice and not (names_entries and is_by_entry) else "number"
    is_shares = is_wide and is_float(info.dtype) and _sums_to_one(_sample(episode, key))
    return "probabilities" if is_shares else "number"


def _sample(episode: Episode, key: Key) -> Array:
    """The first steps that have the key."""
    first = int(episode.present(key).argmax())
    values = episode.read(key, slice(first, first + min(episode.pieces()[0].stop, 256)))
    has = ~np.ma.getmaskarray(values).reshape(len(values), -1).any(1)
    return np.asarray(np.ma.getdata(values)[has].real, np.float64)


def _sums_to_one(values: Array) -> bool:
    """Values that are all 0 or 1 are a code, and not probabilities."""
    is_graded = ((values > 0) & (values < 1)).any()
    return bool(is_graded and (values >= 0).all() and np.allclose(values.sum(-1), 1, atol=0.02))


def _role(episode: Episode, key: Key, actions: list[Key]) -> str:
    """One of action, reward, term (a part of the reward), observation and other."""
    if key in actions:
        return "action"
    if key in episode.reward_keys:
        return "reward"
    if key in episode._meanings.reward_terms:
        return "term"
    return "observation" if key[0] == "next" or ("next", *key) in episode else "other"


def _row_names(episode: Episode, key: Key, kind: str) -> list[str] | None:
    """The agents along its first axis, if that is what the axis stands for."""
    shape = episode.schema[key].shape
    path = key[key[0] == "next" :]
    if kind in ("text", "picture") or not shape:
        return None
    own = episode.names(key)
    if len(shape) == 1 and kind != "choice" and own and len(own) == shape[0]:
        return None
    groups = [path[:end] for end in range(len(path) - 1, 0, -1)]
    is_grouped = any(episode._group_shape(group)[:1] == shape[:1] for group in groups)
    for group in [*groups, ("agents",)]:
        names = header.names_of(group, episode.provenance)
        if not names or len(names) != shape[0] or len(names) == 1 or path[0] in names:
            continue
        is_one_each = kind in ("choice", "flag") or key in episode.reward_keys
        if is_grouped or group in groups or len(shape) > 1 or is_one_each:
            return list(map(str, names))
    return [f"{path[0]} {index}" for index in range(shape[0])] if is_grouped else None


def size_of(episode: Episode, key: Key) -> int:
    return math.prod(episode.schema[key].shape)
