"""Reads a list of jobs from their home, page by page."""

from msgspec.structs import replace

from harvester.model.views import JobView
from harvester.protocol.messages import JOBS_PER_PAGE_MAX, Jobs, ListJobs
from harvester.protocol.rpc import RpcClient


def list_jobs(channel: RpcClient, request: ListJobs, limit: int | None = None) -> Jobs:
    """Returns the newest `limit` jobs that match the request's filters, or all of them, newest first."""
    views: list[JobView] = []
    while True:
        wanted = JOBS_PER_PAGE_MAX if limit is None else min(JOBS_PER_PAGE_MAX, limit - len(views))
        page = channel.call(replace(request, limit=wanted), Jobs)
        views += page.jobs
        if page.more_before is None or len(views) == limit:
            return replace(page, jobs=views)
        request = replace(request, before=page.more_before)
