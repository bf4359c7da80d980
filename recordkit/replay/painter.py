"""Draws episodes. It runs in a process of its own, which ``studio.py`` starts and talks to.

Two rendering envs in one process can spoil each other's pictures, and a renderer may crash.
"""

from __future__ import annotations

import os
import pickle
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from recordkit._base import forks
from recordkit._base.dtypes import Array
from recordkit._base.values import is_instance
from recordkit.errors import RecordkitError, ReplayError
from recordkit.replay import plain, recipes, trees
from recordkit.replay.drivers import driver_for
from recordkit.replay.layers import base_of, dm_control_in, is_dm_env, is_torchrl, layers
from recordkit.replay.player import Player, matching_poses, shaped_pose
from recordkit.replay.poses import DmControl, Mujoco, Poses, State, UsersPoses
from recordkit.replay.script import Script
from recordkit.replay.starts import Watch

_DM_CONTROL_SIZE = (240, 320)
MAX_SIDE = 4096
# A graphics card may shade the same scene a little differently.
_SAME_PICTURE = 16


@dataclass(frozen=True)
class DrawOptions:
    """The user's choices of how episodes are drawn.

    ``size`` is (height, width), and ``camera`` the name or number of one of MuJoCo's.
    """

    make_env: Any = None
    state: State | None = None
    size: tuple[int, int] | None = None
    camera: str | None = None


class Painter:
    """Draws an episode's pictures in an env of its own, from poses or by replaying it.

    To draw from poses, it keeps that env from one episode to the next.
    """

    def __init__(self, options: DrawOptions) -> None:
        self._options = options
        self._env: Any = None
        self._player: Player | None = None
        self._poses: Poses | None = None
        self._frame: Array | None = None

    def open(self, script: Script, spec: Any) -> None:
        self._script, self._spec, self._player = script, spec, None
        if not script.has_poses(self._options.state):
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
        self._set_scene(self._poses)

    def _build(self, with_wrappers: bool) -> None:
        self.close()
        if self._options.make_env is not None:
            self._env = self._options.make_env()
        else:
            recipe = self._script.require_recipe()
            self._env = recipes.build(recipe, self._spec, with_wrappers, "rgb_array")
        driver_for(self._env)  # It raises for what is no env.
        self._base = base_of(self._env)
        for layer in [*layers(self._env), *getattr(self._env, "transform", [])]:
            if hasattr(type(layer), "_recorders"):
                layer.pause()
        if getattr(self._base, "render_mode", "rgb_array") != "rgb_array":
            self._base.render_mode = "rgb_array"
        self._aim()

    def _set_scene(self, poses: Poses) -> None:
        """The reset comes first, since it may make what no scene holds, such as a terrain."""
        start = dict(self._script.start)
        if not plain.is_plain(start.get("options")):
            del start["options"]
        with Watch.of(self._base).imitating(start, lambda result: result):
            driver_for(self._env).reset(start)
        Watch.of(self._base).put_scene(start, aims=True)
        has_terrain = isinstance(poses, DmControl) and poses.physics(self._base)[0].nhfield
        if has_terrain and not {"seed", "random"} & set(start):
            raise ReplayError(
                f"The reset before episode {self._script.name} was not seen, and its terrain "
                "follows from that. Call record() before the env's first reset."
            )

    def draw(self, position: int) -> Array | None:
        """None if the pose there was not seen."""
        if self._poses is None:
            return self._replayed(position)
        if not (stored := self._script.pose(position)):
            return None
        pose = shaped_pose(self._poses, self._base, stored)
        self._poses.put_for_picture(self._base, pose, bool(self._script.steps[position]))
        if isinstance(self._poses, UsersPoses):
            self._check_state(self._poses, position)
        return self._render()

    def _check_state(self, poses: Poses, position: int) -> None:
        actual = dict(trees.leaves(poses.read(self._base)))
        for path, leaf in trees.leaves(shaped_pose(poses, self._base, self._script.pose(position))):
            values = trees.on_host(leaf), trees.on_host(actual[path])
            if not np.allclose(*values, 1e-3, 1e-3, equal_nan=True):
                raise ReplayError(
                    f"At step {self._script.steps[position]}, get(env) does not give what "
                    f"set(env, state) was just given{' in ' * bool(path)}{'/'.join(path)}. Have "
                    "set put back all that get reads."
                )

    def _replayed(self, position: int) -> Array | None:
        """Every step is drawn, since drawing may move things too, such as a lander's sparks."""
        player, self._player = self._player, None
        if player is None or player.position > position:
            first, _ = self._begin()
            self._frame, player = self._begin()
            if np.abs(self._frame.astype(int) - first).max() > _SAME_PICTURE:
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

    def _begin(self) -> tuple[Array, Player]:
        self._build(with_wrappers=True)
        player = Player(self._env, self._script, None)
        player.go_to(0)
        return self._render(), player

    def close(self) -> None:
        if self._env is not None:
            self._env.close()

    # The camera.

    def _aim(self) -> None:
        options, base = self._options, self._base
        task = dm_control_in(base)
        if task is None and not is_instance(base, "gymnasium.envs.mujoco.mujoco_env", "MujocoEnv"):
            if options.camera is not None:
                raise ReplayError(f"A {type(base).__name__} has one view, so drop the camera.")
            return
        model = Mujoco().physics(base)[0] if task is None else task.physics.model.ptr
        names = [model.camera(index).name for index in range(model.ncam)]
        numbers = {str(index): index for index in range(model.ncam)}
        cameras = {"free": -1} | {name: names.index(name) for name in names if name} | numbers
        if options.camera is not None and options.camera not in cameras:
            raise ReplayError(
                f"There is no camera {options.camera!r}. Choose from: {list(cameras)}."
            )
        if task is None:
            renderer = base.mujoco_renderer
            renderer.height, renderer.width = size = options.size or (
                renderer.height,
                renderer.width,
            )
            renderer.camera_id = cameras.get(options.camera or "", renderer.camera_id)
        else:
            self._size = size = options.size or _DM_CONTROL_SIZE
            self._camera = cameras.get(options.camera or "0", -1)
        if max(size) > MAX_SIDE:
            raise ReplayError(f"The env asks for pictures of {size}. Pass a size up to {MAX_SIDE}.")
        room = model.vis.global_
        room.offheight, room.offwidth = max(room.offheight, size[0]), max(room.offwidth, size[1])

    def _render(self) -> Array:
        options, base = self._options, self._base
        is_chosen = options.size or options.camera or is_dm_env(base)
        if is_chosen and (task := dm_control_in(base)) is not None:
            drawn = task.physics.render(*self._size, camera_id=self._camera)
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

        return np.asarray(
            Image.fromarray(frame).resize(options.size[::-1], Image.Resampling.LANCZOS)
        )


def main() -> None:
    """Each request is a method's name and arguments. A reply is a result, or an error's parts."""
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Envs print.
    # Or the env's own workers would hide this process's end.
    forks.in_child(replies.close)
    painter = None
    while requests.peek(1):
        body = pickle.load(requests)
        try:
            name, arguments = pickle.loads(body)
            if painter is None:
                painter = Painter(arguments[0])
            reply = {"result": getattr(painter, name)(*arguments[1:])}
        except RecordkitError as error:
            place = {name: getattr(error, name, None) for name in ("step", "key")}
            reply = {"refusal": str(error), **place}
        except Exception as error:
            reply = {"failure": f"{type(error).__name__}: {error}", "trace": traceback.format_exc()}
        pickle.dump(reply, replies)
        replies.flush()
    if painter is not None:
        with suppress(Exception):
            painter.close()
    os._exit(0)  # Renderers may hang or complain when they are freed.
