"""The pictures of an episode that was never filmed, drawn when they are asked for."""

from __future__ import annotations

import functools
import hashlib
import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib import metadata
from typing import TYPE_CHECKING, Any

from recordkit._base.dtypes import Array
from recordkit._base.progress import progress_bar
from recordkit.errors import InputError, ReplayError, require, whole_number
from recordkit.pictures.encoder import Frame
from recordkit.reading.cameras import Camera, positions_in_steps, step_shifts, steps_and_end
from recordkit.replay.cache import FrameCache
from recordkit.replay.layers import is_torchrl
from recordkit.replay.painter import DrawOptions
from recordkit.replay.poses import State, checked_state
from recordkit.replay.script import Script
from recordkit.replay.stage import MAX_SIDE
from recordkit.replay.studio import Studio, scene_page_in_process

if TYPE_CHECKING:
    from recordkit.reading.episode import Episode

MakeEnv = Callable[[], Any]
Size = int | tuple[int, int]
OnProgress = Callable[[int, int], object]
NAME = "drawn afterwards"
_DRAWING_PACKAGES = ("gymnasium", "dm_control")


class Drawing:
    """The user's choices of pictures, and the processes that draw those which are not stored.

    ``at_once`` is how many episodes may be drawn in turn, as in the viewer. Those may be of any
    env, so then an env that lacks ``camera`` is drawn with its default. ``shares_process`` says
    that the caller will never close the drawing, which then shares a process with the next such
    drawing.
    """

    def __init__(
        self,
        camera: str | None = None,
        make_env: MakeEnv | None = None,
        state: State | None = None,
        size: Size | None = None,
        at_once: int = 1,
        shares_process: bool = False,
    ) -> None:
        check_make_env(make_env)
        name = None if camera in (None, NAME) else str(camera)
        self._name, self._shares_process = camera, shares_process
        options = DrawOptions(
            make_env, checked_state(state), _checked_size(size), name, at_once > 1
        )
        self.studio = Studio(options, at_once)

    def camera(self, episode: Episode, progress: OnProgress | None = None) -> Camera:
        """The stored pictures, or drawn ones if none are stored with that camera and size."""
        name, options = self._name, self.studio.options
        stored = [cam for cam in episode.cameras() if not (cam.is_drawn and options.has_user_code)]
        chosen = [camera for camera in stored if name in (None, camera.name)]
        if chosen and options.size is None:
            return chosen[0]
        has_views = Script(episode).is_mujoco
        if stored and not chosen and name != NAME and not has_views:
            names = ", ".join(camera.name for camera in stored)
            raise InputError(f"There is no camera {name!r}. Choose from: {names}.")
        try:
            return self.drawn(episode, progress)
        except ReplayError as error:
            if stored:
                raise
            raise ReplayError(f"Episode {episode.id} has no pictures stored. {error}") from None

    def drawn(
        self, episode: Episode, progress: OnProgress | None = None, steps: Array | None = None
    ) -> DrawnCamera:
        steps = positions_in_steps(episode) if steps is None else steps
        return DrawnCamera(episode, steps, self.studio, progress, self._shares_process)

    def close(self) -> None:
        self.studio.close()


def viewpoints(episode: Episode) -> list[str]:
    """The names of the MuJoCo cameras from which the episode's stored model can be drawn."""
    view = Script(episode).view
    if view is None:
        return []
    return [*(name or str(index) for index, name in enumerate(view["cameras"])), "free"]


def scene_page(episodes: Sequence[Episode], is_dark: bool = False) -> str:
    """A web page with one MuJoCo episode in 3D, or with two, of which the first is a ghost."""
    scripts = [Script(episode, steps_and_end(episode)) for episode in episodes]
    for script in scripts:
        script.require_steps(None)
        if script.view is None:
            raise ReplayError(
                f"Episode {script.name} has no stored MuJoCo model and poses, so it cannot be "
                "shown in 3D. Export it as 'html' or 'mp4'."
            )
    require("viser", "3d")
    shifts = (step_shifts(episodes[0], episodes[-1]) or (0, 0))[: len(episodes)]
    return scene_page_in_process(scripts, shifts, episodes[-1]._playing_fps, is_dark)


def check_make_env(make_env: object) -> None:
    if make_env is not None and (not callable(make_env) or is_torchrl(make_env)):
        raise InputError(f"make_env must be a function that makes the env, got {make_env!r:.100}.")


def _checked_size(size: Size | None) -> tuple[int, int] | None:
    if size is None:
        return None
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or max(whole_number("size", side) for side in sides) > MAX_SIDE:
        raise InputError(f"size must be (height, width), each up to {MAX_SIDE:,}, got {size!r}.")
    return int(sides[0]), int(sides[1])


class DrawnCamera(Camera):
    """A camera whose pictures are drawn when they are asked for, and then cached.

    ``method`` says whether it draws from the stored ``"poses"`` or by ``"replay"``.
    """

    is_drawn = True

    def __init__(
        self,
        episode: Episode,
        steps: Array,
        studio: Studio,
        progress: OnProgress | None,
        shares_process: bool,
    ) -> None:
        super().__init__(NAME, episode, steps, episode._playing_fps)
        self._script, self._studio, self._progress = Script(episode, steps), studio, progress
        studio.check(self._script)
        options, library = studio.options, _drawn_by(self._script, studio.options)
        if library is not None and shares_process:
            shared = replace(options, make_env=None, state=None)
            self._studio = _shared_studio(shared, threading.get_ident())
        self.method = "poses" if self._script.has_poses(options.state) else "replay"
        identity = [str(episode.path.resolve()), episode.id, self._script.recipe]
        # The version differs whenever the pictures may.
        self.version = hashlib.sha256(
            json.dumps([identity, library or studio.token, options.size, options.camera]).encode()
        ).hexdigest()
        self._cache = FrameCache(self.version[:32])
        # The position up to which a replay has been drawn, and the error if it then departed.
        self._reached = -1
        self._departure: ReplayError | None = None

    def _frame(self, position: int) -> Frame | None:
        step = int(self._steps[position])
        if (frame := self._cache.get(step)) is None:
            frame = self._studio.draw(self._script, position)
            if frame is not None:
                self._cache.put(step, frame)
        return frame

    def draw_towards(self, position: int, seconds: float) -> int:
        """Replay towards ``position`` for about ``seconds``, and return the position reached."""
        deadline = time.monotonic() + seconds
        while self.method == "replay" and self._reached < position:
            if self._departure is not None:
                raise self._departure
            try:
                self._frame(self._reached + 1)
            except ReplayError as error:
                self._departure = error if error.step is not None else None
                raise
            self._reached += 1
            if time.monotonic() > deadline:
                return self._reached
        return position

    def picture(self, position: int) -> tuple[Frame, int] | None:
        if not -len(self._steps) <= position < len(self._steps):
            raise IndexError(f"There is no picture {position}: the last is {len(self._steps) - 1}.")
        position %= len(self._steps)
        frame = self._cache.get(int(self._steps[position]))
        if frame is None:
            self.draw_towards(position, float("inf"))
            frame = self._frame(position)
        return None if frame is None else (frame, int(self._steps[position]))

    def pictures(self) -> Iterator[tuple[int, Frame]]:
        with ExitStack() as stack:
            report = self._progress or stack.enter_context(progress_bar("Drawing"))
            for position in range(len(self._steps)):
                frame = self._frame(position)
                report(position + 1, len(self._steps))
                if frame is not None:
                    yield position, frame


def _drawn_by(script: Script, options: DrawOptions) -> str | None:
    """The library and version whose code alone draws the episode, or None if the user's has a part.

    Nothing shows all the files on which the user's code depends, so its pictures aren't reused.
    """
    package = (script.recipe or {}).get("package", "dm_control")
    if script.view is None and (options.has_user_code or package not in _DRAWING_PACKAGES):
        return None
    return _version_of("mujoco" if script.view is not None else package)


@functools.cache
def _version_of(package: str) -> str | None:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return None


@functools.lru_cache(maxsize=1)
def _shared_studio(options: DrawOptions, thread: int) -> Studio:
    """The studio that a thread's brief drawings share, so that a loop starts one process."""
    return Studio(options)
