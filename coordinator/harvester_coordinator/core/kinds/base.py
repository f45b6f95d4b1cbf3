"""The interface that each kind of job implements, with the behaviour that most kinds share."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from harvester.errors import ErrorCode, RequestError
from harvester.jobs.history_text import event_view
from harvester.model import AttemptEnd, JobSpec, RunUsage, State, history, total_usage
from harvester.model.views import AttemptView, EventView
from harvester.protocol.messages import AttemptReport
from harvester_coordinator.core.state.records import (
    CANCELLED,
    Attempt,
    Copy,
    Job,
    Rank,
    SuspensionHold,
    Task,
    TaskRole,
    WholeJob,
)
from harvester_coordinator.core.state.site_state import SiteState

STATE_PRECEDENCE = (
    State.RUNNING,
    State.MOVING,
    State.SUSPENDED,
    State.QUEUED,
    State.HELD,
    State.CANCELLED,
    State.FAILED,
    State.DONE,
)
"""A job is in the first of these states that any of its tasks is in."""


class JobRules(ABC):
    """Applies commands and reports to one job. It keeps nothing itself, so it is made anew for each use.

    A method that refuses raises `RequestError` before it changes anything.
    """

    def __init__(self, state: SiteState, job: Job) -> None:
        self.state = state
        self.job = job

    @property
    def tasks(self) -> list[Task]:
        return self.state.tasks_of(self.job.id)

    # Commands

    @classmethod
    def complete_spec(cls, spec: JobSpec) -> JobSpec:
        """Returns a submitted specification with what its kind implies, or refuses it."""
        return spec

    @abstractmethod
    def submit(self, submitted: JobSpec) -> None:
        """Adds the new job with its tasks or its ledger. `submitted` lacks the site's defaults."""

    def cancel(self, reason: str) -> None:
        for task in self.tasks:
            self.state.cancel_task(task, CANCELLED)

    def is_being_cancelled(self) -> bool:
        return any(task.cancelling for task in self.tasks)

    def can_be_saved_now(self, task: Task) -> bool:
        return self.state.scheduler.allocations[task.id].can_be_saved

    def evict_for_hold(self, task: Task, *, by_force: bool) -> None:
        self.state.evict(task, "it is put on hold", by_force=by_force)

    def tasks_to_release(self) -> list[Task]:
        return [task for task in self.tasks if task.hold]

    def call_off_hold(self, task: Task) -> None:
        """Lets a released task stay on its machine, if it has not left yet."""
        self.state.call_off_eviction(task)

    def retry(self, failed_items: list[int]) -> None:
        """Has a finished job's work start again from the beginning. The caller reopens the job."""
        self._require_a_failure(has_failed_items=False)
        for old in self.tasks:
            attempts = [replace(each, adoptable=False, is_before_a_retry=True) for each in old.attempts]
            role = _fresh_role(old.role)
            task = Task(old.job, old.index, role, attempts, old.attempts_issued, history=old.history)
            self.state.replace_task(task)
            self.state.log(task, history.Retried())

    @abstractmethod
    def task_to_move(self) -> Task:
        """Returns the task that `harvester migrate` applies to."""

    # Reports and the passing of time

    @abstractmethod
    def end_attempt(self, task: Task, ending: AttemptEnd, *, lost_work: bool = True) -> None:
        """Ends a task's live attempt, and decides what becomes of the task."""

    def may_adopt(self, task: Task) -> bool:
        """Says whether the task's attempt may count again if its silent machine comes back."""
        return True

    def note_readiness_to_leave(self, task: Task, attempt: Attempt, report: AttemptReport) -> None:
        """Tells the scheduler whether the attempt could leave without losing work."""
        can_be_saved = not report.started or (report.savable and not attempt.last_save_failed)
        self.state.scheduler.allocations[task.id].can_be_saved = can_be_saved
        if report.wants_another_machine:
            self.state.migrating[task.id] = task
        elif report.would_be_sent_ahead:
            self.state.to_send_ahead[task.id] = task
        if attempt.eviction and not (attempt.eviction.by_force or can_be_saved or report.ending):
            self._lift_failed_hold(task)
            self.state.log(task, history.EvictionCalledOff())
            self.state.call_off_eviction(task)

    def after_report(self) -> None:  # noqa: B027
        """Lets a gang keep its ranks in step, after each report from a machine that runs one of them."""

    def tick(self) -> None:  # noqa: B027
        """Does the job's timed work, about once a second. A single job has none."""

    # Views

    def leading_task(self) -> Task:
        """Returns the task whose state and reason are shown as the job's."""
        return min(self.tasks, key=precedence_of)

    def count_tasks(self) -> dict[State, int]:
        return dict(Counter(task.state for task in self.tasks))

    def attempt_views(self) -> Iterator[AttemptView]:
        for task in self.tasks:
            yield from self._views_of(task, task.attempts)

    def usage(self) -> RunUsage | None:
        """Returns what all of the job's attempts have used so far."""
        return total_usage(self.state.usage_of(task, each) for task in self.tasks for each in task.attempts)

    def history_views(self) -> list[EventView]:
        return [event_view(entry) for entry in self.tasks[0].history]

    def _views_of(self, task: Task, attempts: list[Attempt]) -> Iterator[AttemptView]:
        for attempt in attempts:
            if attempt.started:
                yield AttemptView(
                    attempt.machine_name,
                    attempt.ended_by,
                    attempt.checkpoints,
                    attempt.wall_started_at,
                    attempt.wall_ended_at,
                    *figures_of(self.state.usage_of(task, attempt)),
                )

    def _lift_failed_hold(self, task: Task) -> None:
        """Releases a task that was to be saved and held, and could not be saved."""
        if task.hold and not isinstance(task.hold, SuspensionHold):
            self.state.set_hold(task, None)
            if not task.cancelling:
                self.state.edit(self.job).stopped_by = ""

    def _require_a_failure(self, *, has_failed_items: bool) -> None:
        job = self.job.id
        has_ended = job in self.state.finished
        if has_ended and self.job.unmet_conditions:
            raise cannot_be_retried(self.job)
        if self.state.outcome_of(job) is State.DONE or not (has_ended or has_failed_items):
            raise RequestError(f"nothing of job {job} has failed{'' if has_ended else ' so far'}")


def _fresh_role(old: TaskRole) -> TaskRole:
    if isinstance(old, Copy):
        return Copy(earlier_usage=old.earlier_usage)
    return Rank() if isinstance(old, Rank) else WholeJob()


def precedence_of(task: Task) -> tuple[int, bool]:
    return STATE_PRECEDENCE.index(task.state), not task.live


def figures_of(usage: RunUsage | None) -> tuple[float | None, float | None, int | None]:
    """Returns the running time, the cpu time and the peak memory as views show them."""
    if usage is None:
        return None, None, None
    return round(usage.run_s, 3), round(usage.cpu_s, 3), usage.peak_memory_bytes or None


def cannot_be_retried(job: Job) -> RequestError:
    return RequestError(f"job {job.id} cannot be tried again by itself; submit it anew")


def still_being_stopped(job: Job) -> RequestError:
    return RequestError(f"job {job.id} is still being stopped; try again in a moment", ErrorCode.TOO_EARLY)
