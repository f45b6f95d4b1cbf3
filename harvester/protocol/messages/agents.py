"""The messages between an agent and a home.

A report is an agent's whole state, and orders are all that its home wants changed in that state. Neither
depends on an earlier message having arrived.
"""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from harvester.model import (
    DATA_HINTS_MAX,
    Amount,
    AttemptEnd,
    AttemptKey,
    Availability,
    Hex,
    JobSpec,
    LongText,
    MachineInfo,
    MigrationMode,
    RunUsage,
    ShortText,
    Signal,
    Site,
    Snapshot,
    State,
    Stream,
)
from harvester.model.central_settings import SettingAnswer, SettingValues
from harvester.model.fields import Seconds
from harvester.model.forecast import UNKNOWN, Forecast
from harvester.model.parents import DependencyOutput
from harvester.model.power import INTERFACES_MAX, SleepNotice, WiredInterface
from harvester.model.views import Finding
from harvester.protocol.messages.base import Reply, Request

LOSS_EVERY_S = 8 * 3600.0
"""A machine with no record is assumed to lose a guest's unsaved work this often."""
FIRST_PROGRESS_S = 0.5
"""A transfer that is over sooner than this is never reported, so it never waits for its turn."""
PROGRESS_EVERY_S = 1.0
LAST_UPLOADS_S = 30.0
"""A stopping agent waits this long for its uploads, so its home never pauses one that will end in time."""


class TransferProgress(Struct, frozen=True):
    """How far an attempt has got with a long upload or download."""

    moved_bytes: Amount
    """This counts all of the attempt's transfers so far."""
    left_bytes: Amount


class AttemptReport(Struct, frozen=True):
    """What an agent says of one attempt."""

    key: AttemptKey
    state: State
    started: bool
    savable: bool = False
    failed_saves: Amount = 0
    why_unsaved: LongText = ""
    saved_and_frozen: bool = False
    """The attempt would lose no work by leaving now."""
    checkpoint: Snapshot | None = None
    """The home has been sent this checkpoint, and has not yet said that it counts."""
    ending: AttemptEnd | None = None
    restored: bool = False
    """The job has started and, if it had a checkpoint, has loaded that."""
    wants_destination: bool = False
    """The job is leaving by pre-copy, and needs an attempt to be prepared on another machine."""
    prepared: bool = False
    follows: Snapshot | None = None
    """This is the newest checkpoint that a prepared attempt has been told of."""
    caught_up: bool = False
    """A prepared attempt has fetched `follows`, and could start at once."""
    bulk_bytes: Amount = 0
    """A move would send roughly this much."""
    frozen_by_owner: bool = False
    """A rank is frozen because of its own machine's owner, and not because another rank is."""
    port: Annotated[int, Meta(ge=0, le=65535)] = 0
    """A rank's peers can reach it on this port."""
    would_restart: bool = False
    """The attempt is frozen, cannot be saved, and has waited as long as the work that it would lose."""
    usage: RunUsage | None = None
    """This counts from the attempt's start. It changes all the time, so alone it seldom causes a report."""
    memory_bytes: Amount = 0
    """The attempt uses this much now."""
    is_healthy: bool = False
    """A copy of a service has started, and has passed its latest probe if it has any."""
    last_signal: Amount = 0
    """The job has had the signals up to this number."""
    transfer: TransferProgress | None = None
    has_result: bool = False
    """The job is over. `ending` follows once its result has been uploaded."""
    is_only_on_disk: bool = False
    """The job has been saved and killed. `ending` follows once its checkpoint has been uploaded."""
    expects_owner: bool = False
    """The machine's owner is likely to come soon, so the job is being checkpointed beforehand."""
    is_ahead: bool = False
    """A prepared attempt takes no room yet."""

    @property
    def wants_another_machine(self) -> bool:
        return self.saved_and_frozen or self.wants_destination or self.would_restart

    @property
    def would_be_sent_ahead(self) -> bool:
        """A small job moves quickly enough as it is."""
        return self.expects_owner and self.bulk_bytes > 0

    def without_usage(self) -> "AttemptReport":
        return replace(self, usage=None, memory_bytes=0) if self.usage else self


class Checkup(Struct, frozen=True):
    """What `harvester doctor` has found, for the request with this id."""

    id: ShortText
    findings: Annotated[tuple[Finding, ...], Meta(max_length=200)]


class Report(Request, frozen=True):
    """Tells a home the agent's whole state. The reply is `Orders`, which also come unasked."""

    boot: Hex
    """This is chosen afresh each time that the agent starts."""
    sequence: Amount
    machine: MachineInfo
    availability: Availability
    reason: LongText
    free_cpus: Amount
    free_memory_bytes: Amount
    attempts: tuple[AttemptReport, ...] = ()
    free_gpus: Amount = 0
    shortage: LongText = ""
    """If the machine takes no more guests for now, this says why."""
    data_hints: Annotated[frozenset[Amount], Meta(max_length=DATA_HINTS_MAX)] = frozenset()
    """These numbers stand for the inputs and checkpoints of this home's jobs that the agent has cached."""
    forecast: Forecast = UNKNOWN
    lender: ShortText = ""
    """A home that has borrowed the machine is told here which coordinator lends it."""
    foreign_attempts: tuple[tuple[Hex, Amount], ...] = ()
    """The machine's own coordinator is told the home and the cpus of each attempt of another site."""
    settings: Annotated[tuple[SettingAnswer, ...], Meta(max_length=100)] = ()
    """The machine's own coordinator is told what has become of each of its settings."""
    checkup: Checkup | None = None
    is_leaving: bool = False
    """The agent is stopping or the machine is going to sleep, so a silence after this is no fault."""
    interfaces: Annotated[tuple[WiredInterface, ...], Meta(max_length=INTERFACES_MAX)] = ()
    """Only the machine's own coordinator is told these."""
    sleep: SleepNotice | None = None
    """The machine is going to sleep, whether or not its guests have left yet."""

    def without_usage(self) -> "Report":
        if not self.attempts:
            return self
        return replace(self, attempts=tuple(attempt.without_usage() for attempt in self.attempts))


class Loan(Struct, frozen=True):
    """Tells an agent to call another home, and to take its guests for a while. They may stay afterwards."""

    site: Site
    cpus: int
    lasts_s: float


class Assignment(Struct, frozen=True):
    """Tells an agent to run one attempt."""

    key: AttemptKey
    spec: JobSpec
    user: str
    checkpoint: Snapshot | None = None
    earlier_output_bytes: dict[Stream, int] = {}
    prepared: bool = False
    """The attempt keeps its room and may fetch, but starts only when it is assigned again without this."""
    is_ahead: bool = False
    """The job may never come, so the prepared attempt only fetches: it takes no room and starts nothing."""
    loss_every_s: float = LOSS_EVERY_S
    """On average, a guest of this machine runs for this long before it loses unsaved work."""
    parent_outputs: tuple[DependencyOutput, ...] = ()
    peers: tuple[tuple[str, int], ...] = ()
    """This gives each rank's host and port."""
    item: int | None = None
    """The attempt runs this one item of an array."""
    is_batch_worker: bool = False
    quota_bytes: int = 0
    """A task may print no more than its user's quota at the home."""
    memory_is_a_guess: bool = False
    """The job stated no memory and has outgrown a machine, so the amount in `spec` is the home's."""
    user_key: str = ""
    """The agent caches each user's data under this, since a name may later be given to someone else."""
    restarts: int = 0
    """The task has asked this many times to start again."""
    moves_by_disk: bool = False
    """The attempt is prepared for a job that stands still while it is sent, so it fetches what arrives."""

    @property
    def memory_limit_bytes(self) -> int:
        return 0 if self.memory_is_a_guess or self.spec.may_exceed_memory else self.spec.memory_bytes


class Orders(Reply, frozen=True):
    """Tells an agent all that its home wants changed.

    The fields from `loan` on count only if they come from the machine's own coordinator.
    """

    boot: str
    sequence: int
    """This is the number of the latest report that the home has seen."""
    heartbeat_s: float
    epoch: int = 0
    """Each takeover by a standby raises this. It is 0 at a site that can have no standby."""
    reconnect_s: Seconds = 0.0
    """An agent that loses its connection waits about this long, so that a large site's calls are spread."""
    draining: bool = False
    start: tuple[Assignment, ...] = ()
    """These attempts are new, or are prepared and have a newer checkpoint or leave to start."""
    move: tuple[tuple[AttemptKey, MigrationMode], ...] = ()
    restart_elsewhere: tuple[AttemptKey, ...] = ()
    """These attempts have said that they would restart, and room is kept for them on another machine."""
    cancel: tuple[AttemptKey, ...] = ()
    preempt: tuple[tuple[AttemptKey, bool], ...] = ()
    """Each comes with whether the attempt must leave even if it cannot be saved."""
    signals: tuple[tuple[AttemptKey, int, Signal], ...] = ()
    """Each signal comes with its number, which counts from 1 for each task."""
    freeze: tuple[AttemptKey, ...] = ()
    """These ranks must stand still, because the owner of another rank's machine is there."""
    forget: tuple[AttemptKey, ...] = ()
    """These attempts are recorded as ended, or superseded. The agent kills and deletes them."""
    recorded: tuple[tuple[AttemptKey, int], ...] = ()
    """This gives the number of each attempt's newest checkpoint that counts."""
    resend: tuple[AttemptKey, ...] = ()
    """The home lacks the snapshot that each of these attempts has reported."""
    pause: tuple[AttemptKey, ...] = ()
    """The transfers of these attempts must wait, because others have the link."""
    copied: tuple[tuple[AttemptKey, int | None], ...] = ()
    """For each pre-copy this gives the checkpoint that the destination has, or None for no destination."""
    tell_changes: bool = True
    """If this is false, a change that concerns no attempt waits for the next heartbeat."""
    poll: bool = False
    """The agent must report at once."""
    loan: Loan | None = None
    evicts_foreign_attempts: bool = False
    """Other homes' attempts must leave, saved or not."""
    revoked_homes: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    """The agent tells these to the homes that borrow the machine."""
    settings: Annotated[SettingValues, Meta(max_length=100)] = ()
    checkup: ShortText = ""
    """The agent must run the checks of `harvester doctor`, and report them under this id."""
    is_wakeable: bool = False
    """The admin lets waiting jobs wake this machine."""
    was_woken: bool = False
    """The machine is awake because the coordinator has woken it."""
    wake: tuple[WiredInterface, ...] = ()
    """The agent must wake these machines on its own subnet. A lost request is made again later."""


class ReportRequest(Reply, frozen=True):
    """Asks an agent for a report, when a second agent has called with the same key."""
