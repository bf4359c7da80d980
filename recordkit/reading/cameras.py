"""The pictures of an episode: its recorded pixels, or the clips that were made of it.

Position 0 is the observation before the first stored step, and position ``i`` the one after the
``i``-th, so an episode of N steps has N + 1 positions. In a thinned episode, the observation after
one stored step is not the one before the next. A camera that is given ``steps_and_end`` as its
``steps`` shows the one before.
"""

from __future__ import annotations

import abc
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from recordkit._base.dtypes import Array, Key, key_name
from recordkit._base.names import finished_suffix, is_partial
from recordkit.errors import FormatError, InputError
from recordkit.pictures.clip import RAW_SUFFIX, Clip, Seeker
from recordkit.pictures.encoder import Frame
from recordkit.pictures.layout import fits_layout, picture_layout, to_channels_last
from recordkit.pictures.overlay import Caption, Overlay, as_overlay, draw, shown_keys
from recordkit.pictures.pixels import DEPTH_LIMIT, to_bytes, white_of
from recordkit.reading.folders import INDEX, home_of, stored_files

if TYPE_CHECKING:
    from recordkit.reading.episode import Episode

OverlayOption = Overlay | Sequence[Any] | bool | None
# By the env's id and the sub-env: each clip's name, the clip, and the env steps that it spans.
ClipsByEnv = dict[Any, list[tuple[str, Clip, int, int]]]


class Camera(abc.ABC):
    """One series of an episode's pictures, each uint8 ``[H, W, 3]``.

    It has a ``name``, its ``fps``, and the ``clips`` that it reads, if it isn't recorded pixels.
    ``is_drawn`` says that they were drawn afterwards, and not seen while the episode ran.
    """

    is_drawn = False

    def __init__(
        self, name: str, episode: Episode, steps: Array, fps: float, clips: Sequence[Clip] = ()
    ) -> None:
        self.name, self.fps, self.clips = name, fps, clips
        self._episode, self._steps = episode, steps

    @abc.abstractmethod
    def picture(self, position: int) -> tuple[Frame, int] | None:
        """The latest picture after ``position`` stored steps, and the step that it shows.

        None if there is no such picture.
        """

    @abc.abstractmethod
    def pictures(self) -> Iterator[tuple[int, Frame]]:
        """Each picture, with its position."""

    def frames(self, overlay: OverlayOption = None) -> Iterator[Frame]:
        """The pictures alone. An overlay is drawn unless the clip has one already."""
        chosen = as_overlay(overlay)
        if chosen is None or any(clip.info.get("overlay") for clip in self.clips[:1]):
            return (frame for _, frame in self.pictures())
        return captioned(self._episode, self.pictures(), chosen, self.fps, self.is_drawn)


def captioned(
    episode: Episode,
    pictures: Iterator[tuple[int, Frame]],
    overlay: Overlay,
    fps: float,
    is_drawn: bool = False,
) -> Iterator[Frame]:
    wanted = shown_keys(overlay)
    keys = [each for key in wanted for each in (key, ("next", *key)) if each in episode]
    if missing := [key for key in wanted if not {key, ("next", *key)} & set(keys)]:
        raise InputError(f"overlay names {missing[0]}, but the keys are: {episode.keys()}.")
    # The bars mark the chosen action only if the episode has one, and not one for each agent.
    sources: dict[Key, Key] = {key: key for key in keys}
    if len(actions := episode.action_keys) == 1 and len(actions[0]) == 1:
        sources[("action",)] = actions[0]
    steps, totals, rewards = positions_in_steps(episode), episode.running_return, episode.rewards
    frame = None
    for position, picture in pictures:
        caption = Caption(episode.number, int(steps[position]))
        if position:
            at = position - 1
            values = {name: np.asarray(episode.read(key, at)) for name, key in sources.items()}
            caption = Caption(
                episode.number, caption.step, float(rewards[at]), float(totals[at]), values
            )
        frame = draw(overlay, picture[None, :, None], [caption], is_drawn)[0, :, 0]
        yield frame
    if frame is not None:
        yield from itertools.repeat(frame, round(overlay.hold * fps))


class PixelCamera(Camera):
    """A camera of the pictures that are stored under a key."""

    def __init__(self, episode: Episode, steps: Array, key: Key, layout: str) -> None:
        super().__init__(key_name(key), episode, steps, episode._playing_fps)
        self._key, self._layout = key, layout
        self._follows_step = follows_step(episode, steps)

    def _raw(self, position: int) -> Array | None:
        episode, key = self._episode, self._key
        choices = [(("next", *key), position - 1), (key, position)]
        for each, index in choices[not self._follows_step[position] :]:
            if 0 <= index < episode.stored_steps and each in episode:
                value = episode.read(each, index)
                if not np.ma.is_masked(value):
                    return np.asarray(value)
        return None

    @functools.cached_property
    def _range(self) -> tuple[float, float]:
        """One range for the whole episode, estimated from a few of its pictures."""
        positions = np.linspace(0, self._episode.stored_steps, 8).astype(int).tolist()
        seen = [
            raw.astype(np.float32).ravel() for at in positions if (raw := self._raw(at)) is not None
        ]
        values = np.concatenate([*seen, [0]])
        low, high = values[np.isfinite(values)].min(), values[np.isfinite(values)].max()
        white = white_of(low, high, values.dtype)
        if white == 1 or (white and high >= DEPTH_LIMIT):
            return 0, white
        return float(low), float(high)

    def picture(self, position: int) -> tuple[Frame, int] | None:
        raw = self._raw(position)
        if raw is None:
            return None
        if raw.dtype != np.uint8:
            raw = to_bytes(raw, *self._range)
        frame = as_frames(raw[None], self._layout, self._key)[0]
        return np.array(frame, order="C"), int(self._steps[position])

    def pictures(self) -> Iterator[tuple[int, Frame]]:
        for position in range(self._episode.stored_steps + 1):
            if (found := self.picture(position)) is not None:
                yield position, found[0]


def as_frames(values: Array, layout: str, key: Key) -> Array:
    """View a key's uint8 pictures ``[N, *layout]`` as ``[N, H, W, 3]``."""
    shape = values.shape[1:]
    if not fits_layout(layout, shape, values.dtype):  # A transform changed a step's input.
        layout = picture_layout(key[-1], shape, values.dtype) or layout
    frames = to_channels_last(values, layout, key_name(key))
    return np.broadcast_to(frames, (*frames.shape[:3], 3))


@dataclass(frozen=True)
class ClipPart:
    """A clip, and the part of each of its frames that shows one sub-env."""

    clip: Clip
    tile: tuple[slice, slice]


class ClipCamera(Camera):
    """A camera that cuts an episode's pictures out of the clips that show it.

    An episode may span several clips, and share each with other sub-envs and episodes.
    """

    def __init__(self, name: str, episode: Episode, steps: Array, clips: list[Clip]) -> None:
        self.parts: list[ClipPart] = []
        start = episode.env_step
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
        shown = [part.clip for part in self.parts]
        super().__init__(name, episode, steps, (shown or clips)[0].fps, shown)
        self.is_drawn = any(clip.info.get("drawn") for clip in shown)
        self._seeker = functools.lru_cache(1)(lambda part: Seeker(shown[part]))

    def picture(self, position: int) -> tuple[Frame, int] | None:
        column = int(np.searchsorted(self.table[0], self._steps[position], "right")) - 1
        if column < 0:
            return None
        step, part, index = self.table[:, column].tolist()
        if not self.clips[part].path.exists():
            raise FormatError(f"The clip {self.clips[part].path} is gone.")
        return self._seeker(part).frame(index)[self.parts[part].tile], step

    def pictures(self) -> Iterator[tuple[int, Frame]]:
        for number, part in enumerate(self.parts):
            steps, _, indices = self.table[:, self.table[1] == number]
            wanted = dict(zip(indices.tolist(), steps.tolist(), strict=True))
            for index, frame in zip(range(max(wanted) + 1), part.clip.frames(), strict=False):
                if index in wanted:
                    position = max(int(np.searchsorted(self._steps, wanted[index], "right")) - 1, 0)
                    yield position, frame[part.tile]


def positions_in_steps(episode: Episode) -> Array:
    """How many steps the episode had taken at each position."""
    steps = episode.steps
    return np.concatenate([steps[:1], steps + 1]) if len(steps) else np.zeros(1, np.int64)


def steps_and_end(episode: Episode) -> Array:
    """The number of each stored step, and then that of the end, which is one more than the last."""
    steps = episode.steps
    return np.append(steps, steps[-1] + 1) if len(steps) else np.zeros(1, np.int64)


def follows_step(episode: Episode, steps: Array) -> Array:
    """For each position, whether it shows the result of the stored step before it."""
    return np.append(False, steps[1:] == episode.steps + 1)


def run_of(recording: Path) -> Path | None:
    """The folder that has a recording's clips: its run, or itself if an export put them there."""
    home = home_of(recording)
    return home if (home / INDEX).is_file() else None


def clips_by_env(run: Path) -> ClipsByEnv:
    status = (run / INDEX).stat()
    return _read_clips(run, status.st_size, status.st_mtime_ns)


@functools.lru_cache(maxsize=4)
def _read_clips(run: Path, size: int, modified: int) -> ClipsByEnv:
    named = []
    try:
        for entry in stored_files(run).values():
            info = entry.get("info")
            if entry.get("kind") == "videos" and isinstance(info, dict) and info.get("ticks"):
                named.append((entry["name"], Clip(run / entry["file"], float(info["fps"]), info)))
        return _by_env(named)
    except (KeyError, TypeError, ValueError) as error:
        raise FormatError(f"{run / INDEX} has a damaged entry: {error!r}") from error


def _by_env(named: Iterable[tuple[str, Clip]]) -> ClipsByEnv:
    found = defaultdict(list)
    for name, clip in named:
        ticks = clip.info["ticks"]
        first, (last, stride, count) = ticks[0][0], ticks[-1]
        for env in clip.info["envs"]:
            found[clip.info["env_id"], env].append((name, clip, first, last + stride * count))
    return found


def unfinished_clips(run: Path) -> list[Path]:
    """Those that are being written, or whose writer was killed."""
    found = (run / "videos").glob("*.partial.*")
    return sorted(
        it for it in found if is_partial(it) and finished_suffix(it) in (".mp4", RAW_SUFFIX)
    )


def find(episode: Episode, steps: Array, unfinished: Sequence[Clip] = ()) -> list[Camera]:
    """Its observed pictures, the clips that show it, and then pictures such as annotations.

    The clips may include ``unfinished`` ones.
    """
    observed: list[Camera] = []
    others: list[Camera] = []
    for key, layout in episode._meanings.pictures.items():
        is_observed = key in episode._meanings.observations
        (observed if is_observed else others).append(PixelCamera(episode, steps, key, layout))
    open_ones = _by_env((it.info["track"], it) for it in unfinished if it.info.get("ticks"))
    by_name: dict[str, dict[str, Clip]] = defaultdict(dict)
    for name, clip in clips_near(episode) + _near(episode, open_ones):
        track = clip.info.get("track", name)
        if not clip.info.get("drawn"):  # Two outputs of a logger may each have stored it.
            by_name[track].setdefault(str([clip.info["ticks"], clip.info.get("from_reset")]), clip)
        elif clip.info.get("episode") == episode.id:  # If it was drawn again, the latest counts.
            by_name[track] = {"": clip}
    filmed = (ClipCamera(name, episode, steps, [*it.values()]) for name, it in by_name.items())
    return observed + sorted((it for it in filmed if it.parts), key=lambda it: it.is_drawn) + others


def clips_near(episode: Episode) -> list[tuple[str, Clip]]:
    """The clips of its sub-env that touch its steps, each with the name it was logged under."""
    run = run_of(episode.path)
    return [] if run is None else _near(episode, clips_by_env(run))


def _near(episode: Episode, by_env: ClipsByEnv) -> list[tuple[str, Clip]]:
    clips = by_env.get((episode.provenance.get("env_id"), episode.env), ())
    start, stop = episode.env_step, episode.env_step + episode.length
    return [(name, clip) for name, clip, first, last in clips if first <= stop and last >= start]
