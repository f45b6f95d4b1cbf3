"""Saves the files that have no name, and makes them again.

One that some process has open is read through that descriptor. One that is only mapped cannot be opened
without root, so it is read through the mappings.
"""

import contextlib
import fcntl
import os
import re
import stat
import sys
from collections.abc import Iterator

assert sys.platform == "linux"

from harvester_checkpoint.process.files import contents
from harvester_checkpoint.process.image.parts import ImageWriter, read_pieces
from harvester_checkpoint.process.image.records import DeletedFile
from harvester_checkpoint.process.kernel.calls import PAGE_BYTES, Call, file_in_memory
from harvester_checkpoint.process.kernel.procfs import Region
from harvester_checkpoint.process.memory import windows
from harvester_checkpoint.process.tasks.remote import SCRATCH_BYTES, Output, Remote

MEMORY_FILE_PREFIX = "/memfd:"
IN_MEMORY_PREFIXES = (MEMORY_FILE_PREFIX, "/dev/zero")
_F_ADD_SEALS = 1033
_F_GET_SEALS = 1034
_MEMORY_FILE_NAME_MAX = 60


class DeletedFileReader:
    """Gathers the ways to one file while the job is described, and reads it afterwards."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.handle: str | None = None
        """This is a link in /proc through which the file can be opened."""
        self._size = 0
        self._pieces: list[tuple[int, int, int, int]] = []
        """Each holds an offset in the file and a size, and a process and an address that show that piece."""

    def add_mapping(self, remote: Remote, region: Region) -> None:
        end = _end_of_readable(remote, region)
        if end > region.start:
            self._size = max(self._size, region.offset + end - region.start)
        if not region.is_shared:
            runs = _unchanged_runs(remote.pid, region.start, end)
        elif self.path.startswith(IN_MEMORY_PREFIXES) and not region.swapped_bytes:
            runs = _resident_runs(remote, region.start, end)  # Reading a hole there would fill it.
        else:
            runs = iter([(region.start, end - region.start)])
        self._pieces += ((region.offset + at - region.start, size, remote.pid, at) for at, size in runs)

    def save(self, writer: ImageWriter) -> DeletedFile:
        if self.handle is None:
            return self._save_from_mappings(writer)
        with open(self.handle, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            extents = contents.extents_of(file.fileno())
            part = writer.write(sum(size for _, size in extents), read_pieces(file.fileno(), extents))
            seals = fcntl.fcntl(file, _F_GET_SEALS) if self.path.startswith(MEMORY_FILE_PREFIX) else 0
        mode = stat.S_IMODE(status.st_mode)
        return DeletedFile(
            self.path, status.st_size, extents, writer.include(part), mode, status.st_mtime_ns, seals
        )

    def _save_from_mappings(self, writer: ImageWriter) -> DeletedFile:
        distinct = []
        covered = 0
        for offset, size, pid, address in sorted(self._pieces):
            skipped = max(0, covered - offset)
            if skipped < size:
                distinct.append((offset + skipped, size - skipped, pid, address + skipped))
                covered = offset + size

        def pieces() -> Iterator[bytes]:
            for _, size, pid, address in distinct:
                with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
                    yield from read_pieces(memory.fileno(), [(address, size)])

        extents = tuple((offset, size) for offset, size, _, _ in distinct)
        part = writer.write(sum(size for _, size in extents), pieces())
        return DeletedFile(self.path, self._size, extents, writer.include(part), mode=0o700)


def make(saved: DeletedFile, part: int, folder: str | None) -> int:
    """Makes the file in a folder, or else in memory, and returns a descriptor of it."""
    if folder is None:
        name = os.path.basename(saved.path.removeprefix(MEMORY_FILE_PREFIX))
        descriptor = file_in_memory(name[:_MEMORY_FILE_NAME_MAX])
    else:
        descriptor = os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600)
    os.ftruncate(descriptor, saved.size)
    contents.copy_extents(part, saved.extents, descriptor)
    os.fchmod(descriptor, saved.mode)
    if saved.modified_ns is not None:
        os.utime(descriptor, ns=(saved.modified_ns, saved.modified_ns))
    return descriptor


def seal(saved: DeletedFile, descriptor: int) -> None:
    """This comes after mapping, since a seal may forbid new mappings and allow those that exist."""
    if saved.seals:
        fcntl.fcntl(descriptor, _F_ADD_SEALS, saved.seals)


def _end_of_readable(remote: Remote, region: Region) -> int:
    """Finds where the file ends, if that is inside the mapping."""

    def is_readable(page: int) -> bool:
        with contextlib.suppress(OSError):
            return bool(remote.read(page * PAGE_BYTES, 1))
        return False

    low = region.start // PAGE_BYTES
    high = region.end // PAGE_BYTES
    if is_readable(high - 1):
        return region.end
    while low < high:
        middle = (low + high) // 2
        if is_readable(middle):
            low = middle + 1
        else:
            high = middle
    return low * PAGE_BYTES


def _unchanged_runs(pid: int, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yields the parts of a private mapping that still show the file."""
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        for window, first, last in windows.spans(start, end) if start < end else ():
            changed = windows.read_states(pagemap.fileno(), window, first, last).private
            yield from windows.byte_runs(window, windows.pages_between(window, first, last) & ~changed)


def _resident_runs(remote: Remote, start: int, end: int) -> Iterator[tuple[int, int]]:
    for first in range(start, end, SCRATCH_BYTES * PAGE_BYTES):
        size = min(SCRATCH_BYTES * PAGE_BYTES, end - first)
        residency = remote.query(size // PAGE_BYTES, Call.MINCORE, first, size, Output)
        for run in re.finditer(b"[^\0]+", residency):
            yield first + run.start() * PAGE_BYTES, (run.end() - run.start()) * PAGE_BYTES
