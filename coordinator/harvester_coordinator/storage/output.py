"""Stores what attempts have printed, in one append-only file for each stream of each attempt."""

import contextlib
import threading
from collections import Counter
from collections.abc import Container, Mapping
from pathlib import Path

from harvester.errors import ErrorCode, RequestError
from harvester.host.log_file import ROTATE_AT_BYTES, UNFENCED, Excerpt, FileChanges, LogFile
from harvester.model import STREAMS, AttemptKey, Stream
from harvester_checkpoint.store import disk

_OWN_FILES = "*.*.*.std*"
"""The folder may also hold files of the system's, such as lost+found and those that NFS leaves."""


class OutputFiles:
    def __init__(self, folder: Path, changes: FileChanges = UNFENCED) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self._changes = changes
        self._lock = threading.Lock()

    def append(self, key: AttemptKey, stream: Stream, offset: int, data: bytes) -> int:
        """Returns the stream's length afterwards.

        Data that would leave a gap is ignored, and nothing is overwritten.
        """
        with self._lock:
            return self._log(key, stream).extend(offset, data)

    def drop_before(self, key: AttemptKey, stream: Stream, offset: int) -> int:
        """Drops the older part of a service's stream, and returns how many bytes that has freed."""
        log = self._log(key, stream)
        with self._lock:
            # The rest is copied, so it must be short whatever the agent says.
            return log.drop_before(max(offset, log.kept().stop - 2 * ROTATE_AT_BYTES), durable=True)

    def lengths(self, key: AttemptKey) -> dict[Stream, int]:
        return {stream: self._log(key, stream).kept().stop for stream in STREAMS}

    def read(self, key: AttemptKey, stream: Stream, offset: int, length: int) -> Excerpt:
        log = self._log(key, stream)
        if log.kept().stop < offset + length:
            raise RequestError(
                f"some of job {key.job}'s output is missing at the coordinator", ErrorCode.DAMAGED
            )
        return log.read(offset, length)

    def commit(self, key: AttemptKey, lengths: Mapping[Stream, int]) -> None:
        present = self.lengths(key)
        written = [stream for stream, length in lengths.items() if length]
        for stream in written:
            if present[stream] < lengths[stream]:
                raise RequestError("some of the output is not at the coordinator", ErrorCode.INCOMPLETE)
            with contextlib.suppress(FileNotFoundError):  # What has just replaced it is durable.
                self._log(key, stream).sync()
        if written:
            disk.sync(self._folder)

    def bytes_by_job(self) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for path in self._folder.glob(_OWN_FILES):
            with contextlib.suppress(FileNotFoundError):
                sizes[_job_of(path)] += path.stat().st_size
        return sizes

    def sweep(self, kept_jobs: Container[str], oldest_attempts: Mapping[tuple[str, int], int]) -> None:
        """Deletes the output of other jobs, and that of a task's attempts before its oldest one."""
        for path in self._folder.glob(_OWN_FILES):
            job, task, attempt, *_ = path.name.split(".")
            if job not in kept_jobs or int(attempt) < oldest_attempts.get((job, int(task)), 0):
                with self._lock:  # It may be the scratch file of `drop_before`.
                    self._changes.remove(path)

    def _log(self, key: AttemptKey, stream: Stream) -> LogFile:
        return LogFile(self._folder / f"{key}.{stream}", self._changes)


def _job_of(path: Path) -> str:
    return path.name.partition(".")[0]
