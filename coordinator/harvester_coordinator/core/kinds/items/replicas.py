"""An item's replicas run on different machines, and a result counts only if most of them agree.

The home computes each result's digest itself, from the stdout and the files that it holds.
"""

from collections import defaultdict
from collections.abc import Mapping

from harvester.formatting.text import some_of
from harvester.jobs.arrays import Labels
from harvester.model import AttemptEnd, EndReason, ItemResult, MachineInfo, State, history, total_usage
from harvester_coordinator.core.placement.filters import why_infeasible
from harvester_coordinator.core.placement.known_machines import known_machines
from harvester_coordinator.core.state.item_ledger import ItemLedger
from harvester_coordinator.core.state.records import Item, Task
from harvester_coordinator.core.state.site_state import SiteState


def result_of(task: Task) -> ItemResult:
    """Returns the result of an item from the ended task that ran it."""
    assert task.item is not None
    last = task.attempts[-1] if task.attempts else None
    left = task.result or task.checkpoint
    if task.outcome is State.CANCELLED:
        by = EndReason.CANCEL
    elif last and last.ended_by and task.exit_code is not None:
        by = last.ended_by
    else:
        by = EndReason.FAULT
    usage = total_usage(attempt.usage for attempt in task.attempts)
    counted_s = left.snapshot.ran_s if left else 0.0
    return ItemResult(
        task.item,
        by,
        task.exit_code,
        task.reason,
        ran_s=usage.run_s if usage else counted_s,
        files=left.snapshot.manifest if left else None,
        machine=last.machine_name if last else "",
        task=task.index,
        segments=tuple(task.output_up_to(left)),
        cpu_s=usage.cpu_s if usage else None,
        peak_memory_bytes=(usage.peak_memory_bytes or None) if usage else None,
        started_at=next((each.wall_started_at for each in task.attempts if each.started), None),
        ended_at=last.wall_ended_at if last else None,
    )


def cast_vote(state: SiteState, task: Task, ending: AttemptEnd) -> None:
    """Notes what the task's live attempt has come to. Only an attempt that has exited has a vote."""
    assert isinstance(task.role, Item) and task.live is not None
    committed = state.committed_snapshot(state.key_of(task, task.live), ending.result)
    state.edit(task)
    task.role.vote = (
        (ending.exit_code, committed.digest) if committed and ending.by is EndReason.EXIT else None
    )


def count_votes(state: SiteState, ledger: ItemLedger, item: int, replicas: list[Task]) -> ItemResult | None:
    """Returns the item's result, or None while the vote goes on.

    On a tie it adds a replica, up to one more than twice the number that was asked for.
    """
    ended = [each for each in replicas if each.outcome]
    waiting = [each for each in replicas if not each.outcome]
    if not ended or any(each.live for each in replicas):
        return None
    is_cancelled = ledger.halted is not None and ledger.halted.state is State.CANCELLED
    if any(each.outcome is State.CANCELLED for each in ended) or (is_cancelled and waiting):
        return ItemResult(item, EndReason.CANCEL, None)

    by_vote = defaultdict[object, list[Task]](list)
    for each in ended:
        by_vote[_vote_of(each)].append(each)
    leaders = max(by_vote.values(), key=len)
    has_majority = 2 * len(leaders) > len(replicas)
    can_still_vote = any(_has_a_machine(state, each, at_once=has_majority) for each in waiting)
    if can_still_vote or (waiting and _pool_is_too_small(state, ledger.id)):
        return None
    if has_majority:
        winner = leaders[0]
        if _vote_of(winner) is None:  # Nobody has checked what it left.
            return ItemResult(item, EndReason.FAULT, winner.exit_code, winner.reason)
        _note_dissent(state, ledger, item, winner, ended)
        return result_of(winner)

    has_another_machine = _has_a_machine(state, Task(ledger.id, -1, Item(item)), at_once=False)
    may_add_one = len(replicas) <= 2 * state.jobs[ledger.id].spec.replicas
    if has_another_machine and may_add_one and not (waiting or ledger.halted):
        state.log(ledger, history.VoteTied(_label_of(state, ledger, item), len(ended)))
        state.add_item_task(ledger, Item(item))
        return None
    machines = some_of([each.attempts[-1].machine_name if each.attempts else "none" for each in ended])
    hint = (
        "its output may differ from run to run" if has_another_machine else "there is no other machine to ask"
    )
    reason = f"its {len(ended)} results, from {machines}, have no majority; {hint}"
    return ItemResult(item, EndReason.FAULT, None, reason)


def _vote_of(replica: Task) -> tuple[int | None, str] | None:
    assert isinstance(replica.role, Item)
    return replica.role.vote


def _has_a_machine(state: SiteState, replica: Task, *, at_once: bool) -> bool:
    """Says whether a machine that has no part in the other replicas could run this one, now or ever."""
    spec = state.jobs[replica.job].spec
    taken = {machine for each in state.other_replicas(replica) for machine in each.machines_trusted}
    machines: Mapping[str, MachineInfo]
    if at_once:
        machines = {each.id: each.info for each in state.machines.values() if state.is_available(each)}
    else:
        machines = known_machines(state)
    return any(
        name not in taken and not why_infeasible(spec, replica, info) for name, info in machines.items()
    )


def _pool_is_too_small(state: SiteState, job: str) -> bool:
    """In that case the job waits for more machines to join, as any job that is too large does."""
    spec = state.jobs[job].spec
    fitting = [
        info for info in known_machines(state).values() if not why_infeasible(spec, Task(job, -1), info)
    ]
    return len(fitting) < spec.replicas


def _note_dissent(state: SiteState, ledger: ItemLedger, item: int, winner: Task, ended: list[Task]) -> None:
    for replica in filter(_vote_of, ended):
        for machine in filter(None, map(state.machines.get, replica.machines_trusted)):
            state.edit(machine).votes += 1
            if _vote_of(replica) != _vote_of(winner):
                machine.outvoted += 1
                label = _label_of(state, ledger, item)
                state.log(ledger, history.Outvoted(label, machine.info.name, machine.outvoted, machine.votes))


def _label_of(state: SiteState, ledger: ItemLedger, item: int) -> int | None:
    sweep = state.jobs[ledger.id].spec.sweep
    return Labels(sweep).of(item) if sweep else None
