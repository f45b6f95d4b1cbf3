"""What the destination of a move by disk may read while its source is still sending."""

import pytest
from msgspec.structs import replace

from harvester.errors import RequestError
from harvester.model import MigrationMode, Role, Snapshot, State
from harvester.protocol import messages
from harvester_checkpoint.store.blobs import ImageChunk, digest_of

LARGE = 64 << 20
FIRST = b"the first chunk of memory"
SECOND = b"the second chunk of memory"


def chunk_of(data, part=0):
    return ImageChunk(part, 0, len(data), digest_of(data))


def has_begun_precopy(user, job):
    return any("while it runs" in line for line in user.ask(messages.AskWhy(job)).why.history)


class Scene:
    """A job that has been asked to move."""

    def __init__(self, site, user, source, size=LARGE, way=MigrationMode.DISK):
        self.source = source
        self.job = user.submit()
        self.attempt = source.start()
        self.running = messages.AttemptReport(
            self.attempt, State.RUNNING, True, savable=True, bulk_bytes=size
        )
        source.report(self.running)
        self.destination = site.enrol("spare", Role.AGENT)
        self.destination.report()
        user.ask(messages.Migrate(self.job, way=way))
        self.assignments = self.destination.report().start

    def announce(self, *chunks):
        return self.source.ask(messages.AnnounceImage(self.attempt, list(chunks)))

    def send(self, data):
        self.source.ask(messages.PutChunks(self.attempt, [data]))

    def arrivals(self, seen=0, member=None):
        return (member or self.destination).ask(messages.ListArrivals(self.assignments[0].key, seen))

    def read(self, data, member=None):
        request = messages.GetChunks(self.assignments[0].key, [digest_of(data)], are_arrivals=True)
        return (member or self.destination).ask(request).chunks


@pytest.fixture
def scene(site, ada, agent):
    return Scene(site, ada, agent)


def test_a_large_job_gets_a_prepared_attempt_and_that_is_no_pre_copy(ada, scene):
    (assignment,) = scene.assignments
    assert assignment.prepared and assignment.moves_by_disk
    assert not has_begun_precopy(ada, scene.job)


def test_a_move_becomes_a_pre_copy_if_the_source_chooses_that(site, ada, agent):
    scene = Scene(site, ada, agent, way=MigrationMode.AUTO)
    agent.report(replace(scene.running, wants_destination=True))
    (assignment,) = scene.destination.report().start
    assert assignment.key == scene.assignments[0].key and not assignment.moves_by_disk
    assert has_begun_precopy(ada, scene.job)


def test_a_small_job_gets_none_and_sends_nothing_early(site, ada, agent):
    scene = Scene(site, ada, agent, size=0)
    assert not scene.assignments
    assert not scene.announce(chunk_of(FIRST)).is_awaited


def test_nothing_is_sent_early_that_might_not_fit_the_quota(scene):
    assert not scene.announce(chunk_of(FIRST)).is_awaited


def test_a_chunk_is_listed_once_it_has_arrived_and_at_each_of_its_places(scene):
    scene.announce(chunk_of(FIRST), chunk_of(SECOND, part=1))
    assert scene.arrivals().chunks == []
    scene.send(SECOND)
    arrivals = scene.arrivals()
    assert arrivals.chunks == [chunk_of(SECOND, part=1)]
    assert scene.read(SECOND) == [SECOND]

    scene.announce(chunk_of(SECOND, part=2))
    scene.send(FIRST)
    assert scene.arrivals(arrivals.seen).chunks == [chunk_of(SECOND, part=2), chunk_of(FIRST)]


def test_announcing_a_chunk_without_sending_it_reveals_nothing(ada, scene):
    ada.upload({"another job's": FIRST})
    scene.announce(chunk_of(FIRST))
    assert scene.arrivals().chunks == []
    with pytest.raises(RequestError, match="not part of this move"):
        scene.read(FIRST)


def test_only_the_destination_may_read_and_it_may_not_write(site, scene):
    scene.announce(chunk_of(FIRST))
    scene.send(FIRST)
    for member in (scene.source, site.enrol("other", Role.AGENT)):
        with pytest.raises(RequestError, match="not prepared on this machine"):
            scene.arrivals(member=member)
        with pytest.raises(RequestError, match="not prepared on this machine"):
            scene.read(FIRST, member)
    with pytest.raises(RequestError, match="not this machine's to run"):
        scene.destination.ask(messages.AnnounceImage(scene.assignments[0].key, [chunk_of(SECOND)]))


def test_a_reader_goes_on_to_the_next_image_after_a_commit(scene):
    scene.announce(chunk_of(FIRST))
    scene.send(FIRST)
    seen = scene.arrivals().seen
    snapshot = Snapshot(1, scene.source.upload({}, scene.attempt), {})
    scene.source.ask(messages.CommitSnapshot(scene.attempt, snapshot))
    scene.announce(chunk_of(SECOND))
    scene.send(SECOND)
    assert scene.arrivals(seen).chunks == scene.arrivals(0).chunks == [chunk_of(SECOND)]
