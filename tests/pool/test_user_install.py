"""`harvester install --user`, into a scratch home, with no systemd running."""

import configparser
import json
import os
import shlex
import sys

import pytest

from harness.lab import BIN
from harness.waiting import until
from harvester.membership import enrolment
from harvester.model import Role

SHARED_HOME = """
from harvester_agent.metrics import disk_space as space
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


def start_unit(lab, home, daemon):
    (unit := configparser.RawConfigParser(strict=False)).read(
        next(home.glob(f".config/systemd/user/default.target.wants/*{daemon}*"))
    )
    command, (variable,) = (
        shlex.split(unit["Service"][key].replace("%%", "%").lstrip(":"))
        for key in ("ExecStart", "Environment")
    )
    return lab.start(daemon, "env", variable, *command)


def start_as_systemd_would(lab, home):
    daemon = start_unit(lab, home, "agent")
    lab.await_machine("desk", "available")
    return daemon


@pytest.mark.full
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


@pytest.mark.full
def test_installing_again_restarts_only_the_service_that_has_changed(bare_lab):
    """Without a running systemd, the steps that the installer prints show what it would restart."""
    lab = bare_lab
    (home := lab.root / "ada").mkdir()

    def install(*flags):
        return lab.start("install", BIN / "harvester", "install", "--user", *flags, env={"HOME": str(home)})

    def rewritten_units(*flags):
        told = install(*flags).finish().err
        return [daemon for daemon in ("agent", "coordinator") if f"harvester-{daemon}.service" in told]

    def dates():
        return {path: path.lstat().st_mtime_ns for path in home.rglob("*")}

    flags = ("--peer", "--name", "desk", "--listen", "127.0.0.1:7461", "--cpus", "1", "--busy-programs", "a")
    assert rewritten_units(*flags) == ["agent", "coordinator"]
    before = dates()
    assert "nothing was changed" in install(*flags).finish().err
    assert dates() == before

    assert rewritten_units("--keep-awake") == ["agent"]
    top = home / ".local/share/harvester-installed"
    with open(top / "coordinator/config.toml", "a") as file:
        file.write("quota = '1G'\n")
    assert rewritten_units() == ["coordinator"]
    next(top.glob("program/lib/*/site-packages/harvester/version.py")).write_text("")
    assert "copy Harvester" in install("--dry-run").finish().out


@pytest.mark.full
def test_two_peers_make_a_pool_with_no_server(bare_lab):
    lab = bare_lab

    def do(desk, *words, program="harvester"):
        return lab.start(
            desk, BIN / program, *words, env={"HOME": str(lab.root / desk)}, cwd=lab.project
        ).finish()

    def install(desk, *token):
        (lab.root / desk).mkdir()
        flags = ("--name", desk, "--dedicated", "--listen", "127.0.0.1:0", "--preset", "v")
        do(desk, "install", "--user", "--peer", *token, *flags)
        coordinator = start_unit(lab, lab.root / desk, "coordinator")
        until(lambda: "listening" in coordinator.err)
        start_unit(lab, lab.root / desk, "agent")

    install("left")
    install("right", do("left", "invite", "--role", "coordinator", "--name", "right").out.strip())
    for home, desk in (("left", "right-desk"), ("right", "left")):
        ran = do(home, "--on", desk, "sh", "-c", "echo $HARVESTER_MACHINE", program="remote-run")
        assert ran.out == f"{desk}\n"
    members = {each["name"]: each["role"] for each in json.loads(do("right", "members", "--json").out)}
    assert members == {"admin": "admin", "left": "agent", "right": "coordinator", "right-desk": "agent"}


@pytest.mark.full
def test_what_is_refused_leaves_nothing(lab, home):
    spent = token(lab)
    lab.admin.do("revoke", spent)
    for words, told in (
        ([], "give an agent's TOKEN"),
        ([token(lab, Role.USER)], "only `harvester join`"),
        ([spent, "--idle-after", "5"], "not a duration"),
        ([spent, "--listen", "localhost:1"], "not installed here"),
        ([spent], "was revoked"),
        ([spent, "--peer"], "invite --role coordinator"),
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
