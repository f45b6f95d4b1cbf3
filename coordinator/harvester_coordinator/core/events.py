"""What can happen to a home, and what it can do about it."""

from msgspec import Struct

from harvester.messages import Orders, Report
from harvester.model import JobSpec, Parcel, RunKey, Way
from harvester_coordinator.core.records import Job, Machine, Task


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


class Tick(Struct, frozen=True):
    pass


Event = (
    Submitted | Reported | Sealed | Cancelled | Released | Forgotten | MoveAsked | Drained | Revoked | Tick
)
Record = Job | Task | Machine


class Store(Struct, frozen=True):
    record: Record


class Erase(Struct, frozen=True):
    record: Record


class Send(Struct, frozen=True):
    """Only once every earlier `Store` and `Erase` is durable."""

    machine: str
    orders: Orders


Action = Store | Erase | Send
