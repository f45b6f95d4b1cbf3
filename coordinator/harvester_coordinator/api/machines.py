"""Answers the requests by which the admin looks after the site's machines."""

from harvester.config import central
from harvester.membership.selectors import check_label
from harvester.protocol import messages
from harvester.protocol.messages import Done
from harvester_coordinator.api.access import ADMIN, SITES
from harvester_coordinator.api.context import Api, Routes
from harvester_coordinator.api.replies import Answer
from harvester_coordinator.core import events
from harvester_coordinator.membership.member_record import Member

routes = Routes()


@routes.add(messages.Label, SITES)
def label(api: Api, member: Member, request: messages.Label) -> Answer:
    api.apply(events.Labelled(request.machines, check_label(request.label), request.remove))
    change = f"{request.label} --remove" if request.remove else request.label
    for machine in request.machines:
        api.audit(member, "label", machine, change, machine=machine)
    return Done()


@routes.add(messages.ChangeSetting, SITES)
def change_setting(api: Api, member: Member, request: messages.ChangeSetting) -> Answer:
    if request.value is not None:
        central.parse(request.name, request.value)
    if request.label is not None:
        check_label(request.label)
    api.apply(events.SettingChanged(request.name, request.value, request.label))
    scope = "for the pool" if request.label is None else f"for the label {request.label}"
    if request.value is None:
        api.audit(member, "config unset", request.name, scope)
    else:
        api.audit(member, "config set", request.name, f"{request.value} {scope}")
    return Done()


@routes.add(messages.ListSettings, SITES)
def list_settings(api: Api, member: Member, request: messages.ListSettings) -> Answer:
    return messages.Settings(api.views.setting_views())


@routes.add(messages.Examine, ADMIN)
def examine(api: Api, member: Member, request: messages.Examine) -> Answer:
    api.apply(events.CheckupAsked(request.id, request.machines))
    findings = api.views.checkups(request.id, request.machines)
    for machine in findings:
        api.audit(member, "doctor", machine, machine=machine)
    return messages.Examined(findings)
