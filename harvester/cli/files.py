"""Defines the commands that look at a job's files, also while it runs."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import click

from harvester.cli.jobs import connect_for
from harvester.cli.options import job_argument, json_option, task_options
from harvester.client.job_files import FileInfo, FileKind, JobFiles, Source, open_job_files
from harvester.client.tail import FileFollower, follow_file
from harvester.formatting.moments import format_local_time
from harvester.formatting.units import format_size
from harvester.host.terminal import STDOUT, notice, print_json, print_table, write
from harvester.protocol.stream import StreamBroken

_Result = TypeVar("_Result")


@click.command()
@job_argument
@click.argument("path", default="")
@task_options
@json_option
def ls(job: str, path: str, task: int | None, rank: int | None, as_json: bool) -> None:
    """List a job's files as they are now. PATH starts at the job's folder."""

    def look(files: JobFiles) -> list[FileInfo]:
        info = files.info(path)
        return list(files.list(path)) if info.kind is FileKind.FOLDER else [info]

    listing = _with_files(job, task, rank, look)
    if as_json:
        print_json([_as_json(each) for each in listing])
    else:
        print_table(("size", "modified", "name"), map(_row, listing))


@click.command()
@job_argument
@click.argument("file")
@click.option(
    "-f", "--follow", "following", is_flag=True, help="Keep printing until the job ends, across moves."
)
@click.option(
    "-n",
    "--lines",
    type=click.IntRange(0),
    default=10,
    metavar="N",
    help="Start with the last N lines. Default: 10.",
)
@task_options
def tail(job: str, file: str, following: bool, lines: int, task: int | None, rank: int | None) -> None:
    """Print the end of one of a job's files as it is now."""
    follower = FileFollower(file, lines, partial(write, STDOUT), notice)
    if following:
        with connect_for(job, persistent=True) as channel:
            follow_file(channel, job, follower, task=task, rank=rank or 0)
    else:
        _with_files(job, task, rank, lambda files: follower.catch_up(files, files.description))


def _with_files(job: str, task: int | None, rank: int | None, look: Callable[[JobFiles], _Result]) -> _Result:
    """Looks at a job's files, and looks once more if the job has moved or ended meanwhile."""
    with connect_for(job) as channel:

        def look_once() -> _Result:
            with open_job_files(channel, job, task=task, rank=rank or 0) as files:
                if files.source is not Source.MACHINE:
                    notice(files.description)
                return look(files)

        try:
            return look_once()
        except StreamBroken:
            return look_once()


def _as_json(info: FileInfo) -> dict[str, object]:
    return {
        "name": info.name,
        "kind": info.kind,
        "size": info.size,
        "modified_at": info.modified_at,
        "mode": info.mode,
        "target": info.target,
    }


def _row(info: FileInfo) -> tuple[str, str, str]:
    size = format_size(info.size) if info.kind is FileKind.FILE else "-"
    suffix = {FileKind.FOLDER: "/", FileKind.LINK: f" -> {info.target}"}.get(info.kind, "")
    return size, format_local_time(info.modified_at), info.name + suffix
