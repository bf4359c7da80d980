"""HDF5: writes robomimic's layout, and reads that, Isaac Lab's, ManiSkill's and D4RL's."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.dtypes import FLAGS, Array, Key, distinct, key_name, standard
from recordkit.errors import FormatError, InputError, require, warn
from recordkit.formats import layouts, roles
from recordkit.formats.dataset import ArrayRows, Dataset, Rows, Trajectory
from recordkit.formats.job import Job
from recordkit.formats.sharing import shared_header, shared_labels
from recordkit.reading.episode import Episode
from recordkit.store.labels import Label

_GYM_ENV = 2  # robomimic's EnvType
_COMPRESS_FROM_BYTES = 4096
_ATTRIBUTES = ("num_samples", "seed", "success", "labels")


# Writing.


def _part(name: str) -> str:
    return {"": "%", ".": "%2E"}.get(name, name).replace("/", "%2F").replace("\0", "%00")


def _paths(job: Job) -> dict[Key, str]:
    """Each key's place within a demo. robomimic's observations are not nested."""
    keys, taken = job.numeric_keys("hdf5"), {"rewards", "dones", "present"}
    paths: dict[Key, str] = {}
    actions = roles.action_keys(job)
    for key in roles.observation_keys(job, keys):
        name = distinct(_part(".".join(key)), taken)
        paths |= {key: f"obs/{name}", ("next", *key): f"next_obs/{name}"}
    for key in keys:
        is_own = key[-1] not in FLAGS and not roles.is_single_reward(job, key)
        if key in actions:
            paths[key] = "actions" if len(actions) == 1 else f"actions/{_part('.'.join(key))}"
        elif key not in paths and is_own:
            paths[key] = "/".join(["next"] * (key[0] == "next") + [_own_part(key)])
    return {key: path for key, path in paths.items() if key in keys}


def _own_part(key: Key) -> str:
    """It must not be taken for one of the layout's own datasets."""
    name = _part(".".join(key[key[0] == "next" :]))
    return f"_{name}" if layouts.has_meaning(name) else name


def _mask_names(labels: dict[str, Label]) -> list[str]:
    return [
        _part(name if value is True else f"{name}_{value}")
        for name, value in labels.items()
        if value is not False and not isinstance(value, float)
    ]


def write_hdf5(job: Job) -> None:
    h5py, paths = require("h5py", "hdf5"), _paths(job)
    masks, incomplete, total = defaultdict(list), 0, 0
    with h5py.File(job.draft, "w") as file:
        data = file.create_group("data")
        for number, episode in enumerate(job.one_by_one()):
            roles.require_every_step(episode, "HDF5")
            demo = data.create_group(f"demo_{number}")
            incomplete += _write_demo(demo, episode, paths)
            total += episode.length
            for name in _mask_names(shared_labels(episode)):
                masks[name].append(f"demo_{number}")
        header = shared_header(job.episodes[0])
        arguments = (header.get("env_spec") or {}).get("kwargs", {})
        env_name = roles.env_name(job.episodes[0]) or ""
        env = {"env_name": env_name, "type": _GYM_ENV, "env_kwargs": arguments}
        own = (header.get("metadata") or {}).get("env_args") if "imported" in header else None
        env = own if own and "env_name" in own else env
        data.attrs.update(total=total, env_args=json.dumps(env))
        about = {name: header.get(name) for name in ("fps", "names")}
        about["picture_layouts"] = roles.picture_layouts(job)
        data.attrs["recordkit"] = json.dumps(about)
        for name, demos in masks.items():
            file[f"mask/{name}"] = np.array(demos, "S")
    if incomplete:
        warn(
            f"{incomplete} episode(s) lack some values, such as the terminal observation, and HDF5 "
            "has no place to say so. They are 0 there, and false in the demo's group 'present'."
        )


def _write_demo(demo: Any, episode: Episode, paths: dict[Key, str]) -> bool:
    """Returns whether any value is missing."""
    count, is_last = episode.length, np.arange(episode.length) == episode.length - 1
    demo.attrs["num_samples"] = count
    if (seed := episode.seed) is not None and abs(seed) < 2**63:
        demo.attrs["seed"] = seed
    if (success := roles.success_of(episode)) is not None:
        demo.attrs["success"] = success
    if labels := shared_labels(episode):
        demo.attrs["labels"] = json.dumps(labels)
    if episode.reward_keys:
        demo["rewards"] = episode.rewards
    demo["dones"] = is_last.astype(np.int64)
    demo["terminated"] = is_last & (episode.end == "terminated")
    for key, path in paths.items():
        if key not in episode:
            continue
        dataset = None
        for piece in episode.pieces():
            values = roles.plain_values(episode, key, np.ma.filled(episode.read(key, piece), 0))
            if path == "actions" and values.ndim == 1:
                values = values[:, None]  # robomimic's actions are vectors.
            if dataset is None:
                dataset = _create(demo, path, count, values)
            dataset[piece.start : piece.start + len(values)] = values
        if not (present := episode.present(key)).all():
            demo[f"present/{path}"] = present
    return "present" in demo


def _create(demo: Any, path: str, count: int, values: Array) -> Any:
    shape, options = values.shape[1:], {}
    if values[:1].nbytes >= _COMPRESS_FROM_BYTES:
        options = {"chunks": (1, *shape), "compression": "gzip", "compression_opts": 1}
    return demo.create_dataset(path, (count, *shape), standard(values.dtype), **options)


# Reading.


class _Stored(ArrayRows):
    """The rows of an HDF5 dataset, which raise a ``FormatError`` where they are damaged."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self.shape, self._name = dataset.shape or (), dataset.name

    def read(self, start: int, stop: int) -> Array:
        try:
            return super().read(start, stop)
        except OSError as error:
            raise FormatError(f"{self._name} in the HDF5 file is damaged: {error}.") from error


def _members(group: Any) -> dict[str, Any]:
    return {name: _member(group, name) for name in group}


def _member(group: Any, name: str, depth: int = 0) -> Any:
    """It follows links itself, since HDF5 would follow them into other files."""
    h5py, link = require("h5py", "hdf5"), group.get(name, getlink=True)
    if isinstance(link, h5py.HardLink):
        return group[name]
    if not isinstance(link, h5py.SoftLink) or depth > 8:
        raise FormatError(f"{group.name}/{name} leads to another file, or nowhere. Copy it in.")
    found = group.file if link.path.startswith("/") else group
    for part in filter(None, link.path.split("/")):
        found = _member(found, part, depth + 1)
    return found


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, KeyError, OSError) as error:
        raise FormatError(f"{path} is cut short, damaged, or no HDF5 file: {error}.") from error


def _arrays(group: Any, path: Key = ()) -> dict[Key, Rows]:
    if len(path) > 16:
        raise FormatError(f"{group.file.filename} has groups more than 16 deep.")
    found: dict[Key, Rows] = {}
    for name, member in _members(group).items():
        if hasattr(member, "keys"):
            found |= _arrays(member, (*path, name))
        elif getattr(member, "external", None) or getattr(member, "is_virtual", False):
            raise FormatError(f"{member.name} takes its values from another file. Copy them in.")
        elif hasattr(member, "shape"):
            found[(*path, name)] = _Stored(member)
    return found


def _json_object(text: Any) -> dict[str, Any]:
    with suppress(ValueError, TypeError):
        if isinstance(found := json.loads(text), dict):
            return found
    return {}


def _in_natural_order(name: str) -> list[Any]:
    return [int(part) if part.isdecimal() else part for part in re.split("([0-9]+)", name)]


def read_hdf5(path: Path, stack: ExitStack) -> Dataset:
    with _reading(path):
        dataset = _read(path, stack.enter_context(require("h5py", "hdf5").File(path, "r")))
    return replace(dataset, trajectory=_reading(path)(dataset.trajectory))


def _read(path: Path, file: Any) -> Dataset:
    members = {name: _member(file, name) for name in ("data", "mask") if name in list(file)}
    root = members["data"] if hasattr(members.get("data"), "keys") else file
    if any(map(layouts.is_action, root)):
        return layouts.flat_dataset("HDF5", _arrays(root), str(path))
    names = [
        name
        for name in sorted(root, key=_in_natural_order)
        if name not in ("mask", "metadata") and hasattr(_member(root, name), "keys")
    ]
    if not names:
        raise InputError(
            f"{path} has no actions, and no group for each episode: {list(root)[:20]}."
        )
    about = _Annotations(path, members.get("mask"))

    def one(index: int) -> Trajectory:
        return _demo(root[names[index]], f"{names[index]} of {path}", about)

    def length(name: str) -> int:
        actions = {key: it for key, it in _members(root[name]).items() if layouts.is_action(key)}
        is_plain = all(hasattr(each, "shape") for each in actions.values())
        arrays: dict[Key, Rows] = {(k,): _Stored(v) for k, v in actions.items() if is_plain}
        arrays = arrays or _arrays(root[name])
        return layouts.steps_of(arrays, f"{name} of {path}")

    env = _json_object(root.attrs.get("env_args")) or about.env
    ours = _json_object(root.attrs.get("recordkit"))
    header = {name: ours[name] for name in ("fps", "names") if ours.get(name)}
    header |= {"env": env.get("env_name") or env.get("env_id"), "metadata": {"env_args": env}}
    lengths = list(map(length, names))
    return Dataset("HDF5", lengths, one, header, layouts=roles.declared_layouts(ours))


class _Annotations:
    """What is said of the episodes outside their groups: masks, and ManiSkill's JSON file."""

    def __init__(self, path: Path, masks: Any) -> None:
        self.masks: dict[str, list[str]] = defaultdict(list)
        for (name, *_), rows in _arrays(masks).items() if hasattr(masks, "keys") else ():
            for demo in rows.read(0, len(rows)).reshape(-1).tolist() if rows.shape else ():
                self.masks[demo.decode() if isinstance(demo, bytes) else str(demo)].append(name)
        file = path.with_suffix(".json")
        described = _json_object(file.read_bytes()) if file.is_file() else {}
        self.env = described["env_info"] if isinstance(described.get("env_info"), dict) else {}
        listed = described["episodes"] if isinstance(described.get("episodes"), list) else []
        self.episodes = {
            f"traj_{it.get('episode_id')}": it for it in listed if isinstance(it, dict)
        }


def _demo(group: Any, name: str, about: _Annotations) -> Trajectory:
    arrays, own = layouts.with_masks(_arrays(group)), group.name.rpartition("/")[2]
    # Isaac Lab stores the states after each step, and those before the first by themselves.
    firsts = {key: arrays.pop(key) for key in list(arrays) if key[0] == "initial_state"}
    for key in [key for key in arrays if key[0] == "states" and firsts]:
        first = firsts.pop(("initial_state", *key[1:]), None)
        fits = first is not None and first.shape == (1, *arrays[key].shape[1:])
        rows = arrays.pop(key)
        arrays[key if fits else ("next", *key)] = _Joined(first, rows) if fits and first else rows
    found = layouts.trajectory(arrays, name)
    found.left_out += map(key_name, firsts)
    attributes = about.episodes.get(own, {}) | dict(group.attrs)
    if (count := attributes.get("num_samples", found.length)) != found.length:
        raise InputError(f"{name} says that it has {count} steps, but has {found.length} actions.")
    labels: dict[str, Label] = _json_object(attributes.get("labels"))
    added = [mask for mask in about.masks.get(own, ()) if mask not in _mask_names(labels)]
    found.labels = dict.fromkeys(added, True) | labels
    found.left_out += [f"the attribute {each}" for each in group.attrs if each not in _ATTRIBUTES]
    if isinstance(success := attributes.get("success"), bool | np.bool_ | int | np.integer):
        found.is_terminated |= bool(success) and "terminated" not in group
        if not {("success",), ("is_success",)} & set(found.outputs):
            found.labels.setdefault("success", bool(success))
    seed = attributes.get("seed", attributes.get("episode_seed"))
    found.seed = int(seed) if isinstance(seed, int | np.integer) else None
    return found


class _Joined(Rows):
    """The rows of one array, with the single row of another before them."""

    def __init__(self, first: Rows, others: Rows) -> None:
        self._first, self._others = first, others
        self.shape, self.dtype = (1 + len(others), *others.shape[1:]), others.dtype

    def read(self, start: int, stop: int) -> Array:
        others = self._others.read(max(start - 1, 0), max(stop - 1, 0))
        return (
            others if start else np.concatenate([self._first.read(0, 1), others], dtype=self.dtype)
        )
