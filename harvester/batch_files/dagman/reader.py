"""Builds a `Dag` from a DAGMan file, and from the files that it includes and splices."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from harvester.batch_files.dagman.graph import (
    Dag,
    Dependency,
    InlineDescription,
    Node,
    Subdag,
    SubmitFile,
    check_for_cycles,
)
from harvester.batch_files.dagman.node_settings import SETTINGS
from harvester.batch_files.dagman.statements import Statement, Words, read_text, split_statements
from harvester.batch_files.htcondor.submitter import Submitter
from harvester.batch_files.plan import Line, Refused
from harvester.formatting.text import clip, split_lines, suggestion

DEPTH_MAX = 32
NODES_MAX = 100_000
_FILES_MAX = 10_000
_SIZE_MAX = 2_000_000
"""This bounds the sum of a DAG's lines, its mentions of nodes and its settings, with splices in place."""
_NAME_MAX = 1000
_CHARACTERS_PER_UNIT = 32

_NODE_USAGE = "NAME FILE [DIR FOLDER] [NOOP] [DONE]"
_DECLARATIONS = ("JOB", "NODE", "FINAL", "SUBDAG", "SPLICE", "SUBMIT-DESCRIPTION", "CONFIG")
_NOT_FOR_FINAL = ("RETRY", "ABORT-DAG-ON", "PRIORITY", "CATEGORY", "DONE")
_PASSED_OVER = {
    "DOT": "no picture of the DAG is written",
    "NODE_STATUS_FILE": "no status file is written",
    "JOBSTATE_LOG": "no log of the jobs' states is written",
    "SAVE_POINT_FILE": "no save file is written",
    "SET_JOB_ATTR": "a DAG has no attributes here",
}
_REFUSED = {
    "SERVICE": "start that program with `remote-run -d --service` instead",
    "PROVISIONER": "the pool's machines need no provisioning, so remove this line",
    "CONNECT": "order the splices with PARENT and CHILD instead",
    "PIN_IN": "order the splices with PARENT and CHILD instead",
    "PIN_OUT": "order the splices with PARENT and CHILD instead",
    "DATA": "copy the data with a JOB or a SCRIPT instead",
}
KEYWORDS = (
    *_DECLARATIONS,
    *SETTINGS,
    *_PASSED_OVER,
    *_REFUSED,
    "PARENT",
    "INCLUDE",
    "MAXJOBS",
    "ENV",
    "REJECT",
)


def read_dag(file: str, submitter: Submitter) -> Dag:
    """Reads a DAG. Its relative paths start in the submitter's folder, and not where its file is."""
    reader = _Reader(submitter)
    reader.read_scope(_Scope("", submitter.folder), file, Line(file), ())
    check_for_cycles(reader.dag.nodes, reader.dag.dependencies)
    return reader.dag


@dataclass(frozen=True)
class _Ends:
    """The nodes of a splice that have no parent in it, and those that have no child in it."""

    first: tuple[str, ...]
    last: tuple[str, ...]


@dataclass
class _Scope:
    """What the names in one DAG or splice stand for."""

    prefix: str
    folder: Path
    nodes: dict[str, Node] = field(default_factory=dict)
    ends: dict[str, _Ends] = field(default_factory=dict)
    """This has both splices and nodes. A node is both of its own ends."""
    descriptions: dict[str, InlineDescription] = field(default_factory=dict)
    parents: set[str] = field(default_factory=set)
    children: set[str] = field(default_factory=set)

    def category(self, name: str) -> str:
        return name if name.startswith("+") else self.prefix + name


class _Reader:
    def __init__(self, submitter: Submitter) -> None:
        self.dag = Dag()
        self._submitter = submitter
        self._file_count = 0
        self._size = 0
        self._told: set[str] = set()
        self._appends_by_default = False
        self._has_final = False

    def read_scope(self, scope: _Scope, file: str, line: Line, outer: tuple[Path, ...]) -> _Ends:
        """Reads the declarations first, since any line may name a node that a later one declares."""
        statements = list(self._statements(scope.folder, file, line, outer))
        for statement, files in statements:
            if statement.keyword in _DECLARATIONS:
                self._declare(statement, scope, files)
        for node in scope.nodes.values():
            if isinstance(node.work, SubmitFile):
                node.work = scope.descriptions.get(node.work.name, node.work)
        for statement, _ in statements:
            if statement.keyword not in _DECLARATIONS:
                self._apply(statement, scope)
        first = (ends.first for name, ends in scope.ends.items() if name not in scope.children)
        last = (ends.last for name, ends in scope.ends.items() if name not in scope.parents)
        return _Ends(
            tuple(name for names in first for name in names), tuple(name for names in last for name in names)
        )

    def _statements(
        self, folder: Path, file: str, line: Line, outer: tuple[Path, ...]
    ) -> Iterator[tuple[Statement, tuple[Path, ...]]]:
        """Yields each statement with the files that it lies within, and puts included files in place."""
        path = Path(os.path.normpath(folder / file))
        if path in outer:
            raise Refused(line, f"{file} would contain itself; remove this line")
        if len(outer) >= DEPTH_MAX:
            raise Refused(line, f"files are nested more than {DEPTH_MAX} deep; join some of them")
        files = (*outer, path)
        shown = file if folder == self._submitter.folder else os.path.relpath(path, self._submitter.folder)
        for statement in split_statements(self._text_of(folder / file, line), shown):
            self._grow(1, statement.line)
            if statement.keyword != "INCLUDE":
                yield statement, files
                continue
            words = Words(statement, "FILE")
            included = words.take()
            words.end()
            yield from self._statements(folder, included, statement.line, files)

    def _text_of(self, path: Path, line: Line) -> str:
        self._file_count += 1
        if self._file_count > _FILES_MAX:
            raise Refused(line, f"over {_FILES_MAX:,} files are spliced or included; use SUBDAG for some")
        text = read_text(self._submitter.files, path, line)
        self._grow(len(text) // _CHARACTERS_PER_UNIT, line)
        return text

    def _grow(self, size: int, line: Line) -> None:
        self._size += size
        if self._size > _SIZE_MAX or len(self.dag.nodes) > NODES_MAX:
            raise Refused(line, f"the DAG is too large (up to {NODES_MAX:,} nodes); split it with SUBDAG")

    def _pass_over(self, line: Line, what: str, reason: str) -> None:
        if what not in self._told:
            self._told.add(what)
            self.dag.notices.append(f"{line}: {what} is passed over; {reason}")

    def _declare(self, statement: Statement, scope: _Scope, files: tuple[Path, ...]) -> None:
        match statement.keyword:
            case "SPLICE":
                words = Words(statement, "NAME FILE [DIR FOLDER]")
                name = self._new_name(words, scope)
                file = words.take()
                folder = scope.folder / words.take() if words.takes("DIR") else scope.folder
                words.end()
                inner = _Scope(f"{scope.prefix}{name}+", Path(os.path.normpath(folder)))
                scope.ends[name] = self.read_scope(inner, file, statement.line, files)
            case "SUBMIT-DESCRIPTION":
                words = Words(statement, "NAME {, then the description's lines, then }")
                name = words.take()
                words.end()
                if statement.description is None:
                    raise words.refusal("the description is missing")
                if scope.descriptions.setdefault(name, statement.description) is not statement.description:
                    raise Refused(statement.line, f"{clip(name, 80)} is described twice; rename one")
            case "CONFIG":
                words = Words(statement, "FILE")
                file = words.take()
                words.end()
                self._configure(self._text_of(scope.folder / file, statement.line), file)
            case _:
                self._declare_node(statement, scope)

    def _new_name(self, words: Words, scope: _Scope) -> str:
        name = words.take()
        if name.upper() in ("PARENT", "CHILD", "ALL_NODES") or len(scope.prefix + name) > _NAME_MAX:
            raise Refused(words.line, f"{clip(name, 80)} cannot be a name; choose another")
        if name in scope.ends or scope.prefix + name in self.dag.nodes:
            raise Refused(words.line, f"there is a node or splice {clip(name, 80)} already; rename one")
        return name

    def _declare_node(self, statement: Statement, scope: _Scope) -> None:
        is_subdag = statement.keyword == "SUBDAG"
        words = Words(statement, f"EXTERNAL {_NODE_USAGE}" if is_subdag else _NODE_USAGE)
        if is_subdag:
            words.take_one_of("EXTERNAL")
        name = self._new_name(words, scope)
        node = Node(
            name=scope.prefix + name,
            line=statement.line,
            work=statement.description or (Subdag if is_subdag else SubmitFile)(words.take()),
            folder=scope.folder,
            is_final=statement.keyword == "FINAL",
        )
        while words:
            if words.takes("DIR"):
                node.folder = Path(os.path.normpath(scope.folder / words.take()))
            elif words.takes("NOOP"):
                node.is_noop = True
            elif not node.is_final and words.takes("DONE"):
                node.is_done = True
            else:
                words.end()
        if node.is_final and (self._has_final or scope.prefix):
            raise Refused(statement.line, "a DAG has one FINAL node, and a splice none; use SUBDAG for more")
        self._has_final |= node.is_final
        scope.nodes[name] = self.dag.nodes[node.name] = node
        scope.ends[name] = _Ends((node.name,), (node.name,))
        self._grow(1, statement.line)

    def _configure(self, text: str, file: str) -> None:
        for number, each in enumerate(split_lines(text), start=1):
            name, _, value = (part.strip().upper() for part in each.partition("="))
            line = Line(file, number)
            if name == "DAGMAN_ALWAYS_RUN_POST":
                self.dag.always_runs_post = _truth_of(value, line)
            elif name == "DAGMAN_DEFAULT_APPEND_VARS":
                self._appends_by_default = _truth_of(value, line)
            elif name == "DAGMAN_MAX_JOBS_SUBMITTED":
                self.dag.jobs_max = Words(Statement(line, name, value), "= NUMBER").take_integer(0) or None
            elif name and not name.startswith("#"):
                self._pass_over(line, clip(name, 80), "it tunes DAGMan itself")

    def _apply(self, statement: Statement, scope: _Scope) -> None:
        keyword = statement.keyword
        if keyword in SETTINGS:
            self._set(statement, scope)
        elif keyword == "PARENT":
            self._add_dependency(Words(statement, "NODE... CHILD NODE..."), scope)
        elif keyword == "MAXJOBS":
            words = Words(statement, "CATEGORY NUMBER")
            category = scope.category(words.take())
            self.dag.category_limits[category] = words.take_integer(1)
            words.end()
        elif keyword == "ENV":
            self._set_variables(Words(statement, "GET NAME..., or ENV SET NAME=VALUE;NAME=VALUE"))
        elif keyword in _PASSED_OVER:
            self._pass_over(statement.line, keyword, _PASSED_OVER[keyword])
        elif keyword in _REFUSED:
            raise Refused(statement.line, f"{keyword} is not supported; {_REFUSED[keyword]}")
        elif keyword == "REJECT":
            raise Refused(statement.line, "REJECT forbids running this DAG; remove the line to run it")
        else:
            word = clip(keyword, 40)
            raise Refused(statement.line, f"{word} is no command of a DAG; {suggestion(word, KEYWORDS)}")

    def _set(self, statement: Statement, scope: _Scope) -> None:
        usage, read = SETTINGS[statement.keyword]
        words = Words(statement, usage)
        setting = read(words)
        words.end()
        if setting.target.upper() == "ALL_NODES":
            nodes = [node for node in scope.nodes.values() if not node.is_final]
        elif node := scope.nodes.get(setting.target):
            nodes = [node]
        elif setting.target in scope.ends:
            raise Refused(words.line, f"{statement.keyword} cannot apply to a splice; make it a SUBDAG")
        else:
            raise _unknown_node(setting.target, words.line)
        if not (setting.fields or setting.macros):
            self._pass_over(words.line, "SCRIPT HOLD", "no such script is run")
        self._grow(len(nodes) * (1 + len(setting.macros)), words.line)
        for node in nodes:
            if node.is_final and statement.keyword in _NOT_FOR_FINAL:
                raise Refused(words.line, f"a FINAL node cannot have {statement.keyword}; remove this line")
            setting.apply(node, appends_by_default=self._appends_by_default)
            if statement.keyword == "CATEGORY":
                node.category = scope.category(node.category)

    def _add_dependency(self, words: Words, scope: _Scope) -> None:
        parents = []
        while not words.takes("CHILD"):
            parents.append(words.take())
        children = words.take_rest().split()
        if not (parents and children):
            raise words.refusal("both sides need a node")
        for name in (*parents, *children):
            if name.startswith("#") and name not in scope.ends:
                raise Refused(words.line, "a comment cannot follow a command; give it a line of its own")
            if name not in scope.ends:
                raise _unknown_node(name, words.line)
            if not scope.ends[name].first:
                raise Refused(words.line, f"the splice {name} has no node to begin with; give it one")
            if name in scope.nodes and scope.nodes[name].is_final:
                raise Refused(words.line, f"the FINAL node {name} always runs last; take it off this line")
        scope.parents.update(parents)
        scope.children.update(children)
        dependency = Dependency(
            words.line,
            tuple(each for name in dict.fromkeys(parents) for each in scope.ends[name].last),
            tuple(each for name in dict.fromkeys(children) for each in scope.ends[name].first),
        )
        self._grow(len(dependency.parents) + len(dependency.children), words.line)
        self.dag.dependencies.append(dependency)

    def _set_variables(self, words: Words) -> None:
        if words.take_one_of("GET", "SET") == "GET":
            return  # Scripts have all of the submitter's variables anyway.
        text = words.take_rest()
        if text.startswith('"'):
            raise words.refusal("the quoted form is not supported")
        for pair in filter(str.strip, text.split(";")):
            name, has_value, value = pair.partition("=")
            if not (name.strip() and has_value):
                raise words.refusal(f"{clip(pair, 40)!r} sets no variable")
            self.dag.variables[name.strip()] = value


def _unknown_node(name: str, line: Line) -> Refused:
    return Refused(
        line, f"there is no node {clip(name, 80)}; declare it with JOB, and mind upper and lower case"
    )


def _truth_of(value: str, line: Line) -> bool:
    if value not in ("TRUE", "FALSE", "1", "0"):
        raise Refused(line, f"{clip(value, 40)!r} is neither true nor false; write one of those")
    return value in ("TRUE", "1")
