"""All that can happen to an agent's core."""

from typing import NamedTuple

from msgspec import Struct

from harvester.config.hours import Hours
from harvester.model import AttemptEnd, AttemptKey, PackageSources, RunUsage, Site, Snapshot
from harvester.model.central_settings import SettingAnswer
from harvester.model.power import WiredInterface
from harvester.protocol.messages import Assignment, Checkup, Orders, TransferProgress
from harvester_agent.core.policy import AgentPolicy
from harvester_agent.core.reasons import LendingStatus
from harvester_agent.core.sensor_events import Input as Input
from harvester_agent.core.sensor_events import SensorHealth as SensorHealth


class RecoveryRecord(Struct, frozen=True):
    """What to tell an attempt's home if the agent dies now.

    It stays on disk until the home has recorded the end.
    """

    assignment: Assignment
    ending: AttemptEnd
    snapshot: Snapshot | None = None
    lossless: bool = False
    usage: RunUsage | None = None
    """This is set once the attempt has ended."""


# The desktop


class Measured(NamedTuple):
    """What a job's own processes have used so far."""

    cpu_s: float = 0.0
    peak_memory_bytes: int = 0
    wanted_cpu_s: float = 0.0
    joules: float | None = None


class ResourceUsage(Struct, frozen=True):
    memory_bytes: int = 0
    processes: int = 0
    disk_bytes: int = 0
    saving_bytes: int = 0
    """While the job is being saved or loaded, it holds this much more than `memory_bytes`."""
    disk_was_full: bool = False
    """The disk has been full at some moment when the guest could have been writing to it."""
    used_bytes: int = 0
    """The user is shown this. Unlike `memory_bytes`, it never counts a shared page for each process."""
    measured: Measured | None = None
    asks_to_restart: bool = False
    """The job has created its restart file."""


class Sampled(Struct, frozen=True):
    sensors: tuple[SensorHealth, ...] = ()
    foreign_cores: float = 0.0
    """This is the load that is neither the agent's nor its guests'."""
    memory_is_short: bool = False
    disk_is_short: bool = False
    owners_gpus: frozenset[int] = frozenset()
    usage: dict[AttemptKey, ResourceUsage] = {}
    local_s: float | None = None
    """This is the local time, counted from the start of some Monday."""
    cache_can_free_disk: bool = False
    cpu_is_short: bool = False
    """Other programs leave less than half of a core free."""


class SampleOverdue(Struct, frozen=True):
    """A sample was asked for and has not come, so the last one is too old to admit a guest by."""


class CacheChanged(Struct, frozen=True):
    data_hints: dict[str, frozenset[int]]
    """This gives, for each home, the numbers that stand for its data in the cache."""


class Vetoed(Struct, frozen=True):
    """One of the owner's rules forbids lending or, with None, none does any more."""

    veto: LendingStatus | None


class Resized(Struct, frozen=True):
    cpus: int
    memory_bytes: int


class SourcesChecked(Struct, frozen=True):
    sources: PackageSources


class EvictAllRequested(Struct, frozen=True):
    """The owner wants every guest gone."""


class PowerConditions(Struct, frozen=True):
    may_keep_awake: bool = False
    """The rules let guests keep the machine awake, and it is on mains power."""
    hours: tuple[Hours, ...] = ()
    """The machine lends at the times that all of these allow."""
    interfaces: tuple[WiredInterface, ...] = ()
    has_busy_program: bool = False
    """This is looked for outside the hours too, when the machine's state does not show it."""


class Sleeping(Struct, frozen=True):
    pass


class Woke(Struct, frozen=True):
    pass


class Paused(Struct, frozen=True):
    until: float
    private_reason: str


class Resumed(Struct, frozen=True):
    pass


class Upgrading(Struct, frozen=True):
    """The machine is wanted empty for an upgrade, or no longer is."""

    is_under_way: bool


class Reconfigured(Struct, frozen=True):
    """The coordinator's settings have been put in force, as far as the machine allows."""

    policy: AgentPolicy
    cpus: int
    memory_bytes: int
    takes_gangs: bool
    answers: tuple[SettingAnswer, ...]


class ChecksRun(Struct, frozen=True):
    """The agent has run its regular checks, of which these have failed."""

    failing: tuple[str, ...]


class Examined(Struct, frozen=True):
    checkup: Checkup


class Stopping(Struct, frozen=True):
    pass


class Tick(Struct, frozen=True):
    pass


# The homes


class Connected(Struct, frozen=True):
    home: str


class Disconnected(Struct, frozen=True):
    home: str


class Dismissed(Struct, frozen=True):
    """The home will take nothing more from this machine."""

    home: str


class Ordered(Struct, frozen=True):
    home: str
    orders: Orders


# The attempts


class Recovered(Struct, frozen=True):
    recovery_record: RecoveryRecord
    site: Site | None = None
    """This is the attempt's home, unless that is the machine's own coordinator."""


class AttemptEvent(Struct, frozen=True):
    key: AttemptKey


class Fetched(AttemptEvent, frozen=True):
    pass


class CaughtUp(AttemptEvent, frozen=True):
    """A prepared attempt has fetched this checkpoint, and could start from it at once."""

    checkpoint: Snapshot | None
    port: int = 0


class RuntimeReady(AttemptEvent, frozen=True):
    """The job has its state, so it can be saved and has work to lose."""

    is_transparent: bool = False
    has_safe_points: bool = True
    """The job can be saved only at certain places in its code, so a request may go unanswered."""


class Probed(AttemptEvent, frozen=True):
    """A service's probe has been tried, and the job was at work throughout."""

    failure: str
    """This is empty if the probe has passed."""


class CheckpointStats(Struct, frozen=True):
    """Describes the size and the cost of one checkpoint."""

    size_bytes: int = 0
    new_bytes: int = 0
    """The checkpoint before this one lacks this many of its bytes."""
    took_s: float = 0.0
    is_first: bool = False


class SavingBegan(AttemptEvent, frozen=True):
    """The job's own work has stopped, so that it can be saved."""


class SavingEnded(AttemptEvent, frozen=True):
    """Saving no longer keeps the job from its work, whatever has come of it."""


class Forked(AttemptEvent, frozen=True):
    """The job runs on while a copy of it is saved."""


class Saved(AttemptEvent, frozen=True):
    snapshot: Snapshot
    stats: CheckpointStats = CheckpointStats()
    runs_on: bool = False
    """If this is false, the job stands still until it is told to proceed."""


class SaveFailed(AttemptEvent, frozen=True):
    why: str


class WaitsForRoom(SaveFailed, frozen=True):
    """The home has no room for a snapshot, whose upload is tried again and again."""


class Ended(AttemptEvent, frozen=True):
    """None of the attempt's processes is left."""

    ending: AttemptEnd
    measured: Measured | None = None


class Transferring(AttemptEvent, frozen=True):
    """A long upload or download has advanced or, with None, is over."""

    progress: TransferProgress | None


class Uploaded(AttemptEvent, frozen=True):
    number: int
    sent_bytes: int = 0
    instead: Snapshot | None = None
    """If the upload was without memory, this is what the home has."""


class UploadFailed(AttemptEvent, frozen=True):
    number: int
    why: str
    lacks_room: bool = False
    """The home's disk or the user's quota is full, which may pass."""


AvailabilityEvent = Input | SensorHealth | Sampled | SampleOverdue | Paused | Resumed | Vetoed
MachineEvent = (
    Resized | SourcesChecked | EvictAllRequested | Sleeping | Woke | Upgrading | Stopping | PowerConditions
)
UpkeepEvent = Reconfigured | ChecksRun | Examined
HomeEvent = Connected | Disconnected | Dismissed | Ordered
Event = (
    AvailabilityEvent
    | MachineEvent
    | UpkeepEvent
    | CacheChanged
    | Tick
    | HomeEvent
    | Recovered
    | AttemptEvent
)
