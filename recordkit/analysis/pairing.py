"""Checks one side of a comparison, and finds the episodes of two sides that began alike."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Hashable

import numpy as np
from scipy import stats

from recordkit._base.dtypes import Array
from recordkit.reading.episode import Episode
from recordkit.reading.recording import Recording, open_recording, ran_to_the_end, sub_envs_of
from recordkit.replay.script import Script, recipe_of
from recordkit.store.index import Places

# How unlikely it must be that chance chose episodes with such outcomes.
_CHOSEN = 0.01
_TOLERANCE = 1e-4


class Side:
    """The episodes of one policy that can be compared, and their values.

    ``checks`` gains a sentence for each thing that is amiss.
    """

    def __init__(self, name: str, episodes: Recording, values: Array, checks: list[str]) -> None:
        self.name, self.episodes, self.values, self._checks = name, episodes, values, checks

    def keep(self, mask: Array, reason: str) -> None:
        if not mask.all():
            self._checks.append(f"{(~mask).sum():,} of {len(mask):,} in {self.name} {reason}.")
            self.episodes, self.values = self.episodes[mask], self.values[mask]

    def level_sub_envs(self) -> None:
        """A sub-env with short episodes finishes more of them, so take as many from each."""
        owners = sub_envs_of(self.episodes)
        counts, seen = Counter(filter(None, owners)), Counter[Hashable]()
        fewest, mask = min(counts.values(), default=0), np.ones(len(owners), bool)
        for at in np.argsort(self.episodes.values("number"), kind="stable").tolist():
            seen[owners[at]] += 1
            mask[at] = owners[at] is None or seen[owners[at]] <= fewest
        self.keep(
            mask,
            "are left out, since its sub-envs ran unequal numbers, which favours short episodes. "
            f"The first {fewest:,} of each count",
        )

    def by_start(self) -> dict[Hashable, list[int]]:
        """The positions of the episodes that share each start, if that is known."""
        groups: dict[Hashable, list[int]] = {}
        for at, episode in enumerate(self.episodes):
            groups.setdefault(_start_of(episode), []).append(at)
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

    def is_one_episode(self) -> bool:
        """Whether all are the same episode again, as when an env ignores its seed."""
        outcomes = (self.episodes.values(name) for name in ("return", "length"))
        if len(self.values) < 2 or any(np.ptp(it) for it in (*outcomes, self.values)):
            return False
        first, *others = (_first_observation(episode) for episode in self.episodes)
        return bool(first) and all(other == first for other in others)


def _first_observation(episode: Episode) -> bytes:
    keys = sorted(set(episode._meanings.observations) & set(episode.schema))
    is_stored = episode.stored_steps and not episode.steps[0]
    return b"".join(np.asarray(episode.read(key, 0)).tobytes() for key in keys if is_stored)


def _start_of(episode: Episode) -> str | bytes:
    """Its reset's seed or random state and options as text, or else its first observation."""
    start = episode._stored_start()
    chance = start.get("seed", start.get("random"))
    if chance is None:
        return _first_observation(episode)
    return json.dumps([chance, start.get("options")], sort_keys=True)


def began_alike(first: Episode, second: Episode) -> bool:
    """By their first poses, which no wrapper changes, or else by their first observations."""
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
    """What is known to differ in how their envs were built."""
    a, b = recipe_of(first), recipe_of(second)
    if a is None or b is None:
        return []
    names = [name for name in ("id", "arguments", "model") if a.get(name) != b.get(name)]
    settings = a.get("attributes") or {}, b.get("attributes") or {}
    shared = settings[0].keys() & settings[1].keys() if "model" not in a else ()
    is_known = (first.provenance.get("replay") or {}).get("pose") == "classic_control"
    return names + [it for it in sorted(shared) if is_known and settings[0][it] != settings[1][it]]


def were_chosen_by_outcome(episodes: Recording, on: str) -> bool:
    """Whether they differ from those that were recorded among them and passed over."""
    others = Recording.join([episodes, _passed_over(episodes)])
    if len(others) == len(episodes):
        return False
    is_chosen, counts = np.arange(len(others)) < len(episodes), ran_to_the_end(others)
    for values in (others.values(name).astype(float) for name in (on, "return")):
        parts = [values[counts & np.isfinite(values) & (is_chosen == it)] for it in (True, False)]
        if all(map(len, parts)) and stats.mannwhitneyu(*parts).pvalue < _CHOSEN:
            return True
    return False


def _passed_over(episodes: Recording) -> Recording:
    """The rest of their evaluations. A training changes, so of one only those between them."""
    parts, calls = [], set()
    for shard, _, rows in episodes._places.by_shard():
        if isinstance(call := (shard.header.get("metadata") or {}).get("evaluation"), str):
            calls.add((shard.path.parent, call))
        else:
            between = np.setdiff1d(np.arange(rows.min(), rows.max()), rows)
            parts.append(Recording(episodes.path, Places.within(shard, between)))
    for folder, call in sorted(calls):
        whole = open_recording(folder)
        is_rest = ~np.isin(whole.values("id"), episodes.values("id"))
        parts.append(whole[is_rest & (whole.values("metadata.evaluation") == call)])
    return Recording.join(parts)
