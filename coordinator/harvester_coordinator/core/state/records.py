"""The records that a coordinator stores in its database. A new field needs a default."""

import zlib
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct, field

from harvester.model import (
    STARTUP_S,
    Condition,
    EndReason,
    Environment,
    JobSpec,
    MachineInfo,
    MigrationMode,
    MigrationStats,
    OutputSegment,
    RunUsage,
    Signal,
    Snapshot,
    State,
)
from harvester.model.central_settings import SettingAnswer
from harvester.model.history import HistoryEntry
from harvester.model.parents import DependencyOutput
from harvester.model.power import SleepNotice, WiredInterface
from harvester.protocol.messages import LOSS_EVERY_S
from harvester_coordinator.core.state.work import WorkAmounts

TaskId = tuple[str, int]
"""A task is identified by its job's id and its index in that job."""

SOON_AFTER_RESUME_S = 60.0
"""An exception or a crash within this much running after a resume may be the move's fault."""
_LOSSES_HALF_LIFE_S = 14 * 86400.0
_ENVIRONMENTS_MAX = 16


def environment_hash(environment: Environment | None) -> int | None:
    """Returns a short hash of an environment, or None if there is nothing in it to build."""
    description = environment.description if environment else ""
    return zlib.crc32(description.encode()) if description else None


class Verdict(NamedTuple):
    """A final state, with the reason that the user is given for it."""

    state: State
    reason: str = ""


CANCELLED = Verdict(State.CANCELLED, "cancelled")


class UserHold(Struct, frozen=True, tag="user"):
    """Somebody has run `harvester hold`."""

    by: str
    is_admins: bool = False
    """The admin has held another user's job, so only the admin can release it."""


class ParentHold(Struct, frozen=True, tag="parent"):
    """A job that this one comes after has ended in a way that does not meet its condition."""

    failure: str


class CheckpointHold(Struct, frozen=True, tag="checkpoint"):
    """The task's only checkpoint is of no use, and starting again would lose too much work."""

    trouble: str
    lost_s: float


class SuspensionHold(Struct, frozen=True, tag="suspension"):
    """The job's user is suspended, or their membership has ended."""

    reason: str


Hold = UserHold | SuspensionHold | ParentHold | CheckpointHold


class Checkpoint(Struct, frozen=True):
    """A snapshot that the home has accepted, with the number of the attempt that made it."""

    attempt: int
    snapshot: Snapshot

    @property
    def segment(self) -> OutputSegment:
        return OutputSegment(self.attempt, self.snapshot.output_bytes)


class Move(Struct, frozen=True):
    """The plan to move a running attempt. Room is kept for it at the destination."""

    destination: str
    asked: bool
    """A person or a policy has asked for the move. Otherwise it is offered to a job that wants to leave."""
    way: MigrationMode = MigrationMode.AUTO
    successor: int = 0
    """This is the number of the attempt that is prepared at the destination, or 0 if there is none."""
    boot: str = ""
    """This is the boot id of the agent that was told to prepare that attempt."""
    is_ahead: bool = False
    """The job is not leaving yet. Its checkpoints are only sent ahead, and no room is kept for it."""
    is_by_disk: bool = False
    """The prepared attempt is to fetch the job's last checkpoint while that is being sent."""
    may_prepare: bool = True
    """No attempt that was prepared for this move has found a checkpoint damaged."""


class PostResumeFailure(Struct, frozen=True):
    """An exception or a crash that came soon after a resume, so that the move may have been its cause."""

    raised: str
    machine_name: str
    ran_s: float


class Eviction(Struct, frozen=True):
    """The home's order that an attempt must leave its machine."""

    why: str
    by_force: bool
    """The attempt leaves even if it cannot be saved."""
    comes_back: bool = False
    """The attempt leaves only to be saved, and its room is kept for it."""


class Attempt(Struct):
    """One try at running a task on one machine. It is *live* until `ended_by` is set.

    Its number fences it: output, checkpoints and a result are accepted only from a task's live attempt.
    """

    number: int
    machine: str
    machine_name: str
    boot: str
    """This is the boot id of the agent to which the attempt was given."""
    base: Checkpoint | None
    """The attempt started from this checkpoint."""
    started: bool = False
    state: State = State.QUEUED
    checkpoints: int = 0
    last_recorded: int = 0
    """This is the number of its newest checkpoint that counts."""
    failed_saves: int = 0
    move: Move | None = None
    ended_by: EndReason | None = None
    adoptable: bool = False
    """The attempt was ended only because its machine went silent, so it may still be running."""
    restored_at: float | None = None
    """The job began its own work at this time, after loading any checkpoint."""
    ended_at: float = 0.0
    migration_stats: MigrationStats | None = None
    issued_at: float = 0.0
    charged_at: float = 0.0
    """Its user has been charged for its running up to this time."""
    unsaved_s: float = 0.0
    """At `charged_at`, it had run for this long since its last checkpoint."""
    last_save_failed: bool = False
    eviction: Eviction | None = None
    peers: tuple[tuple[str, int], ...] = ()
    """For a rank, this is set to the addresses of all ranks once every one is ready."""
    waits_for: str = ""
    """For a rank, this names another rank's machine whose owner is there."""
    is_called_off: bool = False
    """This rank must stop, because another has."""
    is_before_a_retry: bool = False
    lost_work: bool = False
    """The attempt has ended with work that was in no checkpoint."""
    wall_started_at: float | None = None
    wall_ended_at: float | None = None
    usage: RunUsage | None = None
    """While the attempt is live this is seldom brought up to date, and its `Reading` is newer."""
    has_been_healthy: bool = False
    """This copy of a service has been healthy at some time."""
    counted: WorkAmounts | None = None
    """This much of its work has been stored for reports, up to `counted_until` by the wall clock."""
    counted_until: float | None = None


class WholeJob(Struct, tag="whole"):
    """The role of a single job's one task."""


class Rank(Struct, tag="rank"):
    """The role of one of a gang's tasks. Its rank is the task's index."""

    verdict: Verdict | None = None
    """This keeps what the rank's last attempt came to, until the other ranks have ended too."""


class Item(Struct, tag="item"):
    """The role of a task that runs one item of an array, or one replica of it, in a sandbox of its own."""

    number: int
    must_be_alone: bool = False
    """The item has failed to run in a batch worker, and is not given to one again."""
    vote: tuple[int | None, str] | None = None
    """Once a replica has ended, this is its exit code and the digest of its result."""


class BatchWorker(Struct, tag="batch_worker"):
    """The role of a task that runs item after item in one sandbox."""

    batch: list[int] = []
    """The worker has been given these items, and has not yet returned them."""
    sequence: int = 0
    """This is the number of the worker's latest request."""
    is_dismissed: bool = False
    unaudited: dict[str, list[tuple[int, int]]] = {}
    """These items are not in the audit record yet. Each kind of end has ranges of labels, first to last."""
    items_run_s: float = 0.0
    """This and `items_cpu_s` add up the items that it has returned."""
    items_cpu_s: float = 0.0


class Copy(Struct, tag="copy"):
    """The role of one of a service's tasks. Its number is the task's index."""

    restarts: int = 0
    last_failure: str = ""
    pause_s: float = 0.0
    """The last restart came after a pause this long. A good run resets it."""
    restart_at: float | None = None
    """While this is set, the copy is not queued."""
    healthy_since: float | None = None
    startup_s: float = STARTUP_S
    """The copy has this much running time to pass its probe. It doubles whenever it proves too little."""
    earlier_usage: RunUsage | None = None
    """This is the total of the attempts that are no longer kept."""


TaskRole = WholeJob | Rank | Item | BatchWorker | Copy


class Task(Struct):
    """The unit that is placed on a machine. It has at most one live attempt, and gets exactly one outcome."""

    job: str
    index: int
    role: TaskRole = field(default_factory=WholeJob)
    attempts: list[Attempt] = []
    attempts_issued: int = 0
    checkpoints: list[Checkpoint] = []
    """These are the last two and, while a resume is new, those that it would go back to. Newest is last."""
    passed_over: int = 0
    """This many of the newest checkpoints are not to be resumed from."""
    platform: str | None = None
    """The task first ran on this platform, and stays on it."""
    saves_periodically: bool = True
    memory_bytes: int = 0
    """Once the task has outgrown a machine, this much is set aside for it."""
    cancelling: bool = False
    retries_used: int = 0
    wasted_evictions: int = 0
    """This counts the evictions at which the task lost work."""
    hold: Hold | None = None
    post_resume_failure: PostResumeFailure | None = None
    outcome: State | None = None
    exit_code: int | None = None
    reason: str = ""
    result: Checkpoint | None = None
    history: list[HistoryEntry] = []
    bulk_bytes: int = 0
    """A move would send roughly this much."""
    preemptions: int = 0
    restarts: int = 0
    """The task has run again among its files this often, by its own wish."""
    restarts_asked: int = 0
    """This many of those restarts gave it a fresh time limit."""
    signals: list[tuple[int, Signal]] = []
    """These are the signals that the user has sent and the task has yet to get, each with its number."""
    signals_made: int = 0

    @property
    def id(self) -> TaskId:
        return self.job, self.index

    @property
    def item(self) -> int | None:
        return self.role.number if isinstance(self.role, Item) else None

    @property
    def copy(self) -> Copy:
        """Returns the role of a task that is known to be a service's."""
        assert isinstance(self.role, Copy)
        return self.role

    @property
    def batch(self) -> list[int]:
        return self.role.batch if isinstance(self.role, BatchWorker) else []

    @property
    def live(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts and self.attempts[-1].ended_by is None else None

    @property
    def checkpoint(self) -> Checkpoint | None:
        """Returns the checkpoint from which the next attempt would start."""
        return self.checkpoints[-1 - self.passed_over] if self.checkpoints else None

    @property
    def usable_checkpoints(self) -> list[Checkpoint]:
        return self.checkpoints[: len(self.checkpoints) - self.passed_over]

    @property
    def state(self) -> State:
        if self.outcome:
            return self.outcome
        if attempt := self.live:
            return attempt.state
        return State.HELD if self.hold else State.QUEUED

    @property
    def machines_trusted(self) -> set[str]:
        """Returns every machine that the task's result depends on, or may come to depend on."""
        trusted = {attempt.machine for attempt in self.attempts if attempt.checkpoints}
        if self.attempts and (self.live or self.outcome):
            trusted.add(self.attempts[-1].machine)
        if self.live and self.live.move:
            trusted.add(self.live.move.destination)
        return trusted

    def add_checkpoint(self, checkpoint: Checkpoint, base: Checkpoint | None) -> None:
        """Adds a checkpoint of the attempt that started from `base`, and drops those no longer needed."""
        usable = self.usable_checkpoints
        fallbacks = []
        if base and base.snapshot.is_transparent and base in usable:
            is_soon = checkpoint.snapshot.ran_s <= base.snapshot.ran_s + SOON_AFTER_RESUME_S
            if is_soon:
                fallbacks = usable[: usable.index(base) + 1][-2:]
        previous = [each for each in usable[-1:] if each not in fallbacks]
        self.checkpoints = [*fallbacks, *previous, checkpoint]
        self.passed_over = 0

    def attempt(self, number: int) -> Attempt | None:
        return next((attempt for attempt in reversed(self.attempts) if attempt.number == number), None)

    def output_up_to(self, checkpoint: Checkpoint | None) -> list[OutputSegment]:
        """Lists the pieces of output that lead to a checkpoint.

        Stored output is never cut back. Going back to a checkpoint just leaves later pieces out of the list.
        """
        segments = []
        while checkpoint is not None:
            segments.append(checkpoint.segment)
            attempt = self.attempt(checkpoint.attempt)
            checkpoint = attempt.base if attempt else None
        return segments[::-1]


class Notice(Struct, frozen=True):
    """The news that a job has ended or is held, which one destination of its `--notify` has yet to get."""

    number: int
    destination: int
    """This is the place of the URL among the job's."""
    state: State
    exit_code: int | None
    reason: str
    due_at: float
    failures: int = 0


class UnmetCondition(Struct):
    """One of a job's conditions that it still waits for."""

    condition: Condition
    item: int | None = None
    """The condition's task is this item of the parent."""
    item_outcome: State | None = None
    met_at: float | None = None
    """The parent has done its part, and the condition's delay ends at this time of the wall clock."""
    failure: str = ""
    """If the condition cannot be met as things stand, this says why."""
    is_inherited: bool = False
    """The failure is further up, and holds the parent too."""


class Job(Struct):
    """What one submission made. Its progress is in its tasks and, if it has items, in its ledger."""

    id: str
    number: int
    """This is its place in the order of submission. The number that users see is in `spec`."""
    user: str
    """This is the public key of the member who submitted it."""
    user_name: str
    key: str
    """The submitter chose this, so that a repeated submission makes no second job."""
    spec: JobSpec
    submitted_at: float
    """This is by the wall clock. The other times are by the home's own clock."""
    finished_at: float | None = None
    queued_at: float = 0.0
    unmet_conditions: list[UnmetCondition] = []
    awaits_date: bool = False
    """Its `earliest_start` has not come."""
    parent_outputs: list[DependencyOutput] = []
    retry_key: str = ""
    received_at: float | None = None
    """Its user brought back its final result at this time. A retry clears this."""
    delivered_before: int | None = None
    """The result was applied to the job's own folder before this job number was reserved."""
    signal_keys: list[str] = []
    """These are the keys of the latest requests to signal it."""
    stopped_by: str = ""
    """This names the admin who held or cancelled it. While it is set, the user cannot restart the job."""
    checkpoint_method: str = ""
    """This names the method of the last checkpoint that any of its tasks has made."""
    notify: tuple[str, ...] = ()
    """These are the URLs of `--notify`. They may hold secrets, so no view shows them."""
    notified_of: State | None = None
    """The job is in this state, and notices of that have been made."""
    notices: list[Notice] = []
    notices_made: int = 0
    wall_started_at: float | None = None
    """Its first attempt started at this time. This and the next are only ever shown."""
    wall_ended_at: float | None = None

    @property
    def awaited_parents(self) -> list[str]:
        return list(dict.fromkeys(unmet.condition.job for unmet in self.unmet_conditions))

    @property
    def earliest_start(self) -> float:
        """Returns the time of the wall clock before which its date or its open inputs keep it waiting."""
        closed_at = self.submitted_at + self.spec.inputs_open_s if self.spec.inputs_open_s else 0.0
        return max(self.spec.not_before or 0.0, closed_at)

    @property
    def is_waiting(self) -> bool:
        """Says whether a condition or a date keeps the job from starting."""
        return self.awaits_date or bool(self.unmet_conditions)

    @property
    def next_alarm(self) -> float | None:
        """Returns the next time of the wall clock at which a date or a delay that it waits for passes."""
        times = [unmet.met_at for unmet in self.unmet_conditions]
        times.append(self.earliest_start if self.awaits_date else None)
        return min((time for time in times if time is not None), default=None)

    @property
    def ordered_parent_outputs(self) -> tuple[DependencyOutput, ...]:
        """Returns the parents' results in the order of its conditions, after those of earlier ancestors."""
        parents = (*self.spec.after, *(condition.job for condition in self.spec.conditions))
        places = {parent: place for place, parent in enumerate(parents)}
        return tuple(sorted(self.parent_outputs, key=lambda each: places.get(each.job, -1)))


class DeletionCause(StrEnum):
    EXPIRED = "expired"
    """The job's result had been fetched, or it had none, and `keep-for` had passed."""
    FORGOTTEN = "forgotten"
    QUOTA = "quota"
    """The result had not been fetched within `keep-for`, and its user's quota was full."""
    TOO_MANY = "too_many"
    """The result had not been fetched within `keep-for`, and the pool held too many such jobs."""


class Deletion(Struct, frozen=True):
    """What remains of a job that has been deleted."""

    id: str
    number: int
    user: str
    state: State
    exit_code: int | None
    cause: DeletionCause
    deleted_at: float
    """This is by the wall clock."""
    was_fetched: bool
    by: str = ""
    """This names the member who ran `harvester forget`."""


class NumberBlock(Struct):
    """Consecutive numbers that a user has reserved for one job."""

    first: int
    count: int
    user: str
    job: str = ""
    """This is set once the job has been submitted."""

    @property
    def id(self) -> str:
        return str(self.first)


class Usage(Struct):
    """What one user has had of the site."""

    id: str
    """This is the user's name."""
    cpu_s: float = 0.0
    lost_cpu_s: float = 0.0
    past: dict[str, tuple[float, float, float]] = {}
    """This maps each queue to the decayed average of the cpus, memory and GPUs held there, as of `at`."""
    at: float = 0.0
    latest_runs_s: list[float] = []


class Reservation(Struct):
    """Machines that are kept for a user or a group. Its times are by the wall clock."""

    id: str
    holder: str
    machines: list[str]
    start: float
    end: float
    by_admin: bool = False
    """The pool's admin made it, so the site's own coordinator member cannot cancel it."""


class CentralSetting(Struct):
    """One of the agents' settings, which the admin has set for all of the site's machines or for a label."""

    name: str
    label: str | None
    value: str
    number: int
    """A setting that was made later has a higher number."""

    @property
    def id(self) -> str:
        return f"{self.name} {self.label or ''}"


class Sleep(Struct, frozen=True):
    since: float
    """This is a time of the wall clock, which goes on while the coordinator is down."""
    notice: SleepNotice
    interface: WiredInterface | None
    """The machine's last report came from this wired interface."""


class Machine(Struct):
    """A machine that has reported to this coordinator: one of its own, or one that it has borrowed."""

    id: str
    """This is the public key of its agent."""
    info: MachineInfo
    draining: bool = False
    drained_by_site: bool = False
    """The drain was ordered only by the site's own coordinator member, who may therefore undo it."""
    hosted_s: float = 0.0
    """This is the time for which guests have run here. It decays as more guests run."""
    losses: float = 0.0
    """This counts the attempts that have lost unsaved work here. It decays like `hosted_s`."""
    lender: str = ""
    """If the machine is borrowed, this identifies its own coordinator."""
    environments: list[int] = []
    """These are the hashes of the environments that it has built for this home's jobs, oldest first."""
    votes: int = 0
    outvoted: int = 0
    settings: tuple[SettingAnswer, ...] = ()
    """Its agent last gave these answers to the central settings."""
    has_left: bool = False
    """Its last report said that its agent was stopping, or that it was going to sleep."""
    last_contact: float | None = None
    """This is by the wall clock. While the machine keeps reporting, it is renewed only now and then."""
    sleep: Sleep | None = None
    """The machine has said that it is going to sleep, and has not been heard awake since."""

    @property
    def loss_every_s(self) -> float:
        return (LOSS_EVERY_S + self.hosted_s) / (1 + self.losses)

    def note_environment(self, environment: int) -> None:
        self.environments = [*self.environments[1 - _ENVIRONMENTS_MAX :], environment]

    def note_attempt(self, lasted_s: float, *, was_lost: bool) -> None:
        kept = 0.5 ** (lasted_s / _LOSSES_HALF_LIFE_S)
        self.hosted_s = kept * self.hosted_s + lasted_s
        self.losses *= kept
        if was_lost:
            self.losses += 1
