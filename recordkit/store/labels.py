"""The labels of a shard's episodes: logs of lines, in which the latest value of a name counts."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array
from recordkit._base.journal import Entry, Follower, append_unshared
from recordkit._base.leases import locked
from recordkit.errors import FormatError, InputError
from recordkit.store import format as fmt
from recordkit.store.dropped import dropped_error
from recordkit.store.privacy import cleaned_labels

Label = str | bool | int | float
# None removes a label.
Changes = Mapping[str, Label | None]
MAX_LABEL_LENGTH = 65_536
_EPISODES_PER_LINE = 10_000


def checked_labels(labels: Mapping[str, Any]) -> dict[str, Label | None]:
    if not labels:
        raise InputError("There is no label to set. Give one as name=value.")
    checked = {}
    for name, label in labels.items():
        is_scalar = getattr(label, "shape", None) is not None and math.prod(label.shape) == 1
        checked[name] = value = label.item() if is_scalar else label
        if not (name and _is_label(value)) or len(name) + len(str(value)) > MAX_LABEL_LENGTH:
            raise InputError(
                f"The label {name[:80]!r} is {repr(label)[:80]}. A label has a name, and is text, "
                f"a finite number or a bool, of up to {MAX_LABEL_LENGTH:,} characters in all. "
                "None removes it."
            )
    return checked


def _is_label(value: object) -> bool:
    if isinstance(value, int | float):
        return abs(value) < 1e308
    return value is None or isinstance(value, str)


def label_entry(episodes: Sequence[int], labels: Changes) -> Entry:
    return {"episodes": episodes, "labels": cleaned_labels(labels)}


def labels_beside(shard: Path) -> Path:
    """The log that a shard's readers share."""
    return shard.with_suffix(f".{fmt.LABELS}")


def labels_locked(recording: Path) -> AbstractContextManager[None]:
    """A lock under which nobody else can label any episode of the recording."""
    return locked(recording / ".labels.lock")


def _parsed(entry: Any) -> tuple[list[int], Changes] | None:
    with suppress(TypeError, KeyError, AttributeError):
        episodes, labels = list(entry["episodes"]), entry["labels"]
        if all(type(row) is int for row in episodes) and all(map(_is_label, labels.values())):
            return episodes, labels
    return None


class _Log:
    """One file of labels. Each read goes on from where the last stopped."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # By name, and then by episode.
        self.values: dict[str, dict[int, Label | None]] = {}
        self.damaged_lines: list[int] = []
        self._lines = 0
        self._follower, self._lock = Follower(path), threading.Lock()

    def catch_up(self) -> None:
        if os.path.islink(self.path):
            raise FormatError(f"{self.path} is a link, and labels may not point elsewhere.")
        with self._lock:
            is_replaced, entries = self._follower.read_on()
            if is_replaced:
                self.values, self.damaged_lines, self._lines = {}, [], 0
            for parsed in map(_parsed, entries):
                self._lines += 1
                if parsed is None:
                    self.damaged_lines.append(self._lines)
                    continue
                episodes, labels = parsed
                for name, value in labels.items():
                    self.values.setdefault(name, {}).update(dict.fromkeys(episodes, value))


class Labels:
    """The labels of one shard's episodes.

    The shard's writer has a log inside the shard. Everyone else shares a log beside the shard,
    whose values take precedence.
    """

    # Until a reader knows that the shard is dropped, missing logs are an error, not "no labels".
    is_known_dropped = False

    def __init__(self, shard: Path) -> None:
        self._shard = shard
        self._logs = _Log(shard / fmt.LABELS), _Log(labels_beside(shard))

    def _current(self) -> tuple[_Log, _Log]:
        for log in self._logs:
            log.catch_up()
        if not (self.is_known_dropped or os.path.isdir(self._shard)):
            raise dropped_error(self._shard)
        return self._logs

    def _by_name(self) -> Iterator[tuple[str, dict[int, Label | None]]]:
        for log in self._current():
            yield from list(log.values.items())

    def names(self) -> list[str]:
        return list(dict(self._by_name()))

    def of(self, episode: int) -> dict[str, Label]:
        latest = {name: values[episode] for name, values in self._by_name() if episode in values}
        return {name: value for name, value in latest.items() if value is not None}

    def _by_episode(self, name: str) -> dict[int, Label | None]:
        writers, readers = self._current()
        return writers.values.get(name, {}) | readers.values.get(name, {})

    def column(self, name: str, episodes: Sequence[int]) -> Array:
        """The value of one label for each episode, or None."""
        return np.fromiter(map(self._by_episode(name).get, episodes), object, len(episodes))

    def values(self, name: str) -> list[Label | None]:
        """Every value that a label has."""
        return list(self._by_episode(name).values())

    def labelled(self) -> set[int]:
        """The episodes that have any label."""
        writers, readers = (log.values for log in self._current())
        columns = (writers.get(name, {}) | readers.get(name, {}) for name in writers | readers)
        return {row for column in columns for row, value in column.items() if value is not None}

    def damage(self) -> list[str]:
        return [
            f"{log.path} has no readable label on line {line}"
            for log in self._current()
            for line in log.damaged_lines[:1]
        ]

    def add(self, episodes: Sequence[int], labels: Changes) -> None:
        """Set labels, under a lock so that no drop or other machine's line can come between."""
        log, size = self._logs[1], _EPISODES_PER_LINE
        parts = (episodes[start : start + size] for start in range(0, len(episodes), size))
        with labels_locked(self._shard.parent):
            if not self._shard.is_dir():
                raise dropped_error(self._shard)
            log.catch_up()  # It refuses a link.
            append_unshared(log.path, *(label_entry(part, labels) for part in parts))
