"""Defines the commands about jobs that have been submitted."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

import click

from harvester.cli import entry
from harvester.cli.job_outcome import stale_output_error
from harvester.cli.options import MACHINE, job_argument, task_options
from harvester.client import private_pool, steering
from harvester.client.delivery.bring_back import bring_back
from harvester.client.delivery.leftovers import clear_up
from harvester.client.logs import JobLog
from harvester.client.watch import current, follow
from harvester.errors import HarvesterError
from harvester.host.terminal import notice, print_line
from harvester.membership.connect import ask, connect, connect_home
from harvester.membership.member import MemberFolder
from harvester.model import MigrationMode, State
from harvester.model.views import JobView
from harvester.protocol import messages
from harvester.protocol.rpc import RpcClient
from harvester_checkpoint.store import disk

_Reply = TypeVar("_Reply", bound=messages.Reply)


@click.command()
@job_argument
@click.option("-f", "--follow", "following", is_flag=True, help="Keep printing until the job ends.")
@task_options
def logs(job: str, following: bool, rank: int | None, task: int | None) -> int:
    """Print a job's stdout on stdout, and its stderr on stderr."""
    with connect_for(job, persistent=following) as channel:
        printer = JobLog(channel, only_one=rank is not None or task is not None)
        for progress in islice(follow(channel, job, rank or 0, task), None if following else 1):
            printer.catch_up(progress, is_last=not following)
    if printer.is_wrong:
        entry.complain(stale_output_error(job))
        return entry.OWN_FAILURE
    return 0


@click.command()
@job_argument
@click.option(
    "--to",
    type=click.Path(file_okay=False, path_type=Path),
    default=".",
    help="Where to put them. Default: this folder.",
)
@click.option("--live", is_flag=True, help="Take them from its machine, as they are now.")
@task_options
def fetch(job: str, to: Path, live: bool, task: int | None, rank: int | None) -> None:
    """Bring back a job's files, as of its end or its last checkpoint, or with --live as they are now."""
    if not live and (task, rank) != (None, None):
        raise click.UsageError("--task and --rank go only with --live")
    folder = MemberFolder.for_commands()
    clear_up(to, folder)
    with connect_for(job) as channel:
        rewritten = _rewritten_scripts(channel, folder, current(channel, job).job)
        if live:
            from harvester.client.delivery.live import bring_live_files

            if bring_live_files(channel, job, to, folder, task=task, rank=rank, left_out=rewritten):
                return
        progress = current(channel, job)
        if progress.files is None and progress.kind in ("plain", "calls"):
            raise HarvesterError(
                f"job {progress.job.id} is {progress.job.state}, with no checkpoint or result"
            )
        to.mkdir(parents=True, exist_ok=True)
        is_applied = bring_back(channel, progress, to, folder, unchanged_too=True, left_out=rewritten)
    if is_applied:
        remove_kept_pool(progress.job.id)


def _rewritten_scripts(channel: RpcClient, member: MemberFolder, view: JobView) -> set[bytes]:
    """Returns the places at which a batch job was given other contents than the user's."""
    from harvester.client.batch_jobs.commands import record_of

    record = record_of(channel, member, view)
    return set(map(os.fsencode, record.rewritten if record else ()))


@click.command()
@job_argument
@click.option("--to", type=MACHINE, help="The machine to move to. Default: the best that is free.")
@click.option(
    "--migrate",
    "way",
    type=click.Choice(MigrationMode, case_sensitive=False),
    default="auto",
    help="How it travels.",
)
@click.option("--wait", "waits", is_flag=True, help="Wait until it runs there, and fail if it does not.")
def migrate(job: str, to: str | None, way: MigrationMode, waits: bool) -> None:
    """Save a running job, and go on with it on another machine."""
    move = _ask_when_ready(messages.Migrate(job, to, way), messages.MovePlanned)
    if waits:
        machine = _await_move(move, beyond=(messages.MoveStage.SAVING, messages.MoveStage.SAVED)).machine
        if to not in (None, machine):
            raise HarvesterError(f"job {move.job} went to {machine}, since {to} did not take it")
        notice(f"job {move.job} runs on {machine}")
    elif move.last_save_failed:  # The cause may have passed, which only a new save can show.
        _await_move(move, beyond=(messages.MoveStage.SAVING,))
        notice(f"job {move.job} is saved, and moves to {move.destination}")
    else:
        notice(f"job {move.job} moves to {move.destination} once it is saved")


def _await_move(move: messages.MovePlanned, beyond: tuple[messages.MoveStage, ...]) -> messages.MoveProgress:
    """Waits until a move is past these stages, and raises if it has failed."""
    watch = partial(messages.WatchMove, move.job, move.attempt, move.after_event)
    with connect_home(persistent=True) as channel:
        progress = channel.call(watch(), messages.MoveProgress)
        while progress.stage in beyond:
            progress = channel.call(watch(seen=progress.stage), messages.MoveProgress)
    if progress.stage is messages.MoveStage.FAILED:
        raise HarvesterError(f"job {move.job} did not move: {progress.failure}")
    return progress


def _ask_when_ready(request: messages.Request, reply: type[_Reply]) -> _Reply:
    with connect_home() as channel:
        return steering.ask_when_ready(channel, request, reply)


@click.command()
@job_argument
@click.option("--force", is_flag=True, help="Stop it even if it cannot be saved.")
def hold(job: str, force: bool) -> None:
    """Keep a job from running until it is released. One that runs is saved first."""
    _ask_when_ready(messages.Hold(job, force), messages.Done)
    with connect_home() as channel:
        for progress in follow(channel, job):
            if progress.job.state is State.HELD:
                notice(f"job {progress.job.id} is held")
                return
            if not progress.is_held_back:
                raise HarvesterError(
                    f"job {progress.job.id} was not held; `harvester why {progress.job.id}` says why"
                )


@click.command()
@job_argument
@click.option("--restart", is_flag=True, help="Give up its checkpoint, and start it from the beginning.")
def release(job: str, restart: bool) -> None:
    """Let a held job go on."""
    _ask_when_ready(messages.Release(job, restart), messages.Done)


@click.command()
@job_argument
def retry(job: str) -> None:
    """Run again what has failed or was cancelled. An array's tasks that are done stay so."""
    from harvester.client.batch_jobs import background  # `logs` and `ls` start sooner without this.
    from harvester.client.batch_jobs.commands import record_of

    job = _ask_when_ready(messages.Retry(job, os.urandom(16).hex()), messages.Done).note
    print_line(job)
    member = MemberFolder.for_commands()
    with connect_home() as channel:
        record = record_of(channel, member, current(channel, job).job)
    if record:
        background.follow_again(member, record.number)
        notice(f"job {job} is queued again, and its files will come to {record.root}")
    else:
        notice(f"job {job} is queued again; `harvester wait {job}` brings back its files")


@click.command()
@job_argument
def forget(job: str) -> None:
    """Delete a finished job, to free your quota. Its record, output and files go."""
    if not remove_kept_pool(job):
        ask(messages.Forget(job), messages.Done)


def remove_kept_pool(job: str) -> bool:
    """Removes the private pool that was kept for a job's result, and tells whether there was one."""
    if kept := private_pool.find_kept(MemberFolder.for_commands(), job):
        disk.remove(kept.path)
    return kept is not None


@contextmanager
def connect_for(job: str, *, persistent: bool = False) -> Iterator[RpcClient]:
    """Connects to the pool that has a job: the joined one, or a private one that was kept for its result."""
    if kept := private_pool.find_kept(MemberFolder.for_commands(), job):
        with private_pool.reopened(kept), connect(kept.membership().endpoint) as channel:
            yield channel
    else:
        with connect_home(persistent=persistent) as channel:
            yield channel
