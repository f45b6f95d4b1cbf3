"""Invites, joins and revokes. All signing happens here, on the member's own machine."""

import getpass
import socket
import time

from msgspec.structs import replace

from harvester.errors import HarvesterError
from harvester.formatting.text import NAME_LENGTH_MAX, suggestion
from harvester.membership import certificates, other_sites
from harvester.membership.connect import connect
from harvester.membership.member import MemberFolder, Membership
from harvester.membership.tokens import Token
from harvester.model import Role
from harvester.protocol import messages
from harvester.protocol.address import Address, Addresses
from harvester.protocol.transport import Endpoint

KEY_DIGITS = 16
"""Listings show this many digits of a key."""


def invite(
    admin: Membership, role: Role, name: str | None, lasts_s: float, at: Endpoint | None = None
) -> Token:
    """Registers a new invitation, and returns its token.

    `at` is the coordinator that the member will call.
    """
    seed = certificates.new_seed()
    endpoint = at or admin.endpoint
    invitation = certificates.Invitation(certificates.signing_key(seed), role, name, time.time() + lasts_s)
    signed = _sign_as_admin(admin, invitation)
    with connect(endpoint) as channel:
        invited = channel.call(messages.Invite(signed), messages.Invited)
    return Token(admin.pool_key, endpoint.server_key, seed, role, Addresses.parse(invited.address))


def join(folder: MemberFolder, token: Token) -> Membership:
    if folder.has_joined:
        present = folder.membership()
        has_moved = present.address != str(token.addresses)
        if present.coordinator_key == token.coordinator_key and present.role is token.role and has_moved:
            return repoint(folder, token.addresses)
        leaving = (
            "" if present.has_own_coordinator else f", or remove {folder.membership_file} to leave that pool"
        )
        raise HarvesterError(
            f"this is already {present.name} of the pool at {present.address}; "
            f"set HARVESTER_HOME to another folder{leaving}"
        )
    folder.make()  # A token that serves once must not be spent on a key that cannot be kept.
    folder.save(membership := enrol(token))
    return membership


def repoint(folder: MemberFolder, addresses: Addresses) -> Membership:
    """Has a member call new addresses, once its own coordinator has answered at one of them."""
    present = folder.membership()
    if present.has_own_coordinator:
        raise HarvesterError(
            f"{folder.path} is a coordinator's own folder; start that coordinator with another --advertise"
        )
    moved = replace(present, address=str(addresses))
    with connect(moved.endpoint) as channel:
        channel.call(messages.AskTime(), messages.Time)
    folder.save(moved)
    folder.give_back(folder.membership_file)
    return moved


def enrol(
    token: Token, name: str | None = None, *, installation: str = "", former_key: bytes | None = None
) -> Membership:
    """Makes a key pair and joins with a token. If the name is taken, the coordinator adds a number to it."""
    keys = certificates.connection_keys(certificates.new_seed())
    hosts = {Role.AGENT: socket.gethostname(), Role.COORDINATOR: f"{socket.gethostname()}-site"}
    own_name = name or hosts.get(token.role) or getpass.getuser()
    claim = certificates.sign(
        certificates.Claim(keys.public, own_name[:NAME_LENGTH_MAX], installation=installation), token.seed
    )
    with connect(
        Endpoint(token.addresses, token.coordinator_key, *certificates.invitation_keys(token.seed))
    ) as channel:
        joined = channel.call(messages.Join(claim, former_key), messages.Joined)
    invitation, _ = certificates.check(certificates.Certificate(joined.invitation, claim), token.pool_key)
    return Membership(
        name=joined.name,
        role=invitation.role,
        public_key=keys.public,
        secret_key=keys.secret,
        pool_key=token.pool_key,
        coordinator_key=token.coordinator_key,
        address=str(token.addresses),
        invitation=joined.invitation,
        claim=claim,
    )


def found(name: str, listen: Address) -> Membership:
    """Makes the keys of a new pool, and returns the membership of its admin."""
    pool_seed = certificates.new_seed()
    invitation_seed = certificates.new_seed()
    keys = certificates.connection_keys(certificates.new_seed())
    invitation = certificates.Invitation(
        certificates.signing_key(invitation_seed), Role.ADMIN, name, time.time()
    )
    certificate = certificates.Certificate(
        certificates.sign(invitation, pool_seed),
        certificates.sign(certificates.Claim(keys.public, name), invitation_seed),
    )
    return Membership(
        name=name,
        role=Role.ADMIN,
        public_key=keys.public,
        secret_key=keys.secret,
        pool_key=certificates.signing_key(pool_seed),
        coordinator_key=keys.public,
        address=str(listen),
        invitation=certificate.invitation,
        claim=certificate.claim,
        pool_seed=pool_seed,
    )


def agent_beside(coordinator: Membership, token: Token | None, name: str) -> Membership:
    """Makes the membership of an agent on a coordinator's machine, by its token or the admin's key."""
    keys = certificates.connection_keys(certificates.new_seed())
    invitation = coordinator.invitation
    if token and not coordinator.pool_seed:
        seed = token.seed
    else:
        seed = certificates.new_seed()
        invited = certificates.Invitation(certificates.signing_key(seed), Role.AGENT, None, time.time())
        invitation = _sign_as_admin(coordinator, invited)
    claim = certificates.Claim(keys.public, name[:NAME_LENGTH_MAX], as_agent=True)
    return Membership(
        name=claim.name,
        role=Role.AGENT,
        public_key=keys.public,
        secret_key=keys.secret,
        pool_key=coordinator.pool_key,
        coordinator_key=coordinator.public_key,
        address=coordinator.address,
        invitation=invitation,
        claim=certificates.sign(claim, seed),
    )


def revoke_token(folder: MemberFolder, token: Token) -> None:
    """Revokes a token at the coordinator that it leads to, since no other knows of it."""
    admin = folder.membership()
    key = certificates.invitation_keys(token.seed).public
    known = (each for each in other_sites.endpoints(folder) if each.server_key == token.coordinator_key)
    with connect(next(known, admin.endpoint)) as channel:
        channel.call(messages.Revoke(_sign_as_admin(admin, certificates.Revocation(key))), messages.Done)


def revoke(admin: Membership, name: str, at: Endpoint) -> str:
    """Revokes a member, and returns the coordinator's warning about its token, if there is one.

    Two sites that were cut apart may have given out one name. The start of a key tells those apart.
    """
    with connect(at) as channel:
        members = channel.call(messages.ListMembers(), messages.Members).members
        named = [each for each in members if name in (each.name, each.key[:KEY_DIGITS])]
        if not named:
            raise HarvesterError(
                f"there is no member {name!r}; {suggestion(name, {each.name for each in members})}"
            )
        if len(active := [each for each in named if not each.revoked]) > 1:
            keys = " or ".join(each.key[:KEY_DIGITS] for each in active)
            raise HarvesterError(f"more than one member is called {name}; give its key instead: {keys}")
        revocation = certificates.Revocation(bytes.fromhex((active or named)[0].key))
        return channel.call(messages.Revoke(_sign_as_admin(admin, revocation)), messages.Done).note


def require_admin(member: Membership) -> bytes:
    """Returns the seed that signs for the pool."""
    if member.pool_seed is None:
        raise HarvesterError(f"that takes the pool's admin, and {member.name} has the role {member.role}")
    return member.pool_seed


def _sign_as_admin(member: Membership, statement: certificates.Statement) -> bytes:
    return certificates.sign(statement, require_admin(member))
