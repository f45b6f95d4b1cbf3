"""Defines the options of `remote-run`, and turns them into a job's request."""

from typing import IO, Any

import click

from harvester import __version__
from harvester.cli import job_options
from harvester.cli.options import ARGUMENT, TEXT
from harvester.cli.run_job import run_job
from harvester.model import check_command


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
    if each or grid:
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
    return run_job(command, request, detach=detach, stdin=stdin, pages=pages, has_read_stdin=each is not None)
