"""Selection policies choose which task goes, when work must leave a site."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from harvester_coordinator.policies.base import Policy


@dataclass(frozen=True, kw_only=True, eq=False)
class Movable:
    user: str
    cpus: int
    is_running: bool
    """A running task is offered only if it can be saved."""
    bulk_bytes: int
    """A move would send roughly this much. It is zero for a task that has never run."""


class Selection(Policy, ABC):
    takes_running = True
    """If this is false, the policy is not offered running tasks."""

    @abstractmethod
    def choose(self, tasks: Sequence[Movable]) -> Iterable[Movable]:
        """Returns the tasks that may go, in the order that they should.

        The waiting ones are given first. Each kind of request has its turn, in the scheduler's order.
        """


class Waiting(Selection):
    takes_running = False

    def choose(self, tasks: Sequence[Movable]) -> Iterable[Movable]:
        return (task for task in tasks if not task.is_running)


class Cheapest(Selection):
    def choose(self, tasks: Sequence[Movable]) -> Iterable[Movable]:
        return sorted(tasks, key=lambda task: (task.is_running, task.is_running and task.bulk_bytes))


BUILT_IN: dict[str, type[Selection]] = {"waiting": Waiting, "cheapest": Cheapest}
