"""Checks one side of a comparison, and finds the episodes of two sides that began alike."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable
from typing import Any

import numpy as np
from scipy import stats

from recordkit._base.dtypes import Array
from recordkit.errors import InputError
from recordkit.reading.episode import Episode
from recordkit.reading.facts import are_finished, origins_of, ran_to_the_end, sub_envs_of
from recordkit.reading.meanings import header_entry
from recordkit.reading.query.names import field
from recordkit.reading.query.syntax import QueryError
from recordkit.reading.recording import Recording, open_recording
from recordkit.replay.script import Script, recipe_of
from recordkit.store.index import Places

# How unlikely it must be that chance chose episodes with such outcomes.
_BY_CHANCE = 0.01
_MANY_CUT = 0.05
# The entry of an evaluation's metadata that says whether its starts were chosen by their outcome.
CHOSEN = "evaluation_of_chosen"
_TOLERANCE = 1e-4


class Side:
    """The episodes of one policy that can be compared, and their values.

    Episodes that would bias the comparison are left out, and ``checks`` gains a sentence for each
    such problem. ``is_whole`` says which episodes ran to their end.
    """

    def __init__(
        self,
        name: str,
        episodes: Recording,
        values: Array,
        is_whole: Array,
        on: str,
        checks: list[str],
    ) -> None:
        self.name, self.episodes, self.values, self._checks = name, episodes, values, checks
        self._is_whole = is_whole
        if len(calls := set(_metadata(episodes, "evaluation"))) > 1:
            checks.append(f"{name} mixes {len(calls)} evaluations. Choose one, as by its step.")
        # Whether its starts were chosen by their outcome. None if that is not known.
        self.is_chosen: bool | None = max(_metadata(episodes, CHOSEN), default=None)
        if episodes._may_be_by_outcome:
            self.is_chosen = were_chosen_by_outcome(episodes, on) or self.is_chosen
        self._keep(field(episodes._places, "from_reset") != 0, "were joined late, and are left out")
        if not self.is_chosen:
            self._level_sub_envs()
        self.has_many_cut = (~self._is_whole).sum() > max(1, _MANY_CUT * len(self.values))
        bias = ". Long episodes are the likeliest to be cut, so the rest are no fair sample"
        self._keep(
            self._is_whole, "were cut short, and are left out" + bias * bool(self.has_many_cut)
        )
        if cut := (~are_finished(self.episodes)).sum():
            checks.append(
                f"{cut:,} of {len(self.values):,} in {name} were cut, but count: none ran longer."
            )
        self._keep(np.isfinite(self.values), f"have no finite value of {on}, and are left out")
        if not len(self.values):
            raise InputError(f"No episode of {name} can be compared. {' '.join(checks)}")

    def _keep(self, mask: Array, reason: str) -> None:
        if not mask.all():
            self._checks.append(f"{(~mask).sum():,} of {len(mask):,} in {self.name} {reason}.")
            self.episodes, self.values = self.episodes[mask], self.values[mask]
            self._is_whole = self._is_whole[mask]

    def _level_sub_envs(self) -> None:
        """Keep equally many episodes of each sub-env, since short episodes finish more often."""
        owners, seen = sub_envs_of(self.episodes), Counter[Hashable]()
        finished = Counter(itertools.compress(owners, self._is_whole))
        fewest = max(min((finished[owner] for owner in owners if owner), default=1), 1)
        mask = np.ones(len(owners), bool)
        for at in np.argsort(self.episodes.values("number"), kind="stable").tolist():
            seen[owners[at]] += 1
            mask[at] = owners[at] is None or seen[owners[at]] <= fewest
        self._keep(
            mask,
            "are left out, since its sub-envs ran unequal numbers, which favours short episodes. "
            f"Of each, the first {fewest:,} count",
        )

    def by_start(self) -> dict[Hashable, list[int]]:
        """Group the positions of the episodes by their start, where that is known."""
        groups: dict[Hashable, list[int]] = {}
        for at, origin in enumerate(origins_of(self.episodes)):
            groups.setdefault(origin or _first_observation(self.episodes[at]), []).append(at)
        # Where only the first observation is known, an equal one may hide another start.
        groups = {
            start: group
            for start, group in groups.items()
            if start and (isinstance(start, str) or len(group) == 1)
        }
        if repeats := sum(map(len, groups.values())) - len(groups):
            self._checks.append(
                f"{repeats:,} of {len(self.episodes):,} in {self.name} repeat the start of another "
                "episode. Each start counts once, with the mean of its episodes."
            )
        return groups

    def never_varies(self) -> bool:
        """Whether all episodes have the same first observation, return, length and value."""
        outcomes = (self.episodes.values(name) for name in ("return", "length"))
        if len(self.values) < 2 or any(np.ptp(column) for column in (*outcomes, self.values)):
            return False
        first, *others = (_first_observation(episode) for episode in self.episodes)
        return bool(first) and all(other == first for other in others)


def _first_observation(episode: Episode) -> bytes:
    keys = sorted(set(episode._meanings.observations) & set(episode.schema))
    is_stored = episode.stored_steps and not episode.steps[0]
    return b"".join(np.asarray(episode.read(key, 0)).tobytes() for key in keys if is_stored)


def _metadata(episodes: Recording, name: str) -> list[Any]:
    """The value of an entry of the metadata, from each of the episodes' shards that has it."""
    headers = (shard.header for shard, _, _ in episodes._places.by_shard())
    values = (header_entry(header, "metadata", name) for header in headers)
    return [value for value in values if isinstance(value, str | bool)]


def began_alike(first: Episode, second: Episode) -> bool:
    """Whether the first poses match, which no wrapper changes, or else the first observations."""
    scripts = Script(first), Script(second)
    poses = [script.pose(0) for script in scripts]
    is_posed = all(poses) and scripts[0].pose_kind == scripts[1].pose_kind != "box2d"
    a, b = poses if is_posed else [script.observed(0) for script in scripts]
    keys = a.keys() & b.keys() & (a.keys() if is_posed else set(first._meanings.observations))
    numbers = [key for key in keys if not (a[key].dtype.hasobject or b[key].dtype.hasobject)]
    return all(
        a[key].size == b[key].size
        and np.allclose(a[key].ravel() * 1.0, b[key].ravel() * 1.0, _TOLERANCE, _TOLERANCE, True)
        for key in numbers
    )


def env_differences(first: Episode, second: Episode) -> list[str]:
    """The names of the settings that are known to differ between the two episodes' envs."""
    a, b = recipe_of(first), recipe_of(second)
    if a is None or b is None:
        return []
    names = [name for name in ("id", "arguments", "model") if a.get(name) != b.get(name)]
    settings = a.get("attributes") or {}, b.get("attributes") or {}
    shared = settings[0].keys() & settings[1].keys() if "model" not in a else ()
    is_known = (first.provenance.get("replay") or {}).get("pose") == "classic_control"
    return names + [
        key for key in sorted(shared) if is_known and settings[0][key] != settings[1][key]
    ]


def were_chosen_by_outcome(episodes: Recording, on: str) -> bool:
    """Whether the episodes' outcomes differ, beyond chance, from those that were passed over."""
    others = Recording.join([episodes, _passed_over(episodes)])
    if len(others) == len(episodes):
        return False
    is_chosen, is_whole = np.arange(len(others)) < len(episodes), ran_to_the_end(others)
    for name in (on, "return"):
        try:
            values = others.values(name).astype(float)
        except QueryError:  # Only the other side has that key.
            continue
        is_usable = is_whole & np.isfinite(values)
        samples = values[is_usable & is_chosen], values[is_usable & ~is_chosen]
        if all(map(len, samples)) and stats.mannwhitneyu(*samples).pvalue < _BY_CHANCE:
            return True
    return False


def _passed_over(episodes: Recording) -> Recording:
    """The episodes that could have been chosen with these, but were not.

    For an evaluation, those are the rest of it. In training the policy changes, so only the
    episodes that were recorded between the chosen ones count.
    """
    parts, calls = [], set()
    for shard, _, rows in episodes._places.by_shard():
        if isinstance(call := header_entry(shard.header, "metadata", "evaluation"), str):
            calls.add((shard.path.parent, call))
        else:
            between = np.setdiff1d(np.arange(rows.min(), rows.max()), rows)
            parts.append(Recording(episodes.path, Places.within(shard, between)))
    for folder, call in sorted(calls):
        whole = open_recording(folder)
        is_rest = ~np.isin(whole.values("id"), episodes.values("id"))
        parts.append(whole[is_rest & (whole.values("metadata.evaluation") == call)])
    return Recording.join(parts)
