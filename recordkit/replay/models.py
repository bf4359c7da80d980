"""A MuJoCo model as plain arrays: how it is stored, how its changes are noted, and how it is set.

The *fields* of a model are its arrays and options by name, with the few arrays of its data that
user code sets. Those names outlast MuJoCo's versions, where its own binary files do not.
"""

from __future__ import annotations

import base64
import ctypes
import functools
import hashlib
import io
import itertools
import operator
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import zstandard

from recordkit._base.dtypes import Array
from recordkit.errors import ReplayError
from recordkit.replay.worlds import UNCHANGED, World, as_json, as_method
from recordkit.store.format import MODEL_SUFFIX

if TYPE_CHECKING:
    from mujoco import MjData, MjModel

Fields = dict[str, Array]

# The *bulk*: the textures, terrain and meshes, which are too large to compare at every step.
BULK = (
    *("tex_data", "hfield_data", "mesh_vert", "mesh_normal", "mesh_texcoord"),
    *("mesh_face", "mesh_facenormal", "mesh_facetexcoord"),
)
# The prefixes of the fields that decide where things are, given the state.
KINEMATIC = ("qpos0", "body_", "jnt_", "geom_", "site_", "cam_", "light_")
# What the compiler works out from the bulk for its own searches, and where the names are.
_DERIVED = ("bvh_", "oct_", "mesh_graph", "mesh_poly", "mesh_hull", "mesh_extrema", "name")
_INPUTS = ("xfrc_applied", "qfrc_applied", "eq_active", "userdata")
# The data's state, and then its arrays with the position and orientation of what is drawn.
STATE = ("qpos", "qvel", "act", "mocap_pos", "mocap_quat")
PLACES = ("geom_xpos", "cam_xpos", "light_xpos")
TURNS = ("geom_xmat", "site_xmat", "cam_xmat", "light_xdir")
_STRUCTS = (
    *("opt", "stat", "vis.global_", "vis.headlight", "vis.map", "vis.quality", "vis.rgba"),
    "vis.scale",
)
# A renderer sets these for itself.
_OF_RENDERER = ("vis.global_.offwidth", "vis.global_.offheight")
# MuJoCo never checks an index, so a recording may not set one. These floats may be indices.
_FLOAT_INDICES = ("wrap_prm",)
# The endings of the integer fields that are no indices, so that any value of them is safe.
_SAFE_INTEGERS = ("contype", "conaffinity", "group", "priority", "colorspace")
_STRUCTURE = ("body_parentid", "jnt_type", "jnt_bodyid", "geom_bodyid", "geom_type", "site_bodyid")
_VERSION = "version"
_ALIGNMENT = 64  # Of each array in a model's memory.
# All the bulk is compared at once, but so seldom that it comes to this many bytes a step.
_BULK_BYTES_A_STEP = 8 << 10
_LEAST_PERIOD, _MAX_SAMPLES = 16, 64
_MAX_FILE_BYTES = 1 << 31
# The most that a recorder stores of the models that its envs build after recording began.
_MAX_LATER_BYTES = 64 << 20


def _options(model: MjModel) -> Fields:
    structs = {name: operator.attrgetter(name)(model) for name in _STRUCTS}
    values = {
        f"{prefix}.{name}": getattr(struct, name)
        for prefix, struct in structs.items()
        for name in dir(struct)
        if name[0] != "_" and f"{prefix}.{name}" not in _OF_RENDERER
    }
    return {name: np.array(value) for name, value in values.items() if not callable(value)}


def _arrays(model: MjModel, data: MjData) -> Fields:
    """The array fields by name. They are views, so they change with the model and the data."""
    names = (name for name in dir(model) if not name.startswith(("_", *_DERIVED)))
    arrays = {name: getattr(model, name) for name in names if "pathadr" not in name}
    arrays |= {f"data.{name}": getattr(data, name) for name in _INPUTS}
    return {key: view for key, view in arrays.items() if isinstance(view, np.ndarray) and view.size}


def can_be_rebuilt(model: MjModel) -> bool:
    """Soft bodies, skins, shapes from plugins and rays are drawn only by the env itself."""
    mujoco = sys.modules["mujoco"]
    has_rays = (model.sensor_type == mujoco.mjtSensor.mjSENS_RANGEFINDER.value).any()
    has_other_geoms = (model.geom_type > mujoco.mjtGeom.mjGEOM_MESH.value).any()
    has_other_wraps = (model.wrap_type > 5).any()
    return not (has_other_geoms or has_other_wraps or has_rays or model.nflex or model.nskin)


# Files.


class ModelFile:
    """A copy of some fields, as a file that is named by their hash. Equal files are held once."""

    _known: ClassVar[weakref.WeakValueDictionary[str, ModelFile]] = weakref.WeakValueDictionary()

    def __init__(self, name: str, fields: Fields) -> None:
        self.name, self.bytes = name, {name: array.tobytes() for name, array in fields.items()}
        self.fields = {
            name: np.frombuffer(self.bytes[name], array.dtype).reshape(array.shape)
            for name, array in fields.items()
        }

    @classmethod
    def of(cls, fields: Fields) -> ModelFile:
        name = _name_of(fields)
        return cls._known.get(name) or cls._known.setdefault(name, cls(name, fields))

    def content(self) -> bytes:
        archive = io.BytesIO()
        np.savez(archive, **self.fields)  # type: ignore[arg-type]
        return zstandard.compress(archive.getvalue(), 9)


def _name_of(fields: Fields) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(fields.items()):
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:24] + MODEL_SUFFIX


class ModelFiles(dict[str, Callable[[], bytes]]):
    """The files that a recorder's episodes need, each with a function that gives its content."""

    _later_bytes = 0

    def add(self, files: list[ModelFile]) -> list[str]:
        self.update({file.name: file.content for file in files})
        return [file.name for file in files]

    def has_room_for(self, files: list[ModelFile]) -> bool:
        """Count the new files against ``_MAX_LATER_BYTES``, and return whether they fit."""
        new = (file.fields.values() for file in files if file.name not in self)
        self._later_bytes += (size := sum(array.nbytes for array in itertools.chain(*new)))
        return not size or self._later_bytes <= _MAX_LATER_BYTES


def files_of(model: MjModel, data: MjData) -> list[ModelFile]:
    """A model's two files. The bulk is apart, since sub-envs that differ mostly share it."""
    fields = _arrays(model, data) | _options(model)
    fields[_VERSION] = np.array(sys.modules["mujoco"].mj_version())
    bulk = {name: fields.pop(name) for name in BULK if name in fields}
    return [ModelFile.of(fields), ModelFile.of(bulk)]


@functools.lru_cache(maxsize=4)
def read_file(recording: Path, name: str) -> Fields:
    path = recording / Path(name).name
    if not path.is_file():
        raise ReplayError(f"The model {path} is missing. Copy a recording with all its files.")
    try:
        content = path.read_bytes()
        if not 0 <= zstandard.frame_content_size(content) <= _MAX_FILE_BYTES:
            raise ValueError("it is too large")
        with np.load(io.BytesIO(zstandard.decompress(content)), allow_pickle=False) as archive:
            fields = dict(archive)
        if _name_of(fields) != name:
            raise ValueError("its content is not what its name says")
    except Exception as error:
        raise ReplayError(f"The model {path} is damaged: {error}.") from error
    return fields


# Changes.


def _bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _difference(array: Array, baseline: Array) -> str:
    """The XOR of two arrays as compressed text, which is short where few bits differ."""
    bits = _bytes_of(array) ^ _bytes_of(baseline)
    return base64.b64encode(zstandard.compress(bits.tobytes(), 1)).decode()


def changed_fields(baseline: Fields, differences: Mapping[str, str]) -> Fields:
    fields = dict(baseline)
    try:
        for name, text in differences.items():
            packed, array = base64.b64decode(text), baseline[name]
            if zstandard.frame_content_size(packed) != array.nbytes:
                raise ValueError(name)
            bits = _bytes_of(array) ^ np.frombuffer(zstandard.decompress(packed), np.uint8)
            fields[name] = bits.view(array.dtype).reshape(array.shape)
    except (ValueError, KeyError, TypeError, AttributeError, zstandard.ZstdError) as error:
        raise ReplayError(f"The stored changes to the model are damaged: {error!r}.") from error
    return fields


def _memory(start: int, stop: int) -> memoryview:
    return memoryview((ctypes.c_char * (stop - start)).from_address(start))


def memory_of(arrays: Sequence[Array]) -> memoryview:
    """The memory that spans these arrays of one model or data, which must outlive the view."""
    spans = [
        (array.ctypes.data, array.ctypes.data + array.nbytes) for array in arrays if array.size
    ]
    return _memory(min(spans)[0], max(spans)[1]) if spans else memoryview(b"")


class ModelWorld(World):
    """The world of a MuJoCo env, which is its model. ``physics`` gives the model and the data.

    A model's arrays lie end to end, so all but the bulk are compared by one call. That call also
    takes a sample of each texture, mesh and height field.
    """

    lines_after_step = (
        "world._countdown -= 1",
        "world.settled = world.snapshot()",
        "if world.needs_look or world._countdown <= 0 or world._physics() != world._current: break",
        "if not world.settled.startswith(world._seen): break",
    )
    is_unchanged_by_step = as_method(lines_after_step)

    def __init__(self, physics: Callable[[], tuple[MjModel, MjData]], files: ModelFiles) -> None:
        self._physics, self._files = physics, files
        self.baseline = files.add(self._follow())
        self._replaced_model: dict[str, list[str]] = {}

    def _follow(self) -> list[ModelFile]:
        """Take the env's present model as the original to compare with, and return its files."""
        self._current = model, data = self._physics()
        files = files_of(model, data)
        self._original, arrays = files[0].fields | files[1].fields, _arrays(model, data)
        self._original_bulk = files[1].bytes
        self._bulk = {name: arrays.pop(name) for name in BULK if name in arrays}
        self._small = sorted(arrays.items(), key=lambda entry: entry[1].ctypes.data)
        # The options lie in the model's own struct, which ends with the last of its statistics.
        spans = [[model._address, model.stat.center.ctypes.data + model.stat.center.nbytes]]
        offsets: list[int] = []
        size = spans[0][1] - spans[0][0]
        for _, array in self._small:
            start = array.ctypes.data
            if not (offsets and 0 <= start - spans[-1][1] < _ALIGNMENT):
                spans.append([start, start])
            size += start + array.nbytes - spans[-1][1]
            spans[-1][1] = start + array.nbytes
            offsets.append(size - array.nbytes)
        self._offsets, self._size = np.array(offsets), size
        self._views = [_memory(*span) for span in spans] + self._samples(model)
        # The bytes of those views as they were at first, and as `_find_changes` last saw them.
        self._first = self._seen = b"".join(self._views)
        bulk_bytes = sum(array.nbytes for array in self._bulk.values())
        self._period = max(bulk_bytes // _BULK_BYTES_A_STEP, _LEAST_PERIOD)
        self._countdown, self._changes = self._period, UNCHANGED
        self._bulk_changes: dict[str, str] = {}
        self._lost: list[str] = []
        state = (getattr(data, name).reshape(-1) for name in STATE)
        drawn = [getattr(data, name) for name in ("site_xpos", *PLACES, *TURNS)]
        self._pose_views = [array.data for array in state if array.size] + [memory_of(drawn)]
        self.snapshot, self.settled = partial(b"".join, self._views + self._pose_views), b""
        return files

    def settle(self) -> None:
        self.settled = self.snapshot()

    def is_moved(self) -> bool:
        return not self.settled.endswith(b"".join(self._pose_views))

    def is_untouched(self) -> bool:
        return bool(self.snapshot() == self.settled)

    def _samples(self, model: MjModel) -> list[memoryview]:
        starts = {
            "tex_data": model.tex_adr,
            "hfield_data": model.hfield_adr,
            "mesh_vert": model.mesh_vertadr,
        }
        samples = [
            _bytes_of(part[len(part) // 2 :])[:48].data
            for name in starts.keys() & self._bulk.keys()
            for part in np.split(self._bulk[name], starts[name][1:])
        ]
        return samples[:: len(samples) // _MAX_SAMPLES + 1]

    def changes(self) -> bytes:
        return self._find_changes(is_between_episodes=False)

    def all_changes(self) -> bytes:
        return self._find_changes(is_between_episodes=True)

    def _find_changes(self, is_between_episodes: bool) -> bytes:
        if self._physics() != self._current:
            has_room = self._files.has_room_for(files := self._follow())
            names = self._files.add(files) if has_room else None
            self._replaced_model = {"model": names} if names else {"lost": ["whole model"]}
            self._seen = b""
        now, earlier = b"".join(self._views), (self._bulk_changes, self._lost)
        samples_differ = now[self._size :] != self._seen[self._size :]
        if is_between_episodes or self._countdown <= 0 or samples_differ:
            self._countdown = self._period
            self._compare_bulk(is_between_episodes)
        if now != self._seen or earlier != (self._bulk_changes, self._lost):
            self._seen = now
            parts = {"fields": self._small_changes() | self._bulk_changes, "lost": self._lost}
            changes = {name: part for name, part in parts.items() if part} | self._replaced_model
            self._changes = as_json(changes) if changes else UNCHANGED
        return self._changes

    def _compare_bulk(self, is_between_episodes: bool) -> None:
        """A change within an episode is lost, since nothing tells at which step it was made."""
        differences = {
            name: _difference(array, self._original[name])
            for name, array in self._bulk.items()
            if not self._original_bulk[name].startswith(array.data)
        }
        if is_between_episodes:
            self._bulk_changes, self._lost = differences, []
        elif differences != self._bulk_changes:
            changed = differences.items() ^ self._bulk_changes.items()
            self._lost = sorted({name for name, _ in changed})

    def _small_changes(self) -> dict[str, str]:
        now, first = (np.frombuffer(raw, np.uint8, self._size) for raw in (self._seen, self._first))
        indices = np.unique(self._offsets.searchsorted(np.flatnonzero(now != first), "right") - 1)
        fields = dict(self._small[index] for index in indices[indices >= 0])
        fields |= _options(self._current[0]) if (indices < 0).any() else {}
        return {
            name: _difference(array, self._original[name])
            for name, array in fields.items()
            if not _is_equal(array, self._original[name])
        }


def _is_equal(first: Array, second: Array) -> bool:
    """Bit for bit, so that a NaN equals itself."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return bool(np.array_equal(_bytes_of(first), _bytes_of(second)))


# Setting.


def _is_safe_to_set(name: str, array: Array) -> bool:
    """Whether a field can be no index. Older versions of MuJoCo have their flags as bytes."""
    is_float_or_flag = array.dtype.kind in "fb" or array.dtype == np.uint8
    is_number = is_float_or_flag and name not in _FLOAT_INDICES
    return is_number or name.endswith(_SAFE_INTEGERS) or name.startswith(("vis.", "opt."))


def _put(model: MjModel | MjData, name: str, value: Array) -> None:
    holder, _, attribute = name.rpartition(".")
    struct = operator.attrgetter(holder)(model) if holder else model
    own = getattr(struct, attribute, None)
    if isinstance(own, np.ndarray) and own.shape == value.shape:
        own[...] = value
    elif holder and isinstance(own, int | float) and not value.shape:
        setattr(struct, attribute, type(own)(value))


def put_numbers(model: MjModel, fields: Fields, prefixes: tuple[str, ...] = ("",)) -> None:
    """Set those of the fields that are no indices, and that the model has in the same shape."""
    for name, value in fields.items():
        is_known = name.rpartition(".")[0] in ("", *_STRUCTS) and not name.startswith("_")
        if name.startswith(prefixes) and is_known and _is_safe_to_set(name, value):
            _put(model, name, value)


def put_fields(model: MjModel, data: MjData, fields: Fields) -> bool:
    """Make a live env's model the recorded one, or raise an error that names a field in the way.

    Returns whether any bulk has changed, of which a renderer has its own copy.
    """
    own = _arrays(model, data) | _options(model)
    is_same_version = fields[_VERSION] == sys.modules["mujoco"].mj_version()
    shared = own.keys() & fields.keys()
    differing = {name: fields[name] for name in shared if not _is_equal(own[name], fields[name])}
    for name, value in sorted(differing.items()):
        count = {"matid": model.nmat, "texid": model.ntex}.get(name.rpartition("_")[2], 0)
        is_valid_index = count and -1 <= value.min() <= value.max() < count
        fits = (is_valid_index or _is_safe_to_set(name, value)) and own[name].shape == value.shape
        must_fit = is_same_version or name in _STRUCTURE
        if not must_fit and value.dtype.kind == "i":
            del differing[name]  # Another version counts, and numbers its flags, in its own way.
        elif must_fit and not fits:
            raise ReplayError(
                f"This env's model is not the one that was recorded: they differ in {name}, which "
                "cannot be set from a recording. Pass the env that was recorded."
            )
    for name, value in differing.items():
        _put(data if name.startswith("data.") else model, name.removeprefix("data."), value)
    return any(name in BULK for name in differing)
