"""Saves and restores pipes and FIFOs, with what is in them."""

import fcntl
import os
import select
import sys
import termios

assert sys.platform == "linux"

from harvester_checkpoint.process.image.records import Pipe
from harvester_checkpoint.process.kernel.calls import Call, call

_F_SETPIPE_SZ = 1031
_F_GETPIPE_SZ = 1032
_SPLICE_F_NONBLOCK = 2


def count_of(descriptor: int, request: int = termios.FIONREAD) -> int:
    """Returns a number that an `ioctl` gives, which by default is that of the bytes that wait to be read."""
    return int.from_bytes(fcntl.ioctl(descriptor, request, bytes(4)), "little")


def events_of(descriptor: int) -> int:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN | select.POLLPRI | select.POLLRDHUP)
    return sum(events for _, events in poller.poll(0))


def save(descriptor: int, path: str | None) -> Pipe:
    capacity = fcntl.fcntl(descriptor, _F_GETPIPE_SZ)
    return Pipe(capacity, _peek(descriptor, capacity) if count_of(descriptor) else b"", path)


def make(saved: Pipe) -> int:
    """Returns a descriptor that holds both ends, through which the job's can be opened without waiting."""
    if saved.path is None:
        ends = os.pipe()
        both = reopen(ends[0], os.O_RDWR)
        for end in ends:
            os.close(end)
    else:
        both = os.open(saved.path, os.O_RDWR | os.O_NONBLOCK)
    if fcntl.fcntl(both, _F_GETPIPE_SZ) != saved.capacity:
        fcntl.fcntl(both, _F_SETPIPE_SZ, saved.capacity)
    if saved.content and os.write(both, saved.content) != len(saved.content):
        raise OSError("a pipe cannot hold here what it held before")
    return both


def reopen(descriptor: int, flags: int) -> int:
    return os.open(f"/proc/self/fd/{descriptor}", flags & os.O_ACCMODE | os.O_NONBLOCK)


def _peek(descriptor: int, capacity: int) -> bytes:
    source = reopen(descriptor, os.O_RDONLY)
    copy, into_copy = os.pipe()
    try:
        if capacity > fcntl.fcntl(copy, _F_GETPIPE_SZ):
            fcntl.fcntl(copy, _F_SETPIPE_SZ, capacity)
        content = os.read(copy, call(Call.TEE, source, into_copy, capacity, _SPLICE_F_NONBLOCK))
    finally:
        for each in (source, copy, into_copy):
            os.close(each)
    if len(content) != count_of(descriptor):
        raise OSError("a pipe could not be read whole")
    return content
