"""A daemon that starts on a full disk, or on the records of a later version, loses nothing and says why."""

import json
import signal
import sqlite3
from contextlib import closing

import pytest

from harness.lab import BIN
from harness.small_disk import SmallDisk
from harness.waiting import until
from harvester.config.agent import AgentSettings
from harvester.config.settings import resolve
from harvester.host.versioned_file import NewerFormat
from harvester.model import Role
from harvester_agent.owner.cpu_time_file import CpuTimeFile
from harvester_agent.owner.idle_history_file import IdleHistoryFile
from harvester_agent.owner.pause import PauseFile
from harvester_agent.owner.rules import OwnerRules


@pytest.mark.full
def test_a_coordinator_that_starts_on_a_full_disk_says_so_answers_and_recovers(bare_lab):
    lab = bare_lab
    disk = SmallDisk(lab, lab.admin.folder.make("coordinator"), "16m")
    lab.coordinator(program=(*disk.enter, BIN / "harvester"))
    lab.server("a")
    finished = lab.admin.submit("echo", "kept")
    lab.await_job(finished, "done")
    waiting = lab.admin.submit("--on", "b", "true")
    lab.admin.daemon.stop()

    with disk.full():
        lab.restart_coordinator()
        until(lambda: "the disk is full" in lab.admin.daemon.err)
        assert "the disk is full" in lab.admin.json("why", waiting)["reason"]
        assert lab.admin.do("logs", finished) == "kept\n"
        assert "the disk is full" in lab.admin.harvester("cancel", waiting).refusal()
    assert "disk" not in lab.admin.json("why", waiting)["reason"]
    assert lab.admin.remote_run("--array", "1-2", "echo", "again").code == 0


@pytest.mark.full
def test_an_executors_large_argument_waits_for_room_on_the_coordinators_disk(bare_lab):
    lab = bare_lab
    disk = SmallDisk(lab, lab.admin.folder.make("coordinator"), "16m")
    lab.coordinator(program=(*disk.enter, BIN / "harvester"))
    lab.server("a")
    program = """
        import os, harvester
        with harvester.Executor() as pool:
            print(pool.submit(abs, -1).result(), flush=True)
            input()
            print(pool.submit(len, os.urandom(4_000_000)).result())
    """
    lab.write({"main.py": program})
    run = lab.admin.start(BIN / "python", "main.py")
    until(lambda: run.out == "1\n", "the first call")

    with disk.full():
        run.process.stdin.write(b"\n")
        run.process.stdin.flush()
        until(lambda: lab.admin.daemon.err.count("the disk is full") > 1, "the upload to be refused again")
    assert run.finish().out == "1\n4000000\n"


def test_a_database_that_cannot_be_upgraded_on_a_full_disk_is_not_called_damaged(bare_lab):
    lab = bare_lab
    disk = SmallDisk(lab, lab.admin.folder.make("coordinator"), "16m")
    lab.coordinator(program=(*disk.enter, BIN / "harvester"))
    lab.admin.daemon.stop()
    (copy := lab.root / "pool.db").write_bytes((disk.path / "pool.db").read_bytes())
    with closing(sqlite3.connect(copy)) as database:
        database.executescript("DROP TABLE deletions; DROP TABLE series; PRAGMA user_version = 3;")
    (disk.path / "pool.db").write_bytes(copy.read_bytes())

    with disk.full():
        lab.admin.start_daemon()
        told = lab.admin.daemon.refusal()
        assert "the disk is full" in told and "damaged" not in told
    lab.restart_coordinator()


def finish_a_job_during_an_outage(lab, agent, data):
    """Leaves the agent and the coordinator stopped, with a result that only the agent has."""
    job = lab.admin.submit("sh", "-c", 'until [ -e "$TMPDIR/go" ]; do sleep 0.1; done; echo once')
    lab.await_job(job, "running")
    lab.admin.daemon.stop()
    lab.open_gate(agent)
    until(lambda: any('"exit"' in path.read_text() for path in data.glob("runs/*/record")), "its record")
    agent.daemon.stop(signal.SIGKILL)
    return job


def assert_delivered(lab, job):
    assert len(lab.await_job(job, "done").attempts) == 1
    assert lab.admin.do("logs", job) == "once\n"


@pytest.mark.full
def test_an_agent_that_starts_on_a_full_disk_delivers_its_result(lab):
    agent = lab.enrol("a", Role.AGENT)
    disk = SmallDisk(lab, agent.folder.make("agent"), "64m")
    lab.run_agent(agent, "--dedicated", "--reserve-disk", "1M", program=(*disk.enter, BIN / "harvester"))
    job = finish_a_job_during_an_outage(lab, agent, disk.path)
    lab.restart_coordinator()
    with disk.full():
        agent.start_daemon()
        assert_delivered(lab, job)


def test_an_agent_refuses_a_result_in_a_newer_format_and_leaves_it_whole(pool):
    agent = pool.agents["a"]
    job = finish_a_job_during_an_outage(pool, agent, agent.folder.path / "agent")
    (record,) = agent.folder.path.glob("agent/runs/*/record")
    original = record.read_bytes()
    record.write_text(json.dumps({"format": 1000, "of another": "shape"}))
    agent.start_daemon()
    assert agent.daemon.code == 1 and f"{record} is from a newer Harvester" in agent.daemon.err

    record.write_bytes(original)
    pool.restart_coordinator()
    agent.start_daemon()
    assert_delivered(pool, job)


def open_rules(folder):
    return OwnerRules(folder, AgentSettings(**resolve("agent", {}, folder / "config.toml")))


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("habits.json", IdleHistoryFile),
        ("given.json", CpuTimeFile),
        ("pause.json", lambda folder: PauseFile(folder).recall()),
        ("rules.json", open_rules),
    ],
)
def test_the_agents_other_records_are_refused_if_newer_but_not_if_damaged(tmp_path, name, read):
    (tmp_path / name).write_text("{")
    read(tmp_path)
    (tmp_path / name).write_text('{"format": 1000}')
    with pytest.raises(NewerFormat, match=name):
        read(tmp_path)
