"""Presets, a site's own policy and `--on auto`, with real processes."""

import sys

import pytest

from harness import programs
from harness.lab import BIN

LAST_NAME = """
from harvester_coordinator.policies import Location

class LastName(Location):
    def cost(self, need, machine):
        return -ord(machine.name[0])

class Broken:
    def __init__(self, tuning): ...
"""
AT_A_LOAD = """
import collections, psutil, sys
times = collections.namedtuple("times", "user system")(float(sys.argv.pop(1)), 0)
psutil.cpu_times_percent = lambda _: times
from harvester.cli.remote_run import main
main()
"""


@pytest.mark.full
@pytest.mark.parametrize(
    ("preset", "way"),
    [
        ("v", "precopy"),
        *(pytest.param(name, "disk", marks=pytest.mark.full) for name in ("sprite", "condor")),
    ],
)
def test_a_preset_runs_and_moves_a_job(bare_lab, preset, way):
    lab = bare_lab
    (lab.admin.folder.make() / "config.toml").write_text(f'preset = "{preset}"\n')
    lab.coordinator()
    lab.server("first")
    programs.install(lab, programs.SAVABLE)
    job = lab.admin.submit("--env", "HOLD_ON=first", "job.py")
    lab.await_output(job, "step 9")
    lab.server("second")
    lab.admin.do("migrate", job)
    assert programs.outcome(lab, job) == programs.undisturbed(lab, programs.SAVABLE)
    assert [move.way for move in lab.job(job).moves] == [way]


def test_a_site_adds_a_policy_through_an_entry_point(bare_lab):
    lab, added = bare_lab, bare_lab.root / "added"
    (info := added / "ours-1.dist-info").mkdir(parents=True)
    (added / "ours.py").write_text(LAST_NAME)
    (info / "METADATA").write_text("Name: ours\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[harvester.location]\nLast = ours:LastName\nbroken = ours:Broken\n"
    )
    program = ("env", f"PYTHONPATH={added}", BIN / "harvester")
    for name, told in (("Lost", "did you mean Last?"), ("broken", "not a subclass of Location")):
        assert told in lab.admin.start(*program, "coordinator", "--location", name).refusal()
    lab.coordinator("--location", "Last", program=program)
    for name in ("a", "z"):
        lab.server(name)
    assert lab.admin.remote_run("sh", "-c", "echo $HARVESTER_MACHINE").finish().out == "z\n"


def test_on_auto_stays_on_a_quiet_machine_and_leaves_a_busy_one(pool):
    """The load is a stand-in, since other tests run beside this one."""

    def run(load, *flags):
        words = ("--on", "auto", *flags, "sh", "-c", "echo $HARVESTER_MACHINE | tee where")
        return pool.admin.start(sys.executable, "-c", AT_A_LOAD, load, *words).finish()

    quiet = run(5)
    assert "runs here" in quiet.err and pool.read("where") == quiet.out != "a\n"
    assert pool.admin.json("jobs") == []
    busy = run(80)
    assert "80% busy" in busy.err and busy.out == "a\n"
    assert pool.await_job(run(5, "-d").out.strip(), "done").attempts[0].machine == "a"
