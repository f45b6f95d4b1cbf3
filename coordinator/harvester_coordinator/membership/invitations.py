"""The record of an invitation, and the rules for when it admits nobody more."""

from msgspec import Struct

from harvester.errors import RequestError
from harvester.membership import certificates
from harvester.model import Role

ID_DIGITS = 8
"""An invitation's id is this many digits of its key."""


class OpenInvitation(Struct):
    """An invitation that was registered here. Those who have used it are the members who bear it."""

    key: str
    """The invitation's holder connects with this key."""
    signed: bytes
    revocation: bytes | None = None
    readmits: list[str] = []
    """These agents had been revoked before it was made, so their machines may come back with it."""
    members_until: float | None = None
    """The memberships that it gives end at this time."""


def check_terms(invitation: certificates.Invitation, signed: bytes, members_until: float | None) -> None:
    if invitation.uses is not None and invitation.uses < 1:
        raise RequestError("an invitation needs at least one use")
    if invitation.role in (Role.ADMIN, Role.COORDINATOR) and invitation.places != 1:
        raise RequestError(f"a token for the role {invitation.role} serves once; leave out --uses")
    if members_until is not None and invitation.role is not Role.USER:
        raise RequestError("only a user's membership can have an end date; leave out --until")
    if (
        invitation.role is Role.ADMIN
        and len(certificates.signers_of(signed)) >= certificates.APPOINTMENTS_MAX
    ):
        raise RequestError(
            f"a chain of admins who appointed each other is limited to {certificates.APPOINTMENTS_MAX}; "
            "have the admin who appointed you make this invitation"
        )


def describe_use(places: int) -> str:
    return "has been used" if places == 1 else f"has been used by all of the {places} members that it admits"
