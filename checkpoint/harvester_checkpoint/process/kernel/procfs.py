"""Reads what /proc says about processes."""

import contextlib
import os
import re
import sys
from typing import NamedTuple

assert sys.platform == "linux"

import mmap

from harvester_checkpoint.process.errors import Refused

DELETED = " (deleted)"
"""The kernel adds this to the path of a file whose name has been removed."""

_MAPPING = re.compile(r"^(\w+)-(\w+) (....) (\w+) \S+ (\d+) *(.*)$", re.MULTILINE)
_MAPPING_WITH_DETAILS = re.compile(
    _MAPPING.pattern + r"(?s:.*?)\nAnonymous: +(\d+)(?s:.*?)\nAnonHugePages: +(\d+)(?s:.*?)\nSwap: +(\d+)"
    r"(?s:.*?)\n(?:ProtectionKey: +(\d+)\n)?VmFlags:(.*)",
    re.MULTILINE,
)
_PROTECTIONS = {"r": mmap.PROT_READ, "w": mmap.PROT_WRITE, "x": mmap.PROT_EXEC}
_READ_BYTES = 1 << 16


class Region(NamedTuple):
    """One mapping of a live process."""

    start: int
    end: int
    protection: int
    is_shared: bool
    offset: int
    inode: int
    path: str
    private_bytes: int = 0
    """This much of it is the process's own memory, and not a file's."""
    huge_bytes: int = 0
    swapped_bytes: int = 0
    key: int = 0
    flags: tuple[str, ...] = ()
    """These are the kernel's two-letter `VmFlags`."""


class Stat:
    """The fields of /proc/PID/stat that the engine needs."""

    def __init__(self, pid: int) -> None:
        fields = dict(enumerate(read(f"/proc/{pid}/stat").rpartition(")")[2].split(), 3))  # As in proc(5).
        self.has_ended = fields[3] in "ZX"
        self.is_stopped = fields[3] in "Tt"
        self.group = int(fields[5])
        self.session = int(fields[6])
        self.has_terminal = fields[7] != "0"
        self.exit_signal = int(fields[38])
        self.wait_status = int(fields[52])
        self.code_data_and_heap = [int(fields[number]) for number in (26, 27, 45, 46, 47)]
        self.stack_arguments_and_variables = [int(fields[number]) for number in (28, 48, 49, 50, 51)]


def read_bytes(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(descriptor, _READ_BYTES), b""))
    finally:
        os.close(descriptor)


def read(path: str) -> str:
    return os.fsdecode(read_bytes(path))


def fields(text: str) -> dict[str, str]:
    """Parses lines of the form `name: value`."""
    pairs = (line.partition(":") for line in text.split("\n"))
    return {name: value.strip() for name, _, value in pairs}


def status(tid: int) -> dict[str, str]:
    return fields(read(f"/proc/{tid}/status"))


def threads(pid: int) -> list[int]:
    """Lists a process's threads, with the main one first."""
    return sorted(map(int, os.listdir(f"/proc/{pid}/task")), key=lambda tid: (tid != pid, tid))


def children(pid: int, tid: int) -> list[int]:
    return list(map(int, read_bytes(f"/proc/{pid}/task/{tid}/children").split()))


def descendants(root: int) -> list[int]:
    """Lists the descendants of a process. Unless they are halted, some may be missed."""
    found = [root]
    for pid in found:
        with contextlib.suppress(OSError):
            found += [child for tid in threads(pid) for child in children(pid, tid)]
    return found[1:]


def regions(pid: int) -> list[Region]:
    """Lists a process's mappings without the details, which take much longer to gather."""
    return [Region(*_outline(pid, *found)) for found in _MAPPING.findall(read(f"/proc/{pid}/maps"))]


def regions_in_detail(pid: int) -> list[Region]:
    return [
        Region(
            *_outline(pid, *outline),
            private_bytes=(int(anonymous) + int(swapped)) << 10,
            huge_bytes=int(huge) << 10,
            swapped_bytes=int(swapped) << 10,
            key=int(key or 0),
            flags=tuple(flags.split()),
        )
        for *outline, anonymous, huge, swapped, key, flags in _MAPPING_WITH_DETAILS.findall(
            read(f"/proc/{pid}/smaps")
        )
    ]


def _outline(
    pid: int, start: str, end: str, permissions: str, offset: str, inode: str, path: str
) -> tuple[int, int, int, bool, int, int, str]:
    if "\\012" in path:  # This may stand for a newline, or for itself.
        path = os.readlink(f"/proc/{pid}/map_files/{start.lstrip('0')}-{end.lstrip('0')}")
    protection = sum(_PROTECTIONS.get(letter, 0) for letter in permissions)
    return int(start, 16), int(end, 16), protection, permissions[3] == "s", int(offset, 16), int(inode), path


def vdso_of(pid: int) -> tuple[int, int]:
    """Returns where the kernel's vDSO starts and ends in a process."""
    found = re.search(rb"\n(\w+)-(\w+) r-xp 00000000 00:00 0 +\[vdso\]", read_bytes(f"/proc/{pid}/maps"))
    if found is None:
        raise Refused("has unmapped the kernel's vDSO")
    return int(found[1], 16), int(found[2], 16)
