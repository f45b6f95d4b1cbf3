"""Decides what a DAG runs next. It does no I/O, and reads no clock.

A node waits for its parents, and then takes up to three steps: its PRE script, its job and its POST script.
The last step that ran decides whether it is done, is retried from its first step, or has failed. A driver
stores `take_changes`, starts the steps of `take_ready`, and reports each end with `end_step`. A run that is
built from the stored states offers the unfinished steps again.
"""

import heapq
import math
from collections import Counter
from collections.abc import Collection, Iterable
from enum import IntEnum, StrEnum

from msgspec import Struct
from msgspec.structs import replace

from harvester.batch_files.dagman.graph import Countdown, Dag, Node, Subdag

SUBMISSION_FAILED = -1001
JOB_REMOVED = -1002
JOB_SKIPPED = -1004
"""These are DAGMan's values of `$RETURN` for a job that has no exit code."""

JOBS_AT_ONCE_MAX = 1000
SUBDAGS_AT_ONCE_MAX = 100
SCRIPTS_AT_ONCE_MAX = 20


class Step(StrEnum):
    WAITING = "waiting"
    PRE = "PRE script"
    JOB = "job"
    POST = "POST script"
    DONE = "done"
    FAILED = "failed"


class Status(IntEnum):
    """These are DAGMan's values of `$DAG_STATUS`."""

    OK = 0
    NODE_FAILED = 2
    ABORTED = 3
    CANCELLED = 4


class NodeState(Struct, frozen=True, omit_defaults=True, tag="node"):
    """How far one node has come."""

    name: str
    step: Step = Step.WAITING
    retry: int = 0
    pre_return: int = -1
    job_return: int = 0
    numbers: tuple[int, ...] = ()
    """These are the numbers of the present try's jobs, from just before they are submitted."""
    task_count: int = 0


class Stop(Struct, frozen=True, tag="stop"):
    """The DAG was aborted or cancelled, so only its FINAL node may still start."""

    status: Status
    exit_code: int


_Entry = tuple[float, int, str]
"""A waiting step has its node's negated priority, its position in the DAG and its name."""


class _Limit:
    """The steps that share one limit. Those of a higher priority start first."""

    def __init__(self, most: int) -> None:
        self.room = most
        self.waiting: list[_Entry] = []


class DagProgress:
    """The state of one run of a DAG."""

    def __init__(self, dag: Dag, done: Collection[str] = (), stored: Iterable[NodeState | Stop] = ()) -> None:
        self.dag = dag
        self.states = {
            name: NodeState(name, Step.DONE if node.is_done or name in done else Step.WAITING)
            for name, node in dag.nodes.items()
        }
        self.stop: Stop | None = None
        for record in stored:
            if isinstance(record, Stop):
                self.stop = record
            elif record.name in self.states:
                self.states[record.name] = record
        self.counts = Counter(state.step for state in self.states.values())
        self.countdown = Countdown(dag.dependencies)
        self._changes: list[NodeState | Stop] = []
        self._positions = {name: position for position, name in enumerate(dag.nodes)}
        self._final = next((node for node in dag.nodes.values() if node.is_final), None)
        self._scripts = _Limit(SCRIPTS_AT_ONCE_MAX)
        self._jobs = _Limit(dag.jobs_max or JOBS_AT_ONCE_MAX)
        self._subdags = self._jobs if dag.jobs_max else _Limit(SUBDAGS_AT_ONCE_MAX)
        self._limits = (self._scripts, self._jobs, self._subdags)
        self._categories = {name: _Limit(most) for name, most in dag.category_limits.items()}
        self._changed_categories: list[_Limit] = []
        self._running: dict[str, _Limit] = {}
        for name in self.names_at(Step.DONE):
            self.countdown.mark_done(name)
        for node in dag.nodes.values():
            step = self.states[node.name].step
            if self.stop and not node.is_final:
                continue
            if step in (Step.PRE, Step.JOB, Step.POST):
                self._offer(node)
            elif step is Step.WAITING and self.countdown.is_free(node.name) and not node.is_final:
                self._begin(node, retry=0)

    @property
    def status(self) -> Status:
        if self.stop:
            return self.stop.status
        return Status.NODE_FAILED if self.counts[Step.FAILED] else Status.OK

    @property
    def exit_code(self) -> int | None:
        """This is None until the run has ended."""
        if not self._is_idle or (self._final and self.states[self._final.name].step is Step.WAITING):
            return None
        if self._final and self.status is not Status.CANCELLED:
            return 0 if self.states[self._final.name].step is Step.DONE else 1
        if self.stop:
            return self.stop.exit_code
        return 1 if self.counts[Step.FAILED] else 0

    def names_at(self, step: Step) -> list[str]:
        return [name for name, state in self.states.items() if state.step is step]

    def take_changes(self) -> list[NodeState | Stop]:
        changes, self._changes = self._changes, []
        return changes

    def take_ready(self) -> Node | None:
        """Returns a node whose present step starts now."""
        self._admit_from_categories()
        if self._final and self._is_idle and self.states[self._final.name].step is Step.WAITING:
            self._begin(self._final, retry=0)
        for limit in self._limits:
            if limit.room and limit.waiting:
                name = heapq.heappop(limit.waiting)[2]
                limit.room -= 1
                self._running[name] = limit
                return self.dag.nodes[name]
        return None

    def set_jobs(self, name: str, numbers: tuple[int, ...], task_count: int = 0) -> None:
        self._change(replace(self.states[name], numbers=numbers, task_count=task_count))

    def end_step(self, name: str, code: int) -> None:
        """Takes the exit code of a step that was started, or the negated number of its fatal signal."""
        node = self.dag.nodes[name]
        state = self.states[name]
        self._running.pop(name).room += 1
        if self.stop and not node.is_final:
            return
        if state.step is Step.JOB and (category := self._categories.get(node.category)):
            category.room += 1
            self._changed_categories.append(category)
        if state.step is Step.JOB and node.post:
            self._go(node, replace(state, step=Step.POST, job_return=code))
        elif code == node.abort_code:
            self._change(replace(state, step=Step.FAILED if code or state.step is Step.PRE else Step.DONE))
            self._stop(Stop(Status.ABORTED, code % 256 if node.abort_return is None else node.abort_return))
        elif state.step is not Step.PRE:
            self._end_try(node, code)
        elif code == 0:
            self._go(node, replace(state, step=Step.JOB, pre_return=0))
        elif code == node.pre_skip_code:
            self._end_try(node, 0)
        elif node.post and self.dag.always_runs_post:
            self._go(node, replace(state, step=Step.POST, pre_return=code, job_return=JOB_SKIPPED))
        else:
            self._end_try(node, code)

    def cancel(self, exit_code: int) -> None:
        """Starts nothing more but the FINAL node. The driver ends the steps that run, and reports them."""
        if not self.stop:
            self._stop(Stop(Status.CANCELLED, exit_code))

    @property
    def _is_idle(self) -> bool:
        return not (self._running or self._changed_categories or any(each.waiting for each in self._limits))

    def _stop(self, stop: Stop) -> None:
        self.stop = stop
        self._changes.append(stop)
        self._changed_categories.clear()
        for limit in self._limits:
            limit.waiting = [each for each in limit.waiting if self.dag.nodes[each[2]].is_final]

    def _begin(self, node: Node, retry: int) -> None:
        self._go(node, NodeState(node.name, Step.PRE if node.pre else Step.JOB, retry))

    def _end_try(self, node: Node, code: int) -> None:
        state = self.states[node.name]
        if code == 0:
            self._change(replace(state, step=Step.DONE))
            for child in self.countdown.mark_done(node.name):
                if self.states[child].step is Step.WAITING:
                    self._begin(self.dag.nodes[child], retry=0)
        elif state.retry < node.retries and code != node.unless_exit:
            self._begin(node, state.retry + 1)
        else:
            self._change(replace(state, step=Step.FAILED))

    def _go(self, node: Node, state: NodeState) -> None:
        self._change(state)
        self._offer(node)

    def _change(self, state: NodeState) -> None:
        self.counts[self.states[state.name].step] -= 1
        self.counts[state.step] += 1
        self.states[state.name] = state
        self._changes.append(state)

    def _offer(self, node: Node) -> None:
        state = self.states[node.name]
        # A job that an earlier driver has submitted takes its place before all others.
        priority = math.inf if state.step is Step.JOB and state.numbers else node.priority
        entry = (-priority, self._positions[node.name], node.name)
        if state.step is not Step.JOB:
            heapq.heappush(self._scripts.waiting, entry)
        elif category := self._categories.get(node.category):
            heapq.heappush(category.waiting, entry)
            self._changed_categories.append(category)
        else:
            self._admit(entry)

    def _admit(self, entry: _Entry) -> None:
        is_subdag = isinstance(self.dag.nodes[entry[2]].work, Subdag)
        heapq.heappush((self._subdags if is_subdag else self._jobs).waiting, entry)

    def _admit_from_categories(self) -> None:
        """This is put off until a step is wanted, so that nodes that became ready together compete."""
        while self._changed_categories:
            category = self._changed_categories.pop()
            while category.room and category.waiting:
                category.room -= 1
                self._admit(heapq.heappop(category.waiting))
