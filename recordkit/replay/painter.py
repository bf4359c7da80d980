"""Draws episodes, in a process of its own that ``drawn.py`` starts and talks to.

Two rendering envs in one process can spoil each other's pictures, and a renderer may crash.
"""

from __future__ import annotations

import os
import pickle
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from recordkit._base import forks
from recordkit._base.dtypes import Array
from recordkit._base.values import is_instance
from recordkit.errors import RecordkitError, ReplayError
from recordkit.replay import recipes, scene, trees
from recordkit.replay.drivers import driver_for
from recordkit.replay.layers import (
    base_of,
    dm_control_in,
    is_dm_env,
    is_torchrl,
    recording_layers,
    render_physics,
)
from recordkit.replay.libraries.mujoco import (
    DM_CONTROL_SIZE,
    DmControl,
    camera_names,
    default_camera,
)
from recordkit.replay.player import Player, matching_poses, reset_as
from recordkit.replay.poses import Poses, State, UsersPoses
from recordkit.replay.script import Script
from recordkit.replay.stage import Stage, camera_number, checked_size

if TYPE_CHECKING:
    from gymnasium.envs.registration import EnvSpec

# A graphics card may shade the same scene differently, by up to so many levels of 255.
_SHADING_TOLERANCE = 16


class FailureError(ReplayError):
    """The error for an env that raised while it was drawn, or whose process ended."""


@dataclass(frozen=True)
class DrawOptions:
    """The user's choices of how episodes are drawn.

    ``size`` is (height, width), and ``camera`` the name or number of a MuJoCo camera. With
    ``may_lack_camera``, an env that has no such camera is drawn with its default.
    """

    make_env: Callable[[], object] | None = None
    state: State | None = None
    size: tuple[int, int] | None = None
    camera: str | None = None
    may_lack_camera: bool = False

    @property
    def has_user_code(self) -> bool:
        return self.make_env is not None or self.state is not None


class Painter:
    """Draws the pictures of one episode at a time.

    It draws from the stored MuJoCo model if that is enough. Otherwise it builds an env, and either
    sets the poses there or replays the episode. An env for poses is kept for the next episode.
    """

    scene_page = staticmethod(scene.page)

    def __init__(self, options: DrawOptions) -> None:
        self._options = options
        self._env: Any = None
        self._player: Player | None = None
        self._poses: Poses | None = None
        self._frame: Array | None = None
        self._stage = Stage(options.size, options.camera, options.may_lack_camera)

    def open(self, script: Script, spec: EnvSpec | None) -> None:
        self._script, self._spec, self._player = script, spec, None
        if script.view is not None or not script.has_poses(self._options.state):
            self._poses = None
            return
        if self._poses is None or script.pose_kind == "state":
            self._build(with_wrappers=False)
        base = self._base
        self._poses = matching_poses(script, base, self._options.state)
        if self._poses is None:
            raise ReplayError(
                f"The poses of episode {script.name} are not those of a {type(base).__name__}. "
                "Make the env that was recorded."
            )
        self._make_terrain(self._poses)

    def _build(self, with_wrappers: bool) -> None:
        self.close()
        if self._options.make_env is not None:
            self._env = self._options.make_env()
        else:
            recipe = self._script.require_recipe()
            self._env = recipes.build(recipe, self._spec, with_wrappers, "rgb_array")
        driver_for(self._env)  # It raises for what is no env.
        self._base = base_of(self._env)
        for layer in recording_layers(self._env):
            layer.pause()
        if getattr(self._base, "render_mode", "rgb_array") != "rgb_array":
            self._base.render_mode = "rgb_array"
        self._set_camera()

    def _make_terrain(self, poses: Poses) -> None:
        """Repeat the episode's reset, which makes what no world holds, such as Box2D's terrain."""
        script = self._script
        reset_as(driver_for(self._env), script, poses)
        has_heights = isinstance(poses, DmControl) and poses.physics(self._base)[0].nhfield
        has_terrain = not poses.is_state or (has_heights and script.fields({}) is None)
        if has_terrain and not {"seed", "random"} & set(script.start):
            raise ReplayError(
                f"The reset before episode {script.name} was not seen, and its terrain follows "
                "from that. Call record() before the env's first reset."
            )

    def draw(self, position: int) -> Array | None:
        """The picture at a position of the open episode, or None if the pose there is missing."""
        if self._poses is None and self._script.view is None:
            return self._replayed(position)
        if not self._script.pose(position):
            return None
        if self._poses is None:
            return self._stage.draw(self._script, position)
        self._poses.put_for_picture(self._base, self._script, position)
        if isinstance(self._poses, UsersPoses):
            self._check_state(self._poses, position)
        return self._render()

    def _check_state(self, poses: Poses, position: int) -> None:
        actual = dict(trees.leaves(poses.read(self._base)))
        for path, leaf in trees.leaves(poses.shaped(self._base, self._script.pose(position))):
            values = trees.on_host(leaf), trees.on_host(actual[path])
            if not np.allclose(*values, 1e-3, 1e-3, equal_nan=True):
                raise ReplayError(
                    f"At step {self._script.steps[position]}, get(env) does not give what "
                    f"set(env, state) was just given{' in ' * bool(path)}{'/'.join(path)}. Have "
                    "set put back all that get reads."
                )

    def _replayed(self, position: int) -> Array | None:
        """Replay to a position. Each step is rendered, since that may move things, like sparks."""
        player, self._player = self._player, None
        if player is None or player.position > position:
            first, _ = self._begin_replay()
            self._frame, player = self._begin_replay()
            if np.abs(self._frame.astype(int) - first).max() > _SHADING_TOLERANCE:
                raise ReplayError(
                    f"Two replays of episode {self._script.name} begin with different pictures, so "
                    "the env has randomness that no observation shows, such as a random map. Draw "
                    "it from self.np_random within reset, or record with state=(get, set)."
                )
        while player.position < position:
            player.step()
            self._frame = self._render()
        self._player = player
        return self._frame

    def _begin_replay(self) -> tuple[Array, Player]:
        self._build(with_wrappers=True)
        player = Player(self._env, self._script, None)
        player.go_to(0, looks_ahead=False)
        return self._render(), player

    def close(self) -> None:
        self._stage.close()
        if self._env is not None:
            self._env.close()

    # The camera.

    def _set_camera(self) -> None:
        options, base = self._options, self._base
        task = dm_control_in(base)
        if task is None and not is_instance(base, "gymnasium.envs.mujoco.mujoco_env", "MujocoEnv"):
            if options.camera is not None and not options.may_lack_camera:
                raise ReplayError(f"A {type(base).__name__} has one view, so drop the camera.")
            return
        model = base.model if task is None else task.physics.model.ptr
        choose = partial(
            camera_number, camera_names(model), options.camera, options.may_lack_camera
        )
        if task is None:
            renderer = base.mujoco_renderer
            size = checked_size(options.size or (renderer.height, renderer.width))
            renderer.height, renderer.width = size
            renderer.camera_id = choose(default_camera(model, renderer.camera_id))
        else:
            self._size = size = checked_size(options.size or DM_CONTROL_SIZE)
            self._camera = choose(0 if model.ncam else -1)
        vis = model.vis.global_  # Its offscreen buffer must hold the picture.
        vis.offheight, vis.offwidth = max(vis.offheight, size[0]), max(vis.offwidth, size[1])

    def _render(self) -> Array:
        options, base = self._options, self._base
        is_chosen = options.size or options.camera or is_dm_env(base)
        if is_chosen and (task := dm_control_in(base)) is not None:
            drawn = render_physics(task.physics, *self._size, camera_id=self._camera)
        else:
            drawn = base.render() if hasattr(base, "render") or not is_torchrl(base) else None
        drawn = drawn[0] if isinstance(drawn, list | tuple) and drawn else drawn
        frame = trees.on_host(drawn)
        frame = frame[0] if frame.ndim == 4 else frame
        if frame.ndim != 3 or frame.dtype != np.uint8 or frame.shape[2] not in (1, 3, 4):
            raise ReplayError(
                f"A {type(base).__name__} draws no pictures: with render_mode='rgb_array', its "
                "render() must return uint8 [height, width, 3]."
            )
        frame = np.ascontiguousarray(np.broadcast_to(frame[..., :3], (*frame.shape[:2], 3)))
        if options.size is None or frame.shape[:2] == options.size:
            return frame
        from PIL import Image

        resized = Image.fromarray(frame).resize(options.size[::-1], Image.Resampling.LANCZOS)
        return np.asarray(resized)


def main() -> None:
    """Answer a studio's requests, which come on stdin, until it closes that.

    A request names a painter's method, and has arguments, of which the first is the options that
    make the painter. A reply is the result, or a ``ReplayError``.
    """
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What an env prints must not get among the replies.
    # If the env's own workers kept the pipe open, the studio would not see this process end.
    forks.in_child(replies.close)
    painter = None
    while requests.peek(1):
        body = pickle.load(requests)
        try:
            name, arguments = pickle.loads(body)
            if painter is None:
                painter = Painter(arguments[0])
            reply = getattr(painter, name)(*arguments[1:])
        except RecordkitError as error:
            reply = ReplayError(str(error))
            reply.step, reply.key = getattr(error, "step", None), getattr(error, "key", None)
        except Exception as error:
            reply = FailureError(
                f"The env could not be drawn. It raised {type(error).__name__}: {error}"
            )
            reply.add_note(traceback.format_exc())
        pickle.dump(reply, replies)
        replies.flush()
    if painter is not None:
        with suppress(Exception):
            painter.close()
    os._exit(0)  # Renderers may hang or complain when they are freed.
