"""Backups, copied keys, mixed versions, `doctor` and `top`."""

import fcntl
import json
import os
import pty
import shutil
import signal
import struct
import sys
import termios

import pytest

from harness import programs
from harness.lab import Member, with_own_disk
from harness.waiting import until
from harvester.membership import enrolment
from harvester.model import Role
from harvester_agent import identity
from harvester_agent.runner import workspace
from harvester_checkpoint.store import disk
from harvester_coordinator.storage import backup


def patched(code):
    return (sys.executable, "-c", f"{code}\nimport harvester.__main__")


def findings(member, **options):
    doctor = member.start(*options.get("program", (sys.executable, "-m", "harvester")), "doctor", "--json")
    found = {each["check"]: each for each in json.loads(doctor.out)} if doctor.code in (0, 1) else {}
    assert doctor.code == (not all(each["ok"] for each in found.values())), doctor.err
    assert all(each["ok"] != bool(each["cure"]) for each in found.values())
    return {check: each["detail"] for check, each in found.items() if not each["ok"]}


@pytest.mark.full
def test_a_pool_is_restored_from_a_backup_of_its_live_coordinator(lab):
    programs.install(lab, programs.SAVABLE)
    first = lab.server("first")
    done = lab.admin.submit("sh", "-c", "echo kept")
    lab.await_job(done, "done")
    job = lab.admin.submit("--env", "HOLD_ON=first,second", "--checkpoint-every", "200ms", "job.py")
    lab.await_output(job, "step 9")
    lab.await_checkpoints(job, 2)
    lab.admin.do("backup", lab.root / "copy")
    assert "not empty" in lab.admin.harvester("backup", lab.root / "copy").refusal()

    second = lab.server("second")  # The pool goes on, and issues an attempt that the copy knows nothing of.
    first.do("pause")
    until(lambda: len(lab.route(job)) == 2)
    lab.admin.daemon.stop(signal.SIGKILL)
    disk.remove(lab.admin.folder.path)
    (lab.root / "copy").rename(lab.admin.folder.path)
    lab.restart_coordinator()
    assert second.daemon.code == 1 and "never enrolled" in second.daemon.err
    lab.server("third")

    assert programs.outcome(lab, job) == programs.undisturbed(lab, programs.SAVABLE)
    assert lab.admin.do("logs", done) == "kept\n"


def test_no_file_is_collected_while_a_backup_runs(pool, monkeypatch):
    pool.write({"data": "needed"})
    pool.await_job(job := pool.admin.submit("true"), "done")
    chunks = {path.name for path in pool.admin.folder.path.glob("coordinator/chunks/*/*")}
    copy_records = backup._copy_records

    def copy_and_then_forget(*places):
        count = copy_records(*places)
        pool.admin.do("forget", job)
        pool.admin.remote_run("true", cwd=pool.shared_folder()).finish()
        return count

    monkeypatch.setattr(backup, "_copy_records", copy_and_then_forget)
    backup.back_up(pool.admin.folder, pool.root / "copy")

    assert chunks <= {path.name for path in pool.root.glob("copy/coordinator/chunks/*/*")}
    pool.admin.do("forget", "last")
    until(lambda: not chunks & {path.name for path in pool.admin.folder.path.glob("coordinator/chunks/*/*")})


def test_a_second_machine_with_the_same_key_is_refused_and_disturbs_nothing(pool):
    programs.install(pool, programs.UNSAVABLE)
    job = pool.admin.submit("--env", "HOLD_ON=a", "job.py")
    pool.await_output(job, "step 9")
    (twin := Member(pool, "twin")).folder.make()
    shutil.copy(pool.agents["a"].folder.membership_file, twin.folder.path)

    assert "a, is running with this same key" in twin.harvester("agent", "--dedicated").finish(1).err

    pool.open_gate(pool.agents["a"])
    pool.await_job(job, "done")
    assert pool.route(job) == [("a", "exit")]


@pytest.mark.full
def test_an_agent_that_comes_back_after_a_power_cut_is_no_twin(pool):
    """Stopped, it keeps its connection open, as a dead machine's stays open."""
    pool.agents["a"].daemon.send(signal.SIGSTOP)
    (again := Member(pool, "again")).folder.make()
    shutil.copy(pool.agents["a"].folder.membership_file, again.folder.path)
    again.harvester("agent", "--dedicated")
    pool.admin.remote_run("true").finish()


def test_a_cloned_disk_enrols_anew_or_says_why_it_cannot(lab):
    token = enrolment.invite(lab.admin.folder.membership(), Role.AGENT, "desk", 600)
    original = enrolment.join((clone := Member(lab, "desk-2")).folder, token)
    identity.remember(clone.folder, token, elsewhere := identity.Fingerprint("another", frozenset()))
    lab.run_agent(clone, "--dedicated").daemon.stop()
    assert clone.folder.membership().public_key != original.public_key
    lab.run_agent(clone, "--dedicated").daemon.stop()

    identity.remember(clone.folder, token, elsewhere)
    lab.admin.do("revoke", str(token))
    assert "copy of another machine's" in clone.harvester("agent").refusal()


def test_an_agent_of_another_protocol_names_the_side_and_waits(lab):
    for name, version, side in (("old", 0, "this machine"), ("new", 99, "the coordinator")):
        agent = lab.enrol(name, Role.AGENT)
        daemon = agent.start(
            *patched(f"from harvester.protocol import codec; codec.PROTOCOL = {version}"),
            "agent",
            "--dedicated",
        )
        until(lambda daemon=daemon, side=side: f"upgrade {side}" in daemon.err)
        assert f"upgrade {side}" in agent.status().connection and not agent.status().connected


@pytest.mark.full
def test_doctor_calls_a_machine_by_the_name_that_its_agent_was_given(lab):
    agent = lab.enrol("joined", Role.AGENT)
    agent.name = "desk"
    lab.run_agent(agent, "--dedicated", "--name", "desk")
    assert "connection  desk reaches" in agent.do("doctor")


@pytest.mark.full
def test_doctor_finds_each_fault_and_gives_a_cure(lab):
    assert set(findings(Member(lab, "stranger"))) == {"agent", "connection"}
    assert findings(user := lab.enrol("ada")) == {}
    skewed = patched("import time; real = time.time; time.time = lambda: real() + 3600")
    assert "1h ahead" in findings(user, program=skewed)["clock"]

    desk = lab.desktop("desk")
    assert set(findings(desk)) == {"tray"}
    desk.screen.close()
    lab.admin.daemon.stop()
    until(lambda: set(findings(desk)) == {"tray", "sensors", "connection"})


def test_doctor_finds_a_full_disk_and_a_lack_of_walls(lab):
    agent = lab.enrol("desk", Role.AGENT)
    *wrapper, _ = with_own_disk(workspace.ROOT)
    without_accounts = ("unshare", "--user", "--map-root-user")  # Real root could still use one as a wall.
    fill = """
from harvester_agent.supervisor import restrictions
restrictions.LANDLOCK_ABI_MIN = 99
open("/var/tmp/ballast", "wb").write(bytes(62 << 20))
"""
    program = (*without_accounts, *wrapper, *lab.without_programs("bwrap")[:2], *patched(fill))
    assert set(findings(agent, program=program)) == {"agent", "isolation", "disk"}


@pytest.mark.full
def test_top_follows_a_move_and_shows_each_user_their_own(lab):
    programs.install(lab, programs.SAVABLE)
    first = lab.server("first")
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    top = lab.admin.harvester("top", stdout=terminal, env={"TERM": "xterm"})
    job = lab.admin.submit("--name", "[red]\x1b]0;x", "--env", "HOLD_ON=first,second", "job.py")
    lab.await_output(job, "step 9")
    lab.server("second")
    first.do("pause")

    seen = bytearray()
    until(lambda: seen.extend(os.read(screen, 1 << 16)) or b"first  second  owner  kept" in seen)
    assert rb"[red]\x1b]0;x" in seen and b"machines: 1 available, 1 paused" in seen
    assert top.stop(signal.SIGINT) == 0
    others = lab.enrol("bob").json("top")
    assert (len(others["machines"]), others["jobs"], others["moves"]) == (2, [], [])
    os.close(screen)
    os.close(terminal)
