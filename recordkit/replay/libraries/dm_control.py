"""The envs of dm_control's suite, also within Shimmy's wrapper."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from recordkit._base.dtypes import Array
from recordkit.replay.layers import dm_control_in, is_dm_env, is_gymnasium
from recordkit.replay.libraries.mujoco import Mujoco, joint_entries
from recordkit.replay.poses import Poses

if TYPE_CHECKING:
    from mujoco import MjData, MjModel

    from recordkit.replay.script import Script

SIZE = (240, 320)
_PHYSICS = operator.attrgetter("model.ptr", "data.ptr")
# The key and the task where an observation's entries are not the joints', despite its name.
_NOT_OF_JOINTS = (("velocity", "Fish"),)


class DmControl(Mujoco):
    """The poses of a dm_control env. Its task's settings are in the recipe."""

    name, ignored_attributes = "dm_control", None

    def physics(self, base: object) -> tuple[MjModel, MjData]:
        return self._physics_of(base)()

    def _physics_of(self, base: object) -> Callable[[], tuple[MjModel, MjData]]:
        """It is held weakly: a rendered ``Physics`` may hang if the cycle collector frees it."""
        return functools.partial(_PHYSICS, weakref.proxy(dm_control_in(base).physics))

    def put(self, base: object, pose: Array) -> object:
        from dm_control.rl.control import flatten_observation

        env = dm_control_in(base)
        self._put_state(base, pose)
        env.physics.forward()
        observation = env.task.get_observation(env.physics)
        return flatten_observation(observation) if env._flat_observation else observation

    def put_for_picture(self, base: object, script: Script, position: int) -> None:
        super().put_for_picture(base, script, position)
        if script.steps[position] and script.fields({}) is None:
            env = dm_control_in(base)
            env.task.after_step(env.physics)  # It colours the body by the reward, if asked to.

    def _view(self, base: object) -> dict[str, object] | None:
        """The model's first camera follows the body. None under Shimmy, which has its own view."""
        camera = 0 if self.physics(base)[0].ncam else -1
        return {"size": SIZE, "camera": camera, "free": {}} if is_dm_env(base) else None

    def _close_renderer(self, base: object) -> None:
        physics = dm_control_in(base).physics
        if physics._contexts is not None:
            physics._free_rendering_contexts()

    def names(self, base: object) -> Mapping[str, list[str]]:
        """In the suite, these keys hold the last of the joints, wherever their size allows it."""
        env, (positions, velocities) = dm_control_in(base), joint_entries(self.physics(base)[0])
        if not type(env.task).__module__.startswith("dm_control.suite."):
            return {}
        shapes = {key: spec.shape for key, spec in env.observation_spec().items()}
        by_key = dict.fromkeys(("position", "joint_angles", "joints"), positions)
        by_key["velocity"] = [name.removesuffix("_velocity") for name in velocities]
        return {
            key: entries[-shapes[key][0] :]
            for key, entries in by_key.items()
            if len(shapes.get(key, ())) == 1 and shapes[key][0] <= len(entries)
            if (key, type(env.task).__name__) not in _NOT_OF_JOINTS
        }


def poses_of(base: object) -> Poses | None:
    is_known = not is_gymnasium(base) or type(base).__module__.startswith("shimmy.")
    return DmControl() if is_known and dm_control_in(base) is not None else None
