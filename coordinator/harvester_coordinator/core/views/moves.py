"""Tells how far a requested move has got, from the task's records alone."""

from harvester.errors import RequestError
from harvester.jobs.history_text import describe
from harvester.model import history
from harvester.protocol.messages import MoveProgress, MoveStage
from harvester_coordinator.core.state.records import Attempt, Checkpoint, Task

_SETBACKS = (
    history.SaveFailed,
    history.MoveCalledOff,
    history.Preempted,
    history.Held,
    history.LeftUnsaved,
    history.Lost,
    history.Outgrew,
    history.PeriodicCheckpointsStopped,
    history.CheckpointDidNotLoad,
    history.Retrying,
)
"""One of these events is logged when a move fails while its job goes on."""


def move_progress(task: Task, attempt_number: int, after_event: int) -> MoveProgress:
    """Describes the move that was asked of one attempt, when the history ended at `after_event`.

    The job has arrived once an attempt on another machine has loaded the last checkpoint of that one.
    """
    source = task.attempt(attempt_number)
    if source is None:
        raise RequestError(f"job {task.job} has no attempt {attempt_number}")
    has_left_saved = source.ended_by and not (source.ended_by.has_result or source.lost_work)
    later = (each for each in task.attempts if each.number > source.number)
    resumed = next((each for each in later if each.restored_at is not None), None)
    if source is task.live and source.move and not source.move.is_ahead:
        return MoveProgress(MoveStage.SAVING)
    if has_left_saved and resumed and _is_the_last_of(source, resumed.base):
        if resumed.machine != source.machine:
            return MoveProgress(MoveStage.ARRIVED, resumed.machine_name)
        otherwise = f"it was saved, and resumed on {source.machine_name} again"
    elif task.outcome:
        return MoveProgress(MoveStage.FAILED, failure=f"it ended first, and is {task.outcome}")
    elif has_left_saved and not (resumed or task.hold) and _is_the_last_of(source, task.checkpoint):
        return MoveProgress(MoveStage.SAVED)
    else:
        otherwise = f"`harvester why {task.job}` says what happened instead"
    # A history does not repeat its last event, so a refusal from before the request may have come again.
    first_event = after_event if source is task.live else after_event + 1
    return MoveProgress(MoveStage.FAILED, failure=_latest_setback(task, first_event) or otherwise)


def _is_the_last_of(attempt: Attempt, checkpoint: Checkpoint | None) -> bool:
    """Says whether the checkpoint holds all of the work of an attempt that has left saved."""
    if checkpoint is None or not attempt.checkpoints:
        return checkpoint is not None and checkpoint == attempt.base
    return (checkpoint.attempt, checkpoint.snapshot.number) == (attempt.number, attempt.last_recorded)


def _latest_setback(task: Task, first_event: int) -> str:
    recent = (entry.event for entry in reversed(task.history) if entry.number >= first_event)
    return next((describe(event) for event in recent if isinstance(event, _SETBACKS)), "")
