"""Describes an env for a recording's header, in what JSON can hold."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from recordkit._base.dtypes import Key
from recordkit._secrets import without_secrets
from recordkit.envs.probe import EnvTraits
from recordkit.replay.spaces import spaces_description

_MAX_REPR = 1000


def description(
    env: object,
    traits: EnvTraits,
    observation_spaces: Mapping[Key, object],
    action_spaces: Mapping[Key, object],
) -> dict[str, Any]:
    """Return the header's entries about an env. The spaces are those of one sub-env, by key."""
    return {
        "env": traits.name or type(getattr(env, "unwrapped", env)).__name__,
        "env_spec": env_spec(traits),
        "names": {"action": list(traits.action_names)} if traits.action_names else {},
        **spaces_description(observation_spaces, action_spaces),
    }


def _as_json(value: object) -> object:
    """Stand in for what JSON cannot hold. A set is sorted, as its order differs by process."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    return repr(value)[:_MAX_REPR]


def env_spec(traits: EnvTraits) -> object:
    """Return any Gymnasium ``EnvSpec`` as a dict, with the ``repr`` of what JSON cannot hold."""
    if not (dataclasses.is_dataclass(traits.spec) and hasattr(traits.spec, "entry_point")):
        return None
    names = [field.name for field in dataclasses.fields(traits.spec) if field.init]
    spec = {name: getattr(traits.spec, name) for name in names}
    spec["additional_wrappers"] = [vars(wrapper) for wrapper in spec.get("additional_wrappers", ())]
    spec = without_secrets(spec)  # JSON would drop the names of a named tuple's fields.
    text = json.dumps(spec, default=_as_json, skipkeys=True)
    return json.loads(text, parse_constant=lambda name: str(float(name)))
