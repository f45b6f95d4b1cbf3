"""What a user can do to a job: submit, cancel, hold, release, retry and delete it.

The checks that hold for every job are here. What differs between the kinds of job is in `kinds`.
"""

from msgspec.structs import replace

from harvester.errors import ErrorCode, RequestError
from harvester.jobs import requirement
from harvester.jobs.arrays import Labels
from harvester.model import (
    Array,
    JobSpec,
    MigrationMode,
    Single,
    State,
    Sweep,
    check_command,
    check_saving,
    history,
)
from harvester_coordinator.core import events
from harvester_coordinator.core.jobs import dependencies, signals
from harvester_coordinator.core.jobs.item_cancellation import cancel_items
from harvester_coordinator.core.kinds import RULES, rules_of
from harvester_coordinator.core.kinds.base import still_being_stopped
from harvester_coordinator.core.state.item_ledger import ItemLedger
from harvester_coordinator.core.state.records import Deletion, DeletionCause, Job, ParentHold, UserHold
from harvester_coordinator.core.state.site_state import SiteState

UNFINISHED_JOBS_MAX = 200_000
_ID_LENGTH = 8
_TASKS_NAMED_MAX = 100_000


def submit(state: SiteState, event: events.Submitted) -> None:
    if (event.user, event.key) in state.by_key:
        return
    check_command(event.spec.command, event.spec.env)
    check_saving(event.spec)
    if event.spec.time_warning:
        event.spec.time_warning.signal.check()
    if event.spec.require is not None:
        requirement.parse(event.spec.require)
    rules = RULES[type(event.spec.kind)]
    spec = _with_site_defaults(state, rules.complete_spec(_with_possible_restarts(event.spec)))
    state.scheduler.config.check(event.user_name, spec)
    if spec.number:
        state.numbers.check_unused(event.user, spec.number)
    conditions = dependencies.conditions_of(state, event.user, spec)
    if len(state.jobs) - len(state.finished) >= UNFINISHED_JOBS_MAX:
        raise RequestError(f"the pool is at its limit of {UNFINISHED_JOBS_MAX} unfinished jobs; submit later")
    job = Job(
        id=_free_id(state, event.key),
        number=state.jobs_numbered + 1,
        user=event.user,
        user_name=event.user_name,
        key=event.key,
        spec=spec,
        submitted_at=event.wall_time,
        queued_at=state.now,
        unmet_conditions=conditions,
        notify=event.notify,
    )
    job.awaits_date = job.earliest_start > event.wall_time
    rules(state, job).submit(event.spec)
    for record in state.holdable_records(job.id) if spec.held else ():
        state.set_hold(record, UserHold(job.user_name))
        state.log(record, history.Held(job.user_name))
    dependencies.link_to_parents(state, job, event.parents_results)


def close_inputs(state: SiteState, event: events.InputsClosed) -> None:
    """Gives a job its final inputs. They cannot change once it may have started."""
    job = state.jobs[event.job]
    inputs = event.inputs or job.spec.inputs
    if job.spec.inputs_open_s and job.awaits_date:
        state.edit(job).spec = replace(job.spec, inputs=inputs, inputs_open_s=0.0)
        if job.id not in state.finished:
            dependencies.note_time(state, job)
    elif inputs != job.spec.inputs:
        raise RequestError(f"the inputs of job {job.id} can no longer be changed; submit it again")


def cancel(state: SiteState, job_id: str, *, admin: str = "") -> None:
    if admin and state.outcome_of(job_id) is not State.DONE:
        state.edit(state.jobs[job_id]).stopped_by = admin
        state.log(state.holdable_records(job_id)[0], history.Cancelled(admin))
    rules_of(state, job_id).cancel("cancelled")


def cancel_tasks(state: SiteState, event: events.TasksCancelled) -> None:
    job = state.jobs[event.job]
    items = _items_with(job, event.labels)
    if event.admin and job.id not in state.finished:
        state.edit(job).stopped_by = event.admin
    cancel_items(state, state.ledgers[job.id], items, "cancelled")


def send_signal(state: SiteState, event: events.Signalled) -> None:
    event.signal.check()
    signals.send(state, event, _items_with(state.jobs[event.job], event.labels) if event.labels else None)


def hold(state: SiteState, event: events.Held) -> None:
    """Stops a job until it is released. Its running tasks are saved first."""
    rules = rules_of(state, event.job)
    if outcome := state.outcome_of(event.job):
        raise RequestError(f"job {event.job} is {outcome}, so there is nothing to hold")
    _check_not_stopped(rules.job, event.admin)
    running = [task for task in rules.tasks if task.live and task.live.started]
    if not event.by_force and not all(map(rules.can_be_saved_now, running)):
        raise RequestError(
            f"job {event.job} cannot be saved now, so holding it would lose its work; --force accepts that",
            ErrorCode.TOO_EARLY,
        )
    state.edit(rules.job).stopped_by = event.admin
    for record in state.holdable_records(event.job):
        if isinstance(record, ItemLedger) or not record.outcome:
            state.set_hold(record, UserHold(event.by, is_admins=bool(event.admin)))
            state.log(record, history.Held(event.by))
    for task in rules.tasks:
        rules.evict_for_hold(task, by_force=event.by_force)


def release(state: SiteState, event: events.Released) -> None:
    rules = rules_of(state, event.job)
    _check_not_stopped(rules.job, event.admin)
    held = [record for record in state.holdable_records(event.job) if record.hold]
    tasks = rules.tasks_to_release()
    if not held:
        raise RequestError(f"job {event.job} is not held")
    if event.restart and any(task.live for task in tasks):
        raise still_being_stopped(rules.job)
    # A user who ends a hold of their own has not been told of any parent that has failed meanwhile.
    if any(isinstance(record.hold, ParentHold) for record in held):
        dependencies.overlook_failures(state, rules.job)
    if not rules.is_being_cancelled():
        state.edit(rules.job).stopped_by = ""
    for record in held:
        dependencies.end_hold(state, rules.job, record, restart=event.restart)
    for task in tasks:
        if event.restart:
            state.edit(task).checkpoints = []
        rules.call_off_hold(task)
    for task in tasks:
        state.enqueue(task)


def retry(state: SiteState, event: events.Retried) -> None:
    """Runs what has failed or was cancelled again, from its start."""
    rules = rules_of(state, event.job)
    job = rules.job
    _check_not_stopped(job, event.admin)
    rules.retry(event.items)
    state.edit(job).retry_key = event.key
    if not any(record.hold for record in state.holdable_records(job.id)):
        job.stopped_by = ""
    if job.id in state.finished:
        state.reopen_job(job)
    # It no longer holds its children back.
    dependencies.update_descendants(state, job, retried_items=set(event.items))


def delete(state: SiteState, job_id: str, cause: DeletionCause, by: str = "") -> None:
    """Removes a finished job, and leaves a record of when and why."""
    if job_id not in state.finished:
        raise RequestError(f"job {job_id} has not ended; cancel it first")
    job = state.jobs[job_id]
    leading = rules_of(state, job_id).leading_task()
    deletion = Deletion(
        id=job.id,
        number=job.number,
        user=job.user,
        state=leading.state,
        exit_code=leading.exit_code,
        cause=cause,
        deleted_at=state.wall_time,
        was_fetched=job.received_at is not None,
        by=by,
    )
    state.remove_job(job, deletion)


def _check_not_stopped(job: Job, admin: str) -> None:
    if job.stopped_by and not admin:
        raise RequestError(
            f"job {job.id} was stopped by {job.stopped_by}, the pool's admin, who alone can let it run again",
            ErrorCode.DENIED,
        )


def _items_with(job: Job, labels: Sweep) -> set[int]:
    """Returns the items of an array that have these labels. A range may also cover labels that it lacks."""
    if not job.spec.sweep:
        raise RequestError(f"job {job.id} is no array, so it has no tasks to choose from")
    if labels.size > _TASKS_NAMED_MAX:
        raise RequestError(f"name at most {_TASKS_NAMED_MAX:,} tasks at a time")
    items = Labels(job.spec.sweep).items_among(labels)
    if not items:
        raise RequestError(f"job {job.id} has no such task; `harvester tasks {job.id}` lists them")
    return items


def _with_possible_restarts(spec: JobSpec) -> JobSpec:
    """Only a task that depends on no other can start again by its own wish."""
    if isinstance(spec.kind, Single | Array) and spec.replicas == 1:
        return spec
    if spec.restart_code is not None:
        raise RequestError("only a plain job or an array can have an exit code on which it starts again")
    return replace(spec, may_ask_to_restart=False)


def _free_id(state: SiteState, key: str) -> str:
    """Returns the shortest start of a submission's key that no other job has as its id."""
    for length in range(_ID_LENGTH, len(key) + 1):
        if key[:length] not in state.jobs:
            return key[:length]
    raise RequestError("that submission key is taken")


def _with_site_defaults(state: SiteState, spec: JobSpec) -> JobSpec:
    """Fills in, from the site's and the queue's settings, all that the job leaves open."""
    if spec.migrate is MigrationMode.AUTO:
        spec = replace(spec, migrate=state.policies.migrate)
    if spec.checkpoint_every_s is None:
        spec = replace(spec, checkpoint_every_s=state.policies.checkpoint_every_s)
    time_s = spec.time_s or state.scheduler.config.queue(spec.queue).max_time
    return replace(spec, after=tuple(dict.fromkeys(spec.after)), time_s=time_s)
