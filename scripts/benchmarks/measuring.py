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


def idle_cost(*pids: int, alone: bool = False) -> tuple[float, float]:
    """Of processes and, unless `alone`, their children: PSS in MB, and percent of a core."""
    family = list(map(psutil.Process, pids))
    family += [] if alone else [child for root in family for child in root.children(recursive=True)]

    def cpu_s() -> float:
        """From the scheduler's own count, since whole ticks are too coarse for so little."""
        threads = (
            path for process in family for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat")
        )
        return sum(int(path.read_text().split()[0]) for path in threads) / 1e9

    time.sleep(3)
    before = cpu_s()
    time.sleep(_IDLE_S)
    return sum(process.memory_full_info().pss for process in family) / 1e6, (cpu_s() - before) / _IDLE_S * 100
