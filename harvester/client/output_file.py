"""Tracks how much of a job's output has been written, and takes lines back out of a redirected stdout."""

import os
import shutil
import stat
from typing import NamedTuple

from msgspec import Struct

from harvester.host import terminal
from harvester_checkpoint.store.blobs import CHUNK_BYTES

Pieces = list[tuple[int, int]]
"""A stream is described by the attempts that wrote it, each with the length of its piece."""


class Place(Struct):
    """How far a screen has got in its stream. A later screen can go on from here."""

    pieces: Pieces = []
    position: int = 0
    """Up to here, the stream that `pieces` describes is on the screen."""
    shown: Pieces = []
    shown_bytes: int = 0
    """The screen has this much of the stream that `shown` describes, which may be a superseded one."""


class _Run(NamedTuple):
    """A stretch of the file that holds the job's stdout and nothing else."""

    start: int
    stop: int


class Stdout:
    """Writes the job's stdout, and remembers where in the file each byte went.

    Between those bytes may lie the job's stderr and our notices, after `2>&1`. They are kept.
    """

    def __init__(self) -> None:
        status = os.fstat(terminal.STDOUT)
        self._is_a_file = stat.S_ISREG(status.st_mode)
        self._descriptors = [terminal.STDOUT]
        if os.path.samestat(status, os.fstat(terminal.STDERR)):
            self._descriptors.append(terminal.STDERR)
        self._runs: list[_Run] = []
        self._foreign_bytes = status.st_size - self._own_bytes
        """If the file's size is ever not this plus what we wrote, another program is writing to it too."""

    def write(self, data: bytes) -> None:
        terminal.write(terminal.STDOUT, data)
        if self._is_a_file and data:
            stop = self._foreign_bytes + self._own_bytes
            is_adjacent = self._runs and self._runs[-1].stop == stop - len(data)
            self._runs.append(_Run(self._runs.pop().start if is_adjacent else stop - len(data), stop))

    def take_back(self, count: int) -> bool:
        """Removes the last `count` bytes of stdout. Returns False if they are out of reach, as in a pipe."""
        size = self._foreign_bytes + self._own_bytes
        if not self._is_a_file or os.fstat(terminal.STDOUT).st_size != size:
            return False
        kept, unwanted = _split(self._runs, count)
        next_starts = [*(run.start for run in unwanted[1:]), size]
        gaps = [
            _Run(run.stop, start)
            for run, start in zip(unwanted, next_starts, strict=True)
            if run.stop < start
        ]
        try:
            _cut(unwanted[0].start, gaps)
        except OSError:
            return False
        self._runs = kept
        self._foreign_bytes -= count
        return True

    @property
    def _own_bytes(self) -> int:
        return sum(terminal.bytes_written[descriptor] for descriptor in self._descriptors)


def _split(runs: list[_Run], count: int) -> tuple[list[_Run], list[_Run]]:
    """Divides the runs into those before the last `count` bytes, and those that hold them."""
    kept = list(runs)
    unwanted: list[_Run] = []
    while count > 0:
        run = kept.pop()
        cut = max(run.start, run.stop - count)
        if cut > run.start:
            kept.append(_Run(run.start, cut))
        unwanted.append(_Run(cut, run.stop))
        count -= run.stop - cut
    return kept, unwanted[::-1]


def _cut(length: int, gaps: list[_Run]) -> None:
    """Shortens the file to `length`, and then appends what it held in the gaps."""
    import tempfile  # Few jobs get here, and every job would pay for the import.

    with tempfile.TemporaryFile() as others:
        if gaps:
            # The shell opened the file only for writing, so it must be opened again.
            with open(f"/dev/fd/{terminal.STDOUT}", "rb") as file:
                for start, stop in gaps:
                    file.seek(start)
                    for offset in range(start, stop, CHUNK_BYTES):
                        others.write(file.read(min(CHUNK_BYTES, stop - offset)))
        others.seek(0)
        with open(terminal.STDOUT, "wb", closefd=False) as file:
            file.truncate(length)
            file.seek(length)
            shutil.copyfileobj(others, file)
