"""Turns a `JobPlan` into a submitted job: chooses its files, its root and its environment, and sends them."""

import dataclasses
import errno
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from harvester.batch_files.plan import JobPlan
from harvester.client.batch_jobs import listeners
from harvester.client.batch_jobs.layout import Layout
from harvester.client.batch_jobs.plan_files import PlanSelection
from harvester.client.batch_jobs.recording import recorded, redirections_of
from harvester.client.batch_jobs.unseen_paths import tell_of_unseen_paths
from harvester.client.dependencies import discover
from harvester.client.submission import spec_for, submit
from harvester.client.upload import FileChanged
from harvester.jobs.item_command import pages_of_setups
from harvester.membership.member import MemberFolder
from harvester.model import JobSpec, check_command, check_saving
from harvester.model.task_setup import TaskSetup
from harvester.protocol.messages import Submitted
from harvester.protocol.rpc import RpcClient

_TRIES_MAX = 5
"""Another job's results may replace or delete a file just as it is sent. The folder is then read anew."""

_Result = TypeVar("_Result")


class SubmittedPlan(NamedTuple):
    submitted: Submitted
    root: Path
    """The job's files come back to this folder. It may lie above the plan's."""
    tasks: tuple[TaskSetup, ...]
    """These are the tasks as they were sent, so `root / task.stdout` is a log, unless that is empty.

    A log with a relative path is also a file of the task's result. One with an absolute path is not, since
    it lies far from the job's folder or tasks in scratch folders share it. Only the submitter writes it.
    """


class PreparedPlan(NamedTuple):
    """A job whose files have been chosen, and whose environment has been pinned."""

    spec: JobSpec
    selection: PlanSelection
    tasks: tuple[TaskSetup, ...]


def submit_plan(
    channel: RpcClient,
    plan: JobPlan,
    member: MemberFolder,
    before_submitting: Callable[[], None] = lambda: None,
    *,
    pool: MemberFolder | None = None,
) -> SubmittedPlan:
    """Submits a job that has its number, and has it followed. The plan's notices are the caller's to show.

    `pool` is the folder of a private pool, if the channel leads to one.
    """
    prepared = _despite_changes(lambda _: prepare(plan, member))
    tell_of_unseen_paths(channel, plan)
    # The listener sees one submission however many tries it takes, or it would log the job as aborted.
    with listeners.submitting(plan) as listener_data:
        plan = dataclasses.replace(plan, listener_data=listener_data)

        def send(spec: JobSpec, selection: PlanSelection, tasks: tuple[TaskSetup, ...]) -> SubmittedPlan:
            with recorded(
                pool or member, plan, selection.root, selection.far_folders, selection.rewritten_places
            ) as key:
                submitted = submit(
                    channel, spec, selection, None, before_submitting, plan.request.notify, key=key
                )
            return SubmittedPlan(submitted, selection.root, tasks)

        return _despite_changes(lambda is_first: send(*(prepared if is_first else prepare(plan, member))))


def _despite_changes(attempt: Callable[[bool], _Result]) -> _Result:
    """Repeats an attempt while files change under it. It is told whether it is the first."""
    for count in range(_TRIES_MAX - 1):
        try:
            return attempt(count == 0)
        except FileChanged:
            pass
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
    return attempt(False)


def prepare(plan: JobPlan, member: MemberFolder) -> PreparedPlan:
    """Does the part of `submit_plan` that needs no pool."""
    request = plan.request
    layout = Layout(plan)
    selection = PlanSelection(
        layout, member, request.image, has_parents=bool(request.after or request.conditions)
    )
    selection.stand_ins = plan.stand_ins
    selection.may_load_modules = plan.may_load_modules
    shared = _shared_variables(layout.tasks)
    request = request.replace(variables=tuple((request.env | shared).items()))
    environment = discover.find(request, selection, member)
    selection.move_to_root()
    tasks = tuple(_without_variables(layout.as_sent(task), shared) for task in layout.tasks)
    if selection.entrypoint:
        tasks = tuple(replace(task, command=selection.entrypoint + task.command) for task in tasks)
    check_command((), request.env)
    for task in tasks:
        check_command(task.command, task.variables)
    if redirections := redirections_of(plan):
        selection.redirections = layout.with_logs(redirections)
    selection.command = tasks[0].command
    selection.attachments |= pages_of_setups(tasks)
    spec = spec_for(request, selection, environment, shlex.join(plan.tasks[0].command))
    spec = replace(
        spec,
        subfolder=layout.place_of(layout.folder),
        at_home=layout.links_at_home(selection.found),
        links=layout.links,
    )
    check_saving(spec)
    return PreparedPlan(spec, selection, tasks)


def _shared_variables(tasks: Sequence[TaskSetup]) -> dict[str, str]:
    """Returns the variables that all tasks have alike, which travel once."""
    shared = set(tasks[0].variables.items())
    for task in tasks:
        shared &= task.variables.items()
    return dict(sorted(shared))


def _without_variables(task: TaskSetup, shared: dict[str, str]) -> TaskSetup:
    own = {name: value for name, value in task.variables.items() if name not in shared}
    return replace(task, variables=own)
