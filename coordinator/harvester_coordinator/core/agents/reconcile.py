"""Brings the home's records into line with what an agent reports."""

from msgspec.structs import replace

from harvester.model import AttemptEnd, AttemptKey, Availability, EndReason, Snapshot, State, history
from harvester.protocol.messages import AttemptReport, Report
from harvester_coordinator.core import accounting, attempt_log
from harvester_coordinator.core.agents import checkups, transfers, waking
from harvester_coordinator.core.jobs import attempt_end, signals
from harvester_coordinator.core.kinds import rules_of
from harvester_coordinator.core.state.records import Attempt, Checkpoint, Machine, Task, environment_hash
from harvester_coordinator.core.state.site_state import SiteState
from harvester_coordinator.core.state.transient import AgentSession, PastMove

_CONTACT_EVERY_S = 1800.0


def apply_report(state: SiteState, machine: str, report: Report, host: str) -> None:
    session = state.sessions.setdefault(machine, AgentSession(heard_at=state.now))
    last = session.report
    if last and last.boot == report.boot and last.sequence > report.sequence:
        return
    state.describe_machine(machine, report.machine, report.lender)
    _update_session(state, machine, report, host)
    _update_record(state, state.machines[machine], report)
    checkups.note_answer(session, report.checkup)
    waking.note_report(state, state.machines[machine], report, host)

    for key, task in list(session.prepared.items()):
        _follow_prepared(state, task, session.attempts.get(key), report)
    for reported in session.attempts.values():
        _adopt_if_possible(state, machine, reported.key)
        if live := state.live_task(reported.key, machine):
            _follow(state, live, reported, report)
    for task in list(session.tasks.values()):
        if task.live and state.key_of(task, task.live) not in session.attempts:
            _note_missing(state, task, task.live, report)
    for job, _ in session.tasks:
        if job in state.running_gangs:
            rules_of(state, job).after_report()
    transfers.note_report(state, machine, report)


def lacks_a_snapshot(state: SiteState, attempt: Attempt, reported: AttemptReport) -> bool:
    """Says whether the agent speaks of a checkpoint or a result that this home has not committed."""
    snapshots = [reported.ending.result if reported.ending else None]
    if reported.checkpoint and reported.checkpoint.number > attempt.last_recorded:
        snapshots.append(reported.checkpoint)
    return any(snapshot and not state.committed_snapshot(reported.key, snapshot) for snapshot in snapshots)


def _update_session(state: SiteState, machine: str, report: Report, host: str) -> None:
    session = state.sessions[machine]
    last = None if session.expired else session.report
    was_polled = machine in state.poll.unanswered
    state.poll.unanswered.discard(machine)
    had_room = last is not None and last.free_cpus > 0 and last.availability is Availability.AVAILABLE
    if was_polled or not had_room:
        session.offered_at = state.now
    if session.grant and last and len(report.foreign_attempts) > len(last.foreign_attempts):
        session.grant.kept_until = state.now
    if was_polled or last is None or _matters_to_placement(last, report):
        state.request_placement()
    if last is None or _as_listed(last) != _as_listed(report):
        state.machine_changes += 1
    session.heard_at = state.now
    session.report = report
    session.attempts = {reported.key: reported for reported in report.attempts}
    session.expired = False
    session.host = host
    state.note_machine_news(machine)
    state.notify_agent(machine)


def _update_record(state: SiteState, machine: Machine, report: Report) -> None:
    """Stores what must be known of a machine even if it is off when this coordinator next starts."""
    is_stale = machine.last_contact is None or abs(state.wall_time - machine.last_contact) > _CONTACT_EVERY_S
    if is_stale or (machine.settings, machine.has_left) != (report.settings, report.is_leaving):
        state.edit(machine).last_contact = state.wall_time
        machine.settings = report.settings
        machine.has_left = report.is_leaving


def _matters_to_placement(last: Report, report: Report) -> bool:
    alike = replace(report, sequence=last.sequence, reason=last.reason, forecast=last.forecast)
    return _without_figures(last) != _without_figures(alike)


def _without_figures(report: Report) -> Report:
    """Leaves out what changes all the time while a job runs or travels."""
    if not report.attempts:
        return report
    return replace(
        report, attempts=tuple(replace(each.without_usage(), transfer=None) for each in report.attempts)
    )


def _as_listed(report: Report) -> tuple[object, ...]:
    """Returns the parts of a report that the list of machines shows."""
    return report.availability, report.reason, report.machine, report.foreign_attempts


def _note_missing(state: SiteState, task: Task, attempt: Attempt, report: Report) -> None:
    """Handles a live attempt that its agent does not mention. Its order may still be on the way."""
    if attempt.started:
        ending = AttemptEnd(EndReason.LOST, detail="its agent no longer has it")
        rules_of(state, task.job).end_attempt(task, ending)
    elif attempt.boot != report.boot or report.availability.is_away:
        rules_of(state, task.job).end_attempt(task, AttemptEnd(EndReason.WITHDRAWN))


def _adopt_if_possible(state: SiteState, machine: str, key: AttemptKey) -> None:
    """Makes an attempt live again if it was counted as lost, and no later one has started."""
    task = state.task_of(key)
    attempt = task.attempt(key.attempt) if task else None
    if not (task and attempt and attempt.adoptable and attempt.machine == machine):
        return
    position = task.attempts.index(attempt)
    is_superseded = any(later.started for later in task.attempts[position + 1 :])
    if task.outcome or task.cancelling or task.hold or is_superseded:
        return
    if successor := task.live:
        state.notify_agent(successor.machine)
        rules_of(state, task.job).end_attempt(task, AttemptEnd(EndReason.WITHDRAWN))
    del task.attempts[position + 1 :]
    attempt.ended_by = None
    attempt.wall_ended_at = None
    attempt.adoptable = False
    attempt.charged_at = state.now
    attempt.move = None
    attempt.eviction = None
    state.log(task, history.Adopted(attempt.machine_name))
    attempt_log.note_adoption(state, task, attempt)
    state.attach_attempt(task)


def _follow(state: SiteState, task: Task, reported: AttemptReport, report: Report) -> None:
    attempt = task.live
    assert attempt is not None
    rules = rules_of(state, task.job)
    if reported.started and not attempt.started:
        _note_start(state, task, reported, report)
    signals.note_delivered(state, task, reported.last_signal)
    if reported.usage and attempt.started:
        accounting.note_reading(state, task, reported.usage, reported.memory_bytes)
        attempt_log.note_progress(state, task, attempt, reported.usage)
    if reported.bulk_bytes and reported.bulk_bytes != task.bulk_bytes:
        state.edit(task).bulk_bytes = reported.bulk_bytes
    if reported.failed_saves > attempt.failed_saves:
        state.edit_attempt(task).failed_saves = reported.failed_saves
        attempt.last_save_failed = True
        state.set_move(task, None)
        state.log(task, history.SaveFailed(attempt.machine_name, reported.why_unsaved))
    if reported.restored and attempt.restored_at is None:
        state.edit_attempt(task).restored_at = state.now
    is_running_or_frozen = reported.started and not reported.ending and not reported.state.is_final
    if is_running_or_frozen and reported.state is not attempt.state:
        _note_new_state(state, task, reported, report)
    rules.note_readiness_to_leave(task, attempt, reported)
    if lacks_a_snapshot(state, attempt, reported):
        return
    if reported.checkpoint and reported.checkpoint.number > attempt.last_recorded:
        _record_checkpoint(state, task, reported.checkpoint)
    if reported.ending:
        rules.end_attempt(task, reported.ending, lost_work=not reported.saved_and_frozen)


def _note_start(state: SiteState, task: Task, reported: AttemptReport, report: Report) -> None:
    attempt = state.edit_attempt(task)
    job = state.jobs[task.job]
    last = next((earlier for earlier in reversed(task.attempts) if earlier.started), None)
    if last and last.ended_by and last.machine != attempt.machine:
        route = last.machine_name, attempt.machine_name
        state.recent_moves.append(PastMove(job, *route, last.ended_by, bool(attempt.base), state.now))
    is_the_first = job.wall_started_at is None and not _has_run_before(state, job.id)
    attempt.started = True
    state.tell_children(job.id)
    if not (attempt.base and attempt.base.snapshot.has_memory):
        task.signals = []  # The processes for which they were meant are gone.
    # A short job may have ended by the time that its home hears of its start.
    ago_s = reported.usage.run_s if reported.usage else 0.0
    earliest = (last.wall_ended_at if last else None) or job.submitted_at
    attempt.wall_started_at = max(earliest, state.wall_time - ago_s)
    if is_the_first:
        state.edit(job).wall_started_at = attempt.wall_started_at
    attempt.state = State.RUNNING
    attempt.charged_at = state.now
    task.platform = report.machine.platform
    started = history.Started(attempt.machine_name, from_checkpoint=attempt.base is not None)
    state.log(task, started, attempt.wall_started_at)
    attempt_log.note_start(state, task, attempt)
    machine = state.machines[attempt.machine]
    environment = environment_hash(job.spec.environment)
    if environment is not None and environment not in machine.environments:
        state.edit(machine).note_environment(environment)


def _has_run_before(state: SiteState, job: str) -> bool:
    """A job that began under an earlier release has run, although it has no time for that."""
    has_retired_attempts = job in state.ledgers and bool(state.ledgers[job].attempts)
    return has_retired_attempts or any(each.started for task in state.tasks_of(job) for each in task.attempts)


def _note_new_state(state: SiteState, task: Task, reported: AttemptReport, report: Report) -> None:
    attempt = state.edit_attempt(task)
    accounting.charge(state, task, attempt)
    if (attempt.state, reported.state) == (State.RUNNING, State.SUSPENDED):
        is_for_a_peer = attempt.waits_for and not reported.frozen_by_owner
        reason = f"its peer on {attempt.waits_for} is frozen" if is_for_a_peer else report.reason
        state.log(task, history.Frozen(attempt.machine_name, reason))
    elif (attempt.state, reported.state) == (State.SUSPENDED, State.RUNNING):
        state.log(task, history.Thawed(attempt.machine_name))
    attempt.state = reported.state


def _record_checkpoint(state: SiteState, task: Task, snapshot: Snapshot) -> None:
    attempt = state.edit_attempt(task)
    accounting.charge(state, task, attempt)
    attempt.checkpoints += 1
    attempt.unsaved_s = 0.0
    attempt.last_save_failed = False
    attempt.last_recorded = snapshot.number
    dropped_before = task.checkpoint.snapshot.dropped if task.checkpoint else ""
    if snapshot.dropped and snapshot.dropped != dropped_before:
        state.log(task, history.SavedByForce(snapshot.dropped))
    task.add_checkpoint(Checkpoint(attempt.number, snapshot), attempt.base)
    job = state.jobs[task.job]
    if job.checkpoint_method != snapshot.method:
        state.edit(job).checkpoint_method = snapshot.method
    if attempt.move and attempt.move.successor:
        state.notify_agent(attempt.move.destination)


def _follow_prepared(state: SiteState, task: Task, reported: AttemptReport | None, report: Report) -> None:
    assert task.live is not None and task.live.move is not None
    if reported and reported.ending:
        attempt_end.end_prepared(state, task, reported.ending)
    elif task.live.move.boot != report.boot:
        attempt_end.end_prepared(
            state, task, AttemptEnd(EndReason.WITHDRAWN, detail="its agent has restarted")
        )
    elif reported and reported.caught_up:
        state.notify_agent(task.live.machine)
