"""Makes the requests about users, their devices and invitations, each at the site that keeps them."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from harvester.client.machine_selection import ask_site
from harvester.errors import HarvesterError
from harvester.membership import certificates, enrolment, other_sites
from harvester.membership.connect import connect
from harvester.membership.member import MemberFolder, Membership
from harvester.membership.tokens import Token
from harvester.model import Role
from harvester.model.views import InvitationView, MemberView
from harvester.protocol import messages
from harvester.protocol.messages import Reply, Request
from harvester.protocol.transport import Endpoint

_REPLACEMENT = "replacement"
"""The device that joins after a lost key has this name."""

_Reply = TypeVar("_Reply", bound=Reply)


def ask_at(folder: MemberFolder, site: str | None, request: Request, expected: type[_Reply]) -> _Reply:
    """Asks the coordinator that has this name, or else the member's own."""
    return ask_site(folder, site or folder.membership().name, request, expected)


def find(folder: MemberFolder, name: str) -> MemberView:
    return enrolment.member_named(_members(folder), name)


def invitations(folder: MemberFolder, site: str | None) -> list[InvitationView]:
    return ask_at(folder, site, messages.ListInvitations(), messages.Invitations).invitations


def close_invitation(folder: MemberFolder, invitation_id: str, site: str | None) -> None:
    if not (invitation := _invitation_with(folder, invitation_id, site)):
        raise HarvesterError(f"there is no invitation {invitation_id!r}; `harvester invitations` lists them")
    revocation = certificates.Revocation(bytes.fromhex(invitation.key))
    signed = enrolment.sign_as_admin(folder.membership(), revocation)
    ask_at(folder, site, messages.Revoke(signed), messages.Done)


def extend(folder: MemberFolder, name: str, until: float | None, site: str | None) -> str:
    """Changes the end date of the invitation that has this id, or else of the user who has this name."""
    if invitation := _invitation_with(folder, name, site):
        return ask_at(folder, site, messages.Extend(invitation.key, until), messages.Done).note
    user = find(folder, name)
    return ask_at(folder, user.site, messages.Extend(user.key, until), messages.Done).note


def add_device(member: Membership, name: str, lasts_s: float) -> Token:
    return _device_token(member, lambda key: messages.AddDevice(name, key, lasts_s), member.endpoint)


def replace_key(folder: MemberFolder, name: str, lasts_s: float) -> Token:
    admin = folder.membership()
    user = find(folder, name)

    def request(token_key: bytes) -> Request:
        return messages.ReplaceKey(user.key, messages.AddDevice(_REPLACEMENT, token_key, lasts_s))

    return other_sites.at(folder, user.site or admin.name, partial(_device_token, admin, request))


def _device_token(member: Membership, request: Callable[[bytes], Request], at: Endpoint) -> Token:
    seed = certificates.new_seed()
    with connect(at) as channel:
        invited = channel.call(request(certificates.signing_key(seed)), messages.Invited)
    return enrolment.token_for(member, at, seed, Role.USER, invited)


def _members(folder: MemberFolder) -> list[MemberView]:
    return ask_at(folder, None, messages.ListMembers(), messages.Members).members


def _invitation_with(folder: MemberFolder, invitation_id: str, site: str | None) -> InvitationView | None:
    return next((each for each in invitations(folder, site) if invitation_id in (each.id, each.key)), None)
