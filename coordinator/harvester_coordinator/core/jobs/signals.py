"""Keeps the signals that users send to a job, until the agent that runs the task has delivered them."""

from collections.abc import Set

from harvester.errors import RequestError
from harvester.model import Signal, history
from harvester_coordinator.core import events
from harvester_coordinator.core.state.records import BatchWorker, Task
from harvester_coordinator.core.state.site_state import SiteState

_PENDING_MAX = 32
_KEYS_KEPT = 16


def send(state: SiteState, event: events.Signalled, items: Set[int] | None) -> None:
    """Has a signal sent to each task that is under way, or only to those that run these items."""
    job = state.jobs[event.job]
    if event.key in job.signal_keys:
        return
    tasks = [task for task in state.tasks_of(job.id) if items is None or task.item in items]
    under_way = [task for task in tasks if _has_processes(task)]
    if not under_way:
        raise RequestError(f"job {job.id} is running no task that could be sent {event.signal.name}")
    if any(len(task.signals) >= _PENDING_MAX for task in under_way):
        raise RequestError(f"job {job.id} has yet to get {_PENDING_MAX} signals; wait until it runs again")
    state.edit(job).signal_keys = [*job.signal_keys[1 - _KEYS_KEPT :], event.key]
    for task in under_way:
        state.edit(task).signals_made += 1
        task.signals = [*task.signals, (task.signals_made, event.signal)]
        state.log(task, history.Signalled(event.signal.name))
        if task.live:
            state.notify_agent(task.live.machine)


def note_delivered(state: SiteState, task: Task, last_number: int) -> None:
    pending: list[tuple[int, Signal]] = [each for each in task.signals if each[0] > last_number]
    if pending != task.signals:
        state.edit(task).signals = pending


def _has_processes(task: Task) -> bool:
    """Says whether the task has processes of its own, on a machine or in the checkpoint that it awaits."""
    if task.outcome or isinstance(task.role, BatchWorker):
        return False
    is_saved = task.checkpoint is not None and task.checkpoint.snapshot.has_memory
    return is_saved or (task.live is not None and task.live.started)
