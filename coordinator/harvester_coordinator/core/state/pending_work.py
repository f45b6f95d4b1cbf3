"""What the changes made during one event still call for."""

from typing import TypeVar

from harvester.model import ItemResult
from harvester_coordinator.core.actions import Action, Erase, Record, Store, StoreResults
from harvester_coordinator.core.state.records import Job, Task

_Value = TypeVar("_Value")


class PendingWork:
    """`SiteState` adds to this as it changes, and the dispatcher takes from it before the event is over.

    Dictionaries serve as sets here, because their order makes a simulation repeat exactly.
    """

    def __init__(self) -> None:
        self.needs_placing = False
        self.dirty_machines: dict[str, None] = {}
        """The free room of these machines must be measured again."""
        self.dirty_jobs: dict[str, None] = {}
        """These jobs with items may need more tasks, or fewer."""
        self.agents_to_notify: dict[str, None] = {}
        self.parents_with_news: dict[str, list[ItemResult]] = {}
        """These jobs have started or finished, or have these new results. Their children must be told."""
        self.jobs_with_news: dict[str, None] = {}
        """These jobs have `--notify`, and may have ended, been held, or gone on again."""
        self.bound_tasks: list[tuple[Task, list[str]]] = []
        """These tasks have just been queued, each with the machines that were kept for it."""
        self.ended_jobs: list[Job] = []
        self._writes: dict[int, Action] = {}
        self._actions: list[Action] = []
        self._results: dict[str, list[ItemResult]] = {}

    def store(self, record: Record) -> None:
        self._writes[id(record)] = Store(record)

    def erase(self, record: Record) -> None:
        self._writes[id(record)] = Erase(record)

    def store_result(self, job: str, result: ItemResult) -> None:
        self._results.setdefault(job, []).append(result)

    def add_action(self, action: Action) -> None:
        self._actions.append(action)

    def take_writes(self) -> list[Action]:
        results = (StoreResults(*each) for each in self._results.items())
        writes = [*self._writes.values(), *results, *self._actions]
        self._writes = {}
        self._actions = []
        self._results = {}
        return writes

    def take_dirty_machines(self) -> list[str]:
        return _take_keys(self.dirty_machines)

    def take_agents_to_notify(self) -> list[str]:
        return _take_keys(self.agents_to_notify)

    def take_jobs_with_news(self) -> list[str]:
        return _take_keys(self.jobs_with_news)

    def take_ended_jobs(self) -> list[Job]:
        ended = self.ended_jobs
        self.ended_jobs = []
        return ended

    def take_bound_tasks(self) -> list[tuple[Task, list[str]]]:
        bound = self.bound_tasks
        self.bound_tasks = []
        return bound


def _take_keys(keys: dict[_Value, None]) -> list[_Value]:
    taken = list(keys)
    keys.clear()
    return taken
