"""Describes an env for a recording's header, in what JSON can hold."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from recordkit._base.dtypes import Key
from recordkit._base.secrets import without_secrets
from recordkit.envs.probe import EnvTraits
from recordkit.replay.spaces import spaces_description

_MAX_REPR = 1000


def description(
    env: Any, traits: EnvTraits, observations: Mapping[Key, Any], actions: Mapping[Key, Any]
) -> dict[str, Any]:
    """``observations`` and ``actions`` have the space of each key, for one sub-env."""
    return {
        "env": traits.name or type(getattr(env, "unwrapped", env)).__name__,
        "env_spec": env_spec(traits),
        "names": {"action": list(traits.action_names)} if traits.action_names else {},
        **spaces_description(observations, actions),
    }


def _as_json(value: Any) -> Any:
    """A set's order differs from one process to the next."""
    is_set = isinstance(value, set | frozenset)
    return sorted(value, key=repr) if is_set else repr(value)[:_MAX_REPR]


def env_spec(traits: EnvTraits) -> dict[str, Any] | None:
    """Gymnasium's ``EnvSpec``, with the ``repr`` of whatever JSON cannot hold."""
    if not (dataclasses.is_dataclass(traits.spec) and hasattr(traits.spec, "entry_point")):
        return None
    names = [each.name for each in dataclasses.fields(traits.spec) if each.init]
    spec = {name: getattr(traits.spec, name) for name in names}
    spec["additional_wrappers"] = [vars(each) for each in spec.get("additional_wrappers", ())]
    spec = without_secrets(spec)  # JSON would drop the names of a named tuple's fields.
    text = json.dumps(spec, default=_as_json, skipkeys=True)
    return json.loads(text, parse_constant=lambda name: str(float(name)))  # type: ignore[no-any-return]
