"""Location policies choose where a task goes, among the machines that could take it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from harvester.model.forecast import Forecast, chance_of_return
from harvester_coordinator.policies.base import Policy

_LINK_BYTES_PER_S = 100e6
_BUILD_S = 20.0
_DISTURBANCE_S = 300.0
"""An eviction is taken to cost this much even if no work is lost, because the owner was disturbed."""
_LIKELY_RUNS_S = (1800.0, 3600.0, 7200.0, 14400.0)
"""A task that states no time is assumed to run for each of these with equal chance."""


@dataclass(kw_only=True, slots=True)
class Need:
    user: str
    cpus: int
    memory_bytes: int
    run_s: float | None
    """This is what is left of the task's `--time`."""
    can_be_saved: bool
    bulk_bytes: int


@dataclass(kw_only=True, slots=True)
class Candidate:
    name: str
    cpus: int
    free_cpus: int
    memory_bytes: int
    free_memory_bytes: int
    offered_at: float
    """The machine last answered a poll, or reported having room, at this time."""
    has_chunks: bool
    has_environment: bool
    forecast: Forecast
    missing_input_bytes: int = 0
    """The machine would have to fetch about this much of the job's inputs."""

    def risk(self, seconds: float) -> float:
        """Returns the chance that the machine's owner comes back within that time."""
        return chance_of_return(self.forecast, seconds)


class Location(Policy, ABC):
    is_hasty = False
    """If this is true, the policy decides on the first answer to a poll, and does not wait for the rest."""

    @abstractmethod
    def cost(self, need: Need, machine: Candidate) -> float:
        """Returns the cost of running the task there.

        The lowest wins, and a tie goes to the most free cpus.
        """


class FirstToAnswer(Location):
    is_hasty = True

    def cost(self, need: Need, machine: Candidate) -> float:
        return machine.offered_at


class AtRandom(Location):
    def cost(self, need: Need, machine: Candidate) -> float:
        return self.tuning.dice.random()


class LeastLoaded(Location):
    def cost(self, need: Need, machine: Candidate) -> float:
        return 1 - machine.free_cpus / machine.cpus


class BestFit(Location):
    """Leaves the fewest cpus over, and then the least memory."""

    def cost(self, need: Need, machine: Candidate) -> float:
        memory_over = machine.free_memory_bytes - need.memory_bytes
        return machine.free_cpus - need.cpus + memory_over / (memory_over + (16 << 30))


class ByForecast(Location):
    """Counts the seconds that the task is expected to lose there, to the owner and to fetching."""

    def cost(self, need: Need, machine: Candidate) -> float:
        move_s = need.bulk_bytes / _LINK_BYTES_PER_S
        runs_s = _LIKELY_RUNS_S if need.run_s is None else (need.run_s,)
        evictions_s = sum(
            machine.risk(run_s) * (_DISTURBANCE_S + (2 * move_s if need.can_be_saved else run_s / 2))
            for run_s in runs_s
        )
        fetch_s = (0 if machine.has_chunks else move_s) + (0 if machine.has_environment else _BUILD_S)
        return evictions_s / len(runs_s) + fetch_s + machine.missing_input_bytes / _LINK_BYTES_PER_S


BUILT_IN: dict[str, type[Location]] = {
    "forecast": ByForecast,
    "first": FirstToAnswer,
    "random": AtRandom,
    "least-loaded": LeastLoaded,
    "best-fit": BestFit,
}
