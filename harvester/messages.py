"""Everything that is said on the wire. A message's class name is its tag, so names never change.

A member sends a request and its coordinator answers with the reply that the request names, or a `Failure`.
Any message can be lost, so every request is safe to repeat.
"""

from typing import Annotated

from msgspec import Meta, Struct

from harvester.errors import Cause
from harvester.forecast import UNKNOWN, Forecast
from harvester.model import (
    Amount,
    Availability,
    Ending,
    Hex,
    JobSpec,
    MachineInfo,
    Parcel,
    RunKey,
    Seconds,
    Segment,
    Sentence,
    Site,
    State,
    Stream,
    Way,
    Word,
)
from harvester.views import (
    JobView,
    MachineView,
    MemberView,
    OverviewView,
    ReservationView,
    SiteView,
    UserView,
    WhyView,
)
from harvester_checkpoint.blobs import CHUNK_BYTES, Blob, Digest

DIGESTS_PER_MESSAGE = 8192
CHUNKS_PER_MESSAGE = 256
LOSS_EVERY_S = 8 * 3600.0
"""For a machine with no record."""

Chunk = Annotated[bytes, Meta(max_length=CHUNK_BYTES)]
Sizes = list[Annotated[int, Meta(ge=0, le=CHUNK_BYTES)]]
"""See `harvester.squeezing`."""
Signed = Annotated[bytes, Meta(max_length=2048)]


class Message(Struct, frozen=True, tag=True):
    pass


class Request(Message, frozen=True):
    pass


class Reply(Message, frozen=True):
    pass


class Done(Reply, frozen=True):
    note: str = ""


class Failure(Reply, frozen=True):
    cause: Cause
    message: str


# Membership. The signed statements are described in `harvester.trust`.


class Invite(Request, frozen=True):
    """-> Invited"""

    invitation: Signed


class Invited(Reply, frozen=True):
    address: str
    """Where new members should call."""


class Join(Request, frozen=True):
    """Sent under the invitation's key. -> Joined"""

    claim: Signed


class Joined(Reply, frozen=True):
    name: str
    invitation: Signed


class Revoke(Request, frozen=True):
    """-> Done"""

    revocation: Signed


class ListMembers(Request, frozen=True):
    """-> Members"""


class Members(Reply, frozen=True):
    members: list[MemberView]


class ListSites(Request, frozen=True):
    """-> Sites"""


class Sites(Reply, frozen=True):
    sites: list[SiteView]


# Agents. A report is the agent's whole state, and orders are all that its home wants changed in it.


class RunReport(Struct, frozen=True):
    key: RunKey
    state: State
    started: bool
    savable: bool = False
    failed_saves: Amount = 0
    why_unsaved: Sentence = ""
    parked: bool = False
    """Saved and frozen: it would lose nothing by leaving."""
    checkpoint: Parcel | None = None
    ending: Ending | None = None
    at_work: bool = False
    """It has started and, if it had a checkpoint, has loaded that."""
    seeks: bool = False
    """It is leaving by pre-copy, and wants a destination to be prepared."""
    prepared: bool = False
    follows: Parcel | None = None
    """The newest checkpoint that a prepared attempt has been told of."""
    caught_up: bool = False
    bulk_bytes: Amount = 0
    """Roughly what a move would send."""
    yields: bool = False
    """A rank that is frozen for its own machine's sake."""
    port: Annotated[int, Meta(ge=0, le=65535)] = 0
    """A free one, on which a rank's peers may find it."""


class Report(Request, frozen=True):
    """-> Orders, which also come unasked."""

    boot: Hex
    sequence: Amount
    machine: MachineInfo
    availability: Availability
    reason: Sentence
    free_cpus: Amount
    free_memory_bytes: Amount
    runs: tuple[RunReport, ...] = ()
    free_gpus: Amount = 0
    shortage: Sentence = ""
    """Why it takes no more guests for now."""
    keepsakes: tuple[RunKey, ...] = ()
    """Past attempts whose chunks it still has."""
    forecast: Forecast = UNKNOWN
    lender: Word = ""
    """To a home that has borrowed the machine: the machine's own coordinator."""
    lodgers: tuple[tuple[Hex, Amount], ...] = ()
    """To its own coordinator: the home of each run that is another's, and the cpus that it holds."""


class Loan(Struct, frozen=True):
    """The agent is to call this home, and take its guests for a while. Those that have come may stay."""

    site: Site
    cpus: int
    lasts_s: float


class Bequest(Struct, frozen=True):
    """A parent's files. What it made of its inputs goes to its children."""

    job: Hex
    inputs: Blob
    files: Blob


class Assignment(Struct, frozen=True):
    key: RunKey
    spec: JobSpec
    user: str
    checkpoint: Parcel | None = None
    earlier_output_bytes: dict[Stream, int] = {}
    prepared: bool = False
    """It holds its room and may read, but starts only on getting an assignment without this."""
    loss_every_s: float = LOSS_EVERY_S
    """How long a guest of this machine's runs, on average, before unsaved work is lost."""
    inherited: tuple[Bequest, ...] = ()
    peers: tuple[tuple[str, int], ...] = ()
    """Each rank's host and port."""


class Orders(Reply, frozen=True):
    boot: str
    sequence: int
    """Of the latest report that the home has seen."""
    heartbeat_s: float
    draining: bool = False
    start: tuple[Assignment, ...] = ()
    """Also news for a prepared attempt."""
    move: tuple[tuple[RunKey, Way], ...] = ()
    cancel: tuple[RunKey, ...] = ()
    preempt: tuple[tuple[RunKey, bool], ...] = ()
    """Each with whether it must go even if it cannot be saved."""
    freeze: tuple[RunKey, ...] = ()
    """Ranks that wait for another's owner."""
    forget: tuple[RunKey, ...] = ()
    """Ended and recorded, or superseded: kill it if need be, and delete it."""
    recorded: tuple[tuple[RunKey, int], ...] = ()
    """The numbers of checkpoints that now count."""
    resend: tuple[RunKey, ...] = ()
    copied: tuple[tuple[RunKey, int | None], ...] = ()
    """For each run that seeks: the checkpoint that its destination has, or None for no destination."""
    outdated: tuple[RunKey, ...] = ()
    """Keepsakes of tasks that have ended."""
    tell_changes: bool = True
    """If not, a change that concerns no run waits for the next heartbeat."""
    poll: bool = False
    """Report at once."""
    loan: Loan | None = None
    clears_lodgers: bool = False
    """Other homes' runs must go, saved or not."""
    shunned: tuple[str, ...] = ()
    """Homes that were revoked. Like the two before, this counts only from the machine's own coordinator."""


class RollCall(Reply, frozen=True):
    """Comes unasked, when a second agent calls with the same key. The answer is a report."""


# Bulk data. An agent names the attempt that it acts for; a user reaches their own chunks.


class FindLacking(Request, frozen=True):
    """-> Lacking"""

    run: RunKey | None
    digests: Annotated[list[Digest], Meta(max_length=DIGESTS_PER_MESSAGE)]


class Lacking(Reply, frozen=True):
    digests: list[Digest]


class PutChunks(Request, frozen=True):
    """-> Done"""

    run: RunKey | None
    chunks: Annotated[list[Chunk], Meta(max_length=CHUNKS_PER_MESSAGE)]
    upload_bytes: Amount = 0
    """In the first message of an upload: its whole size, so that one past the quota is refused at once."""
    sizes: Sizes = []


class GetChunks(Request, frozen=True):
    """At most CHUNK_BYTES in all. -> Chunks"""

    run: RunKey | None
    digests: Annotated[list[Digest], Meta(max_length=CHUNKS_PER_MESSAGE)]
    job: Word | None = None
    """Lets the admin reach another user's job."""


class Chunks(Reply, frozen=True):
    chunks: list[Chunk]
    sizes: Sizes = []


class Seal(Request, frozen=True):
    """Asks the home to check that it has all of a parcel, durably. -> Done"""

    run: RunKey
    parcel: Parcel


class Append(Request, frozen=True):
    """-> Appended"""

    run: RunKey
    stream: Stream
    offset: Amount
    data: Chunk


class Appended(Reply, frozen=True):
    length: int


class ReadOutput(Request, frozen=True):
    """-> Output"""

    job: Word
    task: Amount
    attempt: Amount
    stream: Stream
    offset: Amount
    length: Annotated[int, Meta(ge=0, le=CHUNK_BYTES)]


class Output(Reply, frozen=True):
    data: bytes


# Jobs and machines. `job` is an id, a submission's key, or "last".


class Submit(Request, frozen=True):
    """-> Submitted"""

    key: Hex
    spec: JobSpec


class Submitted(Reply, frozen=True):
    job: Hex
    obstacle: str
    """Why no known machine could ever run it, if that is so."""


class Watch(Request, frozen=True):
    """-> Progress, once it differs from the one with the revision `seen`, or after a few seconds."""

    job: Word
    seen: int | None = None
    task: Amount = 0
    """The one whose output and files are wanted."""


class Progress(Reply, frozen=True):
    job: JobView
    output: list[Segment]
    history: list[tuple[int, str]]
    inputs: Blob
    files: Blob | None
    """The result's, or the last checkpoint's."""
    awaits_machine: bool = False
    is_held_back: bool = False
    """It is held, or will be once it has stopped."""
    revision: int = 0


class ListJobs(Request, frozen=True):
    """-> Jobs"""

    after: Amount = 0


class Jobs(Reply, frozen=True):
    jobs: list[JobView]
    more_after: int | None


class ListMachines(Request, frozen=True):
    """-> Machines"""


class Machines(Reply, frozen=True):
    machines: list[MachineView]


class AskOverview(Request, frozen=True):
    """-> Overview"""


class Overview(Reply, frozen=True):
    overview: OverviewView


class AskTime(Request, frozen=True):
    """-> Time"""


class Time(Reply, frozen=True):
    wall_time: float
    version: str


class AskWhy(Request, frozen=True):
    """-> Why"""

    job: Word


class Why(Reply, frozen=True):
    why: WhyView


class Cancel(Request, frozen=True):
    """-> Done"""

    job: Word


class Hold(Request, frozen=True):
    """-> Done"""

    job: Word
    by_force: bool = False


class Release(Request, frozen=True):
    """-> Done"""

    job: Word
    restart: bool = False


class Forget(Request, frozen=True):
    """-> Done"""

    job: Word


class Migrate(Request, frozen=True):
    """-> Done"""

    job: Word
    to: Word | None = None
    way: Way = Way.AUTO


class Drain(Request, frozen=True):
    """-> Done"""

    machine: Word
    draining: bool = True


# Sharing the site.


class ListUsers(Request, frozen=True):
    """-> Users"""


class Users(Reply, frozen=True):
    users: list[UserView]


class Reserve(Request, frozen=True):
    """The named machines or, with none, that many. -> Reservations, with that one alone."""

    id: Hex
    holder: Word
    start: Seconds
    """By the wall clock, like the next."""
    end: Seconds
    machines: Annotated[tuple[Word, ...], Meta(max_length=10_000)] = ()
    count: Amount = 0


class Unreserve(Request, frozen=True):
    """-> Done"""

    id: Word


class ListReservations(Request, frozen=True):
    """-> Reservations"""


class Reservations(Reply, frozen=True):
    reservations: list[ReservationView]


class Reload(Request, frozen=True):
    """-> Done"""
