"""Defines the commands about who belongs to a pool."""

from functools import partial

import click

from harvester.cli.options import DURATION, NAME, TEXT, Parsed, json_option
from harvester.client import machine_selection, people
from harvester.errors import HarvesterError
from harvester.formatting.moments import format_moment, parse_end
from harvester.formatting.text import clip, some_of
from harvester.host.terminal import notice, print_json, print_line, print_table
from harvester.membership import enrolment, other_sites, tokens
from harvester.membership.connect import ask
from harvester.membership.member import MemberFolder
from harvester.membership.tokens import Token
from harvester.model import Role
from harvester.model.views import InvitationView, MemberView
from harvester.protocol import messages

_NEXT_STEPS = {
    Role.AGENT: "`harvester agent` lends this machine",
    Role.USER: "`remote-run` runs jobs",
    Role.COORDINATOR: "`harvester coordinator` starts this site",
    Role.ADMIN: "the admin's commands work from here",
}
_END = Parsed("date", lambda text: None if text.strip().lower() == "never" else parse_end(text))
_USES_MAX = 100_000

_via_option = click.option(
    "--via", type=NAME, metavar="COORDINATOR", help="The site that the token leads to. Default: your own."
)
_expires_option = click.option(
    "--expires", type=DURATION, default="7d", show_default=True, help="How long the token is good for."
)


@click.command()
@click.option("--role", type=click.Choice([role.value for role in _NEXT_STEPS]), required=True)
@click.option("--name", type=NAME, help="The new member's name. Default: its host name or login name.")
@click.option(
    "--uses",
    type=click.IntRange(1, _USES_MAX),
    metavar="N",
    help="How many may join with it. Default: any number of agents, or one other member.",
)
@click.option("--until", type=_END, help="When the users' memberships end: a date, or a duration from now.")
@_via_option
@_expires_option
def invite(
    role: str, name: str | None, uses: int | None, until: float | None, via: str | None, expires: float
) -> None:
    """Print a token for `harvester join`: for a lab's machines, a person, a class, a site or an admin."""
    folder = _admins_folder()
    admin = folder.membership()
    register = partial(enrolment.invite, admin, Role(role), name, expires, uses=uses, members_until=until)
    print_line(str(other_sites.at(folder, via or admin.name, register)))


@click.command()
@click.option("--close", type=NAME, metavar="ID", help="Close this one to newcomers.")
@_via_option
@json_option
def invitations(close: str | None, via: str | None, as_json: bool) -> None:
    """List a site's invitations, or close one."""
    folder = _admins_folder()
    if close:
        people.close_invitation(folder, close, via)
        notice("the invitation is closed; those who have joined with it stay")
        return
    views = people.invitations(folder, via)
    if as_json:
        print_json(views)
        return
    headings = ("id", "role", "state", "uses", "expires", "members until", "made by", "used by")
    print_table(headings, map(_invitation_row, views))


def _invitation_row(view: InvitationView) -> tuple[str, ...]:
    uses = f"{len(view.used_by)} of {view.uses or 'any'}"
    dates = format_moment(view.expires_at), _end_shown(view.members_until)
    return view.id, view.role, view.state, uses, *dates, view.made_by, some_of(view.used_by) or "-"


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
    has_ends = any(view.ends_at for view in views)
    rows = (_member_row(view, with_end=has_ends) for view in views)
    print_table(("name", "role", "state", "key", *(("until",) if has_ends else ())), rows)


def _member_row(view: MemberView, *, with_end: bool) -> tuple[str, ...]:
    row = view.name, view.role, view.state, view.key[: enrolment.KEY_DIGITS]
    return (*row, _end_shown(view.ends_at)) if with_end else row


@click.command()
@click.argument("name", metavar="NAME|LABEL|PATTERN|TOKEN")
@click.option("--yes", is_flag=True, help="Revoke the machines that a label or a pattern matches.")
def revoke(name: str, yes: bool) -> None:
    """Shut a member or some machines out, or close a token to newcomers."""
    folder = _admins_folder()
    if name.startswith(tokens.PREFIX):
        enrolment.revoke_token(folder, Token.parse(name))
        notice("the token is revoked; those who have joined with it stay")
        return
    if machines := other_sites.at_any(folder, partial(machine_selection.agents_to_revoke, name)):
        notice(machine_selection.describe(name, machines))
        if not yes:
            raise HarvesterError("each would need a new token to come back; add --yes to revoke them all")
    for member in [machine.name for machine in machines] or [name]:
        warning = other_sites.at_any(folder, partial(enrolment.revoke, folder.membership(), member))
        notice("; ".join(filter(None, (f"{member} is revoked", warning))))


@click.command()
@click.argument("name", type=NAME, metavar="USER")
@click.option("--reason", type=TEXT, default="", help="What the user is told.")
@click.option("--undo", is_flag=True, help="Lift the suspension, and release the jobs that it held.")
def suspend(name: str, reason: str, undo: bool) -> None:
    """Save and hold a user's jobs, and refuse new ones."""
    folder = _admins_folder()
    user = people.find(folder, name)
    request = (
        messages.LiftSuspension(user.key)
        if undo
        else messages.Suspend(user.key, clip(reason, messages.REASON_LENGTH_MAX))
    )
    notice(people.ask_at(folder, user.site, request, messages.Done).note)


@click.command()
@click.argument("name", type=NAME, metavar="USER|INVITATION")
@click.argument("until", type=_END, metavar="DATE|DURATION|never")
@_via_option
def extend(name: str, until: float | None, via: str | None) -> None:
    """Change when a user's membership ends, or those of all who join with an invitation."""
    notice(people.extend(_admins_folder(), name, until, via))


@click.command()
@click.option("--add", type=NAME, help="Print a token with which a device of this name joins as you.")
@click.option("--revoke", "revoked", type=NAME, help="Shut this device out. Your jobs are not affected.")
@click.option("--user", type=NAME, help="For an admin: list or revoke this user's devices.")
@_expires_option
@json_option
def devices(add: str | None, revoked: str | None, user: str | None, expires: float, as_json: bool) -> None:
    """List, add or revoke the devices from which you use the pool."""
    if add and (revoked or user):
        raise click.UsageError(
            "--add takes neither --revoke nor --user; an admin has `harvester replace-key`"
        )
    folder = MemberFolder.for_commands(as_admin=bool(user))
    if add:
        print_line(str(people.add_device(folder.membership(), add, expires)))
        return
    named = people.find(folder, user) if user else None
    key, site = (named.key, named.site) if named else (None, None)
    if revoked:
        people.ask_at(folder, site, messages.RevokeDevice(revoked, key), messages.Done)
        notice(f"the device {revoked} is revoked")
        return
    views = people.ask_at(folder, site, messages.ListDevices(key), messages.Devices).devices
    if as_json:
        print_json(views)
        return
    rows = ((view.name, view.state, view.key[: enrolment.KEY_DIGITS] or "-") for view in views)
    print_table(("name", "state", "key"), rows)


@click.command("replace-key")
@click.argument("name", type=NAME, metavar="USER")
@_expires_option
def replace_key(name: str, expires: float) -> None:
    """Shut out all of a user's devices, and print a token with which they return to their jobs."""
    print_line(str(people.replace_key(_admins_folder(), name, expires)))
    notice(f"{name}'s old keys no longer work, and their jobs go on; they return with `harvester join TOKEN`")


def _admins_folder() -> MemberFolder:
    folder = MemberFolder.for_commands(as_admin=True)
    enrolment.require_admin(folder.membership())
    return folder


def _end_shown(end: float | None) -> str:
    return "-" if end is None else format_moment(end)
