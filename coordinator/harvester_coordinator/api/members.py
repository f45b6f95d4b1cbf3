"""Answers the requests about who belongs to the pool: invitations, joins, devices and suspensions."""

import time

from harvester.errors import RequestError
from harvester.formatting.moments import format_moment
from harvester.formatting.text import check_name, printable, some_of
from harvester.formatting.units import count
from harvester.membership import certificates
from harvester.model import Role
from harvester.protocol import messages
from harvester.protocol.messages import Done
from harvester_coordinator.api.access import ADMIN, USERS, require_audit_allowance, require_role
from harvester_coordinator.api.context import Api, Routes
from harvester_coordinator.api.replies import Answer
from harvester_coordinator.core import events
from harvester_coordinator.membership.invitations import ID_DIGITS
from harvester_coordinator.membership.member_record import Member
from harvester_coordinator.membership.people import Device

routes = Routes()


def revocation_of(member: Member) -> events.Revoked:
    return events.Revoked(member.key, is_a_site=member.role is Role.COORDINATOR)


def review_holds(api: Api, wall_time: float) -> None:
    """Holds or releases the jobs of each user whose suspension or end date calls for it."""
    for person in api.registry.people.take_changed_holds(wall_time):
        api.apply(events.UserSuspended(person.key, person.jobs_held_for))


def join(api: Api, token_key: str, request: messages.Join) -> messages.Joined:
    """Enrols a member or a device. The connection's key is that of its token."""
    registry = api.registry
    if registry.people.owner_of(token_key):
        is_new = registry.people.is_awaited(token_key)
        owner, device = registry.join_as_device(token_key, request.claim, time.time())
        if is_new:
            api.audit(owner, "join", owner.name, f"with the device {device.name}")
        return messages.Joined(owner.name, b"", device.name)
    members_before = len(registry.records())
    member = registry.join(token_key, request.claim, request.former_key, time.time(), _names_in_use(api))
    if len(registry.records()) > members_before:
        api.audit(member, "join", member.name, f"as {member.role}, by invitation {token_key[:ID_DIGITS]}")
    # A reinstalled machine is told its old name now, and takes its old place when it first reports by it.
    former = registry.former_self(member, registry.wanted_name(member), api.is_gone)
    return messages.Joined((former or member).name, member.certificate.invitation)


@routes.add(messages.Invite, ADMIN)
def invite(api: Api, member: Member, request: messages.Invite) -> Answer:
    if request.members_until is not None and request.members_until <= time.time():
        raise RequestError("those memberships would be over already; give a later --until")
    if made := api.registry.invite(request.invitation, request.members_until):
        terms = f"invitation {made.id}, role {made.role}, uses {made.uses or 'any'}"
        end = f", members until {format_moment(made.members_until)}" if made.members_until else ""
        api.audit(member, "invite", made.name or made.role, terms + end)
    return messages.Invited(api.views.site.address)


@routes.add(messages.ListInvitations, ADMIN)
def list_invitations(api: Api, member: Member, request: messages.ListInvitations) -> Answer:
    return messages.Invitations(api.registry.invitation_views(time.time()))


@routes.add(messages.Revoke, ADMIN)
def revoke(api: Api, member: Member, request: messages.Revoke) -> Answer:
    key = api.registry.verify_from_admin(request.revocation, certificates.Revocation).key
    revoked = api.registry.revoke(request.revocation)
    for each in revoked:
        api.apply(revocation_of(each))
        machine = each.name if each.role is Role.AGENT else ""
        api.audit(member, "revoke", each.name, f"role {each.role}", machine=machine)
    if not revoked:
        api.audit(member, "revoke", f"invitation {key.hex()[:ID_DIGITS]}")
    return Done(api.registry.revocation_note(revoked[0], time.time()) if revoked else "")


@routes.add(messages.ListMembers, USERS)
def list_members(api: Api, member: Member, request: messages.ListMembers) -> Answer:
    return messages.Members(api.registry.views(time.time(), in_full=member.role is Role.ADMIN))


@routes.add(messages.Suspend, ADMIN)
def suspend(api: Api, member: Member, request: messages.Suspend) -> Answer:
    user = api.registry.own_user(request.user)
    reason = f" ({printable(request.reason)})" if request.reason else ""
    api.registry.people.set_suspension(user, f"suspended by {member.name}{reason}")
    api.audit(member, "suspend", user.name, request.reason)
    review_holds(api, time.time())
    note = f"{user.name} is suspended, and their jobs are held"
    if staying := api.views.jobs_running_on(user.key):
        note += (
            f"; these cannot be saved, so they run to their end: {some_of(staying)} "
            "(`harvester hold --force ID` stops one)"
        )
    return Done(note)


@routes.add(messages.LiftSuspension, ADMIN)
def lift_suspension(api: Api, member: Member, request: messages.LiftSuspension) -> Answer:
    user = api.registry.own_user(request.user)
    api.registry.people.set_suspension(user, "")
    api.audit(member, "suspend", user.name, "--undo")
    review_holds(api, time.time())
    has_ended = api.registry.people.of(user).has_ended(time.time())
    rest = (
        "but their membership has ended; `harvester extend` renews it"
        if has_ended
        else "and their jobs go on"
    )
    return Done(f"{user.name} is not suspended, {rest}")


@routes.add(messages.Extend, ADMIN)
def extend(api: Api, member: Member, request: messages.Extend) -> Answer:
    users = api.registry.extend(request.key, request.until)
    review_holds(api, time.time())
    whose = (
        f"{users[0].name}'s membership" if len(users) == 1 else f"each of {count(len(users), 'membership')}"
    )
    end = "has no end date" if request.until is None else f"lasts until {format_moment(request.until)}"
    is_for_one = [each.key for each in users] == [request.key]
    api.audit(member, "extend", users[0].name if is_for_one else f"invitation {request.key[:ID_DIGITS]}", end)
    return Done(f"{whose} {end}")


@routes.add(messages.ListDevices, USERS)
def list_devices(api: Api, member: Member, request: messages.ListDevices) -> Answer:
    user = _user_meant(api, member, request.user)
    return messages.Devices(api.registry.people.device_views(user, time.time()))


@routes.add(messages.AddDevice, USERS)
def add_device(api: Api, member: Member, request: messages.AddDevice) -> Answer:
    require_audit_allowance(api, member)
    _invite_device(api, member, _user_meant(api, member, None), request, revokes_others=False)
    return messages.Invited(api.views.site.address)


@routes.add(messages.ReplaceKey, ADMIN)
def replace_key(api: Api, member: Member, request: messages.ReplaceKey) -> Answer:
    _invite_device(api, member, api.registry.own_user(request.user), request.device, revokes_others=True)
    return messages.Invited(api.views.site.address)


@routes.add(messages.RevokeDevice, USERS)
def revoke_device(api: Api, member: Member, request: messages.RevokeDevice) -> Answer:
    user = _user_meant(api, member, request.user)
    require_audit_allowance(api, member)
    api.registry.people.revoke_device(user, request.name, time.time())
    api.audit(member, "devices revoke", user.name, request.name)
    return Done()


def _invite_device(
    api: Api, member: Member, user: Member, request: messages.AddDevice, *, revokes_others: bool
) -> None:
    people = api.registry.people
    if any(each.token_key == request.token_key for each in people.of(user).devices):
        return  # The request is a repeat.
    if api.registry.knows(certificates.connection_key_of(request.token_key).hex()):
        raise RequestError("that key is already enrolled")
    device = Device(
        check_name(request.name),
        token_key=request.token_key,
        token_expires_at=time.time() + request.lasts_s,
        invited_by=member.key,
    )
    if revokes_others:
        people.revoke_all_devices(user)
    people.invite_device(user, device, time.time())
    api.audit(member, "replace-key" if revokes_others else "devices add", user.name, device.name)


def _user_meant(api: Api, member: Member, key: str | None) -> Member:
    """Returns the user whose devices a request is about. Only an admin may name another."""
    if key not in (None, member.key):
        require_role(member, ADMIN)
    elif member.role is not Role.USER:
        raise RequestError(
            f"only users have devices, and {member.name} is a pool's {member.role}; "
            "`harvester invite --role admin` makes a key for an admin's other machine"
        )
    return api.registry.own_user(key or member.key)


def _names_in_use(api: Api) -> set[str]:
    """Returns the names to which the site's settings or reservations give a share, a quota or machines."""
    config = api.views.scheduling_config
    names = {*config.users, *config.groups, *(each.holder for each in api.views.reservation_views())}
    return names.union(*(group.users for group in config.groups.values()))
