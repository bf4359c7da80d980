"""Copies some episodes of a shard into a new one, each in one piece, with its id and labels."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from recordkit._base.dtypes import Array, Key
from recordkit._secrets import without_secrets
from recordkit.store.compression import Compression
from recordkit.store.files import Folder
from recordkit.store.format import START, Column, is_hidden
from recordkit.store.index import Places, StepIndex
from recordkit.store.pictures import relinked
from recordkit.store.privacy import Clean, cleaned_header, cleaned_start, for_sharing
from recordkit.store.shard import Shard
from recordkit.store.writer import Cells, ShardWriter

_COMMIT_BYTES = 16 << 20
# A shard's header lists the id of each copied episode, and a header's size is limited.
_EPISODES_PER_SHARD = 100_000


def copy_episodes(
    places: Places,
    folder: Path,
    keys: Collection[Key],
    compress: Compression | None,
    progress: Callable[[int], object],
    durable: bool = False,
    is_shared: bool = False,
) -> None:
    """Copy episodes into ``folder``. Source shards are not merged, so each keeps its provenance.

    No copy has a secret, and one that ``is_shared`` has no host name or absolute path either.
    """
    done, copied_ids = 0, defaultdict[str, list[Array]](list)
    for shard, _, rows in places.by_shard():
        clean = for_sharing(shard.header) if is_shared else without_secrets
        # Ids are unique, so an episode that comes a second time gets a new one.
        numbers, is_first = shard.id_numbers(rows), np.zeros(len(rows), bool)
        is_first[np.unique(numbers, return_index=True)[1]] = True
        is_first &= ~np.isin(numbers, np.concatenate([numbers[:0], *copied_ids[shard.id_stem]]))
        copied_ids[shard.id_stem].append(numbers)
        for keeps_ids, chosen in ((True, rows[is_first]), (False, rows[~is_first])):
            for start in range(0, len(chosen), _EPISODES_PER_SHARD):
                part = chosen[start : start + _EPISODES_PER_SHARD]
                writer = _new_writer(shard, folder, compress, part, keeps_ids, durable, clean)
                for count in _Copier(shard, writer, keys, clean).copy(part):
                    progress(done + count)
                done += len(part)


def _new_writer(
    shard: Shard,
    folder: Path,
    compress: Compression | None,
    episodes: Array,
    keeps_ids: bool,
    durable: bool,
    clean: Clean,
) -> ShardWriter:
    """A writer for the copy. Video stays video. Zstd stays too, unless ``compress`` lists keys."""

    def keys_in(encoding: str) -> tuple[Key, ...]:
        return tuple(column.key for column in shard.all_columns if column.encoding == encoding)

    compress = compress or Compression(pictures=True)
    zstd_keys = keys_in("zstd") if compress.pictures else ()
    compress = replace(compress, video=compress.video + keys_in("video"))
    header = {key: value for key, value in shard.header.items() if key not in ("format", "version")}
    if keeps_ids:
        header["ids"] = {"stem": shard.id_stem, "numbers": shard.id_numbers(episodes).tolist()}
    writer = ShardWriter(
        Folder(folder),
        cleaned_header(header, clean),
        lambda key: compress.names(key) or key in zstd_keys or ("next", *key) in zstd_keys,
        durable=durable,
        video=compress,
    )
    writer.describe_groups(shard.groups)
    return writer


class _Copier:
    """Moves rows from one shard's tables to another's, in blocks of bounded size."""

    def __init__(
        self, shard: Shard, writer: ShardWriter, keys: Collection[Key], clean: Clean
    ) -> None:
        self._shard, self._writer, self._keys, self._clean = shard, writer, keys, clean
        row_bytes = sum(map(shard.largest_value, shard.all_columns))
        # For each column of video, the new row of its latest frame.
        self._latest_rows: dict[Column, int] = {}
        self._block_rows = max(_COMMIT_BYTES // (row_bytes + 64), 1)

    def copy(self, episodes: Array) -> Iterator[int]:
        """Copy and commit the episodes, and meanwhile yield how many are done."""
        shard, index = self._shard, StepIndex(Places.within(self._shard, episodes))
        self._append("starts", episodes, row=index.edges[:-1], stride=np.ones_like(episodes))
        for positions in index.slices(self._block_rows):
            owners, [(steps, _)] = index.locate(positions)
            yield int(owners[0])
            self._append("steps", steps.rows, episode=owners)
        ended = (shard.end_rows[episodes] >= 0).nonzero()[0]
        self._append(
            "ends", shard.end_rows[episodes[ended]], episode=ended, stop=index.edges[ended + 1]
        )
        for name in shard.labels.names():
            for number, value in enumerate(shard.labels.column(name, episodes.tolist())):
                if value is not None:
                    self._writer.label([number], {name: self._clean(value)})
        self._writer.commit(closed=True)

    def _append(self, table: str, rows: Array, **fields: Array) -> None:
        shard = self._shard
        columns = [
            column
            for column in shard.all_columns
            if column.table == table
            and (table == "ends" or column.key in self._keys or is_hidden(column.key))
        ]
        for start in range(0, len(rows), self._block_rows):
            block = slice(start, start + self._block_rows)
            records = shard.table(table)[rows[block]]
            for name, value in fields.items():
                records[name] = value[block]
            cells = [self._cells(column, rows[block]) for column in columns]
            self._writer.append_cells(table, records, cells)
            self._writer.spill()
            if self._writer.pending_bytes > _COMMIT_BYTES:  # Each commit lists every file.
                self._writer.commit()

    def _cells(self, column: Column, rows: Array) -> Cells:
        present = self._shard.present(column, rows)
        mask = None if present.all() else present
        if column.encoding == "video":
            blank = np.broadcast_to(np.uint8(0), (len(rows), *column.shape))
            return Cells(column.key, blank, mask, "video", self._packets(column, rows, present))
        values = self._shard.read(column, rows[present])
        if column.encoding == "json":
            is_start = column.key == START
            entries = (cleaned_start(value, self._clean) if is_start else value for value in values)
            values = np.array([json.dumps(entry).encode() for entry in entries], object)
        if mask is not None:
            stored, values = values, np.zeros((len(rows), *column.shape), column.numpy_dtype)
            values[present] = stored
        return Cells(column.key, values, mask, column.encoding)

    def _packets(self, column: Column, rows: Array, present: Array) -> list[bytes]:
        """The stored packets, linked to their new rows. Encoding again would lose quality."""
        packets = []
        blobs = self._shard.read_packed(column, rows[present])
        new_rows = present.nonzero()[0] + self._writer.rows[column.table]
        for blob, row in zip(blobs, new_rows.tolist(), strict=True):
            packets.append(relinked(blob, row - self._latest_rows.get(column, row)))
            self._latest_rows[column] = row
        return packets
