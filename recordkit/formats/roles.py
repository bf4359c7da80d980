"""What the formats that have observations, actions and infos need to know of a recording's keys."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from recordkit._base.dtypes import FLAGS, SUCCESS_KEYS, Array, Key, key_name, standard
from recordkit.errors import InputError
from recordkit.formats.job import Job
from recordkit.reading.blocks import varying_error
from recordkit.reading.episode import Episode
from recordkit.replay.script import recipe_of
from recordkit.store.privacy import for_sharing


def space_of(episode: Episode, kind: str, key: Key) -> dict[str, Any]:
    """What the header says of an ``"observation"`` or ``"action"``, for one sub-env."""
    for section in ("spaces", "specs"):
        if space := (episode.provenance.get(section) or {}).get(kind, {}).get(key_name(key)):
            return dict(space)
    return {}


def one_of_each_kind(job: Job) -> list[Episode]:
    """An episode for each header, since only episodes of different shards may differ in kind."""
    return list({id(episode.provenance): episode for episode in job.episodes}.values())


def observation_keys(job: Job, keys: Collection[Key]) -> list[Key]:
    """The keys of the env's observation. An entry of its info is not, even if resets have it."""
    paired = [key for key in keys if ("next", *key) in keys and key[-1] not in (*FLAGS, "reward")]
    meanings = (episode._meanings_of(job.schema) for episode in one_of_each_kind(job))
    observed = {key for meaning in meanings for key in meaning.observations}
    declared = [key for key in paired if key in observed]
    return [key for key in declared if "info" not in key[:-1]] or declared or paired


def action_keys(job: Job) -> list[Key]:
    return [key for key in job.episodes[0].action_keys if key in job.schema]


def nested_names(key: Key, keys: Collection[Key]) -> Key:
    """A key's path in a nested format. It is one dotted name if a group would clash with a key."""
    return (".".join(key),) if any(key[:end] in keys for end in range(1, len(key))) else key


def first_observed_step(job: Job, episode: Episode, observed: list[Key]) -> int:
    """0, or 1 if only the observation before the first step is missing, as in LIBERO's demos."""
    masks = [episode.present(key) for key in observed if key in episode]
    if is_lacking := any(not present[0] and present[1:].all() for present in masks):
        job.lose("a first step that has no observation before it is left out")
    return int(is_lacking)


def is_single_reward(job: Job, key: Key) -> bool:
    """Whether a format's one reward a step holds all of this key, and not just its sum."""
    info = job.schema[key]
    return key == ("next", "reward") and math.prod(info.shape) == 1 and not info.varies


def env_name(episode: Episode) -> str | None:
    """The env's name in the header, or for dm_control, whose tasks share one class, its domain."""
    name: str | None = for_sharing(episode.provenance)(episode.provenance.get("env"))
    task = (recipe_of(episode) or {}).get("dm_control")
    return f"dm_control/{task['domain']}" if task and name == "Environment" else name


def require_every_step(episode: Episode, format: str) -> None:
    if episode.thinned:
        raise InputError(f"Episode {episode.id} is thinned, and {format} needs every step.")
    if not episode.stored_steps:
        raise InputError(f"Episode {episode.id} has no stored steps. Leave it out with a filter.")


def plain_values(episode: Episode, key: Key, values: Array) -> Array:
    """The values in a dtype that other programs read, with TorchRL's one-hot actions as indices."""
    if values.dtype.hasobject:
        raise varying_error(episode._places, key)
    if space_of(episode, "action", key).get("type") == "OneHot":
        return np.asarray(values.argmax(-1))
    return values.astype(standard(values.dtype), copy=False)


def success_key(episode: Episode) -> Key | None:
    return next((key for key in SUCCESS_KEYS if key in episode), None)


def success_of(episode: Episode) -> bool | None:
    """Whether the episode succeeded, by the last step that says so, or else by its label."""
    if (key := success_key(episode)) is not None and (present := episode.present(key)).any():
        return bool(np.all(episode.read(key, int(present.nonzero()[0][-1]))))
    label = episode.labels.get("success")
    return label if isinstance(label, bool) else None
