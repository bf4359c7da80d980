"""The pictures of an episode: its recorded pixels, or the clips that were made of it.

Position 0 is the observation before the first stored step, and position ``i`` the one after the
``i``-th, so an episode of N steps has N + 1 positions.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._util.dtypes import Array, Key, key_name
from recordkit.errors import FormatError, InputError
from recordkit.reading.stored import Episode
from recordkit.store.run_folder import INDEX, read_lines
from recordkit.video.clip import Clip
from recordkit.video.encoder import Frame
from recordkit.video.layout import is_picture, likely_layout, to_channels_last
from recordkit.video.pixels import DEPTH_LIMIT, to_bytes, white_of


class PixelCamera:
    def __init__(self, episode: Episode, key: Key) -> None:
        self.name = key_name(key)
        self._episode, self._key = episode, key

    def _raw(self, position: int) -> Array | None:
        episode, key = self._episode, self._key
        choices = [(("next", *key), position - 1), (key, position)]
        for each, index in choices:
            if 0 <= index < len(episode._rows) and each in episode:
                value = episode.read(each, index)
                if not np.ma.is_masked(value):
                    return np.asarray(value)
        return None

    @functools.cached_property
    def _range(self) -> tuple[float, float]:
        """One range for the whole episode, judged from a few of its pictures."""
        positions = np.linspace(0, len(self._episode._rows), 8).astype(int).tolist()
        seen = [
            raw.astype(np.float32).ravel() for at in positions if (raw := self._raw(at)) is not None
        ]
        values = np.concatenate([*seen, [0]])
        low, high = values[np.isfinite(values)].min(), values[np.isfinite(values)].max()
        white = white_of(low, high, values.dtype)
        if white == 1 or (white and high >= DEPTH_LIMIT):
            return 0, white
        return float(low), float(high)

    def frame(self, position: int) -> Frame | None:
        raw = self._raw(position)
        if raw is None:
            return None
        if raw.dtype != np.uint8:
            raw = to_bytes(raw, *self._range)
        views = raw if raw.ndim == 4 else raw[None]
        views = to_channels_last(views, likely_layout(views.shape[1:]), self.name)
        side_by_side = np.concatenate(np.broadcast_to(views, (*views.shape[:3], 3)), 1)
        return np.ascontiguousarray(side_by_side)

    def frames(self) -> Iterator[tuple[int, Frame]]:
        for position in range(len(self._episode._rows) + 1):
            if (frame := self.frame(position)) is not None:
                yield position, frame


@dataclass(frozen=True)
class ClipPart:
    clip: Clip
    tile: tuple[slice, slice]


class ClipCamera:
    """An episode may span several clips, and share each with other sub-envs and episodes."""

    def __init__(self, name: str, episode: Episode, clips: list[Clip]) -> None:
        self.name = name
        self.parts: list[ClipPart] = []
        start = int(episode._start["env_step"])
        found = []
        for clip in clips:
            ticks = np.concatenate([a + b * np.arange(n) for a, b, n in clip.info["ticks"]]) - start
            # At a reset two frames share a tick: one episode's last, then the next one's first.
            is_reset = np.append(False, ticks[1:] == ticks[:-1])
            is_reset[0] = clip.info.get("from_reset", False)
            is_own = np.where(is_reset, ticks == 0, (ticks > 0) & (ticks <= episode.length))
            own = is_own.nonzero()[0]
            if len(own):
                _, height, columns, width = clip.info["tiles"]
                tile = clip.info["envs"].index(episode.env) if columns > 1 else 0
                row, column = divmod(tile, columns)
                found.append(np.stack([ticks[own], np.full(len(own), len(self.parts)), own]))
                area = np.s_[
                    row * height : (row + 1) * height, column * width : (column + 1) * width
                ]
                self.parts.append(ClipPart(clip, area))
        table = np.concatenate([np.zeros((3, 0), np.int64), *found], 1)
        # For each frame, in order: the steps that the episode had taken, its part, and its index.
        self.table = table[:, np.argsort(table[0], kind="stable")]
        self._steps = positions_in_steps(episode)

    def locate(self, position: int) -> tuple[ClipPart, int, int] | None:
        """The latest frame at or before a position: its part, its index, and the step that it
        shows.
        """
        column = int(np.searchsorted(self.table[0], self._steps[position], "right")) - 1
        step, part, index = self.table[:, column].tolist()
        return None if column < 0 else (self.parts[part], index, step)

    def frames(self) -> Iterator[tuple[int, Frame]]:
        for number, part in enumerate(self.parts):
            steps, _, indices = self.table[:, self.table[1] == number]
            wanted = dict(zip(indices.tolist(), steps.tolist(), strict=True))
            for index, frame in zip(range(max(wanted) + 1), part.clip.frames(), strict=False):
                if index in wanted:
                    position = max(int(np.searchsorted(self._steps, wanted[index], "right")) - 1, 0)
                    yield position, frame[part.tile]


Camera = PixelCamera | ClipCamera


def positions_in_steps(episode: Episode) -> Array:
    """How many steps the episode had taken at each position."""
    steps = episode.steps
    return np.concatenate([steps[:1], steps + 1]) if len(steps) else np.zeros(1, np.int64)


def run_of(episode: Episode) -> Path | None:
    folders = episode._shard.path.parent.parents
    runs = (each.parent for each in folders if each.name == "episodes")
    return next((run for run in runs if (run / INDEX).is_file()), None)


@functools.lru_cache(maxsize=4)
def _clips_by_env(run: Path, size: int) -> dict[Any, list[tuple[str, Clip, int, int]]]:
    found = defaultdict(list)
    for entry in read_lines(run / INDEX):
        info = entry.get("info")
        if entry.get("kind") == "videos" and isinstance(info, dict) and info.get("ticks"):
            try:
                clip = Clip(run / entry["file"], float(info["fps"]), info)
                first, (last, stride, count) = info["ticks"][0][0], info["ticks"][-1]
                for env in info["envs"]:
                    found[info["env_id"], env].append(
                        (entry["name"], clip, first, last + stride * count)
                    )
            except (KeyError, TypeError, ValueError) as error:
                raise FormatError(f"{run / INDEX} has a damaged entry: {error!r}") from error
    return found


def cameras(episode: Episode) -> list[Camera]:
    found: list[Camera] = []
    for key in dict.fromkeys(key[1:] if key[0] == "next" else key for key in episode._keys):
        columns = [episode._shard.columns.get(("steps", each)) for each in (("next", *key), key)]
        column = next((each for each in columns if each is not None), None)
        if column is not None and is_picture(key[-1], column.shape, column.numpy_dtype):
            found.append(PixelCamera(episode, key))
    run = run_of(episode)
    if run is None:
        return found
    start, by_name = int(episode._start["env_step"]), defaultdict(list)
    clips = _clips_by_env(run, (run / INDEX).stat().st_size)
    for name, clip, first, last in clips.get((episode.provenance.get("env_id"), episode.env), ()):
        if first <= start + episode.length and last >= start:
            by_name[clip.info.get("track", name)].append(clip)
    filmed = (ClipCamera(name, episode, each) for name, each in by_name.items())
    return found + [camera for camera in filmed if camera.parts]


def choose_camera(episode: Episode, name: str | None) -> Camera:
    found = cameras(episode)
    chosen = [camera for camera in found if name in (None, camera.name)]
    if not found:
        raise InputError(
            f"Episode {episode.id} has no pictures: no pixels were recorded, and no VideoRecorder "
            "filmed it into the same run. record() films one episode a minute; when=None films all."
        )
    if not chosen:
        raise InputError(
            f"There is no camera {name!r}. Choose from: {', '.join(c.name for c in found)}."
        )
    return chosen[0]
