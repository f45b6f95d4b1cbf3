"""Answers the requests that upload and download chunks.

A prepared attempt may make only two requests, `GetChunks` and `ListArrivals`, both of which only read.
"""

from collections.abc import Callable

from msgspec.structs import replace

from harvester.errors import ErrorCode, RequestError
from harvester.model import AttemptKey
from harvester.protocol import messages
from harvester.protocol.compression import compress, decompress
from harvester_coordinator.api import access
from harvester_coordinator.api.access import AGENTS, ANYONE
from harvester_coordinator.api.context import Api, Routes
from harvester_coordinator.api.replies import Answer, Deferred
from harvester_coordinator.membership.member_record import Member
from harvester_coordinator.storage.chunks import Scope

routes = Routes()


@routes.add(messages.FindMissing, ANYONE)
def find_missing(api: Api, member: Member, request: messages.FindMissing) -> Answer:
    scope = access.scope_of(api, member, request.attempt)
    return Deferred(lambda: api.storage.chunks.missing(scope, request.digests), messages.Missing)


@routes.add(messages.PutChunks, ANYONE)
def put_chunks(api: Api, member: Member, request: messages.PutChunks) -> Answer:
    scope = access.scope_of(api, member, request.attempt)
    return Deferred(
        lambda: api.storage.chunks.put(
            scope, decompress(request.chunks, request.sizes), request.upload_bytes
        ),
        lambda _: messages.Done(),
    )


@routes.add(messages.GetChunks, ANYONE)
def get_chunks(api: Api, member: Member, request: messages.GetChunks) -> Answer:
    if request.attempt and request.are_arrivals:
        sender = _sender_to(api, member, request.attempt)
        return _deferred_chunks(lambda: api.storage.chunks.get_arrivals(sender, request.digests))
    prepared = api.views.prepared_task(request.attempt, member.key) if request.attempt else None
    scope = access.scope_of(api, member, request.attempt, prepared)
    if request.attempt is None and request.job is not None:
        scope = Scope(access.find_job(api, member, request.job).user)
    return _deferred_chunks(lambda: api.storage.chunks.get(scope, request.digests))


@routes.add(messages.AnnounceImage, AGENTS)
def announce_image(api: Api, member: Member, request: messages.AnnounceImage) -> Answer:
    task = access.live_task(api, member, request.attempt)
    scope = access.scope_of(api, member, request.attempt, task)
    move = task.live.move if task.live else None
    has_destination = bool(move and move.successor and move.is_by_disk)
    # The image's size is not known yet. One that may not fit waits until it can be refused as a whole.
    size_max = 2 * task.bulk_bytes

    def announce() -> bool:
        api.storage.chunks.announce(scope, request.chunks)
        return has_destination and api.storage.chunks.has_room(scope, size_max)

    return Deferred(announce, messages.Announced)


@routes.add(messages.ListArrivals, AGENTS)
def list_arrivals(api: Api, member: Member, request: messages.ListArrivals) -> Answer:
    sender = _sender_to(api, member, request.attempt)
    return Deferred(
        lambda: api.storage.chunks.arrivals(sender, request.seen), lambda listed: messages.Arrivals(*listed)
    )


def _sender_to(api: Api, member: Member, prepared: AttemptKey) -> Scope:
    """Returns the scope of the attempt that a prepared one is to take over from."""
    task = api.views.prepared_task(prepared, member.key)
    if not (task and task.live):
        raise RequestError(f"attempt {prepared} is not prepared on this machine", ErrorCode.DENIED)
    return Scope(api.views.jobs[task.job].user, replace(prepared, attempt=task.live.number))


def _deferred_chunks(read: Callable[[], list[bytes]]) -> Answer:
    return Deferred(lambda: compress(read()), lambda compressed: messages.Chunks(*compressed))
