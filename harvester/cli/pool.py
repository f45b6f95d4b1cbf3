"""Defines the commands about a pool's members."""

from functools import partial

import click

from harvester.cli.options import DURATION, NAME, json_option
from harvester.client import machine_selection
from harvester.errors import HarvesterError
from harvester.host.terminal import notice, print_json, print_line, print_table
from harvester.membership import enrolment, tokens
from harvester.membership import other_sites as reach
from harvester.membership.connect import ask
from harvester.membership.member import MemberFolder
from harvester.membership.tokens import Token
from harvester.model import Role
from harvester.protocol import messages

_NEXT_STEPS = {
    Role.AGENT: "`harvester agent` lends this machine",
    Role.USER: "`remote-run` runs jobs",
    Role.COORDINATOR: "`harvester coordinator` starts this site",
}


@click.command()
@click.option("--role", type=click.Choice([role.value for role in _NEXT_STEPS]), required=True)
@click.option("--name", type=NAME, help="The new member's name. Default: its host name or login name.")
@click.option("--via", type=NAME, metavar="COORDINATOR", help="Whom the member calls. Default: your own.")
@click.option(
    "--expires", type=DURATION, default="7d", show_default=True, help="How long the token is good for."
)
def invite(role: str, name: str | None, via: str | None, expires: float) -> None:
    """Print a token for `harvester join`. An agent's serves a whole lab; any other serves once."""
    folder = MemberFolder.for_commands(as_admin=True)
    admin = folder.membership()
    enrolment.require_admin(admin)
    token = reach.at(folder, via or admin.name, partial(enrolment.invite, admin, Role(role), name, expires))
    print_line(str(token))


@click.command()
@click.argument("token", nargs=-1, required=True, metavar="TOKEN")
def join(token: tuple[str, ...]) -> None:
    """Join the pool that a token is from."""
    joined = enrolment.join(MemberFolder.locate(), Token.parse("".join(token)))
    notice(f"joined the pool at {joined.address} as {joined.name}; {_NEXT_STEPS[joined.role]}")


@click.command()
@json_option
def members(as_json: bool) -> None:
    """List the pool's members."""
    views = ask(messages.ListMembers(), messages.Members).members
    if as_json:
        print_json(views)
        return
    rows = (
        (view.name, view.role, "revoked" if view.revoked else "active", view.key[: enrolment.KEY_DIGITS])
        for view in views
    )
    print_table(("name", "role", "state", "key"), rows)


@click.command()
@click.argument("name", metavar="NAME|LABEL|PATTERN|TOKEN")
@click.option("--yes", is_flag=True, help="Revoke the machines that a label or a pattern matches.")
def revoke(name: str, yes: bool) -> None:
    """Shut a member or some machines out, or close a token to newcomers."""
    folder = MemberFolder.for_commands(as_admin=True)
    if name.startswith(tokens.PREFIX):
        enrolment.revoke_token(folder, Token.parse(name))
        notice("the token is revoked; those who have joined with it stay")
        return
    enrolment.require_admin(folder.membership())
    if machines := reach.at_any(folder, partial(machine_selection.agents_to_revoke, name)):
        notice(machine_selection.describe(name, machines))
        if not yes:
            raise HarvesterError("each would need a new token to come back; add --yes to revoke them all")
    for member in [machine.name for machine in machines] or [name]:
        warning = reach.at_any(folder, partial(enrolment.revoke, folder.membership(), member))
        notice("; ".join(filter(None, (f"{member} is revoked", warning))))
