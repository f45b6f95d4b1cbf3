"""What comes of running: snapshots, the ends of attempts, and the results of items."""

from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct

from harvester.model.fields import Amount, ExitCode, LongText, PathText, Seconds, ShortText, Stream
from harvester.model.job import MigrationMode, State
from harvester.model.lifecycle import Restart
from harvester.model.machine import Capabilities
from harvester_checkpoint.store.blobs import Blob

KILLED = 128 + 9
"""This is the exit code of a job that the pool has ended."""
INLINE_BYTES_MAX = 16 << 10
"""An item's output or value travels inside its result if it is no longer than this."""
SHARED_PARTS_MAX = 1000

PREFIXES_MAX = 32


class EndReason(StrEnum):
    """Says why an attempt ended. The values appear in `--json` as `ended_by`."""

    EXIT = "exit"
    CANCEL = "cancel"
    TIME = "time"
    MEMORY = "memory"
    LIMIT = "limit"
    """The job had too many processes, too much on disk, or too much output."""
    UNHEALTHY = "unhealthy"
    """A copy of a service has failed its probe."""
    OUTGREW = "outgrew"
    """The job stated no memory, and needs more than it could have on that machine."""
    ENVIRONMENT = "environment"
    OWNER = "owner"
    MIGRATE = "migrate"
    DRAIN = "drain"
    PREEMPT = "preempt"
    """The job's home wanted the room for another job, or the job was put on hold."""
    SHUTDOWN = "shutdown"
    UNSAVED = "unsaved"
    """The program was asked for a periodic checkpoint, and ended without saving."""
    LOST = "lost"
    """The machine went silent, or its agent died."""
    FAULT = "fault"
    """The machine could not do its part, for example because its disk was full."""
    BAD_CHECKPOINT = "bad_checkpoint"
    UNLOADABLE = "unloadable"
    """The checkpoint arrived whole and did not load, which may be this machine's fault."""
    BAD_INPUT = "bad_input"
    UNSHARED = "unshared"
    """An item did not suit a batch worker's shared sandbox, most often because it ran too long."""
    WITHDRAWN = "withdrawn"
    """The machine declined before anything had started."""

    @property
    def has_result(self) -> bool:
        """Says whether the attempt's files and output are what the submitter gets."""
        return self in (
            EndReason.EXIT,
            EndReason.CANCEL,
            EndReason.TIME,
            EndReason.MEMORY,
            EndReason.LIMIT,
            EndReason.UNHEALTHY,
        )


class Snapshot(Struct, frozen=True):
    """An attempt's files, memory and output at one instant. It is a checkpoint, or the result."""

    number: Amount
    manifest: Blob
    output_bytes: dict[Stream, Amount]
    """This attempt had written so much to each stream."""
    folder: PathText = ""
    """The job saw its folder at this path."""
    method: ShortText = ""
    """This names the checkpoint method that made it. Only agents interpret it. A result has none."""
    requires: Capabilities = ()
    """A machine must have these capabilities to resume from it."""
    has_memory: bool = False
    """It holds the job's memory as well as its files, so a process goes on from where it was."""
    is_transparent: bool = False
    """The job took no part in saving itself, so a failure soon after a resume may be the move's fault."""
    python: ShortText | None = None
    """This version of Python wrote the memory, if there is any."""
    ran_s: Seconds = 0.0
    """The task had run for this long, over all of its attempts."""
    dropped: LongText = ""
    """This says what `--checkpoint force` left out."""
    memory_bytes: Amount = 0
    """The job was using this much memory, apart from what saving it took."""
    saving_s: Seconds = 0.0
    """This much of `ran_s` went on saving and loading the job, and does not count against its time limit."""
    python_prefixes: Annotated[tuple[tuple[PathText, PathText], ...], Meta(max_length=PREFIXES_MAX)] = ()
    """On its machines so far, the job's Python and its standard library lay in these folders."""
    is_warned: bool = False
    """The job has had the warning of its time limit."""


class MigrationStats(Struct, frozen=True):
    """Describes how a saved job left its machine."""

    way: MigrationMode
    rounds: Amount
    """This many checkpoints were sent while the job ran on."""
    sent_bytes: Amount
    still_s: Seconds
    """The job had stood still for this long when its home was told that it had left."""


class AttemptEnd(Struct, frozen=True):
    """Tells a job's home why an attempt ended, and what it left."""

    by: EndReason
    exit_code: ExitCode | None = None
    detail: LongText = ""
    result: Snapshot | None = None
    peak_memory_bytes: Amount = 0
    raised: LongText = ""
    """If the job can be saved transparently, this names what ended it.

    That is an exception with its place, or a crash in the form "signal 11".
    """
    migration_stats: MigrationStats | None = None
    restart: Restart | None = None
    """If this is set, the result can serve as a checkpoint."""


class OutputSegment(Struct, frozen=True):
    """The part of a task's output that one attempt wrote."""

    attempt: Amount
    output_bytes: dict[Stream, Amount]


ResultStream = Literal["stdout", "stderr", "value"]
Inline = Annotated[bytes, Meta(max_length=INLINE_BYTES_MAX)]


class ItemResult(Struct, frozen=True, omit_defaults=True):
    """Says how one item of an array or an executor ended, and what it left."""

    item: Amount
    by: EndReason = EndReason.EXIT
    exit_code: ExitCode | None = 0
    detail: LongText = ""
    ran_s: Seconds = 0.0
    inline: dict[ResultStream, Inline] = {}
    enclosed: Annotated[tuple[ResultStream, ...], Meta(max_length=3)] = ()
    """These streams were too long to be inline, and are attachments of `files`."""
    files: Blob | None = None
    """This manifest holds at least the files that the item made."""
    machine: ShortText = ""
    task: Amount = 0
    segments: tuple[OutputSegment, ...] = ()
    """If the item ran as a task of its own, these locate its output."""
    cpu_s: Seconds | None = None
    """This and the peak are None if they were not measured, as for an executor's calls."""
    peak_memory_bytes: Amount | None = None
    started_at: float | None = None
    """The item's home sets this and `ended_at`, by its wall clock."""
    ended_at: float | None = None
    success_code: ExitCode = 0
    """The item's home copies this from the job's specification."""

    @property
    def state(self) -> State:
        if self.by is EndReason.CANCEL:
            return State.CANCELLED
        return (
            State.DONE if self.by is EndReason.EXIT and self.exit_code == self.success_code else State.FAILED
        )


class FolderUpdate(Struct, frozen=True, array_like=True):
    """The changes to an executor's folder since its job was submitted. Updates are numbered from 1."""

    number: Amount
    manifest: Blob


class Call(Struct, frozen=True, array_like=True):
    """One call of a function. Only an executor and its workers can read what is in it."""

    pickles: Annotated[bytes, Meta(max_length=4 * INLINE_BYTES_MAX)]
    shared: Annotated[tuple[Blob, ...], Meta(max_length=SHARED_PARTS_MAX)] = ()
    """Each large argument has a manifest, of which it is the one attachment."""
    update: FolderUpdate | None = None
    """A worker applies this to its folder before it makes the call."""

    @property
    def manifests(self) -> tuple[Blob, ...]:
        return (*self.shared, self.update.manifest) if self.update else self.shared


class MergedOutput(Struct, frozen=True):
    """The files of all of a job's items, laid into one folder."""

    manifests: tuple[Blob, ...] = ()
    clashes: tuple[tuple[str, str], ...] = ()
    """These are some of the paths that two items wrote differently, each with where the later copy went."""
    clash_count: int = 0
