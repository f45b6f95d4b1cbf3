"""The routes that steer a job or a machine. Each answers with the thing as it then stands."""

import os
from collections.abc import Callable
from http import HTTPStatus
from typing import Annotated, Any

from litestar import post
from litestar.params import PathParameter, QueryParameter
from msgspec import Struct

from harvester.client import draining, machine_selection, steering
from harvester.client.watch import current
from harvester.formatting.text import NAME_LENGTH_MAX
from harvester.model.views import JobView
from harvester.protocol import messages
from harvester.web.api import CALLS_THE_POOL, JobId, MembersPool
from harvester.web.pool import Pool

_ACTION: dict[str, Any] = {**CALLS_THE_POOL, "status_code": HTTPStatus.OK}
_MachineName = Annotated[str, PathParameter(min_length=1, max_length=NAME_LENGTH_MAX)]


@post("/jobs/{job:str}/cancel", **_ACTION)
def cancel_job(pool: MembersPool, job: JobId) -> JobView:
    """Ends a job. One that is running has a few seconds in which to stop."""
    return _act(pool, job, messages.Cancel)


@post("/jobs/{job:str}/hold", **_ACTION)
def hold_job(
    pool: MembersPool,
    job: JobId,
    force: Annotated[bool, QueryParameter(description="Stop it even if it cannot be saved.")] = False,
) -> JobView:
    """Keeps a job from running until it is released. One that is running is saved first."""
    return _act(pool, job, lambda job_id: messages.Hold(job_id, force))


@post("/jobs/{job:str}/release", **_ACTION)
def release_job(
    pool: MembersPool,
    job: JobId,
    restart: Annotated[bool, QueryParameter(description="Give up its checkpoint.")] = False,
) -> JobView:
    """Lets a held job go on."""
    return _act(pool, job, lambda job_id: messages.Release(job_id, restart))


@post("/jobs/{job:str}/retry", **_ACTION)
def retry_job(pool: MembersPool, job: JobId) -> JobView:
    """Runs again what has failed or was cancelled."""
    return _act(pool, job, lambda job_id: messages.Retry(job_id, os.urandom(16).hex()))


@post("/jobs/{job:str}/migrate", **_ACTION)
def migrate_job(
    pool: MembersPool,
    job: JobId,
    to: Annotated[
        str, QueryParameter(description="The destination. Default: the best.", max_length=NAME_LENGTH_MAX)
    ] = "",
) -> JobView:
    """Starts to move a running job to another machine."""
    return _act(pool, job, lambda job_id: messages.Migrate(job_id, to or None))


def _act(pool: Pool, job: str, request_for: Callable[[str], messages.Request]) -> JobView:
    with pool.channel() as channel:
        job_id = current(channel, job).job.id  # `last` may mean another job by the time that this answers.
        steering.ask_when_ready(channel, request_for(job_id), messages.Reply)
        return current(channel, job_id).job


class Drained(Struct, frozen=True):
    note: str


@post("/machines/{machine:str}/drain", **_ACTION)
def drain_machine(
    pool: MembersPool,
    machine: _MachineName,
    undo: Annotated[bool, QueryParameter(description="End the drain.")] = False,
) -> Drained:
    """Moves a machine's guests away, and sends it no more. Only the admin or its own site may."""
    machines = machine_selection.find(pool.folder, [machine])
    return Drained("; ".join(draining.drain(pool.folder, machines, undo=undo)))


HANDLERS = (cancel_job, hold_job, release_job, retry_job, migrate_job, drain_machine)
