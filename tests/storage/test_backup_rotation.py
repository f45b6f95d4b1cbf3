"""Scheduled backups are rotated, share what has not changed, and leave room on their disk."""

import errno
import os
import shutil
import time
from types import SimpleNamespace

import pytest

from harness.in_process_site import InProcessSite
from harvester.errors import HarvesterError
from harvester.membership.member import MemberFolder
from harvester_coordinator.storage.backup_rotation import BackupRotation

MIB = 1 << 20


@pytest.fixture
def files(tmp_path):
    InProcessSite(tmp_path / "home").storage.close()
    (tmp_path / "home/coordinator/chunks/ann").mkdir()
    return tmp_path / "home/coordinator"


@pytest.fixture
def rotation(files):
    return BackupRotation(MemberFolder(files.parent), files.parent / "backups")


def test_only_the_newest_are_kept_even_if_the_clock_is_set_back(rotation, monkeypatch):
    made = [rotation.add(keep=2)]
    (rotation.folder / "notes").mkdir()
    (rotation.folder / ".harvester-0.part").mkdir()
    monkeypatch.setattr(time, "time", lambda: 1000.0)
    made += [rotation.add(keep=2), rotation.add(keep=2)]
    assert rotation.backups() == made[1:]
    assert {path.name for path in rotation.folder.iterdir()} == {made[1].name, made[2].name, "notes", ".lock"}


def test_unchanged_files_are_links_and_growing_output_is_not(rotation, files):
    for name in ("chunks/ann/a", "output/done", "output/growing"):
        (files / name).write_text("first")
    first = rotation.add(keep=2) / "coordinator"
    with (files / "output/growing").open("a") as file:
        file.write(" second")
    second = rotation.add(keep=2) / "coordinator"

    assert (second / "chunks/ann/a").samefile(files / "chunks/ann/a")
    assert (second / "output/done").samefile(first / "output/done")
    assert not (second / "output/done").samefile(files / "output/done")
    assert [(each / "output/growing").read_text() for each in (first, second)] == ["first", "first second"]


def test_older_backups_make_room_and_the_last_goes_only_if_that_frees_a_full_disk(
    rotation, files, monkeypatch
):
    def leave_free(size):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1000 * MIB, free=size))

    (files / "chunks/ann/a").write_text("chunk")
    *_, last = (rotation.add(keep=7) for _ in range(3))
    assert not rotation.is_in_the_way()

    leave_free(99 * MIB)
    with pytest.raises(HarvesterError, match="would leave less than 100 MiB free"):
        rotation.add(keep=7)
    assert rotation.backups() == [last] and not list(rotation.folder.glob(".*.part"))

    leave_free(MIB)
    assert rotation.is_in_the_way() and rotation.give_way() == []
    (files / "chunks/ann/a").unlink()
    leave_free(99 * MIB)
    assert rotation.give_way() == []
    leave_free(MIB)
    assert rotation.give_way() == [last] and rotation.backups() == []


def test_the_last_backup_stays_on_a_full_disk_if_it_only_copies_what_the_site_has(
    rotation, files, monkeypatch
):
    def refuse_link(*_):
        raise OSError(errno.EXDEV, "the site's files are on another disk")

    (files / "chunks/ann/a").write_text("chunk")
    monkeypatch.setattr(os, "link", refuse_link)
    last = rotation.add(keep=7)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1000 * MIB, free=MIB))
    assert rotation.give_way() == []
    shutil.rmtree(files / "chunks")
    assert rotation.give_way() == [] and rotation.backups() == [last]
