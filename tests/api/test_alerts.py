"""When the admin is alerted. The core and the database are real, and the messages are caught unsent."""

from concurrent.futures import Future

import pytest
from msgspec.structs import replace

from cores.factories import coordinator
from harvester.errors import HarvesterError
from harvester.model import Availability, MachineInfo
from harvester.model.upgrades import UpgradeState
from harvester.protocol.messages import Report
from harvester_checkpoint.store.blobs import Blob
from harvester_coordinator.alerts.alerter import Alerter
from harvester_coordinator.core import actions, events
from harvester_coordinator.notices.destinations import NoticePolicy
from harvester_coordinator.rollout import Rollout
from harvester_coordinator.storage.sqlite import DATABASE, SqliteDatabase

HEARTBEAT_S = 25
HOUR_S = 3600
HOOK = NoticePolicy(alert=["http://127.0.0.1:9/hook"]).alert_destinations


class Room:
    """Machines that report at every heartbeat, each at its own moment, to a coordinator that can restart."""

    def __init__(self, storage, count):
        self.storage = storage
        self.now = 0
        self.reports = {}
        for number in range(count):
            info = MachineInfo(f"pc{number:02}", 1, 1 << 30, "linux", "x86_64", "3.11")
            self.reports[info.name] = Report("b007b007", 1, info, Availability.AVAILABLE, "", 1, 1 << 30)
        self.off = set()
        self.sent = []
        self.failure = ""
        self.restart()
        self.run(HEARTBEAT_S)

    def restart(self):
        self.storage.commit(self.now)
        database = SqliteDatabase(self.storage.folder / DATABASE)
        rows = database.load()
        database.close()
        self.core = coordinator([row for row in rows if isinstance(row, actions.Record)])
        for session in self.core.state.sessions.values():
            session.heard_at = self.now
        self.alerter = Alerter(self.core.views, self.storage, rows, lambda: HOOK, self)

    def begin(self, alert):
        if not self.failure:
            self.sent.append(alert)
        outcome = Future()
        outcome.set_result(self.failure)
        return outcome

    def handle(self, event):
        for action in self.core.handle(event, self.now):
            self.storage.apply(action)

    def report(self, name, **fields):
        self.reports[name] = replace(self.reports[name], **fields)
        self.handle(events.Reported(name, self.reports[name], "127.0.0.1"))

    def run(self, seconds):
        """Returns the titles of the alerts that were sent meanwhile."""
        before = len(self.sent)
        for _ in range(seconds // 5):
            self.now += 5
            for number, name in enumerate(self.reports):
                if name not in self.off and (self.now + 5 * number) % HEARTBEAT_S == 0:
                    self.report(name)
            self.handle(events.Tick())
            self.alerter.review()
        return [alert.title.partition(": ")[2] for alert in self.sent[before:]]


@pytest.fixture(autouse=True)
def roomy_disk(monkeypatch):
    monkeypatch.setattr("harvester_coordinator.alerts.alerter._LOW_BYTES", 0)


def test_forty_machines_make_one_message_each_way_which_no_restart_repeats(site):
    room = Room(site.storage, 40)
    room.off = set(room.reports)
    assert room.run(600) == ["40 machines lost"]
    assert all(name in room.sent[0].body for name in room.off)
    room.restart()
    assert room.run(600) == []
    room.off = set()
    assert room.run(300) == ["40 machines recovered"]
    room.restart()
    assert room.run(300) == []


def test_a_machine_that_said_goodbye_is_not_lost_even_after_a_restart(site):
    room = Room(site.storage, 2)
    room.report("pc00", availability=Availability.LOST, is_leaving=True)
    room.off = {"pc00"}
    assert room.run(600) == []
    room.off = {"pc00", "pc01"}
    room.restart()
    assert room.run(600) == ["1 machine lost"]
    assert "pc01" in room.sent[0].body


def test_a_short_outage_is_not_told_and_a_flapping_machine_falls_quiet(site):
    room = Room(site.storage, 1)

    def flap(off_s, on_s):
        room.off = {"pc00"}
        titles = room.run(off_s)
        room.off = set()
        return titles + room.run(on_s)

    assert flap(125, 300) == []
    told = [title for _ in range(10) for title in flap(300, 300)]
    assert told == ["1 machine lost", "1 machine recovered", "1 machine lost"]
    assert room.run(HOUR_S) == ["1 machine recovered"]


def test_a_failing_check_is_told_and_a_revoked_machine_does_not_recover(site):
    room = Room(site.storage, 1)
    room.report("pc00", machine=replace(room.reports["pc00"].machine, failing_checks=("disk", "sensors")))
    assert room.run(300) == ["1 machine failing"]
    assert "Low on disk space" in room.sent[0].body and "sensors check: pc00" in room.sent[0].body
    room.off = {"pc00"}
    room.handle(events.Revoked("pc00"))
    assert room.run(600) == []


@pytest.mark.parametrize("last_word", [UpgradeState.FAILED, UpgradeState.INSTALLING])
def test_a_failed_upgrade_is_told_even_if_its_machine_never_comes_back(site, last_word):
    room = Room(site.storage, 2)
    rollout = site.storage.rollout = Rollout(b"", "2.0", "admin", Blob(0, ()), Blob(0, ()), None, 10)
    rollout.note("pc01", "pc01", last_word, "", room.now)
    assert room.run(HOUR_S) == ["the upgrade has failed"]
    assert room.sent[0].body.endswith("failed on: pc01")
    site.storage.rollout = replace(rollout, machines={}, stopped="")
    assert room.run(300) == ["no upgrade is failing"]


def test_the_coordinators_disk_is_not_counted_as_a_machine(site, monkeypatch):
    room = Room(site.storage, 1)
    monkeypatch.setattr(Alerter, "_is_disk_low", lambda _: True)
    assert room.run(300) == ["the coordinator's disk is low"]
    monkeypatch.setattr(Alerter, "_is_disk_low", lambda _: False)
    assert room.run(300) == ["the coordinator's disk has room"]


def test_alerts_that_could_not_be_sent_outlast_a_restart_and_keep_their_order(site):
    room = Room(site.storage, 1)
    room.failure = "it answered with status 500"
    room.off = {"pc00"}
    room.run(300)
    room.off = set()
    room.run(300)
    room.restart()
    room.failure = ""
    assert room.run(HOUR_S) == ["1 machine lost", "1 machine recovered"]


@pytest.mark.parametrize("url", ["syslog://", "mailto:it@lab.org", "https://me:secret@/x"])
def test_a_bad_destination_is_refused_without_being_quoted(url):
    with pytest.raises(HarvesterError, match="alert, entry 1: ") as raised:
        NoticePolicy(alert=[url])
    assert "secret" not in str(raised.value)
