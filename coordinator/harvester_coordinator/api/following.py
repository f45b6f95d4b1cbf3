"""Answers the process that follows all of a user's batch jobs."""

from collections.abc import Iterator

from harvester.errors import RequestError
from harvester.model import Calls, EndReason, ItemResult
from harvester.model.views import JobView
from harvester.protocol import messages
from harvester.protocol.messages import Reply, TaskNews
from harvester_coordinator.api import access
from harvester_coordinator.api.access import USERS
from harvester_coordinator.api.context import Api, Routes
from harvester_coordinator.api.replies import ANY_CHANGE, Answer, LongPoll
from harvester_coordinator.api.watching import output_of
from harvester_coordinator.core.state.records import Job, Task
from harvester_coordinator.membership.member_record import Member

_WATCH_S = 1.0

routes = Routes()


@routes.add(messages.WatchOwnJobs, USERS)
def watch_own_jobs(api: Api, member: Member, request: messages.WatchOwnJobs) -> Answer:
    looked_at = request.seen

    def look(is_late: bool) -> Reply | None:
        nonlocal looked_at
        changed = api.changed_jobs.since(looked_at)
        looked_at = api.changed_jobs.revision
        if changed is None:
            return messages.ChangedJobs(looked_at, None)
        jobs = filter(None, map(api.views.jobs.get, changed))
        numbers = [job.spec.number for job in jobs if job.user == member.key and job.spec.number]
        return messages.ChangedJobs(looked_at, numbers) if numbers or is_late else None

    return LongPoll(ANY_CHANGE, look, _WATCH_S) if request.waits else look(True)


@routes.add(messages.AskNews, USERS)
def news(api: Api, member: Member, request: messages.AskNews) -> Answer:
    job = access.find_job(api, member, request.job)
    if job.spec.copies or job.spec.replicas > 1 or isinstance(job.spec.kind, Calls):
        raise RequestError(f"job {job.id} is neither a plain job nor an array")
    view = api.views.job_view(job)
    tasks = api.views.tasks_of(job.id).values()
    if job.id in api.views.ledgers:
        told = list(_ended_items(api, job, request.wanted))
        alone = ((task.item, task) for task in tasks if task.item is not None and not task.outcome)
        told += (_news_of(api, task, item) for item, task in alone if _has_started(task))
    elif view.state.is_final:
        told = [_news_of(api, task, 0, view) for task in tasks if request.wanted]
    else:
        told = [_news_of(api, task, 0) for task in tasks if _has_started(task)]
    return messages.News(view, job.spec.inputs, job.ordered_parent_outputs, job.retry_key, told)


def _ended_items(api: Api, job: Job, wanted: list[tuple[int, int]]) -> Iterator[TaskNews]:
    room = messages.ENDED_PER_NEWS_MAX
    for start, stop in wanted:
        for result in api.storage.items.results(job.id, start, stop=stop, limit=room):
            output = list(result.segments)
            attempt = output[-1].attempt if output else 0
            yield TaskNews(result.item, result.task, result.state, output, result.machine, attempt, result)
            room -= 1
        if not room:
            return


def _has_started(task: Task) -> bool:
    return any(attempt.started for attempt in task.attempts)


def _news_of(api: Api, task: Task, item: int, ended: JobView | None = None) -> TaskNews:
    """Describes a task that has a record. If its whole job has ended, `ended` is the view of that."""
    last = next((attempt for attempt in reversed(task.attempts) if attempt.started), None)
    machine = last.machine_name if last else ""
    result = None
    if ended:
        newest = task.result or task.checkpoint
        result = ItemResult(
            item,
            by=(last and last.ended_by) or EndReason.CANCEL,
            exit_code=ended.exit_code,
            detail=ended.reason,
            ran_s=ended.run_s or 0.0,
            files=newest.snapshot.manifest if newest else None,
            cpu_s=ended.cpu_s,
            peak_memory_bytes=ended.peak_memory_bytes,
            started_at=ended.started_at,
            ended_at=ended.ended_at,
        )
    state = ended.state if ended else task.state
    return TaskNews(
        item, task.index, state, output_of(api, task), machine, last.number if last else 0, result
    )
