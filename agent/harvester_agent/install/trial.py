"""Judges a new agent by what the updater sees of it. Nothing here does I/O or reads a clock."""

from harvester.errors import HarvesterError
from harvester_agent.install.agent_service import Sighting

PATIENCE_S = 120.0
"""An agent has this long to connect at first, and this long to be connected again once its trial is over."""


class Trial:
    """One process must connect, run for `trial_s` from then on, and still answer and be connected."""

    def __init__(self, trial_s: float, now: float) -> None:
        self._trial_s = trial_s
        self._pid = 0
        self._passes_at: float | None = None
        self._fails_at = now + PATIENCE_S

    def has_passed(self, sighting: Sighting, now: float) -> bool:
        """Returns False while the trial goes on. If the agent has failed it, the reason is raised."""
        self._pid = self._pid or sighting.pid
        if not sighting.pid or sighting.pid != self._pid:
            raise HarvesterError(f"the new agent {'did not start' if self._passes_at is None else 'crashed'}")
        if sighting.trouble:
            if now >= self._fails_at:
                raise HarvesterError(f"the new agent runs, but {sighting.trouble}")
            return False
        if self._passes_at is None:
            self._passes_at = now + self._trial_s
            self._fails_at = self._passes_at + PATIENCE_S
        return now >= self._passes_at
