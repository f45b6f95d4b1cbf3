"""Appends to the user's files in place, exactly once however often the follower is killed.

Writes are gathered in memory, and stored together with the job's next `Delivery`. Only then are they made.
Each names the offset at which it belongs, so making it a second time finds it there and does nothing.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterable
from functools import cache
from typing import BinaryIO

from msgspec import Struct

from harvester.client.batch_jobs.records import Stamp

_FLAGS = os.O_RDWR | os.O_CREAT | os.O_APPEND
_FLAGS |= getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
_LASTING = {errno.ELOOP, errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.EACCES, errno.EPERM, errno.EINVAL}
_LASTING |= {errno.ENAMETOOLONG, errno.ENXIO}
"""Trying again would not get past these errors."""


class Write(Struct):
    """All that is to be added to one file. Without data, it makes the file, or gives it today's date."""

    path: str
    offset: int
    data: bytearray
    cuts: Stamp | None = None
    """If the file still has this stamp, it is first cut back to the offset."""
    mode: int | None = None
    """This is set for a job's result, which gets this mode if it is new. A log has none."""


def stamp_of(path: str) -> Stamp | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


class Writes:
    """The writes that have not been stored yet."""

    def __init__(self) -> None:
        self._by_path: dict[str, Write] = {}
        self.gathered_bytes = 0

    def __contains__(self, path: str) -> bool:
        return path in self._by_path

    def length_of(self, path: str) -> int:
        """Returns the length that a file will have."""
        write = self._to(path)
        return write.offset + len(write.data)

    def append(self, path: str, data: bytes, mode: int | None = None) -> None:
        write = self._to(path)
        write.data += data
        if mode is not None:
            write.mode = mode
        self.gathered_bytes += len(data)

    def cut(self, path: str, length: int) -> None:
        write = self._to(path)
        if length < write.offset:
            write.offset = length
            write.cuts = stamp_of(path)
        del write.data[length - write.offset :]

    def take(self) -> list[Write]:
        taken = list(self._by_path.values())
        self._by_path = {}
        self.gathered_bytes = 0
        return taken

    def _to(self, path: str) -> Write:
        if path not in self._by_path:
            size, _ = stamp_of(path) or (0, 0)
            self._by_path[path] = Write(path, size, bytearray())
        return self._by_path[path]


def make(writes: Iterable[Write], on_lost_log: Callable[[OSError], None], *, again: bool = False) -> None:
    """Makes writes or, `again`, what is left of them. A log that can never be written holds nothing up."""
    prepare = cache(_prepare_folder)
    for write in writes:
        try:
            prepare(os.path.dirname(write.path))
            _make(write, again)
        except OSError as cause:
            reason = "it is a link, or lies behind one" if cause.errno == errno.ELOOP else cause.strerror
            error = OSError(cause.errno, reason, write.path)
            if write.mode is not None or cause.errno not in _LASTING:
                raise error from cause
            on_lost_log(error)


def _prepare_folder(folder: str) -> None:
    """The user's own links were followed at submission, so a link that is here now may be a job's."""
    if os.path.realpath(folder) != folder:
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
    os.makedirs(folder, exist_ok=True)


def _make(write: Write, again: bool) -> None:
    descriptor = os.open(write.path, _FLAGS, 0o666 if write.mode is None else write.mode)
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "it is not a regular file")
    with open(descriptor, "a+b") as file:
        if write.cuts == (status.st_size, status.st_mtime_ns):
            file.truncate(write.offset)
            file.write(write.data)
        elif write.data:
            file.write(write.data[_made_already(file, write) if again else 0 :])
        elif status.st_size:
            os.utime(write.path)


def _made_already(file: BinaryIO, write: Write) -> int:
    file.seek(write.offset)
    present = file.read(len(write.data))
    return len(present) if write.data.startswith(present) else 0
