"""A service, whose copies each run on a machine of their own until the job is cancelled.

Each copy is a task. It is saved and moved like any other. Where another task would end, a copy starts again
after a pause, which doubles with each failure and is reset by a good run. Only its latest attempts are kept.
"""

from harvester.errors import RequestError
from harvester.formatting.units import format_duration
from harvester.jobs.history_text import event_view
from harvester.model import AttemptEnd, EndReason, JobSpec, RunUsage, State, history, total_usage
from harvester.model.views import EventView
from harvester.protocol.messages import AttemptReport
from harvester_coordinator.core.jobs import attempt_end
from harvester_coordinator.core.kinds.single import SingleJob
from harvester_coordinator.core.state.records import CANCELLED, Attempt, Checkpoint, Copy, Task

FIRST_PAUSE_S = 1.0
PAUSE_S_MAX = 300.0
GOOD_RUN_S = 60.0
"""A copy that has been healthy for this long is forgiven its earlier failures."""
ATTEMPTS_KEPT = 10
_STARTUP_S_MAX = 3600.0
_NEVER_READY = (EndReason.BAD_INPUT, EndReason.ENVIRONMENT)


class ServiceJob(SingleJob):
    @classmethod
    def complete_spec(cls, spec: JobSpec) -> JobSpec:
        if spec.on and spec.copies > 1:
            raise RequestError(
                "copies run on different machines, so --copies takes --require in place of --on"
            )
        return spec

    def submit(self, submitted: JobSpec) -> None:
        spec = self.job.spec
        if spec.time_s:
            raise RequestError(
                f"a service runs until it is cancelled, and the queue {spec.queue} ends jobs after "
                f"{format_duration(spec.time_s)}; choose another --queue"
            )
        self.state.add_job(self.job, [Task(self.job.id, index, Copy()) for index in range(spec.copies)], None)

    def can_be_saved_now(self, task: Task) -> bool:
        """A service is made to be restarted, so a hold need not be forced."""
        return True

    def evict_for_hold(self, task: Task, *, by_force: bool) -> None:
        super().evict_for_hold(task, by_force=True)

    def call_off_hold(self, task: Task) -> None:
        """Releases a copy and ends its back-off, since the user may have mended the cause of its failures."""
        super().call_off_hold(task)
        copy = self._edit_copy(task)
        copy.restart_at = None
        copy.pause_s = 0.0

    def task_to_move(self) -> Task:
        if len(self.tasks) > 1:
            raise RequestError(
                f"job {self.job.id} has {len(self.tasks)} copies, which move by themselves; "
                "`harvester drain` clears a machine of them"
            )
        return super().task_to_move()

    def end_attempt(self, task: Task, ending: AttemptEnd, *, lost_work: bool = True) -> None:
        state = self.state
        closed = attempt_end.close(state, task, ending, lost_work=lost_work)
        self._edit_copy(task).healthy_since = None
        if ending.by.has_result and closed.attempt.started and not task.cancelling:
            task.result = Checkpoint(closed.attempt.number, ending.result) if ending.result else task.result
            self._restart_later(closed, _describe_end(ending))
        elif (verdict := attempt_end.judge(state, closed)) is None:
            attempt_end.conclude(state, closed, None)
        elif task.cancelling:
            state.finish_task(task, CANCELLED)
        elif ending.by in _NEVER_READY and not self._has_run_or_may_yet():
            for each in self.tasks:
                state.finish_task(each, verdict)
        else:
            self._restart_later(closed, f"failed ({verdict.reason})")
        dropped = task.attempts[:-ATTEMPTS_KEPT]
        task.copy.earlier_usage = total_usage([task.copy.earlier_usage, *(each.usage for each in dropped)])
        del task.attempts[:-ATTEMPTS_KEPT]

    def may_adopt(self, task: Task) -> bool:
        """Another copy may have been given the machine before it is heard to have this one still."""
        return len(self.tasks) == 1

    def note_readiness_to_leave(self, task: Task, attempt: Attempt, report: AttemptReport) -> None:
        super().note_readiness_to_leave(task, attempt, report)
        is_healthy = report.is_healthy and report.state is State.RUNNING and not report.ending
        if is_healthy != (task.copy.healthy_since is not None):
            copy = self._edit_copy(task)
            copy.healthy_since = self.state.now if is_healthy else None
            attempt.has_been_healthy |= is_healthy

    def tick(self) -> None:
        now = self.state.now
        for task in self.tasks:
            copy = task.copy
            if copy.restart_at is not None and now >= copy.restart_at:
                self._edit_copy(task).restart_at = None
                self.state.enqueue(task)
            if copy.pause_s and copy.healthy_since is not None and now >= copy.healthy_since + GOOD_RUN_S:
                self._edit_copy(task).pause_s = 0.0

    def usage(self) -> RunUsage | None:
        return total_usage([super().usage(), *(task.copy.earlier_usage for task in self.tasks)])

    def history_views(self) -> list[EventView]:
        if len(self.tasks) == 1:
            return super().history_views()
        views = (event_view(entry, f"copy {task.index}: ") for task in self.tasks for entry in task.history)
        return sorted(views, key=lambda view: view.at or 0.0)

    def _edit_copy(self, task: Task) -> Copy:
        return self.state.edit(task).copy

    def _has_run_or_may_yet(self) -> bool:
        return any(
            task.live or task.result or any(each.started for each in task.attempts) for task in self.tasks
        )

    def _restart_later(self, closed: attempt_end.ClosedAttempt, cause: str) -> None:
        task = closed.task
        copy = self._edit_copy(task)
        copy.restarts += 1
        copy.last_failure = cause
        copy.pause_s = min(max(FIRST_PAUSE_S, 2 * copy.pause_s), PAUSE_S_MAX)
        copy.restart_at = self.state.now + copy.pause_s
        if closed.ending.by is EndReason.UNHEALTHY and not closed.attempt.has_been_healthy:
            copy.startup_s = min(2 * copy.startup_s, _STARTUP_S_MAX)
        # Whatever has ended the copy may be in its saved memory too. Files that it has saved are kept.
        task.checkpoints = [each for each in task.usable_checkpoints if not each.snapshot.has_memory]
        task.passed_over = 0
        self.state.log(task, history.Restarting(closed.attempt.machine_name, cause, copy.pause_s))


def _describe_end(ending: AttemptEnd) -> str:
    if ending.by is not EndReason.EXIT:
        return ending.detail
    return f"exited with {ending.exit_code}" + (f" ({ending.detail})" if ending.detail else "")
