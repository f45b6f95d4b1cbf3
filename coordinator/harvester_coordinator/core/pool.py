"""A home's whole state, with the indexes and the changes that every rule needs."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from harvester.errors import Cause, Refusal
from harvester.messages import Report, RunReport
from harvester.model import Availability, EndedBy, JobSpec, MachineInfo, Parcel, RunKey, Site, State
from harvester.text import suggestion
from harvester_coordinator.core.elsewhere import Elsewhere, Hearsay, Place
from harvester_coordinator.core.events import Action, Erase, Record, Store
from harvester_coordinator.core.poll import Poll
from harvester_coordinator.core.records import Attempt, Job, Machine, Move, Task
from harvester_coordinator.policies import Load
from harvester_coordinator.policies.chosen import Policies

TaskId = tuple[str, int]

_MOVES_KEPT = 100


@dataclass
class Grant:
    """A loan, as its lender knows it."""

    site: Site
    cpus: int
    until: float
    kept_until: float
    """Until then, or until a guest comes, the machine is lent to no other."""


@dataclass(frozen=True)
class Demand:
    """How things stood after the last placement."""

    load: Load = field(default_factory=Load)
    misfit_cpus: int = 0
    """Of waiting tasks that only another site could run now. They are not part of the load."""
    leavers: list[Task] = field(default_factory=list)
    """Tasks for which machines should be borrowed."""
    claimants: list[Task] = field(default_factory=list)
    """A waiting task of each shape that could run here."""

    def without(self, gone: Task) -> "Demand":
        leavers, claimants = (
            [task for task in each if task is not gone] for each in (self.leavers, self.claimants)
        )
        return Demand(self.load, self.misfit_cpus, leavers, claimants)


@dataclass
class Lease:
    """What is known of a machine only while the coordinator runs."""

    heard_at: float
    report: Report | None = None
    runs: dict[RunKey, RunReport] = field(default_factory=dict)
    expired: bool = False
    tasks: dict[TaskId, Task] = field(default_factory=dict)
    """Those with a live attempt here."""
    expected: dict[RunKey, Task] = field(default_factory=dict)
    """By the attempt that is prepared for each here."""
    offered_at: float = 0.0
    grant: Grant | None = None


@dataclass(frozen=True)
class Fault:
    """A machine could not take a task, and is not offered it again for a while."""

    reason: str
    until: float


@dataclass(frozen=True)
class PastMove:
    job: Job
    source: str
    destination: str
    cause: EndedBy
    resumed: bool
    at: float


class Pool:
    def __init__(
        self,
        site: Site,
        records: Iterable[Record],
        now: float,
        policies: Policies,
        elsewhere: Elsewhere,
        restart_limit_s: float,
    ) -> None:
        self.site, self.home = site, site.id
        self.policies, self.elsewhere, self.restart_limit_s = policies, elsewhere, restart_limit_s
        self.poll, self.demand = Poll(policies.information), Demand()
        self.jobs: dict[str, Job] = {}
        self.tasks: dict[str, list[Task]] = {}
        self.machines: dict[str, Machine] = {}
        """Its own, and all that it has ever borrowed."""
        self.leases: dict[str, Lease] = {}
        self.queue: list[Task] = []
        """Oldest first."""
        self.queued_alike: dict[Hashable, list[Task]] = {}
        """The same, by the shape that each had when it was queued."""
        self._queued_as: dict[TaskId, Hashable] = {}
        self.fits_its_own_system: dict[Hashable, bool] = {}
        """By shape, and good for one event."""
        self.finished: dict[str, Job] = {}
        """In the order that they finished."""
        self.by_key: dict[tuple[str, str], Job] = {}
        self.sealed: dict[RunKey, list[Parcel]] = {}
        self.faults: dict[TaskId, dict[str, Fault]] = {}
        self.recent_moves: deque[PastMove] = deque(maxlen=_MOVES_KEPT)
        self.needs_placing = False
        self.due_orders: dict[str, None] = {}
        self._changes: dict[int, Action] = {}
        self._load(list(records), now)

    def key_of(self, task: Task, attempt: Attempt) -> RunKey:
        return RunKey(self.home, task.job, task.index, attempt.number)

    def spec_of(self, task: Task) -> JobSpec:
        """With what has been learned of the task since it was submitted."""
        spec = self.jobs[task.job].spec
        if task.memory_bytes:
            spec = replace(spec, memory_bytes=task.memory_bytes, memory_is_a_guess=True)
        return spec if task.periodic else replace(spec, checkpoint_every_s=0)

    def task_of(self, run: RunKey) -> Task | None:
        tasks = self.tasks.get(run.job, []) if run.home == self.home else []
        return tasks[run.task] if run.task < len(tasks) else None

    def live_task(self, run: RunKey, machine: str | None = None) -> Task | None:
        """The task whose current attempt this is. Every other attempt is fenced off."""
        task = self.task_of(run)
        attempt = task.live if task else None
        return (
            task if attempt and attempt.number == run.attempt and machine in (None, attempt.machine) else None
        )

    def run_of(self, task: Task, attempt: Attempt) -> RunReport | None:
        return self.leases[attempt.machine].runs.get(self.key_of(task, attempt))

    def expected_task(self, run: RunKey, machine: str) -> Task | None:
        return self.leases[machine].expected.get(run) if machine in self.leases else None

    def successor_of(self, task: Task, move: Move) -> RunKey:
        return RunKey(self.home, task.job, task.index, move.successor)

    def set_move(self, task: Task, attempt: Attempt, move: Move | None) -> None:
        if (old := attempt.move) and old.successor and old.destination in self.leases:
            del self.leases[old.destination].expected[self.successor_of(task, old)]
            self.due_orders[old.destination] = None
        attempt.move = move
        self._expect(task, attempt)
        self.store(task)
        self.due_orders[attempt.machine] = None
        self.needs_placing = True

    def machine_named(self, name: str) -> Machine:
        named = [machine for machine in self.machines.values() if machine.info.name == name]
        if named:
            return min(named, key=lambda machine: machine.lender)
        if name in (names := {each.listing.info.name for _, each in self.elsewhere.listed()}):
            raise Refusal(f"{name} is at another site, which does not lend it now", Cause.NO_ROOM)
        names.update(machine.info.name for machine in self.own_machines())
        hint = suggestion(name, names) if names else "no agent has joined yet"
        raise Refusal(f"there is no machine {name!r}; {hint}")

    def own_machines(self) -> list[Machine]:
        return [machine for machine in self.machines.values() if not machine.lender]

    def known_machines(self) -> dict[str, MachineInfo]:
        """All that its jobs could run on, by id."""
        known = {machine: hearsay.listing.info for (_, machine), hearsay in self.borrowable()}
        return known | {machine.id: machine.info for machine in self.own_machines()}

    def borrowable(self) -> Iterator[tuple[Place, Hearsay]]:
        return (entry for entry in self.elsewhere.listed() if not self.bar_to(entry[0][0]))

    def bar_to(self, site: str) -> str:
        """Why none of that site's machines is ever borrowed."""
        if not (self.policies.sends or self.policies.receives):
            return f"{self.site.name} does not borrow"
        summary = self.elsewhere.summaries.get(site)
        if summary and summary.lends_to is not None and self.home not in summary.lends_to:
            return f"{self.elsewhere.peers.sites[site].name} does not lend to {self.site.name}"
        return ""

    def shape_of(self, task: Task) -> Hashable:
        """Tasks of one shape are refused by the same machines."""
        if task.attempts or (task.job, task.index) in self.faults or task.memory_bytes:
            return task.job, task.index
        spec = self.jobs[task.job].spec
        return (
            spec.on,
            spec.require,
            spec.cpus,
            spec.memory_bytes,
            spec.gpus,
            spec.network,
            spec.platform,
            spec.os,
        )

    def availability(self, machine: Machine) -> tuple[Availability, str]:
        lease = self.leases[machine.id]
        if lease.report is not None and lease.report.availability is Availability.LOST:
            return Availability.LOST, lease.report.reason
        if lease.expired:
            return Availability.LOST, "it has gone silent"
        if lease.report is None:
            return Availability.LOST, "not heard from since the coordinator started"
        if machine.draining:
            return Availability.DRAINING, "drained by the admin"
        return lease.report.availability, lease.report.reason

    def add_job(self, job: Job, tasks: list[Task]) -> None:
        self.jobs[job.id] = self.by_key[job.user, job.key] = job
        self.tasks[job.id] = tasks
        for task in tasks:
            if attempt := task.live:
                self.leases[attempt.machine].tasks[task.job, task.index] = task
                self._expect(task, attempt)
            elif task.outcome is None:
                self.enqueue(task)

    def remove_job(self, job: Job) -> None:
        del self.jobs[job.id], self.finished[job.id], self.by_key[job.user, job.key]
        self.erase(job)
        for task in self.tasks.pop(job.id):
            self.erase(task)

    def enqueue(self, task: Task) -> None:
        """Unless it is held."""
        if not task.held:
            shape = self._queued_as[task.job, task.index] = self.shape_of(task)
            for queue in (self.queue, self.queued_alike.setdefault(shape, [])):
                insort(queue, task, key=self.age)
            self.needs_placing = self.poll.need_is_new = True

    def dequeue(self, task: Task) -> None:
        """Or ends its hold."""
        if not task.held:
            shape = self._queued_as.pop((task.job, task.index))
            for queue in (self.queue, self.queued_alike[shape]):
                del queue[bisect_left(queue, self.age(task), key=self.age)]
            if not self.queued_alike[shape]:
                del self.queued_alike[shape]
        task.held = ""

    def number_an_attempt(self, task: Task, machine: str) -> tuple[int, str]:
        """With the boot of the agent that it is for."""
        report = self.leases[machine].report
        assert report is not None
        task.attempts_issued += 1
        return task.attempts_issued, report.boot

    def issue(self, task: Task, machine: str, number: int, boot: str) -> None:
        attempt = Attempt(number, machine, self.machines[machine].info.name, boot, task.checkpoint)
        attempt.state = State.MOVING if task.checkpoint else State.QUEUED
        task.attempts.append(attempt)
        self.attach(task, attempt)

    def attach(self, task: Task, attempt: Attempt) -> None:
        """Takes a task off the queue, to run as this attempt."""
        self.dequeue(task)
        self.leases[attempt.machine].tasks[task.job, task.index] = task
        self.due_orders[attempt.machine] = None
        self.store(task)

    def detach(self, task: Task, attempt: Attempt) -> None:
        del self.leases[attempt.machine].tasks[task.job, task.index]
        self.sealed.pop(self.key_of(task, attempt), None)
        self.needs_placing = True
        self.store(task)

    def finish(self, task: Task, outcome: State, reason: str, now: float) -> None:
        task.outcome, task.reason, task.held = outcome, reason, ""
        self.demand, self.needs_placing = self.demand.without(task), True
        self.faults.pop((task.job, task.index), None)
        self.due_orders |= dict.fromkeys(past.machine for past in task.attempts)  # For their keepsakes.
        self.store(task)
        if all(sibling.outcome for sibling in self.tasks[task.job]):
            job = self.finished[task.job] = self.jobs[task.job]
            job.finished_at = now
            self.store(job)

    def store(self, record: Record) -> None:
        self._changes[id(record)] = Store(record)

    def erase(self, record: Record) -> None:
        self._changes[id(record)] = Erase(record)

    def take_changes(self) -> list[Action]:
        changes, self._changes = list(self._changes.values()), {}
        return changes

    def _expect(self, task: Task, attempt: Attempt) -> None:
        if (move := attempt.move) and move.successor and move.destination in self.leases:
            self.leases[move.destination].expected[self.successor_of(task, move)] = task
            self.due_orders[move.destination] = None

    def age(self, task: Task) -> tuple[int, int]:
        return self.jobs[task.job].number, task.index

    def _load(self, records: list[Record], now: float) -> None:
        tasks: dict[str, list[Task]] = {}
        for record in records:
            if isinstance(record, Machine):
                self.machines[record.id] = record
                self.leases[record.id] = Lease(heard_at=now)  # Time to report, before anyone counts as lost.
            elif isinstance(record, Task):
                tasks.setdefault(record.job, []).append(record)
        jobs = [record for record in records if isinstance(record, Job)]
        for job in sorted(jobs, key=lambda job: job.number):
            self.add_job(job, sorted(tasks[job.id], key=lambda task: task.index))
        finished = [job for job in jobs if job.finished_at is not None]
        self.finished = {job.id: job for job in sorted(finished, key=lambda job: job.finished_at or 0)}
