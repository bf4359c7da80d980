"""Copies episodes into a new recording, each in one piece."""

from __future__ import annotations

import itertools
import json
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._util.dtypes import Array, Key, matches
from recordkit.reading.stored import Episode
from recordkit.store.shard import Rows, Shard, as_index, as_range
from recordkit.store.writer import Folder, ShardWriter

_COMMIT_BYTES = 16 << 20


def compact(
    episodes: Iterable[Episode], folder: Path, keys: Collection[Key], compress: Sequence[Key] | None
) -> None:
    """Each source shard gives one new shard, so that every episode keeps its provenance."""
    writers: dict[Path, ShardWriter] = {}
    for episode in episodes:
        shard = episode._shard
        if shard.path not in writers:
            writers[shard.path] = _writer(shard, folder, compress)
        writer, start = writers[shard.path], range(episode._index, episode._index + 1)
        number = writer.rows["starts"]
        _copy(shard, writer, "starts", start, keys, row=writer.rows["steps"], stride=1)
        for piece in episode._pieces():
            _copy(shard, writer, "steps", episode._rows[piece], keys, episode=number)
            if sum(each.pending_bytes for each in writers.values()) > _COMMIT_BYTES:
                for each in writers.values():
                    each.commit()
        if (end := int(shard.end_rows[episode._index])) >= 0:
            _copy(
                shard,
                writer,
                "ends",
                range(end, end + 1),
                None,
                episode=number,
                stop=writer.rows["steps"],
            )
    for writer in writers.values():
        writer.commit(closed=True)


def _writer(shard: Shard, folder: Path, compress: Sequence[Key] | None) -> ShardWriter:
    if compress is None:
        compress = [key for (_, key), column in shard.columns.items() if column.encoding == "zstd"]
    header = {
        name: value for name, value in shard.header.items() if name not in ("format", "version")
    }
    writer = ShardWriter(
        Folder(folder),
        header,
        lambda key: matches(("next", *key), compress) or matches(key, compress),
    )
    writer.describe_groups(shard.groups)
    return writer


def _copy(
    shard: Shard,
    writer: ShardWriter,
    table: str,
    rows: Rows,
    keys: Collection[Key] | None,
    **fields: int,
) -> None:
    records = shard.table(table)[as_index(rows)].copy()
    for name, value in fields.items():
        records[name] = value
    edges = [0, *(np.diff(records["layout"]).nonzero()[0] + 1).tolist(), len(records)]
    for start, stop in itertools.pairwise(edges):
        part = as_range(np.asarray(rows[start:stop]))
        values = {
            key: _encoded(shard.read(column, part))
            for (name, key), column in shard.columns.items()
            if name == table
            and (keys is None or key in keys)
            and shard.present(column, part[:1])[0]
        }
        writer.append(table, records[start:stop], values)


def _encoded(values: Array) -> Any:
    if values.dtype != object:
        return values
    return np.array([json.dumps(each).encode() for each in values], object)
