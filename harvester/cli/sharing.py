"""Defines the commands about who gets how much of a site."""

import os

import click

from harvester.cli.machines import matched
from harvester.cli.options import DURATION, NAME, Parsed, json_option
from harvester.formatting.moments import format_moment, parse_moment
from harvester.formatting.text import some_of
from harvester.host.terminal import notice, print_json, print_line, print_table
from harvester.membership.connect import ask
from harvester.membership.member import MemberFolder
from harvester.membership.selectors import selectors_in
from harvester.protocol import messages


@click.command()
@json_option
def users(as_json: bool) -> None:
    """List each user's share, usage and cpu-hours at this site."""
    views = ask(messages.ListUsers(), messages.Users).users
    if as_json:
        print_json(views)
        return
    rows = []
    for view in views:
        parts = (f"{part:.0%}" for part in (view.share, view.usage, view.recent_usage))
        hours = (f"{each:.2f}" for each in (view.cpu_hours, view.lost_cpu_hours))
        rows.append((view.name, view.group or "-", *parts, view.running, view.waiting, *hours))
    print_table(
        ("user", "group", "share", "usage", "recent", "running", "waiting", "cpu-hours", "lost"), rows
    )


@click.command()
@click.argument("holder", type=NAME, required=False, metavar="USER|GROUP")
@click.option("--machines", type=Parsed("name,...", selectors_in), help="These names, labels or patterns.")
@click.option("--nodes", type=click.IntRange(1, 10_000), metavar="N", help="Or any that many, servers first.")
@click.option(
    "--start", type=Parsed("time", parse_moment), default="now", help="now, 2h, 18:00 or a date and time."
)
@click.option("--for", "--duration", "lasts_s", type=DURATION, help="How long it lasts.")
@click.option("--cancel", type=NAME, metavar="ID", help="End this reservation instead.")
def reserve(
    holder: str | None,
    machines: tuple[str, ...] | None,
    nodes: int | None,
    start: float,
    lasts_s: float | None,
    cancel: str | None,
) -> None:
    """Book machines for a user or a group, and print the reservation's id."""
    if cancel and not (holder or machines or nodes or lasts_s):
        ask(messages.Unreserve(cancel), messages.Done)
        return
    if cancel or not (holder and lasts_s and bool(machines) != bool(nodes)):
        raise click.UsageError(
            "give a USER or GROUP, --for, and either --machines or --nodes; or only --cancel"
        )
    folder = MemberFolder.for_commands()
    names = tuple(view.name for selector in machines or () for view in matched(folder, selector))
    wish = messages.Reserve(os.urandom(4).hex(), holder, start, start + lasts_s, names, nodes or 0)
    (made,) = ask(wish, messages.Reservations).reservations
    print_line(made.id)
    notice(
        f"{holder} has {some_of(made.machines)} from {format_moment(made.start)} to {format_moment(made.end)}"
    )


@click.command()
@json_option
def reservations(as_json: bool) -> None:
    """List the reservations that are not over."""
    views = ask(messages.ListReservations(), messages.Reservations).reservations
    if as_json:
        print_json(views)
        return
    rows = (
        (each.id, each.holder, format_moment(each.start), format_moment(each.end), some_of(each.machines))
        for each in views
    )
    print_table(("id", "for", "start", "end", "machines"), rows)


@click.command()
def reload() -> None:
    """Have the coordinator read its groups, users, queues and resources again."""
    notice(ask(messages.Reload(), messages.Done).note)
