"""When work is tried again, and when it is given up. These rules hold for tasks and batched items alike."""

from harvester.model import EndReason, JobSpec, State
from harvester_coordinator.core.state.records import Attempt, Task

LOSSES_MAX = 5
"""If this many machines fail under the same work, with no checkpoint in between, the work gets the blame."""


def may_retry(spec: JobSpec, by: EndReason, exit_code: int | None, retries_used: int) -> bool:
    """Says whether a failure uses up one of `--retries`. Evictions and lost machines never do."""
    is_final = exit_code in (None, spec.success_code, *spec.final_codes)
    return by is EndReason.EXIT and not is_final and retries_used < spec.retries


def counts_as_a_loss(attempt: Attempt) -> bool:
    """Says whether an ended attempt's work may have brought its machine down. Frozen work cannot have."""
    return attempt.ended_by in (EndReason.LOST, EndReason.FAULT) and attempt.state is not State.SUSPENDED


def losses_of(task: Task) -> int:
    """Counts the machines that have failed under a task since its last checkpoint or `harvester retry`."""
    losses = 0
    for attempt in reversed(task.attempts):
        if attempt.checkpoints or attempt.is_before_a_retry:
            break
        if attempt.started and counts_as_a_loss(attempt):
            losses += 1
    return losses


def why_given_up(losses: int, machine: str, detail: str) -> str | None:
    """Returns the reason for the user, or None if the work should be tried again."""
    if losses < LOSSES_MAX:
        return None
    return (
        f"machines failed under it {LOSSES_MAX} times, so it may be the cause and is not tried again; "
        f"the last was {machine}: {detail}"
    )
