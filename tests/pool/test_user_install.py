"""`harvester install --user`, into a scratch home, with no systemd running."""

import configparser
import os
import shlex
import sys

import pytest

from harness.lab import BIN
from harvester.client import enrolment
from harvester.model import Role

SHARED_HOME = """
from harvester_agent.sensors import space
space.is_on_the_network = lambda _: True
import harvester.__main__
"""


@pytest.fixture
def home(lab):
    (folder := lab.root / "Ada's 100% $HOME").mkdir()
    lab.env["HOME"] = str(folder)
    return folder


def token(lab, role=Role.AGENT):
    return str(enrolment.invite(lab.admin.folder.membership(), role, "desk", 600))


def start_as_systemd_would(lab, home):
    (unit := configparser.RawConfigParser(strict=False)).read(
        next(home.glob(".config/systemd/user/default.target.wants/*"))
    )
    command, (variable,) = (
        shlex.split(unit["Service"][key].replace("%%", "%").lstrip(":"))
        for key in ("ExecStart", "Environment")
    )
    daemon = lab.start("desk", "env", variable, *command)
    lab.await_machine("desk", "available")
    return daemon


def test_installing_twice_keeps_all_state_and_uninstalling_leaves_nothing(lab, home):
    install = (BIN / "harvester", "install", "--user")
    assert "HARVESTER_HOME" in lab.start("plan", *install, token(lab), "--dry-run").finish().out
    assert not os.listdir(home)
    lab.start("install", *install, token(lab), "--dedicated", "--busy-programs", 'a"b').finish()
    daemon = start_as_systemd_would(lab, home)
    lab.admin.remote_run("true").finish()
    installed = home / ".local/bin/harvester"
    lab.start("rule", installed, "rules", "cpus", "1").finish()
    daemon.stop()

    with open(config := home / ".local/share/harvester-installed/agent/config.toml", "a") as file:
        file.write("grace = '1m'  # Ours.\n")
    lab.start("again", installed, "install", "--user", token(lab), "--keep-awake").finish()
    daemon = start_as_systemd_would(lab, home)
    rules = lab.start("rules", installed, "rules").finish().out.split()
    assert {'a"b', "1", "true"} <= set(rules) and "# Ours." in config.read_text()
    assert [member["name"] for member in lab.admin.json("members")] == ["admin", "desk"]

    daemon.stop()
    lab.start("uninstall", installed, "uninstall").finish()
    assert not os.listdir(home)


def test_what_is_refused_leaves_nothing(lab, home):
    spent = token(lab)
    lab.admin.do("revoke", spent)
    for words, told in (
        ([], "give an agent's TOKEN"),
        ([token(lab, Role.USER)], "only `harvester join`"),
        ([spent, "--idle-after", "5"], "not a duration"),
        ([spent, "--listen", "localhost:1"], "not installed here"),
        ([spent], "was revoked"),
    ):
        assert told in lab.start("install", BIN / "harvester", "install", "--user", *words).finish(1).err
        assert not os.listdir(home)


@pytest.mark.full
def test_with_a_home_on_the_network_the_state_is_on_the_local_disk(lab, home):
    """The kind of file system is a stand-in."""
    lab.start(
        "install", sys.executable, "-c", SHARED_HOME, "install", "--user", token(lab), "--dedicated"
    ).finish()
    try:
        daemon = start_as_systemd_would(lab, home)
        assert "desk: available" in lab.start("status", BIN / "harvester", "status").finish().out
        assert {path.suffix for path in home.rglob("*") if path.is_file()} == {".service", ".desktop"}
        daemon.stop()
    finally:
        lab.start("uninstall", BIN / "harvester", "uninstall").finish()
    assert not os.listdir(home)
