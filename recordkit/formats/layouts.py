"""Finds the episodes and steps in arrays with customary names.

HDF5, npz, Minari and Python's own objects have such arrays. ``trajectory`` lines up those of one
episode, and ``flat_dataset`` first splits those that hold many, as D4RL's and replay buffers do.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from recordkit._base.dtypes import FLAGS, TRAJECTORY, Array, Key, key_name, without_next
from recordkit.errors import InputError
from recordkit.formats.dataset import ArrayRows, Arrays, Dataset, ReadOptions, Rows, Trajectory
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
_EPISODE_IDS = (("_episode",), ("episode",), TRAJECTORY)
_EPISODE_STARTS = (("episode_starts",), ("episode_start",))
_PIECE_VALUES = 1 << 18
_ASK_LIMIT = "Give the env's time limit with episode_length= or --episode-length."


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


def _misfit(name: str, key: Key, arrays: Arrays, count: int, fitting: str) -> InputError:
    """The error for an array whose length is wrong. ``fitting`` says what would be right."""
    lengths = [f"{key_name(other)} {len(rows):,}" for other, rows in arrays.items() if rows.shape]
    return InputError(
        f"In {name}, {key_name(key)!r} has {len(arrays[key]):,} rows for {count:,} actions, which "
        f"fits no known layout: it must have {fitting}. The lengths are: {', '.join(lengths[:40])}."
    )


def _check_form(place: Place, key: Key, rows: Rows, name: str) -> None:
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
        _check_form(place, source, rows, name)
        is_observed = not is_output and (role == "observation" or key[0] in _STATES)
        may_be_longer = is_observed or (role is None and source[0] != "next")
        if not rows.shape or len(rows) not in (count, count + may_be_longer):
            if rows.shape and (role or is_observed):
                raise _misfit(
                    name, source, arrays, count, "as many" + ", or one more" * is_observed
                )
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


class _UnknownEndsError(InputError):
    """The arrays don't say where, or how, their episodes end."""


def flat_dataset(
    format: str, stored: Arrays, name: str, options: ReadOptions, row_length: int | None = None
) -> Dataset:
    """Split arrays into episodes. ``row_length`` is a tensordict's time axis, which ends them."""
    arrays, limit = with_masks(options.with_names(stored)), options.episode_length
    count, placed, doubt = steps_of(arrays, name), places(arrays), None
    stepwise = {key: rows for key, rows in arrays.items() if rows.shape and placed[key].is_stepwise}
    axis = None if row_length else _shared_second_axis(stepwise, count)
    if axis is not None and axis == limit:
        return Dataset(format, [axis] * count, lambda at: _episode_in_row(arrays, at, count, name))
    for key, rows in stepwise.items():
        _check_form(placed[key], key, rows, name)
        if placed[key].role in FLAGS and len(rows) != count:
            raise _misfit(name, key, arrays, count, "as many")
    try:
        if axis is not None:
            raise _UnknownEndsError(
                f"has arrays of {count:,} by {axis:,}, and nothing says which axis is time. If "
                f"each row is an episode, pass episode_length={axis} or --episode-length {axis}. "
                "Else put the episodes end to end, with one done flag a step."
            )
        ends = np.union1d(_episode_ends(arrays, count, limit, row_length), [count]).astype(int)
        if not (limit or row_length):
            _require_known_endings(arrays, ends)
    except _UnknownEndsError as error:
        ends, doubt = np.array([count]), f"{name} {error}"
    if len(ends) == 1:
        return Dataset(format, [count], lambda _: trajectory(arrays, name), doubt)
    for key, rows in stepwise.items():
        if len(rows) != count:
            raise _misfit(name, key, arrays, count, "as many, as there are several episodes")
    fitting, left_out = with_row_count(arrays, count)
    edges = [0, *ends.tolist()]

    def read(index: int) -> Trajectory:
        parts = {key: rows.part(*edges[index : index + 2]) for key, rows in fitting.items()}
        return replace(trajectory(parts, name), left_out=left_out)

    return Dataset(format, np.diff(edges), read)


def _shared_second_axis(arrays: Arrays, count: int) -> int | None:
    """The length of a second axis that all arrays share and that could be time, or None."""
    shapes = [rows.shape for rows in arrays.values()]
    if not all(len(shape) > 1 and shape[0] == count for shape in shapes):
        return None
    shortest, longest = (extreme(shape[1] for shape in shapes) for extreme in (min, max))
    # Two arrays of vectors may fit by chance, so it takes a third axis, a reward or a flag.
    roles = {place.role for place in places(arrays).values()}
    is_sure = any(len(shape) > 2 for shape in shapes) or not roles.isdisjoint({"reward", *FLAGS})
    return shortest if is_sure and shortest > 1 and longest - shortest <= 1 else None


def _episode_in_row(arrays: Arrays, row: int, count: int, name: str) -> Trajectory:
    fitting, left_out = with_row_count(arrays, count)
    episode = {key: ArrayRows(rows.read(row, row + 1)[0, ...]) for key, rows in fitting.items()}
    if any(flags.read(0, len(flags) - 1).any() for flags in ending_flags(episode).values()):
        raise InputError(
            f"Row {row} of {name} has a done flag before its end, and nothing says whether padding "
            "or a new episode follows. Put the episodes end to end, without padding."
        )
    lined_up = trajectory(episode, f"row {row} of {name}")
    lined_up.left_out += left_out
    return lined_up


def _episode_ends(arrays: Arrays, count: int, limit: int | None, row_length: int | None) -> Array:
    """The row after each episode, by the best evidence that the arrays have."""
    row_ends = np.arange(0, count, row_length or count + 1)[1:]
    fitting, _ = with_row_count(arrays, count)
    if ids := [fitting[key] for key in _EPISODE_IDS if key in fitting]:
        return np.union1d(_differences(ids[0], ids[0]), row_ends)
    if starts := [fitting[key] for key in _EPISODE_STARTS if key in fitting]:
        return np.setdiff1d(np.union1d(_true_rows(starts[0]), row_ends), [0])
    marks = {role: _true_rows(rows) + 1 for role, rows in ending_flags(arrays).items()}
    ends = np.unique(np.concatenate([row_ends, [count], *marks.values()]))
    if len(marks.get("truncated", ())):
        may_go_on = marks.keys() == {"terminated", "truncated"} and not row_length
        if may_go_on and not _are_resets(arrays, marks["terminated"], marks["truncated"], limit):
            return marks["truncated"]
        return ends
    if limit:
        spans = zip([0, *ends], ends, strict=False)
        return np.concatenate([ends, *(np.arange(*span, limit)[1:] for span in spans)])
    if not row_length and (breaks := _breaks(arrays, count)) is not None:
        return np.union1d(ends, breaks)
    is_one_longer = any(
        place.is_stepwise and arrays[key].shape[:1] == (count + 1,)
        for key, place in places(arrays).items()
    )
    if row_length or is_one_longer or "truncated" in marks or len(marks.get("done", ())):
        return ends
    raise _UnknownEndsError(
        f"marks no time-outs, so its episodes would run into one another. {_ASK_LIMIT} If an array "
        "marks them, pass rename={'NAME': 'timeouts'} or --rename NAME=timeouts."
    )


def _require_known_endings(arrays: Arrays, ends: Array) -> None:
    """``done`` alone is taken for a termination, unless the lengths look like a time limit."""
    if (flags := ending_flags(arrays)).keys() == {"done"}:
        lengths = np.diff(ends, prepend=0)
        longest = lengths.max(initial=2)
        if (lengths[np.isin(ends, _true_rows(flags["done"]) + 1)] == longest).sum() > 1:
            raise _UnknownEndsError(
                f"has several episodes of {longest:,} steps, and its done flags don't tell a "
                f"time-out from a termination. {_ASK_LIMIT} If all are terminations, give a limit "
                "that no episode reaches."
            )


def _are_resets(arrays: Arrays, terminals: Array, timeouts: Array, limit: int | None) -> bool:
    """Whether the env was reset at its terminals. AntMaze's mark each step at the goal instead."""
    count = len(ending_flags(arrays)["terminated"])
    within, inner_timeouts = np.setdiff1d(terminals, [*timeouts, count]), timeouts[timeouts < count]
    if not len(within):
        return True
    breaks = _breaks(arrays, count) if len(inner_timeouts) else None
    if breaks is not None and np.isin(inner_timeouts, breaks).all():
        return bool(np.isin(within, breaks).any())
    # A reset restarts the clock, so that every time-out would end an episode of the longest length.
    ends, repeats = np.union1d(terminals, timeouts), np.diff(terminals) == 1
    lengths = np.diff(ends, prepend=0)
    if not repeats.any() or (lengths[np.isin(ends, timeouts)] == lengths.max()).all():
        return True
    if len(set(np.diff(timeouts, prepend=0))) == 1 and (len(timeouts) > 1 or repeats.all()):
        return False
    if limit:
        return True
    raise _UnknownEndsError(
        "has terminals on consecutive steps, which may be no resets. If only its timeouts end the "
        "episodes, pass rename={'terminals': 'at_goal'} or --rename terminals=at_goal. If both do: "
        + _ASK_LIMIT
    )


def _breaks(arrays: Arrays, count: int) -> Array | None:
    """The rows whose observation is not what the step before gave, or None if that is no sign."""
    observed = {
        (place.is_output, place.key): arrays[key]
        for key, place in places(arrays).items()
        if place.role == "observation" and arrays[key].shape[:1] == (count,)
    }
    pairs = [
        (rows, observed[False, key])
        for (is_output, key), rows in observed.items()
        if is_output and (False, key) in observed and observed[False, key].shape == rows.shape
    ]
    breaks = np.unique(np.concatenate([np.zeros(0, int), *(_differences(*pair) for pair in pairs)]))
    return breaks if pairs and len(breaks) <= count / 2 else None


def _where(rows: Rows, test: Callable[[int, int], Array]) -> Array:
    """The rows at which ``test(start, stop)`` is true for any entry, read a piece at a time."""
    size, hits = max(_PIECE_VALUES // (math.prod(rows.shape[1:]) or 1), 1), [np.zeros(0, int)]
    for start in range(0, len(rows), size):
        values = np.ma.filled(test(start, start + size), 0)
        hits.append(start + np.flatnonzero(values.reshape(len(values), -1).any(1)))
    return np.concatenate(hits)


def _true_rows(flags: Rows) -> Array:
    return _where(flags, flags.read)


def _differences(earlier: Rows, later: Rows) -> Array:
    """The rows of ``later`` that differ from the row of ``earlier`` before them."""
    earlier, later = earlier.part(0, max(len(earlier) - 1, 0)), later.part(1, len(later))

    def differ(start: int, stop: int) -> Array:
        before, after = earlier.read(start, stop), later.read(start, stop)
        are_both_nan = (before != before) & (after != after)
        is_different: Array = (before != after) & ~are_both_nan
        return is_different

    return np.asarray(_where(earlier, differ) + 1)
