"""What can happen to a home, and what it can do about it."""

from msgspec import Struct

from harvester.messages import Orders, Report
from harvester.model import JobSpec, Parcel, RunKey, Site, Way
from harvester_coordinator.core.records import Job, Machine, Task
from harvester_coordinator.gossip.words import Fact, Packet


class Submitted(Struct, frozen=True):
    user: str
    user_name: str
    key: str
    spec: JobSpec
    wall_time: float


class Reported(Struct, frozen=True):
    machine: str
    report: Report


class Sealed(Struct, frozen=True):
    """Every byte of the parcel is on the home's disk."""

    run: RunKey
    parcel: Parcel


class Cancelled(Struct, frozen=True):
    job: str


class Released(Struct, frozen=True):
    job: str
    restart: bool


class Forgotten(Struct, frozen=True):
    job: str


class MoveAsked(Struct, frozen=True):
    job: str
    to: str | None
    way: Way = Way.AUTO


class Drained(Struct, frozen=True):
    machine_name: str
    draining: bool


class Revoked(Struct, frozen=True):
    member: str
    is_a_site: bool = False


class Tick(Struct, frozen=True):
    pass


class Heard(Struct, frozen=True):
    site: str
    packet: Packet


class Vouched(Struct, frozen=True):
    """An entry of the roster, for the other coordinators to have too."""

    fact: Fact
    is_new: bool


JobEvent = Submitted | Sealed | Cancelled | Released | Forgotten | MoveAsked
Event = JobEvent | Reported | Drained | Revoked | Tick | Heard | Vouched
Record = Job | Task | Machine


class Store(Struct, frozen=True):
    record: Record


class Erase(Struct, frozen=True):
    record: Record


class Send(Struct, frozen=True):
    """Only once every earlier `Store` and `Erase` is durable."""

    machine: str
    orders: Orders


class Tell(Struct, frozen=True):
    site: Site
    packet: Packet


class Learn(Struct, frozen=True):
    """An entry of the roster that another coordinator has passed on."""

    fact: Fact


Action = Store | Erase | Send | Tell | Learn
