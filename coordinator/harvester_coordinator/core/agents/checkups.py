"""Passes the admin's `harvester doctor` on to machines, and keeps their answers until they are collected."""

from collections.abc import Iterable

from harvester.model.views import Finding
from harvester.protocol.messages import Checkup
from harvester_coordinator.core.events import CheckupAsked
from harvester_coordinator.core.placement.known_machines import own_machines_named
from harvester_coordinator.core.state.site_state import SiteState
from harvester_coordinator.core.state.transient import AgentSession

_KEPT_MAX = 4


def ask(state: SiteState, event: CheckupAsked) -> None:
    for machine in own_machines_named(state, event.machine_names):
        checkups = state.sessions[machine.id].checkups
        if event.id not in checkups:
            checkups[event.id] = None
            state.notify_agent(machine.id)
        if len(checkups) > _KEPT_MAX:
            del checkups[next(iter(checkups))]


def unanswered(session: AgentSession) -> str:
    """Returns the id of the oldest request that the agent has yet to answer, if there is one."""
    return next((key for key, findings in session.checkups.items() if findings is None), "")


def note_answer(session: AgentSession, checkup: Checkup | None) -> None:
    if checkup and checkup.id in session.checkups:
        session.checkups[checkup.id] = checkup.findings


def answers(state: SiteState, checkup_id: str, names: Iterable[str]) -> dict[str, tuple[Finding, ...]]:
    return {
        machine.info.name: findings
        for machine in own_machines_named(state, names)
        if (findings := state.sessions[machine.id].checkups.get(checkup_id)) is not None
    }
