"""Defines `harvester submit`, which runs a Slurm script, an HTCondor submit file or a DAG as it is."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from harvester.batch_files.kinds import Kind
from harvester.batch_files.plan import JobPlan
from harvester.cli import attached, entry
from harvester.cli.attached import CancelOnInterrupt, OpenPool
from harvester.cli.options import ARGUMENT
from harvester.client import numbers
from harvester.client.batch_jobs.reading import BatchFile
from harvester.errors import HarvesterError
from harvester.host.terminal import notice, print_line
from harvester.membership.member import HOW_TO_GET_A_POOL, MemberFolder
from harvester.model import State
from harvester.protocol.messages import Submitted

if TYPE_CHECKING:
    from harvester.client.batch_jobs.waiting import Waiter

_HOW_TO_DETACH = "submit it with -d, and its logs and files come by themselves"


@click.command(context_settings={"allow_interspersed_args": False}, no_args_is_help=True)
@click.option("-d", "--detach", is_flag=True, help="Print only the job's id. Logs and files still come back.")
@click.option("--dry-run", is_flag=True, help="Show what the file asks for, and submit nothing.")
@click.option("--json", "as_json", is_flag=True, help="With --dry-run, print JSON.")
@click.argument("file", type=ARGUMENT)
@click.argument("arguments", nargs=-1, type=ARGUMENT, metavar="[ARGS]...")
def submit(file: str, arguments: tuple[str, ...], detach: bool, dry_run: bool, as_json: bool) -> int:
    """Run a Slurm script, an HTCondor submit file or a DAG, and bring back its files.

    ARGS go to a Slurm script. For a submit file, they set macros as NAME=VALUE.
    The exit code is the job's, or 125 if this command failed.
    """
    if as_json and not dry_run:
        raise click.UsageError("--json needs --dry-run")
    try:
        batch_file = BatchFile(file, arguments)
        if dry_run and batch_file.kind is Kind.DAG:
            from harvester.client.batch_jobs.dag import preview

            preview.show(file, as_json=as_json)
            return 0
        if dry_run:
            from harvester.client.batch_jobs import dry_runs

            dry_runs.show(batch_file, as_json=as_json)
            return 0
        member = MemberFolder.for_commands()
        if detach:
            attached.check_can_detach(member)
        attached.on_hangup(sys.exit)  # Exiting this way lets us clear up.
        run = _run_dag if batch_file.kind is Kind.DAG else _run_jobs
        return run(batch_file, member, detach=detach)
    except BrokenPipeError:
        raise
    except entry.FAILURES as error:
        entry.complain(error)
        return entry.OWN_FAILURE


def _run_jobs(batch_file: BatchFile, member: MemberFolder, *, detach: bool) -> int:
    from harvester.client.batch_jobs.submitting import submit_plan

    if not member.has_joined:  # A file that is refused need not wait for a pool to start.
        _check_needs_no_pool(batch_file.plans())
    with _open_pool(member) as pool:
        plans = batch_file.plans(pool.channel, pool.folder.membership().name)
        if not (detach or pool.private):  # A private pool ends such a job by itself.
            batch_file.check_fits(pool.channel)
        for line in dict.fromkeys(line for plan in plans for line in plan.notices):
            notice(line)
        if detach:
            for plan in plans:
                _tell_id(submit_plan(pool.channel, plan, member).submitted)
            return 0
        interrupt = CancelOnInterrupt(pool.channel.endpoint, _HOW_TO_DETACH)
        with _waiter_for(pool, member) as waiter:
            jobs: list[tuple[JobPlan, Submitted]] = []
            for plan in plans:
                submitted = submit_plan(
                    pool.channel, plan, member, interrupt.listen, pool=pool.folder
                ).submitted
                interrupt.attach(submitted.job)
                jobs.append((plan, submitted))
                _announce(plan, submitted, pool)
                if interrupt.exit_code:
                    break
            attached.on_hangup(interrupt.cancel if pool.private else _leave_running)
            codes = [_await(plan, submitted, pool, waiter) for plan, submitted in jobs]
        return interrupt.exit_code or next(filter(None, codes), 0)


def _check_needs_no_pool(plans: Sequence[JobPlan]) -> None:
    if any(plan.request.conditions or plan.request.held for plan in plans):
        raise HarvesterError(f"a job that is held or waits for another needs a pool; {HOW_TO_GET_A_POOL}")


@contextmanager
def _open_pool(member: MemberFolder) -> Iterator[OpenPool]:
    if member.has_joined:
        with attached.open_pool(member, is_private=False) as pool:
            yield pool
        return
    attached.tell_of_private_pool()
    with attached.open_pool(member, is_private=True) as pool, numbers.continued(pool.channel, member):
        yield pool


@contextmanager
def _waiter_for(pool: OpenPool, member: MemberFolder) -> Iterator["Waiter"]:
    from harvester.client.batch_jobs import waiting

    if pool.private:
        with waiting.in_private_pool(pool.folder, member) as waiter:
            yield waiter
    else:
        yield waiting.Waiter(member)


def _tell_id(submitted: Submitted) -> None:
    print_line(submitted.job)
    attached.warn_if_unsavable(submitted)
    if submitted.obstacle:
        notice(f"job {submitted.job} stays queued: {submitted.obstacle}")


def _announce(plan: JobPlan, submitted: Submitted, pool: OpenPool) -> None:
    first = plan.tasks[0]
    whose = "its" if len(plan.tasks) == 1 else "its first task's"
    where = f"; {whose} output goes to {first.stdout}" if first.stdout else ""
    notice(f"job {submitted.job} has the number {plan.request.number}{where}")
    if not pool.private:  # A private pool has no other machine to move to.
        attached.warn_if_unsavable(submitted)


def _await(plan: JobPlan, submitted: Submitted, pool: OpenPool, waiter: "Waiter") -> int:
    """Tells of a job until it has ended and its files are in place, and returns its exit code."""
    from harvester.client.watch import EventPrinter, follow

    assert plan.request.number is not None
    events = EventPrinter(pool.channel, from_start=True, is_kept=not pool.private)
    for progress in follow(pool.channel, submitted.job):
        pool.watch_over(progress)
        events.tell(progress)
    outcome = waiter.wait_for(plan.request.number)
    if pool.private:
        pool.private.drop_result()
    if outcome.state is State.DONE:
        return 0  # A submit file may name another exit code for success.
    return outcome.exit_code or entry.OWN_FAILURE


def _leave_running(exit_code: int) -> None:
    notice("what was submitted stays in the pool, and its logs and files come back by themselves")
    sys.exit(exit_code)


def _run_dag(batch_file: BatchFile, member: MemberFolder, *, detach: bool) -> int:
    from harvester.batch_files.dagman.reader import read_dag
    from harvester.client.batch_jobs.dag import detached, driver
    from harvester.client.batch_jobs.dag.node_jobs import NodeJobs
    from harvester.client.batch_jobs.dag.run import Session

    file = batch_file.name
    dag = read_dag(file, driver.this_submitter())  # A file that is refused need not wait for a pool.
    with _open_pool(member) as pool:
        number = numbers.reserve(pool.channel)
        if detach:
            for line in dag.notices:
                notice(line)
            print_line(detached.start(member, file, number))
            return 0
        interrupt = CancelOnInterrupt(pool.channel.endpoint, _HOW_TO_DETACH)
        interrupt.listen()
        attached.on_hangup(interrupt.cancel if pool.private else _leave_dag)
        with _waiter_for(pool, member) as waiter:
            session = Session(NodeJobs(pool.channel, member, waiter, pool.private))
            return driver.run_dag(file, session, number, lambda: interrupt.exit_code)


def _leave_dag(exit_code: int) -> None:
    notice("the DAG's running jobs stay in the pool; submit it again to go on from there")
    sys.exit(exit_code)
