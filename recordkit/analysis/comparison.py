"""``compare``, which says whether one policy is better than another."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from scipy import stats

from recordkit._base.dtypes import Array
from recordkit.analysis import inference
from recordkit.errors import InputError, whole_number
from recordkit.reading.episode import Episode
from recordkit.reading.facts import are_finished, origins_of, ran_to_the_end, sub_envs_of
from recordkit.reading.meanings import header_entry
from recordkit.reading.pairs import Pairs
from recordkit.reading.query.names import field
from recordkit.reading.query.syntax import QueryError
from recordkit.reading.recording import Recording, open_recording
from recordkit.replay.script import Script, recipe_of
from recordkit.store.index import Places

Verdict = Literal["better", "worse", "unclear"]
# How unlikely it must be that chance chose episodes with such outcomes.
_BY_CHANCE = 0.01
_MANY_CUT = 0.05
# The entry of an evaluation's metadata that says whether its starts were chosen by their outcome.
CHOSEN = "evaluation_of_chosen"
_TOLERANCE = 1e-4


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of ``compare``: how b differs from a. It prints as a table.

    Attributes:
        on: the query whose values were compared. Higher is better.
        verdict: whether b is ``"better"`` or ``"worse"`` than a, or that is ``"unclear"``.
        difference: b's mean minus a's.
        interval: the 95% confidence interval of that difference.
        p_value, test: the p-value, and the name of the statistical test that gave it.
        means, counts: the mean value, and the number of starts compared, for a and for b.
        pairs: the episodes that began alike. It is empty if they were compared unpaired.
        checks: a sentence for each problem that was found with the evaluation.
    """

    on: str
    verdict: Verdict
    difference: float
    interval: tuple[float, float]
    p_value: float
    test: str
    means: tuple[float, float]
    counts: tuple[int, int]
    pairs: Pairs
    checks: list[str]
    _names: tuple[str, str]
    _is_share: bool
    _is_biased: bool

    def worse(self, k: int = 5) -> Pairs:
        """Up to ``k`` pairs in which b did worse, the worst first. ``export`` shows them."""
        return self._most_negative(self.pairs.differences, k)

    def better(self, k: int = 5) -> Pairs:
        """Up to ``k`` pairs in which b did better, the best first."""
        return self._most_negative(-self.pairs.differences, k)

    def _most_negative(self, changes: Array, k: int) -> Pairs:
        if not len(self.pairs):
            raise InputError("These episodes have no pairs. Evaluate both from the same starts.")
        order = np.argsort(changes, kind="stable")[: whole_number("k", k)]
        return self.pairs[order[changes[order] < 0]]

    def _formatted(self, value: float, sign: str = "") -> str:
        if self._is_share:
            return f"{value:{sign}.1%}"
        return f"{value:{sign},.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:{sign}.4g}"

    def _report(self) -> dict[str, Any]:
        """The comparison's table and sentences, to print or to show on a page."""
        low, high = (self._formatted(end, "+") for end in self.interval)
        p_value = "< 0.001" if self.p_value < 0.001 else f"{self.p_value:.3f}"
        sides = zip(self._names, self.counts, self.means, strict=True)
        rows = [
            ["", "n", self.on, "95% interval", "p"],
            *([name, f"{count:,}", self._formatted(mean), "", ""] for name, count, mean in sides),
            ["difference", "", self._formatted(self.difference, "+"), f"{low} to {high}", p_value],
        ]
        basis = {0: "unpaired", 1: "1 pair"}.get(len(self.pairs), f"{len(self.pairs):,} pairs")
        summary = f"{self.verdict.capitalize()} ({self.test} test, {basis})."
        if self._is_biased:
            summary += " These episodes allow no verdict."
        elif self.verdict == "unclear" and not self.interval[1] - self.interval[0]:
            share = inference.share_interval(0, min(self.counts))[1]
            summary += f" Nothing differed, though up to {share:.0%} of all starts still may."
        elif self.verdict == "unclear":
            summary += f" Any difference from {low} to {high} could hide here."
        fields = {name: getattr(self, name) for name in ("on", "verdict", "difference", "interval")}
        texts = {"names": self._names, "rows": rows, "summary": summary, "checks": self.checks}
        return fields | texts | {"differences": np.sort(self.pairs.differences)}

    def __repr__(self) -> str:
        report = self._report()
        widths = [max(map(len, column)) for column in zip(*report["rows"], strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
            for row in report["rows"]
        ]
        checks = (f"Check: {check}" for check in self.checks)
        return "\n".join([*lines, report["summary"], *checks])


def compare(
    a: Episode | Iterable[Episode], b: Episode | Iterable[Episode], on: str = "return"
) -> Comparison:
    """Test whether the episodes ``b`` are better than the episodes ``a``.

    Episodes that began from the same start are compared in pairs, which shows smaller differences.
    If fewer than half of the starts have a partner, the two sides are compared unpaired.

    Args:
        a, b: the episodes of two policies, such as ``evaluate`` returns.
        on: a query that gives a number, or a yes or no, for each episode. Higher is better, so
            write ``"-length"`` if shorter is better.
    """
    checks: list[str] = []
    a, b = (side if isinstance(side, Recording) else Recording.join(side) for side in (a, b))
    sides = first, second = _sides(a, b, on, checks)
    groups, is_paired = _groups(first, second, checks)
    used = [
        side.episodes[[group[0] for group in starts]]
        for side, starts in zip(sides, groups, strict=True)
    ]
    by_outcome = first.is_chosen or second.is_chosen
    if is_paired and first.is_chosen is second.is_chosen is None:
        # One side's seeds may be those on which the other did badly.
        pairs = zip(used, sides, strict=True)
        narrowed = (episodes for episodes, side in pairs if len(episodes) < len(side.values))
        by_outcome = any(were_chosen_by_outcome(episodes, on) for episodes in narrowed)
    if by_outcome:
        checks.append(
            "These starts were chosen by their outcome, so even an equal policy would do "
            "differently on them. For a verdict, compare on all the starts, or on new ones."
        )
    if names := _env_differences(used[0][0], used[1][0]):
        checks.append(f"The envs differ in their {', '.join(names)}.")
    if all(side.never_varies() for side in sides) and len(groups[0]) > 1:
        checks.append(
            "On each side, all episodes begin alike and have one return and length. If the env is "
            "meant to vary, it ignores its seed."
        )
    values = [
        np.array([side.values[group].mean() for group in starts])
        for side, starts in zip(sides, groups, strict=True)
    ]
    difference = inference.difference(values[0], values[1], is_paired)
    is_biased = bool(by_outcome or first.has_many_cut or second.has_many_cut)
    verdict: Verdict = "better" if difference.mean > 0 else "worse"
    result = Comparison(
        on,
        verdict if difference.is_clear and not is_biased else "unclear",
        *difference,
        (float(values[0].mean()), float(values[1].mean())),
        (len(values[0]), len(values[1])),
        Pairs(used[0], used[1], np.stack(values, 1)) if is_paired else Pairs.none(),
        checks,
        (first.name, second.name),
        on != "return" and inference.is_yes_or_no(first.values, second.values),
        is_biased,
    )
    return replace(result, pairs=replace(result.pairs, _report=result._report()))


def _groups(first: _Side, second: _Side, checks: list[str]) -> tuple[list[list[list[int]]], bool]:
    """Group each side's episode positions by start, and say whether the groups are paired."""
    starts = first.by_start(), second.by_start()
    shared = [(starts[0][start], starts[1][start]) for start in starts[0] if start in starts[1]]
    matched = [
        (a, b) for a, b in shared if _began_alike(first.episodes[a[0]], second.episodes[b[0]])
    ]
    if len(matched) < len(shared):
        checks.append(
            f"{len(shared) - len(matched):,} of {len(shared):,} starts don't match: with the same "
            "seed, the episodes begin differently. The envs differ, or one has randomness that its "
            "seed doesn't set."
        )
    groups = [_with_unknown(starts[0].values(), first), _with_unknown(starts[1].values(), second)]
    if 2 * len(matched) < min(map(len, groups)):
        checks.append("Too few starts are shared, so the comparison is unpaired, and less sharp.")
        return groups, False
    if lone := (total := sum(map(len, groups))) - 2 * len(matched):
        checks.append(f"{lone:,} of {total:,} starts have no partner, and are left out.")
    return [[pair[at] for pair in matched] for at in (0, 1)], True


def _with_unknown(groups: Collection[list[int]], side: _Side) -> list[list[int]]:
    """Add a group of its own for each episode whose start is unknown."""
    known = {at for group in groups for at in group}
    return [*groups, *([at] for at in range(len(side.values)) if at not in known)]


def _sides(a: Recording, b: Recording, on: str, checks: list[str]) -> tuple[_Side, _Side]:
    """Evaluate ``on`` for both sides at once, so that a key which one lacks is merely missing."""
    if not (len(a) and len(b)):
        raise InputError(f"There are no episodes in {'b' if len(a) else 'a'}. Loosen the filter.")
    both = Recording.join([a, b])
    column = both.values(on)
    if column.dtype == object and any(isinstance(value, str) for value in column):
        raise InputError(f"on={on!r} gives text. Compare a number or a condition.")
    values, is_whole, names = column.astype(float), ran_to_the_end(both), _names(a, b)
    first = _Side(names[0], a, values[: len(a)], is_whole[: len(a)], on, checks)
    second = _Side(names[1], b, values[len(a) :], is_whole[len(a) :], on, checks)
    return first, second


def _names(a: Recording, b: Recording) -> list[str]:
    """Name the sides by their tags, runs or steps, whichever first tells them apart."""
    for names in (
        [side.path.name for side in (a, b)],
        [side.path.parent.parent.name for side in (a, b)],
        [f"step {side[0].global_step:,}" for side in (a, b)],
    ):
        if names[0] != names[1]:
            return names
    return ["a", "b"]


class _Side:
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


def _began_alike(first: Episode, second: Episode) -> bool:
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


def _env_differences(first: Episode, second: Episode) -> list[str]:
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
