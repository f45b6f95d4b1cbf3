"""Makes the keys of a desktop that is its own coordinator, before either daemon has ever run."""

import socket

from msgspec.structs import replace

from harvester.errors import HarvesterError
from harvester.membership import certificates, enrolment
from harvester.membership.member import MemberFolder
from harvester.membership.tokens import Token
from harvester.protocol import name_resolution
from harvester.protocol.address import DEFAULT_PORT, EVERY_INTERFACE, Address


def are_paired(site: MemberFolder, agent: MemberFolder) -> bool:
    return (
        site.has_joined
        and agent.has_joined
        and agent.membership().coordinator_key == site.membership().public_key
    )


def check(site: MemberFolder, agent: MemberFolder, token: Token | None) -> None:
    if agent.has_joined and not are_paired(site, agent):
        raise HarvesterError(
            f"this machine's agent serves {agent.membership().address}; `harvester uninstall` it first"
        )
    if agent.has_joined or not site.has_joined or (member := site.membership()).pool_seed:
        return
    invited = certificates.verify_from_admin(member.invitation, member.pool_key, certificates.Invitation)
    if token is None or invited.key != certificates.signing_key(token.seed):
        raise HarvesterError("an agent for this coordinator takes the token that the coordinator joined with")


def pair(
    site: MemberFolder, agent: MemberFolder, token: Token | None, name: str | None, listen: Address
) -> None:
    """Makes the agent's key, and leaves its certificate for the coordinator to enrol when it next starts."""
    if not site.has_joined:
        site.save(enrolment.found("admin", listen))
    member = site.membership()
    name = name or socket.gethostname()
    own = enrolment.agent_beside(member, token, f"{name}-desk" if name == member.name else name)
    site.save(replace(member, agent_beside=certificates.Certificate(own.invitation, own.claim)))
    agent.save(own)


def point_at(agent: MemberFolder, listen: Address) -> None:
    agent.save(replace(agent.membership(), address=str(listen.from_here)))


def fixed(listen: Address | None, site: MemberFolder) -> Address:
    """Returns an address with a definite port.

    The agent must be told it now, so the coordinator cannot pick it.
    """
    has_run = site.has_joined and site.membership().has_own_coordinator
    last = site.membership().endpoint.address if has_run else None
    if listen is None:
        return last or Address(EVERY_INTERFACE[0], DEFAULT_PORT)
    if port := listen.port or (last and last.port):
        return Address(listen.host, port)
    host = name_resolution.resolve(listen.host)[0]
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as probe:
        return Address(listen.host, probe.getsockname()[1])
