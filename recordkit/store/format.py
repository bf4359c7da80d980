"""The episode format. docs/format.md is the specification."""

from __future__ import annotations

import functools
import json
import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
from zlib_ng.zlib_ng import crc32

from recordkit._base.dtypes import DTYPE_NAMES, Key, key_name, numpy_dtype, without_next

NAME = "recordkit.episodes"
VERSION = 3
SHARD_SUFFIX = ".shard"
HEADER, KEYS, COMMITS = "header.json", "keys.jsonl", "commits.log"
LABELS, WRITER_LOCK = "labels.jsonl", ".lock"

ENDINGS = ("open", "terminated", "truncated", "cut")
OPEN, TERMINATED, TRUNCATED, CUT = range(4)
REASON: Key = ("reason",)
# What is kept to make an episode again. A pose may have keys of its own below POSE.
_HIDDEN = "~replay"
START: Key = (_HIDDEN, "start")
POSE: Key = (_HIDDEN, "pose")
CHANGES: Key = (_HIDDEN, "changes")
# The suffix of the files, beside a recording's shards, that hold its MuJoCo models.
MODEL_SUFFIX = ".model"

MAX_JSON_BYTES = 16 << 20
MAX_COLUMNS = 10_000
# The forms of one key in one table that get a column each. All others share an "array" column.
MAX_FORMS = 4
MAX_DEPTH = 32
MAX_VALUE_BYTES = 1 << 30

_DTYPES = {
    "raw": DTYPE_NAMES,
    "zstd": DTYPE_NAMES,
    "video": {"uint8"},
    "json": {"object"},
    "array": {"object"},
}

TABLES: dict[str, np.dtype[Any]] = {
    "starts": np.dtype(
        [
            ("layout", "<u4"),
            ("env", "<u4"),
            ("number", "<i8"),
            ("time", "<f8"),
            ("global_step", "<i8"),
            ("env_step", "<i8"),
            ("row", "<i8"),
            ("stride", "<u4"),
            ("whole", "<u4"),
        ]
    ),
    "steps": np.dtype(
        [("layout", "<u4"), ("step", "<u4"), ("episode", "<i8"), ("total_reward", "<f8")]
    ),
    "ends": np.dtype(
        [
            ("layout", "<u4"),
            ("end", "<u4"),
            ("episode", "<i8"),
            ("stop", "<i8"),
            ("length", "<i8"),
            ("total_reward", "<f8"),
        ]
    ),
}


@dataclass(frozen=True)
class Column:
    """The values of one key in one table that share a form, which is a dtype and a shape.

    A column's files are named by its number, never by anything a user wrote.
    """

    column: int
    table: str
    key: Key
    dtype: str
    shape: tuple[int, ...]
    encoding: str
    from_row: int

    def __post_init__(self) -> None:
        numbers = (self.column, self.from_row, *self.shape)
        if not all(type(n) is int and 0 <= n < 2**62 for n in numbers):
            raise ValueError("a column's numbers must be whole and not negative")
        if not self.key or not all(isinstance(part, str) for part in self.key):
            raise ValueError("a key must be a list of strings")
        name = key_name(self.key)
        if self.table not in TABLES or self.dtype not in _DTYPES.get(self.encoding, ()):
            raise ValueError(f"{name!r} has an unknown table, dtype or encoding")
        if self.column >= MAX_COLUMNS:
            raise ValueError(f"there are more than {MAX_COLUMNS:,} keys")
        if max(len(self.key), len(self.shape)) > MAX_DEPTH:
            raise ValueError(f"{name!r} has more than {MAX_DEPTH} levels or axes")
        if math.prod(max(n, 1) for n in self.shape) * self.numpy_dtype.itemsize > MAX_VALUE_BYTES:
            raise ValueError(f"one value of {name!r} is over {MAX_VALUE_BYTES:,} bytes")

    @functools.cached_property
    def numpy_dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.dtype)

    @functools.cached_property
    def info(self) -> KeyInfo:
        return KeyInfo(self.shape, self.numpy_dtype, self.encoding)

    @functools.cached_property
    def value_bytes(self) -> int:
        return math.prod(self.shape) * self.numpy_dtype.itemsize

    @functools.cached_property
    def data_file(self) -> str:
        return f"{self.column}.bin"

    @property
    def index_file(self) -> str:
        return f"{self.column}.idx"


@dataclass(frozen=True)
class KeyInfo:
    """The shape and dtype of a key's value at one step, and how it is stored.

    ``encoding`` is ``"raw"``, ``"zstd"``, ``"video"``, ``"json"``, or ``"array"`` for a key that
    ``varies``.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    encoding: str

    @property
    def is_lossy(self) -> bool:
        """Whether it is stored as video, so that it reads back only nearly as it was."""
        return self.encoding == "video"

    @property
    def varies(self) -> bool:
        """Whether no one shape and dtype holds its values, so that each step has its own array."""
        return self.dtype.hasobject and self.encoding != "json"


def is_hidden(key: Key) -> bool:
    """Whether the key is stored like an episode's own, but is not listed among them."""
    return without_next(key)[:1] == (_HIDDEN,)


def original_name(shard: Path) -> str:
    """The shard's stem, or for a copy that of its original, which comes before the ``~``."""
    return shard.stem.partition("~")[0]


def copy_name(shard: Path) -> str:
    """A new name for a copy of some of a shard's episodes, which says what it replaces."""
    return f"{_copy_prefix(shard.name)}-{os.urandom(4).hex()}{SHARD_SUFFIX}"


def waiting_copies(names: Collection[str]) -> set[str]:
    """The copies among these shards that don't count yet, since what they replace is still there.

    So the one rename that takes a shard away also brings in all its copies.
    """
    copies = [name for name in names if "~" in name]
    present = set(map(_copy_prefix, names)) if copies else set()
    return {name for name in copies if name.rpartition("-")[0] in present}


def _copy_prefix(name: str) -> str:
    return f"{name.removesuffix(SHARD_SUFFIX).partition('~')[0]}~{crc32(os.fsencode(name)):08x}"


class Commit(TypedDict):
    """A line of the commit log. ``files`` has each file's size and checksum, by its name."""

    files: Mapping[str, Sequence[int]]
    closed: NotRequired[bool]


def json_line(entry: object) -> bytes:
    return json.dumps(entry, separators=(",", ":")).encode() + b"\n"


def commit_line(commit: Commit) -> bytes:
    body = json_line(commit)
    return b"%08x %s" % (crc32(body), body)


def parse_commit(line: bytes) -> Commit | None:
    """The commit on this line, or ``None`` if the line is torn or damaged."""
    if line[:9] != b"%08x " % crc32(line[9:]) or not line.endswith(b"\n"):
        return None
    try:
        commit: Commit = json.loads(line[9:])
        is_sound = all(
            type(size) is int and type(crc) is int and size >= 0
            for size, crc in commit["files"].values()
        )
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None
    return commit if is_sound else None
