"""Describes an env for a recording's header, in what JSON can hold."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from recordkit._util.dtypes import Key, key_name
from recordkit.adapters.probe import Facts

# Bounds that differ among more entries than this are given by their extremes.
_MAX_BOUNDS = 1 << 14
_MAX_REPR = 1000


def description(
    env: Any, facts: Facts, observations: Mapping[Key, Any], actions: Mapping[Key, Any]
) -> dict[str, Any]:
    """``observations`` and ``actions`` have the space of each key, for one sub-env."""
    return {
        "env": facts.name or type(getattr(env, "unwrapped", env)).__name__,
        "env_spec": env_spec(facts),
        "names": {"action": list(facts.action_names)} if facts.action_names else {},
        **spaces_description(observations, actions),
    }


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


def env_spec(facts: Facts) -> dict[str, Any] | None:
    """Gymnasium's ``EnvSpec``, with the ``repr`` of whatever JSON cannot hold."""
    if not (dataclasses.is_dataclass(facts.spec) and hasattr(facts.spec, "entry_point")):
        return None
    names = [each.name for each in dataclasses.fields(facts.spec) if each.init]
    spec = {name: getattr(facts.spec, name) for name in names}
    spec["additional_wrappers"] = [vars(each) for each in spec.get("additional_wrappers", ())]
    text = json.dumps(spec, default=lambda value: repr(value)[:_MAX_REPR], skipkeys=True)
    return json.loads(text, parse_constant=lambda name: str(float(name)))  # type: ignore[no-any-return]
