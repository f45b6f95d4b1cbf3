"""The commands about a pool's members and machines."""

import click

from harvester import messages
from harvester.cli.options import DURATION, NAME, json_option
from harvester.client import enrolment
from harvester.client.calling import ask
from harvester.member import MemberFolder
from harvester.model import Role
from harvester.terminal import notice, print_json, print_line, print_table
from harvester.tokens import Token
from harvester.units import format_size


@click.command()
@click.option("--role", type=click.Choice([Role.AGENT.value, Role.USER.value]), required=True)
@click.option("--name", type=NAME, help="The new member's name. Default: its host name or login name.")
@click.option(
    "--expires", type=DURATION, default="7d", show_default=True, help="How long the token is good for."
)
def invite(role: str, name: str | None, expires: float) -> None:
    """Print a token for `harvester join`. An agent's serves a whole lab; a user's serves once."""
    print_line(
        str(
            enrolment.invite(MemberFolder.for_commands(as_admin=True).membership(), Role(role), name, expires)
        )
    )


@click.command()
@click.argument("token", nargs=-1, required=True, metavar="TOKEN")
def join(token: tuple[str, ...]) -> None:
    """Join the pool that a token is from."""
    joined = enrolment.join(MemberFolder.locate(), Token.parse("".join(token)))
    next_step = (
        "`harvester agent` lends this machine" if joined.role is Role.AGENT else "`remote-run` runs jobs"
    )
    notice(f"joined the pool at {joined.address} as {joined.name}; {next_step}")


@click.command()
@json_option
def members(as_json: bool) -> None:
    """List the pool's members."""
    views = ask(messages.ListMembers(), messages.Members).members
    if as_json:
        print_json(views)
        return
    rows = ((view.name, view.role, "revoked" if view.revoked else "active", view.key[:16]) for view in views)
    print_table(("name", "role", "state", "key"), rows)


@click.command()
@click.argument("name", metavar="NAME|TOKEN")
def revoke(name: str) -> None:
    """Shut a member out, or close a token to newcomers."""
    notice(enrolment.revoke(MemberFolder.for_commands(as_admin=True).membership(), name))


@click.command()
@json_option
def machines(as_json: bool) -> None:
    """List the pool's machines."""
    views = ask(messages.ListMachines(), messages.Machines).machines
    if as_json:
        print_json(views)
        return
    rows = []
    for view in views:
        hardware = (view.cpus, view.gpus, format_size(view.memory_bytes))
        rows.append(
            (
                view.name,
                view.state,
                view.guests,
                *hardware,
                view.isolation,
                ",".join(view.shares) or "-",
                view.reason,
            )
        )
    print_table(("name", "state", "guests", "cpus", "gpus", "memory", "isolation", "shares", "reason"), rows)


@click.command()
@click.argument("name", type=NAME)
@click.option("--undo", is_flag=True, help="Let the machine take guests again.")
def drain(name: str, undo: bool) -> None:
    """Move a machine's guests away, and send it no more."""
    ask(messages.Drain(name, draining=not undo), messages.Done)
    notice(
        f"{name} takes guests again" if undo else f"{name} is draining; `harvester drain --undo` ends that"
    )
