"""Learns which pages a process writes, from Linux 6.7 on.

Pages are write-protected through a userfaultfd in its asynchronous mode. At a write the kernel lifts the
protection by itself, so the process never waits for the engine, and `pagemap` shows which still have it.
"""

import contextlib
import fcntl
import functools
import mmap
import os
import struct
import sys
from collections.abc import Sequence

assert sys.platform == "linux"

from harvester_checkpoint.process.descriptors.fetching import fetch
from harvester_checkpoint.process.errors import Refused
from harvester_checkpoint.process.kernel.calls import Call, call
from harvester_checkpoint.process.kernel.procfs import Region
from harvester_checkpoint.process.tasks.remote import Remote

TRACKED_FLAG = "uw"
_WORTH_TRACKING_BYTES = 1 << 19
_USER_MODE_ONLY = 1
_API = 0xC018AA3F
_REGISTER = 0xC020AA00
_UNREGISTER = 0x8010AA01
_WRITE_PROTECT = 0xC018AA06
_API_VERSION = 0xAA
_ASYNCHRONOUS_PROTECTION = 1 << 15 | 1 << 13
_REGISTER_FOR_PROTECTION = 2
_PROTECT = 1


@functools.cache
def is_available() -> bool:
    try:
        descriptor = call(Call.USERFAULTFD, _USER_MODE_ONLY | os.O_CLOEXEC)
        with open(descriptor, "rb", buffering=0):
            _choose_features(descriptor)
    except OSError:
        return False
    return True


def is_worth_tracking(region: Region) -> bool:
    """Only anonymous memory is tracked. In a file's mapping a protection outlasts its page."""
    is_plain = not (region.inode or region.is_shared) and bool(region.protection & mmap.PROT_WRITE)
    return is_plain and region.private_bytes >= _WORTH_TRACKING_BYTES and is_available()


class WriteTracker:
    """Tracks one process, which must be halted whenever this is used."""

    def __init__(self) -> None:
        self._descriptor: int | None = None

    def track(self, remote: Remote, regions: Sequence[Region], wanted: Sequence[Region]) -> set[Region]:
        """Returns those of the wanted regions that are tracked from now on. The others are hashed instead."""
        if not any(TRACKED_FLAG in region.flags for region in regions):
            self.close()  # The process may have run another program since, in another address space.
        tracked = {region for region in wanted if TRACKED_FLAG in region.flags}
        for region in wanted:
            if region not in tracked and is_worth_tracking(region):
                with contextlib.suppress(OSError):
                    self._descriptor = self._descriptor or _open_in(remote)
                    size = region.end - region.start
                    _control(self._descriptor, _REGISTER, region.start, size, _REGISTER_FOR_PROTECTION, 0)
                    tracked.add(region)
        return tracked

    def protect(self, address: int, size: int) -> None:
        if self._descriptor is None:
            raise Refused("uses userfaultfd")
        _control(self._descriptor, _WRITE_PROTECT, address, size, _PROTECT)

    def forget(self, region: Region) -> None:
        if self._descriptor is None:
            raise Refused("uses userfaultfd")
        _control(self._descriptor, _UNREGISTER, region.start, region.end - region.start)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def _open_in(remote: Remote) -> int:
    """Makes a userfaultfd for a process's address space, and leaves the process no descriptor of it."""
    number = remote.call(Call.USERFAULTFD, _USER_MODE_ONLY | os.O_CLOEXEC)
    try:
        (descriptor,) = fetch(remote, [number])
    finally:
        remote.call(Call.CLOSE, number)
    _choose_features(descriptor)
    return descriptor


def _choose_features(descriptor: int) -> None:
    _control(descriptor, _API, _API_VERSION, _ASYNCHRONOUS_PROTECTION, 0)


def _control(descriptor: int, request: int, *words: int) -> None:
    fcntl.ioctl(descriptor, request, struct.pack(f"{len(words)}Q", *words))
