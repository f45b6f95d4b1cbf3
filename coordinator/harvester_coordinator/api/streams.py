"""Relays streams between jobs' users and the agents that run those jobs.

Nothing that a stream carries is stored, and the core never hears of it. The right to a stream is checked
again at every segment and every tick, so it ends when its attempt does, or when either member is revoked.
"""

import math
import secrets
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from harvester.errors import ErrorCode, RequestError
from harvester.jobs.arrays import Labels
from harvester.model import AttemptKey, State
from harvester.model.streams import Exec, Port
from harvester.protocol import messages
from harvester.protocol.messages import Failure, Reply
from harvester.protocol.stream import SILENCE_S
from harvester.protocol.transport import Peer
from harvester_coordinator.api import access
from harvester_coordinator.api.context import Api
from harvester_coordinator.core.state.records import Job, Task
from harvester_coordinator.membership.member_record import Member

STREAMS_PER_USER_MAX = 128
"""With the ends' windows, this bounds the memory that one user's streams can take."""
_OFFER_AGAIN_S = 0.5
_AUDIT_FORWARD_AGAIN_S = 600.0
"""Every connection through `harvester forward` is a stream, so they share an entry of the audit record."""


@dataclass
class _Stream:
    offer: messages.StreamOffer
    pending: messages.StreamPending
    machine: str
    user: Peer
    member: Member
    """This member has opened the stream."""
    heard_at: float
    offered_at: float = math.inf
    agent: Peer | None = None

    def other_end(self, peer: Peer) -> Peer | None:
        return self.agent if peer == self.user else self.user


class StreamRelay:
    """Pairs a user's connection with an agent's for each stream, and passes segments between the two."""

    def __init__(
        self, api: Api, send: Callable[[Peer, Reply], bool], control_connection: Callable[[str], Peer | None]
    ) -> None:
        """`send` returns False if the peer has gone. `control_connection` finds that of a machine."""
        self._api = api
        self._send = send
        self._control_connection = control_connection
        self._by_id: dict[str, _Stream] = {}
        self._by_peer: dict[Peer, _Stream] = {}
        self._counts = Counter[str]()
        self._unoffered: list[_Stream] = []
        self._forwards_audited_at: dict[tuple[str, AttemptKey, int], float] = {}

    def answer(self, peer: Peer, request: messages.StreamRequest) -> Reply | None:
        member = self._api.registry.member(peer.key)
        match request:
            case messages.OpenStream():
                return self._open(peer, member, request)
            case messages.JoinStream(stream_id):
                return self._join(peer, member, stream_id)
            case messages.SendSegment(segment):
                return self._relay(peer, segment)
            case messages.CloseStream(failure):
                if stream := self._by_peer.get(peer):
                    self._close(stream, failure, by=peer)
                return messages.Done()

    def review(self) -> None:
        """Closes the streams that may not go on, and repeats the offers that have not been taken up."""
        now = self._api.views.now
        for stream in list(self._by_id.values()):
            if objection := self._objection_to(stream):
                self._close(stream, Failure(ErrorCode.TOO_EARLY, objection))
            elif stream.agent is None and now - stream.offered_at >= _OFFER_AGAIN_S:
                self._offer(stream)
        self._forwards_audited_at = {
            forward: at
            for forward, at in self._forwards_audited_at.items()
            if now - at < _AUDIT_FORWARD_AGAIN_S
        }

    def offer_new(self) -> None:
        """Call this after each commit, so that no command runs before the audit record has it."""
        for stream in self._unoffered:
            self._offer(stream)
        self._unoffered.clear()

    def _objection_to(self, stream: _Stream) -> str:
        views = self._api.views
        if not all(self._is_a_member(peer) for peer in (stream.user, stream.agent) if peer):
            return "one end of the stream was revoked by the pool's admin"
        if suspension := self._api.registry.people.of(stream.member).suspension:
            return f"{stream.member.name} was {suspension}"
        if not views.live_task(stream.offer.attempt, stream.machine):
            return f"the job has left {stream.pending.machine}"
        if views.now - stream.heard_at > SILENCE_S:
            return "the stream has fallen silent"
        return ""

    def _offer(self, stream: _Stream) -> None:
        stream.offered_at = self._api.views.now
        if control := self._control_connection(stream.machine):
            self._send(control, stream.offer)

    def _open(self, peer: Peer, member: Member, request: messages.OpenStream) -> Reply:
        access.require_role(member, access.USERS)
        self._api.registry.people.check_not_suspended(member)
        if peer in self._by_peer:
            raise RequestError("this connection already carries a stream")
        access.require_audit_allowance(self._api, member)
        views = self._api.views
        job = access.find_job(self._api, member, request.job)
        task = self._task_of(job, request)
        if not (task and (attempt := task.live) and attempt.started):
            state = task.state if task else views.leading_task(job).state
            cause = ErrorCode.ENDED if state.is_final else ErrorCode.TOO_EARLY
            raise RequestError(f"job {job.id} is on no machine: it is {state}", cause)
        if isinstance(request.target, Port) and attempt.state is not State.RUNNING:
            # A waiting connection is tried again and again, which must not trouble an owner's machine.
            raise RequestError(f"job {job.id} is {attempt.state} just now", ErrorCode.TOO_EARLY)
        if self._counts[member.key] >= STREAMS_PER_USER_MAX:
            raise RequestError(
                f"you have {STREAMS_PER_USER_MAX} connections to jobs, which is the most; close some",
                ErrorCode.BUSY,
            )
        key = AttemptKey(views.site.id, job.id, task.index, attempt.number)
        offer = messages.StreamOffer(secrets.token_hex(16), key, request.target)
        stream = _Stream(
            offer, messages.StreamPending(key, attempt.machine_name), attempt.machine, peer, member, views.now
        )
        self._by_id[offer.stream] = stream
        self._by_peer[peer] = stream
        self._counts[member.key] += 1
        self._unoffered.append(stream)
        self._audit(member, job, stream)
        return stream.pending

    def _audit(self, member: Member, job: Job, stream: _Stream) -> None:
        machine = stream.pending.machine
        match stream.offer.target:
            case Exec(command):
                words = [word.decode(errors="backslashreplace") for word in command]
                self._api.audit(member, "exec", job.id, words or "a shell", job=job, machine=machine)
            case Port(port) if (member.key, stream.offer.attempt, port) not in self._forwards_audited_at:
                self._forwards_audited_at[member.key, stream.offer.attempt, port] = self._api.views.now
                self._api.audit(member, "forward", job.id, f"port {port}", job=job, machine=machine)

    def _task_of(self, job: Job, request: messages.OpenStream) -> Task | None:
        views = self._api.views
        if request.label is not None:
            return self._task_with_label(job, request.label)
        if job.spec.sweep:
            raise RequestError(f"job {job.id} is an array; choose one of its tasks with --task")
        if job.id in views.ledgers:
            return next((task for task in views.tasks_of(job.id).values() if task.live), None)
        if request.task not in views.tasks_of(job.id):
            raise RequestError(f"job {job.id} has no {'copy' if job.spec.copies else 'rank'} {request.task}")
        return views.tasks_of(job.id)[request.task]

    def _task_with_label(self, job: Job, label: int) -> Task:
        if not job.spec.sweep:
            raise RequestError(f"job {job.id} is no array; leave out --task")
        if (item := Labels(job.spec.sweep).item_with(label)) is None:
            raise RequestError(f"job {job.id} has no task {label}")
        if task := next((each for each in self._api.views.tasks_of_item(job.id, item) if each.live), None):
            return task
        if self._api.storage.items.result(job.id, item) or self._api.views.leading_task(job).state.is_final:
            raise RequestError(f"task {label} of job {job.id} has ended", ErrorCode.ENDED)
        raise RequestError(f"task {label} of job {job.id} is on no machine just now", ErrorCode.TOO_EARLY)

    def _join(self, peer: Peer, member: Member, stream_id: str) -> Reply:
        stream = self._by_id.get(stream_id)
        if not stream or stream.machine != member.key or stream.agent or peer in self._by_peer:
            raise RequestError("no such stream is waiting for this machine", ErrorCode.DENIED)
        stream.agent = peer
        self._by_peer[peer] = stream
        return messages.Done()

    def _relay(self, peer: Peer, segment: messages.Segment) -> Reply | None:
        stream = self._by_peer.get(peer)
        if not (stream and (other := stream.other_end(peer))):
            return messages.StreamClosed(Failure(ErrorCode.TOO_EARLY, "the stream is not open"))
        stream.heard_at = self._api.views.now
        if objection := self._objection_to(stream):
            self._close(stream, Failure(ErrorCode.TOO_EARLY, objection))
        elif not self._send(other, messages.RelayedSegment(segment)):
            self._close(stream, Failure(ErrorCode.TOO_EARLY, "the other end of the stream has gone"))
        return None

    def _is_a_member(self, peer: Peer) -> bool:
        try:
            self._api.registry.member(peer.key)
        except RequestError:
            return False
        return True

    def _close(self, stream: _Stream, failure: Failure | None, by: Peer | None = None) -> None:
        del self._by_id[stream.offer.stream]
        self._unoffered = [each for each in self._unoffered if each is not stream]
        self._counts -= Counter([stream.member.key])
        for peer in filter(None, (stream.user, stream.agent)):
            del self._by_peer[peer]
            if peer != by:
                self._send(peer, messages.StreamClosed(failure))
