"""What lies under the folder being viewed, and nothing else."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any, NamedTuple

from recordkit.errors import ReplayError
from recordkit.reading.cameras import Camera
from recordkit.reading.drawn import Drawing
from recordkit.reading.episode import Episode
from recordkit.reading.folders import shard_folders
from recordkit.reading.recording import Recording, open_recording
from recordkit.reading.run import Run, is_run
from recordkit.store.format import SHARD_SUFFIX

_NO_RUNS_INSIDE = {"scalars", "videos", "texts", "images", "arrays", "histograms", "wandb"}


class Shown(NamedTuple):
    """An episode with its cameras. If it has none, ``obstacle`` says why none can be drawn."""

    episode: Episode
    cameras: list[Camera]
    obstacle: str | None


class Library:
    """Its caches are small and fixed, so memory doesn't grow with what is viewed.

    Not thread-safe.
    """

    def __init__(self, root: Path, drawing: Drawing) -> None:
        self._drawing = drawing
        self.root = root.resolve()
        self._open = functools.lru_cache(4)(self._open_recording)
        self._episode = functools.lru_cache(4)(self._find_episode)

    def holds(self, path: Path) -> bool:
        return path.resolve().is_relative_to(self.root)

    def inside(self, path: str | Path) -> Path:
        if "\0" in str(path) or not self.holds(self.root / path):
            raise PermissionError(f"That is outside {self.root}, the folder being viewed.")
        return self.root / path

    def name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def contents(self) -> dict[str, Any]:
        runs, recordings = [], []
        for found, names, _ in os.walk(self.root):
            folder = Path(found)
            if any(name.endswith(SHARD_SUFFIX) for name in names):
                recordings.append(self.name(folder))
            hidden = set()
            if is_run(folder):
                runs.append(self.name(folder))
                hidden = _NO_RUNS_INSIDE
            names[:] = [
                n for n in names if n not in hidden and n[0] != "." and not n.endswith(SHARD_SUFFIX)
            ]
        return {"root": str(self.root), "runs": sorted(runs), "recordings": sorted(recordings)}

    def run(self, name: str) -> Run:
        return Run(self.inside(name))

    def recording(self, name: str) -> Recording:
        """As of now."""
        for shard in shard_folders(self.inside(name)):
            self.inside(shard)
        return self._open(name).refresh()

    def _open_recording(self, name: str) -> Recording:
        return open_recording(self.inside(name), skip_damaged=True)

    def episode(self, recording: str, identifier: str, *, fresh: bool = False) -> Shown:
        if fresh:
            self._episode.cache_clear()
        return self._episode(recording, identifier)

    def _find_episode(self, recording: str, identifier: str) -> Shown:
        episode = self.recording(recording)[identifier]
        cameras = [it for it in episode.cameras() if all(self.holds(c.path) for c in it.clips)]
        try:
            return Shown(episode, cameras or [self._drawing.drawn(episode)], None)
        except ReplayError as error:
            return Shown(episode, [], str(error))
