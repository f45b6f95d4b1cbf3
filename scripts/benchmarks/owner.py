"""What the owner's programs notice of guests that run, and of guests that are saved and sent.

A shared host's speed drifts by far more than the effect, so the trials are short, paired and many.
"""

import os
import random
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from statistics import mean, median, quantiles
from typing import NamedTuple

import psutil

from benchmarks.measuring import is_frozen
from benchmarks.ours import SPIN
from harness.lab import Lab
from harness.waiting import until
from harvester.host import paths
from harvester.ipc import messages
from harvester.ipc.client import ask_agent

OWNERS_WORK = """
import time
began = time.perf_counter()
sum(n * n for n in range(3 * 10**6))
print(f"{time.perf_counter() - began} ", end="")
"""
_HOLDER = """
import os, sys, time
MIB = 1 << 20
memory = bytearray(os.urandom(MIB)) * (int(sys.argv[1]) // MIB)
for start in range(0, len(memory), MIB):  # No chunk can be compressed, and no two are alike.
    memory[start : start + 16] = os.urandom(16)
print("ready", flush=True)
time.sleep(3600)
"""
_BARE_SAVING = """
import os, tempfile, blake3
MIB = 1 << 20
memory = memoryview(os.urandom(MIB) * 1024)
print("ready", flush=True)
while True:
    with tempfile.TemporaryFile(buffering=0) as file:
        for start in range(0, len(memory), MIB):
            blake3.blake3(memory[start : start + MIB]).digest()
            file.write(memory[start : start + MIB])
        os.fsync(file.fileno())
"""
BARE_PROGRAMS = {
    "a bare loop": "print('ready', flush=True)\nwhile True: pass",
    "bare hashing and writing": _BARE_SAVING,
}
"""These show what the owner loses to any program on another core, and to the least that a save must do."""
_BARE_PAIRS = 60
_GUESTS = 2
_LEAVING_S_MAX = 900
_SETTLING_S = 0.05
"""A trial waits this long, so that it does not measure the change from the trial before."""
_NAP_S = 0.001
_NAPPING_S = 0.2


class Disturbance(NamedTuple):
    slowdown: float
    added_delay_ms: float
    """The 99th percentile of the delay in waking up is this much longer."""
    pairs: int


class _Trial(NamedTuple):
    work_s: float
    delays_s: list[float]


def slowdown(lab: Lab) -> float:
    lab.coordinator()
    cores = len(os.sched_getaffinity(0))
    server = lab.server("server", "--cpus", str(cores))
    for _ in range(cores):
        lab.admin.submit("--stay", "--checkpoint", "off", "sh", "-c", SPIN)  # A saved guest would leave.
    guests = until(lambda: len(found := server.guests()) == cores and found)

    def owners_time(*, beside_guests: bool) -> float:
        ask_agent(
            messages.Resume() if beside_guests else messages.Pause(None),
            messages.Status,
            paths.socket_of(server.folder.path),
        )
        until(lambda: all(is_frozen(guest.pid) != beside_guests for guest in guests))
        time.sleep(_SETTLING_S)
        argv = [sys.executable, "-c", OWNERS_WORK]
        # As from a terminal window: all of the owner's processes in one session, which is not the agent's.
        script = ['for _ in $(seq "$0"); do "$@" & done; wait', str(cores), *argv]
        times = subprocess.run(["sh", "-c", *script], capture_output=True, text=True, start_new_session=True)
        return mean(map(float, times.stdout.split()))

    return median(owners_time(beside_guests=True) / owners_time(beside_guests=False) for _ in range(200))


def while_leaving(lab: Lab, size: int) -> dict[int, Disturbance]:
    """Returns what an owner who keeps one core busy, or all, notices while guests of this size leave.

    For the other trial of each pair the agent is stopped, which holds up the guests' engines and the
    coordinator too. The coordinator stands for another machine, so it runs under SCHED_IDLE in the owner's
    session. What it still takes, with the kernel's work for its disk, counts against the agent.
    """
    lab.coordinator()
    # The agent is stopped for half of the time, so the usual limit would not be a fair one.
    server = lab.server("server", "--cpus", str(_GUESTS), "--save-limit", "10m", start_new_session=True)
    lab.write({"holder.py": _HOLDER})
    flags = ("--migrate", "disk", "--checkpoint-every", "0")
    jobs = [lab.admin.submit(*flags, "holder.py", size // _GUESTS) for _ in range(_GUESTS)]
    for job in jobs:
        lab.await_output(job, "ready")
    for thread in psutil.Process(lab.admin.daemon.process.pid).threads():
        os.sched_setscheduler(thread.id, os.SCHED_IDLE, os.sched_param(0))
    cores = len(os.sched_getaffinity(0))
    pairs: dict[int, list[dict[bool, _Trial]]] = defaultdict(list)
    with ProcessPoolExecutor(cores + 1) as owner:
        _pair_of_trials(owner, cores, server.daemon.send)
        ask_agent(messages.Pause(None), messages.Status, paths.socket_of(server.folder.path))
        deadline = time.monotonic() + _LEAVING_S_MAX
        while not all(lab.job(job).attempts[0].checkpoints for job in jobs):
            assert time.monotonic() < deadline, "the guests' checkpoints did not arrive"
            for busy_cores in {1, cores}:
                pairs[busy_cores].append(_pair_of_trials(owner, busy_cores, server.daemon.send))
    return {busy_cores: _compare(trials) for busy_cores, trials in pairs.items()}


def beside_a_bare_program(source: str) -> Disturbance:
    """Returns what an owner who keeps one core busy notices of a program that runs under SCHED_IDLE."""
    argv = ["chrt", "--idle", "0", sys.executable, "-c", source]
    with ProcessPoolExecutor(2) as owner, subprocess.Popen(argv, stdout=subprocess.PIPE) as program:
        try:
            assert program.stdout and program.stdout.readline()
            return _compare([_pair_of_trials(owner, 1, program.send_signal) for _ in range(_BARE_PAIRS)])
        finally:
            program.kill()


def _pair_of_trials(
    owner: ProcessPoolExecutor, busy_cores: int, send_signal: Callable[[signal.Signals], None]
) -> dict[bool, _Trial]:
    """Times the owner with another program running and with it stopped, in random order."""
    pair = {}
    for is_running in random.sample((True, False), 2):
        send_signal(signal.SIGCONT if is_running else signal.SIGSTOP)
        time.sleep(_SETTLING_S)
        napping = owner.submit(_delays_in_waking)
        working = [owner.submit(_time_to_work) for _ in range(busy_cores)]
        pair[is_running] = _Trial(mean(each.result() for each in working), napping.result())
    send_signal(signal.SIGCONT)
    return pair


def _compare(pairs: list[dict[bool, _Trial]]) -> Disturbance:
    def delay_ms(*, is_running: bool) -> float:
        delays_s = (delay_s for pair in pairs for delay_s in pair[is_running].delays_s)
        return 1000 * quantiles(delays_s, n=100)[-1]

    ratio = median(pair[True].work_s / pair[False].work_s for pair in pairs)
    return Disturbance(ratio, delay_ms(is_running=True) - delay_ms(is_running=False), len(pairs))


def _time_to_work() -> float:
    began = time.perf_counter()
    sum(n * n for n in range(5 * 10**6))
    return time.perf_counter() - began


def _delays_in_waking() -> list[float]:
    delays_s = []
    ends_at = time.perf_counter() + _NAPPING_S
    while (began := time.perf_counter()) < ends_at:
        time.sleep(_NAP_S)
        delays_s.append(time.perf_counter() - began - _NAP_S)
    return delays_s
