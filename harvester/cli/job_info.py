"""Defines the commands that say what has become of jobs: `jobs`, `show` and `why`."""

import time
from collections import Counter

import click

from harvester.cli.options import job_argument, json_option
from harvester.client.job_list import list_jobs
from harvester.formatting.text import clip
from harvester.formatting.units import format_duration, format_size
from harvester.host.terminal import print_json, print_line, print_table
from harvester.membership.connect import ask, connect_home
from harvester.model import State
from harvester.model.views import JobView, MigrationView
from harvester.protocol import messages


@click.command()
@json_option
def jobs(as_json: bool) -> None:
    """List your jobs, or everyone's if you are the admin."""
    with connect_home() as channel:
        views = list_jobs(channel, messages.ListJobs()).jobs[::-1]
    if as_json:
        print_json(views)
        return
    rows = (
        (job.id, job.user, _state(job), _machine(job), _submitted(job), clip(job.name, 60)) for job in views
    )
    print_table(("id", "user", "state", "machine", "submitted", "name"), rows)


@click.command()
@job_argument
@json_option
def show(job: str, as_json: bool) -> None:
    """Show a job, where it has run, and how it has moved."""
    progress = ask(messages.Watch(job, in_full=True), messages.Progress)
    view = progress.job
    if as_json:
        print_json(view)
        return
    print_line(f"job {view.id}: {view.name}")
    print_line(f"submitted by {view.user} at {_submitted(view)}")
    print_line(": ".join(filter(None, (_state(view), view.reason))))
    if view.image:
        print_line(f"in the image {view.image}")
    if view.checkpoint_method:
        print_line(f"last saved by the {view.checkpoint_method} method")
    if progress.kind != "plain":
        print_line("tasks: " + ", ".join(f"{number:,} {state}" for state, number in view.tasks.items()))
        counts = Counter((each.machine, each.ended_by or "-") for each in view.attempts)
        print_table(
            ("machine", "ended by", "attempts"), ((*both, number) for both, number in sorted(counts.items()))
        )
    elif view.attempts:
        attempts = enumerate(view.attempts, 1)
        rows = ((number, each.machine, each.checkpoints, each.ended_by or "-") for number, each in attempts)
        print_table(("attempt", "machine", "checkpoints", "ended by"), rows)
    if view.moves:
        print_table(("from", "to", "way", "rounds", "sent", "downtime"), map(_move_row, view.moves))


@click.command()
@job_argument
@json_option
def why(job: str, as_json: bool) -> None:
    """Say why a job is where it is, and what has happened to it."""
    view = ask(messages.AskWhy(job), messages.Why).why
    if as_json:
        print_json(view)
        return
    print_line(": ".join(filter(None, (f"job {view.id} is {view.state}", view.reason))))
    if view.place:
        start = (
            "its start cannot be foreseen"
            if view.starts_in_s is None
            else f"it may start in {format_duration(round(view.starts_in_s))}"
        )
        print_line(f"it is number {view.place} in line, and {start}")
    for machine, refusal in view.machines.items():
        print_line(f"  {machine}: {refusal}")
    if view.history:
        print_line("so far:")
    for line in view.history:
        print_line(f"  {line}")


def _state(job: JobView) -> str:
    if (total := sum(job.tasks.values())) > 1 and job.state is not State.DONE:
        return f"{job.state} ({job.tasks.get(State.DONE, 0):,} of {total:,} done)"
    return f"{job.state} (exit {job.exit_code})" if job.exit_code else job.state


def _move_row(move: MigrationView) -> tuple[object, ...]:
    downtime = "-" if move.downtime_s is None else f"{move.downtime_s:.2f}s"
    return move.source, move.destination, move.way, move.rounds, format_size(move.bytes), downtime


def _machine(job: JobView) -> str:
    if sum(job.tasks.values()) > 1 and len({each.machine for each in job.attempts}) > 1:
        return "several"
    last = job.attempts[-1] if job.attempts else None
    return last.machine if last and (last.ended_by is None or job.state.is_final) else "-"


def _submitted(job: JobView) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(job.submitted_at))
