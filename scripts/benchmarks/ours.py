"""Harvester's side of each comparison. Every figure is a median."""

import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import psutil

from benchmarks.measuring import cpu_seconds_of, idle_cost, is_frozen, ms_to_freeze, seconds_to_run
from harness import logins
from harness.index import Index
from harness.lab import BIN, Lab, Member
from harness.waiting import until
from harvester.client.input_files import InputSelection
from harvester.client.submission import submit
from harvester.client.watch import follow
from harvester.ipc import messages
from harvester.membership.connect import connect
from harvester.model import Environment, JobSpec
from harvester_agent.environments import source_monitor
from harvester_checkpoint.store.blobs import Blob

FREEZING = ("--cpus", "2", "--idle-after", "500ms", "--save-after", "1h", "--max-load", "0.75")
DEFAULT_PACE = ("--idle-after", "60s")
"""The least at which the agent looks no more often than by default."""
SPIN = "while :; do :; done"
STAMPING = """
    import os, time
    last, last_gap, machine = time.time(), 0, os.environ["HARVESTER_MACHINE"]
    while True:
        time.sleep(0.002)
        with open(os.environ["HARVESTER_MACHINE_FILE"]) as file:
            here, now = file.read(), time.time()
        if here != machine:  # A move just after the name is read shows only at the next turn.
            print(max(now - last, last_gap))
        last, last_gap, machine = now, now - last, here
"""


def freeze_ms(lab: Lab, sensor: str) -> float:
    desk = lab.desktop("desk", "--sensors", sensor, *FREEZING)
    return _freeze_ms(lab, desk, desk.screen.press_key)


def freeze_through_watcher_ms(lab: Lab, kind: type[logins.Login]) -> float:
    login = kind(lab)
    return _freeze_ms(lab, lab.watched("desk", login, *FREEZING), login.press_key)


def _freeze_ms(lab: Lab, desk: Member, press_key: Callable[[], None]) -> float:
    for _ in range(2):  # They would evict themselves, if the agent took their load for the owner's.
        lab.admin.submit("sh", "-c", f"sleep 1000 & {SPIN}")
    until(lambda: len(desk.guests()) == 4)
    pids = [guest.pid for guest in desk.guests()]
    samples = []
    for _ in range(30):
        until(lambda: not any(map(is_frozen, pids)))
        time.sleep(random.uniform(1, 1.2))
        samples.append(ms_to_freeze(press_key, pids))
    return median(samples)


def newcomer_s(lab: Lab) -> float:
    """The whole of a `remote-run true`, while another user's scripts fill the pool and more of them wait."""
    lab.server("server", "--cpus", "2")
    hog = lab.enrol("hog")
    samples = []
    lab.write({"job.py": "import time\nprint('up')\nwhile True:\n    time.sleep(0.01)\n"})
    lab.await_output([hog.submit("job.py") for _ in range(10)][1], "up")
    for number in range(3):
        newcomer = lab.enrol(f"new{number}")
        began = time.monotonic()
        newcomer.remote_run("true").finish()
        samples.append(time.monotonic() - began)
        time.sleep(3)
    return median(samples)


def move_s(lab: Lab) -> float:
    desks = {name: lab.desktop(name, "--idle-after", "1s", "--save-after", "0") for name in ("one", "two")}
    lab.write({"job.py": STAMPING})
    run = lab.admin.remote_run("job.py")
    lab.await_job("last", "running")
    for moves in range(1, 16):
        time.sleep(1.5)
        desks[lab.route()[-1][0]].screen.press_key()
        until(lambda moves=moves: run.out.count("\n") == moves)
    assert len(lab.route()) == 16
    return median(map(float, run.out.split()))


def submit_s(lab: Lab) -> float:
    lab.server("server")
    return seconds_to_run([BIN / "remote-run", "true"], 20, cwd=lab.project, env=os.environ | lab.admin.env)


def cached_packages_ms(lab: Lab) -> float:
    """Returns what a cached Python environment adds to a job."""
    index = Index(lab)
    index.wheel("alpha", "1.0")
    lab.server("walled", "--package-index", index.url)
    return added_ms(lab, {"environment": Environment(f"3.{sys.version_info.minor}", ("alpha==1.0",))}, {})


def sandbox_ms(lab: Lab) -> float:
    """Returns what a sandbox adds to a job, with the engine that is its init."""
    lab.server("walled")
    lab.server("bare", "--isolation", "none")
    return added_ms(lab, {"on": "walled"}, {"on": "bare"})


def added_ms(lab: Lab, these: dict[str, Any], those: dict[str, Any], rounds: int = 100) -> float:
    """Returns how much longer `true` takes, from submission to result, with these fields than with those."""
    assert lab.machine("walled").isolation == "bubblewrap"
    with connect(lab.admin.folder.membership().endpoint) as channel:
        inputs = InputSelection(lab.project, lab.admin.folder, ["true"], [])

        def job_ms(fields: dict[str, Any]) -> float:
            spec = JobSpec(("true",), Blob(0, ()), folder=str(lab.project), **fields)
            began = time.perf_counter()
            *_, end = follow(channel, submit(channel, spec, inputs, None).job)
            assert end.job.exit_code == 0
            return (time.perf_counter() - began) * 1000

        return median(job_ms(these) - job_ms(those) for _ in range(rounds))


def resubmit(lab: Lab) -> tuple[float, float]:
    """Seconds more than for an empty project, and MB sent, when one of 10,000 files of 107 kB has changed."""
    user = lab.enrol("ada")
    command = [BIN / "remote-run", "-d", "true"]
    options = {"cwd": lab.project, "env": os.environ | user.env}
    empty_s = seconds_to_run(command, 10, **options)
    files = [f"data/{number // 100}/{number}" for number in range(10_000)]
    for name in files:
        lab.write({name: os.urandom((1 << 30) // len(files))})
    time.sleep(2)
    subprocess.run(command, check=True, capture_output=True, **options)
    relay = user.behind_relay()
    full_s = seconds_to_run(command, 10, lambda: lab.write({files[4321]: os.urandom(107_374)}), **options)
    return full_s - empty_s, relay.bytes_up / 11 / 1e6


def idle(lab: Lab) -> tuple[float, float, float]:
    """Returns the MB, the percent of a core, and the percent that the hourly check of its sources adds."""
    desk = lab.desktop("desk", "--sensors", "auto", *DEFAULT_PACE)
    lab.admin.remote_run("sleep", "2").finish()  # It loads the code that a plain job needs.
    agent = psutil.Process(desk.daemon.process.pid)
    memory, share = idle_cost(agent.pid)
    before_s = cpu_seconds_of(agent)
    desk.ask_agent(messages.RunChecks(), messages.Findings)
    return memory, share, (cpu_seconds_of(agent) - before_s) / source_monitor.RECHECK_S * 100


def companions(lab: Lab, kind: type[logins.Login]) -> tuple[float, float]:
    login = kind(lab)
    (panel := logins.Xfce(lab)).start_panel()
    desk = lab.watched("desk", login, *DEFAULT_PACE)
    tray = desk.harvester("tray", env=panel.env)
    until(panel.icons)
    lab.admin.remote_run("sleep", "2").finish()
    return idle_cost(desk.watcher.process.pid, tray.process.pid)
