"""Works out an agent's orders, as the difference between its last report and the home's records."""

from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from harvester.model import STREAMS, AttemptKey
from harvester.protocol.messages import Assignment, Loan, Orders
from harvester_coordinator.core.agents import central_settings, checkups, transfers
from harvester_coordinator.core.agents.reconcile import lacks_a_snapshot
from harvester_coordinator.core.state.records import Attempt, BatchWorker, Checkpoint, Machine, Task
from harvester_coordinator.core.state.site_state import SiteState
from harvester_coordinator.core.state.transient import AgentSession

_STARTS_PER_MESSAGE = 16
_HANDSHAKES_PER_S = 400
"""At this rate a coordinator has time left for commands."""
_HEARTBEAT_S = 30.0
_HEARTBEATS_IN_A_LEASE_MIN = 4
_HEARTBEATS_IN_A_LEASE_MAX = 20


def orders_for(state: SiteState, machine: str) -> Orders | None:
    """Returns None if the agent has not reported since this coordinator started."""
    session = state.sessions.get(machine)
    if session is None or session.report is None:
        return None
    report = session.report
    grant = session.grant
    live = {state.key_of(task, task.live): (task, task.live) for task in session.tasks.values() if task.live}
    known = [(reported, *live[key]) for key, reported in session.attempts.items() if key in live]
    foreign_homes = [home for home, _ in report.foreign_attempts]
    wake_up = state.waking.wake_ups.get(machine)
    return Orders(
        boot=report.boot,
        sequence=report.sequence,
        heartbeat_s=_heartbeat_s(state),
        epoch=state.config.epoch,
        reconnect_s=min(len(state.sessions) / _HANDSHAKES_PER_S, _heartbeat_s(state) / 2),
        draining=state.machines[machine].draining,
        start=tuple(islice(_new_assignments(state, state.machines[machine], session), _STARTS_PER_MESSAGE)),
        move=tuple(
            (reported.key, attempt.move.way)
            for reported, _, attempt in known
            if attempt.move
            and not attempt.move.is_ahead
            and (attempt.move.asked or reported.saved_and_frozen)
        ),
        restart_elsewhere=tuple(
            reported.key
            for reported, _, attempt in known
            if attempt.move and not attempt.move.is_ahead and reported.would_restart
        ),
        cancel=tuple(
            key for key, (task, attempt) in live.items() if task.cancelling or attempt.is_called_off
        ),
        preempt=tuple((key, each.eviction.by_force) for key, (_, each) in live.items() if each.eviction),
        signals=tuple(
            (key, *signal) for key, (task, each) in live.items() if each.started for signal in task.signals
        ),
        freeze=tuple(key for key, (_, attempt) in live.items() if attempt.waits_for),
        forget=tuple(key for key in session.attempts if key not in live and key not in session.prepared),
        recorded=tuple((key, each.last_recorded) for key, (_, each) in live.items() if each.checkpoints),
        resend=tuple(
            reported.key for reported, _, attempt in known if lacks_a_snapshot(state, attempt, reported)
        ),
        pause=tuple(key for key in session.attempts if transfers.is_paused(state, key)),
        copied=tuple(
            (reported.key, _checkpoint_at_destination(state, task, attempt))
            for reported, task, attempt in known
            if reported.wants_destination
        ),
        tell_changes=state.policies.information.tells_changes or bool(report.lender),
        poll=machine in state.poll.unanswered,
        loan=Loan(grant.site, grant.cpus, grant.until - state.now) if grant else None,
        evicts_foreign_attempts=bool(foreign_homes)
        and state.scheduler.reservations.is_due(machine, state.now),
        revoked_homes=tuple(home for home in foreign_homes if home in state.remote_sites.peers.expelled),
        labels=state.machines[machine].info.labels,
        settings=central_settings.values_for(state, state.machines[machine]),
        checkup=checkups.unanswered(session),
        is_wakeable=machine in state.waking.wakeable,
        was_woken=wake_up is not None and wake_up.has_woken,
        wake=tuple(state.waking.relayed.get(machine, ())),
    )


def _heartbeat_s(state: SiteState) -> float:
    lease_s = state.config.lost_after_s
    usual_s = max(
        min(lease_s / _HEARTBEATS_IN_A_LEASE_MIN, _HEARTBEAT_S), lease_s / _HEARTBEATS_IN_A_LEASE_MAX
    )
    return min(usual_s, state.policies.information.tells_every_s)


def _new_assignments(state: SiteState, machine: Machine, session: AgentSession) -> Iterator[Assignment]:
    """Yields the attempts that the agent lacks, or knows only in an older form."""
    for task in session.tasks.values():
        attempt = task.live
        assert attempt is not None
        key = state.key_of(task, attempt)
        reported = session.attempts.get(key)
        awaits_peers = task.job in state.running_gangs and not attempt.peers
        if reported is None or (reported.prepared and not awaits_peers):
            assignment = _assignment(state, machine, key, task, attempt.base)
            yield replace(assignment, prepared=awaits_peers, peers=attempt.peers)
    for key, task in session.prepared.items():
        reported = session.attempts.get(key)
        newest = task.checkpoint.snapshot if task.checkpoint else None
        assert task.live is not None and task.live.move is not None
        move = task.live.move
        if reported is None or (reported.follows, reported.is_ahead) != (newest, move.is_ahead):
            assignment = _assignment(state, machine, key, task, task.checkpoint)
            yield replace(assignment, prepared=True, is_ahead=move.is_ahead, moves_by_disk=move.is_by_disk)


def _assignment(
    state: SiteState, machine: Machine, key: AttemptKey, task: Task, base: Checkpoint | None
) -> Assignment:
    job = state.jobs[task.job]
    earlier = [] if job.spec.copies else task.output_up_to(base)  # A service's output is rotated.
    return Assignment(
        key=key,
        spec=state.effective_spec(task),
        user=job.user_name,
        checkpoint=base.snapshot if base else None,
        earlier_output_bytes={
            name: sum(part.output_bytes.get(name, 0) for part in earlier) for name in STREAMS
        },
        loss_every_s=machine.loss_every_s,
        parent_outputs=job.ordered_parent_outputs,
        item=task.item,
        is_batch_worker=isinstance(task.role, BatchWorker),
        quota_bytes=state.config.quota_bytes,
        memory_is_a_guess=task.memory_bytes > 0,
        user_key=job.user,
        restarts=task.restarts_asked,
    )


def _checkpoint_at_destination(state: SiteState, task: Task, attempt: Attempt) -> int | None:
    """Returns the number of the checkpoint that the destination has: 0 if none, or None without a move."""
    move = attempt.move
    if not (move and move.successor) or move.is_ahead:
        return None
    there = state.sessions[move.destination].attempts.get(state.successor_of(task, move))
    newest = task.checkpoint
    if not (there and newest and there.caught_up and there.follows == newest.snapshot):
        return 0
    return newest.snapshot.number if newest.attempt == attempt.number else 0
