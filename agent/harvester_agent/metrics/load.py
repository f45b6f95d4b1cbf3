"""Measures how hard the machine is working for someone other than Harvester."""

import os
import sys

import psutil

from harvester_agent import clock

_MEMORY_SHORT_FRACTION = 0.1


class LoadMeter:
    def __init__(self) -> None:
        self._agent = psutil.Process()
        self._read_at = clock.now()
        self._foreign_s = self._foreign_seconds(0.0)

    def foreign_cores(self, guest_cpu_s: float) -> float:
        """Returns the cores that others have used since the last call.

        The figure can dip below zero as a process is reaped, but the dips and the peaks cancel.
        """
        then = self._read_at
        before = self._foreign_s
        self._read_at = clock.now()
        self._foreign_s = self._foreign_seconds(guest_cpu_s)
        return (self._foreign_s - before) / max(self._read_at - then, 0.1)

    def _foreign_seconds(self, guest_cpu_s: float) -> float:
        return busy_seconds() - cpu_seconds(self._agent) - guest_cpu_s


def busy_seconds() -> float:
    if sys.platform == "win32":
        from harvester_agent.sensors import windows

        return windows.busy_seconds()
    machine = psutil.cpu_times()
    return machine.user + machine.nice + machine.system


def usable_cores() -> list[int]:
    """Lists the cores that guests can run on."""
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    if sys.platform == "darwin":
        from harvester_agent.sensors import macos

        if efficiency_cores := macos.count_efficiency_cores():
            return list(range(efficiency_cores))  # The background band runs on no others.
    return list(range(os.cpu_count() or 1))


def cpu_seconds(process: psutil.Process) -> float:
    """Returns a process's cpu time, with that of the children which it has reaped."""
    times = process.cpu_times()
    return times.user + times.system + times.children_user + times.children_system


def can_spare(memory_bytes: int) -> bool:
    memory = psutil.virtual_memory()
    return memory.available - memory_bytes > _MEMORY_SHORT_FRACTION * memory.total


def memory_is_short(lent_bytes: int) -> bool:
    memory = psutil.virtual_memory()
    return memory.available < min(_MEMORY_SHORT_FRACTION * memory.total, (memory.total - lent_bytes) / 2)
