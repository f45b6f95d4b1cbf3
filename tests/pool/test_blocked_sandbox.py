"""What the installer plans and `doctor` says where bubblewrap is blocked, as Ubuntu's AppArmor does."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from harness.conda import Server
from harness.index import Index
from harness.lab import Member
from harvester.membership import enrolment
from harvester.model import Role


@pytest.fixture
def blocked(lab):
    """These variables put a `bwrap` that always fails first on the PATH of any account."""
    folder = Path(tempfile.mkdtemp())
    lab.cleanup.callback(shutil.rmtree, folder)
    folder.chmod(0o755)
    (folder / "bwrap").symlink_to(shutil.which("false"))
    return {"PATH": f"{folder}{os.pathsep}{lab.env['PATH']}"}


def test_the_installer_plans_the_account_level_only_if_bubblewrap_fails(lab, blocked):
    token = enrolment.invite(lab.admin.folder.membership(), Role.AGENT, None, 600)
    technician = Member(lab, "technician")
    usual = technician.do("install", token, "--dry-run")
    assert "User=harvester" in usual and "harvester-guest" not in usual
    fallback = technician.do("install", token, "--dry-run", env=blocked)
    assert '"--isolation" "account"' in fallback and "-- harvester-guest" in fallback
    assert "User=" not in fallback


@pytest.mark.parametrize("level", ["landlock", "none"])
def test_doctor_never_calls_a_weak_sandbox_ok(lab, level):
    agent = lab.server("a", "--isolation", level)
    assert f"warn  isolation   {level}, as the admin chose" in agent.do("doctor")


@pytest.mark.full
def test_doctor_does_not_call_a_machine_ok_that_lends_nothing(lab):
    mirror = Server(lab.root / "mirror", lab.cleanup)
    mirror.channel("conda-forge")
    agent = lab.server("a", "--package-index", Index(lab).url, "--conda-mirror", mirror.url)
    assert "warn" not in agent.do("doctor")
    lab.admin.do("drain", "a")
    lab.await_machine("a", "draining")
    agent.do("pause")
    told = agent.do("doctor")
    assert "warn  agent       a: paused" in told and "warn  lending     the admin has drained" in told

    agent.do("resume")
    lab.admin.do("drain", "a", "--undo")
    agent.daemon.stop()
    (agent.folder.path / "agent/rules.json").write_text("{")
    lab.run_agent(agent, "--dedicated", state="paused")
    assert "FAIL  rules" in agent.start("harvester", "doctor").finish(1).out


def test_doctor_fails_a_fallback_to_a_weak_sandbox(lab, blocked):
    def isolation(agent, env):
        doctor = agent.start(*as_an_ordinary_account, "doctor", "--json", env=env)
        return next(each for each in json.loads(doctor.finish(1).out) if each["check"] == "isolation")

    as_an_ordinary_account = ("unshare", "--map-user=1000", "--map-group=1000", "harvester")
    agent = lab.enrol("a", Role.AGENT)
    (agent.folder.path / "config.toml").write_text("dedicated = true")
    assert isolation(agent, {})["ok"]
    found = isolation(agent, blocked)
    assert not found["ok"] and "landlock" in found["detail"] and "harvester install" in found["cure"]
