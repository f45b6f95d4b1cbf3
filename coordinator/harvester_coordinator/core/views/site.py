"""The one way in which the coordinator's shell reads its core."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice, zip_longest

from harvester.model import AttemptKey, Availability, ItemResult, JobSpec, MachineInfo, PackageSources, State
from harvester.model.central_settings import SettingView
from harvester.model.views import (
    Finding,
    JobView,
    MachineView,
    OverviewView,
    PoolSample,
    QueueView,
    ReservationView,
    SiteView,
    TaskView,
    UserView,
    WhyView,
)
from harvester.protocol.messages import Batch, GetBatch, Jobs, ListJobs, MoveProgress, PastJob
from harvester_checkpoint.store.blobs import Blob
from harvester_coordinator.core import attempt_log
from harvester_coordinator.core.agents import central_settings, checkups
from harvester_coordinator.core.kinds import rules_of
from harvester_coordinator.core.kinds.items import batches
from harvester_coordinator.core.kinds.items.executor import ABANDONED
from harvester_coordinator.core.placement.known_machines import known_machines, machine_named
from harvester_coordinator.core.placement.planner import Planner
from harvester_coordinator.core.state.item_ledger import ItemLedger
from harvester_coordinator.core.state.records import Deletion, Job, Machine, Notice, Task, TaskId, Verdict
from harvester_coordinator.core.state.site_state import SiteState
from harvester_coordinator.core.state.work import Work
from harvester_coordinator.core.views import explain, jobs, machines, moves, tasks, users
from harvester_coordinator.core.views.job_index import JobIndex
from harvester_coordinator.scheduling.config import SchedulingConfig


class SiteViews:
    """Answers questions about the site. The records that it returns must not be changed."""

    def __init__(self, state: SiteState, planner: Planner, index: JobIndex) -> None:
        self.site = state.site
        self._state = state
        self._planner = planner
        self._index = index

    @property
    def now(self) -> float:
        return self._state.now

    @property
    def keep_for_s(self) -> float:
        return self._state.config.keep_for_s

    @property
    def lost_after_s(self) -> float:
        return self._state.config.lost_after_s

    @property
    def scheduling_config(self) -> SchedulingConfig:
        return self._state.scheduler.config

    # Records

    @property
    def jobs(self) -> Mapping[str, Job]:
        """Returns every job by its id, in the order of submission."""
        return self._state.jobs

    @property
    def ledgers(self) -> Mapping[str, ItemLedger]:
        return self._state.ledgers

    @property
    def machines(self) -> Mapping[str, Machine]:
        return self._state.machines

    @property
    def unmerged(self) -> Mapping[str, int]:
        """Returns the arrays that wait for their files to be merged, each with its ledger's round."""
        return self._state.unmerged

    def own_machines(self) -> list[Machine]:
        return self._state.own_machines()

    def has_machine_called(self, name: str) -> bool:
        return name in self._state.machine_index.own_by_name

    def is_gone(self, machine: str) -> bool:
        """Says whether a machine of this site's has said goodbye, or has been silent for a whole lease."""
        session = self._state.sessions.get(machine)
        if session is None or self.machines[machine].lender:
            return False
        return session.expired or (
            session.report is not None and session.report.availability is Availability.LOST
        )

    def jobs_running_on(self, user: str) -> list[str]:
        """Lists the user's jobs that have an attempt which has not been told to leave."""
        tasks = (task for session in self._state.sessions.values() for task in session.tasks.values())
        staying = {task.job for task in tasks if task.live and not task.live.eviction and not task.cancelling}
        return sorted(job for job in staying if self.jobs[job].user == user)

    def job_by_key(self, user: str, key: str) -> Job | None:
        return self._state.by_key.get((user, key))

    @property
    def next_free_number(self) -> int:
        return self._state.numbers.next_free

    def job_by_number(self, number: int) -> Job | Deletion | None:
        job = self._state.numbers.job_with(number)
        return (self.jobs.get(job) or self.deletion_of(job)) if job else None

    def last_job_of(self, user: str) -> Job | None:
        return next((job for job in reversed(self._state.jobs.values()) if job.user == user), None)

    def deletion_of(self, job: str) -> Deletion | None:
        return self._state.deletions.of_job(job)

    def deletions_of_user(self, user: str) -> Iterator[Deletion]:
        return self._state.deletions.of_user(user)

    def overdue_jobs(self, user: str) -> Iterator[str]:
        return self._state.retention.overdue(user, self.now)

    def due_notices(self, limit: int) -> list[tuple[Job, Notice]]:
        """Takes the users in turn, so that one's backlog for a server that hangs delays nobody else's."""
        now = self.now
        by_user = defaultdict[str, list[tuple[Job, Notice]]](list)
        for job in self._state.notifying.values():
            if len(due := by_user[job.user]) < limit:
                due += ((job, notice) for notice in job.notices if notice.due_at <= now)
        in_turn = chain.from_iterable(zip_longest(*by_user.values()))
        return list(islice(filter(None, in_turn), limit))

    def tasks_of(self, job: str) -> Mapping[int, Task]:
        return self._state.tasks[job]

    def tasks_of_item(self, job: str, item: int) -> list[Task]:
        dispatch = self._state.dispatches.get(job)
        return dispatch.by_item.get(item, []) if dispatch else []

    def oldest_attempts_kept(self) -> dict[TaskId, int]:
        """Returns, for each copy of a service, the number of the oldest attempt whose output is kept."""
        services = (job for job in self._state.jobs.values() if job.spec.copies)
        copies = (task for job in services for task in self._state.tasks_of(job.id))
        return {task.id: task.attempts[0].number for task in copies if task.attempts}

    def leading_task(self, job: Job) -> Task:
        return rules_of(self._state, job.id).leading_task()

    def live_task(self, key: AttemptKey, machine: str | None = None) -> Task | None:
        return self._state.live_task(key, machine)

    def prepared_task(self, key: AttemptKey, machine: str) -> Task | None:
        """Returns the task for which this attempt is prepared on the machine, if there is one."""
        session = self._state.sessions.get(machine)
        return session.prepared.get(key) if session else None

    # Manifests

    def input_manifests(self, job: Job) -> list[Blob]:
        return [job.spec.inputs, *(blob for each in job.parent_outputs for blob in (each.inputs, each.files))]

    def snapshot_manifests(self, task: Task) -> list[Blob]:
        snapshots = [kept.snapshot for kept in (*task.checkpoints, task.result) if kept]
        if task.live:
            committed = self._state.committed.get(self._state.key_of(task, task.live), [])
            snapshots += (each.snapshot for each in committed)
        return [snapshot.manifest for snapshot in snapshots]

    def all_manifests(self, job: Job) -> list[Blob]:
        """Returns every manifest that the job's records name. Those of its items are only on disk."""
        manifests = self.input_manifests(job)
        for task in self._state.tasks_of(job.id):
            manifests += self.snapshot_manifests(task)
        if (ledger := self.ledgers.get(job.id)) and ledger.merged_output:
            manifests += ledger.merged_output.manifests
        return manifests

    # Batch workers and executors

    def is_idle(self, worker: AttemptKey) -> bool:
        return batches.is_idle(self._state, worker)

    def is_worth_asking_again(self, request: GetBatch, is_late: bool) -> bool:
        return batches.is_worth_asking_again(self._state, request, is_late)

    def batch_for(self, worker: AttemptKey, is_late: bool) -> Batch | None:
        return batches.reply_to(self._state, worker, is_late)

    def calls_wanted(self, job: str) -> int:
        return batches.calls_wanted(self._state, job) if job in self._state.dispatches else 0

    def was_abandoned(self, job: Job) -> bool:
        """Says whether an executor should submit its job again. That must not undo the admin's hold."""
        return self.ledgers[job.id].halted == Verdict(State.CANCELLED, ABANDONED) and not job.stopped_by

    # Descriptions for people

    def job_view(self, job: Job, *, in_full: bool = False) -> JobView:
        return jobs.job_view(self._state, job, in_full=in_full)

    def past_job(self, job: Job) -> PastJob:
        return jobs.past_job(self._state, job)

    def unstored_work(self) -> Iterator[Work]:
        return attempt_log.unstored_work(self._state)

    def brief_views(self, job_ids: Iterable[str]) -> list[JobView]:
        return jobs.brief_views(self._state, job_ids)

    def job_page(self, viewer: str | None, request: ListJobs) -> Jobs:
        """The viewer is a user's key, or None for the admin, who sees every job."""
        return jobs.job_page(self._state, self._index, viewer, request)

    def overview(self, viewer: str | None) -> OverviewView:
        return jobs.overview(self._state, self._index, viewer)

    def jobs_revision(self, viewer: str | None) -> int:
        return self._index.revision(viewer)

    def machines_revision(self) -> int:
        return self._state.machine_changes

    def use_of_job(self, job: str) -> tuple[float, int] | None:
        """Returns the cpus and the memory that a job uses now, or None if none of it is being measured."""
        if not (readings := self._state.readings.get(job, {}).values()):
            return None
        return sum(each.cpus for each in readings), sum(each.memory_bytes for each in readings)

    def use_of_site(self) -> PoolSample:
        return machines.use_of_site(self._state, self._index.counts(None))

    def why(self, job: Job) -> WhyView:
        return explain.why(self._state, job)

    def task_views(self, job: Job, items: range, results: Iterable[ItemResult]) -> list[TaskView]:
        return tasks.task_views(self._state, job, items, results)

    def move_progress(self, job: Job, attempt: int, after_event: int) -> MoveProgress:
        return moves.move_progress(self.leading_task(job), attempt, after_event)

    def obstacle(self, job: Job) -> str:
        return explain.obstacle(self._state, job)

    def saving_warning(self, job: Job, submitted: JobSpec) -> str:
        return explain.saving_warning(self._state, job, submitted)

    def machine_views(self) -> list[MachineView]:
        return machines.machine_views(self._state)

    def is_missing(self, machine: Machine) -> bool | None:
        """Says whether a machine has gone silent without warning. Just after a start, that is not known."""
        session = self._state.sessions[machine.id]
        if machine.has_left:
            return False
        return session.expired if session.expired or session.report else None

    def setting_views(self) -> list[SettingView]:
        return central_settings.views(self._state)

    def checkups(self, checkup_id: str, machine_names: Iterable[str]) -> dict[str, tuple[Finding, ...]]:
        return checkups.answers(self._state, checkup_id, machine_names)

    def known_machines(self) -> list[MachineInfo]:
        """Returns the machines of the whole pool."""
        return list(known_machines(self._state).values())

    def queue_views(self) -> list[QueueView]:
        return machines.queue_views(self._state)

    def package_sources(self) -> tuple[PackageSources, ...]:
        return machines.package_sources(self._state)

    def site_views(self) -> list[SiteView]:
        return machines.site_views(self._state, self._planner.demand())

    def reservation_views(self) -> list[ReservationView]:
        return machines.reservation_views(self._state)

    def user_views(self, members: Iterable[str]) -> list[UserView]:
        return users.user_views(self._state, members)

    def drain_status(self, machine_name: str) -> str:
        return machines.drain_status(self._state, machine_named(self._state, machine_name))
