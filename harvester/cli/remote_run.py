"""Defines `remote-run`, which sends this folder, runs a command in the pool, and acts as if it ran here."""

import os
import shlex
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import click

from harvester import __version__
from harvester.cli import attached, entry, job_options
from harvester.cli.jobs import exit_code_of, stale_output_error
from harvester.cli.options import ARGUMENT, TEXT
from harvester.client.delivery import bring_back
from harvester.client.delivery.leftovers import clear_up
from harvester.client.dependencies import discover
from harvester.client.input_files import InputSelection
from harvester.client.logs import JobLog
from harvester.client.submission import spec_for, submit
from harvester.client.watch import EventPrinter, follow
from harvester.errors import HarvesterError
from harvester.host.terminal import notice, print_line
from harvester.membership.connect import connect
from harvester.membership.member import HOW_TO_GET_A_POOL, MemberFolder
from harvester.model import (
    JobSpec,
    check_command,
    check_saving,
)
from harvester.protocol import messages
from harvester.protocol.rpc import RpcClient

_HOW_TO_DETACH = "start a job with `remote-run -d`, and use `harvester logs -f` and `harvester wait`"


@click.command(context_settings={"allow_interspersed_args": False}, no_args_is_help=True)
@click.option("-d", "--detach", is_flag=True, help="Print only the job's id, and leave it running.")
@click.option(
    "--stdin", type=click.File("rb"), metavar="FILE|-", help="Give it this standard input. Default: none."
)
@click.option(
    "--each",
    type=click.File("rb"),
    metavar="FILE|-",
    help="Run a task for each line, which replaces {}; or for each row, whose cells replace {column}.",
)
@click.option(
    "--grid",
    type=TEXT,
    multiple=True,
    metavar="NAME=A,B,C",
    help="Run a task for each combination of these values, which replace {NAME}. Repeat it for each name.",
)
@job_options.job_options
@click.argument("command", nargs=-1, required=True, type=ARGUMENT, metavar="SCRIPT.py|COMMAND [ARGS]...")
@click.version_option(__version__)
def remote_run(
    command: tuple[str, ...],
    detach: bool,
    stdin: IO[bytes] | None,
    each: IO[bytes] | None,
    grid: tuple[str, ...],
    **flags: Any,
) -> int:
    """Run a script or a command on an idle machine, in a copy of this folder, and bring back its files.

    Options end at the first word that is not one. The exit code is the job's, or 125 if remote-run failed.
    """
    request = job_options.request_from(flags)
    if each and request.sweep:
        raise click.UsageError(
            "give --array or --each, not both; with --each, HARVESTER_TASK counts the rows"
        )
    if grid and (each or request.sweep):
        raise click.UsageError("--grid cannot go with --array or --each; give those values as another --grid")
    if each and each is stdin:
        raise click.UsageError("--each and --stdin cannot both read the standard input")
    check_command(command, request.env)
    pages: dict[str, bytes] = {}
    if each:
        from harvester.client.array_input import read_each

        sweep, pages = read_each(each, command, request.env)
        request = job_options.request_from(flags | {"sweep": sweep})
    elif grid:
        from harvester.client.grid import read_grid

        sweep, pages = read_grid(grid, command, request.env)
        request = job_options.request_from(flags | {"sweep": sweep})
    folder = MemberFolder.for_commands()
    if detach:
        attached.check_can_detach(folder)
    if not folder.has_joined and (request.after or request.nodes > 1 or request.replicas > 1):
        raise HarvesterError(f"--after, --nodes and --replicas need a pool; {HOW_TO_GET_A_POOL}")
    if not folder.has_joined and request.notify:
        raise HarvesterError(f"--notify needs a pool whose admin has allowed it; {HOW_TO_GET_A_POOL}")
    if not folder.has_joined and request.service:
        raise HarvesterError(f"--service needs a pool; {HOW_TO_GET_A_POOL}")

    entry.resume_following(folder)
    clear_up(Path.cwd(), folder)
    selection = InputSelection(Path.cwd(), folder, command, request.inputs, request.image)
    selection.attachments = pages
    environment = discover.find(request, selection, folder)
    spec = spec_for(request, selection, environment, shlex.join(command))
    check_saving(spec)
    if stdin is None and each is None and _has_piped_input():
        notice("the job's standard input is empty; `--stdin -` passes yours on")
    attached.on_hangup(sys.exit)  # Exiting this way lets us clear up.
    if not folder.has_joined:
        attached.tell_of_private_pool()
    is_private = not folder.has_joined or (request.on == "auto" and _stays_here(spec, detach, request.notify))
    if not detach:
        return _run_attached(folder, spec, selection, stdin, is_private, request.notify)
    with connect(folder.membership().endpoint) as channel:
        submitted = submit(channel, spec, selection, stdin, notify=request.notify)
    print_line(submitted.job)
    attached.warn_if_unsavable(submitted)
    if submitted.obstacle:
        waiting = f"a copy of job {submitted.job}" if spec.copies > 1 else f"job {submitted.job}"
        notice(f"{waiting} stays queued: {submitted.obstacle}")
    return 0


def _stays_here(spec: JobSpec, detach: bool, notify: tuple[str, ...]) -> bool:
    from harvester.client.own_machine import why_not_here

    if notify:
        reason: str | None = "only the pool's coordinator sends notices"
    else:
        reason = "a job that runs here ends with this command" if detach else why_not_here(spec)
    notice(f"it goes to the pool, since {reason}" if reason else "this machine is quiet, so it runs here")
    return not reason


def _run_attached(
    folder: MemberFolder,
    spec: JobSpec,
    selection: InputSelection,
    stdin: IO[bytes] | None,
    is_private: bool,
    notify: tuple[str, ...],
) -> int:
    with attached.open_pool(folder, is_private=is_private) as pool:
        channel, _, private = pool
        interrupt = attached.CancelOnInterrupt(channel.endpoint, _HOW_TO_DETACH)
        submitted = submit(channel, spec, selection, stdin, before_submitting=interrupt.listen, notify=notify)
        interrupt.attach(submitted.job)
        attached.on_hangup(interrupt.cancel if private else partial(_leave_running, submitted.job))
        if not private:  # A private pool has no other machine to move to.
            attached.warn_if_unsavable(submitted)
        events = EventPrinter(channel, from_start=True, is_kept=not private)
        printer = JobLog(channel)
        for progress in follow(channel, submitted.job):
            pool.watch_over(progress)
            _relay(progress, events, printer, interrupt)
        is_applied = _bring_back(channel, progress, selection.root, folder)
        if printer.is_wrong and not interrupt.exit_code:
            raise stale_output_error(submitted.job)
        if private and is_applied:
            private.drop_result()
        return interrupt.exit_code or exit_code_of(progress.job)


def _has_piped_input() -> bool:
    if sys.platform != "win32":
        import fcntl
        import termios

        with suppress(OSError):
            return not os.isatty(0) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    return False


def _leave_running(job: str, exit_code: int) -> None:
    notice(f"job {job} stays in the pool; `harvester wait {job}` brings back its files")
    sys.exit(exit_code)


def _relay(
    progress: messages.Progress, events: EventPrinter, printer: JobLog, interrupt: attached.CancelOnInterrupt
) -> None:
    try:
        events.tell(progress, in_between=lambda: printer.catch_up(progress))
    except BrokenPipeError:
        printer.mute()
        interrupt.cancel(entry.PIPE_CLOSED)  # As `job | head` would end it here.


def _bring_back(channel: RpcClient, progress: messages.Progress, root: Path, folder: MemberFolder) -> bool:
    try:
        return bring_back(channel, progress, root, folder)
    except OSError as error:
        entry.complain(error)
        advice = f"try `harvester fetch {progress.job.id} --to DIR`"
        raise HarvesterError(f"the job's files did not come back, and are kept; {advice}") from error


def main() -> None:
    code = entry.run(remote_run, "remote-run", failure_code=entry.OWN_FAILURE, usage_code=entry.OWN_FAILURE)
    os._exit(code)  # Nothing is buffered or left open, and taking the interpreter down in order is slow.
