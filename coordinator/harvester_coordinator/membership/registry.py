"""Keeps the pool's members and invitations. Every entry carries the signatures that prove it."""

import time
from collections.abc import Callable, Collection, Iterable
from itertools import chain, count
from typing import TypeVar

from msgspec.structs import replace

from harvester.errors import ErrorCode, RequestError
from harvester.formatting.text import NAME_LENGTH_MAX, check_name
from harvester.membership import certificates
from harvester.membership.member import Membership
from harvester.model import Role, home_id
from harvester.model.views import InvitationView, MemberView
from harvester_coordinator.gossip.packets import Fact
from harvester_coordinator.membership.invitations import ID_DIGITS, OpenInvitation, check_terms, describe_use
from harvester_coordinator.membership.member_record import Member, fact_of, member_in
from harvester_coordinator.membership.people import Device, People, Person

Entry = Member | OpenInvitation | Person
_PROBLEMS = {"closed": "was revoked", "expired": "has expired"}

_Statement = TypeVar("_Statement", bound=certificates.Statement)


class MemberRegistry:
    """Members are shared with the other coordinators. An invitation stays where it was given.

    `member` is the one place where a connection's key becomes an identity. Everything else in the coordinator
    goes by `Member.key`, which stays the same when a user changes devices or a machine is reinstalled.
    """

    def __init__(self, own: Membership, records: Iterable[object], store: Callable[[Entry], None]) -> None:
        entries = list(records)
        self._pool_key = own.pool_key
        self._site = home_id(own.public_key)
        self._store = store
        self._members = {entry.key: entry for entry in entries if isinstance(entry, Member)}
        self._invitations = {entry.key: entry for entry in entries if isinstance(entry, OpenInvitation)}
        self.people = People((entry for entry in entries if isinstance(entry, Person)), store)
        self._sponsor = own.sponsor_key and own.sponsor_key.hex()
        """The coordinator at which this one joined may gossip before its certificate has come, since it
        brings that.
        """
        self._revoked_invitations: set[bytes] = set()
        """These invitations were for one member other than an agent, and that member was revoked.

        Whoever else came by one is out too.
        """
        self._reinstalled: dict[str, Member] = {}
        """This maps an agent's key to the newest agent that has taken its place."""
        self._agents_out: list[Member] | None = None
        """This caches the revoked agents, since every agent that joins is compared with them."""
        self._keys_by_name: dict[str, dict[str, None]] = {}
        """This has the keys of all members that have, or once had, each name."""
        for member in self._members.values():
            self._note_name(member)
            self._note_place(member)
            self._note_revocation(member)

    def knows(self, key: str) -> bool:
        """Revoked and expired keys are known too: they get in far enough to be told why they may not stay."""
        return (
            key in self._members
            or key in self._invitations
            or key == self._sponsor
            or self.people.owner_of(key) is not None
        )

    def is_an_agent(self, key: str) -> bool:
        return key in self._members and self._members[key].role is Role.AGENT

    def members(self) -> list[Member]:
        return [member for member in self._members.values() if not member.place]

    def records(self) -> list[Member]:
        """Returns all that the gossip carries, which includes the agents that act in another's place."""
        return list(self._members.values())

    def may_gossip(self, key: str) -> bool:
        if key == self._sponsor and key not in self._members:
            return True
        member = self.member(key)
        return member.role is Role.COORDINATOR or self._is_the_founder(member)

    def is_proven(self, fact: Fact) -> bool:
        return member_in(fact, self._pool_key) is not None

    def is_out(self, member: Member) -> bool:
        if member.revocation or member.certificate.invitation in self._revoked_invitations:
            return True
        former = self._members.get(member.place)
        return former is not None and (
            bool(former.revocation) or former.certificate.invitation in self._revoked_invitations
        )

    def was_revoked(self, key: str) -> bool:
        return key in self._members and self.is_out(self._members[key])

    def absorb(self, fact: Fact) -> list[Member]:
        """Takes in a member's record from the gossip, which has checked it.

        Returns the members that it shuts out. A record's name, site and place bear no signature, so no other
        site may change those of this site's users and agents, or give the place of one to a stranger. Any
        coordinator can make a certificate for any key, so a member keeps the first one that was seen.
        """
        member = member_in(fact, self._pool_key)
        assert member is not None
        if (old := self._members.get(member.key)) and not fact.beats(fact_of(old)):
            return []
        has_other_certificate = old is not None and old.certificate != member.certificate
        if old and has_other_certificate and self._is_the_founder(old):
            return []
        if old and (has_other_certificate or self._is_at_home(old)):
            member = replace(old, revocation=member.revocation, renames=member.renames)
        elif (former := self._members.get(member.place)) and self._is_at_home(former):
            member = replace(member, place="", reinstalls=0)
        self._members[member.key] = member
        self._note_name(member)
        self._store(member)
        self._note_place(member)
        return self._shut_out_with(member)

    def member(self, connection_key: str) -> Member:
        """Returns the member for whom a connection speaks, or raises the reason why it speaks for nobody."""
        member = self._identify(connection_key)
        self.check_standing(member)
        if member.role is Role.USER:
            self.people.check_device(member, connection_key)
        elif member.role is Role.AGENT and self._reinstalled.get(member.key, member).key != connection_key:
            raise RequestError(
                f"a newer installation has taken {member.name}'s place; to lend this machine too, "
                "enrol it anew under another name",
                ErrorCode.REVOKED,
            )
        return member

    def check_standing(self, member: Member) -> None:
        """Refuses a member who was revoked, and a user who is not, or is no longer, one of this site's."""
        if self.is_out(member):
            raise RequestError(
                f"{member.name} was revoked by the pool's admin; ask for a new invitation", ErrorCode.REVOKED
            )
        if member.role is Role.USER:
            if member.site != self._site:  # Only their home knows of a lost key or an end date.
                raise RequestError(
                    f"{member.name} belongs to another site, and must submit there", ErrorCode.DENIED
                )
            self.people.check_not_ended(member, time.time())

    def own_user(self, key: str) -> Member:
        """Returns the user of this site whom an admin has named by their key."""
        member = self._members.get(key)
        if member is None:
            raise RequestError("this pool knows no such member")
        if member.role is not Role.USER:
            raise RequestError(f"that is only for users, and {member.name} has the role {member.role}")
        if self.is_out(member):
            raise RequestError(f"{member.name} was revoked, and needs a new invitation")
        if member.site != self._site:
            raise RequestError(f"{member.name} belongs to another site, and only it can do that")
        return member

    def verify_from_admin(self, signed: bytes, kind: type[_Statement]) -> _Statement:
        """Returns a statement if it was signed by one of those who are the pool's admins now."""
        statement = certificates.verify_from_admin(signed, self._pool_key, kind)
        signer = self._signer_of(signed)
        if certificates.signers_of(signed) and (signer is None or self.is_out(signer)):
            raise RequestError(
                f"whoever signed the {kind.__name__.lower()} is not one of the pool's admins",
                ErrorCode.DENIED,
            )
        return statement

    def views(self, wall_time: float, *, in_full: bool) -> list[MemberView]:
        """Lists the members. Suspensions and end dates are shown only `in_full`."""
        members = sorted(self.members(), key=lambda member: member.name)
        names = {home_id(bytes.fromhex(member.key)): member.name for member in members}
        views = []
        for member in members:
            person = self.people.of(member) if in_full else Person(member.key, [])
            is_out = self.is_out(member)
            state = "revoked" if is_out else person.state(wall_time)
            site = names.get(member.site, "")
            views.append(
                MemberView(member.name, member.role, is_out, member.key, state, site, person.ends_at)
            )
        return views

    def invitation_views(self, wall_time: float) -> list[InvitationView]:
        views = (self._view_of(entry, wall_time) for entry in self._invitations.values())
        return sorted(views, key=lambda view: view.expires_at)

    def invite(self, signed: bytes, members_until: float | None = None) -> InvitationView | None:
        """Registers an invitation, and describes it. A repeat changes nothing, and returns None."""
        invitation = self.verify_from_admin(signed, certificates.Invitation)
        check_terms(invitation, signed, members_until)
        key = certificates.connection_key_of(invitation.key).hex()
        if self.knows(key):
            return None
        if invitation.name and _is_personal(invitation) and self._is_taken(invitation.name):
            raise RequestError(f"there is already a member called {invitation.name}; choose another --name")
        readmits = [agent.key for agent in self._revoked_agents()]
        entry = self._invitations[key] = OpenInvitation(key, signed, None, readmits, members_until)
        self._store(entry)
        return self._view_of(entry, time.time())

    def join(
        self,
        connection_key: str,
        signed_claim: bytes,
        former_key: bytes | None,
        wall_time: float,
        names_in_use: Collection[str] = (),
    ) -> Member:
        """Enrols a token's holder. A repeat changes nothing, and uses no second place.

        Shares and quotas go by name, so a student is given none of the `names_in_use`.
        """
        entry = self._invitations.get(connection_key)
        if entry is None:
            raise RequestError("joining takes a token", ErrorCode.DENIED)
        certificate = certificates.Certificate(entry.signed, signed_claim)
        invitation, claim = certificates.check(certificate, self._pool_key)
        key = claim.key.hex()
        if self.knows(key):
            if key not in self._members or self._members[key].certificate != certificate:
                raise RequestError("that key is already enrolled", ErrorCode.DENIED)
            return self.member(key)
        if (state := self._state_of(entry, wall_time)) != "open":
            problem = _PROBLEMS.get(state) or describe_use(invitation.places or 1)
            raise RequestError(
                f"this invitation {problem}; ask the pool's admin for a new one", ErrorCode.DENIED
            )
        if invitation.role is Role.ADMIN and claim.signing_key is None:
            raise RequestError("an admin's claim must name a signing key")
        name = invitation.name or claim.name
        for agent in self._barred_from(entry) if invitation.role is Role.AGENT else ():
            is_its_key = former_key is not None and agent.key == former_key.hex()
            if is_its_key or self._was_known_as(agent, name, claim.installation):
                raise _stays_out(self._members.get(agent.place, agent))
        is_for_a_class = invitation.role is Role.USER and not _is_personal(invitation)
        withheld = {*names_in_use, *self._names_given_out(entry, wall_time)} if is_for_a_class else set()
        member = self._add(certificate, name, certificates.role_of(invitation, claim), key, withheld)
        if entry.members_until is not None:
            self.people.set_end(member, entry.members_until)
        return member

    def join_as_device(self, token_key: str, signed_claim: bytes, wall_time: float) -> tuple[Member, Device]:
        owner = self._identify(token_key)
        self.check_standing(owner)
        return owner, self.people.join(owner, token_key, signed_claim, wall_time, self.knows)

    def extend(self, key: str, until: float | None) -> list[Member]:
        """Sets the end date of a user, or of an invitation and all of its users. Returns those users."""
        if entry := self._invitations.get(key):
            if self._read(entry.signed).role is not Role.USER:
                raise RequestError("only a user's membership can have an end date")
            entry.members_until = until
            self._store(entry)
            users = [each for each in self._admitted_by(entry) if not self.is_out(each)]
        else:
            users = [self.own_user(key)]
        for user in users:
            self.people.set_end(user, until)
        return users

    def wanted_name(self, member: Member) -> str:
        invitation, claim = certificates.check(member.certificate, self._pool_key)
        return invitation.name or claim.name

    def former_self(self, agent: Member, name: str, is_gone: Callable[[str], bool]) -> Member | None:
        """Returns the agent of this name whose place a new one may take, because it is the same machine."""
        named = self._members_called(name)
        former = next((each for each in named if each.key != agent.key and self._is_at_home(each)), None)
        if not (former and former.role is Role.AGENT and self._joined_here_as_agent(agent)):
            return None
        old_cards = set(self._claim_of(self._reinstalled.get(former.key, former)).cards)
        claim = self._claim_of(agent)
        if (old_cards or claim.is_a_copy) and old_cards.isdisjoint(claim.cards):
            return None
        return former if is_gone(former.key) else None

    def take_place(self, agent: Member, former: Member) -> None:
        agent.place = former.key
        self._agents_out = None
        agent.reinstalls = self._reinstalled.get(former.key, former).reinstalls + 1
        agent.renames += 1  # The gossip passes on only a record whose version has risen.
        self._note_place(agent)
        self._store(agent)

    def enrol_agent(self, certificate: certificates.Certificate) -> None:
        """Enrols the agent on this coordinator's own machine.

        It does not join with a token as other agents do, because the installer has made its certificate.
        """
        invitation, claim = certificates.check(certificate, self._pool_key)
        if not self.knows(key := claim.key.hex()):
            self._add(certificate, claim.name, certificates.role_of(invitation, claim), key)

    def rename(self, member: Member, name: str, *, as_machine: bool) -> None:
        """An agent goes by its machine's name, so that one name serves `revoke`, `drain` and `--on`."""
        if name == member.name:
            return
        if self._is_taken(check_name(name)):
            raise RequestError(
                f"another member is called {name}; choose another --name, or have that one revoked"
            )
        if member.role is Role.AGENT and (entry := self._invitation_of(member)):
            for agent in self._barred_from(entry):
                if agent.name == name and not agent.place:
                    raise _stays_out(agent)
        if member.role is Role.AGENT or not as_machine:
            member.name = name
            self._note_name(member)
            member.renames = member.renames + 1
            self._store(member)

    def revoke(self, signed: bytes) -> list[Member]:
        """Revokes a member or an invitation. Returns the members that this shuts out."""
        key = self.verify_from_admin(signed, certificates.Revocation).key.hex()
        entry = self._members.get(key) or self._invitations.get(key)
        if entry is None:
            raise RequestError("this pool knows no such member or token")
        if isinstance(entry, Member) and self._is_the_founder(entry):
            raise RequestError(
                f"{entry.name} cannot be revoked: that admin founded the pool, and holds the pool's own key"
            )
        entry.revocation = signed
        self._store(entry)
        return self._shut_out_with(entry) if isinstance(entry, Member) else []

    def revocation_note(self, member: Member, wall_time: float) -> str:
        """Says what a revocation leaves in force: an admin's invitees, or a token that others can use."""
        if member.role is Role.ADMIN:
            return "those whom they invited stay, and their tokens admit nobody more"
        member = self._reinstalled.get(member.key, member)
        invitation = self._read(member.certificate.invitation)
        entry = self._invitation_of(member)
        if _is_personal(invitation) or wall_time > invitation.expires_at:
            return ""
        if entry and self._state_of(entry, wall_time) != "open":
            return ""
        state = "is still open" if entry else "may still be open"  # Only the site that it leads to knows.
        kind = "machine" if member.role is Role.AGENT else "user"
        return (
            f"the token that it joined with {state} to others, and whoever holds it can join as another "
            f"{kind}; `harvester revoke TOKEN` or `harvester invitations --close ID` closes it"
        )

    def _identify(self, connection_key: str) -> Member:
        if enrolled := self._members.get(connection_key):
            former = self._members.get(enrolled.place)
            return former if former and former.role is Role.AGENT else enrolled
        if owner := self.people.owner_of(connection_key):
            return self._members[owner]
        raise RequestError("a token is good only for `harvester join`", ErrorCode.DENIED)

    def _read(self, signed: bytes) -> certificates.Invitation:
        return certificates.verify_from_admin(signed, self._pool_key, certificates.Invitation)

    def _claim_of(self, member: Member) -> certificates.Claim:
        return certificates.check(member.certificate, self._pool_key)[1]

    def _is_the_founder(self, member: Member) -> bool:
        return member.role is Role.ADMIN and certificates.is_the_founders(
            *certificates.check(member.certificate, self._pool_key)
        )

    def _is_at_home(self, member: Member) -> bool:
        return member.site == self._site and member.role in (Role.USER, Role.AGENT)

    def _joined_here_as_agent(self, member: Member) -> bool:
        """Goes by the invitation, because any coordinator can make an agent, and write any site for it."""
        entry = self._invitation_of(member)
        return entry is not None and self._read(entry.signed).role is Role.AGENT

    def _signer_of(self, signed: bytes) -> Member | None:
        admins = (each for each in self._members.values() if each.role is Role.ADMIN)
        if signers := certificates.signers_of(signed):
            return next((each for each in admins if each.certificate == signers[0]), None)
        return next(filter(self._is_the_founder, admins), None)

    def _view_of(self, entry: OpenInvitation, wall_time: float) -> InvitationView:
        invitation = self._read(entry.signed)
        signer = self._signer_of(entry.signed)
        users = (self._members.get(each.place, each) for each in self._admitted_by(entry))
        return InvitationView(
            id=entry.key[:ID_DIGITS],
            key=entry.key,
            role=invitation.role,
            name=invitation.name,
            state=self._state_of(entry, wall_time),
            uses=invitation.places,
            used_by=sorted(each.name for each in users),
            expires_at=invitation.expires_at,
            members_until=entry.members_until,
            made_by=signer.name if signer else "",
        )

    def _state_of(self, entry: OpenInvitation, wall_time: float) -> str:
        invitation = self._read(entry.signed)
        if entry.revocation:
            return "closed"
        if invitation.places and len(self._admitted_by(entry)) >= invitation.places:
            return "used"
        if (signer := self._signer_of(entry.signed)) and self.is_out(signer):
            return "closed"
        are_memberships_over = entry.members_until is not None and wall_time >= entry.members_until
        return "expired" if wall_time > invitation.expires_at or are_memberships_over else "open"

    def _admitted_by(self, entry: OpenInvitation) -> list[Member]:
        return [each for each in self._members.values() if each.certificate.invitation == entry.signed]

    def _names_given_out(self, but_for: OpenInvitation, wall_time: float) -> set[str]:
        """Returns the names that members have ever had, and those that other invitations promise."""
        others = (self._read(each.signed) for each in self._invitations.values() if each is not but_for)
        promised = (each.name for each in others if each.name and wall_time <= each.expires_at)
        return {*promised, *(each.name for each in self.members())}

    def _invitation_of(self, member: Member) -> OpenInvitation | None:
        signed = member.certificate.invitation
        return next((entry for entry in self._invitations.values() if entry.signed == signed), None)

    def _revoked_agents(self) -> list[Member]:
        if self._agents_out is None:
            agents = (each for each in self._members.values() if each.role is Role.AGENT)
            self._agents_out = list(filter(self.is_out, agents))
        return self._agents_out

    def _barred_from(self, entry: OpenInvitation) -> list[Member]:
        return [agent for agent in self._revoked_agents() if agent.key not in entry.readmits]

    def _was_known_as(self, agent: Member, name: str, installation: str) -> bool:
        has_the_name = agent.name == name and not agent.place
        return has_the_name or (bool(installation) and self._claim_of(agent).installation == installation)

    def _note_place(self, agent: Member) -> None:
        newest = self._reinstalled.get(agent.place)
        if agent.place and (newest is None or agent.reinstalls >= newest.reinstalls):
            self._reinstalled[agent.place] = agent

    def _note_revocation(self, member: Member) -> None:
        invitation = member.certificate.invitation
        if member.revocation and member.role is not Role.AGENT and _is_personal(self._read(invitation)):
            self._revoked_invitations.add(invitation)
        self._agents_out = None

    def _shut_out_with(self, member: Member) -> list[Member]:
        self._note_revocation(member)
        if member.revocation and member.role is Role.ADMIN:
            self.people.close_tokens_made_by(member)
        if (invitation := member.certificate.invitation) in self._revoked_invitations:
            return [each for each in self._members.values() if each.certificate.invitation == invitation]
        return [member] if member.revocation else []

    def _add(
        self,
        certificate: certificates.Certificate,
        wanted_name: str,
        role: Role,
        key: str,
        withheld: Collection[str] = (),
    ) -> Member:
        numbered = (f"{wanted_name[: NAME_LENGTH_MAX - 8]}-{number}" for number in count(2))
        names = chain([check_name(wanted_name)], numbered)
        name = next(each for each in names if not (each in withheld or self._is_taken(each)))
        member = self._members[key] = Member(key, name, role, certificate, site=self._site)
        if self.is_out(member):
            self._agents_out = None
        self._note_name(member)
        self._store(member)
        return member

    def _is_taken(self, name: str) -> bool:
        return bool(self._members_called(name))

    def _members_called(self, name: str) -> list[Member]:
        members = (self._members[key] for key in self._keys_by_name.get(name, ()))
        return [each for each in members if each.name == name and not (each.place or self.is_out(each))]

    def _note_name(self, member: Member) -> None:
        self._keys_by_name.setdefault(member.name, {})[member.key] = None


def _is_personal(invitation: certificates.Invitation) -> bool:
    """Says whether an invitation is meant for one certain person or site, and not for a class or a lab."""
    return invitation.role is not Role.AGENT and invitation.places == 1


def _stays_out(agent: Member) -> RequestError:
    return RequestError(
        f"{agent.name} was revoked by the pool's admin after this token was made; ask for a new invitation",
        ErrorCode.REVOKED,
    )
