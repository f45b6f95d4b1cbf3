"""Adds up the cpu time, the energy and the peak memory of one attempt, over every launch of its processes."""

import threading
import time
from collections.abc import Callable

from harvester_agent.core.events import Measured
from harvester_agent.metrics.energy import EnergyMeter

_RECOUNT_AFTER_SHARE = 0.02
"""Counting many threads is slow, so the next count waits for this share of the time since the launch."""


class UsageMeter:
    """Combines two sources, each of which can only count too little, by taking the larger.

    Samples see all processes together, but miss what happens between two of them. The kernel's account comes
    when the processes have gone. It misses no moment, but its peak is that of the largest single process, and
    it leaves out the processes of a sandbox that was killed.

    The commands that build an environment run in the same tree, and are not counted. Any thread may call
    these methods.
    """

    def __init__(self) -> None:
        self.period = 0
        """A sample counts only if this is still what it was when the sample was begun."""
        self._lock = threading.Lock()
        self._is_launched = False
        self._earlier: Measured | None = None
        """This is the total of the launches that have ended, or None before the first launch."""
        self._present = Measured()
        self._item_began_at_cpu_s: float | None = None
        self._item_peak_bytes = 0
        self._launched_at = 0.0
        self._counted_at = 0.0
        self._ready_threads = 0
        """At `_counted_at`, this many threads were running or waiting for a core."""
        self._wanted_cpu_s = 0.0
        self._energy = EnergyMeter()

    @property
    def total(self) -> Measured | None:
        with self._lock:
            return self._total()

    @property
    def of_item(self) -> Measured:
        """Returns what the samples have seen since `begin_item`."""
        with self._lock:
            began = self._item_began_at_cpu_s
            return Measured(0.0 if began is None else self._present.cpu_s - began, self._item_peak_bytes)

    def begin_launch(self) -> None:
        with self._lock:
            self._earlier = self._total() or Measured()
            self._present = Measured()
            self._is_launched = True
            self._energy.charge(0.0)
            self._launched_at = self._counted_at = time.monotonic()
            self._ready_threads = 1
            self.period += 1

    def begin_item(self) -> None:
        """Notes that a batch worker starts its next item."""
        with self._lock:
            self._item_began_at_cpu_s = None
            self._item_peak_bytes = 0
            self.period += 1

    def note_sample(self, period: int, cpu_s: float, memory_bytes: int) -> None:
        with self._lock:
            if self._is_launched and period == self.period:
                self._raise_to(Measured(cpu_s, memory_bytes))
                self._item_peak_bytes = max(self._item_peak_bytes, memory_bytes)
                if self._item_began_at_cpu_s is None:
                    self._item_began_at_cpu_s = self._present.cpu_s

    def count_ready_threads(self, count: Callable[[], int]) -> None:
        """Calls `count` if that is due. Its answer is taken to hold until the next one."""
        now = time.monotonic()
        if self._is_launched and now - self._counted_at >= _RECOUNT_AFTER_SHARE * (now - self._launched_at):
            ready_threads = count()
            with self._lock:
                self._add_wanted_time()
                self._ready_threads = ready_threads

    def end_launch(self, account: Measured) -> None:
        """Takes the kernel's account of processes that have all gone."""
        with self._lock:
            if self._is_launched:
                self._raise_to(account)
                self._add_wanted_time()
                self._is_launched = False

    def _add_wanted_time(self) -> None:
        now = time.monotonic()
        if self._is_launched:
            self._wanted_cpu_s += self._ready_threads * (now - self._counted_at)
        self._counted_at = now

    def _raise_to(self, seen: Measured) -> None:
        self._energy.charge(max(0.0, seen.cpu_s - self._present.cpu_s))
        self._present = Measured(
            max(self._present.cpu_s, seen.cpu_s), max(self._present.peak_memory_bytes, seen.peak_memory_bytes)
        )

    def _total(self) -> Measured | None:
        if self._earlier is None:
            return None
        return Measured(
            self._earlier.cpu_s + self._present.cpu_s,
            max(self._earlier.peak_memory_bytes, self._present.peak_memory_bytes),
            self._wanted_cpu_s,
            self._energy.joules,
        )
