"""Describes jobs, for `harvester jobs`, `show` and `top`."""

from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from typing import Literal

from harvester.formatting.text import clip
from harvester.model import Array, MigrationMode, State
from harvester.model.views import JobView, MigrationView, OverviewView, RecentMoveView
from harvester.protocol.messages import Jobs, ListJobs, PastJob
from harvester_coordinator.core.jobs.dependencies import failure_above
from harvester_coordinator.core.kinds import rules_of
from harvester_coordinator.core.kinds.base import STATE_PRECEDENCE, figures_of
from harvester_coordinator.core.state.records import Job, Task
from harvester_coordinator.core.state.site_state import SiteState
from harvester_coordinator.core.views import explain, services
from harvester_coordinator.core.views.job_index import JobIndex
from harvester_coordinator.core.views.machines import machine_views
from harvester_coordinator.core.views.request_hint import request_hint
from harvester_coordinator.core.views.timeline import events_of

_JOBS_IN_AN_OVERVIEW = 200
_ATTEMPTS_MAX = 100_000
_ITEM_ATTEMPTS_IN_BRIEF = 100
_MACHINES_REMEMBERED_MAX = 1000
_COMMAND_CHARACTERS_MAX = 1 << 20


def job_view(state: SiteState, job: Job, *, in_full: bool = False) -> JobView:
    rules = rules_of(state, job.id)
    leading = rules.leading_task()
    attempts_max = _ITEM_ATTEMPTS_IN_BRIEF if job.id in state.ledgers and not in_full else _ATTEMPTS_MAX
    tasks = rules.count_tasks()
    # If the job began under an earlier release, a sum would silently leave out its first attempts.
    usage = None if job.wall_started_at is None else rules.usage()
    run_s, cpu_s, peak_memory_bytes = figures_of(usage)
    is_done = leading.state is State.DONE
    return JobView(
        id=job.id,
        name=clip(job.spec.name, 200),
        user=job.user_name,
        state=leading.state,
        reason=explain.reason_for_state(state, job, leading),
        exit_code=leading.exit_code,
        submitted_at=job.submitted_at,
        tasks=tasks,
        attempts=list(islice(rules.attempt_views(), attempts_max)),
        moves=[move for task in rules.tasks for move in _moves(task)],
        checkpoint_method=_checkpoint_method(job, leading),
        image=f"sha256:{job.spec.image.digest}" if job.spec.image else None,
        command=job.spec.command,
        folder=job.spec.folder or None,
        cpus=job.spec.cpus,
        memory_bytes=job.spec.memory_bytes or None,
        started_at=job.wall_started_at,
        ended_at=job.wall_ended_at,
        run_s=run_s,
        cpu_s=cpu_s,
        peak_memory_bytes=peak_memory_bytes,
        hint=request_hint(job.spec, usage, sum(tasks.values())) if usage and is_done else "",
        events=events_of(state, job) if in_full else None,
        copies=services.copy_views(state, job),
        number=job.spec.number,
        tags=job.spec.tags,
        queue=job.spec.queue,
        time_limit_s=job.spec.time_s,
        waits_for=_waits_for(job),
        gpus=job.spec.gpus,
        nodes=job.spec.nodes,
        at_once=job.spec.kind.at_once if isinstance(job.spec.kind, Array) else None,
    )


def past_job(state: SiteState, job: Job) -> PastJob:
    """Sums up a job that has ended."""
    rules = rules_of(state, job.id)
    leading = rules.leading_task()
    _, cpu_s, _ = figures_of(None if job.wall_started_at is None else rules.usage())
    machines = [each.machine_name for task in rules.tasks for each in task.attempts if each.started]
    if ledger := state.ledgers.get(job.id):
        machines += ledger.attempts
    return PastJob(
        id=job.id,
        number=job.spec.number,
        name=job.spec.name,
        user=job.user_name,
        command=list(job.spec.command),
        state=leading.state,
        exit_code=leading.exit_code,
        submitted_at=job.submitted_at,
        started_at=job.wall_started_at,
        ended_at=job.wall_ended_at,
        cpus=job.spec.cpus,
        cpu_s=cpu_s,
        tasks=sum(rules.count_tasks().values()),
        machines=list(dict.fromkeys(machines))[:_MACHINES_REMEMBERED_MAX],
    )


def job_page(state: SiteState, index: JobIndex, viewer: str | None, request: ListJobs) -> Jobs:
    matches = index.find(viewer, request)
    views = brief_views(state, matches.newest[: request.limit])
    has_more = 0 < len(views) < len(matches.newest)
    return Jobs(views, state.jobs[views[-1].id].number if has_more else None, matches.counts)


def overview(state: SiteState, index: JobIndex, viewer: str | None) -> OverviewView:
    unfinished = index.oldest(viewer, (each for each in STATE_PRECEDENCE if not each.is_final))
    jobs = brief_views(state, islice(unfinished, _JOBS_IN_AN_OVERVIEW))
    moves = [
        RecentMoveView(
            move.job.id, move.source, move.destination, move.cause, move.resumed, state.now - move.at
        )
        for move in reversed(state.recent_moves)
        if viewer in (None, move.job.user)
    ]
    return OverviewView(machine_views(state), index.counts(viewer), jobs, moves)


def brief_views(state: SiteState, jobs: Iterable[str]) -> list[JobView]:
    """Describes the jobs, or the first of them if their commands would make too large a reply."""
    views = []
    characters = 0
    for job in jobs:
        views.append(job_view(state, state.jobs[job]))
        characters += sum(map(len, views[-1].command)) + len(views[-1].command)
        characters += sum(map(len, views[-1].tags.values()))
        if characters > _COMMAND_CHARACTERS_MAX:
            break
    return views


def _waits_for(job: Job) -> Literal["jobs", "date", "failed_jobs"] | None:
    if job.finished_at is not None or not job.is_waiting:
        return None
    if job.unmet_conditions:
        return "failed_jobs" if failure_above(job) else "jobs"
    return "date" if job.spec.not_before else None


def _checkpoint_method(job: Job, leading: Task) -> str | None:
    """A job that an earlier release has stored names the method only in its checkpoints."""
    stored = leading.checkpoint.snapshot.method if leading.checkpoint else ""
    return job.checkpoint_method or stored or None


def _moves(task: Task) -> Iterator[MigrationView]:
    for left, came in pairwise(attempt for attempt in task.attempts if attempt.started):
        route = left.machine_name, came.machine_name
        stats = left.migration_stats
        if stats and came.base:
            downtime_s = None
            if came.restored_at is not None:
                downtime_s = round(stats.still_s + came.restored_at - left.ended_at, 3)
            yield MigrationView(*route, stats.way, stats.rounds, stats.sent_bytes, downtime_s)
        elif came.base and came.machine != left.machine:
            yield MigrationView(*route, MigrationMode.DISK, 0, 0, None)
