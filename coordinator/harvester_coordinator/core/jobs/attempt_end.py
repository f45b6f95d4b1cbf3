"""What the end of an attempt means for its task: a result, another try, or giving up.

Each kind of job composes its own rule from `close`, `judge` and `conclude`.
"""

from typing import NamedTuple

from msgspec.structs import replace

from harvester.formatting.units import format_size
from harvester.jobs.history_text import describe_failed_resume, describe_failure
from harvester.model import (
    RESTARTS_MAX,
    AttemptEnd,
    EndReason,
    MigrationMode,
    Restart,
    Snapshot,
    State,
    history,
)
from harvester.model.history import NextStep
from harvester_coordinator.core import accounting, attempt_log
from harvester_coordinator.core.jobs import retry_rules
from harvester_coordinator.core.placement.filters import why_infeasible
from harvester_coordinator.core.placement.known_machines import known_machines
from harvester_coordinator.core.placement.scoring import WASTED_EVICTIONS_MAX
from harvester_coordinator.core.state.records import (
    CANCELLED,
    SOON_AFTER_RESUME_S,
    Attempt,
    Checkpoint,
    CheckpointHold,
    Copy,
    Move,
    PostResumeFailure,
    Task,
    Verdict,
)
from harvester_coordinator.core.state.site_state import SiteState

FAULT_BACKOFF_S = 60.0
SECOND_OPINION_S = 3600.0
_WITHDRAWAL_BACKOFF_S = 2.0

_EVICTIONS = {
    EndReason.OWNER: "its owner needs it",
    EndReason.MIGRATE: "a move was asked for",
    EndReason.DRAIN: "it is being drained",
    EndReason.PREEMPT: "its room was wanted",
    EndReason.SHUTDOWN: "its agent is stopping, or its machine going to sleep",
}


class ClosedAttempt(NamedTuple):
    """An attempt that has just ended, and whose task's fate is still to be decided."""

    task: Task
    attempt: Attempt
    ending: AttemptEnd
    lost_work: bool
    """The attempt had done work since its last checkpoint."""
    move: Move | None
    """This move was planned for it."""


def close(state: SiteState, task: Task, ending: AttemptEnd, *, lost_work: bool) -> ClosedAttempt:
    """Ends a task's live attempt: frees its room, charges its user, and notes it on its machine's record."""
    attempt = task.live
    assert attempt is not None
    move = attempt.move
    if move and move.successor:
        state.set_move(task, replace(move, successor=0))
    is_wasted = lost_work and (attempt.is_called_off or not ending.by.has_result)
    attempt_log.note_end(state, task, ending, is_wasted=is_wasted)
    if attempt.started:
        has_run_its_course = ending.by in (EndReason.EXIT, EndReason.TIME)
        ran_s = ending.result.ran_s if ending.result and has_run_its_course else None
        accounting.note_end(state, task, attempt, lost_work=is_wasted, ran_s=ran_s)
    state.end_attempt(task, attempt, ending.by)
    attempt.migration_stats = ending.migration_stats
    attempt.lost_work = lost_work
    _add_to_machines_record(state, attempt, lost_work)
    if not attempt.started and ending.by is not EndReason.LOST:
        task.attempts.pop()
    return ClosedAttempt(task, attempt, ending, lost_work, move)


def judge(state: SiteState, closed: ClosedAttempt) -> Verdict | None:
    """Returns the task's final state, or None if it is to run again."""
    if closed.ending.by.has_result and closed.attempt.started:
        verdict = _judge_result(state, closed)
    else:
        verdict = _judge_interruption(state, closed)
    return CANCELLED if verdict is None and closed.task.cancelling else verdict


def conclude(state: SiteState, closed: ClosedAttempt, verdict: Verdict | None) -> None:
    """Finishes the task, or has it run again. One that was moving goes straight to its destination."""
    task = closed.task
    move = closed.move
    if verdict:
        state.finish_task(task, verdict)
    elif closed.ending.restart is Restart.BY_EXIT_CODE and not (move or closed.attempt.eviction):
        state.enqueue(task, bound_for=[closed.attempt.machine])
    elif move is None or not _may_complete_move(state, closed, move):
        state.enqueue(task)
    elif move.successor:
        state.issue_attempt(task, move.destination, move.successor, move.boot)  # The prepared attempt starts.
    else:
        state.enqueue(task, bound_for=[move.destination])


def end_prepared(state: SiteState, task: Task, ending: AttemptEnd) -> None:
    """Handles the end of an attempt that was prepared for a move. The job itself runs on where it is."""
    assert task.live is not None and task.live.move is not None
    move = task.live.move
    destination = state.machines[move.destination].info.name
    if ending.by is EndReason.BAD_CHECKPOINT and not move.is_ahead:
        # The move goes on, because the last checkpoint will bring what was damaged again.
        state.log(task, history.PrecopyFailed(destination, ending.detail))
        state.set_move(task, replace(move, way=MigrationMode.DISK, successor=0, may_prepare=False))
        return
    reason = ending.detail or "it no longer takes guests"
    backoff_s = _WITHDRAWAL_BACKOFF_S if ending.by is EndReason.WITHDRAWN else FAULT_BACKOFF_S
    state.back_off(task, move.destination, reason, backoff_s)
    if not move.is_ahead:
        state.log(task, history.MoveCalledOff(reason, destination))
    state.set_move(task, None)


def why_unready(machine: str, ending: AttemptEnd) -> str:
    """Explains an attempt whose inputs or environment could not be had."""
    if ending.by is EndReason.BAD_INPUT:
        return f"its files are damaged at the coordinator ({ending.detail}); submit it again"
    return f"on {machine}, {ending.detail}"


def give_more_memory(state: SiteState, closed: ClosedAttempt) -> Verdict | None:
    """Sets aside twice what the task has used, or fails it if no machine or quota allows more."""
    task = closed.task
    peak_bytes = closed.ending.peak_memory_bytes
    job = state.jobs[task.job]
    needed_bytes = max(peak_bytes, task.memory_bytes)
    used = f"used {format_size(peak_bytes)} of memory"

    fitting = (info for info in known_machines(state).values() if not why_infeasible(job.spec, task, info))
    largest_bytes = max((machine.memory_bytes for machine in fitting), default=0)
    if needed_bytes >= largest_bytes:
        return Verdict(State.FAILED, f"{used}, and the largest machine lends {format_size(largest_bytes)}")

    limits = state.scheduler.config.limits_on(job.user_name, job.spec.queue)
    strictest = min(limits, key=lambda each: limits[each].max_memory)
    allowed_bytes = limits[strictest].max_memory / job.spec.nodes
    if needed_bytes >= allowed_bytes:
        return Verdict(State.FAILED, f"{used}, and {strictest} {format_size(int(allowed_bytes))}")

    state.edit(task).memory_bytes = int(min(2 * needed_bytes, largest_bytes, allowed_bytes))
    machine = closed.attempt.machine_name
    state.log(task, history.Outgrew(machine, peak_bytes, task.memory_bytes, _next_step(task)))
    return None


def _may_complete_move(state: SiteState, closed: ClosedAttempt, move: Move) -> bool:
    by = closed.ending.by
    has_only_left = by in _EVICTIONS or by in (EndReason.LOST, EndReason.WITHDRAWN)
    destination = state.sessions.get(move.destination)
    if move.is_ahead:  # No room has been kept there.
        return False
    return has_only_left and destination is not None and not destination.expired and not closed.task.hold


def _add_to_machines_record(state: SiteState, attempt: Attempt, lost_work: bool) -> None:
    """An eviction counts against a machine only if the job is known to be one that can be saved."""
    if attempt.restored_at is not None:
        was_hasty = attempt.ended_by in _EVICTIONS and lost_work and attempt.checkpoints > 0
        was_lost = was_hasty or attempt.ended_by in (EndReason.LOST, EndReason.FAULT)
        machine = state.edit(state.machines[attempt.machine])
        machine.note_attempt(attempt.ended_at - attempt.restored_at, was_lost=was_lost)


def _judge_result(state: SiteState, closed: ClosedAttempt) -> Verdict | None:
    task = state.edit(closed.task)
    attempt = closed.attempt
    ending = closed.ending
    spec = state.jobs[task.job].spec
    if ending.restart and ending.result and spec.may_restart and not task.cancelling:
        return _start_again(state, closed, ending.result)
    if ending.result and _may_be_the_moves_fault(closed):
        task.post_resume_failure = PostResumeFailure(ending.raised, attempt.machine_name, ending.result.ran_s)
        _go_back(state, closed, history.RaisedAfterResume(attempt.machine_name, ending.raised, NextStep.HOLD))
        return None
    if retry_rules.may_retry(spec, ending.by, ending.exit_code, task.retries_used) and not task.cancelling:
        task.retries_used += 1
        failure = attempt.machine_name, ending.exit_code or 0, ending.detail
        state.log(task, history.Retrying(*failure, task.retries_used, spec.retries))
        return None
    task.result = Checkpoint(attempt.number, ending.result) if ending.result else None
    task.exit_code = ending.exit_code
    match ending.by:
        case EndReason.CANCEL:
            return CANCELLED
        case EndReason.EXIT if ending.restart and task.cancelling:
            return CANCELLED
        case EndReason.EXIT if (ending.exit_code or 0) != spec.success_code:
            expected = f"only exit code {spec.success_code} means success" if spec.success_code else ""
            reasons = ending.detail, expected, _mention_of_move(task, ending)
            return Verdict(State.FAILED, "; ".join(filter(None, reasons)))
        case EndReason.EXIT:
            return Verdict(State.DONE, ending.detail)
        case _:
            return Verdict(State.FAILED, ending.detail)


def _start_again(state: SiteState, closed: ClosedAttempt, result: Snapshot) -> Verdict | None:
    """Makes an attempt's result the checkpoint from which its task runs again."""
    task = state.edit(closed.task)
    attempt = closed.attempt
    if task.restarts >= RESTARTS_MAX:
        task.result = Checkpoint(attempt.number, result)
        return Verdict(State.FAILED, f"it has started again {RESTARTS_MAX:,} times, which is the limit")
    task.restarts += 1
    has_fresh_limit = closed.ending.restart is Restart.ASKED
    if has_fresh_limit:
        task.restarts_asked += 1
        result = replace(result, ran_s=0.0, saving_s=0.0, is_warned=False)
    attempt.checkpoints += 1
    task.checkpoints = [Checkpoint(attempt.number, result)]
    task.passed_over = 0
    task.post_resume_failure = None
    state.log(task, history.StartedAgain(has_fresh_limit))
    return None


def _judge_interruption(state: SiteState, closed: ClosedAttempt) -> Verdict | None:
    task = state.edit(closed.task)
    attempt = closed.attempt
    ending = closed.ending
    machine = attempt.machine_name
    match ending.by:
        case EndReason.BAD_INPUT | EndReason.ENVIRONMENT:
            return Verdict(State.FAILED, why_unready(machine, ending))
        case EndReason.OUTGREW:
            return give_more_memory(state, closed)
        case EndReason.UNLOADABLE if _deserves_a_second_opinion(state, closed):
            reason = f"the checkpoint did not load there: {ending.detail}"
            state.back_off(task, attempt.machine, reason, SECOND_OPINION_S)
            state.log(task, history.CheckpointDidNotLoad(machine, ending.detail, NextStep.OTHER_MACHINE))
        case EndReason.BAD_CHECKPOINT | EndReason.UNLOADABLE:
            state.backoffs.pop(task.id, None)
            _go_back(state, closed, history.CheckpointDidNotLoad(machine, ending.detail, NextStep.HOLD))
        case EndReason.UNSAVED:
            task.saves_periodically = False
            state.log(task, history.PeriodicCheckpointsStopped(ending.detail, _next_step(task)))
        case EndReason.FAULT | EndReason.LOST:
            return _judge_machine_failure(state, closed)
        case by if by in _EVICTIONS and attempt.started:
            _note_eviction(state, closed)
    return None


def _judge_machine_failure(state: SiteState, closed: ClosedAttempt) -> Verdict | None:
    task = closed.task
    attempt = closed.attempt
    ending = closed.ending
    if ending.by is EndReason.FAULT:
        state.back_off(task, attempt.machine, ending.detail, FAULT_BACKOFF_S)
    if not attempt.started:
        state.log(task, history.Declined(attempt.machine_name, ending.detail))
        return None
    reason = retry_rules.why_given_up(retry_rules.losses_of(task), attempt.machine_name, ending.detail)
    if reason and not task.cancelling:
        return Verdict(State.FAILED, reason)
    state.log(task, history.Lost(attempt.machine_name, ending.detail, _next_step(task)))
    return None


def _note_eviction(state: SiteState, closed: ClosedAttempt) -> None:
    task = closed.task
    attempt = closed.attempt
    ending = closed.ending
    was_preempted = ending.by is EndReason.PREEMPT
    reason = attempt.eviction.why if attempt.eviction and was_preempted else ending.detail
    reason = reason or _EVICTIONS[ending.by]
    if not closed.lost_work:
        state.log(task, history.LeftSaved(attempt.machine_name, reason))
        return
    state.log(task, history.LeftUnsaved(attempt.machine_name, reason, _next_step(task)))
    if not was_preempted:
        state.edit(task).wasted_evictions += 1
        if task.wasted_evictions == WASTED_EVICTIONS_MAX:
            state.log(task, history.PrefersDedicated(WASTED_EVICTIONS_MAX))


def _may_be_the_moves_fault(closed: ClosedAttempt) -> bool:
    """Says whether to try again from before the move. That is done only once for a stretch of work."""
    task = closed.task
    result = closed.ending.result
    base = closed.attempt.base.snapshot if closed.attempt.base else None
    if not (closed.ending.raised and result and base and base.is_transparent) or task.cancelling:
        return False
    was_tried_again = task.post_resume_failure is not None and base.ran_s <= task.post_resume_failure.ran_s
    return result.ran_s <= base.ran_s + SOON_AFTER_RESUME_S and not was_tried_again


def _mention_of_move(task: Task, ending: AttemptEnd) -> str:
    earlier = task.post_resume_failure
    if not (ending.raised and earlier):
        return ""
    is_the_same = ending.raised == earlier.raised
    if not is_the_same and ending.result and ending.result.ran_s > earlier.ran_s + SOON_AFTER_RESUME_S:
        return ""
    again = "did the same" if is_the_same else describe_failure(ending.raised)
    return (
        f"it {describe_failure(earlier.raised)} soon after a move to {earlier.machine_name}, and {again} "
        "when it was tried again; `harvester verify` shows whether moving is the cause"
    )


def _go_back(
    state: SiteState, closed: ClosedAttempt, trouble: history.CheckpointDidNotLoad | history.RaisedAfterResume
) -> None:
    """Goes back to the checkpoint before the one that the attempt started from.

    If there is none, and a restart would lose too much, the task is held and keeps its checkpoints.
    """
    task = state.edit(closed.task)
    attempt = closed.attempt
    kept = [each for each in task.checkpoints if each.attempt != attempt.number]
    older = kept.index(attempt.base) if attempt.base in kept else 0
    task.checkpoints = kept
    task.passed_over = len(kept) - older if older else 0
    may_be_held = not isinstance(task.role, Copy)  # Being up matters more to a service than its past work.
    if may_be_held and not older and kept and kept[-1].snapshot.ran_s > state.config.restart_limit_s:
        state.set_hold(task, CheckpointHold(describe_failed_resume(trouble), kept[-1].snapshot.ran_s))
        state.log(task, replace(trouble, then=NextStep.HOLD))
        return
    if not older:
        task.checkpoints = []
    state.log(task, replace(trouble, then=_next_step(task)))


def _deserves_a_second_opinion(state: SiteState, closed: ClosedAttempt) -> bool:
    """Says whether another machine should try the checkpoint. This one may just lack a package or memory."""
    task = closed.task
    attempt = closed.attempt
    failures = [
        each for each in task.attempts if each.ended_by is EndReason.UNLOADABLE and each.base == attempt.base
    ]
    others = (info for machine, info in known_machines(state).items() if machine != attempt.machine)
    spec = state.jobs[task.job].spec
    return len(failures) < 2 and any(not why_infeasible(spec, task, info) for info in others)


def _next_step(task: Task) -> NextStep:
    return NextStep.RESUME if task.checkpoint else NextStep.RESTART
