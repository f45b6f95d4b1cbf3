"""Notes which machines sleep, and wakes as many as the waiting tasks need."""

from collections.abc import Iterator
from ipaddress import IPv4Address, IPv4Network

from harvester.config.hours import Hours
from harvester.membership.selectors import matching
from harvester.model import Availability
from harvester.model.power import WiredInterface
from harvester.protocol.messages import Report
from harvester_coordinator.core.actions import Wake
from harvester_coordinator.core.agents import central_settings
from harvester_coordinator.core.agents.wake_plan import machines_needed
from harvester_coordinator.core.events import WakingConfigured
from harvester_coordinator.core.state.records import Machine, Sleep
from harvester_coordinator.core.state.site_state import SiteState
from harvester_coordinator.core.state.waking import WakeHistory, WakeUp

_REVIEW_EVERY_S = 2.0
_PACKETS_MAX = 3
_PACKET_EVERY_S = 30.0
_FIRST_GUEST_S = 30.0
_WORTH_WAKING_S = 300.0
"""A machine is woken only if it could then run guests for this long before its hours end."""
_BACKOFF_FIRST_S = 300.0
_BACKOFF_DOUBLINGS_MAX = 6
_AT_ONCE_MAX = 32
"""No more machines start up in one review, to spare the building's fuses."""
_RELAYS = 2


def configure(state: SiteState, event: WakingConfigured) -> None:
    state.waking.allowed = event.allowed
    state.waking.own_interfaces = event.own_interfaces
    _find_wakeable(state)


def note_report(state: SiteState, machine: Machine, report: Report, host: str) -> None:
    waking = state.waking
    wake_up = waking.wake_ups.get(machine.id)
    if report.sleep and not (machine.sleep and machine.sleep.notice == report.sleep):
        state.edit(machine).sleep = Sleep(state.wall_time, report.sleep, _interface_at(host, report))
        waking.wake_ups.pop(machine.id, None)
    elif machine.sleep and not report.sleep:
        if wake_up:
            wake_up.has_woken = True
            wake_up.until = state.now + machine.sleep.notice.ready_in_s + _FIRST_GUEST_S
            waking.histories.get(machine.id, WakeHistory()).has_failed = False
        state.edit(machine).sleep = None
    if wake_up and report.availability is Availability.AVAILABLE:
        wake_up.has_been_available = True
    if report.attempts and not report.sleep:
        waking.histories.pop(machine.id, None)


def review(state: SiteState) -> None:
    """Sends a packet for each sleeping machine that is needed, unless one has been sent too lately."""
    waking = state.waking
    if state.now < waking.reviewed_at + _REVIEW_EVERY_S:
        return
    waking.reviewed_at = state.now
    _end_wake_ups(state)
    if waking.allowed and waking.selected_from != state.machine_index.version:
        _find_wakeable(state)
    if not (waking.wakeable and state.queue):
        return
    sleepers = [machine for machine in state.own_machines() if _is_ready_to_be_woken(state, machine)]
    if not sleepers:
        return
    relays = _awake_interfaces(state)
    subnets = {each.subnet for each in (*waking.own_interfaces, *relays.values())}
    reachable = [machine for machine in sleepers if _is_on_any(subnets, machine)]
    due = [machine for machine in machines_needed(state, reachable) if _is_due_a_packet(state, machine)]
    for machine in due[:_AT_ONCE_MAX]:
        _send_packet(state, machine, relays)


def _find_wakeable(state: SiteState) -> None:
    """Applies the admin's selectors, since machines join and labels change, and tells the agents."""
    own = state.own_machines()
    infos = [machine.info for machine in own]
    names = {info.name for selector in state.waking.allowed for info in matching(selector, infos)}
    wakeable = {machine.id for machine in own if machine.info.name in names}
    for machine in sorted(wakeable ^ state.waking.wakeable):
        state.notify_agent(machine)
    state.waking.wakeable = wakeable
    state.waking.selected_from = state.machine_index.version


def _interface_at(host: str, report: Report) -> WiredInterface | None:
    """Returns the interface from which a report really came. An agent's word for any other is not taken."""
    return next((each for each in report.interfaces if each.address == host), None)


def _end_wake_ups(state: SiteState) -> None:
    waking = state.waking
    for machine, wake_up in list(waking.wake_ups.items()):
        if state.now >= wake_up.until:
            del waking.wake_ups[machine]
            if not wake_up.has_woken and machine in waking.histories:
                waking.histories[machine].has_failed = True
                state.machine_changes += 1


def _is_ready_to_be_woken(state: SiteState, machine: Machine) -> bool:
    if machine.sleep is None or machine.draining or machine.id not in state.waking.wakeable:
        return False
    history = state.waking.histories.get(machine.id)
    if history and state.now < history.next_at and machine.id not in state.waking.wake_ups:
        return False
    notice = machine.sleep.notice
    asleep_s = max(0.0, state.wall_time - machine.sleep.since)
    is_asleep = state.status_of(machine).availability is Availability.ASLEEP
    length_s = notice.ready_in_s + _WORTH_WAKING_S
    if not (is_asleep and notice.lends_from(asleep_s, length_s)):
        return False
    return _new_settings_allow(state, machine, notice.time_of_week_s + asleep_s, length_s)


def _new_settings_allow(state: SiteState, sleeper: Machine, time_of_week_s: float, length_s: float) -> bool:
    """A machine's notice knows nothing of what the admin has set since it fell asleep."""
    news = central_settings.unanswered(state, sleeper)
    if news.get("keep-awake", "").lower() == "false":
        return False
    return "hours" not in news or Hours.parse(news["hours"]).allow_throughout(time_of_week_s, length_s)


def _awake_interfaces(state: SiteState) -> dict[str, WiredInterface]:
    found = {}
    for machine in state.own_machines():
        session = state.sessions[machine.id]
        is_awake = not (machine.sleep or state.status_of(machine).availability.is_away)
        if is_awake and session.report and (interface := _interface_at(session.host, session.report)):
            found[machine.id] = interface
    return found


def _interface_of(sleeper: Machine) -> WiredInterface | None:
    return sleeper.sleep.interface if sleeper.sleep else None


def _neighbours(interface: WiredInterface, relays: dict[str, WiredInterface]) -> Iterator[str]:
    return (relay for relay, theirs in relays.items() if interface.is_on_the_subnet_of(theirs))


def _is_on_any(subnets: set[IPv4Network], sleeper: Machine) -> bool:
    interface = _interface_of(sleeper)
    if interface is None:
        return False
    address = IPv4Address(interface.address)
    return any(address in subnet for subnet in subnets)


def _is_due_a_packet(state: SiteState, sleeper: Machine) -> bool:
    wake_up = state.waking.wake_ups.get(sleeper.id)
    if wake_up is None:
        return True
    return wake_up.packets < _PACKETS_MAX and state.now >= wake_up.sent_at + _PACKET_EVERY_S


def _send_packet(state: SiteState, sleeper: Machine, relays: dict[str, WiredInterface]) -> None:
    waking = state.waking
    interface = _interface_of(sleeper)
    assert interface is not None
    history = waking.histories.setdefault(sleeper.id, WakeHistory())
    if sleeper.id not in waking.wake_ups:
        waking.wake_ups[sleeper.id] = WakeUp(until=state.now)
        history.next_at = state.now + _BACKOFF_FIRST_S * 2 ** min(history.count, _BACKOFF_DOUBLINGS_MAX)
        history.count += 1
        state.machine_changes += 1
    wake_up = waking.wake_ups[sleeper.id]
    is_near = any(map(interface.is_on_the_subnet_of, waking.own_interfaces))
    if not is_near:
        # Each try goes through other neighbours, in case one of them does not do as it is asked.
        neighbours = list(_neighbours(interface, relays))
        first = _RELAYS * (history.count * _PACKETS_MAX + wake_up.packets)
        for relay in dict.fromkeys(neighbours[(first + step) % len(neighbours)] for step in range(_RELAYS)):
            waking.relayed.setdefault(relay, []).append(interface)
            state.notify_agent(relay)
    wake_up.packets += 1
    wake_up.sent_at = state.now
    wake_up.until = state.now + 2 * _PACKET_EVERY_S
    waking.packets.append(Wake(sleeper.info.name, interface, is_relayed=not is_near))
