"""Reads an Isaac Lab or mjlab env's managers: reward terms, termination causes and names."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Sequence
from typing import Any

from recordkit._base.arrays import Value, stack
from recordkit._base.dtypes import Key
from recordkit._base.values import is_tensor
from recordkit.tape.source import RESERVED, Keys

# The observation functions of both libraries that give one value for each joint of `asset_cfg`.
_BY_JOINT = (
    *("joint_pos", "joint_pos_rel", "joint_pos_limit_normalized"),
    *("joint_vel", "joint_vel_rel", "joint_effort"),
)
_LIBRARIES = ("mjlab.envs.mdp.", "isaaclab.envs.mdp.")


class Terms:
    """The reader of each sub-env's reward terms and causes of termination, just after a step.

    Both are still there after the reset within that step. They stay on their device.
    """

    def __init__(self, base: Any) -> None:
        self._base = weakref.proxy(base)
        rewards, terminations = base.reward_manager, base.termination_manager
        taken = RESERVED | set(base.observation_manager.active_terms)
        self.reward_keys: Keys = tuple(("next", f"reward_{term}") for term in rewards.active_terms)
        self.cause_keys: Keys = tuple(
            ("next", f"termination_{name}" if name in taken else name)
            for name in terminations.active_terms
        )

    @classmethod
    def of(cls, base: Any) -> Terms | None:
        """Return None for an env that has no managers, such as a direct env of Isaac Lab."""
        has_terms = is_tensor(getattr(getattr(base, "reward_manager", None), "_step_reward", None))
        return cls(base) if has_terms else None

    def read(self) -> dict[Key, Value]:
        base = self._base
        rewards, terminations = base.reward_manager, base.termination_manager
        # The manager stores each term as a rate per second, unless it does not scale by time.
        seconds = base.step_dt if getattr(rewards, "_scale_by_dt", True) else 1.0
        terms = (rewards._step_reward * seconds).T.contiguous().unbind()
        values = dict(zip(self.reward_keys, terms, strict=True))
        if self.cause_keys:
            causes = stack([terminations.get_term(name) for name in terminations.active_terms])
            # Isaac Lab 2.3 keeps a sub-env's cause until its next episode ends.
            values.update(zip(self.cause_keys, (causes & terminations.dones).unbind(), strict=True))
        return values


def entry_names(base: Any) -> dict[str, list[str]]:
    """Return a name for each entry of the action, and of each observation that is a vector."""
    actions, observations = base.action_manager, base.observation_manager
    targets = {name: _targets(actions.get_term(name)) for name in actions.active_terms}
    sizes = zip(actions.active_terms, actions.action_term_dim, strict=True)
    by_term = [_entries(name, size, targets[name]) for name, size in sizes]
    action = [name for names in by_term for name in names]
    if len(by_term) == 1 and len(only_targets := next(iter(targets.values()))) == len(action):
        action = only_targets
    names = {"action": action}
    for group, terms in observations.active_terms.items():
        shapes, configs = observations.group_obs_term_dim[group], observations._group_obs_term_cfgs
        parts = {
            term: _entries(term, shape[0], _parts(base, config, action, targets))
            for term, shape, config in zip(terms, shapes, configs[group], strict=True)
            if len(shape) == 1
        }
        if not observations.group_obs_concatenate[group]:
            names |= {f"{group}/{term}": entries for term, entries in parts.items()}
        elif len(parts) == len(terms):
            names[group] = [name for entries in parts.values() for name in entries]
    return names


def _entries(term: str, size: int, parts: Sequence[str]) -> list[str]:
    """Name a term's entries after its parts, such as joints, if each has one. Else number them."""
    if len(parts) == size:
        return [f"{term}.{part}" for part in parts]
    return [term] if size == 1 else [f"{term}.{index}" for index in range(size)]


def _targets(action_term: object) -> list[str]:
    """The joints, tendons or sites that an action term drives."""
    return list(getattr(action_term, "target_names", getattr(action_term, "_joint_names", ())))


def _parts(base: Any, config: Any, action: list[str], targets: dict[str, list[str]]) -> list[str]:
    """Return what an observation term's entries stand for, if its function is the library's own."""
    function = config.func
    if not (inspect.isfunction(function) and function.__module__.startswith(_LIBRARIES)):
        return []
    if function.__name__ == "last_action":
        return targets.get(config.params.get("action_name"), action)
    if function.__name__ not in _BY_JOINT:
        return []
    default = inspect.signature(function).parameters["asset_cfg"].default
    asset = config.params.get("asset_cfg", default)
    joints, chosen = list(base.scene[asset.name].joint_names), asset.joint_ids
    return joints[chosen] if isinstance(chosen, slice) else [joints[int(index)] for index in chosen]


def shown_env(base: Any) -> int | None:
    """Return the index of the sub-env that the env's one picture shows, if its config says."""
    viewer: Any = getattr(getattr(base, "cfg", None), "viewer", None)
    if hasattr(viewer, "env_idx"):
        return min(max(int(viewer.env_idx), 0), int(base.num_envs) - 1)
    follows_one_env = getattr(viewer, "origin_type", "world") != "world"
    return int(viewer.env_index) if follows_one_env else None
