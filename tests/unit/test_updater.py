"""The privileged step of an upgrade, on real files. Only systemd has a stand-in."""

import contextlib
import errno
import itertools
import os
import zipfile

import pytest

from harness.releases import INSTALLED_AT, allow_upgrades, make_archive, sign
from harvester.errors import HarvesterError
from harvester.membership import releases
from harvester.model.upgrades import UpgradeState as State
from harvester_agent.install import release_archive, stored_files
from harvester_agent.install.agent_service import Sighting
from harvester_agent.install.updater import Updater
from harvester_agent.upgrade.folder import ARCHIVE, REQUEST
from harvester_checkpoint.store import disk

KEYS = '{"format": 1, "name": "desk"}'


class PowerCut(BaseException):
    pass


class Desktop:
    """It stands in for the agent's service too. Its new agent converts `member.json` as it starts."""

    def __init__(self, top):
        self.folder, self.home = allow_upgrades(top)
        for name in ("bin", "lib"):
            (self.folder.program / name).mkdir(parents=True)
        (self.folder.program / "pyvenv.cfg").write_text("home = /usr/bin\n")
        (self.folder.program / "lib/edition").write_text("old")
        (self.home / "member.json").write_text(KEYS)
        self.running = "old"
        self.stops = 0
        self.new_agent_works = True

    def hand_over(self, signed, archive):
        (self.home / REQUEST).write_bytes(signed)
        (self.home / ARCHIVE).write_bytes(archive)

    def run_updater(self):
        """Does what the updater's unit does."""
        updater = Updater(self.folder, self)
        if self.folder.fallback.exists():
            updater.recover()
        elif updater.prepare():
            updater.try_release()
        assert sorted(os.listdir(self.home.parent)) == ["agent", "program", "program.upgrade"]
        assert sorted(os.listdir(self.folder.path)) == ["outcome.json", "permission.json"]
        return self.folder.outcome()

    def upgrade(self, archive=None, **changes):
        archive = archive or make_archive()
        self.hand_over(sign(archive, **changes), archive)
        return self.run_updater()

    def is_as_it_was(self):
        edition = (self.folder.program / "lib/edition").read_text()
        return (self.running, edition, (self.home / "member.json").read_text()) == ("old", "old", KEYS)

    def stop(self):
        self.running = None
        self.stops += 1

    def start(self):
        self.running = self.running or (self.folder.program / "lib/edition").read_text()
        if self.running == "new":
            (self.home / "member.json").write_text('{"format": 2}')

    def look(self):
        return Sighting(7, "") if self.new_agent_works else Sighting(0, "it does not answer")

    def last_error(self):
        return "ImportError"

    def save_files(self):
        return stored_files.save(self.home)

    def restore_files(self, copy):
        stored_files.restore(self.home, copy)


@pytest.fixture
def desktop(tmp_path):
    return Desktop(tmp_path)


@pytest.mark.full
def test_a_good_release_stays_and_an_older_one_needs_signing_anew(desktop):
    assert desktop.upgrade(signed_at=3000).state is State.UPGRADED
    older = make_archive({"lib/edition": "older"})
    assert "signed before" in desktop.upgrade(older, signed_at=2000).detail
    assert desktop.running == "new"
    assert desktop.upgrade(older, signed_at=4000).state is State.UPGRADED
    assert desktop.running == "older"


def test_a_bad_release_goes_back_with_its_stored_files_and_is_tried_only_once(desktop):
    desktop.new_agent_works = False
    outcome = desktop.upgrade()
    assert outcome.detail == "the new agent did not start (ImportError); the machine went back"
    assert outcome.state is State.FAILED and desktop.is_as_it_was()
    desktop.upgrade(seed=os.urandom(32))  # This takes the failure's place in the record.
    stops = desktop.stops
    assert desktop.upgrade().state is State.DECLINED and desktop.stops == stops


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"seed": bytes([9] * 32)}, "not signed with a key"),
        ({"signed_at": INSTALLED_AT}, "signed before"),
        ({"python": "2.7"}, "for Python 2.7"),
        ({"wheel_tags": (("py3-none-any",), ("py3-none-win_amd64",))}, "py3-none-win_amd64"),
        ({"unpacked_bytes": 1 << 59}, "it needs"),
    ],
)
def test_a_release_that_is_not_for_this_machine_is_declined(desktop, changes, why):
    outcome = desktop.upgrade(**changes)
    assert outcome.state is State.DECLINED and why in outcome.detail
    assert desktop.is_as_it_was() and not desktop.stops


@pytest.mark.parametrize("damage", ["changed", "cut short", "a link", "a pipe"])
def test_an_archive_that_is_not_the_signed_one_is_refused(desktop, damage):
    archive = make_archive()
    altered = {"changed": archive.replace(b"new", b"bad"), "cut short": archive[:-1]}
    desktop.hand_over(sign(archive), altered.get(damage, archive))
    if damage not in altered:
        (desktop.home / ARCHIVE).rename(desktop.home / "aside")
        os.mkfifo(desktop.home / ARCHIVE) if damage == "a pipe" else os.symlink(
            "aside", desktop.home / ARCHIVE
        )
    assert desktop.run_updater().state is State.FAILED
    assert desktop.is_as_it_was() and not desktop.stops


@pytest.mark.parametrize("name", ["../out", "lib/../../out", "{top}/out", "bin/link", "lib/away/out", "top"])
def test_an_archive_writes_nothing_outside_the_program(tmp_path, name):
    for folder in ("bin", "lib"):
        (tmp_path / "program" / folder).mkdir(parents=True)
    (tmp_path / "program/bin/link").symlink_to(tmp_path / "out")
    (tmp_path / "program/lib/away").symlink_to(tmp_path)
    with zipfile.ZipFile(tmp_path / "archive", "w") as zipped:
        zipped.writestr(zipfile.ZipInfo(name.format(top=tmp_path)), "text")
    with pytest.raises(HarvesterError, match="archive"):
        release_archive.unpack(tmp_path / "archive", tmp_path / "program")
    assert not (tmp_path / "out").exists()


@pytest.mark.full
@pytest.mark.parametrize("new_agent_works", [True, False])
@pytest.mark.parametrize("fault", [PowerCut(), OSError(errno.ENOSPC, "No space left on device")], ids=repr)
def test_a_fault_at_any_write_leaves_one_whole_program_running(tmp_path, monkeypatch, fault, new_agent_works):
    sync_all = disk.sync_all
    endings = set()
    for step in itertools.count():
        desktop = Desktop(tmp_path / str(step))
        desktop.new_agent_works = new_agent_works
        syncs = itertools.count()

        def sync_or_fail(paths, syncs=syncs, step=step):
            if next(syncs) == step:
                raise fault
            sync_all(paths)

        with monkeypatch.context() as patch, contextlib.suppress(type(fault)):
            patch.setattr(disk, "sync_all", sync_or_fail)
            desktop.upgrade()
        if next(syncs) <= step:
            break
        outcome = desktop.run_updater()
        if outcome.state is State.UPGRADED:
            assert desktop.running == (desktop.folder.program / "lib/edition").read_text() == "new"
        else:
            assert desktop.is_as_it_was() and outcome.state is not State.INSTALLING, step
        endings.add(outcome.state)
    assert State.FAILED in endings and (State.UPGRADED in endings) == new_agent_works


def test_going_back_keeps_what_the_owner_chose_meanwhile_if_the_old_agent_can_read_it(tmp_path):
    (tmp_path / "agent/runs/delivered").mkdir(parents=True)
    (tmp_path / "agent/runs/delivered/record").write_text("{}")
    (tmp_path / "agent/rules.json").write_text(KEYS)
    copy = stored_files.save(tmp_path)
    disk.remove(tmp_path / "agent/runs/delivered")
    for name, number in (("pause", 1), ("rules", 2), ("given", 2)):
        (tmp_path / f"agent/{name}.json").write_text(f'{{"format": {number}}}')
    stored_files.restore(tmp_path, copy)
    left = {path.name: path.read_text() for path in tmp_path.rglob("*") if path.is_file()}
    assert left == {"pause.json": '{"format": 1}', "rules.json": KEYS}


def test_a_key_survives_a_folded_line_and_a_typing_mistake_is_caught():
    text = releases.format_key(key := bytes(range(32)))
    assert releases.parse_key(f" {text[:30]}\r\n{text[30:]}\n") == key
    for mistake in (text[:-1], text.replace("01", "10"), "hv1_abc", ""):
        with pytest.raises(HarvesterError, match="not a whole release key"):
            releases.parse_key(mistake)
