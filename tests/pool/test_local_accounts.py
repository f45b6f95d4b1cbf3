"""What each account on a desktop may do and see. The accounts are real, and a folder stands in for logind."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from harness.lab import BIN
from harness.namespaces import AS_AN_ORDINARY_ACCOUNT
from harness.waiting import until
from harvester.model import Role

ADA, BOB = 61001, 61002
AGENT = """
import pathlib, sys
from harvester_agent.sensors import login
login.SESSIONS = pathlib.Path(sys.argv.pop(1))
import harvester.__main__
"""
# The checkout and its Python may be closed to other accounts, so the command drops root only to connect.
COMMAND = """
import os, pathlib, sys
from harvester.ipc import transport
account, socket = int(sys.argv.pop(1)), pathlib.Path(sys.argv.pop(1))
def connect_as_the_account(_, connect=transport.connect):
    os.seteuid(account)
    try:
        return connect(socket)
    finally:
        os.seteuid(0)
transport.connect = connect_as_the_account
import harvester.__main__
"""
HIDING_GUEST = """
import os, socket, sys
os.chdir(sys.argv[1])
for _ in range(5):
    caller = socket.socket(socket.AF_UNIX)
    if os.fork() == 0:
        caller.connect("socket")
        os._exit(0)
    os.wait()
    caller.sendall(b'2 {"type": "SetRule", "name": "keep-awake", "value": "false"}\\n')
    print(caller.recv(4096).decode(), end="")
"""


class Desktop:
    def __init__(self, lab, *flags, state):
        assert os.getuid() == 0, "this takes root"
        self._folder = Path(tempfile.mkdtemp())
        self._folder.chmod(0o755)
        lab.cleanup.callback(shutil.rmtree, self._folder)
        self._sessions = self._folder / "sessions"
        self._sessions.mkdir()
        self.agent = lab.enrol("desk", Role.AGENT)
        program = (sys.executable, "-c", AGENT, self._sessions)
        lab.run_agent(self.agent, "--socket", self._folder / "socket", *flags, program=program, state=state)

    def log_in(self, account, name, seat="", kind="tty", active=1):
        facts = f"UID={account}\nUSER={name}\nCLASS=user\nTYPE={kind}\nSEAT={seat}\nACTIVE={active}\n"
        (self._sessions / str(account)).write_text(facts)

    def log_out(self, account):
        (self._sessions / str(account)).unlink()

    def run(self, account, *words):
        return self.agent.start(sys.executable, "-c", COMMAND, account, self._folder / "socket", *words)


def test_only_the_login_at_the_screen_or_root_pauses_and_clears(lab):
    desk = Desktop(lab, "--dedicated", state="available")
    desk.log_in(ADA, "ada", seat="seat0")
    desk.log_in(BOB, "bob")
    for words in (["pause"], ["clear"], ["rules", "cpus", "1"]):
        assert "screen, or root" in desk.run(BOB, *words).refusal()
    desk.log_in(BOB, "bob", seat="seat0", active=0)
    assert "screen, or root" in desk.run(BOB, "pause", "1h").refusal()
    assert desk.agent.status().state == "available"

    desk.run(ADA, "clear").finish()
    assert "until 20" in desk.run(ADA, "pause", "1h").finish().out
    assert lab.await_machine("desk", "paused").reason == "paused at the machine"
    assert "screen, or root" in desk.run(BOB, "resume").refusal()
    assert "available" in desk.run(0, "resume").finish().out


@pytest.mark.full
def test_a_student_who_pauses_and_logs_out_gives_a_shared_desktop_back(lab):
    desk = Desktop(lab, "--dedicated", "--shared-desktop", state="available")
    desk.log_in(ADA, "ada", seat="seat0")
    desk.run(ADA, "pause").finish()
    lab.await_machine("desk", "paused")
    desk.log_out(ADA)
    lab.await_machine("desk", "available")


@pytest.mark.full
def test_only_the_login_at_the_screen_or_root_learns_who_is_there_and_what_they_run(lab):
    desk = Desktop(lab, "--sensors", "logins", "--max-load", "1000", state=None)
    desk.log_in(ADA, "lovelace", seat="seat0", kind="x11")
    desk.log_in(BOB, "bob")
    until(lambda: "logins sensor cannot tell" in lab.machine("desk").reason)
    assert "lovelace" not in lab.admin.do("machines")
    assert desk.run(ADA, "doctor").finish(1).out.count("lovelace is at a desktop") == 2
    told = desk.run(BOB, "doctor").finish(1).out
    assert "lovelace" not in told and "log out and in again" in told

    program = lab.root / f"zoom-{os.getpid()}"
    shutil.copy(shutil.which("sleep"), program)
    lab.start("owners", program, "600")
    desk.run(ADA, "rules", "busy-programs", program.name).finish()
    until(lambda: lab.machine("desk").reason == "in use")
    assert f"running {program.name}" in desk.run(ADA, "status").finish().out
    told = desk.run(BOB, "status", "--json").finish().out
    assert '"in use"' in told and "zoom" not in told

    desk.run(ADA, "rules", "hours", "17:35-08:15").finish()
    until(lambda: "17:35" in desk.run(ADA, "status", "--json").finish().out)
    assert "17:35" not in desk.run(BOB, "status", "--json").finish().out


def test_a_guest_cannot_pass_for_the_agents_account_by_exiting_after_it_connects(lab):
    agent = lab.server("a", "--isolation", "none", program=(*AS_AN_ORDINARY_ACCOUNT, BIN / "harvester"))
    lab.write({"job.py": HIDING_GUEST})
    answers = lab.admin.remote_run("job.py", agent.folder.path / "agent").finish().out
    assert answers.count("a guest has no say") == 5
    assert agent.status().rules.keep_awake
    agent.do("rules", "keep-awake", "false")
    assert not agent.status().rules.keep_awake


@pytest.mark.full
def test_the_log_of_a_machine_for_every_account_does_not_say_what_its_owner_does(lab):
    desk = Desktop(lab, "--dedicated", "--busy-programs", psutil.Process().name(), state="owner")
    until(lambda: "owner: in use" in desk.agent.daemon.err, "the agent to log its state")
    assert "you are running" in desk.agent.status().reason and "you are" not in desk.agent.daemon.err
