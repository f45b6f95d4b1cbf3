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


def _cpu_clock_of(pid: int) -> int:
    """Returns what `clock_getcpuclockid` would on Linux: the scheduler's count for a whole process."""
    return ~pid << 3 | 2


def idle_cost(*pids: int, alone: bool = False) -> tuple[float, float]:
    """Of processes and, unless `alone`, their children: PSS in MB, and percent of a core."""
    family = list(map(psutil.Process, pids))
    family += [] if alone else [child for root in family for child in root.children(recursive=True)]

    def cpu_s() -> float:
        """Counts threads and children that have ended too. Whole ticks would be too coarse for the rest."""
        own = (time.clock_gettime(_cpu_clock_of(process.pid)) for process in family)
        times = [process.cpu_times() for process in family]
        return sum(own) + sum(each.children_user + each.children_system for each in times)

    time.sleep(3)
    before = cpu_s()
    time.sleep(_IDLE_S)
    return sum(process.memory_full_info().pss for process in family) / 1e6, (cpu_s() - before) / _IDLE_S * 100
