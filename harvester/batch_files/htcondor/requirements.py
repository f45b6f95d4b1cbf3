"""Translates `requirements` into an expression for `--require`."""

from collections.abc import Callable, Iterator

from harvester.batch_files.htcondor import classads
from harvester.batch_files.htcondor.classads import Attribute, Constant, Expression, Operation, Value
from harvester.errors import HarvesterError
from harvester.jobs import requirement

_AMOUNTS = {
    "memory": ("memory", 1 << 20),
    "totalmemory": ("memory", 1 << 20),
    "cpus": ("cpus", 1),
    "totalcpus": ("cpus", 1),
    "gpus": ("gpus", 1),
    "totalgpus": ("gpus", 1),
}
"""Maps an attribute to our name for it, and to the size of its unit."""
_SYSTEMS = {"linux": ["linux"], "windows": ["win32"], "osx": ["darwin"], "macos": ["darwin"]}
_PROCESSORS = {"x86_64": ["x86_64", "AMD64"], "intel": ["i686", "x86"], "aarch64": ["aarch64", "arm64"]}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!=", "=?=": "=?=", "=!=": "=!="}


def translate(is_known: Callable[[str], bool], text: str) -> tuple[str | None, list[str]]:
    """Returns what can be asked of our machines, and the attributes of the conditions that were left out.

    `is_known` says whether the pool has a machine of some name.
    """
    kept: list[str] = []
    left_out: list[str] = []
    for condition in _conjuncts(classads.parse(text)):
        if translated := _condition(condition, is_known):
            kept.append(translated)
        elif names := list(classads.attributes_in(condition)):
            left_out += names
        elif not classads.evaluate(condition, {}):
            raise HarvesterError("no machine can meet these requirements; correct them")
    if kept:
        requirement.parse(" and ".join(kept))
    return " and ".join(kept) or None, list(dict.fromkeys(left_out))


def _conjuncts(expression: Expression) -> Iterator[Expression]:
    if isinstance(expression, Operation) and expression.name == "&&":
        for operand in expression.operands:
            yield from _conjuncts(operand)
    else:
        yield expression


def _condition(expression: Expression, is_known: Callable[[str], bool]) -> str | None:
    """Returns None if any part of the condition has no counterpart."""
    match expression:
        case Operation("&&" | "||" as sign, operands):
            left, right = (_condition(each, is_known) for each in operands)
            return left and right and f"({left} {'and' if sign == '&&' else 'or'} {right})"
        case Operation("!", (operand,)):
            inner = _condition(operand, is_known)
            return inner and f"not ({inner})"
        case Operation(sign, (Attribute(name), other)) if sign in _MIRRORED:
            is_constant = not any(classads.attributes_in(other))
            return _comparison(name, sign, classads.evaluate(other, {}), is_known) if is_constant else None
        case Operation(sign, (Constant(value), Attribute(name))) if sign in _MIRRORED:
            return _comparison(name, _MIRRORED[sign], value, is_known)
    return None


def _comparison(attribute: str, sign: str, value: Value, is_known: Callable[[str], bool]) -> str | None:
    sign = {"=?=": "==", "=!=": "!="}.get(sign, sign)
    if attribute in _AMOUNTS and isinstance(value, int | float):
        name, unit = _AMOUNTS[attribute]
        # HTCondor compares the slot that it would cut for the job, so a machine may well have more.
        return f"{name} {sign} {value * unit}" if sign in (">", ">=") else None
    if not isinstance(value, str) or sign not in ("==", "!="):
        return None
    if attribute == "opsys":
        name, choices = "os", _SYSTEMS.get(value.lower(), [value.lower()])
    elif attribute == "arch":
        name, choices = "arch", _PROCESSORS.get(value.lower(), [value.lower()])
    elif attribute in ("machine", "name"):
        host = value.rpartition("@")[2]
        name = "name"
        choices = list(filter(is_known, dict.fromkeys([host, host.lower(), host.lower().partition(".")[0]])))
        if not choices:
            return None
    else:
        return None
    if len(choices) == 1:
        return f"{name} {sign} {choices[0]!r}"
    return f"{name} {'in' if sign == '==' else 'not in'} {choices!r}"
