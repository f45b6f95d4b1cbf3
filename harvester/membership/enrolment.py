"""Invites, joins and revokes. All signing happens here, on the member's own machine."""

import getpass
import hashlib
import socket
import time

from msgspec.structs import replace

from harvester.errors import HarvesterError
from harvester.formatting.text import NAME_LENGTH_MAX, suggestion
from harvester.host import locks, network_cards
from harvester.membership import certificates, other_sites
from harvester.membership.connect import connect
from harvester.membership.member import MemberFolder, Membership
from harvester.membership.tokens import Token
from harvester.model import Role
from harvester.model.views import MemberView
from harvester.protocol import messages
from harvester.protocol.address import Address, Addresses
from harvester.protocol.transport import Endpoint
from harvester_checkpoint.store import disk

KEY_DIGITS = 16
"""Listings show this many digits of a key."""


def invite(
    admin: Membership,
    role: Role,
    name: str | None,
    lasts_s: float,
    at: Endpoint | None = None,
    *,
    uses: int | None = None,
    members_until: float | None = None,
) -> Token:
    """Registers a new invitation, and returns its token.

    `at` is the coordinator that the member will call.
    """
    seed = certificates.new_seed()
    endpoint = at or admin.endpoint
    invitation = certificates.Invitation(
        certificates.signing_key(seed), role, name, time.time() + lasts_s, uses
    )
    signed = sign_as_admin(admin, invitation)
    with connect(endpoint) as channel:
        invited = channel.call(messages.Invite(signed, members_until), messages.Invited)
    return token_for(admin, endpoint, seed, role, invited)


def token_for(inviter: Membership, at: Endpoint, seed: bytes, role: Role, invited: messages.Invited) -> Token:
    return Token(inviter.pool_key, at.server_key, seed, role, Addresses.parse(invited.address))


def join(folder: MemberFolder, token: Token) -> Membership:
    """Joins a pool, and stores the membership.

    The new key is derived from a seed that is stored first. So a join whose answer was lost presents the same
    key when it is repeated, and uses no second place of the token's.
    """
    with locks.once_free(folder.make() / "join.lock"):
        if folder.has_joined:
            return _join_again(folder, token)
        seed_file = folder.path / "join.seed"
        if not seed_file.exists():
            disk.write_atomically(seed_file, certificates.new_seed())
        secret = hashlib.blake2b(seed_file.read_bytes() + token.seed, digest_size=32).digest()
        folder.save(membership := enrol(token, secret=secret))
        seed_file.unlink()
    return membership


def _join_again(folder: MemberFolder, token: Token) -> Membership:
    """Takes a new address from the token, and refuses it if it has none."""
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
    token: Token,
    name: str | None = None,
    *,
    installation: str = "",
    former_key: bytes | None = None,
    is_a_copy: bool = False,
    secret: bytes | None = None,
) -> Membership:
    """Makes a key pair and joins with a token. If the name is taken, the coordinator adds a number to it."""
    keys = certificates.connection_keys(secret or certificates.new_seed())
    hosts = {Role.AGENT: socket.gethostname(), Role.COORDINATOR: f"{socket.gethostname()}-site"}
    own_name = name or hosts.get(token.role) or getpass.getuser()
    admins_key = certificates.signing_key(certificates.admin_seed(keys.secret))
    statement = certificates.Claim(
        keys.public,
        own_name[:NAME_LENGTH_MAX],
        installation=installation,
        signing_key=admins_key if token.role is Role.ADMIN else None,
        cards=_card_hashes(token.pool_key) if token.role is Role.AGENT else (),
        is_a_copy=is_a_copy,
    )
    claim = certificates.sign(statement, token.seed)
    with connect(
        Endpoint(token.addresses, token.coordinator_key, *certificates.invitation_keys(token.seed))
    ) as channel:
        joined = channel.call(messages.Join(claim, former_key), messages.Joined)
    certificate = certificates.Certificate(joined.invitation, claim)
    role = Role.USER if joined.device else certificates.check(certificate, token.pool_key)[0].role
    return Membership(
        name=joined.name,
        role=role,
        public_key=keys.public,
        secret_key=keys.secret,
        pool_key=token.pool_key,
        coordinator_key=token.coordinator_key,
        address=str(token.addresses),
        invitation=joined.invitation,
        claim=claim,
    )


def _card_hashes(pool_key: bytes) -> tuple[str, ...]:
    cards = sorted(network_cards.addresses())[: certificates.CARDS_MAX]
    return tuple(hashlib.blake2b(card.encode(), key=pool_key, digest_size=8).hexdigest() for card in cards)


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
        invitation = sign_as_admin(coordinator, invited)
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
        channel.call(messages.Revoke(sign_as_admin(admin, certificates.Revocation(key))), messages.Done)


def revoke(admin: Membership, name: str, at: Endpoint) -> str:
    """Revokes a member, and returns what the coordinator has to add, if anything."""
    with connect(at) as channel:
        member = member_named(channel.call(messages.ListMembers(), messages.Members).members, name)
        revocation = certificates.Revocation(bytes.fromhex(member.key))
        return channel.call(messages.Revoke(sign_as_admin(admin, revocation)), messages.Done).note


def member_named(members: list[MemberView], name: str) -> MemberView:
    """Finds a member by the start of its key, or else by its name.

    Two sites that were cut apart may have given out one name. The key tells those apart.
    """
    named = [each for each in members if each.key[:KEY_DIGITS] == name]
    named = named or [each for each in members if each.name == name]
    if not named:
        hint = suggestion(name, {each.name for each in members})
        raise HarvesterError(f"there is no member {name!r}; {hint}")
    if len(active := [each for each in named if not each.revoked]) > 1:
        keys = " or ".join(each.key[:KEY_DIGITS] for each in active)
        raise HarvesterError(f"more than one member is called {name}; give its key instead: {keys}")
    return (active or named)[0]


def require_admin(member: Membership) -> None:
    if member.role is not Role.ADMIN:
        raise HarvesterError(f"that takes the pool's admin, and {member.name} has the role {member.role}")


def sign_as_admin(member: Membership, statement: certificates.Statement) -> bytes:
    """Signs a statement so that `certificates.verify_from_admin` accepts it."""
    require_admin(member)
    if member.pool_seed:
        return certificates.sign(statement, member.pool_seed)
    own = certificates.Certificate(member.invitation, member.claim)
    return certificates.sign_as_delegate(statement, certificates.admin_seed(member.secret_key), own)
