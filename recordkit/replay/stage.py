"""Draws a MuJoCo episode from its stored model alone, with no env and on any version of MuJoCo.

MuJoCo trusts the indices in a model, so each stored index goes through its compiler, or is checked
here. All other numbers are then written over the compiler's. The model has no actuators, sensors or
contacts, and no file is opened for it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.errors import ReplayError
from recordkit.replay import models
from recordkit.replay.libraries import mjlab
from recordkit.replay.libraries.mujoco import arrange

if TYPE_CHECKING:
    from mujoco import MjModel, MjSpec, Renderer

    from recordkit.replay.script import Script

MAX_SIDE = 4096
# The prefixes of the fields of which a renderer takes its own copy as it starts.
_UPLOADED = (*models.BULK, "vis.", "stat.", "hfield_size", "geom_size", "mat_tex")


def camera_number(names: list[str], chosen: str | None, may_lack_camera: bool, default: int) -> int:
    """The number of the chosen camera, or else the default. -1 is the free camera."""
    numbers = {"free": -1} | {name: index for index, name in enumerate(names) if name}
    numbers |= {str(index): index for index in range(len(names))}
    if chosen is not None and chosen not in numbers and not may_lack_camera:
        raise ReplayError(f"There is no camera {chosen!r}. Choose from: {list(numbers)}.")
    return numbers.get(chosen or "", default)


def checked_size(size: Sequence[int]) -> tuple[int, int]:
    if max(size) > MAX_SIDE:
        raise ReplayError(f"The env asks for pictures of {size}. Pass a size up to {MAX_SIDE}.")
    return int(size[0]), int(size[1])


class Stage:
    """A MuJoCo model that is compiled from stored fields, and is posed and rendered with no env.

    The model and its renderer are kept from one episode to the next where they can be.
    """

    def __init__(
        self, size: tuple[int, int] | None, camera: str | None, may_lack_camera: bool
    ) -> None:
        self._size, self._camera, self._may_lack_camera = size, camera, may_lack_camera
        self._renderer: Renderer | None = None
        self._fields: models.Fields = {}
        self._buffer_size = (0, 0)
        # The script whose first pose the free camera was aimed at, and the point.
        self._aimed_at: tuple[Script | None, Array | None] = (None, None)

    def draw(self, script: Script, position: int) -> Array:
        import mujoco

        view = script.view or {}
        number = camera_number(view["cameras"], self._camera, self._may_lack_camera, view["camera"])
        follows = view.get("follows") if self._camera != "free" else None
        is_aimed = number < 0 and follows is None and view["free"].get("lookat", ()) is None
        if is_aimed and self._aimed_at[0] is not script:  # Gymnasium aims at its first picture.
            self.pose(script, 0 if script.pose(0) else position)
            self._aimed_at = script, np.median(self.data.geom_xpos, 0)
        self.pose(script, position)
        camera, options = mujoco.MjvCamera(), mujoco.MjvOption()
        mujoco.mjv_defaultFreeCamera(self.model, camera)
        for name in ("azimuth", "elevation", "distance", "lookat"):
            if view["free"].get(name) is not None:
                setattr(camera, name, view["free"][name])
        if follows is not None or is_aimed:
            camera.lookat = self._aimed_at[1] if is_aimed else self.data.subtree_com[follows]
        if "groups" in view:
            options.geomgroup[:], options.sitegroup[:] = view["groups"]
        if self._renderer is None:
            self._renderer = mujoco.Renderer(self.model, *self._buffer_size)
        for _ in range(2):  # An endless floor is centred on where the camera was the last time.
            self._renderer.update_scene(self.data, camera if number < 0 else number, options)
        frame: Array = self._renderer.render()
        return frame

    def pose(self, script: Script, position: int) -> bool:
        """Set ``model`` and ``data`` as at a position. Returns whether the model has changed."""
        view, is_mjlab = script.view or {}, script.pose_kind == "mjlab"
        fields: models.Fields | None
        if is_mjlab:
            fields = mjlab.fields_at(script, position)
        else:
            fields = script.fields(script.changes(position))
        assert fields is not None
        fields = fields | {
            name: np.full_like(fields[name], value)
            for name, value in view.get("options", {}).items()
            if name in fields
        }
        has_changed = self._load(fields, checked_size(self._size or view["size"]))
        (mjlab.arrange if is_mjlab else arrange)(self.model, self.data, script, position)
        return has_changed

    def _load(self, fields: models.Fields, size: tuple[int, int]) -> bool:
        """Give the model these fields, compiling it if need be. Returns whether any differed."""
        import mujoco

        earlier, self._fields = self._fields, {}
        differing = [
            name
            for name in fields.keys() | earlier.keys()
            if fields.get(name) is not earlier.get(name)
            if not np.array_equal(fields.get(name, ()), earlier.get(name, ()))
        ]
        is_rebuilt = any((fields | earlier)[name].dtype.kind == "i" for name in differing)
        is_renderer_stale = any(name.startswith(_UPLOADED) for name in differing)
        if is_rebuilt or is_renderer_stale or size != self._buffer_size:
            self.close()
        if is_rebuilt:
            self.model = _build(defaultdict(lambda: np.zeros(0, np.int32), fields))
            self.data = mujoco.MjData(self.model)
        changed = {name: fields[name] for name in differing if name in fields}
        models.put_numbers(self.model, fields if is_rebuilt else changed)
        if is_rebuilt or not set(differing).isdisjoint(models.BULK):
            _put_meshes(self.model, fields)
        self.model.vis.global_.offheight, self.model.vis.global_.offwidth = size
        self._buffer_size, self._fields = size, fields
        return bool(differing)

    def close(self) -> None:
        if self._renderer is not None:
            self._renderer.close()
            self._renderer = None


def _build(fields: models.Fields) -> MjModel:
    import mujoco

    spec = mujoco.MjSpec()
    _add_assets(spec, fields)
    bodies = [spec.worldbody]
    for index, parent in enumerate(fields["body_parentid"].tolist()[1:], 1):
        # An inertia off the body's own frame, so that the compiler assumes nothing of it.
        inertia = {"mass": 1, "inertia": [1, 1, 1], "ipos": [1, 0, 0], "explicitinertial": True}
        is_mocap = bool(fields["body_mocapid"][index] >= 0)
        bodies.append(bodies[parent].add_body(name=f"body{index}", mocap=is_mocap, **inertia))
    for body, kind in zip(fields["jnt_bodyid"], fields["jnt_type"], strict=True):
        # Older compilers simulate a step, which two joints on one axis spoil unless they have mass.
        bodies[body].add_joint(type=mujoco.mjtJoint(kind), armature=1)
    for kind in ("geom", "site"):
        for index, body in enumerate(fields[f"{kind}_bodyid"]):
            shape = getattr(bodies[body], f"add_{kind}")(name=f"{kind}{index}", size=[1, 1, 1])
            shape.type = mujoco.mjtGeom(fields[f"{kind}_type"][index])
            shape.material = _named("material", fields[f"{kind}_matid"][index])
            if kind == "geom":
                shape.contype = shape.conaffinity = 0
            if shape.type == mujoco.mjtGeom.mjGEOM_HFIELD:
                shape.hfieldname = _named("hfield", fields["geom_dataid"][index])
            elif shape.type == mujoco.mjtGeom.mjGEOM_MESH and fields[f"{kind}_dataid"][index] < 0:
                shape.type = mujoco.mjtGeom.mjGEOM_SPHERE
            elif shape.type == mujoco.mjtGeom.mjGEOM_MESH:
                shape.meshname = _named("mesh", fields[f"{kind}_dataid"][index])
    for kind, add in (("cam", "add_camera"), ("light", "add_light")):
        for index, body in enumerate(fields[f"{kind}_bodyid"]):
            placed = getattr(bodies[body], add)()
            placed.mode = mujoco.mjtCamLight(fields[f"{kind}_mode"][index])
            target = fields[f"{kind}_targetbodyid"][index]
            placed.targetbody = "world" if target == 0 else _named("body", target)
    _add_tendons(spec, fields)
    model = spec.compile()
    _put_kinds(model, fields)
    return model


def _named(kind: str, index: int) -> str:
    return f"{kind}{index}" if index >= 0 else ""


def mesh_fields(model: MjModel) -> models.Fields:
    return {name: getattr(model, name) for name in dir(model) if name.startswith("mesh_")}


def mesh_part(fields: Mapping[str, Array], name: str, index: int) -> Array:
    """One mesh's rows of the field ``mesh_<name>``, which holds those of all meshes."""
    counted = "face" if name.startswith("face") else name
    start, count = (fields[f"mesh_{counted}{end}"][index] for end in ("adr", "num"))
    return fields[f"mesh_{name}"][start : start + count]


def _add_assets(spec: MjSpec, fields: models.Fields) -> None:
    import mujoco

    for index in range(len(fields["tex_type"])):
        sizes = {key: int(fields[f"tex_{key}"][index]) for key in ("width", "height", "nchannel")}
        flat = mujoco.mjtTexture.mjTEXTURE_2D
        texture = spec.add_texture(name=f"texture{index}", type=flat, **sizes)
        texture.data = bytes(min(math.prod(sizes.values()), fields["tex_data"].size))
    for index, textures in enumerate(fields["mat_texid"]):
        material = spec.add_material(name=f"material{index}")
        for role, texture in enumerate(textures[: len(material.textures)]):
            material.textures[role] = _named("texture", texture)
    for index in range(len(fields["mesh_vertadr"])):
        shell = mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL
        mesh = spec.add_mesh(name=f"mesh{index}", inertia=shell)
        mesh.uservert = mesh_part(fields, "vert", index).ravel()
        mesh.userface = mesh_part(fields, "face", index).ravel()
        # Placeholders for `_put_meshes` to fill. Older versions want a normal for each vertex.
        counts = (fields[f"mesh_{key}num"][index] for key in ("vert", "normal"))
        mesh.usernormal = np.ones(3 * max(counts))
        if hasattr(mesh, "userfacenormal"):
            mesh.userfacenormal = mesh_part(fields, "facenormal", index).ravel()
        if fields["mesh_texcoordadr"][index] >= 0:
            mesh.usertexcoord = mesh_part(fields, "texcoord", index).ravel()
            mesh.userfacetexcoord = mesh_part(fields, "facetexcoord", index).ravel()
    for index, rows in enumerate(fields["hfield_nrow"]):
        columns = fields["hfield_ncol"][index]
        heights = np.zeros(min(int(rows) * int(columns), fields["hfield_data"].size))
        spec.add_hfield(
            name=f"hfield{index}", nrow=rows, ncol=columns, size=[1] * 4, userdata=heights
        )


def _add_tendons(spec: MjSpec, fields: models.Fields) -> None:
    """A tendon over joints is not drawn, but keeps its place among the others."""
    import mujoco

    kinds, joints = mujoco.mjtWrap, spec.joints
    for index, start in enumerate(fields["tendon_adr"]):
        tendon = spec.add_tendon(material=_named("material", fields["tendon_matid"][index]))
        for at in range(start, start + fields["tendon_num"][index]):
            kind, wrapped, number = (fields[f"wrap_{key}"][at] for key in ("type", "objid", "prm"))
            if kind == kinds.mjWRAP_JOINT.value:
                joints[wrapped].name = f"joint{wrapped}"
                tendon.wrap_joint(f"joint{wrapped}", number)
            elif kind == kinds.mjWRAP_PULLEY.value:
                tendon.wrap_pulley(number)
            elif kind == kinds.mjWRAP_SITE.value:
                tendon.wrap_site(f"site{wrapped}")
            else:
                tendon.wrap_geom(f"geom{wrapped}", _named("site", round(number)))


def _put_kinds(model: MjModel, fields: models.Fields) -> None:
    """Set the kinds of textures, lights and cameras. Some were flags in older versions."""
    is_cube = fields["tex_type"] != 0
    has_faces = (model.tex_height == model.tex_width) | (model.tex_height == 6 * model.tex_width)
    if not (has_faces & (model.tex_nchannel == 3))[is_cube].all():
        raise ReplayError("The stored model is damaged: a cube's texture has the wrong size.")
    model.tex_type[:] = fields["tex_type"].clip(0, 2)
    for names in (("light_type", "light_directional"), ("cam_projection", "cam_orthographic")):
        own = next(getattr(model, name) for name in names if hasattr(model, name))
        stored = next((fields[name] for name in names if len(fields.get(name, ()))), own)
        own[:] = stored if own.dtype == stored.dtype else stored == 1
    if model.ncam:
        model.cam_resolution[:] = fields["cam_resolution"]


def _put_meshes(model: MjModel, fields: models.Fields) -> None:
    own = mesh_fields(model)
    for index in range(model.nmesh):
        normals, of_faces = (mesh_part(fields, name, index) for name in ("normal", "facenormal"))
        mesh_part(own, "normal", index)[: len(normals)] = normals
        mesh_part(own, "facenormal", index)[:] = of_faces.clip(0, max(len(normals) - 1, 0))
