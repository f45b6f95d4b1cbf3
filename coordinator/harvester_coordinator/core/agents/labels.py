"""Gives labels to the site's machines, and takes them away."""

from harvester.errors import RequestError
from harvester.model.machine import LABELS_MAX
from harvester_coordinator.core.events import Labelled
from harvester_coordinator.core.placement.known_machines import own_machines_named
from harvester_coordinator.core.state.site_state import SiteState


def change(state: SiteState, event: Labelled) -> None:
    label = event.label
    machines = own_machines_named(state, event.machine_names)
    if event.remove:
        for machine in machines:
            state.set_labels(machine, set(machine.info.labels) - {label})
        return
    if any(machine.info.name == label for machine in state.own_machines()):
        raise RequestError(f"a machine is called {label}, so that cannot be a label too; choose another")
    for machine in machines:
        if len({*machine.info.labels, label}) > LABELS_MAX:
            raise RequestError(f"{machine.info.name} has {LABELS_MAX} labels already; --remove one first")
    for machine in machines:
        state.set_labels(machine, {*machine.info.labels, label})
