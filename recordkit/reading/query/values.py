"""The values that a query computes with, and its operators."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping
from fractions import Fraction
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from recordkit._base.dtypes import Array, is_float
from recordkit.reading.query.syntax import QueryError, spelled_number

COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "!=": operator.ne,
}
_ARITHMETIC = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide}
# From here on, float64 cannot hold every whole number.
_LARGE = 2.0**53
# Each float dtype that is narrower than float64, with the rows whose values were stored in it.
Precision = Mapping[np.dtype[Any], Array | bool]


class Value(NamedTuple):
    """The value of a part of a query, with a row for each episode or step, or one for all.

    ``data`` is ``[rows, entries]``. A missing value is NaN, or None among text. ``present`` tells
    it from a NaN that was recorded.
    """

    data: Array
    present: Array | bool = True
    precision: Precision = MappingProxyType({})
    # ``data`` as Python numbers, if it has an integer that is too large for a float.
    exact: Array | None = None
    # Whether a person wrote it, in the query or as a label, so that it has no dtype of its own.
    is_written: bool = False
    # For a label or an entry of the metadata, every text that it has in the whole recording.
    texts: Collection[str] | None = None

    @property
    def is_text(self) -> bool:
        return bool(self.data.dtype == object)

    def has_text(self, text: str) -> bool:
        return self.is_text and text in (self.data if self.texts is None else self.texts)

    def take(self, rows: Array) -> Value:
        """The value of some rows, in which none counts as missing."""
        precision = {
            dtype: has if isinstance(has, bool) else has[rows]
            for dtype, has in self.precision.items()
        }
        exact = None if self.exact is None else self.exact[rows]
        return self._replace(data=self.data[rows], present=True, precision=precision, exact=exact)


def constant(value: float | str) -> Value:
    data = np.full((1, 1), value, object)
    return (Value(data) if isinstance(value, str) else of_numbers(data))._replace(is_written=True)


def of_numbers(data: Array, present: Array | bool = True) -> Value:
    """Make a value from numbers of any dtype, or from an object array of Python numbers."""
    floats = data.astype(np.float64, copy=False)
    may_be_large = data.dtype == object or (data.dtype.kind in "iu" and data.dtype.itemsize == 8)
    if may_be_large and any(not isinstance(item, float) for item in data[abs(floats) >= _LARGE]):
        return Value(floats, present, exact=data.astype(object))
    return Value(floats, present)


def precision_of(dtype: np.dtype[Any]) -> Precision:
    return {dtype: True} if is_float(dtype) and dtype.itemsize < 8 else {}


def number_in(item: object) -> float:
    """The number that a label or a JSON value is, or that it spells as "1e-4" does. Else NaN."""
    number = spelled_number(item) if isinstance(item, str) else item
    if isinstance(number, float) or (isinstance(number, int) and abs(number) < 1e308):
        return number
    return np.nan


def _numbers_in(items: Array) -> Array:
    return np.asarray(np.frompyfunc(number_in, 1, 1)(items))


_whole_as_int = np.frompyfunc(lambda x: int(x) if type(x) is float and x % 1 == 0 else x, 1, 1)


def as_objects(data: Array) -> Array:
    """Convert to Python numbers, with ints for whole ones, so that arithmetic is exact."""
    return np.asarray(_whole_as_int(data))


def of_objects(items: Array, everything: Collection[object]) -> Value:
    """Make a value from labels or entries of the metadata.

    ``everything`` has all values of that name in the recording. The result is numeric only if they
    all are, so that a query means the same on any selection.
    """
    kinds = set(map(type, everything)) - {type(None)}
    present = np.not_equal(items, np.array(None))
    if kinds and kinds <= {bool, int, float}:
        return of_numbers(_numbers_in(items[:, None]), present)._replace(is_written=True)
    texts = {item for item in everything if isinstance(item, str)}
    return Value(items[:, None], present, is_written=True, texts=texts)


def _as_numbers(value: Value) -> Value:
    if not value.is_text:
        return value._replace(data=value.data.astype(np.float64, copy=False))
    parsed = of_numbers(_numbers_in(value.data))
    return value._replace(data=parsed.data, exact=parsed.exact, texts=None)


def numbers(value: Value, position: int) -> Value:
    """Convert a value to floats. Text among numbers becomes NaN, and text alone is an error."""
    converted = _as_numbers(value)
    is_no_number = value.is_text and np.isnan(converted.data).all()
    if is_no_number and any(isinstance(item, str) for item in value.data.flat):
        raise QueryError("this is text, where a number is needed.", position)
    return converted


def entries(value: Value) -> Array:
    """A value's data, as Python numbers if floats would round it."""
    return value.data if value.exact is None else value.exact


def column(value: Value) -> Array:
    """Each row's first entry, for the user. Large integers come as int64, or else as objects."""
    if value.exact is None:
        return value.data[:, 0]
    items = [float(x) if isinstance(x, Fraction) else x for x in value.exact[:, 0].tolist()]
    if all(isinstance(item, int) and abs(item) < 2**63 for item in items):
        return np.array(items, np.int64)
    return np.array([item if item == item else None for item in items], object)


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


def signed(function: str, value: Value) -> Value:
    """The negative or the absolute value of numbers."""
    apply = np.negative if function == "-" else np.abs
    exact = None if value.exact is None else apply(value.exact)
    return value._replace(data=apply(value.data), exact=exact)


def _snapped(value: Value, other: Value) -> Value:
    """Replace a written number by the other value wherever only rounding separates the two.

    So a float32 0.3 equals 0.3, as in numpy. So does every number between the two, such as a mean,
    which could otherwise exceed 0.3 where the maximum does not.
    """
    if not (value.is_written and other.precision) or value.is_text:
        return value
    written, seen, is_same = value.data, _as_numbers(other).data, np.array(False)
    for dtype, rows in other.precision.items():
        rounded = written.astype(dtype).astype(np.float64)
        rounded = np.where(np.isfinite(rounded), rounded, written)
        if (rounded != written).any():
            low, high = np.minimum(written, rounded), np.maximum(written, rounded)
            is_same = is_same | ((low <= seen) & (seen <= high) & np.reshape(rows, (-1, 1)))
    return of_numbers(np.where(is_same, seen, entries(value))) if is_same.any() else value


def calculated(sign: str, left: Value, right: Value) -> Value:
    """Apply an arithmetic operator. All but division are exact for large integers."""
    precision = dict(left.precision)
    for dtype, rows in right.precision.items():
        precision[dtype] = precision.get(dtype, False) | rows
    present, is_written = left.present & right.present, left.is_written and right.is_written
    if sign == "+" and precision:
        sign, right = "-", signed("-", right)
    if sign == "-":  # So that x - 0.3 is 0 where x = 0.3.
        left, right = _snapped(left, right), _snapped(right, left)
    result = _ARITHMETIC[sign](left.data, right.data)
    if sign != "/" and not (left.exact is None and right.exact is None):
        exact = _ARITHMETIC[sign](as_objects(entries(left)), as_objects(entries(right)))
        result = np.where(abs(result) < 1e308, exact, result)
    return of_numbers(result, present)._replace(precision=precision, is_written=is_written)


def _fraction(total: int | float | Fraction, count: int) -> float | Fraction:
    if not count or isinstance(total, float):
        return total / count if count else np.nan
    return Fraction(total, count) if total % count else total // count


def mean(total: Array, count: Array | int, low: Array, high: Array) -> Array:
    """``total / count``, clipped to the values' range, which rounding could carry it past."""
    if total.dtype == object:
        return np.asarray(np.frompyfunc(_fraction, 2, 1)(total, count))
    return np.where(np.isfinite(total), np.clip(total / count, low, high), total / count)


def compared(sign: str, left: Value, right: Value) -> Array:
    """Compare as Python does, except that text that spells a number is ordered as that number."""
    test, (left, right) = COMPARISONS[sign], (_snapped(left, right), _snapped(right, left))
    if sign in ("=", "!=") or not (left.is_text or right.is_text):
        result = test(entries(left), entries(right))
        if left.is_text and right.is_text:  # Two that are missing are not equal.
            result = np.where(np.equal(left.data, np.array(None)), sign == "!=", result)
        return np.asarray(result, bool)

    def ordered(a: Any, b: Any) -> bool:
        x, y = (item if isinstance(item, Fraction) else number_in(item) for item in (a, b))
        is_text = isinstance(a, str) and isinstance(b, str) and (x != x or y != y)
        return bool(test(a, b) if is_text else test(x, y))

    return np.asarray(np.frompyfunc(ordered, 2, 1)(entries(left), entries(right)), bool)
