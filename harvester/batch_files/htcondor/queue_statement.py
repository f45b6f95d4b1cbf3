"""Works out the tasks of a `queue` statement, and the variables that each of them gets."""

import re
from collections.abc import Iterator

from harvester.batch_files.htcondor import classads
from harvester.batch_files.htcondor.lines import read_text, refuse_command
from harvester.batch_files.htcondor.macros import Column, Reading
from harvester.batch_files.plan import Line
from harvester.errors import HarvesterError
from harvester.formatting.text import clip, split_lines

TASKS_MAX = 100_000
_VARIABLES_MAX = 100
_KEYWORD = re.compile(r"(?:^|(?<=[\s,]))(in|from|matching)(?=[\s(\[]|$)", re.IGNORECASE)
_FIRST_VARIABLE = re.compile(r"(?:^|(?<=[\s,]))[A-Za-z_]")
_KIND = re.compile(r"(files?|dirs?|any)(?:\s+|(?=[(\[]))", re.IGNORECASE)
_SLICE = re.compile(
    r"\[ *(-?[0-9]{1,9})? *(?:: *(-?[0-9]{1,9})? *(?:: *(-?[0-9]{1,9})? *)?)?\](?:\s+|(?=\())"
)
_WORD = re.compile(r"[^\s,]+")
_SEPARATOR = re.compile(r"[ \t,][ \t]*")
_BLANK_OR_COMMENT = re.compile(r"[\s,]*$|#+(\s|$)")
"""A spreadsheet saves a blank row as commas. A line such as `#ff0000` may well be an item."""


def queued_by(
    statement: str, line: Line, following: Iterator[tuple[Line, str]], reading: Reading, room: int
) -> tuple[int, dict[str, Column]]:
    """Returns the number of tasks, which may be up to `room`, and their variables.

    `statement` is what follows the word `queue`. A list in brackets goes on in the `following` lines.
    """
    if not (keyword := _KEYWORD.search(statement)):
        count = _count(statement)
        _check_room(count, room)
        return count, {"step": list(map(str, range(count)))}
    head = statement[: keyword.start()]
    split = found.start() if (found := _FIRST_VARIABLE.search(head)) else len(head)
    repeats = _count(head[:split].strip(" \t,"))
    names = _WORD.findall(head[split:].lower()) or ["item"]
    if len(names) > _VARIABLES_MAX or not all(re.fullmatch(r"[\w.]+", name) for name in names):
        raise HarvesterError(
            f"{clip(head, 80)!r} is no list of variables; write it like queue a, b from FILE"
        )
    items = _items(keyword[1].lower(), statement[keyword.end() :].strip(), line, following, reading)
    _check_room(max(repeats, 1) * len(items), room)
    reading.charge(10 * repeats * len(items) * len(names))
    rows = [_cells(item, len(names)) for item in items.values()]
    for doubt in _doubts(names, dict(zip(items, rows, strict=True))):
        reading.notice(line, doubt)
    variables: dict[str, Column] = {
        name: [row[column] for row in rows for _ in range(repeats)] for column, name in enumerate(names)
    }
    variables["itemindex"] = variables["row"] = [str(index) for index in items for _ in range(repeats)]
    variables["step"] = [str(step) for _ in items for step in range(repeats)]
    return repeats * len(items), variables


def _doubts(names: list[str], rows: dict[int, list[str]]) -> Iterator[str]:
    """Yields a notice for each way in which HTCondor's reading of the rows may not be what was meant."""
    if [cell.strip('"').lower() for cell in next(iter(rows.values()), ())] == names:
        yield "the first item looks like a header, and is queued as in HTCondor; `from [1:] FILE` skips it"
    if short := [index for index, row in rows.items() if "" in row]:
        yield f"item {short[0] + 1} of the list has an empty value, and is queued with it"
    if any(row[0].startswith("#") for row in rows.values()):
        yield "an item starts with #, and is queued as in HTCondor; a comment needs a space after its #"
    if any(cell.count('"') % 2 for row in rows.values() for cell in row[:-1]):
        yield "a value is split inside its quotes, as in HTCondor; only the last may hold a space or a comma"
    elif any(row[-1].startswith(",") for row in rows.values()):
        yield "a value starts with a comma, since a space before it already ends the last one"
    elif len(names) > 1 and any("," in row[-1] for row in rows.values()):
        yield f"a value of {names[-1]} holds a comma, since the last variable gets the rest of its line"


def _count(text: str) -> int:
    try:
        count = classads.number_of(text or "1")
    except HarvesterError:
        count = -1
    if count < 0 or count != int(count):
        raise HarvesterError(
            f"{clip(text, 80)!r} is not a number of jobs; write queue 5, queue x in A B, queue x from FILE "
            "or queue x matching *.dat, with no comment after it"
        )
    return int(count)


def _check_room(count: int, room: int) -> None:
    if count > room:
        raise HarvesterError(f"a submit file may queue up to {TASKS_MAX:,} jobs; split it")


def _cells(item: str, count: int) -> list[str]:
    """Splits at a comma or a space. The last variable gets the rest of the line."""
    if count == 1:
        return [item]
    cells = item.split("\x1f")[:count] if "\x1f" in item else _SEPARATOR.split(item, count - 1)
    return cells + [""] * (count - len(cells))


def _items(
    keyword: str, source: str, line: Line, following: Iterator[tuple[Line, str]], reading: Reading
) -> dict[int, str]:
    """Returns the items that the slice chooses, by their indexes in the whole list."""
    kind = "any"
    if keyword == "matching" and (found := _KIND.match(source)):
        kind = found[1].lower().removesuffix("s")
        source = source[found.end() :]
    chosen = slice(None)
    if found := _SLICE.match(source):
        chosen = slice(*(int(each) if each else None for each in found.groups()))
        source = source[found.end() :]
        if chosen.step is not None and chosen.step < 1:
            raise HarvesterError("a slice's step must be 1 or more")
    if not source:
        raise HarvesterError(f"nothing follows {keyword!r}; name the items")
    if keyword == "from" and not source.startswith("("):
        return _rows_of_file(source, chosen, line, reading)
    items = _lines_in_brackets(source[1:], following) if source.startswith("(") else [source]
    if keyword != "from":
        items = _WORD.findall(" ".join(items))
    if keyword == "matching":
        items = _matching(items, kind, reading)
    indexes = range(len(items))[chosen]
    _check_room(len(indexes), TASKS_MAX)
    return {index: items[index] for index in indexes}


def _lines_in_brackets(first: str, following: Iterator[tuple[Line, str]]) -> list[str]:
    if first.endswith(")"):
        return [first[:-1].strip()] if first[:-1].strip() else []
    items = [first.strip()] if first.strip() else []
    for _, text in following:
        if text.startswith(")"):
            return items
        if not text.startswith("#"):
            items.append(text)
    raise HarvesterError("the list has no end; put its closing bracket on a line of its own")


def _rows_of_file(name: str, chosen: slice, line: Line, reading: Reading) -> dict[int, str]:
    """The slice counts every line, as HTCondor's does, since `[1:]` may be there to skip a comment."""
    if name.endswith("|"):
        raise refuse_command(name)
    text = read_text(reading, name).rstrip()
    lines = split_lines(text) if text else []
    indexes = range(len(lines))[chosen]
    rows = {index: row for index in indexes if not _BLANK_OR_COMMENT.match(row := lines[index].strip())}
    _check_room(len(rows), TASKS_MAX)
    if len(rows) < len(indexes):
        reading.notice(line, f"blank lines and comments in {name} are skipped, though HTCondor queues them")
    return rows


def _matching(patterns: list[str], kind: str, reading: Reading) -> list[str]:
    """Lists each match once. A folder's name ends in a slash."""
    files, folder = reading.submitter.files, reading.submitter.folder
    matches: dict[str, None] = {}
    for pattern in patterns:
        paths = files.matching(pattern, folder)
        reading.charge(500 * (10 + len(paths)))
        for path in paths:
            is_folder = files.is_folder(folder / path)
            if kind in ("any", "dir" if is_folder else "file"):
                matches[path.rstrip("/") + "/" if is_folder else path] = None
    return list(matches)
