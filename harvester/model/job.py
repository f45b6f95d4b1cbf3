"""What a user asks for: a job's specification, its kind, and the states that it goes through."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from harvester.errors import RequestError
from harvester.model.environment import Environment, Login
from harvester.model.fields import (
    Amount,
    Cpus,
    ExitCode,
    Gpus,
    LongText,
    PathText,
    Positive,
    Seconds,
    ShortText,
)
from harvester.model.image import Image
from harvester.model.lifecycle import Condition, TimeWarning
from harvester_checkpoint.store.blobs import Blob, Digest

TERMINATION_GRACE_S = 10.0
"""A job that is cancelled or out of time may run for this long between SIGTERM and SIGKILL."""
BATCHED_RUN_S_MAX = 20.0
"""A command that runs longer than this in a batch worker starts again alone, where it can be saved."""
COMMAND_BYTES_MAX = 128 << 10
NODES_MAX = 256
NOTIFY_MAX = 8
COPIES_MAX = 64
PORT_MAX = 65535
PROBE_PATH = r"^(/[!-~]{0,1000})?\Z"
STARTUP_S = 60.0
"""A copy of a service has this much running time to pass its probe, until that has proved too little."""
PARENTS_MAX = 1000
RESOURCES_MAX = 16
REPLICAS_MAX = 9
SPANS_MAX = 10_000
SAMPLED_CHUNKS_MAX = 4
DATA_HINTS_MAX = 128
AT_HOME_MAX = 200
TAGS_MAX = 16

_CommandName = Annotated[str, Meta(pattern=r"\A[a-z][a-z0-9_-]{0,40}\Z")]
_JobSideModule = Annotated[str, Meta(pattern=r"\Aharvester\.sandbox(\.[a-z_]{1,40}){1,4}\Z")]


class State(StrEnum):
    """The state of a job, a task or an attempt, as users see it."""

    QUEUED = "queued"
    HELD = "held"
    RUNNING = "running"
    SUSPENDED = "suspended"
    MOVING = "moving"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def is_final(self) -> bool:
        return self in (State.DONE, State.FAILED, State.CANCELLED)


class CheckpointMode(StrEnum):
    """The user's choice with `--checkpoint`. From it, the agent picks a checkpoint method."""

    AUTO = "auto"
    PROCESS = "process"
    FRAMES = "frames"
    FOLDER = "folder"
    FILES = "files"
    FORCE = "force"
    OFF = "off"

    @property
    def has_runtime(self) -> bool:
        """Says whether the job is saved by Harvester's own code, which runs inside its sandbox."""
        return self not in (CheckpointMode.FOLDER, CheckpointMode.FILES, CheckpointMode.OFF)

    @property
    def saves_only_files(self) -> bool:
        """Says whether a checkpoint has no memory, so that the command is run again among its files."""
        return self in (CheckpointMode.FOLDER, CheckpointMode.FILES)

    def conflict_with(self, *, gpus: int, nodes: int) -> str:
        """Says why a job with these resources cannot have this mode. It is empty if the job can."""
        if nodes > 1 and self not in (CheckpointMode.AUTO, CheckpointMode.FILES, CheckpointMode.OFF):
            return f"a parallel job can be saved only with --checkpoint files, not {self}"
        if gpus and self is CheckpointMode.PROCESS:
            return (
                "--checkpoint process cannot save a GPU's memory; "
                "leave it out and call harvester.state(), or use --checkpoint folder or files"
            )
        return ""


class MigrationMode(StrEnum):
    """Says whether a moving job stops before its state is sent, or is copied while it runs."""

    AUTO = "auto"
    DISK = "disk"
    PRECOPY = "precopy"


class Sweep(Struct, frozen=True):
    """The numbers or rows that an array runs its command for. See `harvester.jobs.arrays`."""

    spans: Annotated[tuple[tuple[Amount, Positive, Positive], ...], Meta(min_length=1, max_length=SPANS_MAX)]
    """Each span of labels is given as its first label, its length and its step."""
    columns: Annotated[tuple[LongText, ...], Meta(max_length=1000)] = ()
    """These name the columns of the rows, if there are rows. A plain list's one column has no name."""
    variables: tuple[str, ...] = ()
    """These variables of the job hold placeholders, which each task fills in as it does its command's."""

    @property
    def size(self) -> int:
        return sum(count for _, count, _ in self.spans)


class Single(Struct, frozen=True, tag="single"):
    """A job that is one command on one machine."""


class Gang(Struct, frozen=True, tag="gang"):
    """A parallel job, whose ranks run at the same time on different machines."""

    nodes: Annotated[int, Meta(ge=2, le=NODES_MAX)]


class Array(Struct, frozen=True, tag="array"):
    """A job whose items are commands, each of which may run on several machines that then vote."""

    sweep: Sweep | None = None
    """With no sweep, the job's own command is its one item."""
    replicas: Annotated[int, Meta(ge=1, le=REPLICAS_MAX)] = 1
    at_once: Amount = 0
    """At most this many items run together. Zero means no limit."""


class Calls(Struct, frozen=True, tag="calls"):
    """A job whose items are an executor's calls, which arrive while it runs."""

    at_once: Amount = 0
    """At most this many workers run together. Zero means no limit."""


class Probe(Struct, frozen=True):
    """The check that says whether a copy of a service is healthy."""

    port: Annotated[int, Meta(ge=1, le=PORT_MAX)]
    path: Annotated[str, Meta(pattern=PROBE_PATH)] = ""
    """An HTTP GET of this must succeed. With no path, it is enough that the port takes a connection."""
    startup_s: Seconds = STARTUP_S
    """A copy must first pass within this much running time. The job's home sets it for each attempt."""


class Service(Struct, frozen=True, tag="service"):
    """A job whose copies run on different machines, and start again whenever they end."""

    copies: Annotated[int, Meta(ge=1, le=COPIES_MAX)] = 1
    probe: Probe | None = None


JobKind = Single | Gang | Array | Calls | Service


class DataSample(Struct, frozen=True):
    """The size of a job's input files, and a few chunks that stand for them when the job is placed."""

    size_bytes: Amount
    chunks: Annotated[tuple[Digest, ...], Meta(min_length=1, max_length=SAMPLED_CHUNKS_MAX)]


class JobSpec(Struct, frozen=True, omit_defaults=True):
    """All that is needed to place and run a job. Once its home has accepted it, only open inputs change."""

    command: Annotated[tuple[str, ...], Meta(min_length=1)]
    inputs: Blob
    """This is the manifest of the job's folder."""
    kind: JobKind = Single()
    name: LongText = ""
    cpus: Cpus = 1
    memory_bytes: Amount = 0
    time_s: Seconds | None = None
    on: ShortText | None = None
    require: LongText | None = None
    env: dict[str, str] = {}
    python: PathText | None = None
    saving: CheckpointMode = CheckpointMode.AUTO
    checkpoint_every_s: Seconds | None = None
    """None adapts to the job and its machine, and zero turns periodic checkpoints off."""
    checkpoint_signal: ShortText = "SIGTERM"
    retries: Amount = 0
    stay: bool = False
    environment: Environment | None = None
    folder: PathText = ""
    """This is the path of the submitter's folder. The job sees its copy at the same path if it can."""
    subfolder: PathText = ""
    """The paths in the job's environment start from this folder inside that one."""
    links: Annotated[dict[PathText, PathText], Meta(max_length=16)] = {}
    """If its sandbox allows, the job finds a link at each of these paths, to that place in its folder."""
    at_home: Annotated[tuple[tuple[PathText, PathText], ...], Meta(max_length=AT_HOME_MAX)] = ()
    """At each first path in its own home, the job finds what has the second path in its folder."""
    platform: ShortText | None = None
    """This is set if the job holds compiled code."""
    gpus: Gpus = 0
    network: bool = False
    os: ShortText | None = None
    """This is the submitter's operating system."""
    migrate: MigrationMode = MigrationMode.AUTO
    queue: ShortText = "default"
    priority: Annotated[int, Meta(ge=-1000, le=1000)] = 0
    """This orders the job only among its user's other jobs."""
    resources: Annotated[dict[ShortText, Cpus], Meta(max_length=RESOURCES_MAX)] = {}
    """These are counted resources, such as licences."""
    after: Annotated[tuple[ShortText, ...], Meta(max_length=PARENTS_MAX)] = ()
    """Each of these is short for the condition that a job succeeds."""
    listens: bool = False
    """Other machines must be able to connect to the job."""
    login: Login | None = None
    data: DataSample | None = None
    """The job's home sets this, unless the inputs are small."""
    number: Positive | None = None
    """This is the first of a block of numbers that the user has reserved. Any of them finds the job."""
    conditions: Annotated[tuple[Condition, ...], Meta(max_length=PARENTS_MAX)] = ()
    any_condition: bool = False
    """It is enough that one of the conditions is met."""
    not_before: Seconds | None = None
    """The job does not start before this time, by its home's wall clock."""
    inputs_open_s: Seconds = 0.0
    """The job waits up to this long for `CloseInputs`, with which its user may still add to its inputs."""
    held: bool = False
    """The job is submitted on hold."""
    time_warning: TimeWarning | None = None
    restart_code: ExitCode | None = None
    """A task that exits with this has its files saved as a checkpoint, and is run again among them."""
    may_ask_to_restart: bool = False
    """See `RESTART_FILE_VARIABLE`."""
    may_exceed_memory: bool = False
    """`memory_bytes` is set aside, but is no limit. Beyond it the job fares like one that stated none."""
    success_code: ExitCode = 0
    """A task that exits with this is done. Any other exit is a failure."""
    final_codes: Annotated[tuple[ExitCode, ...], Meta(max_length=256)] = ()
    """A task that fails with one of these is not tried again, even if it has `retries` left."""
    tags: Annotated[dict[ShortText, LongText], Meta(max_length=TAGS_MAX)] = {}
    """These mean nothing to the pool. They come back in the job's view."""
    entry_points: Annotated[dict[_CommandName, _JobSideModule], Meta(max_length=32)] = {}
    """The job finds these commands on its PATH. Each calls `main` in that module, on the agent's Python."""
    submitted_as: tuple[str, ...] = ()
    """For a batch file's job, this is the file's name and the arguments. Only the lasting records use it."""

    @property
    def command_as_submitted(self) -> tuple[str, ...]:
        return self.submitted_as or self.command

    @property
    def nodes(self) -> int:
        return self.kind.nodes if isinstance(self.kind, Gang) else 1

    @property
    def copies(self) -> int:
        """Returns the number of a service's copies, or 0 for any other job."""
        return self.kind.copies if isinstance(self.kind, Service) else 0

    @property
    def probe(self) -> Probe | None:
        return self.kind.probe if isinstance(self.kind, Service) else None

    @property
    def sweep(self) -> Sweep | None:
        return self.kind.sweep if isinstance(self.kind, Array) else None

    @property
    def replicas(self) -> int:
        return self.kind.replicas if isinstance(self.kind, Array) else 1

    @property
    def image(self) -> Image | None:
        return self.environment.image if self.environment else None

    @property
    def may_restart(self) -> bool:
        return self.restart_code is not None or self.may_ask_to_restart

    @property
    def is_reachable(self) -> bool:
        return self.listens or isinstance(self.kind, Gang)

    @property
    def is_savable_on_any_machine(self) -> bool:
        """Says whether the job has a checkpoint method that needs no capability of its machine."""
        if self.saving in (CheckpointMode.AUTO, CheckpointMode.FRAMES, CheckpointMode.FORCE):
            return is_python(self.command)
        return self.saving.saves_only_files

    @property
    def is_savable_only_as_processes(self) -> bool:
        """Says whether the job can be saved on machines that have `SAVES_PROCESSES`, and on no others."""
        may_use_processes = self.saving in (CheckpointMode.AUTO, CheckpointMode.PROCESS) and not self.gpus
        return may_use_processes and not self.is_savable_on_any_machine


def is_python(command: Sequence[str]) -> bool:
    return command[0] in ("python", "python3") or command[0].endswith(".py")


def check_saving(spec: JobSpec) -> None:
    """Refuses a `--checkpoint` that could not save this job on any machine."""
    if conflict := spec.saving.conflict_with(gpus=spec.gpus, nodes=spec.nodes):
        raise RequestError(conflict)
    if spec.saving is CheckpointMode.FRAMES and not is_python(spec.command):
        raise RequestError(
            "--checkpoint frames saves only a Python script with no wrapper around it; "
            "leave it out, or run the script directly"
        )


def check_command(command: Sequence[str], env: Mapping[str, str]) -> None:
    """Refuses a command or variables that no process could be started with."""
    words = [*command, *env, *env.values()]
    if sum(len(word.encode()) + 1 for word in words) > COMMAND_BYTES_MAX:
        raise RequestError(
            f"the command and its variables are over the limit of {COMMAND_BYTES_MAX >> 10} KiB"
        )
    if any("\0" in word for word in words) or any("=" in name or not name for name in env):
        raise RequestError("the command or a variable holds a character that no process can be given")
