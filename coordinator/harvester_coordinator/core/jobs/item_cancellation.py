"""Cancels some of an array's items, while the others go on."""

from collections.abc import Set

from harvester.model import EndReason, ItemResult, State
from harvester_coordinator.core.state.item_ledger import ItemLedger
from harvester_coordinator.core.state.records import BatchWorker, Verdict
from harvester_coordinator.core.state.site_state import SiteState


def cancel_items(state: SiteState, ledger: ItemLedger, items: Set[int], reason: str) -> None:
    """Passes over the items that have ended. One in a batch may yet run, but nothing of it is kept."""
    if not items or ledger.halted or ledger.id not in state.dispatches:
        return
    ended = state.edit(ledger).waiting.remove(items)
    for task in state.tasks_of(ledger.id):
        if isinstance(task.role, BatchWorker) and not items.isdisjoint(task.batch):
            ended += (item for item in task.batch if item in items)
            state.edit(task)
            task.role.batch = [item for item in task.batch if item not in items]
        elif task.item in items:
            state.cancel_task(task, Verdict(State.CANCELLED, reason))
    for item in ended:
        state.record_item_result(
            ledger, ItemResult(item, EndReason.CANCEL, None, reason, ended_at=state.wall_time)
        )
    state.mark_job_dirty(ledger.id)
