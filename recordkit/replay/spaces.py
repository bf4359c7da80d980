"""Describes spaces for a recording's header, in what JSON can hold."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from recordkit._base.dtypes import Key, key_name

# The names and indices that lead to a space within another.
Path = tuple[Any, ...]
# Bounds that differ among more entries than this are given by their extremes.
_MAX_BOUNDS = 1 << 14


def space_leaves(space: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The spaces within a space of Gymnasium's or mjlab's, or a spec of dm_env's."""
    if isinstance(getattr(space, "spaces", None), Mapping):
        space = space.spaces
    if isinstance(space, Mapping | Sequence):
        for name in space if isinstance(space, Mapping) else range(len(space)):
            yield from space_leaves(space[name], (*path, name))
    else:
        yield path, space


def spaces_description(
    observations: Mapping[Key, object], actions: Mapping[Key, object]
) -> dict[str, Any]:
    kinds = {"observation": observations.items(), "action": actions.items()}
    return {
        "specs": {
            kind: {key_name(key): {"space": str(space)} for key, space in spaces}
            for kind, spaces in kinds.items()
        },
        "spaces": {
            kind: {key_name(key): _describe_space(space) for key, space in spaces}
            for kind, spaces in kinds.items()
        },
    }


def _describe_space(space: Any) -> dict[str, object]:
    """Describe a space of Gymnasium's or mjlab's, or a spec of dm_env's."""
    description: dict[str, object] = {"type": type(space).__name__}
    if getattr(space, "shape", None) is not None:
        description |= {"shape": [int(side) for side in space.shape], "dtype": str(space.dtype)}
    for ours, theirs in (("n", "n"), ("n", "num_values"), ("start", "start"), ("nvec", "nvec")):
        if (value := getattr(space, theirs, None)) is not None:
            description[ours] = np.asarray(value).tolist()
    for low, high in (("low", "high"), ("minimum", "maximum")):
        if hasattr(space, low) and hasattr(space, high):
            description |= bounds(getattr(space, low), getattr(space, high))
    return description


def bounds(low: object, high: object) -> dict[str, Any]:
    """The ``low`` and ``high`` of a space: a number if all entries share it, else nested lists."""
    entries = {}
    for name, bound, extreme in (("low", low, np.min), ("high", high, np.max)):
        values = np.asarray(bound)
        if values.size and (values.size > _MAX_BOUNDS or (values == values.flat[0]).all()):
            values = np.asarray(extreme(values))
        entries[name] = _with_infinity_as_text(values.tolist())
    return entries


def _with_infinity_as_text(value: Any) -> object:
    """JSON has no infinity, so it is written as the text that ``float`` reads."""
    if isinstance(value, list):
        return [_with_infinity_as_text(item) for item in value]
    return value if math.isfinite(value) else str(value)
