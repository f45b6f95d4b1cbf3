"""Describes jobs, for `harvester jobs`, `show` and `top`."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice, pairwise

from harvester.formatting.text import clip
from harvester.model import MigrationMode
from harvester.model.views import JobView, MigrationView, OverviewView, RecentMoveView
from harvester_coordinator.core.kinds import rules_of
from harvester_coordinator.core.state.records import Job, Task
from harvester_coordinator.core.state.site_state import SiteState
from harvester_coordinator.core.views import explain
from harvester_coordinator.core.views.machines import machine_views

_JOBS_IN_AN_OVERVIEW = 200
_ATTEMPTS_MAX = 100_000
_ITEM_ATTEMPTS_IN_BRIEF = 100


def job_view(state: SiteState, job: Job, *, in_full: bool = False) -> JobView:
    rules = rules_of(state, job.id)
    leading = rules.leading_task()
    attempts_max = _ITEM_ATTEMPTS_IN_BRIEF if job.id in state.ledgers and not in_full else _ATTEMPTS_MAX
    return JobView(
        id=job.id,
        name=clip(job.spec.name, 200),
        user=job.user_name,
        state=leading.state,
        reason=explain.reason_for_state(state, job, leading),
        exit_code=leading.exit_code,
        submitted_at=job.submitted_at,
        tasks=rules.count_tasks(),
        attempts=list(islice(rules.attempt_views(), attempts_max)),
        moves=[move for task in rules.tasks for move in _moves(task)],
        checkpoint_method=_checkpoint_method(job, leading),
        image=f"sha256:{job.spec.image.digest}" if job.spec.image else None,
    )


def overview(state: SiteState, may_see: Callable[[Job], bool]) -> OverviewView:
    placed = [task for session in state.sessions.values() for task in session.tasks.values()]
    unfinished = dict.fromkeys(
        task.job for task in chain(placed, state.queue.values()) if may_see(state.jobs[task.job])
    )
    counts = Counter(
        rules_of(state, job.id).leading_task().state for job in state.jobs.values() if may_see(job)
    )
    jobs = [job_view(state, state.jobs[job]) for job in islice(unfinished, _JOBS_IN_AN_OVERVIEW)]
    moves = [
        RecentMoveView(
            move.job.id, move.source, move.destination, move.cause, move.resumed, state.now - move.at
        )
        for move in reversed(state.recent_moves)
        if may_see(move.job)
    ]
    return OverviewView(machine_views(state), dict(counts), jobs, moves)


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
