"""Reads a run folder back."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._util.dtypes import Array
from recordkit._util.names import is_partial
from recordkit.errors import FormatError, one_of
from recordkit.reading.folders import find_recordings
from recordkit.reading.recording import Recording, open_recording
from recordkit.store.histogram import Histogram
from recordkit.store.run_folder import INDEX, INDEX_VERSION, read_lines, recording_folder
from recordkit.store.scalar_file import read_scalars
from recordkit.video.clip import Clip

_SUFFIXES = {
    "scalars": (".csv",),
    "histograms": (".jsonl",),
    "videos": (".mp4", ".memmap", ".pt"),
    "images": (".png",),
    "arrays": (".npy",),
    "texts": (".txt",),
}
_SERIES = ("scalars", "histograms")


@dataclass(frozen=True)
class Entry:
    step: int
    path: Path
    info: dict[str, Any] = field(default_factory=dict)


def is_run(path: Path) -> bool:
    return (path / INDEX).is_file() or any((path / kind).is_dir() for kind in ("scalars", "videos"))


class Run:
    """What a logger wrote, by name. Lists are in step order. Open it again to see newer names."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_dir():
            raise FileNotFoundError(f"There is no run at {path}: it is not a folder.")
        if not is_run(path) and not (path / "episodes").is_dir():
            inside = ", ".join(str(each) for each in sorted(path.iterdir())[:200] if is_run(each))
            hint = f" There are runs inside it: {inside}" if inside else ""
            raise FormatError(f"{path} is not a run: it has no scalars or videos.{hint}")
        self._entries: dict[str, dict[str, list[Entry]]] = {}
        self._names: dict[tuple[str, str], str] = {}
        self._files: dict[str, dict[str, Any]] = {}
        for entry in read_lines(path / INDEX):
            if entry.get("v") != INDEX_VERSION:
                raise FormatError(f"{path / INDEX} is from a newer recordkit. Upgrade to open it.")
            if "stem" in entry:
                self._names[str(entry.get("kind")), str(entry["stem"])] = str(entry.get("name"))
            elif isinstance(entry.get("step"), int):
                self._files[str(entry.get("file"))] = entry

    def _of(self, kind: str) -> dict[str, list[Entry]]:
        """The folder is the truth, and the index only names what is there: TorchRL keeps none."""
        if kind in self._entries:
            return self._entries[kind]
        found = defaultdict(list)
        for folder, _, names in os.walk(self.path / kind):
            for path in (Path(folder, name) for name in names):
                if path.suffix not in _SUFFIXES[kind] or is_partial(path):
                    continue
                stem, step = path.relative_to(self.path / kind).with_suffix("").as_posix(), 0
                if entry := self._files.get(path.relative_to(self.path).as_posix()):
                    found[str(entry.get("name"))].append(
                        Entry(entry["step"], path, entry.get("info", {}))
                    )
                    continue
                pattern = r"(.*?)(\d+)(~\d+)?" if kind == "texts" else r"(.*)_(-?\d+)(~\d+)?"
                if kind not in _SERIES and (match := re.fullmatch(pattern, stem, re.DOTALL)):
                    stem, step = match[1], int(match[2])
                found[self._names.get((kind, stem), stem)].append(Entry(step, path))
        for entries in found.values():
            entries.sort(key=lambda entry: (entry.step, len(entry.path.name), entry.path.name))
        self._entries[kind] = dict(sorted(found.items()))
        return self._entries[kind]

    def _find(self, kind: str, name: str) -> list[Entry]:
        if name not in self._of(kind):
            present = ", ".join(list(self._of(kind))[:50]) or "none"
            hint = " Only a CSVLogger keeps them here." * (kind == "scalars" and not self._of(kind))
            raise KeyError(
                f"There are no {kind} called {name!r}. The names present are: {present}.{hint}"
            )
        return self._of(kind)[name]

    def names(self, kind: str = "scalars") -> list[str]:
        """The names under ``"scalars"``, ``"arrays"``, ``"histograms"``, ``"texts"``, ``"images"``,
        ``"clips"`` or ``"recordings"``."""
        one_of("kind", kind, [*(set(_SUFFIXES) - {"videos"}), "clips", "recordings"])
        if kind == "recordings":
            root = self.path / "episodes"
            return [folder.relative_to(root).as_posix() for folder in find_recordings(root)]
        return list(self._of("videos" if kind == "clips" else kind))

    def files(self, name: str, kind: str = "scalars") -> list[Path]:
        """Where a name's values are, for any of the kinds of ``names`` but recordings."""
        one_of("kind", kind, [*(set(_SUFFIXES) - {"videos"}), "clips"])
        return [entry.path for entry in self._find("videos" if kind == "clips" else kind, name)]

    def scalars(self, name: str) -> tuple[Array, Array]:
        """``(steps, values)``, in the order in which they were logged."""
        return read_scalars(self._find("scalars", name)[0].path)

    def arrays(self, name: str) -> list[tuple[int, Array]]:
        return [(entry.step, np.load(entry.path)) for entry in self._find("arrays", name)]

    def histograms(self, name: str) -> list[tuple[int, Histogram]]:
        lines = read_lines(self._find("histograms", name)[0].path)
        pairs = [(line.pop("step"), Histogram.from_counts(**line)) for line in lines]
        return sorted(pairs, key=lambda pair: pair[0])

    def texts(self, name: str) -> list[tuple[int, str]]:
        entries = self._find("texts", name)
        return [(entry.step, entry.path.read_bytes().decode(errors="replace")) for entry in entries]

    def images(self, name: str) -> list[tuple[int, Path]]:
        return [(entry.step, entry.path) for entry in self._find("images", name)]

    def clips(self, name: str) -> list[tuple[int, Clip]]:
        """Each clip has ``path``, ``fps``, ``info``, ``frames()`` and ``array()``."""
        entries = self._find("videos", name)
        return [
            (each.step, Clip(each.path, each.info.get("fps", 30.0), each.info)) for each in entries
        ]

    def recordings(self, name: str) -> Recording:
        """The recording that a ``TensorDictRecorder`` made under this tag."""
        listed = name in self.names("recordings")
        return open_recording(
            self.path / "episodes" / name if listed else recording_folder(self.path, name)
        )

    @property
    def hparams(self) -> dict[str, Any]:
        with suppress(FileNotFoundError):
            return dict(json.loads((self.path / "hparams.json").read_bytes()))
        return {}

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"


def open_run(path: str | os.PathLike[str]) -> Run:
    """Open a folder written by a logger of ours, or by TorchRL's ``CSVLogger``."""
    return Run(Path(path).expanduser().absolute())
