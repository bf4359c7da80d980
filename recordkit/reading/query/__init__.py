"""Applies a query to some episodes. docs/finding.md describes the language."""

from __future__ import annotations

import math

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.errors import InputError
from recordkit.reading.query.names import Names
from recordkit.reading.query.scopes import EpisodeScope
from recordkit.reading.query.syntax import (
    MAX_LENGTH,
    Call,
    Chain,
    Constant,
    Name,
    Node,
    QueryError,
    names_in,
    parse,
)
from recordkit.reading.query.values import COMPARISONS, Value, number_in, truth
from recordkit.store.index import Places

_KNOWN_AT_START = ("seed", "env", "number", "global_step", "start_time")
# The comparisons in which an extreme passes a limit, when the extreme is on the left.
_PASSES = {"max": (">", ">="), "min": ("<", "<=")}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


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


def completions(places: Places) -> list[tuple[str, str]]:
    """What a query on these episodes can name, as it must be written, each with its kind."""
    return Names(places.shards).completions(successes(places.take(slice(1))) is not None)


def step_in_question(episode: Places, query: str) -> int | None:
    """The step of one episode that a query is about, such as where ``max(x) > 3`` first holds."""
    if not query.strip():
        return None
    evaluate(episode, query)  # Only to raise an error that points at any mistake.
    return _relevant_step(EpisodeScope(episode), parse(query))


def _relevant_step(scope: EpisodeScope, node: Node) -> int | None:
    """The step that ``node`` is about in the scope's one episode: the earliest, if several.

    A value under "next" belongs to the step that the action reached, as in a picture's caption.
    """
    if isinstance(node, Call):
        return _of_call(scope, node)
    if not isinstance(node, Chain):
        return None
    operands = list(node.operands)
    if node.operators[0] == "or":
        operands = [operand for operand in operands if truth(Value(scope.column(operand)))[0]]
    steps = [_crossing(scope, node)] if node.operators[0] in COMPARISONS else []
    steps += [_relevant_step(scope, operand) for operand in operands]
    return min((step for step in steps if step is not None), default=None)


def _of_call(scope: EpisodeScope, call: Call) -> int | None:
    function, inner = call.function, call.argument
    if function in ("any", "first_step"):
        return _first_step_where(scope, inner)
    if function == "nonfinite":
        return _first_step_where(scope, call)
    if function in _PASSES:
        return _first_beyond(scope, inner, _PASSES[function][1], call)
    if function == "last":
        return int(scope.column(Name(0, "length", (), False))[0]) - 1 + _reads_next(scope, inner)
    if function == "not" and isinstance(inner, Call) and inner.function == "all":
        return _first_step_where(scope, Call(0, "not", inner.argument))
    return _relevant_step(scope, inner) if function in ("not", "-", "abs") else None


def _crossing(scope: EpisodeScope, chain: Chain) -> int | None:
    """For ``max(x) > 3``, the first step at which ``x > 3``."""
    (left, right), sign = chain.operands[:2], chain.operators[0]
    for extreme, passing, limit in ((left, sign, right), (right, _MIRRORED.get(sign, ""), left)):
        if isinstance(extreme, Call) and passing in _PASSES.get(extreme.function, ()):
            return _first_beyond(scope, extreme.argument, passing, limit)
    return None


def _first_beyond(scope: EpisodeScope, inner: Node, sign: str, limit: Node) -> int | None:
    [number] = scope.column(limit).tolist()
    bound = Constant(0, number_in(number))
    return _first_step_where(scope, Chain(0, (inner, bound), (sign,)))


def _first_step_where(scope: EpisodeScope, condition: Node) -> int | None:
    step = scope.column(Call(0, "first_step", condition))[0]
    return None if math.isnan(step) else int(step) + _reads_next(scope, condition)


def _reads_next(scope: EpisodeScope, node: Node) -> bool:
    return any(scope.names.keys.get(name.text, ("",))[0] == "next" for name in names_in(node))
