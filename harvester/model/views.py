"""The objects that listings show. `--json` prints them as they are, so their fields are a public promise."""

from typing import Literal

from msgspec import Struct

from harvester.model import Availability, EndReason, Health, MigrationMode, Role, State


class AttemptView(Struct, frozen=True):
    machine: str
    ended_by: EndReason | None
    checkpoints: int
    started_at: float | None = None
    ended_at: float | None = None
    run_s: float | None = None
    cpu_s: float | None = None
    peak_memory_bytes: int | None = None


class EventView(Struct, frozen=True):
    at: float | None
    """This is None for what was stored before events had times."""
    kind: str
    """This is `submitted`, `ended`, or the name of a class of `harvester.model.history` in snake case."""
    text: str


class MigrationView(Struct, frozen=True):
    source: str
    destination: str
    way: MigrationMode
    rounds: int
    bytes: int
    """The source sent this many."""
    downtime_s: float | None
    """This is None until the job is at work again, or if its source could not say when it stopped."""


class CopyView(Struct, frozen=True):
    copy: int
    state: State
    machine: str | None
    healthy: bool
    """The copy is at work, and has passed its latest probe if it has any."""
    restarts: int
    last_failure: str | None


class JobView(Struct, frozen=True):
    id: str
    name: str
    user: str
    state: State
    reason: str
    exit_code: int | None
    submitted_at: float
    tasks: dict[State, int]
    attempts: list[AttemptView]
    moves: list[MigrationView] = []
    checkpoint_method: str | None = None
    """This names the method of the job's last checkpoint, or is None if it has had none."""
    image: str | None = None
    """This is the digest to which the job's container image was pinned."""
    command: tuple[str, ...] = ()
    folder: str | None = None
    """The job was submitted from this folder."""
    cpus: int = 1
    """Each task has asked for this many."""
    memory_bytes: int | None = None
    """Each task has asked for this much, if the job says."""
    started_at: float | None = None
    ended_at: float | None = None
    run_s: float | None = None
    """This and `cpu_s` are sums over all attempts of all tasks, and None until one has been measured."""
    cpu_s: float | None = None
    peak_memory_bytes: int | None = None
    """This is the most that any one task has used."""
    hint: str = ""
    """If the job is done, and had asked for far more memory or cpus than it used, this says so."""
    events: list[EventView] | None = None
    """These run from the job's submission to its end. A listing of many jobs has None here."""
    copies: list[CopyView] = []
    """This is empty unless the job is a service."""
    number: int | None = None
    """A job that came from a batch file has this as a second id."""
    tags: dict[str, str] = {}
    """The program that submitted the job has noted these."""
    queue: str = "default"
    time_limit_s: float | None = None
    gpus: int = 0
    nodes: int = 1
    at_once: int | None = None
    """At most this many of an array's tasks run together, or any number for 0. Other jobs have None."""
    waits_for: Literal["jobs", "date", "failed_jobs"] | None = None
    """This is set while the job may not start yet. The last value says that a condition has failed."""


class JobSample(Struct, frozen=True):
    """What all of a job's running tasks used together, in the period that begins with `at`."""

    at: float
    cpus: float
    """On average, this many were kept busy."""
    memory_bytes: int
    """This is the most that was seen."""


class PoolSample(Struct, frozen=True):
    """The averages of the site's own machines and jobs, in the period that begins with `at`."""

    at: float
    machines: dict[Availability, float]
    cpus: float
    """This counts the cpus of the machines that take guests."""
    busy_cpus: float
    running_jobs: float
    waiting_jobs: float


class TaskView(Struct, frozen=True):
    """One task of an array. Its exit code and what it used are None until it has ended."""

    task: int
    parameters: dict[str, str]
    """These are its values from `--grid` or `--each`, as they were typed."""
    state: State
    exit_code: int | None = None
    run_s: float | None = None
    cpu_s: float | None = None
    peak_memory_bytes: int | None = None
    machine: str | None = None
    reason: str = ""
    started_at: float | None = None
    ended_at: float | None = None
    ended_by: EndReason | None = None


class MachineView(Struct, frozen=True):
    name: str
    state: Availability
    reason: str
    guests: int
    cpus: int
    memory_bytes: int
    os: str
    arch: str
    python: str
    dedicated: bool
    isolation: str
    network: bool
    gpus: int
    shares: tuple[str, ...]
    version: str
    site: str = ""
    """This is the name of the machine's coordinator."""
    age_s: float = 0.0
    """What is shown was known this long ago."""
    votes: int = 0
    """The machine has had a part in this many results of this site's replicas."""
    outvoted: int = 0
    busy_cpus: int = 0
    """This many of its cpus are set aside for guests."""
    labels: tuple[str, ...] = ()
    failing_checks: tuple[str, ...] = ()
    last_contact: float | None = None
    """Its coordinator last heard from it at this time of the wall clock, if that is known."""


class QueueView(Struct, frozen=True):
    name: str
    max_time_s: float | None = None
    machines: tuple[str, ...] = ()
    """These serve only this queue. A queue that names none has the machines that no queue names."""


class SiteView(Struct, frozen=True):
    name: str
    state: Health
    address: str
    cpus: int
    """This counts the cpus of the site's machines that take guests now."""
    busy_cpus: int
    waiting_cpus: int
    lent_cpus: int
    borrowed_cpus: int
    age_s: float | None
    """This is None if the site has not been heard of since this coordinator started."""
    key: str = ""
    """This is the coordinator's public key."""


class MemberView(Struct, frozen=True):
    name: str
    role: Role
    revoked: bool
    key: str
    state: str = "active"
    """This is active, revoked, suspended or ended. Only an admin at the user's site is told the last two."""
    site: str = ""
    """The member joined at the coordinator that has this name."""
    ends_at: float | None = None


class InvitationView(Struct, frozen=True):
    id: str
    key: str
    """This is the public key of the token. Nobody can join with it."""
    role: Role
    name: str | None
    state: str
    """This is open, used, expired or closed."""
    uses: int | None
    """This many may join with it. None means any number."""
    used_by: list[str]
    expires_at: float
    members_until: float | None
    made_by: str


class DeviceView(Struct, frozen=True):
    name: str
    state: str
    """This is active, invited, expired or revoked."""
    key: str


class WhyView(Struct, frozen=True):
    id: str
    state: State
    reason: str
    machines: dict[str, str]
    """This says why each machine does not take a waiting job."""
    history: list[str]
    place: int | None = None
    """This is the job's place among those that wait, counted from 1."""
    starts_in_s: float | None = None
    answer: str = ""
    """This says in one sentence why the job is in its state."""
    events: list[EventView] = []


class UserView(Struct, frozen=True):
    name: str
    group: str | None
    share: float
    """This share of the site is due to the user, among those who have jobs now."""
    usage: float
    """This is the largest of the user's shares of the site's cpus, memory and GPUs."""
    recent_usage: float
    running: int
    waiting: int
    cpu_hours: float
    lost_cpu_hours: float


class ReservationView(Struct, frozen=True):
    id: str
    holder: str
    machines: list[str]
    start: float
    end: float


class RecentMoveView(Struct, frozen=True):
    job: str
    source: str
    destination: str
    cause: EndReason
    resumed: bool
    """The job went on from a checkpoint, and did not start again."""
    ago_s: float


class OverviewView(Struct, frozen=True):
    machines: list[MachineView]
    counts: dict[State, int]
    """This counts the jobs in each state."""
    jobs: list[JobView]
    """These are the unfinished jobs. Those that have a machine come first."""
    moves: list[RecentMoveView]
    """These are the moves since the coordinator started, newest first."""


class GuestView(Struct, frozen=True):
    job: str
    user: str
    name: str
    state: State


class RulesView(Struct, frozen=True):
    hours: str
    on_battery: bool
    cpus: int
    memory_bytes: int
    busy_programs: tuple[str, ...]
    keep_awake: bool


class Finding(Struct, frozen=True):
    check: str
    ok: bool
    detail: str
    cure: str = ""
    is_warning: bool = False
    """Nothing is broken, but somebody has chosen a weak sandbox, or that the machine lends nothing."""


class StatusView(Struct, frozen=True):
    name: str
    state: Availability
    reason: str
    guests: list[GuestView]
    connected: bool
    connection: str
    hours_given: float
    """These are hours of one cpu."""
    rules: RulesView
