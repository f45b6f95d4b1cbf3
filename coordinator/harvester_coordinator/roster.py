"""The pool's members and invitations. Every entry carries the signatures that prove it."""

from collections.abc import Callable, Iterable
from itertools import count

from msgspec import Struct

from harvester import trust
from harvester.errors import Cause, Refusal
from harvester.model import Role
from harvester.text import NAME_LENGTH_MAX, check_name
from harvester.views import MemberView


class Member(Struct):
    key: str
    name: str
    role: Role
    certificate: trust.Certificate
    revocation: bytes | None = None


class OpenInvitation(Struct):
    key: str
    """What its holder connects with."""
    signed: bytes
    used: bool = False
    revocation: bytes | None = None


class Roster:
    def __init__(
        self, pool_key: bytes, records: Iterable[object], store: Callable[[Member | OpenInvitation], None]
    ) -> None:
        entries = list(records)
        self._pool_key = pool_key
        self._store = store
        self._members = {entry.key: entry for entry in entries if isinstance(entry, Member)}
        self._invitations = {entry.key: entry for entry in entries if isinstance(entry, OpenInvitation)}

    def knows(self, key: str) -> bool:
        """Revoked and expired keys are known too: they get in far enough to be told why they may not stay."""
        return key in self._members or key in self._invitations

    def member(self, key: str) -> Member:
        member = self._members.get(key)
        if member is None:
            raise Refusal("a token is good only for `harvester join`", Cause.DENIED)
        if member.revocation:
            raise Refusal(
                f"{member.name} was revoked by the pool's admin; ask for a new invitation", Cause.REVOKED
            )
        return member

    def views(self) -> list[MemberView]:
        members = sorted(self._members.values(), key=lambda member: member.name)
        return [
            MemberView(member.name, member.role, bool(member.revocation), member.key) for member in members
        ]

    def invite(self, signed: bytes) -> None:
        invitation = trust.verify(signed, self._pool_key, trust.Invitation)
        key = trust.connection_key_of(invitation).hex()
        if not self.knows(key):
            if invitation.name and invitation.role is not Role.AGENT and self._is_taken(invitation.name):
                raise Refusal(f"there is already a member called {invitation.name}; choose another --name")
            self._invitations[key] = OpenInvitation(key, signed)
            self._store(self._invitations[key])

    def join(self, connection_key: str, signed_claim: bytes, wall_time: float) -> Member:
        entry = self._invitations.get(connection_key)
        if entry is None:
            raise Refusal("joining takes a token", Cause.DENIED)
        certificate = trust.Certificate(entry.signed, signed_claim)
        invitation, claim = trust.check(certificate, self._pool_key)
        key = claim.key.hex()
        if self.knows(key):
            if (member := self.member(key)).certificate != certificate:
                raise Refusal("that key is already enrolled", Cause.DENIED)
            return member
        if problem := _why_closed(entry, invitation, wall_time):
            raise Refusal(f"this invitation {problem}; ask the pool's admin for a new one", Cause.DENIED)
        name = self._free_name(check_name(invitation.name or claim.name))
        member = self._members[key] = Member(key, name, invitation.role, certificate)
        entry.used = True
        self._store(entry)
        self._store(member)
        return member

    def rename(self, member: Member, name: str) -> None:
        """An agent goes by its machine's name, so that one name serves `revoke`, `drain` and `--on`."""
        if name == member.name:
            return
        if self._is_taken(check_name(name)):
            raise Refusal(f"another member is called {name}; choose another --name, or have that one revoked")
        if member.role is Role.AGENT:
            member.name = name
            self._store(member)

    def revoke(self, signed: bytes) -> str:
        key = trust.verify(signed, self._pool_key, trust.Revocation).key.hex()
        entry = self._members.get(key) or self._invitations.get(key)
        if entry is None:
            raise Refusal("this pool knows no such member or token")
        if isinstance(entry, Member) and entry.role is Role.ADMIN:
            raise Refusal("the admin cannot be revoked: nobody else could run the pool")
        entry.revocation = signed
        self._store(entry)
        return key

    def _is_taken(self, name: str) -> bool:
        return any(member.name == name and not member.revocation for member in self._members.values())

    def _free_name(self, wish: str) -> str:
        numbered = (f"{wish[: NAME_LENGTH_MAX - 8]}-{number}" for number in count(2))
        return next(name for name in numbered if not self._is_taken(name)) if self._is_taken(wish) else wish


def _why_closed(entry: OpenInvitation, invitation: trust.Invitation, wall_time: float) -> str | None:
    if entry.revocation:
        return "was revoked"
    if wall_time > invitation.expires_at:
        return "has expired"
    if entry.used and invitation.role is not Role.AGENT:
        return "has been used"
    return None
