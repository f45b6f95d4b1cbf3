"""Defines the commands that read what outlasts jobs: `audit`, `history` and `report`."""

import math
import shlex
from typing import get_args

import click

from harvester.cli.options import JOB, MACHINE, NAME, Parsed, json_option
from harvester.client import records
from harvester.formatting.moments import format_local_time, format_moment
from harvester.formatting.paged_listings import aligned_lines, json_list
from harvester.formatting.text import clip, printable, some_of
from harvester.formatting.units import format_duration
from harvester.host import terminal
from harvester.host.terminal import notice, print_json, print_line, print_table
from harvester.membership.connect import ask, connect_home
from harvester.protocol import messages
from harvester.protocol.messages import AuditEntry, Breakdown, Moment, PastJob, UsageRow, UsageView

_JOBS_IN_A_TABLE = 50
_COMMAND_LENGTH_MAX = 200
_SINCE = Parsed("time", records.parse_since)
_UNTIL = Parsed("time", records.parse_until)


@click.command()
@click.option("--since", type=_SINCE, help="Only entries within this time, such as 2h, or from this date.")
@click.option("--user", type=NAME, help="Only what this member did, or what was done to them or their jobs.")
@click.option("--job", type=JOB, help="Only this job.")
@click.option("--machine", type=MACHINE, help="Only this machine.")
@json_option
def audit(
    since: Moment | None, user: str | None, job: str | None, machine: str | None, as_json: bool
) -> None:
    """List who did what, and what ran where. A user sees only their own jobs."""
    with connect_home() as channel:
        pages = records.audit_pages(channel, messages.ListAudit(since or Moment(), user, job, machine))
        headers = "AT", "ACTOR", "ACTION", "SUBJECT", "DETAIL"
        rows = (map(_audit_row, page) for page in pages)
        for text in json_list(pages) if as_json else aligned_lines(headers, rows):
            terminal.write(terminal.STDOUT, text.encode())


@click.command()
@click.option(
    "--since", type=_SINCE, help="Only jobs that ended within this time, such as 7d, or from this date."
)
@click.option("--user", type=NAME, help="Only this user's jobs.")
@click.option(
    "--limit",
    type=click.IntRange(min=0),
    metavar="N",
    help=f"Only the newest N, or all with 0. Default: {_JOBS_IN_A_TABLE}, and all with --json.",
)
@json_option
def history(since: Moment | None, user: str | None, limit: int | None, as_json: bool) -> None:
    """List the jobs that have ended, even if their files are gone."""
    if limit is None and not as_json:  # A program that reads the JSON would not see a notice.
        limit = _JOBS_IN_A_TABLE
    with connect_home() as channel:
        jobs, has_more = records.past_jobs(channel, messages.ListPastJobs(since or Moment(), user), limit)
    if as_json:
        print_json(jobs[::-1])
    else:
        headers = "id", "user", "state", "exit", "submitted", "ended", "cpu", "machines", "command"
        print_table(headers, map(_job_row, reversed(jobs)))
    if has_more:
        notice("there are older jobs; --limit 0 lists them all")


@click.command()
@click.option("--since", type=_SINCE, help="The period's start: 30d, or a date. Default: the beginning.")
@click.option("--until", type=_UNTIL, help="Its end: 7d, or a date, which is included. Default: now.")
@click.option("--by", type=click.Choice(get_args(Breakdown)), help="Only this breakdown.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
def report(
    since: Moment | None, until: Moment | None, by: Breakdown | None, as_csv: bool, as_json: bool
) -> None:
    """Add up cpu-hours, work saved and lost, and energy. A user sees only their own."""
    if as_json and as_csv:
        raise click.UsageError("give --json or --csv, not both")
    view = ask(messages.AskUsageReport(since or Moment(), until, by), messages.UsageReport).report
    if as_json:
        print_json(view)
    elif as_csv:
        terminal.write(terminal.STDOUT, records.usage_as_csv(view).encode())
    else:
        _print_report(view)


def _print_report(view: UsageView) -> None:
    print_line(
        f"from {format_moment(view.since) if view.since else 'the beginning'} to {format_moment(view.until)}"
    )
    for by, rows in view.breakdowns.items():
        print_line("")
        headers = by, "cpu-hours", "used", "saved by moves", "lost to evictions", "kWh", "energy"
        print_table(headers, map(_usage_row, (*rows, view.total)))
    if view.total.energy_basis != "measured":
        print_line("")
        print_line(view.energy_assumption)


def _audit_row(entry: AuditEntry) -> list[str]:
    return [
        format_local_time(entry.at),
        *map(printable, (entry.actor, entry.action, entry.subject, entry.detail)),
    ]


def _job_row(job: PastJob) -> tuple[object, ...]:
    return (
        job.id,
        job.user,
        job.state,
        "-" if job.exit_code is None else job.exit_code,
        format_local_time(job.submitted_at),
        format_local_time(job.ended_at),
        "-" if job.cpu_s is None else format_duration(job.cpu_s),
        some_of(job.machines) or "-",
        clip(shlex.join(job.command), _COMMAND_LENGTH_MAX),
    )


def _usage_row(row: UsageRow) -> tuple[str, ...]:
    amounts = row.cpu_hours, row.used_cpu_hours, row.saved_cpu_hours, row.lost_cpu_hours, row.energy_kwh
    return row.name, *map(_amount, amounts), row.energy_basis


def _amount(amount: float) -> str:
    """A small amount gets more digits, so that a pool's first minutes do not show as nothing."""
    decimals = 1 - math.floor(math.log10(amount)) if 0 < amount < 0.1 else 2
    return f"{amount:.{decimals}f}"
