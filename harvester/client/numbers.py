"""Gives jobs the numbers by which other systems' tools know them, and finds jobs by those."""

from collections.abc import Sequence

from harvester.model.views import JobView
from harvester.protocol.messages import (
    JOBS_PER_PAGE_MAX,
    FindJobs,
    FoundJobs,
    NumbersReserved,
    ReserveNumbers,
)
from harvester.protocol.rpc import RpcClient


def reserve(channel: RpcClient, count: int = 1) -> int:
    """Reserves a block of `count` consecutive numbers for one job, and returns the first.

    The job that is submitted with that as its `number` gets the whole block, and any number in it then finds
    that job.
    """
    return channel.call(ReserveNumbers(count), NumbersReserved).first


def find(channel: RpcClient, names: Sequence[str]) -> dict[str, JobView]:
    """Maps each of these numbers or ids to its job. Those that find no job are left out."""
    found: dict[str, JobView] = {}
    remaining = tuple(names)
    while remaining:
        reply = channel.call(FindJobs(remaining[:JOBS_PER_PAGE_MAX]), FoundJobs)
        views = {view.id: view for view in reply.jobs}
        found |= {name: views[job] for name, job in zip(remaining, reply.ids, strict=False) if job}
        remaining = remaining[len(reply.ids) :]
    return found
