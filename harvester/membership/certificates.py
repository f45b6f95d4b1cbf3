"""Proves who belongs to a pool, to anyone who knows the pool's public key.

An admin signs an invitation, which names a fresh key pair. Whoever holds that pair's seed signs a claim,
which names their own key. The two together are a certificate: pool key, to invitation, to member.

The founder signs with the pool's key itself. Any other admin signs with the key that their claim names, and
attaches their certificate, so that every statement still chains to the pool's key.
"""

import hashlib
import os
from typing import Annotated, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct
from nacl.exceptions import CryptoError
from nacl.public import PrivateKey
from nacl.signing import SigningKey, VerifyKey

from harvester.errors import ErrorCode, RequestError
from harvester.model import Certificate as Certificate
from harvester.model import Key, Role, ShortText

APPOINTMENTS_MAX = 3
"""A chain holds at most this many admins after the founder, so that it fits in a packet of the gossip."""
CARDS_MAX = 8
_DELEGATED = b"harvester-delegated-1"


class Statement(Struct, frozen=True, tag=True, tag_field="harvester-1"):
    """Something that is signed.

    The tag keeps a signature for one kind of statement from passing as another.
    """


class Invitation(Statement, frozen=True):
    key: Key
    role: Role
    name: ShortText | None
    expires_at: float
    uses: int | None = None
    """This many members may join. Without it, an agent's invitation has no limit and any other serves once.
    """

    @property
    def places(self) -> int | None:
        return self.uses or (None if self.role is Role.AGENT else 1)


class Claim(Statement, frozen=True, omit_defaults=True):
    key: Key
    name: ShortText
    as_agent: bool = False
    """With a coordinator's invitation, this claims membership for the agent that runs beside it."""
    installation: ShortText = ""
    """This is a hash of an installed agent's machine and folder, so it outlasts `harvester uninstall`."""
    signing_key: Key | None = None
    """An admin other than the founder signs statements with this key."""
    cards: Annotated[tuple[ShortText, ...], Meta(max_length=CARDS_MAX)] = ()
    """These are hashes of an agent's network cards, by which its machine is known after a reinstall."""
    is_a_copy: bool = False
    """The agent's disk was copied from another machine, so its name proves nothing."""


class Revocation(Statement, frozen=True):
    key: Key
    """This is a member's key, or the connection key of an invitation."""


class _Delegated(Struct, frozen=True, array_like=True):
    """A statement that an admin other than the founder has signed, with the proof that they are an admin."""

    signer: Certificate
    signed: bytes


class KeyPair(NamedTuple):
    public: bytes
    secret: bytes


_Statement = TypeVar("_Statement", bound=Statement)


def new_seed() -> bytes:
    return os.urandom(32)


def signing_key(seed: bytes) -> bytes:
    """Returns the public half of a seed's signing pair."""
    return bytes(SigningKey(seed).verify_key)


def admin_seed(secret: bytes) -> bytes:
    """Derives the seed with which an admin other than the founder signs, from their connection's secret."""
    return hashlib.blake2b(key=secret, person=b"harvester-admin", digest_size=32).digest()


def connection_keys(secret: bytes) -> KeyPair:
    return KeyPair(bytes(PrivateKey(secret).public_key), secret)


def invitation_keys(seed: bytes) -> KeyPair:
    """Returns the keys that an invited machine connects with, before it is a member."""
    return connection_keys(bytes(SigningKey(seed).to_curve25519_private_key()))


def connection_key_of(token_key: bytes) -> bytes:
    """Returns the key with which a token's holder connects, given the one with which they sign."""
    try:
        return bytes(VerifyKey(token_key).to_curve25519_public_key())
    except CryptoError as error:
        raise RequestError("the invitation's key is not valid") from error


def sign(statement: Statement, seed: bytes) -> bytes:
    return bytes(SigningKey(seed).sign(msgspec.msgpack.encode(statement)))


def sign_as_delegate(statement: Statement, seed: bytes, signer: Certificate) -> bytes:
    return _DELEGATED + msgspec.msgpack.encode(_Delegated(signer, sign(statement, seed)))


def verify(signed: bytes, key: bytes, kind: type[_Statement]) -> _Statement:
    try:
        return msgspec.msgpack.decode(VerifyKey(key).verify(signed), type=kind)
    except (CryptoError, ValueError, RecursionError) as error:
        raise _badly_signed(kind) from error


def verify_from_admin(signed: bytes, pool_key: bytes, kind: type[_Statement]) -> _Statement:
    """Returns a statement if any admin of the pool has signed it, and otherwise raises `RequestError`.

    Only a coordinator's registry knows whether that admin has been revoked since.
    """
    if not (chain := _delegations_in(signed, kind)):
        return verify(signed, pool_key, kind)
    invitation, claim = check(chain[0].signer, pool_key)
    if invitation.role is not Role.ADMIN or claim.signing_key is None:
        raise _badly_signed(kind)
    return verify(chain[0].signed, claim.signing_key, kind)


def signers_of(signed: bytes) -> list[Certificate]:
    """Lists the admins between a verified statement and the pool's key, beginning with its signer."""
    return [each.signer for each in _delegations_in(signed, Statement)]


def role_of(invitation: Invitation, claim: Claim) -> Role:
    return Role.AGENT if claim.as_agent and invitation.role is Role.COORDINATOR else invitation.role


def is_the_founders(invitation: Invitation, claim: Claim) -> bool:
    return invitation.role is Role.ADMIN and claim.signing_key is None


def check(certificate: Certificate, pool_key: bytes) -> tuple[Invitation, Claim]:
    invitation = verify_from_admin(certificate.invitation, pool_key, Invitation)
    return invitation, verify(certificate.claim, invitation.key, Claim)


def _delegations_in(signed: bytes, kind: type[Statement]) -> list[_Delegated]:
    chain: list[_Delegated] = []
    while signed.startswith(_DELEGATED):
        if len(chain) == APPOINTMENTS_MAX:
            raise _badly_signed(kind)
        try:
            chain.append(msgspec.msgpack.decode(signed.removeprefix(_DELEGATED), type=_Delegated))
        except (ValueError, RecursionError) as error:
            raise _badly_signed(kind) from error
        signed = chain[-1].signer.invitation
    return chain


def _badly_signed(kind: type[Statement]) -> RequestError:
    return RequestError(f"the {kind.__name__.lower()} does not bear the right signature", ErrorCode.DENIED)
