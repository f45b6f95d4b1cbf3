"""Turns the events of a job's history into the sentences that users read."""

import re

from harvester.formatting.units import format_duration, format_size
from harvester.model import history
from harvester.model.history import HistoryEntry, HistoryEvent, NextStep
from harvester.model.views import EventView

_NEXT_STEPS = {
    NextStep.RESUME: "it goes on from its last good checkpoint",
    NextStep.RESTART: "it starts again",
    NextStep.HOLD: "it is held",
    NextStep.OTHER_MACHINE: "it waits for another machine",
}


def event_view(entry: HistoryEntry, prefix: str = "") -> EventView:
    kind = re.sub(r"\B(?=[A-Z])", "_", type(entry.event).__name__).lower()
    return EventView(entry.at, kind, prefix + describe(entry.event))


def describe(event: HistoryEvent) -> str:  # noqa: C901  (It has one flat case for each event.)
    match event:
        case history.Started(machine, from_checkpoint):
            return f"{'resuming' if from_checkpoint else 'running'} on {machine}"
        case history.Frozen(machine, reason):
            return f"frozen on {machine}: {reason}"
        case history.Thawed(machine):
            return f"running again on {machine}"
        case history.SaveFailed(machine, reason):
            return f"could not be saved on {machine}: {reason}"
        case history.SavedByForce(dropped):
            return f"saved by force, which dropped this: {dropped}"
        case history.PeriodicCheckpointsStopped(reason, then):
            return f"{reason}; it gets no more periodic checkpoints, and {_NEXT_STEPS[then]}"
        case history.LeftSaved(machine, reason):
            return f"saved, and left {machine}: {reason}"
        case history.LeftUnsaved(machine, reason, then):
            return f"left {machine} unsaved: {reason}; {_NEXT_STEPS[then]}"
        case history.PrefersDedicated(evictions):
            return (
                f"has lost work to {evictions} evictions, and now prefers dedicated machines; "
                "`harvester why` says what stops a save, and --stay would keep its work"
            )
        case history.Preempted(machine, reason):
            return f"preempted on {machine}: {reason}"
        case history.EvictionCalledOff():
            return "it runs on, since it cannot be saved now"
        case history.Lost(machine, reason, then):
            return f"lost from {machine} ({reason}); {_NEXT_STEPS[then]}"
        case history.Adopted(machine):
            return f"{machine} is back, and still has the job"
        case history.Declined(machine, reason):
            return f"{machine} cannot take it: {reason}"
        case history.Outgrew(machine, peak_bytes, granted_bytes, then):
            return (
                f"outgrew {machine} at {format_size(peak_bytes)} of memory; "
                f"{_NEXT_STEPS[then]}, with {format_size(granted_bytes)} set aside"
            )
        case history.CheckpointDidNotLoad() | history.RaisedAfterResume():
            return f"{describe_failed_resume(event)}; {_NEXT_STEPS[event.then]}"
        case history.Retrying(machine, exit_code, detail, number, allowed):
            how = f" ({detail})" if detail else ""
            return f"exited with {exit_code}{how} on {machine}; retry {number} of {allowed}"
        case history.Restarting(machine, cause, pause_s):
            return f"on {machine} it {cause}; it starts again in {format_duration(pause_s)}"
        case history.PrecopyBegan(destination):
            return f"copying to {destination} while it runs"
        case history.PrecopyFailed(destination, reason):
            return f"the copy to {destination} failed ({reason}), so it moves by disk"
        case history.MoveCalledOff(reason, destination):
            move = f"the move to {destination}" if destination else "the move"
            return f"{move} is called off: {reason}"
        case history.Cancelled(by):
            return f"cancelled by {by}"
        case history.Held(by):
            return f"put on hold by {by}"
        case history.HeldByParent(failure):
            return f"held, since {failure}"
        case history.ParentRecovered():
            return "no longer held"
        case history.Released(restart):
            return "released, to start again" if restart else "released"
        case history.Retried():
            return "it is tried again, from the start"
        case history.StartedAgain(has_fresh_limit):
            cause = "asked to be queued again" if has_fresh_limit else "exited in order to save itself"
            return f"{cause}; it will run again among its files"
        case history.Signalled(signal):
            return f"it is sent {signal}"
        case history.GangRestarted(from_checkpoint):
            origin = "their last checkpoint" if from_checkpoint else "the beginning"
            return f"all ranks start again, from {origin}"
        case history.VoteTied(label, results):
            return f"{_task_prefix(label)}no majority among {results} results, so it runs once more"
        case history.Outvoted(label, machine, times, votes):
            return (
                f"{_task_prefix(label)}{machine} disagreed with the majority, "
                f"as it has in {times} of its {votes} votes"
            )
        case history.NoticeFailed(destination, reason, is_given_up):
            sequel = "it is given up" if is_given_up else "it will be tried again"
            return f"the notice to {destination} was not sent: {reason}; {sequel}"
        case history.NoticeSent(destination):
            return f"the notice to {destination} was sent"
        case history.Note(text):
            return text


def describe_failed_resume(event: history.CheckpointDidNotLoad | history.RaisedAfterResume) -> str:
    if isinstance(event, history.RaisedAfterResume):
        return f"{describe_failure(event.raised)} soon after resuming on {event.machine}"
    return f"the checkpoint did not load on {event.machine} ({event.reason})"


def describe_failure(raised: str) -> str:
    """Says what a job did, given the exception or the signal that ended it."""
    return f"crashed with {raised}" if raised.startswith("signal ") else f"raised {raised}"


def _task_prefix(label: int | None) -> str:
    return "" if label is None else f"task {label}: "
