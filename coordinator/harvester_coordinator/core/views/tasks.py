"""Describes the tasks of an array, for `harvester tasks`."""

from collections.abc import Iterable

from harvester.jobs.arrays import Labels
from harvester.model import ItemResult, State
from harvester.model.views import TaskView
from harvester_coordinator.core.kinds.base import precedence_of
from harvester_coordinator.core.state.records import Job, Task
from harvester_coordinator.core.state.site_state import SiteState


def task_views(state: SiteState, job: Job, items: range, results: Iterable[ItemResult]) -> list[TaskView]:
    """Describes these items, given the results of all of them that have ended."""
    labels = Labels(job.spec.sweep)
    ledger = state.ledgers[job.id]
    ended = {result.item: result for result in results}
    started = _tasks_by_item(state.tasks_of(job.id))
    unstarted = State.HELD if ledger.hold else State.QUEUED
    views = []
    for item in items:
        label = labels.of(item)
        if result := ended.get(item):
            views.append(_view_of_result(label, result))
        elif task := started.get(item):
            views.append(_view_of_task(label, task))
        elif ledger.halted:
            views.append(TaskView(label, {}, ledger.halted.state, reason=ledger.halted.reason))
        else:
            views.append(TaskView(label, {}, unstarted))
    return views


def _tasks_by_item(tasks: list[Task]) -> dict[int, Task]:
    """Finds the task that is furthest along with each item. A batch worker stands for its first item."""
    found: dict[int, Task] = {}
    for task in sorted(tasks, key=precedence_of):
        item = task.batch[0] if task.batch else task.item
        if item is not None:
            found.setdefault(item, task)
    return found


def _view_of_task(label: int, task: Task) -> TaskView:
    machine = task.live.machine_name if task.live else None
    started_at = next((each.wall_started_at for each in task.attempts if each.started), None)
    return TaskView(label, {}, task.state, machine=machine, started_at=started_at)


def _view_of_result(label: int, result: ItemResult) -> TaskView:
    has_run = bool(result.machine)
    return TaskView(
        task=label,
        parameters={},
        state=result.state,
        exit_code=result.exit_code,
        run_s=round(result.ran_s, 3) if has_run else None,
        cpu_s=None if result.cpu_s is None else round(result.cpu_s, 3),
        peak_memory_bytes=result.peak_memory_bytes,
        machine=result.machine or None,
        reason=result.detail,
        started_at=result.started_at,
        ended_at=result.ended_at,
        ended_by=result.by,
    )
