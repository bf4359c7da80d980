"""The pictures of an episode that was never filmed, drawn on demand in other processes."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from importlib import metadata
from typing import IO, TYPE_CHECKING, Any

import cloudpickle

from recordkit._base.dtypes import Array
from recordkit._base.progress import progress_bar
from recordkit.errors import InputError, ReplayError, require, whole_number
from recordkit.pictures.encoder import Frame
from recordkit.reading.cameras import Camera, positions_in_steps, step_shifts, steps_and_end
from recordkit.replay import recipes
from recordkit.replay.cache import FrameCache
from recordkit.replay.layers import is_torchrl
from recordkit.replay.painter import DrawOptions, FailureError
from recordkit.replay.poses import State, checked_state
from recordkit.replay.script import Script
from recordkit.replay.stage import MAX_SIDE

if TYPE_CHECKING:
    from gymnasium.envs.registration import EnvSpec

    from recordkit.reading.episode import Episode


MakeEnv = Callable[[], Any]
Size = int | tuple[int, int]
OnProgress = Callable[[int, int], object]
NAME = "drawn afterwards"
_DRAWING_PACKAGES = ("gymnasium", "dm_control")
_MAIN = "from recordkit.replay.painter import main; main()"
_CLOSING_SECONDS = 2
_GL_ADVICE = (
    "MuJoCo needs EGL or OSMesa to draw with no display. On Debian: apt install libosmesa6. "
    "MUJOCO_GL chooses between them."
)
_ABOUT_GL = re.compile(r"GL|(?<![a-z])(egl|osmesa|glfw|glx|gl_context)")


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
    fps, process = episodes[-1]._playing_fps, _Process({"MUJOCO_GL": "disable"})
    try:
        return str(process.call("scene_page", DrawOptions(), scripts, shifts, fps, is_dark))
    finally:
        process.close()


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


# The processes.


class _Process:
    """The process of one painter. It ends when it is closed or freed, or with its parent."""

    def __init__(self, settings: Mapping[str, str]) -> None:
        # The episode that the painter has open.
        self.script: Script | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        variables = {name: text for name, text in os.environ.items() if name != "PYOPENGL_PLATFORM"}
        variables |= {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", **settings}
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        self._child = subprocess.Popen(
            # -P, so that it imports nothing from the working directory that we would not.
            [sys.executable, "-P", "-c", _MAIN],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=variables,
            start_new_session=True,  # So that what the env starts can be ended with it.
        )
        self.close = weakref.finalize(self, _end, self._child, self._log, os.getpid())

    def call(self, name: str, *arguments: object) -> Any:
        child = self._child
        assert child.stdin is not None and child.stdout is not None
        try:
            request = cloudpickle.dumps((name, arguments))
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(
                f"make_env and state go to another process, but cannot be pickled: {error}. "
                "Have them make what they need, and not refer to a live env."
            ) from error
        try:
            pickle.dump(request, child.stdin)
            child.stdin.flush()
            reply = pickle.load(child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            with suppress(OSError):
                child.stdin.close()  # If only its reply was garbled, it is waiting for a request.
            code = child.wait()
            self._log.seek(0)
            tail = self._log.read()[-1000:].decode(errors="replace").strip()
            raise FailureError(f"The process that draws ended with code {code}. {tail}") from None
        if isinstance(reply, ReplayError):
            raise reply
        return reply


def _end(child: subprocess.Popen[bytes], log: IO[bytes], owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        assert child.stdin is not None and child.stdout is not None
        with suppress(OSError, subprocess.TimeoutExpired):
            child.stdin.close()  # The painter then closes its env and exits.
            child.wait(_CLOSING_SECONDS)
        with suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL) if hasattr(os, "killpg") else child.kill()
        child.wait()
        child.stdout.close()
    log.close()


def _backends() -> list[dict[str, str]]:
    """The ways to reach OpenGL that are worth a try. MuJoCo chooses one as it is imported."""
    is_chosen = os.environ.get("MUJOCO_GL", "") in ("egl", "osmesa", "glfw", "glx", "cgl", "wgl")
    if is_chosen or sys.platform != "linux":
        return [{}]
    names = ["egl", "osmesa", *(["glfw"] if os.environ.get("DISPLAY") else [])]
    return [{"MUJOCO_GL": name} for name in names]


def _takes_same_env(first: Script, second: Script) -> bool:
    """Whether one env can draw both. Attributes and models may differ: each episode sets them."""
    if first.view is not None or second.view is not None:
        return first.view is not None and second.view is not None
    stripped = [(script.recipe or {}) | {"attributes": None} for script in (first, second)]
    return stripped[0] == stripped[1]


class Studio:
    """A pool of processes, each with a ``Painter`` that draws episodes with the user's options.

    It keeps up to ``at_once`` processes, so that so many episodes can be drawn in turn cheaply.
    """

    def __init__(self, options: DrawOptions, at_once: int = 1) -> None:
        self.options, self._at_once = options, at_once
        # The least recently used comes first.
        self._processes: list[_Process] = []
        self._backends, self._pid = _backends(), os.getpid()
        # Part of the cache key of what the user's own code draws, which another studio may not
        # reuse.
        self.token = uuid.uuid4().hex

    def check(self, script: Script) -> EnvSpec | None:
        """Raise if the episode is known not to be drawable. Returns the spec of its env."""
        script.require_steps(self.options.state)
        if self.options.make_env is not None or script.view is not None:
            return None
        recipe = script.require_recipe()
        spec = recipes.registered_spec(recipe)
        recipes.check(recipe, spec, not script.has_poses(self.options.state), script.start)
        return spec

    def draw(self, script: Script, position: int) -> Array | None:
        process = self._take(script)
        try:
            if process is None:
                process, frame = self._start(script, position)
            else:
                frame = self._ask(process, script, position)
        except BaseException:
            if process is not None:
                process.close()
            raise
        self._processes.append(process)
        return frame

    def _take(self, script: Script) -> _Process | None:
        """The process that has the episode open, or else a spare one with the same env."""
        if self._pid != os.getpid():  # A forked child would mix its requests with its parent's.
            self._processes, self._pid = [], os.getpid()
        for process in self._processes:
            if process.script is not None and process.script.is_same(script):
                self._processes.remove(process)
                return process
        if len(self._processes) < self._at_once:
            return None
        oldest = self._processes.pop(0)
        if oldest.script is not None and _takes_same_env(oldest.script, script):
            return oldest
        oldest.close()
        return None

    def _ask(self, process: _Process, script: Script, position: int) -> Array | None:
        if process.script is None or not process.script.is_same(script):
            process.call("open", self.options, script, self.check(script))
            process.script = script
        frame: Array | None = process.call("draw", None, position)
        return frame

    def _start(self, script: Script, position: int) -> tuple[_Process, Array | None]:
        """Start a process and draw one picture, trying each OpenGL backend until one works."""
        self.check(script)
        failures = []
        for settings in self._backends:
            process = _Process(settings)
            try:
                frame = self._ask(process, script, position)
            except BaseException as error:
                process.close()
                if not isinstance(error, FailureError):
                    raise
                failures.append(error)
                report = "".join([str(error), *getattr(error, "__notes__", ())])
                if script.is_mujoco or "GL" in report:
                    continue
                break
            if failures:
                self._backends = [settings]
            return process, frame
        # A process that crashed has left no traceback, and OpenGL is the likeliest cause.
        trace = "".join(getattr(failures[-1], "__notes__", ()))
        if script.is_mujoco and (not trace or _ABOUT_GL.search(trace)):
            raise ReplayError(f"{failures[-1]} {_GL_ADVICE}") from failures[-1]
        raise failures[-1]

    def close(self) -> None:
        while self._processes:
            self._processes.pop().close()
