"""Lists what has happened to a job, from its submission to its end."""

from msgspec.structs import replace

from harvester.model import Single, State
from harvester.model.views import EventView
from harvester_coordinator.core.kinds import rules_of
from harvester_coordinator.core.state.records import Job, Task
from harvester_coordinator.core.state.site_state import SiteState


def events_of(state: SiteState, job: Job) -> list[EventView]:
    rules = rules_of(state, job.id)
    history = rules.history_views()
    if job.id in state.ledgers and job.wall_started_at is not None:
        history.insert(0, EventView(job.wall_started_at, "started", "its first task started"))
    if not isinstance(job.spec.kind, Single):  # Its history is that of several tasks, one after another.
        history.sort(key=lambda event: event.at or 0.0)
    events = [EventView(job.submitted_at, "submitted", f"submitted by {job.user_name}"), *history]
    if job.id in state.finished:
        events.append(EventView(job.wall_ended_at, "ended", _describe_end(rules.leading_task())))
    return _never_going_back(events)


def _describe_end(leading: Task) -> str:
    if leading.state is State.CANCELLED:
        return "cancelled"
    ending = f"{leading.state} with exit code {leading.exit_code}" if leading.exit_code else leading.state
    return ": ".join(filter(None, (ending, leading.reason)))


def _never_going_back(events: list[EventView]) -> list[EventView]:
    """Keeps the times in order, although the wall clock may have been set back between two events."""
    latest = 0.0
    ordered = []
    for event in events:
        latest = max(latest, event.at or 0.0)
        ordered.append(event if event.at is None else replace(event, at=latest))
    return ordered
