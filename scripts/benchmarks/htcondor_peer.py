"""HTCondor's side: a personal pool of two slots in a chroot, with every timer at its least, one second."""

import os
import pty
import random
import time
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import median

import psutil

from benchmarks.measuring import idle_cost, is_frozen, ms_to_freeze, seconds_to_run
from harness.htcondor import HTCondor
from harness.lab import Lab
from harness.waiting import until

OWNER_POLICY = """
SLOTS_CONNECTED_TO_KEYBOARD = 2
SLOTS_CONNECTED_TO_CONSOLE = 2
WANT_SUSPEND = true
SUSPEND = KeyboardIdle < 2
CONTINUE = KeyboardIdle > 2
"""


def _pool(lab: Lab, job: str, console: str = "") -> AbstractContextManager[HTCondor]:
    config = f"{OWNER_POLICY}CONSOLE_DEVICES = {console.removeprefix('/dev/')}\n"
    condor = HTCondor(lab, config, own_pids=False)
    submit_file = "executable = /bin/sh\narguments = /tmp/project/job.sh\nlog = job.log\nqueue\n"
    condor.write({"job.sh": job, "job.sub": submit_file})
    return condor.running()


def _lines(path: Path) -> list[str]:
    return path.read_text().splitlines() if path.exists() else []


def freeze_ms(lab: Lab) -> float:
    """It reads a terminal's access time, so that is what a key press sets here."""
    terminal = os.ttyname(pty.openpty()[1])
    with _pool(
        lab, "sleep 1000 & printf '%s\\n' $$ $! >> /tmp/pids; while :; do :; done", terminal
    ) as condor:
        condor.do("condor_submit job.sub && condor_submit job.sub")
        pids = list(map(int, until(lambda: len(lines := _lines(condor.tmp / "pids")) == 4 and lines)))
        samples = []
        for _ in range(15):
            until(lambda: not any(map(is_frozen, pids)))
            time.sleep(random.uniform(1, 2))
            samples.append(ms_to_freeze(lambda: os.utime(terminal), pids))
    return median(samples)


def move_s(lab: Lab) -> float:
    job = "date +%s.%N >> /tmp/starts; trap 'date +%s.%N >> /tmp/saves; exit 85' TERM; sleep 1000 & wait"
    with _pool(lab, job) as condor:
        condor.do("condor_submit job.sub")
        for starts in range(1, 11):
            until(lambda starts=starts: len(_lines(condor.tmp / "starts")) == starts)
            time.sleep(random.uniform(1, 2))
            condor.run("condor_vacate_job 1")
        moves = zip(_lines(condor.tmp / "saves"), _lines(condor.tmp / "starts")[1:], strict=False)
        return median(float(start) - float(save) for save, start in moves)


def submit_s(lab: Lab) -> float:
    with _pool(lab, "true") as condor:
        return seconds_to_run(
            condor.command("rm -f job.log; condor_submit job.sub && condor_wait job.log"), 10
        )


def sweep_s(lab: Lab, count: int) -> float:
    with _pool(lab, "") as condor:
        job = f"executable = /bin/true\ntransfer_executable = false\nlog = job.log\nqueue {count}\n"
        condor.write({"job.sub": job})
        began = time.perf_counter()
        assert "All jobs done" in condor.do("condor_submit job.sub && condor_wait job.log")
        return time.perf_counter() - began


def idle(lab: Lab) -> tuple[float, float]:
    """Of the daemons that a desktop runs. Timers at one second cost far more cpu than its defaults."""
    with _pool(lab, "true") as condor:
        condor.do("condor_submit job.sub && condor_wait job.log")
        names = ("condor_master", "condor_procd", "condor_startd")
        return idle_cost(
            *(each.pid for each in psutil.Process().children(True) if each.name() in names), alone=True
        )
