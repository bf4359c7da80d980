"""``Recording.explain`` and ``Recording.rate``: what sets some episodes apart, and when."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import stats

from recordkit._base.dtypes import Array
from recordkit.analysis import inference
from recordkit.analysis.features import Feature, features_of
from recordkit.analysis.pairing import origins_of
from recordkit.errors import InputError, whole_number
from recordkit.reading import query
from recordkit.reading.recording import Recording, places_of, ran_to_the_end

_MOST_SEARCHED, _FEWEST, _FIRST_TERMS = 5000, 6, 8
# The least correlation that a reason has with the condition.
_LEAST_SCORE = 0.2


@dataclass(frozen=True)
class Reason:
    """A query that tells the episodes which meet a condition from the rest.

    Its figures are from the ``tested`` episodes, which the search did not see. ``precision`` is the
    share of those that it picks which meet the condition, beside a ``base_rate`` among all.
    ``recall`` is the share of those that meet the condition which it picks.
    """

    query: str
    precision: float
    recall: float
    base_rate: float
    tested: int


class Rate(tuple[Array, Array]):
    """The pair ``(steps, share)``. Each point has a 95% interval, from ``low`` to ``high``."""

    low: Array
    high: Array
    episodes: Array


def _finished(episodes: Recording, condition: str) -> tuple[Recording, Array]:
    episodes = episodes[ran_to_the_end(episodes)]
    return episodes, query.matching(places_of(episodes), condition)


def rate(episodes: Recording, condition: str, points: int) -> Rate:
    """Episodes that began at one step, as those of an evaluation did, share a point."""
    episodes, holds = _finished(episodes.sort("step"), condition)
    steps, edges = episodes.values("step"), [0]
    least = -(-len(steps) // whole_number("points", points))
    while edges[-1] < len(steps):
        last = steps[min(edges[-1] + least, len(steps)) - 1]
        edges.append(int(steps.searchsorted(last, "right")))
    parts = [slice(*pair) for pair in itertools.pairwise(edges)]
    found = Rate(np.array([column[it].mean() for it in parts]) for column in (steps, holds))
    intervals = [inference.share_interval(holds[it].sum(), len(holds[it])) for it in parts]
    (found.low, found.high), found.episodes = np.reshape(intervals, (-1, 2)).T, np.diff(edges)
    return found


class _Term(NamedTuple):
    """A feature's values above ``limit``, or for ``sign`` -1 below it."""

    feature: int
    sign: int
    limit: float


class _Rule(NamedTuple):
    """With ``is_either``, its terms are all false where it holds. Otherwise they are all true."""

    score: float
    terms: tuple[_Term, ...]
    is_either: bool


def _correlation(hits: Array, picked: Array, wanted: int, total: int) -> Array:
    """Matthews's, between being picked and being wanted. Unlike F1, it is 0 for picking all."""
    spread = picked * (total - picked) * float(wanted) * (total - wanted)
    return np.asarray((hits * float(total) - picked * float(wanted)) / np.sqrt(spread + 1e-9))


def _score(picked: Array, wanted: Array) -> float:
    return float(_correlation((picked & wanted).sum(), picked.sum(), wanted.sum(), len(wanted)))


class _Search:
    """Finds rules of one or two terms. ``table`` has a row for each feature."""

    def __init__(self, table: Array, wanted: Array) -> None:
        self._table, self._wanted = table, wanted
        self._order = np.argsort(table, 1, kind="stable")
        self._sorted = np.take_along_axis(table, self._order, 1)
        self._is_known = ~np.isnan(self._sorted)
        self._has_gap = self._sorted[:, 1:] > self._sorted[:, :-1]

    def _holds(self, term: _Term) -> Array:
        return np.asarray(term.sign * self._table[term.feature] > term.sign * term.limit)

    def _best_terms(self, wanted: Array, among: Array) -> Iterator[tuple[float, _Term]]:
        """Each feature's best term to add to those that picked ``among``, the best first."""
        picked, hits = (
            (it[self._order] & self._is_known).cumsum(1, dtype=np.int32)
            for it in (among, among & wanted)
        )
        sides = (hits, picked), (hits[:, -1:] - hits, picked[:, -1:] - picked)
        scores = np.concatenate(
            [_correlation(*it, wanted.sum(), len(wanted))[:, :-1] * self._has_gap for it in sides],
            1,
        )
        best = scores.argmax(1)
        for feature in np.argsort(-scores.max(1), kind="stable").tolist():
            is_above, at = divmod(int(best[feature]), len(wanted) - 1)
            limit = float(self._sorted[feature, at : at + 2].mean())
            yield scores[feature, best[feature]], _Term(feature, 2 * is_above - 1, limit)

    def rules(self) -> Iterator[_Rule]:
        """A second term has a cost, which is about what chance alone would add to the score."""
        everyone, cost = np.ones(len(self._wanted), bool), 0.02 + len(self._wanted) ** -0.5
        for is_either, wanted in ((False, self._wanted), (True, ~self._wanted)):
            for alone, first in itertools.islice(self._best_terms(wanted, everyone), _FIRST_TERMS):
                if not is_either:
                    yield self._rounded(_Rule(alone, (first,), False))
                second = next(self._best_terms(wanted, self._holds(first)))[1]
                # The first term's best limit is another beside the second.
                terms = self._best_terms(wanted, self._holds(second))
                score, first = next(it for it in terms if it[1].feature == first.feature)
                if score - cost > max(alone, _score(self._holds(second), wanted)):
                    rule = self._rounded(_Rule(score, (first, second), is_either))
                    yield rule._replace(score=score - cost)

    def _rounded(self, rule: _Rule) -> _Rule:
        """With the fewest digits that do about as well."""
        for digits in range(2, 17):
            terms = tuple(it._replace(limit=float(f"{it.limit:.{digits}g}")) for it in rule.terms)
            picked = np.logical_and.reduce([self._holds(term) for term in terms])
            if _score(picked, self._wanted != rule.is_either) >= rule.score - 0.005:
                break
        return rule._replace(terms=terms)


def _candidates(features: list[Feature], wanted: Array, count: int) -> Iterator[str]:
    """The best queries that have no entry in common, and the best of what is known at the start.

    How an episode ends tells most about it, but how it began may be the cause.
    """
    used: set[str] = set()
    for kinds, most in ((features, count), ([it for it in features if it.is_of_start], 1)):
        rules = _Search(np.array([it.values for it in kinds]), wanted).rules() if kinds else ()
        for rule in sorted(rules, key=lambda it: -it.score):
            sources = {kinds[term.feature].source for term in rule.terms}
            if most and rule.score >= _LEAST_SCORE and used.isdisjoint(sources):
                used, most = used | sources, most - 1
                sign, word = (-1, " or ") if rule.is_either else (1, " and ")
                yield word.join(
                    kinds[it.feature].beyond(it.sign * sign, it.limit) for it in rule.terms
                )


def _once_each(episodes: Recording) -> Recording:
    """The last episode of each start, since its copies would confirm any chance finding.

    If all have one start, they are independent trials of it.
    """
    latest = {origin or at: at for at, origin in enumerate(origins_of(episodes))}
    return episodes[sorted(latest.values())] if len(latest) > 1 else episodes


def explain(episodes: Recording, condition: str, count: int) -> list[Reason]:
    whole_number("count", count)
    episodes, holds = _finished(_once_each(episodes), condition)
    if min(holds.sum(), (~holds).sum()) < _FEWEST:
        raise InputError(
            f"{holds.sum():,} of {len(holds):,} finished episodes with different starts meet the "
            f"condition. To tell them apart takes at least {_FEWEST} of each kind."
        )
    # Every other one of each kind is searched, in a random order that is always the same.
    order = np.random.default_rng(0).permutation(len(holds))
    order = order[np.argsort(holds[order], kind="stable")]
    is_searched = np.zeros(len(holds), bool)
    for kind in np.split(order, [(~holds).sum()]):
        is_searched[kind[::2][: _MOST_SEARCHED // 2]] = True
    features = features_of(episodes[is_searched], condition)
    candidates = list(_candidates(features, holds[is_searched], count))
    unseen, wanted, found = places_of(episodes[~is_searched]), holds[~is_searched], []
    for text in candidates:
        picked = query.matching(unseen, text)
        hits, score = (picked & wanted).sum(), _score(picked, wanted)
        by_chance = stats.hypergeom.sf(hits - 1, len(wanted), wanted.sum(), picked.sum())
        if score >= _LEAST_SCORE and by_chance < inference.LEVEL / (count + 1):
            shares = (hits / picked.sum(), hits / wanted.sum(), wanted.mean())
            found.append((score, Reason(text, *map(float, shares), len(wanted))))  # type: ignore[call-arg,arg-type]
    return [reason for _, reason in sorted(found, key=lambda it: -it[0])]
