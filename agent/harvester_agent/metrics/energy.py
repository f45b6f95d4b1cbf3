"""Works out a guest's share of the energy that the processor's RAPL counters measure.

Only that share leaves this module. The machine's own total would show when its owner is at work.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from harvester_agent.metrics import load

POWERCAP = Path("/sys/class/powercap")
_MICROJOULES = 1e6


class _Counter(NamedTuple):
    path: Path
    wraps_at_uj: int


class EnergyMeter:
    """Splits the energy of each interval among those who used the cpus in it, by their cpu time.

    A frozen guest uses none, and so gets none. A counter takes many minutes to wrap, so an interval must be
    shorter than that.
    """

    def __init__(
        self, folder: Path = POWERCAP, busy_seconds: Callable[[], float] = load.busy_seconds
    ) -> None:
        self._counters = _counters_in(folder)
        self._busy_seconds = busy_seconds
        self._last: tuple[list[int], float] | None = None
        self.joules: float | None = 0.0 if self._counters else None
        """This is None unless every reading has succeeded. Most systems let only root read the counters."""

    def charge(self, cpu_s: float) -> None:
        """Ends an interval, in which the guest has used this much cpu time."""
        if self.joules is None:
            return
        try:
            readings = [int(counter.path.read_bytes()) for counter in self._counters]
        except (OSError, ValueError):
            self.joules = None
            return
        busy_s = self._busy_seconds()
        if self._last and cpu_s:
            earlier, earlier_busy_s = self._last
            spent_uj = sum(
                (new - old) % counter.wraps_at_uj
                for counter, old, new in zip(self._counters, earlier, readings, strict=True)
            )
            self.joules += spent_uj / _MICROJOULES * cpu_s / max(cpu_s, busy_s - earlier_busy_s)
        self._last = readings, busy_s


@cache
def _counters_in(folder: Path) -> list[_Counter]:
    """Finds those of the packages and the memory. Every other zone overlaps these, or holds the screen."""
    counters = []
    with suppress(OSError, ValueError):
        for zone in sorted(folder.glob("intel-rapl:*")):  # AMD's have this name too.
            if (zone / "name").read_text().startswith(("package", "dram")):
                wraps_at_uj = int((zone / "max_energy_range_uj").read_bytes()) + 1
                counters.append(_Counter(zone / "energy_uj", wraps_at_uj))
        return counters
    return []
