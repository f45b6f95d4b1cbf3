"""The commands about people, against real coordinators and agents."""

import re
import signal

import pytest

from harness import programs
from harness.lab import Member
from harness.waiting import until
from harvester.membership import enrolment
from harvester.membership.member import MemberFolder
from harvester.membership.tokens import Token

pytestmark = pytest.mark.full


def joined(lab, name, token):
    (member := Member(lab, name)).do("join", token)
    return member


def states(member):
    return {each["name"]: each["state"] for each in member.json("members")}


def test_a_class_races_for_its_places_and_a_restart_adds_none(lab, monkeypatch):
    token = lab.admin.do("invite", "--role", "user", "--uses", "3", "--until", "90d").strip()
    unlucky = Member(lab, "unlucky")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(MemberFolder, "save", lambda *_: 1 / 0)  # It dies after the coordinator has answered.
        enrolment.join(unlucky.folder, Token.parse(token))
    students = [Member(lab, f"student{number}") for number in range(4)]
    runs = [student.harvester("join", token) for student in students]
    assert sorted(run.code for run in runs) == [0, 0, 1, 1]

    lab.admin.daemon.stop(signal.SIGKILL)
    lab.restart_coordinator()
    unlucky.do("join", token)
    assert "all of the 3" in Member(lab, "late").harvester("join", token).refusal()
    (view,) = lab.admin.json("invitations")
    assert len(set(view["used_by"])) == 3 and "3 of 3" in lab.admin.do("invitations")

    lab.admin.do("extend", view["id"], "2001-01-31")
    assert "membership ended on 2001-01-31 23:59:59" in unlucky.harvester("jobs").refusal()
    lab.admin.do("extend", unlucky.folder.membership().name, "never")
    unlucky.do("jobs")


def test_a_person_keeps_a_running_job_through_a_suspension_and_a_lost_key(pool):
    programs.install(pool, programs.SAVABLE)
    ada = pool.enrol("ada")
    job = ada.submit("--env", "HOLD_ON=a", "job.py")
    pool.await_output(job, "step 9")
    laptop = joined(pool, "laptop", ada.do("devices", "--add", "laptop"))
    assert [each["name"] for each in laptop.json("devices")] == ["first", "laptop"]

    pool.admin.do("suspend", "ada", "--reason", "a mistake")
    assert "suspended by admin (a mistake)" in laptop.harvester("exec", job, "--", "true").refusal()
    assert "suspended by admin" in ada.remote_run("true").refusal()
    pool.await_job(job, "held")
    token = pool.admin.do("replace-key", "ada")
    pool.admin.daemon.stop(signal.SIGKILL)
    pool.restart_coordinator()
    assert "was revoked" in laptop.harvester("jobs").refusal()
    new = joined(pool, "new", token)
    assert "suspended" in new.do("why", job)

    pool.admin.do("drain", "a")
    pool.server("b")
    pool.admin.do("suspend", "ada", "--undo")
    assert "brought back 1 file" in new.harvester("wait", job).finish(7).err
    assert programs.outcome(pool, job) == programs.undisturbed(pool, programs.SAVABLE)


def test_a_second_admin_runs_another_site_from_their_own_machine(lab):
    physics = lab.site("physics", "--gossip-every", "500ms")
    bea = joined(lab, "bea", lab.admin.do("invite", "--role", "admin", "--name", "bea"))
    assert "its own HARVESTER_HOME" in bea.harvester("coordinator").refusal()
    sam = joined(lab, "sam", bea.do("invite", "--role", "user", "--name", "sam", "--via", "physics"))
    until(lambda: "sam" in states(bea), "the gossip to bring sam")
    bea.do("suspend", "sam")
    assert "suspended by bea" in sam.remote_run("true").refusal()

    unused = bea.do("invite", "--role", "agent")
    (listed,) = (each for each in bea.json("invitations") if each["state"] == "open")
    bea.do("invitations", "--close", listed["id"])
    assert "was revoked" in Member(lab, "desk").harvester("join", unused).refusal()

    bea.do("revoke", "sam")
    lab.admin.do("revoke", "bea")
    until(lambda: states(physics)["sam"] == states(physics)["bea"] == "revoked", "both revocations")


def test_a_reinstalled_machine_is_its_old_self_at_home_and_to_a_site_that_borrows_it(lab):
    physics = lab.site("physics", "--gossip-every", "500ms")
    token = lab.admin.do("invite", "--role", "agent")
    old = lab.run_agent(joined(lab, "desk", token), "--dedicated", "--name", "desk")
    lab.admin.do("reserve", "admin", "--machines", "desk", "--start", "5d", "--for", "1h")
    old.daemon.stop()
    lab.await_machine("desk", "lost")

    new = joined(lab, "wiped", token)
    new.start_daemon(*old.daemon_argv)
    lab.await_machine("desk", "available")
    assert set(states(lab.admin)) == {"admin", "physics", "desk"}
    assert re.search(r"\bdesk\b", lab.admin.do("reservations"))
    old.start_daemon()
    assert old.daemon.code == 1 and "has taken desk's place" in old.daemon.err
    assert physics.remote_run("sh", "-c", "echo $HARVESTER_MACHINE").finish().out == "desk\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_machine_that_is_wiped_and_joins_at_once_has_its_old_place(lab, number):
    token = lab.admin.do("invite", "--role", "agent")
    old = lab.run_agent(joined(lab, "desk", token), "--dedicated", "--name", "desk")
    lab.admin.do("label", "desk", "room-1")
    old.daemon.stop(number)

    new = joined(lab, "wiped", token)
    new.start_daemon(*old.daemon_argv)
    until(lambda: "in its old place" in lab.admin.do("audit"), "the reinstall to be recorded")
    assert lab.admin.remote_run("sh", "-c", "echo $HARVESTER_MACHINE").finish().out == "desk\n"
    assert [(each["name"], each["labels"]) for each in lab.admin.json("machines")] == [("desk", ["room-1"])]
