"""Defines `harvester exec`."""

import os
import time

import click

from harvester.cli import entry
from harvester.cli.options import job_argument, task_options
from harvester.client import exec as attaching
from harvester.client.streams import JobSocket
from harvester.errors import ErrorCode, HarvesterError, RequestError
from harvester.host.terminal import STDERR, STDOUT, notice
from harvester.membership.member import MemberFolder
from harvester.model import BATCHED_RUN_S_MAX
from harvester.model.job import COMMAND_BYTES_MAX
from harvester.model.streams import Exec
from harvester.protocol.messages import OpenStream
from harvester.protocol.retry import PAUSE_S, until_accepted

_STARTING_S = 3.0
"""A job that is on no machine has this long to get to one."""


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Exits with our own code for bad usage, since the usual 2 could be the command's."""
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            notice(f"{error.format_message()} (see `{ctx.command_path} --help`)")
            ctx.exit(entry.OWN_FAILURE)


@click.command("exec", cls=_Command)
@job_argument
@click.argument("command", nargs=-1, metavar="[-- COMMAND...]")
@task_options
@click.option(
    "-t/-T",
    "--tty/--no-tty",
    default=None,
    help="Give the command a terminal, or pipes. By default it gets what this command has.",
)
def exec(job: str, command: tuple[str, ...], rank: int | None, task: int | None, tty: bool | None) -> int:
    """Run a command, or else a shell, inside a running job.

    It has the job's folder, variables and environment. This exits as it did, or with 125 if it could not be
    run or was killed because the job ended or moved.
    """
    if tty is None:
        has_own_output = bool(command) and not (os.isatty(STDOUT) and os.isatty(STDERR))
        tty = attaching.is_in_foreground() and not has_own_output
    words = tuple(map(os.fsencode, command))
    try:
        if sum(len(word) + 1 for word in words) > COMMAND_BYTES_MAX:
            raise HarvesterError(f"the command is over {COMMAND_BYTES_MAX >> 10} KiB; pipe it to a shell")
        target = Exec(words, attaching.describe_terminal() if tty else None)
        with _open(OpenStream(job, target, rank or 0, task)) as job_socket:
            return attaching.attach(job_socket, has_terminal=tty)
    except BrokenPipeError:
        raise
    except entry.FAILURES as error:
        entry.complain(error)
        return entry.OWN_FAILURE


def _open(request: OpenStream) -> JobSocket:
    endpoint = MemberFolder.for_commands().membership().endpoint
    began = time.monotonic()
    patience_s = _STARTING_S if request.label is None else 2 * BATCHED_RUN_S_MAX
    has_told = False

    def is_worth_waiting(error: RequestError) -> bool:
        nonlocal has_told
        waited_s = time.monotonic() - began
        if error.cause is not ErrorCode.TOO_EARLY or waited_s > patience_s:
            return False
        if waited_s > _STARTING_S and not has_told:
            has_told = True
            notice(
                f"waiting, since a task gets a sandbox of its own after its first {BATCHED_RUN_S_MAX:.0f} s"
            )
        return True

    return until_accepted(lambda: JobSocket(endpoint, request), is_worth_waiting, lambda: time.sleep(PAUSE_S))
