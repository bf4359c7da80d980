"""Reads and sets what a simulator's picture depends on.

A *pose* changes with each step. A *scene* is the rest, such as sizes and where a target is, which
may change with each reset.
"""

from __future__ import annotations

import abc
import base64
import operator
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import zstandard

from recordkit._base.dtypes import Array
from recordkit._base.values import is_instance
from recordkit.errors import InputError
from recordkit.replay.layers import dm_control_in, is_gymnasium

State = tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]

_STATES: dict[int, State] = {}
_STATE, _DATA = operator.attrgetter("state"), operator.attrgetter("data")
_CLASSIC_PACKAGE = "gymnasium.envs.classic_control."
_MUJOCO_POSE = ("qpos", "qvel", "act", "mocap_pos", "mocap_quat")
_MUJOCO_SCENE = (
    *("body_pos", "body_quat", "geom_size", "geom_pos", "geom_quat", "geom_rgba", "site_size"),
    *("site_pos", "site_quat", "site_rgba", "cam_pos", "cam_quat", "light_pos", "mat_rgba"),
)


class Poses(abc.ABC):
    """How the poses of one kind of simulator are kept. Each method takes the base env."""

    name: str
    # Whether the base env's observation is its pose, rounded to float32.
    is_observed = False

    @abc.abstractmethod
    def read(self, *bases: Any) -> Any:
        """An env's pose. The built-in kinds take several envs too, and join theirs end to end."""

    @abc.abstractmethod
    def put(self, base: Any, pose: Any) -> Any:
        """Set the pose. Returns the base env's observation there, if that can be worked out."""

    def put_for_picture(self, base: Any, pose: Any, follows_step: bool) -> None:
        self.put(base, pose)

    def read_scene(self, base: Any) -> Any:
        """A value that is quick to compare with an earlier one."""
        return None

    def scene_as_json(self, scene: Any) -> Any:
        return scene

    def put_scene(self, base: Any, scene: Any, aims: bool) -> None:  # noqa: B027 - optional
        """``scene`` is what ``scene_as_json`` gave. With ``aims``, the camera is set too."""


@dataclass(frozen=True)
class UsersPoses(Poses):
    """The poses that the user's own ``state=(get, set)`` reads and sets."""

    state: State
    name = "state"

    def read(self, *bases: Any) -> Any:
        return self.state[0](*bases)

    def put(self, base: Any, pose: Any) -> Any:
        return self.state[1](base, pose)


def remember_state(base: Any, state: State) -> None:
    """So that an env which is being recorded can be restored without being told again."""
    if id(base) not in _STATES:
        weakref.finalize(base, _STATES.pop, id(base), None)
    _STATES[id(base)] = state


def remembered_state(base: Any) -> State | None:
    return _STATES.get(id(base))


def checked_state(state: Any) -> State | None:
    if state is None:
        return None
    if not (isinstance(state, tuple | list) and len(state) == 2 and all(map(callable, state))):
        raise InputError(
            f"state must be a pair of functions, get(env) and set(env, state), got {state!r:.100}."
        )
    return state[0], state[1]


class _Classic(Poses):
    """The poses of Gymnasium's classic control envs.

    ``sizes`` are the attributes that the picture also shows. ``observe`` names the method that
    gives the observation, where that is not the pose itself.
    """

    name = "classic_control"

    def __init__(self, sizes: tuple[str, ...], observe: str | None = None) -> None:
        self._sizes, self._read_sizes = sizes, operator.attrgetter(*sizes)
        self._observe = observe
        self.is_observed = observe is None

    def read(self, *bases: Any) -> Array:
        return np.array([*map(_STATE, bases)], np.float64).reshape(-1)

    def put(self, base: Any, pose: Array) -> Array:
        base.state = np.array(pose, np.float64)
        if self._observe is None:
            return np.array(pose, np.float32)
        return np.asarray(getattr(base, self._observe)())

    def read_scene(self, base: Any) -> Any:
        return self._read_sizes(base)

    def scene_as_json(self, scene: Any) -> list[float]:
        return [float(np.ravel(each)[0]) for each in scene]

    def put_scene(self, base: Any, scene: Any, aims: bool) -> None:
        for name, size in zip(self._sizes, scene, strict=True):
            if getattr(base, name) != float(size):
                setattr(base, name, float(size))


class _Pendulum(_Classic):
    """Pendulum's poses. They include the latest torque, which its picture shows as an arrow."""

    def read(self, *bases: Any) -> Array:
        numbers: list[Any] = []
        for base in bases:
            has_torque = base.last_u is not None
            numbers += (*base.state, base.last_u if has_torque else 0, has_torque)
        return np.array(numbers, np.float64)

    def put(self, base: Any, pose: Array) -> Array:
        base.last_u = np.float32(pose[2]) if pose[3] else None
        return super().put(base, pose[:2])


class _CartPoles(_Classic):
    """The poses of CartPole's vector env in numpy. A ``CartPoleEnv`` is set to one of them."""

    def read(self, *bases: Any) -> Array:
        return np.asarray(bases[0].state.T)


_HILL = ("min_position", "max_position", "goal_position")
# A subclass may draw more than its parent does, so these are looked up by their exact class.
_CLASSICS = {
    "cartpole.CartPoleEnv": _Classic(("length", "x_threshold")),
    "cartpole.CartPoleVectorEnv": _CartPoles(("length", "x_threshold")),
    "mountain_car.MountainCarEnv": _Classic(_HILL),
    "continuous_mountain_car.Continuous_MountainCarEnv": _Classic(_HILL),
    "acrobot.AcrobotEnv": _Classic(("LINK_LENGTH_1", "LINK_LENGTH_2"), "_get_ob"),
    "pendulum.PendulumEnv": _Pendulum(("l", "max_torque"), "_get_obs"),
}


class Mujoco(Poses):
    """The poses of a Gymnasium ``MujocoEnv``."""

    name = "mujoco"

    def __init__(self) -> None:
        self._mujoco = sys.modules["mujoco"]
        self._read_arrays = operator.attrgetter(*_MUJOCO_SCENE)
        self._first_aim: Array | None = None
        # Each env's MjData, and flat views of their parts, which are copied with the GIL held.
        self._datas: list[Any] = []
        self._parts: list[Any] = []
        self._views: list[memoryview] = []

    def physics(self, base: Any) -> tuple[Any, Any]:
        """MuJoCo's own model and data."""
        return base.model, base.data

    def _parts_of(self, *bases: Any) -> list[Any]:
        if (datas := [self.physics(base)[1] for base in bases]) != self._datas:
            parts = (getattr(data, name).reshape(-1) for data in datas for name in _MUJOCO_POSE)
            self._datas, self._parts = datas, [part for part in parts if part.size]
            self._views = [part.data for part in self._parts]
        return self._parts

    def read(self, *bases: Any) -> Array:
        return np.frombuffer(bytearray().join(self._parts_of(*bases)))

    def read_bytes(self, *bases: Any) -> bytes:
        """The same in less time, for Gymnasium's envs."""
        if [*map(_DATA, bases)] != self._datas:
            self._parts_of(*bases)
        return b"".join(self._views)

    def _set(self, base: Any, pose: Array) -> None:
        start = 0
        for part in self._parts_of(base):
            part[:], start = pose[start : start + len(part)], start + len(part)

    def put(self, base: Any, pose: Array) -> Any:
        self._set(base, pose)
        self._mujoco.mj_forward(*self.physics(base))
        return base._get_obs() if hasattr(base, "_get_obs") else None

    def put_for_picture(self, base: Any, pose: Array, follows_step: bool) -> None:
        """After a step, Gymnasium draws the bodies where the last time step found them."""
        mujoco, (model, data) = self._mujoco, self.physics(base)
        self._set(base, pose)
        if follows_step and model.opt.integrator != mujoco.mjtIntegrator.mjINT_RK4:
            mujoco.mj_integratePos(model, data.qpos, data.qvel, -model.opt.timestep)
        mujoco.mj_forward(model, data)

    def _aim(self, base: Any) -> Array:
        """Where the free camera looks. Gymnasium aims it once, at the first picture."""
        renderer = getattr(base, "mujoco_renderer", None)
        if renderer is None:
            return np.zeros(3)
        if renderer.viewer is not None:
            return np.array(renderer.viewer.cam.lookat)
        if self._first_aim is None:
            chosen = (renderer.default_cam_config or {}).get("lookat")
            middle = np.median(base.data.geom_xpos, 0)
            self._first_aim = middle if chosen is None else np.array(chosen, np.float64)
        return self._first_aim

    def _put_aim(self, base: Any, aim: Array) -> None:
        renderer = base.mujoco_renderer
        renderer.default_cam_config = {**(renderer.default_cam_config or {}), "lookat": aim}
        if renderer.viewer is not None:
            renderer.viewer.cam.lookat[:] = aim

    def read_scene(self, base: Any) -> bytes:
        arrays = (*self._read_arrays(self.physics(base)[0]), self._aim(base))
        return b"".join([each.tobytes() for each in arrays])

    def scene_as_json(self, scene: bytes) -> str:
        return base64.b64encode(zstandard.compress(scene, 1)).decode()

    def put_scene(self, base: Any, scene: Any, aims: bool) -> None:
        arrays = (*self._read_arrays(self.physics(base)[0]), np.zeros(3))
        packed = base64.b64decode(scene)
        if zstandard.frame_content_size(packed) != sum(each.nbytes for each in arrays):
            raise ValueError("the model has other bodies")
        plain, start = zstandard.decompress(packed), 0
        for each in arrays:
            each[...] = np.frombuffer(plain, each.dtype, each.size, start).reshape(each.shape)
            start += each.nbytes
        if aims:
            self._put_aim(base, arrays[-1])


class DmControl(Mujoco):
    """The poses of an env of dm_control's suite."""

    name = "dm_control"

    def physics(self, base: Any) -> tuple[Any, Any]:
        physics = dm_control_in(base).physics
        return physics.model.ptr, physics.data.ptr

    def _aim(self, base: Any) -> Array:
        return np.zeros(3)  # Its free camera is aimed anew for each picture.

    def _put_aim(self, base: Any, aim: Array) -> None:
        pass

    def put(self, base: Any, pose: Array) -> Any:
        from dm_control.rl.control import flatten_observation

        env = dm_control_in(base)
        self._set(base, pose)
        env.physics.forward()
        observation = env.task.get_observation(env.physics)
        return flatten_observation(observation) if env._flat_observation else observation

    def put_for_picture(self, base: Any, pose: Array, follows_step: bool) -> None:
        env = dm_control_in(base)
        self.put(base, pose)
        if follows_step:
            env.task.after_step(env.physics)  # It colours the body by the reward, if asked to.


def poses_of(base: Any) -> Poses | None:
    """How the base env's poses are kept, if it is of a kind that is known here."""
    kind = f"{type(base).__module__}.{type(base).__name__}"
    if kind.startswith(_CLASSIC_PACKAGE):
        return _CLASSICS.get(kind.removeprefix(_CLASSIC_PACKAGE))
    if is_instance(base, "gymnasium.envs.mujoco.mujoco_env", "MujocoEnv"):
        return Mujoco()
    is_known = not is_gymnasium(base) or kind.startswith("shimmy.")
    return DmControl() if is_known and dm_control_in(base) is not None else None
