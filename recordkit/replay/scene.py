"""Turns MuJoCo episodes into a viser page with a free camera and a timeline, without OpenGL."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.replay.libraries.mujoco import roaming_body
from recordkit.replay.script import Script
from recordkit.replay.stage import Stage, mesh_fields, mesh_part

if TYPE_CHECKING:
    from mujoco import MjModel
    from viser import InitialCameraConfig, SceneApi, SceneNodeHandle

# The page may load nothing from anywhere. viser's client unpacks and runs itself from its own text.
POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval' blob: data:; "
    "style-src 'unsafe-inline' blob: data:; img-src blob: data:; font-src blob: data:; "
    "connect-src blob: data:; worker-src blob: data:"
)
_GHOST_COLOUR, _GHOST_OPACITY = (0.16, 0.5, 0.83), 0.3
_PLANE, _HEIGHTS, _SPHERE, _CAPSULE, _ELLIPSOID, _CYLINDER, _BOX, _MESH = range(8)
_ENDLESS_FLOOR, _GRID_COLOUR = 400.0, (150, 155, 165)


class Look(NamedTuple):
    """All that a geom or a site looks like, apart from where it is."""

    kind: int
    size: tuple[float, ...]
    asset: int
    colour: tuple[float, float, float]
    opacity: float


class Figure:
    """One episode's shapes in a scene. A ghost has only those that move, in one pale colour."""

    def __init__(self, scene: SceneApi, name: str, script: Script, is_ghost: bool) -> None:
        self._scene, self._name, self._script, self._is_ghost = scene, name, script, is_ghost
        self.stage = Stage(None, None, may_lack_camera=True)
        self._shown: dict[tuple[str, int], tuple[Look, SceneNodeHandle]] = {}

    def show(self, step: int) -> None:
        """Move to the latest pose that is not after a step."""
        import mujoco

        position = max(int(self._script.steps.searchsorted(step, "right")) - 1, 0)
        if not self._script.pose(position):  # An env that reset itself hid its last one.
            return
        if self.stage.pose(self._script, position):
            self._update_shapes()
        quaternion = np.zeros(4)
        for (kind, index), (_, node) in self._shown.items():
            mujoco.mju_mat2Quat(quaternion, getattr(self.stage.data, f"{kind}_xmat")[index])
            node.position, node.wxyz = getattr(self.stage.data, f"{kind}_xpos")[index], quaternion

    def _update_shapes(self) -> None:
        """Add, replace or remove the shapes whose look the model has changed."""
        model = self.stage.model
        usual_groups = [1, 1, 1, 0, 0, 0]
        groups = (self._script.view or {}).get("groups", (usual_groups, usual_groups))
        for kind, is_drawn in zip(("geom", "site"), groups, strict=True):
            for index, body in enumerate(getattr(model, f"{kind}_bodyid")):
                look = _look(model, kind, index)
                if self._is_ghost and look.opacity:
                    is_fixed = model.body_weldid[body] == 0 and model.body_mocapid[body] < 0
                    look = look._replace(colour=_GHOST_COLOUR, opacity=_GHOST_OPACITY * ~is_fixed)
                earlier, node = self._shown.get((kind, index), (None, None))
                if look == earlier:
                    continue
                if node is not None:
                    self._shown.pop((kind, index))[1].remove()
                if look.opacity and is_drawn[np.clip(getattr(model, f"{kind}_group")[index], 0, 5)]:
                    self._shown[kind, index] = look, self._add(f"{self._name}/{kind}{index}", look)

    def _add(self, name: str, look: Look) -> SceneNodeHandle:
        if look.kind == _PLANE:
            width, height = (2 * half if half > 0 else _ENDLESS_FLOOR for half in look.size[:2])
            reach, colour = min(12 * float(self.stage.model.stat.extent), 25), _GRID_COLOUR
            return self._scene.add_grid(
                name, width, height, fade_distance=reach, cell_color=colour, section_color=colour
            )
        vertices, faces = _surface(self.stage.model, look)
        return self._scene.add_mesh_simple(
            name,
            vertices,
            faces,
            color=look.colour,
            opacity=look.opacity if look.opacity < 1 else None,
            flat_shading=look.kind in (_BOX, _MESH, _CYLINDER),
            cast_shadow=not self._is_ghost,
        )


def _look(model: MjModel, kind: str, index: int) -> Look:
    """A material's colour counts unless the shape has its own. A texture counts by its mean."""
    names = ("type", "size", "rgba", "matid")
    shape, size, rgba, material = (getattr(model, f"{kind}_{name}")[index] for name in names)
    rgba = rgba.astype(float)
    if material >= 0:
        if np.allclose(rgba, [0.5, 0.5, 0.5, 1]):
            rgba = model.mat_rgba[material].astype(float)
        if (texture := model.mat_texid[material][1]) >= 0 and model.tex_nchannel[texture] >= 3:
            start, channels = model.tex_adr[texture], model.tex_nchannel[texture]
            count = model.tex_width[texture] * model.tex_height[texture] * channels
            pixels = model.tex_data[start : start + count].reshape(-1, channels)
            rgba[:3] *= pixels[:: len(pixels) // 1009 + 1, :3].mean(0) / 255
    asset = int(model.geom_dataid[index]) if kind == "geom" else -1
    red, green, blue, opacity = rgba.clip(0, 1).tolist()
    is_seen = shape <= _MESH and (shape <= _HEIGHTS or asset >= 0 or size.any())
    return Look(int(shape), tuple(size.tolist()), asset, (red, green, blue), opacity * is_seen)


def _surface(model: MjModel, look: Look) -> tuple[Array, Array]:
    """The vertices and triangles of a shape, in the shape's own frame."""
    from trimesh import creation

    size = np.array(look.size)
    if look.kind == _MESH:
        meshes = mesh_fields(model)
        return mesh_part(meshes, "vert", look.asset), mesh_part(meshes, "face", look.asset)
    if look.kind == _HEIGHTS:
        return _terrain(model, look.asset)
    if look.kind == _BOX:
        mesh = creation.box(2 * size)
    elif look.kind == _CAPSULE:
        mesh = creation.capsule(2 * size[1], size[0], [16, 16])
    elif look.kind == _CYLINDER:
        mesh = creation.cylinder(size[0], 2 * size[1])
    else:
        mesh = creation.icosphere(3).apply_scale(size if look.kind == _ELLIPSOID else size[0])
    return mesh.vertices, mesh.faces


def _terrain(model: MjModel, index: int) -> tuple[Array, Array]:
    rows, columns = model.hfield_nrow[index], model.hfield_ncol[index]
    start = model.hfield_adr[index]
    half_x, half_y, height, _ = model.hfield_size[index]
    x, y = np.meshgrid(np.linspace(-half_x, half_x, columns), np.linspace(-half_y, half_y, rows))
    heights = model.hfield_data[start : start + rows * columns] * height
    corners = np.arange(rows * columns).reshape(rows, columns)[:-1, :-1].reshape(-1, 1)
    triangles = corners + np.array([0, 1, columns + 1, 0, columns + 1, columns])
    return np.stack([x.ravel(), y.ravel(), heights], 1), triangles.reshape(-1, 3)


def page(scripts: Sequence[Script], shifts: Sequence[int], fps: float, is_dark: bool) -> str:
    """The HTML of a 3D page. The camera follows the last episode, and one before it is a ghost.

    ``shifts`` are added to each episode's steps, to align them.
    """
    import viser

    # viser records only through a server, which anyone on this machine could watch. So it is
    # stopped before it holds anything.
    server = viser.ViserServer(host="127.0.0.1", port=0, verbose=False)
    server.stop()
    root = server.scene.add_frame("/world", show_axes=False)
    server.scene.add_light_ambient("/light", intensity=1.0)
    figures = [
        Figure(server.scene, f"/world/{letter}", script, is_ghost=script is not scripts[-1])
        for letter, script in zip("ab", scripts, strict=False)
    ]
    view, stage = scripts[-1].view or {}, figures[-1].stage
    shifted = [script.steps + shift for script, shift in zip(scripts, shifts, strict=True)]
    steps = np.unique(np.concatenate(shifted))

    def show(step: int) -> None:
        for figure, shift in zip(figures, shifts, strict=True):
            figure.show(step - shift)
        # viser cannot record a camera that moves, so the whole scene moves under it.
        if (body := _followed_body(stage.model, view)) is not None:
            root.position = stage.data.subtree_com[body] * [-1, -1, 0]

    show(steps[0])
    _aim_camera(server.initial_camera, stage, root.position)
    serializer = server.get_scene_serializer()
    for step, gap in zip(steps[1:], np.diff(steps), strict=True):
        serializer.insert_sleep(int(gap) / fps)
        show(step)
    serializer.insert_sleep(1 / fps)
    policy = f'<head><meta http-equiv="Content-Security-Policy" content="{POLICY}">'
    return str(serializer.as_html(is_dark)).replace("<head>", policy, 1)


def _followed_body(model: MjModel, view: Mapping[str, object]) -> int | None:
    """The body that the episode's pictures follow, or else the first that can roam."""
    body = view.get("follows", roaming_body(model))
    return body if isinstance(body, int) and 0 <= body < model.nbody else None


def _aim_camera(camera: InitialCameraConfig, stage: Stage, shift: Array) -> None:
    """Look from the front and a little above, from far enough to see all that moves."""
    model = stage.model
    is_moving = model.body_weldid[model.geom_bodyid] != 0
    is_framed = is_moving if is_moving.any() else np.ones(model.ngeom, bool)
    places = stage.data.geom_xpos[is_framed] + shift
    reach = np.linalg.norm(model.geom_size[is_framed], axis=1)
    camera.look_at = centre = (places.min(0) + places.max(0)) / 2
    radius = (np.linalg.norm(places - centre, axis=1) + reach).max()
    camera.position = centre + radius * np.array([1.1, -2.4, 0.9])
    camera.fov = 0.9
