"""The follower's records and writes, without a pool."""

import configparser
import errno
import os
import shlex
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harvester.client.batch_jobs import at_login, background, drivers, ranges, writes
from harvester.client.batch_jobs.dag import detached
from harvester.client.batch_jobs.journal import Journal
from harvester.client.batch_jobs.recording import redirections_in
from harvester.client.batch_jobs.records import FollowedJob, Records, TaskLogs
from harvester.client.batch_jobs.tracking import TrackedJob
from harvester.errors import ErrorCode, RequestError
from harvester.membership.member import MemberFolder


class Killed(BaseException):
    pass


@pytest.fixture
def records(tmp_path):
    return Records(MemberFolder(tmp_path / "member"))


@pytest.fixture
def job(tmp_path, records):
    record = FollowedJob(7, "ab" * 16, str(tmp_path), [TaskLogs()] * 3, 0)
    records.add(record)
    return record


@pytest.mark.parametrize("is_emptied", [False, True])
@pytest.mark.parametrize("written", range(9))
def test_a_write_that_is_cut_short_is_finished_exactly_once(
    records, job, tmp_path, monkeypatch, written, is_emptied
):
    (log := tmp_path / "log").write_bytes(b"one\n")
    kept = b"" if is_emptied else b"one\n"
    journal = Journal(records, job)
    journal.writes.cut(str(log), len(kept))
    journal.writes.append(str(log), b"one\ntwo\n")
    journal.delivery.waiting = [(1, 3)]

    def die(*_, **__):
        log.write_bytes(kept + b"one\ntwo\n"[:written])
        os.utime(log, ns=(1, 1))
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(writes, "make", die)
        journal.commit()
    assert records.undelivered_labels(7) == {1, 2, 3}
    for _ in range(2):
        Journal(records, job).recover()
        assert log.read_bytes() == kept + b"one\ntwo\n"
        assert records.undelivered_labels(7) == {2, 3}


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: os.symlink("elsewhere", path)])
def test_a_log_that_is_no_plain_file_is_told_of_and_holds_up_nothing(records, job, tmp_path, make):
    make(tmp_path / "log")
    journal = Journal(records, job)
    for name in ("log", "other"):
        journal.writes.append(str(tmp_path / name), b"text")
    journal.commit()
    assert (tmp_path / "other").read_text() == "text" and not (tmp_path / "elsewhere").exists()
    (line,) = records.take_notices()
    assert str(tmp_path / "log") in line and "`harvester logs 7`" in line


def test_an_addition_to_a_result_that_cannot_be_made_stays_due(records, job, tmp_path):
    (table := tmp_path / "table").mkdir()
    journal = Journal(records, job)
    journal.writes.append(str(table), b"row\n", 0o644)
    with pytest.raises(IsADirectoryError):
        journal.commit()
    table.rmdir()
    journal.recover()
    assert table.read_text() == "row\n"


def test_notices_for_the_next_command_are_bounded_and_leave_nothing_behind(records):
    for number in range(2000):
        records.leave_notice(f"notice {number} of a great many")
    lines = records.take_notices()
    assert lines[0] == "notice 0 of a great many" and len(lines) < 1000 and "follower.log" in lines[-1]
    assert not records.member.following.exists()


@pytest.mark.parametrize(
    ("script", "appended", "overwritten"),
    [
        ("echo $x >> results.txt", ["results.txt"], []),
        ('run 2>&1 >>"out/all ${N}.csv"; date > stamp', ["all *.csv"], ["stamp"]),
        ("run | tee -a log.txt | tee copy.txt", ["log.txt"], ["copy.txt"]),
        ("run | tee -ai log.txt", ["log.txt"], []),
        ('run >> "$OUT"', [], []),
        ('D=$PWD/out; OUT="$D/all.csv"\nrun >> "$OUT"; run > $D/n', ["all.csv"], ["n"]),
        ("N=$ID; F=a; F=b; run >> ${F}_${N}x.log", ["a_*x.log", "b_*x.log"], []),
        ("F=$(mktemp); G=$G$G; run >> $F; run >> $G; N=$(date); run > $N.txt", [], ["*.txt"]),
    ],
)
def test_redirections_are_found(script, appended, overwritten):
    found = redirections_in(script)
    assert (found.appended, found.overwritten) == (appended, overwritten)


@given(st.sets(st.integers(0, 30)), st.lists(st.integers(0, 30)))
def test_ranges_hold_what_a_set_would(members, removed):
    held = ranges.with_ranges([], ((each, each + 1) for each in members))
    left = ranges.without(held, removed)
    assert [each for span in left for each in range(*span)] == sorted(members - set(removed))
    assert all(stop not in members for _, stop in held)


@pytest.mark.parametrize("has_systemd", [False, True])
def test_the_entry_for_a_login_starts_the_follower_and_is_removed(tmp_path, monkeypatch, has_systemd):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(settings := tmp_path / "settings"))
    monkeypatch.setattr(at_login, "_SYSTEMD", tmp_path if has_systemd else tmp_path / "none")
    member = MemberFolder(tmp_path / "my 100% folder")
    at_login.add(member)
    parser = configparser.ConfigParser()
    parser.read(settings.glob("systemd/user/default.target.wants/*" if has_systemd else "autostart/*"))
    line = parser["Service"]["ExecStart"] if has_systemd else parser["Desktop Entry"]["Exec"]
    assert shlex.split(line) == background.command_for(member)
    at_login.remove(member)
    assert not list(settings.rglob("harvester-*"))


def test_a_temporary_member_folder_gets_no_entry_in_a_lasting_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "settings"))
    member = MemberFolder(tmp_path / "member")
    monkeypatch.setattr(at_login, "is_temporary", lambda path: path == member.path)
    at_login.add(member)
    assert not (tmp_path / "settings").exists()


def test_a_notice_about_a_name_that_is_not_utf_8_can_be_stored(records, job):
    journal = Journal(records, job)
    journal.tell(os.fsdecode(b"caf\xe9\n was also written by another job"))
    journal.commit()
    assert records.take_notices() == records.delivery(7).notices
    assert len(records.delivery(7).notices) == 1


def test_a_driver_gets_variables_that_are_not_utf_8(records, monkeypatch, tmp_path):
    seen = []
    environment = {"PLACE": os.fsdecode(b"caf\xe9")}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(environment))
    monkeypatch.setattr(background, "start_detached", lambda *_: None)
    monkeypatch.setattr(detached, "drive", lambda *_: seen.append(dict(os.environ)))
    drivers.start(records.member, "dag-1", "dag", "dag-1")
    os.environ.clear()
    drivers.run(records.member, "dag-1")
    assert seen == [environment]


def test_a_job_that_is_marked_during_its_last_visit_is_visited_again(records, job):
    def mark_and_answer(*_):
        os.utime(records.member.following / "7", ns=(1, 1))
        raise RequestError("it was deleted", ErrorCode.NOT_FOUND)

    Journal(records, job).note_trouble("it has been visited before")
    tracked = TrackedJob(records, job, records.member)
    for is_followed in (True, False):
        assert tracked.is_due()
        tracked.visit(SimpleNamespace(call=mark_and_answer), lambda _: True, lambda _: False)
        assert records.is_followed(7) == is_followed


@pytest.fixture
def flushes(records, job, monkeypatch):
    """Maps the inode of each file that is flushed to the tasks that were then stored as undelivered."""
    made = {}

    def note(descriptor):
        made.setdefault(os.fstat(descriptor).st_ino, records.undelivered_labels(job.number))

    monkeypatch.setattr(os, "fsync", note)
    return made


def test_a_task_is_stored_as_delivered_only_once_its_files_are_flushed(records, job, tmp_path, flushes):
    (folder := tmp_path / "results").mkdir()
    (result := folder / "result").write_text("42")
    os.mkfifo(pipe := tmp_path / "pipe")
    journal = Journal(records, job)
    journal.writes.append(str(table := tmp_path / "table"), b"row\n", 0o644)
    journal.placed |= {result, pipe, folder / "deleted since"}
    journal.delivery.waiting = [(1, 3)]
    journal.commit()
    for path in (result, folder, table, tmp_path, records.path_of(7, "state")):
        assert flushes[path.stat().st_ino] == {1, 2, 3}, path
    assert records.undelivered_labels(7) == {2, 3}


def test_a_log_that_is_still_growing_is_not_flushed(records, job, tmp_path, flushes):
    journal = Journal(records, job)
    journal.writes.append(str(tmp_path / "log"), b"line\n")
    journal.delivery.started[0] = 0
    journal.commit()
    assert (tmp_path / "log").read_text() == "line\n" and not flushes


def test_a_task_whose_files_cannot_be_flushed_stays_due(records, job, tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "the disk has failed")

    (result := tmp_path / "result").write_text("42")
    journal = Journal(records, job)
    journal.placed.add(result)
    journal.delivery.waiting = []
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="the disk has failed"):
        journal.commit()
    assert records.undelivered_labels(7) == {1, 2, 3}
