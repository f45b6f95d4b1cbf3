"""Answers what an agent sends about its attempts: reports, output and finished uploads."""

from msgspec.structs import replace

from harvester.errors import ErrorCode, RequestError
from harvester.model import Role
from harvester.protocol import messages
from harvester.protocol.messages import Done, Reply
from harvester_coordinator.api import access
from harvester_coordinator.api.access import AGENTS
from harvester_coordinator.api.context import Api, Routes
from harvester_coordinator.api.replies import Answer, Deferred
from harvester_coordinator.core import events
from harvester_coordinator.core.state.records import Checkpoint
from harvester_coordinator.membership.member_record import Member
from harvester_coordinator.storage.result_digest import digest_result

routes = Routes()


def machine_of(api: Api, connection_key: str, report: messages.Report) -> Member:
    """Returns the member that a report is from. A reinstalled machine takes its old place at its first."""
    member = api.registry.member(connection_key)
    access.require_role(member, AGENTS)
    is_new = not report.lender and member.key not in api.views.machines
    if is_new and (former := api.registry.former_self(member, report.machine.name, api.is_gone)):
        api.registry.take_place(member, former)
        api.audit(former, "join", former.name, "reinstalled, in its old place", machine=former.name)
        return former
    return member


def report(api: Api, member: Member, request: messages.Report, host: str) -> None:
    """Passes a report to the core, which sends the orders. An agent may also rename its machine this way."""
    name = request.machine.name
    known = api.views.machines.get(member.key)
    if request.lender and member.role is Role.AGENT and member.name != name:
        raise RequestError(f"this site knows the machine as {member.name}, so far", ErrorCode.BUSY)
    if not request.lender and (known is None or known.info.name != name):
        if api.views.has_machine_called(name):
            raise RequestError(
                f"another machine is called {name}; choose another --name, or have that one revoked "
                "(if this is that machine, reinstalled, start again once it is listed as lost)"
            )
        api.registry.rename(member, name, as_machine=True)
    api.apply(events.Reported(member.key, request, host))
    for attempt in request.attempts:
        if attempt.usage and api.views.live_task(attempt.key, member.key):
            api.storage.use_history.note_report(attempt.key.job)


@routes.add(messages.Append, AGENTS)
def append_output(api: Api, member: Member, request: messages.Append) -> Answer:
    scope = access.scope_of(api, member, request.attempt)
    is_a_service = api.views.jobs[request.attempt.job].spec.copies > 0

    def append() -> int:
        if is_a_service and request.kept_from:
            freed_bytes = api.storage.output.drop_before(request.attempt, request.stream, request.kept_from)
            api.storage.chunks.uncount_output(scope, freed_bytes)
        api.storage.chunks.count_output(scope, len(request.data))
        return api.storage.output.append(request.attempt, request.stream, request.offset, request.data)

    def announce(length: int) -> Reply:
        api.notice(request.attempt.job)
        return messages.Appended(length)

    return Deferred(append, announce)


@routes.add(messages.CommitSnapshot, AGENTS)
def commit_snapshot(api: Api, member: Member, request: messages.CommitSnapshot) -> Answer:
    key = request.attempt
    snapshot = request.snapshot
    storage = api.storage
    task = access.live_task(api, member, key)
    scope = access.scope_of(api, member, key)
    segments = task.output_up_to(Checkpoint(key.attempt, snapshot))
    is_a_replica = api.views.jobs[key.job].spec.replicas > 1

    def make_durable() -> str:
        storage.output.commit(key, snapshot.output_bytes)
        storage.chunks.commit(scope, snapshot.manifest)
        if not is_a_replica:
            return ""
        stdout = [
            (replace(key, attempt=each.attempt), each.output_bytes.get("stdout", 0)) for each in segments
        ]
        return digest_result(
            storage.output, stdout, storage.chunks.read_manifest(scope.user, snapshot.manifest)
        )

    def accept(digest: str) -> Reply:
        api.apply(events.SnapshotCommitted(key, snapshot, digest))
        storage.chunks.note_recorded(scope.user, snapshot.manifest)
        return Done()

    return Deferred(make_durable, accept)
