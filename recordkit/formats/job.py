"""What each format's writer is given."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recordkit._base.dtypes import Key, as_keys, key_name, key_names, matches, spelled
from recordkit.errors import InputError
from recordkit.formats.sharing import shared_header
from recordkit.reading.blocks import Block, require_one_form
from recordkit.reading.episode import Episode
from recordkit.reading.meanings import find_group
from recordkit.reading.pairs import Pairs
from recordkit.reading.recording import Recording, places_of
from recordkit.store.format import KeyInfo

Progress = Callable[[Any, int], object]


@dataclass(frozen=True)
class Job:
    """One export: the episodes, the keys to write, and where to write them.

    The writer makes ``draft``, which is then moved to ``target``. With ``pairs``, the episodes
    belong together two by two. ``losses`` says what the format could not hold.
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
        """Its header without what is private, and with the meanings of the keys to write."""
        if (shard := episode._shard.path) not in self._headers:
            meanings = episode._meanings_of(self.schema).to_header()
            self._headers[shard] = shared_header(episode) | {"keys": meanings, "fps": episode.fps}
        return self._headers[shard]

    @property
    def is_paired(self) -> bool:
        return self.pairs is not None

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


def selected_keys(option: str, given: Any, keys: Collection[Key]) -> list[Key]:
    """The keys and groups that an option names, each of which must exist."""
    patterns = [find_group(spelled(key), keys) for key in as_keys(given, keys)]
    for pattern in patterns:
        if not any(matches(key, [pattern]) for key in keys):
            present = ", ".join(key_names(keys).values())
            raise InputError(f"{option} names {key_name(pattern)!r}. The keys are: {present}.")
    return patterns


def own_name(name: str, taken: set[str]) -> str:
    """A column of ours gives way to a key of the same name."""
    while name in taken:
        name = f"_{name}"
    taken.add(name)
    return name


def overlap(first: Path, second: Path) -> bool:
    """Whether the two are the same place, or one is inside the other."""
    first, second = first.resolve(), second.resolve()
    return first.is_relative_to(second) or second.is_relative_to(first)
