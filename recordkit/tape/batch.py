"""A batch: one chunk's steps and resets, with the episode that each belongs to."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from recordkit._base.dtypes import Array, Key

# The recorder's own columns start with an empty string, which no key of an env does.
TIME: Key = ("", "time")
MASK: Key = ("", "mask")  # the lanes that stepped, or were reset; absent if all did
NUMBER: Key = ("", "number")  # each lane's episode number, or -1 if `when` passes over it
ALARM: Key = ("", "alarm")  # the lanes for which `trigger` held
RESET_COUNT: Key = ("", "reset count")  # how often each lane's simulator has been reset
AGED: Key = ("", "aged")  # the lanes whose episode, if it begins here, was given an age
MARKS: Key = ("", "marks")  # of a rollout's row: the bits below
KIND: Key = ("", "kind")  # of an event
POSITION: Key = ("", "position")  # how many of the chunk's steps came before an event
ENDED: Key = ("", "ended")  # at a gap, the lanes whose latest step ended an episode
# Prefixes: a column's key is one of these, followed by a camera's name.
FRAME: Key = ("", "frame")
FIRST_FRAME: Key = ("", "first frame")  # in a rollout, the frame before the step
SUMMARY: Key = ("", "summary")
# Prefixes: a column's key is one of these, followed by the key that the column is about.
GIVEN: Key = ("", "given")  # the lanes that have a value under the key, where not all do
FINAL: Key = ("", "final")  # the key's value before the env reset itself within the step
HIDDEN: Key = ("", "hidden")  # the lanes whose terminal value under the key was never shown

# An event is a row of the resets table. It has one of these kinds.
RESET = 0
# Steps were missed. The values are the observations now, and the mask has the lanes that are at
# the start of an episode.
GAP = 1
# Recording stopped and went on with no step missed, so the observations are the latest row's.
PAUSE = 2
# A picture of the latest step, which was skipped and then turned out to be the last.
LATE_FRAME = 3

# The bits of a row's marks.
NEW_CALL = 1  # The row is the first of a call to add().
SKIPPED = 2  # The row is not recorded, and only shows whether the next begins an episode.
AFTER_GAP = 4  # No episode goes on into the row.

# What picks rows out of a column, or cells by row and lane.
Index = int | slice | Array | tuple[int | Array, ...]


@dataclass
class Columns:
    """Rows of many keys, as an array ``[rows, ...]`` or ``[rows, lanes, ...]`` for each.

    ``present`` has a mask over those first axes for each key that is absent somewhere. What the
    array holds there means nothing.
    """

    values: dict[Key, Array] = field(default_factory=dict)
    present: dict[Key, Array] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        arrays = list(self.values.values())
        objects = [array for array in arrays if array.dtype.hasobject]
        object_bytes = sum(sum(map(sys.getsizeof, array.flat)) for array in objects)
        return object_bytes + sum(array.nbytes for array in arrays)

    def put(self, key: Key, value: Array, present: Array) -> None:
        """Set a key, or remove it if it is present nowhere."""
        self.values[key], self.present[key] = value, present
        if present.all():
            del self.present[key]
        elif not present.any():
            del self.values[key], self.present[key]

    def restrict(self, key: Key, mask: Array) -> None:
        """Mark a key as absent outside ``mask``."""
        self.put(key, self.values[key], mask & self.present.get(key, True))

    def has(self, key: Key, index: Index) -> bool:
        mask = self.present.get(key)
        return key in self.values and (mask is None or bool(mask[index].all()))

    def filled(self, key: Key) -> Array | None:
        """The key's values, with zeros where it is absent."""
        value = self.values.get(key)
        if value is not None and key in self.present:
            value = value.copy()
            value[~self.present[key]] = 0
        return value

    def only(self, wanted: Callable[[Key], object]) -> Columns:
        return Columns(
            {key: value for key, value in self.values.items() if wanted(key)},
            {key: mask for key, mask in self.present.items() if wanted(key)},
        )

    def map(self, change: Callable[[Array], Array]) -> Columns:
        """Index, reshape or copy the first axes of every key alike."""
        return Columns(
            {key: change(value) for key, value in self.values.items()},
            {key: change(mask) for key, mask in self.present.items()},
        )

    def take(self, index: Index) -> Columns:
        if isinstance(index, np.ndarray) and index.dtype.kind == "i":
            return self.map(lambda array: array.take(index, 0))  # Several times faster for rows.
        return self.map(lambda array: array[index])

    def copy(self) -> Columns:
        return self.map(np.array)

    @property
    def forms(self) -> dict[Key, tuple[tuple[int, ...], np.dtype]]:
        return {key: (value.shape[1:], value.dtype) for key, value in self.values.items()}


def join(parts: Sequence[Columns], lengths: Sequence[int], axes: int = 1) -> Columns:
    """Concatenate the parts' rows. The masks of what is present have ``axes`` axes."""
    joined = Columns()
    for key in {key: None for part in parts for key in part.values}:
        arrays = alike([part.values[key] for part in parts if key in part.values], axes)
        example, values, masks = arrays[0], [], []
        for part, length in zip(parts, lengths, strict=True):
            has_key = key in part.values
            shape = (length, *example.shape[1:])
            values.append(arrays.pop(0) if has_key else np.zeros(shape, example.dtype))
            masks.append(part.present.get(key, np.full(shape[:axes], has_key)))
        joined.put(key, np.concatenate(values), np.concatenate(masks))
    return joined


def alike(arrays: list[Array], axes: int) -> list[Array]:
    """The arrays with one dtype and shape past their first ``axes`` axes, and no value changed.

    If they differ, each becomes an array of objects, with an array of its own in each cell.
    """
    if len({(array.shape[axes:], array.dtype) for array in arrays}) == 1:
        return arrays
    return [_boxed(array, axes) for array in arrays]


def _boxed(array: Array, axes: int) -> Array:
    if array.dtype.hasobject:
        return array
    boxed = np.empty(array.shape[:axes], object)
    for cell in np.ndindex(boxed.shape):
        boxed[cell] = np.array(array[cell])
    return boxed


@dataclass
class Resets:
    """The events between the steps, in order. Each array has one entry per event."""

    kind: Array
    # How many of the batch's steps came before the event.
    position: Array
    # [events, lanes]: the lanes that are at the start of an episode after the event.
    mask: Array
    # [events, lanes]: the lanes whose episode cannot go on across the event.
    cuts: Array
    # The event's row in `values`.
    slot: Array
    values: Columns

    @classmethod
    def of(cls, kind: Array, position: Array, mask: Array, slot: Array, values: Columns) -> Resets:
        """Return events that cut the lanes which they reset, or all lanes if they are gaps."""
        is_gap = (kind == GAP) | (kind == PAUSE)
        cuts = mask | is_gap[:, None] if is_gap.any() else mask
        return cls(kind, position, mask, cuts, slot, values)

    def take(self, index: Array) -> Resets:
        arrays = {name: array[index] for name, array in vars(self).items() if name != "values"}
        return replace(self, **arrays)


@dataclass
class Episodes:
    """The episodes that a batch touches. Each array has one entry per episode.

    The first entries are each lane's latest episode before the batch, which may be over. Those that
    begin in the batch follow, in order. Lengths, returns and endings are as of the batch's end.
    """

    id: Array  # unique until the recorder is closed
    lane: Array
    number: Array  # counts the episodes of one lane
    time: Array
    global_step: Array
    env_step: Array
    whole: Array  # false if the recorder joined after the episode had begun
    due: Array  # by `when`
    kept: Array  # by `keep`, once it has ended
    length: Array
    total: Array  # the return
    ending: Array  # an index into ENDINGS
    start: Array  # how it began, as JSON, if a sink has filled that in
    # The rows of the episode's first and last step in this batch. `first_row` is -1 if the episode
    # began earlier, and `last_row` is -1 if it has no step here.
    first_row: Array
    last_row: Array
    # For an episode that ended in this batch: how many steps came before its end, the event that
    # ended it (-1 if its done flags did), and whether that event was a reset.
    end_position: Array
    end_event: Array
    by_reset: Array
    # The sums of the reward keys, each with its own shape, after the batch and before it.
    sums: dict[Key, Array]
    sums_before: dict[Key, Array]

    @classmethod
    def blank(cls, count: int) -> Episodes:
        dtypes = dict.fromkeys(("whole", "due", "kept", "by_reset"), "bool")
        dtypes |= dict.fromkeys(("time", "total"), "float64")
        names = [name for name in cls.__dataclass_fields__ if "sums" not in name]
        arrays = {name: np.zeros(count, dtypes.get(name, "int64")) for name in names}
        return cls(**arrays, sums={}, sums_before={})

    def take(self, index: Array) -> Episodes:
        arrays = {name: value[index] for name, value in vars(self).items() if "sums" not in name}
        sums = {key: value[index] for key, value in self.sums.items()}
        before = {key: value[index] for key, value in self.sums_before.items()}
        return Episodes(**arrays, sums=sums, sums_before=before)


@dataclass
class Batch:
    """A chunk as the worker has read it, with each lane's episode, step and return at each row.

    ``steps`` and ``resets`` are views of the chunk, so a batch to keep needs ``copy``.
    """

    steps: Columns
    resets: Resets
    episodes: Episodes
    # The episodes that ended, as indices into `episodes`, in the order in which they did.
    ends: Array
    env_id: str
    # [rows]
    env_step: Array
    global_step: Array
    # [rows, lanes]. Where a lane was not `active`, the other arrays mean nothing.
    active: Array
    chosen: Array  # active, and to be recorded
    episode: Array  # an index into `episodes`
    step: Array  # within the episode, from 0
    reward: Array
    total: Array  # the return so far
    done: Array
    # Each episode's first observation, if a sink has added them.
    firsts: Columns = field(default_factory=Columns)
    # Set by a flight recorder: why it saves the batch, and the row at which its trigger fired. In
    # the last batch that one trigger saves, `closes` masks the lanes that were saved.
    reason: str | None = None
    final_row: int | None = None
    closes: Array | None = None

    def __len__(self) -> int:
        return len(self.env_step)

    @property
    def nbytes(self) -> int:
        arrays = [*vars(self).values(), *vars(self.episodes).values()]
        own_bytes = sum(array.nbytes for array in arrays if isinstance(array, np.ndarray | Columns))
        return own_bytes + self.resets.values.nbytes

    def latest_episodes(self) -> Array:
        """Each lane's latest episode, as an index into ``episodes``."""
        latest = np.arange(self.active.shape[1])
        np.maximum.at(latest, self.episodes.lane, np.arange(len(self.episodes.id)))
        return latest

    def copy(self) -> Batch:
        resets = self.resets
        values = resets.values.take(resets.slot)
        resets = replace(resets, slot=np.arange(len(resets.slot)), values=values)
        return replace(self, steps=self.steps.copy(), resets=resets)
