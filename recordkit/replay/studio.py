"""Starts the processes that draw, and asks them for pictures."""

from __future__ import annotations

import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import uuid
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Any

import cloudpickle

from recordkit._base.dtypes import Array
from recordkit.errors import InputError, ReplayError
from recordkit.replay import recipes
from recordkit.replay.painter import DrawOptions
from recordkit.replay.script import Script

if TYPE_CHECKING:
    from gymnasium.envs.registration import EnvSpec

_MAIN = "from recordkit.replay.painter import main; main()"
_CLOSING_SECONDS = 2
_GL_ADVICE = (
    "MuJoCo needs EGL or OSMesa to draw with no display. On Debian: apt install libosmesa6. "
    "MUJOCO_GL chooses between them."
)
_ABOUT_GL = re.compile(r"GL|(?<![a-z])(egl|osmesa|glfw|glx|gl_context)")


class _FailureError(ReplayError):
    """The error for an env that raised while it was drawn, or whose process ended."""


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
            raise _FailureError(f"The process that draws ended with code {code}. {tail}") from None
        if "refusal" in reply:
            refusal = ReplayError(reply["refusal"])
            refusal.step, refusal.key = reply["step"], reply["key"]
            raise refusal
        if "failure" in reply:
            failure = _FailureError(f"The env could not be drawn. It raised {reply['failure']}")
            failure.add_note(reply["trace"])
            raise failure
        return reply["result"]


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


def scene_page_in_process(
    scripts: Sequence[Script], shifts: Sequence[int], fps: float, is_dark: bool
) -> str:
    """Run ``scene.page`` in a process that has no OpenGL, and lasts for this one call."""
    process = _Process({"MUJOCO_GL": "disable"})
    try:
        return str(process.call("scene_page", DrawOptions(), scripts, shifts, fps, is_dark))
    finally:
        process.close()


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
                if not isinstance(error, _FailureError):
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
