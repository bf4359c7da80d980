"""Catches up with a recording's folder, where shards grow, appear and are dropped."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.errors import FormatError
from recordkit.reading.folders import copies_of, shard_names
from recordkit.store import mapping
from recordkit.store.dropped import DroppedError, dropped_error, repeated_after_drops
from recordkit.store.index import Places
from recordkit.store.joining import JoinedShard, Piece, joined, unjoined
from recordkit.store.shard import Shard


class Refresh:
    """One pass over a recording's shards, which reopens those that have changed.

    ``problems`` lists the damage that it has worked around. Without ``catches_up`` it only looks
    for episodes that have moved, and sees no new steps.
    """

    def __init__(self, skips_damaged: bool, catches_up: bool = True) -> None:
        self.problems: list[str] = []
        self._skips_damaged, self._catches_up = skips_damaged, catches_up

    @repeated_after_drops
    def of_recording(self, places: Places, path: Path) -> Places:
        """The places with new episodes at the end. One that spans shards is listed once."""
        pieces = unjoined(places)
        refreshed = self._of_pieces(pieces, path)
        return places if refreshed is pieces else joined(refreshed)

    def _of_pieces(self, places: Places, path: Path) -> Places:
        names = shard_names(path)
        present, known = set(names), {shard.path.name for shard in places.shards}
        shards = [
            self._reopened(old) if old.path.name in present else None for old in places.shards
        ]
        old_counts = [shard.count["starts"] for shard in places.shards]
        shards += [self._open(path / name) for name in names if name not in known]
        old_counts += [0] * (len(shards) - len(old_counts))
        numbers, rows = [places.shard], [places.row]
        for index, (shard, count) in enumerate(zip(shards, old_counts, strict=True)):
            if shard is not None and shard.count["starts"] > count:
                rows.append(np.arange(count, shard.count["starts"]))
                numbers.append(np.full(len(rows[-1]), index))
        if len(rows) == 1 and shards == list(places.shards):
            return places
        return _without_gone(shards, np.concatenate(numbers), np.concatenate(rows))

    def of_selection(self, places: Places) -> Places:
        """The same episodes where they are now, without those that have been dropped."""
        return _without_gone(*self.relocated(places))

    @repeated_after_drops
    def relocated(self, places: Places) -> tuple[list[Shard | None], Array, Array]:
        """The fields of ``places``, with None for each dropped shard and its copies appended."""
        shards = list(map(self._current, places.shards))
        numbers, rows = places.shard.copy(), places.row.copy()
        for index, old in enumerate(places.shards):
            is_dropped = shards[index] is None and not isinstance(old, JoinedShard)
            copies = [*map(self._open, copies_of(old.path))] if is_dropped else []
            for copy in filter(None, copies):
                at = (numbers == index).nonzero()[0]
                ids = old.id_numbers(rows[at])
                copied_ids = copy.id_numbers(np.arange(copy.count["starts"]))
                is_copied, order = np.isin(ids, copied_ids), copied_ids.argsort()
                numbers[at[is_copied]] = len(shards)
                rows[at[is_copied]] = order[copied_ids[order].searchsorted(ids[is_copied])]
                shards.append(copy)
        return shards, numbers, rows

    def _current(self, old: Shard) -> Shard | None:
        """Return the shard as it is now, or None if it has been dropped."""
        if not isinstance(old, JoinedShard):
            return self._reopened(old) if old.exists() else None
        shards, rows = zip(*old.pieces, strict=True)
        now = self.of_selection(Places(shards, np.arange(len(rows)), np.array(rows)))
        pieces = list(map(Piece, (now.shards[number] for number in now.shard), now.row.tolist()))
        # Without catching up, the episode must keep all the steps that it had.
        if not pieces or (len(pieces) < len(rows) and not self._catches_up):
            return None
        return old if pieces == old.pieces else JoinedShard(pieces)

    def _reopened(self, old: Shard) -> Shard | None:
        if old.is_closed or not self._catches_up or old.is_as_it_was():
            self._report_losses(old)
            return old
        new = self._open(old.path)
        return new if new is not None and new.count["starts"] >= old.count["starts"] else old

    def _open(self, folder: Path) -> Shard | None:
        try:
            shard = Shard(folder)
            shard.outcomes  # noqa: B018 - read now, so that damage shows now
        except FormatError as error:
            if isinstance(error, DroppedError) or not self._skips_damaged:
                raise
            self.problems.append(str(error))
            return None
        self._report_losses(shard)
        return shard

    def _report_losses(self, shard: Shard) -> None:
        for problem in shard.problems:
            self.problems.append(f"{problem}, so the steps from there on are lost.")


def _without_gone(shards: list[Shard | None], numbers: Array, rows: Array) -> Places:
    is_there = np.array([shard is not None for shard in shards], bool)
    if not is_there.all():
        mapping.shared.cache_clear()  # A file that is mapped keeps its room on the disk.
    is_kept = is_there[numbers]
    renumbered = (is_there.cumsum() - 1)[numbers[is_kept]]
    return Places(list(filter(None, shards)), renumbered, rows[is_kept])


def followed_if_spared(places: Places) -> Places:
    """Where the episodes are now. One that was dropped keeps its old place.

    When a shard is dropped, the episodes that are spared move to a copy of it.
    """
    if all(shard.exists() for shard in places.shards):
        return places
    shards, numbers, rows = Refresh(skips_damaged=True, catches_up=False).relocated(places)
    current = [new or old for new, old in zip(shards, places.shards, strict=False)]
    return Places([*current, *filter(None, shards[len(current) :])], numbers, rows)


def followed(places: Places) -> Places:
    """Where the episodes are now, if any have moved to a shard's copy. Raise if any is gone."""
    gone = [shard for shard, _, _ in places.by_shard() if not shard.exists()]
    if not gone:
        return places
    current = Refresh(skips_damaged=False, catches_up=False).of_selection(places)
    if len(current) < len(places):
        raise dropped_error(gone[0].path)
    return current
