"""Keeps the settings that the admin has made for the agents, and works out those of each machine.

A label's value goes before the pool's. Of two labels' values, the one that was set later counts.
"""

from harvester.errors import RequestError
from harvester.model.central_settings import MachineSettingView, SettingStatus, SettingValues, SettingView
from harvester_coordinator.core.events import SettingChanged
from harvester_coordinator.core.state.records import CentralSetting, Machine
from harvester_coordinator.core.state.site_state import SiteState

_SETTINGS_MAX = 1000


def change(state: SiteState, event: SettingChanged) -> None:
    settings = state.central_settings
    number = 1 + max((each.number for each in settings.values()), default=0)
    setting = CentralSetting(event.name, event.label, event.value or "", number)
    machines = state.own_machines()
    if event.value is None:
        if setting.id in settings:
            state.remove_central_setting(setting)
    elif any(machine.info.name == event.label for machine in machines):
        raise RequestError(
            f"{event.label} is a machine; give it a label with `harvester label`, and name that instead"
        )
    elif setting.id not in settings and len(settings) >= _SETTINGS_MAX:
        raise RequestError(f"the site has {_SETTINGS_MAX} settings already; unset some")
    else:
        state.add_central_setting(setting)
    for machine in machines:
        if event.label in (None, *machine.info.labels):
            state.notify_agent(machine.id)


def values_for(state: SiteState, machine: Machine) -> SettingValues:
    return tuple(sorted((each.name, each.value) for each in _in_force(state, machine)))


def unanswered(state: SiteState, machine: Machine) -> dict[str, str]:
    """Returns the machine's values of which it has not heard yet, by their settings' names."""
    answered = {(answer.name, answer.value) for answer in machine.settings}
    return dict(each for each in values_for(state, machine) if each not in answered)


def views(state: SiteState) -> list[SettingView]:
    by_id = {
        key: SettingView(each.name, each.value, each.label, state.site.name, [])
        for key, each in sorted(state.central_settings.items())
    }
    for machine in sorted(state.own_machines(), key=lambda machine: machine.info.name):
        answers = {(answer.name, answer.value): answer for answer in machine.settings}
        for setting in _in_force(state, machine):
            view = MachineSettingView(machine.info.name, SettingStatus.PENDING)
            if answer := answers.get((setting.name, setting.value)):
                view = MachineSettingView(machine.info.name, answer.status, answer.detail)
            by_id[setting.id].machines.append(view)
    return list(by_id.values())


def _in_force(state: SiteState, machine: Machine) -> list[CentralSetting]:
    if machine.lender:
        return []
    labels = {None, *machine.info.labels}
    applicable = (each for each in state.central_settings.values() if each.label in labels)
    weakest_first = sorted(applicable, key=lambda each: (each.label is not None, each.number))
    return list({each.name: each for each in weakest_first}.values())
