"""Jobs that wait for other jobs or for a date. Each starts with the files that its parents made.

A job's record lists its unmet conditions. Whenever a parent has news, its children's conditions on it are
judged again: each is met, still open, or has failed. A failed one holds the child, and the child's children.
"""

from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from harvester.errors import RequestError
from harvester.jobs.arrays import Labels
from harvester.model import Condition, ItemResult, JobSpec, Milestone, State, history
from harvester_coordinator.core.jobs import parent_files
from harvester_coordinator.core.jobs.item_cancellation import cancel_items
from harvester_coordinator.core.state.item_ledger import ItemLedger
from harvester_coordinator.core.state.records import Job, ParentHold, Task, UnmetCondition
from harvester_coordinator.core.state.site_state import SiteState

_ENDINGS = {State.DONE: "succeeded", State.FAILED: "failed", State.CANCELLED: "was cancelled"}


def conditions_of(state: SiteState, user: str, spec: JobSpec) -> list[UnmetCondition]:
    """Returns what a new job must wait for, or refuses a condition that makes no sense."""
    unmet = []
    for condition in dict.fromkeys((*map(Condition, spec.after), *spec.conditions)):
        parent = state.jobs.get(condition.job)
        if parent is None or parent.user != user:
            raise RequestError(f"--after: you have no job {condition.job!r}")
        item = None
        if condition.task is not None:
            item = Labels(parent.spec.sweep).item_with(condition.task)
            if item is None:
                raise RequestError(f"job {parent.id} has no task {condition.task} to wait for")
        milestone = condition.milestone
        if milestone is Milestone.SAME_TASK_SUCCEEDED:
            if spec.any_condition:
                raise RequestError("a job that follows an array task by task must meet all of its conditions")
            if not (spec.sweep and parent.spec.sweep and item is None):
                milestone = Milestone.SUCCEEDED
        unmet.append(UnmetCondition(replace(condition, milestone=milestone), item))
    return unmet


def link_to_parents(state: SiteState, child: Job, results: Mapping[str, Sequence[ItemResult]]) -> None:
    """Takes account of what the parents had already done when a job was submitted."""
    parent_files.note_delivered_ancestors(state, child)
    for unmet in child.unmet_conditions:
        parent = state.jobs[unmet.condition.job]
        _judge(state, child, unmet, parent, results.get(parent.id, ()))
    _settle(state, child, "")


def update_descendants(
    state: SiteState, parent: Job, results: Sequence[ItemResult] = (), retried_items: Collection[int] = ()
) -> None:
    """Passes a job's news to its children, and any change in the failure that holds them back on down."""
    parents = _update_children(state, parent, results, retried_items)
    while parents:
        parents += _update_children(state, parents.pop(), (), ())


def note_time(state: SiteState, job: Job) -> None:
    """Ends a job's wait for its date, and for the delays of its conditions, as far as those have passed."""
    if job.awaits_date and state.wall_time >= job.earliest_start:
        state.edit(job).awaits_date = False
        job.queued_at = state.now
    _settle(state, job, failure_above(job))


def overlook_failures(state: SiteState, job: Job) -> None:
    """Lets a job go on without the conditions that have failed."""
    failed = [unmet for unmet in job.unmet_conditions if unmet.failure]
    inherited = [unmet.condition.job for unmet in failed if unmet.is_inherited]
    if job.spec.any_condition and not failure_above(job):
        return
    if inherited and not (job.spec.any_condition and len(inherited) < len(failed)):
        raise RequestError(f"job {job.id} comes after job {inherited[0]}, which is held; release that one")
    if failed:
        state.set_unmet_conditions(job, [unmet for unmet in job.unmet_conditions if not unmet.failure])
        update_descendants(state, job)


def end_hold(state: SiteState, job: Job, record: Task | ItemLedger, *, restart: bool) -> None:
    """Releases one of a job's records, or holds it anew if a parent has failed while it was held."""
    failure = failure_above(job)
    state.set_hold(record, ParentHold(failure) if failure else None)
    state.log(record, history.HeldByParent(failure) if failure else history.Released(restart))


def _update_children(
    state: SiteState, parent: Job, results: Sequence[ItemResult], retried_items: Collection[int]
) -> list[Job]:
    """Returns the children for which the failure that holds them back has changed."""
    changed = []
    for child in [state.jobs[name] for name in state.children.get(parent.id, ())]:
        before = failure_above(child)
        for unmet in child.unmet_conditions:
            if unmet.condition.job != parent.id or unmet.met_at is not None:
                continue
            if unmet.item in retried_items:
                state.edit(child)
                unmet.item_outcome = None
            _judge(state, child, unmet, parent, results)
        _settle(state, child, before)
        if failure_above(child) != before:
            changed.append(child)
    return changed


def _judge(
    state: SiteState, child: Job, unmet: UnmetCondition, parent: Job, results: Sequence[ItemResult]
) -> None:
    """Notes on a condition that it is met, or why it cannot be."""
    condition = unmet.condition
    result = None
    if unmet.item is not None and (
        result := next((each for each in results if each.item == unmet.item), None)
    ):
        state.edit(child)
        unmet.item_outcome = result.state
    if condition.milestone is Milestone.SAME_TASK_SUCCEEDED:
        _cancel_tasks_after_failures(state, child, parent, results)

    outcome = unmet.item_outcome or state.outcome_of(parent.id)
    failure = ""
    if _is_reached(state, unmet, parent, outcome):
        state.edit(child)
        unmet.met_at = _reached_at(state, condition, parent, result) + condition.delay_s
        parent_files.pass_on(state, parent, child, unmet.item, result)
    elif outcome:
        failure = f"{_describe_parent(condition)} {_ENDINGS[outcome]}"
    else:
        failure = failure_above(parent)
    if (unmet.failure, unmet.is_inherited) != (failure, bool(failure and not outcome)):
        state.edit(child)
        unmet.failure = failure
        unmet.is_inherited = bool(failure and not outcome)


def _is_reached(state: SiteState, unmet: UnmetCondition, parent: Job, outcome: State | None) -> bool:
    match unmet.condition.milestone:
        case Milestone.STARTED:
            return outcome is not None or _has_started(state, parent, unmet.item)
        case Milestone.ENDED:
            return outcome is not None
        case Milestone.SUCCEEDED:
            return outcome is State.DONE
        case Milestone.FAILED:
            return outcome in (State.FAILED, State.CANCELLED)
        case Milestone.SAME_TASK_SUCCEEDED:  # An array that was halted has tasks that never had a result.
            return outcome is not None and not state.ledgers[parent.id].halted


def _has_started(state: SiteState, job: Job, item: int | None) -> bool:
    tasks = state.tasks_of(job.id)
    if item is not None:
        tasks = [task for task in tasks if task.item == item or item in task.batch]
    elif ledger := state.ledgers.get(job.id):
        if ledger.waiting.size or ledger.is_open:
            return False
        tasks = [task for task in tasks if task.item is not None]
    have_started = (any(attempt.started for attempt in task.attempts) for task in tasks)
    return all(have_started) if item is None else any(have_started)


def _reached_at(state: SiteState, condition: Condition, parent: Job, result: ItemResult | None) -> float:
    is_a_start = condition.milestone is Milestone.STARTED
    if result:
        known = result.started_at if is_a_start else result.ended_at
    else:
        known = parent.wall_started_at if is_a_start and not parent.spec.sweep else parent.wall_ended_at
    return min(known or state.wall_time, state.wall_time)


def _cancel_tasks_after_failures(
    state: SiteState, child: Job, parent: Job, results: Sequence[ItemResult]
) -> None:
    parents_labels = Labels(parent.spec.sweep)
    own_labels = Labels(child.spec.sweep)
    failed = (parents_labels.of(result.item) for result in results if result.state is not State.DONE)
    items = {item for item in map(own_labels.item_with, failed) if item is not None}
    reason = f"the same task of job {parent.id} did not succeed"
    cancel_items(state, state.ledgers[child.id], items, reason)


def _settle(state: SiteState, job: Job, failure_before: str) -> None:
    """Drops the conditions that are met, and then holds or queues the job as the others require."""
    left = [each for each in job.unmet_conditions if each.met_at is None or each.met_at > state.wall_time]
    if len(left) < len(job.unmet_conditions):
        state.set_unmet_conditions(job, [] if job.spec.any_condition else left)
    state.set_alarm(job)
    failure = failure_above(job)
    if failure != failure_before:
        for record in state.holdable_records(job.id):
            if record.hold is None or isinstance(record.hold, ParentHold):
                state.set_hold(record, ParentHold(failure) if failure else None)
                state.log(record, history.HeldByParent(failure) if failure else history.ParentRecovered())
    for task in state.tasks_of(job.id):
        state.enqueue(task)
    state.mark_job_dirty(job.id)


def _describe_parent(condition: Condition) -> str:
    return (
        f"job {condition.job}" if condition.task is None else f"task {condition.task} of job {condition.job}"
    )


def failure_above(job: Job) -> str:
    """Describes the ancestor whose end holds an unfinished job back, if there is one."""
    failures = [unmet.failure for unmet in job.unmet_conditions if unmet.failure]
    may_yet_start = job.spec.any_condition and len(failures) < len(job.unmet_conditions)
    return failures[0] if failures and job.finished_at is None and not may_yet_start else ""
