"""Lays out the rows of squeue and sinfo, by `--format` with its letters or `--Format` with its names."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from harvester.errors import HarvesterError
from harvester.formatting.text import suggestion
from harvester.host.terminal import STDOUT, write
from harvester.slurm_commands.arguments import Arguments
from harvester.slurm_commands.values import as_cell

Row = TypeVar("Row")

_BY_LETTER = re.compile(r"%(?P<right>\.?)(?P<width>[0-9]{0,4})(?P<key>.?)(?P<suffix>[^%]*)", re.DOTALL)
_BY_NAME = re.compile(r"(?P<key>[^:]*)(?::(?P<right>\.?)(?P<width>[0-9]{0,4})(?P<suffix>.*))?", re.DOTALL)
_WIDTH_BY_NAME = 20


@dataclass(frozen=True)
class Field(Generic[Row]):
    letter: str
    name: str
    title: str
    read: Callable[[Row], object]
    is_summed: bool = False
    """In sinfo, the field describes several nodes together, and so does not split them into rows."""


@dataclass(frozen=True)
class Column(Generic[Row]):
    field: Field[Row]
    width: int
    """A longer text is cut. With 0, a text takes what room it needs."""
    is_right_aligned: bool
    suffix: str

    def fit(self, text: str) -> str:
        text = text[: self.width or None]
        return (text.rjust if self.is_right_aligned else text.ljust)(self.width) + self.suffix


@dataclass(frozen=True)
class Layout(Generic[Row]):
    prefix: str
    columns: Sequence[Column[Row]]

    def lines(self, rows: Iterable[Row], *, with_header: bool) -> list[str]:
        table = [[column.field.title for column in self.columns]] if with_header else []
        separator = "|" if any("|" in column.suffix for column in self.columns) else ""
        table += [
            [as_cell(str(column.field.read(row)), separator) for column in self.columns] for row in rows
        ]
        return [self.prefix + "".join(map(Column.fit, self.columns, cells)) for cells in table]


def chosen(arguments: Arguments, fields: Sequence[Field[Row]]) -> Layout[Row] | None:
    """Returns the layout that the command line gives, if it gives one."""
    if (letters := arguments.value("format")) is not None:
        return by_letters(letters, fields)
    names = arguments.value("Format")
    return None if names is None else by_names(names, fields)


def by_letters(text: str, fields: Sequence[Field[Row]]) -> Layout[Row]:
    """Reads a format such as `%.18i %j`."""
    if text == "%all":
        text = "|".join(f"%{field.letter}" for field in fields if field.letter)
    known = {field.letter: field for field in fields if field.letter}
    columns = []
    for found in _BY_LETTER.finditer(text):
        if found["key"] not in known:
            letters = " ".join(f"%{letter}" for letter in sorted(known))
            raise HarvesterError(f"Invalid format specification: %{found['key']}; choose from {letters}")
        columns.append(
            Column(known[found["key"]], int(found["width"] or 0), bool(found["right"]), found["suffix"])
        )
    return Layout(text.partition("%")[0], columns)


def by_names(text: str, fields: Sequence[Field[Row]]) -> Layout[Row]:
    """Reads a format such as `JobID:.10,Name:|`."""
    known = {field.name: field for field in fields}
    columns = []
    for found in filter(None, map(_BY_NAME.fullmatch, filter(None, text.split(",")))):
        name = found["key"].strip().lower()
        if name not in known:
            raise HarvesterError(f"Invalid format specification: {found['key']}; {suggestion(name, known)}")
        width = _WIDTH_BY_NAME if found["width"] is None else int(found["width"] or 0)
        columns.append(Column(known[name], width, bool(found["right"]), found["suffix"] or ""))
    return Layout("", columns)


def in_order(rows: Iterable[Row], order: str, fields: Sequence[Field[Row]]) -> list[Row]:
    """Sorts by a list of letters such as `P,-i`. Numbers within a text compare as numbers."""
    ordered = list(rows)
    for key in reversed(order.split(",")):
        (column,) = by_letters(f"%{key.lstrip('+-')[:1]}", fields).columns
        ordered.sort(key=lambda row: _natural(str(column.field.read(row))), reverse=key.startswith("-"))
    return ordered


def _natural(text: str) -> list[str | int]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", text))]


def print_lines(lines: Iterable[str]) -> None:
    """Prints lines whose cells are already safe. A tab that the user has put in a format stays one."""
    write(STDOUT, "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))
