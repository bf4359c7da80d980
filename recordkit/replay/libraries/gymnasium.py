"""The poses of Gymnasium's 2D envs: classic control, LunarLander and BipedalWalker."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.replay.poses import Followed, Poses
from recordkit.replay.worlds import Attributes, Changes, Settings, put_attributes

if TYPE_CHECKING:
    from recordkit.replay.models import ModelFiles
    from recordkit.replay.script import Script


_STATE = operator.attrgetter("state")


class _Classic(Poses):
    """The poses of one class of classic control. A pose is the env's ``state``.

    ``entries`` names the entries of the observation. ``observe`` is the env's method that gives the
    observation, where that is not the pose itself. ``scene`` names the attributes that an earlier
    release kept.
    """

    name, has_own_settings = "classic_control", False
    ignored_attributes = (
        *("state", "steps_beyond_terminated", "last_u", "steps", "prev_done", "low", "high"),
        *("screen", "screens", "clock", "surf", "isopen", "num_envs", "low_state", "high_state"),
        *("closed", "max_episode_steps"),
    )

    def __init__(self, entries: str, scene: str, observe: str | None = None) -> None:
        self._entries, self._scene, self._observe = entries.split(), scene.split(), observe
        self.is_observed = observe is None

    def read(self, *bases: object) -> Array:
        return np.array([*map(_STATE, bases)], np.float64).reshape(-1)

    def put(self, base: Any, pose: Array) -> Array:
        base.state = np.array(pose, np.float64)
        if self._observe is None:
            return np.array(pose, np.float32)
        return np.asarray(getattr(base, self._observe)())

    def follow(self, base: object, attributes: Attributes | None, files: ModelFiles) -> Followed:
        assert attributes is not None
        return Settings(base, attributes), {}

    def put_world(self, base: object, script: Script, changes: Changes) -> None:
        put_attributes(base, script.attributes(changes))

    def put_scene(self, base: object, scene: Any) -> None:
        put_attributes(base, dict(zip(self._scene, map(float, scene), strict=True)))

    def names(self, base: object) -> Mapping[str, list[str]]:
        return {"observation": self._entries}


class _Pendulum(_Classic):
    """Pendulum's poses. They include the latest torque, which its picture shows as an arrow."""

    def read(self, *bases: Any) -> Array:
        numbers: list[float] = []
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


class _Lander(Poses):
    """The poses of a Box2D env. Its terrain is made again by the episode's reset.

    A pose is each body's place and angle. Box2D's contacts and impulses are out of reach.
    """

    name, is_state = "box2d", False
    ignored_attributes = (
        *("screen", "clock", "surf", "isopen", "game_over", "prev_shaping", "particles", "legs"),
        *("sky_polys", "helipad_x1", "helipad_x2", "helipad_y", "wind_idx", "torque_idx", "moon"),
        *("terrain", "terrain_x", "terrain_y", "terrain_poly", "cloud_poly", "scroll", "hull"),
        *("lander", "lidar_render"),
    )
    _ENTRIES = "x y x_velocity y_velocity angle angular_velocity right_contact left_contact"

    def _bodies(self, base: Any) -> list[Any]:
        return [base.lander, *base.legs]

    def read(self, *bases: Any) -> Array:
        bodies = (body for base in bases for body in self._bodies(base))
        places = [(*body.position.tuple, body.angle) for body in bodies]
        return np.array(places, np.float32).reshape(-1)

    def put(self, base: Any, pose: Array) -> None:
        places = pose.reshape(-1, 3).tolist()
        for body, (x, y, angle) in zip(self._bodies(base), places, strict=True):
            body.transform = (x, y), angle

    def names(self, base: object) -> Mapping[str, list[str]]:
        return {"observation": self._ENTRIES.split()}


class _Walker(_Lander):
    _ENTRIES = " ".join(
        [
            "angle angular_velocity x_velocity y_velocity",
            *(f"hip{n} hip{n}_velocity knee{n} knee{n}_velocity contact{n}" for n in (1, 2)),
            *(f"lidar{n}" for n in range(10)),
        ]
    )

    def _bodies(self, base: Any) -> list[Any]:
        return [base.hull, *base.legs]

    def put_for_picture(self, base: Any, script: Script, position: int) -> None:
        """The view follows the hull, and each picture shows the next of its lidar's beams."""
        super().put_for_picture(base, script, position)
        constants, (x, y) = sys.modules[type(base).__module__], base.hull.position
        base.scroll = x - constants.VIEWPORT_W / constants.SCALE / 5
        base.lidar_render = int(script.steps[position])
        for index, beam in enumerate(base.lidar):
            angle, reach = 1.5 * index / 10, constants.LIDAR_RANGE
            beam.p1, beam.p2 = (x, y), (x + math.sin(angle) * reach, y - math.cos(angle) * reach)
            base.world.RayCast(beam, beam.p1, beam.p2)


_POLE = ("position velocity angle angular_velocity", "length x_threshold")
_CAR = ("position velocity", "min_position max_position goal_position")
_LINKS = "cos_angle1 sin_angle1 cos_angle2 sin_angle2 angular_velocity1 angular_velocity2"
# By the class's full name after "gymnasium.envs.".
_KINDS = {
    "classic_control.cartpole.CartPoleEnv": _Classic(*_POLE),
    "classic_control.cartpole.CartPoleVectorEnv": _CartPoles(*_POLE),
    "classic_control.mountain_car.MountainCarEnv": _Classic(*_CAR),
    "classic_control.continuous_mountain_car.Continuous_MountainCarEnv": _Classic(*_CAR),
    "classic_control.acrobot.AcrobotEnv": _Classic(
        _LINKS, "LINK_LENGTH_1 LINK_LENGTH_2", "_get_ob"
    ),
    "classic_control.pendulum.PendulumEnv": _Pendulum(
        "cos_angle sin_angle angular_velocity", "l max_torque", "_get_obs"
    ),
    "box2d.lunar_lander.LunarLander": _Lander(),
    "box2d.bipedal_walker.BipedalWalker": _Walker(),
}


def poses_of(base: object) -> Poses | None:
    """A subclass may draw more than its parent does, so this goes by the exact class."""
    package, _, name = f"{type(base).__module__}.{type(base).__name__}".partition(".envs.")
    return _KINDS.get(name) if package == "gymnasium" else None
