"""Describes spaces for a recording's header, in what JSON can hold."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from recordkit._base.dtypes import Key, key_name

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
    observations: Mapping[Key, Any], actions: Mapping[Key, Any]
) -> dict[str, Any]:
    kinds = {"observation": observations.items(), "action": actions.items()}
    return {
        "specs": {
            kind: {key_name(key): {"space": str(space)} for key, space in spaces}
            for kind, spaces in kinds.items()
        },
        "spaces": {
            kind: {key_name(key): _space(space) for key, space in spaces}
            for kind, spaces in kinds.items()
        },
    }


def _space(space: Any) -> dict[str, Any]:
    """A space of Gymnasium's or mjlab's, or a spec of dm_env's."""
    found: dict[str, Any] = {"type": type(space).__name__}
    if getattr(space, "shape", None) is not None:
        found |= {"shape": [int(side) for side in space.shape], "dtype": str(space.dtype)}
    for ours, theirs in (("n", "n"), ("n", "num_values"), ("start", "start"), ("nvec", "nvec")):
        if (value := getattr(space, theirs, None)) is not None:
            found[ours] = np.asarray(value).tolist()
    for low, high in (("low", "high"), ("minimum", "maximum")):
        if hasattr(space, low) and hasattr(space, high):
            found |= bounds(getattr(space, low), getattr(space, high))
    return found


def bounds(low: Any, high: Any) -> dict[str, Any]:
    """Each is one number if all entries share it, and else a nested list of the space's shape."""
    found = {}
    for name, given, extreme in (("low", low, np.min), ("high", high, np.max)):
        values = np.asarray(given)
        if values.size and (values.size > _MAX_BOUNDS or (values == values.flat[0]).all()):
            values = np.asarray(extreme(values))
        found[name] = _finite(values.tolist())
    return found


def _finite(value: Any) -> Any:
    """JSON has no infinity, so it is written as the text that ``float`` reads."""
    if isinstance(value, list):
        return [_finite(each) for each in value]
    return value if math.isfinite(value) else str(value)
