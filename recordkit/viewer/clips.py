"""The clips of runs, in a grid of runs by steps."""

from __future__ import annotations

import itertools
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from recordkit._base.dtypes import Array
from recordkit._base.names import finished_suffix
from recordkit.errors import FormatError, RecordkitError
from recordkit.pictures.clip import DEFAULT_FPS, Clip, probe, read_unfinished, write_clip
from recordkit.pictures.encoder import Encoding
from recordkit.reading.cameras import unfinished_clips
from recordkit.reading.likeness import first_shown
from recordkit.runs.run import Run
from recordkit.viewer.library import Library, stamp_of_files
from recordkit.viewer.table import page_within

PAGE_CLIPS = 24
_FEWEST_COLUMNS = 4


class Listed(NamedTuple):
    """A clip of a run, with the step and name that it was logged under."""

    step: int
    name: str
    clip: Clip


def listed_clips(run: Run) -> list[Listed]:
    """In step order. A clip that two outputs of a logger have stored is there once."""
    found: dict[Any, Listed] = {}
    for name in run.names("clips"):
        for step, clip in run.clips(name):
            known = repr(clip.info) if "ticks" in clip.info else _digest(clip.path)
            identity = step, known, None if "ticks" in clip.info else name
            found.setdefault(identity, Listed(step, name, clip))
    finished = list(found.values())
    for path in unfinished_clips(run.path):
        clip = read_unfinished(path)
        name = clip.info.get("track", path.name.rsplit(".", 3)[0])
        found[path] = Listed(_step_of_unfinished(clip, finished), name, clip)
    return sorted(found.values(), key=lambda each: each[:2])


def _step_of_unfinished(clip: Clip, finished: Sequence[Listed]) -> int:
    """Its training step, unless its recorder numbers its clips: then the next number."""
    own = [it for it in finished if it.clip.info.get("track") == clip.info.get("track")]
    if any(it.step != it.clip.info.get("global_step", it.step) for it in own):
        return max(it.step for it in own) + 1
    return int(clip.info.get("global_step", 0))


def _digest(path: Path) -> Any:
    """Its size and some bytes from its middle, which tell it from another clip of its step."""
    with suppress(OSError), path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(size // 2)
        return size, file.read(1024)
    return path


def card(library: Library, listed: Listed) -> dict[str, Any]:
    step, name, clip = listed
    known = ("total_reward", "frames", "reason", "drawn", "unfinished", "number", "global_step")
    found = {"name": name, "step": step, "file": library.name(clip.path), "problem": None}
    found |= {key: clip.info.get(key) for key in known}
    found |= {"fps": clip.fps, "version": str(hash(tuple(stamp_of_files([clip.path]).items())))}
    try:
        if finished_suffix(library.inside(clip.path)) == ".mp4":
            probe(clip.path)
    except (FormatError, OSError) as error:
        is_early = clip.info.get("unfinished") and isinstance(error, FormatError)
        found["problem"] = f"{clip.path.name} has no whole frame yet." if is_early else str(error)
    return found


def grid(
    library: Library, runs: Sequence[str], tag: str, page: int, newest_first: bool
) -> dict[str, Any]:
    """Each clip goes to the column with the nearest step."""
    by_run, problems, names = {}, [], set()
    for run in runs:
        try:
            everything = listed_clips(library.run(run))
        except (RecordkitError, OSError) as error:
            problems.append(str(error))
            continue
        names |= {each.name for each in everything}
        if found := [each for each in everything if tag in ("", each.name)]:
            by_run[run] = found
    steps = _columns([np.unique([it.step for it in found]) for found in by_run.values()])
    width = max(PAGE_CLIPS // max(len(by_run), 1), _FEWEST_COLUMNS)
    page = page_within(page, len(steps), width)
    order = range(len(steps))[:: -1 if newest_first else 1][page * width : (page + 1) * width]
    rows = []
    for run, found in by_run.items():
        columns = np.searchsorted((steps[1:] + steps[:-1]) / 2, [each.step for each in found])
        cells = [[card(library, found[at]) for at in np.flatnonzero(columns == it)] for it in order]
        rows.append({"run": run, "cells": [it[:: -1 if newest_first else 1] for it in cells]})
    return {
        "names": sorted(names),
        "steps": [steps[each] for each in order],
        "rows": rows,
        "matching": len(steps),
        "page": page,
        "pageRows": width,
        "problems": problems,
    }


def _columns(steps_by_run: Sequence[Array]) -> Array:
    """The steps of the run with the most, and those of the others that are near to none of them."""
    columns, *others = sorted(steps_by_run, key=len, reverse=True) or [np.zeros(0)]
    reach = np.median(np.diff(columns)) / 2 if len(columns) > 1 else 0
    for steps in others:
        near = columns.searchsorted(steps + reach, "right") - columns.searchsorted(steps - reach)
        columns = np.union1d(columns, steps[near == 0])
    return columns


def episode_of(library: Library, run_name: str, file: str) -> dict[str, str]:
    """The first stored episode that a clip shows."""
    run, path = library.run(run_name), library.inside(file)
    infos = [
        each.clip.info
        for each in listed_clips(run)
        if each.clip.path == path and each.clip.info.get("ticks")
    ]
    for info, folder in itertools.product(infos, sorted(run.path.glob("episodes/*"))):
        episodes = library.recording(library.name(folder))
        if (found := first_shown(episodes, info)) is not None:
            return {"rec": library.name(folder), "id": found.id}
    raise KeyError("This clip's episode is not stored in its run.")


def converted(path: Path, fps: float | None) -> bytes:
    """A clip of raw frames, or in a codec that the browser lacks, as an ordinary MP4."""
    clip = Clip(path, fps or DEFAULT_FPS)
    with tempfile.TemporaryDirectory() as folder:
        return write_clip(
            Path(folder, "clip.mp4"), clip.frames(), clip.fps, Encoding()
        ).path.read_bytes()
