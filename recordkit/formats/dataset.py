"""What each format's reader gives: trajectories, whose rows are read when they are asked for."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array, Key
from recordkit.reading.meanings import KeyMeanings, is_named_action, is_named_reward
from recordkit.store.labels import Label


class Rows(abc.ABC):
    """An array that is read lazily, by slices of its first axis. What is read may be masked."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return self.shape[0]

    @abc.abstractmethod
    def read(self, start: int, stop: int) -> Array: ...

    def part(self, start: int, stop: int) -> Rows:
        return _Part(self, start, stop)


class ArrayRows(Rows):
    """The rows of anything that numpy's slices work on, such as an HDF5 dataset."""

    def __init__(self, values: Any) -> None:
        self._values, self.shape, self.dtype = values, tuple(values.shape), values.dtype

    def read(self, start: int, stop: int) -> Array:
        values: Array = np.asanyarray(self._values[start:stop])
        return values


class _Part(Rows):
    """A range of other rows."""

    def __init__(self, whole: Rows, start: int, stop: int) -> None:
        self._whole, self._start = whole, start
        self.shape, self.dtype = (stop - start, *whole.shape[1:]), whole.dtype

    def read(self, start: int, stop: int) -> Array:
        return self._whole.read(self._start + start, self._start + min(stop, len(self)))


@dataclass
class Trajectory:
    """One episode of ``length`` steps, under a recording's keys.

    ``inputs`` has what each step began with, and ``outputs`` what it gave, without ``"next"``. A
    key in both is an observation. Its output is a row short if the terminal one is missing.
    """

    length: int
    inputs: dict[Key, Rows] = field(default_factory=dict)
    outputs: dict[Key, Rows] = field(default_factory=dict)
    # The keys of the env's own observation, as against its state or info.
    observation_keys: list[Key] = field(default_factory=list)
    # The observations whose inputs after the first are known to be the outputs before them.
    chained: set[Key] = field(default_factory=set)
    is_terminated: bool = False
    labels: dict[str, Label] = field(default_factory=dict)
    seed: int | None = None
    # The keys of the source that are not rows of steps.
    left_out: list[str] = field(default_factory=list)

    def observe(self, key: Key, rows: Rows) -> None:
        """Add an observation that has a row before each step, and perhaps one after the last."""
        self.inputs[key], self.outputs[key] = rows.part(0, self.length), rows.part(1, len(rows))
        self.chained.add(key)

    def meanings(self, layouts: Mapping[str, str]) -> KeyMeanings:
        """What its keys mean, given the layouts of the pictures that its dataset declares."""
        arrays = self.inputs | {("next", *key): rows for key, rows in self.outputs.items()}
        dotted = {key: ".".join(key) for key in self.inputs | self.outputs}
        return KeyMeanings.decide(
            {key: (rows.shape[1:], rows.dtype) for key, rows in arrays.items()},
            actions=list(filter(is_named_action, arrays)),
            rewards=list(filter(is_named_reward, arrays)),
            observations=self.observation_keys,
            layouts={key: str(layouts[name]) for key, name in dotted.items() if name in layouts},
            groups={},
        )


@dataclass
class Dataset:
    """A dataset in another format, opened for reading one trajectory at a time.

    ``lengths`` has each trajectory's steps, and ``header`` entries for the recording's header.
    """

    format: str
    lengths: Sequence[int] | Array
    trajectory: Callable[[int], Trajectory]
    header: dict[str, Any] = field(default_factory=dict)
    # The keys that the source has as video.
    videos: tuple[Key, ...] = ()
    # The layout of each picture that the source declares, by its key's parts joined with dots.
    layouts: Mapping[str, str] = field(default_factory=dict)
    # Called by an import but not by a plot, to warn of what matters only for whole episodes.
    before_import: Callable[[], None] = lambda: None
