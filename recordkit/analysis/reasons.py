"""``Recording.explain`` and ``Recording.rate``: what sets some episodes apart, and when."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import stats

from recordkit._base.dtypes import FLAGS, SUCCESS_KEYS, Array, Key, key_names, without_next
from recordkit.analysis import inference
from recordkit.errors import InputError, whole_number
from recordkit.reading import query
from recordkit.reading.facts import origins_of, places_of, ran_to_the_end
from recordkit.reading.meanings import mentions_reward
from recordkit.reading.query.names import Names
from recordkit.reading.query.syntax import names_in, parse, spelled_name, spelled_text
from recordkit.reading.tables import MOST_COLUMNS, entry_names

if TYPE_CHECKING:
    from recordkit.reading.recording import Recording

_MOST_TEXTS = 32
_BOOKKEEPING = (*FLAGS, "is_init", "step_count", "traj_ids", "traj_count")


class Feature(NamedTuple):
    """A query with its value in each episode. ``source`` is the entry or label that it reads."""

    query: str
    values: Array
    source: str
    is_of_start: bool
    is_condition: bool = False

    def beyond(self, sign: int, limit: float) -> str:
        """The query that this feature is above ``limit``, or below it if ``sign`` is -1."""
        if self.is_condition:
            return self.query if sign > 0 else f"not {self.query}"
        if not np.nansum(self.values % 1):
            whole = math.floor(limit) + 1 if sign > 0 else math.ceil(limit) - 1
            return f"{self.query} {'>=' if sign > 0 else '<='} {whole}"
        return f"{self.query} {'>' if sign > 0 else '<'} {limit}"


def _features_of(episodes: Recording, condition: str) -> list[Feature]:
    """The features to search, without those that restate the condition, return or length."""
    named = _named_in(episodes, condition)
    features = [
        feature
        for feature in (*_of_steps(episodes), *_of_labels(episodes))
        if feature.source not in named and len(np.unique(feature.values)) > 1
    ]
    if not features:
        return []
    ranks = stats.rankdata([np.nan_to_num(feature.values) for feature in features], axis=1)
    restates = np.zeros(len(features), bool)
    for outcome in map(episodes.values, ("return", "length")):
        outcome_ranks = stats.rankdata(np.nan_to_num(outcome))
        # A yes or no that decides the return is a cause, and not the return under another name.
        if len(np.unique(outcome_ranks)) > 2:
            with np.errstate(all="ignore"):
                agreement = stats.zscore(ranks, axis=1) @ stats.zscore(outcome_ranks)
                restates |= np.abs(agreement) > 0.9999 * len(outcome_ranks)
    timed_out = episodes.values("end = truncated")
    restates |= [np.array_equal(f.values, timed_out) and not f.is_of_start for f in features]
    return list(itertools.compress(features, ~restates))


def _source(key: Key, entry: int) -> str:
    return f"{without_next(key)} {entry}"


def _named_in(episodes: Recording, condition: str) -> set[str]:
    """The sources that the condition itself reads."""
    names, sources = Names(episodes._places.shards), {"label.original_return"}
    for name in names_in(parse(condition)):
        sources |= {names.full(name.text) or "", f"label.{name.text}"}
        if (key := names.keys.get(name.text, ())) in episodes.schema:
            shape = episodes.schema[key].shape
            entries = names.entries(name, key, names.first_shard_with(key), shape)
            chosen = range(math.prod(shape)) if entries is None else entries.tolist()
            sources |= {_source(key, entry) for entry in chosen}
    return sources


def _of_steps(episodes: Recording) -> Iterator[Feature]:
    schema, names, meanings = episodes.schema, key_names(episodes.schema), episodes[0]._meanings
    for key, info in schema.items():
        plain = without_next(key)
        is_outcome = key in (*SUCCESS_KEYS, *meanings.rewards) or mentions_reward(key)
        is_small = not info.varies and 0 < math.prod(info.shape) <= MOST_COLUMNS
        if is_outcome or key[-1] in _BOOKKEEPING or plain in meanings.pictures or "`" in names[key]:
            continue
        if not is_small or info.dtype.kind not in "biuf":
            continue
        # An observation is read at the start, and from then on as the steps give it.
        is_start = key == plain and ("next", *key) in schema
        functions = ("first",) if is_start else ("last", "min", "max")
        for function, table in _reduced(episodes, key, functions).items():
            for entry, index in enumerate(entry_names(episodes, key)):
                text = f"{function}({spelled_name(names[key])}{index})"
                source = _source(key, entry)
                yield Feature(text, table[:, entry], source, is_start, info.dtype == bool)


def _reduced(episodes: Recording, key: Key, functions: tuple[str, ...]) -> dict[str, Array]:
    """For each function, a table ``[episodes, entries]`` of its result over the key's steps."""
    shape = (len(episodes), math.prod(episodes.schema[key].shape))
    tables = {name: np.full(shape, np.nan) for name in functions}
    is_new = np.ones(len(episodes), bool)
    for block in episodes.blocks([key]):
        values = block[key].reshape(len(block), -1)
        if np.ma.isMaskedArray(values):
            values = np.ma.filled(values.astype(float), np.nan)
        firsts = np.flatnonzero(np.diff(block.episode, prepend=-1))
        at = block.episode[firsts]
        if "first" in tables:
            tables["first"][at[is_new[at]]], is_new[at] = values[firsts[is_new[at]]], False
            continue
        tables["last"][at] = values[np.append(firsts[1:], len(values)) - 1]
        for name, merge in (("min", np.fmin), ("max", np.fmax)):
            tables[name][at] = merge(tables[name][at], merge.reduceat(values, firsts))
    return {name: table.clip(-1e300, 1e300) for name, table in tables.items()}


def _of_labels(episodes: Recording) -> Iterator[Feature]:
    for name, column in episodes.labels.items():
        source, kinds = f"label.{name}", set(map(type, column)) - {type(None)}
        text = f"label.{spelled_name(name)}"
        if "`" in name or name == "success":
            continue
        if str not in kinds:
            values = episodes.values(text).astype(float)
            is_flag = kinds == {bool}
            yield Feature(text, np.nan_to_num(values) if is_flag else values, source, True, is_flag)
            continue
        words = Counter(word for word in column if isinstance(word, str) and spelled_text(word))
        for word, count in words.most_common(_MOST_TEXTS):
            if count > 1:
                values = (column == word).astype(float)
                yield Feature(f"{text} = {spelled_text(word)}", values, source, True, True)


_MOST_SEARCHED, _FEWEST, _FIRST_TERMS = 5000, 6, 8
# The least correlation that a reason has with the condition.
_LEAST_SCORE = 0.2


@dataclass(frozen=True)
class Reason:
    """A query that sets apart the episodes which meet a condition, as ``explain`` returns it.

    Attributes:
        query: the text of the query, which ``Recording.where`` accepts.
        precision: of the episodes that the query picks, the share that meet the condition.
        recall: of the episodes that meet the condition, the share that the query picks.
        base_rate: the share of all episodes that meet the condition.
        tested: how many episodes those figures are from. The search did not see them.
    """

    query: str
    precision: float
    recall: float
    base_rate: float
    tested: int


class Rate(tuple[Array, Array]):
    """The pair of arrays ``(steps, share)`` that ``Recording.rate`` returns.

    Each point has a 95% interval from ``low`` to ``high``, and ``episodes`` has the number of
    episodes behind it.
    """

    low: Array
    high: Array
    episodes: Array


def _finished(episodes: Recording, condition: str) -> tuple[Recording, Array]:
    episodes = episodes[ran_to_the_end(episodes)]
    return episodes, query.matching(places_of(episodes), condition)


def rate(episodes: Recording, condition: str, points: int) -> Rate:
    """See ``Recording.rate``. Episodes that began at the same step always share a point."""
    episodes, holds = _finished(episodes.sort("step"), condition)
    steps, edges = episodes.values("step"), [0]
    least = -(-len(steps) // whole_number("points", points))
    while edges[-1] < len(steps):
        last = steps[min(edges[-1] + least, len(steps)) - 1]
        edges.append(int(steps.searchsorted(last, "right")))
    parts = [slice(*pair) for pair in itertools.pairwise(edges)]
    result = Rate(np.array([column[part].mean() for part in parts]) for column in (steps, holds))
    intervals = [inference.share_interval(holds[part].sum(), len(holds[part])) for part in parts]
    (result.low, result.high), result.episodes = np.reshape(intervals, (-1, 2)).T, np.diff(edges)
    return result


class _Term(NamedTuple):
    """A feature's values above ``limit``, or for ``sign`` -1 below it."""

    feature: int
    sign: int
    limit: float


class _Rule(NamedTuple):
    """One or two terms that must all be true, or with ``is_either`` must not all be true."""

    score: float
    terms: tuple[_Term, ...]
    is_either: bool


def _correlation(hits: Array, picked: Array, wanted: int, total: int) -> Array:
    """Matthews's correlation of picked with wanted. Unlike F1, it is 0 for picking all."""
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
        """Yield each feature's best term to add to a rule that picked ``among``, best first."""
        picked, hits = (
            (mask[self._order] & self._is_known).cumsum(1, dtype=np.int32)
            for mask in (among, among & wanted)
        )
        sides = (hits, picked), (hits[:, -1:] - hits, picked[:, -1:] - picked)
        scores = np.concatenate(
            [
                _correlation(*side, wanted.sum(), len(wanted))[:, :-1] * self._has_gap
                for side in sides
            ],
            1,
        )
        best = scores.argmax(1)
        for feature in np.argsort(-scores.max(1), kind="stable").tolist():
            is_above, at = divmod(int(best[feature]), len(wanted) - 1)
            limit = float(self._sorted[feature, at : at + 2].mean())
            yield scores[feature, best[feature]], _Term(feature, 2 * is_above - 1, limit)

    def rules(self) -> Iterator[_Rule]:
        """Yield good rules. A second term costs about what chance would add to the score."""
        everyone, cost = np.ones(len(self._wanted), bool), 0.02 + len(self._wanted) ** -0.5
        for is_either, wanted in ((False, self._wanted), (True, ~self._wanted)):
            for alone, first in itertools.islice(self._best_terms(wanted, everyone), _FIRST_TERMS):
                if not is_either:
                    yield self._rounded(_Rule(alone, (first,), False))
                second = next(self._best_terms(wanted, self._holds(first)))[1]
                # Beside the second term, the first may have a different best limit.
                terms = self._best_terms(wanted, self._holds(second))
                score, first = next(pair for pair in terms if pair[1].feature == first.feature)
                if score - cost > max(alone, _score(self._holds(second), wanted)):
                    rule = self._rounded(_Rule(score, (first, second), is_either))
                    yield rule._replace(score=score - cost)

    def _rounded(self, rule: _Rule) -> _Rule:
        """Round the rule's limits to the fewest digits that score about as well."""
        for digits in range(2, 17):
            terms = tuple(t._replace(limit=float(f"{t.limit:.{digits}g}")) for t in rule.terms)
            picked = np.logical_and.reduce([self._holds(term) for term in terms])
            if _score(picked, self._wanted != rule.is_either) >= rule.score - 0.005:
                break
        return rule._replace(terms=terms)


def _candidates(features: list[Feature], wanted: Array, count: int) -> Iterator[str]:
    """Yield the best queries that share no source, and then the best about the start alone.

    How an episode ends tells most about it, but how it began may be the cause.
    """
    used: set[str] = set()
    for pool, most in ((features, count), ([f for f in features if f.is_of_start], 1)):
        rules = _Search(np.array([f.values for f in pool]), wanted).rules() if pool else ()
        for rule in sorted(rules, key=lambda rule: -rule.score):
            sources = {pool[term.feature].source for term in rule.terms}
            if most and rule.score >= _LEAST_SCORE and used.isdisjoint(sources):
                used, most = used | sources, most - 1
                sign, word = (-1, " or ") if rule.is_either else (1, " and ")
                yield word.join(
                    pool[term.feature].beyond(term.sign * sign, term.limit) for term in rule.terms
                )


def _one_per_start(episodes: Recording) -> Recording:
    """Keep the last episode of each start, since repeats would confirm any chance finding.

    If all the episodes have the same start, they are independent trials of it, and all are kept.
    """
    latest = {origin or at: at for at, origin in enumerate(origins_of(episodes))}
    return episodes[sorted(latest.values())] if len(latest) > 1 else episodes


def explain(episodes: Recording, condition: str, count: int) -> list[Reason]:
    whole_number("count", count)
    episodes, holds = _finished(_one_per_start(episodes), condition)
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
    features = _features_of(episodes[is_searched], condition)
    candidates = list(_candidates(features, holds[is_searched], count))
    unseen, wanted, scored = places_of(episodes[~is_searched]), holds[~is_searched], []
    for text in candidates:
        picked = query.matching(unseen, text)
        hits, score = (picked & wanted).sum(), _score(picked, wanted)
        by_chance = stats.hypergeom.sf(hits - 1, len(wanted), wanted.sum(), picked.sum())
        if score >= _LEAST_SCORE and by_chance < inference.LEVEL / (count + 1):
            precision, recall = float(hits / picked.sum()), float(hits / wanted.sum())
            reason = Reason(text, precision, recall, float(wanted.mean()), len(wanted))
            scored.append((score, reason))
    return [reason for _, reason in sorted(scored, key=lambda pair: -pair[0])]
