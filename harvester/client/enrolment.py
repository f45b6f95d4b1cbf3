"""Inviting, joining and revoking. All signing happens here, on the member's own machine."""

import getpass
import socket
import time

from harvester import messages, tokens, trust
from harvester.address import Address
from harvester.client.calling import connect
from harvester.errors import HarvesterError
from harvester.member import MemberFolder, Membership
from harvester.model import Role
from harvester.text import NAME_LENGTH_MAX, suggestion
from harvester.tokens import Token
from harvester.wire import Endpoint


def invite(admin: Membership, role: Role, name: str | None, lasts_s: float) -> Token:
    seed = trust.new_seed()
    invitation = trust.Invitation(trust.signing_key(seed), role, name, time.time() + lasts_s)
    with connect(admin.endpoint) as channel:
        invited = channel.call(messages.Invite(_sign_as_admin(admin, invitation)), messages.Invited)
    return Token(admin.pool_key, admin.coordinator_key, seed, role, Address.parse(invited.address))


def join(folder: MemberFolder, token: Token) -> Membership:
    if folder.has_joined:
        present = folder.membership()
        leaving = (
            "" if present.role is Role.ADMIN else f", or remove {folder.membership_file} to leave that pool"
        )
        raise HarvesterError(
            f"this is already {present.name} of the pool at {present.address}; "
            f"set HARVESTER_HOME to another folder{leaving}"
        )
    folder.make()  # A token that serves once must not be spent on a key that cannot be kept.
    folder.save(membership := enrol(token))
    return membership


def enrol(token: Token, name: str | None = None) -> Membership:
    """The coordinator numbers a name that is taken."""
    keys = trust.connection_keys(trust.new_seed())
    own_name = name or (socket.gethostname() if token.role is Role.AGENT else getpass.getuser())
    claim = trust.sign(trust.Claim(keys.public, own_name[:NAME_LENGTH_MAX]), token.seed)
    with connect(
        Endpoint(token.address, token.coordinator_key, *trust.invitation_keys(token.seed))
    ) as channel:
        joined = channel.call(messages.Join(claim), messages.Joined)
    invitation, _ = trust.check(trust.Certificate(joined.invitation, claim), token.pool_key)
    return Membership(
        name=joined.name,
        role=invitation.role,
        public_key=keys.public,
        secret_key=keys.secret,
        pool_key=token.pool_key,
        coordinator_key=token.coordinator_key,
        address=str(token.address),
        invitation=joined.invitation,
        claim=claim,
    )


def revoke(admin: Membership, name_or_token: str) -> str:
    """Returns what has been done, in words."""
    with connect(admin.endpoint) as channel:
        if name_or_token.startswith(tokens.PREFIX):
            key = trust.invitation_keys(Token.parse(name_or_token).seed).public
            outcome = "the token is revoked; those who have joined with it stay"
        else:
            members = channel.call(messages.ListMembers(), messages.Members).members
            keys = {member.name: member.key for member in sorted(members, key=lambda each: not each.revoked)}
            if name_or_token not in keys:
                raise HarvesterError(
                    f"there is no member {name_or_token!r}; {suggestion(name_or_token, keys)}"
                )
            key, outcome = bytes.fromhex(keys[name_or_token]), f"{name_or_token} is revoked"
        channel.call(messages.Revoke(_sign_as_admin(admin, trust.Revocation(key))), messages.Done)
    return outcome


def _sign_as_admin(member: Membership, statement: trust.Statement) -> bytes:
    if member.pool_seed is None:
        raise HarvesterError(f"that takes the pool's admin, and {member.name} has the role {member.role}")
    return trust.sign(statement, member.pool_seed)
