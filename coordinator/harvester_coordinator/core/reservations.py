"""Reserves machines for a user or a group. Nothing else in the core goes by the date and the hour."""

from harvester.errors import ErrorCode, RequestError
from harvester.formatting.units import count
from harvester_coordinator.core.events import Reserved
from harvester_coordinator.core.placement.known_machines import machine_named
from harvester_coordinator.core.state.records import Machine, Reservation
from harvester_coordinator.core.state.site_state import SiteState
from harvester_coordinator.scheduling.reservations import NodeReservation

_RESERVATIONS_MAX = 1000


def make(state: SiteState, event: Reserved) -> None:
    if event.id in state.reservations:
        return
    if event.end <= max(event.start, event.wall_time):
        raise RequestError("that reservation would be over already; give a later --start")
    if len(state.reservations) >= _RESERVATIONS_MAX:
        raise RequestError(f"the site is at its limit of {_RESERVATIONS_MAX} reservations")
    overlapping = (
        each for each in state.reservations.values() if each.start < event.end and event.start < each.end
    )
    taken = {machine: each.id for each in overlapping for machine in each.machines}
    named = [machine_named(state, name) for name in dict.fromkeys(event.machines)]
    machines = named or _pick(state, event.count, taken)
    for machine in machines:
        if machine.lender:
            raise RequestError(f"{machine.info.name} is at another site, and can be reserved only there")
        if machine.id in taken:
            raise RequestError(f"{machine.info.name} is part of reservation {taken[machine.id]} then")
    keys = [machine.id for machine in machines]
    state.add_reservation(Reservation(event.id, event.holder, keys, event.start, event.end, event.by_admin))
    review(state, event.wall_time)


def cancel(state: SiteState, name: str, *, by_admin: bool) -> None:
    if name not in state.reservations:
        raise RequestError(f"there is no reservation {name!r}; `harvester reservations` lists them")
    if state.reservations[name].by_admin and not by_admin:
        raise RequestError(
            f"reservation {name} is the pool's admin's, who alone can cancel it", ErrorCode.DENIED
        )
    state.remove_reservation(name)
    review(state, state.wall_time)


def review(state: SiteState, wall_time: float) -> None:
    """Drops the reservations that are over, and gives the rest to the scheduler in its own clock."""
    offset_s = wall_time - state.now
    in_scheduler = state.scheduler.reservations
    for over in [each for each in state.reservations.values() if each.end <= wall_time]:
        state.remove_reservation(over.id)
    if state.reservations or in_scheduler.by_node:
        state.request_placement()
    in_scheduler.replace(
        NodeReservation(each.holder, tuple(each.machines), each.start - offset_s, each.end - offset_s)
        for each in state.reservations.values()
    )
    for machine in in_scheduler.by_node:
        session = state.sessions.get(machine)
        if session and session.report and session.report.foreign_attempts:
            state.notify_agent(machine)


def _pick(state: SiteState, wanted: int, taken: dict[str, str]) -> list[Machine]:
    """Picks dedicated machines first, since no reservation binds a desktop's owner."""

    def drawbacks(machine: Machine) -> tuple[bool, bool, int]:
        is_away = state.status_of(machine).availability.is_away
        return is_away, not machine.info.dedicated, len(state.sessions[machine.id].tasks)

    of_queues = state.scheduler.config.queue_by_machine
    free = [
        each
        for each in state.own_machines()
        if each.id not in taken and each.info.name not in of_queues and not each.draining
    ]
    if len(free) < wanted:
        raise RequestError(f"only {count(len(free), 'machine')} can be reserved then; lower --nodes")
    return sorted(free, key=drawbacks)[:wanted]
