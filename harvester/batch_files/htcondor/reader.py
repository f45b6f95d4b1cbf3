"""Turns a submit file into plans of jobs."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from harvester.batch_files.htcondor import classads, user_log
from harvester.batch_files.htcondor.commands import OF_A_JOB, Commands, Settings, unused
from harvester.batch_files.htcondor.job_request import request_of
from harvester.batch_files.htcondor.lines import read_text
from harvester.batch_files.htcondor.macros import Reading, blaming, rows_of
from harvester.batch_files.htcondor.statements import Queued, Statements
from harvester.batch_files.htcondor.submitter import Submitter
from harvester.batch_files.htcondor.tasks import Task, runs_entrypoint, tasks_of
from harvester.batch_files.plan import JobPlan, Line
from harvester.errors import HarvesterError
from harvester.jobs.request import JobRequest
from harvester.model import SPANS_MAX, Sweep

_JOBS_MAX = 1000
_PRIORITY_MAX = 1000
_THREAD_COUNTS = (
    *("CUBACORES", "JULIA_NUM_THREADS", "OMP_THREAD_LIMIT", "ROOT_MAX_THREADS"),
    *("TF_LOOP_PARALLEL_ITERATIONS", "TF_NUM_THREADS"),
)
"""HTCondor sets these besides those that every job of Harvester's has."""


@dataclass
class _Job:
    """The tasks of one cluster that ask for the same, and so make one array."""

    cluster: int
    request: JobRequest
    processes: list[int] = field(default_factory=list)
    tasks: list[Task] = field(default_factory=list)


def read_submit_file(
    path: Path,
    submitter: Submitter,
    number: int,
    *,
    macros: Sequence[tuple[str, str]] = (),
    appended: Sequence[tuple[str, str]] = (),
    text: str | None = None,
    next_number: Callable[[], int] | None = None,
) -> list[JobPlan]:
    """Returns the jobs that a submit file asks for. `number` is its `$(Cluster)`.

    The `macros` are set before the file's first line, as `name=value` on the command line is, and those that
    are `appended` just before each `queue`. With `text`, the file is not read, and `path` only names it.

    Every plan after the first gets its number from `next_number`, and has none without that. A file that
    changes its executable starts another cluster, and so needs `next_number`.
    """
    reading = Reading(submitter)
    whole_file = Line(str(path))
    jobs = _Jobs()
    with blaming(whole_file):
        statements = Statements(reading, str(path), number, next_number, appended)
        for name, value in macros:
            statements.define(name, value, whole_file)
        for queued in statements.read(read_text(reading, path) if text is None else text, str(path)):
            with blaming(queued.line):
                jobs.add(queued)
        if not jobs.by_kind:
            cure = (
                "check its queue statement" if statements.has_queue else "end it with a line that says queue"
            )
            raise HarvesterError(f"the file queues no job; {cure}")
        for line, notice in (*unused(statements.definitions.items(), reading), *statements.late()):
            reading.notice(line, notice)
        plans: list[JobPlan] = []
        clusters = set()
        for job in jobs.by_kind.values():
            own_number: int | None = job.cluster
            if job.cluster in clusters:
                own_number = next_number() if next_number else None
            plans.append(_plan_of(job, own_number, submitter, path))
            clusters.add(job.cluster)
    return [replace(plans[0], notices=reading.notices()), *plans[1:]]


class _Jobs:
    """Sorts the tasks of a file's `queue` statements into as few jobs as their requests allow."""

    def __init__(self) -> None:
        self.by_kind: dict[tuple[int, bool, JobRequest], _Job] = {}
        self._requests: dict[tuple[str, ...], JobRequest] = {}

    def add(self, queued: Queued) -> None:
        commands = Commands(queued.macros, queued.line)
        groups = [(self._request_for(commands, values), each) for values, each in _groups(commands).items()]
        name = commands.each("batch_name", lambda text: text.strip('"'))[0]
        priorities = commands.each("priority", _priority)
        if len(set(priorities)) > 1:
            commands.reading.notice(commands.line("priority"), "an array has its first task's priority")
        tasks = tasks_of(commands)
        has_entrypoint = runs_entrypoint(commands)
        for request, positions in groups:
            priority = priorities[positions[0]]
            request = request.replace(name=name or None, priority=priority, runs_entrypoint=has_entrypoint)
            kind = (queued.cluster, tasks[0].setup.scratch is None, request)
            job = self.by_kind.setdefault(kind, _Job(queued.cluster, request))
            job.processes += (queued.first_process + position for position in positions)
            job.tasks += (tasks[position] for position in positions)
        _check_variety(len(self.by_kind))

    def _request_for(self, commands: Commands, values: tuple[str, ...]) -> JobRequest:
        if values not in self._requests:
            _check_variety(len(self._requests) + 1)
            self._requests[values] = request_of(Settings(commands, dict(zip(OF_A_JOB, values, strict=True))))
        return self._requests[values]


def _check_variety(count: int) -> None:
    if count > _JOBS_MAX:
        raise HarvesterError(f"the jobs make over {_JOBS_MAX} different requests; let more ask for the same")


def _groups(commands: Commands) -> dict[tuple[str, ...], list[int]]:
    """Maps the values of the commands in `OF_A_JOB` to the positions of the tasks that have them."""
    columns = [commands.column(name) for name in OF_A_JOB]
    if all(isinstance(column, str) for column in columns):
        return {tuple(map(str, columns)): list(range(commands.count))}
    groups: dict[tuple[str, ...], list[int]] = {}
    for position, values in enumerate(rows_of(columns, commands.count)):
        groups.setdefault(values, []).append(position)
    return groups


def _priority(text: str) -> int:
    return max(-_PRIORITY_MAX, min(_PRIORITY_MAX, int(classads.number_of(text or "0"))))


def _plan_of(job: _Job, number: int | None, submitter: Submitter, path: Path) -> JobPlan:
    order = sorted(range(len(job.tasks)), key=job.processes.__getitem__)
    processes = [job.processes[each] for each in order]
    tasks = [job.tasks[each] for each in order]
    executables = dict.fromkeys(task.executable for task in tasks)
    variables = job.request.env | dict.fromkeys(_THREAD_COUNTS, str(job.request.cpus))
    variables |= {"BATCH_SYSTEM": "HTCondor", "_CONDOR_SLOT": "slot1"}
    is_in_place = tasks[0].setup.scratch is None
    is_array = len(tasks) > 1
    request = job.request.replace(
        number=number,
        name=job.request.name or os.path.basename(tasks[0].setup.command[0]),
        variables=tuple(variables.items()),
        inputs=tuple(each.path for each in executables if is_in_place and each.path and not each.script),
        sweep=_sweep_of(processes) if is_array else None,
        at_once=job.request.at_once if is_array else 0,
        submitted_as=(str(path), *tasks[0].setup.command),
    )
    logs = [task.user_log for task in tasks]
    return JobPlan(
        request=request,
        tasks=tuple(task.setup for task in tasks),
        folder=_folder_that_travels(tasks, submitter) if is_in_place else None,
        rewritten={Path(each.path): each.script for each in executables if each.script},
        listener=user_log.LISTENER if any(logs) else "",
        listener_data=user_log.UserLogs(job.cluster, processes, logs).encode() if any(logs) else "",
    )


def _sweep_of(processes: list[int]) -> Sweep:
    """Labels each task with its `$(Process)`."""
    spans = [[processes[0], 1, 1]]
    for process in processes[1:]:
        first, count, step = span = spans[-1]
        if count == 1:
            span[1:] = 2, process - first
        elif process == first + count * step:
            span[1] += 1
        else:
            spans.append([process, 1, 1])
    if len(spans) > SPANS_MAX:
        raise HarvesterError("jobs with different requests alternate too often; sort the list by request")
    return Sweep(tuple((first, count, step) for first, count, step in spans))


def _folder_that_travels(tasks: list[Task], submitter: Submitter) -> Path:
    """Returns the lowest folder that holds the initial folders, or the submitter's if that holds them."""
    common = Path(os.path.commonpath(list({task.setup.folder for task in tasks})))
    return submitter.folder if common.is_relative_to(submitter.folder) else common
