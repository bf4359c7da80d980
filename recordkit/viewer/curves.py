"""The scalars of runs, as trends that are small however many points there are."""

from __future__ import annotations

import functools
import math
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array
from recordkit._base.values import flatten
from recordkit.errors import RecordkitError
from recordkit.runs.run import Run
from recordkit.runs.scalar_file import parse_rows
from recordkit.viewer import stamps
from recordkit.viewer.library import Library
from recordkit.viewer.thinning import STRETCH, as_stretches, merged

_POINTS = 400
# A file above this size is read once and summed up, and then only where it grows.
_LONG_BYTES = 1 << 19
# Parsing holds the GIL, so other requests get their turn between pieces.
_PIECE_BYTES = 1 << 17
_STRETCH_ROWS = 128
_SAMPLES, _SAMPLE_BYTES = 400, 512
# The first and the last step to show.
StepRange = tuple[float, float]


class _LongFile:
    """A long CSV file, kept as stretches, each with the offset at which its rows start."""

    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, threading.Lock()
        self._start_over()

    def _start_over(self) -> None:
        self.stretches, self._offsets = np.zeros(0, STRETCH), np.zeros(1, np.int64)
        self._tail = b""

    @property
    def unread_bytes(self) -> int:
        return self.path.stat().st_size - int(self._offsets[-1])

    def catch_up(self) -> None:
        with self.path.open("rb") as file:
            file.seek(self._offsets[-1] - len(self._tail))
            if file.read(len(self._tail)) != self._tail:  # It was cut, or written anew.
                self._start_over()
                file.seek(0)
            stretches, offsets, tail = [self.stretches], [self._offsets], self._tail
            while piece := (data := file.read(_PIECE_BYTES))[: data.rfind(b"\n") + 1]:
                ends = np.flatnonzero(np.frombuffer(piece, np.uint8) == ord("\n")) + 1
                steps, values = parse_rows(piece)
                if len(steps) != len(ends):
                    raise ValueError("it has empty rows")
                stretches.append(merged(as_stretches(steps, values), _STRETCH_ROWS))
                stops = np.append(ends[_STRETCH_ROWS - 1 : -1 : _STRETCH_ROWS], ends[-1])
                offsets.append(offsets[-1][-1] + stops)
                tail = piece[-256:]
                file.seek(offsets[-1][-1])
            if len(data) == _PIECE_BYTES:
                raise ValueError("its rows do not end in newlines")
        self.stretches, self._offsets = np.concatenate(stretches), np.concatenate(offsets)
        self._tail = tail

    def within(self, bounds: StepRange) -> Array:
        """Where few stretches touch the range, their own points are read again."""
        all_of = self.stretches
        touching = np.flatnonzero((all_of["last"] >= bounds[0]) & (all_of["first"] <= bounds[1]))
        if len(touching) > _POINTS or not len(touching):
            return all_of[touching]
        with self.path.open("rb") as file:
            pieces = []
            for start, stop in zip(
                self._offsets[touching], self._offsets[touching + 1], strict=True
            ):
                file.seek(start)
                pieces.append(file.read(stop - start))
        return as_stretches(*parse_rows(b"".join(pieces)))

    def sample(self) -> Array:
        """Some rows from each part of the file, to show until all of it has been read."""
        with self.path.open("rb") as file:
            pieces = []
            for start in np.linspace(0, self.path.stat().st_size - _SAMPLE_BYTES, _SAMPLES):
                file.seek(int(start))
                data = file.read(_SAMPLE_BYTES)
                pieces.append(data[data.find(b"\n") + 1 if start else 0 : data.rfind(b"\n") + 1])
        return as_stretches(*parse_rows(b"".join(pieces)))


_long_file = functools.lru_cache(256)(_LongFile)


def describe_run(library: Library, name: str) -> dict[str, Any]:
    try:
        run = library.run(name)
        return {
            "names": run.names(),
            "hparams": flatten(run.hparams, ".")
            if library.holds(run.path / "hparams.json")
            else {},
            "restarts": [step for step, _ in run.restarts],
        }
    except (RecordkitError, OSError) as error:
        return {"names": [], "hparams": {}, "restarts": [], "problem": str(error)}


def trend(
    library: Library,
    run_name: str,
    name: str,
    bounds: StepRange,
    latest_only: bool,
    may_sample: bool,
) -> dict[str, Any]:
    """A run's curve within a range of steps, or the ``problem`` with it."""
    try:
        run = library.run(run_name)
        files = [library.inside(path) for path in run.files(name)]
        latest_only = latest_only and bool(run.restarts)
        if files[0].suffix == ".csv" and files[0].stat().st_size > _LONG_BYTES and not latest_only:
            with suppress(ValueError):  # It is not as a logger wrote it, so the reader must see.
                return _of_long_file(_long_file(files[0]), bounds, may_sample)
        return _of_run(run.path, name, bounds, latest_only, tuple(stamps.of_files(files).items()))
    except (RecordkitError, OSError, KeyError) as error:
        return {"problem": error.args[0] if isinstance(error, KeyError) else str(error)}


def _of_long_file(file: _LongFile, bounds: StepRange, may_sample: bool) -> dict[str, Any]:
    if may_sample and file.unread_bytes > _LONG_BYTES:
        return _summed_up(file.sample(), bounds) | {"isSample": True}
    with file.lock:
        file.catch_up()
        return _summed_up(file.within(bounds), bounds)


@functools.lru_cache(1024)
def _of_run(
    path: Path, name: str, bounds: StepRange, latest_only: bool, stamp: Any
) -> dict[str, Any]:
    return _summed_up(as_stretches(*Run(path).scalars(name, latest_only=latest_only)), bounds)


def _summed_up(stretches: Array, bounds: StepRange) -> dict[str, Any]:
    """With one point more at each side of the range, so that the line reaches the edges."""
    stretches = stretches[np.argsort(stretches["step"], kind="stable")]
    start, stop = (
        stretches["step"].searchsorted(bounds[0]),
        stretches["step"].searchsorted(bounds[1], "right"),
    )
    stretches = stretches[max(start - 1, 0) : stop + 1]
    found = merged(stretches, max(math.ceil(len(stretches) / _POINTS), 1))
    with np.errstate(invalid="ignore"):
        means = found["sum"] / found["count"]
    return {
        "x": found["step"],
        "mean": means,
        "low": found["low"],
        "high": found["high"],
        "bad": found["bad_step"][~np.isnan(found["bad_step"])],
        "points": int(found["points"].sum()),
    }
