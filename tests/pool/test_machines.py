"""The admin's commands for machines, central settings and alerts, with real daemons."""

import json
import signal
from pathlib import Path

import pytest

from harness import webhook
from harness.lab import with_own_disk
from harness.waiting import until
from harvester.model import Role

pytestmark = pytest.mark.full


def said(member, *words, code=0):
    return member.harvester(*words).finish(code).err


def test_a_setting_spares_guests_outlasts_restarts_and_reaches_a_machine_that_was_off(lab):
    admin = lab.admin
    first, second = lab.server("pc1", "--cpus", "2"), lab.server("pc2", "--cpus", "2")
    assert "pc* matches 2 machines: pc1, pc2" in said(admin, "label", "pc*", "room")
    job = admin.submit("--cpus", "2", "--on", "pc1", "--require", "'room' in labels", "sleep", "600")
    lab.await_job(job, "running")
    second.daemon.stop()

    told = said(admin, "config", "set", "cpus", "1", "--label", "room")
    assert "applied on 1 machine (pc1)" in told and "pending on 1 machine (pc2)" in told
    warning, summary, *outcomes = said(admin, "config", "set", "grace", "1d").splitlines()
    assert "machines will use 30m" in warning and "will not apply everywhere" in summary
    assert "limited on 1 machine (pc1)" in outcomes[0]
    assert "only at the machine" in admin.harvester("config", "set", "isolation", "none").refusal()
    assert "no further than 30m" in admin.do("config", "show")
    assert (lab.machine("pc1").cpus, lab.job(job).state, lab.route(job)) == (1, "running", [("pc1", None)])

    admin.daemon.stop()
    first.daemon.stop(signal.SIGKILL)
    first.start_daemon()
    until(lambda: "trying again" in first.daemon.err, "the agent to start without its coordinator")
    assert first.status().rules.cpus == 1
    lab.restart_coordinator()
    assert lab.machine("pc2").last_contact
    second.start_daemon()
    until(lambda: lab.machine("pc2").cpus == 1, "the machine that was off to catch up")
    admin.do("config", "unset", "cpus", "--label", "room")
    until(lambda: lab.machine("pc1").cpus == lab.machine("pc2").cpus == 2, "their own values to apply")


def test_a_desktop_takes_a_new_quiet_time_and_still_sees_its_owner(lab):
    desk = lab.desktop("desk")
    assert "applied" in said(lab.admin, "config", "set", "idle-after", "1h")
    desk.screen.press_key()
    lab.await_machine("desk", "owner")
    findings = lab.admin.do("doctor", "desk")
    assert "desk: owner" in findings and "you are" in desk.status().reason and "you are" not in findings
    assert "no further than 2s" in said(lab.admin, "config", "set", "idle-after", "0")
    lab.await_machine("desk", "available")


def test_commands_take_a_label_and_doctor_asks_machines_of_any_site(lab):
    admin = lab.admin
    lab.site("physics")
    lab.server("far", "--share", str(lab.root / "missing"), via="physics")
    lab.server("near").daemon.stop()
    admin.do("label", "*", "room")
    until(lambda: lab.machine("far").labels and lab.machine("far").failing_checks, "news of far")
    listed = [(each["name"], each["failing_checks"]) for each in admin.json("machines", "room")]
    assert listed == [("far", ["disk"]), ("near", [])]
    assert "no machine matches" in admin.harvester("drain", "x*").refusal()
    assert "applied on 1 machine (far)" in said(admin, "config", "set", "grace", "1m")

    findings = json.loads(admin.harvester("doctor", "room", "--json").finish(1).out)
    failures = {each["machine"]: each["detail"] for each in findings if not each["ok"]}
    assert "is missing or closed" in failures["far"] and "its agent was stopped" in failures["near"]
    assert "takes the pool's admin" in lab.enrol("ada").harvester("doctor", "near").refusal()

    assert said(admin, "drain", "room").count("is draining") == 2
    assert "matches 1 machine: near" in said(admin, "reserve", "admin", "--machines", "n*", "--for", "1h")
    assert "--yes" in said(admin, "revoke", "room", code=1)
    assert not any(each["revoked"] for each in admin.json("members"))
    admin.do("revoke", "*", "--yes")
    assert {each["name"] for each in admin.json("members") if each["revoked"]} == {"far", "near"}


def test_the_admin_is_told_of_a_lost_machine_and_of_full_disks_and_of_their_recovery(bare_lab):
    lab = bare_lab

    def fill(member, folder):
        filler = Path(f"/proc/{member.daemon.process.pid}/root{folder}/filler")
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(65 << 20))
        return filler

    def await_alerts(*texts):
        until(lambda: all(text in str(web.posts) for text in texts), f"alerts with {texts}")

    with webhook.serve() as web:
        flags = ("--lost-after", "4s", "--alert", f"http://{web.address}/hook")
        lab.coordinator(*flags, program=with_own_disk(data := lab.admin.folder.path / "coordinator"))
        lost, stopped = lab.server("lost"), lab.server("stopped")
        full = lab.enrol("full", Role.AGENT)
        lab.run_agent(full, "--dedicated", program=with_own_disk(Path("/var/tmp")))
        stopped.daemon.stop()
        lost.daemon.send(signal.SIGSTOP)
        agents_filler = fill(full, "/var/tmp")
        await_alerts("sleeping: lost", "fault of a disk: full")
        own_filler = fill(lab.admin, data)
        await_alerts("disk is running low: admin")
        own_filler.unlink()
        agents_filler.unlink()
        lost.daemon.send(signal.SIGCONT)
        await_alerts("Back: lost", "in order again: full", "has room again")
        assert "stopped" not in str(web.posts)
