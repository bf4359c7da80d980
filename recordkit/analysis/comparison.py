"""``compare``, which says whether one policy is better than another."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.analysis import inference
from recordkit.analysis.pairing import Side, began_alike, env_differences, were_chosen_by_outcome
from recordkit.errors import InputError, whole_number
from recordkit.reading.episode import Episode
from recordkit.reading.facts import ran_to_the_end
from recordkit.reading.pairs import Pairs
from recordkit.reading.recording import Recording

Verdict = Literal["better", "worse", "unclear"]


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
    if names := env_differences(used[0][0], used[1][0]):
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


def _groups(first: Side, second: Side, checks: list[str]) -> tuple[list[list[list[int]]], bool]:
    """Group each side's episode positions by start, and say whether the groups are paired."""
    starts = first.by_start(), second.by_start()
    shared = [(starts[0][start], starts[1][start]) for start in starts[0] if start in starts[1]]
    matched = [
        (a, b) for a, b in shared if began_alike(first.episodes[a[0]], second.episodes[b[0]])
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


def _with_unknown(groups: Collection[list[int]], side: Side) -> list[list[int]]:
    """Add a group of its own for each episode whose start is unknown."""
    known = {at for group in groups for at in group}
    return [*groups, *([at] for at in range(len(side.values)) if at not in known)]


def _sides(a: Recording, b: Recording, on: str, checks: list[str]) -> tuple[Side, Side]:
    """Evaluate ``on`` for both sides at once, so that a key which one lacks is merely missing."""
    if not (len(a) and len(b)):
        raise InputError(f"There are no episodes in {'b' if len(a) else 'a'}. Loosen the filter.")
    both = Recording.join([a, b])
    column = both.values(on)
    if column.dtype == object and any(isinstance(value, str) for value in column):
        raise InputError(f"on={on!r} gives text. Compare a number or a condition.")
    values, is_whole, names = column.astype(float), ran_to_the_end(both), _names(a, b)
    first = Side(names[0], a, values[: len(a)], is_whole[: len(a)], on, checks)
    second = Side(names[1], b, values[len(a) :], is_whole[len(a) :], on, checks)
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
