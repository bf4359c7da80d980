"""The labels of a shard's episodes: logs of lines, in which the latest value of a name counts."""

from __future__ import annotations

import json
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.leases import locked
from recordkit._base.names import naming
from recordkit.errors import FormatError, InputError
from recordkit.store import format as fmt
from recordkit.store.privacy import cleaned_labels

Label = str | bool | int | float
# None removes a label.
Changes = Mapping[str, Label | None]
MAX_LABEL_LENGTH = 65_536
_EPISODES_PER_LINE = 10_000


def dropped_error(shard: Path) -> FormatError:
    return FormatError(
        f"{shard} has been dropped or deleted since it was opened. refresh() gives the episodes "
        "that are left."
    )


def checked_labels(labels: Mapping[str, Any]) -> dict[str, Label | None]:
    if not labels:
        raise InputError("There is no label to set. Give one as name=value.")
    checked = {}
    for name, given in labels.items():
        is_scalar = getattr(given, "shape", None) is not None and math.prod(given.shape) == 1
        checked[name] = value = given.item() if is_scalar else given
        if not (name and _is_label(value)) or len(name) + len(str(value)) > MAX_LABEL_LENGTH:
            raise InputError(
                f"The label {name[:80]!r} is {repr(given)[:80]}. A label has a name, and is text, "
                f"a finite number or a bool, of up to {MAX_LABEL_LENGTH:,} characters in all. "
                "None removes it."
            )
    return checked


def _is_label(value: Any) -> bool:
    if isinstance(value, int | float):
        return abs(value) < 1e308
    return value is None or isinstance(value, str)


def label_line(episodes: Sequence[int], labels: Changes) -> bytes:
    return fmt.json_line({"episodes": episodes, "labels": cleaned_labels(labels)})


def _parsed(line: bytes) -> tuple[list[int], Changes] | None:
    with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
        entry = json.loads(line)
        episodes, labels = list(entry["episodes"]), entry["labels"]
        if all(type(each) is int for each in episodes) and all(map(_is_label, labels.values())):
            return episodes, labels
    return None


class _Log:
    """One file of labels. Each read goes on from where the last stopped."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._reading = threading.Lock()
        self._start_over(None)

    def _start_over(self, inode: int | None) -> None:
        # By name, and then by episode.
        self.values: dict[str, dict[int, Label | None]] = {}
        self.damaged_lines: list[int] = []
        self._inode, self._offset, self._lines = inode, 0, 0

    def catch_up(self) -> _Log:
        with self._reading:
            return self._read_on()

    def _read_on(self) -> _Log:
        if self.path.is_symlink():
            raise FormatError(f"{self.path} is a link, and labels may not point elsewhere.")
        try:
            status = self.path.stat()
        except FileNotFoundError:
            self._start_over(None)
            return self
        if status.st_ino != self._inode or status.st_size < self._offset:
            self._start_over(status.st_ino)
        if status.st_size > self._offset:
            with self.path.open("rb") as file:
                file.seek(self._offset)
                for line in file:
                    if not line.endswith(b"\n"):
                        break  # Its writer may add the rest, which must not be read as a line.
                    self._take(line)
        return self

    def _take(self, line: bytes) -> None:
        self._offset, self._lines = self._offset + len(line), self._lines + 1
        if (parsed := _parsed(line)) is None:
            self.damaged_lines.append(self._lines)
            return
        for name, value in parsed[1].items():
            self.values.setdefault(name, {}).update(dict.fromkeys(parsed[0], value))


class Labels:
    """The labels of one shard's episodes.

    The shard's writer has a log inside the shard. Everyone else shares one beside it, which wins.
    """

    def __init__(self, shard: Path) -> None:
        self._shard = shard
        self._logs = _Log(shard / fmt.LABELS), _Log(shard.with_suffix(f".{fmt.LABELS}"))

    def _by_name(self) -> Iterator[tuple[str, dict[int, Label | None]]]:
        for log in self._logs:
            yield from list(log.catch_up().values.items())

    def names(self) -> list[str]:
        return list(dict(self._by_name()))

    def of(self, episode: int) -> dict[str, Label]:
        found = {name: values[episode] for name, values in self._by_name() if episode in values}
        return {name: value for name, value in found.items() if value is not None}

    def column(self, name: str, episodes: Sequence[int]) -> np.ndarray[Any, Any]:
        """One label of each episode, or None."""
        own, others = (log.catch_up().values.get(name, {}) for log in self._logs)
        return np.fromiter(map((own | others).get, episodes), object, len(episodes))

    def values(self, name: str) -> list[Label | None]:
        """Every value that a label has."""
        own, others = (log.catch_up().values.get(name, {}) for log in self._logs)
        return list((own | others).values())

    def labelled(self) -> set[int]:
        """The episodes that have any label."""
        own, others = (log.catch_up().values for log in self._logs)
        columns = (own.get(name, {}) | others.get(name, {}) for name in own.keys() | others.keys())
        return {index for each in columns for index, value in each.items() if value is not None}

    def held(self) -> AbstractContextManager[None]:
        """Meanwhile, no reader can label any episode of the recording."""
        return locked(self._shard.with_name(".labels.lock"))

    def damage(self) -> list[str]:
        return [
            f"{log.path} has no readable label on line {line}"
            for log in self._logs
            for line in log.catch_up().damaged_lines[:1]
        ]

    def add(self, episodes: Sequence[int], labels: Changes) -> None:
        """Under a lock, since appending is not atomic on a network's file system."""
        log, size = self._logs[1], _EPISODES_PER_LINE
        with self.held(), naming(log.path):
            if not self._shard.is_dir():
                raise dropped_error(self._shard)
            whole_lines = log.catch_up()._offset
            with log.path.open("ab") as file:
                file.truncate(whole_lines)  # A killed process may have left part of a line.
                for start in range(0, len(episodes), size):
                    file.write(label_line(episodes[start : start + size], labels))
