"""Splits a DAG's text into statements, and a statement into its words."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from harvester.batch_files.dagman.graph import InlineDescription
from harvester.batch_files.htcondor.submitter import Files
from harvester.batch_files.plan import Line, Refused
from harvester.batch_files.typed_files import read_typed
from harvester.errors import HarvesterError
from harvester.formatting.text import clip, split_lines

_MAY_BE_INLINE = ("JOB", "NODE", "FINAL", "SERVICE", "PROVISIONER", "SUBMIT-DESCRIPTION")
_WORD = re.compile(r"\S+")
_INTEGER = re.compile(r"[-+]?[0-9]{1,10}")


@dataclass(frozen=True)
class Statement:
    """One command of a DAG's file."""

    line: Line
    keyword: str
    """This is in upper case."""
    text: str
    """This is what follows the keyword, without any inline description."""
    description: InlineDescription | None = None


def read_text(files: Files, path: Path, named_at: Line) -> str:
    try:
        return read_typed(files, path, str(path))
    except HarvesterError as error:
        raise Refused(named_at, str(error)) from None


def split_statements(text: str, file: str) -> Iterator[Statement]:
    lines = enumerate(split_lines(text), start=1)
    for number, first in lines:
        line = Line(file, number)
        whole = "" if _is_comment(first) else _join_continued(first.strip(), lines)
        if not whole:
            continue
        keyword, *rest = whole.split(maxsplit=1)
        statement = Statement(line, keyword.upper(), "".join(rest))
        yield _with_description(statement, lines) if statement.keyword in _MAY_BE_INLINE else statement


def _is_comment(text: str) -> bool:
    return text.lstrip().startswith("#")


def _join_continued(text: str, lines: Iterator[tuple[int, str]]) -> str:
    parts = []
    while text.endswith("\\"):
        parts.append(text[:-1])
        text = next((each.strip() for _, each in lines if not _is_comment(each)), "")
    return "".join([*parts, text]).strip()


def _with_description(statement: Statement, lines: Iterator[tuple[int, str]]) -> Statement:
    """Takes the lines from `{` to `}`, or from `@=TAG` to `@TAG`, if the statement opens such a block."""
    words = statement.text.split()
    if len(words) < 2 or not (words[1] == "{" or words[1].startswith("@=")):
        return statement
    closer = "}" if words[1] == "{" else "@" + words[1][2:]
    body: list[str] = []
    for _, text in lines:
        if (last_words := text.split())[:1] == [closer]:
            description = InlineDescription(statement.line, "\n".join(body))
            others = " ".join([words[0], *words[2:], *last_words[1:]])
            return replace(statement, text=others, description=description)
        body.append(text)
    raise Refused(statement.line, f"this description never ends; add a line with {clip(closer, 40)}")


class Words:
    """Reads a statement from left to right. A word that does not fit is refused with the right usage."""

    def __init__(self, statement: Statement, usage: str) -> None:
        self.statement = statement
        self.line = statement.line
        self._usage = usage
        self._next = _WORD.search(statement.text)

    def __bool__(self) -> bool:
        return self._next is not None

    def take(self) -> str:
        if self._next is None:
            raise self.refusal("this line ends too early")
        word = self._next[0]
        self._next = _WORD.search(self.statement.text, self._next.end())
        return word

    def takes(self, keyword: str) -> bool:
        """Takes the next word if it is this keyword, in any case."""
        is_next = self._next is not None and self._next[0].upper() == keyword
        if is_next:
            self.take()
        return is_next

    def take_one_of(self, *keywords: str) -> str:
        if (word := self.take()).upper() not in keywords:
            raise self.refusal(f"{clip(word, 40)} does not belong here")
        return word.upper()

    def take_integer(self, least: int | None = None) -> int:
        if not _INTEGER.fullmatch(word := self.take()):
            raise self.refusal(f"{clip(word, 40)} is no whole number")
        if least is not None and int(word) < least:
            raise self.refusal(f"{word} is less than {least}")
        return int(word)

    def take_rest(self) -> str:
        rest = self.statement.text[self._next.start() :] if self._next else ""
        self._next = None
        return rest

    def end(self) -> None:
        if self._next and self._next[0].startswith("#"):
            raise Refused(self.line, "a comment cannot follow a command; give it a line of its own")
        if self._next:
            self.take_one_of()

    def refusal(self, problem: str) -> Refused:
        return Refused(self.line, f"{problem}; write {self.statement.keyword} {self._usage}".rstrip())
