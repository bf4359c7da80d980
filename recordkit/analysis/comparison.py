"""``compare``, which says whether one policy is better than another."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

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

    def __repr__(self) -> str:
        low, high = (self._shown(end, "+") for end in self.interval)
        p_value = "< 0.001" if self.p_value < 0.001 else f"{self.p_value:.3f}"
        sides = zip(self._names, self.counts, self.means, strict=True)
        rows = [
            ["", "n", self.on, "95% interval", "p"],
            *([name, f"{count:,}", self._shown(mean), "", ""] for name, count, mean in sides),
            ["difference", "", self._shown(self.difference, "+"), f"{low} to {high}", p_value],
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
            for row in rows
        ]
        basis = f"{len(self.pairs):,} pairs" if len(self.pairs) else "unpaired"
        summary = f"{self.verdict.capitalize()} ({self.test} test, {basis})."
        if self.verdict == "unclear" and not self.interval[1] - self.interval[0]:
            share = inference.share_interval(0, min(self.counts))[1]
            summary += f" Nothing differed, though up to {share:.0%} of all starts still may."
        elif self.verdict == "unclear":
            summary += f" Any difference from {low} to {high} could hide here."
        return "\n".join([*lines, summary, *(f"Check: {check}" for check in self.checks)])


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
    sides = first, second = _sides(Recording.join(a), Recording.join(b), on, checks)
    is_chosen = any(were_chosen_by_outcome(side.episodes, on) for side in sides)
    for side in () if is_chosen else sides:
        side.level_sub_envs()
    starts = [side.by_start() for side in sides]
    shared = [(starts[0][it], starts[1][it]) for it in starts[0] if it in starts[1]]
    matched = [
        it for it in shared if began_alike(first.episodes[it[0][0]], second.episodes[it[1][0]])
    ]
    if len(matched) < len(shared):
        checks.append(
            f"{len(shared) - len(matched):,} starts don't match: with the same seed, the episodes "
            "begin differently. The envs differ, or one has randomness that its seed doesn't set."
        )
    groups = [
        _with_unknown(list(own.values()), side) for own, side in zip(starts, sides, strict=True)
    ]
    if is_paired := 2 * len(matched) >= min(map(len, groups)):
        if lone := sum(map(len, groups)) - 2 * len(matched):
            checks.append(f"{lone:,} starts have no partner, and are left out.")
        groups = [[pair[at] for pair in matched] for at in (0, 1)]
    else:
        checks.append("Too few starts are shared, so the comparison is unpaired, and less sharp.")
    if all(side.is_one_episode() for side in sides):
        checks.append("Each side is one episode repeated, which counts once. Vary the starts.")
        groups = [own[:1] for own in groups]
    used = [
        side.episodes[[group[0] for group in own]] for side, own in zip(sides, groups, strict=True)
    ]
    if is_paired and lone and not is_chosen:
        is_chosen = any(were_chosen_by_outcome(episodes, on) for episodes in used)
    if is_chosen:
        checks.append(
            "These starts were chosen by their outcome, so even an equal policy would do "
            "differently on them. For a verdict, compare on all the starts, or on new ones."
        )
    if names := env_differences(used[0][0], used[1][0]):
        checks.append(f"The envs differ in their {', '.join(names)}.")
    values = [
        np.array([side.values[it].mean() for it in own])
        for side, own in zip(sides, groups, strict=True)
    ]
    found = inference.difference(values[0], values[1], is_paired)
    verdict: Verdict = "better" if found.mean > 0 else "worse"
    pairs = Pairs(used[0], used[1], values[1] - values[0]) if is_paired else Pairs.none()
    return Comparison(
        on,
        verdict if found.is_clear and not is_chosen else "unclear",
        *found,
        (float(values[0].mean()), float(values[1].mean())),
        (len(values[0]), len(values[1])),
        pairs,
        checks,
        (first.name, second.name),
        inference.is_yes_or_no(first.values, second.values),
    )


def _with_unknown(groups: list[list[int]], side: Side) -> list[list[int]]:
    """An episode whose start is unknown counts as a start of its own."""
    known = {at for group in groups for at in group}
    return groups + [[at] for at in range(len(side.values)) if at not in known]


def _sides(a: Recording, b: Recording, on: str, checks: list[str]) -> tuple[Side, Side]:
    """The query sees both at once, so that a key which one of them never had is merely missing."""
    if not (len(a) and len(b)):
        raise InputError(f"There are no episodes in {'b' if len(a) else 'a'}. Loosen the filter.")
    both = Recording.join([a, b])
    try:
        values = both.values(on).astype(float)
    except ValueError as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"on={on!r} gives text. Compare a number or a condition.") from None
    is_whole, sides = ran_to_the_end(both), []
    for name, episodes, part in zip(
        _names(a, b), (a, b), (slice(len(a)), slice(len(a), None)), strict=True
    ):
        side = Side(name, episodes, values[part], checks)
        if (
            len(
                calls := {
                    (it.provenance.get("metadata") or {}).get("evaluation") for it in episodes
                }
            )
            > 1
        ):
            checks.append(f"{name} mixes {len(calls)} evaluations. Choose one, as by its step.")
        side.keep(is_whole[part], "were cut short or joined late, and are left out")
        if cut := np.isin(side.episodes.values("end"), ("cut", "open")).sum():
            checks.append(f"{cut:,} in {name} were cut, but count, since none ran longer.")
        side.keep(np.isfinite(side.values), f"have no finite value of {on}, and are left out")
        if not len(side.values):
            raise InputError(f"No episode of {name} can be compared. {' '.join(checks)}")
        sides.append(side)
    return sides[0], sides[1]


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
