"""Reads the pool's jobs and machines, and turns its jobs into records."""

import getpass
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from time import time

from harvester.client import numbers
from harvester.client.batch_jobs.records import Records, TaskLogs
from harvester.client.job_list import list_jobs
from harvester.errors import ErrorCode, RequestError
from harvester.model import EndReason, State
from harvester.model.views import JobView, TaskView
from harvester.protocol.messages import ListJobs, ListTasks, Tasks
from harvester.slurm_commands.arguments import Arguments
from harvester.slurm_commands.connection import Connection
from harvester.slurm_commands.records import JobState, Record
from harvester.slurm_commands.selection import JobId

HELD_BY_USER = "JobHeldUser"
ENDED_JOBS_STAY_S = 300.0
"""As in Slurm, squeue and scontrol still list a job for this long after its end."""
_STATES = {
    State.QUEUED: JobState.PENDING,
    State.HELD: JobState.PENDING,
    State.RUNNING: JobState.RUNNING,
    # Tools such as submitit take SUSPENDED for an end.
    State.SUSPENDED: JobState.RUNNING,
    State.MOVING: JobState.RUNNING,
    State.DONE: JobState.COMPLETED,
    State.FAILED: JobState.FAILED,
    State.CANCELLED: JobState.CANCELLED,
}
_LIMITS = {EndReason.TIME: JobState.TIMEOUT, EndReason.MEMORY: JobState.OUT_OF_MEMORY}
_REASONS = {
    JobState.PENDING: "Resources",
    JobState.FAILED: "NonZeroExitCode",
    JobState.TIMEOUT: "TimeLimit",
    JobState.OUT_OF_MEMORY: "OutOfMemory",
}


class Pool(Connection):
    """A connection that lists the pool's jobs."""

    def __init__(self) -> None:
        super().__init__()
        self._followed = Records(self.member)
        try:
            self.login = getpass.getuser()
            """The member's own jobs are listed under this name, since scripts look for `$USER`."""
        except (KeyError, OSError):
            self.login = self.name

    def users(self, arguments: Arguments) -> list[str]:
        """Returns the users of `--user` and `--me`, by the names that records have."""
        own_names = [self.name]
        if sys.platform != "win32":
            own_names.append(str(os.getuid()))
        users = [self.login if user in own_names else user for user in arguments.items("user")]
        return [*users, self.login] if arguments.has("me") else users

    def records(self, ids: Sequence[JobId], ended_since: float | None = None) -> list[Record]:
        """Returns all records of the jobs that these ids name, in the order of their numbers.

        With no ids, it takes the jobs that have not ended, and those that have ended since `ended_since`.
        """
        views = self._named(ids) if ids else self._listed(ended_since)
        by_number = {view.number: view for view in views if view.number is not None}
        return [
            record for number in sorted(by_number) for record in self._records_of(number, by_number[number])
        ]

    def _named(self, ids: Sequence[JobId]) -> list[JobView]:
        return list(
            numbers.find(self.channel, [str(number) for number in {each.number for each in ids}]).values()
        )

    def _listed(self, ended_since: float | None) -> list[JobView]:
        states = tuple(state for state in State if not state.is_final or ended_since is not None)
        views = list_jobs(self.channel, ListJobs(states)).jobs
        views = [view for view in views if view.ended_at is None or view.ended_at >= (ended_since or 0)]
        undelivered = self._followed.followed() - {view.number for view in views}
        return [*views, *numbers.find(self.channel, list(map(str, undelivered))).values()]

    def _records_of(self, number: int, view: JobView) -> list[Record]:
        job = job_record(view, self.login if view.user == self.name else view.user)
        followed = self._followed.job(number)
        logs = followed.tasks if followed else []
        if view.at_once is None:
            record = _with_logs(job, logs, 0)
            return [record if self._followed.is_delivered(number) else undelivered(record)]
        # The tasks are read first, so one that ends in between cannot pass for delivered.
        tasks = list(self._tasks_of(view))
        awaited = self._followed.undelivered_labels(number)
        records = [_with_logs(task_record(job, task, place), logs, place) for place, task in enumerate(tasks)]
        return [undelivered(record) if record.tasks[0] in awaited else record for record in records]

    def _tasks_of(self, view: JobView) -> Iterator[TaskView]:
        place = 0
        try:
            while tasks := self.channel.call(ListTasks(view.id, place), Tasks).tasks:
                yield from tasks
                place += len(tasks)
        except RequestError as error:
            if error.cause is not ErrorCode.NOT_FOUND:  # The job may just have been forgotten.
                raise


def job_record(view: JobView, user: str) -> Record:
    """Describes a plain job, or what all tasks of an array have in common."""
    assert view.number is not None
    state = _state_of(view.state, view.attempts[-1].ended_by if view.attempts else None)
    has_machine = state is not JobState.PENDING
    return Record(
        number=view.number,
        state=state,
        name=view.name,
        user=user,
        partition=view.tags.get("partition") or view.queue,
        pool_id=view.id,
        at_once=view.at_once or 0,
        reason=_why_kept_back(view) or _REASONS.get(state, "None"),
        exit_code=_exit_code(state, view.exit_code),
        submitted_at=view.submitted_at,
        started_at=view.started_at,
        ended_at=view.ended_at if state.is_final else None,
        run_s=view.run_s or 0.0,
        cpu_s=view.cpu_s or 0.0,
        peak_memory_bytes=view.peak_memory_bytes,
        time_limit_s=view.time_limit_s,
        nodes=view.nodes,
        cpus=view.cpus,
        memory_bytes=view.memory_bytes or 0,
        gpus=view.gpus,
        machines=tuple(dict.fromkeys(each.machine for each in view.attempts[-view.nodes :] if has_machine)),
        folder=view.tags.get("workdir") or view.folder or "",
        details=view.tags,
    )


def task_record(array: Record, task: TaskView, place: int) -> Record:
    state = _state_of(task.state, task.ended_by)
    reason = _REASONS.get(state, "None")
    if task.state is State.HELD and array.state is not JobState.PENDING:
        reason = HELD_BY_USER
    elif state is JobState.PENDING and array.state is JobState.PENDING:
        reason = array.reason
    elif state is JobState.PENDING and array.at_once:
        reason = "JobArrayTaskLimit"
    is_running = state is JobState.RUNNING and task.started_at is not None
    return replace(
        array,
        state=state,
        tasks=(task.task,),
        task_number=array.number + 1 + place,
        reason=reason,
        exit_code=_exit_code(state, task.exit_code),
        started_at=task.started_at,
        ended_at=(task.ended_at or array.ended_at) if state.is_final else None,
        run_s=max(0.0, time() - (task.started_at or 0.0)) if is_running else task.run_s or 0.0,
        cpu_s=task.cpu_s or 0.0,
        peak_memory_bytes=task.peak_memory_bytes,
        machines=(task.machine,) if task.machine else (),
    )


def undelivered(record: Record) -> Record:
    """Holds an end back while the job's files are on their way. One that is cancelled early has none."""
    has_no_files = record.state is JobState.CANCELLED and record.started_at is None
    if record.state.is_final and not has_no_files:
        return replace(record, state=JobState.COMPLETING, reason="None", exit_code=0, ended_at=None)
    return record


def _state_of(state: State, ended_by: EndReason | None) -> JobState:
    if state is State.FAILED and ended_by in _LIMITS:
        return _LIMITS[ended_by]
    return _STATES[state]


def _exit_code(state: JobState, exit_code: int | None) -> int:
    """A job that failed without an exit code must not seem to have returned 0."""
    return (exit_code or 1) if state is JobState.FAILED else 0


def _why_kept_back(view: JobView) -> str:
    if view.state is State.HELD:
        return "DependencyNeverSatisfied" if view.waits_for == "failed_jobs" else HELD_BY_USER
    if view.state is State.QUEUED and view.waits_for:
        return "Dependency" if view.waits_for == "jobs" else "BeginTime"
    return ""


def _with_logs(record: Record, logs: Sequence[TaskLogs], place: int) -> Record:
    if place >= len(logs):
        return record
    return replace(record, stdout=logs[place].stdout, stderr=logs[place].stderr)
