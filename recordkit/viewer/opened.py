"""The episodes that are being looked at, and their pictures, decoded here for any browser."""

from __future__ import annotations

import functools
import io
import struct
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence

from PIL import Image

from recordkit.errors import FormatError, InputError, ReplayError
from recordkit.page.encoding import as_json, overview, stored_cameras
from recordkit.pictures.encoder import Frame
from recordkit.reading.cameras import Camera, steps_and_end
from recordkit.reading.episode import Episode
from recordkit.replay.drawn import Drawing, DrawnCamera, viewpoints
from recordkit.viewer.library import Library, has_only_grown, stamp_of_files, stamp_of_folder

_MOST_OPEN = 8
# A request takes about this long at most, so that the page can show progress, or ask for others.
_TURN_SECONDS = 0.25
# Smaller pictures are sent exactly, which costs little.
_EXACT_PIXELS = 1 << 16
_JPEG_QUALITY = 85
# A replay whose page has not asked for this long has been given up.
_PATIENCE_SECONDS = 2.0


class Opened:
    """An episode with its cameras. If it has none, ``obstacle`` says why none can be drawn."""

    def __init__(
        self, episode: Episode, library: Library, drawing: Drawing, viewpoint: str = ""
    ) -> None:
        """If ``viewpoint`` names a MuJoCo camera, the episode is drawn even if it was filmed."""
        self.episode, self._drawing = episode, drawing
        # A camera decodes one picture after another, so one request uses it at a time.
        self.lock = threading.Lock()
        self._shard = episode._shard.path
        self._stamp = stamp_of_folder(self._shard)
        self._remarks: list[str] = []
        try:
            is_chosen = viewpoint and viewpoint in viewpoints(episode)
            cameras = [] if is_chosen else stored_cameras(episode)
        except FormatError as error:
            cameras, self._remarks = [], [str(error)]
        self.stored = [
            camera for camera in cameras if all(library.holds(clip.path) for clip in camera.clips)
        ]
        if len(self.stored) < len(cameras):
            self._remarks.append(
                "Its clip is outside the folder being viewed: view its run, and not the recording."
            )
        clips = stamp_of_files(clip.path for camera in self.stored for clip in camera.clips)
        # The version changes whenever the page must load the episode anew.
        self.version = str(hash((episode.stored_steps, episode.end, *clips.items())))

    @property
    def is_intact(self) -> bool:
        return has_only_grown(self._stamp, stamp_of_folder(self._shard))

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

    @functools.cached_property
    def _overview(self) -> dict[str, object]:
        about = overview(self.episode, self.cameras, self.obstacle, self.episode.schema)
        return about | {"viewpoints": viewpoints(self.episode)}

    def overview(self) -> dict[str, object]:
        return self._overview | {"labels": self.episode.labels, "version": self.version}


class OpenEpisodes:
    """The latest few opened episodes, kept so that decoding and drawing go on where they were."""

    def __init__(self, library: Library, new_drawing: Callable[[str], Drawing]) -> None:
        """``new_drawing`` makes the ``Drawing`` for a viewpoint, or for "" the default one."""
        self._library, self._drawing = library, functools.lru_cache(2)(new_drawing)
        self._drawing("")  # It raises for a bad option.
        self._kept: OrderedDict[tuple[str, str, str], Opened] = OrderedDict()
        self._lock = threading.Lock()

    def get(
        self, recording: str, identifier: str, viewpoint: str = "", *, fresh: bool = False
    ) -> Opened:
        """Without ``fresh``, steps and clips that have come since it was opened may be lacking."""
        address = recording, identifier, viewpoint
        opened = self._kept.get(address)
        if opened is not None and not opened.is_intact:
            opened = None
        if opened is None or fresh:
            latest = self.open_once(self._find(recording, identifier), viewpoint)
            if opened is None or opened.version != latest.version:
                opened = latest
        with self._lock:
            self._kept[address] = opened
            self._kept.move_to_end(address)
            if len(self._kept) > _MOST_OPEN:
                self._kept.popitem(last=False)
        return opened

    def open_once(self, episode: Episode, viewpoint: str = "") -> Opened:
        """Open an episode without keeping it."""
        return Opened(episode, self._library, self._drawing(viewpoint), viewpoint)

    def _find(self, recording: str, identifier: str) -> Episode:
        episodes = self._library.recording(recording)
        if identifier not in episodes:
            problem = f"There is no episode with the id {identifier!r} in {recording} now."
            raise KeyError(" ".join([problem, *episodes.problems[:3]]))
        return episodes[identifier]


class _Turns:
    """All episodes share the processes that draw, so a replay that has begun goes first.

    Otherwise replays would take each other's processes, and each would begin again and again.
    """

    def __init__(self) -> None:
        self.lock = threading.Condition()
        # The version of the camera whose replay goes first, and the time until which it does.
        self._first, self._until = "", 0.0

    def reach(self, camera: DrawnCamera, position: int) -> int:
        """Replay for one turn, with the lock held. Returns the position reached, or -1 if busy."""

        def is_free() -> bool:
            return self._first in ("", camera.version) or time.monotonic() > self._until

        if not self.lock.wait_for(is_free, _TURN_SECONDS):
            return -1
        self._first = ""
        self.lock.notify_all()
        if (reached := camera.draw_towards(position, _TURN_SECONDS)) < position:
            self._first, self._until = camera.version, time.monotonic() + _PATIENCE_SECONDS
        return reached


_turns = _Turns()


def _image_file(frame: Frame, side: int, is_exact: bool) -> tuple[bytes, bool]:
    """An image file, and whether it is exact. A large picture shrinks to ``side``, unless 0."""
    image, encoded = Image.fromarray(frame), io.BytesIO()
    if is_exact or image.width * image.height <= _EXACT_PIXELS:
        image.save(encoded, "PNG", compress_level=1)
        return encoded.getvalue(), True
    if side:
        image.thumbnail((side, side))
    image.save(encoded, "JPEG", quality=_JPEG_QUALITY)
    return encoded.getvalue(), False


def picture_batch(
    opened: Opened, number: int, positions: Sequence[int], side: int, wants_exact: bool
) -> bytes:
    """The pictures of camera ``number`` at as many of the positions as one turn allows.

    First comes the length of a JSON list, then that list, and then the image files end to end.
    """
    if not opened.cameras:
        raise InputError(f"This episode has no pictures. {opened.obstacle}")
    camera, files = opened.cameras[min(number, len(opened.cameras) - 1)], []
    listed: list[dict[str, object]] = []
    with _turns.lock if isinstance(camera, DrawnCamera) else opened.lock:
        deadline = time.monotonic() + _TURN_SECONDS
        for at in positions:
            if isinstance(camera, DrawnCamera) and (reached := _turns.reach(camera, at)) < at:
                listed.append({"reached": reached})
                break
            picture = camera.picture(at)
            if picture is None and side and at:  # A thumbnail falls back on the step before.
                picture = camera.picture(at - 1)
            file, is_exact = _image_file(picture[0], side, wants_exact) if picture else (b"", True)
            step = picture[1] if picture else None
            listed.append({"at": at, "step": step, "bytes": len(file), "isExact": is_exact})
            files.append(file)
            if time.monotonic() > deadline:
                break
    head = as_json(listed).encode()
    return b"".join([struct.pack("<I", len(head)), head, *files])
