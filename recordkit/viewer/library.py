"""What lies under the folder being viewed, and whether it has changed."""

from __future__ import annotations

import copy
import functools
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recordkit.reading.folders import shard_folders
from recordkit.reading.recording import Recording, open_recording
from recordkit.runs.run import Run, is_run
from recordkit.store import mapping
from recordkit.store.format import SHARD_SUFFIX

# By path: each file's inode, size and time of change.
Stamp = dict[str, tuple[int, int, int]]


def stamp_of_files(paths: Iterable[str | Path]) -> Stamp:
    stamp = {}
    for path in paths:
        with suppress(FileNotFoundError):
            status = os.stat(path)
            stamp[os.fspath(path)] = status.st_ino, status.st_size, status.st_mtime_ns
    return stamp


def stamp_of_folder(folder: Path) -> Stamp:
    """The stamp of the files directly in a folder, except hidden files."""
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        visible = (entry for entry in entries if entry.name[0] != ".")
        return stamp_of_files(entry.path for entry in visible if entry.is_file())
    return {}


def stamp_of_recording(path: Path) -> Stamp:
    stamp = stamp_of_folder(path)
    for shard in shard_folders(path):
        stamp |= stamp_of_folder(shard)
    return stamp


def has_only_grown(before: Stamp, now: Stamp) -> bool:
    """Whether each file is as it was, or longer."""
    return all(
        (new := now.get(path)) and (new == old or (new[0] == old[0] and new[1] > old[1]))
        for path, old in before.items()
    )


_NO_RUNS_INSIDE = {"scalars", "videos", "texts", "images", "arrays", "histograms", "wandb"}
# A file or folder by which another tool's logs are known.
_OTHER_TOOLS = {
    "wandb": "Weights & Biases",
    "mlruns": "MLflow",
    "mlflow.db": "MLflow",
    "progress.csv": "a progress.csv",
    "monitor.csv": "a monitor.csv",
}
_MOST_NOTES = 10


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A recording that no refresh will change. While the files stay as they are, it is reused."""

    episodes: Recording
    stamp: Stamp


@dataclass
class _Followed:
    """A recording that is kept open, with its latest snapshot."""

    snapshot: Snapshot | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class Library:
    """The runs and recordings in a folder. Any thread may use it, and its caches are small."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self._followed = functools.lru_cache(8)(lambda name: _Followed())

    def holds(self, path: Path) -> bool:
        return path.resolve().is_relative_to(self.root)

    def inside(self, path: str | Path) -> Path:
        if "\0" in str(path) or not self.holds(self.root / path):
            raise PermissionError(f"That is outside {self.root}, the folder being viewed.")
        return self.root / path

    def name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def contents(self) -> dict[str, Any]:
        """The names of the runs and recordings, and ``notes`` on what cannot be shown."""
        runs, recordings, notes = [], [], []
        for walked, names, files in os.walk(self.root):
            folder, hidden = Path(walked), set()
            if any(name.endswith(SHARD_SUFFIX) for name in names):
                recordings.append(self.name(folder))
            if is_run(folder):
                runs.append(self.name(folder))
                hidden = _NO_RUNS_INSIDE
            else:
                others = _OTHER_TOOLS.keys() & {*names, *files}
                notes += [self._explain_other_tool(folder / name) for name in sorted(others)]
            visible = (name for name in names if name not in hidden and name[0] != ".")
            names[:] = [name for name in visible if not name.endswith(SHARD_SUFFIX)]
            links = (folder / name for name in sorted(names) if (folder / name).is_symlink())
            notes += [self._explain_link(link) for link in links if not self.holds(link)]
        return {
            "root": str(self.root),
            "runs": sorted(runs),
            "recordings": sorted(recordings),
            "notes": sorted(notes)[:_MOST_NOTES],
        }

    def _explain_other_tool(self, path: Path) -> str:
        return (
            f"{self.name(path)} is another tool's log ({_OTHER_TOOLS[path.name]}), which the "
            "viewer does not read. It reads recordkit's runs, TorchRL's CSV logs and TensorBoard's."
        )

    def _explain_link(self, link: Path) -> str:
        return (
            f"{self.name(link)} is a link to {link.resolve()}. The viewer reads only inside the "
            "folder that it was given, so view that folder, or one that holds both."
        )

    def run(self, name: str) -> Run:
        return Run(self.inside(name))

    def recording_path(self, name: str) -> Path:
        path = self.inside(name)
        for shard in filter(Path.is_symlink, shard_folders(path)):
            self.inside(shard)
        return path

    def snapshot(self, name: str) -> Snapshot:
        """A recording as it is now."""
        path, followed = self.recording_path(name), self._followed(name)
        with followed.lock:
            stamp = stamp_of_recording(path)
            before = followed.snapshot
            if before is not None and before.stamp == stamp:
                return before
            if before is not None and has_only_grown(before.stamp, stamp):
                episodes = copy.copy(before.episodes).refresh()
            else:
                mapping.shared.cache_clear()  # Reading the map of a file that was cut would crash.
                episodes = open_recording(path, skip_damaged=True)
            followed.snapshot = Snapshot(episodes, stamp)
            return followed.snapshot

    def recording(self, name: str) -> Recording:
        return self.snapshot(name).episodes
