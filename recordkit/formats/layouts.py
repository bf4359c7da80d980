"""Lines up arrays with customary names, as HDF5, npz, Minari and Python's own objects have them."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from recordkit._base.dtypes import FLAGS, Array, Key, key_name, without_next
from recordkit.errors import InputError
from recordkit.formats.dataset import Arrays, Rows, Trajectory
from recordkit.pictures.layout import PIXELS, is_rgb
from recordkit.reading.meanings import BOOKKEEPING, SUCCESS
from recordkit.store.steps import masked

_NAMES = {
    "observation": ("observation", "observations", "obs"),
    "action": ("action", "actions", "act", "acts"),
    "reward": ("reward", "rewards", "rew", "rews"),
    "terminated": ("terminated", "terminations", "terminals", "terminal"),
    "truncated": ("truncated", "truncations", "timeouts"),
    "done": ("done", "dones"),
}
ROLES = {name: role for role, names in _NAMES.items() for name in names}
# What a dataset with no observations may have in their place.
_STATES = ("state", "states", "pixels", "images", "env_states")
_OUTPUTS = (*SUCCESS, "fail", "infos", "info")


class Place(NamedTuple):
    """Where an array of a dataset belongs in a recording. ``role`` is one of ``_NAMES``, if any."""

    is_output: bool
    role: str | None
    key: Key

    @property
    def is_stepwise(self) -> bool:
        """Whether the array must have a row for each step. Others are left out if they don't."""
        return self.role is not None or self.key[0] in _STATES

    @property
    def is_flag(self) -> bool:
        return self.role in FLAGS and len(self.key) == 1


class _Masked(Rows):
    """Rows that are masked wherever ``present`` is false."""

    def __init__(self, values: Rows, present: Rows) -> None:
        self._values, self._present = values, present
        self.shape, self.dtype = values.shape, values.dtype

    def read(self, start: int, stop: int) -> Array:
        return masked(self._values.read(start, stop), self._present.read(start, stop).astype(bool))


def with_row_count(arrays: Arrays, count: int) -> tuple[dict[Key, Rows], list[str]]:
    """The arrays that have ``count`` rows, and the names of the other arrays."""
    fitting = {key: rows for key, rows in arrays.items() if rows.shape[:1] == (count,)}
    return fitting, [key_name(key) for key in arrays if key not in fitting]


def with_masks(arrays: Arrays) -> dict[Key, Rows]:
    """Apply the masks under ``present``, with which recordkit's exports mark missing values."""
    masks = {
        key[1:]: rows
        for key, rows in arrays.items()
        if key[0] == "present" and key[1:] in arrays and rows.shape[:1] == arrays[key[1:]].shape[:1]
    }
    return {
        key: _Masked(rows, masks[key]) if key in masks else rows
        for key, rows in arrays.items()
        if not (key[0] == "present" and key[1:] in masks)
    }


def _place(key: Key, rows: Rows, at_root: Collection[str | None]) -> Place:
    """``at_root`` has the roles of the arrays at the root. No agent's array gets one of those."""
    is_output = key[0] == "next" and len(key) > 1
    head, *rest = key[is_output:]
    if head.startswith("next_") and (head[5:] in ROLES or head[5:] in _STATES):
        is_output, head = True, head[5:]
    role, inner = ROLES.get(head), ROLES.get(rest[-1]) if rest else None
    if inner in ("action", "reward") and role != inner:
        is_an_agents = role is None and head not in _OUTPUTS and inner not in at_root
        if is_an_agents:
            return Place(is_output or inner == "reward", inner, (head, *rest[:-1], inner))
        # Readers take any key that ends so for an action or a reward.
        rest[-1] = f"{role or 'source'}_{inner}" if rest[-1] == inner else rest[-1]
    if role == "observation" and rest:
        is_taken = rest[0] in (*FLAGS, "action", "next")
        return Place(
            is_output, role, (f"observation_{rest[0]}" if is_taken else rest[0], *rest[1:])
        )
    if role == "observation" and is_rgb(rows.shape[1:], rows.dtype):
        return Place(is_output, role, PIXELS)
    return Place(is_output or role == "reward" or head in _OUTPUTS, role, (role or head, *rest))


def places(arrays: Arrays) -> dict[Key, Place]:
    """The place of each array, by its key. No two share one, and observations keep their names."""
    at_root = {ROLES.get(key[key[0] == "next" and len(key) > 1]) for key in arrays}
    by_key = {key: _place(key, rows, at_root) for key, rows in arrays.items()}
    observed, taken = {place.key for place in by_key.values() if place.role == "observation"}, set()
    for source, place in by_key.items():
        is_clash = place.role != "observation" and place.key in observed
        if is_clash or (place.is_output, place.key) in taken:
            name = key_name(without_next(source)).removeprefix("next_").replace("/", "_")
            place = by_key[source] = Place(place.is_output, None, (f"source_{name}",))
        taken.add((place.is_output, place.key))
    return by_key


def steps_of(arrays: Arrays, name: str) -> int:
    """The number of steps, which is the number of rows of the actions."""
    for key, place in places(arrays).items():
        if arrays[key].shape and place[:2] == (False, "action"):
            return len(arrays[key])
    raise InputError(
        f"{name} has no actions: looked for {', '.join(_NAMES['action'])} among "
        f"{', '.join(map(key_name, list(arrays)[:40]))}. If one of those is the action, pass "
        "rename={'NAME': 'actions'} or --rename NAME=actions."
    )


def misfit(name: str, key: Key, arrays: Arrays, count: int, fitting: str) -> InputError:
    """The error for an array whose length is wrong. ``fitting`` says what would be right."""
    lengths = [f"{key_name(other)} {len(rows):,}" for other, rows in arrays.items() if rows.shape]
    return InputError(
        f"In {name}, {key_name(key)!r} has {len(arrays[key]):,} rows for {count:,} actions, which "
        f"fits no known layout: it must have {fitting}. The lengths are: {', '.join(lengths[:40])}."
    )


def check_form(place: Place, key: Key, rows: Rows, name: str) -> None:
    if (place.is_flag or place.role == "reward") and rows.dtype.kind in "OSU":
        raise InputError(f"In {name}, {key_name(key)!r} must be numbers, but is {rows.dtype}.")
    if place.is_flag and math.prod(rows.shape[1:]) != 1:
        raise InputError(
            f"In {name}, {key_name(key)!r} has shape {list(rows.shape)}, and nothing says "
            "which axis is time. If each row is an episode, give their length with "
            "episode_length= or --episode-length. Else put them end to end, one flag a step."
        )


def ending_flags(arrays: Arrays) -> dict[str | None, Rows]:
    """The flags after each step, by role. TorchRL also stores the flags before each step."""
    has_next_flags = any(("next", flag) in arrays for flag in FLAGS)
    return {
        place.role: arrays[key]
        for key, place in places(arrays).items()
        if place.is_flag and arrays[key].shape and (place.is_output or not has_next_flags)
    }


def trajectory(arrays: Arrays, name: str) -> Trajectory:
    """Line up one episode's arrays. Observations may have one row more than the actions."""
    result = Trajectory(count := steps_of(arrays, name))
    ending, ends = ending_flags(arrays), {}
    for source, place in places(arrays).items():
        (is_output, role, key), rows = place, arrays[source]
        check_form(place, source, rows, name)
        is_observed = not is_output and (role == "observation" or key[0] in _STATES)
        may_be_longer = is_observed or (role is None and source[0] != "next")
        if not rows.shape or len(rows) not in (count, count + may_be_longer):
            if rows.shape and (role or is_observed):
                raise misfit(name, source, arrays, count, "as many" + ", or one more" * is_observed)
            result.left_out.append(key_name(source))
        elif place.is_flag:
            if ending.get(role) is rows and count:
                values = np.ma.filled(rows.read(0, count), 0).reshape(count)
                ends[role] = bool(values[-1])
                if values[:-1].any():  # A demonstration may go on after its success.
                    result.outputs[(f"source_{role}",)] = rows
        elif len(rows) > count:
            result.observe(key, rows)
        else:
            (result.outputs if is_output else result.inputs)[key] = rows
        if role == "observation" and not is_output:
            result.observation_keys.append(key)
    is_done = ends.get("done", False)
    result.is_terminated = ends.get("terminated", is_done and not ends.get("truncated"))
    # Only two flags that are both false say that the episode was cut.
    is_cut = len(ends) > 1 and not any(ends.values())
    result.is_truncated = ends.get("truncated", False) or not (result.is_terminated or is_cut)
    result.is_only_done = is_done and len(ends) == 1
    _pair_observations(result)
    return result


def _pair_observations(trajectory: Trajectory) -> None:
    """Find the observations if none is named so, and take missing outputs from later inputs."""
    inputs = trajectory.inputs
    paired = [key for key in inputs if key in trajectory.outputs and key[-1] not in BOOKKEEPING]
    states = [key for key in inputs if key[0].removeprefix("source_") in _STATES]
    within = [key for key in inputs if "observation" in map(ROLES.get, key)]
    groups = ([key for key in states if key[0] == name] for name in _STATES)
    if not trajectory.observation_keys:
        trajectory.observation_keys = within or next(filter(None, groups), paired)
    for key in (*trajectory.observation_keys, *states):
        if key in inputs and key not in trajectory.outputs:
            trajectory.observe(key, inputs[key])


def is_transition(arrays: Arrays) -> bool:
    """Whether the arrays are of a single step: the reward, or a flag or action, has no axis."""
    for wanted in ("reward", "done", "terminated", "action"):
        for key, place in places(arrays).items():
            if place.role == wanted:
                return not arrays[key].shape
    return False


def has_meaning(name: str) -> bool:
    """Whether a reader gives an array of this name a role, instead of keeping it as a plain key."""
    return name.removeprefix("next_") in ROLES or name in ("next", "present", "initial_state")
