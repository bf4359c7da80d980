"""Reads a run folder back."""

from __future__ import annotations

import ast
import functools
import json
import os
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array
from recordkit._base.journal import read_lines
from recordkit._base.names import is_partial
from recordkit.errors import FormatError, one_of, warn
from recordkit.pictures.clip import Clip, own_fps
from recordkit.reading.folders import (
    DROPPED,
    HPARAMS,
    INDEX,
    INDEX_VERSION,
    find_recordings,
    stored_files,
)
from recordkit.reading.recording import Recording, open_recording
from recordkit.runs import events
from recordkit.runs.experiments import hparams_by_start
from recordkit.runs.folder import read_json, recording_folder
from recordkit.runs.histogram import Histogram
from recordkit.runs.restarts import Restart, attempt_starts, read_restarts, rows_that_go_back
from recordkit.runs.scalar_file import read_scalars
from recordkit.runs.status import Status, status_of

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
class LoggedFile:
    """One file that was logged under a name, with its step and what the index says of it."""

    step: int
    path: Path
    info: dict[str, Any] = field(default_factory=dict)


def _literal(text: str) -> object:
    """The value that Python printed as ``text``, or the text itself if it is no literal."""
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return json.loads(json.dumps(ast.literal_eval(text)))
    return text


def is_run(path: Path) -> bool:
    has_folders = any((path / kind).is_dir() for kind in ("scalars", "videos"))
    return has_folders or (path / INDEX).is_file() or bool(events.event_files(path))


class Run:
    """A run's folder, read back: what a logger wrote, by name.

    Lists are in step order. Open it again to see newer names.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_dir():
            raise FileNotFoundError(f"There is no run at {path}: it is not a folder.")
        if not is_run(path) and not (path / "episodes").is_dir():
            inside = ", ".join(map(str, filter(is_run, sorted(path.iterdir())[:200])))
            hint = f" There are runs inside it: {inside}" if inside else ""
            raise FormatError(f"{path} is not a run: it has no scalars or videos.{hint}")
        self._files_by_kind: dict[str, dict[str, list[LoggedFile]]] = {}
        self._names: dict[tuple[str, str], str] = {}
        self._indexed_files = stored_files(path)
        for entry in read_lines(path / INDEX):
            if entry.get("v") != INDEX_VERSION:
                raise FormatError(f"{path / INDEX} is from a newer recordkit. Upgrade to open it.")
            if "stem" in entry:
                self._names[str(entry.get("kind")), str(entry["stem"])] = str(entry.get("name"))

    @functools.cached_property
    def _event_files(self) -> list[events.EventFile]:
        files = events.read_events(self.path)
        for file in files:
            if file.is_damaged:
                warn(f"{file.path} is damaged at byte {file.offset:,}. The rest is left out.")
            elif file.is_cut and self.status != "running":
                warn(f"{file.path} ends in a part of a record, which is left out.")
        return files

    def _files_by_name(self, kind: str) -> dict[str, list[LoggedFile]]:
        """List the files of one kind. The index only adds their names, since TorchRL keeps none."""
        if kind in self._files_by_kind:
            return self._files_by_kind[kind]
        by_name = defaultdict(list)
        for folder, _, names in os.walk(self.path / kind):
            for path in (Path(folder, name) for name in names):
                if path.suffix not in _SUFFIXES[kind] or is_partial(path):
                    continue
                stem, step = path.relative_to(self.path / kind).with_suffix("").as_posix(), 0
                if entry := self._indexed_files.get(path.relative_to(self.path).as_posix()):
                    indexed = LoggedFile(entry["step"], path, entry.get("info", {}))
                    by_name[str(entry.get("name"))].append(indexed)
                    continue
                pattern = r"(.*?)(\d+)(~\d+)?" if kind == "texts" else r"(.*)_(-?\d+)(~\d+)?"
                if kind not in _SERIES and (match := re.fullmatch(pattern, stem, re.DOTALL)):
                    stem, step = match[1], int(match[2])
                by_name[self._names.get((kind, stem), stem)].append(LoggedFile(step, path))
        if kind in _SERIES:
            with_own_file = set(by_name)  # A file of our own is more exact, if there are both.
            for file in self._event_files:
                logged = file.scalars if kind == "scalars" else file.histograms
                for name in logged.keys() - with_own_file:
                    by_name[name].append(LoggedFile(len(by_name[name]), file.path))
        for entries in by_name.values():
            entries.sort(key=lambda entry: (entry.step, len(entry.path.name), entry.path.name))
        self._files_by_kind[kind] = dict(sorted(by_name.items()))
        return self._files_by_kind[kind]

    def names(self, kind: str = "scalars") -> list[str]:
        """The names that were logged, of one ``kind``.

        That is ``"scalars"``, ``"arrays"``, ``"histograms"``, ``"texts"``, ``"images"``,
        ``"clips"`` or ``"recordings"``.
        """
        one_of("kind", kind, [*(set(_SUFFIXES) - {"videos"}), "clips", "recordings"])
        if kind == "recordings":
            root = self.path / "episodes"
            return [folder.relative_to(root).as_posix() for folder in find_recordings(root)]
        return list(self._files_by_name("videos" if kind == "clips" else kind))

    def files(self, name: str, kind: str = "scalars") -> list[Path]:
        """The files that hold ``name``. ``kind`` is as for ``names``, except ``"recordings"``."""
        one_of("kind", kind, [*(set(_SUFFIXES) - {"videos"}), "clips"])
        entries = logged_files(self, "videos" if kind == "clips" else kind, name)
        return [entry.path for entry in entries]

    def scalars(self, name: str, *, latest_only: bool = False) -> tuple[Array, Array]:
        """The ``(steps, values)`` of the scalar ``name``, in the order in which they were logged.

        With ``latest_only``, what a restart has gone back over is left out.
        """
        restarts = read_restarts(self.path) if latest_only else []
        steps, values, _ = self._series(name, restarts, latest_only)
        return steps, values

    def attempts(self, name: str, *, latest_only: bool = False) -> list[tuple[Array, Array]]:
        """The ``(steps, values)`` of ``name`` for each start of the run that logged any, in order.

        In another tool's run, a new attempt begins wherever the step goes back.
        """
        steps, values, rows = self._series(name, read_restarts(self.path), latest_only)
        rows = attempt_starts(rows, rows_that_go_back(steps), self.status is not None)
        parts = zip(np.split(steps, rows), np.split(values, rows), strict=True)
        return [part for part in parts if len(part[0])]

    def _series(
        self, name: str, restarts: list[Restart], latest_only: bool
    ) -> tuple[Array, Array, list[int]]:
        """A scalar's steps and values, and how many of those points precede each restart."""
        path = logged_files(self, "scalars", name)[0].path
        if path.suffix == ".csv":
            csv_name = path.relative_to(self.path).as_posix()
            data = path.read_bytes() if restarts else b""
            rows = [data.count(b"\n", 0, restart.sizes.get(csv_name, 0)) for restart in restarts]
            steps, values = read_scalars(path)
        else:
            parts = [file.series(name) for file in self._event_files if name in file.scalars]
            steps, values, times = map(np.concatenate, zip(*parts, strict=True))
            rows = [int((times < restart.time).sum()) for restart in restarts]
        is_kept = np.ones(len(steps), bool)
        for restart, row in zip(restarts, rows, strict=True) if latest_only else ():
            # A restart abandons what is past its start_step, and what it has logged over.
            if (last_kept := restart.last_step_kept(name)) is not None:
                is_kept[:row] &= steps[:row] <= last_kept
            if row < len(steps):
                is_kept[:row] &= steps[:row] < steps[row:].min()
        return steps[is_kept], values[is_kept], [int(is_kept[:row].sum()) for row in rows]

    def arrays(self, name: str) -> list[tuple[int, Array]]:
        """A ``(step, array)`` for each array that was logged under ``name``."""
        return [(entry.step, np.load(entry.path)) for entry in logged_files(self, "arrays", name)]

    def histograms(self, name: str) -> list[tuple[int, Histogram]]:
        """A ``(step, Histogram)`` for each histogram that was logged under ``name``."""
        path = logged_files(self, "histograms", name)[0].path
        if path.suffix == ".jsonl":
            pairs = [(line.pop("step"), Histogram.from_counts(**line)) for line in read_lines(path)]
            if self.status != "running" and len(pairs) < len(path.read_bytes().splitlines()):
                warn(f"{path} is damaged: a histogram was cut short, and is left out.")
        else:
            pairs = [pair for file in self._event_files for pair in file.histograms.get(name, ())]
        return sorted(pairs, key=lambda pair: pair[0])

    def texts(self, name: str) -> list[tuple[int, str]]:
        """A ``(step, text)`` for each text that was logged under ``name``."""
        entries = logged_files(self, "texts", name)
        return [(entry.step, entry.path.read_bytes().decode(errors="replace")) for entry in entries]

    def images(self, name: str) -> list[tuple[int, Path]]:
        """A ``(step, path)`` for each image that was logged under ``name``, as a PNG file."""
        return [(entry.step, entry.path) for entry in logged_files(self, "images", name)]

    def clips(self, name: str) -> list[tuple[int, Clip]]:
        """A ``(step, Clip)`` for each clip that was logged under ``name``.

        Each clip has ``path``, ``fps``, ``info``, ``frames()`` and ``array()``.
        """
        entries = logged_files(self, "videos", name)
        return [
            (entry.step, Clip(entry.path, entry.info.get("fps") or own_fps(entry.path), entry.info))
            for entry in entries
        ]

    def recordings(self, name: str) -> Recording:
        """The episodes that were recorded under the tag ``name``, such as ``"train"``."""
        listed = name in self.names("recordings")
        return open_recording(
            self.path / "episodes" / name if listed else recording_folder(self.path, name)
        )

    @property
    def restarts(self) -> list[tuple[int, float]]:
        """For each time that the run was resumed, the step that it went on from, and the time."""
        return [(restart.step, restart.time) for restart in read_restarts(self.path)]

    @property
    def status(self) -> Status | None:
        """``"running"``, ``"finished"``, ``"failed"`` or ``"killed"``, as it is now.

        It is None for a folder that no logger of ours has written.
        """
        return status_of(self.path)

    @property
    def dropped(self) -> list[dict[str, Any]]:
        """What a budget or ``prune`` has deleted, as a dict for each shard or clip.

        Each has its ``time``, ``path``, ``bytes`` and ``why``, and ``clips``, or ``episodes`` with
        the ``first_step`` and ``last_step`` of their starts.
        """
        return list(read_lines(self.path / DROPPED))

    @property
    def hparams(self) -> dict[str, Any]:
        """What was given to ``log_hparams``, or an empty dict."""
        if (self.path / INDEX).exists() or "hparams" not in self.names("texts"):
            return read_json(self.path / HPARAMS)
        # TorchRL's CSVLogger writes them as a text, with a line for each.
        lines = (line.partition(": ") for line in self.texts("hparams")[-1][1].splitlines())
        return {name: _literal(value) for name, colon, value in lines if colon}

    @property
    def hparams_by_start(self) -> dict[int, dict[str, Any]]:
        """The hyperparameters that each start logged, by dotted name. The first start is 0."""
        return hparams_by_start(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"


def logged_files(run: Run, kind: str, name: str) -> list[LoggedFile]:
    """The files that hold a name, with their steps, or a KeyError that lists the names."""
    if name not in (by_name := run._files_by_name(kind)):
        present = ", ".join(list(by_name)[:50]) or "none"
        raise KeyError(f"There are no {kind} called {name!r}. The names present are: {present}.")
    return by_name[name]


def open_run(path: str | os.PathLike[str]) -> Run:
    """Open the run at ``path``, to read back what was logged.

    The folder may be written by a logger of ours, by TorchRL's ``CSVLogger``, or for TensorBoard.
    """
    return Run(Path(path).expanduser().absolute())
