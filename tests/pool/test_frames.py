"""Unchanged scripts that are saved by their frames in a real pool: moves, refusals, and resumes that fail."""

import signal

import pytest

from harness import programs
from harness.waiting import until

SIMULATION = """
import random
from gate import gate

def simulate(log):
    total = 0
    for step in range(20):
        if step == 10:
            gate()
        total += random.random()
        print("step", step, total)
        print(step, file=log)
    return total

random.seed(1)
with open("steps.txt", "w") as log:
    print(sum(simulate(log) for _ in range(1)))
"""
ONLY_ON_FIRST = ("--env", "HOLD_ON=first")
FUSSY = """
import harvester, os
def restore(_):
    if not os.path.exists(os.environ["SHARED"] + "/mended"):
        {}
harvester.adapter("gate", dict, restore)
"""


def start(lab, script, *flags, mode="frames", agent_flags=()):
    programs.install(lab, script)
    first = lab.server("first", *agent_flags)
    run = lab.admin.remote_run(*ONLY_ON_FIRST, "--checkpoint", mode, *flags, "job.py")
    until(lambda: "step 9" in run.out)
    return first, run


def test_a_key_press_moves_an_unchanged_script(lab):
    programs.install(lab, SIMULATION)
    first = lab.desktop("first")
    run = lab.admin.remote_run(*ONLY_ON_FIRST, "--checkpoint", "frames", "python", "-u", "job.py")
    until(lambda: "step 9" in run.out)
    lab.desktop("second")

    lab.type_until_it_moves(first)

    assert (run.code, run.out, programs.files_in(lab.project)) == programs.undisturbed(lab, SIMULATION)
    assert lab.route() == [("first", "owner"), ("second", "exit")] and "resuming on second" in run.err


@pytest.mark.full
def test_after_a_power_cut_no_line_of_a_file_or_of_the_log_is_doubled(bare_lab):
    lab = bare_lab
    lab.coordinator("--lost-after", "2s")
    # After the first gate it cannot be saved, so what it writes up to the second is done again.
    script = "import hashlib" + SIMULATION.replace(
        "            gate()\n", "            gate()\n            unsavable = hashlib.md5()\n"
    ).replace("step == 10", "step in (10, 15)")
    first, run = start(lab, script, "--checkpoint-every", "200ms")
    lab.await_checkpoints("last", lab.job().attempts[0].checkpoints + 2)
    lab.open_gate(first)
    until(lambda: "step 14" in run.out)
    lab.server("second")

    first.daemon.stop(signal.SIGKILL)

    assert (run.code, lab.admin.do("logs", "last"), programs.files_in(lab.project)) == programs.undisturbed(
        lab, script
    )
    assert "resuming on second" in run.err


@pytest.mark.full
def test_a_refusal_reaches_the_submitter_and_the_job_is_then_treated_as_unsaved(lab):
    script = "import socket\nlink = socket.socket()" + SIMULATION
    first, run = start(lab, script, agent_flags=("--grace", "0"))
    lab.server("second")

    first.do("pause")

    assert (run.code, run.out, programs.files_in(lab.project)) == programs.undisturbed(lab, script)
    for told in (run.err, lab.admin.do("why", "last")):
        assert (
            "`link` holds an open socket; close it before the long loop" in told
            and "left first unsaved" in told
        )


@pytest.mark.full
def test_force_moves_it_anyway_and_says_what_was_dropped(lab):
    script = "import socket\nlink = socket.socket()" + SIMULATION + "print(link)\nlink.close()\n"
    first, run = start(lab, script, mode="force")
    lab.server("second")

    first.do("pause")

    assert run.finish().out.endswith("<dropped by --checkpoint force: an open socket>\n")
    assert "which dropped this: `link` holds an open socket" in run.err and "resuming on second" in run.err


@pytest.mark.full
@pytest.mark.parametrize(
    "failure", ["raise OSError('no licence')", pytest.param("os.abort()", marks=pytest.mark.full)]
)
def test_a_checkpoint_that_does_not_load_holds_the_job_if_a_restart_costs_too_much(bare_lab, failure):
    lab = bare_lab
    lab.coordinator("--restart-limit", "0")
    share = ("--share", f"{lab.shared_folder()}:rw")
    script = FUSSY.format(failure) + SIMULATION
    first, run = start(lab, script, "--env", f"SHARED={lab.shared_folder()}", agent_flags=share)
    first.daemon.stop()
    for name in ("second", "third"):
        lab.server(name, *share)

    job = lab.await_job("last", "held").id
    until(
        lambda: (
            "is held: the checkpoint did not load on" in run.err and f"`harvester release {job}`" in run.err
        )
    )
    (lab.shared_folder() / "mended").touch()
    lab.admin.do("release", job)

    assert (run.code, run.out) == programs.undisturbed(lab, script)[:2]


@pytest.mark.full
@pytest.mark.parametrize(("fault", "code"), [("moved", 0), pytest.param("True", 1, marks=pytest.mark.full)])
def test_an_exception_soon_after_a_resume_is_tried_once_more(lab, fault, code):
    top = "import os\nbegan_on = os.environ['HARVESTER_MACHINE']"
    end = f"moved = began_on != os.environ['HARVESTER_MACHINE']\nif {fault}:\n    raise KeyError(7)\n"
    first, run = start(lab, top + SIMULATION + end)
    lab.server("second")

    first.do("pause")

    assert run.code == code and lab.route() == [("first", "owner"), ("second", "exit"), ("second", "exit")]
    assert "raised KeyError at job.py line 21 soon after resuming on second; it starts again" in run.err
    assert ("and did the same when it was tried again" in run.err) == bool(code)
    assert "resume_script" not in run.err


@pytest.mark.full
def test_unmoved_a_script_sees_what_it_sees_under_plain_python_even_after_checkpoints(lab):
    script = """
import gc, inspect, pickle, sys, threading, traceback, weakref
from gate import gate

class Thing:
    pass

def look(argument):
    thing, data = Thing(), bytearray(9)
    watch = weakref.ref(thing)
    gc.disable()
    print("step 9")
    gate()
    del thing
    data.append(1)
    print(watch(), sorted(locals()), [each.function for each in inspect.stack()], inspect.getsource(Thing))

look(1)
print(__name__, sorted(globals()), sys.argv, threading.active_count(), pickle.dumps(Thing()))
try:
    import gate.missing
except ImportError as error:
    print([each.name for each in traceback.extract_tb(error.__traceback__)])
"""
    first, run = start(lab, script, "--checkpoint-every", "200ms")
    lab.await_checkpoints("last", lab.job().attempts[0].checkpoints + 2)
    lab.open_gate(first)
    assert (run.code, run.out) == programs.undisturbed(lab, script)[:2]
