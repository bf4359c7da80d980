"""Gymnasium's LunarLander and BipedalWalker. Their terrain is made again by the episode's reset."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.replay.poses import Poses

if TYPE_CHECKING:
    from recordkit.replay.script import Script


class _Lander(Poses):
    """A pose is each body's place and angle. Box2D's contacts and impulses are out of reach."""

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


_KINDS = {"lunar_lander.LunarLander": _Lander(), "bipedal_walker.BipedalWalker": _Walker()}


def poses_of(base: object) -> Poses | None:
    """A subclass may draw more than its parent does, so this goes by the exact class."""
    package, _, name = f"{type(base).__module__}.{type(base).__name__}".partition(".box2d.")
    return _KINDS.get(name) if package == "gymnasium.envs" else None
