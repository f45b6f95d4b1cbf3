"""Decides when the destinations of a job's `--notify` are told of it, and when a notice is tried again.

A notice is stored with the change that it reports, and stays in its job's record until it has been sent or
given up. So a restart loses none.
"""

from msgspec.structs import replace

from harvester.model import State, history
from harvester_coordinator.core.events import NoticeTried
from harvester_coordinator.core.state.records import (
    CheckpointHold,
    Job,
    Notice,
    ParentHold,
    SuspensionHold,
    Task,
    UserHold,
)
from harvester_coordinator.core.state.site_state import SiteState

RETRY_DELAYS_S = (5.0, 30.0, 120.0, 600.0, 3600.0, 4 * 3600.0)
_UNSENT_MAX = 32


def review(state: SiteState, job: Job, leading: Task) -> None:
    """Makes a notice for each destination if the job, whose leading task is given, has ended or is held."""
    has_ended = job.finished_at is not None
    news = leading.state if has_ended or leading.state is State.HELD else None
    if news is job.notified_of:
        return
    state.edit(job).notified_of = news
    if news is None:
        return
    fresh = [
        Notice(job.notices_made + place, place, news, leading.exit_code, _reason(leading), due_at=state.now)
        for place in range(len(job.notify))
    ]
    job.notices_made += len(fresh)
    # An older notice that waits for another try would arrive after this one, and mislead.
    untried = [notice for notice in job.notices if not notice.failures]
    state.set_notices(job, [*untried, *fresh][-_UNSENT_MAX:])


def record_try(state: SiteState, event: NoticeTried) -> None:
    job = state.jobs.get(event.job)
    notice = next((each for each in job.notices if each.number == event.number), None) if job else None
    if job is None or notice is None:  # The job was deleted, or the notice replaced, during the try.
        return
    others = [each for each in job.notices if each is not notice]
    is_superseded = any(
        each.destination == notice.destination and each.number > notice.number for each in others
    )
    is_last_try = event.is_hopeless or is_superseded or notice.failures == len(RETRY_DELAYS_S)
    if event.failure and not is_last_try:
        due_at = state.now + RETRY_DELAYS_S[notice.failures]
        others.append(replace(notice, failures=notice.failures + 1, due_at=due_at))
    state.set_notices(job, others)

    record = state.holdable_records(job.id)[0]
    if event.failure and (is_last_try or not notice.failures):
        state.log(record, history.NoticeFailed(event.origin, event.failure, is_last_try))
    elif notice.failures and not event.failure:
        state.log(record, history.NoticeSent(event.origin))


def _reason(leading: Task) -> str:
    match leading.hold:
        case UserHold(by):
            return f"{by} has put it on hold"
        case ParentHold(cause) | CheckpointHold(cause) | SuspensionHold(cause):
            return cause
        case None:
            return leading.reason
