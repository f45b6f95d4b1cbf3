"""A guest's output, caught from its pipes and kept on disk, within a limit."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from harvester.model import OUTPUT_BYTES_MAX, OUTPUT_TAIL_BYTES, Yield
from harvester.units import format_size
from harvester_agent.guests.processes.pipes import Pipe

OUTPUT_PAUSE_S = 0.002
"""After each read. It bounds the CPU time that a guest's printing can take from the owner."""
_READS_PER_DRAIN = 17
"""Enough for a pipe of the largest size, and few enough that a job cannot keep us here."""
_READ_BYTES = 1 << 16


class Spool:
    """One stream. While `withholding`, output stays in memory, because it may yet be dropped.

    So do its first `memory_bytes`, for as long as no more come.
    """

    def __init__(
        self, folder: Path, name: Yield, *, withholding: bool = False, memory_bytes: int = 0
    ) -> None:
        self.name = name
        self.length = 0
        self.pipe = Pipe()
        self._path = folder / name
        self._room = OUTPUT_BYTES_MAX
        self._withholding, self._memory_bytes = withholding, memory_bytes
        self._head = self._tail = b""

    def follow_on(self, earlier_bytes: int) -> None:
        self._room -= earlier_bytes

    def drain(self) -> None:
        for _ in range(_READS_PER_DRAIN):
            self._keep(data := self.pipe.read(_READ_BYTES))
            if len(data) < _READ_BYTES:
                return

    def drop_withheld(self) -> None:
        if self._withholding:
            self.drain()
            self._withholding, self._tail = False, b""

    def finish(self) -> None:
        """Adds the last of what was withheld or cut: that is where an error would be."""
        self.drain()
        self.write(self._tail)

    def write(self, data: bytes) -> None:
        """Whatever the limit."""
        if self.length + len(data) <= self._memory_bytes:
            self._head += data
        elif data:
            with open(self._path, "ab") as file:
                file.write(self._head + data)
            self._head = b""
        self.length += len(data)

    def take_if_short(self) -> bytes | None:
        """This and `take` leave it empty, for a shift's next item."""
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

    def _keep(self, data: bytes) -> None:
        if not self._withholding and self._room >= 0:
            kept, data = data[: self._room], data[self._room :]
            self._room -= len(kept)
            if data:
                self._room = -1
                kept += (
                    f"\n[harvester: {self.name} is cut here, at {format_size(OUTPUT_BYTES_MAX)}; "
                    f"its last {format_size(OUTPUT_TAIL_BYTES)} follow when the job ends]\n"
                ).encode()
            self.write(kept)
        self._tail = (self._tail + data)[-OUTPUT_TAIL_BYTES:]

    def _restart(self) -> None:
        self.length, self._room, self._head, self._tail = 0, OUTPUT_BYTES_MAX, b"", b""
