"""Saves and restores System V shared memory, and refuses the other kinds of IPC object."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

assert sys.platform == "linux"

from harvester_checkpoint.process import namespaces
from harvester_checkpoint.process.errors import Refused, Unloadable
from harvester_checkpoint.process.files import contents
from harvester_checkpoint.process.image.parts import ImageWriter, read_pieces
from harvester_checkpoint.process.image.records import SystemVSegment
from harvester_checkpoint.process.kernel import procfs
from harvester_checkpoint.process.kernel.calls import Call, call

PATH_PREFIX = "/SYSV"
"""A mapping of a segment has a path that starts so, and the segment's id in place of an inode's number."""

_IPC_CREAT = 0o1000
_IPC_RMID = 0
_IS_REMOVED = 0o1000
_FSCONFIG_CREATE = 6


def check_no_other_objects() -> None:
    if _listing("sem"):
        raise Refused("it has System V semaphores")
    if _listing("msg"):
        raise Refused("it has a System V message queue")
    if _posix_queues():
        raise Refused("it has a POSIX message queue")


def segment_sizes() -> dict[int, int]:
    return {int(row["shmid"]): int(row["size"]) for row in _listing("shm")}


def save(segment_id: int, writer: ImageWriter) -> SystemVSegment:
    row = next(row for row in _listing("shm") if int(row["shmid"]) == segment_id)
    size = int(row["size"])
    mode = int(row["perms"], 8)
    with _attached(segment_id) as (memory, address):
        part = writer.write(size, read_pieces(memory, [(address, size)]))
    is_removed = bool(mode & _IS_REMOVED)
    return SystemVSegment(
        segment_id, int(row["key"]), size, mode & 0o777, is_removed, ((0, size),), writer.include(part)
    )


def restore(segment: SystemVSegment, part: int) -> None:
    namespaces.write("/proc/sys/kernel/shm_next_id", str(segment.id))

    if call(Call.SHMGET, segment.key, segment.size, _IPC_CREAT | segment.mode) != segment.id:
        raise Unloadable("its System V shared memory cannot have the same id here")
    with _attached(segment.id) as (memory, address):
        contents.copy_extents(part, segment.extents, memory, address)


def remove(segment: SystemVSegment) -> None:
    """Has the segment go away once the last process detaches it."""
    call(Call.SHMCTL, segment.id, _IPC_RMID, 0)


@contextmanager
def _attached(segment_id: int) -> Iterator[tuple[int, int]]:
    """Yields a descriptor of this process's memory, and the segment's address in it."""
    address = call(Call.SHMAT, segment_id, 0, 0)
    try:
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            yield memory.fileno(), address
    finally:
        call(Call.SHMDT, address)


def _listing(kind: str) -> list[dict[str, str]]:
    names, *rows = map(str.split, procfs.read(f"/proc/sysvipc/{kind}").splitlines())
    return [dict(zip(names, row, strict=True)) for row in rows]


def _posix_queues() -> list[str]:
    """Lists the queues through a mount that is attached nowhere."""
    context = call(Call.FSOPEN, b"mqueue", 0)
    try:
        call(Call.FSCONFIG, context, _FSCONFIG_CREATE, 0, 0, 0)
        mount = call(Call.FSMOUNT, context, 0, 0)
    finally:
        os.close(context)
    try:
        return os.listdir(f"/proc/self/fd/{mount}")
    finally:
        os.close(mount)
