"""The one place that works out where episodes begin and end. It runs on the worker."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from recordkit._base.dtypes import Array, Key
from recordkit.store.format import CUT, TERMINATED, TRUNCATED
from recordkit.tape.batch import AGED, NUMBER, RESET, Batch, Columns, Episodes, Resets
from recordkit.tape.gates import Gate
from recordkit.tape.source import Source

# What stops an episode besides an event, whose own index is 0 or more.
_WAS_OVER, _DONE = -2, -1


class Moves(NamedTuple):
    """A chunk as steps and resets, whichever way its env resets. The masks are [rows, lanes]."""

    steps: Columns
    resets: Resets
    # The lanes that took a step of an episode, and those for which it was the last.
    active: Array
    done: Array


class Times(NamedTuple):
    """When each row of steps was taken."""

    env_step: Array
    time: Array
    global_step: Array


class _Stops(NamedTuple):
    """Each place in a lane that no episode can go on across, in order of lane and then of time."""

    lane: Array
    position: Array
    event: Array
    # Whether the lane was reset there, so that an episode which follows is seen from its start.
    is_reset: Array


def joined(keys: Sequence[Key], steps: Columns, shape: tuple[int, ...], dtype: type) -> Array:
    """Return the keys' values side by side as ``[rows, lanes, n]``, or zeros if there are none."""
    columns = [value for key in keys if (value := steps.filled(key)) is not None]
    flat: list[Array] = [
        value.reshape(*shape, -1).astype(dtype, copy=False) for value in columns if value.size
    ]
    if len(flat) == 1:
        return flat[0]
    return np.concatenate(flat, 2) if flat else np.zeros((*shape, 1), dtype)


def _stable_order(numbers: Array) -> Array:
    """Argsort numbers that are not negative, in a small dtype: numpy radix-sorts 16 bits."""
    return numbers.astype(np.min_scalar_type(numbers.max(initial=0))).argsort(kind="stable")


def _sum_within(values: Array, episode: Array, longest: int) -> None:
    """Replace each value by the sum of its episode's so far.

    Each pass doubles the span that a cell has summed. Subtracting cumulative sums instead would
    let one NaN or huge reward spoil the later episodes.
    """
    bits, earlier, shift = values.view(np.int64), np.empty(values.shape, np.int64), 1
    while shift < longest:
        # Multiplying the bits zeroes even a NaN, and is several times faster than np.where.
        np.multiply(bits[:-shift], episode[shift:] == episode[:-shift], out=earlier[shift:])
        values[shift:] += earlier[shift:].view(np.float64)
        shift *= 2


class Boundaries:
    """The stage that makes a batch of a chunk, by finding where its episodes begin and end.

    The number of its numpy calls doesn't depend on the resets. An episode opens with its first
    step, so a reset that no step follows leaves no trace. It ends where the resets stage says it is
    done, or else at its lane's next reset or gap. It is whole only if a reset came just before it.

    The work is done on a grid with a line per lane: one cell for the episode that is carried in,
    one per step, and one past the end. Flattened, each episode is one run of cells.
    """

    def __init__(
        self,
        source: Source,
        count: int,
        gate: Gate | None = None,
        is_summed: Callable[[Key], bool] = lambda key: False,
        first_number: int = 0,
    ) -> None:
        self._source = source
        self._count = count
        self._gate = gate
        self._is_summed = is_summed
        self._next_id = 0
        # For each lane: whether an episode is running, whether it was just reset, and its latest
        # episode. These are replaced and never changed in place, so a shallow copy is independent.
        self._is_running = self._was_reset = np.zeros(count, bool)
        self._latest = Episodes.blank(count)
        self._latest.id[:], self._latest.number[:] = -1, first_number - 1
        self._latest.lane[:] = np.arange(count)

    def read(self, moves: Moves, times: Times, env_id: str = "") -> Batch:
        steps, resets, active, done = moves
        shape = rows, count = active.shape
        rewards = joined(self._source.reward_keys, steps, shape, np.float64)
        reward = rewards[..., 0] if rewards.shape[2] == 1 else rewards.sum(2)

        width = rows + 2
        grid = np.zeros((count, width), bool)
        grid[:, 0], grid[:, 1:-1] = self._is_running, active.T
        cells = np.concatenate([[-1], grid.reshape(-1).nonzero()[0], [grid.size]])
        stops = self._find_stops(done, resets)
        following = cells.searchsorted(stops.lane * width + stops.position + 1)
        after, before = cells[following], cells[following - 1]
        # Of several stops with no step between, the first ends an episode and the last begins one.
        differs = np.ones(len(following) + 1, bool)
        differs[1:-1] = (following[1:] != following[:-1]) | (stops.lane[1:] != stops.lane[:-1])
        has_step_after = after // width == stops.lane
        ending = (differs[:-1] & (before // width == stops.lane)).nonzero()[0]
        beginning = (differs[1:] & has_step_after).nonzero()[0]
        trailing = (differs[1:] & ~has_step_after).nonzero()[0]

        first_cells = after[beginning]
        episodes, new = self._begin(first_cells, width, stops.is_reset[beginning], steps, times)
        starts = np.concatenate([np.arange(count) * width, first_cells])
        order = starts.argsort(kind="stable")
        edges = np.append(starts[order], grid.size)
        owners = np.concatenate([np.arange(count), new])[order]
        owner = owners.repeat(edges[1:] - edges[:-1])
        episode = np.ascontiguousarray(owner.reshape(grid.shape)[:, 1:-1].T)
        last = cells[cells.searchsorted(edges[1:]) - 1]
        episodes.last_row[owners] = np.where(last >= edges[:-1], last % width - 1, -1)

        step, total = self._steps_and_returns(episodes, episode, active, reward)
        self._set_endings(episodes, steps, done)
        self._sum_keys(episodes, steps, active, owners, edges[:-1], is_total=rewards.shape[2] == 1)
        ends = self._end(episodes, owner[before[ending]], stops, ending, resets)

        self._is_running, self._was_reset = np.ones(count, bool), np.zeros(count, bool)
        self._is_running[stops.lane[trailing]] = False
        self._was_reset[stops.lane[trailing]] = stops.is_reset[trailing]
        self._latest = episodes.take(owner[width - 1 :: width])
        chosen = active if self._gate is None else active & episodes.due[episode]
        clocks = times.env_step, times.global_step
        per_cell = active, chosen, episode, step, reward, total, done
        return Batch(steps, resets, episodes, ends, env_id, *clocks, *per_cell)

    def _find_stops(self, done: Array, resets: Resets) -> _Stops:
        over = (~self._is_running).nonzero()[0]
        done_rows, done_lanes = np.divmod(done.reshape(-1).nonzero()[0], self._count)
        events, event_lanes = np.divmod(resets.cuts.reshape(-1).nonzero()[0], self._count)
        lane = np.concatenate([over, done_lanes, event_lanes])
        position = np.concatenate([over * 0, done_rows + 1, resets.position[events]])
        event = np.concatenate([over * 0 + _WAS_OVER, done_rows * 0 + _DONE, events])
        is_reset = np.concatenate(
            [self._was_reset[over], done_rows < 0, resets.mask[events, event_lanes]]
        )
        # A stable sort keeps the order above among stops in one place.
        order = (lane * (len(done) + 1) + position).argsort(kind="stable")
        return _Stops(lane[order], position[order], event[order], is_reset[order])

    def _begin(
        self, cells: Array, width: int, whole: Array, steps: Columns, times: Times
    ) -> tuple[Episodes, Array]:
        """Return the batch's episodes, and the index of the one that begins at each cell."""
        count, latest = self._count, self._latest
        lanes, rows = np.divmod(cells - 1, width)
        if NUMBER in steps.values:
            numbers = steps.values[NUMBER][rows, lanes]
        else:
            numbers = latest.number[lanes] + 1 + np.arange(len(lanes)) - lanes.searchsorted(lanes)
        if (aged := steps.filled(AGED)) is not None:
            whole = whole & ~aged[rows, lanes]
        order = _stable_order(rows)
        rows, lanes, new = rows[order], lanes[order], slice(count, None)
        episodes = latest.take(np.concatenate([latest.lane, lanes]))
        episodes.id[new] = np.arange(self._next_id, self._next_id + len(lanes))
        self._next_id += len(lanes)
        episodes.number[new], episodes.whole[new] = numbers[order], whole[order]
        episodes.env_step[new], episodes.time[new] = times.env_step[rows], times.time[rows]
        episodes.global_step[new] = times.global_step[rows]
        episodes.first_row[:count], episodes.first_row[new] = -1, rows
        episodes.kept[:] = episodes.due[new] = True
        if self._gate is not None:
            episodes.due[new] = self._gate.decide(
                lanes, episodes.number[new], episodes.env_step[new], episodes.time[new]
            )
        indices = np.empty(len(order), np.int64)
        indices[order] = np.arange(count, count + len(order))
        return episodes, indices

    def _steps_and_returns(
        self, episodes: Episodes, episode: Array, active: Array, reward: Array
    ) -> tuple[Array, Array]:
        """Return each cell's step and return so far, and set each episode's length and return."""
        count, moved = self._count, (episodes.last_row >= 0).nonzero()[0]
        row_counts = (episodes.last_row - np.maximum(episodes.first_row, 0))[moved] + 1
        # Unless a lane sat out a step within an episode, its rows count its steps.
        is_dense = row_counts.sum() == np.count_nonzero(active)
        taken = np.arange(len(active))[:, None] if is_dense else active.cumsum(0) - 1
        offsets = episodes.length.copy()
        first = episodes.first_row[count:], episodes.lane[count:]
        offsets[count:] = -(first[0] if is_dense else taken[first])
        step = offsets.take(episode)
        step += taken

        total = reward.copy() if is_dense else np.where(active, reward, 0.0)
        total[:1] += np.where(episode[:1] < count, self._latest.total, 0.0)
        _sum_within(total, episode, row_counts.max(initial=0))

        last = episodes.last_row[moved], episodes.lane[moved]
        episodes.length[moved], episodes.total[moved] = step[last] + 1, total[last]
        return step, total

    def _set_endings(self, episodes: Episodes, steps: Columns, done: Array) -> None:
        """Read endings from the last step's flags. A reset may come with only some agents done."""
        moved, source = (episodes.last_row >= 0).nonzero()[0], self._source
        last = episodes.last_row[moved], episodes.lane[moved]
        flags = joined(source.done_keys, steps, done.shape, bool)
        terminated = joined(source.terminated_keys, steps, done.shape, bool)[last].any(1)
        not_terminated = np.where(flags[last].any(1), TRUNCATED, CUT)
        episodes.ending[moved] = np.where(terminated, TERMINATED, not_terminated)

    def _sum_keys(
        self,
        episodes: Episodes,
        steps: Columns,
        active: Array,
        owners: Array,
        starts: Array,
        is_total: bool,
    ) -> None:
        """Sum the keys over each episode. With ``is_total``, the one reward's sum is the return."""
        for sums in episodes.sums.values():
            sums[self._count :] = 0
        episodes.sums_before = dict(episodes.sums)
        summed = filter(self._is_summed, steps.values)
        for key in dict.fromkeys((*self._source.reward_keys, *summed)):
            values = steps.filled(key)
            if values is None or values.dtype == object:
                continue
            shape, before = values.shape[2:], episodes.sums.get(key)
            if before is None or before.shape[1:] != shape:
                before = np.zeros((len(owners), *shape))
            episodes.sums_before[key] = before
            if is_total and self._source.reward_keys == (key,) and math.prod(shape) == 1:
                episodes.sums[key] = episodes.total.reshape(-1, *shape).copy()
                continue
            grid = np.zeros((self._count, len(active) + 2, *shape))
            grid[:, 0] = before[: self._count]
            grid[:, 1:-1][active.T] = values.swapaxes(0, 1)[active.T]
            episodes.sums[key] = np.empty((len(owners), *shape))
            cells = grid.reshape(self._count * grid.shape[1], *shape)
            episodes.sums[key][owners] = np.add.reduceat(cells, starts)

    def _end(
        self, episodes: Episodes, ended: Array, stops: _Stops, stop_indices: Array, resets: Resets
    ) -> Array:
        """Note where the episodes ended, and return those that are due, in order of ending."""
        position, event = stops.position[stop_indices], stops.event[stop_indices]
        episodes.end_position[ended], episodes.end_event[ended] = position, event
        episodes.by_reset[ended] = np.append(resets.kind, -1)[event] == RESET
        ends = ended[_stable_order(position * (len(resets.kind) + 1) + event - _WAS_OVER)]
        return np.asarray(ends[episodes.due[ends]])
