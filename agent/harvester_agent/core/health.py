"""Decides from its probe's results whether a copy of a service is healthy, and when it must be restarted."""

from msgspec import Struct

from harvester.formatting.units import format_duration
from harvester.model import AttemptEnd, EndReason, Probe

FAILURES_MAX = 3
"""A copy that has been healthy is ended once it has failed this many probes in a row."""


class HealthRecord(Struct):
    has_passed: bool = False
    failures: int = 0
    """This counts the failed probes since the last one that passed."""

    @property
    def is_healthy(self) -> bool:
        return self.has_passed and not self.failures

    def note(self, probe: Probe, failure: str, worked_s: float) -> AttemptEnd | None:
        """Notes one result, after this much running on this machine. Returns how the copy must end, if so."""
        if not failure:
            self.has_passed = True
            self.failures = 0
            return None
        self.failures += 1
        if self.failures < FAILURES_MAX:
            return None
        if self.has_passed:
            return AttemptEnd(EndReason.UNHEALTHY, detail=f"failed its probe: {failure}")
        if worked_s < probe.startup_s:
            return None
        allowed = format_duration(probe.startup_s)
        return AttemptEnd(EndReason.UNHEALTHY, detail=f"did not pass its probe in {allowed}: {failure}")
