"""Keeps a job's items supplied with tasks, but only with a few more than are running."""

from harvester.model import Array, Calls, ItemResult
from harvester_coordinator.core.kinds.items import batches, replicas
from harvester_coordinator.core.state.item_ledger import ItemLedger
from harvester_coordinator.core.state.records import BatchWorker, Item, Task
from harvester_coordinator.core.state.site_state import SiteState

_QUEUED_MIN = 2
_QUEUED_MAX = 64


def retire_ended_tasks(state: SiteState, ledger: ItemLedger) -> None:
    """Replaces each ended task by its item's result. Replicas stay until their vote is over."""
    dispatch = state.dispatches[ledger.id]
    ended = [task for task in state.tasks_of(ledger.id) if task.outcome]
    for task in ended:
        if isinstance(task.role, BatchWorker):
            state.remove_item_task(task)
    for item in dict.fromkeys(task.item for task in ended if task.item is not None):
        tasks = list(dispatch.by_item[item])
        if state.jobs[ledger.id].spec.replicas > 1:
            result = replicas.count_votes(state, ledger, item, tasks)
        else:
            result = replicas.result_of(tasks[0])
        if result:
            _retire_item(state, ledger, tasks, result)
    dispatch.has_open_votes = any(task.outcome for task in state.tasks[ledger.id].values())


def adjust_tasks(state: SiteState, ledger: ItemLedger) -> None:
    """Adds or removes queued tasks, so that their number follows the number that are running."""
    job = state.jobs[ledger.id]
    assert isinstance(job.spec.kind, Array | Calls)
    dispatch = state.dispatches[ledger.id]
    is_stopped = bool(ledger.hold or ledger.halted or job.is_waiting) or not ledger.has_work_left
    uses_batches = batches.are_used(state, job.id)
    if job.spec.replicas == 1 and (is_stopped or uses_batches):
        _return_unstarted_items(state, ledger)

    tasks = state.tasks_of(job.id)
    workers = [(task, task.role) for task in tasks if isinstance(task.role, BatchWorker)]
    running_workers = [role for task, role in workers if task.live]
    queued_workers = [task for task, _ in workers if not task.live]
    dispatch.workers = len(running_workers)
    running = sum(1 for task in tasks if task.live)
    queue_length = 0 if is_stopped else min(_QUEUED_MIN + running, _QUEUED_MAX)
    allowed = queue_length
    if at_once := job.spec.kind.at_once:
        allowed = at_once - len(dispatch.by_item) - len(running_workers)

    idle_workers = sum(1 for role in running_workers if not (role.batch or role.is_dismissed))
    unserved = batches.items_left(state, job.id) - idle_workers
    dispatch.is_supplied = unserved >= min(queue_length, allowed)
    wanted_workers = max(0, min(queue_length, allowed, unserved)) if uses_batches else 0
    for task in queued_workers[wanted_workers:]:
        state.remove_item_task(task)
    for _ in range(wanted_workers - len(queued_workers)):
        state.add_item_task(ledger, BatchWorker())

    if not uses_batches:
        queued_items = len({task.item for task in tasks if task.id in state.queue})
        for item in ledger.waiting.take(min(queue_length - queued_items, allowed)):
            for _ in range(job.spec.replicas):
                state.add_item_task(ledger, Item(item))


def _retire_item(state: SiteState, ledger: ItemLedger, tasks: list[Task], result: ItemResult) -> None:
    for task in tasks:
        for attempt in task.attempts:
            if attempt.started and attempt.ended_by:
                state.edit(ledger).note_attempt(attempt.machine_name, attempt.ended_by)
        state.edit(ledger).add_usage(attempt.usage for attempt in task.attempts)
        state.remove_item_task(task)
    state.edit(ledger).note_run_time(result.ran_s)
    state.record_item_result(ledger, result)


def _return_unstarted_items(state: SiteState, ledger: ItemLedger) -> None:
    for task in state.tasks_of(ledger.id):
        if isinstance(task.role, Item) and not (
            task.attempts or task.role.must_be_alone or task.memory_bytes
        ):
            state.remove_item_task(task)
            state.edit(ledger).waiting.put_back([task.role.number])
