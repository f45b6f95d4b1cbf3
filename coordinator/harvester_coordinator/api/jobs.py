"""Answers a user's requests about jobs."""

import time

from msgspec.structs import replace

from harvester.errors import ErrorCode, HarvesterError, RequestError
from harvester.formatting.redaction import cut_short
from harvester.formatting.units import count
from harvester.jobs import data_hints
from harvester.jobs.arrays import Labels
from harvester.model import HAS_LMOD, AttemptKey, Condition, DataSample, ItemResult, Milestone
from harvester.protocol import messages
from harvester.protocol.messages import Done, Reply
from harvester_coordinator.api import access
from harvester_coordinator.api.access import USERS
from harvester_coordinator.api.context import Api, Routes
from harvester_coordinator.api.replies import Answer, Deferred, LongPoll
from harvester_coordinator.api.watching import progress_of
from harvester_coordinator.core import events
from harvester_coordinator.membership.member_record import Member
from harvester_coordinator.scheduling.config import DEFAULT_QUEUE

_WATCH_S = 5.0

AUDITED = (
    messages.Cancel,
    messages.Hold,
    messages.Migrate,
    messages.Release,
    messages.Retry,
    messages.SendSignal,
    messages.Submit,
)
"""A user can add to the audit record as often as they like by these requests."""

routes = Routes()


@routes.add(messages.ReserveNumbers, USERS)
def reserve_numbers(api: Api, member: Member, request: messages.ReserveNumbers) -> Answer:
    access.scope_of(api, member, None)  # This refuses those who may not submit here.
    first = api.views.next_free_number
    api.apply(events.NumbersReserved(member.key, request.count))
    return messages.NumbersReserved(first)


@routes.add(messages.Submit, USERS)
def submit(api: Api, member: Member, request: messages.Submit) -> Answer:
    scope = access.scope_of(api, member, None)
    notify = tuple(dict.fromkeys(request.notify))
    try:
        for url in notify:
            api.check_destination(url)
    except HarvesterError as error:
        raise RequestError(f"--notify: {error}") from None

    def commit() -> DataSample | None:
        api.storage.chunks.commit(scope, request.spec.inputs)
        inputs = api.storage.chunks.read_manifest(member.key, request.spec.inputs)
        return data_hints.sample(replace(inputs, attachments={}).chunks())

    def accept(data: DataSample | None) -> Reply:
        # The member may have been revoked or suspended while the inputs were being checked.
        api.registry.check_standing(member)
        api.registry.people.check_not_suspended(member)
        is_new = api.views.job_by_key(member.key, request.key) is None
        if is_new:
            parents = tuple(access.find_job(api, member, each).id for each in request.spec.after)
            conditions = tuple(_with_parents_id(api, member, each) for each in request.spec.conditions)
            spec = replace(request.spec, after=parents, conditions=conditions, data=data)
            spec = replace(spec, submitted_as=tuple(cut_short(spec.submitted_as)))
            results = _results_for(api, conditions)
            api.apply(
                events.Submitted(member.key, member.name, request.key, spec, time.time(), notify, results)
            )
        api.storage.chunks.note_recorded(member.key, request.spec.inputs)
        job = api.views.job_by_key(member.key, request.key)
        assert job is not None
        if is_new:
            api.audit(member, "submit", job.id, job.spec.command_as_submitted, job=job)
        return messages.Submitted(
            job.id, api.views.obstacle(job), api.views.saving_warning(job, request.spec)
        )

    return Deferred(commit, accept)


@routes.add(messages.CloseInputs, USERS)
def close_inputs(api: Api, member: Member, request: messages.CloseInputs) -> Answer:
    job = access.find_job(api, member, request.job)
    if job.user != member.key:
        raise RequestError(f"only the user who submitted job {job.id} can give it inputs", ErrorCode.DENIED)
    scope = access.scope_of(api, member, None)

    def commit() -> None:
        if request.inputs:
            api.storage.chunks.commit(scope, request.inputs)

    def accept(_: None) -> Reply:
        api.apply(events.InputsClosed(access.find_job(api, member, job.id).id, request.inputs))
        if request.inputs:
            api.storage.chunks.note_recorded(member.key, request.inputs)
        return Done()

    return Deferred(commit, accept)


@routes.add(messages.AskSources, USERS)
def sources(api: Api, member: Member, request: messages.AskSources) -> Answer:
    return messages.Sources(api.views.package_sources())


@routes.add(messages.AskOffer, USERS)
def offer(api: Api, member: Member, request: messages.AskOffer) -> Answer:
    config = api.views.scheduling_config
    machines = api.views.known_machines()
    return messages.Offer(
        queues=list(dict.fromkeys((DEFAULT_QUEUE, *config.queues))),
        resources=list(config.resources),
        machines=[machine.name for machine in machines],
        modules=api.modules(),
        has_lmod=any(HAS_LMOD in machine.capabilities for machine in machines),
        may_notify=bool(request.notify and _is_allowed(api, request.notify)),
    )


def _is_allowed(api: Api, url: str) -> bool:
    try:
        api.check_destination(url)
    except HarvesterError:
        return False
    return True


@routes.add(messages.AskWhy, USERS)
def why(api: Api, member: Member, request: messages.AskWhy) -> Answer:
    return messages.Why(api.views.why(access.find_job(api, member, request.job)))


@routes.add(messages.Watch, USERS)
def watch(api: Api, member: Member, request: messages.Watch) -> Answer:
    job_id = access.find_job(api, member, request.job).id

    def look(is_late: bool) -> Reply | None:
        progress = progress_of(api, access.find_job(api, member, job_id), request)
        return progress if is_late or progress.revision != request.seen else None

    return LongPoll(job_id, look, _WATCH_S)


@routes.add(messages.ReadOutput, USERS)
def read_output(api: Api, member: Member, request: messages.ReadOutput) -> Answer:
    job = access.find_job(api, member, request.job)
    key = AttemptKey(api.views.site.id, job.id, request.task, request.attempt)
    return Deferred(
        lambda: api.storage.output.read(key, request.stream, request.offset, request.length),
        lambda excerpt: messages.Output(*excerpt),
    )


@routes.add(messages.Cancel, USERS)
def cancel(api: Api, member: Member, request: messages.Cancel) -> Answer:
    job = access.find_job(api, member, request.job)
    admin = access.admin_name(member, job)
    if request.tasks:
        api.apply(events.TasksCancelled(job.id, request.tasks, admin))
        api.audit(member, "cancel", job.id, count(request.tasks.size, "task"), job=job)
    else:
        # This comes first because it cannot be refused, and may end the job at once.
        api.audit(member, "cancel", job.id, job=job)
        api.apply(events.Cancelled(job.id, admin))
    return Done()


@routes.add(messages.SendSignal, USERS)
def send_signal(api: Api, member: Member, request: messages.SendSignal) -> Answer:
    job = access.find_job(api, member, request.job)
    api.apply(events.Signalled(job.id, request.key, request.signal, request.tasks))
    api.audit(member, "signal", job.id, request.signal.name, job=job)
    return Done()


@routes.add(messages.Hold, USERS)
def hold(api: Api, member: Member, request: messages.Hold) -> Answer:
    job = access.find_job(api, member, request.job)
    api.apply(events.Held(job.id, member.name, request.by_force, access.admin_name(member, job)))
    api.audit(member, "hold", job.id, "--force" if request.by_force else "", job=job)
    return Done()


@routes.add(messages.Release, USERS)
def release(api: Api, member: Member, request: messages.Release) -> Answer:
    job = access.find_job(api, member, request.job)
    api.apply(events.Released(job.id, request.restart, access.admin_name(member, job)))
    api.audit(member, "release", job.id, "--restart" if request.restart else "", job=job)
    return Done()


@routes.add(messages.Retry, USERS)
def retry(api: Api, member: Member, request: messages.Retry) -> Answer:
    job = access.find_job(api, member, request.job)
    if job.retry_key != request.key:
        items = api.storage.items.undone(job.id)
        api.apply(events.Retried(job.id, request.key, items, access.admin_name(member, job)))
        api.storage.items.forget(job.id, items)
        api.audit(member, "retry", job.id, job=job)
    return Done(job.id)


@routes.add(messages.Migrate, USERS)
def migrate(api: Api, member: Member, request: messages.Migrate) -> Answer:
    job = access.find_job(api, member, request.job)
    api.apply(events.MoveAsked(job.id, request.to, request.way))
    task = api.views.tasks_of(job.id)[0]
    attempt = task.attempts[-1]
    assert attempt.move is not None
    destination = api.views.machines[attempt.move.destination].info.name
    api.audit(member, "migrate", job.id, f"to {destination}", job=job, machine=destination)
    return messages.MovePlanned(
        job.id, attempt.number, task.history[-1].number, destination, attempt.last_save_failed
    )


@routes.add(messages.WatchMove, USERS)
def watch_move(api: Api, member: Member, request: messages.WatchMove) -> Answer:
    job_id = access.find_job(api, member, request.job).id

    def look(is_late: bool) -> Reply | None:
        job = access.find_job(api, member, job_id)
        progress = api.views.move_progress(job, request.attempt, request.after_event)
        return progress if is_late or progress.stage is not request.seen else None

    return LongPoll(job_id, look, _WATCH_S)


@routes.add(messages.Received, USERS)
def received(api: Api, member: Member, request: messages.Received) -> Answer:
    job = access.find_job(api, member, request.job)
    # If the admin fetches another's result, its user still does not have it.
    if job.user == member.key and request.retry_key == job.retry_key:
        api.apply(events.Received(job.id, request.is_in_place))
    return Done()


@routes.add(messages.Forget, USERS)
def forget(api: Api, member: Member, request: messages.Forget) -> Answer:
    job = access.find_job(api, member, request.job)
    api.apply(events.Forgotten(job.id, member.name))
    api.audit(member, "forget", job.id, job=job)
    return Done()


def _with_parents_id(api: Api, member: Member, condition: Condition) -> Condition:
    """Returns the condition with its parent's id, and with the task that an array's number stands for."""
    parent = access.find_job(api, member, condition.job)
    spec = parent.spec
    is_a_number = condition.job not in (parent.id, parent.key, "last")
    if is_a_number and spec.number and spec.sweep and condition.task is None:
        item = int(condition.job) - spec.number - 1
        if 0 <= item < spec.sweep.size:
            condition = replace(condition, task=Labels(spec.sweep).of(item))
    return replace(condition, job=parent.id)


def _results_for(api: Api, conditions: tuple[Condition, ...]) -> dict[str, list[ItemResult]]:
    """Reads the results of the parents' items on which conditions depend, since the core keeps none."""
    wanted: dict[str, set[int | None]] = {}
    for condition in dict.fromkeys(conditions):
        items = wanted.setdefault(condition.job, set())
        if condition.task is not None:
            items.add(Labels(api.views.jobs[condition.job].spec.sweep).item_with(condition.task))
        elif condition.milestone is Milestone.SAME_TASK_SUCCEEDED:
            items.update(api.storage.items.undone(condition.job))
    return {
        job: [
            result for item in items if item is not None and (result := api.storage.items.result(job, item))
        ]
        for job, items in wanted.items()
    }
