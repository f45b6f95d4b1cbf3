"""Batch workers are tasks that run one item after another in one sandbox. This gives them their items.

A batch is worth a fraction of a second. It is stored before it is sent, and a result counts only for an item
in the batch of a live attempt. A worker ends when it is dismissed, which is how other jobs get their turn.
"""

from itertools import islice
from typing import cast

from msgspec.structs import replace

from harvester.model import (
    AttemptEnd,
    AttemptKey,
    Availability,
    Calls,
    EndReason,
    ItemResult,
    RunUsage,
    State,
    history,
)
from harvester.protocol.messages import BATCH_MAX, Batch, GetBatch
from harvester_coordinator.core import attempt_log
from harvester_coordinator.core.jobs import attempt_end, retry_rules
from harvester_coordinator.core.jobs.attempt_end import ClosedAttempt
from harvester_coordinator.core.placement.filters import why_ineligible
from harvester_coordinator.core.state.item_ledger import ItemLedger
from harvester_coordinator.core.state.records import (
    CANCELLED,
    BatchWorker,
    Item,
    Machine,
    Task,
    TaskId,
    Verdict,
)
from harvester_coordinator.core.state.site_state import SiteState
from harvester_coordinator.core.state.transient import IdleWorker

_TERM_S = 5.0
"""While other jobs wait for its machine, a worker is dismissed after this long."""
_LONG_TERM_S = 30.0
"""This is the term of an executor's worker, which is slow to start, and of any on a borrowed machine."""
_IDLE_S_MAX = 60.0
_IDLE_IN_DEMAND_S_MAX = 1.0
_BATCH_S = 0.25
_BATCHES_A_SECOND_MAX = 200
_RIVALS_MAX = 64
_BREACHES = (EndReason.MEMORY, EndReason.LIMIT)


def are_used(state: SiteState, job: str) -> bool:
    ledger = state.ledgers[job]
    return _runs_calls(state, job) or (ledger.may_be_batched and not ledger.quick_items_needed)


def items_left(state: SiteState, job: str) -> int:
    """Counts the items that wait, together with the calls that the executor has not sent yet."""
    ledger = state.ledgers[job]
    return ledger.waiting.size + max(0, state.dispatches[job].total - ledger.size)


def calls_wanted(state: SiteState, job: str) -> int:
    """Returns the number up to which an executor's calls could start now."""
    ledger = state.ledgers[job]
    size_max = _batch_size_max(state, job)
    room = sum(min(idle.wants, size_max) for idle in state.dispatches[job].idle_workers.values())
    return ledger.size + max(0, room - ledger.waiting.size)


def is_idle(state: SiteState, key: AttemptKey) -> bool:
    """Says whether the worker has asked for a batch, and has had to wait for one."""
    return key.job in state.dispatches and key.task in state.dispatches[key.job].idle_workers


def is_worth_asking_again(state: SiteState, request: GetBatch, is_late: bool) -> bool:
    """Says whether a waiting request should be put to the core again, because its answer may have changed."""
    task = state.live_task(request.attempt)
    if task is None or _role_of(task).sequence != request.sequence:
        return False
    return is_late or not is_idle(state, request.attempt) or state.ledgers[task.job].waiting.size > 0


def reply_to(state: SiteState, key: AttemptKey, is_late: bool) -> Batch | None:
    """Returns the answer to a worker's request, or None while the request should go on waiting."""
    task = state.live_task(key)
    if task is None:
        return Batch([], is_dismissed=True)
    worker = _role_of(task)
    if worker.batch:
        lasts_s = max(_BATCH_S, state.dispatches[key.job].workers / _BATCHES_A_SECOND_MAX)
        return Batch(worker.batch, [], lasts_s)
    if worker.is_dismissed or task.cancelling or is_late:
        return Batch([], is_dismissed=worker.is_dismissed)
    return None


def record_results(state: SiteState, task: Task, request: GetBatch) -> None:
    """Records a worker's results, and queues the rest of its batch again."""
    worker = _role_of(task)
    assert task.live is not None
    if request.sequence < worker.sequence:
        return
    is_a_repeat = request.sequence == worker.sequence
    ledger = state.ledgers[task.job]
    machine = task.live.machine_name
    unfinished = set(worker.batch)
    to_repeat = []
    ran = []
    for result in [] if is_a_repeat else request.results:
        if result.item in unfinished:
            unfinished.remove(result.item)
            ran.append(result)
            state.edit(ledger).note_attempt(machine, result.by)
            if result.cpu_s is not None and not _runs_calls(state, task.job):
                # Its threads were not counted, so it is taken to have wanted all of its cpus.
                wanted_cpu_s = result.ran_s * state.jobs[task.job].spec.cpus
                peak_bytes = result.peak_memory_bytes or 0
                ledger.add_usage([RunUsage(result.ran_s, result.cpu_s, peak_bytes, wanted_cpu_s)])
            if not _judge(state, ledger, _complete(state, task, result)):
                to_repeat.append(result.item)
    kept = [item for item in unfinished if item == request.keeps]
    returned = [*to_repeat, *unfinished.difference(kept)]
    state.edit(task)
    attempt_log.note_items(state, task, ran)
    worker.sequence = request.sequence
    worker.batch = kept
    if returned:
        state.edit(ledger).waiting.put_back(returned)
    if returned or not ledger.has_work_left or not are_used(state, task.job):
        state.mark_job_dirty(task.job)


def assign_batch(state: SiteState, task: Task, wants: int) -> None:
    """Gives a worker its next items, dismisses it, or notes that it waits for an executor's next calls."""
    worker = _role_of(task)
    if worker.batch or worker.is_dismissed:
        return
    ledger = state.ledgers[task.job]
    idle_workers = state.dispatches[task.job].idle_workers
    idle_since = idle_workers.pop(task.index, IdleWorker(wants, state.now)).since
    if not _must_stop(state, task, state.now - idle_since):
        if ledger.is_open and not ledger.waiting.size:
            idle_workers[task.index] = IdleWorker(wants, idle_since)
            return
        # An item under which a machine has failed goes alone, so that no other gets the blame.
        size = 1 if ledger.waiting.front in ledger.losses else min(wants, _batch_size_max(state, task.job))
        worker.batch = state.edit(ledger).waiting.take(size)
        state.tell_children(task.job)
    state.edit(task)
    worker.is_dismissed = not worker.batch
    if worker.is_dismissed or not (ledger.waiting.size or ledger.is_open):
        state.mark_job_dirty(task.job)


def end_worker(state: SiteState, task: Task, ending: AttemptEnd) -> None:
    """Ends a worker's attempt. A new worker takes its place, unless it stays to remember a faulty machine."""
    closed = attempt_end.close(state, task, ending, lost_work=False)
    ledger = state.edit(state.ledgers[task.job])
    if _runs_calls(state, task.job):  # Calls share a process, so only their workers can be measured.
        ledger.add_usage([closed.attempt.usage])
    _requeue_batch(state, ledger, closed)
    if ending.by is EndReason.UNSHARED:
        ledger.may_be_batched = False
    if ending.by in (*_BREACHES, EndReason.OUTGREW):
        _note_breach(state, ledger, closed)
    if ending.by is EndReason.OUTGREW and _runs_calls(state, task.job):
        attempt_end.give_more_memory(state, closed)
        ledger.memory_bytes = max(ledger.memory_bytes, task.memory_bytes)
    verdict: Verdict | None = Verdict(State.DONE)
    if ending.by is EndReason.FAULT:
        state.back_off(task, closed.attempt.machine, ending.detail, attempt_end.FAULT_BACKOFF_S)
        state.log(ledger, history.Declined(closed.attempt.machine_name, ending.detail))
        verdict = CANCELLED if task.cancelling else None
    attempt_end.conclude(state, closed, verdict)


def _complete(state: SiteState, worker: Task, result: ItemResult) -> ItemResult:
    """Adds what the home knows to a worker's result. Its times are late by as much as a batch takes."""
    assert worker.live is not None
    started_at = max(state.wall_time - result.ran_s, state.jobs[worker.job].submitted_at)
    return replace(
        result,
        machine=worker.live.machine_name,
        task=worker.index,
        segments=(),
        started_at=started_at,
        ended_at=max(started_at, state.wall_time),
    )


def _role_of(task: Task) -> BatchWorker:
    assert isinstance(task.role, BatchWorker)
    return task.role


def _runs_calls(state: SiteState, job: str) -> bool:
    return isinstance(state.jobs[job].spec.kind, Calls)


def _batch_size_max(state: SiteState, job: str) -> int:
    """Batches shrink towards the end of a job, so that all workers finish together."""
    workers = max(1, state.dispatches[job].workers)
    return min(BATCH_MAX, max(1, items_left(state, job) // (2 * workers)))


def _requeue_batch(state: SiteState, ledger: ItemLedger, closed: ClosedAttempt) -> None:
    """Queues an ended worker's items again. If its machine has failed, the first item gets the blame."""
    task = closed.task
    ending = closed.ending
    machine = closed.attempt.machine_name
    batch = task.batch
    state.edit(task).role = BatchWorker()
    state.dispatches[task.job].idle_workers.pop(task.index, None)
    if not batch:
        return
    ledger.note_attempt(machine, ending.by)
    loss = ItemResult(batch[0], ending.by, None, ending.detail, machine=machine)
    if retry_rules.counts_as_a_loss(closed.attempt) and _count_loss(state, ledger, loss):
        batch = batch[1:]
    ledger.waiting.put_back(batch)


def _note_breach(state: SiteState, ledger: ItemLedger, closed: ClosedAttempt) -> None:
    """Counts a worker that broke a limit, and stops using workers once too many have.

    If worker after worker breaks a limit with no item ending in between, the workers are the cause.
    """
    ledger.breaches += 1
    if ledger.breaches <= retry_rules.LOSSES_MAX + state.dispatches[ledger.id].workers:
        return
    ledger.may_be_batched = False
    if _runs_calls(state, ledger.id):
        limit = closed.ending.detail or "memory"
        reason = f"its workers break a limit by themselves; on {closed.attempt.machine_name}: {limit}"
        state.halt_items(ledger, ledger.halted or Verdict(State.FAILED, reason))


def _judge(state: SiteState, ledger: ItemLedger, result: ItemResult) -> bool:
    """Decides what a result means for its item. Returns False if the item must wait for another batch."""
    spec = state.jobs[ledger.id].spec
    is_a_call = isinstance(spec.kind, Calls)
    retries_used = ledger.retries_used.get(result.item, 0)
    if retry_rules.may_retry(spec, result.by, result.exit_code, retries_used):
        ledger.retries_used[result.item] = retries_used + 1
        return False
    if result.by in (EndReason.EXIT, EndReason.TIME) or (is_a_call and result.by in _BREACHES):
        ledger.note_run_time(result.ran_s)
        state.record_item_result(ledger, result)
        return True
    if result.by is EndReason.CANCEL and ledger.halted and not is_a_call:
        state.record_item_result(ledger, result)  # It has what the command wrote on getting SIGTERM.
        return True
    if result.by not in (*_BREACHES, EndReason.OUTGREW, EndReason.UNSHARED) or ledger.halted:
        return False
    if is_a_call:
        return _count_loss(state, ledger, replace(result, detail="it outgrew the machine's memory"))
    ledger.note_misfit()
    state.add_item_task(ledger, Item(result.item, must_be_alone=True))
    return True


def _count_loss(state: SiteState, ledger: ItemLedger, loss: ItemResult) -> bool:
    """Counts a machine's failure against an item. Returns True if the item is now given up."""
    losses = ledger.losses.get(loss.item, 0) + 1
    ledger.losses[loss.item] = losses
    if reason := retry_rules.why_given_up(losses, loss.machine, loss.detail):
        state.record_item_result(ledger, replace(loss, exit_code=None, detail=reason))
    return reason is not None


def _must_stop(state: SiteState, task: Task, idle_s: float) -> bool:
    attempt = task.live
    assert attempt is not None
    ledger = state.ledgers[task.job]
    machine = state.machines[attempt.machine]
    is_unwanted = task.cancelling or ledger.hold or ledger.halted or attempt.eviction
    if is_unwanted or idle_s >= _IDLE_S_MAX or not are_used(state, task.job):
        return True
    if state.status_of(machine).availability is Availability.DRAINING:
        return True
    lasted_s = state.now - (attempt.restored_at or state.now)
    if machine.lender and lasted_s >= _LONG_TERM_S:
        return True
    term_s = _LONG_TERM_S if ledger.is_open else _TERM_S
    has_had_its_turn = lasted_s >= term_s or idle_s >= _IDLE_IN_DEMAND_S_MAX
    return has_had_its_turn and _is_in_demand(state, task, machine)


def _is_in_demand(state: SiteState, worker: Task, machine: Machine) -> bool:
    """Says whether a task waits that could use the machine, other than the same job's workers."""
    for group in islice(state.scheduler.waiting.by_needs.values(), _RIVALS_MAX):
        waiting = (state.queue[cast(TaskId, each.key)] for each in group.requests)
        rival = next((each for each in waiting if each.job != worker.job or each.item is not None), None)
        if not rival or state.scheduler.why_blocked(group.needs):
            continue
        if not why_ineligible(state, state.effective_spec(rival), rival, machine.id, machine.info):
            return True
    return False
