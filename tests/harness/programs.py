"""Jobs that stop half way until a test has disturbed them, so that no test depends on timing."""

import subprocess
import sys
import textwrap

import psutil

from harness.waiting import until

BY_FRAMES_OR_STATE = ("--checkpoint", "frames")
"""With these flags a script is saved by its frames, or by `harvester.state()` if it calls that."""

GATE = '''
import os, time

def machine():
    if path := os.environ.get("HARVESTER_MACHINE_FILE"):
        return open(path, "rb", buffering=0).read(256).decode()  # One read, so that no move can split it.

def gate(pause=lambda: None):
    """Waits on the machines named in HOLD_ON, until the job is moved or the test opens the gate."""
    while machine() in os.environ.get("HOLD_ON", "").split(","):
        if os.path.exists(go := os.environ["TMPDIR"] + "/go"):
            return os.remove(go)
        pause()
        time.sleep(0.01)
'''

SAVABLE = """
import random, sys
import harvester
from gate import gate

print("starting")
random.seed(1)
state = harvester.state(step=0, total=0.0)
while state.step < 20:
    if state.step == 10:
        gate(harvester.safepoint)
    state.total += random.random()
    print("step", state.step, state.total)
    with open("steps.txt", "a") as steps:
        print(state.step, file=steps)
    state.step += 1
    harvester.safepoint()
print("finished", file=sys.stderr)
sys.exit(7)
"""

UNSAVABLE = """
from gate import gate

for step in range(20):
    if step == 10:
        gate()
    print("step", step)
"""

SELF_SAVING = """
import os, signal, sys
from gate import gate

def save_if_asked():
    if asked:
        with open("position", "w") as file:
            file.write(str(step))
        sys.exit(85)

asked = []
signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
signal.signal(signal.SIGUSR1, lambda *_: asked.append(True))
for step in range(int(open("position").read()) if os.path.exists("position") else 0, 20):
    if step == 10:
        gate(save_if_asked)
    print("step", step)
"""

STEPS = "".join(f"step {step}\n" for step in range(20))


FAMILY = """
import os, subprocess, time
subprocess.Popen(["sleep", "600"])
subprocess.Popen(["sleep", "600"], start_new_session=True)
subprocess.run(["sh", "-c", "setsid sleep 600 &"])
print("ready")
time.sleep(600)
"""


def flags_for(method):
    """Returns the flags under which a suitable script is saved by this method."""
    return () if method == "process" else BY_FRAMES_OR_STATE


def are_frozen(processes):
    return all(process.status() == psutil.STATUS_STOPPED for process in processes)


def start_family(lab, agent, mode="off"):
    """Starts a job of four processes. Unless it is given a mode, it stays frozen and is never saved."""
    lab.write({"family.py": FAMILY})
    job = lab.admin.submit("--checkpoint", mode, "family.py")
    lab.await_output(job, "ready")
    return job, until(lambda: len(family := agent.guests()) == 4 and family)


def install(lab, script, **others):
    lab.write({"gate.py": GATE, "job.py": script, **others})


def undisturbed(lab, script, python=sys.executable):
    """The same script under plain Python, in a folder of its own."""
    folder = lab.root / "undisturbed"
    folder.mkdir()
    (folder / "gate.py").write_text(GATE)
    (folder / "job.py").write_text(textwrap.dedent(script))
    ran = subprocess.run([python, "-B", "job.py"], cwd=folder, capture_output=True, text=True)
    return ran.returncode, ran.stdout, files_in(folder)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def outcome(lab, job):
    """What `undisturbed` gives, for a job that was submitted with -d."""
    code = lab.admin.harvester("wait", job).code
    return code, lab.admin.do("logs", job), files_in(lab.project)
