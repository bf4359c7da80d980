"""The scalars of runs, as trends that are small however many points there are."""

from __future__ import annotations

import functools
import hashlib
import io
import itertools
import math
import os
import threading
import zipfile
from collections.abc import Hashable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from recordkit._base.dtypes import Array
from recordkit._base.values import flatten
from recordkit.errors import RecordkitError, collected_warnings
from recordkit.replay import cache
from recordkit.runs.restarts import MOST_UNLOGGED, attempt_starts, read_restarts, rows_that_go_back
from recordkit.runs.run import Run
from recordkit.runs.scalar_file import cut_warning, parse_rows
from recordkit.viewer.library import Library, stamp_of_files

# How many points a curve is drawn with.
_POINTS = 400
# Consecutive points of a curve, summed up. ``count`` counts the finite ones, ``bad_step`` is the
# step of the first that is not finite, or NaN, and ``step`` is the mean step of them all.
_STRETCH = np.dtype(
    [(name, "f8") for name in ("first", "last", "step", "points", "count", "sum", "low", "high")]
    + [(name, "f8") for name in ("bad_step", "low_step", "high_step")]
)
# A file above this size is read as a LongFile.
LONG_BYTES = 1 << 19
# Parsing holds the GIL, so other requests get their turn between pieces.
_PIECE_BYTES = 1 << 18
_STRETCH_ROWS = 128
_SAMPLES, _SAMPLE_BYTES = 400, 512
# The first and the last step to show.
StepRange = tuple[float, float]


def _as_columns(steps: Array, values: Array) -> dict[str, Array]:
    """The fields of a stretch for each point. Merging these is quicker than merging stretches."""
    steps, is_finite = steps.astype(float), np.isfinite(values)
    finite = np.where(is_finite, values, np.nan)
    return dict.fromkeys(("first", "last", "step", "low_step", "high_step"), steps) | {
        "points": np.ones(len(steps)),
        "count": is_finite * 1.0,
        "sum": np.where(is_finite, values, 0),
        "low": finite,
        "high": finite,
        "bad_step": np.where(is_finite, np.nan, steps),
    }


def _as_stretches(steps: Array, values: Array) -> Array:
    """A stretch for each point."""
    stretches = np.empty(len(steps), _STRETCH)
    for name, column in _as_columns(steps, values).items():
        stretches[name] = column
    return stretches


def _merged(stretches: Array | dict[str, Array], size: int) -> Array:
    """Merge each ``size`` consecutive stretches into one."""
    count = len(stretches["step"])
    starts = np.arange(0, count, size)
    result = np.empty(len(starts), _STRETCH)
    merges: dict[str, np.ufunc] = {"points": np.add, "count": np.add, "sum": np.add}
    merges |= {"first": np.fmin, "low": np.fmin, "bad_step": np.fmin}
    merges |= {"last": np.fmax, "high": np.fmax}
    with np.errstate(over="ignore"):
        for name, merge in merges.items():
            result[name] = merge.reduceat(stretches[name], starts)
    for name in ("low", "high"):
        # Where several have the extreme value, any of their steps will do.
        extremes = np.flatnonzero(stretches[name] == result[name].repeat(size)[:count])[::-1]
        result[f"{name}_step"] = np.nan
        result[f"{name}_step"][extremes // size] = stretches[f"{name}_step"][extremes]
    weighted = stretches["step"] * stretches["points"]
    result["step"] = np.add.reduceat(weighted, starts) / result["points"]
    return result


class LongFile:
    """A long CSV file of one scalar, summed up as stretches, with the offset of each one's rows.

    The stretches are cached on disk, so that the next viewer need not read the file again. Rows
    that are not as a logger writes them give a ValueError.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, threading.Lock()
        self._cache_name = f"{hashlib.sha256(os.fsencode(path)).hexdigest()[:32]}.curve"
        # Whether the last reading met a row that only ``Run``'s full reader can judge.
        self.is_odd = False
        self._start_over()
        with suppress(ValueError, KeyError, EOFError, zipfile.BadZipFile):
            self._load(np.load(io.BytesIO(cache.read(self._cache_name))))

    def _start_over(self) -> None:
        self._stretches, self._offsets = np.zeros(0, _STRETCH), np.zeros(1, np.int64)
        # The offsets of the first few rows whose step is below that of the row before.
        self.backwards = np.zeros(0, np.int64)
        # The last rows that were read, and the file's inode, size and time of change then.
        self._tail, self._stamp = b"", (0, 0, 0)

    def _load(self, saved: np.lib.npyio.NpzFile) -> None:
        parts = [saved[name] for name in ("stretches", "offsets", "backwards", "tail", "stamp")]
        if parts[0].dtype == _STRETCH:
            self._stretches, self._offsets, self.backwards = parts[:3]
            self._tail, self._stamp = parts[3].tobytes(), tuple(parts[4].tolist())

    def _save(self) -> None:
        np.savez(
            packed := io.BytesIO(),
            stretches=self._stretches,
            offsets=self._offsets,
            backwards=self.backwards,
            tail=np.frombuffer(self._tail, np.uint8),
            stamp=np.array(self._stamp, np.uint64),
        )
        cache.write(self._cache_name, packed.getvalue())

    @property
    def unread_bytes(self) -> int:
        return self.path.stat().st_size - int(self._offsets[-1])

    def catch_up(self) -> bool:
        """Read the new rows. Returns whether the file ends in a whole row."""
        with self.path.open("rb") as file:
            status = os.fstat(file.fileno())
            stamp = status.st_ino, status.st_size, status.st_mtime_ns
            has_grown = stamp[0] == self._stamp[0] and stamp[1] > self._stamp[1]
            file.seek(self._offsets[-1] - len(self._tail))
            if file.read(len(self._tail)) != self._tail or not (has_grown or stamp == self._stamp):
                self._start_over()  # It was cut, edited, or written anew.
                file.seek(0)
            unread = self.unread_bytes
            try:
                is_whole, self.is_odd = self._read_on(file), False
            except ValueError:
                self.is_odd = True
                raise
        self._stamp = stamp
        if unread > LONG_BYTES:
            self._save()
        return is_whole

    def _read_on(self, file: io.BufferedReader) -> bool:
        stretches, offsets, backwards = [self._stretches], [self._offsets], [self.backwards]
        tail = self._tail
        while piece := (data := file.read(_PIECE_BYTES))[: data.rfind(b"\n") + 1]:
            ends = np.flatnonzero(np.frombuffer(piece, np.uint8) == ord("\n")) + 1
            steps, values = parse_rows(piece)
            if len(steps) != len(ends):
                raise ValueError("it has empty rows")
            stretches.append(_merged(_as_columns(steps, values), _STRETCH_ROWS))
            before = int(tail.splitlines()[-1].partition(b",")[0]) if tail else steps[0]
            row_starts = offsets[-1][-1] + np.append(0, ends[:-1])
            backwards.append(row_starts[np.diff(steps, prepend=before) < 0][: MOST_UNLOGGED + 1])
            stops = np.append(ends[_STRETCH_ROWS - 1 : -1 : _STRETCH_ROWS], ends[-1])
            offsets.append(offsets[-1][-1] + stops)
            tail = piece[-256:]
            file.seek(offsets[-1][-1])
        if len(data) == _PIECE_BYTES:
            raise ValueError("its rows do not end in newlines")
        self._stretches, self._offsets = np.concatenate(stretches), np.concatenate(offsets)
        self.backwards, self._tail = np.concatenate(backwards)[: MOST_UNLOGGED + 1], tail
        return not data

    def attempts(self, bounds: StepRange, starts: Sequence[int]) -> list[Array]:
        """The stretches of each attempt near a range of steps, or its points if those are few.

        ``starts`` has an offset into the first row of each attempt after the first.
        """
        stretches = self._stretches
        is_near = (stretches["last"] >= bounds[0]) & (stretches["first"] <= bounds[1])
        is_coarse, attempts = is_near.sum() > _POINTS, []
        with self.path.open("rb") as file:
            row_starts = [_row_start(file, offset) for offset in starts]
            for start, stop in itertools.pairwise([0, *row_starts, self._offsets[-1]]):
                edges = np.clip(self._offsets, start, stop)
                is_own = np.diff(edges) > 0
                is_whole = is_own & (np.diff(edges) == np.diff(self._offsets))
                is_read = is_own & (~is_whole | (is_near & ~is_coarse))
                spans = (edges[at : at + 2] for at in np.flatnonzero(is_read))
                rows = b"".join(_between(file, *span) for span in spans)
                points = [_as_stretches(*parse_rows(rows))] if rows else []
                attempts.append(np.concatenate([stretches[is_own & ~is_read], *points]))
        return attempts

    def sample(self, offsets: Sequence[int]) -> tuple[Array, list[int]]:
        """Some points to show until all are read, and how many of them precede each offset."""
        pieces = {}  # By the offset of its first row.
        with self.path.open("rb") as file:
            last = self.path.stat().st_size - _SAMPLE_BYTES
            for start in np.linspace(0, last, _SAMPLES).astype(int).tolist():
                data = _between(file, start, start + _SAMPLE_BYTES)
                skipped = data.find(b"\n") + 1 if start else 0
                pieces[start + skipped] = data[skipped : data.rfind(b"\n") + 1]
        steps, values = parse_rows(b"".join(pieces.values()))

        def rows_before(size: int) -> int:
            return sum(rows.count(b"\n", 0, max(size - at, 0)) for at, rows in pieces.items())

        return _as_stretches(steps, values), [*map(rows_before, offsets)]


def _between(file: io.BufferedReader, start: int, stop: int) -> bytes:
    file.seek(start)
    return file.read(stop - start)


def _row_start(file: io.BufferedReader, offset: int) -> int:
    """Where the row at ``offset`` starts. A restart writes over a row that a kill cut short."""
    first = max(offset - _SAMPLE_BYTES, 0)
    return first + _between(file, first, offset).rfind(b"\n") + 1


_long_file = functools.lru_cache(256)(LongFile)


def describe_run(library: Library, name: str) -> dict[str, object]:
    about: dict[str, object] = {"names": [], "hparams": {}, "restarts": []}
    with collected_warnings() as problems:
        try:
            run = library.run(name)
            about |= {"names": run.names(), "restarts": [step for step, _ in run.restarts]}
            sources = [run.path / "hparams.json", *run.path.glob("texts/hparams*")]
            if all(map(library.holds, sources)):
                about["hparams"] = flatten(run.hparams, ".")
        except (RecordkitError, OSError) as error:
            problems.append(str(error))
    return about | {"problems": problems}


def trend(
    library: Library,
    run_name: str,
    name: str,
    bounds: StepRange,
    latest_only: bool,
    may_sample: bool,
) -> dict[str, object]:
    """The ``attempts`` of a run's curve within a range of steps, and the ``problems`` with it."""
    try:
        run = library.run(run_name)
        files = [library.inside(path) for path in run.files(name)]
        latest_only = latest_only and bool(run.restarts)
        is_long = files[0].suffix == ".csv" and files[0].stat().st_size > LONG_BYTES
        if is_long and not latest_only and not _long_file(files[0]).is_odd:
            with suppress(ValueError):  # It is not as a logger wrote it, so ``Run`` must read it.
                return _of_long_file(run, _long_file(files[0]), bounds, may_sample)
        return _of_run(run.path, name, bounds, latest_only, tuple(stamp_of_files(files).items()))
    except (RecordkitError, OSError, KeyError) as error:
        problem = error.args[0] if isinstance(error, KeyError) else str(error)
        return {"attempts": [], "problems": [problem]}


def _of_long_file(
    run: Run, file: LongFile, bounds: StepRange, may_sample: bool
) -> dict[str, object]:
    name = file.path.relative_to(run.path).as_posix()
    sizes = [restart.sizes.get(name, 0) for restart in read_restarts(run.path)]
    is_ours = run.status is not None
    if may_sample and file.unread_bytes > LONG_BYTES:
        points, rows = file.sample(sizes)
        starts = attempt_starts(rows, rows_that_go_back(points["step"]), is_ours)
        lines = _lines(np.split(points, starts), bounds)
        return {"attempts": lines, "problems": [], "isSample": True}
    with file.lock:
        problems = [] if file.catch_up() else [cut_warning(file.path)]
        starts = attempt_starts(sizes, file.backwards.tolist(), is_ours)
        return {"attempts": _lines(file.attempts(bounds, starts), bounds), "problems": problems}


@functools.lru_cache(1024)
def _of_run(
    path: Path, name: str, bounds: StepRange, latest_only: bool, stamp: Hashable
) -> dict[str, object]:
    """Read a whole curve. ``stamp`` is only for the cache, and differs once the files change."""
    with collected_warnings() as problems:
        attempts = Run(path).attempts(name, latest_only=latest_only)
    stretches = [_as_stretches(*attempt) for attempt in attempts]
    return {"attempts": _lines(stretches, bounds), "problems": problems}


def _lines(attempts: Sequence[Array], bounds: StepRange) -> list[dict[str, object]]:
    """A line for each attempt, with ``repeatedFrom``: the step from which a later one redid it."""
    attempts = [attempt for attempt in attempts if len(attempt)]
    firsts = [attempt["first"].min() for attempt in attempts]
    shown = [_within(attempt, bounds) for attempt in attempts]
    points_each = sum(stretches["points"].sum() for stretches in shown) / _POINTS
    return [
        _summed_up(stretches, points_each) | {"repeatedFrom": min(firsts[at + 1 :], default=None)}
        for at, stretches in enumerate(shown)
    ]


def _within(stretches: Array, bounds: StepRange) -> Array:
    """The stretches in a range, and a point more at each side, so the line reaches the edges."""
    stretches = stretches[np.argsort(stretches["step"], kind="stable")]
    steps = stretches["step"]
    start, stop = steps.searchsorted(bounds[0]), steps.searchsorted(bounds[1], "right")
    is_shown = np.zeros(len(stretches), bool)
    is_shown[start:stop] = True
    # A stretch that is beside the range was not read as points, and would be far too coarse.
    is_shown[max(start - 1, 0) : stop + 1] |= stretches["points"][max(start - 1, 0) : stop + 1] == 1
    return stretches[is_shown]


def _summed_up(stretches: Array, points_each: float) -> dict[str, object]:
    """The columns of a line whose stretches have about ``points_each`` points."""
    if len(stretches):
        stretches = _merged(stretches, max(math.ceil(points_each / stretches["points"].mean()), 1))
    with np.errstate(invalid="ignore"):
        means = stretches["sum"] / stretches["count"]
    return {
        **{name: stretches[name] for name in ("first", "last", "count", "low", "high")},
        "x": stretches["step"],
        "mean": means,
        "lowStep": stretches["low_step"],
        "highStep": stretches["high_step"],
        "bad": stretches["bad_step"][~np.isnan(stretches["bad_step"])],
    }
