"""The attributes of a coordinator's state, and the methods that only read them."""

from collections import deque
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from harvester.model import (
    AttemptKey,
    Availability,
    CheckpointMode,
    JobSpec,
    RunUsage,
    Service,
    Site,
    Snapshot,
    State,
)
from harvester.protocol.messages import AttemptReport
from harvester_coordinator.core.actions import Record
from harvester_coordinator.core.config import CoreConfig
from harvester_coordinator.core.events import SnapshotCommitted
from harvester_coordinator.core.state.item_ledger import ItemLedger
from harvester_coordinator.core.state.job_numbers import JobNumbers
from harvester_coordinator.core.state.link import TransferQueue
from harvester_coordinator.core.state.loan_totals import LoanedCpus, LoanTotals
from harvester_coordinator.core.state.machine_index import MachineIndex
from harvester_coordinator.core.state.pending_work import PendingWork
from harvester_coordinator.core.state.poll import Poll
from harvester_coordinator.core.state.records import (
    Attempt,
    BatchWorker,
    CentralSetting,
    Copy,
    Job,
    Machine,
    Move,
    Rank,
    Reservation,
    Task,
    TaskId,
    Usage,
)
from harvester_coordinator.core.state.remote_sites import RemoteSites
from harvester_coordinator.core.state.resource_request import request_for
from harvester_coordinator.core.state.retention import Deletions, Retention
from harvester_coordinator.core.state.transient import (
    AgentSession,
    Demand,
    ItemDispatch,
    MachineBackoff,
    PastMove,
    Reading,
)
from harvester_coordinator.core.state.waking import Waking
from harvester_coordinator.policies.policy_set import PolicySet
from harvester_coordinator.scheduling.model import ResourceRequest
from harvester_coordinator.scheduling.scheduler import Scheduler

_RECENT_MOVES_MAX = 100


class MachineStatus(NamedTuple):
    availability: Availability
    reason: str


class SiteRecords:
    """Holds one site's records, and the indexes over them. Its subclasses change them."""

    def __init__(
        self,
        site: Site,
        now: float,
        config: CoreConfig,
        policies: PolicySet,
        remote_sites: RemoteSites,
    ) -> None:
        self.site = site
        self.home = site.id
        self.config = config
        self.policies = policies
        self.remote_sites = remote_sites
        self.now = now
        self.wall_offset_s = 0.0
        """Adding this to the home's own clock gives the wall clock."""
        self.pending = PendingWork()

        # These are the stored records.
        self.jobs: dict[str, Job] = {}
        self.tasks: dict[str, dict[int, Task]] = {}
        self.ledgers: dict[str, ItemLedger] = {}
        self.machines: dict[str, Machine] = {}
        """These are the site's own machines, and all that it has ever borrowed."""
        self.usage: dict[str, Usage] = {}
        self.reservations: dict[str, Reservation] = {}
        self.central_settings: dict[str, CentralSetting] = {}
        self.deletions = Deletions()
        self.numbers = JobNumbers(self.pending, ())

        # These are indexes, which are rebuilt from the records at a start.
        self.jobs_numbered = 0
        self.by_key: dict[tuple[str, str], Job] = {}
        """This finds a job by its user and the key of its submission."""
        self.finished: dict[str, Job] = {}
        """These are in the order in which they finished."""
        self.children: dict[str, dict[str, None]] = {}
        """This maps each parent to the unfinished jobs that still wait for it, even if it has failed."""
        self.retention = Retention(config.keep_for_s, lambda job: bool(self.children.get(job)))
        self.scheduler = Scheduler(config.scheduling)
        self.queue: dict[TaskId, Task] = {}
        """These tasks wait for a machine. A gang is queued as its rank 0."""
        self.migrating: dict[TaskId, Task] = {}
        """These tasks have a live attempt that is moving, or would like to."""
        self.to_send_ahead: dict[TaskId, Task] = {}
        """These tasks have a live attempt that has lately said that it expects its machine's owner."""
        self.running_gangs: dict[str, None] = {}
        self.services: dict[str, None] = {}
        """These are the unfinished services."""
        self.dispatches: dict[str, ItemDispatch] = {}
        self.unmerged: dict[str, int] = {}
        """These jobs lack only their merged output. Each is given with its ledger's round."""
        self.notifying: dict[str, Job] = {}
        """These jobs have notices that have not been sent."""
        self.machine_index = MachineIndex()

        # These are learned while the coordinator runs.
        self.sessions: dict[str, AgentSession] = {}
        self.committed: dict[AttemptKey, list[SnapshotCommitted]] = {}
        self.backoffs: dict[TaskId, dict[str, MachineBackoff]] = {}
        self.recent_moves: deque[PastMove] = deque(maxlen=_RECENT_MOVES_MAX)
        self.readings: dict[str, dict[int, Reading]] = {}
        """These are by job and task, for the live attempts that have been measured."""
        self.machine_changes = 0
        """This grows whenever the list of machines may have come to look different."""
        self.poll = Poll(policies.information)
        self.demand = Demand()
        self.waking = Waking()
        self.uploads = TransferQueue()
        self.downloads = TransferQueue()
        self.loans = LoanTotals()
        self.all_heard_since = now
        """Every session that has not expired has been heard from since this time."""
        self.obstacles: dict[Hashable, str] = {}
        """Between two events, this caches for listings why no machine could run a task of each shape."""

    @property
    def wall_time(self) -> float:
        return self.now + self.wall_offset_s

    def records(self) -> Iterator[Record]:
        """Yields all that must be on the disk."""
        yield from self.jobs.values()
        for tasks in self.tasks.values():
            yield from tasks.values()
        yield from self.ledgers.values()
        yield from self.machines.values()
        yield from self.usage.values()
        yield from self.reservations.values()
        yield from self.central_settings.values()
        yield from self.deletions
        yield from self.numbers

    def tasks_of(self, job: str) -> list[Task]:
        return list(self.tasks[job].values())

    def holdable_records(self, job: str) -> list[Task | ItemLedger]:
        """Returns the records that carry a job's hold and history: any ledger, and its tasks."""
        ledger = self.ledgers.get(job)
        return [ledger, *self.tasks_of(job)] if ledger else [*self.tasks_of(job)]

    def task_of(self, key: AttemptKey) -> Task | None:
        return self.tasks.get(key.job, {}).get(key.task) if key.home == self.home else None

    def live_task(self, key: AttemptKey, machine: str | None = None) -> Task | None:
        """Returns the task if this is its live attempt. Every other attempt is fenced off."""
        task = self.task_of(key)
        attempt = task.live if task else None
        if attempt and attempt.number == key.attempt and machine in (None, attempt.machine):
            return task
        return None

    def other_replicas(self, replica: Task) -> list[Task]:
        assert replica.item is not None
        return [each for each in self.dispatches[replica.job].by_item[replica.item] if each is not replica]

    def outcome_of(self, job: str) -> State | None:
        if job not in self.finished:
            return None
        return self.ledgers[job].outcome if job in self.ledgers else self.tasks[job][0].outcome

    def effective_spec(self, task: Task) -> JobSpec:
        """Returns the job's specification with what has been learned of the task since it was submitted."""
        spec = self.jobs[task.job].spec
        if task.memory_bytes:
            spec = replace(spec, memory_bytes=task.memory_bytes)
        if spec.probe:
            spec = replace(
                spec, kind=Service(spec.copies, replace(spec.probe, startup_s=task.copy.startup_s))
            )
        if isinstance(task.role, BatchWorker):
            return replace(spec, saving=CheckpointMode.OFF)
        if isinstance(task.role, Rank) or not task.saves_periodically:  # The home times a gang's checkpoints.
            return replace(spec, checkpoint_every_s=0)
        return spec

    def resource_request(self, task: Task) -> ResourceRequest:
        return request_for(
            self.jobs[task.job].user_name,
            self.effective_spec(task),
            task,
            pool_saves_processes=bool(self.machine_index.saving_processes),
        )

    def may_be_queued(self, task: Task) -> bool:
        """Says whether the task waits only for a machine. A gang is queued as its rank 0."""
        if task.live or task.hold or task.outcome or self.jobs[task.job].is_waiting:
            return False
        if isinstance(task.role, Rank):
            return task.index == 0 and not any(rank.live for rank in self.tasks_of(task.job))
        return not isinstance(task.role, Copy) or task.role.restart_at is None

    def key_of(self, task: Task, attempt: Attempt) -> AttemptKey:
        return AttemptKey(self.home, task.job, task.index, attempt.number)

    def successor_of(self, task: Task, move: Move) -> AttemptKey:
        return AttemptKey(self.home, task.job, task.index, move.successor)

    def report_of(self, task: Task, attempt: Attempt) -> AttemptReport | None:
        """Returns what the attempt's agent last said of it, or None if the agent has not mentioned it."""
        return self.sessions[attempt.machine].attempts.get(self.key_of(task, attempt))

    def usage_of(self, task: Task, attempt: Attempt) -> RunUsage | None:
        reading = self.readings.get(task.job, {}).get(task.index) if attempt is task.live else None
        return reading.usage if reading else attempt.usage

    def committed_snapshot(self, key: AttemptKey, snapshot: Snapshot | None) -> SnapshotCommitted | None:
        return next((each for each in self.committed.get(key, ()) if each.snapshot == snapshot), None)

    def own_machines(self) -> list[Machine]:
        return [machine for machine in self.machines.values() if not machine.lender]

    def status_of(self, machine: Machine) -> MachineStatus:
        session = self.sessions[machine.id]
        is_silent = session.report is None or session.expired
        if machine.sleep and (is_silent or not (session.report and session.report.attempts)):
            return MachineStatus(Availability.ASLEEP, self._describe_sleep(machine))
        if session.report is not None and session.report.availability is Availability.LOST:
            return MachineStatus(Availability.LOST, session.report.reason)
        if session.expired:
            return MachineStatus(Availability.LOST, "it has gone silent")
        if session.report is None:
            return MachineStatus(Availability.LOST, "not heard from since the coordinator started")
        if machine.draining:
            return MachineStatus(Availability.DRAINING, "drained by the admin")
        return MachineStatus(session.report.availability, session.report.reason)

    def loaned_cpus(self, machine_id: str) -> LoanedCpus:
        if (machine := self.machines.get(machine_id)) is None:
            return LoanedCpus()
        session = self.sessions[machine_id]
        if machine.lender:
            return LoanedCpus(borrowed=sum(self.jobs[job].spec.cpus for job, _ in session.tasks))
        return LoanedCpus(machine.info.cpus, session.lent_cpus(), session.unused_cpus)

    def has_room_to_lend(self, machine_id: str) -> bool:
        machine = self.machines.get(machine_id)
        if machine is None or machine.lender or not self.is_available(machine):
            return False
        report = self.sessions[machine_id].report
        return report is not None and report.free_cpus > 0 and not report.shortage

    def last_contact(self, machine: Machine) -> float | None:
        session = self.sessions[machine.id]
        return session.heard_at + self.wall_offset_s if session.report else machine.last_contact

    def _describe_sleep(self, machine: Machine) -> str:
        if machine.id in self.waking.wake_ups:
            return "it is being woken"
        if machine.draining:
            return "asleep, and drained by the admin"
        history = self.waking.histories.get(machine.id)
        if history and history.has_failed:
            return "it did not wake when asked; `harvester doctor` there checks its network card"
        return "asleep"

    def is_available(self, machine: Machine) -> bool:
        return self.status_of(machine).availability is Availability.AVAILABLE
