"""Prints the end of a job's file, and follows that file from machine to machine until the job ends."""

import contextlib
import time
from collections.abc import Callable
from typing import NoReturn

from harvester.client.job_files import (
    JobFiles,
    LiveFiles,
    NoSuchFile,
    Source,
    StoredFiles,
    has_ended,
    open_job_files,
)
from harvester.client.watch import current
from harvester.errors import Unreachable
from harvester.formatting.units import format_size
from harvester.protocol.rpc import RpcClient
from harvester.protocol.stream import StreamBroken

_LOOK_S = 0.2
_WAIT_S = 0.5
_FIRST_STEP_BYTES = 64 << 10
_STEP_BYTES_MAX = 8 << 20
_OVERLAP_BYTES = 1024
"""Each look reads this much again, to notice a file that was written anew."""
_FIRST_REMEMBERED_BYTES = 1 << 20
_REMEMBERED_BYTES_MAX = 32 << 20


def start_of_last_lines(files: JobFiles, path: str, size: int, lines: int) -> int:
    """Returns the offset at which the file's last lines begin."""
    if lines == 0:
        return size
    stop = size - 1  # A newline at the very end begins no further line.
    step_bytes = _FIRST_STEP_BYTES
    while stop > 0:
        start = max(0, stop - step_bytes)
        data = b"".join(files.read(path, start, stop - start))
        if (found := data.count(b"\n")) >= lines:
            return start + len(data.rsplit(b"\n", lines)[0]) + 1
        lines -= found
        stop = start
        step_bytes = min(2 * step_bytes, _STEP_BYTES_MAX)
    return 0


class FileFollower:
    """Writes each byte of a file once, although the file is seen in several places and may go back in time.

    It remembers the end of what it has seen. A file that has shrunk, or is on another machine, is compared
    with that. Only what lies beyond it is written, or all from the first line that differs.
    """

    def __init__(
        self, path: str, lines: int, write: Callable[[bytes], None], tell: Callable[[str], None]
    ) -> None:
        self.path = path
        self.has_seen_it = False
        self._lines: int | None = lines
        """Only this many of the lines that exist at the first look are wanted. It is None after that."""
        self._write = write
        self.tell = tell
        self._start = 0
        self._seen = bytearray()
        """These are the file's bytes from `_start` on."""
        self._matched = 0
        """The present file is known to agree with what was seen up to this offset."""
        self._stamp: object = None
        self._place: object = None
        self._is_mid_line = False

    @property
    def _end(self) -> int:
        return self._start + len(self._seen)

    def want_it_all(self) -> None:
        """Notes that the file is yet to be written, so that none of its lines is an old one."""
        self._lines = None

    def catch_up(self, files: JobFiles, place: object) -> None:
        """Writes what is new. `place` names the attempt, checkpoint or result that the files are of."""
        info = files.info(self.path)
        if (place, info.size, info.mtime_ns) == self._stamp:
            return
        if self._lines is not None:
            self._skip_to(files, start_of_last_lines(files, self.path, info.size, self._lines))
            self._lines = None
        elif place != self._place or info.size < self._matched or not self._still_matches(files):
            self._compare_anew(info.size, has_moved=place != self._place)
        self.has_seen_it = True
        self._place = place
        for data in files.read(self.path, self._matched):
            self._take(data)
        self._stamp = place, info.size, info.mtime_ns

    def is_ahead_of(self, files: JobFiles) -> bool:
        return files.info(self.path).size < self._end

    def _skip_to(self, files: JobFiles, offset: int) -> None:
        self._start = max(0, offset - _FIRST_REMEMBERED_BYTES)
        self._seen = bytearray().join(files.read(self.path, self._start, offset - self._start))
        self._matched = self._end

    def _still_matches(self, files: JobFiles) -> bool:
        start = max(self._start, self._matched - _OVERLAP_BYTES)
        present = b"".join(files.read(self.path, start, self._matched - start))
        return present == self._seen[start - self._start : self._matched - self._start]

    def _compare_anew(self, size: int, *, has_moved: bool) -> None:
        if size < self._end:
            cause = "the job went back to a checkpoint or to its start, so " if has_moved else ""
            sequel = "lines may be repeated" if size < self._start else "only new or changed lines follow"
            self.tell(f"{cause}{self.path} has shrunk by {format_size(self._end - size)}; {sequel}")
        if size < self._start:
            self._start = size if has_moved else 0
            self._seen.clear()
            self._end_the_line()
        self._matched = self._start

    def _take(self, data: bytes) -> None:
        at = self._matched - self._start
        known = bytes(self._seen[at : at + len(data)])
        self._matched += len(data)
        if data.startswith(known):
            new = data[len(known) :]
        else:
            same = next(index for index, byte in enumerate(known) if byte != data[index])
            line_start = self._seen.rfind(b"\n", 0, at + same) + 1
            new = (bytes(self._seen[line_start:at]) + data)[max(0, line_start - at) :]
            del self._seen[line_start:]
            self._end_the_line()
            self.tell(f"{self.path} has changed; it follows from the first line that differs")
        if new:
            self._write(new)
            self._is_mid_line = not new.endswith(b"\n")
            self._seen += new
            surplus = max(0, len(self._seen) - _REMEMBERED_BYTES_MAX)
            del self._seen[:surplus]
            self._start += surplus

    def _end_the_line(self) -> None:
        if self._is_mid_line:
            self._write(b"\n")
            self._is_mid_line = False


def follow_file(channel: RpcClient, job: str, follower: FileFollower, *, task: int | None, rank: int) -> None:
    """Shows the follower the job's files wherever they are, and returns once it has seen the last of them."""
    job = current(channel, job).job.id
    told = ""
    while True:
        # When a stream breaks, the next look tells where the job has gone, or waits for the coordinator.
        with (
            contextlib.suppress(StreamBroken, Unreachable),
            open_job_files(channel, job, task=task, rank=rank) as files,
        ):
            if isinstance(files, LiveFiles):
                told = ""
                _follow_on_machine(files, follower)
            elif has_ended(files.progress):
                return _finish(files, follower)
            elif files.description != told and (files.progress.awaits_machine or not follower.has_seen_it):
                told = files.description
                _look_while_waiting(files, follower)
        time.sleep(_WAIT_S)


def _follow_on_machine(files: LiveFiles, follower: FileFollower) -> NoReturn:
    is_missing = False
    while True:
        try:
            follower.catch_up(files, files.attempt)
            is_missing = False
        except NoSuchFile:
            follower.want_it_all()
            if not is_missing:
                follower.tell(f"job {files.job} has no {follower.path} just now; waiting for it")
            is_missing = True
        time.sleep(_LOOK_S)


def _look_while_waiting(files: StoredFiles, follower: FileFollower) -> None:
    """Prints what the job wrote before it was saved.

    A checkpoint that is behind is passed over, since the job's machine may yet come back.
    """
    if files.source is Source.INPUTS:
        follower.want_it_all()
        follower.tell(f"{files.state}; waiting for {follower.path}")
        return
    follower.tell(f"{files.description}, until it runs again")
    try:
        if not follower.is_ahead_of(files):
            follower.catch_up(files, files.progress.files)
    except NoSuchFile:
        follower.want_it_all()


def _finish(files: StoredFiles, follower: FileFollower) -> None:
    if not follower.has_seen_it:
        follower.tell(files.description)
        follower.catch_up(files, files.source)
        return
    with contextlib.suppress(NoSuchFile):
        if files.source is Source.RESULT or (
            files.source is Source.CHECKPOINT and not follower.is_ahead_of(files)
        ):
            follower.catch_up(files, files.source)
    follower.tell(files.state)
