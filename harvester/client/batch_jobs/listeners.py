"""Lets other code add lines to files when a task starts or ends, as HTCondor's user log needs."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import NamedTuple, cast

from harvester.batch_files.plan import JobPlan
from harvester.client.batch_jobs.records import FollowedJob
from harvester.model import EndReason, State

LISTENERS = {"htcondor": "harvester.client.batch_jobs.user_log"}
"""Maps the name that a job's record gives to the module that has `submitting` and `listener_for`."""


class TaskStarted(NamedTuple):
    """An attempt of a task has started. Attempts that came and went between two looks are not reported."""

    position: int
    """This is the task's place among the plan's tasks."""
    machine: str
    at: float
    is_first: bool


class TaskEnded(NamedTuple):
    """A task has ended, and its files are in the folder. If it ever ran, a `TaskStarted` came before."""

    position: int
    state: State
    by: EndReason | None
    """This is None if the task never ran."""
    exit_code: int | None
    reason: str
    at: float
    run_s: float | None = None
    cpu_s: float | None = None
    peak_memory_bytes: int | None = None


Listener = Callable[[TaskStarted | TaskEnded], Iterable[tuple[str, bytes]]]
"""Returns pairs of an absolute path, which must have no link in it, and what to append to that file.

It writes nothing itself. The follower appends each text exactly once, even if it is killed.
"""


def submitting(plan: JobPlan) -> AbstractContextManager[str]:
    """Lets the plan's listener act around its submission, and gives the data that the record is to keep."""
    if not plan.listener:
        return nullcontext("")
    module = import_module(LISTENERS[plan.listener])
    return cast(AbstractContextManager[str], module.submitting(plan.listener_data))


def listener_of(job: FollowedJob) -> Listener:
    """Calls `listener_for(job)` of the module that the job names."""
    if not job.listener:
        return lambda _: ()
    return cast(Listener, import_module(LISTENERS[job.listener]).listener_for(job))
