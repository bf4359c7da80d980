"""Evaluates a query's tree with numpy: for all episodes at once, and their steps in blocks."""

from __future__ import annotations

import abc
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from recordkit._base.dtypes import SUCCESS_KEYS, Array, Key, key_name
from recordkit.reading.query import values
from recordkit.reading.query.names import Names, field, label_column
from recordkit.reading.query.syntax import (
    REDUCTIONS,
    Call,
    Chain,
    Constant,
    Discounted,
    Name,
    Node,
    QueryError,
    names_in,
    nearest,
)
from recordkit.reading.query.values import Value, numbers, truth
from recordkit.store.format import ENDINGS, TERMINATED, TRUNCATED
from recordkit.store.index import Places, StepIndex, groups
from recordkit.store.labels import Label
from recordkit.store.shard import Shard
from recordkit.store.steps import Steps

_BLOCK_STEPS, _BLOCK_VALUES = 1 << 16, 1 << 20
# How two values are merged, and the value to begin with. fmin and fmax pass over NaN.
_MERGES: dict[str, tuple[np.ufunc, float]] = {
    "min": (np.fmin, np.nan),
    "max": (np.fmax, np.nan),
    "sum": (np.add, 0.0),
    "any": (np.logical_or, False),
    "all": (np.logical_and, True),
    "nonfinite": (np.logical_or, False),
    "first_step": (np.fmin, np.nan),
}
# The merges for arrays of Python numbers, which keep integers that are too large for floats exact.
_EXACT_MERGES: dict[str, tuple[Any, Any]] = {
    "min": (np.frompyfunc(lambda a, b: b if a != a or b < a else a, 2, 1), np.nan),
    "max": (np.frompyfunc(lambda a, b: b if a != a or b > a else a, 2, 1), np.nan),
    "sum": (np.add, 0),
}
_ANSWERS = dict.fromkeys(("yes", "y", "true", "1"), 1.0)
_ANSWERS |= dict.fromkeys(("no", "n", "false", "0"), 0.0)
_PARTS_OF_MEAN = ("sum", "min", "max")
_OF_NUMBERS = ("mean", *_PARTS_OF_MEAN)


class _Scope(abc.ABC):
    """The part of evaluating a query's tree that is the same for episodes and for steps."""

    names: Names

    @abc.abstractmethod
    def _name(self, name: Name) -> Value: ...

    @abc.abstractmethod
    def _reduce(self, call: Call) -> Value: ...

    def _discrete_names(self, node: Node) -> list[str]:
        """The names of the values that a discrete key takes, if the node gives such values."""
        key = self._discrete_key(node)
        return [] if key is None or self.names.is_one_hot(key) else self.names.value_names(key)

    def _discrete_key(self, node: Node) -> Key | None:
        while isinstance(node, Call) and node.function in ("first", "last", "min", "max"):
            node = node.argument
        return self.names.keys.get(node.text) if isinstance(node, Name) else None

    def _with_one_hot(self, chain: Chain) -> Chain:
        """For a one-hot key, ``action = right`` means ``action[right] = 1``."""
        left, right = chain.operands[:2]
        key = self._discrete_key(left)
        word = getattr(right, "value", None) or getattr(right, "text", None)
        if chain.operators not in (("=",), ("!=",)) or not (key and self.names.is_one_hot(key)):
            return chain
        if word not in self.names.value_names(key):
            return chain

        def indexed(node: Node) -> Node:
            if isinstance(node, Name):
                return replace(node, index=(*node.index, str(word)), is_bare=False)
            assert isinstance(node, Call)
            return replace(node, argument=indexed(node.argument))

        return replace(chain, operands=(indexed(left), Constant(right.position, 1.0)))

    def value(self, node: Node) -> Value:
        if isinstance(node, Constant):
            return values.constant(node.value)
        if isinstance(node, Name):
            return self._name(node)
        if isinstance(node, Chain):
            is_comparison = node.operators[0] in values.COMPARISONS
            return self._compare(self._with_one_hot(node)) if is_comparison else self._combine(node)
        assert isinstance(node, Call)
        if node.function not in ("not", "-", "abs"):
            return self._reduce(node)
        inner = self.value(node.argument)
        if node.function == "not":
            return Value(~truth(inner), inner.present)
        return values.signed(node.function, numbers(inner, node.argument.position))

    def _combine(self, chain: Chain) -> Value:
        left = self.value(chain.operands[0])
        for sign, node in zip(chain.operators, chain.operands[1:], strict=True):
            right = self.value(node)
            values.check_sizes(left, right, node.position)
            if sign == "or":
                holds = truth(left) | truth(right)
                # One side that is true is enough, even where the other is missing.
                present: Any = left.present & right.present
                for side in () if present is True else (left, right):
                    present = present | (side.present & truth(side).any(1))
                left = Value(holds, present)
            elif sign == "and":
                left = Value(truth(left) & truth(right), left.present & right.present)
            else:
                operands = numbers(left, chain.position), numbers(right, node.position)
                left = values.calculated(sign, *operands)
        return left

    def _compare(self, chain: Chain) -> Value:
        left, result = self.value(chain.operands[0]), Value(np.ones((1, 1), bool))
        for sign, nodes in zip(chain.operators, itertools.pairwise(chain.operands), strict=True):
            right = self._right_side(left, *nodes)
            values.check_sizes(left, right, nodes[1].position)
            values.check_sizes(result, right, nodes[1].position)
            holds = self._holds(sign, left, right, *nodes)
            result, left = Value(result.data & holds, result.present & left.present), right
        return Value(result.data, result.present & left.present)

    def _right_side(self, left: Value, left_node: Node, node: Node) -> Value:
        """Evaluate a comparison's right side. A word may be text, and text may be a number."""
        discrete = [] if left.is_text else self._discrete_names(left_node)
        if isinstance(node, Name) and node.is_bare:
            is_typo = bool(discrete) and not self.names.is_known(node.text)
            if node.text in discrete or is_typo or (left.is_text and self._is_word(node, left)):
                node = Constant(node.position, node.text)
        if left.is_text or not (isinstance(node, Constant) and isinstance(node.value, str)):
            return self.value(node)
        try:
            number = discrete.index(node.value) if node.value in discrete else node.value
            return values.constant(float(number))
        except ValueError:
            hint = nearest(node.value, map(str, discrete))
            problem = f"{node.value!r} is text, but is compared with a number.{hint}"
            raise QueryError(problem, node.position) from None

    def _is_word(self, name: Name, text: Value) -> bool:
        """Whether a bare word that is compared with text is meant as text, and not as a name."""
        if name.text.startswith(("label.", "metadata.")):
            return False
        if not self._is_user_name(name.text):
            return True
        named = self.value(name)
        if not text.has_text(name.text):
            return bool(named.data.shape[1] != 1)
        texts = named.data.flat if named.texts is None else named.texts
        if named.is_text and any(isinstance(item, str) for item in texts):
            raise QueryError(
                f"{name.text!r} is a name, and also a value of what it is compared with. Write "
                f"`{name.text}` for the name, or '{name.text}' for the text.",
                name.position,
            )
        return True

    def _is_user_name(self, text: str) -> bool:
        """Whether the text names a value here, other than one of the fixed fields."""
        return self.names.full(text) in self.names.user_names

    def _holds(self, sign: str, left: Value, right: Value, left_node: Node, node: Node) -> Array:
        if sign in ("=", "!="):
            left, right = _as_spelled(left, left_node, right), _as_spelled(right, node, left)
        compares_with_nan = (
            isinstance(node, Constant) and not right.is_text and np.isnan(right.data).all()
        )
        if compares_with_nan:
            is_recorded = np.reshape(left.present, (-1, 1))
            is_nan = np.isnan(numbers(left, left_node.position).data) & is_recorded
            return np.asarray(is_nan != (sign == "!="))
        return values.compared(sign, left, right)


def _as_spelled(value: Value, node: Node, other: Value) -> Value:
    """A number such as 1.10 stands for its spelling, if the other side has that text."""
    spelling = node.spelling if isinstance(node, Constant) else ""
    return values.constant(spelling) if spelling and other.has_text(spelling) else value


class EpisodeScope(_Scope):
    """The evaluator outside any function over steps. It gives a row for each episode."""

    def __init__(self, places: Places) -> None:
        self.names, self._places = Names(places.shards), places
        self._cache: dict[Call | str, Value] = {}
        self._indexes: dict[tuple[Shard, bool], StepIndex] = {}

    def column(self, node: Node) -> Array:
        with np.errstate(all="ignore"):
            return np.broadcast_to(values.column(self.value(node)), len(self._places)).copy()

    def success(self, at_any_step: bool = False) -> Value | None:
        """Each episode's label ``success``, or else its success key at its last step, or None.

        An env may report success only when it happens. So a finished episode that reports nothing
        has failed, if other episodes of that env do report it.
        """
        keys = [name for name in map(key_name, SUCCESS_KEYS) if name in self.names.keys]
        function = "max" if at_any_step else "last"
        at_step = (Call(0, "all", Name(0, name, (), False)) for name in keys)
        answers = [self._reduce(Call(0, function, call)).data for call in at_step]
        if "label.success" in self.names.user_names and not at_any_step:
            labels = label_column(self._places, "success")
            answers.insert(0, np.array([*map(_yes_or_no, labels)], float).reshape(-1, 1))
        if keys:
            shards, ends = self._places.shards, field(self._places, "end_code")
            reports = [not set(SUCCESS_KEYS).isdisjoint(shard.schema) for shard in shards]
            envs = [str(shard.header.get("env")) for shard in shards]
            may_report = np.isin(envs, [*itertools.compress(envs, reports)])[self._places.shard]
            has_failed = may_report & np.isin(ends, (TERMINATED, TRUNCATED))
            answers.append(np.where(has_failed, 0, np.nan)[:, None])
        data = np.full((len(self._places), 1), np.nan)
        for answer in answers:
            data = np.where(np.isnan(data), answer, data)
        return Value(data, ~np.isnan(data[:, 0])) if answers else None

    def _discrete_names(self, node: Node) -> list[str]:
        is_success = isinstance(node, Name) and node.text.lower() == "success"
        return ["no", "yes"] if is_success else super()._discrete_names(node)

    def returns_to_go(self, call: Discounted) -> tuple[Array, Array]:
        """The discounted sum from each step on, and where each episode's sums begin.

        An episode with steps that are not stored has a single NaN.
        """
        from scipy.signal import lfilter

        if call not in self._cache:
            lengths, stored = field(self._places, "length"), np.diff(StepIndex(self._places).edges)
            is_whole = (lengths == stored) & (lengths > 0)
            edges = np.append(0, np.where(is_whole, lengths, 1).cumsum())
            sums = np.zeros(edges[-1])
            for episodes, scope, value in self._blocks(call):
                rewards = _within_steps("sum", value, call.argument.position).astype(float)
                rewards = np.broadcast_to(np.where(value.present, rewards, 0), len(episodes))
                is_used = is_whole[episodes]
                sums[(edges[episodes] + scope.steps.numbers)[is_used]] = rewards[is_used]
            for start, stop in itertools.pairwise(edges.tolist()):
                sums[start:stop] = lfilter([1], [1, -call.gamma], sums[start:stop][::-1])[::-1]
            sums[edges[:-1][~is_whole]] = np.nan
            self._cache[call], self._edges = Value(sums[:, None]), edges
        return self._cache[call].data, self._edges

    def _name(self, name: Name) -> Value:
        if name.text not in self._cache:
            is_success = name.text == "success" or (
                name.text.lower() == "success" and not self.names.is_known(name.text)
            )
            if is_success and (success := self.success()) is not None:
                self._cache[name.text] = success
            elif full := self.names.full(name.text):
                self._cache[name.text] = self.names.read(self._places, full)
            elif name.text in self.names.keys:
                raise QueryError(
                    f"{name.text!r} has a value at each step. Put it, or the condition on it, in "
                    "any(), all(), min(), max(), mean(), sum(), first() or last().",
                    name.position,
                )
            else:
                raise self.names.unknown(name, is_in_step=False)
        if name.index:
            raise QueryError(f"{name.text!r} is one value, which takes no index.", name.position)
        return self._cache[name.text]

    def _holds(self, sign: str, left: Value, right: Value, left_node: Node, node: Node) -> Array:
        field = self.names.full(left_node.text) if isinstance(left_node, Name) else None
        if field not in ("end", "worker") or not isinstance(node, Constant):
            return super()._holds(sign, left, right, left_node, node)
        text = str(node.value)
        if sign not in ("=", "!="):
            raise QueryError(f"{field} is compared with = or != only.", left_node.position)
        if field == "end" and text not in ENDINGS:
            raise QueryError(f"end is one of {', '.join(ENDINGS)}.", node.position)
        holds = np.fromiter((text in cell for cell in left.data[:, 0]), bool, len(left.data))
        return np.asarray(holds[:, None] != (sign == "!="))

    def _reduce(self, call: Call) -> Value:
        if isinstance(call, Discounted):
            sums, edges = self.returns_to_go(call)
            return Value(sums[edges[:-1]], ~np.isnan(sums[edges[:-1], 0]))
        if call not in self._cache and call.function == "std":
            self._cache[call] = self._spread(call)
        if call not in self._cache:
            is_one_step = call.function in ("first", "last")
            self._cache[call] = self._at_one_step(call) if is_one_step else self._over_steps(call)
        return self._cache[call]

    def _blocks(self, call: Call) -> Iterator[tuple[Array, StepScope, Value]]:
        """Yield, block by block, each step's episode, their scope, and the call's argument."""
        names, is_empty = list(names_in(call.argument)), True
        for shard, positions, rows in self._places.by_shard():
            which = (shard, call.function == "last")
            if which not in self._indexes:
                self._indexes[which] = StepIndex(Places.within(shard, rows), which[1])
            index, size = self._indexes[which], self._block_steps(names, shard)
            wanted: range | Array = range(len(index))
            if call.function in ("first", "last"):
                starts, stops = index.edges[:-1], index.edges[1:]
                wanted = (starts if call.function == "first" else stops - 1)[stops > starts]
            for start in range(0, len(wanted), size):
                episodes, [(steps, _)] = index.locate(wanted[start : start + size])
                for alike, owners in self._by_form(names, steps, positions.take(episodes)):
                    scope, is_empty = StepScope(self, alike, owners), False
                    yield scope.episodes, scope, scope.value(call.argument)
        if is_empty and self._places.shards:  # Evaluate on no steps, to raise for any mistake.
            none = np.zeros(0, np.int64)
            steps = Steps(self._places.shards[-1], none, lambda: none)
            StepScope(self, steps, none).value(call.argument)

    def _by_form(
        self, names: list[Name], steps: Steps, episodes: Array
    ) -> Iterator[tuple[Steps, Array]]:
        """Split the steps, with their episodes, so that each named key has one form in a part."""
        keys = steps.shard.changing_keys & {self.names.keys.get(name.text) for name in names}
        if not keys:
            yield steps, episodes
            return
        kinds = np.zeros((len(episodes), len(keys)), np.int64)
        for axis, key in enumerate(keys):
            for number, (_, positions) in enumerate(steps.forms(key), 1):
                kinds[positions, axis] = number
        combined = np.unique(kinds, axis=0, return_inverse=True)[1].reshape(-1)
        for _, positions in groups(combined):
            yield steps.take(positions), episodes[positions]

    def _block_steps(self, names: list[Name], shard: Shard) -> int:
        width = 1
        for name in names:
            key = self.names.keys.get(name.text, ())
            if (info := shard.schema.get(key)) and info.varies:
                width = max(width, shard.step_bytes(key))
            elif info:
                is_one_entry = info.encoding == "raw" and len(name.index) == len(info.shape)
                is_one_entry &= not any(isinstance(part, slice) for part in name.index)
                width = max(width, 1 if is_one_entry else math.prod(info.shape))
        return min(max(_BLOCK_VALUES // width, 1), _BLOCK_STEPS)

    def _at_one_step(self, call: Call) -> Value:
        data, present = np.full(len(self._places), np.nan), np.zeros(len(self._places), bool)
        precision: dict[np.dtype[Any], Array] = {}
        is_text = False
        for episodes, _, value in self._blocks(call):
            self._note_precision(precision, value, episodes)
            if (size := value.data.shape[1]) != 1:
                raise QueryError(
                    f"this has {size} values a step. Pick one, as with [0], or reduce them, as "
                    f"with {call.function}(max(...)).",
                    call.argument.position,
                )
            entries, is_text = values.entries(value)[:, 0], is_text or value.is_text
            data = data.astype(object, copy=False) if entries.dtype == object else data
            data[episodes], present[episodes] = entries, value.present
        data[~present] = None if is_text else np.nan
        result = (Value if is_text else values.of_numbers)(data[:, None], present)
        return result._replace(precision=precision)

    def _spread(self, call: Call) -> Value:
        """``std``, in two passes: the mean of the squares would round a small spread away."""
        mean = self._over_steps(replace(call, function="mean"))
        squares, counts = np.zeros((2, len(self._places)))
        for episodes, _, value in self._blocks(call):
            data = numbers(value, call.argument.position).data
            deviations = np.where(value.present, ((data - mean.data[episodes]) ** 2).sum(1), 0)
            np.add.at(squares, episodes, deviations)
            np.add.at(counts, episodes, np.multiply(value.present, data.shape[1]))
        return Value(np.sqrt(squares / counts)[:, None], mean.present)

    def _over_steps(self, call: Call) -> Value:
        functions = _PARTS_OF_MEAN if call.function == "mean" else (call.function,)
        totals = {name: np.full(len(self._places), _MERGES[name][1]) for name in functions}
        counts = np.zeros(len(self._places), np.int64)
        precision: dict[np.dtype[Any], Array] = {}
        for episodes, scope, value in self._blocks(call):
            firsts = np.flatnonzero(np.append(True, episodes[1:] != episodes[:-1]))
            at = episodes[firsts]
            if value.present is True:
                present_steps = np.diff(firsts, append=len(episodes))
            else:
                present_steps = np.add.reduceat(np.asarray(value.present), firsts, dtype=np.int64)
            counts[at] += present_steps * value.data.shape[1]
            if call.function in _OF_NUMBERS:
                self._note_precision(precision, value, episodes, firsts)
            for name, total in totals.items():
                of_steps = _within_steps(name, value, call.argument.position)
                of_steps = np.broadcast_to(of_steps, len(episodes))
                if name == "first_step":
                    of_steps = np.where(of_steps, scope.steps.numbers, np.nan)
                if object in (total.dtype, of_steps.dtype):
                    total = totals[name] = total.astype(object, copy=False)
                    total[at], of_steps = values.as_objects(total[at]), values.as_objects(of_steps)
                merge, blank = _merge(name, total)
                if value.present is not True:
                    of_steps = np.where(value.present, of_steps, blank)
                total[at] = merge(total[at], merge.reduceat(of_steps, firsts))
        if call.function == "mean":
            totals["mean"] = values.mean(totals["sum"], counts, totals["min"], totals["max"])
        result = totals[call.function]
        result[counts == 0] = False if result.dtype == bool else np.nan
        return _reduced(result, counts > 0, precision)

    def _note_precision(
        self,
        precision: dict[np.dtype[Any], Array],
        value: Value,
        episodes: Array,
        firsts: Array | slice = slice(None),
    ) -> None:
        """Record in ``precision`` which episodes have values of each narrow float dtype.

        ``episodes`` has each step's episode, and ``firsts`` indexes each episode's first step.
        """
        for dtype, rows in value.precision.items():
            has = rows & value.present
            marked = precision.setdefault(dtype, np.zeros(len(self._places), bool))
            marked[episodes[firsts if has is True else has]] = True


def _yes_or_no(label: Label | None) -> float:
    if isinstance(label, str):
        return _ANSWERS.get(label.strip().lower(), np.nan)
    return np.nan if label is None else float(label)


def _merge(function: str, data: Array) -> tuple[Any, Any]:
    return (_EXACT_MERGES if data.dtype == object else _MERGES)[function]


def _reduced(data: Array, present: Array | bool, precision: values.Precision) -> Value:
    if data.dtype == bool:
        return Value(data[:, None], present)
    return values.of_numbers(data[:, None], present)._replace(precision=precision)


def _within_steps(function: str, value: Value, position: int) -> Array:
    """Each step's entries merged into one."""
    if function == "std":
        return np.asarray(numbers(value, position).data.std(1))
    if function == "mean":
        total, low, high = (_within_steps(part, value, position) for part in _PARTS_OF_MEAN)
        return values.mean(total, value.data.shape[1], low, high)
    if function in _OF_NUMBERS:
        data = values.entries(numbers(value, position))
    elif function == "nonfinite":
        data = ~np.isfinite(numbers(value, position).data)
    else:
        data = truth(value)
    if data.shape[1] == 1:
        return data[:, 0]
    merge, blank = _merge("any" if function == "first_step" else function, data)
    return np.asarray(merge.reduce(data, 1, initial=blank))


class StepScope(_Scope):
    """The evaluator inside a function such as ``max``. It gives a row for each of some steps.

    ``episodes`` has the position of each step's episode in the outer scope.
    """

    def __init__(self, outer: EpisodeScope, steps: Steps, episodes: Array) -> None:
        self.names, self.steps, self.episodes = outer.names, steps, episodes
        self._outer = outer

    def _of_episodes(self, node: Node) -> Value:
        """The value of each step's episode. It is never missing, which would hide the step."""
        return self._outer.value(node).take(self.episodes)

    def _is_user_name(self, text: str) -> bool:
        return text in self.names.keys or super()._is_user_name(text)

    def _name(self, name: Name) -> Value:
        key, shard = self.names.keys.get(name.text), self.steps.shard
        if key is None and self.names.full(name.text):
            return self._of_episodes(name)
        if key is None:
            raise self.names.unknown(name, is_in_step=True)
        count = len(self.episodes)
        is_absent = key in shard.changing_keys and not self.steps.present(key).any()
        if is_absent or key not in shard.schema:
            is_text = self.names.first_shard_with(key).schema[key].encoding == "json"
            return Value(np.full((count, 1), None if is_text else np.nan), np.zeros(count, bool))
        info = self.steps.info(key)
        stored = self.steps.read(key, info, self.names.entries(name, key, shard, info.shape))
        data = np.ma.getdata(stored).reshape(count, math.prod(stored.shape[1:]))
        present = self.steps.present(key) if isinstance(stored, np.ma.MaskedArray) else True
        precision = values.precision_of(data.dtype)
        data = abs(data) if data.dtype.kind == "c" else data
        value = Value(data, present) if data.dtype == object else values.of_numbers(data, present)
        if not info.shape and shard.may_be_json(key):  # It can be compared with text too.
            value = Value(values.entries(value).astype(object), present)
        if present is not True:
            value.data[~present] = None if value.is_text else np.nan
            values.entries(value)[~present] = None if value.is_text else np.nan
        return value._replace(precision=precision)

    def _reduce(self, call: Call) -> Value:
        """Inside another function, a reduction is over the entries of one step."""
        if isinstance(call, Discounted):
            sums, edges = self._outer.returns_to_go(call)
            at = np.minimum(edges[self.episodes] + self.steps.numbers, edges[self.episodes + 1] - 1)
            return Value(sums[at])
        if call.function not in REDUCTIONS:
            return self._of_episodes(call)
        value = self.value(call.argument)
        data = _within_steps(call.function, value, call.argument.position)
        data = data & value.present if data.dtype == bool else data
        return _reduced(data, value.present, value.precision)
