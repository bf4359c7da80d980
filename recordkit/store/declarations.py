"""Parses what a shard declares, and finds the commit that a reader can trust."""

from __future__ import annotations

import functools
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from recordkit._base.dtypes import Array, Key
from recordkit.errors import FormatError
from recordkit.store import format as fmt

_FILE_NAME = re.compile(r"header\.json|keys\.jsonl|(starts|steps|ends)\.bin|[0-9]{1,5}\.(bin|idx)")
_TAIL_BYTES = 1 << 14


def read_part(path: str, size: int, offset: int = 0) -> bytes:
    """Up to ``size`` bytes. Not through ``open``, which costs more than a small read does."""
    file = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        if offset:
            os.lseek(file, offset, os.SEEK_SET)
        return os.read(file, size)
    finally:
        os.close(file)


def last_commit(shard: Path) -> tuple[fmt.Commit, list[str]]:
    """The newest valid commit whose data is all there, and what ruled out any newer one."""
    problems: dict[str, str] = {}
    sizes: dict[str, int] = {}
    folder = os.fspath(shard)
    for commit in _newest_first(f"{folder}/{fmt.COMMITS}"):
        is_complete = True
        for name, (size, _) in commit["files"].items():
            if not _FILE_NAME.fullmatch(name):
                raise FormatError(f"{shard} names the file {name!r}, which no shard can have.")
            if name not in sizes:
                sizes[name] = _size(f"{folder}/{name}")
            if sizes[name] < size:
                is_complete = False
                problems.setdefault(
                    name, f"{shard / name} has {sizes[name]:,} bytes, but {size:,} were committed"
                )
        if is_complete:
            return commit, list(problems.values())
    return {"files": {}, "closed": False}, list(problems.values())


def _size(path: str) -> int:
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return 0
    if stat.S_ISLNK(status.st_mode):
        raise FormatError(f"{path} is a link, and a shard may not point outside itself.")
    return status.st_size if stat.S_ISREG(status.st_mode) else 0


def _newest_first(log: str) -> Iterator[fmt.Commit]:
    """The log's valid commits, which are read from its end backwards in growing blocks."""
    end, size, line_end = _size(log), _TAIL_BYTES, b""
    while end:
        start = max(end - size, 0)
        lines = (read_part(log, end - start, start) + line_end).split(b"\n")[:-1]
        # The first line may begin in the block before, so it is kept for that.
        line_end = lines.pop(0)[: fmt.MAX_JSON_BYTES] + b"\n" if start and lines else b""
        bounded = (line for line in reversed(lines) if len(line) < fmt.MAX_JSON_BYTES)
        yield from filter(None, (fmt.parse_commit(line + b"\n") for line in bounded))
        end, size = start, min(4 * size, fmt.MAX_JSON_BYTES)


def checked_ids(ids: Mapping[str, Any], count: int) -> tuple[str, Array]:
    stem, numbers = ids["stem"], np.array(ids["numbers"])
    is_listed = numbers.ndim == 1 and numbers.dtype.kind == "i" and len(numbers) >= count
    # Exports name files after ids.
    if not (is_listed and isinstance(stem, str) and not set(stem) & set("/\\\0")):
        raise ValueError("its ids don't name its episodes")
    return stem, numbers


class Declarations(NamedTuple):
    """What a shard's ``keys.jsonl`` declares. A layout is the set of columns that a row has.

    For each table and key, ``forms`` has a column for each dtype and shape that the key has had,
    and ``columns`` has the first of those.
    """

    columns: Mapping[tuple[str, Key], fmt.Column]
    forms: Mapping[tuple[str, Key], Sequence[fmt.Column]]
    groups: Mapping[Key, dict[str, Any]]
    layouts: Sequence[frozenset[int]]

    @classmethod
    def of(
        cls,
        columns: Iterable[fmt.Column],
        groups: Mapping[Key, dict[str, Any]],
        layouts: Sequence[frozenset[int]],
    ) -> Declarations:
        forms: dict[tuple[str, Key], list[fmt.Column]] = {}
        for column in columns:
            forms.setdefault((column.table, column.key), []).append(column)
        return cls({place: forms[place][0] for place in forms}, forms, groups, layouts)


@functools.lru_cache(maxsize=32)
def declarations(text: bytes) -> Declarations:
    """Parse a ``keys.jsonl``. The result is cached, as a recording's shards mostly share one."""
    columns, groups, layouts = [], {}, []
    for entry in map(json.loads, text.splitlines()):
        if "layout" in entry:
            layouts.append(frozenset(entry["columns"]))
        elif "group" in entry:
            groups[tuple(entry["group"])] = entry
        else:
            entry.update(key=tuple(entry["key"]), shape=tuple(entry["shape"]))
            columns.append(fmt.Column(**entry))
    return Declarations.of(columns, groups, layouts)
