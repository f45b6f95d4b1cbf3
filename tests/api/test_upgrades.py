"""Agents' followers against the coordinator's handlers. The tests play the updater's part."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from harness.in_process_site import Caller
from harness.releases import allow_upgrades, make_archive, sign
from harvester.errors import RequestError
from harvester.membership import certificates, releases
from harvester.model import Role
from harvester.model.upgrades import UpgradeState as State
from harvester.protocol import codec, messages
from harvester_agent.upgrade.folder import ARCHIVE, REQUEST, Outcome
from harvester_agent.upgrade.follower import EMPTYING_S_MAX, REST_S, UPDATER_SILENCE_S, Follower, Occupancy
from harvester_checkpoint.store.blobs import digest_of
from harvester_coordinator.rollout import Rollout
from harvester_coordinator.storage.gc import GarbageCollector

CONTENT = make_archive()
SIGNED = sign(CONTENT)


class Desktop:
    def __init__(self, site, top, name):
        self.caller = site.enrol(name, Role.AGENT)
        self.caller.allows_upgrades = True
        self.caller.report()
        self.folder, self.home = allow_upgrades(top / name)
        self.occupancy = Occupancy(is_free=True, has_guests=False)
        self.restart()

    def restart(self):
        self.takes_guests = True
        self._follower = Follower(self.folder, self.home, self._note, lambda: self.occupancy)

    def follow(self, now=0):
        """Returns whether the updater has been called."""
        for _ in range(2):
            self._follower.step(self.caller, now)
        return (self.home / REQUEST).exists()

    def record(self, state, detail=""):
        (self.home / REQUEST).unlink(missing_ok=True)
        outcome = Outcome(2000, "", releases.id_of(SIGNED), state, detail)
        self.folder.outcome_file.write_bytes(msgspec.json.encode(outcome))

    def _note(self, event):
        self.takes_guests = not event.is_under_way


@pytest.fixture
def one(site, tmp_path):
    return Desktop(site, tmp_path, "one")


@pytest.fixture
def two(site, tmp_path):
    return Desktop(site, tmp_path, "two")


def start(site, signed=SIGNED, label=None):
    site.admin.ask(messages.StartUpgrade(signed, "2.0", site.admin.upload({"archive": CONTENT}), label, 10))


def standings(site):
    machines = site.admin.ask(messages.ShowUpgrade()).rollout.machines
    return {each.name: f"{each.state}: {each.detail}" for each in machines}


def test_a_rollout_stops_when_the_admin_who_started_it_is_revoked(site, one):
    seed = site.invite(Role.ADMIN)
    key = certificates.connection_keys(certificates.new_seed()).public
    claim = certificates.Claim(key, "bea", signing_key=certificates.signing_key(seed))
    site.answer(certificates.invitation_keys(seed).public, messages.Join(certificates.sign(claim, seed)))
    bea = Caller(site, key, "bea")
    bea.ask(messages.StartUpgrade(SIGNED, "2.0", bea.upload({"archive": CONTENT}), None, 10))
    site.admin.ask(messages.Revoke(site.sign(certificates.Revocation(key))))
    assert not one.follow()
    assert "was revoked" in site.admin.ask(messages.ShowUpgrade()).rollout.stopped

    start(site, sign(CONTENT, signed_at=3000))
    assert one.follow()


def test_a_desktop_waits_for_its_owner_its_turn_and_its_guests(site, agent, one, two):
    agent.report()
    start(site)
    two.occupancy = Occupancy(is_free=False, has_guests=True)
    assert not two.follow() and two.takes_guests and not (two.home / ARCHIVE).exists()
    one.occupancy = Occupancy(is_free=True, has_guests=True)
    assert not one.follow() and not one.takes_guests
    assert standings(site) == {
        "desk": "declined: it was not installed with --allow-upgrades",
        "one": "preparing: moving its guests",
        "two": "waiting: it is in use, or is not lending now",
    }

    one.occupancy = two.occupancy = Occupancy(is_free=True, has_guests=False)
    assert one.follow() and not two.follow() and two.takes_guests
    assert ((one.home / REQUEST).read_bytes(), (one.home / ARCHIVE).read_bytes()) == (SIGNED, CONTENT)
    one.record(State.INSTALLING)
    one.restart()
    assert not one.takes_guests
    one.record(State.UPGRADED)
    assert not one.follow() and one.takes_guests and not (one.home / ARCHIVE).exists()
    assert two.follow()


def test_a_failure_stops_the_rollout_until_it_is_signed_anew(site, one, two):
    start(site)
    assert one.follow()
    one.record(State.FAILED, "it crashed")
    start(site)  # A request that is repeated changes nothing.
    assert not one.follow() and not two.follow()
    assert site.admin.ask(messages.ShowUpgrade()).rollout.stopped == "one failed: it crashed"
    start(site, sign(CONTENT, signed_at=3000))
    assert one.follow()


@pytest.mark.parametrize("cause", ["stop", "owner", "guest"])
def test_a_desktop_that_is_emptying_takes_guests_again(site, one, cause):
    start(site)
    one.occupancy = Occupancy(is_free=True, has_guests=True)
    assert not one.follow() and not one.takes_guests
    if cause == "stop":
        site.admin.ask(messages.StopUpgrade())
    one.occupancy = Occupancy(is_free=cause != "owner", has_guests=cause == "guest")
    assert not one.follow(EMPTYING_S_MAX + 1 if cause == "guest" else 1) and one.takes_guests
    one.occupancy = Occupancy(is_free=True, has_guests=False)
    assert one.follow(EMPTYING_S_MAX + REST_S + 1) == (cause != "stop")


def test_an_updater_that_never_answers_fails_the_rollout_and_frees_the_machine(site, one):
    start(site)
    assert one.follow() and not one.takes_guests
    assert not one.follow(UPDATER_SILENCE_S + 1) and one.takes_guests
    assert standings(site)["one"].startswith("failed: the updater has not answered")


def test_a_label_chooses_who_is_offered_the_release_and_can_fetch_it(site, one, two):
    with pytest.raises(RequestError, match="nor such a label"):
        start(site, label="lab")
    site.admin.ask(messages.Label(("two",), "lab"))
    start(site, label="lab")
    assert not one.follow() and two.follow() and list(standings(site)) == ["two"]
    site.admin.upload({"secret": b"the admin's own"})
    for desktop, data in ((one, CONTENT), (two, b"the admin's own")):
        with pytest.raises(RequestError, match="not part of a release"):
            desktop.caller.ask(messages.GetReleaseChunk(digest_of(data)))


def test_the_release_outlives_sweeps_and_its_loss_is_told(site, one, two):
    start(site)
    for _ in range(4):
        with ThreadPoolExecutor(1) as workers:
            assert GarbageCollector(site.views, site.storage, workers, print).sweep()
    assert one.follow()
    assert [row for row in site.storage._database.load() if isinstance(row, Rollout)] == [
        site.storage.rollout
    ]
    one.record(State.UPGRADED)
    one.follow()
    shutil.rmtree(site.storage.folder / "chunks")
    assert not two.follow() and "copy is damaged" in standings(site)["two"]


def test_an_agent_of_another_protocol_is_upgraded_without_waiting_for_its_guests(site, one, monkeypatch):
    start(site)
    old_frames = [codec.encode(1, request) for request in (messages.AskForRelease(), messages.AskTime())]
    one.occupancy = Occupancy(is_free=True, has_guests=True)
    assert not one.follow()
    monkeypatch.setattr("harvester_agent.upgrade.follower.PROTOCOL", codec.PROTOCOL - 1)
    assert one.follow()
    monkeypatch.setattr(codec, "PROTOCOL", codec.PROTOCOL + 1)
    assert [codec.is_understood(frame) for frame in old_frames] == [True, False]
