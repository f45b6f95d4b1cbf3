"""The messages about membership. `harvester.membership.certificates` describes the signed statements."""

from typing import Annotated

from msgspec import Meta

from harvester.model import Key
from harvester.model.views import MemberView, SiteView
from harvester.protocol.messages.base import Reply, Request

Signed = Annotated[bytes, Meta(max_length=2048)]


class Hello(Request, frozen=True):
    """Opens each connection, and asks a silent leader whether it is there. The reply is `Greeting`."""


class Greeting(Reply, frozen=True):
    addresses: str
    """This is the coordinator's `advertise` setting, or empty if it has none."""
    epoch: int
    """Each takeover raises this. It is 0 at a site that can have no standby."""


class Invite(Request, frozen=True):
    """Registers an invitation that the admin has signed. The reply is `Invited`."""

    invitation: Signed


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
