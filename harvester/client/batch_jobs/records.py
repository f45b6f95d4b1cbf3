"""Stores, in the member's folder, which jobs are followed and how much of each has been delivered.

`batch-jobs/` has each job's record and state, which outlast the job's delivery. `following/` has an entry for
everything that still needs attention, and is removed when it is empty. So one `stat` tells a command that
there is nothing to do.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct, field

from harvester.client.output_file import Place
from harvester.host.versioned_file import VersionedFile
from harvester.jobs.arrays import Labels
from harvester.membership.member import MemberFolder
from harvester.model import State, Sweep
from harvester_checkpoint.store.manifest import Redirections

_KEPT_S = 30 * 86400.0
_NOTICES = "notices"
_NOTICES_BYTES_MAX = 16 << 10

Stamp = tuple[int, int]
"""A file's size, and its date in nanoseconds."""


class TaskLogs(Struct, frozen=True, array_like=True):
    """The files of one task's streams, as absolute paths with no link in them. Either may be empty."""

    stdout: str = ""
    stderr: str = ""


class FollowedJob(Struct, frozen=True):
    """What the follower must know of a job. It is written once, before the job is submitted."""

    number: int
    key: str
    """The job is submitted with this key, which finds it at the coordinator."""
    root: str
    """The paths of the job's files are relative to this folder."""
    tasks: list[TaskLogs]
    submitted_ns: int
    far_folders: dict[str, str] = {}
    """This maps each folder outside the root that the job was given to its place among the job's files."""
    rewritten: list[str] = []
    """At these places the job was given other contents than the user's, so they never come back."""
    sweep: Sweep | None = None
    stale_logs: dict[str, Stamp] = {}
    """A task that starts empties its log, if that is listed here and nobody has written to it since."""
    redirections: Redirections | None = None
    """This is None if the tasks run in scratch folders, so that they cannot append to the user's files."""
    listener: str = ""
    """This names one of `listeners.LISTENERS`."""
    listener_data: str = ""
    """Only that listener reads this."""


class Outcome(Struct, frozen=True):
    """How a followed job has ended."""

    state: State
    exit_code: int | None = None
    """This is None if the job ended without one, or if the coordinator no longer has it."""
    reason: str = ""
    job: str = ""
    """This is the job's id, unless the coordinator never had it."""


class LogPlace(Struct):
    """How much of one stream of one task is in its file."""

    path: str
    stream: Place = field(default_factory=Place)
    run_start: int = 0
    run_stop: int = 0
    """Between these two offsets, the file holds the end of that and nothing else."""


class Delivery(Struct):
    """How much of a job is in the user's folder."""

    waiting: list[tuple[int, int]]
    """The tasks in these half-open ranges of positions have not been delivered."""
    outcome: Outcome | None = None
    """This is set once all of the job has been delivered."""
    trouble: str = ""
    """If the last try to deliver has failed, this says why. The follower goes on trying for a while."""
    notices: list[str] = []
    """These are the first few things that the user should know about the delivery."""
    retry_key: str = ""
    retried_ns: int = 0
    undone: list[tuple[int, int]] = []
    """These tasks have been delivered, but did not succeed, so `harvester retry` would run them again."""
    started: dict[int, int] = {}
    """Maps the position of each task that has started, and is not delivered, to its latest attempt."""
    logs: dict[str, LogPlace] = {}
    """These are the logs that are still growing."""


class Records:
    """The followed jobs of one member folder. Only the follower changes a job's `Delivery`."""

    def __init__(self, member: MemberFolder) -> None:
        self.member = member
        self._data = member.path / "batch-jobs"

    def path_of(self, number: int, kind: str) -> Path:
        return self._data / f"{number}.{kind}"

    def job(self, number: int) -> FollowedJob | None:
        return VersionedFile(self.path_of(number, "job"), FollowedJob).read()

    def delivery(self, number: int) -> Delivery | None:
        """Returns None until the follower has delivered something of the job."""
        return VersionedFile(self.path_of(number, "state"), Delivery).read()

    def add(self, job: FollowedJob) -> None:
        self.member.make(self._data.name)
        self.remove(job.number)  # A pool that was joined before may have given out the same number.
        VersionedFile(self.path_of(job.number, "job"), FollowedJob).write(job)
        self.mark(str(job.number))

    def save(self, number: int, delivery: Delivery, *, durable: bool) -> None:
        VersionedFile(self.path_of(number, "state"), Delivery).write(delivery, durable=durable)

    def remove(self, number: int) -> None:
        self.unmark(str(number))
        for kind in ("job", "state", "pending"):
            self.path_of(number, kind).unlink(missing_ok=True)

    def expire(self) -> None:
        """Removes the records of the jobs that were delivered long ago."""
        for state in self._data.glob("*.state"):
            if state.stat().st_mtime < time.time() - _KEPT_S and not self.is_followed(int(state.stem)):
                self.remove(int(state.stem))

    def is_followed(self, number: int) -> bool:
        return (self.member.following / str(number)).exists()

    def is_delivered(self, number: int) -> bool:
        """Says whether nothing more will come from a job, as is true of one that is not followed here."""
        return not self.is_followed(number)

    def undelivered_labels(self, number: int) -> set[int]:
        if not self.is_followed(number) or (job := self.job(number)) is None:
            return set()
        delivery = self.delivery(number)
        labels = Labels(job.sweep)
        waiting = delivery.waiting if delivery else [(0, len(job.tasks))]
        return {labels.of(position) for start, stop in waiting for position in range(start, stop)}

    # The entries of `following/`

    def entries(self) -> list[str]:
        """Lists the jobs and drivers that need attention."""
        try:
            names = os.listdir(self.member.following)
        except FileNotFoundError:
            return []
        return [name for name in names if name.isdecimal() or name.endswith(".driver")]

    def followed(self) -> set[int]:
        return {int(name) for name in self.entries() if name.isdecimal()}

    def mark(self, name: str) -> None:
        """Marking a job again changes `marked_ns`, which has the follower try at once what had failed."""
        with self._appending(name), suppress(FileNotFoundError):
            os.utime(self.member.following / name)

    def marked_ns(self, number: int) -> int | None:
        try:
            return (self.member.following / str(number)).stat().st_mtime_ns
        except FileNotFoundError:
            return None

    def unmark(self, name: str) -> None:
        (self.member.following / name).unlink(missing_ok=True)
        with suppress(OSError):
            self.member.following.rmdir()

    def leave_notice(self, line: str) -> None:
        """Keeps a line for the user's next command. Past a limit, only the follower's log has it."""
        with self._appending(_NOTICES) as descriptor:
            size = os.fstat(descriptor).st_size
            if size < _NOTICES_BYTES_MAX:
                data = f"{line}\n".encode(errors="backslashreplace")
                if size + len(data) >= _NOTICES_BYTES_MAX:
                    data += f"there may be more in {self.member.path / 'follower.log'}\n".encode()
                os.write(descriptor, data)

    def take_notices(self) -> list[str]:
        taken = self.member.following / f"{_NOTICES}-{os.getpid()}"
        try:
            (self.member.following / _NOTICES).rename(taken)
        except FileNotFoundError:
            return []
        lines = taken.read_text(encoding="utf-8", errors="replace").splitlines()
        self.unmark(taken.name)
        return lines

    @contextmanager
    def _appending(self, name: str) -> Iterator[int]:
        """Opens an entry. Another process may remove the folder just after it has been made."""
        descriptor = None
        while descriptor is None:
            folder = self.member.make(self.member.following.name)
            with suppress(FileNotFoundError):
                descriptor = os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
