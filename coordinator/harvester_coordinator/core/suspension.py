"""Holds all of a user's jobs while they are suspended or their membership has ended, and releases them.

No work is lost by it. A task that cannot be saved runs on to its end, and does not start again if it is
evicted. A job that was held already keeps the hold that it has.
"""

from harvester.model import history
from harvester_coordinator.core.jobs import dependencies
from harvester_coordinator.core.kinds import rules_of
from harvester_coordinator.core.state.item_ledger import ItemLedger
from harvester_coordinator.core.state.records import Job, SuspensionHold
from harvester_coordinator.core.state.site_state import SiteState


def apply(state: SiteState, user: str, reason: str) -> None:
    """Holds the user's jobs for this reason, or releases them if there is none."""
    for job in [job for job in state.jobs.values() if job.user == user]:
        if not reason:
            _release(state, job)
        elif job.id not in state.finished:
            _hold(state, job, SuspensionHold(reason))


def _hold(state: SiteState, job: Job, hold: SuspensionHold) -> None:
    for record in state.holdable_records(job.id):
        is_unfinished = isinstance(record, ItemLedger) or not record.outcome
        if is_unfinished and (record.hold is None or isinstance(record.hold, SuspensionHold)):
            state.set_hold(record, hold)
            state.log(record, history.Held("the pool's admin"))
    rules = rules_of(state, job.id)
    running = [task for task in rules.tasks if task.live and task.live.started]
    savable = [task for task in running if rules.can_be_saved_now(task)]
    for task in rules.tasks if len(savable) == len(running) else savable:
        rules.evict_for_hold(task, by_force=False)


def _release(state: SiteState, job: Job) -> None:
    held = [record for record in state.holdable_records(job.id) if isinstance(record.hold, SuspensionHold)]
    if job.id in state.finished:
        for record in held:
            state.set_hold(record, None)
        return
    rules = rules_of(state, job.id)
    for record in held:
        dependencies.end_hold(state, job, record, restart=False)
        if not isinstance(record, ItemLedger):
            rules.call_off_hold(record)
    for task in rules.tasks:
        state.enqueue(task)
