"""A recording: the episodes of all the shards in a folder."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar, overload

import numpy as np

from recordkit._util.dtypes import Array, Key, as_key, key_name, ranked
from recordkit.errors import FormatError, InputError, one_of, require, warn, whole_number
from recordkit.reading.stored import Episode
from recordkit.store import format as fmt
from recordkit.store.shard import Shard

E = TypeVar("E", bound=Episode)
_STARTS = {"env": "env", "number": "number", "start_time": "time", "global_step": "global_step"}
FIELDS = ("length", "total_reward", "end", *_STARTS, "worker")


def shard_folders(path: Path) -> list[Path]:
    """The shards of a recording, oldest first, or an error that says what ``path`` is instead."""
    if not path.exists():
        raise FileNotFoundError(f"There is no recording at {path}: the folder does not exist.")
    if not path.is_dir():
        raise FormatError(f"{path} is a file, but a recording is a folder.")
    entries = [entry for entry in sorted(path.iterdir()) if not entry.name.startswith(".")]
    shards = [entry for entry in entries if entry.suffix == fmt.SHARD_SUFFIX and entry.is_dir()]
    if entries and not shards:
        inside = ", ".join(map(str, find_recordings(path)[:5]))
        hint = f" There are recordings inside it: {inside}" if inside else ""
        raise FormatError(
            f"{path} is not a recording: it has no *{fmt.SHARD_SUFFIX} folders.{hint}"
        )
    return shards


def find_recordings(root: Path) -> list[Path]:
    """Every recording at or below ``root``."""
    found = []
    for folder, names, _ in os.walk(root):
        if any(name.endswith(fmt.SHARD_SUFFIX) for name in names):
            found.append(Path(folder))
        names[:] = [n for n in names if not n.endswith(fmt.SHARD_SUFFIX) and not n.startswith(".")]
    return sorted(found)


class Summary(dict[str, Array]):
    """One array per field, with an entry for each episode."""

    def to_pandas(self) -> Any:
        return require("pandas", "plots").DataFrame(dict(self))


class Recording(Sequence[E]):
    """A sequence of episodes. Slicing, filtering and sorting give another ``Recording``.

    It shows what was committed when it was opened or last refreshed. ``problems`` names any damage
    that was worked around.
    """

    def __init__(self, path: Path, episode_type: type[E], *, skip_damaged: bool = False) -> None:
        self.path = path
        self.problems: list[str] = []
        self._skips_damaged = skip_damaged
        self._episode_type = episode_type
        self._is_selection = False
        self._shards: list[Shard] = []
        # For each episode, its shard and its row there.
        self._where = np.zeros((2, 0), np.int64)
        self.refresh()

    def refresh(self) -> Self:
        """Catch up with the writers. New episodes go to the end; a selection gains none."""
        shards, problems, added = list(self._shards), [], [self._where]
        known = {shard.path: index for index, shard in enumerate(shards)}
        for folder in list(known) if self._is_selection else shard_folders(self.path):
            index = known.get(folder, len(shards))
            old = shards[index] if folder in known else None
            try:
                shard = old if old is not None and old.is_closed else Shard(folder)
                shard.outcomes  # noqa: B018 - read now, so that damage shows now
            except FormatError as error:
                if not self._skips_damaged:
                    raise
                problems.append(str(error))
                continue
            problems += [
                f"{problem}, so the steps from there on are lost." for problem in shard.problems
            ]
            seen = old.count["starts"] if old else 0
            if shard.count["starts"] >= seen:
                shards[index : index + 1] = [shard]
            if not self._is_selection:
                rows = np.arange(seen, shard.count["starts"])
                added.append(np.stack([np.full(len(rows), index), rows]))
        for problem in problems:
            if problem not in self.problems:
                warn(problem)
        self._shards, self._where, self.problems = shards, np.concatenate(added, 1), problems
        return self

    def __len__(self) -> int:
        return int(self._where.shape[1])

    @overload
    def __getitem__(self, index: int | str) -> E: ...

    @overload
    def __getitem__(self, index: slice | Sequence[int] | Array) -> Self: ...

    def __getitem__(self, index: Any) -> E | Self:
        """An episode by position or id, or a selection by slice, positions or mask."""
        if isinstance(index, str):
            index = self._position(index)
        if isinstance(index, int | np.integer):
            if not -len(self) <= index < len(self):
                raise IndexError(f"Episode {index} is out of range: there are {len(self)}.")
            shard, row = self._where[:, index].tolist()
            return self._episode_type(self._shards[shard], row)
        selection = copy.copy(self)
        selection._where, selection._is_selection = self._where[:, index], True
        return selection

    def _position(self, identifier: str) -> int:
        stem, _, row = identifier.rpartition("-")
        for index, shard in enumerate(self._shards):
            if shard.path.stem == stem and row.isdecimal() and len(row) < 19:
                for position in (
                    (self._where[0] == index) & (self._where[1] == int(row))
                ).nonzero()[0]:
                    return int(position)
        raise KeyError(f"There is no episode with the id {identifier!r}.")

    def __iter__(self) -> Iterator[E]:
        return (self[index] for index in range(len(self)))

    def _field(self, name: str) -> Array:
        one_of("The field", name, FIELDS)
        if name == "worker":
            workers = [str(shard.header.get("worker", "")) for shard in self._shards]
            return np.asarray(np.array(workers, object)[self._where[0]])
        parts = [
            shard.table("starts")[_STARTS[name]] if name in _STARTS else shard.outcomes[name]
            for shard in self._shards
        ]
        offsets = np.cumsum([0, *map(len, parts)])
        joined = np.concatenate(parts) if parts else np.zeros(0, np.int64)
        values: Array = joined[offsets[self._where[0]] + self._where[1]]
        if name == "end":
            return np.array(fmt.ENDINGS, object)[values]
        return values.astype(np.int64) if name == "env" else values

    def summary(self) -> Summary:
        """A table of all episodes, read from the index alone."""
        return Summary({name: self._field(name) for name in FIELDS})

    def filter(self, test: Callable[[E], Any] | None = None, /, **equal: Any) -> Self:
        """The episodes that pass ``test`` and whose fields equal the keywords, as ``env=3``."""
        mask = np.ones(len(self), bool)
        for name, value in equal.items():
            if name == "end":
                one_of("end", value, fmt.ENDINGS)
            mask &= self._field(name) == value
        chosen = self[mask]
        return chosen if test is None else chosen[np.array([bool(test(e)) for e in chosen], bool)]

    def sort(self, by: str | Callable[[E], Any] = "total_reward", *, reverse: bool = False) -> Self:
        """A sorted selection. NaN counts as lower than any number."""
        values = self._ranks(by)
        if reverse:  # Reversed twice, so that ties stay in their order.
            return self[len(self) - 1 - np.argsort(values[::-1], kind="stable")[::-1]]
        return self[np.argsort(values, kind="stable")]

    def _ranks(self, by: str | Callable[[E], Any]) -> Array:
        values = np.array([by(episode) for episode in self]) if callable(by) else self._field(by)
        return ranked(values)

    @overload
    def best(self) -> E: ...

    @overload
    def best(self, k: int) -> Self: ...

    def best(self, k: int | None = None) -> E | Self:
        """The episode with the highest return, or the ``k`` highest in order."""
        return self._lowest(-self._ranks("total_reward"), k)

    @overload
    def worst(self) -> E: ...

    @overload
    def worst(self, k: int) -> Self: ...

    def worst(self, k: int | None = None) -> E | Self:
        """The episode with the lowest return, or the ``k`` lowest in order."""
        return self._lowest(self._ranks("total_reward"), k)

    def _lowest(self, values: Array, k: int | None) -> E | Self:
        if k is None:
            if not len(values):
                raise InputError(f"There are no episodes to choose from in {self.path}.")
            return self[int(values.argmin())]
        near = np.arange(len(values))
        if whole_number("k", k) < len(values):
            near = (values <= np.partition(values, k - 1)[k - 1]).nonzero()[0]
        return self[near[np.argsort(values[near], kind="stable")][:k]]

    def to_replay_buffer(
        self,
        buffer: Any = None,
        *,
        keys: Sequence[Any] | None = None,
        trajectory_key: Any = ("collector", "traj_ids"),
    ) -> Any:
        """Add every stored step to a TorchRL ``ReplayBuffer``, by default a new one on disk.

        Each episode gets its own number under ``trajectory_key``, for ``SliceSampler``. A buffer's
        rows all have the same keys, so by default those that some steps lack are left out, with a
        warning. A missing terminal observation is marked as in ``Episode.tensordict``.
        """
        from recordkit.reading.tensordicts import fill_buffer

        if not len(self):
            raise InputError(f"There are no episodes to put in a replay buffer in {self.path}.")
        seen: dict[Key, None] = {}
        steps, common = 0, None
        for episode in self:
            steps += len(episode._rows)
            seen |= dict.fromkeys(episode._keys)
            whole = {key for key in episode._keys if episode._is_whole(key)}
            common = whole if common is None else common & whole
        wanted = list(seen) if keys is None else [as_key(key) for key in keys]
        if partial := ", ".join(key_name(key) for key in wanted if key not in (common or ())):
            if keys is not None:
                raise InputError(f"Not every step has {partial}. Leave it out of keys.")
            warn(f"Left out of the replay buffer, because some steps lack them: {partial}.")
        if buffer is None:
            from torchrl.data import LazyMemmapStorage, ReplayBuffer

            buffer = ReplayBuffer(storage=LazyMemmapStorage(steps))
        elif steps > buffer.storage.max_size:
            warn(f"The buffer holds {buffer.storage.max_size:,} of the {steps:,} steps: the last.")
        fill_buffer(self, buffer, [key for key in wanted if key in (common or ())], trajectory_key)
        return buffer

    def __repr__(self) -> str:
        return f"Recording({str(self.path)!r}, episodes={len(self)})"
