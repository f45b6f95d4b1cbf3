"""Defines the commands that say what has become of jobs: `jobs`, `show` and `why`."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import click

from harvester.cli.options import DURATION, NAME, TEXT, job_argument, json_option
from harvester.client.job_list import list_jobs
from harvester.formatting.moments import format_local_time
from harvester.formatting.text import clip, some_of
from harvester.formatting.units import count, format_duration, format_size
from harvester.host.terminal import notice, print_json, print_line, print_table
from harvester.membership.connect import ask, connect_home
from harvester.model import LONG_TEXT_MAX, State
from harvester.model.views import AttemptView, CopyView, EventView, JobView, MigrationView
from harvester.protocol import messages

_JOBS_IN_A_TABLE = 50
_MACHINES_ONE_BY_ONE = 10
_COMMAND_LENGTH_MAX = 1000


@click.command()
@click.option(
    "--state",
    "states",
    type=click.Choice(State, case_sensitive=False),
    multiple=True,
    help="Only jobs in this state. Repeat it for several.",
)
@click.option("--user", type=NAME, help="Only this user's jobs.")
@click.option("--since", "within_s", type=DURATION, help="Only jobs submitted within this time, such as 2h.")
@click.option(
    "--search", type=TEXT, default="", help="Only jobs with these words in their id, name or command."
)
@click.option(
    "--limit",
    type=click.IntRange(min=0),
    metavar="N",
    help=f"Only the newest N, or all with 0. Default: {_JOBS_IN_A_TABLE}, and all with --json.",
)
@json_option
def jobs(
    states: tuple[State, ...],
    user: str | None,
    within_s: float | None,
    search: str,
    limit: int | None,
    as_json: bool,
) -> None:
    """List your jobs, or everyone's if you are the admin."""
    if len(search) > LONG_TEXT_MAX:
        raise click.BadParameter(f"use at most {LONG_TEXT_MAX} characters", param_hint="--search")
    if limit is None and not as_json:  # A program that reads the JSON would not see a notice.
        limit = _JOBS_IN_A_TABLE
    request = messages.ListJobs(states, user, within_s, search)
    with connect_home() as channel:
        found = list_jobs(channel, request, limit or None)
    views = found.jobs[::-1]
    if as_json:
        print_json(views)
    else:
        headers = "id", "user", "state", "machine", "submitted", "ran", "name"
        print_table(headers, map(_job_row, views))
    if found.more_before is not None:
        notice(_describe_left_out(found))
    elif not (views or as_json) and request != messages.ListJobs():
        notice("no job that you may see matches")


@click.command()
@job_argument
@json_option
def show(job: str, as_json: bool) -> None:
    """Show a job, what it has used, where it has run, and how it has moved."""
    progress = ask(messages.Watch(job, in_full=True), messages.Progress)
    view = progress.job
    if as_json:
        print_json(view)
        return
    _print_summary(view)
    headers = "copy", "state", "machine", "healthy", "restarts", "last failure"
    _print_section(headers, [_copy_row(copy) for copy in view.copies])
    if progress.kind != "plain":
        print_line("tasks: " + ", ".join(f"{number:,} {state}" for state, number in view.tasks.items()))
        counts = Counter((each.machine, each.ended_by or "-") for each in view.attempts)
        rows = [(*both, number) for both, number in sorted(counts.items())]
        _print_section(("machine", "ended by", "attempts"), rows)
    else:
        _print_section(
            ("attempt", "machine", "started", "ran", "cpu", "peak", "saves", "ended by"),
            [(number, *_attempt_row(each)) for number, each in enumerate(view.attempts, 1)],
        )
    _print_section(("from", "to", "way", "rounds", "sent", "downtime"), list(map(_move_row, view.moves)))
    print_line("")
    _print_events(view.events or ())


@click.command()
@job_argument
@json_option
def why(job: str, as_json: bool) -> None:
    """Say why a job is where it is, and what has happened to it."""
    view = ask(messages.AskWhy(job), messages.Why).why
    if as_json:
        print_json(view)
        return
    print_line(view.answer)
    if view.place:
        start = (
            "its start cannot be foreseen"
            if view.starts_in_s is None
            else f"it may start in {format_duration(round(view.starts_in_s))}"
        )
        print_line(f"it is number {view.place} in line, and {start}")
    _print_refusals(view.machines)
    _print_events(view.events)


def _describe_left_out(found: messages.Jobs) -> str:
    left_out = Counter(found.counts) - Counter(job.state for job in found.jobs)
    unfinished = sum(number for state, number in left_out.items() if not state.is_final)
    among_them = f" ({unfinished:,} unfinished)" if unfinished else ""
    return f"{count(left_out.total(), 'older job')}{among_them} not shown; `--limit 0` lists all"


def _print_summary(job: JobView) -> None:
    number = f", number {job.number}" if job.number else ""
    print_line(f"job {job.id}{number}: {job.name}")
    state = job.state if job.copies else _state(job)  # A service's reason counts its healthy copies.
    print_line(": ".join(filter(None, (state, job.reason))))
    print_line(f"command: {clip(shlex.join(job.command), _COMMAND_LENGTH_MAX)}")
    if job.folder:
        print_line(f"folder: {job.folder}")
    if job.image:
        print_line(f"in the image {job.image}")
    print_line(f"submitted by {job.user} at {format_local_time(job.submitted_at)}")
    if job.started_at is not None:
        waited = format_duration(job.started_at - job.submitted_at)
        print_line(f"started at {format_local_time(job.started_at)}, after waiting {waited}")
    if job.ended_at is not None:
        print_line(f"ended at {format_local_time(job.ended_at)}")
    if job.run_s is not None:
        in_all = " over all tasks" if sum(job.tasks.values()) > 1 else ""
        print_line(f"ran for {_duration(job.run_s)}{in_all}, and used {_duration(job.cpu_s)} of cpu time")
    if job.peak_memory_bytes is not None:
        asked = f" of the {format_size(job.memory_bytes)} that it asked for" if job.memory_bytes else ""
        print_line(f"peak memory: {format_size(job.peak_memory_bytes)}{asked}")
    if job.checkpoint_method:
        print_line(f"last saved by the {job.checkpoint_method} method")
    if job.hint:
        print_line(f"hint: {job.hint}")


def _print_section(headers: tuple[str, ...], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        print_line("")
        print_table(headers, rows)


def _print_refusals(refusals: dict[str, str]) -> None:
    """In a large pool, machines that give the same reason share a line."""
    if len(refusals) <= _MACHINES_ONE_BY_ONE:
        for machine, refusal in refusals.items():
            print_line(f"  {machine}: {refusal}")
        return
    by_refusal = defaultdict[str, list[str]](list)
    for machine, refusal in refusals.items():
        by_refusal[refusal].append(machine)
    for refusal, machines in by_refusal.items():
        print_line(f"  {some_of(machines)}: {refusal}")


def _print_events(events: Iterable[EventView]) -> None:
    print_line("history:")
    for event in events:
        print_line(f"  {format_local_time(event.at):19}  {event.text}")


def _job_row(job: JobView) -> tuple[str, ...]:
    submitted = format_local_time(job.submitted_at, "%Y-%m-%d %H:%M")
    return job.id, job.user, _state(job), _machine(job), submitted, _duration(job.run_s), clip(job.name, 60)


def _attempt_row(attempt: AttemptView) -> tuple[object, ...]:
    return (
        attempt.machine,
        format_local_time(attempt.started_at, "%m-%d %H:%M:%S"),
        _duration(attempt.run_s),
        _duration(attempt.cpu_s),
        "-" if attempt.peak_memory_bytes is None else format_size(attempt.peak_memory_bytes),
        attempt.checkpoints,
        attempt.ended_by or "-",
    )


def _move_row(move: MigrationView) -> tuple[object, ...]:
    downtime = "-" if move.downtime_s is None else f"{move.downtime_s:.2f}s"
    return move.source, move.destination, move.way, move.rounds, format_size(move.bytes), downtime


def _copy_row(copy: CopyView) -> tuple[object, ...]:
    healthy = "yes" if copy.healthy else "no"
    return copy.copy, copy.state, copy.machine or "-", healthy, copy.restarts, copy.last_failure or "-"


def _state(job: JobView) -> str:
    if job.copies and job.state.is_final:
        return job.state
    if job.copies:
        return f"{job.state} ({sum(each.healthy for each in job.copies)} of {len(job.copies)} healthy)"
    if (total := sum(job.tasks.values())) > 1 and job.state is not State.DONE:
        return f"{job.state} ({job.tasks.get(State.DONE, 0):,} of {total:,} done)"
    return f"{job.state} (exit {job.exit_code})" if job.exit_code else job.state


def _machine(job: JobView) -> str:
    if sum(job.tasks.values()) > 1 and len({each.machine for each in job.attempts}) > 1:
        return "several"
    last = job.attempts[-1] if job.attempts else None
    return last.machine if last and (last.ended_by is None or job.state.is_final) else "-"


def _duration(seconds: float | None) -> str:
    return "-" if seconds is None else format_duration(seconds)
