"""Plans what ``recordkit prune`` deletes, and then deletes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.reading import query
from recordkit.runs import stock
from recordkit.runs.dropping import deleting_from, drop_clip, drop_episodes
from recordkit.runs.stock import Item, clips_showing, spared_episodes
from recordkit.store.dropped import repeated_after_drops
from recordkit.store.format import HEADER, KEYS
from recordkit.store.index import Places
from recordkit.store.joining import JoinedShard, split_episodes
from recordkit.store.shard import Shard


@dataclass(frozen=True)
class Rule:
    """What ``prune`` may delete: whatever is older than the time ``before`` and matches ``where``.

    With ``max_bytes``, only the oldest of those go, until the rest fits. With ``spares``, whatever
    has a label or was saved by a flight recorder stays.
    """

    max_bytes: int | None = None
    before: float | None = None
    where: str = ""
    spares: bool = True


@dataclass
class Plan:
    """What a rule would delete from one run.

    ``shards`` has a mask of the episodes that go from each. ``nbytes`` is an estimate.
    """

    home: Path
    rule: Rule
    total_bytes: int = 0
    nbytes: int = 0
    episodes: int = 0
    shards: list[tuple[Item, Shard, Array]] = field(default_factory=list)
    clips: list[Item] = field(default_factory=list)
    # The episodes that the rule would take, but that are spared, or in a shard being written.
    spared: int = 0
    in_use: int = 0


@repeated_after_drops
def plan(home: Path, rule: Rule, only: Path | None = None, known: Sequence[Shard] = ()) -> Plan:
    """Work out what a rule would delete from a run, or from ``only`` one of its recordings.

    The rule's query may also use any name that the shards ``known`` have.
    """
    items, known = stock.take_stock(home), [shard for shard in known if shard.exists()]
    shards = {
        item.path: shard
        for item in items
        if item.is_shard and (shard := stock.open_shard(item.path))
    }
    chosen = {
        path: _matching(shard, rule, [*shards.values(), *known]) & (only in (None, path.parent))
        for path, shard in shards.items()
    }
    # A rule is about whole episodes, and one in several shards counts where it begins.
    begins_here = {path: np.ones(len(mask), bool) for path, mask in chosen.items()}
    for pieces in split_episodes(list(shards.values())):
        [matches] = _matching(JoinedShard(pieces), rule, [*shards.values(), *known])
        for shard, row in pieces:
            chosen[shard.path][row] = matches and only in (None, shard.path.parent)
            begins_here[shard.path][row] = shard is pieces[0].shard
    going = {
        path: mask & ~spared_episodes(shards[path]) if rule.spares else mask.copy()
        for path, mask in chosen.items()
    }
    for item in items:
        if item.is_being_written and item.path in going:
            going[item.path][:] = False
    clips = _going_clips(home, rule, items, shards, going, only)
    counted = [item for item in items if only in (None, item.path.parent) or item.path in clips]
    result = Plan(home, rule, sum(item.nbytes for item in counted))
    for item in counted:
        if rule.max_bytes is not None and result.total_bytes - result.nbytes <= rule.max_bytes:
            break
        if item.path in clips:
            result.clips.append(item)
            result.nbytes += item.nbytes
        elif item.path in shards:
            shard, mask = shards[item.path], going[item.path]
            staying = int((chosen[item.path] & ~mask & begins_here[item.path]).sum())
            result.episodes += int((mask & begins_here[item.path]).sum())
            result.in_use += staying * item.is_being_written
            result.spared += staying * (not item.is_being_written)
            if mask.any() or _is_abandoned(item, shard, rule):
                result.shards.append((item, shard, mask))
                result.nbytes += _estimate_freed(item, shard, mask)
    return result


def _is_abandoned(item: Item, shard: Shard, rule: Rule) -> bool:
    """Whether a shard's writer died before it committed an episode, so that no query finds it."""
    is_empty = not (shard.count["starts"] or shard.problems or item.is_being_written)
    return is_empty and (rule.before is None or item.time < rule.before)


def _estimate_freed(item: Item, shard: Shard, going: Array) -> int:
    """The bytes that the episodes ``going`` free: their share of all but the header and keys."""
    if going.all():
        return item.nbytes
    lengths = shard.outcomes["length"]
    data = sum(size for name, (size, _) in shard.files.items() if name not in (HEADER, KEYS))
    return int(data * (lengths[going].sum() / max(lengths.sum(), 1)))


def _matching(shard: Shard, rule: Rule, all_shards: list[Shard]) -> Array:
    rows = np.arange(shard.count["starts"])
    mask = np.ones(len(rows), bool)
    if rule.where.strip():
        mask &= query.matching(Places([shard, *all_shards], rows * 0, rows), rule.where)
    if rule.before is not None:
        mask &= shard.table("starts")["time"] < rule.before
    return mask


def _going_clips(
    home: Path,
    rule: Rule,
    items: list[Item],
    shards: dict[Path, Shard],
    going: dict[Path, Array],
    only: Path | None,
) -> set[Path]:
    """The clips to delete. If the rule picks episodes, those that show these and no others."""
    clips = [item for item in items if not (item.is_shard or item.is_being_written)]
    if rule.where.strip() or only is not None:
        paths = clips_showing(home, ((shards[path], mask) for path, mask in going.items()))
        paths -= clips_showing(home, ((shards[path], ~mask) for path, mask in going.items()))
        paths &= {item.path for item in clips}
    else:
        paths = {item.path for item in clips if rule.before is None or item.time < rule.before}
    return paths - stock.spared_clips(home) if rule.spares else paths


def carry_out(plan: Plan) -> int:
    """Delete, and return the bytes freed. An episode labelled since stays, with its clips."""

    def kept(going: Array, shard: Shard) -> Array:
        return np.asarray(~going | (spared_episodes(shard) & plan.rule.spares))

    freed = 0
    with deleting_from(plan.home):
        # What needs no copy goes first, which makes room for the copies.
        spared = stock.spared_clips(plan.home) if plan.clips and plan.rule.spares else set()
        for item in plan.clips:
            if item.path.exists() and item.path not in spared:
                freed += drop_clip(plan.home, item, "prune")
        for item, shard, mask in sorted(plan.shards, key=lambda entry: not entry[2].all()):
            if item.path.exists():
                freed += drop_episodes(plan.home, item, shard, partial(kept, mask), "prune")
    return freed
