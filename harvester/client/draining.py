"""Drains machines, through the coordinator of whichever site each belongs to."""

from collections.abc import Iterable, Iterator

from harvester.client.machine_selection import ask_site
from harvester.membership.member import MemberFolder
from harvester.model.views import MachineView
from harvester.protocol import messages


def drain(folder: MemberFolder, machines: Iterable[MachineView], *, undo: bool) -> Iterator[str]:
    """Starts or ends the drain of each machine in turn, and yields a sentence about where that stands."""
    for machine in machines:
        request = messages.Drain(machine.name, draining=not undo)
        yield ask_site(folder, machine.site, request, messages.Done).note
