"""The routes that describe jobs."""

from typing import Annotated

from litestar import get
from litestar.di import NamedDependency, Provide
from litestar.params import QueryParameter, SkipValidation
from msgspec import Struct
from msgspec.structs import replace

from harvester.client.job_list import list_jobs as read_jobs
from harvester.client.task_table import TaskTable
from harvester.formatting.text import NAME_LENGTH_MAX
from harvester.formatting.units import parse_duration
from harvester.model import LONG_TEXT_MAX, State
from harvester.model.views import JobSample, JobView, TaskView, WhyView
from harvester.protocol import messages
from harvester.web.api import CALLS_THE_POOL, NUMBER_MAX, JobId, MembersPool

_TASKS_MAX = 100_000
_Limit = Annotated[
    int, QueryParameter(description="Only the newest so many, or 0 for all.", ge=0, le=NUMBER_MAX)
]


def _filters(
    states: Annotated[
        list[State] | None, QueryParameter(name="state", description="Repeat it for more.")
    ] = None,
    user: Annotated[str, QueryParameter(max_length=NAME_LENGTH_MAX)] = "",
    since: Annotated[
        str, QueryParameter(description="Submitted within this time, such as 2h, or so many seconds.")
    ] = "",
    search: Annotated[
        str, QueryParameter(description="Words of the id, name or command.", max_length=LONG_TEXT_MAX)
    ] = "",
) -> messages.ListJobs:
    within_s = parse_duration(f"{since}s" if since.isdigit() else since) if since else None
    return messages.ListJobs(states=tuple(states or ()), user=user or None, within_s=within_s, search=search)


_Filters = NamedDependency[SkipValidation[messages.ListJobs]]
_TAKES_FILTERS = {"filters": Provide(_filters, sync_to_thread=False)}


@get("/jobs", dependencies=_TAKES_FILTERS, **CALLS_THE_POOL)
def list_jobs(pool: MembersPool, filters: _Filters, limit: _Limit = 0) -> list[JobView]:
    """Lists the jobs that match, oldest first, as `harvester jobs --json` does."""
    with pool.channel() as channel:
        return read_jobs(channel, filters, limit or None).jobs[::-1]


class JobPage(Struct, frozen=True):
    jobs: list[JobView]
    counts: dict[State, int]
    more_before: int | None


@get("/search", dependencies=_TAKES_FILTERS, **CALLS_THE_POOL)
def search_jobs(
    pool: MembersPool,
    filters: _Filters,
    limit: Annotated[int, QueryParameter(ge=0, le=messages.JOBS_PER_PAGE_MAX)] = 50,
    before: Annotated[
        int | None, QueryParameter(description="The previous page's `more_before`.", ge=0, le=NUMBER_MAX)
    ] = None,
) -> JobPage:
    """Returns a page of the jobs that match, newest first, and counts those of all pages by state."""
    page = pool.ask(replace(filters, limit=limit, before=before), messages.Jobs)
    return JobPage(page.jobs, page.counts, page.more_before)


@get("/jobs/{job:str}", **CALLS_THE_POOL)
def show_job(pool: MembersPool, job: JobId) -> JobView:
    """Describes a job, as `harvester show --json` does."""
    return pool.ask(messages.Watch(job, in_full=True), messages.Progress).job


class JobProgress(Struct, frozen=True):
    job: JobView
    kind: str
    is_held_back: bool


@get("/jobs/{job:str}/progress", **CALLS_THE_POOL)
def job_progress(pool: MembersPool, job: JobId) -> JobProgress:
    """Describes a job without its events or most of an array's attempts, so it is cheap to ask often."""
    progress = pool.ask(messages.Watch(job), messages.Progress)
    return JobProgress(progress.job, progress.kind, progress.is_held_back)


@get("/jobs/{job:str}/why", **CALLS_THE_POOL)
def explain_job(pool: MembersPool, job: JobId) -> WhyView:
    """Says why a job is in its state, as `harvester why --json` does."""
    return pool.ask(messages.AskWhy(job), messages.Why).why


class JobSeries(Struct, frozen=True):
    step_s: float
    samples: list[JobSample]


@get("/jobs/{job:str}/use", **CALLS_THE_POOL)
def job_use(pool: MembersPool, job: JobId) -> JobSeries:
    """Returns a job's cpu and memory over time."""
    use = pool.ask(messages.AskJobUse(job), messages.JobUse)
    return JobSeries(use.step_s, use.samples)


@get("/jobs/{job:str}/tasks", **CALLS_THE_POOL)
def list_tasks(
    pool: MembersPool,
    job: JobId,
    first: Annotated[int, QueryParameter(description="How many to pass over.", ge=0, le=NUMBER_MAX)] = 0,
    limit: Annotated[int, QueryParameter(ge=1, le=_TASKS_MAX)] = _TASKS_MAX,
) -> list[TaskView]:
    """Lists up to 100,000 of an array's tasks, as `harvester tasks --json` does."""
    with pool.channel() as channel:
        return [task for page in TaskTable(channel, job).pages(first, limit) for task in page]


HANDLERS = (list_jobs, search_jobs, show_job, job_progress, explain_job, job_use, list_tasks)
