"""The envs of dm_control's suite, also within Shimmy's wrapper."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from recordkit._base.dtypes import Array
from recordkit.replay.layers import dm_control_in, is_dm_env, is_gymnasium
from recordkit.replay.libraries.mujoco import Mujoco, joint_entries
from recordkit.replay.poses import Poses

if TYPE_CHECKING:
    from recordkit.replay.script import Script

SIZE = (240, 320)
_PHYSICS = operator.attrgetter("model.ptr", "data.ptr")


class DmControl(Mujoco):
    """The poses of such an env. Its task's settings are in the recipe."""

    name, ignored_attributes = "dm_control", None

    def physics(self, base: Any) -> tuple[Any, Any]:
        return self._physics_of(base)()

    def _physics_of(self, base: Any) -> Callable[[], tuple[Any, Any]]:
        """Left to the cycle collector, a ``Physics`` that has rendered may hang as it is freed."""
        return functools.partial(_PHYSICS, weakref.proxy(dm_control_in(base).physics))

    def put(self, base: Any, pose: Array) -> Any:
        from dm_control.rl.control import flatten_observation

        env = dm_control_in(base)
        self._set(base, pose)
        env.physics.forward()
        observation = env.task.get_observation(env.physics)
        return flatten_observation(observation) if env._flat_observation else observation

    def put_for_picture(self, base: Any, script: Script, position: int) -> None:
        super().put_for_picture(base, script, position)
        if script.steps[position] and script.fields({}) is None:
            env = dm_control_in(base)
            env.task.after_step(env.physics)  # It colours the body by the reward, if asked to.

    def _view(self, base: Any) -> dict[str, Any] | None:
        """Its first camera follows the body. Shimmy has a view of its own."""
        camera = 0 if self.physics(base)[0].ncam else -1
        return {"size": SIZE, "camera": camera, "free": {}} if is_dm_env(base) else None

    def _forget_pictures(self, base: Any) -> None:
        physics = dm_control_in(base).physics
        if physics._contexts is not None:
            physics._free_rendering_contexts()

    def names(self, base: Any) -> Mapping[str, list[str]]:
        """In the suite, these keys hold the last of the joints, wherever their size allows it."""
        env, (places, speeds) = dm_control_in(base), joint_entries(self.physics(base)[0])
        if not type(env.task).__module__.startswith("dm_control.suite."):
            return {}
        sizes = {key: spec.shape for key, spec in env.observation_spec().items()}
        by_key = dict.fromkeys(("position", "joint_angles", "joints"), places)
        by_key["velocity"] = [name.removesuffix("_velocity") for name in speeds]
        return {
            key: entries[-sizes[key][0] :]
            for key, entries in by_key.items()
            if len(sizes.get(key, ())) == 1 and sizes[key][0] <= len(entries)
            if (key, type(env.task).__name__) not in _OTHERWISE
        }


_OTHERWISE = (("velocity", "Fish"),)


def poses_of(base: Any) -> Poses | None:
    is_known = not is_gymnasium(base) or type(base).__module__.startswith("shimmy.")
    return DmControl() if is_known and dm_control_in(base) is not None else None
