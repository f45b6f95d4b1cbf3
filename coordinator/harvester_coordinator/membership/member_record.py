"""A member's record, and its form as a fact of the gossip.

Any coordinator can check it with the pool's key.
"""

import msgspec
from msgspec import Struct

from harvester.errors import HarvesterError
from harvester.formatting.text import check_name
from harvester.membership import certificates
from harvester.model import Role, ShortText
from harvester_coordinator.gossip.packets import NO_AUTHOR, Fact

_RENAMES_MAX = 1 << 40


class Member(Struct):
    key: str
    name: ShortText
    role: Role
    certificate: certificates.Certificate
    revocation: bytes | None = None
    renames: int = 0
    site: ShortText = ""
    """The member joined at this coordinator."""
    place: str = ""
    """If this agent is a reinstall, it acts as the agent that has this key, and is not listed itself."""
    reinstalls: int = 0
    """Of all the agents that have taken one place, only that with the highest number may use it."""


def fact_of(member: Member) -> Fact:
    """Returns the member's record as a fact. A revocation outranks every other version."""
    version = member.renames + (_RENAMES_MAX if member.revocation else 0)
    return Fact(NO_AUTHOR, member.key, version, msgspec.msgpack.encode(member))


def member_in(fact: Fact, pool_key: bytes) -> Member | None:
    """Returns the member that a fact describes, or None unless the signatures bear it out."""
    try:
        member = msgspec.msgpack.decode(fact.body, type=Member)
        invitation, claim = certificates.check(member.certificate, pool_key)
        revoked = (
            member.revocation
            and certificates.verify_from_admin(member.revocation, pool_key, certificates.Revocation).key
        )
        check_name(member.name)
    except (HarvesterError, ValueError, RecursionError):
        return None
    is_sound = (
        (member.key, member.role) == (claim.key.hex(), certificates.role_of(invitation, claim))
        and (not member.place or member.role is Role.AGENT)
        and revoked in (None, claim.key)
        and not (revoked and certificates.is_the_founders(invitation, claim))
        and 0 <= member.renames < _RENAMES_MAX
        and fact_of(member) == fact
    )
    return member if is_sound else None
