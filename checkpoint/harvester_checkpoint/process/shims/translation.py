"""Works out what the shims must tell each generation of processes about files and time.

A file gets another inode number on another machine. SQLite then refuses to write, `tar` and `cp` report a
changed file, and PyTorch may take a new tensor for an old one whose number it has. So a resumed process goes
on seeing the old numbers, and for any other file sees a number that it has never seen. A process that runs
another program starts afresh with the true ones, so a *generation* is all that started between two moves.
"""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping

assert sys.platform == "linux"

from harvester_checkpoint.process.image.records import CpuTime, Identity
from harvester_checkpoint.process.kernel.calls import Call, call
from harvester_checkpoint.process.shims.machine_code import CODE, CPU_TIME_KEY, ENTRY, HEADER, STATX_KEY

_INODES_PER_MOVE = 1 << 40
_NS_PER_S = 10**9
_US_PER_TICK = 10_000
_WORD = (1 << 64) - 1

CpuTimes = dict[tuple[int, int], CpuTime]
"""These are keyed by whose time it is, in the terms of `getrusage`, and by the id."""


def identity_of(path: str, *, follow: bool = False) -> Identity:
    status = os.stat(path, follow_symlinks=follow)
    return Identity(status.st_dev, status.st_ino, max(0, status.st_ctime_ns))


def true_ticks() -> int:
    return call(Call.TIMES, 0)


class Translation:
    """Translates for one generation. One that is made without arguments changes nothing."""

    def __init__(self, moves: int = 0, ticks_offset: int = 0) -> None:
        self.cpu_times: CpuTimes = {}
        self._inode_offset = moves * _INODES_PER_MOVE
        self._ticks_offset = ticks_offset
        self._files: dict[tuple[int, int], tuple[Identity, Identity]] = {}
        self._devices: dict[int, int] = {}

    def add_file(self, true: Identity, old: Identity) -> None:
        self._files.setdefault((true.device, true.inode), (true, old))
        self._devices.setdefault(true.device, old.device)

    def file(self, true: Identity) -> Identity:
        """Does what the shim does."""
        if (known := self._files.get((true.device, true.inode))) is None:
            inode = true.inode + self._inode_offset & _WORD
            return Identity(self._devices.get(true.device, true.device), inode, true.changed_ns)
        at_resume, old = known
        return old if true.changed_ns == at_resume.changed_ns else old._replace(changed_ns=true.changed_ns)

    def cpu_time(self, whose: int, task: int, true: CpuTime) -> CpuTime:
        earlier = self.cpu_times.get((whose, task), CpuTime())
        return CpuTime(earlier.user_us + true.user_us, earlier.system_us + true.system_us)

    def ticks(self) -> int:
        return true_ticks() + self._ticks_offset

    def code_and_table(self) -> bytes:
        entries = sorted(self._entries())
        header = HEADER.pack(len(entries), self._inode_offset, self._ticks_offset)
        return CODE + header + b"".join(ENTRY.pack(*entry) for entry in entries)

    def _entries(self) -> Iterator[tuple[int, ...]]:
        for kind, form in ((0, int), (STATX_KEY, _as_statx_writes)):
            for true, old in self._files.values():
                times = *divmod(true.changed_ns, _NS_PER_S), *divmod(old.changed_ns, _NS_PER_S)
                yield kind | form(true.device), true.inode, form(old.device), old.inode, *times
            for device, old_device in self._devices.items():
                yield kind | form(device), 0, form(old_device), 0, 0, 0, 0, 0
        for (whose, task), (user_us, system_us) in self.cpu_times.items():
            total_ns = (user_us + system_us) * 1000
            ticks = user_us // _US_PER_TICK, system_us // _US_PER_TICK
            yield CPU_TIME_KEY | whose & 0xFFFFFFFF, task, total_ns, user_us, system_us, *ticks, 0


def identities_of(paths: Iterable[str], deleted: Mapping[int, str]) -> Iterator[tuple[str | int, Identity]]:
    """Yields the true identity of each path that exists, and of each deleted file by its position."""
    for path in paths:
        with contextlib.suppress(OSError):
            yield path, identity_of(path)
    for position, link in deleted.items():
        yield position, identity_of(link, follow=True)


def _as_statx_writes(device: int) -> int:
    return os.major(device) | os.minor(device) << 32
