"""Expands macros for all the tasks of a `queue` statement at once.

A text that is the same for every task expands to one string. Any other expands to a list with a string for
each task. So a file is parsed once, however many tasks it queues.
"""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from random import Random
from typing import NamedTuple

from harvester.batch_files.htcondor import classads, macro_functions
from harvester.batch_files.htcondor.submitter import Submitter
from harvester.batch_files.plan import Line, Refused
from harvester.errors import HarvesterError
from harvester.formatting.text import clip, printable

Column = str | list[str]

_DEPTH_MAX = 40
_WORK_MAX = 100_000_000
"""Work is counted in the characters that expansion makes, with a charge for each step."""
_STEP_WORK = 200
_OPENING = re.compile(
    r"\$(\$|ENV|INT|REAL|STRING|EVAL|SUBSTR|CHOICE|RANDOM_CHOICE|RANDOM_INTEGER|BASENAME|DIRNAME"
    r"|F[fpduwnxbqa]*|)\("
)
_BRACKET_OR_COMMA = re.compile("[(),]")
_NAME = re.compile(r"[\w./]*")
_FUNCTIONS: dict[str, tuple[Callable[..., str], range]] = {
    "INT": (macro_functions.integer, range(1, 3)),
    "REAL": (macro_functions.real, range(1, 3)),
    "STRING": (macro_functions.string, range(1, 3)),
    "EVAL": (macro_functions.evaluated, range(1, 2)),
    "SUBSTR": (macro_functions.substring, range(2, 4)),
    "CHOICE": (macro_functions.choice, range(2, 100_000)),
    "RANDOM_CHOICE": (macro_functions.random_choice, range(1, 100_000)),
    "RANDOM_INTEGER": (macro_functions.random_integer, range(2, 4)),
}
"""Maps each name to its function, and to the numbers of arguments that it takes."""


class Definition(NamedTuple):
    name: str
    """This is spelt as the user wrote it."""
    text: str
    line: Line


def rows_of(columns: Iterable[Column], count: int) -> Iterator[tuple[str, ...]]:
    """Yields the values of each of so many tasks."""
    return zip(*(repeat(each, count) if isinstance(each, str) else each for each in columns), strict=True)


@contextmanager
def blaming(line: Line) -> Iterator[None]:
    """Gives a line to any error that has none yet."""
    try:
        yield
    except Refused:
        raise
    except HarvesterError as error:
        raise Refused(line, str(error)) from None


class Reading:
    """What all expansions share while one submit file is read."""

    def __init__(self, submitter: Submitter) -> None:
        self.submitter = submitter
        self.dice = Random()
        self.used: set[str] = set()
        """These are the names of the macros that something refers to."""
        self._notices: dict[tuple[Line, str], None] = {}
        self._work = 0

    def notice(self, line: Line, text: str) -> None:
        self._notices[line, text] = None

    def notices(self) -> tuple[str, ...]:
        """Returns each notice once, in the order of the lines."""
        ordered = sorted(self._notices, key=lambda notice: (notice[0].file, notice[0].number))
        return tuple(printable(f"{line}: {text}") for line, text in ordered)

    def charge(self, work: int) -> None:
        self._work += work
        if self._work > _WORK_MAX:
            raise HarvesterError(
                "the file expands to too much text; check its macros and includes, or queue fewer jobs"
            )


class Macros:
    """The macros that some tasks see. Names are in lower case, and `live` ones hide the definitions."""

    def __init__(
        self, reading: Reading, definitions: Mapping[str, Definition], live: Mapping[str, Column], count: int
    ) -> None:
        self.reading, self.definitions, self.live, self.count = reading, definitions, live, count
        self._known: dict[str, Column | None] = {}
        self._depth = 0

    def value(self, name: str) -> Column | None:
        """Returns a macro's expanded value, or None if it is not defined."""
        if name not in self._known:
            self.reading.used.add(name)
            self._known[name] = self._look_up(name)
        return self._known[name]

    def _look_up(self, name: str) -> Column | None:
        if name == "dollar":
            return "$"
        if (values := self.live.get(name)) is None:
            return self.expand(self.definitions[name].text) if name in self.definitions else None
        if isinstance(values, str):
            return self.expand(values)
        if "$" not in "".join(values):
            return values
        return [self._of_task(task).text(value) for task, value in enumerate(values)]

    def text(self, text: str) -> str:
        """Expands a text for the first task."""
        expanded = self.expand(text)
        return expanded if isinstance(expanded, str) else expanded[0]

    def expand(self, text: str) -> Column:
        if "$" not in text:
            return text
        if self._depth > _DEPTH_MAX:
            raise HarvesterError(
                f"macros are nested over {_DEPTH_MAX} deep; check that none leads back to itself"
            )
        self._depth += 1
        parts: list[Column] = []
        position = 0
        while opening := _OPENING.search(text, position):
            arguments, end = self._arguments(text, opening.end())
            value = self._call(opening[1], arguments) if arguments else None
            if value is None:
                end = opening.end()
                value = opening[0]
            parts += (text[position : opening.start()], value)
            position = end
        self._depth -= 1
        return self._joined([*parts, text[position:]])

    def _arguments(self, text: str, start: int) -> tuple[list[str], int]:
        """Returns the arguments up to the closing bracket and where that ends, or none if it is missing."""
        arguments: list[str] = []
        depth = 0
        for mark in _BRACKET_OR_COMMA.finditer(text, start):
            self.reading.charge(_STEP_WORK)
            if mark[0] == "(":
                depth += 1
            elif not depth:
                arguments.append(text[start : mark.start()])
                start = mark.end()
                if mark[0] == ")":
                    return arguments, start
            elif mark[0] == ")":
                depth -= 1
        return [], start

    def _joined(self, parts: list[Column]) -> Column:
        parts = [part for part in parts if part]
        fixed = [part for part in parts if isinstance(part, str)]
        if len(fixed) == len(parts):
            self.reading.charge(sum(map(len, fixed)))
            return "".join(fixed)
        for part in parts:
            size = len(part) * self.count if isinstance(part, str) else sum(map(len, part))
            self.reading.charge(size + self.count)
        return list(map("".join, rows_of(parts, self.count)))

    def _map(self, function: Callable[..., str], columns: list[Column], is_random: bool = False) -> Column:
        if all(isinstance(each, str) for each in columns) and not (is_random and self.count > 1):
            self.reading.charge(sum(map(len, columns)))
            return function(*columns)
        values = []
        for row in rows_of(columns, self.count):
            self.reading.charge(_STEP_WORK + sum(map(len, row)))
            values.append(function(*row))
        return values

    def _of_task(self, task: int) -> "Macros":
        self.reading.charge(_STEP_WORK * len(self.live))
        live = {name: each if isinstance(each, str) else each[task] for name, each in self.live.items()}
        macros = Macros(self.reading, self.definitions, live, 1)
        macros._depth = self._depth + 1
        return macros

    def _call(self, function: str, arguments: list[str]) -> Column | None:
        """Returns None if the text is no macro after all, as `$(date +%s)` is not."""
        body = ",".join(arguments)
        if not function:
            return self._reference(body)
        if function == "$":
            identity = [self.live["clusterid"], self.live["procid"]]
            return self._map(_at_match, [self.expand(body), *identity])
        if function == "ENV":
            name, has_default, default = body.partition(":")
            unset = self.expand(default) if has_default else "UNDEFINED"
            return self._map(self.reading.submitter.variables.get, [self.expand(name), unset])
        if function not in _FUNCTIONS:
            options = {"BASENAME": "nx", "DIRNAME": "p"}.get(function, function[1:])
            folder = self._initial_folder() if "f" in options else ""
            return self._map(partial(macro_functions.file_name_parts, options), [self._named(body), folder])
        return self._function(function, arguments)

    def _function(self, name: str, arguments: list[str]) -> Column:
        function, counts = _FUNCTIONS[name]
        if len(arguments) not in counts:
            raise HarvesterError(
                f"${name} cannot take {len(arguments)} arguments; see condor_submit's manual"
            )
        is_random = name.startswith("RANDOM")
        if is_random:
            function = partial(function, self.reading.dice)
        columns = [self.expand(each) for each in arguments]
        if name == "SUBSTR":
            columns[0] = self.value(arguments[0].strip().lower()) or ""
        elif name != "RANDOM_CHOICE" or len(arguments) == 1:
            columns[0] = self._named(arguments[0])
        if name == "CHOICE" and len(arguments) == 2:
            columns[1] = self._named(arguments[1])
        return self._map(function, columns, is_random)

    def _named(self, argument: str) -> Column:
        """A function's argument is the name of a macro, or else the value itself."""
        value = self.value(argument.strip().lower())
        return self.expand(argument.strip()) if value is None else value

    def _initial_folder(self) -> Column:
        given = self.value("initialdir") or self.value("initial_dir") or ""
        return self._map(partial(posixpath.join, str(self.reading.submitter.folder)), [given])

    def _reference(self, body: str) -> Column | None:
        name, _, default = body.partition(":")
        if "$" in name:
            body_of_each = self.expand(body)
            if isinstance(body_of_each, str):
                return None if "$" in body_of_each else self._reference(body_of_each)
            return [self._of_task(task).text(f"$({each})") for task, each in enumerate(body_of_each)]
        if not _NAME.fullmatch(name):
            return None
        value = self.value(name.lower()) or self.expand(default)
        if default and isinstance(value, list):
            return self._map(lambda given, other: given or other, [value, self.expand(default)])
        return value


def _at_match(body: str, cluster: str, process: str) -> str:
    """Expands `$$(...)`, which HTCondor does once it has chosen a machine."""
    if body.startswith("[") and body.endswith("]"):
        job = {"clusterid": int(cluster), "procid": int(process)}
        if (value := classads.evaluate(classads.parse(body[1:-1]), job)) is not None:
            return classads.text_of(value)
    raise HarvesterError(
        f"$$({clip(body, 60)}) depends on the machine, which may change while the job runs; "
        "write the value, or find it out in the job's script"
    )
