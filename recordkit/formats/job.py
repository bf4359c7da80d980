"""What each format's writer is given."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array, Key, as_keys, key_name, key_names, matches, spelled
from recordkit.errors import InputError
from recordkit.reading.blocks import Block, require_one_form
from recordkit.reading.episode import Episode
from recordkit.reading.facts import places_of
from recordkit.reading.meanings import find_group
from recordkit.reading.pairs import Pairs
from recordkit.reading.recording import Recording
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
