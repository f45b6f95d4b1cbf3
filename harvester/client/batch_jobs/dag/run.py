"""Carries out the steps of one DAG. A step is stored before it starts, and a job's number before the job."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Self

from msgspec.structs import replace

from harvester.batch_files.dagman.graph import Node, Script, Subdag
from harvester.batch_files.dagman.macros import script_arguments
from harvester.batch_files.dagman.progress import (
    SUBMISSION_FAILED,
    DagProgress,
    NodeState,
    Status,
    Step,
    Stop,
)
from harvester.batch_files.dagman.reader import DEPTH_MAX, read_dag
from harvester.batch_files.htcondor.submitter import Submitter
from harvester.client.batch_jobs.dag.files import DagFiles, Header
from harvester.client.batch_jobs.dag.node_jobs import NodeJobs, read_plans, return_value
from harvester.client.batch_jobs.dag.scripts import RunningScript
from harvester.client.batch_jobs.records import Outcome
from harvester.errors import HarvesterError, Unreachable
from harvester.formatting.text import some_of
from harvester.formatting.units import count
from harvester.host.terminal import notice
from harvester.model import State


@dataclass
class Session:
    """What a DAG shares with its sub-DAGs."""

    jobs: NodeJobs
    tell: Callable[[str], None] = notice
    """This is given the lines that matter to a user who did not watch the run."""
    awaited: dict[int, tuple["DagRun", str]] = field(default_factory=dict)
    """This maps the number of each job that has not been delivered to its DAG and its node."""
    told: set[str] = field(default_factory=set)


class DagRun:
    """One run of a DAG. It holds the DAG's lock from `__enter__` on, and goes on from any stored progress."""

    def __init__(
        self, file: str, submitter: Submitter, session: Session, number: int, outer: tuple[str, ...] = ()
    ) -> None:
        """For a sub-DAG, `outer` names the nodes that it lies within."""
        self._file = file
        self._session = session
        self._jobs = session.jobs
        self._number = number
        self._outer = outer
        self._dag = read_dag(file, submitter)
        self._variables: Mapping[str, str] = {**submitter.variables, **self._dag.variables}
        self._files = DagFiles(file, submitter.folder)
        self._scripts: dict[str, RunningScript] = {}
        self._subdags: dict[str, DagRun] = {}
        self._outcomes: dict[str, dict[int, Outcome]] = {}
        self._has_stopped_steps = False
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        with self._stack as on_failure:
            on_failure.enter_context(self._files.locked())
            self.progress = self._restore()
            self._stack = on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        for script in self._scripts.values():
            script.kill()
        for subdag in self._subdags.values():
            subdag.__exit__()
        self._stack.close()

    @property
    def runs_scripts(self) -> bool:
        return bool(self._scripts) or any(each.runs_scripts for each in self._subdags.values())

    def advance(self) -> bool:
        """Ends the steps that are over, and starts at most one. Returns whether anything has happened."""
        if self.progress.stop and not self._has_stopped_steps:
            self._stop_steps()
        happenings = [*self._poll_scripts(), *self._poll_subdags()]
        if node := self.progress.take_ready():
            self._start(node)
        elif not happenings:
            self._store()
        return bool(node or happenings)

    def take_outcome(self, name: str, number: int, outcome: Outcome) -> None:
        for line in self._jobs.notices_of(number):
            self.tell_once(name, line)
        outcomes = self._outcomes[name]
        outcomes[number] = outcome
        if len(outcomes) == len(self.progress.states[name].numbers):
            reasons = (each.reason for each in outcomes.values() if each.state is not State.DONE)
            self._end(name, return_value(list(self._outcomes.pop(name).values())), next(reasons, ""))

    def tell_once(self, name: str, line: str) -> None:
        if line not in self._session.told:
            self._session.told.add(line)
            self._tell(f"node {self._full_name(name)}: {line}" if name else line)

    def conclude(self) -> None:
        """Says how the run has ended, and leaves what the next run needs. Its progress is then removed."""
        progress = self.progress
        done = [name for name in progress.names_at(Step.DONE) if not self._dag.nodes[name].is_final]
        failed = progress.names_at(Step.FAILED)
        tally = f"{progress.counts[Step.DONE]} of {count(len(progress.states), 'node')} done"
        tally += f", and {some_of(failed)} failed" if failed else ""
        if progress.exit_code == 0:
            self._files.retire_rescues()
            self._tell(f"{self._file} has finished: {tally}")
        else:
            rescue = self._files.write_rescue(done, failed)
            verb = {Status.ABORTED: "was aborted", Status.CANCELLED: "was cancelled"}.get(progress.status)
            self._tell(
                f"{self._file} {verb or 'has failed'}: {tally}; {self._file}.dagman.out has the details, "
                f"and running it again skips the nodes that {rescue} lists"
            )
        self._files.remove_progress()

    def _restore(self) -> DagProgress:
        for line in self._dag.notices:
            self.tell_once("", line)
        rescue, done = self._files.read_rescue(self._dag)
        header, stored = self._files.read_progress()
        if header and self._outer and header.number != self._number:
            header, stored = None, []  # It is left from another try of the outer node.
        if header and header.pool != self._jobs.pool_key:
            stored = list(map(self._without_jobs, stored))
        if header:
            self._number = header.number
            self._tell(f"{self._file} was interrupted, and goes on where it was")
        elif rescue:
            self._tell(
                f"skipping {count(len(done), 'node')} that {rescue} lists as done; "
                f"to run all of {self._file}, delete its rescue files"
            )
        self._files.start_progress(Header(self._number, self._jobs.pool_key), stored)
        return DagProgress(self._dag, done, stored)

    def _without_jobs(self, record: NodeState | Stop) -> NodeState | Stop:
        """The jobs of a private pool have ended with it, so those that were not delivered run again."""
        if isinstance(record, Stop) or record.step is not Step.JOB or self._is_subdag(record.name):
            return record
        return replace(record, numbers=())

    def _is_subdag(self, name: str) -> bool:
        return name in self._dag.nodes and isinstance(self._dag.nodes[name].work, Subdag)

    def _store(self) -> None:
        self._files.add_progress(self.progress.take_changes())

    def _start(self, node: Node) -> None:
        step = self.progress.states[node.name].step
        if step is not Step.JOB:
            self._start_script(node, node.pre if step is Step.PRE else node.post)
        elif node.is_noop:
            self._end(node.name, 0)
        else:
            try:
                if isinstance(node.work, Subdag):
                    self._start_subdag(node, node.work.name)
                else:
                    self._submit(node)
            except Unreachable:
                raise  # The job may have been accepted, and the next run will find out.
            except (HarvesterError, OSError) as error:
                self._cancel_jobs(node.name)
                self._end(node.name, SUBMISSION_FAILED, str(error))

    def _start_script(self, node: Node, script: Script | None) -> None:
        if script is None:  # The DAG's file has lost it since this run began.
            code = self.progress.states[node.name].job_return
            self._end(node.name, code)
            return
        self._store()
        arguments = script_arguments(script, node, self.progress, self._number)
        self._files.write_log(f"node {node.name}: running {' '.join([script.program, *arguments])}")
        self._scripts[node.name] = RunningScript(
            script, arguments, node.folder, self._variables, self._files.log
        )

    def _start_subdag(self, node: Node, file: str) -> None:
        if len(self._outer) >= DEPTH_MAX:
            raise HarvesterError(f"{node.line}: sub-DAGs are nested more than {DEPTH_MAX} deep")
        numbers = self.progress.states[node.name].numbers or (self._jobs.reserve(),)
        self.progress.set_jobs(node.name, numbers, 1)
        self._store()
        outer = (*self._outer, node.name)
        run = DagRun(file, Submitter(node.folder, self._variables), self._session, numbers[0], outer)
        self._subdags[node.name] = run.__enter__()

    def _submit(self, node: Node) -> None:
        """Submits those of the node's jobs that no earlier driver has submitted, and awaits them all."""
        numbers = self.progress.states[node.name].numbers
        known = self._jobs.known_among(numbers) if numbers else set()
        if not numbers or len(known) < len(numbers):
            reusable = iter(numbers)
            plans = read_plans(
                node,
                self.progress,
                self._number,
                self._jobs.submitter(node, self._variables),
                lambda: next(reusable, 0) or self._jobs.reserve(),
            )
            numbers = tuple(plan.request.number or 0 for plan in plans)
            self.progress.set_jobs(node.name, numbers, sum(len(plan.tasks) for plan in plans))
            self._store()
            for number, plan in zip(numbers, plans, strict=True):
                for line in plan.notices:
                    self.tell_once("", line)
                if number not in known and (obstacle := self._jobs.submit(plan, self._full_name(node.name))):
                    self.tell_once(node.name, f"job {number} stays queued: {obstacle}")
                self._files.write_log(f"node {node.name}: submitted as job {number}")
        self._outcomes[node.name] = {}
        self._session.awaited |= dict.fromkeys(numbers, (self, node.name))

    def _poll_scripts(self) -> Iterator[str]:
        for name, script in list(self._scripts.items()):
            if (code := script.poll()) is not None:
                del self._scripts[name]
                self._end(name, code, script.problem)
                yield name

    def _poll_subdags(self) -> Iterator[str]:
        for name, subdag in list(self._subdags.items()):
            if subdag.advance():
                yield name
            elif (code := subdag.progress.exit_code) is not None:
                self._end(name, code)
                self._store()  # Until this is stored, the sub-DAG's progress must say that it has ended.
                subdag.conclude()
                self._subdags.pop(name).__exit__()
                yield name

    def _end(self, name: str, code: int, reason: str = "") -> None:
        before = self.progress.states[name]
        was_stopped = self.progress.stop and not self._dag.nodes[name].is_final
        self.progress.end_step(name, code)
        after = self.progress.states[name]
        step = "sub-DAG" if before.step is Step.JOB and self._is_subdag(name) else before.step
        how = "was not submitted" if code == SUBMISSION_FAILED else f"returned {code}"
        ending = f"its {step} {how}" + (f": {reason}" if reason else "")
        subject = f"node {self._full_name(name)}"
        if after.step is Step.FAILED:
            self._tell(f"{subject} has failed, since {ending}")
        elif after.retry > before.retry:
            self._tell(
                f"{subject} runs again ({after.retry} of {self._dag.nodes[name].retries}), since {ending}"
            )
        elif code == SUBMISSION_FAILED and not was_stopped:
            self._tell(f"{subject}: {ending}")
        else:
            self._files.write_log(f"{subject}: {ending}")
        if after.step is Step.DONE:
            notice(f"{subject} is done ({self.progress.counts[Step.DONE]} of {len(self.progress.states)})")

    def _stop_steps(self) -> None:
        """Ends all that runs but the FINAL node. Each step is then reported as it would be otherwise."""
        self._has_stopped_steps = True
        self._store()
        for node in (each for each in self._dag.nodes.values() if not each.is_final):
            if node.name in self._scripts:
                self._scripts[node.name].kill()
            elif node.name in self._subdags:
                self._subdags[node.name].progress.cancel(1)
            elif self.progress.states[node.name].step is Step.JOB:
                self._cancel_jobs(node.name)

    def _cancel_jobs(self, name: str) -> None:
        if not self._is_subdag(name):
            self._jobs.cancel(self.progress.states[name].numbers)

    def _full_name(self, name: str) -> str:
        return "/".join((*self._outer, name))

    def _tell(self, line: str) -> None:
        self._files.write_log(line)
        self._session.tell(line)
