"""The amounts of work that `harvester report` adds up."""

from typing import NamedTuple


class WorkAmounts(NamedTuple):
    held_cpu_s: float = 0.0
    """This is the cpus that were set aside, times the time for which the job ran."""
    used_cpu_s: float = 0.0
    unmetered_cpu_s: float = 0.0
    """The energy of this much of `used_cpu_s` was not measured."""
    joules: float = 0.0
    saved_cpu_s: float = 0.0
    lost_cpu_s: float = 0.0

    def minus(self, other: "WorkAmounts") -> "WorkAmounts":
        return WorkAmounts(*(own - others for own, others in zip(self, other, strict=True)))


class Work(NamedTuple):
    """What one attempt did between two times of the wall clock."""

    user: str
    """This is the user's key."""
    user_name: str
    group: str
    machine: str
    started_at: float
    ended_at: float
    amounts: WorkAmounts

    def amounts_within(self, since: float, until: float) -> WorkAmounts | None:
        """Returns the part that falls in a period, or None if there is none.

        The running is taken to be even. Work is saved or lost at the end.
        """
        if self.ended_at < since or self.started_at >= until:
            return None
        lasted_s = self.ended_at - self.started_at
        inside_s = min(self.ended_at, until) - max(self.started_at, since)
        part = inside_s / lasted_s if lasted_s else 1.0
        amounts = WorkAmounts(*(part * amount for amount in self.amounts))
        at_the_end = self.amounts if self.ended_at < until else WorkAmounts()
        return amounts._replace(saved_cpu_s=at_the_end.saved_cpu_s, lost_cpu_s=at_the_end.lost_cpu_s)
