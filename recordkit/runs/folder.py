"""The run folder: where each name's files go, and the index that maps them back."""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from recordkit._base.journal import append_line, read_lines
from recordkit._base.leases import locked
from recordkit._base.names import finished_suffix, naming, publish, replace, safe_stem, scratch_file
from recordkit.reading.folders import INDEX, INDEX_VERSION, STATE
from recordkit.runs import scalar_file
from recordkit.runs.histogram import Histogram
from recordkit.runs.writers import Writer

_MAX_OPEN = 128
_APPEND = os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)


def recording_folder(run_dir: Path, tag: str) -> Path:
    return run_dir / "episodes" / safe_stem(tag)


def read_json(path: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}


def write_json(path: Path, content: Mapping[str, object]) -> None:
    with scratch_file(path.parent, "json", ".json") as scratch, naming(path):
        scratch.write_text(json.dumps(content, indent=1))
        replace(scratch, path)


def update_state(run: Path, changes: Callable[[dict[str, Any]], dict[str, object]]) -> None:
    """Update ``run.json`` with what ``changes`` returns for it. Other writers' entries stay."""
    with locked(run / STATE):
        old = read_json(run / STATE)
        if (state := old | changes(old)) != old:
            write_json(run / STATE, state)


class RunFolder:
    """The writer of a run's folder: its scalars, histograms, logged files and their index.

    The caller holds the logger's lock. Several processes may share a folder. On one machine their
    appends are atomic. When ``writer`` has neighbours on another, each append takes a lock.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.writer: Writer | None = None
        # The names whose current values another logger has just written into this folder.
        self.written_already: Collection[str] = ()
        self.next_steps: dict[tuple[str, str], int] = {}
        self._stems: dict[tuple[str, str], str] = {}
        self._folded_stems: set[tuple[str, str]] = set()
        self._descriptors: dict[str, int] = {}
        self._deleted_file: str | None = None
        self._scalar_files: dict[str, str] = {}
        for entry in read_lines(path / INDEX):
            key = (str(entry.get("kind")), str(entry.get("name")))
            if isinstance(entry.get("stem"), str):
                self._assign_stem(key, distinct=entry["stem"] != safe_stem(key[1]))
            elif isinstance(entry.get("step"), int):
                self.next_steps[key] = max(self.next_steps.get(key, 0), entry["step"] + 1)

    def _assign_stem(self, key: tuple[str, str], *, distinct: bool) -> str:
        stem = self._stems[key] = safe_stem(key[1], distinct=distinct)
        self._folded_stems.add((key[0], stem.casefold()))
        return stem

    def _is_stem_taken(self, kind: str, name: str) -> bool:
        return (kind, safe_stem(name).casefold()) in self._folded_stems

    def stem(self, kind: str, name: str) -> str:
        """A name's path, as ``kind/stem``. It is unique even on a file system that ignores case."""
        stem = self._stems.get((kind, name))
        if stem is None:
            distinct = self._is_stem_taken(kind, name)
            self._add_to_index(
                {"kind": kind, "name": name, "stem": safe_stem(name, distinct=distinct)}
            )
            stem = self._assign_stem((kind, name), distinct=distinct)
        return f"{kind}/{stem}"

    def last_step(self, kind: str, name: str) -> int | None:
        """The step of the last scalar or histogram of this name, or None if there is none."""
        if (kind, name) not in self._stems and self._is_stem_taken(kind, name):
            return None  # Where case doesn't count, the file would be another name's.
        stem = f"{kind}/{self._stems.get((kind, name)) or safe_stem(name)}"
        if kind == "scalars":
            return scalar_file.last_step(self.path / f"{stem}.csv")
        lines = read_lines(self.path / f"{stem}.jsonl") if kind == "histograms" else ()
        return max((line["step"] for line in lines if type(line.get("step")) is int), default=None)

    def _scalar_file(self, name: str) -> str:
        file = f"{self.stem('scalars', name)}.csv"
        scalar_file.prepare_for_rows(self.path / file)
        self._scalar_files[name] = file
        return file

    def add_points(self, points: Iterable[tuple[str, float, int]]) -> None:
        if self.written_already:
            points = [point for point in points if point[0] not in self.written_already]
        if self.writer is not None and self.writer.neighbours:
            with self._locked_if_shared(with_muted=False):
                self._add_points(points)
        else:
            self._add_points(points)

    def _add_points(self, points: Iterable[tuple[str, float, int]]) -> None:
        for name, value, step in points:
            file = self._scalar_files.get(name) or self._scalar_file(name)
            self.append(file, scalar_file.ROW % (step, value))

    @contextmanager
    def _locked_if_shared(self, with_muted: bool) -> Iterator[None]:
        """Hold a lock while appending, if a logger on another machine may append too.

        On NFS that is safe only if each file is opened and closed under the lock. Muted loggers, of
        the ranks above 0, write only episodes' statistics, so they count only ``with_muted``.
        """
        neighbours = self.writer.neighbours if self.writer is not None else ()
        if not any(with_muted or not neighbour.is_muted for neighbour in neighbours):
            yield
            return
        with locked(self.path / "scalars"):
            self._close_all()
            try:
                yield
            finally:
                self._close_all()

    def add_series(self, series: Mapping[str, Sequence[float]], steps: Sequence[int]) -> None:
        """Append a point at each step to each name, with one write for each name."""
        with self._locked_if_shared(with_muted=True):
            for name, values in series.items():
                if name in self.written_already:
                    continue
                rows = map(scalar_file.ROW.__mod__, zip(steps, map(float, values), strict=True))
                self.append(self._scalar_files.get(name) or self._scalar_file(name), b"".join(rows))

    def add_histogram(self, name: str, histogram: Histogram, step: int) -> None:
        if name in self.written_already:
            return
        path = self.path / f"{self.stem('histograms', name)}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        append_line(path, {"step": step, **histogram._as_json()})

    def _add_to_index(self, entry: dict[str, object]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        append_line(self.path / INDEX, {"v": INDEX_VERSION, **entry})

    def store(
        self,
        kind: str,
        name: str,
        step: int,
        source: Path,
        *,
        may_link: bool = True,
        **info: object,
    ) -> Path:
        """Keep a finished file under a name that nothing else has."""
        separator = "" if kind == "texts" else "_"  # As TorchRL names them.
        target = self.path / f"{self.stem(kind, name)}{separator}{step}{finished_suffix(source)}"
        final = publish(source, target, may_link=may_link)
        file = final.relative_to(self.path).as_posix()
        self._add_to_index({"kind": kind, "name": name, "step": step, "file": file, **info})
        return final

    def append(self, name: str, data: bytes, *, is_text: bool = True) -> None:
        """Add to a file at once and whole: on a full disk, no part of ``data`` stays."""
        descriptor = self._descriptors.get(name) or self._open(name, is_text)
        written = 0
        try:
            while written < len(data):
                written += os.write(descriptor, data[written:])
        except OSError as error:
            if written:
                os.ftruncate(descriptor, os.fstat(descriptor).st_size - written)
            raise OSError(error.errno, error.strerror, str(self.path / name)) from error

    def _open(self, name: str, is_text: bool) -> int:
        if len(self._descriptors) >= _MAX_OPEN:
            # Closing the newest keeps the others open, when more names than this take turns.
            self._close(*self._descriptors.popitem())
        path = self.path / name
        try:
            descriptor = os.open(path, _APPEND, 0o666)
        except FileNotFoundError:
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, _APPEND, 0o666)
        self._descriptors[name] = descriptor
        if is_text and os.fstat(descriptor).st_size:
            os.lseek(descriptor, -1, os.SEEK_END)
            if os.read(descriptor, 1) != b"\n":
                self.append(name, b"\n")
        return descriptor

    def _close(self, name: str, descriptor: int) -> None:
        if not os.fstat(descriptor).st_nlink:
            self._deleted_file = name
        os.close(descriptor)

    def _close_all(self) -> None:
        while self._descriptors:
            self._close(*self._descriptors.popitem())

    def check(self) -> None:
        """Close every file, and raise if one was deleted while it was being written."""
        self._close_all()
        deleted, self._deleted_file = self._deleted_file, None
        if deleted is not None:
            self._stems, self._folded_stems, self._scalar_files = {}, set(), {}
            problem = "Deleted while it was being logged to, so its values are lost"
            raise FileNotFoundError(errno.ENOENT, problem, str(self.path / deleted))
