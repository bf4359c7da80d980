"""The scalars of runs, as trends that are small however many points there are."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array
from recordkit._base.values import flatten
from recordkit.errors import RecordkitError, collected_warnings
from recordkit.runs.restarts import read_restarts
from recordkit.runs.run import Run
from recordkit.runs.scalar_file import cut_warning
from recordkit.viewer import stamps
from recordkit.viewer.library import Library
from recordkit.viewer.long_curves import LONG_BYTES, LongFile, StepRange
from recordkit.viewer.thinning import POINTS, as_stretches, merged

_long_file = functools.lru_cache(256)(LongFile)


def describe_run(library: Library, name: str) -> dict[str, Any]:
    found: dict[str, Any] = {"names": [], "hparams": {}, "restarts": []}
    with collected_warnings() as problems:
        try:
            run = library.run(name)
            found |= {"names": run.names(), "restarts": [step for step, _ in run.restarts]}
            sources = [run.path / "hparams.json", *run.path.glob("texts/hparams*")]
            if all(map(library.holds, sources)):
                found["hparams"] = flatten(run.hparams, ".")
        except (RecordkitError, OSError) as error:
            problems.append(str(error))
    return found | {"problems": problems}


def trend(
    library: Library,
    run_name: str,
    name: str,
    bounds: StepRange,
    latest_only: bool,
    may_sample: bool,
) -> dict[str, Any]:
    """The ``attempts`` of a run's curve within a range of steps, and the ``problems`` with it."""
    try:
        run = library.run(run_name)
        files = [library.inside(path) for path in run.files(name)]
        latest_only = latest_only and bool(run.restarts)
        is_long = files[0].suffix == ".csv" and files[0].stat().st_size > LONG_BYTES
        if is_long and not latest_only and not _long_file(files[0]).is_odd:
            with suppress(ValueError):  # It is not as a logger wrote it, so the reader must see.
                return _of_long_file(run, _long_file(files[0]), bounds, may_sample)
        return _of_run(run.path, name, bounds, latest_only, tuple(stamps.of_files(files).items()))
    except (RecordkitError, OSError, KeyError) as error:
        problem = error.args[0] if isinstance(error, KeyError) else str(error)
        return {"attempts": [], "problems": [problem]}


def _of_long_file(run: Run, file: LongFile, bounds: StepRange, may_sample: bool) -> dict[str, Any]:
    name = file.path.relative_to(run.path).as_posix()
    sizes = [restart.sizes.get(name, 0) for restart in read_restarts(run.path)]
    restarts = sizes if sizes or run.status is not None else None
    if may_sample and file.unread_bytes > LONG_BYTES:
        return {"attempts": _lines(file.sample(restarts), bounds), "problems": [], "isSample": True}
    with file.lock:
        problems = [] if file.catch_up() else [cut_warning(file.path)]
        return {"attempts": _lines(file.attempts(bounds, restarts), bounds), "problems": problems}


@functools.lru_cache(1024)
def _of_run(
    path: Path, name: str, bounds: StepRange, latest_only: bool, stamp: Any
) -> dict[str, Any]:
    with collected_warnings() as problems:
        attempts = Run(path).attempts(name, latest_only=latest_only)
    return {
        "attempts": _lines([as_stretches(*it) for it in attempts], bounds),
        "problems": problems,
    }


def _lines(attempts: Sequence[Array], bounds: StepRange) -> list[dict[str, Any]]:
    """A line for each attempt. A later one goes back over it from its ``repeatedFrom``."""
    attempts = [attempt for attempt in attempts if len(attempt)]
    firsts = [attempt["first"].min() for attempt in attempts]
    shown = [_within(attempt, bounds) for attempt in attempts]
    points_each = sum(stretches["points"].sum() for stretches in shown) / POINTS
    return [
        _summed_up(stretches, points_each) | {"repeatedFrom": min(firsts[at + 1 :], default=None)}
        for at, stretches in enumerate(shown)
    ]


def _within(stretches: Array, bounds: StepRange) -> Array:
    """With one point more at each side of the range, so that the line reaches the edges."""
    stretches = stretches[np.argsort(stretches["step"], kind="stable")]
    steps = stretches["step"]
    start, stop = steps.searchsorted(bounds[0]), steps.searchsorted(bounds[1], "right")
    is_shown = np.zeros(len(stretches), bool)
    is_shown[start:stop] = True
    # A stretch that is beside the range was not read as points, and would be far too coarse.
    is_shown[max(start - 1, 0) : stop + 1] |= stretches["points"][max(start - 1, 0) : stop + 1] == 1
    return stretches[is_shown]


def _summed_up(stretches: Array, points_each: float) -> dict[str, Any]:
    found = stretches
    if len(stretches):
        found = merged(stretches, max(math.ceil(points_each / stretches["points"].mean()), 1))
    with np.errstate(invalid="ignore"):
        means = found["sum"] / found["count"]
    plain = {name: found[name] for name in ("first", "last", "count", "low", "high")}
    return plain | {
        "x": found["step"],
        "mean": means,
        "lowStep": found["low_step"],
        "highStep": found["high_step"],
        "bad": found["bad_step"][~np.isnan(found["bad_step"])],
    }
