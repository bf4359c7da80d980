"""The episodes that are being looked at, each with its cameras."""

from __future__ import annotations

import functools
import threading
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from recordkit.errors import FormatError, ReplayError
from recordkit.page.episode import overview, stored_cameras
from recordkit.reading.cameras import Camera, steps_and_end
from recordkit.reading.episode import Episode
from recordkit.replay.drawn import Drawing, viewpoints
from recordkit.viewer import stamps
from recordkit.viewer.library import Library

_MOST_OPEN = 8


class Opened:
    """An episode with its cameras. If it has none, ``obstacle`` says why none can be drawn."""

    def __init__(
        self, episode: Episode, library: Library, drawing: Drawing, viewpoint: str = ""
    ) -> None:
        """With one of its MuJoCo cameras as the ``viewpoint``, even a filmed one is drawn."""
        self.episode, self._drawing = episode, drawing
        # A camera decodes one picture after another, so one request uses it at a time.
        self.lock = threading.Lock()
        self._shard = episode._shard.path
        self._stamp = stamps.of_folder(self._shard)
        self._remarks: list[str] = []
        try:
            is_chosen = viewpoint and viewpoint in viewpoints(episode)
            found = [] if is_chosen else stored_cameras(episode)
        except FormatError as error:
            found, self._remarks = [], [str(error)]
        self.stored = [it for it in found if all(library.holds(c.path) for c in it.clips)]
        if len(self.stored) < len(found):
            self._remarks.append(
                "Its clip is outside the folder being viewed: view its run, and not the recording."
            )
        clips = stamps.of_files(clip.path for camera in self.stored for clip in camera.clips)
        # It differs whenever the page must load the episode anew.
        self.version = str(hash((episode.stored_steps, episode.end, *clips.items())))

    @property
    def is_intact(self) -> bool:
        return stamps.has_only_grown(self._stamp, stamps.of_folder(self._shard))

    @functools.cached_property
    def _drawn(self) -> tuple[list[Camera], str | None]:
        try:
            return [self._drawing.drawn(self.episode, steps=steps_and_end(self.episode))], None
        except ReplayError as error:
            return [], " ".join([*self._remarks, str(error)])

    @property
    def cameras(self) -> list[Camera]:
        return self.stored or self._drawn[0]

    @property
    def obstacle(self) -> str | None:
        return None if self.stored else self._drawn[1]

    def overview(self) -> dict[str, Any]:
        if "_overview" not in vars(self):
            self._overview = overview(
                self.episode, self.cameras, self.obstacle, self.episode.schema
            ) | {"viewpoints": viewpoints(self.episode)}
        return self._overview | {"labels": self.episode.labels, "version": self.version}


class OpenEpisodes:
    """The latest few opened episodes, kept so that decoding and drawing go on where they were."""

    def __init__(self, library: Library, options: Mapping[str, Any]) -> None:
        """``options`` are those of ``Drawing``, whose camera a viewpoint takes the place of."""
        self._library = library
        self._drawing = functools.lru_cache(2)(
            lambda viewpoint: Drawing(
                **{**options, "camera": viewpoint or options.get("camera")}, at_once=2
            )
        )
        self._drawing("")  # It raises for a bad option.
        self._kept: OrderedDict[tuple[str, str, str], Opened] = OrderedDict()
        self._lock = threading.Lock()

    def get(
        self, recording: str, identifier: str, viewpoint: str = "", *, fresh: bool = False
    ) -> Opened:
        """Without ``fresh``, steps and clips that have come since it was opened may be lacking."""
        address = recording, identifier, viewpoint
        found = self._kept.get(address)
        if found is not None and not found.is_intact:
            found = None
        if found is None or fresh:
            latest = self.open_once(self._find(recording, identifier), viewpoint)
            found = found if found is not None and found.version == latest.version else latest
        with self._lock:
            self._kept[address] = found
            self._kept.move_to_end(address)
            if len(self._kept) > _MOST_OPEN:
                self._kept.popitem(last=False)
        return found

    def open_once(self, episode: Episode, viewpoint: str = "") -> Opened:
        """Open an episode without keeping it."""
        return Opened(episode, self._library, self._drawing(viewpoint), viewpoint)

    def _find(self, recording: str, identifier: str) -> Episode:
        episodes = self._library.recording(recording)
        if identifier not in episodes:
            said = f"There is no episode with the id {identifier!r} in {recording} now."
            raise KeyError(" ".join([said, *episodes.problems[:3]]))
        return episodes[identifier]
