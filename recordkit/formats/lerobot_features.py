"""Maps a recording's keys to LeRobot's features."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from recordkit._base.dtypes import FLAGS, Array, Key, distinct, is_float, key_name, without_next
from recordkit.errors import InputError
from recordkit.formats import notes, roles
from recordkit.formats.job import Job
from recordkit.formats.lerobot_in import OWN_COLUMNS
from recordkit.pictures.encoder import Frame
from recordkit.reading.cameras import as_frames
from recordkit.reading.declared import rounded
from recordkit.reading.episode import Episode
from recordkit.reading.meanings import BOOKKEEPING, find_key
from recordkit.replay.drawn import Drawing
from recordkit.store.compression import is_measurement

# The key of text that gives each step its own task.
TASK = ("task",)
_STATE, _CAMERAS = "observation.state", "observation.images."
_OWN = (*OWN_COLUMNS, "next.done", "next.truncated")


def _dotted(key: Key) -> str:
    return ".".join(key).replace("/", ".").replace("\\", ".").replace("\0", ".")


def _dtype(feature: str, dtype: np.dtype[Any]) -> DTypeLike:
    """A feature's dtype: float32 for what policies take, and else one that keeps all digits."""
    if feature == _STATE or (is_float(dtype) and feature.startswith(("observation.", "action"))):
        return np.float32
    if feature == "next.success" or dtype.kind == "b":
        return bool
    return np.result_type(dtype, np.float32) if is_float(dtype) else np.int64


def _one_rate(job: Job, default: float | None) -> float:
    rates = {episode.fps or default for episode in roles.one_of_each_kind(job)}
    if None in rates:
        raise InputError(
            "LeRobot needs the steps a second, and these episodes have no known rate. Give it with "
            "fps= or --fps."
        )
    rate, *others = sorted(filter(None, {*rates, default}))
    if others:
        raise InputError(f"A LeRobot dataset has one rate, and not {rate:g} and {others[0]:g}.")
    return int(rate) if rate.is_integer() else rate


class Features:
    """The features of a LeRobot export, and the keys from which each takes its values.

    ``mapped`` has the user's own choice of keys, by feature. ``fps`` is the rate of the episodes
    that don't know theirs.
    """

    def __init__(
        self, job: Job, mapped: Mapping[str, object], drawing: Drawing | None, fps: float | None
    ) -> None:
        self._job, first = job, job.episodes[0]
        self.fps = _one_rate(job, fps)
        # By feature: the keys that are joined into it, and a camera's key or the drawing for it.
        self._columns: dict[str, list[Key]] = {}
        self.cameras: dict[str, Key | Drawing] = {}
        self._meanings = first._meanings_of(job.schema)
        self._observed = roles.observation_keys(job, job.schema)
        for name, keys in mapped.items():
            self._map(name, keys)
        job.require_one_form([*self._observed, *roles.action_keys(job)])
        self._map_the_rest(first)
        if drawing is not None:
            self.cameras[distinct(f"{_CAMERAS}drawn", set(self.cameras))] = drawing
        if "action" not in self._columns:
            raise InputError("A LeRobot dataset needs actions. Pass features={'action': KEY}.")

    def _layout(self, key: Key) -> str | None:
        """The layout of a key that can be a LeRobot camera, or None. Depth cannot be one."""
        is_fit = self._job.schema[key].dtype == np.uint8 and not is_measurement(key)
        return self._meanings.layout(key) if is_fit else None

    def _map(self, name: str, sources: object) -> None:
        schema = self._job.schema
        listed = sources if isinstance(sources, list) else [sources]
        keys = [find_key(key, schema) for key in listed]
        if not name or name != _dotted((name,)) or name in _OWN:
            raise InputError(f"{name!r} cannot name a feature: it has a '/', or is LeRobot's own.")
        for key in keys:
            if key not in schema or schema[key].encoding == "json":
                known = ", ".join(map(key_name, schema))
                raise InputError(
                    f"{name} needs numbers, and {key_name(key)!r} is none of: {known}."
                )
        self._job.require_one_form(keys)
        if not name.startswith(_CAMERAS):
            self._columns[name] = keys
        elif len(keys) == 1 and self._layout(keys[0]):
            self.cameras[name] = keys[0]
        else:
            raise InputError(
                f"{name} takes one key of uint8 pictures, and no depth or segmentation."
            )

    def _map_the_rest(self, first: Episode) -> None:
        schema, actions, left_out = self._job.schema, roles.action_keys(self._job), []
        chosen = {*self._columns, *self.cameras}
        used = {key for keys in self._columns.values() for key in keys} | {*self.cameras.values()}
        taken = {*chosen, *_OWN, _STATE, "action", "next.reward", "next.success"}
        success = roles.success_key(first)
        for key, info in schema.items():
            is_repeated = key[0] == "next" and key[1:] in schema and key != success
            is_whole_reward = first.reward_keys == [key] and math.prod(info.shape) == 1
            is_repeated |= success is not None and key == success[1:]
            if key[-1] in FLAGS:  # Of an agent's flags, those that a step gave are kept.
                is_repeated = key[0] != "next" or notes.is_root_flag(key)
            is_task = without_next(key) == TASK and info.encoding == "json" and TASK in schema
            if key in used or is_repeated or is_task or is_whole_reward:
                continue
            if key in self._observed and (layout := self._layout(key)):
                self.cameras[distinct(_CAMERAS + _dotted(key), taken)] = key
                if "S" in layout:
                    self._job.lose(f"of the stack {key_name(key)!r} there is the newest frame")
                continue
            is_odd = info.dtype.hasobject or info.dtype.kind == "c" or 0 in info.shape
            if is_odd or self._meanings.layout(key):
                left_out.append(key_name(key))
                continue
            name = self._customary_name(key, actions, success)
            if name is None or name in chosen:
                prefix = "observation." * (key in self._observed)
                name = distinct(prefix + _dotted(key), taken)
            self._columns.setdefault(name, []).append(key)
        if left_out:
            self._job.lose(f"text, depth and the like are left out: {', '.join(left_out)}")

    def _customary_name(self, key: Key, actions: list[Key], success: Key | None) -> str | None:
        if key in self._observed and key[-1] not in BOOKKEEPING:
            return "observation.environment_state" if key == ("environment_state",) else _STATE
        return "action" if key in actions else "next.success" if key == success else None

    def first_step(self, episode: Episode) -> int:
        return roles.first_observed_step(self._job, episode, self._observed)

    def values(self, episode: Episode) -> dict[str, Array]:
        first = self.first_step(episode)
        count, by_feature = episode.length - first, {}
        if any(episode.present(("next", *key))[-1] for key in self._observed if key in episode):
            self._job.lose("there is no place for each episode's terminal observation")
        for name, keys in self._columns.items():
            parts = [self._whole(episode, key, name)[first:].reshape(count, -1) for key in keys]
            values = np.concatenate(parts, 1)
            by_feature[name] = rounded((name,), values, np.dtype(_dtype(name, values.dtype)))
        is_last = np.arange(count) == count - 1
        if self._job.episodes[0].reward_keys and "next.reward" not in by_feature:
            rewards, dtype = episode.rewards[first:], np.dtype(np.float32)
            by_feature["next.reward"] = rounded(("next", "reward"), rewards, dtype)
        is_truncated = is_last & (episode.end != "terminated")
        return by_feature | {"next.done": is_last, "next.truncated": is_truncated}

    def _whole(self, episode: Episode, key: Key, name: str) -> Array:
        if name == "next.success":  # An env may tell only at the end.
            return np.ma.filled(episode[key], 0) if key in episode else np.zeros(episode.length)
        if key not in episode or not episode.present(key)[self.first_step(episode) :].all():
            raise InputError(
                f"Some steps of {episode.id} lack {key_name(key)!r}, and LeRobot cannot mark that. "
                "Leave it out with keys= or --key."
            )
        # A feature has one dtype, though an episode by itself may have a narrower one.
        values = episode[key].astype(self._job.schema[key].dtype)
        return roles.plain_values(episode, key, np.ma.filled(values, 0))

    def names(self, name: str, episode: Episode) -> list[str] | None:
        """The names of a feature's dimensions, or None for a single number."""
        names, keys = [], self._columns.get(name, [])
        for key in keys:
            size = math.prod(self._whole(episode, key, name).shape[1:])
            declared, stem = episode.names(key) or [], _dotted(key)
            numbered = [f"{stem}_{at}" for at in range(size)] if size > 1 else [stem]
            names += declared if len(declared) == size else numbered
        return names if name in (_STATE, "action") or len(names) > 1 else None

    def frames(self, name: str, episode: Episode) -> Iterator[Frame]:
        """The picture before each step."""
        first = self.first_step(episode)
        if isinstance(key := self.cameras[name], Drawing):
            camera = key.drawn(episode, lambda done, total: None)
            for step in range(first, episode.length):
                if (picture := camera.picture(step)) is None:
                    raise InputError(f"Some steps of {episode.id} have no pose to draw.")
                yield picture[0]
            return
        if key not in episode or not episode.present(key)[first:].all():
            raise InputError(f"Some steps of {episode.id} lack the picture {key_name(key)!r}.")
        layout = episode._meanings.layout(key) or str(self._layout(key))
        for piece in episode.pieces():
            rows = slice(max(piece.start, first), piece.stop)
            yield from as_frames(episode.read(key, rows), layout, key)
