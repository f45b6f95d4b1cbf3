"""What a coordinator knows only while it runs. After a restart, reports bring back all of it that matters."""

from dataclasses import dataclass, field
from typing import NamedTuple

from harvester.model import AttemptKey, EndReason, RunUsage, Site
from harvester.model.views import Finding
from harvester.protocol.messages import AttemptReport, Report
from harvester_coordinator.core.state.records import Job, Task, TaskId
from harvester_coordinator.policies import Load


@dataclass
class LoanGrant:
    """A loan of one machine, as the lending site knows it."""

    site: Site
    cpus: int
    until: float
    kept_until: float
    """The machine is lent to no other site before this time, unless a guest arrives first."""


@dataclass(frozen=True)
class Demand:
    """Sums up the work that was left waiting after the last placement."""

    load: Load = field(default_factory=Load)
    misfit_cpus: int = 0
    """Waiting tasks that only another site could run now need this many. They are not part of `load`."""
    to_offload: list[Task] = field(default_factory=list)
    """Machines should be borrowed for these tasks."""
    runnable_here: list[Task] = field(default_factory=list)
    """This holds one waiting task of each shape that the site's own machines could run."""

    def without(self, gone: Task) -> "Demand":
        to_offload = [task for task in self.to_offload if task is not gone]
        runnable_here = [task for task in self.runnable_here if task is not gone]
        return Demand(self.load, self.misfit_cpus, to_offload, runnable_here)


@dataclass
class AgentSession:
    """The home's view of one agent. It expires when the agent has been silent for a whole lease."""

    heard_at: float
    report: Report | None = None
    attempts: dict[AttemptKey, AttemptReport] = field(default_factory=dict)
    """These are the attempts in `report`."""
    expired: bool = False
    tasks: dict[TaskId, Task] = field(default_factory=dict)
    """These tasks have their live attempt on this machine."""
    prepared: dict[AttemptKey, Task] = field(default_factory=dict)
    """This maps each attempt that is prepared here to the task that is moving."""
    awaited: dict[TaskId, Task] = field(default_factory=dict)
    """Room is kept here for these tasks."""
    host: str = ""
    offered_at: float = 0.0
    """The machine last answered a poll, or gained room, at this time."""
    grant: LoanGrant | None = None
    checkups: dict[str, tuple[Finding, ...] | None] = field(default_factory=dict)
    """This holds the latest requests of `harvester doctor` by their ids, each with its answer or None."""

    @property
    def foreign_attempts(self) -> tuple[tuple[str, int], ...]:
        """Returns the home and the cpus of each attempt that the machine runs for another site."""
        return self.report.foreign_attempts if self.report and not self.expired else ()

    def lent_cpus(self, home: str | None = None) -> int:
        return sum(cpus for each, cpus in self.foreign_attempts if home in (None, each))

    @property
    def unused_cpus(self) -> int:
        """Returns the cpus that are lent, and that the borrower has not yet filled."""
        return max(0, self.grant.cpus - self.lent_cpus(self.grant.site.id)) if self.grant else 0


class Reading(NamedTuple):
    """The newest measurement of a live attempt."""

    usage: RunUsage
    at: float
    cpus: float
    """The attempt has kept this many busy since the reading before."""
    memory_bytes: int


class IdleWorker(NamedTuple):
    """A batch worker that has asked for items, and waits for an executor to send some."""

    wants: int
    since: float


@dataclass
class ItemDispatch:
    """The bookkeeping for handing out an unfinished job's items. It accompanies the job's ledger."""

    heard_at: float
    """The job's executor last called at this time."""
    total: int = 0
    """The executor has this many calls, whether or not it has sent them."""
    by_item: dict[int, list[Task]] = field(default_factory=dict)
    idle_workers: dict[int, IdleWorker] = field(default_factory=dict)
    workers: int = 0
    is_supplied: bool = False
    """More items would not lead to more tasks."""
    has_open_votes: bool = False


@dataclass(frozen=True)
class MachineBackoff:
    """A machine could not take a task, and is not offered it again for a while."""

    reason: str
    until: float


@dataclass(frozen=True)
class PastMove:
    """A recent move, which `harvester top` shows."""

    job: Job
    source: str
    destination: str
    cause: EndReason
    resumed: bool
    at: float
