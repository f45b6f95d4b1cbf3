"""A coordinator's request handlers, core, members and disk, which run in the test's own thread."""

import secrets
import time

from cores.factories import coordinator
from harvester.config.database_url import DatabaseUrl
from harvester.config.storage_location import StorageLocation
from harvester.membership import certificates
from harvester.membership.member import MemberFolder
from harvester.model import (
    AttemptEnd,
    Availability,
    EndReason,
    JobSpec,
    MachineInfo,
    Role,
    Site,
    Snapshot,
    State,
)
from harvester.protocol import codec, messages
from harvester.protocol.address import Address
from harvester.protocol.compression import decompress
from harvester_checkpoint.store import manifest
from harvester_checkpoint.store.blobs import digest_of, split_bytes
from harvester_coordinator.api import members, router
from harvester_coordinator.api.changed_jobs import ChangedJobs
from harvester_coordinator.api.context import Api
from harvester_coordinator.api.replies import Deferred, LongPoll
from harvester_coordinator.bootstrap import open_pool
from harvester_coordinator.core import actions, events
from harvester_coordinator.core.state.records import Job
from harvester_coordinator.membership.registry import MemberRegistry
from harvester_coordinator.notices.destinations import NoticePolicy
from harvester_coordinator.storage.storage import Storage

QUOTA_BYTES = 1 << 20


class InProcessSite:
    """Stands in for the daemon's loop and sockets only. Every request is answered before the next one."""

    def __init__(self, folder, database_url=None):
        member_folder = MemberFolder(folder)
        member_folder.make()
        data = folder / "coordinator"
        data.mkdir()
        location = StorageLocation(folder, database_url and DatabaseUrl.parse(database_url))
        self._own, database = open_pool(member_folder, location, "admin", Address("127.0.0.1", 0))
        rows = database.load()
        self.storage = Storage(data, database, rows, QUOTA_BYTES)
        self._core = coordinator(site=Site(self._own.public_key, "admin", "127.0.0.1:0"))
        self.pool_key = self._own.pool_key
        self.registry = MemberRegistry(self._own, rows, self.storage.store)
        self._api = Api(
            self._core.views,
            self.storage,
            self.registry,
            self._apply,
            lambda _: None,
            lambda _: "reloaded",
            NoticePolicy().destination,
            ChangedJobs(),
            watts_per_cpu=10,
        )
        self.views = self._core.views
        self.now = 0
        self.orders = {}
        """This holds the latest orders for each machine, by its key."""
        self.admin = Caller(self, self._own.public_key, "admin")

    def close(self):
        self.storage.close()

    def sign(self, statement):
        return certificates.sign(statement, self._own.pool_seed)

    def invite(self, role, name=None):
        """Returns the seed that a token would carry."""
        seed = certificates.new_seed()
        invitation = certificates.Invitation(certificates.signing_key(seed), role, name, time.time() + 600)
        self.admin.ask(messages.Invite(self.sign(invitation)))
        return seed

    def enrol(self, name, role=Role.USER):
        seed = self.invite(role)
        key = certificates.connection_keys(certificates.new_seed()).public
        claim = certificates.sign(certificates.Claim(key, name), seed)
        joined = self.answer(certificates.invitation_keys(seed).public, messages.Join(claim))
        return (AgentCaller if role is Role.AGENT else Caller)(self, key, joined.name)

    def answer(self, key, request):
        """Returns the reply to a request, or raises `RequestError`. A long poll's time is up at once."""
        request = codec.decode(memoryview(codec.encode(1, request)), messages.Request)
        answer = router.answer(self._api, key.hex(), "127.0.0.1", request)
        while isinstance(answer, Deferred):
            answer = answer.then(answer.work())
        if isinstance(answer, LongPoll):
            answer = answer.look(True)
        self.storage.commit(0)
        return answer

    def tick(self, wall_time):
        """Lets a second pass, and sets the wall clock."""
        self.now += 1
        self._apply(events.Tick(wall_time))
        members.review_holds(self._api, wall_time)
        self.storage.use_history.measure(self.views, wall_time)

    def reload(self, scheduling_config):
        self._apply(events.ConfigReloaded(scheduling_config))

    def _apply(self, event):
        for action in self._core.handle(event, self.now):
            self.storage.apply(action)
            if isinstance(action, actions.Store) and isinstance(action.record, Job):
                self._api.changed_jobs.add(action.record.id)
            if isinstance(action, actions.Send):
                self.orders[action.machine] = action.orders


class Caller:
    """A member who makes requests by hand, including those that no command would send."""

    def __init__(self, site, key, name):
        self.site = site
        self.key = key
        self.name = name

    def ask(self, request):
        return self.site.answer(self.key, request)

    def call(self, request, reply):
        """Lets a caller stand for the channel that the client's functions take."""
        answer = self.ask(request)
        assert isinstance(answer, reply)
        return answer

    def upload(self, files, attempt=None):
        """Uploads files, which are given as contents by name, and returns their manifest."""
        chunks = []

        def keep(data):
            chunks.append(data)
            return digest_of(data)

        entries = tuple(manifest.File(name.encode(), split_bytes(data, keep)) for name, data in files.items())
        blob = manifest.dump(manifest.Manifest(entries), keep)
        self.ask(messages.PutChunks(attempt, chunks))
        return blob

    def download(self, data, attempt=None, job=None):
        """Asks for the chunk that has this content."""
        reply = self.ask(messages.GetChunks(attempt, [digest_of(data)], job))
        return decompress(reply.chunks, reply.sizes)[0]

    def submit(self, files=None, **options):
        spec = JobSpec(("job",), self.upload(files or {}), **options)
        return self.ask(messages.Submit(secrets.token_hex(16), spec)).job

    def state_of(self, job):
        return self.ask(messages.Watch(job)).job.state


class AgentCaller(Caller):
    """An agent that runs nothing, and reports what the test tells it to."""

    capabilities = ()
    allows_upgrades = False
    availability = Availability.AVAILABLE
    place = None
    """After a reinstall, this is the key by which the pool knows the machine."""

    def report(self, *attempts):
        machine = MachineInfo(
            self.name,
            1,
            1 << 30,
            "linux",
            "x86_64",
            "3.11",
            capabilities=self.capabilities,
            allows_upgrades=self.allows_upgrades,
        )
        self.ask(messages.Report("b007b007", 1, machine, self.availability, "idle", 1, 1 << 30, attempts))
        return self.site.orders[(self.place or self.key).hex()]

    def start(self):
        """Starts the one attempt that this machine is given, and returns its key."""
        (assignment,) = self.report().start
        self.report(messages.AttemptReport(assignment.key, State.RUNNING, True))
        return assignment.key

    def finish(self, attempt, files=None, exit_code=0, output_bytes=None):
        result = Snapshot(1, self.upload(files or {}, attempt), output_bytes or {})
        self.ask(messages.CommitSnapshot(attempt, result))
        ending = AttemptEnd(EndReason.EXIT, exit_code, result=result)
        self.report(messages.AttemptReport(attempt, State.RUNNING, True, ending=ending))

    def leave_saved(self, attempt, **fields):
        """Ends an attempt with a checkpoint that has these fields, as a move does."""
        snapshot = Snapshot(1, self.upload({}, attempt), {}, **fields)
        self.ask(messages.CommitSnapshot(attempt, snapshot))
        ending = AttemptEnd(EndReason.MIGRATE)
        self.report(
            messages.AttemptReport(
                attempt, State.MOVING, True, saved_and_frozen=True, checkpoint=snapshot, ending=ending
            )
        )
