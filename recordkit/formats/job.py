"""What each format's writer is given, and what it may ask about the episodes and their keys."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.dtypes import (
    FLAGS,
    SUCCESS_KEYS,
    Array,
    Key,
    as_keys,
    key_name,
    key_names,
    matches,
    spelled,
    standard,
)
from recordkit.errors import InputError
from recordkit.reading.blocks import Block, require_one_form, varying_error
from recordkit.reading.episode import Episode
from recordkit.reading.facts import places_of
from recordkit.reading.meanings import find_group
from recordkit.reading.pairs import Pairs
from recordkit.reading.recording import Recording
from recordkit.replay.script import recipe_of
from recordkit.store.format import KeyInfo
from recordkit.store.labels import Label
from recordkit.store.privacy import cleaned_header, cleaned_labels, for_sharing

Progress = Callable[[Any, int], object]


@dataclass(frozen=True)
class Job:
    """One export: the episodes, the keys to write, and where to write them.

    The writer makes ``draft``, which is then moved to ``target``. With ``pairs``, each two episodes
    in a row are a pair. ``losses`` says what the format could not hold, in order and once each.
    """

    episodes: Recording
    schema: dict[Key, KeyInfo]
    draft: Path
    target: Path
    progress: Progress
    pairs: Pairs | None = None
    losses: dict[str, None] = field(default_factory=dict)
    _headers: dict[Path, dict[str, Any]] = field(default_factory=dict)

    def lose(self, what: str) -> None:
        self.losses[what] = None

    def header_of(self, episode: Episode) -> dict[str, Any]:
        """The episode's header without what is private, with the meanings of the keys to write."""
        if (shard := episode._shard.path) not in self._headers:
            header = cleaned_header(episode.provenance, for_sharing(episode.provenance))
            meanings = episode._meanings_of(self.schema).to_header()
            self._headers[shard] = header | {"keys": meanings, "fps": episode.fps}
        return self._headers[shard]

    def labels_of(self, episode: Episode) -> dict[str, Label]:
        """The episode's labels without what is private: secrets, host names and absolute paths."""
        return cleaned_labels(episode.labels, for_sharing(episode.provenance))

    def label_columns(self) -> dict[str, Array]:
        """A column for each label's name, with each episode's value, cleaned, or None."""
        cleaned = functools.cache(lambda text, worker: for_sharing({"worker": worker})(text))
        columns = {name: np.array(column, object) for name, column in self.episodes.labels.items()}
        workers = self.episodes.values("worker").tolist() if columns else []
        for column in columns.values():
            for row, label in enumerate(column):
                if isinstance(label, str):
                    column[row] = cleaned(label, workers[row])
        return columns

    def all_labels(self) -> list[dict[str, Label]]:
        """``labels_of`` each episode, without opening any. It is empty if none has a label."""
        columns = self.label_columns()
        rows = (zip(columns, row, strict=True) for row in zip(*columns.values(), strict=True))
        return [{name: value for name, value in row if value is not None} for row in rows]

    @property
    def side_count(self) -> int:
        """How many episodes are shown side by side."""
        return 1 if self.pairs is None else 2

    def report(self, done: float) -> None:
        self.progress(done, len(self.episodes))

    def one_by_one(self) -> Iterator[Episode]:
        for done, episode in enumerate(self.episodes):
            self.report(done)
            yield episode

    def blocks(self, keys: Sequence[Key], steps: int | None = None) -> Iterator[Block]:
        for block in self.episodes.blocks(keys, steps):
            self.report(int(block.episode[0]))
            yield block

    def require_one_form(self, keys: Collection[Key]) -> None:
        """Raise for a key whose values, over all the episodes, fit no one array."""
        require_one_form(places_of(self.episodes), self.schema, keys)

    def numeric_keys(self) -> list[Key]:
        texts = [key for key, info in self.schema.items() if info.encoding == "json"]
        if names := ", ".join(map(key_name, texts)):
            self.lose(f"text is left out: {names}")
        return [key for key in self.schema if key not in texts]

    def one_of_each_kind(self) -> list[Episode]:
        """An episode for each header, since the episodes of one shard are all of one kind."""
        return list({id(episode.provenance): episode for episode in self.episodes}.values())

    def observation_keys(self, keys: Collection[Key]) -> list[Key]:
        """The keys of the env's observation, without the info's entries that resets have too."""
        paired = [
            key for key in keys if ("next", *key) in keys and key[-1] not in (*FLAGS, "reward")
        ]
        meanings = (episode._meanings_of(self.schema) for episode in self.one_of_each_kind())
        observed = {key for meaning in meanings for key in meaning.observations}
        declared = [key for key in paired if key in observed]
        return [key for key in declared if "info" not in key[:-1]] or declared or paired

    def action_keys(self) -> list[Key]:
        return [key for key in self.episodes[0].action_keys if key in self.schema]

    def first_observed_step(self, episode: Episode, observed: list[Key]) -> int:
        """0, or 1 if only the observation before the first step is missing, as in LIBERO."""
        masks = [episode.present(key) for key in observed if key in episode]
        if is_lacking := any(not present[0] and present[1:].all() for present in masks):
            self.lose("a first step that has no observation before it is left out")
        return int(is_lacking)

    def is_single_reward(self, key: Key) -> bool:
        """Whether a format's one reward a step holds all of this key, and not just its sum."""
        info = self.schema[key]
        return key == ("next", "reward") and math.prod(info.shape) == 1 and not info.varies


def selected_keys(option: str, names: Any, keys: Collection[Key]) -> list[Key]:
    """The keys and groups that an option names, each of which must exist."""
    patterns = [find_group(spelled(key), keys) for key in as_keys(names, keys)]
    for pattern in patterns:
        if not any(matches(key, [pattern]) for key in keys):
            present = ", ".join(key_names(keys).values())
            raise InputError(f"{option} names {key_name(pattern)!r}. The keys are: {present}.")
    return patterns


def own_name(name: str, taken: set[str]) -> str:
    """Take a name for a column that the export adds, with underscores first if a key has it."""
    while name in taken:
        name = f"_{name}"
    taken.add(name)
    return name


def overlap(first: Path, second: Path) -> bool:
    """Whether the two are the same place, or one is inside the other."""
    first, second = first.resolve(), second.resolve()
    return first.is_relative_to(second) or second.is_relative_to(first)


def space_of(episode: Episode, kind: str, key: Key) -> dict[str, Any]:
    """What the header says of an ``"observation"`` or ``"action"``, for one sub-env."""
    for section in ("spaces", "specs"):
        if space := (episode.provenance.get(section) or {}).get(kind, {}).get(key_name(key)):
            return dict(space)
    return {}


def nested_names(key: Key, keys: Collection[Key]) -> Key:
    """A key's path in a nested format. It is one dotted name if a group would clash with a key."""
    return (".".join(key),) if any(key[:end] in keys for end in range(1, len(key))) else key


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
