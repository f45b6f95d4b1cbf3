"""Parses and evaluates ClassAd expressions, as far as submit files use them.

A value of None stands for `undefined`, which is what an unknown attribute evaluates to.
"""

import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from harvester.errors import HarvesterError
from harvester.formatting.text import clip

Value = bool | int | float | str | None

_TOKENS_MAX = 1000
_DEPTH_MAX = 100
_NUMBER_MAX = 1 << 63
_TOKEN = re.compile(
    r"""\s*("(?:[^"\\]|\\.)*"|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|[A-Za-z_][\w.]*"""
    r"|=\?=|=!=|[=!<>]=|&&|\|\||\?:|\S)",
    re.ASCII,
)
_LEVELS = ("||", "&&", "== != =?= =!= is isnt", "< <= > >=", "+ -", "* / %", "?:")
_PRECEDENCE = {sign: level for level, signs in enumerate(_LEVELS, 1) for sign in signs.split()}
_KEYWORDS: dict[str, Value] = {"true": True, "false": False, "undefined": None}


@dataclass(frozen=True)
class Constant:
    value: Value


@dataclass(frozen=True)
class Attribute:
    name: str
    """This is in lower case, and has lost any `MY.` or `TARGET.`."""


@dataclass(frozen=True)
class Operation:
    name: str
    """This is an operator's sign, a function's name in lower case, or `{}` for a list."""
    operands: tuple["Expression", ...]


Expression = Constant | Attribute | Operation


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens: list[str] = ["", *reversed(_TOKEN.findall(text.strip()))]
        if len(self._tokens) > _TOKENS_MAX:
            raise HarvesterError(f"the expression has over {_TOKENS_MAX} parts; shorten it")

    def whole(self) -> Expression:
        expression = self._conditional()
        self._expect("")
        return expression

    def _conditional(self, depth: int = 0) -> Expression:
        condition = self._binary(1, depth)
        if not self._take("?"):
            return condition
        chosen = self._conditional(depth + 1)
        self._expect(":")
        return Operation("ifthenelse", (condition, chosen, self._conditional(depth + 1)))

    def _binary(self, least: int, depth: int) -> Expression:
        left = self._operand(depth)
        while (level := _PRECEDENCE.get(self._tokens[-1].lower(), 0)) >= least:
            sign = self._tokens.pop().lower()
            depth += 1
            right = self._binary(level + 1, depth)
            left = Operation({"is": "=?=", "isnt": "=!="}.get(sign, sign), (left, right))
        return left

    def _operand(self, depth: int) -> Expression:
        if depth > _DEPTH_MAX:
            raise HarvesterError(f"the expression is nested over {_DEPTH_MAX} deep; simplify it")
        token = self._tokens.pop()
        if token == "!":
            return Operation("!", (self._operand(depth + 1),))
        if token in ("-", "+"):
            return Operation(token, (Constant(0), self._operand(depth + 1)))
        if token == "(":
            inner = self._conditional(depth + 1)
            self._expect(")")
            return inner
        if token == "{":
            return Operation("{}", self._list("}", depth))
        if len(token) > 1 and token[0] == '"':
            return Constant(re.sub(r'\\([\\"])', r"\1", token[1:-1]))
        if re.match(r"\.?[0-9]", token) and len(token) < 40:
            return Constant(int(token) if token.isdecimal() else float(token))
        if not re.match("[A-Za-z_]", token):
            raise self._error()
        name = token.lower()
        if name in _KEYWORDS:
            return Constant(_KEYWORDS[name])
        if self._take("("):
            return Operation(name, self._list(")", depth))
        return Attribute(name.removeprefix("my.").removeprefix("target."))

    def _list(self, end: str, depth: int) -> tuple[Expression, ...]:
        items: list[Expression] = []
        while not self._take(end):
            if items:
                self._expect(",")
            items.append(self._conditional(depth + 1))
        return tuple(items)

    def _take(self, token: str) -> bool:
        if is_next := self._tokens[-1] == token:
            self._tokens.pop()
        return is_next

    def _expect(self, token: str) -> None:
        if not self._take(token):
            raise self._error()

    def _error(self) -> HarvesterError:
        hint = "put a comment on a line of its own" if "#" in self._text else "check its quotes and brackets"
        return HarvesterError(f"{clip(self._text, 80)!r} is not a ClassAd expression; {hint}")


@lru_cache(maxsize=256)
def parse(text: str) -> Expression:
    return _Parser(text).whole()


def _divide(left: float, right: float) -> float:
    """Divides as C does, which rounds whole numbers towards zero."""
    if isinstance(left, float) or isinstance(right, float):
        return left / right
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def text_of(value: Value) -> str:
    if value is None or isinstance(value, bool):
        return "undefined" if value is None else str(value).lower()
    return str(value)


COMPARISONS: dict[str, Callable[[Any, Any], Value]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_OF_NUMBERS: dict[str, Callable[..., Value]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "%": lambda left, right: left - right * _divide(left, right),
    "!": operator.not_,
    "floor": math.floor,
    "ceiling": math.ceil,
    "round": round,
    "pow": lambda base, power: type(base + power)(math.pow(base, power)),
    "quantize": lambda amount, step: math.ceil(amount / step) * step,
}
_OF_ANY_VALUES: dict[str, Callable[..., Value]] = {
    "int": lambda value: int(float(value)),
    "real": float,
    "string": text_of,
    "strcat": lambda *values: "".join(map(text_of, values)),
    "toupper": str.upper,
    "tolower": str.lower,
}


def evaluate(expression: Expression, attributes: Mapping[str, Value]) -> Value:
    """Evaluates an expression. The attributes' names are in lower case, and `time()` is `currenttime`."""
    try:
        return _evaluate(expression, attributes)
    except (ArithmeticError, TypeError, ValueError):
        raise HarvesterError("the expression has no value; check its types and its divisions") from None


def _evaluate(expression: Expression, attributes: Mapping[str, Value]) -> Value:
    def value(part: Expression) -> Value:
        return _evaluate(part, attributes)

    match expression:
        case Constant(constant):
            return constant
        case Attribute(name):
            return attributes.get(name)
        case Operation("time", ()):
            return attributes.get("currenttime")
        case Operation("&&" | "||" as sign, (left, right)):
            decisive = sign == "||"
            if (first := value(left)) is not None and bool(first) is decisive:
                return decisive
            if (second := value(right)) is not None and bool(second) is decisive:
                return decisive
            return None if first is None or second is None else not decisive
        case Operation("ifthenelse", (condition, chosen, other)):
            return None if (is_met := value(condition)) is None else value(chosen if is_met else other)
        case Operation("?:", (preferred, other)):
            return value(other) if (first := value(preferred)) is None else first
        case Operation("=?=" | "=!=" as sign, (left, right)):
            first, second = value(left), value(right)
            return (type(first) is type(second) and first == second) is (sign == "=?=")
        case Operation("isundefined", (part,)):
            return value(part) is None
        case Operation("max" | "min" as name, (Operation("{}", items),)):
            known = [each for each in map(value, items) if each is not None]
            return (max if name == "max" else min)(known, default=None)
        case Operation("member", (part, Operation("{}", items))):
            return any(value(Operation("==", (part, item))) for item in items)
    return _apply(expression.name, [value(part) for part in expression.operands])


def _apply(name: str, values: list[Value]) -> Value:
    if name not in COMPARISONS and name not in _OF_NUMBERS and name not in _OF_ANY_VALUES:
        raise HarvesterError(f"Harvester cannot evaluate {name}() here; write the value itself")
    if None in values:
        return None
    if name in COMPARISONS:
        return COMPARISONS[name](*(each.lower() if isinstance(each, str) else each for each in values))
    if name in _OF_ANY_VALUES:
        return _OF_ANY_VALUES[name](*values)
    if any(isinstance(each, str) for each in values):
        raise TypeError
    result = _OF_NUMBERS[name](*values)
    if isinstance(result, int | float) and not abs(result) < _NUMBER_MAX:
        raise OverflowError
    return result


def number_of(text: str, attributes: Mapping[str, Value] | None = None) -> int | float:
    """Evaluates a text that must give a number."""
    value = evaluate(parse(text), attributes or {})
    if not isinstance(value, int | float) or not abs(value) < _NUMBER_MAX:
        raise HarvesterError(f"{clip(text, 80)!r} does not give a number; write one")
    return value


def attributes_in(expression: Expression) -> Iterator[str]:
    if isinstance(expression, Attribute):
        yield expression.name
    elif isinstance(expression, Operation):
        if expression.name == "time":
            yield "currenttime"
        for operand in expression.operands:
            yield from attributes_in(operand)
