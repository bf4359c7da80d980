"""The poses of an env on MuJoCo itself: Gymnasium's ``MujocoEnv``, or a task of dm_control's.

A pose is the state, then where each site is, and then a fingerprint of where all else is drawn.
User code may move what is drawn without moving the state, as Meta-World does with its goal.
"""

from __future__ import annotations

import base64
import functools
import operator
import sys
import weakref
from collections.abc import Callable, Collection, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import zstandard

from recordkit._base.dtypes import Array
from recordkit._base.values import is_instance
from recordkit.errors import ReplayError
from recordkit.replay import models
from recordkit.replay.layers import dm_control_in, is_dm_env, is_gymnasium
from recordkit.replay.models import PLACES, STATE, TURNS, ModelFiles
from recordkit.replay.poses import Followed, Poses
from recordkit.replay.worlds import Attributes, Changes

if TYPE_CHECKING:
    from mujoco import MjData, MjModel

    from recordkit.replay.script import Script, Values

# The arrays in the `scene` of an earlier release. The three numbers of a camera's aim follow them.
_SCENE = (
    *("body_pos", "body_quat", "geom_size", "geom_pos", "geom_quat", "geom_rgba", "site_size"),
    *("site_pos", "site_quat", "site_rgba", "cam_pos", "cam_quat", "light_pos", "mat_rgba"),
)
_IGNORED = ("width", "height", "camera_name", "camera_id", "_ezpickle_kwargs")
_GYMNASIUM_MODULE = "gymnasium.envs.mujoco.mujoco_env"
_DATA, _PHYSICS = operator.attrgetter("data"), operator.attrgetter("model", "data")
DM_CONTROL_SIZE = (240, 320)
_DM_CONTROL_PHYSICS = operator.attrgetter("model.ptr", "data.ptr")
# The key and the task where an observation's entries are not the joints', despite its name.
_NOT_OF_JOINTS = (("velocity", "Fish"),)


class _Fingerprint:
    """Two weighted sums, of all positions and orientations. Unlike a hash, it allows rounding."""

    def __init__(self, data: MjData) -> None:
        self._arrays = [getattr(data, name).reshape(-1) for name in PLACES + TURNS]
        self.position_count = sum(map(len, self._arrays[: len(PLACES)]))
        # The arrays lie together, so one product takes them all, with no weight on the gaps.
        memory = np.frombuffer(models.memory_of(self._arrays))
        filled = [array for array in self._arrays if len(array)]
        starts = [(array.ctypes.data - memory.ctypes.data) // array.itemsize for array in filled]
        spans = zip(starts, map(len, filled), strict=True)
        indices = [start + offset for start, size in spans for offset in range(size)]
        weights, order = np.zeros((2, len(memory))), np.arange(len(indices))
        weights[(order >= self.position_count) * 1, indices] = np.cos(order**2)
        self.sums = np.zeros(2)
        self.update = functools.partial(weights.dot, memory, self.sums)

    def numbers(self) -> Array:
        return np.concatenate(self._arrays)


class Mujoco(Poses):
    """The poses of a Gymnasium ``MujocoEnv``."""

    name = "mujoco"
    ignored_attributes: Collection[str] | None = _IGNORED

    def __init__(self) -> None:
        # Each env's MjData, and flat views of their parts, which are copied with the GIL held.
        self._datas: list[MjData] = []
        self._views: list[memoryview] = []
        self._fingerprints: list[_Fingerprint] = []

    def physics(self, base: Any) -> tuple[MjModel, MjData]:
        """MuJoCo's own model and data."""
        return base.model, base.data

    def _physics_of(self, base: object) -> Callable[[], tuple[MjModel, MjData]]:
        """A function that gives ``physics(base)`` quickly, and doesn't keep the env alive."""
        return functools.partial(_PHYSICS, weakref.proxy(base))

    def read(self, *bases: object) -> Array:
        holders = (SimpleNamespace(data=self.physics(base)[1]) for base in bases)
        return np.frombuffer(bytearray(self.read_bytes(*holders)))

    def read_bytes(self, *bases: object) -> bytes:
        """The poses as bytes, quicker than ``read``. Each env must have a ``data`` attribute."""
        if (datas := [*map(_DATA, bases)]) != self._datas:
            self._datas, self._fingerprints, self._views = datas, [*map(_Fingerprint, datas)], []
            for data, fingerprint in zip(datas, self._fingerprints, strict=True):
                parts = (*_state_of(data), data.site_xpos.reshape(-1), fingerprint.sums)
                self._views += [part.data for part in parts if len(part)]
        for fingerprint in self._fingerprints:
            fingerprint.update()
        return b"".join(self._views)

    def shaped(self, base: object, stored: Values) -> Any:
        """A pose of an earlier release is the state alone."""
        pose = stored.get((), np.zeros(0))
        is_state = pose.shape == (sum(map(len, _state_of(self.physics(base)[1]))),)
        return pose if is_state else super().shaped(base, stored)

    def state_in(self, base: object, pose: Array) -> Array:
        return pose[: sum(map(len, _state_of(self.physics(base)[1])))]

    def _put_state(self, base: object, pose: Array) -> None:
        start = 0
        for part in _state_of(self.physics(base)[1]):
            part[:], start = pose[start : start + len(part)], start + len(part)

    def put(self, base: Any, pose: Array) -> object:
        self._put_state(base, pose)
        sys.modules["mujoco"].mj_forward(*self.physics(base))
        return base._get_obs() if hasattr(base, "_get_obs") else None

    def move(self, base: object, pose: Array, earlier: Array) -> None:
        """A push leaves the bodies where they were, since the next reward may depend on that."""
        self._put_state(base, pose)
        if not np.array_equal(pose[-2:], earlier[-2:]):
            sys.modules["mujoco"].mj_forward(*self.physics(base))
        sites = self.physics(base)[1].site_xpos
        sites.flat = pose[len(pose) - 2 - sites.size : -2]

    def put_for_picture(self, base: object, script: Script, position: int) -> None:
        """This is needed for an env that draws more than its model, and for an earlier release."""
        self.put_world(base, script, script.changes(position))
        self.put(base, self.shaped(base, script.pose(position)))
        arrange(*self.physics(base), script, position)

    def follow(self, base: object, attributes: Attributes | None, files: ModelFiles) -> Followed:
        world, model = models.ModelWorld(self._physics_of(base), files), self.physics(base)[0]
        if models.can_be_rebuilt(model) and (view := self._view(base)):
            return world, {"model": world.baseline, "view": view | {"cameras": camera_names(model)}}
        return world, {"model": world.baseline}

    def _view(self, base: Any) -> dict[str, object] | None:
        """The env's camera settings, or None if it draws something besides its model."""
        renderer = getattr(base, "mujoco_renderer", None)
        usual_render = sys.modules[_GYMNASIUM_MODULE].MujocoEnv.render
        if renderer is None or type(base).render is not usual_render or renderer._vopt:
            return None
        config = renderer.default_cam_config or {}
        chosen = {name: np.asarray(value).tolist() for name, value in config.items()}
        free = {"azimuth": 90, "elevation": -45, "distance": base.model.stat.extent, "lookat": None}
        if renderer.viewer is not None:
            chosen["lookat"] = renderer.viewer.cam.lookat.tolist()
        return {
            "size": [renderer.height, renderer.width],
            "camera": default_camera(base.model, renderer.camera_id),
            "free": {name: chosen.get(name, usual) for name, usual in free.items()},
            "follows": roaming_body(base.model),
        }

    def put_world(self, base: object, script: Script, changes: Changes) -> None:
        if (fields := script.fields(changes)) is None:
            return
        if models.put_fields(*self.physics(base), fields):
            self._close_renderer(base)

    def _close_renderer(self, base: object) -> None:
        """A renderer has its own copy of the textures and meshes, so it goes when they change."""
        if (renderer := getattr(base, "mujoco_renderer", None)) is not None:
            renderer.close()
            renderer._viewers.clear()

    def put_scene(self, base: object, scene: Any) -> None:
        arrays = (*operator.attrgetter(*_SCENE)(self.physics(base)[0]), np.zeros(3))
        packed = base64.b64decode(scene)
        if zstandard.frame_content_size(packed) != sum(array.nbytes for array in arrays):
            raise ValueError("the model has other bodies")
        content, start = zstandard.decompress(packed), 0
        for array in arrays:
            array[...] = np.frombuffer(content, array.dtype, array.size, start).reshape(array.shape)
            start += array.nbytes

    def names(self, base: Any) -> Mapping[str, list[str]]:
        module = type(base).__module__.removeprefix("gymnasium.envs.mujoco.")
        family, version = module[:-3], module[-3:]
        size = int(np.prod(base.observation_space.shape or 0))
        if version not in ("_v4", "_v5") or module == type(base).__module__:
            return {}
        if family in _ENTRIES:
            return {"observation": _ENTRIES[family].split()[:size]}
        positions, velocities = joint_entries(base.model)
        is_skipped = getattr(base, "_exclude_current_positions_from_observation", True)
        entries = positions[_SKIPPED.get(family, 2) * is_skipped :] + velocities
        for part, count in getattr(base, "observation_structure", {}).items():
            if part[0] in "cq" and part not in STATE:  # Such as cinert and qfrc_actuator.
                entries += [f"{part}{n}" for n in range(count)]
        return {"observation": entries + [f"extra{n}" for n in range(size - len(entries))]}


class DmControl(Mujoco):
    """The poses of a dm_control env, also within Shimmy. Its task's settings are in the recipe."""

    name, ignored_attributes = "dm_control", None

    def physics(self, base: object) -> tuple[MjModel, MjData]:
        return self._physics_of(base)()

    def _physics_of(self, base: object) -> Callable[[], tuple[MjModel, MjData]]:
        """It is held weakly: a rendered ``Physics`` may hang if the cycle collector frees it."""
        return functools.partial(_DM_CONTROL_PHYSICS, weakref.proxy(dm_control_in(base).physics))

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
        return {"size": DM_CONTROL_SIZE, "camera": camera, "free": {}} if is_dm_env(base) else None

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


# How many of the first positions an env leaves out of its observation, if not 2.
_SKIPPED = {"half_cheetah": 1, "hopper": 1, "walker2d": 1, "inverted_pendulum": 0}
_ARM = "shoulder_pan shoulder_lift upper_arm_roll elbow_flex forearm_roll wrist_flex wrist_roll"
_ENTRIES = {
    "inverted_double_pendulum": "slider sin_hinge sin_hinge2 cos_hinge cos_hinge2 slider_velocity "
    "hinge_velocity hinge2_velocity slider_constraint hinge_constraint hinge2_constraint",
    "reacher": "cos_joint0 cos_joint1 sin_joint0 sin_joint1 target_x target_y joint0_velocity "
    "joint1_velocity from_target_x from_target_y from_target_z",
    "pusher": " ".join(
        [_ARM, *(f"{joint}_velocity" for joint in _ARM.split())]
        + [f"{body}_{axis}" for body in ("fingertip", "object", "goal") for axis in "xyz"]
    ),
}


def joint_entries(model: MjModel) -> tuple[list[str], list[str]]:
    """A name for each entry of ``qpos``, and of ``qvel``."""
    place, turn, spin = ("_x", "_y", "_z"), ("_qw", "_qx", "_qy", "_qz"), ("_wx", "_wy", "_wz")
    by_type = {0: (place + turn, place + spin), 1: (turn, spin)}  # Free and ball joints.
    positions, velocities = [], []
    for index, kind in enumerate(model.jnt_type.tolist()):
        name = model.joint(index).name or f"joint{index}"
        position_parts, velocity_parts = by_type.get(kind, ([""], [""]))
        positions += [name + part for part in position_parts]
        velocities += [f"{name}{part}_velocity" for part in velocity_parts]
    return positions, velocities


def camera_names(model: MjModel) -> list[str]:
    return [model.camera(index).name for index in range(model.ncam)]


def default_camera(model: MjModel, chosen: int) -> int:
    """Gymnasium's free camera stands still, so a camera that follows the body comes first."""
    names = camera_names(model)
    return names.index("track") if chosen < 0 and "track" in names else int(chosen)


def roaming_body(model: MjModel) -> int | None:
    """The body of the first joint, if that joint lets it leave the picture. Otherwise None."""
    is_free = model.njnt and model.jnt_type[0] in (0, 2) and not model.jnt_limited[0]
    return int(model.jnt_bodyid[0]) if is_free else None


def _state_of(data: MjData) -> list[Array]:
    return [getattr(data, name).reshape(-1) for name in STATE]


def place_bodies(model: MjModel, data: MjData) -> None:
    """Work out from the state where everything that is drawn is."""
    mujoco = sys.modules["mujoco"]
    for compute in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight, mujoco.mj_tendon):
        compute(model, data)


class _Placing(NamedTuple):
    """One way in which the env may have placed what is drawn, and how far that is from its pose."""

    fields: models.Fields
    lags: bool
    numbers: Array
    error: Array
    site_error: float


def arrange(model: MjModel, data: MjData, script: Script, position: int) -> None:
    """Put what is drawn where the env had it. That may lag behind the state, or behind the model.

    After a step, MuJoCo has the bodies where its last time step found them, unless the env has
    brought them up to date. The fingerprint tells which. RK4 leaves them at its last trial, which
    no state gives again, so there they are put where the state has them.
    """
    mujoco, pose = sys.modules["mujoco"], script.pose(position)[()]
    fields, step = script.fields(script.changes(position)), script.steps[position]
    integrator = model.opt.integrator if fields is None else int(fields["opt.integrator"])
    is_exact = integrator != mujoco.mjtIntegrator.mjINT_RK4
    # The rebuilt model has no actuators, so the parts after theirs are counted from the end.
    sites_start = len(pose) - (0 if fields is None else 2 + data.site_xpos.size)
    if sites_start < model.nq + model.nv + 7 * model.nmocap:
        raise ReplayError(f"The poses of episode {script.name} do not fit its model.")
    moved, fingerprint = script.moved_pose(position), _Fingerprint(data)
    site_places = (pose if moved is None else moved)[sites_start:-2]
    if moved is not None and not np.array_equal(moved[-2:], pose[-2:]):
        pose = moved  # Otherwise only the next step shows its state.

    def place(state: Array, lags: bool) -> Array:
        mocap = state[sites_start - 7 * model.nmocap : sites_start]
        data.qpos[:], data.qvel[:] = state[: model.nq], state[model.nq : model.nq + model.nv]
        data.mocap_pos.flat, data.mocap_quat.flat = np.split(mocap, [3 * model.nmocap])
        if lags:
            mujoco.mj_integratePos(model, data.qpos, data.qvel, -model.opt.timestep)
        place_bodies(model, data)
        fingerprint.update()
        return fingerprint.numbers()

    def attempt(world: models.Fields, lags: bool) -> _Placing:
        models.put_numbers(model, world, models.KINEMATIC)
        numbers = place(pose, lags)
        site_error = np.abs(data.site_xpos.ravel() - site_places).sum()
        return _Placing(world, lags, numbers, np.abs(fingerprint.sums - pose[-2:]), site_error)

    if fields is None:
        place(pose, script.pose_kind == "mujoco" and is_exact and bool(step))
        return
    worlds = [script.fields(changes) or fields for changes in script.changes_up_to(position)]
    tried = [attempt(world, lags) for world in worlds for lags in (False, True)]
    best = min(tried, key=lambda placing: (placing.error.sum(), placing.site_error))
    allowed = np.full(2, 1e-5 * (1 + np.abs(best.numbers).max(initial=0)))
    if not is_exact and step and pose is not moved:  # A trial is about as far off as things moved.
        earlier = script.pose(position - 1).get((), pose) if position else pose
        earlier = earlier if earlier.shape == pose.shape else pose
        travel = np.abs(place(earlier, False) - tried[0].numbers)
        travel += np.abs(tried[1].numbers - tried[0].numbers)
        allowed += [
            3 * np.linalg.norm(part) for part in np.split(travel, [fingerprint.position_count])
        ]
    is_in_flux = len(worlds) > 1 or (not step and bool(script.changes(0)))
    if (best.error > allowed).any() and not is_in_flux:
        raise ReplayError(
            f"At step {step} of episode {script.name}, the env's geom_xpos, geom_xmat or the like "
            "were not where its qpos puts them. Move things through qpos, mocap bodies, sites or "
            "the model, and call mj_forward after changing qpos."
        )
    attempt(best.fields, best.lags and is_exact)
    models.put_numbers(model, fields, models.KINEMATIC)
    data.site_xpos.flat = site_places


def poses_of(base: object) -> Poses | None:
    if is_instance(base, _GYMNASIUM_MODULE, "MujocoEnv"):
        return Mujoco()
    is_known = not is_gymnasium(base) or type(base).__module__.startswith("shimmy.")
    return DmControl() if is_known and dm_control_in(base) is not None else None
