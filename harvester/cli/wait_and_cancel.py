"""Defines `harvester wait` and `harvester cancel`. Each takes many jobs, and goes on past one that fails."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import click

from harvester.cli import entry
from harvester.cli.job_outcome import exit_code_of
from harvester.cli.jobs import connect_for, remove_kept_pool
from harvester.cli.options import JOB, NAME
from harvester.client import private_pool
from harvester.client.batch_jobs import commands as batch_commands
from harvester.client.batch_jobs.dag import detached
from harvester.client.delivery import origin
from harvester.client.delivery.bring_back import bring_back
from harvester.client.delivery.leftovers import clear_up
from harvester.client.job_list import list_jobs
from harvester.client.watch import EventPrinter, current, follow
from harvester.errors import HarvesterError, RequestError
from harvester.host.terminal import notice
from harvester.jobs.arrays import parse_sweep
from harvester.membership.connect import connect_home
from harvester.membership.member import MemberFolder
from harvester.model import Role, State
from harvester.model.views import JobView
from harvester.protocol import messages
from harvester.protocol.rpc import RpcClient

_CANCEL_S = 10.0


@click.command()
@click.argument("jobs", nargs=-1, required=True, type=JOB, metavar="ID...")
@click.option(
    "--here", is_flag=True, help="Replace and delete files here even if the job came from elsewhere."
)
def wait(jobs: tuple[str, ...], here: bool) -> int:
    """Wait for jobs, bring their files into this folder, and exit as they did.

    The exit code is the first that is not 0, in the order given. A job that cannot be found counts as 125.
    """
    codes = []
    with ExitStack() as stack:
        waiter = _Waiter(stack, takes_any_job=here)
        for job in dict.fromkeys(jobs):
            try:
                if detached.is_name(job):
                    codes.append(detached.wait(MemberFolder.for_commands(), job))
                    continue
                view = waiter.wait_for(job)
            except KeyboardInterrupt:
                notice(f"no longer waiting; the job goes on, and `harvester cancel {job}` would end it")
                raise
            except entry.FAILURES as error:
                entry.complain(error)
                codes.append(entry.OWN_FAILURE)
            else:
                codes.append(exit_code_of(view))
                if len(jobs) > 1 and not view.reason:  # An end that has a reason has been told already.
                    notice(f"job {view.id} " + (f"exited with {codes[-1]}" if codes[-1] else "is done"))
    return next(filter(None, codes), 0)


class _Waiter:
    """Waits for one job after another, and brings each one's files into this folder."""

    def __init__(self, stack: ExitStack, *, takes_any_job: bool) -> None:
        self._stack = stack
        self._takes_any_job = takes_any_job
        self._was_empty = False

    @cached_property
    def _home(self) -> RpcClient:
        """The jobs share this connection, since only one that has been answered outlasts an outage."""
        return self._stack.enter_context(connect_home(persistent=True))

    def wait_for(self, job: str) -> JobView:
        member = MemberFolder.for_commands()
        root = Path.cwd()
        clear_up(root, member)
        self._was_empty = self._was_empty or not any(root.iterdir())
        with ExitStack() as stack:
            is_private = private_pool.find_kept(member, job) is not None
            channel = stack.enter_context(connect_for(job)) if is_private else self._home
            progress = current(channel, job)
            record = None if is_private else batch_commands.record_of(channel, member, progress.job)
            is_followed = record is not None and batch_commands.is_delivered_near(record, root)
            belongs_here = is_followed or self._belongs_in(root, channel, progress)
            narrator = EventPrinter(channel, from_start=False)
            for progress in follow(channel, progress.job.id):  # noqa: B020
                narrator.tell(progress)
            if record and is_followed:
                batch_commands.await_delivery(member, record.number)
                return progress.job
            is_applied = bring_back(channel, progress, root, member, only_adds=not belongs_here)
        if is_applied and belongs_here:
            remove_kept_pool(progress.job.id)
        return progress.job

    def _belongs_in(self, root: Path, channel: RpcClient, progress: messages.Progress) -> bool:
        """Decides this before the wait, and tells the user at once if the job came from another folder."""
        if self._takes_any_job or origin.is_origin(root, progress):
            return True
        whence = f"job {progress.job.id} came from {progress.job.folder}"
        if self._was_empty:
            notice(f"{whence}; its new and changed files come into this empty folder instead")
            return True
        if origin.is_moved_origin(channel, root, progress):
            notice(f"{whence}, which is not here; this folder has the same files, so it takes its place")
            return True
        notice(
            f"{whence}, not from this folder, so its files are only added here, and none is replaced or "
            "deleted; to apply all of its changes, run this there or add --here"
        )
        return False


@click.command()
@click.argument("jobs", nargs=-1, type=JOB, metavar="[ID]...")
@click.option(
    "--user", type=NAME, metavar="NAME", help="End all of this user's jobs. Only the admin may name another."
)
@click.option("--task", "tasks", metavar="N,M-K", help="End only these tasks of one array.")
def cancel(jobs: tuple[str, ...], user: str | None, tasks: str | None) -> int:
    """End jobs. `harvester fetch` still brings back their files.

    The exit code is 1 if any of them could not be cancelled.
    """
    if bool(jobs) == bool(user):
        raise click.UsageError("give either the ids of jobs, or --user NAME")
    if tasks is not None:
        return _cancel_tasks(jobs, tasks)
    dags = list(filter(detached.is_name, dict.fromkeys(jobs)))
    jobs = tuple(job for job in jobs if job not in dags)
    are_dags_cancelled = all(list(map(_cancel_dag, dags)))
    with connect_home() as channel:
        wanted = _unfinished_jobs_of(channel, user) if user else list(dict.fromkeys(jobs))
        cancelled = []
        for job in wanted:
            try:
                job_id = current(channel, job).job.id
                channel.call(messages.Cancel(job_id), messages.Done)
                cancelled.append(job_id)
            except RequestError as error:
                entry.complain(error)
        _report_ends(channel, cancelled)
    return 0 if are_dags_cancelled and len(cancelled) == len(wanted) else 1


def _cancel_dag(name: str) -> bool:
    try:
        detached.cancel(MemberFolder.for_commands(), name)
    except HarvesterError as error:
        entry.complain(error)
        return False
    return True


def _cancel_tasks(jobs: Sequence[str], tasks: str) -> int:
    if len(jobs) != 1:
        raise click.UsageError("--task takes the id of one array")
    try:
        labels = parse_sweep(tasks)
    except HarvesterError as error:
        raise click.BadParameter(str(error), param_hint="--task") from None
    with connect_home() as channel:
        try:
            channel.call(messages.Cancel(jobs[0], labels), messages.Done)
        except RequestError as error:
            entry.complain(error)
            return 1
    notice(f"those of the tasks that had not ended are cancelled; `harvester tasks {jobs[0]}` shows them")
    return 0


def _unfinished_jobs_of(channel: RpcClient, user: str) -> list[str]:
    """Lists them newest first, so that a waiting job is gone before an older one makes room for it."""
    me = MemberFolder.for_commands().membership()
    if user != me.name and me.role is not Role.ADMIN:
        raise HarvesterError(f"only the pool's admin can cancel another user's jobs; you are {me.name}")
    unfinished = tuple(state for state in State if not state.is_final)
    jobs = list_jobs(channel, messages.ListJobs(unfinished, user)).jobs
    if not jobs and user != me.name:
        members = channel.call(messages.ListMembers(), messages.Members).members
        if all(member.name != user for member in members):
            raise HarvesterError(f"there is no user {user!r}; `harvester members` lists them")
    if not jobs:
        notice(f"{user} has no unfinished job")
    return [job.id for job in jobs]


def _report_ends(channel: RpcClient, jobs: Sequence[str]) -> None:
    """Gives all of the jobs together a little time to stop, and says how each one stands."""
    deadline = time.monotonic() + _CANCEL_S
    for job in jobs:
        for progress in follow(channel, job):
            view = progress.job
            if view.state.is_final or time.monotonic() > deadline:
                notice(f"job {job} is {view.state if view.state.is_final else view.reason}")
                break
