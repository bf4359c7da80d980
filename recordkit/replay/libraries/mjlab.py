"""mjlab's batch. Its poses stay on their device, and are only for pictures.

A pose is ``qpos`` and the mocap bodies, and then each field of the model that a picture shows and
that the env randomises for each sub-env.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from recordkit._base.arrays import Value
from recordkit._base.dtypes import Array
from recordkit._base.values import is_instance
from recordkit.errors import ReplayError
from recordkit.replay import models
from recordkit.replay.libraries.mujoco import camera_names, place_bodies
from recordkit.replay.models import ModelFiles
from recordkit.replay.poses import Followed, Poses
from recordkit.replay.starts import hook
from recordkit.replay.worlds import Attributes

if TYPE_CHECKING:
    from mujoco import MjData, MjModel

    from recordkit.replay.script import Script

_MESH = 7
_STATE = ("qpos", "mocap_pos", "mocap_quat")
# These move only the centre of mass, and so the point that a camera follows.
_UNSEEN = {"body_ipos", "body_iquat", "body_inertia", "body_mass", "body_subtreemass"}


class Mjlab(Poses):
    """The poses of a ``ManagerBasedRlEnv``."""

    name, is_state = "mjlab", False

    def _randomised_fields(self, base: Any) -> list[str]:
        from mjlab.viewer.model_sync import VIEWER_MODEL_FIELDS  # type: ignore[import-not-found]

        names = sorted(base.sim.expanded_fields & VIEWER_MODEL_FIELDS - _UNSEEN)
        return [name for name in names if getattr(base.sim.mj_model, name).size]

    def read(self, *bases: Any) -> Value:
        sim, count = bases[0].sim, bases[0].num_envs
        # mjlab cannot give an empty array as a tensor.
        parts = [getattr(sim.data, name) for name in _STATE if getattr(sim.mj_data, name).size]
        parts += [getattr(sim.model, name) for name in self._randomised_fields(bases[0])]
        return sys.modules["torch"].cat([part[:].reshape(count, -1).float() for part in parts], 1)

    def put(self, base: object, pose: object) -> None:
        raise NotImplementedError("They are drawn from the stored model.")

    def follow(self, base: Any, attributes: Attributes | None, files: ModelFiles) -> Followed:
        """The model is stored but not followed. The view is that of mjlab's own renderer."""
        from mjlab.viewer import offscreen_renderer  # type: ignore[import-not-found]

        model, viewer = base.sim.mj_model, base.cfg.viewer
        body = offscreen_renderer._get_camera_body_id(viewer, base.scene.entities)
        options = {"stat.extent": max(4.0, 1.5 * viewer.distance)}
        options |= {"vis.global_.fovy": viewer.fovy} if viewer.fovy else {}
        options |= {} if viewer.enable_shadows else {"light_castshadow": False}
        options |= {} if viewer.enable_reflections else {"mat_reflectance": 0}
        view = {
            "size": [viewer.height, viewer.width],
            "camera": -1,
            "free": {
                name: getattr(viewer, name)
                for name in ("azimuth", "elevation", "distance", "lookat")
            },
            # A camera that stands still would show only one sub-env's place.
            "follows": body if body >= 0 else int(model.jnt_bodyid[0]) if model.njnt else None,
            "groups": [viewer.geom_group, viewer.site_group],
            "options": options,
            "cameras": camera_names(model),
        }
        file_names = files.add(models.files_of(model, base.sim.mj_data))
        entries = {"model": file_names, "randomised": self._randomised_fields(base)}
        return None, {**entries, "view": view} if models.can_be_rebuilt(model) else entries

    def before_own_resets(
        self, base: object, take: Callable[[Value], None]
    ) -> Callable[[], object]:
        """Call ``take`` with the poses before each reset within a step. Returns what ends that."""

        def reset(original: Callable[..., object], *args: object, **kwargs: object) -> object:
            take(self.read(original.__self__))  # type: ignore[attr-defined]
            return original(*args, **kwargs)

        return hook(base, "_reset_idx", reset)


def fields_at(script: Script, position: int) -> models.Fields:
    """The model as one sub-env had it. mjlab takes none of MuJoCo's shortcuts in its kinematics."""
    fields, pose = dict(script.fields({}) or {}), script.pose(position)[()]
    start = len(fields["qpos0"]) + 7 * int((fields["body_mocapid"] >= 0).sum())
    for name in (script.recipe or {}).get("randomised", ()):
        part, start = pose[start : start + fields[name].size], start + fields[name].size
        fields[name] = np.resize(part, fields[name].shape).astype(fields[name].dtype)
    if start != len(pose):
        raise ReplayError(
            f"The env of episode {script.name} began to randomise another field of its model after "
            "record() was called. Declare that field in an event, or call record() later."
        )
    # A sub-env's variant of a body may have fewer meshes than another's.
    is_unused = (fields["geom_type"] == _MESH) & (fields["geom_dataid"] < 0)
    fields["geom_size"] = fields["geom_size"] * ~is_unused[:, None]
    return fields | {
        name: flags * 0 for name, flags in fields.items() if name.endswith("_sameframe")
    }


def arrange(model: MjModel, data: MjData, script: Script, position: int) -> None:
    pose: Array = script.pose(position)[()]
    for name in _STATE:
        array = getattr(data, name)
        array.flat, pose = pose[: array.size], pose[array.size :]
    place_bodies(model, data)


def poses_of(base: object) -> Poses | None:
    return Mjlab() if is_instance(base, "mjlab.envs", "ManagerBasedRlEnv") else None
