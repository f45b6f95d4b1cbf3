"""The messages about jobs and machines.

A field `job` holds an id, a number, a submission's key, or "last".
"""

from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct

from harvester.model import (
    Amount,
    Hex,
    ItemResult,
    LongText,
    MergedOutput,
    MigrationMode,
    OutputSegment,
    PackageSources,
    Seconds,
    ShortText,
    Signal,
    State,
    Sweep,
)
from harvester.model.history import HistoryEntry
from harvester.model.modules import Module
from harvester.model.parents import DependencyOutput
from harvester.model.views import (
    JobSample,
    JobView,
    MachineView,
    OverviewView,
    PoolSample,
    QueueView,
    WhyView,
)
from harvester.protocol.messages.base import Reply, Request
from harvester_checkpoint.store.blobs import Blob

JOBS_PER_PAGE_MAX = 200
WANTED_RANGES_MAX = 10_000
ENDED_PER_NEWS_MAX = 256


class Watch(Request, frozen=True):
    """Asks for `Progress`, which comes once its revision differs from `seen`, or after a few seconds."""

    job: ShortText
    seen: int | None = None
    task: Amount = 0
    """The output and files of this task are wanted."""
    label: Amount | None = None
    """If this is set, those of the array's item with this label are wanted instead."""
    in_full: bool = False
    """The reply should list all of an array's attempts."""


class Progress(Reply, frozen=True):
    job: JobView
    output: list[OutputSegment]
    history: list[HistoryEntry]
    inputs: Blob
    files: Blob | None
    """This is the manifest of the result, or else of the last checkpoint."""
    awaits_machine: bool = False
    is_held_back: bool = False
    """The job is held, or will be once it has stopped."""
    revision: int = 0
    task: int = 0
    """The output is this task's."""
    kind: Literal["plain", "array", "replicated", "calls"] = "plain"
    item_result: ItemResult | None = None
    """This is the result of the item that was asked for, once it has one."""
    merged_output: MergedOutput | None = None
    retry_key: str = ""
    """This changes each time that the job is retried, so it tells one result from the next."""
    has_result: bool = False
    """The manifest in `files` is a result, and no checkpoint."""
    output_of_copies: list[list[OutputSegment]] = []
    """For a service, this lists the attempts that each copy keeps. `output` is one of these lists."""


class ListJobs(Request, frozen=True):
    """Asks for a page of the jobs that match all of these filters, newest first. The reply is `Jobs`."""

    states: tuple[State, ...] = ()
    user: ShortText | None = None
    within_s: Seconds | None = None
    """The job was submitted at most this long ago."""
    search: LongText = ""
    """Each word of this occurs in the job's id, its name or the start of its command, in any case."""
    before: Amount | None = None
    """This is the `more_before` of the previous page."""
    limit: Annotated[int, Meta(ge=0, le=JOBS_PER_PAGE_MAX)] = JOBS_PER_PAGE_MAX
    """A page may be shorter than this although more follow, if its jobs are very large."""


class Jobs(Reply, frozen=True):
    jobs: list[JobView]
    more_before: int | None
    """This is None on the last page."""
    counts: dict[State, int]
    """This counts by state the jobs of all pages."""


class FindJobs(Request, frozen=True):
    """Asks for several jobs, each by its id or number. The reply is `FoundJobs`."""

    names: Annotated[tuple[ShortText, ...], Meta(max_length=JOBS_PER_PAGE_MAX)]


class FoundJobs(Reply, frozen=True):
    ids: list[str | None]
    """This gives the job that each name finds. If the jobs are very large, it covers only the first names."""
    jobs: list[JobView]


class AskJobUse(Request, frozen=True):
    """Asks for a job's cpu and memory over time. The reply is `JobUse`."""

    job: ShortText


class JobUse(Reply, frozen=True):
    step_s: float
    """Each sample covers this long, which grows with the job. A period with no report has no sample."""
    samples: list[JobSample]


class AskPoolUse(Request, frozen=True):
    """Asks for the site's use over the last `span_s`, up to 30 days. The reply is `PoolUse`."""

    span_s: Seconds = 3600.0


class PoolUse(Reply, frozen=True):
    step_s: float
    """Each sample covers this long. There is none for a time when the coordinator was not running."""
    samples: list[PoolSample]


class Revisions(Struct, frozen=True):
    """Each of these changes when what it stands for does. They are only to be compared for equality."""

    jobs: int
    """This stands for the jobs that the member may see, but not for their output, cpu or memory."""
    machines: int


class WatchChanges(Request, frozen=True):
    """Asks for `Changes`, which comes once its revisions differ from `seen`, or after a few seconds.

    A busy pool changes all the time, so a caller should pause for a moment before it asks again.
    """

    seen: Revisions | None = None


class Changes(Reply, frozen=True):
    revisions: Revisions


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


class ListMachines(Request, frozen=True):
    """Asks for all of the pool's machines. The reply is `Machines`."""


class Machines(Reply, frozen=True):
    machines: list[MachineView]
    queues: list[QueueView] = []


class AskSources(Request, frozen=True):
    """Asks which packages the machines that may run a job can get for themselves. The reply is `Sources`."""


class Sources(Reply, frozen=True):
    sources: tuple[PackageSources, ...]
    """Machines that are alike in this count once."""


class AskOffer(Request, frozen=True):
    """Asks what the pool has of the things that a batch file may name. The reply is `Offer`."""

    notify: LongText | None = None
    """The job would like its notices sent to this URL."""


class Offer(Reply, frozen=True):
    queues: list[str]
    resources: list[str]
    machines: list[str]
    modules: dict[str, Module]
    has_lmod: bool
    """At least one machine has Lmod."""
    may_notify: bool


class AskOverview(Request, frozen=True):
    """Asks for all that `harvester top` shows. The reply is `Overview`."""


class Overview(Reply, frozen=True):
    overview: OverviewView


class AskTime(Request, frozen=True):
    """Asks for the coordinator's clock and version. The reply is `Time`."""


class Time(Reply, frozen=True):
    wall_time: float
    version: str


class AskWhy(Request, frozen=True):
    """Asks why a job is in its present state. The reply is `Why`."""

    job: ShortText


class Why(Reply, frozen=True):
    why: WhyView


class Cancel(Request, frozen=True):
    """Ends a job. The reply is `Done`."""

    job: ShortText
    tasks: Sweep | None = None
    """If this is set, only the array's tasks with these labels are ended."""


class SendSignal(Request, frozen=True):
    """Sends a signal to a job's tasks that have started and not ended. The reply is `Done`."""

    job: ShortText
    key: Hex
    """A request that repeats this key does nothing."""
    signal: Signal
    tasks: Sweep | None = None
    """If this is set, only the array's tasks with these labels get it."""


class Hold(Request, frozen=True):
    """Stops a job until it is released. The reply is `Done`."""

    job: ShortText
    by_force: bool = False


class Release(Request, frozen=True):
    """Lets a held job run. The reply is `Done`."""

    job: ShortText
    restart: bool = False


class Retry(Request, frozen=True):
    """Runs what has failed or was cancelled again. The reply is `Done`."""

    job: ShortText
    key: Hex
    """A request that repeats this key does nothing."""


class Received(Request, frozen=True):
    """Says that a job's final result has been brought back whole, so that it may expire.

    The reply is `Done`.

    It counts only from the job's own user, and only once the job has ended. Otherwise it does nothing.
    """

    job: ShortText
    retry_key: str = ""
    """This is from the `Progress` that named the result. A retry may have made another result meanwhile."""
    is_in_place: bool = False
    """All of the result has been applied to the folder from which the job was submitted."""


class Forget(Request, frozen=True):
    """Deletes a finished job. The reply is `Done`."""

    job: ShortText


class MoveStage(StrEnum):
    """Says how far a requested move has got."""

    SAVING = "saving"
    SAVED = "saved"
    """The job has left its machine with a checkpoint, and has not loaded that yet."""
    ARRIVED = "arrived"
    FAILED = "failed"


class Migrate(Request, frozen=True):
    """Moves a running job. The reply is `MovePlanned`."""

    job: ShortText
    to: ShortText | None = None
    way: MigrationMode = MigrationMode.AUTO


class MovePlanned(Reply, frozen=True):
    job: Hex
    attempt: int
    """The attempt with this number is to leave."""
    after_event: int
    """The job's history ended with this number when the move was asked for."""
    destination: str
    last_save_failed: bool
    """The job's last save was refused, so the one for this move is likely to be refused too."""


class WatchMove(Request, frozen=True):
    """Asks for `MoveProgress`, which comes once its stage differs from `seen`, or after a few seconds."""

    job: ShortText
    attempt: Amount
    after_event: Amount
    seen: MoveStage | None = None


class MoveProgress(Reply, frozen=True):
    stage: MoveStage
    machine: str = ""
    """Once the job has arrived, it runs on this machine."""
    failure: str = ""
    """If the move has failed, this says why."""


class Drain(Request, frozen=True):
    """Empties a machine and keeps guests away from it, or ends that. The reply is `Done`."""

    machine: ShortText
    draining: bool = True
