"""Finds the episodes in arrays that hold many, as D4RL's, npz files and replay buffers do."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from recordkit._base.dtypes import FLAGS, TRAJECTORY, Array
from recordkit.errors import InputError
from recordkit.formats import layouts
from recordkit.formats.dataset import ArrayRows, Arrays, Dataset, ReadOptions, Rows, Trajectory

_EPISODE_IDS = (("_episode",), ("episode",), TRAJECTORY)
_EPISODE_STARTS = (("episode_starts",), ("episode_start",))
_PIECE_VALUES = 1 << 18
_ASK_LIMIT = "Give the env's time limit with episode_length= or --episode-length."


class _UnknownEndsError(InputError):
    """The arrays don't say where, or how, their episodes end."""


def flat_dataset(
    format: str, stored: Arrays, name: str, options: ReadOptions, row_length: int | None = None
) -> Dataset:
    """Split arrays into episodes. ``row_length`` is a tensordict's time axis, which ends them."""
    arrays, limit = layouts.with_masks(options.with_names(stored)), options.episode_length
    count, places, doubt = layouts.steps_of(arrays, name), layouts.places(arrays), None
    stepwise = {key: rows for key, rows in arrays.items() if rows.shape and places[key].is_stepwise}
    axis = None if row_length else _shared_second_axis(stepwise, count)
    if axis is not None and axis == limit:
        return Dataset(format, [axis] * count, lambda at: _episode_in_row(arrays, at, count, name))
    for key, rows in stepwise.items():
        layouts.check_form(places[key], key, rows, name)
        if places[key].role in FLAGS and len(rows) != count:
            raise layouts.misfit(name, key, arrays, count, "as many")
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
        return Dataset(format, [count], lambda _: layouts.trajectory(arrays, name), doubt)
    for key, rows in stepwise.items():
        if len(rows) != count:
            raise layouts.misfit(name, key, arrays, count, "as many, as there are several episodes")
    fitting, left_out = layouts.with_row_count(arrays, count)
    edges = [0, *ends.tolist()]

    def read(index: int) -> Trajectory:
        parts = {key: rows.part(*edges[index : index + 2]) for key, rows in fitting.items()}
        return replace(layouts.trajectory(parts, name), left_out=left_out)

    return Dataset(format, np.diff(edges), read)


def _shared_second_axis(arrays: Arrays, count: int) -> int | None:
    """The length of a second axis that all arrays share and that could be time, or None."""
    shapes = [rows.shape for rows in arrays.values()]
    if not all(len(shape) > 1 and shape[0] == count for shape in shapes):
        return None
    shortest, longest = (extreme(shape[1] for shape in shapes) for extreme in (min, max))
    # Two arrays of vectors may fit by chance, so it takes a third axis, a reward or a flag.
    roles = {place.role for place in layouts.places(arrays).values()}
    is_sure = any(len(shape) > 2 for shape in shapes) or not roles.isdisjoint({"reward", *FLAGS})
    return shortest if is_sure and shortest > 1 and longest - shortest <= 1 else None


def _episode_in_row(arrays: Arrays, row: int, count: int, name: str) -> Trajectory:
    fitting, left_out = layouts.with_row_count(arrays, count)
    episode = {key: ArrayRows(rows.read(row, row + 1)[0, ...]) for key, rows in fitting.items()}
    if any(flags.read(0, len(flags) - 1).any() for flags in layouts.ending_flags(episode).values()):
        raise InputError(
            f"Row {row} of {name} has a done flag before its end, and nothing says whether padding "
            "or a new episode follows. Put the episodes end to end, without padding."
        )
    trajectory = layouts.trajectory(episode, f"row {row} of {name}")
    trajectory.left_out += left_out
    return trajectory


def _episode_ends(arrays: Arrays, count: int, limit: int | None, row_length: int | None) -> Array:
    """The row after each episode, by the best evidence that the arrays have."""
    row_ends = np.arange(0, count, row_length or count + 1)[1:]
    fitting, _ = layouts.with_row_count(arrays, count)
    if ids := [fitting[key] for key in _EPISODE_IDS if key in fitting]:
        return np.union1d(_differences(ids[0], ids[0]), row_ends)
    if starts := [fitting[key] for key in _EPISODE_STARTS if key in fitting]:
        return np.setdiff1d(np.union1d(_true_rows(starts[0]), row_ends), [0])
    marks = {role: _true_rows(rows) + 1 for role, rows in layouts.ending_flags(arrays).items()}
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
        for key, place in layouts.places(arrays).items()
    )
    if row_length or is_one_longer or "truncated" in marks or len(marks.get("done", ())):
        return ends
    raise _UnknownEndsError(
        f"marks no time-outs, so its episodes would run into one another. {_ASK_LIMIT} If an array "
        "marks them, pass rename={'NAME': 'timeouts'} or --rename NAME=timeouts."
    )


def _require_known_endings(arrays: Arrays, ends: Array) -> None:
    """``done`` alone is taken for a termination, unless the lengths look like a time limit."""
    if (flags := layouts.ending_flags(arrays)).keys() == {"done"}:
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
    count = len(layouts.ending_flags(arrays)["terminated"])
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
        for key, place in layouts.places(arrays).items()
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
