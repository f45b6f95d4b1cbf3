"""Measures how much disk is free, and how much a folder takes."""

import contextlib
import glob
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import psutil

from harvester_agent import clock

_RESERVE_FRACTION_MAX = 0.1
_RECOUNT_S = 30.0
_NETWORK_FILE_SYSTEMS = (
    "nfs",
    "cifs",
    "smb",
    "afs",
    "afpfs",
    "ceph",
    "lustre",
    "gpfs",
    "beegfs",
    "fuse.sshfs",
    "fuse.gluster",
)


def is_short(folder: Path, reserve_bytes: int) -> bool:
    disk = shutil.disk_usage(folder)
    return disk.free < reserve_of(disk.total, reserve_bytes)


def reserve_of(total_bytes: int, reserve_bytes: int) -> int:
    """Returns how much of a disk of this size is kept for the owner."""
    return min(reserve_bytes, int(_RESERVE_FRACTION_MAX * total_bytes))


def is_on_the_network(folder: Path) -> bool:
    real = folder.resolve()
    if sys.platform == "win32":
        return real.drive.startswith("\\\\")
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype.startswith(_NETWORK_FILE_SYSTEMS)


def taken_by(*folders: Path) -> int | None:
    """Returns the bytes that folders take, or None if part is closed to us. Hard links count once."""
    if not (present := [str(folder) for folder in folders if folder.exists()]):
        return 0
    if sys.platform == "win32":
        return _sizes_in(present)
    command = ["du", "-s", "-c", "-k", "--", *present]
    done = subprocess.run(command, env={"PATH": os.defpath}, stdin=subprocess.DEVNULL, capture_output=True)
    totals = done.stdout.split()[-2:-1]
    return 1024 * int(totals[0]) if totals and b"Permission denied" not in done.stderr else None


def _sizes_in(folders: list[str]) -> int:
    total = 0
    for parent, _, names in (listing for folder in folders for listing in os.walk(folder)):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total


class FolderMeter:
    """Measures a guest's folder. That is slow, so it is put off until the limit could have been reached."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder = folder
        self._limit_bytes = limit_bytes
        self._bytes = 0
        self._counted_at = clock.now()
        self._most_free = shutil.disk_usage(folder.parent).free

    def read(self, pids: Iterable[int], *, exactly: bool) -> int:
        """Returns the folder's size, with the deleted files that these processes hold.

        If the guest has closed part of its folder to us, all that the disk has lost is counted against it.
        """
        free = shutil.disk_usage(self._folder.parent).free
        self._most_free = max(self._most_free, free)
        at_most = self._bytes + self._most_free - free
        if exactly or at_most > self._limit_bytes or clock.now() > self._counted_at + _RECOUNT_S:
            counted = taken_by(self._folder)
            self._bytes = at_most if counted is None else counted + self._deleted_but_open(pids)
            self._counted_at = clock.now()
            self._most_free = free
        return self._bytes

    def _deleted_but_open(self, pids: Iterable[int]) -> int:
        if sys.platform != "linux":
            return 0
        device = self._folder.parent.stat().st_dev
        blocks = {}
        for descriptor in (path for pid in pids for path in glob.glob(f"/proc/{pid}/fd/*")):
            with contextlib.suppress(OSError):
                if (status := os.stat(descriptor)).st_nlink == 0 and status.st_dev == device:
                    blocks[status.st_ino] = status.st_blocks
        return 512 * sum(blocks.values())
