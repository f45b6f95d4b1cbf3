"""The messages about membership. `harvester.membership.certificates` describes the signed statements."""

from typing import Annotated

from msgspec import Meta

from harvester.model import Key, ShortText
from harvester.model.views import DeviceView, InvitationView, MemberView, SiteView
from harvester.protocol.messages.base import Reply, Request

Signed = Annotated[bytes, Meta(max_length=2048)]
HexKey = Annotated[str, Meta(max_length=64)]
EndDate = Annotated[float, Meta(ge=0, le=2e11)]
REASON_LENGTH_MAX = 200


class Invite(Request, frozen=True):
    """Registers an invitation that the admin has signed. The reply is `Invited`."""

    invitation: Signed
    members_until: EndDate | None = None


class Invited(Reply, frozen=True):
    address: str
    """New members should call these addresses, which are separated by commas."""


class Join(Request, frozen=True):
    """Enrols a new member, over a connection that uses the invitation's key. The reply is `Joined`."""

    claim: Signed
    former_key: Key | None = None
    """This is the key that the machine gives up for the new one, if it has one."""


class Joined(Reply, frozen=True):
    name: str
    invitation: Signed
    device: str = ""
    """If the token was for a user's further device, this is the device's name, and there is no invitation."""


class ListInvitations(Request, frozen=True):
    """Asks for the invitations that lead to this site. The reply is `Invitations`."""


class Invitations(Reply, frozen=True):
    invitations: list[InvitationView]


class Extend(Request, frozen=True):
    """Changes the end date of a user, or of an invitation and all of its users. The reply is `Done`."""

    key: HexKey
    until: EndDate | None


class Suspend(Request, frozen=True):
    """Holds a user's jobs, and refuses new ones. The reply is `Done`."""

    user: HexKey
    reason: Annotated[str, Meta(max_length=REASON_LENGTH_MAX)] = ""


class LiftSuspension(Request, frozen=True):
    """Undoes `Suspend`. The reply is `Done`."""

    user: HexKey


class AddDevice(Request, frozen=True):
    """Registers a token with which another device joins as the caller. The reply is `Invited`."""

    name: ShortText
    token_key: Key
    lasts_s: Annotated[float, Meta(ge=0, le=1e9)]


class ReplaceKey(Request, frozen=True):
    """Revokes all of a user's devices, and registers a token for a new one. The reply is `Invited`."""

    user: HexKey
    device: AddDevice


class RevokeDevice(Request, frozen=True):
    """Shuts out one device of a user's, by default the caller's. The reply is `Done`."""

    name: ShortText
    user: HexKey | None = None


class ListDevices(Request, frozen=True):
    """Asks for a user's devices, by default the caller's. The reply is `Devices`."""

    user: HexKey | None = None


class Devices(Reply, frozen=True):
    devices: list[DeviceView]


class Revoke(Request, frozen=True):
    """Shuts out a member, or closes an invitation. The reply is `Done`."""

    revocation: Signed


class ListMembers(Request, frozen=True):
    """Asks for all of the pool's members. The reply is `Members`."""


class Members(Reply, frozen=True):
    members: list[MemberView]


class ListSites(Request, frozen=True):
    """Asks for all of the pool's sites. The reply is `Sites`."""


class Sites(Reply, frozen=True):
    sites: list[SiteView]
