"""The methods through which a coordinator's jobs, tasks and attempts change."""

import heapq
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from harvester.formatting.text import clip
from harvester.model import (
    LONG_TEXT_MAX,
    Calls,
    EndReason,
    ItemResult,
    Site,
    State,
)
from harvester.model.history import HistoryEntry, HistoryEvent
from harvester_coordinator.core.actions import Record
from harvester_coordinator.core.config import CoreConfig
from harvester_coordinator.core.events import SnapshotCommitted
from harvester_coordinator.core.state.item_ledger import ItemLedger
from harvester_coordinator.core.state.job_numbers import JobNumbers
from harvester_coordinator.core.state.machine_state import MachineState
from harvester_coordinator.core.state.records import (
    Attempt,
    BatchWorker,
    CentralSetting,
    Deletion,
    Eviction,
    Hold,
    Item,
    Job,
    Machine,
    Move,
    Notice,
    NumberBlock,
    Rank,
    Reservation,
    Task,
    TaskId,
    UnmetCondition,
    Usage,
    Verdict,
)
from harvester_coordinator.core.state.remote_sites import RemoteSites
from harvester_coordinator.core.state.transient import (
    AgentSession,
    ItemDispatch,
    MachineBackoff,
)
from harvester_coordinator.policies.policy_set import PolicySet
from harvester_coordinator.scheduling.config import SchedulingConfig
from harvester_coordinator.scheduling.model import Allocation, PendingRequest
from harvester_coordinator.scheduling.scheduler import Scheduler

HISTORY_ENTRIES_MAX = 50


class SiteState(MachineState):
    """Loads one site's records, and changes them together with their indexes.

    Rules may read any attribute. They change a record only through `edit` or another method of this class,
    which has it stored, keeps the indexes right, and notes which agents and jobs must be looked at again.
    After every event the records equal what is on disk. The simulator checks that, and `invariants` too.
    """

    def __init__(
        self,
        site: Site,
        records: Iterable[Record],
        now: float,
        config: CoreConfig,
        policies: PolicySet,
        remote_sites: RemoteSites,
    ) -> None:
        super().__init__(site, now, config, policies, remote_sites)
        self._alarms: list[tuple[float, str]] = []
        """This heap has the jobs that wait for a time of the wall clock. Some entries may be out of date."""
        self._alarm_times: dict[str, float] = {}
        self._awaited_at: dict[TaskId, str] = {}
        self._load(list(records))

    # Changing any record of a job

    def edit_attempt(self, task: Task) -> Attempt:
        """Returns the task's live attempt. The task will be stored, and the attempt's agent sent orders."""
        attempt = self.edit(task).live
        assert attempt is not None
        self.notify_agent(attempt.machine)
        return attempt

    def log(self, record: Task | ItemLedger, event: HistoryEvent, at: float | None = None) -> None:
        """Adds an event to the history that the submitter sees, unless it repeats the last one."""
        last = record.history[-1] if record.history else None
        if last is None or last.event != event:
            entry = HistoryEntry(last.number + 1 if last else 1, self.wall_time if at is None else at, event)
            self.edit(record).history = [*record.history[1 - HISTORY_ENTRIES_MAX :], entry]

    def mark_job_dirty(self, job: str) -> None:
        if job in self.dispatches:
            self.pending.dirty_jobs[job] = None

    def _note_news(self, job: str) -> None:
        if self.jobs[job].notify:
            self.pending.jobs_with_news[job] = None

    # Changing jobs

    def add_job(self, job: Job, tasks: list[Task], ledger: ItemLedger | None) -> None:
        if namesake := self.deletions.take(job.id):
            self._forget_deletion(namesake)
        if job.spec.number:
            self.numbers.give_to_job(job.user, job.spec.number, job.id)
        self._index_job(job, tasks, ledger)
        for record in (job, *self.holdable_records(job.id)):
            self.edit(record)

    def reopen_job(self, job: Job) -> None:
        """Makes a finished job unfinished again, so that it can be retried."""
        self.edit(job).finished_at = None
        job.wall_ended_at = None
        job.received_at = None
        job.delivered_before = None
        job.queued_at = self.now
        self.retention.discard(job)
        del self.finished[job.id]
        self._index_unfinished(job)
        self._note_news(job.id)

    def finish_job(self, job: Job) -> None:
        self.edit(job).finished_at = self.now
        job.wall_ended_at = max(self.wall_time, job.wall_started_at or job.submitted_at)
        self.finished[job.id] = job
        self.pending.ended_jobs.append(job)
        self._retain(job)
        self.dispatches.pop(job.id, None)
        self.services.pop(job.id, None)
        for parent in job.awaited_parents:
            self.children.get(parent, {}).pop(job.id, None)
        self.tell_children(job.id)
        self._note_news(job.id)

    def set_notices(self, job: Job, notices: list[Notice]) -> None:
        self.edit(job).notices = notices
        if notices:
            self.notifying[job.id] = job
        else:
            self.notifying.pop(job.id, None)

    def set_unmet_conditions(self, job: Job, remaining: list[UnmetCondition]) -> None:
        """Drops all of a job's conditions but these."""
        parents = job.awaited_parents
        self.edit(job).unmet_conditions = remaining
        for parent in set(parents).difference(job.awaited_parents):
            self.children.get(parent, {}).pop(job.id, None)

    def tell_children(self, job: str, *results: ItemResult) -> None:
        if self.children.get(job):
            self.pending.parents_with_news.setdefault(job, []).extend(results)

    def set_alarm(self, job: Job) -> None:
        if (time := job.next_alarm) is not None and self._alarm_times.get(job.id) != time:
            self._alarm_times[job.id] = time
            heapq.heappush(self._alarms, (time, job.id))

    def take_due_alarms(self) -> list[Job]:
        """Returns the unfinished jobs for which a date or a delay may have passed."""
        due = []
        while self._alarms and self._alarms[0][0] <= self.wall_time:
            _, job = heapq.heappop(self._alarms)
            self._alarm_times.pop(job, None)
            if job in self.jobs and job not in self.finished:
                due.append(self.jobs[job])
        return due

    def note_received(self, job: Job, *, is_in_place: bool) -> None:
        self.edit(job).received_at = self.now
        if is_in_place and job.delivered_before is None:
            job.delivered_before = self.numbers.next_free
        self._retain(job)

    def remove_job(self, job: Job, deletion: Deletion) -> None:
        self.retention.discard(job)
        if dropped := self.deletions.add(self.edit(deletion)):
            self._forget_deletion(dropped)
        for record in (job, *self.holdable_records(job.id)):
            self.pending.erase(record)
        del self.jobs[job.id]
        del self.tasks[job.id]
        del self.finished[job.id]
        del self.by_key[job.user, job.key]
        self.ledgers.pop(job.id, None)
        self.children.pop(job.id, None)
        self.notifying.pop(job.id, None)

    def set_hold(self, record: Task | ItemLedger, hold: Hold | None) -> None:
        """Holds a task or a ledger, or releases it. A released task is queued by `enqueue`."""
        self.edit(record).hold = hold
        self._note_news(record.id if isinstance(record, ItemLedger) else record.job)
        if isinstance(record, ItemLedger):
            self.mark_job_dirty(record.id)
        elif hold:
            self.dequeue(record)

    # Changing the items of a job

    def add_item_task(self, ledger: ItemLedger, role: Item | BatchWorker) -> Task:
        """Makes and queues a batch worker, or a task for an item that has left the waiting ones."""
        task = Task(ledger.id, ledger.tasks_made, role, hold=ledger.hold)
        self.edit(ledger).tasks_made += 1
        self.tasks[ledger.id][task.index] = self.edit(task)
        if isinstance(role, Item):
            task.retries_used = ledger.retries_used.get(role.number, 0)
            self.dispatches[ledger.id].by_item.setdefault(role.number, []).append(task)
        else:
            task.memory_bytes = ledger.memory_bytes
        self.enqueue(task)
        return task

    def remove_item_task(self, task: Task) -> None:
        self.dequeue(task)
        self.backoffs.pop(task.id, None)
        del self.tasks[task.job][task.index]
        if task.item is not None:
            by_item = self.dispatches[task.job].by_item
            by_item[task.item] = self.other_replicas(task)
            if not by_item[task.item]:
                del by_item[task.item]
        self.edit(self.ledgers[task.job])
        self.pending.erase(task)

    def record_item_result(self, ledger: ItemLedger, result: ItemResult) -> None:
        if result.detail:
            result = replace(result, detail=clip(result.detail, LONG_TEXT_MAX))
        if success_code := self.jobs[ledger.id].spec.success_code:
            result = replace(result, success_code=success_code)
        self.edit(ledger).note_result(result)
        self.tell_children(ledger.id, result)
        self.pending.store_result(ledger.id, result)

    def halt_items(self, ledger: ItemLedger, verdict: Verdict) -> None:
        """Lets no more of a job's items start, and takes no more calls."""
        self.edit(ledger).halted = verdict
        ledger.is_open = False
        self.mark_job_dirty(ledger.id)

    # Changing tasks

    def replace_task(self, task: Task) -> None:
        """Puts a fresh task in the place of the finished one that has the same id."""
        self.tasks[task.job][task.index] = self.edit(task)

    def enqueue(self, task: Task, bound_for: Sequence[str] = ()) -> None:
        """Queues the task, unless it is running, held, ended or waiting for a parent."""
        if task.id in self.queue or not self.may_be_queued(task):
            return
        job = self.jobs[task.job]
        self.queue[task.id] = task
        self.scheduler.add(
            PendingRequest((job.number, task.index), job.queued_at, task.id, self.resource_request(task))
        )
        if bound_for:
            self.pending.bound_tasks.append((task, list(bound_for)))
        self.poll.need_is_new = True
        self.request_placement()

    def dequeue(self, task: Task, *, has_started: bool = False) -> None:
        if self.queue.pop(task.id, None):
            self.scheduler.remove(task.id, self.now, has_started=has_started)
            self.demand = self.demand.without(task)
            self.request_placement()

    def back_off(self, task: Task, machine: str, reason: str, duration_s: float) -> None:
        """Keeps the task away from a machine for a while."""
        self.backoffs.setdefault(task.id, {})[machine] = MachineBackoff(reason, self.now + duration_s)

    def cancel_task(self, task: Task, verdict: Verdict) -> None:
        """Ends a waiting task with this verdict, or has a running one stopped."""
        if task.live:
            self.edit_attempt(task)
            task.cancelling = True
        elif task.outcome is None:
            self.finish_task(task, verdict)

    def finish_task(self, task: Task, verdict: Verdict) -> None:
        """Gives a task its outcome. A job without items finishes with its last task."""
        self.dequeue(task)
        self.edit(task).outcome = verdict.state
        task.reason = verdict.reason
        task.hold = None
        self.demand = self.demand.without(task)
        self.request_placement()
        self.backoffs.pop(task.id, None)
        for past in task.attempts:
            self.notify_agent(past.machine)  # It may now drop its cached checkpoint.
        self.mark_job_dirty(task.job)
        if task.job not in self.ledgers and all(each.outcome for each in self.tasks_of(task.job)):
            self.finish_job(self.jobs[task.job])

    # Changing attempts

    def start(self, task: Task, machines: Sequence[str]) -> None:
        """Starts a queued task on a machine, or a gang on one for each rank, with one attempt number."""
        tasks = self.tasks_of(task.job) if isinstance(task.role, Rank) else [task]
        issued = max(each.attempts_issued for each in tasks)
        for each, machine in zip(tasks, machines, strict=True):
            self.edit(each).attempts_issued = issued
            self.issue_attempt(each, machine, *self.number_an_attempt(each, machine))

    def number_an_attempt(self, task: Task, machine: str) -> tuple[int, str]:
        """Returns a number that the task has never had, and the boot id of the machine's agent."""
        report = self.sessions[machine].report
        assert report is not None
        self.edit(task).attempts_issued += 1
        return task.attempts_issued, report.boot

    def issue_attempt(self, task: Task, machine: str, number: int, boot: str) -> None:
        attempt = Attempt(number, machine, self.machines[machine].info.name, boot, task.checkpoint)
        attempt.issued_at = self.now
        attempt.state = State.MOVING if task.checkpoint else State.QUEUED
        task.attempts.append(attempt)
        self.attach_attempt(task)

    def attach_attempt(self, task: Task) -> None:
        """Takes a task off the queue, because its last attempt is now live."""
        self.dequeue(task, has_started=True)
        self._index_attempt(task, self.edit_attempt(task))

    def end_attempt(self, task: Task, attempt: Attempt, by: EndReason) -> None:
        """Marks a live attempt as ended, and frees its room."""
        self.edit(task)
        attempt.usage = self.usage_of(task, attempt)
        attempt.ended_by = by
        attempt.ended_at = self.now
        attempt.wall_ended_at = max(self.wall_time, attempt.wall_started_at or 0.0)
        self._drop_reading(task)
        del self.sessions[attempt.machine].tasks[task.id]
        self.scheduler.release(task.id, self.now)
        self.committed.pop(self.key_of(task, attempt), None)
        self.migrating.pop(task.id, None)
        self.to_send_ahead.pop(task.id, None)
        if task.job in self.running_gangs and not any(rank.live for rank in self.tasks_of(task.job)):
            del self.running_gangs[task.job]
        self.mark_job_dirty(task.job)
        self._note_news(task.job)
        self.free_kept_room(task)
        self.mark_machine_dirty(attempt.machine)

    def note_committed(self, event: SnapshotCommitted) -> None:
        """Remembers an attempt's last two uploads. An agent has at most one that is not yet recorded."""
        if self.live_task(event.key) and not self.committed_snapshot(event.key, event.snapshot):
            self.committed[event.key] = [*self.committed.get(event.key, [])[-1:], event]

    def set_move(self, task: Task, move: Move | None) -> None:
        """Plans, changes or calls off the move of a task's live attempt, and tells both machines."""
        attempt = self.edit_attempt(task)
        old = attempt.move
        if old and old.successor and old.destination in self.sessions:
            del self.sessions[old.destination].prepared[self.successor_of(task, old)]
            self.notify_agent(old.destination)
        self.free_kept_room(task)
        attempt.move = move
        self._index_move(task, attempt)
        self.request_placement()

    def evict(self, task: Task, why: str, *, by_force: bool, comes_back: bool = False) -> None:
        """Orders the task's live attempt to leave, unless it already has an order that is as strong."""
        attempt = task.live
        if attempt is None or (attempt.eviction and (attempt.eviction.by_force or not by_force)):
            return
        self.edit_attempt(task).eviction = Eviction(why, by_force, comes_back)
        self.scheduler.note_leaving(self.scheduler.allocations[task.id], not comes_back, self.now)
        self.set_move(task, None)

    def call_off_eviction(self, task: Task) -> None:
        if task.live and task.live.eviction:
            self.edit_attempt(task).eviction = None
            self.scheduler.note_leaving(self.scheduler.allocations[task.id], False, self.now)

    def keep_room(self, machine: str, task: Task) -> None:
        self._awaited_at[task.id] = machine
        self.sessions[machine].awaited[task.id] = task
        self.mark_machine_dirty(machine)

    def free_kept_room(self, task: Task) -> str | None:
        """Returns the machine on which room was kept for the task, if there was one."""
        if machine := self._awaited_at.pop(task.id, None):
            del self.sessions[machine].awaited[task.id]
            self.mark_machine_dirty(machine)
        return machine

    # Changing users and scheduling

    def edit_usage(self, user: str) -> Usage:
        """Returns a user's record, brought up to date with what the scheduler has counted."""
        usage = self.edit(self.usage.setdefault(user, Usage(user)))
        shares = self.scheduler.shares
        leaves = shares.leaves.get(user, {})
        usage.past = {queue: shares.past(leaf, self.now) for queue, leaf in leaves.items()}
        usage.at = self.now
        usage.latest_runs_s = self.scheduler.runtimes.latest_s.get(user, [])
        return usage

    def apply_scheduling_config(self, config: SchedulingConfig) -> None:
        """Replaces the scheduler with one that has new settings, and the same requests and allocations."""
        for user in self.usage:
            self.edit_usage(user)
        old = self.scheduler
        self.scheduler = Scheduler(config)
        self.scheduler.consumables.counts = old.consumables.counts
        self._restore_usage()
        self.scheduler.waiting.take_over(old.waiting)
        for allocation in old.allocations.values():
            was_leaving = allocation.is_leaving
            allocation.is_leaving = False
            self.scheduler.admit(allocation, self.now)
            self.scheduler.note_leaving(allocation, was_leaving, self.now)
        self.request_placement()

    # Keeping the indexes

    def _index_job(self, job: Job, tasks: list[Task], ledger: ItemLedger | None) -> None:
        self.jobs[job.id] = job
        self.by_key[job.user, job.key] = job
        self.tasks[job.id] = {task.index: task for task in tasks}
        self.jobs_numbered = job.number
        if job.notices:
            self.notifying[job.id] = job
        if ledger:
            self.ledgers[job.id] = ledger
        if job.finished_at is None:
            self._index_unfinished(job)

    def _index_unfinished(self, job: Job) -> None:
        for parent in job.awaited_parents:
            self.children.setdefault(parent, {})[job.id] = None
        self.set_alarm(job)
        if job.spec.copies:
            self.services[job.id] = None
        if job.id in self.ledgers:
            self.dispatches[job.id] = ItemDispatch(heard_at=self.now)
            self.mark_job_dirty(job.id)
        for task in self.tasks[job.id].values():
            if task.item is not None:
                self.dispatches[job.id].by_item.setdefault(task.item, []).append(task)
            if attempt := task.live:
                self._index_attempt(task, attempt)
                self._index_move(task, attempt)
            self.enqueue(task)

    def _index_attempt(self, task: Task, attempt: Attempt) -> None:
        self.sessions[attempt.machine].tasks[task.id] = task
        if isinstance(task.role, Rank):
            self.running_gangs[task.job] = None
        self.mark_job_dirty(task.job)
        allocation = Allocation(
            task.id,
            self.resource_request(task),
            attempt.machine,
            attempt.issued_at,
            preemptions=task.preemptions,
        )
        self.scheduler.admit(allocation, self.now)
        is_leaving = attempt.eviction is not None and not attempt.eviction.comes_back
        self.scheduler.note_leaving(allocation, is_leaving, self.now)
        self.mark_machine_dirty(attempt.machine)

    def _index_move(self, task: Task, attempt: Attempt) -> None:
        if (move := attempt.move) is None:
            return
        self.migrating[task.id] = task
        if move.destination in self.sessions:
            if not move.is_ahead:
                self.keep_room(move.destination, task)
            if move.successor:
                self.sessions[move.destination].prepared[self.successor_of(task, move)] = task
                self.notify_agent(move.destination)

    def _forget_deletion(self, deletion: Deletion) -> None:
        self.pending.erase(deletion)
        self.numbers.forget_job(deletion.id)

    def _drop_reading(self, task: Task) -> None:
        readings = self.readings.get(task.job, {})
        if readings.pop(task.index, None) and not readings:
            del self.readings[task.job]

    def _retain(self, job: Job) -> None:
        if job.received_at is None and self._has_a_result(job):
            self.retention.keep_until_fetched(job, _kept_since(job))
        else:
            self.retention.start_expiry(job, _kept_since(job))

    def _has_a_result(self, job: Job) -> bool:
        """Says whether a finished job has anything to fetch. An executor collects its own results."""
        if ledger := self.ledgers.get(job.id):
            return bool(ledger.ended) and not isinstance(job.spec.kind, Calls)
        return any(attempt.started for task in self.tasks_of(job.id) for attempt in task.attempts)

    def _restore_usage(self) -> None:
        shares = self.scheduler.shares
        for user, usage in self.usage.items():
            self.scheduler.runtimes.latest_s[user] = usage.latest_runs_s
            for queue, past in usage.past.items():
                shares.restore(shares.account(user, queue), past, self.now - usage.at, self.now)

    def _load(self, records: list[Record]) -> None:
        jobs: list[Job] = []
        tasks: dict[str, list[Task]] = {}
        deletions: list[Deletion] = []
        for record in records:
            match record:
                case Job():
                    jobs.append(record)
                case Task():
                    tasks.setdefault(record.job, []).append(record)
                case ItemLedger():
                    self.ledgers[record.id] = record
                case Machine():
                    self.machines[record.id] = record
                    self.machine_index.put(record)
                    self.loans.note_change(record.id)
                    # Its agent has a whole lease in which to report.
                    self.sessions[record.id] = AgentSession(heard_at=self.now)
                case Usage():
                    self.usage[record.id] = record
                case Reservation():
                    self.reservations[record.id] = record
                case CentralSetting():
                    self.central_settings[record.id] = record
                case Deletion():
                    deletions.append(record)
        self.numbers = JobNumbers(self.pending, (each for each in records if isinstance(each, NumberBlock)))
        self._restore_usage()
        for job in sorted(jobs, key=lambda job: job.number):
            self._index_job(job, sorted(tasks.get(job.id, ()), key=lambda task: task.index), None)
        finished = [job for job in jobs if job.finished_at is not None]
        self.finished = {job.id: job for job in sorted(finished, key=lambda job: job.finished_at or 0)}
        for job in sorted(finished, key=_kept_since):
            self._retain(job)
        for deletion in sorted(deletions, key=lambda each: each.deleted_at):
            self.deletions.add(deletion)
            self.jobs_numbered = max(self.jobs_numbered, deletion.number)


def _kept_since(job: Job) -> float:
    """Returns the time from which `keep-for` counts for a finished job."""
    assert job.finished_at is not None
    return job.finished_at if job.received_at is None else job.received_at
