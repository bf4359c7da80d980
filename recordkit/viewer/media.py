"""The media that runs have logged: clips, images, texts and histograms."""

from __future__ import annotations

import itertools
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from recordkit._base.dtypes import Array
from recordkit._base.names import finished_suffix
from recordkit.errors import FormatError, InputError, RecordkitError, collected_warnings, one_of
from recordkit.pictures.clip import DEFAULT_FPS, Clip, probe, read_unfinished, write_clip
from recordkit.pictures.encoder import Encoding
from recordkit.reading.cameras import unfinished_clips
from recordkit.reading.likeness import first_shown
from recordkit.runs.histogram import Histogram
from recordkit.runs.run import Run, logged_files
from recordkit.viewer.answers import page_within
from recordkit.viewer.library import Library, stamp_of_files

PAGE_CLIPS = 24
_FEWEST_COLUMNS = 4
_KINDS = ("images", "histograms", "texts")
_MOST_HISTOGRAMS, _BINS = 200, 48
_MOST_CHARACTERS = 100_000


# Clips, in a grid of runs by steps.


class Listed(NamedTuple):
    """A clip of a run, with the step and name that it was logged under."""

    step: int
    name: str
    clip: Clip


def listed_clips(run: Run) -> list[Listed]:
    """A run's clips in step order. One that two outputs of a logger have stored is listed once."""
    unique: dict[object, Listed] = {}
    for name in run.names("clips"):
        for step, clip in run.clips(name):
            known = repr(clip.info) if "ticks" in clip.info else _digest(clip.path)
            identity = step, known, None if "ticks" in clip.info else name
            unique.setdefault(identity, Listed(step, name, clip))
    finished = list(unique.values())
    for path in unfinished_clips(run.path):
        clip = read_unfinished(path)
        name = clip.info.get("track", path.name.rsplit(".", 3)[0])
        unique[path] = Listed(_step_of_unfinished(clip, finished), name, clip)
    return sorted(unique.values(), key=lambda listed: listed[:2])


def _step_of_unfinished(clip: Clip, finished: Sequence[Listed]) -> int:
    """An unfinished clip's training step, or the next number if its recorder numbers its clips."""
    track = [other for other in finished if other.clip.info.get("track") == clip.info.get("track")]
    if any(other.step != other.clip.info.get("global_step", other.step) for other in track):
        return max(other.step for other in track) + 1
    return int(clip.info.get("global_step", 0))


def _digest(path: Path) -> object:
    """A file's size and some bytes from its middle, which tell it from another clip of its step."""
    with suppress(OSError), path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(size // 2)
        return size, file.read(1024)
    return path


def _card(library: Library, listed: Listed) -> dict[str, object]:
    step, name, clip = listed
    known = ("total_reward", "frames", "reason", "drawn", "unfinished", "number", "global_step")
    fields = {"name": name, "step": step, "file": library.name(clip.path), "problem": None}
    fields |= {key: clip.info.get(key) for key in known}
    fields |= {"fps": clip.fps, "version": str(hash(tuple(stamp_of_files([clip.path]).items())))}
    try:
        if finished_suffix(library.inside(clip.path)) == ".mp4":
            probe(clip.path)
    except (FormatError, OSError) as error:
        is_early = clip.info.get("unfinished") and isinstance(error, FormatError)
        fields["problem"] = f"{clip.path.name} has no whole frame yet." if is_early else str(error)
    return fields


def grid(
    library: Library, runs: Sequence[str], tag: str, page: int, newest_first: bool
) -> dict[str, object]:
    """One page of the grid. Each clip goes to the column with the nearest step."""
    by_run, problems, names = {}, [], set()
    for run in runs:
        try:
            everything = listed_clips(library.run(run))
        except (RecordkitError, OSError) as error:
            problems.append(str(error))
            continue
        names |= {listed.name for listed in everything}
        if tagged := [listed for listed in everything if tag in ("", listed.name)]:
            by_run[run] = tagged
    steps = _columns([np.unique([listed.step for listed in clips]) for clips in by_run.values()])
    width = max(PAGE_CLIPS // max(len(by_run), 1), _FEWEST_COLUMNS)
    page = page_within(page, len(steps), width)
    direction = -1 if newest_first else 1
    order, rows = range(len(steps))[::direction][page * width : (page + 1) * width], []
    for run, clips in by_run.items():
        columns = np.searchsorted((steps[1:] + steps[:-1]) / 2, [listed.step for listed in clips])
        positions = (np.flatnonzero(columns == column)[::direction] for column in order)
        cells = [[_card(library, clips[at]) for at in cell] for cell in positions]
        rows.append({"run": run, "cells": cells})
    return {
        "names": sorted(names),
        "steps": [steps[column] for column in order],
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
        listed.clip.info
        for listed in listed_clips(run)
        if listed.clip.path == path and listed.clip.info.get("ticks")
    ]
    for info, folder in itertools.product(infos, sorted(run.path.glob("episodes/*"))):
        episodes = library.recording(library.name(folder))
        if (episode := first_shown(episodes, info)) is not None:
            return {"rec": library.name(folder), "id": episode.id}
    raise KeyError("This clip's episode is not stored in its run.")


def converted(path: Path, fps: float | None) -> bytes:
    """A clip of raw frames, or in a codec that the browser lacks, as an ordinary MP4."""
    clip = Clip(path, fps or DEFAULT_FPS)
    with tempfile.TemporaryDirectory() as folder:
        written = write_clip(Path(folder, "clip.mp4"), clip.frames(), clip.fps, Encoding())
        return written.path.read_bytes()


# The other media, name by name.


def listing(library: Library, runs: Sequence[str]) -> dict[str, object]:
    """The names that the runs have logged. A name's ``version`` changes when it gains a value."""
    items, problems = [], []
    for run_name in runs:
        try:
            run = library.run(run_name)
            for kind in _KINDS:
                for name in run.names(kind):
                    files = run.files(name, kind)
                    version = [len(files), files[-1].stat().st_size]
                    items.append({"kind": kind, "name": name, "run": run_name, "version": version})
            if any(run.path.glob("*tfevents*")) and not (run.path / "index.jsonl").exists():
                problems.append(
                    f"Images and texts inside the event files of {run_name} are not shown. "
                    "TensorBoard shows them."
                )
        except (RecordkitError, OSError) as error:
            problems.append(str(error))
    return {"items": items, "problems": problems}


def read(library: Library, run_name: str, kind: str, name: str, at: int) -> dict[str, object]:
    """The steps of a name, with its histograms, or with the image or text at one position."""
    one_of("kind", kind, _KINDS)
    run = library.run(run_name)
    if kind == "histograms":
        for path in run.files(name, kind):
            library.inside(path)
        with collected_warnings() as problems:
            pairs = run.histograms(name)
        if not pairs:
            raise InputError(" ".join(["It has no whole histogram yet.", *problems]))
        return _histograms(pairs) | {"problems": problems}
    entries = logged_files(run, kind, name)
    at = min(at, len(entries) - 1)
    path = library.inside(entries[at].path)
    item = {"steps": [entry.step for entry in entries], "at": at, "file": library.name(path)}
    item["problems"] = _damage_of_image(path) if kind == "images" else []
    if kind == "texts":
        with path.open(encoding="utf-8", errors="replace") as file:
            item["text"] = file.read(_MOST_CHARACTERS) + ("…" if file.read(1) else "")
    return item


def _damage_of_image(path: Path) -> list[str]:
    """A browser would show the part of a cut image that is there, and say nothing."""
    try:
        with Image.open(path) as image:
            image.verify()
    except (OSError, SyntaxError):
        return [f"{path} is damaged, as by a crash or an unfinished copy."]
    return []


def _histograms(pairs: Sequence[tuple[int, Histogram]]) -> dict[str, object]:
    """Histograms on the same bins, each as the share of its values in each bin."""
    kept = np.unique(np.linspace(0, len(pairs) - 1, _MOST_HISTOGRAMS).round().astype(int))
    steps, histograms = zip(*(pairs[at] for at in kept), strict=True)
    low = min(histogram.edges[0] for histogram in histograms)
    high = max(histogram.edges[-1] for histogram in histograms)
    edges = np.linspace(low, high if high > low else low + 1, _BINS + 1)
    shares = []
    for histogram in histograms:
        below = np.interp(edges, histogram.edges, np.append(0, histogram.counts.cumsum()))
        below[0] = 0
        shares.append(np.diff(below) / max(histogram.counts.sum(), 1))
    bad = [step for step, histogram in pairs if histogram.non_finite][:300]
    rounded = np.round(shares, 5)
    return {"steps": steps, "edges": edges, "shares": rounded, "bad": bad, "count": len(pairs)}
