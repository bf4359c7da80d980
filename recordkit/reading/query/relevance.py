"""Finds the step of an episode that a query is about."""

from __future__ import annotations

import math

from recordkit.reading.query.scopes import EpisodeScope
from recordkit.reading.query.syntax import Call, Chain, Constant, Name, Node, names_in
from recordkit.reading.query.values import COMPARISONS, Value, number_in, truth

# The comparisons in which an extreme passes a limit, when the extreme is on the left.
_PASSES = {"max": (">", ">="), "min": ("<", "<=")}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


def relevant_step(scope: EpisodeScope, node: Node) -> int | None:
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
    steps += [relevant_step(scope, operand) for operand in operands]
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
    return relevant_step(scope, inner) if function in ("not", "-", "abs") else None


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
