"""Reads what a batched simulator doesn't return: its managers' terms and names, and its ages."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Sequence
from typing import Any

from recordkit._base.arrays import Value, as_value, stack
from recordkit._base.dtypes import Key, key_name
from recordkit._base.values import is_instance, is_tensor
from recordkit.envs.feed import Feed
from recordkit.envs.leaves import Splitter
from recordkit.envs.options import Setup
from recordkit.tape.batch import AGED
from recordkit.tape.context import EnvContext
from recordkit.tape.maker import Call, Leaf
from recordkit.tape.recorder import Recorder
from recordkit.tape.source import RESERVED, Keys, Source

# The observation functions of both libraries that give one value for each joint of `asset_cfg`.
_BY_JOINT = (
    *("joint_pos", "joint_pos_rel", "joint_pos_limit_normalized"),
    *("joint_vel", "joint_vel_rel", "joint_effort"),
)
_LIBRARIES = ("mjlab.envs.mdp.", "isaaclab.envs.mdp.")


class SimulatorFeed(Feed):
    """The feed of a batched simulator, which also reads the terms of its managers.

    It ignores the spaces, which call every value float32. ``base`` is the unwrapped simulator.
    """

    def __init__(self, recorder: Recorder, setup: Setup, source: Source, base: Any) -> None:
        splitters = (Splitter("observation", source.batch), Splitter("action", source.batch))
        super().__init__(recorder, setup, EnvContext.of(base), source, splitters)
        self._base = weakref.proxy(base)
        rewards = getattr(base, "reward_manager", None)  # A direct env of Isaac Lab has none.
        self._has_managers = is_tensor(getattr(rewards, "_step_reward", None))
        if self._has_managers:
            source.term_keys, source.cause_keys = _term_keys(base)
            source.description["names"] = _entry_names(base)
        if is_instance(base, "mjlab.envs", "ManagerBasedRlEnv"):
            source.warns_of_terminal_frames = source.warns_of_terminal_observations = False
        # ManiSkill takes the action of a batch of one without that batch's axis.
        is_lone = source.batch == (1,)
        self._lone_action_shape = base.single_action_space.shape if is_lone else None
        # True between a reset of all sub-envs and the next step.
        self._may_be_aged = False
        # The sub-envs whose episode began at a random age, until their first step is recorded.
        self._aged: Value | None = None

    def bind(self, observation: object = None) -> None:
        source = self.source
        # Isaac Lab 3 still takes a render_mode, but draws nothing.
        if source.prefers_render and source.render is not None and source.render([0]) is None:
            source.render = None
        super().bind(observation)

    def reset(self, observation: object, info: object = None, mask: Value | None = None) -> None:
        super().reset(observation, info, mask)
        if mask is None and hasattr(self._base, "episode_length_buf"):
            self._may_be_aged = True
            self.recorder.call_attention()

    def before_step(self) -> None:
        """Also note the random ages that rsl_rl or the env gives episodes to spread time-outs."""
        super().before_step()
        self._aged = self._base.episode_length_buf != 0 if self._may_be_aged else None
        if self._may_be_aged:
            self._may_be_aged = False
            self.recorder.call_attention()

    def general_step(self, action: object, *results: object, **options: Value) -> None:
        shape = self._lone_action_shape
        is_lone = shape is not None and getattr(action, "shape", None) == shape
        super().general_step(as_value(action)[None] if is_lone else action, *results, **options)

    def _add_side_values(self, call: Call) -> None:
        if self._aged is not None:
            call.row[AGED], self._aged = self._aged, None
        if self._has_managers:
            for key, value in self._read_terms().items():
                call.put(key, value, Leaf(self._read_terms, (key,)))

    def _read_terms(self) -> dict[Key, Value]:
        """Return each sub-env's reward terms and causes of termination, just after a step.

        Both are still there after the reset within that step. They stay on their device.
        """
        base, source = self._base, self.source
        rewards, terminations = base.reward_manager, base.termination_manager
        # The manager stores each term as a rate per second, unless it does not scale by time.
        seconds = base.step_dt if getattr(rewards, "_scale_by_dt", True) else 1.0
        terms = (rewards._step_reward * seconds).T.contiguous().unbind()
        values = dict(zip(source.term_keys, terms, strict=True))
        if source.cause_keys:
            causes = stack([terminations.get_term(name) for name in terminations.active_terms])
            # Isaac Lab 2.3 keeps a sub-env's cause until its next episode ends.
            values.update(
                zip(source.cause_keys, (causes & terminations.dones).unbind(), strict=True)
            )
        return values

    def _info_call(self, info: object, leaf: Leaf) -> Call:
        """Drop the entries that have one value for the whole batch, as ``extras["log"]`` does."""
        call = super()._info_call(info, leaf)
        # The leaf of such an entry ends in the function that repeats it for each sub-env.
        for key in [key for key, place in call.leaves.items() if callable(place.path[-1])]:
            call.empty.append(call.leaves.pop(key).parent.parent)
            del call.row[key]
            entries = (entry for entry in self._info_entries if entry == key[: len(entry)])
            self.recorder.inbox.warn_once_for_env(
                f"info {next(entries, key)}",
                f"{key_name(key)!r} in the env's info describes the whole batch, and no one "
                "sub-env, so it is not stored. Drop it from info_keys. The terms of a reward or "
                "termination manager are stored for each sub-env without being named.",
            )
        return call


def _term_keys(base: Any) -> tuple[Keys, Keys]:
    """Return the keys of the reward's terms, and those of the causes of termination."""
    taken = RESERVED | set(base.observation_manager.active_terms)
    causes = base.termination_manager.active_terms
    return (
        tuple(("next", f"reward_{term}") for term in base.reward_manager.active_terms),
        tuple(("next", f"termination_{name}" if name in taken else name) for name in causes),
    )


def _entry_names(base: Any) -> dict[str, list[str]]:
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
