"""Drains a machine, through the coordinator of whichever site it belongs to."""

from harvester.membership import other_sites
from harvester.membership.connect import connect
from harvester.membership.member import MemberFolder
from harvester.model import Role
from harvester.protocol import messages
from harvester.protocol.transport import Endpoint


def drain(folder: MemberFolder, name: str, *, undo: bool) -> str:
    """Starts or ends a drain, and returns a sentence about where it stands."""

    def tell(endpoint: Endpoint) -> str:
        with connect(endpoint) as channel:
            return channel.call(messages.Drain(name, draining=not undo), messages.Done).note

    member = folder.membership()
    with connect(member.endpoint) as channel:
        machines = channel.call(messages.ListMachines(), messages.Machines).machines
    theirs = [view.site for view in machines if view.name == name]
    is_elsewhere = member.role is Role.ADMIN and theirs and member.name not in theirs
    return other_sites.at(folder, theirs[0] if is_elsewhere else member.name, tell)
