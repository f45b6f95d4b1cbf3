"""Reads an array's tasks as the rows of one table, a page at a time, so that millions take little memory."""

from collections.abc import Iterator

from msgspec.structs import replace

from harvester.jobs.item_command import Rows
from harvester.model.views import TaskView
from harvester.protocol.messages import TASKS_A_PAGE_MAX, ListTasks, Tasks
from harvester.protocol.rpc import RpcClient
from harvester.protocol.transfer import Transfer

_UNNAMED_COLUMN = "value"


class TaskTable:
    """Joins what the home knows of each task with its parameters, which only the job's inputs hold."""

    def __init__(self, channel: RpcClient, job: str) -> None:
        heading = channel.call(ListTasks(job, limit=0), Tasks)
        self.job = heading.job
        self.size = heading.size
        self.parameters = tuple(name or _UNNAMED_COLUMN for name in heading.columns)
        """These are the names of `--grid`, or the columns of `--each` that the command uses."""
        self._channel = channel
        self._transfer = Transfer(channel, job=self.job)
        self._rows = Rows(self._transfer.read_manifest(heading.inputs)) if self.parameters else None

    def pages(self, first: int = 0, limit: int | None = None) -> Iterator[list[TaskView]]:
        """Yields up to `limit` tasks in their order, from the place `first`, which counts from 0."""
        stop = self.size if limit is None else min(self.size, first + limit)
        for start in range(first, stop, TASKS_A_PAGE_MAX):
            yield self._page(start, min(stop - start, TASKS_A_PAGE_MAX))

    def _page(self, first: int, size: int) -> list[TaskView]:
        tasks: list[TaskView] = []
        while len(tasks) < size:  # The home may answer with fewer than were asked for.
            tasks += self._channel.call(
                ListTasks(self.job, first + len(tasks), size - len(tasks)), Tasks
            ).tasks
        return [self._with_parameters(task, item) for item, task in enumerate(tasks, first)]

    def _with_parameters(self, task: TaskView, item: int) -> TaskView:
        if self._rows is None:
            return task
        values = self._rows.of(item, self._transfer)
        return replace(task, parameters=dict(zip(self.parameters, values, strict=False)))
