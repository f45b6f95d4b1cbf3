"""Measurements that are taken in the same way for Harvester and for its peers."""

import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median

import psutil

_IDLE_S = 60


def is_frozen(pid: int) -> bool:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("T")


def ms_to_freeze(disturb: Callable[[], None], pids: Sequence[int]) -> float:
    assert pids and not any(map(is_frozen, pids))
    began = time.perf_counter()
    disturb()
    while not all(map(is_frozen, pids)):
        assert time.perf_counter() < began + 30, "the guests did not freeze"
        time.sleep(0.0002)
    return (time.perf_counter() - began) * 1000


def seconds_to_run(
    command: Sequence[str | Path],
    times: int,
    before_each: Callable[[], None] = lambda: None,
    **options: object,
) -> float:
    def once() -> float:
        before_each()
        began = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True, **options)
        return time.perf_counter() - began

    once()  # To warm the caches.
    return median(once() for _ in range(times))


def in_turns(rounds: int, contestants: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    times = [{who: run() for who, run in contestants.items()} for _ in range(rounds)]
    return {who: median(each[who] for each in times) for who in contestants}


def cpu_seconds_of(process: psutil.Process) -> float:
    """Counts the threads and the children that have ended too. Its own time is the scheduler's fine count."""
    clock = ~process.pid << 3 | 2  # This is what `clock_getcpuclockid` returns on Linux.
    times = process.cpu_times()
    return time.clock_gettime(clock) + times.children_user + times.children_system


def idle_cost(*pids: int, alone: bool = False) -> tuple[float, float]:
    """Returns the PSS in MB and the percent of a core of processes and, unless `alone`, their children."""
    family = list(map(psutil.Process, pids))
    family += [] if alone else [child for root in family for child in root.children(recursive=True)]
    time.sleep(3)
    before_s = sum(map(cpu_seconds_of, family))
    time.sleep(_IDLE_S)
    used_s = sum(map(cpu_seconds_of, family)) - before_s
    return sum(process.memory_full_info().pss for process in family) / 1e6, used_s / _IDLE_S * 100
