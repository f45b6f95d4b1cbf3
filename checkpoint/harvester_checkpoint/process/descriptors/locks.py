"""Saves the locks on a file, and takes them again."""

import fcntl
import os
import re
import struct
import sys

assert sys.platform == "linux"

from harvester_checkpoint.process.errors import Refused
from harvester_checkpoint.process.image.records import Lock
from harvester_checkpoint.process.kernel.calls import Call
from harvester_checkpoint.process.tasks.remote import Remote

OF_A_PROCESS = "POSIX"
_OF_A_DESCRIPTION = "OFDLCK"
_OF_A_WHOLE_FILE = "FLOCK"
_LOCK = re.compile(r"^lock:\s+\d+: (\w+) +\w+ +(\w+) \S+ \S+ (\d+) (\w+)", re.MULTILINE)
_F_OFD_SETLK = 37


def parse(info: str) -> list[Lock]:
    """Reads the locks from a descriptor's file in /proc/PID/fdinfo."""
    locks = []
    for kind, mode, start, last in _LOCK.findall(info):
        if kind not in (OF_A_PROCESS, _OF_A_DESCRIPTION, _OF_A_WHOLE_FILE):
            raise Refused("holds a lease on a file")
        locks.append(
            Lock(kind, mode == "WRITE", int(start), 0 if last == "EOF" else int(last) - int(start) + 1)
        )
    return locks


def take_on_description(descriptor: int, lock: Lock) -> None:
    if lock.kind == _OF_A_WHOLE_FILE:
        fcntl.flock(descriptor, fcntl.LOCK_NB | (fcntl.LOCK_EX if lock.is_exclusive else fcntl.LOCK_SH))
    else:
        fcntl.fcntl(descriptor, _F_OFD_SETLK, _request(lock))


def take_in_process(remote: Remote, number: int, lock: Lock) -> None:
    """The process must close no descriptor of the file afterwards, since that would drop the lock."""
    remote.call(Call.FCNTL, number, fcntl.F_SETLK, _request(lock))


def _request(lock: Lock) -> bytes:
    mode = fcntl.F_WRLCK if lock.is_exclusive else fcntl.F_RDLCK
    return struct.pack("hhqqi4x", mode, os.SEEK_SET, lock.start, lock.length, 0)
