"""Answers batch workers, executors, and users who ask about an array's items."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from harvester.errors import RequestError
from harvester.jobs.arrays import Labels
from harvester.model import Array, Calls
from harvester.protocol import messages
from harvester.protocol.messages import Done, Reply
from harvester_checkpoint.store.blobs import Blob
from harvester_coordinator.api import access
from harvester_coordinator.api.access import AGENTS, USERS
from harvester_coordinator.api.context import Api, Routes
from harvester_coordinator.api.replies import Answer, Deferred, LongPoll
from harvester_coordinator.core import events
from harvester_coordinator.core.state.records import BatchWorker, Job
from harvester_coordinator.membership.member_record import Member
from harvester_coordinator.storage.chunks import Scope
from harvester_coordinator.storage.merge_outputs import merge_outputs

_LONG_POLL_S = 1.0

routes = Routes()


@routes.add(messages.GetBatch, AGENTS)
def get_batch(api: Api, member: Member, request: messages.GetBatch) -> Answer:
    key = request.attempt
    if not isinstance(access.live_task(api, member, key).role, BatchWorker):
        raise RequestError(f"attempt {key} is not a batch worker")

    def accept() -> Answer:
        access.live_task(api, member, key)
        api.apply(events.BatchReturned(request))
        is_live = api.views.live_task(key) is not None
        if request.wants and is_live:
            return LongPoll(key.job, partial(_look_for_batch, api, request), _LONG_POLL_S)
        return messages.Batch([], is_dismissed=not is_live)

    if manifests := [each.files for each in request.results if each.files]:
        return _once_committed(api, access.scope_of(api, member, key), manifests, accept)
    return accept()


@routes.add(messages.SubmitCalls, USERS)
def submit_calls(api: Api, member: Member, request: messages.SubmitCalls) -> Answer:
    job = _own_job(api, member, request.job)

    def accept() -> Answer:
        ledger = api.views.ledgers.get(access.find_job(api, member, job.id).id)
        is_new = ledger is not None and ledger.is_open and request.first == ledger.size
        calls = request.calls if is_new else []
        api.apply(events.CallsSubmitted(job.id, request.total, len(calls), request.is_last))
        api.storage.items.add_calls(job.id, request.first, calls)
        api.notice(job.id)
        return Done()

    if manifests := list(dict.fromkeys(blob for call in request.calls for blob in call.manifests)):
        return _once_committed(api, Scope(job.user), manifests, accept)
    return accept()


@routes.add(messages.GetResults, USERS)
def get_results(api: Api, member: Member, request: messages.GetResults) -> Answer:
    job_id = _own_job(api, member, request.job).id
    api.apply(events.CallsSubmitted(job_id, request.total))
    api.storage.items.forget(job_id, request.taken)
    ended_at_last_look: int | None = None

    def look(is_late: bool) -> Reply | None:
        nonlocal ended_at_last_look
        job = _own_job(api, member, job_id)
        wanted = api.views.calls_wanted(job_id)
        ended = sum(api.views.ledgers[job_id].ended.values())
        results = api.storage.items.results(job_id, 0) if ended != ended_at_last_look else []
        ended_at_last_look = ended
        if not (results or is_late or wanted > request.wanted or job.finished_at is not None):
            return None
        view = api.views.job_view(job)
        return messages.CallResults(
            results, wanted, view.state, view.reason, job.spec.inputs, api.views.was_abandoned(job)
        )

    return LongPoll(job_id, look, _LONG_POLL_S)


@routes.add(messages.ListItemResults, USERS)
def list_item_results(api: Api, member: Member, request: messages.ListItemResults) -> Answer:
    job = access.find_job(api, member, request.job)
    results = api.storage.items.results(job.id, request.first, only_undone=request.only == "failed")
    if request.only == "unbroken":
        results = [result for item, result in enumerate(results, request.first) if result.item == item]
    labels = Labels(job.spec.sweep)
    return messages.ItemResults(results, [labels.of(each.item) for each in results])


@routes.add(messages.ListTasks, USERS)
def list_tasks(api: Api, member: Member, request: messages.ListTasks) -> Answer:
    job = access.find_job(api, member, request.job)
    if not isinstance(job.spec.kind, Array):
        raise RequestError(f"job {job.id} is no array; `harvester show {job.id}` describes it")
    size = api.views.ledgers[job.id].size
    stop = min(size, request.first + request.limit)
    results = api.storage.items.results(job.id, request.first, limit=request.limit)
    if results:  # The page may have ended early, so nothing is known of the items after its last.
        stop = min(stop, results[-1].item + 1)
    tasks = api.views.task_views(job, range(request.first, stop), results)
    columns = job.spec.sweep.columns if job.spec.sweep else ()
    return messages.Tasks(job.id, size, columns, job.spec.inputs, tasks)


@routes.add(messages.MergeOutputs, USERS)
def merge(api: Api, member: Member, request: messages.MergeOutputs) -> Answer:
    job = access.find_job(api, member, request.job)
    return Deferred(lambda: merge_outputs(api.storage, job)[0], messages.Merged)


def _own_job(api: Api, member: Member, name: str) -> Job:
    job = access.find_job(api, member, name)
    if job.user != member.key:
        raise RequestError(f"job {job.id} is another's")
    return job


def _look_for_batch(api: Api, request: messages.GetBatch, is_late: bool) -> Reply | None:
    key = request.attempt
    if api.views.is_worth_asking_again(request, is_late):
        was_idle = api.views.is_idle(key)
        api.apply(events.BatchRequested(key, request.wants))
        if not was_idle:
            api.notice(key.job)  # An executor may now send more calls.
    batch = api.views.batch_for(key, is_late)
    if batch and batch.items and isinstance(api.views.jobs[key.job].spec.kind, Calls):
        calls = api.storage.items.calls(key.job, batch.items)
        return replace(batch, items=batch.items[: len(calls)], calls=calls)
    return batch


def _once_committed(api: Api, scope: Scope, manifests: list[Blob], accept: Callable[[], Answer]) -> Deferred:
    """Calls `accept` once all that the manifests name is durable."""

    def then(_: None) -> Answer:
        try:
            return accept()
        finally:
            for blob in manifests:
                api.storage.chunks.note_recorded(scope.user, blob)

    return Deferred(lambda: api.storage.chunks.commit(scope, *manifests), then)
