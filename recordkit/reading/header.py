"""Finds a key by its spelling, and the names and the space that a shard's header gives it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from recordkit._base.dtypes import DTYPE_NAMES, Key, as_key, key_name, key_names, numpy_dtype


def find_key(key: Any, keys: Collection[Key]) -> Key:
    """The key in any spelling, ``"next/reward"`` included. An unknown one is left as it is."""
    exact = as_key(key)
    if exact in keys or not isinstance(key, str):
        return exact
    return next((each for each, name in key_names(keys).items() if name == key), exact)


def find_group(key: Any, keys: Collection[Key]) -> Key:
    """The same for what may also be the start of some keys, such as ``"next/agents"``."""
    groups = {each[:end] for each in keys for end in range(1, len(each) + 1)}
    return find_key(key, groups | {each[1:] for each in groups if each[0] == "next"} - {()})


def header_entry(header: Mapping[str, Any], section: str, name: str) -> Any:
    """``header[section][name]``, or None if an older or damaged header lacks it."""
    entries = header.get(section)
    return entries.get(name) if isinstance(entries, dict) else None


def writer_of(header: Mapping[str, Any]) -> int | None:
    """The number that a run gave the shard's recorder, or None if no run gave it one."""
    return writer if type(writer := header.get("writer")) is int else None


def rank_of(header: Mapping[str, Any]) -> int:
    """The ``torch.distributed`` rank of the process that wrote the shard."""
    return rank if type(rank := header.get("rank")) is int else 0


def names_of(key: Key, header: Mapping[str, Any]) -> list[str] | None:
    """A key and its counterpart under "next" share their names."""
    for each in (key, key[1:] if key[0] == "next" else ("next", *key)):
        if isinstance(names := header_entry(header, "names", key_name(each)), list):
            return names
    return None


def space_of(key: Key, header: Mapping[str, Any]) -> dict[str, Any]:
    """What the header says of the space of an action or observation, which may be nothing."""
    for section in ("action", "observation"):
        spaces = header_entry(header, "spaces", section)
        space = spaces.get(key_name(key[key[0] == "next" :])) if isinstance(spaces, dict) else None
        if isinstance(space, dict):
            return space
    return {}


def declared_dtype(key: Key, header: Mapping[str, Any]) -> np.dtype[Any] | None:
    """The dtype that the env declared for a key and its counterpart under "next", if it did."""
    name = header_entry(header, "dtypes", key_name(key[key[0] == "next" :]))
    return numpy_dtype(name) if isinstance(name, str) and name in DTYPE_NAMES else None
