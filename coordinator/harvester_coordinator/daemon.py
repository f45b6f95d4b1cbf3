"""The coordinator's loop: take in requests, decide, make the changes durable, and only then answer."""

import ctypes
import gc
import logging
import random
import socket
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from harvester.config.storage_location import StorageLocation
from harvester.errors import ErrorCode, HarvesterError, RequestError
from harvester.host.inbox import Inbox
from harvester.host.log_file import UNFENCED
from harvester.membership import address_book
from harvester.membership.member import MemberFolder
from harvester.model import Role, Site, home_id
from harvester.protocol import codec
from harvester.protocol.messages import (
    Failure,
    Greeting,
    Hello,
    Reply,
    Report,
    ReportRequest,
    Request,
    StreamRequest,
)
from harvester.protocol.transport import Peer
from harvester_checkpoint.store.blobs import StoreError
from harvester_coordinator import listening, waker
from harvester_coordinator.alerts.alerter import Alerter
from harvester_coordinator.api import agents, disk_errors, router
from harvester_coordinator.api.context import Api
from harvester_coordinator.api.members import review_holds, revocation_of
from harvester_coordinator.api.replies import ANY_CHANGE, Answer, Caller, Deferred, LongPoll, LongPolls
from harvester_coordinator.api.streams import StreamRelay
from harvester_coordinator.bootstrap import open_pool
from harvester_coordinator.config import policy_loader
from harvester_coordinator.config.reload import LiveConfig
from harvester_coordinator.core import actions, events
from harvester_coordinator.core.config import CoreConfig
from harvester_coordinator.core.coordinator import Coordinator
from harvester_coordinator.core.state.item_ledger import ItemLedger
from harvester_coordinator.core.state.records import Job, Machine, Task
from harvester_coordinator.gossip.gossiper import GossipConfig, Gossiper
from harvester_coordinator.gossip.packets import Packet
from harvester_coordinator.membership.duplicate_agents import AgentConnections
from harvester_coordinator.membership.member_record import Member, fact_of
from harvester_coordinator.membership.peering import Peering
from harvester_coordinator.membership.registry import Entry, MemberRegistry
from harvester_coordinator.notices.notifier import Notifier
from harvester_coordinator.notices.senders import Senders
from harvester_coordinator.storage.backup_schedule import BackupSchedule
from harvester_coordinator.storage.chunks import QuotaExceeded
from harvester_coordinator.storage.errors import CommitRefused, StorageError
from harvester_coordinator.storage.gc import GarbageCollector
from harvester_coordinator.storage.merge_outputs import OutputMerger
from harvester_coordinator.storage.storage import Storage

if TYPE_CHECKING:
    from harvester_coordinator.leadership.keeper import LeaseKeeper

_DISK_THREADS = 4
_DISK_REQUESTS_MAX = 48
_SWEEP_S_MAX = 600.0
_TICK_S_MAX = 1.0

_log = logging.getLogger(__name__)


class Term(NamedTuple):
    """What a standby hands to the daemon when it has been granted the lease."""

    keeper: "LeaseKeeper"
    socket: listening.Socket


class Daemon:
    """The coordinator's shell. It owns the sockets and the disk, and carries out what the core decides."""

    def __init__(
        self,
        folder: MemberFolder,
        location: StorageLocation,
        live_config: LiveConfig,
        term: Term | None = None,
    ) -> None:
        settings = live_config.settings
        rng = random.Random()
        policies = policy_loader.assemble(settings, rng)
        membership, database = open_pool(folder, location, settings.name, listening.first_address(settings))
        self._keeper = term.keeper if term else None
        file_changes = self._keeper.fence(database, location.files) if self._keeper else UNFENCED
        rows = database.load()
        known_sites = address_book.read(folder.path)
        self._live_config = live_config
        self._storage = Storage(location.files, database, rows, settings.quota, file_changes)
        self._now = self._storage.site_record.clock
        self._new_members: list[Member] = []
        self._has_garbage = False

        self._registry = MemberRegistry(membership, rows, self._store_member)
        me = self._registry.member(membership.public_key.hex())
        self._registry.rename(me, settings.name or me.name, as_machine=False)
        if membership.agent_beside:
            self._registry.enrol_agent(membership.agent_beside)
        record = self._storage.site_record
        opened = term.socket if term else listening.listen_alone(folder, location, settings, record)
        site = self._listen(folder, opened, me.name)
        if term:
            detail = f"{socket.gethostname()} leads in epoch {term.keeper.epoch}"
            self._storage.audit.record(me.name, "lead", str(opened.bound), detail)

        gossip = GossipConfig(settings.gossip_every, epoch=max(0, round(1000 * time.time())))
        gossiper = Gossiper(site, known_sites, self._now, gossip, rng, self._registry.is_proven)
        records = (row for row in rows if isinstance(row, actions.Record))
        config = CoreConfig(
            settings.lost_after,
            settings.keep_for,
            settings.restart_limit,
            settings.quota,
            live_config.scheduling_config,
            self._keeper.epoch if self._keeper else 0,
        )
        self._core = Coordinator(site, records, self._now, config, policies, gossiper)
        self._peering = Peering(folder.path, membership, gossiper.peers)
        self._set_up_serving()
        self._backups = BackupSchedule(folder, location, settings)
        senders = Senders(partial(self._inbox.put, lambda: None))
        self._alerter = Alerter(
            self._core.views,
            self._storage,
            rows,
            live_config.alert_destinations,
            senders,
            self._backups.has_failed,
        )

        self._storage.fill_history(self._core.views)
        self._storage.audit.record(me.name, "coordinator start", site.name, live_config.summary())
        self._apply(events.Tick(time.time()))
        self._waker = waker.Waker(self._apply)
        self._waker.review(live_config.wake, self._now)
        live_config.probe_resources(self._post)
        for member in self._registry.records():
            self._apply(events.MemberAdded(fact_of(member), is_new=member is me))
            if member.role is Role.COORDINATOR and self._registry.is_out(member):
                self._apply(revocation_of(member))

    def stop(self) -> None:
        self._stopping = True
        self._inbox.put(lambda: None)

    def reload_soon(self) -> None:
        def reload() -> None:
            try:
                _log.info("%s", self._reload(self._core.views.site.name))
            except RequestError as error:
                _log.warning("%s", error)

        self._inbox.put(reload)

    def run(self) -> None:
        settings = self._live_config.settings
        gossiper = self._core.gossiper
        tick_s = min(_TICK_S_MAX, settings.lost_after / 8)
        sweep_s = min(_SWEEP_S_MAX, settings.keep_for / 2)
        ticked_at = swept_at = self._now
        disable_full_collections()
        _reuse_chunk_buffers()
        woke_at = time.monotonic()
        while not self._stopping:
            frames = self._listener.receive(min(tick_s, gossiper.due_at - self._now), self._inbox.fileno())
            self._confirm_lease()
            # The home's clock skips a stall of ours, because machines that we could not hear were not silent.
            previous = woke_at
            woke_at = time.monotonic()
            self._now += min(woke_at - previous, 2 * tick_s)
            self._core.set_time(self._now)
            for peer, frame in frames:
                self._receive(peer, frame)
            for call in self._inbox.take_all():
                call()
            self._notifier.record_what_has_ended()
            while self._new_members:
                self._apply(events.MemberAdded(fact_of(self._new_members.pop()), is_new=True))
            if self._now >= min(ticked_at + tick_s, gossiper.due_at):
                ticked_at = self._now
                self._apply(events.Tick(time.time()))
                self._storage.use_history.measure(self._core.views, time.time())
                self._storage.expire_records(self._now, settings.keep_audit_for)
                review_holds(self._api, time.time())
                self._peering.review(self._now)
                self._long_polls.note_time(self._now)
                self._streams.review()
                self._waker.review(self._live_config.wake, self._now)
            self._alerter.review()
            if not self._commit_and_send():
                continue
            self._streams.offer_new()
            self._notifier.send_what_is_due()
            self._merger.merge_what_is_due()
            is_due = self._has_garbage or self._collector.is_room_wanted or self._now - swept_at >= sweep_s
            if is_due and self._collector.sweep():
                swept_at = self._now
                self._has_garbage = False
                # The record holds the clock, which must outlive a restart even if nothing else has changed.
                self._storage.store(self._storage.site_record)
        self._backups.close()
        self._notifier.close()
        self._alerter.close()
        self._commit_and_send()
        self._workers.shutdown(cancel_futures=True)
        self._listener.close()
        self._peering.close()
        self._live_config.close()
        self._storage.use_history.store_all()
        with suppress(StorageError):  # A full disk costs the charts their last minute.
            self._storage.commit(self._now)
        self._storage.close()
        _log.info("stopped")

    def _listen(self, folder: MemberFolder, opened: listening.Socket, name: str) -> Site:
        record = self._storage.site_record
        record.listen = str(opened.bound)
        if advertise := self._live_config.settings.advertise:
            record.advertise = str(advertise)
        self._storage.store(record)
        self._listener = opened.listener
        self._listener.admits = self._registry.knows
        self._listener.can_wait = self._registry.is_an_agent
        membership = folder.membership()
        if membership.name != name:
            folder.save(replace(membership, name=name))
        addresses = listening.advertised(record)
        if self._keeper:
            addresses = listening.own_first(addresses)
        _log.info("listening on %s; members call %s", record.listen, addresses)
        return Site(membership.public_key, name, str(addresses))

    def _confirm_lease(self) -> None:
        if self._keeper:
            self._keeper.confirm()

    def _set_up_serving(self) -> None:
        views = self._core.views
        storage = self._storage
        self._workers = ThreadPoolExecutor(_DISK_THREADS)
        self._disk_requests = 0
        self._inbox: Inbox[Callable[[], None]] = Inbox()
        self._outbox: list[tuple[Caller, Reply]] = []
        self._long_polls = LongPolls()
        self._collector = GarbageCollector(views, storage, self._workers, self._post)
        self._merger = OutputMerger(views, storage, self._workers, self._inbox.put, self._apply)
        find_destination = self._live_config.find_destination
        self._notifier = Notifier(
            views, find_destination, self._apply, partial(self._inbox.put, lambda: None)
        )
        self._agents = AgentConnections(lambda peer: self._send_at_once(peer, ReportRequest()))
        self._api = Api(
            views,
            storage,
            self._registry,
            self._apply,
            self._long_polls.notice,
            self._reload,
            find_destination,
            self._long_polls.changed_jobs,
            lambda: self._live_config.modules,
            watts_per_cpu=self._live_config.settings.watts_per_cpu,
            has_hung_up=self._agents.has_hung_up,
        )
        self._streams = StreamRelay(self._api, self._send_at_once, self._agents.find)
        self._is_commit_failing = False
        self._stopping = False

    def _send_at_once(self, peer: Peer, message: Reply) -> bool:
        """Sends a message that tells of no change, and so need not wait for a commit."""
        return self._listener.send(peer, codec.encode(codec.UNASKED, message))

    def _reload(self, actor: str) -> str:
        before = self._live_config.parts()
        note = self._live_config.reload()
        changed = [name for name, value in self._live_config.parts().items() if value != before[name]]
        news = f"changed {', '.join(changed)}" if changed else "nothing changed"
        self._storage.audit.record(actor, "reload", self._core.views.site.name, news)
        self._apply(events.ConfigReloaded(self._live_config.scheduling_config))
        self._live_config.probe_resources(self._post)
        return note

    def _post(self, event: events.Event) -> None:
        """Hands an event to the core from any thread."""
        self._inbox.put(partial(self._apply, event))

    def _receive(self, peer: Peer, frame: memoryview) -> None:
        try:
            version, number = codec.header(frame)
            if not codec.is_understood(frame):
                older = "this machine" if version < codec.PROTOCOL else "the coordinator"
                complaint = (
                    f"the coordinator speaks protocol {codec.PROTOCOL}, not {version}; upgrade {older}"
                )
                self._outbox.append((Caller(peer, number), Failure(ErrorCode.VERSION, complaint)))
                return
            request = codec.decode(frame, Request)
        except codec.Malformed as error:
            _log.warning("dropped a message from %s: %.200s", peer.key[:8], error)
            return
        self._respond(Caller(peer, number), partial(self._answer, peer, request))

    def _answer(self, peer: Peer, request: Request) -> Answer:
        if isinstance(request, Hello):
            return Greeting(self._storage.site_record.advertise or "", self._core.state.config.epoch)
        if isinstance(request, Packet):
            if not self._registry.may_gossip(peer.key):
                raise RequestError("only coordinators gossip", ErrorCode.DENIED)
            self._peering.note_packet(peer.key, request)
            self._apply(events.GossipReceived(home_id(bytes.fromhex(peer.key)), request))
            return None
        if isinstance(request, StreamRequest):
            return self._streams.answer(peer, request)
        if isinstance(request, Report):
            machine = agents.machine_of(self._api, peer.key, request)
            self._agents.admit(machine.key, peer, request, self._now)
        return router.answer(self._api, peer.key, peer.host, request)

    def _respond(self, caller: Caller, find_answer: Callable[[], Answer]) -> None:
        match answer := self._or_failure(find_answer):
            case Deferred() if self._disk_requests >= _DISK_REQUESTS_MAX:
                self._outbox.append((caller, Failure(ErrorCode.BUSY, "the coordinator is busy")))
            case Deferred(work, then):
                self._disk_requests += 1
                self._workers.submit(work).add_done_callback(
                    lambda done: self._inbox.put(partial(self._complete, caller, done, then))
                )
            case LongPoll():
                self._long_polls.add(caller, answer, self._now)
            case Reply():
                self._outbox.append((caller, answer))

    def _complete(self, caller: Caller, done: Future[Any], then: Callable[[Any], Answer]) -> None:
        self._disk_requests -= 1
        error = done.exception()
        if isinstance(error, QuotaExceeded) and self._collector.make_room(error.user, error.wanted_bytes):
            self._outbox.append(
                (caller, Failure(ErrorCode.BUSY, "the coordinator is making room in your quota"))
            )
        else:
            self._respond(caller, lambda: then(done.result()))

    def _apply(self, event: events.Event) -> None:
        decided = self._core.handle(event, self._now)
        if isinstance(event, events.Forgotten | events.RoomNeeded):
            self._has_garbage = True
        self._long_polls.notice(ANY_CHANGE)
        for action in decided:
            self._storage.apply(action)
            match action:
                case actions.Store(Task(job=job) | ItemLedger(id=job) | Job(id=job)):
                    self._long_polls.notice(job)
                case actions.Erase(Machine() as machine) if peer := self._agents.dismiss(machine.id):
                    farewell = Failure(
                        ErrorCode.REVOKED, f"{machine.info.name} was revoked by the pool's admin"
                    )
                    self._outbox.append((Caller(peer, codec.UNASKED), farewell))
                case actions.Send(key, orders):
                    self._outbox.append((Caller(self._agents.peer(key), codec.UNASKED), orders))
                case actions.Wake():
                    waker.send(action, self._storage.audit, self._core.views.site.name)
                case actions.SendGossip(site, packet):
                    self._peering.send(site, packet)
        for action in decided:
            if isinstance(action, actions.StoreMember):
                for member in self._registry.absorb(action.fact):
                    self._apply(revocation_of(member))

    def _store_member(self, entry: Entry) -> None:
        self._storage.store(entry)
        if isinstance(entry, Member):
            self._new_members.append(entry)

    def _commit_and_send(self) -> bool:
        """Makes all changes durable, and then sends what is waiting. Returns False if the commit failed."""
        for caller, poll, is_late in self._long_polls.to_look(self._now):
            if isinstance(found := self._or_failure(partial(poll.look, is_late)), Reply):
                self._long_polls.remove(caller, poll.job)
                self._outbox.append((caller, found))
        outbox = self._outbox
        self._outbox = []
        try:
            self._storage.commit(self._now)
        except StorageError as error:  # The changes wait for the next try.
            if self._keeper and isinstance(error, CommitRefused):
                self._keeper.step_down(f"the database refused a commit: {error}")
            if outbox or not self._is_commit_failing:
                failure = disk_errors.failure_for(error, self._storage.folder)
                outbox = [
                    (caller, disk_errors.reply_without_commit(reply, failure, self._storage.has_changes_to))
                    for caller, reply in outbox
                ]
            self._is_commit_failing = True
        else:
            if self._is_commit_failing:
                self._agents.request_reports()  # Their orders were withheld, and a heartbeat may be far off.
            self._is_commit_failing = False
        self._confirm_lease()
        for caller, reply in outbox:
            self._listener.send(caller.peer, codec.encode(caller.number, reply))
        return not self._is_commit_failing

    def _or_failure(self, find_answer: Callable[[], Answer]) -> Answer:
        try:
            return find_answer()
        except HarvesterError as error:
            return Failure(error.cause if isinstance(error, RequestError) else ErrorCode.INVALID, str(error))
        except StoreError as error:
            return Failure(ErrorCode.DAMAGED, str(error))
        except (OSError, StorageError) as error:
            return disk_errors.failure_for(error, self._storage.folder)


def disable_full_collections() -> None:
    """Stops Python's automatic full garbage collections, each of which takes 0.4 s with 100,000 jobs.

    The periodic sweep of old jobs runs one instead, while there are few jobs.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 1 << 30)


def _reuse_chunk_buffers() -> None:
    """Has glibc keep some freed memory. Otherwise each copy of a chunk in transit faults in new pages."""
    if sys.platform == "linux" and (set_option := getattr(ctypes.CDLL(None), "mallopt", None)):
        trim_threshold = -1
        mmap_threshold = -3
        set_option(mmap_threshold, 2 * codec.REQUEST_BYTES_MAX)
        set_option(trim_threshold, 8 * codec.REQUEST_BYTES_MAX)
