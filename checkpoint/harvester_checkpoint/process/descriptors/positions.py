"""Saves how far a file or a folder has been read, and goes back there."""

import ctypes
import os
import stat
import sys

assert sys.platform == "linux"

from harvester_checkpoint.process.errors import Postponed
from harvester_checkpoint.process.files.folders import is_within
from harvester_checkpoint.process.kernel.calls import Call, call

_READ_BYTES = 1 << 15


def is_at_end(descriptor: int, path: str, position: int) -> bool:
    """Returns True for the end of something whose positions mean nothing on another machine.

    Folders are in another order there, and the kernel's files have other contents.
    """
    mode = os.fstat(descriptor).st_mode
    if not position or not (
        stat.S_ISDIR(mode) or (stat.S_ISREG(mode) and is_within(path, ("/proc", "/sys")))
    ):
        return False
    try:
        copy = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
    except PermissionError:
        return False  # It can only be written.
    try:
        os.lseek(copy, position, os.SEEK_SET)
        if _read_on(copy):
            raise Postponed(f"is part of the way through reading {path}")
    finally:
        os.close(copy)
    return True


def go_to_end(descriptor: int) -> None:
    while _read_on(descriptor):
        pass


def _read_on(descriptor: int) -> bool:
    if stat.S_ISDIR(os.fstat(descriptor).st_mode):
        return call(Call.GETDENTS64, descriptor, ctypes.create_string_buffer(_READ_BYTES), _READ_BYTES) > 0
    return bool(os.read(descriptor, _READ_BYTES))
