"""A guest's output, caught from its pipes and kept on disk, within a limit."""

from pathlib import Path

from harvester.model import OUTPUT_BYTES_MAX, OUTPUT_TAIL_BYTES, Stream
from harvester.units import format_size
from harvester_agent.guests.processes.pipes import Pipe

_READS_PER_DRAIN = 17
"""Enough for a pipe of the largest size, and few enough that a job cannot keep us here."""
_READ_BYTES = 1 << 16


class Spool:
    """One stream. While `withholding`, output stays in memory, because it may yet be dropped."""

    def __init__(self, folder: Path, stream: Stream, *, withholding: bool) -> None:
        self.length = 0
        self.pipe = Pipe()
        self._path = folder / stream
        self._stream = stream
        self._room = OUTPUT_BYTES_MAX
        self._withholding = withholding
        self._tail = b""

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
        self._write(self._tail)

    def _keep(self, data: bytes) -> None:
        if not self._withholding and self._room >= 0:
            kept, data = data[: self._room], data[self._room :]
            self._room -= len(kept)
            if data:
                self._room = -1
                kept += (
                    f"\n[harvester: {self._stream} is cut here, at {format_size(OUTPUT_BYTES_MAX)}; "
                    f"its last {format_size(OUTPUT_TAIL_BYTES)} follow when the job ends]\n"
                ).encode()
            self._write(kept)
        self._tail = (self._tail + data)[-OUTPUT_TAIL_BYTES:]

    def _write(self, data: bytes) -> None:
        if data:
            with open(self._path, "ab") as file:
                file.write(data)
            self.length += len(data)
