"""A job that counts its starts, and the settings for an installed agent that runs it."""

import shlex
import textwrap

from harness.waiting import until

QUICK = "--idle-after 1s --max-load 1000 --save-after 200ms"
SHARE = "--share '/srv/a b%n:rw'"
COUNTING = """
import os, time, harvester
state = harvester.state(starts=0, began=None)
while not os.path.exists("/srv/a b%n/go"):
    if (began := open("/proc/1/stat").read().split()[21]) != state.began:  # Each attempt has a new init.
        state.starts, state.began = state.starts + 1, began
        print("start", state.starts)
    harvester.safepoint()
    time.sleep(0.01)
open("/srv/a b%n/answer", "w").write(f"{os.getuid() != 0} {os.path.exists('/home/ada')}")
"""


def start_job(box):
    box.do(f"mkdir -p job; printf %s {shlex.quote(textwrap.dedent(COUNTING))} > job/job.py")
    job = box.do("cd job; remote-run -d job.py").strip()
    await_output(box, job, "start 1\n")
    return job


def await_output(box, job, text):
    logs = box.start(f"exec harvester logs -f {job}")
    until(lambda: logs.out == text, text)
