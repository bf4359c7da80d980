"""The images, texts and histograms that runs have logged."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from recordkit.errors import InputError, RecordkitError, collected_warnings, one_of
from recordkit.runs.histogram import Histogram
from recordkit.viewer.library import Library

KINDS = ("images", "histograms", "texts")
_MOST_HISTOGRAMS, _BINS = 200, 48
_MOST_CHARACTERS = 100_000


def listing(library: Library, runs: Sequence[str]) -> dict[str, object]:
    """The names that the runs have logged. A name's ``version`` changes when it gains a value."""
    items, problems = [], []
    for run_name in runs:
        try:
            run = library.run(run_name)
            for kind in KINDS:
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
    one_of("kind", kind, KINDS)
    run = library.run(run_name)
    if kind == "histograms":
        for path in run.files(name, kind):
            library.inside(path)
        with collected_warnings() as problems:
            pairs = run.histograms(name)
        if not pairs:
            raise InputError(" ".join(["It has no whole histogram yet.", *problems]))
        return _histograms(pairs) | {"problems": problems}
    entries = run._find(kind, name)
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
