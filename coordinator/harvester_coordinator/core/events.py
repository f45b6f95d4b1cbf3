"""All that can happen to a coordinator's core.

Where an event has the field `admin`, that is the admin's name if the admin is acting on another user's job.
"""

from msgspec import Struct

from harvester.model import (
    AttemptKey,
    ItemResult,
    JobSpec,
    MergedOutput,
    MigrationMode,
    Signal,
    Snapshot,
    Sweep,
)
from harvester.model.power import WiredInterface
from harvester.protocol.messages import GetBatch, Report
from harvester_checkpoint.store.blobs import Blob
from harvester_coordinator.gossip.packets import Fact, Packet
from harvester_coordinator.scheduling.config import SchedulingConfig

# These are a user's commands.


class NumbersReserved(Struct, frozen=True):
    """A user takes the next free numbers."""

    user: str
    count: int


class Submitted(Struct, frozen=True):
    user: str
    user_name: str
    key: str
    spec: JobSpec
    wall_time: float
    notify: tuple[str, ...] = ()
    parents_results: dict[str, list[ItemResult]] = {}
    """These are the results that its parents' items have so far, as far as its conditions depend on them."""


class Cancelled(Struct, frozen=True):
    job: str
    admin: str = ""


class TasksCancelled(Struct, frozen=True):
    job: str
    labels: Sweep
    admin: str = ""


class InputsClosed(Struct, frozen=True):
    job: str
    inputs: Blob | None


class Signalled(Struct, frozen=True):
    job: str
    key: str
    signal: Signal
    labels: Sweep | None = None


class Held(Struct, frozen=True):
    job: str
    by: str
    by_force: bool = False
    admin: str = ""


class Released(Struct, frozen=True):
    job: str
    restart: bool
    admin: str = ""


class Retried(Struct, frozen=True):
    job: str
    key: str
    items: list[int]
    """These are all of the job's items that have ended and are not done."""
    admin: str = ""


class MoveAsked(Struct, frozen=True):
    job: str
    to: str | None
    way: MigrationMode = MigrationMode.AUTO


class Received(Struct, frozen=True):
    """The job's own user has brought back its final result."""

    job: str
    is_in_place: bool = False


class Forgotten(Struct, frozen=True):
    job: str
    by: str = ""


class RoomNeeded(Struct, frozen=True):
    """These overdue jobs must be deleted for their user to stay within the quota."""

    user: str
    jobs: list[str]


class NoticeTried(Struct, frozen=True):
    """The shell has tried to send one of a job's notices."""

    job: str
    number: int
    origin: str
    """This names the destination, without its URL's secrets."""
    failure: str = ""
    is_hopeless: bool = False


# These come from agents.


class Reported(Struct, frozen=True):
    machine: str
    report: Report
    host: str = ""
    """The report came from this address."""


class SnapshotCommitted(Struct, frozen=True):
    """Every byte of a snapshot is durably on the home's disk."""

    key: AttemptKey
    snapshot: Snapshot
    digest: str = ""
    """For a replica, this is the digest of its stdout and files."""


# These concern the items of arrays and executors.


class BatchReturned(Struct, frozen=True):
    """A batch worker has handed in results, whose files are on the home's disk."""

    request: GetBatch


class BatchRequested(Struct, frozen=True):
    """A batch worker wants items. Afterwards it has a batch, is dismissed, or is noted as idle."""

    key: AttemptKey
    wants: int


class CallsSubmitted(Struct, frozen=True):
    """An executor has called, with `count` new calls. It has `total` in all, whether sent or not."""

    job: str
    total: int
    count: int = 0
    is_last: bool = False


class OutputsMerged(Struct, frozen=True):
    job: str
    round: int
    merged_output: MergedOutput
    damage: str = ""


# These come from the admin, and from the site's settings.


class Drained(Struct, frozen=True):
    machine_name: str
    draining: bool
    by_admin: bool = True


class Labelled(Struct, frozen=True):
    machine_names: tuple[str, ...]
    label: str
    remove: bool = False


class SettingChanged(Struct, frozen=True):
    name: str
    value: str | None
    """This is the setting's new text, or None if the admin has unset it."""
    label: str | None = None


class CheckupAsked(Struct, frozen=True):
    id: str
    machine_names: tuple[str, ...]


class Revoked(Struct, frozen=True):
    member: str
    is_a_site: bool = False


class UserSuspended(Struct, frozen=True):
    """A user's jobs are to be held for this reason. Without a reason, they are released again."""

    user: str
    reason: str


class Reserved(Struct, frozen=True):
    id: str
    holder: str
    start: float
    end: float
    wall_time: float
    machines: tuple[str, ...] = ()
    count: int = 0
    by_admin: bool = True


class Unreserved(Struct, frozen=True):
    id: str
    by_admin: bool = True


class ResourceCounted(Struct, frozen=True):
    resource: str
    free: int | str
    """This is the number that the resource's command printed, or what went wrong with it."""


class WakingConfigured(Struct, frozen=True):
    allowed: tuple[str, ...]
    own_interfaces: tuple[WiredInterface, ...]


class ConfigReloaded(Struct, frozen=True):
    scheduling_config: SchedulingConfig


# These come from the clock, and from other coordinators.


class Tick(Struct, frozen=True):
    wall_time: float | None = None
    """With None, the core's own clock stands for the wall clock."""


class GossipReceived(Struct, frozen=True):
    site: str
    packet: Packet


class MemberAdded(Struct, frozen=True):
    """The member registry has an entry that the other coordinators must have too."""

    fact: Fact
    is_new: bool


JobEvent = (
    Submitted
    | Cancelled
    | TasksCancelled
    | InputsClosed
    | Signalled
    | Held
    | Released
    | Retried
    | MoveAsked
    | Received
    | Forgotten
    | RoomNeeded
)
ItemEvent = BatchReturned | BatchRequested | CallsSubmitted | OutputsMerged
SiteEvent = (
    Drained
    | Labelled
    | SettingChanged
    | CheckupAsked
    | Revoked
    | UserSuspended
    | Reserved
    | Unreserved
    | ResourceCounted
    | ConfigReloaded
    | WakingConfigured
)
Event = (
    JobEvent
    | NumbersReserved
    | NoticeTried
    | ItemEvent
    | SiteEvent
    | Reported
    | SnapshotCommitted
    | Tick
    | GossipReceived
    | MemberAdded
)
