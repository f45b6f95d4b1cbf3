"""`--require` expressions: comparisons over a machine's attributes, and nothing that could run long."""

import ast
import re
from functools import lru_cache

from simpleeval import EvalWithCompoundTypes

from harvester.errors import HarvesterError, RequestError
from harvester.formatting.text import suggestion
from harvester.formatting.units import SIZE_PATTERN, parse_size
from harvester.model import MachineInfo

_KINDS: dict[str, type] = {
    "name": str,
    "os": str,
    "arch": str,
    "python": str,
    "cpus": float,
    "memory": float,
    "gpus": float,
    "dedicated": bool,
    "network": bool,
    "isolation": str,
    "shares": tuple,
    "labels": tuple,
}
_LENGTH_MAX = 300
_QUOTED_OR_SIZE = re.compile(rf"""("[^"]*"|'[^']*')|\b{SIZE_PATTERN}\b""")


@lru_cache(maxsize=65536)
def is_met(expression: str, machine: MachineInfo) -> bool:
    names = {name: getattr(machine, "memory_bytes" if name == "memory" else name) for name in _KINDS}
    return bool(EvalWithCompoundTypes(names=names).eval(expression, previously_parsed=parse(expression)))


@lru_cache(maxsize=1024)
def parse(expression: str) -> ast.expr:
    """Checks types as well as syntax, so that a parsed expression cannot fail on any machine."""
    try:
        if len(expression) > _LENGTH_MAX:
            raise HarvesterError(f"it is over {_LENGTH_MAX} characters long")
        in_bytes = _QUOTED_OR_SIZE.sub(lambda found: found[1] or str(parse_size(found[0])), expression)
        tree = ast.parse(in_bytes.strip(), mode="eval").body
        _expect_condition(tree)
    except (SyntaxError, ValueError, MemoryError):
        raise RequestError("not an expression; write it like \"memory >= 16G and os == 'linux'\"") from None
    except HarvesterError as error:
        raise RequestError(str(error)) from None
    return tree


def _expect_condition(node: ast.expr) -> None:
    match node:
        case ast.BoolOp(values=parts):
            for part in parts:
                _expect_condition(part)
        case ast.UnaryOp(op=ast.Not(), operand=part):
            _expect_condition(part)
        case ast.Compare(left=first, ops=operators, comparators=others):
            for left, operator, right in zip([first, *others], operators, others, strict=False):
                _expect_comparable(left, operator, right)
        case _ if _kind(node) is not bool:
            raise HarvesterError(f"{ast.unparse(node)} is not a comparison")


def _expect_comparable(left: ast.expr, operator: ast.cmpop, right: ast.expr) -> None:
    kind = _kind(left)
    match operator, right:
        case (ast.In() | ast.NotIn(), ast.Tuple(elts=items) | ast.List(elts=items)):
            fits = all(_kind(item) is kind for item in items)
        case (ast.In() | ast.NotIn(), _):
            fits = kind is str and _kind(right) in (str, tuple)
        case (ast.Eq() | ast.NotEq(), _):
            fits = kind is _kind(right)
        case (ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE(), _):
            fits = kind is _kind(right) is float  # As text, "3.9" would come after "3.11".
        case _:
            fits = False
    if not fits:
        raise HarvesterError(
            f"{ast.unparse(left)} cannot be compared with {ast.unparse(right)} in that way; "
            "text needs quotes, and takes only ==, != and in"
        )


def _kind(node: ast.expr) -> type:
    match node:
        case ast.Name(id=name) if name in _KINDS:
            return _KINDS[name]
        case ast.Name(id=name):
            raise HarvesterError(f"machines have no {name!r} (text needs quotes); {suggestion(name, _KINDS)}")
        case ast.Constant(value=bool() | str() as value):
            return type(value)
        case ast.Constant(value=int() | float()):
            return float
    raise HarvesterError(
        f"{ast.unparse(node)} is not allowed; use names, numbers, sizes, text and comparisons"
    )
