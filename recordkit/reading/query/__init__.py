"""The query language, which docs/finding.md describes."""

from __future__ import annotations

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.errors import InputError
from recordkit.reading.query.names import Names
from recordkit.reading.query.scopes import EpisodeScope
from recordkit.reading.query.syntax import MAX_LENGTH, Call, Name, Node, QueryError, parse
from recordkit.reading.query.values import Value, truth
from recordkit.store.index import Places

_KNOWN_AT_START = ("seed", "env", "number", "global_step", "start_time")


def evaluate(places: Places, query: str, inside: str | None = None) -> Array:
    """A query's value for each episode, as the argument of the function ``inside`` if given."""
    if not isinstance(query, str):
        raise InputError(f"A query is text, such as 'length > 100', got {query!r}.")
    try:
        tree = parse(query)
        return EpisodeScope(places).column(Call(0, inside, tree) if inside else tree)
    except QueryError as error:
        problem = error.problem + Names(places.shards).advice_on_quotes(query[:MAX_LENGTH])
        raise type(error)(problem, error.position, query) from None


def matching(places: Places, query: str) -> Array:
    """Whether a condition holds for each episode. An empty condition holds for all."""
    if isinstance(query, str) and not query.strip():
        return np.ones(len(places), bool)
    return truth(Value(evaluate(places, query)))


def may_read_outcome(places: Places, query: str) -> bool:
    """Whether a query reads anything that is only settled after an episode's first action."""
    names = Names(places.shards)

    def reads(node: Node, is_first_step: bool) -> bool:
        if isinstance(node, Name):
            if key := names.keys.get(node.text):
                return not (is_first_step and ("next", *key) in names.keys.values())
            full = names.full(node.text) or node.text
            return full not in _KNOWN_AT_START and not full.startswith("metadata.")
        if isinstance(node, Call):
            return reads(node.argument, is_first_step or node.function == "first")
        return any(reads(operand, is_first_step) for operand in getattr(node, "operands", ()))

    return bool(query.strip()) and reads(parse(query), is_first_step=False)


def successes(places: Places, at_any_step: bool = False) -> Array | None:
    """1, 0 or NaN for each episode, or None if no key or label says whether it succeeded."""
    success = EpisodeScope(places).success(at_any_step)
    return None if success is None else success.data[:, 0]
