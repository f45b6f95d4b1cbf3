"""Builds what a client that watches a job is told."""

import zlib

import msgspec
from msgspec.structs import replace

from harvester.errors import RequestError
from harvester.jobs.arrays import Labels
from harvester.model import AttemptKey, Calls, OutputSegment
from harvester.protocol.messages import Progress, Watch
from harvester_coordinator.api.context import Api
from harvester_coordinator.core.state.item_ledger import ItemLedger
from harvester_coordinator.core.state.records import Job, Task


def progress_of(api: Api, job: Job, watch: Watch) -> Progress:
    view = api.views.job_view(job, in_full=watch.in_full)
    tasks = api.views.tasks_of(job.id)
    awaits_machine = not (view.state.is_final or any(task.live for task in tasks.values()))
    progress = Progress(view, [], [], job.spec.inputs, None, awaits_machine, retry_key=job.retry_key)
    if ledger := api.views.ledgers.get(job.id):
        progress = _with_items(api, progress, job, ledger)
        if watch.label is not None:
            progress = _with_item(api, progress, job, watch.label)
    elif watch.label is None and (task := tasks.get(watch.task)):
        progress = replace(_with_task(api, progress, task), is_held_back=task.hold is not None)
        if job.spec.copies:
            progress = _with_copies(api, progress, job, task)
    else:
        role = "copy" if job.spec.copies else "rank"
        raise RequestError(
            f"job {job.id} has no {role} {watch.task}" if watch.task else f"job {job.id} is no array"
        )
    return replace(progress, revision=zlib.crc32(msgspec.msgpack.encode(progress)))


def _with_items(api: Api, progress: Progress, job: Job, ledger: ItemLedger) -> Progress:
    if progress.awaits_machine and api.views.leading_task(job).index < 0:  # It has no task just now.
        progress = replace(progress, awaits_machine=bool(ledger.hold or job.is_waiting))
    of_commands = "array" if job.spec.sweep else "replicated"
    return replace(
        progress,
        history=ledger.history,
        is_held_back=ledger.hold is not None,
        kind="calls" if isinstance(job.spec.kind, Calls) else of_commands,
        merged_output=ledger.merged_output,
    )


def _with_item(api: Api, progress: Progress, job: Job, label: int) -> Progress:
    item = Labels(job.spec.sweep).item_with(label)
    if item is None:
        raise RequestError(
            f"job {job.id} has no task {label}" if job.spec.sweep else f"job {job.id} is no array"
        )
    if result := api.storage.items.result(job.id, item):
        return replace(progress, item_result=result, task=result.task, output=list(result.segments))
    tasks = api.views.tasks_of_item(job.id, item)
    return _with_task(api, progress, tasks[0]) if tasks and job.spec.replicas == 1 else progress


def _with_copies(api: Api, progress: Progress, job: Job, watched: Task) -> Progress:
    """A service has no one result, so all that its attempts have printed counts, as do its newest files."""
    output = [
        [_all_output(api, task, attempt.number) for attempt in task.attempts if attempt.started]
        for task in api.views.tasks_of(job.id).values()
    ]
    snapshots = filter(None, (watched.result, watched.checkpoint))
    newest = max(snapshots, key=lambda each: each.attempt, default=None)
    files = newest.snapshot.manifest if newest else None
    return replace(
        progress,
        output=output[watched.index],
        output_of_copies=output,
        files=files,
        has_result=bool(newest) and newest is watched.result,
    )


def _all_output(api: Api, task: Task, attempt: int) -> OutputSegment:
    key = AttemptKey(api.views.site.id, task.job, task.index, attempt)
    return OutputSegment(attempt, api.storage.output.lengths(key))


def output_of(api: Api, task: Task) -> list[OutputSegment]:
    started = [attempt for attempt in task.attempts if attempt.started]
    if task.result or not started:
        return task.output_up_to(task.result)
    # Until another attempt starts, all that the last one printed is worth seeing.
    last = started[-1]
    return [*task.output_up_to(last.base), _all_output(api, task, last.number)]


def _with_task(api: Api, progress: Progress, task: Task) -> Progress:
    newest = task.result or task.checkpoint
    files = newest.snapshot.manifest if newest else None
    return replace(
        progress,
        output=output_of(api, task),
        history=task.history,
        files=files,
        task=task.index,
        has_result=task.result is not None,
    )
