"""Keeps the queues for the coordinator's link in line with the agents' reports and the jobs' plans."""

from functools import partial

from harvester.model import AttemptKey, State
from harvester.protocol.messages import Report
from harvester_coordinator.core.state.link import Urgency
from harvester_coordinator.core.state.site_state import SiteState


def note_report(state: SiteState, machine: str, report: Report) -> None:
    """An attempt downloads until it has started, and then only uploads."""
    for reported in report.attempts:
        is_known = reported.key in state.sessions[machine].prepared or state.live_task(reported.key, machine)
        if reported.transfer and is_known:
            queue = state.uploads if reported.started else state.downloads
            queue.note(reported.key, machine, reported.transfer, state.now)


def review(state: SiteState) -> None:
    """Pauses transfers or lets them go on, and tells their agents."""
    for queue in (state.uploads, state.downloads):
        if queue.flows:
            for machine in queue.review(partial(_urgency, state, queue is state.uploads), state.now):
                state.notify_agent(machine)


def is_paused(state: SiteState, key: AttemptKey) -> bool:
    return state.uploads.is_paused(key) or state.downloads.is_paused(key)


def _urgency(state: SiteState, is_upload: bool, key: AttemptKey, machine: str) -> Urgency | None:
    session = state.sessions.get(machine)
    reported = session.attempts.get(key) if session else None
    if not (session and session.report and reported and reported.transfer) or reported.started != is_upload:
        return None
    task = session.prepared.get(key) or state.live_task(key, machine)
    if session.expired or not (task and task.live):
        return None
    attempt = task.live
    has_a_destination = attempt.move is not None and not attempt.move.is_ahead
    if not is_upload:
        return Urgency.AWAITED if has_a_destination or key not in session.prepared else Urgency.PRECAUTION
    if session.report.is_leaving:
        return Urgency.LAST_CHANCE
    if has_a_destination or attempt.eviction or reported.has_result or task.cancelling:
        return Urgency.AWAITED
    return Urgency.PRECAUTION if reported.state is State.RUNNING else Urgency.STRANDED
