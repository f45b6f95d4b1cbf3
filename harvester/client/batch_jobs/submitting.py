"""Turns a `JobPlan` into a submitted job: chooses its files, its root and its environment, and sends them."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from harvester.batch_files.plan import JobPlan
from harvester.errors import HarvesterError
from harvester.membership.member import MemberFolder
from harvester.model.task_setup import TaskSetup
from harvester.protocol.messages import Submitted
from harvester.protocol.rpc import RpcClient


class SubmittedPlan(NamedTuple):
    submitted: Submitted
    root: Path
    """The job's files come back to this folder. It may lie above the plan's."""
    tasks: tuple[TaskSetup, ...]
    """These are the tasks as they were sent, so `root / task.stdout` is a log, unless that is empty.

    A log with a relative path is also a file of the task's result. One with an absolute path is not, since
    several tasks share it or it lies far from the job's folder. Only the submitter writes such a log.
    """


def submit_plan(
    channel: RpcClient,
    plan: JobPlan,
    member: MemberFolder,
    before_submitting: Callable[[], None] = lambda: None,
) -> SubmittedPlan:
    """Submits one job. The plan's own notices are the caller's to show."""
    raise HarvesterError("batch files cannot be submitted yet")
