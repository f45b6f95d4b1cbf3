"""The nodes of a DAG, and the order among them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harvester.batch_files.plan import Line, Refused

_CYCLE_NAMES_MAX = 8


@dataclass(frozen=True, kw_only=True)
class Script:
    """A program that runs on the submitter's machine, before or after a node's job."""

    line: Line
    program: str
    arguments: tuple[str, ...]
    defer_code: int | None = None
    """After this exit code the script runs again, once `defer_s` have passed."""
    defer_s: int = 0
    debug_file: str = ""
    debug_streams: tuple[str, ...] = ()
    """These of "stdout" and "stderr" are added to the debug file."""


@dataclass(frozen=True)
class SubmitFile:
    """A node's job is described in this file, which need not exist until the node is ready."""

    name: str


@dataclass(frozen=True)
class InlineDescription:
    """A node's job is described in the DAG's own file, in the lines that follow `line`."""

    line: Line
    text: str


@dataclass(frozen=True)
class Subdag:
    """A node's work is another DAG, whose file need not exist until the node is ready."""

    name: str


@dataclass(kw_only=True)
class Node:
    """One job with its scripts. Only the reader changes it."""

    name: str
    line: Line
    work: SubmitFile | InlineDescription | Subdag
    folder: Path
    """Its scripts run here, and its job is submitted from here."""
    is_noop: bool = False
    is_done: bool = False
    is_final: bool = False
    prepended: dict[str, str] = field(default_factory=dict)
    """These macros are defined before the submit description is read."""
    appended: dict[str, str] = field(default_factory=dict)
    """These macros override those of the submit description."""
    pre: Script | None = None
    post: Script | None = None
    pre_skip_code: int | None = None
    retries: int = 0
    unless_exit: int | None = None
    abort_code: int | None = None
    abort_return: int | None = None
    priority: int = 0
    category: str = ""


@dataclass(frozen=True)
class Dependency:
    """All of the children wait for all of the parents. The pairs are never listed, since they multiply."""

    line: Line
    parents: tuple[str, ...]
    children: tuple[str, ...]


@dataclass(kw_only=True)
class Dag:
    """A whole DAG, with its splices and included files in place. It has no cycle."""

    nodes: dict[str, Node] = field(default_factory=dict)
    dependencies: list[Dependency] = field(default_factory=list)
    category_limits: dict[str, int] = field(default_factory=dict)
    jobs_max: int | None = None
    always_runs_post: bool = False
    variables: dict[str, str] = field(default_factory=dict)
    """These are added to the environment in which scripts run and submit descriptions are read."""
    notices: list[str] = field(default_factory=list)


class Countdown:
    """Finds the nodes whose parents are all done, in time that is linear in the size of the DAG."""

    def __init__(self, dependencies: Sequence[Dependency]) -> None:
        self._dependencies = dependencies
        self._parents_left = [len(each.parents) for each in dependencies]
        self._as_parent: dict[str, list[int]] = defaultdict(list)
        self._as_child: dict[str, list[int]] = defaultdict(list)
        for index, dependency in enumerate(dependencies):
            for name in dependency.parents:
                self._as_parent[name].append(index)
            for name in dependency.children:
                self._as_child[name].append(index)
        self._dependencies_left = {name: len(indexes) for name, indexes in self._as_child.items()}

    def is_free(self, name: str) -> bool:
        return not self._dependencies_left.get(name)

    def mark_done(self, name: str) -> list[str]:
        """Returns the nodes that were waiting only for this one."""
        freed = []
        for index in self._as_parent.get(name, ()):
            self._parents_left[index] -= 1
            for child in () if self._parents_left[index] else self._dependencies[index].children:
                self._dependencies_left[child] -= 1
                if self.is_free(child):
                    freed.append(child)
        return freed

    def dependencies_of(self, child: str) -> Iterator[Dependency]:
        return (self._dependencies[index] for index in self._as_child.get(child, ()))


def check_for_cycles(nodes: Mapping[str, Node], dependencies: Sequence[Dependency]) -> None:
    countdown = Countdown(dependencies)
    reached = [name for name in nodes if countdown.is_free(name)]
    for name in reached:
        reached += countdown.mark_done(name)
    if len(reached) == len(nodes):
        return
    # Each node that was not reached has a parent that was not, so following those must lead into a cycle.
    stuck = nodes.keys() - set(reached)
    stuck_parents: dict[int, str | None] = {}
    name = next(each for each in nodes if each in stuck)
    lines: dict[str, Line] = {}
    while name not in lines:
        for dependency in countdown.dependencies_of(name):
            if id(dependency) not in stuck_parents:
                stuck_parents[id(dependency)] = next(filter(stuck.__contains__, dependency.parents), None)
            if parent := stuck_parents[id(dependency)]:
                lines[name] = dependency.line
                name = parent
                break
    path = list(lines)
    cycle = [name, *reversed(path[path.index(name) :])]
    shown = " -> ".join(cycle[:_CYCLE_NAMES_MAX]) + (" ..." if len(cycle) > _CYCLE_NAMES_MAX else "")
    raise Refused(lines[name], f"these nodes wait for each other: {shown}; remove one of their dependencies")
