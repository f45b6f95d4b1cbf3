"""Measurements that are taken in the same way for Harvester and for its peers."""

import subprocess
import time
from collections.abc import Callable, Sequence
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


def idle_cost(pid: int) -> tuple[float, float]:
    """Of a process and its children: PSS in MB, and percent of a core."""
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]

    def cpu_s() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in family)

    time.sleep(3)
    before = cpu_s()
    time.sleep(_IDLE_S)
    return sum(process.memory_full_info().pss for process in family) / 1e6, (cpu_s() - before) / _IDLE_S * 100
