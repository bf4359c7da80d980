"""Writes and reads HDF5 files of demonstrations.

An export has robomimic's layout, or Isaac Lab's if the episodes came from that. An import also
knows those of LIBERO, ManiSkill, ALOHA and D4RL.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.dtypes import (
    SUCCESS_KEYS,
    Array,
    Key,
    distinct,
    key_name,
    standard,
    without_next,
)
from recordkit.errors import FormatError, InputError, require
from recordkit.formats import layouts, notes
from recordkit.formats.dataset import (
    ArrayRows,
    Dataset,
    JoinedRows,
    PictureRows,
    ReadOptions,
    Rows,
    Trajectory,
    as_format_error,
    decoded_picture,
)
from recordkit.formats.job import (
    Job,
    env_name,
    nested_names,
    plain_values,
    require_every_step,
    success_of,
)
from recordkit.reading.episode import Episode
from recordkit.replay import plain
from recordkit.store.labels import Label

_GYM_ENV = 2  # robomimic's EnvType
_COMPRESS_FROM_BYTES = 4096
_GZIP = {"compression": "gzip", "compression_opts": 1}
_ATTRIBUTES = ("num_samples", "seed", "success", "labels", notes.NAME)
_INTEGERS = (int, np.integer, np.bool_)
_JPEG_START = b"\xff\xd8\xff"
# The bytes of chunks that each open array keeps. Rows are read in order, so more gains little.
_CACHE_BYTES = 1 << 20


def _escaped(name: str) -> str:
    return {"": "%", ".": "%2E"}.get(name, name).replace("/", "%2F").replace("\0", "%00")


def _mask_names(labels: dict[str, Label]) -> list[str]:
    """The names of robomimic's masks that an episode with these labels belongs to."""
    return [
        _escaped(name if value is True else f"{name}_{value}")
        for name, value in labels.items()
        if value is not False and not isinstance(value, float)
    ]


def _paths(job: Job, is_isaac_lab: bool) -> dict[Key, str]:
    """The path of each key's dataset within a demo."""
    keys = [key for key in job.numeric_keys() if not notes.is_root_flag(key)]
    names = {without_next(key) for key in keys}
    actions, observed = job.action_keys(), job.observation_keys(keys)
    paths: dict[Key, str] = {}
    taken = set[str]()
    for key in keys:
        is_output, name = key[0] == "next", without_next(key)
        path = "/".join(map(_escaped, nested_names(name, names)))
        is_state = is_isaac_lab and name[0] in ("states", "initial_state")
        if job.is_single_reward(key) or (is_isaac_lab and is_output and name in observed):
            continue
        if is_state:  # Isaac Lab stores the states after each step, and the first apart.
            path = path if is_output else f"initial_state{path.removeprefix(name[0])}"
        elif key in actions:
            path = "actions" if len(actions) == 1 else f"actions/{path.removeprefix('action/')}"
        elif name in observed:
            path = f"{'next_obs' if is_output else 'obs'}/{path}"
        else:  # An underscore keeps it from being taken for one of the layout's own datasets.
            path = "next/" * is_output + "_" * layouts.has_meaning(path.partition("/")[0]) + path
        paths[key] = distinct(path, taken)
    return paths


def _imported_metadata(episode: Episode, job: Job) -> dict[str, Any]:
    header = job.header_of(episode)
    return (header.get("metadata") or {}) if "imported" in header else {}


def _env_args(episode: Episode, job: Job) -> dict[str, Any]:
    if "env_name" in (imported := _imported_metadata(episode, job).get("env_args") or {}):
        return dict(imported)
    arguments = (job.header_of(episode).get("env_spec") or {}).get("kwargs", {})
    return {"env_name": env_name(episode) or "", "type": _GYM_ENV, "env_kwargs": arguments}


def write_hdf5(job: Job) -> None:
    h5py, kinds = require("h5py", "hdf5"), job.one_of_each_kind()
    isaac_lab, *others = (_imported_metadata(episode, job).get("isaac_lab") for episode in kinds)
    if any(other != isaac_lab for other in others):
        raise InputError(
            "Only some of the episodes are Isaac Lab's, or they differ in its format_version, "
            "which says the order of a quaternion. Export each kind by itself."
        )
    env = _env_args(job.episodes[0], job)
    if any(_env_args(episode, job) != env for episode in kinds):
        job.lose("env_args names only the first of several envs, so other tools will use that one")
    paths, masks, total = _paths(job, isaac_lab is not None), defaultdict(list), 0
    places: dict[str, list[Key | None]] = {path: [key] for key, path in paths.items()}
    places |= {"dones": [], "terminated": [], "truncated": []}
    with h5py.File(job.draft, "w") as file:
        data = file.create_group("data")
        for number, episode in enumerate(job.one_by_one()):
            require_every_step(episode, "HDF5")
            demo = data.create_group(f"demo_{number}")
            labels = job.labels_of(episode)
            _write_outcome(demo, episode, labels)
            for key in filter(episode.__contains__, paths):
                _write_key(job, demo, episode, key, paths[key])
            # An import restores the summed reward only if its parts have no arrays of their own.
            places["rewards"] = [("next", "reward")] * paths.keys().isdisjoint(episode.reward_keys)
            described = notes.describe(job, episode, places)
            if isaac_lab:  # An import reads this layout as it reads Isaac Lab's own files.
                described["places"] = None
            demo.attrs[notes.NAME] = json.dumps(described)
            total += episode.length
            for name in _mask_names(labels):
                masks[name].append(f"demo_{number}")
        data.attrs.update(total=total, env_args=json.dumps(env))
        data.attrs[notes.NAME] = json.dumps({"env_args": env})  # To tell if someone changes it.
        if isinstance(isaac_lab, dict) and isaac_lab.get("format_version") is not None:
            file.attrs["format_version"] = isaac_lab["format_version"]
        for name, demos in masks.items():
            file[f"mask/{name}"] = np.array(demos, "S")


def _write_outcome(demo: Any, episode: Episode, labels: dict[str, Label]) -> None:
    is_last = np.arange(episode.length) == episode.length - 1
    terminated, truncated = notes.last_flags(episode)
    demo.attrs["num_samples"] = episode.length
    if (seed := episode.seed) is not None and -(2**63) <= seed < 2**64:
        demo.attrs["seed"] = seed
    if (success := success_of(episode)) is not None:
        demo.attrs["success"] = success
    if labels:
        demo.attrs["labels"] = json.dumps(labels)
    if episode.reward_keys:
        demo["rewards"] = episode.rewards
    demo["dones"] = is_last.astype(np.int64)
    demo["terminated"] = is_last & terminated
    demo["truncated"] = is_last & (truncated or not terminated)


def _write_key(job: Job, demo: Any, episode: Episode, key: Key, path: str) -> None:
    count, dataset = 1 if path.partition("/")[0] == "initial_state" else episode.length, None
    for piece in [slice(0, 1)] if count == 1 else episode.pieces():
        values = plain_values(episode, key, np.ma.filled(episode.read(key, piece), 0))
        is_scalar = path == "actions" and values.ndim == 1
        values = values[:, None] if is_scalar else values  # robomimic's actions are vectors.
        if dataset is None:
            shape = values.shape[1:]
            is_large = values[:1].nbytes >= _COMPRESS_FROM_BYTES
            options = {"chunks": (1, *shape), **_GZIP} if is_large else {}
            dataset = demo.create_dataset(path, (count, *shape), standard(values.dtype), **options)
            if is_scalar:
                dataset.attrs["is_scalar"] = True
        dataset[piece.start : piece.start + len(values)] = values
    if not (present := episode.present(key)[:count]).all():
        demo[f"present/{path}"] = present
        job.lose("a missing value is 0, and false in its demo's group 'present'")


class _Stored(ArrayRows):
    """The rows of an HDF5 dataset, which raise a ``FormatError`` where they are damaged."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self.shape, self._name = dataset.shape or (), dataset.name
        if self.shape[1:] == (1,) and "is_scalar" in dataset.attrs:
            self.shape = self.shape[:1]

    def read(self, start: int, stop: int) -> Array:
        with as_format_error(f"{self._name} in the HDF5 file is damaged", OSError):
            values = super().read(start, stop)
        return values.reshape(len(values), *self.shape[1:])


def _decoded(rows: Rows, name: str, is_aloha: bool) -> Rows:
    """The rows as pictures if each is a JPEG file, padded or not, and otherwise unchanged."""
    is_text = len(rows.shape) == 1 and rows.dtype.kind in "SO"
    is_bytes = len(rows.shape) == 2 and rows.dtype == np.uint8
    if not (is_text or is_bytes) or not len(rows):
        return rows
    if not isinstance(first := rows.read(0, 1)[0], bytes | np.ndarray):
        return rows

    def decode(row: int) -> Array:
        # A row of fixed-length bytes has lost its trailing zeros, which are only padding.
        picture = decoded_picture(name, bytes(rows.read(row, row + 1)[0]))
        # ALOHA encodes and decodes with OpenCV, which puts the first channel last in the file.
        return picture[..., ::-1] if is_aloha and picture.ndim == 3 else picture

    is_jpeg = bytes(first).startswith(_JPEG_START)
    return PictureRows(name, len(rows), decode(0), decode) if is_jpeg else rows


def _member(group: Any, name: str, depth: int = 0) -> Any:
    """Open a group's member. Links are followed here, since HDF5 would enter other files."""
    h5py, link = require("h5py", "hdf5"), group.get(name, getlink=True)
    if isinstance(link, h5py.HardLink):
        return group[name]
    if not isinstance(link, h5py.SoftLink) or depth > 8:
        raise FormatError(f"{group.name}/{name} leads to another file, or nowhere. Copy it in.")
    member = group.file if link.path.startswith("/") else group
    for part in filter(None, link.path.split("/")):
        member = _member(member, part, depth + 1)
    return member


def _optional_member(group: Any, name: str) -> Any:
    return _member(group, name) if name in list(group) else None


def _arrays(group: Any, is_aloha: bool = False, path: Key = ()) -> dict[Key, Rows]:
    if len(path) > 16:
        raise FormatError(f"{group.file.filename} has groups more than 16 deep.")
    arrays: dict[Key, Rows] = {}
    for name in group:
        member = _member(group, name)
        if hasattr(member, "keys"):
            arrays |= _arrays(member, is_aloha, (*path, name))
        elif getattr(member, "external", None) or getattr(member, "is_virtual", False):
            raise FormatError(f"{member.name} takes its values from another file. Copy them in.")
        elif hasattr(member, "shape"):
            arrays[(*path, name)] = _decoded(_Stored(member), member.name, is_aloha)
    return arrays


def _json_object(text: str | bytes | None, name: str) -> dict[str, Any]:
    with as_format_error(f"{name} is no JSON object", ValueError, TypeError):
        return {} if text is None else dict(json.loads(text))


def _entry(tree: object, *names: str) -> object:
    for name in names:
        tree = tree.get(name) if isinstance(tree, dict) else None
    return tree


def _rate(env: dict[str, Any]) -> float | None:
    """The steps a second, where Isaac Lab, robosuite or ManiSkill keeps them."""
    match env:
        case {"sim_args": {"dt": int(dt) | float(dt), "decimation": int(count)}} if dt * count > 0:
            return 1 / (dt * count)
    arguments = env.get("env_kwargs")
    rate = _entry(arguments, "control_freq") or _entry(arguments, "sim_config", "control_freq")
    return float(rate) if isinstance(rate, int | float) and rate > 0 else None


def _in_natural_order(name: str) -> list[int | str]:
    return [int(part) if part.isdecimal() else part for part in re.split("([0-9]+)", name)]


def read_hdf5(path: Path, stack: ExitStack, options: ReadOptions) -> Dataset:
    problem = f"{path} is cut short, damaged, or no HDF5 file"
    errors = RuntimeError, KeyError, OSError
    with as_format_error(problem, *errors):
        file = stack.enter_context(
            require("h5py", "hdf5").File(path, "r", rdcc_nbytes=_CACHE_BYTES)
        )
        dataset = _read(path, file, options)
    return replace(dataset, trajectory=as_format_error(problem, *errors)(dataset.trajectory))


def _read(path: Path, file: Any, options: ReadOptions) -> Dataset:
    data = _optional_member(file, "data")
    root = data if hasattr(data, "keys") else file
    if "sim" in file.attrs and "observations" in list(file):  # ALOHA has a file for each episode.
        arrays = options.with_names(_arrays(file, is_aloha=True))
        arrays.pop(("compress_len",), None)
        length = layouts.steps_of(arrays, str(path))
        return Dataset("ALOHA's HDF5", [length], lambda _: layouts.trajectory(arrays, str(path)))
    groups = [name for name in root if hasattr(_member(root, name), "keys")]
    names = [name for name in groups if name not in ("mask", "metadata")]
    roles = (layouts.ROLES.get(options.renamed((name,))[0]) for name in root)
    if not names or "action" in roles:
        arrays = _arrays(root, is_aloha="compress_len" in list(root))
        return layouts.flat_dataset("HDF5", arrays, str(path), options)
    demos, names = _Demos(path, file, root, options), sorted(names, key=_in_natural_order)
    return Dataset("HDF5", list(map(demos.length, names)), lambda at: demos.trajectory(names[at]))


class _Demos:
    """A file that has a group for each episode, a demo, and what it says of them elsewhere."""

    def __init__(self, path: Path, file: Any, root: Any, options: ReadOptions) -> None:
        self._path, self._root, self._options = path, root, options
        self._masks: dict[str, list[str]] = defaultdict(list)
        masks = _optional_member(file, "mask")
        for (name, *_), rows in _arrays(masks).items() if hasattr(masks, "keys") else ():
            for demo in rows.read(0, len(rows)).reshape(-1).tolist() if rows.shape else ():
                self._masks[demo.decode() if isinstance(demo, bytes) else str(demo)].append(name)
        # ManiSkill describes its env and episodes in a JSON file.
        beside = path.with_suffix(".json")
        has_json = beside.is_file() and any(name.startswith("traj_") for name in root)
        described = _json_object(beside.read_bytes() if has_json else None, str(beside))
        listed = described["episodes"] if isinstance(described.get("episodes"), list) else []
        self._json_entries = {f"traj_{_entry(entry, 'episode_id')}": entry for entry in listed}
        env, self._libero, exported = (
            _json_object(root.attrs.get(name), f"The attribute {name} of {path}")
            for name in ("env_args", "problem_info", notes.NAME)
        )
        if not env and isinstance(described.get("env_info"), dict):
            env = described["env_info"]
        self._header: dict[str, Any] = {
            "env": env.get("env_name") or env.get("env_id"),
            "fps": exported.get("fps") or _rate(env),
            "names": exported.get("names") or {},
            "metadata": {"env_args": env},
        }
        # Whether someone has edited env_args since recordkit exported the file.
        self._is_env_edited = exported.get("env_args", env) != env
        version = file.attrs.get("format_version")
        version = int(version) if isinstance(version, np.integer) else None
        self._isaac_lab = {"format_version": version}

    def length(self, name: str) -> int:
        """A demo's steps, from its actions alone if possible, since there may be thousands."""
        group = self._root[name]
        actions = _optional_member(group, "actions")
        if getattr(actions, "shape", None):
            return len(actions)
        if notes.NAME in group.attrs or group.attrs.get("num_samples") == 0:
            return int(group.attrs["num_samples"])
        return layouts.steps_of(self._options.with_names(_arrays(group)), f"{name} of {self._path}")

    def trajectory(self, name: str) -> Trajectory:
        group, where = self._root[name], f"{name} of {self._path}"
        arrays = self._options.with_names(layouts.with_masks(_arrays(group)))
        attributes = dict(self._json_entries.get(name) or {}) | dict(group.attrs)
        own_notes = notes.parse(group.attrs.get(notes.NAME), where)
        trajectory = notes.restore(own_notes, arrays, self.length(name), where)
        if trajectory is None:
            trajectory = self._lined_up(arrays, attributes, where)
            notes.apply(own_notes, trajectory, arrays, where)
        if isinstance(seed := attributes.get("seed", attributes.get("episode_seed")), _INTEGERS):
            trajectory.seed = int(seed)
        if self._is_env_edited:
            trajectory.header |= {entry: self._header[entry] for entry in ("env", "metadata")}
        if (count := attributes.get("num_samples", trajectory.length)) != trajectory.length:
            raise InputError(
                f"{where} says that it has {count} steps, but has {trajectory.length}."
            )
        labels: dict[str, Label] = _json_object(attributes.get("labels"), f"The labels of {where}")
        added = [mask for mask in self._masks.get(name, ()) if mask not in _mask_names(labels)]
        trajectory.labels |= dict.fromkeys(added, True) | labels
        has_key = any(key[1:] in trajectory.outputs for key in SUCCESS_KEYS)
        if isinstance(success := attributes.get("success"), _INTEGERS) and not has_key:
            trajectory.labels["success"] = bool(success)
        unknown = (attribute for attribute in group.attrs if attribute not in _ATTRIBUTES)
        trajectory.left_out += [f"the attribute {attribute}" for attribute in unknown]
        return trajectory

    def _lined_up(
        self, arrays: dict[Key, Rows], attributes: dict[str, Any], name: str
    ) -> Trajectory:
        """Read a demo of another program, whose layout says which step each row belongs to."""
        header = dict(self._header)
        firsts = {key[1:]: arrays.pop(key) for key in list(arrays) if key[0] == "initial_state"}
        if firsts or "sim_args" in header["metadata"]["env_args"]:
            header["metadata"] = header["metadata"] | {"isaac_lab": self._isaac_lab}
            # Isaac Lab stores the states after each step, and those before the first by themselves.
            for key in [key for key in arrays if key[0] == "states"]:
                fits = key[1:] in firsts and firsts[key[1:]].shape == (1, *arrays[key].shape[1:])
                arrays[key] = JoinedRows(firsts.pop(key[1:]) if fits else None, arrays[key])
        if self._libero and not any(key[0] == "next_obs" for key in arrays):
            # LIBERO stores what each action led to, and nothing of what the first one saw.
            for key in [key for key in arrays if key[0] in ("obs", "robot_states")]:
                arrays[key] = JoinedRows(None, arrays[key])
        trajectory = layouts.trajectory(arrays, name)
        trajectory.header = header
        for key, rows in firsts.items():
            if rows.shape[:1] == (1,):
                trajectory.inputs["initial_state", *key] = rows
            else:
                trajectory.left_out.append(key_name(("initial_state", *key)))
        if isinstance(task := self._libero.get("language_instruction"), str):
            trajectory.labels["task"] = task
        has_ending = layouts.ending_flags(arrays).keys() & {"terminated", "truncated"}
        success = attributes.get("success")
        if isinstance(success, _INTEGERS) and success and not has_ending:
            trajectory.is_terminated = True
            trajectory.is_truncated = trajectory.is_only_done = False
        trajectory.options = plain.encode(_entry(attributes, "reset_kwargs", "options") or None)
        return trajectory
