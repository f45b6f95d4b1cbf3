"""What the coordinator's core asks its shell to do."""

from msgspec import Struct

from harvester.model import ItemResult, Site
from harvester.model.power import WiredInterface
from harvester.protocol.messages import Orders, PastJob
from harvester_coordinator.core.state.item_ledger import ItemLedger
from harvester_coordinator.core.state.records import (
    CentralSetting,
    Deletion,
    Job,
    Machine,
    NumberBlock,
    Reservation,
    Task,
    Usage,
)
from harvester_coordinator.core.state.work import Work
from harvester_coordinator.gossip.packets import Fact, Packet

Record = CentralSetting | Job | Task | ItemLedger | Machine | Usage | Reservation | Deletion | NumberBlock


class Store(Struct, frozen=True):
    record: Record


class Erase(Struct, frozen=True):
    record: Record


class StoreResults(Struct, frozen=True):
    """Stores the results of items. The core then forgets them."""

    job: str
    results: list[ItemResult]


class Audit(Struct, frozen=True):
    """Adds news of a job to the audit record. Its detail holds no text from a user or an agent."""

    job: Job
    action: str
    detail: str
    machine: str


class StoreWork(Struct, frozen=True):
    work: Work


class StorePastJob(Struct, frozen=True):
    """Remembers a job that has just ended. The summary's name and command may still hold secrets."""

    job: Job
    summary: PastJob


class StoreMember(Struct, frozen=True):
    """Stores a member's entry that another coordinator has passed on."""

    fact: Fact


class Send(Struct, frozen=True):
    """Sends orders to an agent, but only once all that was stored before is durable."""

    machine: str
    orders: Orders


class SendGossip(Struct, frozen=True):
    site: Site
    packet: Packet


class Wake(Struct, frozen=True):
    """Wakes a machine. If the packet is relayed, an agent has been ordered to send it."""

    machine_name: str
    interface: WiredInterface
    is_relayed: bool


Action = (
    Store | Erase | StoreResults | Audit | StoreWork | StorePastJob | StoreMember | Send | SendGossip | Wake
)
