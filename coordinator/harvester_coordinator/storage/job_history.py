"""Remembers the jobs that have ended, long after their files and their records have gone."""

import time

import msgspec
from msgspec.structs import replace

from harvester.protocol.messages import ListPastJobs, PastJob, PastJobs
from harvester_coordinator.core.state.records import Job
from harvester_coordinator.storage import job_redaction
from harvester_coordinator.storage.database import Database
from harvester_coordinator.storage.record_pages import EXPIRED_AT_ONCE_MAX, read_page
from harvester_coordinator.storage.tables import PAST_JOBS


class JobHistory:
    """A job that is retried keeps one row, which tells of its last end."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def is_empty(self) -> bool:
        return not self._database.read("SELECT number FROM past_jobs LIMIT 1")

    def add(self, job: Job, summary: PastJob) -> None:
        summary = replace(summary, name=job_redaction.name_of(job), command=job_redaction.command_of(job))
        ended_at = summary.ended_at or job.submitted_at  # An earlier release did not store the end's date.
        body = msgspec.json.encode(summary).decode()
        row = (job.submitted_at, job.number, job.finished_at, ended_at, job.user, job.user_name, body)
        self._database.write(PAST_JOBS.upsert, [row])

    def expire(self, before: float) -> None:
        """Deletes some of the jobs that ended before this time of the home's clock."""
        expired = f"SELECT submitted_at, number FROM past_jobs WHERE clock < ? LIMIT {EXPIRED_AT_ONCE_MAX}"
        self._database.write(
            f"DELETE FROM past_jobs WHERE (submitted_at, number) IN ({expired})", [(before,)]
        )

    def page(self, viewer: str | None, request: ListPastJobs) -> PastJobs:
        """The viewer is a user's key, or None for an admin. Any thread may call this."""
        conditions = {
            "ended_at >= ?": (request.since.resolve(time.time()),),
            "user_key = ?": (viewer,),
            "user_name = ?": (request.user,),
            "(submitted_at, number) < (?, ?)": request.before or (None,),
        }
        select = "SELECT submitted_at, number, body FROM past_jobs"
        order = "submitted_at DESC, number DESC"
        rows, has_more = read_page(self._database, select, conditions, order, request.limit)
        jobs = [msgspec.json.decode(body, type=PastJob) for _, _, body in rows]
        return PastJobs(jobs, (rows[-1][0], rows[-1][1]) if has_more else None)
