"""What arrays and executors share: a ledger of items, and tasks that come and go to run them.

An item runs alone, as a task that is saved and moved like any job. Once an array's items have proved quick
they go to batch workers instead, as an executor's calls always do. A task that has ended leaves only its
item's result.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from itertools import islice, repeat

from msgspec.structs import replace

from harvester.errors import RequestError
from harvester.jobs.arrays import Labels
from harvester.jobs.history_text import event_view
from harvester.model import KILLED, AttemptEnd, Calls, EndReason, RunUsage, State, total_usage
from harvester.model.views import AttemptView, EventView
from harvester.protocol.messages import AttemptReport
from harvester_coordinator.core.jobs import attempt_end
from harvester_coordinator.core.kinds.base import STATE_PRECEDENCE, JobRules, precedence_of
from harvester_coordinator.core.kinds.items import batches, replicas, supply
from harvester_coordinator.core.state.item_ledger import ItemLedger
from harvester_coordinator.core.state.records import Attempt, BatchWorker, Item, Task, Verdict

_TASKS_WITH_A_HISTORY = 20


class ItemJob(JobRules):
    @property
    def ledger(self) -> ItemLedger:
        return self.state.ledgers[self.job.id]

    # Commands

    def cancel(self, reason: str) -> None:
        if self.job.id in self.state.dispatches and self.ledger.has_work_left:
            self.state.set_hold(self.ledger, None)
            self.state.halt_items(self.ledger, Verdict(State.CANCELLED, reason))
        super().cancel(reason)

    def is_being_cancelled(self) -> bool:
        return self.ledger.halted is not None

    def task_to_move(self) -> Task:
        raise RequestError(
            f"job {self.job.id} has many tasks, which move by themselves; `harvester drain` empties a machine"
        )

    # Reports and the passing of time

    def end_attempt(self, task: Task, ending: AttemptEnd, *, lost_work: bool = True) -> None:
        state = self.state
        ending = self._reinterpret(task, ending)
        if isinstance(task.role, BatchWorker):
            batches.end_worker(state, task, ending)
            return
        replicas.cast_vote(state, task, ending)
        closed = attempt_end.close(state, task, ending, lost_work=lost_work)
        attempt_end.conclude(state, closed, attempt_end.judge(state, closed))

    def may_adopt(self, task: Task) -> bool:
        return isinstance(task.role, Item) and self.job.spec.replicas == 1

    def note_readiness_to_leave(self, task: Task, attempt: Attempt, report: AttemptReport) -> None:
        if isinstance(task.role, BatchWorker):
            self.state.scheduler.allocations[task.id].can_be_saved = self._leaves_soon(task)
        else:
            super().note_readiness_to_leave(task, attempt, report)

    def review(self) -> None:
        """Clears away ended tasks, makes new ones, and finishes the job once nothing is left to run."""
        state = self.state
        ledger = self.ledger
        if not ledger.has_work_left:
            for worker in [task for task in self.tasks if task.live]:
                self.end_attempt(worker, AttemptEnd(EndReason.WITHDRAWN))
        supply.retire_ended_tasks(state, ledger)
        supply.adjust_tasks(state, ledger)
        if not ledger.has_work_left and any(task.live for task in self.tasks):
            state.mark_job_dirty(self.job.id)
        elif not state.tasks[self.job.id] and (ledger.halted or not ledger.has_work_left):
            self._finish()

    # Views

    def leading_task(self) -> Task:
        """Returns a stand-in with the index -1 if the job has no unfinished task."""
        if unfinished := [task for task in self.tasks if not task.outcome]:
            return min(unfinished, key=precedence_of)
        ledger = self.ledger
        whole = Task(self.job.id, -1, hold=ledger.hold, outcome=self.state.outcome_of(self.job.id))
        if whole.outcome is None:
            return whole
        if ledger.halted:
            whole.reason = ledger.halted.reason
            whole.exit_code = KILLED if ledger.halted.state is State.CANCELLED else None
        elif ledger.first_failure:
            _, whole.exit_code, whole.reason = ledger.first_failure
            if self.job.spec.sweep or isinstance(self.job.spec.kind, Calls):
                whole.reason = f"{ledger.ended[State.FAILED]:,} of its {ledger.size:,} tasks did not succeed"
        elif cancelled := ledger.ended.get(State.CANCELLED):
            whole.reason = f"cancelled, in {cancelled:,} of its {ledger.size:,} tasks"
            whole.exit_code = KILLED
        else:
            whole.exit_code = 0
        return whole

    def count_tasks(self) -> dict[State, int]:
        """Counts items, since those are what users know as tasks."""
        ledger = self.ledger
        counts = Counter(ledger.ended)
        counts.update(task.state for task in self.tasks if task.batch)
        size = ledger.size
        if dispatch := self.state.dispatches.get(self.job.id):
            size = max(size, dispatch.total)
            for tasks in dispatch.by_item.values():
                counts[min((task.state for task in tasks), key=STATE_PRECEDENCE.index)] += 1
        unstarted = State.HELD if ledger.hold else State.QUEUED
        counts[ledger.halted.state if ledger.halted else unstarted] += size - counts.total()
        return dict(+counts)

    def attempt_views(self) -> Iterator[AttemptView]:
        for machine, counts in self.ledger.attempts.items():
            for by, times in counts.items():
                yield from repeat(AttemptView(machine, by, 0), times)
        for task in self.tasks:
            if isinstance(task.role, Item):
                yield from self._views_of(task, task.attempts)
            elif task.batch:
                yield from self._views_of(task, task.attempts[-1:])

    def usage(self) -> RunUsage | None:
        """The ledger counts an array's batches by their results, and an executor's workers once they end."""
        parts = [self.ledger.usage]
        for task in self.tasks:
            if isinstance(task.role, Item):
                parts += (self.state.usage_of(task, attempt) for attempt in task.attempts)
            elif task.live and isinstance(self.job.spec.kind, Calls):
                parts.append(self.state.usage_of(task, task.live))
        return total_usage(parts)

    def history_views(self) -> list[EventView]:
        labels = Labels(self.job.spec.sweep)
        views = [event_view(entry) for entry in self.ledger.history]
        alone = ((task.item, task) for task in self.tasks if task.item is not None)
        for item, task in islice(alone, _TASKS_WITH_A_HISTORY):
            views += (event_view(entry, f"task {labels.of(item)}: ") for entry in task.history)
        return views

    @abstractmethod
    def _leaves_soon(self, worker: Task) -> bool:
        """Says whether a batch worker would soon leave without losing work, if it were asked to."""

    @abstractmethod
    def _finish(self) -> None:
        """This is called once the job has no task left, and will get no more."""

    def _lift_failed_hold(self, task: Task) -> None:
        """Does nothing, because a job with items stays held as a whole."""

    def _reinterpret(self, task: Task, ending: AttemptEnd) -> AttemptEnd:
        """Tells a failure that every item would meet, which halts the job, from one machine's fault."""
        assert task.live is not None
        if ending.by is EndReason.CANCEL and not task.cancelling:
            return AttemptEnd(EndReason.FAULT, detail="its agent cancelled it unasked")
        if ending.by not in (EndReason.ENVIRONMENT, EndReason.BAD_INPUT) or self.job.spec.replicas > 1:
            return ending
        another_has_started = self.ledger.ended.get(State.DONE) or any(
            each.item is not None and each.live and each.live.started for each in self.tasks
        )
        if ending.by is EndReason.ENVIRONMENT and another_has_started:
            return replace(ending, by=EndReason.FAULT)
        failure = Verdict(State.FAILED, attempt_end.why_unready(task.live.machine_name, ending))
        self.state.halt_items(self.ledger, self.ledger.halted or failure)
        return ending
