"""Defines `harvester tasks`, which prints each page of an array's tasks as it arrives."""

from collections.abc import Iterator

import click

from harvester.cli.options import job_argument, json_option
from harvester.client.task_table import TaskTable
from harvester.formatting.paged_listings import aligned_lines, json_list
from harvester.formatting.spreadsheets import csv_text
from harvester.formatting.text import printable
from harvester.formatting.units import format_duration, format_size
from harvester.host import terminal
from harvester.membership.connect import connect_home
from harvester.model.views import TaskView

_CSV_FIELDS = ("state", "exit_code", "run_s", "cpu_s", "peak_memory_bytes", "machine", "reason")
_TEXT_HEADERS = ("STATE", "EXIT", "TIME", "CPU", "MEMORY", "MACHINE", "REASON")


@click.command()
@job_argument
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
def tasks(job: str, as_json: bool, as_csv: bool) -> None:
    """List an array's tasks, with their parameters, exit codes, times and memory."""
    if as_json and as_csv:
        raise click.UsageError("give --json or --csv, not both")
    write = _as_json if as_json else _as_csv if as_csv else _as_text
    with connect_home() as channel:
        for text in write(TaskTable(channel, job)):
            terminal.write(terminal.STDOUT, text.encode())


def _as_json(table: TaskTable) -> Iterator[str]:
    return json_list(table.pages())


def _as_csv(table: TaskTable) -> Iterator[str]:
    # A program that reads columns by name would silently lose one of two that share a name.
    names = [f"{{{name}}}" if name in ("task", *_CSV_FIELDS) else name for name in table.parameters]
    yield csv_text([("task", *names, *_CSV_FIELDS)])
    for page in table.pages():
        yield csv_text(
            (task.task, *task.parameters.values(), *(getattr(task, field) for field in _CSV_FIELDS))
            for task in page
        )


def _as_text(table: TaskTable) -> Iterator[str]:
    headers = ["TASK", *map(printable, table.parameters), *_TEXT_HEADERS]
    return aligned_lines(headers, (map(_text_row, page) for page in table.pages()))


def _text_row(task: TaskView) -> list[str]:
    return [
        str(task.task),
        *map(printable, task.parameters.values()),
        task.state,
        "-" if task.exit_code is None else str(task.exit_code),
        "-" if task.run_s is None else format_duration(task.run_s),
        "-" if task.cpu_s is None else format_duration(task.cpu_s),
        "-" if task.peak_memory_bytes is None else format_size(task.peak_memory_bytes),
        printable(task.machine or "-"),
        printable(task.reason),
    ]
