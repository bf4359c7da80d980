"""Writes HDF5 in robomimic's layout, or in Isaac Lab's if the episodes came from that."""

from __future__ import annotations

import json
from collections import defaultdict
from typing import Any

import numpy as np

from recordkit._base.dtypes import Key, distinct, standard, without_next
from recordkit.errors import InputError, require
from recordkit.formats import layouts, notes, roles
from recordkit.formats.job import Job
from recordkit.reading.episode import Episode
from recordkit.store.labels import Label

_GYM_ENV = 2  # robomimic's EnvType
_COMPRESS_FROM_BYTES = 4096
_GZIP = {"compression": "gzip", "compression_opts": 1}


def _escaped(name: str) -> str:
    return {"": "%", ".": "%2E"}.get(name, name).replace("/", "%2F").replace("\0", "%00")


def mask_names(labels: dict[str, Label]) -> list[str]:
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
    actions, observed = roles.action_keys(job), roles.observation_keys(job, keys)
    paths: dict[Key, str] = {}
    taken = set[str]()
    for key in keys:
        is_output, name = key[0] == "next", without_next(key)
        path = "/".join(map(_escaped, roles.nested_names(name, names)))
        is_state = is_isaac_lab and name[0] in ("states", "initial_state")
        if roles.is_single_reward(job, key) or (is_isaac_lab and is_output and name in observed):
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
    return {"env_name": roles.env_name(episode) or "", "type": _GYM_ENV, "env_kwargs": arguments}


def write_hdf5(job: Job) -> None:
    h5py, kinds = require("h5py", "hdf5"), roles.one_of_each_kind(job)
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
            roles.require_every_step(episode, "HDF5")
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
            for name in mask_names(labels):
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
    if (success := roles.success_of(episode)) is not None:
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
        values = roles.plain_values(episode, key, np.ma.filled(episode.read(key, piece), 0))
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
