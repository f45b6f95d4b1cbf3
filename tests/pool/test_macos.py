"""The code for macOS, against fakes: see harness/fake_macos.py. None of this has met a real Mac."""

import os
import plistlib
import shutil
import signal
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from harness import programs
from harness.lab import Member
from harness.programs import are_frozen
from harness.waiting import until
from harvester.membership import enrolment
from harvester.model import Role

MAC = (sys.executable, "-P", Path(__file__).parents[1] / "harness/fake_macos.py")
QUICK = ("--isolation", "none", "--idle-after", "1s", "--max-load", "1000", "--sensors", "macos")
LAUNCHCTL = """
import os, pathlib, plistlib, signal, subprocess, sys
verb, target = sys.argv[1], pathlib.Path(sys.argv[-1])
record = pathlib.Path(os.environ["FAKE_MAC"], target.name.removesuffix(".plist"))
if verb == "bootstrap":
    job = plistlib.loads(target.read_bytes())
    with open(job["StandardErrorPath"], "a") as log:
        variables = os.environ | job["EnvironmentVariables"]
        daemon = subprocess.Popen(job["ProgramArguments"], env=variables, stdout=log, stderr=log)
    record.write_text(str(daemon.pid))
elif verb == "bootout":
    os.kill(int(record.read_text()), signal.SIGTERM)
else:
    sys.exit(not pathlib.Path("/proc", record.read_text(), "cmdline").read_bytes())
"""


@pytest.fixture
def mac(lab):
    folder = Path(tempfile.mkdtemp())  # A socket's path must be short there.
    lab.cleanup.callback(shutil.rmtree, folder)
    for name in ("input", "console", "assertions"):
        (folder / name).touch()
    for name, script in (("pmset", f"cat {folder}/assertions"), ("caffeinate", f"touch {folder}/awake")):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    lab.env |= {"FAKE_MAC": str(folder), "PATH": f"{folder}:{lab.env['PATH']}"}
    return folder


@pytest.mark.full
def test_a_watcher_sees_input_and_a_film_and_a_job_moves(lab, mac):
    programs.install(lab, programs.SAVABLE)
    desk = lab.enrol("desk", Role.AGENT)
    (mac / "home").symlink_to(desk.folder.path)
    desk.env["HARVESTER_HOME"] = str(mac / "home")
    desk.start(*MAC, "watch", env={"FAKE_LOGIN": "1"})
    lab.run_agent(desk, *QUICK, "--save-after", "1h", program=MAC)
    job = lab.admin.submit("sh", "-c", "(sleep 600 &); sleep 600 & echo ready; wait")  # One is an orphan.
    lab.await_output(job, "ready")
    family = until(lambda: len(found := desk.guests()) == 3 and found)
    assert {os.sched_getscheduler(each.pid) for each in family} == {os.SCHED_BATCH}
    until((mac / "awake").exists)

    until(lambda: (mac / "input").touch() or are_frozen(family))
    (mac / "assertions").write_text("Assertion status system-wide:\n   PreventUserIdleDisplaySleep    1\n")
    until(lambda: "keeps the screen on" in desk.status().reason)
    (mac / "assertions").write_text("Assertion status system-wide:\n   PreventUserIdleDisplaySleep    0\n")
    lab.admin.do("cancel", job)
    until(lambda: not desk.guests())

    job = lab.admin.submit("--env", "HOLD_ON=desk", "job.py")
    lab.await_output(job, "step 9")
    assert desk.daemon.stop(signal.SIGTERM) == 0
    desk.start_daemon(*MAC, "agent", *QUICK, "--name", "renamed")
    assert programs.outcome(lab, job) == programs.undisturbed(lab, programs.SAVABLE)
    assert lab.route(job) == [("desk", "shutdown"), ("renamed", "exit")]


def test_the_plan_has_sound_launchd_files_and_needs_the_explicit_setting(lab, mac):
    token = enrolment.invite(lab.admin.folder.membership(), Role.AGENT, None, 600)
    install = (*MAC, "install", token, "--dry-run")
    technician = Member(lab, "technician")
    assert "--isolation none" in technician.start(*install).refusal()

    plan = technician.start(*install, "--isolation", "none").finish().out
    texts = (part.partition("</plist>")[0] + "</plist>" for part in plan.split(".plist\n")[1:4])
    agent, watch, tray = (plistlib.loads(textwrap.dedent(text).encode()) for text in texts)
    assert (agent["UserName"], agent["ProgramArguments"][-2:]) == ("_harvester", ["--stop-within", "18s"])
    assert [(each["LimitLoadToSessionType"], each["ProgramArguments"][1]) for each in (watch, tray)] == [
        ("Aqua", "watch"),
        ("Aqua", "tray"),
    ]
    assert "launchctl bootstrap system /Library/LaunchDaemons/org.harvester.agent.plist" in plan


@pytest.mark.full
def test_installing_again_restarts_a_launchd_job_only_for_a_change(lab, mac):
    (mac / "launchctl").write_text(f"#!{sys.executable}\n{LAUNCHCTL}")
    (mac / "launchctl").chmod(0o755)
    home = {"HOME": str(mac)}

    def install(*flags):
        return lab.start("install", *MAC, "install", "--user", *flags, env=home).finish().err

    def running():
        return int((mac / "org.harvester.coordinator").read_text())

    flags = ("--coordinator", "--listen", "127.0.0.1:0")
    try:
        install(*flags)
        first = running()
        assert "nothing was changed" in install(*flags)
        assert running() == first
        install("--quota", "1G")
        assert running() != first
    finally:
        lab.start("uninstall", *MAC, "uninstall", "--user", "--coordinator", env=home).finish()


@pytest.mark.parametrize(("levels", "cpus"), [(2, 5), (1, os.cpu_count())], ids=["apple", "intel"])
def test_only_the_cores_that_guests_can_use_are_offered(lab, mac, levels, cpus):
    answers = f"hw.nperflevels) echo {levels};; hw.perflevel0.*) echo 9;; hw.perflevel1.logicalcpu) echo 5;;"
    (mac / "sysctl").write_text(f"#!/bin/sh\ncase $2 in {answers} esac\n")
    (mac / "sysctl").chmod(0o755)
    desk = lab.enrol("desk", Role.AGENT)
    (mac / "home").symlink_to(desk.folder.path)
    desk.start(*MAC, "agent", *QUICK, env={"HARVESTER_HOME": str(mac / "home")})
    assert lab.await_machine("desk", None).cpus == cpus
