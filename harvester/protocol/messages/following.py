"""The messages by which one connection follows many jobs, and hears of each task as it ends."""

from typing import Annotated

from msgspec import Meta, Struct

from harvester.model import Amount, ItemResult, OutputSegment, ShortText, State
from harvester.model.views import JobView
from harvester.protocol.messages.agents import DependencyOutput
from harvester.protocol.messages.base import Reply, Request
from harvester_checkpoint.store.blobs import Blob

WANTED_RANGES_MAX = 10_000


class WatchOwnJobs(Request, frozen=True):
    """Asks which of the caller's numbered jobs have changed or printed since the revision `seen`.

    `ChangedJobs` follows once there is one, or within a second.
    """

    seen: int | None = None
    waits: bool = True
    """If this is false, the reply comes at once."""


class ChangedJobs(Reply, frozen=True):
    revision: int
    numbers: list[int] | None
    """This is None if any job may have changed, as after a restart of the coordinator."""


class AskNews(Request, frozen=True):
    """Asks about the tasks of a job that have started or ended. The reply is `News`."""

    job: ShortText
    wanted: Annotated[list[tuple[Amount, Amount]], Meta(max_length=WANTED_RANGES_MAX)]
    """Only the items in these half-open ranges are wanted. A job that is no array has only item 0."""


class TaskNews(Struct, frozen=True, omit_defaults=True):
    """Describes one item of an array, a whole job, or one rank of it."""

    item: int
    task: int
    state: State
    output: list[OutputSegment] = []
    """These locate its output, unless that is inside its result."""
    machine: str = ""
    """Its latest attempt has started on this machine. This is empty if it never ran."""
    attempt: int = 0
    result: ItemResult | None = None
    """This is set once it has ended for good. The ranks of a job all get theirs at once."""


class News(Reply, frozen=True):
    job: JobView
    inputs: Blob
    parents: tuple[DependencyOutput, ...]
    """The job starts among its inputs, with the changes of these parents."""
    retry_key: str
    tasks: list[TaskNews]
    """If any of these has ended, there may be more that have."""
