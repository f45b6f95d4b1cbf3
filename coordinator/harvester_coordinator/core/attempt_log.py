"""Tells the audit record where each attempt ran and how it ended, and the report what work it did.

Nothing here may show what an owner did. So every eviction reads the same, freezes are left out, and no text
from an agent is passed on.
"""

from collections.abc import Iterable, Iterator

from harvester.jobs.arrays import Labels
from harvester.model import AttemptEnd, Calls, EndReason, ItemResult, RunUsage, State
from harvester_coordinator.core import accounting, actions
from harvester_coordinator.core.state.records import Attempt, BatchWorker, Copy, Item, Rank, Task
from harvester_coordinator.core.state.site_state import SiteState
from harvester_coordinator.core.state.work import Work, WorkAmounts

_STRETCH_S = 3600.0
"""A long attempt's work is stored this often, so that a report puts it in the right period."""
_RANGES_MAX = 64
"""A batch worker's items share one entry, until they make this many ranges."""

_INTERRUPTED = "left the machine"
_ENDINGS = {
    EndReason.CANCEL: "cancelled",
    EndReason.TIME: "reached its time limit",
    EndReason.MEMORY: "reached its memory limit",
    EndReason.LIMIT: "reached a limit",
    EndReason.UNHEALTHY: "failed its probe",
    EndReason.OUTGREW: "outgrew the machine's memory",
    EndReason.ENVIRONMENT: "its environment could not be built",
    EndReason.UNSAVED: "ended without saving",
    EndReason.LOST: "its machine was lost",
    EndReason.FAULT: "its machine had a fault",
    EndReason.BAD_CHECKPOINT: "its checkpoint did not load",
    EndReason.UNLOADABLE: "its checkpoint did not load",
    EndReason.BAD_INPUT: "its files were damaged",
    EndReason.WITHDRAWN: "its work was over",
}


def note_start(state: SiteState, task: Task, attempt: Attempt) -> None:
    _audit(state, task, attempt, "attempt start", "from a checkpoint" if attempt.base else "")


def note_progress(state: SiteState, task: Task, attempt: Attempt, usage: RunUsage) -> None:
    """Stores the work of a live attempt, if enough of it has gathered."""
    if state.wall_time - _uncounted_since(state, attempt, usage) >= _STRETCH_S:
        state.edit(task)
        attempt.usage = usage
        _audit_items(state, task, attempt)
        _store_work(state, task, attempt, usage, _amounts(state, task, usage))


def note_items(state: SiteState, task: Task, results: Iterable[ItemResult]) -> None:
    """Gathers the items that a batch worker has run in its record, which the caller has stored."""
    worker = task.role
    assert isinstance(worker, BatchWorker) and task.live is not None
    labels = Labels(state.jobs[task.job].spec.sweep)
    for result in results:
        worker.items_run_s += result.ran_s
        worker.items_cpu_s += result.cpu_s or 0.0
        label = labels.of(result.item)
        ranges = worker.unaudited.setdefault(_describe_end(result.by, result.exit_code), [])
        _add_range(ranges, label, label)
        if len(ranges) >= _RANGES_MAX:
            _audit_items(state, task, task.live)


def note_end(state: SiteState, task: Task, ending: AttemptEnd, *, is_wasted: bool) -> None:
    """Records the end of the task's attempt, which must still be live."""
    attempt = task.live
    assert attempt is not None
    is_a_worker = isinstance(task.role, BatchWorker)
    usage = _usage_until_now(state, task, attempt, is_silent=ending.by is EndReason.LOST)
    _audit_items(state, task, attempt)
    # A batch worker may return items, and be dismissed, before its agent has reported its start.
    if not (attempt.started or (is_a_worker and usage.run_s)):
        return
    amounts = _amounts(state, task, usage)
    how = _describe_end(ending.by, ending.exit_code)
    if not is_a_worker and (attempt.is_called_off or not ending.by.has_result):
        saved_s = _checkpointed_s(task, attempt) if is_wasted else usage.run_s
        saved_cpu_s = min(amounts.held_cpu_s, saved_s * state.jobs[task.job].spec.cpus)
        amounts = amounts._replace(saved_cpu_s=saved_cpu_s, lost_cpu_s=amounts.held_cpu_s - saved_cpu_s)
    _store_work(state, task, attempt, usage, amounts)
    _audit(state, task, attempt, "attempt end", how)


def note_adoption(state: SiteState, task: Task, attempt: Attempt) -> None:
    """Takes back the end of an attempt whose machine was counted as lost, and has come back."""
    if not attempt.started:
        return
    _audit(state, task, attempt, "attempt start", "it went on, since its machine came back")
    if (counted := attempt.counted) and (at := attempt.counted_until) is not None:
        attempt.counted = counted._replace(saved_cpu_s=0.0, lost_cpu_s=0.0)
        correction = _work(state, task, attempt, at, at, attempt.counted.minus(counted))
        state.pending.add_action(actions.StoreWork(correction))


def unstored_work(state: SiteState) -> Iterator[Work]:
    """Yields what the live attempts have done since their work was last stored."""
    for session in state.sessions.values():
        for task in session.tasks.values():
            if (attempt := task.live) and attempt.started:
                usage = _usage_until_now(state, task, attempt, is_silent=False)
                yield _latest_work(state, task, attempt, usage, _amounts(state, task, usage))


def _describe_end(by: EndReason, exit_code: int | None) -> str:
    return f"exit {exit_code or 0}" if by is EndReason.EXIT else _ENDINGS.get(by, _INTERRUPTED)


def _audit(state: SiteState, task: Task, attempt: Attempt, action: str, news: str) -> None:
    job = state.jobs[task.job]
    what = f"attempt {attempt.number}"
    match task.role:
        case Item(number):
            what += f" of task {Labels(job.spec.sweep).of(number)}"
        case Rank():
            what += f" of rank {task.index}"
        case Copy():
            what += f" of copy {task.index}"
        case BatchWorker():
            what += f" of batch worker {task.index}"
    detail = f"{what} on {attempt.machine_name}" + (f": {news}" if news else "")
    state.pending.add_action(actions.Audit(job, action, detail, attempt.machine_name))


def _audit_items(state: SiteState, task: Task, attempt: Attempt) -> None:
    if not isinstance(worker := task.role, BatchWorker):
        return
    noun = "calls" if isinstance(state.jobs[task.job].spec.kind, Calls) else "tasks"
    for how, ranges in worker.unaudited.items():
        merged: list[tuple[int, int]] = []
        for first, last in sorted(ranges):
            _add_range(merged, first, last)
        labels = ",".join(str(first) if first == last else f"{first}-{last}" for first, last in merged)
        _audit(state, task, attempt, "batch", f"{noun} {labels}: {how}")
    worker.unaudited = {}


def _add_range(ranges: list[tuple[int, int]], first: int, last: int) -> None:
    if ranges and ranges[-1][1] == first - 1:
        first = ranges.pop()[0]
    ranges.append((first, last))


def _usage_until_now(state: SiteState, task: Task, attempt: Attempt, *, is_silent: bool) -> RunUsage:
    """Adds what the home knows to the agent's last measurement, which may be old or missing."""
    measured = state.usage_of(task, attempt)
    reading = state.readings.get(task.job, {}).get(task.index)
    usage = measured or RunUsage()
    run_s = usage.run_s
    cpu_s = usage.cpu_s
    if measured is None and not is_silent:
        run_s = attempt.unsaved_s + accounting.uncharged_s(state, attempt)
    elif reading and attempt.state is State.RUNNING and not is_silent:
        run_s += state.now - reading.at
    if isinstance(task.role, BatchWorker):
        run_s = max(run_s, task.role.items_run_s)
        cpu_s = max(cpu_s, task.role.items_cpu_s)
    return RunUsage(run_s, cpu_s, joules=usage.joules)


def _amounts(state: SiteState, task: Task, usage: RunUsage) -> WorkAmounts:
    held_cpu_s = usage.run_s * state.jobs[task.job].spec.cpus
    unmetered_cpu_s = usage.cpu_s if usage.joules is None else 0.0
    return WorkAmounts(held_cpu_s, usage.cpu_s, unmetered_cpu_s, usage.joules or 0.0)


def _checkpointed_s(task: Task, attempt: Attempt) -> float:
    """Returns how much of the attempt's own running is in a checkpoint."""
    checkpoint = task.checkpoint
    if checkpoint is None or checkpoint.attempt != attempt.number:
        return 0.0
    return max(0.0, checkpoint.snapshot.ran_s - (attempt.base.snapshot.ran_s if attempt.base else 0.0))


def _uncounted_since(state: SiteState, attempt: Attempt, usage: RunUsage) -> float:
    known = (at for at in (attempt.counted_until, attempt.wall_started_at) if at is not None)
    return min(next(known, state.wall_time - usage.run_s), state.wall_time)


def _store_work(state: SiteState, task: Task, attempt: Attempt, usage: RunUsage, totals: WorkAmounts) -> None:
    state.pending.add_action(actions.StoreWork(_latest_work(state, task, attempt, usage, totals)))
    attempt.counted = totals
    attempt.counted_until = state.wall_time


def _latest_work(
    state: SiteState, task: Task, attempt: Attempt, usage: RunUsage, totals: WorkAmounts
) -> Work:
    amounts = totals.minus(attempt.counted or WorkAmounts())
    return _work(state, task, attempt, _uncounted_since(state, attempt, usage), state.wall_time, amounts)


def _work(
    state: SiteState, task: Task, attempt: Attempt, started_at: float, ended_at: float, amounts: WorkAmounts
) -> Work:
    job = state.jobs[task.job]
    group = state.scheduler.config.group_of(job.user_name) or ""
    return Work(job.user, job.user_name, group, attempt.machine_name, started_at, ended_at, amounts)
