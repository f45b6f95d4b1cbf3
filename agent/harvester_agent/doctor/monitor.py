"""Runs the quick checks again and again, so that the coordinator knows which of them fail."""

import math
import threading
from collections.abc import Callable

from harvester.model.views import Finding
from harvester_agent import clock
from harvester_agent.core import events
from harvester_agent.core.events import Event

_EVERY_S = 30.0


class CheckMonitor:
    """It has a thread of its own, because looking at a share whose server is down may hang."""

    def __init__(self, run_checks: Callable[[], list[Finding]], post: Callable[[Event], None]) -> None:
        self._run_checks = run_checks
        self._post = post
        self._is_due = threading.Event()
        self._symptoms: object = None
        self._due_at = -math.inf
        threading.Thread(target=self._keep_checking, name="checks", daemon=True).start()

    def note_sample(self, sample: events.Sampled) -> None:
        """Runs the checks if they are due, or if the sample shows that one may now come out differently.

        They follow a sample, because a resting sensor has looked only then.
        """
        sensors = [(sensor.trouble is None, sensor.heard_at is None) for sensor in sample.sensors]
        symptoms = sample.disk_is_short, sensors
        if symptoms != self._symptoms or clock.now() >= self._due_at:
            self._due_at = clock.now() + _EVERY_S
            self._symptoms = symptoms
            self._is_due.set()

    def _keep_checking(self) -> None:
        posted = None
        while True:
            self._is_due.wait()
            self._is_due.clear()
            failing = {finding.check for finding in findings_of(self._run_checks) if not finding.ok}
            if failing != posted:
                posted = failing
                self._post(events.ChecksRun(tuple(sorted(failing))))


def findings_of(run_checks: Callable[[], list[Finding]]) -> list[Finding]:
    """Returns the checks' findings or, if they cannot be run, one that says so."""
    try:
        return run_checks()
    except OSError as error:
        return [Finding("checks", False, f"they could not be run: {error}", "look at the machine's disks")]
