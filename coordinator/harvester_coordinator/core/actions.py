"""What the coordinator's core asks its shell to do."""

from msgspec import Struct

from harvester.model import ItemResult, Site
from harvester.protocol.messages import Orders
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


Action = Store | Erase | StoreResults | StoreMember | Send | SendGossip
