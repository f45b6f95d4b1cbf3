"""Catches a guest's output from its pipes, and keeps it on disk. None of it is ever dropped in silence."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from harvester.formatting.units import format_size
from harvester.host import log_file
from harvester.model import AttemptEnd, EndReason, ResultStream
from harvester.protocol.messages import Assignment
from harvester_agent.processes.pipes import Pipe

OUTPUT_PAUSE_S = 0.002
"""The agent pauses for this long after each read, which bounds the cpu time that a guest's printing takes."""
_READS_PER_DRAIN = 17
"""This is enough for a pipe of the largest size, and few enough that a job cannot keep the agent reading."""
_READ_BYTES = 1 << 16
_WITHHELD_BYTES_MAX = 64 << 10
_LINE_BYTES_MAX = 64 << 10


class OutputLimit:
    """Limits what a task may print on its two streams together. A task that prints more fails."""

    def __init__(self, assignment: Assignment, folder: Path, disk_bytes_max: int) -> None:
        earlier_bytes = sum(assignment.earlier_output_bytes.values())
        limits = {
            "your quota at the coordinator": assignment.quota_bytes,
            "the machine's max-disk": earlier_bytes + disk_bytes_max,
            "half of the machine's free disk": earlier_bytes + shutil.disk_usage(folder).free // 2,
        }
        self._cause = min(limits, key=limits.__getitem__)
        self._limit_bytes = limits[self._cause]
        self._used_bytes = earlier_bytes

    @property
    def breach(self) -> AttemptEnd | None:
        if self._used_bytes <= self._limit_bytes:
            return None
        detail = f"printed more than {format_size(self._limit_bytes)}, which is {self._cause}"
        return AttemptEnd(EndReason.LIMIT, detail=f"{detail}, so its output is cut there")

    def admit(self, data: bytes) -> bytes:
        """Counts some output, and returns as much of it as is within the limit."""
        room_bytes = max(0, self._limit_bytes - self._used_bytes)
        self._used_bytes += len(data)
        return data[:room_bytes]

    def release(self, dropped_bytes: int) -> None:
        """Stops counting output that is no longer stored, unless the limit has been broken already."""
        if not self.breach:
            self._used_bytes -= dropped_bytes

    def reset(self) -> None:
        """Starts the count again, for a batch worker's next item."""
        self._used_bytes = 0


class Spool:
    """Holds one stream. While `withholding`, its last part stays in memory, because it may yet be dropped.

    So do its first `memory_bytes`, for as long as no more come. If it `rotates`, older parts are dropped.
    """

    def __init__(
        self,
        folder: Path,
        name: ResultStream,
        limit: OutputLimit,
        *,
        withholding: bool = False,
        memory_bytes: int = 0,
        rotates: bool = False,
    ) -> None:
        self.name = name
        self.length = 0
        self.pipe = Pipe()
        self.copy_to: Callable[[bytes], None] | None = None
        """This is given all that is added to the stream."""
        self._path = folder / name
        self._log = log_file.LogFile(self._path)
        self._rotates = rotates
        self._kept_from = 0
        self._limit = limit
        self._withholding = withholding
        self._memory_bytes = memory_bytes
        self._head = b""
        self._withheld = b""

    def drain(self) -> None:
        for _ in range(_READS_PER_DRAIN):
            data = self.pipe.read(_READ_BYTES)
            if self._withholding:
                self._withheld = (self._withheld + data)[-_WITHHELD_BYTES_MAX:]
            else:
                self.write(self._limit.admit(data))
            if len(data) < _READ_BYTES:
                return

    def drop_withheld(self) -> None:
        if self._withholding:
            self.drain()
            self._withholding = False
            self._withheld = b""

    def finish(self) -> None:
        """Adds what is still withheld, since that is where the error of a failed resume would be."""
        self.drain()
        self.write(self._withheld)

    def write(self, data: bytes) -> None:
        """Adds data without counting it against the limit."""
        if data and self.copy_to:
            self.copy_to(data)
        if self.length + len(data) <= self._memory_bytes:
            self._head += data
        elif data:
            if self._rotates and self.length - self._kept_from >= log_file.ROTATE_AT_BYTES:
                self._drop_older_half()
            self._log.append(self._head + data)
            self._head = b""
        self.length += len(data)

    def take_if_short(self) -> bytes | None:
        """Returns the stream if it is all in memory.

        Like `take`, it leaves the spool empty for the next item.
        """
        if self.length > self._memory_bytes:
            return None
        head = self._head
        self._restart()
        return head

    @contextmanager
    def take(self) -> Iterator[BinaryIO]:
        with open(self._path, "rb") as file:
            yield file
        self._path.unlink()
        self._restart()

    def _drop_older_half(self) -> None:
        with suppress(PermissionError):  # On Windows it must wait until the uploader has closed the file.
            middle = self.length - log_file.ROTATE_AT_BYTES // 2
            line_start = middle + self._log.read(middle, _LINE_BYTES_MAX).data.find(b"\n") + 1
            self._limit.release(self._log.drop_before(line_start, durable=False))
            self._kept_from = line_start

    def _restart(self) -> None:
        self.length = 0
        self._head = b""
