"""Writes episodes as a Minari dataset, through Minari's own storage."""

from __future__ import annotations

import json
import re
from typing import Any

import gymnasium
import numpy as np

from recordkit._util.dtypes import FLAGS, Array, Key, blanked, key_name, standard
from recordkit.errors import InputError, require, warn
from recordkit.formats.job import Job
from recordkit.reading.episode import Episode


def write_minari(job: Job) -> None:
    """It holds one episode in memory at a time."""
    minari = require("minari", "minari")
    columns, draft, target = job.schema, job.draft, job.target
    numeric = [key for key, column in columns.items() if column.encoding != "json"]
    observed = [
        k[1:]
        for k in numeric
        if k[0] == "next" and k[-1] not in (*FLAGS, "reward") and k[1:] in columns
    ]
    actions = [
        key for key in numeric if key[0] == "action" or (key[0] != "next" and key[-1] == "action")
    ]
    if not observed or not actions:
        raise InputError(
            "A Minari dataset needs observations and actions, and these episodes lack one."
        )
    storage, incomplete = None, 0
    for number, episode in enumerate(job.one_by_one()):
        if episode.thinned:
            raise InputError(f"Episode {episode.id} is thinned, and Minari needs every step.")
        observations = {
            key: np.concatenate([episode.read(key, slice(1)), _whole(episode, ("next", *key))])
            for key in observed
        }
        lacking = [key for key in observed if episode.lacks_terminal(("next", *key))]
        is_present = np.arange(episode.length + 1) < episode.length + (not lacking)
        is_marked = lacking or episode.provenance.get("may_lack_terminal")
        incomplete += bool(lacking)
        chosen = {key: _whole(episode, key) for key in actions}
        specs = episode.provenance.get("specs", {}).get("action", {})
        for key, values in chosen.items():
            if specs.get(key_name(key), {}).get("type") == "OneHot":
                chosen[key] = values.argmax(-1)
        if storage is None:
            draft.mkdir()
            storage = minari.dataset.minari_storage.MinariStorage.new(
                draft / "data",
                observation_space=_space(observations, {}),
                action_space=_space(chosen, specs),
                data_format="hdf5",
                jpeg_encoding=False,
            )
            name = target.name if re.search(r"-v\d+$", target.name) else f"{target.name}-v0"
            storage.update_metadata({"dataset_id": name, "minari_version": minari.__version__})
        is_last = np.arange(episode.length) == episode.length - 1
        buffer = minari.data_collector.EpisodeBuffer(
            id=number,
            observations=_nested(observations),
            actions=_nested(chosen),
            rewards=episode.rewards,
            terminations=is_last & (episode.end == "terminated"),
            truncations=is_last & (episode.end != "terminated"),
            infos={"observation_present": is_present} if is_marked else {},
        )
        storage.update_episodes([buffer])
        if labels := episode.labels:
            storage.update_episode_metadata([{"labels": json.dumps(labels)}], [number])
    if incomplete:
        warn(
            f"{incomplete} episode(s) have no terminal observation, which Minari requires. It is "
            "NaN there, or 0 for integers, and infos['observation_present'] is false."
        )


def _whole(episode: Episode, key: Key) -> Array:
    if not (episode.present(key).all() or episode.lacks_terminal(key)):
        raise InputError(
            f"Some steps of {episode.id} lack {key_name(key)!r}. Leave it out with keys."
        )
    values = blanked(episode[key])
    return values.astype(standard(values.dtype), copy=False)


def _nested(values: dict[Key, Any]) -> Any:
    return (
        next(iter(values.values()))
        if len(values) == 1
        else {".".join(k): v for k, v in values.items()}
    )


def _space(values: dict[Key, Array], specs: dict[str, Any]) -> Any:
    spaces: dict[Key, Any] = {}
    for key, array in values.items():
        spec = specs.get(key_name(key), {})
        match = re.fullmatch(r"Discrete\((\d+)\)", spec.get("space", ""))
        count = spec.get("n") or (match and int(match[1]))
        if count and array.ndim == 1:
            spaces[key] = gymnasium.spaces.Discrete(count)
            continue
        low: Any
        high: Any
        low, high = (-np.inf, np.inf) if array.dtype.kind == "f" else (0, 1)
        if array.dtype.kind in "iu":
            low, high = np.iinfo(array.dtype).min, np.iinfo(array.dtype).max
        if array.shape[1:] == (len(spec.get("low", ())),):
            low, high = (
                np.array(spec[side], np.float64).astype(array.dtype) for side in ("low", "high")
            )
        spaces[key] = gymnasium.spaces.Box(low, high, array.shape[1:], array.dtype.type)
    nested = _nested(spaces)
    return gymnasium.spaces.Dict(nested) if isinstance(nested, dict) else nested
