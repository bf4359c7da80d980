"""Parses a query into a tree. Nothing in a query is ever run as code."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from recordkit.errors import InputError

MAX_LENGTH, MAX_DEPTH = 10_000, 32
REDUCTIONS = ("min", "max", "mean", "std", "sum", "any", "all", "nonfinite")
FUNCTIONS = (*REDUCTIONS, "first", "last", "first_step", "discounted", "abs")

_WORDS = {"true": 1.0, "false": 0.0, "nan": math.nan, "inf": math.inf, "infinity": math.inf}
_SPACE = re.compile(r"\s*")
_NUMBER = re.compile(r"((\d{1,3}(,\d{3})+|\d+(_\d+)*)\.?\d*|\.\d+)([eE][-+]?\d+)?(?![\w.])")
_DECIMAL_COMMA = re.compile(r",\d")
_WHOLE = re.compile(r"-?\d{1,18}(?![\w.])")
_NAME = re.compile(r"((label|metadata)\.)?`[^`]*`|[^\W\d][\w./~]*")
_WORD = re.compile(r"[^\W\d][\w./~]*")
_TEXT = re.compile(r"\"[^\"]*\"|'[^']*'")
_COMPARISON = re.compile(r"<=|>=|!=|==|<|>|=")
_OR, _AND, _NOT = (re.compile(rf"(?i){word}(?![\w./~])") for word in ("or", "and", "not"))
_PLUS, _TIMES = re.compile(r"[-+]"), re.compile(r"[*/]")
# These are compared with text that may be anything, such as "host-3:1234", and needs no quotes.
_TEXT_FIELDS = ("end", "worker", "id")
_BARE_TEXT, _BARE_TEXT_INSIDE = re.compile(r"[^\s,]+"), re.compile(r"[^\s,)]+")


class QueryError(InputError):
    """A mistake in a query. ``position`` counts its characters from 0."""

    def __init__(self, problem: str, position: int = 0, query: str | None = None) -> None:
        self.problem, self.position = problem, position
        if query is not None:
            rest = query[position:]
            place = f"at {rest[:30] + '...' * (len(rest) > 30)!r}" if rest else "its end"
            problem = f"At character {position + 1} of the query, {place}: {problem}"
        super().__init__(problem)


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the known name most like ``name``, or "" if none is known."""
    names = list(dict.fromkeys(known))
    close = [other for other in names if other.rpartition("/")[2] == name]
    close = close or difflib.get_close_matches(name[:100], [other[:100] for other in names], 1, 0)
    return f" The nearest is {close[0]!r}." if close else ""


@dataclass(frozen=True, eq=False)
class Node:
    """A part of a query's tree. ``position`` is where it begins in the query's text."""

    position: int


@dataclass(frozen=True, eq=False)
class Constant(Node):
    """A number or a text that is written out in the query.

    A number has its ``spelling``, since a label may be that very text, such as "1.10".
    """

    value: float | str
    spelling: str = ""


@dataclass(frozen=True, eq=False)
class Name(Node):
    """A key, field, label or metadata entry. If ``is_bare``, it could also be meant as text."""

    text: str
    index: tuple[int | slice | str, ...]
    is_bare: bool


@dataclass(frozen=True, eq=False)
class Call(Node):
    """A call of one of ``FUNCTIONS``, or of the operator ``not`` or ``-``."""

    function: str
    argument: Node


@dataclass(frozen=True, eq=False)
class Discounted(Call):
    """A call of ``discounted``."""

    gamma: float


@dataclass(frozen=True, eq=False)
class Chain(Node):
    """Operands with operators of the same precedence between them."""

    operands: tuple[Node, ...]
    operators: tuple[str, ...]


def parse(text: str) -> Node:
    if len(text) > MAX_LENGTH:
        raise QueryError(f"a query has at most {MAX_LENGTH:,} characters.", MAX_LENGTH)
    parser = _Parser(text)
    tree = parser.either()
    if parser.skip() < len(text):
        raise QueryError("expected an operator such as >, and, or.", parser.at)
    return tree


def parse_order(text: str) -> tuple[str, bool]:
    """Split a sort order into its query and whether it descends, which a leading minus asks."""
    text = text.strip()
    try:
        tree = parse(text)
    except QueryError:  # Sorting will say what is wrong with it.
        return text, False
    if not (isinstance(tree, Call) and tree.function == "-" and text.startswith("-")):
        return text, False
    rest = text[1:].strip()
    return rest[1:-1].strip() if rest.startswith("(") else rest, True


def names_in(node: Node) -> Iterator[Name]:
    if isinstance(node, Name):
        yield node
    elif isinstance(node, Call):
        yield from names_in(node.argument)
    elif isinstance(node, Chain):
        for operand in node.operands:
            yield from names_in(operand)


class _Parser:
    """A recursive-descent parser, with a method for each level of precedence, loosest first."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.at = self._depth = self._brackets = self._calls = 0

    def skip(self) -> int:
        self.at = _SPACE.match(self._text, self.at).end()  # type: ignore[union-attr]
        return self.at

    def _sees(self, token: re.Pattern[str] | str) -> str:
        """The token if it comes next, and else an empty string."""
        if isinstance(token, str):
            return token if self._text.startswith(token, self.skip()) else ""
        return match[0] if (match := token.match(self._text, self.skip())) else ""

    def _take(self, token: re.Pattern[str] | str) -> str:
        text = self._sees(token)
        self.at += len(text)
        return text

    def _expect(self, sign: str) -> None:
        if not self._take(sign):
            raise QueryError(f"expected {sign!r}.", self.at)

    @contextmanager
    def _nested(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise QueryError(f"a query nests at most {MAX_DEPTH} deep.", self.at - 1)
        yield
        self._depth -= 1

    def _chain(self, operand: Callable[[], Node], operator: Callable[[], str]) -> Node:
        operands, operators = [operand()], []
        while sign := operator():
            operators.append(sign)
            operands.append(operand())
        return _joined(operands, operators)

    def either(self) -> Node:
        return self._chain(self._both, lambda: self._take(_OR))

    def _both(self) -> Node:
        return self._chain(self._negation, self._and)

    def _and(self) -> str:
        """A comma says "and" too, and so does a condition that merely follows another."""
        if self._sees(",") and self._calls:
            raise QueryError("a function takes one argument. Join conditions with and.", self.at)
        if self._text[self.at - 1 : self.at].isdigit() and self._sees(_DECIMAL_COMMA):
            raise QueryError("write a fraction with a point, as in 1.5.", self.at)
        if self._take(",") or self._take(_AND):
            return "and" if self.skip() < len(self._text) else ""
        return "and" if self._sees(_NAME) and not self._sees(_OR) else ""

    def _negation(self) -> Node:
        position = self.skip()
        if not self._take(_NOT):
            return self._comparison()
        with self._nested():
            return Call(position, "not", self._negation())

    def _comparison(self) -> Node:
        operands, operators = [self._sum()], []
        while sign := self._take(_COMPARISON):
            left = operands[-1]
            takes_text = (
                isinstance(left, Name) and left.text.lower() in _TEXT_FIELDS and not self._calls
            )
            position, bare = self.skip(), _BARE_TEXT_INSIDE if self._brackets else _BARE_TEXT
            word = self._take(bare) if takes_text and not self._sees(_TEXT) else ""
            operators.append("=" if sign == "==" else sign)
            operands.append(Constant(position, word.strip("'\"")) if word else self._sum())
        return _joined(operands, operators)

    def _sum(self) -> Node:
        return self._chain(self._product, lambda: self._take(_PLUS))

    def _product(self) -> Node:
        return self._chain(self._signed, lambda: self._take(_TIMES))

    def _signed(self) -> Node:
        position = self.skip()
        if not (sign := self._take(_PLUS)):
            return self._atom()
        with self._nested():
            value = self._signed()
        if isinstance(value, Constant) and not isinstance(value.value, str):
            number = -value.value if sign == "-" else value.value
            return Constant(position, number, sign + value.spelling)
        return Call(position, "-", value) if sign == "-" else value

    def _atom(self) -> Node:
        position = self.skip()
        if number := self._take(_NUMBER):
            return Constant(position, _number(number), number)
        if text := self._take(_TEXT):
            return Constant(position, text[1:-1])
        if self._take("("):
            return self._bracketed()
        word = self._take(_NAME)
        if not word or word.lower() in ("and", "or", "not"):
            is_open = self._text[position : position + 1] in ("'", '"', "`")
            problem = "this quote is never closed." if is_open else "expected a name or a value."
            raise QueryError(problem, position)
        if word.lower() in _WORDS:
            return Constant(position, _WORDS[word.lower()], word)
        if not self._take("("):
            index = tuple(self._index())
            return Name(position, word.replace("`", ""), index, "`" not in word and not index)
        if word not in FUNCTIONS:
            raise QueryError(f"there is no function {word!r}.{nearest(word, FUNCTIONS)}", position)
        self._calls += 1
        is_discounted = word == "discounted"
        call = (
            self._discounted(position) if is_discounted else Call(position, word, self._bracketed())
        )
        self._calls -= 1
        return call

    def _discounted(self, position: int) -> Call:
        with self._nested():
            argument = self._comparison()
        gamma = self._take(_NUMBER) if self._take(",") else ""
        if not (gamma and _number(gamma) <= 1):
            problem = "expected a discount from 0 to 1, as in discounted(next/reward, 0.99)."
            raise QueryError(problem, self.at - len(gamma))
        self._expect(")")
        return Discounted(position, "discounted", argument, _number(gamma))

    def _bracketed(self) -> Node:
        self._brackets += 1
        with self._nested():
            inner = self.either()
        self._expect(")")
        self._brackets -= 1
        return inner

    def _index(self) -> Iterator[int | slice | str]:
        while self._take("["):
            yield self._entry()
            while self._take(","):
                yield self._entry()
            self._expect("]")

    def _entry(self) -> int | slice | str:
        if name := self._take(_TEXT):
            return name[1:-1]
        if name := self._take(_NAME):
            return name.strip("`")
        start = self._take(_WHOLE)
        if self._take(":"):
            stop = self._take(_WHOLE)
            return slice(int(start) if start else None, int(stop) if stop else None)
        if not start:
            raise QueryError("expected a whole number, a range such as 0:3, or a name.", self.at)
        return int(start)


def _number(text: str) -> float:
    """A whole number stays one, since a float cannot hold them all."""
    digits = text.replace(",", "").replace("_", "")
    return int(digits) if re.fullmatch(r"[-+]?\d{1,300}", digits) else float(digits)


def spelled_number(text: str) -> float | None:
    """The number that a query would take the text for, if any."""
    return _number(text) if _NUMBER.fullmatch(text[text[:1] in ("+", "-") :]) else None


def spelled_name(name: str) -> str:
    """A key or a label as it is written in a query, in backticks if it needs them."""
    is_word = _WORD.fullmatch(name) and name.lower() not in (*_WORDS, "and", "or", "not")
    return name if is_word else f"`{name}`"


def spelled_text(text: str) -> str | None:
    """The text in quotes, or None if it contains both kinds of quote."""
    return next((f"{quote}{text}{quote}" for quote in "'\"" if quote not in text), None)


def spelled_entry(name: str) -> str | None:
    """The name of a dimension as it is written in an index, or None if it cannot be."""
    return name if _WORD.fullmatch(name) else spelled_text(name) if name else None


def named_literal(text: str) -> tuple[str, float | bool | str]:
    """Parse a label as a user types it, ``NAME=VALUE``."""
    name, sign, value = text.partition("=")
    if not sign:
        raise InputError(f"Write a label as NAME=VALUE, got {text!r}.")
    return name, literal(value)


def literal(text: str) -> float | bool | str:
    """Parse a bool, a number or text. A number must print as typed, so 1.10 and 007 are text."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if _TEXT.fullmatch(text):
        return text[1:-1]
    number = spelled_number(text)
    return number if number is not None and str(number) == text else text


def _joined(operands: list[Node], operators: list[str]) -> Node:
    if not operators:
        return operands[0]
    return Chain(operands[0].position, tuple(operands), tuple(operators))
