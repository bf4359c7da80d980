"""``compare``, which says whether one policy is better than another."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.analysis import inference
from recordkit.analysis.pairing import Side, began_alike, env_differences, were_chosen_by_outcome
from recordkit.errors import InputError, whole_number
from recordkit.reading.episode import Episode
from recordkit.reading.pairs import Pairs
from recordkit.reading.recording import Recording, ran_to_the_end

Verdict = Literal["better", "worse", "unclear"]


@dataclass(frozen=True, repr=False)
class Comparison:
    """How b differs from a in the query ``on``, of which more is better. It prints as a table.

    Attributes:
        verdict: ``"better"``, ``"worse"`` or ``"unclear"``, of b.
        difference: b's mean minus a's, with its 95% ``interval`` and the ``p_value`` of ``test``.
        means, counts: of a and of b, over the starts that were compared.
        pairs: the episodes that began alike. It is empty if they were compared unpaired.
        checks: a sentence for each thing that is amiss with the evaluation.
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
        return self._most(self.pairs.differences, k)

    def better(self, k: int = 5) -> Pairs:
        """Up to ``k`` pairs in which b did better, the best first."""
        return self._most(-self.pairs.differences, k)

    def _most(self, changes: Array, k: int) -> Pairs:
        if not len(self.pairs):
            raise InputError("These episodes have no pairs. Evaluate both from the same starts.")
        order = np.argsort(changes, kind="stable")[: whole_number("k", k)]
        return self.pairs[order[changes[order] < 0]]

    def _shown(self, value: float, sign: str = "") -> str:
        if self._is_share:
            return f"{value:{sign}.1%}"
        return f"{value:{sign},.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:{sign}.4g}"

    def _report(self) -> dict[str, Any]:
        """Its table and its sentences, to print or to show on a page."""
        low, high = (self._shown(end, "+") for end in self.interval)
        p_value = "< 0.001" if self.p_value < 0.001 else f"{self.p_value:.3f}"
        sides = zip(self._names, self.counts, self.means, strict=True)
        rows = [
            ["", "n", self.on, "95% interval", "p"],
            *([name, f"{count:,}", self._shown(mean), "", ""] for name, count, mean in sides),
            ["difference", "", self._shown(self.difference, "+"), f"{low} to {high}", p_value],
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
        own = {name: getattr(self, name) for name in ("on", "verdict", "difference", "interval")}
        texts = {"names": self._names, "rows": rows, "summary": summary, "checks": self.checks}
        return own | texts | {"differences": np.sort(self.pairs.differences)}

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
    """Say whether b is better than a, by the pairs of their episodes that began alike.

    If under half of the starts have a partner, they are compared unpaired.

    Args:
        a, b: episodes, such as ``evaluate`` returns.
        on: a query that gives a number, or a yes or no, for each episode. More is better, so
            write ``"-length"`` if shorter is.
    """
    checks: list[str] = []
    sides = first, second = _sides(a, b, on, checks)
    groups, is_paired = _groups(first, second, checks)
    used = [
        side.episodes[[group[0] for group in own]] for side, own in zip(sides, groups, strict=True)
    ]
    is_chosen = first.is_chosen or second.is_chosen
    if is_paired and first.is_chosen is second.is_chosen is None:
        # One side's seeds may be those on which the other did badly.
        narrowed = (it for it, side in zip(used, sides, strict=True) if len(it) < len(side.values))
        is_chosen = any(were_chosen_by_outcome(episodes, on) for episodes in narrowed)
    if is_chosen:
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
        np.array([side.values[group].mean() for group in own])
        for side, own in zip(sides, groups, strict=True)
    ]
    found = inference.difference(values[0], values[1], is_paired)
    is_biased = bool(is_chosen or first.has_many_cut or second.has_many_cut)
    verdict: Verdict = "better" if found.mean > 0 else "worse"
    result = Comparison(
        on,
        verdict if found.is_clear and not is_biased else "unclear",
        *found,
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
    """For each side the positions of each start's episodes, and whether the sides' starts pair."""
    starts = first.by_start(), second.by_start()
    shared = [(starts[0][it], starts[1][it]) for it in starts[0] if it in starts[1]]
    matched = [
        (a, b) for a, b in shared if began_alike(first.episodes[a[0]], second.episodes[b[0]])
    ]
    if len(matched) < len(shared):
        checks.append(
            f"{len(shared) - len(matched):,} of {len(shared):,} starts don't match: with the same "
            "seed, the episodes begin differently. The envs differ, or one has randomness that its "
            "seed doesn't set."
        )
    groups = [
        _with_unknown([*starts[0].values()], first),
        _with_unknown([*starts[1].values()], second),
    ]
    if 2 * len(matched) < min(map(len, groups)):
        checks.append("Too few starts are shared, so the comparison is unpaired, and less sharp.")
        return groups, False
    if lone := (total := sum(map(len, groups))) - 2 * len(matched):
        checks.append(f"{lone:,} of {total:,} starts have no partner, and are left out.")
    return [[pair[at] for pair in matched] for at in (0, 1)], True


def _with_unknown(groups: list[list[int]], side: Side) -> list[list[int]]:
    """An episode whose start is unknown counts as a start of its own."""
    known = {at for group in groups for at in group}
    return groups + [[at] for at in range(len(side.values)) if at not in known]


def _sides(given_a: Any, given_b: Any, on: str, checks: list[str]) -> tuple[Side, Side]:
    """The query sees both at once, so that a key which one of them never had is merely missing."""
    a, b = (it if isinstance(it, Recording) else Recording.join(it) for it in (given_a, given_b))
    if not (len(a) and len(b)):
        raise InputError(f"There are no episodes in {'b' if len(a) else 'a'}. Loosen the filter.")
    both = Recording.join([a, b])
    column = both.values(on)
    if column.dtype == object and any(isinstance(it, str) for it in column):
        raise InputError(f"on={on!r} gives text. Compare a number or a condition.")
    values, is_whole = (
        np.split(it, [len(a)]) for it in (column.astype(float), ran_to_the_end(both))
    )
    first, second = (
        Side(*parts, on, checks)
        for parts in zip(_names(a, b), (a, b), values, is_whole, strict=True)
    )
    return first, second


def _names(a: Recording, b: Recording) -> list[str]:
    """Their tags, or else their runs, or else their steps, whichever first tells them apart."""
    for names in (
        [it.path.name for it in (a, b)],
        [it.path.parent.parent.name for it in (a, b)],
        [f"step {it[0].global_step:,}" for it in (a, b)],
    ):
        if names[0] != names[1]:
            return names
    return ["a", "b"]
