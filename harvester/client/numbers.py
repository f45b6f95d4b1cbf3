"""Gives jobs the numbers by which other systems' tools know them, and finds jobs by those."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from msgspec import Struct

from harvester.errors import HarvesterError
from harvester.host import locks
from harvester.host.versioned_file import VersionedFile
from harvester.membership.member import MemberFolder
from harvester.model.views import JobView
from harvester.protocol.messages import (
    JOBS_PER_PAGE_MAX,
    FindJobs,
    FoundJobs,
    NumbersReserved,
    ReserveNumbers,
)
from harvester.protocol.messages.submission import NUMBERS_A_BLOCK_MAX
from harvester.protocol.rpc import RpcClient


class _Used(Struct):
    last: int = 0


def reserve(channel: RpcClient, count: int = 1) -> int:
    """Reserves a block of `count` consecutive numbers for one job, and returns the first.

    The job that is submitted with that as its `number` gets the whole block, and any number in it then finds
    that job.
    """
    return channel.call(ReserveNumbers(count), NumbersReserved).first


@contextmanager
def continued(channel: RpcClient, member: MemberFolder) -> Iterator[None]:
    """Has a private pool go on from the numbers of the last, so that no job replaces another's log."""
    file = VersionedFile(member.make() / "private-numbers.json", _Used)

    def note_used(number: int) -> None:
        file.write(_Used(max(number, (file.read() or _Used()).last)), durable=False)

    with locks.once_free(member.path / "private-numbers.lock"):
        last = (file.read() or _Used()).last
        note_used(last + 1)  # Another command may start before this one ends.
    for start in range(0, last, NUMBERS_A_BLOCK_MAX):
        reserve(channel, min(last - start, NUMBERS_A_BLOCK_MAX))
    try:
        yield
    finally:
        with suppress(HarvesterError, OSError), locks.once_free(member.path / "private-numbers.lock"):
            note_used(reserve(channel) - 1)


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
