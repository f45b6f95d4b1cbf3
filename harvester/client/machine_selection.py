"""Finds the machines that a command is about, and reaches the coordinator that each of them belongs to."""

import time
from collections.abc import Iterable, Sequence
from typing import TypeVar

from harvester.errors import HarvesterError
from harvester.formatting.units import count, format_duration
from harvester.membership import other_sites, selectors
from harvester.membership.connect import connect
from harvester.membership.member import MemberFolder
from harvester.model import Role
from harvester.model.views import MachineView
from harvester.protocol import messages
from harvester.protocol.transport import Endpoint

_Reply = TypeVar("_Reply", bound=messages.Reply)


def all_machines(folder: MemberFolder) -> list[MachineView]:
    with connect(folder.membership().endpoint) as channel:
        return channel.call(messages.ListMachines(), messages.Machines).machines


def find(folder: MemberFolder, wanted: Iterable[str]) -> list[MachineView]:
    """Returns the pool's machines that have these names or labels, or match these patterns.

    Two sites that were cut apart may have given out one name. It then means the machine of the member's site.
    """
    machines = all_machines(folder)
    own_site = folder.membership().name
    own_names = {each.name for each in machines if each.site == own_site}
    return selectors.select(
        wanted, [each for each in machines if each.site == own_site or each.name not in own_names]
    )


def describe(selector: str, machines: Sequence[MachineView]) -> str:
    """Says which machines a label or a pattern has matched. There is nothing to say of a name."""
    names = [machine.name for machine in machines]
    if names == [selector]:
        return ""
    return f"{selector} matches {count(len(names), 'machine')}: {', '.join(names)}"


def last_contact(machine: MachineView) -> str:
    if machine.last_contact is None:
        return "unknown"
    ago_s = round(time.time() - machine.last_contact)
    return f"{format_duration(ago_s)} ago" if ago_s > 0 else "now"


def names_by_site(machines: Iterable[MachineView]) -> dict[str, tuple[str, ...]]:
    names: dict[str, tuple[str, ...]] = {}
    for machine in machines:
        names[machine.site] = (*names.get(machine.site, ()), machine.name)
    return names


def ask_site(folder: MemberFolder, site: str, request: messages.Request, expected: type[_Reply]) -> _Reply:
    """Asks the coordinator of that name. Only the admin can reach another, so the others ask their own."""

    def ask(endpoint: Endpoint) -> _Reply:
        with connect(endpoint) as channel:
            return channel.call(request, expected)

    member = folder.membership()
    return other_sites.at(folder, site if member.role is Role.ADMIN else member.name, ask)


def agents_to_revoke(word: str, at: Endpoint) -> list[MachineView]:
    """Returns the machines that a label or a pattern matches, or none if the word names one member.

    A machine whose agent runs on a coordinator's key is left out, since that would shut out its whole site.
    """
    with connect(at) as channel:
        members = channel.call(messages.ListMembers(), messages.Members).members
        machines = channel.call(messages.ListMachines(), messages.Machines).machines
    if any(each.name == word for each in members):
        if any(word in each.labels for each in machines):
            raise HarvesterError(
                f"{word} is both a member and a label; "
                "give the member's key from `harvester members`, or a pattern of the machines' names"
            )
        return []
    agents = {each.name for each in members if each.role is Role.AGENT and not each.revoked}
    return selectors.matching(word, [each for each in machines if each.name in agents])
