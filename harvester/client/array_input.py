"""Reads the file of `--each`, and checks it against the placeholders in the command."""

import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import IO, NamedTuple

from harvester.client.each import lists, tables
from harvester.errors import HarvesterError
from harvester.formatting.text import clip, decode_typed, some_of
from harvester.formatting.units import format_size
from harvester.host.terminal import notice
from harvester.jobs import arrays
from harvester.jobs.arrays import ITEMS_MAX, PLACEHOLDER, TOO_MANY
from harvester.jobs.request import variables_to_fill
from harvester.model import Sweep, check_command

LIST_BYTES_MAX = 256 << 20
_SAVE_AS = 'save it as UTF-8 text, or from a spreadsheet as "CSV UTF-8"'


class ParsedArray(NamedTuple):
    sweep: Sweep
    pages: dict[str, bytes]


def read_each(file: IO[bytes], command: Sequence[str], env: Mapping[str, str]) -> ParsedArray:
    """Reads the rows. A `{}` in the command or a variable makes the file a list, and a `{column}` a table."""
    source = str(getattr(file, "name", "-"))
    variables = variables_to_fill(env)
    named = list(placeholders([*command, *(env[name] for name in variables)]))
    try:
        columns, rows = _read_rows(source, _text_of(file), named)
        if len(rows) > ITEMS_MAX:
            raise HarvesterError(TOO_MANY)
        longest = dict(zip(columns, max(rows, key=lambda row: sum(map(len, row))), strict=True))
        check_filled(command, env, longest)
    except HarvesterError as error:
        raise HarvesterError(f"--each {source}: {error}") from None
    return ParsedArray(Sweep(((1, len(rows), 1),), tuple(columns), variables), arrays.pages_of(rows))


def check_filled(command: Sequence[str], env: Mapping[str, str], row: Mapping[str, str]) -> None:
    """Refuses a row with which no process could be started."""
    filled = {name: arrays.fill([env[name]], row)[0] for name in variables_to_fill(env)}
    check_command(arrays.fill(command, row), {**env, **filled})


def placeholders(command: Sequence[str]) -> Iterator[tuple[str, bool]]:
    """Yields each placeholder's name, with whether it is surely one and not part of a script."""
    for word in command:
        for found in PLACEHOLDER.finditer(word):
            if (name := found["name"]) is not None:
                yield (
                    name,
                    bool(re.fullmatch(r"\w[\w -]*", name)) and " " not in word.replace(name, ""),
                )


def _text_of(file: IO[bytes]) -> str:
    if len(data := file.read(LIST_BYTES_MAX + 1)) > LIST_BYTES_MAX:
        raise HarvesterError(f"it is over the limit of {format_size(LIST_BYTES_MAX)}")
    if max(data.count(b"\n"), data.count(b"\r")) > ITEMS_MAX + 1:
        raise HarvesterError(TOO_MANY)
    return decode_typed(data, _SAVE_AS)


def _read_rows(source: str, text: str, named: list[tuple[str, bool]]) -> tuple[list[str], list[list[str]]]:
    """Returns the names of the columns that the job uses, and those columns of each task's row."""
    names = {name for name, _ in named}
    is_a_table = source.lower().endswith((".csv", ".tsv"))
    if "" in names and not is_a_table:
        return [""], lists.read(source, text)
    table = tables.Table(source, text, names - {""})
    header = table.header.names
    _check_names(named, table.header, is_a_table)
    columns = [name for name in header if name and name in names]
    if twice := [name for name in columns if header.count(name) > 1]:
        raise HarvesterError(f"line {table.header.line} has two columns called {twice[0]}")
    return columns, table.read(columns)


def _check_names(named: list[tuple[str, bool]], found: tables.Header, is_a_table: bool) -> None:
    header = found.names
    choices = some_of([f"{{{clip(name, 40)}}}" for name in header if name])
    if any(not name for name, _ in named):
        raise HarvesterError(
            f"a table's first line is its header, so write {choices} in place of {{}}; "
            "if it is a plain list, call it .txt"
        )
    if not any(name in header for name, _ in named) and not any(is_sure for _, is_sure in named):
        raise HarvesterError(f"the command uses none of it; put {choices if is_a_table else '{}'} in it")
    folded = [name.casefold() for name in header]
    for name, is_sure in named:
        if name in header:
            continue
        if is_sure or get_close_matches(name.casefold().partition(":")[0], folded, cutoff=0.8):
            raise HarvesterError(
                f"its header, on line {found.line}, has no column {name}, only {choices}; "
                f"for the braces themselves, write {{{{{name}}}}}"
            )
        if name.isidentifier():
            notice(f"{{{name}}} is no column of the table, so it is passed on as it is")
