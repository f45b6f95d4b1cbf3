"""Goes through a submit file's statements: definitions, conditions, includes and `queue`."""

import platform
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from harvester.batch_files.htcondor.classads import COMPARISONS
from harvester.batch_files.htcondor.lines import logical_lines, read_text, refuse_command
from harvester.batch_files.htcondor.macros import Column, Definition, Macros, Reading, blaming
from harvester.batch_files.htcondor.queue_statement import TASKS_MAX, queued_by
from harvester.batch_files.plan import Line, Refused
from harvester.errors import HarvesterError
from harvester.formatting.text import clip

_VERSION = (23, 9, 6)
"""`if version` compares with this, which is the HTCondor that the tests run."""
_INCLUDES_DEPTH_MAX = 20
_STATEMENT_WORK = 1000
_QUEUE_WORK = 3000
_DEFINITION_WORK = 50
_DEFINITION = re.compile(r"(\+?[\w.]+)\s*(@?)=\s*(.*)", re.DOTALL)
_QUEUE = re.compile(r"queue(?:\s+(.*))?", re.IGNORECASE | re.DOTALL)
_CONDITION = re.compile(r"(if|elif|else|endif)\b(?!\s*=)\s*(.*)", re.IGNORECASE | re.DOTALL)
_DIRECTIVE = re.compile(r"(include|error|warning)\b([^:=]*):\s*(.*)", re.IGNORECASE | re.DOTALL)
_VERSION_TEST = re.compile(r"version\s*([=!]=|[<>]=?)\s*([0-9]{1,4}(?:\.[0-9]{1,4}){1,2})")


class Queued(NamedTuple):
    """The tasks of one `queue` statement."""

    line: Line
    macros: Macros
    cluster: int
    first_process: int


@dataclass
class _Branch:
    """An `if` whose `endif` is still to come."""

    line: Line
    is_active: bool = False
    is_settled: bool = False
    """No later branch may be taken."""


class Statements:
    """Reads one submit file with all that it includes."""

    def __init__(
        self,
        reading: Reading,
        file: str,
        cluster: int,
        next_number: Callable[[], int] | None,
        appended: Sequence[tuple[str, str]],
    ) -> None:
        self._reading = reading
        self._cluster = cluster
        self._next_number = next_number
        self._appended = appended
        self._command_line = Line(file)
        self._process = 0
        self._room = TASKS_MAX
        self._executable: str | None = None
        self._since_queue: list[Definition] = []
        self.has_queue = False
        self.definitions: dict[str, Definition] = {}
        for name, text in _predefined(file, reading.submitter.now).items():
            self.define(name, text, self._command_line)

    def define(self, name: str, text: str, line: Line) -> None:
        """A macro's references to itself are replaced at once. All others are expanded at `queue`."""
        key = re.sub(r"^\+", "my.", name.lower())
        self._note_uses(text)
        if f"$({key}" in text.lower():
            before = self.definitions[key].text if key in self.definitions else ""
            itself = re.compile(rf"(?<!\$)\$\({re.escape(key)}(?::([^()]*))?\)", re.IGNORECASE)
            self._reading.charge(len(before) * text.count("$("))
            text = itself.sub(lambda found: before or found[1] or "", text)
        self.definitions[key] = Definition(name, text.strip(), line)
        self._since_queue.append(self.definitions[key])

    def late(self) -> Iterator[tuple[Line, str]]:
        """Yields a notice if the file ends in definitions, which no job has got."""
        for name, _, line in self._since_queue[:1]:
            yield line, f"{clip(name, 80)} and all below it are passed over, since no queue follows"

    def _note_uses(self, text: str) -> None:
        """A macro counts as used even if only a line that is passed over refers to it."""
        self._reading.used.update(re.findall(r"[\w.]+", text.partition("$")[2].lower()))

    def read(self, text: str, file: str, depth: int = 0) -> Iterator[Queued]:
        lines = logical_lines(text, file)
        branches: list[_Branch] = []
        for line, statement in lines:
            if not statement or statement.startswith("#"):
                continue
            with blaming(line):
                self._reading.charge(_STATEMENT_WORK)
                is_active = not branches or branches[-1].is_active
                if found := _CONDITION.fullmatch(statement):
                    self._branch(branches, found[1].lower(), found[2], line)
                elif (found := _QUEUE.fullmatch(statement)) and is_active:
                    yield from self._queue(found[1] or "", line, lines)
                elif found := _DEFINITION.fullmatch(statement):
                    value = _block(found[3], lines) if found[2] else found[3]
                    if is_active:
                        self.define(found[1], value, line)
                elif is_active:
                    yield from self._directive(statement, line, depth)
        if branches:
            raise Refused(branches[-1].line, "this if has no end; add endif")

    def _macros(self, variables: dict[str, Column] | None = None, count: int = 1) -> Macros:
        """Returns what the next tasks see. It is valid only until the next statement is read."""
        numbers = list(map(str, range(self._process, self._process + count)))
        live: dict[str, Column] = dict.fromkeys(("row", "itemindex", "step"), "0")
        live |= dict.fromkeys(("cluster", "clusterid"), str(self._cluster))
        live |= dict.fromkeys(("process", "procid"), numbers[0] if count == 1 else numbers)
        return Macros(self._reading, self.definitions, live | (variables or {}), count)

    def _branch(self, branches: list[_Branch], word: str, condition: str, line: Line) -> None:
        if word == "if":
            branches.append(_Branch(line, is_settled=bool(branches) and not branches[-1].is_active))
        elif not branches:
            raise HarvesterError(f"this {word} follows no if; remove it")
        if word in ("else", "endif") and condition and not condition.startswith("#"):
            raise HarvesterError(f"nothing may follow {word}; for another condition, write elif")
        if word == "endif":
            branches.pop()
            return
        branch = branches[-1]
        branch.is_active = not branch.is_settled and (word == "else" or self._is_true(condition))
        branch.is_settled |= branch.is_active

    def _is_true(self, condition: str) -> bool:
        macros = self._macros()
        text = macros.text(condition).strip().lower()
        is_negated = text.startswith("!")
        text = text.removeprefix("!").strip()
        if found := re.fullmatch(r"defined(?:\s+(.*))?", text):
            is_true = bool(found[1] and ("$" in condition or macros.value(found[1])))
        elif found := _VERSION_TEST.fullmatch(text):
            wanted = tuple(map(int, found[2].split(".")))
            is_true = bool(COMPARISONS[found[1]](_VERSION[: len(wanted)], wanted))
        elif re.fullmatch(r"|true|false|yes|no|-?[0-9]+(\.[0-9]*)?", text):
            is_true = text.strip("-0.") not in ("", "false", "no")
        else:
            raise HarvesterError(
                f"{clip(text, 80)!r} is not a simple condition; write defined NAME, true, false or a number"
            )
        return is_true != is_negated

    def _directive(self, statement: str, line: Line, depth: int) -> Iterator[Queued]:
        if not (found := _DIRECTIVE.fullmatch(statement)):
            raise HarvesterError(
                f"cannot read {clip(statement, 80)!r}; write NAME = VALUE or queue, or start a comment with #"
            )
        word, options = found[1].lower(), found[2].lower().split()
        argument = self._macros().text(found[3]).strip()
        submitter = self._reading.submitter
        if word == "error":
            raise HarvesterError(f"the file stops here, and says {clip(argument, 200)!r}")
        if word == "warning":
            self._reading.notice(line, f"the file warns {clip(argument, 200)!r}")
        elif "command" in options or argument.endswith("|"):
            raise refuse_command(argument)
        elif options not in ([], ["ifexist"]):
            raise HarvesterError("include takes only the option ifexist; write include : FILE")
        elif depth >= _INCLUDES_DEPTH_MAX:
            raise HarvesterError(f"includes are nested over {depth} deep; check that none includes itself")
        elif not options or submitter.files.exists(submitter.folder / argument):
            yield from self.read(read_text(self._reading, argument), argument, depth + 1)

    def _queue(self, statement: str, line: Line, following: Iterator[tuple[Line, str]]) -> Iterator[Queued]:
        for name, text in self._appended:
            self.define(name, text, self._command_line)
        self.has_queue = True
        self._since_queue = []
        statement = self._macros().text(statement).strip()
        count, variables = queued_by(statement, line, following, self._reading, self._room)
        if not count:
            self._reading.notice(line, "this queues no job")
            return
        self._start_cluster_if_needed()
        self._reading.charge(_QUEUE_WORK + _DEFINITION_WORK * len(self.definitions))
        yield Queued(line, self._macros(variables, count), self._cluster, self._process)
        self._process += count
        self._room -= count

    def _start_cluster_if_needed(self) -> None:
        executable = self.definitions["executable"].text if "executable" in self.definitions else ""
        if self._executable not in (None, executable):
            if self._next_number is None:
                raise HarvesterError("a second executable starts a second cluster; give it a file of its own")
            self._cluster = self._next_number()
            self._process = 0
        self._executable = executable


def _block(tag: str, following: Iterator[tuple[Line, str]]) -> str:
    """Returns the lines of a value that starts with `@=TAG`."""
    lines: list[str] = []
    for _, text in following:
        if text == f"@{tag}":
            return "\n".join(lines)
        if not text.startswith("#"):
            lines.append(text)
    raise HarvesterError(f"the value has no end; add a line that says @{clip(tag, 40)}")


def _predefined(file: str, now: float) -> dict[str, str]:
    year, month, day = time.strftime("%Y %m %d", time.localtime(now)).split()
    return {
        "SUBMIT_FILE": file,
        "SUBMIT_TIME": str(int(now)),
        "YEAR": year,
        "MONTH": month,
        "DAY": day,
        "JobId": "$(ClusterId).$(ProcId)",
        "OPSYS": {"Darwin": "MACOS"}.get(platform.system(), platform.system().upper()),
        "ARCH": {"x86_64": "X86_64", "AMD64": "X86_64"}.get(platform.machine(), platform.machine()),
        "IsLinux": str(int(platform.system() == "Linux")),
        "IsWindows": str(int(platform.system() == "Windows")),
    }
