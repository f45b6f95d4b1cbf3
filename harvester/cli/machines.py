"""Defines the commands about a pool's machines. Each takes a machine's name, a label or a pattern."""

import click

from harvester.cli.options import Parsed, Suggest, json_option
from harvester.client import draining, machine_selection
from harvester.errors import HarvesterError
from harvester.formatting.text import some_of
from harvester.formatting.units import format_duration, format_size
from harvester.host.terminal import notice, print_json, print_table
from harvester.membership import selectors
from harvester.membership.connect import ask
from harvester.membership.member import MemberFolder
from harvester.model.views import MachineView
from harvester.protocol import messages

SELECTOR = Parsed("machines", selectors.check_selector, Suggest.MACHINES)
SELECTOR_METAVAR = "NAME|LABEL|PATTERN"
LABEL = Parsed("label", selectors.check_label)


def matched(folder: MemberFolder, selector: str) -> list[MachineView]:
    """Returns the machines that a command is about, having told its user which they are."""
    views = machine_selection.find(folder, [selector])
    if matches := machine_selection.describe(selector, views):
        notice(matches)
    return views


@click.command()
@click.argument("selector", type=SELECTOR, required=False, metavar=f"[{SELECTOR_METAVAR}]")
@json_option
def machines(selector: str | None, as_json: bool) -> None:
    """List the pool's machines."""
    views = ask(messages.ListMachines(), messages.Machines).machines
    if selector:
        views = selectors.select([selector], views)
    if as_json:
        print_json(views)
        return
    has_sites = len({view.site for view in views}) > 1
    rows = []
    for view in views:
        hardware = (view.cpus, view.gpus, format_size(view.memory_bytes), view.isolation)
        whence = (view.site, _age(view.age_s)) if has_sites else ()
        rows.append(
            (
                view.name,
                view.state,
                *whence,
                view.guests,
                *hardware,
                ",".join(view.shares) or "-",
                ",".join(view.labels) or "-",
                view.version or "-",
                machine_selection.last_contact(view),
                ",".join(view.failing_checks) or "-",
                "; ".join(filter(None, (view.reason, _dissent(view)))),
            )
        )
    offers = ("cpus", "gpus", "memory", "isolation", "shares")
    site_columns = ("site", "age") if has_sites else ()
    upkeep = ("labels", "version", "contact", "failing")
    print_table(("name", "state", *site_columns, "guests", *offers, *upkeep, "reason"), rows)


def _dissent(view: MachineView) -> str:
    return f"outvoted in {view.outvoted} of {view.votes} replicas" if view.outvoted else ""


@click.command()
@json_option
def sites(as_json: bool) -> None:
    """List the pool's coordinators, and the use of their cpus."""
    views = ask(messages.ListSites(), messages.Sites).sites
    if as_json:
        print_json(views)
        return
    rows = []
    for view in views:
        cpus = (view.cpus, view.busy_cpus, view.waiting_cpus, view.lent_cpus, view.borrowed_cpus)
        rows.append((view.name, view.state, _age(view.age_s), *cpus, view.address))
    print_table(("name", "state", "age", "cpus", "busy", "waiting", "lent", "borrowed", "address"), rows)


def _age(seconds: float | None) -> str:
    return "-" if seconds is None else format_duration(round(seconds))


@click.command()
@click.argument("selector", type=SELECTOR, metavar=SELECTOR_METAVAR)
@click.option("--undo", is_flag=True, help="End the drain. An owner's pause is not affected.")
def drain(selector: str, undo: bool) -> None:
    """Move machines' guests away, and send them no more."""
    folder = MemberFolder.for_commands()
    for note in draining.drain(folder, matched(folder, selector), undo=undo):
        notice(note)


@click.command()
@click.argument("selector", type=SELECTOR, metavar=SELECTOR_METAVAR)
@click.argument("word", type=LABEL, metavar="LABEL")
@click.option("--remove", is_flag=True, help="Take the label away instead.")
def label(selector: str, word: str, remove: bool) -> None:
    """Give machines a label, by which commands, settings and --require can name them."""
    folder = MemberFolder.for_commands(as_admin=True)
    views = matched(folder, selector)
    if remove and not any(word in view.labels for view in views):
        raise HarvesterError(f"{selector} has no label {word}; `harvester machines` lists the labels")
    for site, names in machine_selection.names_by_site(views).items():
        machine_selection.ask_site(folder, site, messages.Label(names, word, remove), messages.Done)
        notice(f"the label {word} is now {'off' if remove else 'on'} {some_of(names)}")
