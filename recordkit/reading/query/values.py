"""The values that a query computes with, and its operators."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.reading.query.syntax import QueryError

COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "!=": operator.ne,
}
ARITHMETIC = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide}


class Value(NamedTuple):
    """The value of a part of a query, with a row for each episode or step, or one for all.

    ``data`` is ``[rows, entries]``. A missing value is NaN, or None among text. ``present`` tells
    it from a NaN that was recorded.
    """

    data: Array
    present: Array | bool = True
    # The narrower float that it was stored as, to which a constant beside it is rounded.
    precision: np.dtype[Any] | None = None
    # The same as Python's numbers, if any is too large for a float.
    exact: Array | None = None

    @property
    def is_text(self) -> bool:
        return bool(self.data.dtype == object)


def constant(value: float | str) -> Value:
    data = np.full((1, 1), value, object if isinstance(value, str) else np.float64)
    return Value(data, exact=np.full((1, 1), value, object) if type(value) is int else None)


def _number(item: Any) -> float:
    fits = isinstance(item, float) or (isinstance(item, int) and abs(item) < 1e308)
    return float(item) if fits else np.nan


def of_objects(items: Array, everything: Collection[Any]) -> Value:
    """Labels or entries of the metadata. They are numbers if ``everything`` of that name is."""
    kinds = set(map(type, everything)) - {type(None)}
    present = np.not_equal(items, np.array(None))
    if not (kinds and kinds <= {bool, int, float}):
        return Value(items[:, None], present)
    data = np.fromiter(map(_number, items), np.float64, len(items))[:, None]
    return Value(data, present, exact=items[:, None] if (abs(data) >= 2**53).any() else None)


def numbers(value: Value, position: int) -> Array:
    if not value.is_text:
        return value.data.astype(np.float64, copy=False)
    found = np.vectorize(_number, [np.float64])(value.data)
    if np.isnan(found).all() and any(isinstance(item, str) for item in value.data.flat):
        raise QueryError("this is text, where a number is needed.", position)
    return np.asarray(found)


def truth(value: Value) -> Array:
    """Zero, NaN, empty text and what is missing are false."""
    data = value.data
    if value.is_text:
        return np.asarray(np.vectorize(bool, [bool])(data))
    return data if data.dtype == bool else np.asarray((data != 0) & (data == data))


def check_sizes(left: Value, right: Value, position: int) -> None:
    sizes = left.data.shape[1], right.data.shape[1]
    if sizes[0] != sizes[1] and 1 not in sizes:
        raise QueryError(f"this has {sizes[1]} values a step, beside {sizes[0]}.", position)


def rounded_as(value: Value, other: Value) -> Value:
    """As numpy does, so that a float32 0.1 is not more than 0.1."""
    if other.precision is None or value.is_text:
        return value
    rounded = value.data.astype(other.precision).astype(np.float64)
    return value._replace(data=np.where(np.isinf(rounded), value.data, rounded))


def compared(sign: str, left: Value, right: Value) -> Array:
    """As in Python, but that text is neither less nor more than what is no text."""
    test = COMPARISONS[sign]
    if left.exact is not None and right.exact is not None and sign in ("=", "!="):
        return np.asarray(test(left.exact, right.exact), bool)
    if sign in ("=", "!=") or not (left.is_text or right.is_text):
        result = test(left.data, right.data)
        if left.is_text and right.is_text:  # Two that are missing are not equal.
            result = np.where(np.equal(left.data, np.array(None)), sign == "!=", result)
        return np.asarray(result, bool)

    def ordered(a: Any, b: Any) -> bool:
        is_text = isinstance(a, str) and isinstance(b, str)
        return bool(test(a, b) if is_text else test(_number(a), _number(b)))

    return np.asarray(np.vectorize(ordered, [bool])(left.data, right.data))
