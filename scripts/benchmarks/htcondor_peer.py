"""HTCondor's side: a personal pool of two slots in a chroot, with every timer at its least, one second."""

import contextlib
import os
import pty
import random
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import psutil

from benchmarks.measuring import idle_cost, is_frozen, ms_to_freeze, seconds_to_run
from harness.lab import Lab
from harness.waiting import until

CHROOT = Path(os.environ["HTCONDOR_CHROOT"])
SHARED = CHROOT / "tmp"
TIMERS = "POLLING_INTERVAL UPDATE_INTERVAL NEGOTIATOR_INTERVAL NEGOTIATOR_CYCLE_DELAY NEGOTIATOR_MIN_INTERVAL"
CONFIG = (
    "\n".join(f"{timer} = 1" for timer in (*TIMERS.split(), "SCHEDD_INTERVAL", "SCHEDD_MIN_INTERVAL"))
    + """
use ROLE : Personal
use FEATURE : StaticSlots
NUM_CPUS = 2
NETWORK_INTERFACE = 127.0.0.1
CONDOR_HOST = 127.0.0.1
COLLECTOR_HOST = 127.0.0.1:9618
USE_SHARED_PORT = false
NO_DNS = true
DEFAULT_DOMAIN_NAME = localhost
CONDOR_DEVELOPERS = NONE
CONDOR_DEVELOPERS_COLLECTOR = NONE
ENABLE_KERNEL_TUNING = false
BASE_CGROUP =
RUNBENCHMARKS = false
LOCAL_DIR = /tmp
RELEASE_DIR = /usr
LIBEXEC = /usr/libexec/condor
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
ALLOW_READ = *
ALLOW_WRITE = *
ALLOW_DAEMON = *
ALLOW_NEGOTIATOR = *
ALLOW_ADMINISTRATOR = *
SLOTS_CONNECTED_TO_KEYBOARD = 2
SLOTS_CONNECTED_TO_CONSOLE = 2
WANT_SUSPEND = true
SUSPEND = KeyboardIdle < 2
CONTINUE = KeyboardIdle > 2
"""
)
INSIDE = (
    "chroot",
    "--userspec=nobody:nogroup",
    CHROOT,
    "env",
    "CONDOR_CONFIG=/tmp/condor_config",
    "HOME=/tmp",
)


def _inside(script: str) -> list[str | Path]:
    return [*INSIDE, "sh", "-c", f"cd /tmp && {script}"]


def _ask(script: str) -> str:
    return subprocess.run(_inside(script), capture_output=True, text=True).stdout


@contextlib.contextmanager
def _pool(lab: Lab, job: str, console: str = "") -> Iterator[None]:
    subprocess.run(["mount", "-t", "tmpfs", "none", SHARED], check=True)
    for folder in ("proc", "dev"):
        subprocess.run(["mount", "--rbind", f"/{folder}", CHROOT / folder], check=True)
    (SHARED / "condor_config").write_text(f"{CONFIG}CONSOLE_DEVICES = {console.removeprefix('/dev/')}\n")
    (SHARED / "job.sh").write_text(job)
    (SHARED / "job.sub").write_text("executable = /bin/sh\narguments = /tmp/job.sh\nlog = job.log\nqueue\n")
    master = lab.start("htcondor", *_inside("mkdir log spool execute && exec condor_master -f"))
    try:
        until(lambda: _ask("condor_status -af Name").count("slot") == 2 and "Schedd" in _ask("condor_q"))
        yield
    finally:
        master.stop(signal.SIGQUIT)  # Its fast shutdown.


def _lines(name: str) -> list[str]:
    return (SHARED / name).read_text().splitlines() if (SHARED / name).exists() else []


def freeze_ms(lab: Lab) -> float:
    """It reads a terminal's access time, so that is what a key press sets here."""
    terminal = os.ttyname(pty.openpty()[1])
    with _pool(lab, "sleep 1000 & printf '%s\\n' $$ $! >> /tmp/pids; while :; do :; done", terminal):
        _ask("condor_submit job.sub && condor_submit job.sub")
        pids = list(map(int, until(lambda: len(lines := _lines("pids")) == 4 and lines)))
        samples = []
        for _ in range(15):
            until(lambda: not any(map(is_frozen, pids)))
            time.sleep(random.uniform(1, 2))
            samples.append(ms_to_freeze(lambda: os.utime(terminal), pids))
    return median(samples)


def move_s(lab: Lab) -> float:
    job = "date +%s.%N >> /tmp/starts; trap 'date +%s.%N >> /tmp/saves; exit 85' TERM; sleep 1000 & wait"
    with _pool(lab, job):
        _ask("condor_submit job.sub")
        for starts in range(1, 11):
            until(lambda starts=starts: len(_lines("starts")) == starts)
            time.sleep(random.uniform(1, 2))
            _ask("condor_vacate_job 1")
        moves = zip(_lines("saves"), _lines("starts")[1:], strict=False)
        return median(float(start) - float(save) for save, start in moves)


def submit_s(lab: Lab) -> float:
    with _pool(lab, "true"):
        return seconds_to_run(_inside("rm -f job.log; condor_submit job.sub && condor_wait job.log"), 10)


def sweep_s(lab: Lab, count: int) -> float:
    with _pool(lab, ""):
        job = f"executable = /bin/true\ntransfer_executable = false\nlog = job.log\nqueue {count}\n"
        (SHARED / "job.sub").write_text(job)
        began = time.perf_counter()
        assert "All jobs done" in _ask("condor_submit job.sub && condor_wait job.log")
        return time.perf_counter() - began


def idle(lab: Lab) -> tuple[float, float]:
    """Of the daemons that a desktop runs. Timers at one second cost far more cpu than its defaults."""
    with _pool(lab, "true"):
        _ask("condor_submit job.sub && condor_wait job.log")
        names = ("condor_master", "condor_procd", "condor_startd")
        return idle_cost(
            *(each.pid for each in psutil.Process().children(True) if each.name() in names), alone=True
        )
