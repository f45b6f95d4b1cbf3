"""Checkpoints and moves of a job with a large array of random numbers, of which 1% changes.

That is one stretch, or for the process method single pages that are scattered over the array.
"""

import re
import threading
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from harness.lab import Command, Lab, Member
from harness.verifying import NUMERIC
from harness.waiting import until

MIB = 1 << 20
_STEP = """
    data[changing] += 1
    time.sleep(0.001)
    here, now = machine(), time.time()
    if now - clock.last > 0.01 or here != clock.machine:
        gap = now - clock.last  # A move just after the name is read shows only at the next turn.
        print(*(("pause", now, gap) if here == clock.machine else ("move", now, max(gap, clock.gap))))
    clock.gap = now - clock.last
    clock.last, clock.machine = now, here
"""
_TOP = """
import os, sys, time, types, numpy
make = lambda: numpy.random.default_rng(1).integers(0, 1 << 63, int(sys.argv[1]) // 8)
def machine():
    with open(os.environ["HARVESTER_MACHINE_FILE"]) as file:
        return file.read()
changing = slice(int(sys.argv[1]) // 800)
fresh = dict(gap=0, last=time.time(), machine=machine())
"""
SCRIPTS = {
    "process": f"""{_TOP}
changing = slice(None, None, 100 * 512)
data, clock = make(), types.SimpleNamespace(**fresh)
while True:{_STEP}""",
    "frames": f"""{_TOP}
data, clock = make(), types.SimpleNamespace(**fresh)
while True:{_STEP}""",
    "state": f"""{_TOP}
import harvester
clock = harvester.state(data=None, **fresh)
data = clock.data = make() if clock.data is None else clock.data
while True:{_STEP}    harvester.safepoint()""",
}


class Saving(NamedTuple):
    pause_ms: float
    second_bytes_percent: float
    extra_memory_percent: float


def _start(lab: Lab, way: str, size: int, *flags: str) -> Command:
    lab.write({"job.py": SCRIPTS[way]})
    method = "process" if way == "process" else "frames"
    run = lab.admin.remote_run("--python", NUMERIC, "--checkpoint", method, *flags, "job.py", size)
    until(lambda: "pause" in run.out)  # The first is for making the array.
    return run


def _server(lab: Lab, name: str, member: Member | None = None) -> Member:
    flags = ("--dedicated", "--share", NUMERIC.parents[1])
    return lab.run_agent(member or lab.enrol(name, "agent"), *flags)


def downtime_s(lab: Lab, way: str, migrate: str, size: int) -> float:
    """Of a job that has no checkpoint yet, to a machine that has never seen it."""
    lab.coordinator()
    _server(lab, "first")
    run = _start(lab, way, size, "--checkpoint-every", "0")
    _server(lab, "second")
    lab.admin.do("migrate", "last", "--migrate", migrate)
    seen = until(lambda: re.search(r"move \S+ (\S+)\n", run.out), timeout_s=240)
    assert [move.way for move in lab.job().moves] == [migrate]
    return float(seen[1])


def saving(lab: Lab, way: str, size: int) -> Saving:
    lab.coordinator()
    relay = (agent := lab.enrol("first", "agent")).behind_relay()
    _server(lab, "first", agent)
    run = _start(lab, way, size, "--checkpoint-every", "5s")
    family = [psutil.Process(member.daemon.process.pid) for member in (agent, lab.admin)]
    before = _memory_of(family)
    job_bytes = _memory_of(agent.guests())
    peak = _peak_memory(family, lambda: lab.await_checkpoints("last", 1))
    first_bytes = relay.bytes_up
    lab.await_checkpoints("last", 2)
    second_bytes = relay.bytes_up - first_bytes
    pauses = []
    for count in range(3, 10):
        began = time.time()
        time.sleep(6)  # Asking after the checkpoint would take the job's core.
        lab.await_checkpoints("last", count)
        lines = re.findall(r"pause (\S+) (\S+)\n", run.out)
        pauses.append(max((float(gap) for at, gap in lines if float(at) > began), default=0.01))
    return Saving(1000 * median(pauses), 100 * second_bytes / first_bytes, 100 * (peak - before) / job_bytes)


def _memory_of(roots: list[psutil.Process]) -> int:
    total = 0
    for process in {each for root in roots for each in (root, *root.children(recursive=True))}:
        try:
            total += process.memory_full_info().pss
        except psutil.Error:
            continue
    return total


def _peak_memory(roots: list[psutil.Process], during: Callable[[], None]) -> int:
    """A sum that straddles a fork counts some pages twice, so a peak must last for two samples."""
    samples = []
    done = threading.Event()

    def sample() -> None:
        while not done.wait(0.05):
            samples.append(_memory_of(roots))

    (thread := threading.Thread(target=sample)).start()
    try:
        during()
    finally:
        done.set()
        thread.join()
    return max(map(min, samples, samples[1:]))


def plot(downtimes: dict[str, dict[int, float]], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for (name, points), marker in zip(downtimes.items(), "os", strict=True):
        axes.loglog([size / MIB for size in points], points.values(), marker=marker, label=name)
        for size, seconds in points.items():
            axes.annotate(
                f"{seconds:.2f}", (size / MIB, seconds), (-4, 7), textcoords="offset points", ha="right"
            )
    sizes = [size // MIB for size in points]
    axes.set_xticks(sizes, map(str, sizes))
    axes.set_yticks(seconds := (0.1, 0.3, 1, 3, 10, 30), map(str, seconds))
    axes.minorticks_off()
    axes.set(
        xlabel="state (MiB), of which 1% changes", ylabel="downtime (s)", xlim=(sizes[0] / 2, sizes[-1] * 1.3)
    )
    axes.margins(y=0.12)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(file, dpi=100)
