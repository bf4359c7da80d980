"""What each format's reader gives: trajectories, whose rows are read when they are asked for."""

from __future__ import annotations

import abc
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array, Key, key_name
from recordkit.errors import FormatError, InputError, RecordkitError, warn
from recordkit.reading.meanings import KeyMeanings
from recordkit.store.labels import Label


@contextmanager
def as_format_error(problem: str, *errors: type[Exception]) -> Iterator[None]:
    """Raise any of ``errors`` as a ``FormatError`` that says ``problem``, and then the cause."""
    try:
        yield
    except RecordkitError:  # It says what is wrong already.
        raise
    except errors as error:
        cause = repr(error) if isinstance(error, LookupError) else error
        raise FormatError(f"{problem}: {cause}.") from error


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
    """A range of the rows of another array."""

    def __init__(self, whole: Rows, start: int, stop: int) -> None:
        self._whole, self._start = whole, start
        self.shape, self.dtype = (stop - start, *whole.shape[1:]), whole.dtype

    def read(self, start: int, stop: int) -> Array:
        return self._whole.read(self._start + start, self._start + min(stop, len(self)))


class JoinedRows(Rows):
    """The rows of ``others`` after one row of ``first``, or after a masked row if that is None."""

    def __init__(self, first: Rows | None, others: Rows) -> None:
        self._first, self._others = first, others
        self.shape, self.dtype = (1 + len(others), *others.shape[1:]), others.dtype

    def read(self, start: int, stop: int) -> Array:
        others = self._others.read(max(start - 1, 0), max(stop - 1, 0))
        if start:
            return others
        blank = np.ma.MaskedArray(np.zeros((1, *self.shape[1:]), self.dtype), True)
        first = blank if self._first is None else self._first.read(0, 1)
        joined = np.concatenate([np.ma.getdata(first), np.ma.getdata(others)], dtype=self.dtype)
        masks = np.ma.getmaskarray(first), np.ma.getmaskarray(others)
        return np.ma.MaskedArray(joined, np.concatenate(masks))


class PictureRows(Rows):
    """Pictures with the shape and dtype of ``like``, which ``decode`` makes one row at a time."""

    def __init__(self, name: str, count: int, like: Array, decode: Callable[[int], Array]) -> None:
        self.shape, self.dtype = (count, *like.shape), like.dtype
        self._name, self._decode = name, decode

    def read(self, start: int, stop: int) -> Array:
        rows = range(start, min(stop, len(self)))
        frames = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for index, row in enumerate(rows):
            if (frame := self._decode(row)).shape != self.shape[1:]:
                raise FormatError(f"{self._name} is {frame.shape}, and not {self.shape[1:]}.")
            frames[index] = frame
        return frames


def decoded_picture(name: str, data: bytes) -> Array:
    from PIL import Image

    try:
        return np.asarray(Image.open(io.BytesIO(data), formats=["PNG", "JPEG", "TIFF"]))
    except OSError as error:
        raise FormatError(f"A picture of {name} is damaged, or no PNG, JPEG or TIFF.") from error


Arrays = Mapping[Key, Rows]


@dataclass
class Trajectory:
    """One episode of ``length`` steps, under a recording's keys.

    ``inputs`` has what each step began with, and ``outputs`` what it gave, without ``"next"``. A
    key in both is an observation. Its output is a row short if the terminal observation is missing.
    """

    length: int
    inputs: dict[Key, Rows] = field(default_factory=dict)
    outputs: dict[Key, Rows] = field(default_factory=dict)
    # The keys of the env's own observation, as against its state or info.
    observation_keys: list[Key] = field(default_factory=list)
    # The observations whose inputs after the first are known to be the outputs before them.
    chained: set[Key] = field(default_factory=set)
    # The last step's flags. With neither, the episode was cut.
    is_terminated: bool = False
    is_truncated: bool = True
    # Whether the source says that the episode is over but not how, which a time limit can settle.
    is_only_done: bool = False
    from_reset: bool = True
    labels: dict[str, Label] = field(default_factory=dict)
    seed: int | None = None
    # The options of its reset, as ``plain.encode`` gives them.
    options: object = None
    # Entries for the header of its shard, such as the env's name and rate.
    header: dict[str, Any] = field(default_factory=dict)
    # The keys that the source has as video.
    videos: list[Key] = field(default_factory=list)
    # The keys of the source that are not rows of steps.
    left_out: list[str] = field(default_factory=list)

    def observe(self, key: Key, rows: Rows) -> None:
        """Add an observation that has a row before each step, and perhaps one after the last."""
        self.inputs[key], self.outputs[key] = rows.part(0, self.length), rows.part(1, len(rows))
        self.chained.add(key)

    @property
    def arrays(self) -> dict[Key, Rows]:
        return self.inputs | {("next", *key): rows for key, rows in self.outputs.items()}

    def meanings(self) -> KeyMeanings:
        """What the keys mean: as the header declares, or else by their names."""
        declared = {"observations": list(map(list, self.observation_keys))}
        forms = {key: (rows.shape[1:], rows.dtype) for key, rows in self.arrays.items()}
        return KeyMeanings.from_header({"keys": declared | self.header.get("keys", {})}, forms, {})


@dataclass
class Dataset:
    """A dataset in another format, opened for reading one trajectory at a time.

    ``lengths`` has each trajectory's steps. If it is not known where the episodes end, ``doubt``
    says why. That stops an import, but not a plot of single steps.
    """

    format: str
    lengths: Sequence[int] | Array
    trajectory: Callable[[int], Trajectory]
    doubt: str | None = None

    def with_labels(self, labels: Sequence[dict[str, Label]], name: str) -> Dataset:
        """This dataset with an entry of ``labels`` on each trajectory, if there is one for each."""
        if len(labels) != (count := len(self.lengths)):
            if labels:
                warn(f"{name} is left out: it has {len(labels):,} episodes, not {count:,}.")
            return self
        return replace(self, trajectory=lambda at: replace(self.trajectory(at), labels=labels[at]))


@dataclass
class ReadOptions:
    """What the user says of a dataset, where the dataset itself doesn't."""

    episode_length: int | None = None
    rename: Mapping[str, str] = field(default_factory=dict)
    allow_pickle: bool = False
    # The entries of ``rename`` that an array has matched so far.
    matched: set[str] = field(default_factory=set)

    def renamed(self, key: Key) -> Key:
        """The key after ``rename``, whose entries name either a key or a group around it."""
        for end in range(len(key), 0, -1):
            if (name := key_name(key[:end])) in self.rename:
                self.matched.add(name)
                return (*self.rename[name].split("/"), *key[end:])
        return key

    def with_names(self, arrays: Arrays) -> dict[Key, Rows]:
        renamed = {self.renamed(key): rows for key, rows in arrays.items()}
        if len(renamed) < len(arrays):
            raise InputError("rename gives an array the name of another. Rename that one too.")
        return renamed
