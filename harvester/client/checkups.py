"""Has machines of the pool run the checks of `harvester doctor`, and collects what they find."""

import secrets
import time
from collections.abc import Sequence

from harvester.client.machine_selection import ask_site, last_contact, names_by_site
from harvester.membership.member import MemberFolder
from harvester.model import Availability
from harvester.model.views import Finding, MachineView
from harvester.protocol import messages

_PATIENCE_S = 60.0
"""A machine whose package index does not answer needs most of this time for its checks."""
_LOOK_EVERY_S = 0.25


def examine(folder: MemberFolder, machines: Sequence[MachineView]) -> dict[str, list[Finding]]:
    """Returns the findings by machine. One that is off, or does not answer, gets a failure that says so."""
    checkup_id = secrets.token_hex(8)
    deadline = time.monotonic() + _PATIENCE_S
    answers: dict[str, tuple[Finding, ...]] = {}
    waiting = [machine for machine in machines if not machine.state.is_away]
    while waiting and time.monotonic() < deadline:
        for site, names in names_by_site(waiting).items():
            answers |= ask_site(folder, site, messages.Examine(checkup_id, names), messages.Examined).findings
        if waiting := [machine for machine in waiting if machine.name not in answers]:
            time.sleep(_LOOK_EVERY_S)
    return {
        machine.name: [_state(machine), *answers[machine.name]]
        if machine.name in answers
        else [_off(machine)]
        for machine in machines
    }


def _state(machine: MachineView) -> Finding:
    """Gives the state as every member may see it, since the agent's own words tell what the owner does."""
    lends = machine.state in (Availability.AVAILABLE, Availability.OWNER)
    return Finding("agent", True, f"{machine.name}: {machine.state} ({machine.reason})", is_warning=not lends)


def _off(machine: MachineView) -> Finding:
    why = machine.reason if machine.state.is_away else "it does not answer"
    detail = f"{machine.name} cannot be asked ({why}); last contact: {last_contact(machine)}"
    if machine.failing_checks:
        detail += f"; failing then: {', '.join(machine.failing_checks)}"
    return Finding("agent", False, detail, "wake it or turn it on; if it is on, run `harvester doctor` there")
