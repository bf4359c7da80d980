"""The images, texts and histograms that runs have logged."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from recordkit.errors import InputError, RecordkitError, collected_warnings, one_of
from recordkit.viewer.library import Library

KINDS = ("images", "histograms", "texts")
_MOST_HISTOGRAMS, _BINS = 200, 48
_MOST_CHARACTERS = 100_000


def listing(library: Library, runs: Sequence[str]) -> dict[str, Any]:
    """``version`` differs when a name has gained a value."""
    found, problems = [], []
    for name in runs:
        try:
            run = library.run(name)
            for kind in KINDS:
                for each in run.names(kind):
                    files = run.files(each, kind)
                    version = [len(files), files[-1].stat().st_size]
                    found.append({"kind": kind, "name": each, "run": name, "version": version})
            if any(run.path.glob("*tfevents*")) and not (run.path / "index.jsonl").exists():
                problems.append(
                    f"Images and texts inside the event files of {name} are not shown. "
                    "TensorBoard shows them."
                )
        except (RecordkitError, OSError) as error:
            problems.append(str(error))
    return {"items": found, "problems": problems}


def one(library: Library, run_name: str, kind: str, name: str, at: int) -> dict[str, Any]:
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
    found = {"steps": [entry.step for entry in entries], "at": at, "file": library.name(path)}
    found["problems"] = _damage_of_image(path) if kind == "images" else []
    if kind == "texts":
        with path.open(encoding="utf-8", errors="replace") as file:
            found["text"] = file.read(_MOST_CHARACTERS) + ("…" if file.read(1) else "")
    return found


def _damage_of_image(path: Path) -> list[str]:
    """A browser would show the part of a cut image that is there, and say nothing."""
    try:
        with Image.open(path) as image:
            image.verify()
    except (OSError, SyntaxError):
        return [f"{path} is damaged, as by a crash or an unfinished copy."]
    return []


def _histograms(pairs: Sequence[tuple[int, Any]]) -> dict[str, Any]:
    """On bins that all share, as the share of the values in each."""
    kept = np.unique(np.linspace(0, len(pairs) - 1, _MOST_HISTOGRAMS).round().astype(int))
    steps, histograms = zip(*(pairs[at] for at in kept), strict=True)
    low, high = min(it.edges[0] for it in histograms), max(it.edges[-1] for it in histograms)
    edges = np.linspace(low, high if high > low else low + 1, _BINS + 1)
    shares = []
    for each in histograms:
        below = np.interp(edges, each.edges, np.append(0, each.counts.cumsum()))
        below[0] = 0
        shares.append(np.diff(below) / max(each.counts.sum(), 1))
    bad = [step for step, each in pairs if each.non_finite]
    found = {"steps": steps, "edges": edges, "shares": np.round(shares, 5), "bad": bad[:300]}
    return found | {"count": len(pairs)}
