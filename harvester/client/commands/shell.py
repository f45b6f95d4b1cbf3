"""Lists the commands in a shell script without running any of it."""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from harvester.client.commands.call import UNKNOWN, Call

_EXPANSION = re.compile(r"\$\{?(\w+|@)(?::?([-=+])(.*))?\}?", re.DOTALL)
_EXPANSIONS = ("simple_expansion", "expansion")
_WORD_LENGTH_MAX = 1 << 16
_BRANCHING = ("if_statement", "case_statement", "list")


class _Position(NamedTuple):
    node: Node
    may_fail: bool
    is_conditional: bool


class Script:
    """One script, with the values that its variables are known to have.

    Every branch counts as taken and every loop runs once, so a variable has the last value given to it.
    """

    def __init__(self, source: bytes, variables: dict[str, str], arguments: tuple[str, ...]) -> None:
        """`arguments` start with the script's own name. Its assignments change `variables`."""
        self._tree = _parser().parse(source)
        self._variables = variables
        self._arguments = arguments
        self._functions: set[str] = set()

    def calls(self) -> Iterator[Call]:
        pending = [_Position(self._tree.root_node, may_fail=False, is_conditional=False)]
        while pending:
            position = pending.pop()
            node = position.node
            if node.type == "function_definition":
                self._functions.add(_text(node.child_by_field_name("name")))
            elif node.type == "variable_assignment" and not (node.parent and node.parent.type == "command"):
                self._variables.update([self._assignment(node)])
            elif node.type == "command" and (call := self._call_at(position)):
                yield call
            pending += reversed(list(_inside(position)))

    def _assignment(self, node: Node) -> tuple[str, str]:
        value = node.child_by_field_name("value")
        text = self._value(value) if value else ""
        name = _text(node.child_by_field_name("name"))
        return name, text if len(text) <= _WORD_LENGTH_MAX else UNKNOWN

    def _call_at(self, position: _Position) -> Call | None:
        node = position.node
        name = node.child_by_field_name("name")
        parts = (*(name.named_children if name else ()), *node.children_by_field_name("argument"))
        words = tuple(word for part in parts for word in self._words(part))
        if not words or words[0] in self._functions:
            return None
        assignments = (child for child in node.children if child.type == "variable_assignment")
        variables = tuple(map(self._assignment, assignments))
        return Call(words, position.may_fail, position.is_conditional, _here_document(node), variables)

    def _words(self, node: Node) -> list[str]:
        if _text(node).strip('"') in ("$@", "${@}", "$*"):
            return list(self._arguments[1:])
        return self._value(node).split() if node.type in _EXPANSIONS else [self._value(node)]

    def _value(self, node: Node) -> str:
        text = _text(node)
        match node.type:
            case "word" | "number":
                text = re.sub(r"\\(.)", r"\1", text)
                return re.sub(r"(?:^|(?<=:))~(?=/|$)", lambda _: self._variable("HOME"), text)
            case "raw_string":
                return text[1:-1]
            case "concatenation":
                return "".join(map(self._value, node.named_children))
            case "string":
                return self._value_in_quotes(node)
            case kind if kind in _EXPANSIONS and (found := _EXPANSION.fullmatch(text.removesuffix("}"))):
                return self._expanded(found[1], found[2], found[3])
        return UNKNOWN

    def _value_in_quotes(self, node: Node) -> str:
        source = node.text or b""
        value = ""
        offset = 1
        for child in (child for child in node.named_children if child.type != "string_content"):
            value += _unescaped(source[offset : child.start_byte - node.start_byte]) + self._value(child)
            offset = child.end_byte - node.start_byte
        return value + _unescaped(source[offset:-1])

    def _expanded(self, name: str, operator: str | None, other: str | None) -> str:
        """Returns the value of `$NAME`, of `${NAME:-OTHER}` or of `${NAME:+OTHER}`."""
        value = self._variable(name)
        is_set = value != UNKNOWN
        if other is None or (is_set and operator != "+"):
            return value
        if operator == "+" and not is_set:
            return ""
        return re.sub(r"\$\{?(\w+)\}?", lambda inner: self._variable(inner[1]), other.strip("\"'"))

    def _variable(self, name: str) -> str:
        numbered = {str(number): value for number, value in enumerate(self._arguments)}
        return numbered.get(name) or self._variables.get(name) or UNKNOWN


def _inside(position: _Position) -> Iterator[_Position]:
    node = position.node
    is_conditional = position.is_conditional or node.type in _BRANCHING
    tested = node.children_by_field_name("condition")
    if node.type == "list" and any(child.type == "||" for child in node.children):
        tested = node.children[:1]
    for child in node.named_children:
        yield _Position(child, position.may_fail or child in tested, is_conditional)


def _here_document(command: Node) -> str:
    redirections = command.parent.children_by_field_name("redirect") if command.parent else []
    bodies = (child for each in redirections for child in each.children if child.type == "heredoc_body")
    return _text(next(bodies, None))


def _unescaped(quoted: bytes) -> str:
    return re.sub(r'\\(["$`\\])', r"\1", quoted.decode(errors="replace"))


def _text(node: Node | None) -> str:
    return (node.text or b"").decode(errors="replace") if node else ""


@cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))
