"""The pictures of an episode: its recorded pixels, or the clips that were made of it.

Position 0 is the observation before the first stored step, and position ``i`` is the observation
after the ``i``-th, so an episode of N steps has N + 1 positions. In a thinned episode, the
observation after one stored step is not the observation before the next. A camera's ``steps`` say
which it shows: that after with ``positions_in_steps``, and that before with ``steps_and_end``.
"""

from __future__ import annotations

import abc
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from recordkit._base.dtypes import Array, Key, KeySpelling, key_name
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

OverlayOption = Overlay | Sequence[KeySpelling] | bool | None
# By the env's id and the sub-env: each clip's name, the clip, and the env steps that it spans.
ClipsByEnv = dict[tuple[str | None, int], list[tuple[str, Clip, int, int]]]


class Camera(abc.ABC):
    """One view of an episode, as a series of pictures that are each uint8 ``[H, W, 3]``.

    Pictures are numbered by position: 0 is before the first stored step, and ``i`` is after the
    ``i``-th. A camera has a ``name``, a frame rate ``fps``, and the ``clips`` that it reads, which
    are none for recorded pixels. ``is_drawn`` is true if its pictures were drawn afterwards, and
    not seen while the episode ran.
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

        Returns None if there is no such picture.
        """

    @abc.abstractmethod
    def pictures(self) -> Iterator[tuple[int, Frame]]:
        """Yield ``(position, picture)`` for each picture, in order."""

    def frames(self, overlay: OverlayOption = None) -> Iterator[Frame]:
        """Yield the pictures in order, with ``overlay`` unless the clip already has one."""
        to_draw = as_overlay(overlay)
        if to_draw is None or any(clip.info.get("overlay") for clip in self.clips[:1]):
            return (frame for _, frame in self.pictures())
        return captioned(self._episode, self.pictures(), to_draw, self.fps, self.is_drawn)


def captioned(
    episode: Episode,
    pictures: Iterator[tuple[int, Frame]],
    overlay: Overlay,
    fps: float,
    is_drawn: bool = False,
) -> Iterator[Frame]:
    """Draw the overlay on each ``(position, picture)``, and repeat the last for its ``hold``."""
    wanted = shown_keys(overlay)
    keys = [spelling for key in wanted for spelling in (key, ("next", *key)) if spelling in episode]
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

    def _stored_picture(self, position: int) -> Array | None:
        episode, key = self._episode, self._key
        choices = [(("next", *key), position - 1), (key, position)]
        for source, index in choices[not self._follows_step[position] :]:
            if 0 <= index < episode.stored_steps and source in episode:
                value = episode.read(source, index)
                if not np.ma.is_masked(value):
                    return np.asarray(value)
        return None

    @functools.cached_property
    def _range(self) -> tuple[float, float]:
        """The values for black and white in the whole episode, estimated from 8 pictures."""
        positions = np.linspace(0, self._episode.stored_steps, 8).astype(int).tolist()
        samples = [
            raw.astype(np.float32).ravel()
            for at in positions
            if (raw := self._stored_picture(at)) is not None
        ]
        values = np.concatenate([*samples, [0]])
        low, high = values[np.isfinite(values)].min(), values[np.isfinite(values)].max()
        white = white_of(low, high, values.dtype)
        if white == 1 or (white and high >= DEPTH_LIMIT):
            return 0, white
        return float(low), float(high)

    def picture(self, position: int) -> tuple[Frame, int] | None:
        raw = self._stored_picture(position)
        if raw is None:
            return None
        if raw.dtype != np.uint8:
            raw = to_bytes(raw, *self._range)
        frame = as_frames(raw[None], self._layout, self._key)[0]
        return np.array(frame, order="C"), int(self._steps[position])

    def pictures(self) -> Iterator[tuple[int, Frame]]:
        for position in range(self._episode.stored_steps + 1):
            if (picture := self.picture(position)) is not None:
                yield position, picture[0]


def as_frames(values: Array, layout: str, key: Key) -> Array:
    """View a key's uint8 pictures ``[N, *layout]`` as ``[N, H, W, 3]``."""
    shape = values.shape[1:]
    if not fits_layout(layout, shape, values.dtype):  # A transform changed a step's input.
        layout = picture_layout(key[-1], shape, values.dtype) or layout
    frames = to_channels_last(values, layout, key_name(key))
    return np.broadcast_to(frames, (*frames.shape[:3], 3))


class ClipCamera(Camera):
    """A camera that cuts an episode's pictures out of the clips that show it.

    An episode may span several clips, and share each with other sub-envs and episodes.
    """

    def __init__(self, name: str, episode: Episode, steps: Array, clips: list[Clip]) -> None:
        shown: list[Clip] = []
        # For each clip, the area of its frames that shows the episode's sub-env.
        self._tiles: list[tuple[slice, slice]] = []
        tables = [np.zeros((3, 0), np.int64)]
        for clip in clips:
            runs = [
                first + stride * np.arange(count) for first, stride, count in clip.info["ticks"]
            ]
            ticks = np.concatenate(runs) - episode.env_step
            # At a reset two frames share a tick: one episode's last, then the next one's first.
            is_reset = np.append(False, ticks[1:] == ticks[:-1])
            is_reset[0] = clip.info.get("from_reset", False)
            in_episode = np.where(is_reset, ticks == 0, (ticks > 0) & (ticks <= episode.length))
            if len(indices := in_episode.nonzero()[0]):
                _, height, columns, width = clip.info["tiles"]
                tile = clip.info["envs"].index(episode.env) if columns > 1 else 0
                top, left = tile // columns * height, tile % columns * width
                tables.append(
                    np.stack([ticks[indices], np.full(len(indices), len(shown)), indices])
                )
                self._tiles.append(np.s_[top : top + height, left : left + width])
                shown.append(clip)
        table = np.concatenate(tables, 1)
        # A column for each frame, in order: the episode's step, the clip, and the index in it.
        self._table = table[:, np.argsort(table[0], kind="stable")]
        super().__init__(name, episode, steps, (shown or clips)[0].fps, shown)
        self.is_drawn = any(clip.info.get("drawn") for clip in shown)
        self._seeker = functools.lru_cache(1)(lambda number: Seeker(shown[number]))

    def picture(self, position: int) -> tuple[Frame, int] | None:
        column = int(np.searchsorted(self._table[0], self._steps[position], "right")) - 1
        if column < 0:
            return None
        step, number, index = self._table[:, column].tolist()
        if not self.clips[number].path.exists():
            raise FormatError(f"The clip {self.clips[number].path} is gone.")
        return self._seeker(number).frame(index)[self._tiles[number]], step

    def pictures(self) -> Iterator[tuple[int, Frame]]:
        for number, clip in enumerate(self.clips):
            steps, _, indices = self._table[:, self._table[1] == number]
            wanted = dict(zip(indices.tolist(), steps.tolist(), strict=True))
            for index, frame in zip(range(max(wanted) + 1), clip.frames(), strict=False):
                if index in wanted:
                    position = max(int(np.searchsorted(self._steps, wanted[index], "right")) - 1, 0)
                    yield position, frame[self._tiles[number]]


def positions_in_steps(episode: Episode) -> Array:
    """How many steps the episode had taken at each position."""
    steps = episode.steps
    return np.concatenate([steps[:1], steps + 1]) if len(steps) else np.zeros(1, np.int64)


def steps_and_end(episode: Episode) -> Array:
    """The number of each stored step, followed by the last number plus one for the end."""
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
    """Read a run's index of clips. ``size`` and ``modified`` only serve as the cache's key."""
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
    by_env = defaultdict(list)
    for name, clip in named:
        ticks = clip.info["ticks"]
        first, (last, stride, count) = ticks[0][0], ticks[-1]
        for env in clip.info["envs"]:
            by_env[clip.info["env_id"], env].append((name, clip, first, last + stride * count))
    return by_env


def unfinished_clips(run: Path) -> list[Path]:
    """The run's clips that are still being written, or whose writer was killed."""
    paths = filter(is_partial, (run / "videos").glob("*.partial.*"))
    return sorted(path for path in paths if finished_suffix(path) in (".mp4", RAW_SUFFIX))


def find(episode: Episode, steps: Array, unfinished: Sequence[Clip] = ()) -> list[Camera]:
    """The episode's cameras: observed pictures, clips, then other pictures such as annotations.

    The ``unfinished`` clips are searched too.
    """
    observed: list[Camera] = []
    others: list[Camera] = []
    for key, layout in episode._meanings.pictures.items():
        is_observed = key in episode._meanings.observations
        (observed if is_observed else others).append(PixelCamera(episode, steps, key, layout))
    open_clips = _by_env((c.info["track"], c) for c in unfinished if c.info.get("ticks"))
    by_name: dict[str, dict[str, Clip]] = defaultdict(dict)
    for name, clip in clips_near(episode) + _near(episode, open_clips):
        track = clip.info.get("track", name)
        if not clip.info.get("drawn"):  # Two outputs of a logger may each have stored it.
            by_name[track].setdefault(str([clip.info["ticks"], clip.info.get("from_reset")]), clip)
        elif clip.info.get("episode") == episode.id:  # If it was drawn again, the latest counts.
            by_name[track] = {"": clip}
    filmed = [
        ClipCamera(name, episode, steps, [*clips.values()]) for name, clips in by_name.items()
    ]
    filmed.sort(key=lambda camera: camera.is_drawn)
    return [*observed, *(camera for camera in filmed if camera.clips), *others]


def clips_near(episode: Episode) -> list[tuple[str, Clip]]:
    """The clips of the episode's sub-env that overlap its steps, each with its logged name."""
    run = run_of(episode.path)
    return [] if run is None else _near(episode, clips_by_env(run))


def _near(episode: Episode, by_env: ClipsByEnv) -> list[tuple[str, Clip]]:
    clips = by_env.get((episode.provenance.get("env_id"), episode.env), ())
    start, stop = episode.env_step, episode.env_step + episode.length
    return [(name, clip) for name, clip, first, last in clips if first <= stop and last >= start]


def step_shifts(first: Episode, second: Episode) -> tuple[int, int] | None:
    """What to add to each episode's step numbers, so that both count from the same point.

    An episode whose recording began late, as a flight recording does, counts its steps from there.
    That can be made up for only if the other is a recording of the same episode. Otherwise the
    result is None.
    """
    if first.from_reset and second.from_reset:
        return 0, 0
    env_id, other_id = (episode.provenance.get("env_id") for episode in (first, second))
    is_same_env = env_id is not None and (env_id, first.env) == (other_id, second.env)
    later = second.env_step - first.env_step
    if not (is_same_env and -second.length < later < first.length):
        return None
    return max(-later, 0), max(later, 0)
