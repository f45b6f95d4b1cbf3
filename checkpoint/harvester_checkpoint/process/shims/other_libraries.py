"""Refuses a process that is known to need the shims for `stat`, if its C library cannot be given them."""

import contextlib
import os
import stat
import sys
from collections.abc import Sequence

assert sys.platform == "linux"

from harvester_checkpoint.process.errors import Refused
from harvester_checkpoint.process.kernel.calls import PAGE_BYTES
from harvester_checkpoint.process.kernel.procfs import DELETED, Region
from harvester_checkpoint.process.shims import glibc

_SQLITE_HEADER = b"SQLite format 3\0"


def check(pid: int, regions: Sequence[Region]) -> None:
    """SQLite stops writing to a database whose inode number has changed, as it would under musl or Go."""
    if any(glibc.LIBRARY.search(region.path.removesuffix(DELETED)) for region in regions):
        return
    if glibc.PROGRAMS_NOTE in _start_of(f"/proc/{pid}/exe"):
        return
    for number in os.listdir(f"/proc/{pid}/fd"):
        link = f"/proc/{pid}/fd/{number}"
        if _start_of(link).startswith(_SQLITE_HEADER):
            name = os.path.basename(os.readlink(link))
            raise Refused(f"has the SQLite database {name} open, which moves only with the GNU C library")


def _start_of(link: str) -> bytes:
    with contextlib.suppress(OSError):
        status = os.stat(link)
        if stat.S_ISREG(status.st_mode) and status.st_size:
            with open(link, "rb", buffering=0) as file:
                return file.read(PAGE_BYTES)
    return b""
