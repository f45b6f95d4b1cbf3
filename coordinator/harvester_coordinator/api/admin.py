"""Answers the requests about the pool as a whole: its machines, sites, users and reservations."""

import time

from harvester.errors import RequestError
from harvester.formatting.moments import format_moment
from harvester.formatting.text import some_of, suggestion
from harvester.model import Role
from harvester.model.views import ReservationView
from harvester.protocol import messages
from harvester.protocol.messages import Done
from harvester.version import __version__
from harvester_coordinator.api.access import ANYONE, SITES, USERS
from harvester_coordinator.api.context import Api, Routes
from harvester_coordinator.api.replies import Answer
from harvester_coordinator.core import events
from harvester_coordinator.membership.member_record import Member

routes = Routes()


@routes.add(messages.Drain, SITES)
def drain(api: Api, member: Member, request: messages.Drain) -> Answer:
    api.apply(events.Drained(request.machine, request.draining, member.role is Role.ADMIN))
    api.audit(member, "drain", request.machine, "" if request.draining else "--undo", machine=request.machine)
    return Done(api.views.drain_status(request.machine))


@routes.add(messages.Reload, SITES)
def reload(api: Api, member: Member, request: messages.Reload) -> Answer:
    note = api.reload(member.name)
    if unknown := _unknown_names(api):
        note += f"; the pool has no user or machine called {some_of(unknown)}"
    return Done(note)


@routes.add(messages.Reserve, SITES)
def reserve(api: Api, member: Member, request: messages.Reserve) -> Answer:
    users = (each.name for each in api.registry.members() if each.role in USERS)
    known = {*api.views.scheduling_config.groups, *users}
    if request.holder not in known:
        raise RequestError(
            f"there is no user or group {request.holder!r}; {suggestion(request.holder, known)}"
        )
    is_new = all(each.id != request.id for each in api.views.reservation_views())
    api.apply(
        events.Reserved(
            request.id,
            request.holder,
            request.start,
            request.end,
            time.time(),
            request.machines,
            request.count,
            by_admin=member.role is Role.ADMIN,
        )
    )
    made = [each for each in api.views.reservation_views() if each.id == request.id]
    if is_new:
        _audit_reservations(api, member, "reserve", made)
    return messages.Reservations(made)


@routes.add(messages.Unreserve, SITES)
def unreserve(api: Api, member: Member, request: messages.Unreserve) -> Answer:
    cancelled = [each for each in api.views.reservation_views() if each.id == request.id]
    api.apply(events.Unreserved(request.id, member.role is Role.ADMIN))
    _audit_reservations(api, member, "unreserve", cancelled)
    return Done()


@routes.add(messages.ListReservations, USERS)
def list_reservations(api: Api, member: Member, request: messages.ListReservations) -> Answer:
    return messages.Reservations(api.views.reservation_views())


@routes.add(messages.ListSites, USERS)
def list_sites(api: Api, member: Member, request: messages.ListSites) -> Answer:
    return messages.Sites(api.views.site_views())


@routes.add(messages.ListMachines, USERS)
def list_machines(api: Api, member: Member, request: messages.ListMachines) -> Answer:
    return messages.Machines(api.views.machine_views(), api.views.queue_views())


@routes.add(messages.ListUsers, USERS)
def list_users(api: Api, member: Member, request: messages.ListUsers) -> Answer:
    site = api.views.site
    own = (
        each
        for each in api.registry.members()
        if each.role in (Role.USER, Role.ADMIN) and each.site == site.id
    )
    names = [site.name, *(each.name for each in own if not api.registry.is_out(each))]
    return messages.Users(api.views.user_views(names))


@routes.add(messages.AskTime, ANYONE)
def tell_time(api: Api, member: Member, request: messages.AskTime) -> Answer:
    return messages.Time(time.time(), __version__)


def _audit_reservations(api: Api, member: Member, action: str, views: list[ReservationView]) -> None:
    """Makes an entry for each machine, so that `audit --machine` finds it."""
    for view in views:
        terms = f"for {view.holder} from {format_moment(view.start)} to {format_moment(view.end)}"
        for machine in view.machines:
            api.audit(member, action, view.id, f"{machine} {terms}", machine=machine)


def _unknown_names(api: Api) -> list[str]:
    """Lists the names in the settings that nobody has. They may join later, or be typing mistakes."""
    config = api.views.scheduling_config
    named = {*config.users, *config.queue_by_machine}
    named.update(user for group in config.groups.values() for user in group.users)
    known = {"*", *(each.name for each in api.registry.members())}
    known.update(each.info.name for each in api.views.own_machines())
    return sorted(named - known)
