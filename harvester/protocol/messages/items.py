"""The messages about the items of arrays and executors, between a home, its workers and the submitter."""

from typing import Annotated, Literal

from msgspec import Meta

from harvester.model import Amount, AttemptKey, Call, ItemResult, MergedOutput, ShortText, State
from harvester.model.views import TaskView
from harvester.protocol.messages.base import Reply, Request
from harvester_checkpoint.store.blobs import Blob

BATCH_MAX = 4096
TASKS_A_PAGE_MAX = 2048
PART = "part"
"""A call's large argument is the attachment with this name, in a manifest of its own."""


class GetBatch(Request, frozen=True):
    """Hands in a worker's results, and returns the rest of its batch. A `Batch` follows within a second."""

    attempt: AttemptKey
    sequence: Amount
    """Requests are counted from 1, so that the home can recognise a repeat."""
    results: Annotated[list[ItemResult], Meta(max_length=BATCH_MAX)]
    wants: Annotated[int, Meta(ge=0, le=BATCH_MAX)]
    keeps: Amount | None = None
    """This item is still running, so it is not returned."""


class Batch(Reply, frozen=True):
    """The items that a batch worker is to run next."""

    items: list[int]
    calls: list[Call] = []
    lasts_s: float = 0.0
    """The worker should ask for as many items as it can run in this time."""
    is_dismissed: bool = False


class ListItemResults(Request, frozen=True):
    """Asks for a page of results, in the order of their items. The reply is `ItemResults`."""

    job: ShortText
    first: Amount = 0
    only: Literal["all", "unbroken", "failed"] = "all"
    """With `unbroken`, the list stops at the first item that has not ended."""


class ItemResults(Reply, frozen=True):
    results: list[ItemResult]
    labels: list[int]


class ListTasks(Request, frozen=True):
    """Asks for a page of an array's tasks, whether they have ended or not. The reply is `Tasks`."""

    job: ShortText
    first: Amount = 0
    limit: Annotated[int, Meta(ge=0, le=TASKS_A_PAGE_MAX)] = TASKS_A_PAGE_MAX


class Tasks(Reply, frozen=True):
    job: str
    size: int
    """The array has this many tasks in all."""
    columns: tuple[str, ...]
    inputs: Blob
    tasks: list[TaskView]
    """There may be fewer than were asked for. They lack their parameters, which are among the inputs."""


class MergeOutputs(Request, frozen=True):
    """Asks for the files of the items that have ended so far. The reply is `Merged`."""

    job: ShortText


class Merged(Reply, frozen=True):
    merged_output: MergedOutput


class SubmitCalls(Request, frozen=True):
    """Adds an executor's next calls to its job. The reply is `Done`."""

    job: ShortText
    first: Amount
    calls: Annotated[list[Call], Meta(max_length=BATCH_MAX)]
    total: Amount
    """This also counts the calls that the executor has not sent yet."""
    is_last: bool = False


class GetResults(Request, frozen=True):
    """Asks for the results of calls. `CallResults` follows once there is news, or within a second."""

    job: ShortText
    taken: Annotated[list[Amount], Meta(max_length=BATCH_MAX)]
    """The executor has the results of these calls, so the home may forget them."""
    total: Amount
    wanted: Amount


class CallResults(Reply, frozen=True):
    results: list[ItemResult]
    wanted: int
    """Calls up to this number could start now. The executor keeps the rest, which it can still cancel."""
    state: State
    reason: str
    inputs: Blob
    is_abandoned: bool = False
    """The job was ended because its executor had gone silent."""
