"""Describes the copies of a service."""

import math

from harvester.formatting.units import format_duration
from harvester.model.views import CopyView
from harvester_coordinator.core.state.records import Job, Task
from harvester_coordinator.core.state.site_state import SiteState


def copy_views(state: SiteState, job: Job) -> list[CopyView]:
    """Returns an empty list for a job that is not a service."""
    return [
        CopyView(
            copy=task.index,
            state=task.state,
            machine=task.live.machine_name if task.live else None,
            healthy=task.copy.healthy_since is not None,
            restarts=task.copy.restarts,
            last_failure=task.copy.last_failure or None,
        )
        for task in (state.tasks_of(job.id) if job.spec.copies else ())
    ]


def why_paused(task: Task) -> str:
    """Explains a copy that waits out its pause after a failure."""
    pause = format_duration(math.ceil(task.copy.pause_s))
    return f"it {task.copy.last_failure}, and starts again after a pause of {pause}"


def least_well(state: SiteState, job: Job) -> Task:
    """Returns the copy that most needs explaining: one that is queued, or else any that is not healthy."""
    return min(
        state.tasks_of(job.id),
        key=lambda task: (task.id not in state.queue, task.copy.healthy_since is not None),
    )


def sum_up(state: SiteState, job: Job, least_well_copy: Task, its_reason: str) -> str:
    """Returns the reason that is shown for a whole service."""
    if job.spec.copies == 1:
        return its_reason
    healthy = sum(task.copy.healthy_since is not None for task in state.tasks_of(job.id))
    if healthy == job.spec.copies:
        return f"all {healthy} copies are healthy"
    return f"{healthy} of {job.spec.copies} copies healthy; copy {least_well_copy.index}: {its_reason}"
