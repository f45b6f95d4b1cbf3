"""The released database kept each hold as a sentence. Today's code reads those as typed holds."""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from cores.factories import coordinator
from harvester.errors import RequestError
from harvester_coordinator.core import actions, events
from harvester_coordinator.core.state.records import CheckpointHold, ParentHold, UserHold
from harvester_coordinator.storage.sqlite import SqliteDatabase

ARCHIVE = Path(__file__).with_name("pool-5428530.tar.gz")


def read_member(name):
    with tarfile.open(ARCHIVE) as archive:
        return archive.extractfile(f"homes/{name}").read()


def open_with_hold(folder, job_name, sentence):
    """Puts a stored job on hold as the release would have, and returns today's core and the job's id."""
    job = json.loads(read_member("jobs.json"))[job_name]
    path = folder / "pool.db"
    path.write_bytes(read_member("admin/coordinator/pool.db"))
    with closing(sqlite3.connect(path)) as connection, connection:
        assert connection.execute("PRAGMA user_version").fetchone() == (3,)
        for table in ("tasks", "tallies"):
            change = f"UPDATE {table} SET body = json_set(body, '$.held', ?) WHERE id LIKE ?"
            connection.execute(change, (sentence.format(job=job), f"{job}%"))
    with closing(SqliteDatabase(path)) as database:
        return coordinator([row for row in database.load() if isinstance(row, actions.Record)]), job


def holds_of(core, job):
    return {record.hold for record in core.state.holdable_records(job)}


@pytest.mark.parametrize("job_name", ["queued", "array"])
@pytest.mark.parametrize("admin", ["admin", "lab office"])
def test_the_admins_hold_still_binds(tmp_path, job_name, admin):
    core, job = open_with_hold(
        tmp_path, job_name, admin + " has put it on hold; `harvester release {job}` ends that"
    )
    assert holds_of(core, job) == {UserHold(admin, is_admins=True)}
    with pytest.raises(RequestError, match=f"stopped by {admin}"):
        core.handle(events.Released(job, restart=False), 0)
    core.handle(events.Released(job, restart=False, admin=admin), 0)
    assert holds_of(core, job) == {None}


def test_a_users_own_hold_is_theirs_to_release(tmp_path):
    core, job = open_with_hold(
        tmp_path, "queued", "ada has put it on hold; `harvester release {job}` ends that"
    )
    assert holds_of(core, job) == {UserHold("ada")}
    core.handle(events.Released(job, restart=False), 0)
    assert holds_of(core, job) == {None}


def test_a_job_that_was_held_for_its_checkpoint_keeps_the_checkpoint(tmp_path):
    trouble = "its checkpoint did not load on second: no memory"
    sentence = (
        trouble + ", and starting again would lose 2h of work; `harvester release {job}` tries its "
        "checkpoint again, and with --restart it starts from the beginning"
    )
    core, job = open_with_hold(tmp_path, "frames", sentence)
    (task,) = core.state.tasks_of(job)
    assert task.hold == CheckpointHold(trouble, task.checkpoint.snapshot.ran_s)


def test_a_job_that_was_held_for_its_parent_says_so(tmp_path):
    sentence = (
        "job 12345678 failed, and this comes after it; `harvester retry` runs it again, "
        "or `harvester release` on its child goes on without its files"
    )
    core, job = open_with_hold(tmp_path, "child", sentence)
    assert holds_of(core, job) == {ParentHold("job 12345678 failed")}
