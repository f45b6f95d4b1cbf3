"""Stores what attempts have printed, in one append-only file for each stream of each attempt."""

import os
import threading
from collections import Counter
from collections.abc import Container, Mapping
from pathlib import Path

from harvester.errors import ErrorCode, RequestError
from harvester.model import STREAMS, AttemptKey, Stream
from harvester_checkpoint.store import disk


class OutputFiles:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self._lock = threading.Lock()

    def append(self, key: AttemptKey, stream: Stream, offset: int, data: bytes) -> int:
        """Returns the stream's length afterwards.

        Data that would leave a gap is ignored, and nothing is overwritten.
        """
        with (
            self._lock,
            open(os.open(self._path(key, stream), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file,
        ):
            if offset <= (length := file.seek(0, os.SEEK_END)):
                file.write(data[length - offset :])
            return file.seek(0, os.SEEK_END)

    def lengths(self, key: AttemptKey) -> dict[Stream, int]:
        paths = {stream: self._path(key, stream) for stream in STREAMS}
        return {stream: path.stat().st_size if path.exists() else 0 for stream, path in paths.items()}

    def read(self, key: AttemptKey, stream: Stream, offset: int, length: int) -> bytes:
        if self.lengths(key)[stream] < offset + length:
            raise RequestError(
                f"some of job {key.job}'s output is missing at the coordinator", ErrorCode.DAMAGED
            )
        with open(self._path(key, stream), "rb") as file:
            file.seek(offset)
            return file.read(length)

    def commit(self, key: AttemptKey, lengths: Mapping[Stream, int]) -> None:
        present = self.lengths(key)
        written = [stream for stream, length in lengths.items() if length]
        for stream in written:
            if present[stream] < lengths[stream]:
                raise RequestError("some of the output is not at the coordinator", ErrorCode.INCOMPLETE)
            disk.sync(self._path(key, stream))
        if written:
            disk.sync(self._folder)

    def bytes_by_job(self) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for path in self._folder.iterdir():
            sizes[_job_of(path)] += path.stat().st_size
        return sizes

    def sweep(self, kept_jobs: Container[str], oldest_attempts: Mapping[tuple[str, int], int]) -> None:
        """Deletes the output of other jobs, and that of a task's attempts before its oldest one."""
        for path in self._folder.iterdir():
            job, task, attempt, _ = path.name.split(".")
            if job not in kept_jobs or int(attempt) < oldest_attempts.get((job, int(task)), 0):
                path.unlink()

    def _path(self, key: AttemptKey, stream: Stream) -> Path:
        return self._folder / f"{key}.{stream}"


def _job_of(path: Path) -> str:
    return path.name.partition(".")[0]
