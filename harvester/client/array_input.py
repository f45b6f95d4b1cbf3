"""Reads `--array` and `--each`."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from itertools import islice, pairwise
from typing import IO, NamedTuple

from harvester import arrays
from harvester.arrays import ITEMS_MAX, PLACEHOLDER
from harvester.errors import HarvesterError
from harvester.model import SPANS_MAX, Array, check_command
from harvester.terminal import notice
from harvester.text import clip, some_of
from harvester.units import count, format_size

LIST_BYTES_MAX = 256 << 20
_SPAN = re.compile(r"([0-9]{1,18})(?: *- *([0-9]{1,18})(?: *: *([0-9]{1,18}))?)?")
_QUOTED_CELL = re.compile(r'"(?=.*(,|""))([^"]|"")+"')
_TOO_MANY = f"an array has at most {ITEMS_MAX:,} tasks"
_SAVE_AS = 'save it as UTF-8 text, or from a spreadsheet as "CSV UTF-8"'


class Listing(NamedTuple):
    array: Array
    pages: dict[str, bytes]


def parse_array(text: str) -> Array:
    """Such as `1-100`, `0-50:5` and `1,4,10-20`."""
    ranges = []
    for part in map(str.strip, text.split(",")):
        if not (found := _SPAN.fullmatch(part)):
            raise HarvesterError(
                f"{clip(part, 40)!r} is not a number or a range; write it like 1-100,200,300-400:10"
            )
        if re.search(r"\b0\d", part):
            raise HarvesterError(f"{part} has a leading zero; a comma parts numbers, and none is padded")
        first, last, step = int(found[1]), int(found[2] or found[1]), int(found[3] or 1)
        if last < first or not step:
            raise HarvesterError(f"{part} holds no number; a range goes upwards, in steps of at least 1")
        ranges.append(range(first, last + 1, step))
    if (size := sum(map(len, ranges))) > ITEMS_MAX:
        raise HarvesterError(f"{_TOO_MANY}, and that is {size:,}")
    if len(ranges) > SPANS_MAX:
        raise HarvesterError(f"it has over {SPANS_MAX:,} parts; put them in a file for --each")
    if (twice := _named_twice(ranges)) is not None:
        raise HarvesterError(f"it names {twice} twice")
    return Array(tuple((each.start, len(each), each.step) for each in ranges))


def _named_twice(ranges: list[range]) -> int | None:
    ordered = sorted(ranges, key=lambda each: each.start)
    if all(one[-1] < other.start for one, other in pairwise(ordered)):
        return None
    seen: set[int] = set()
    for each in ordered:
        if not seen.isdisjoint(each):
            return next(label for label in each if label in seen)
        seen.update(each)
    return None


def read_each(file: IO[bytes], command: Sequence[str], env: Mapping[str, str]) -> Listing:
    """`{}` in the command makes it a list, and `{column}` a table."""
    name, named = getattr(file, "name", "-"), list(_placeholders(command))
    try:
        text, is_a_table = _text_of(file), str(name).lower().endswith((".csv", ".tsv"))
        if any(not each for each, _ in named) and not is_a_table:
            columns, rows = [""], _read_list(text)
        else:
            columns, rows = _read_table(text, named, is_a_table)
        if not rows:
            raise HarvesterError("it is empty" if columns == [""] else "it has no rows below its header")
        if len(rows) > ITEMS_MAX:
            raise HarvesterError(_TOO_MANY)
        longest = max(rows, key=lambda row: sum(map(len, row)))
        check_command(arrays.fill(command, dict(zip(columns, longest, strict=True))), env)
    except (HarvesterError, csv.Error) as error:
        raise HarvesterError(f"--each {name}: {error}") from None
    return Listing(Array(((1, len(rows), 1),), tuple(columns)), arrays.pages_of(rows))


def _placeholders(command: Sequence[str]) -> Iterator[tuple[str, bool]]:
    """Each with whether it could only be meant as one, and is not part of some inline script."""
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
        raise HarvesterError(_TOO_MANY)
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise HarvesterError(f"line {line} is not UTF-8 text; {_SAVE_AS}") from None
    if "\0" in text:
        raise HarvesterError(f"it holds a NUL, as a workbook or UTF-16 does; {_SAVE_AS}")
    return text


def _read_list(text: str) -> list[list[str]]:
    lines = list(filter(None, map(str.strip, re.split(r"\r\n?|\n", text))))
    if quoted := next((line for line in lines if line[0] == '"' and _QUOTED_CELL.fullmatch(line)), None):
        raise HarvesterError(
            f"the quotes of {clip(quoted, 40)} may be a spreadsheet's; "
            "take them off, or use a CSV with a header"
        )
    return [[line] for line in lines]


def _read_table(
    text: str, named: list[tuple[str, bool]], is_a_table: bool
) -> tuple[list[str], list[list[str]]]:
    """Only the columns that the command names. Spreadsheets part them by commas, semicolons or tabs."""
    names = {name for name, _ in named}
    headers = {mark: next(_rows(text, mark, strict=False), (0, []))[1] for mark in ",;\t"}
    mark = max(headers, key=lambda mark: (len(names.intersection(headers[mark])), len(headers[mark])))
    header = _spelled_as(names, headers[mark])
    if not header:
        raise HarvesterError("it is empty")
    _check_names(named, header, is_a_table)
    columns = [name for name in header if name and name in names]
    if twice := [name for name in columns if header.count(name) > 1]:
        raise HarvesterError(f"it has two columns called {twice[0]}")
    places, width, rows = [header.index(name) for name in columns], len(header), []
    while not header[width - 1]:
        width -= 1
    for line, row in islice(_rows(text, mark, strict=True), 1, None):
        if len(row) < width or any(row[width:]):
            cure = f"; a value that holds {mark!r} needs quotes around it" * (len(row) > width)
            raise HarvesterError(
                f"line {line} has {count(len(row), 'value')}, and the header has {width}{cure}"
            )
        rows.append([row[place] for place in places])
    return columns, rows


def _spelled_as(names: set[str], header: list[str]) -> list[str]:
    """The command's `{rate}` is the header's `Rate`, unless the header has both."""
    spellings = {name.casefold(): name for name in sorted(names.difference(header))}
    return [name if name in names else spellings.get(name.casefold(), name) for name in header]


def _rows(text: str, mark: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Those that are not empty, each with its line."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=mark, skipinitialspace=True, strict=strict)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]) and not (
                reader.line_num == 1 and row[0][:4] == "sep="
            ):
                yield reader.line_num, cells
    except csv.Error as error:
        raise HarvesterError(f"line {reader.line_num}: {error}; check its quotes and its length") from None


def _check_names(named: list[tuple[str, bool]], header: list[str], is_a_table: bool) -> None:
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
                f"its first line has no column {name}, only {choices}; "
                f"for the braces themselves, write {{{{{name}}}}}"
            )
        if name.isidentifier():
            notice(f"{{{name}}} is no column of the table, so it is passed on as it is")
