"""Programs that follow the docs of release 5428530 still work. These tests pass against that release too."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from harness import programs
from harness.lab import BIN
from harness.systems import SYSTEMS

CASES = Path(__file__).with_name("cases")
NUMBER = int | float
ATTEMPT = {"machine": str, "ended_by": str | None, "checkpoints": int}
MOVE = {"source": str, "destination": str, "way": str, "rounds": int, "bytes": int}
MOVE |= {"downtime_s": NUMBER | None}
JOB = {"id": str, "name": str, "user": str, "state": str, "reason": str, "exit_code": int | None}
JOB |= {"submitted_at": NUMBER, "tasks": dict, "attempts": [ATTEMPT], "moves": [MOVE]}
JOB |= {"checkpoint_method": str, "image": str | None}
WHY = {"id": str, "state": str, "reason": str, "machines": dict, "history": [str], "place": int | None}
WHY |= {"starts_in_s": NUMBER | None}
USER = {"name": str, "group": str | None, "share": NUMBER, "usage": NUMBER, "recent_usage": NUMBER}
USER |= {"running": int, "waiting": int, "cpu_hours": NUMBER, "lost_cpu_hours": NUMBER}
RESERVATION = {"id": str, "holder": str, "machines": [str], "start": NUMBER, "end": NUMBER}
MACHINE = {"name": str, "state": str, "reason": str, "guests": int, "cpus": int, "memory_bytes": int}
MACHINE |= {"os": str, "arch": str, "python": str, "dedicated": bool, "isolation": str, "network": bool}
MACHINE |= {"gpus": int, "shares": list, "version": str, "site": str, "age_s": NUMBER}
MACHINE |= {"votes": int, "outvoted": int}
SITE = {"name": str, "state": str, "address": str, "cpus": int, "busy_cpus": int, "waiting_cpus": int}
SITE |= {"lent_cpus": int, "borrowed_cpus": int, "age_s": NUMBER | None}
MEMBER = {"name": str, "role": str, "revoked": bool, "key": str}
RULES = {"hours": str, "on_battery": bool, "cpus": int, "memory_bytes": int, "busy_programs": list}
RULES |= {"keep_awake": bool}
GUEST = {"job": str, "user": str, "name": str, "state": str}
STATUS = {"name": str, "state": str, "reason": str, "guests": [GUEST], "connected": bool}
STATUS |= {"connection": str, "hours_given": NUMBER, "rules": RULES}
FINDING = {"check": str, "ok": bool, "detail": str, "cure": str}
RECENT_MOVE = {"job": str, "source": str, "destination": str, "cause": str, "resumed": bool, "ago_s": NUMBER}
TOP = {"machines": [MACHINE], "counts": dict, "jobs": [JOB], "moves": [RECENT_MOVE]}
VERDICT = {"verdict": str, "moves": int, "reason": str, "stdout": str}
REPLAY = {"jobs": int, "mean_bounded_slowdown": NUMBER, "mean_wait_s": NUMBER, "max_wait_s": NUMBER}
REPLAY |= {"utilization": NUMBER}
RUN = REPLAY | {"choice": str, "load": NUMBER, "unfinished": int, "evictions": int, "messages": int}


def check_shape(value, shape, where):
    """A shape is a type, a dict of the fields that must be there, or a list of its elements' shape."""
    if isinstance(shape, dict):
        for field, inner in shape.items():
            assert field in value, f"{where} has no {field}"
            check_shape(value[field], inner, f"{where}.{field}")
    elif isinstance(shape, list):
        assert isinstance(value, list) and value, f"{where} has no element to check"
        for element in value:
            check_shape(element, shape[0], where)
    else:
        assert isinstance(value, shape), f"{where} is {value!r}"


def test_the_json_of_a_pool_has_every_field(lab):
    lab.server("first")
    programs.install(lab, programs.SAVABLE)
    job = lab.admin.submit("--env", "HOLD_ON=first,second", "job.py")
    lab.await_output(job, "step 9")
    agent = lab.server("second")
    lab.admin.do("migrate", job, "--wait")
    assert lab.job(job).moves[0].downtime_s is not None, "the job has loaded its checkpoint"
    assert f"by the {lab.job(job).checkpoint_method} method" in lab.admin.do("show", job)
    lab.admin.do("reserve", "admin", "--machines", "first", "--start", "1d", "--for", "1h")

    for command, shape in {
        ("show", job): JOB,
        ("jobs",): [JOB],
        ("why", job): WHY,
        ("users",): [USER],
        ("reservations",): [RESERVATION],
        ("machines",): [MACHINE],
        ("sites",): [SITE],
        ("members",): [MEMBER],
        ("top",): TOP,
    }.items():
        check_shape(lab.admin.json(*command), shape, command[0])
    check_shape(agent.json("status"), STATUS, "status")
    check_shape(agent.json("rules"), RULES, "rules")
    doctor = agent.harvester("doctor", "--json")
    assert doctor.code in (0, 1), doctor.err
    check_shape(json.loads(doctor.out), [FINDING], "doctor")

    shown = lab.admin.json("show", job)
    assert shown["tasks"] == {"running": 1}
    assert [attempt["ended_by"] for attempt in shown["attempts"]] == ["migrate", None]


def test_the_executor_and_the_joblib_back_end_take_every_option(bare_lab):
    lab = bare_lab
    (lab.admin.folder.make() / "config.toml").write_text("[resources]\nsolver = 1\n")
    lab.coordinator()
    lab.server("a")
    shutil.copy(CASES / "python_names.py", lab.project)
    assert lab.admin.start(sys.executable, "python_names.py").finish().out == "right\n"


@pytest.mark.full
def test_the_dask_cluster_takes_every_argument(lab):
    installed = SYSTEMS / "dataflow/bin"
    lab.server("a", "--allow-network", program=(installed / "harvester",))
    shutil.copy(CASES / "dask_names.py", lab.project)
    assert lab.admin.start(installed / "python", "dask_names.py").finish().out == "right\n"


@pytest.mark.parametrize(
    ("script", "stdout"),
    [("saved_by_state.py", "190.0 20\n"), ("saved_by_adapters.py", "190 ba7816bf af1349b9\n")],
)
def test_a_script_that_helps_to_save_itself_moves(bare_lab, script, stdout):
    shutil.copy(CASES / script, bare_lab.project)
    verdict = json.loads(bare_lab.admin.do("verify", "--json", "--moves", "1", BIN / "python", script))
    check_shape(verdict, VERDICT, "verify")
    assert (verdict["verdict"], verdict["moves"], verdict["stdout"]) == ("identical", 1, stdout)


def test_a_sites_own_policies_are_consulted(bare_lab):
    lab = bare_lab
    kinds = ("information", "location", "selection", "transfer")
    points = "".join(f"[harvester.{kind}]\nours = our_lab:Our{kind.title()}\n" for kind in kinds)
    lab.write({"ours-1.dist-info/METADATA": "Name: ours\nVersion: 1\n"})
    lab.write({"ours-1.dist-info/entry_points.txt": points})
    shutil.copy(CASES / "our_lab.py", lab.project)
    choice = ",".join(f"{kind}=ours" for kind in kinds)
    pool = ("--machines", "server=6", "--sites", "2", "--skew", "2", "--load", "0.8")
    times = ("--job-length", "10m", "--learn", "0", "--for", "3h")
    output = lab.admin.do("simulate", choice, *pool, *times, "--json", env={"PYTHONPATH": str(lab.project)})
    consulted, brace, rest = output.partition("{")
    assert set(consulted.split()) == {f"Our{kind.title()}" for kind in kinds}
    check_shape(json.loads(brace + rest), RUN | {"runs": [RUN]}, "simulate")


def test_the_json_of_a_replay_has_every_field(bare_lab):
    bare_lab.write({"log.swf": "1 0 0 100 2 -1 -1 2 200 -1 1 1 1 1 1 1 -1 -1\n"})
    check_shape(bare_lab.admin.json("simulate", "--trace", "log.swf"), REPLAY, "simulate --trace")
