"""Remembers what a guest's files hold, so that a checkpoint reads only those that have changed."""

import os
import stat
import sys
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from harvester_checkpoint.store import trees
from harvester_checkpoint.store.blobs import CHUNK_BYTES, Blob
from harvester_checkpoint.store.chunks import ChunkStore
from harvester_checkpoint.store.manifest import Entry, File
from harvester_checkpoint.store.trees import ScannedFile

_TICK_S = 0.01
_PROMPT_FILE_SYSTEMS = (b"ext4", b"xfs")


class FileHashCache:
    """Recognises a file by its times, as far as those can be trusted to change when its contents do."""

    def __init__(self) -> None:
        self._blobs: dict[trees.Stamp, Blob] = {}

    def describe(self, found: ScannedFile, store: ChunkStore) -> Entry:
        blob = self._blobs.get(found.stamp) if found.is_file else None
        if blob and all(digest in store for digest in blob.chunks):
            return trees.file_entry(found, blob)
        return trees.describe(found, store.put)

    def blob_of(self, found: ScannedFile) -> Blob | None:
        return self._blobs.get(found.stamp)

    def knows(self, found: ScannedFile) -> bool:
        return found.stamp in self._blobs

    def holds(self, found: ScannedFile, entry: File) -> bool:
        return (self.blob_of(found), found.mode, found.mtime_ns) == (entry.blob, entry.mode, entry.mtime_ns)

    def learn(
        self,
        files: Iterable[tuple[ScannedFile, Entry]],
        clock: Path,
        pids: Collection[int],
        *,
        all_of_them: bool = False,
    ) -> None:
        """Remembers the files' hashes.

        `pids` must be all of the guest's processes, standing still, and `clock` a file on the same disk. A
        small file that has only just changed is left out, unless `all_of_them` makes it worth a short wait.
        """
        self._blobs = {}
        blobs = [(found, entry.blob) for found, entry in files if isinstance(entry, File)]
        if sys.platform != "linux" or not blobs:
            return  # Elsewhere, a file that is open or mapped can change unseen.
        try:
            if _file_system_of(clock) == b"tmpfs":
                return  # There, writing through a mapping may set no time at all.
            in_use = {number for pid in pids for number in (*_shared_inodes(pid), *_written_inodes(pid))}
        except OSError:
            return
        now_ns = _read(clock)
        recent = (blob for found, blob in blobs if found.status.st_ctime_ns >= now_ns)
        if any(all_of_them or blob.size > CHUNK_BYTES for blob in recent):
            time.sleep(_TICK_S)
            now_ns = _read(clock)
        # A file of this very tick could change again within it. A write sets the times as it begins, and
        # stopping its process does not end it. A write to a page that is already dirty sets none.
        self._blobs = {
            found.stamp: blob
            for found, blob in blobs
            if found.status.st_ctime_ns < now_ns and found.status.st_ino not in in_use
        }


def dates_every_write(path: Path) -> bool:
    """Says whether this file's disk is known to set the times at once, even for a write through a mapping."""
    try:
        return _file_system_of(path) in _PROMPT_FILE_SYSTEMS
    except OSError:
        return False


def _read(clock: Path) -> int:
    os.utime(clock)
    return clock.stat().st_ctime_ns


def _file_system_of(path: Path) -> bytes | None:
    if sys.platform == "linux":
        number = path.stat().st_dev
        device = b"%d:%d" % (os.major(number), os.minor(number))
        with open("/proc/self/mountinfo", "rb") as mounts:
            for line in mounts:
                if line.split()[2] == device:
                    return line.partition(b" - ")[2].partition(b" ")[0]
    return None


def _written_inodes(pid: int) -> list[int]:
    with os.scandir(f"/proc/{pid}/fd") as links:
        return [
            link.stat().st_ino for link in links if link.stat(follow_symlinks=False).st_mode & stat.S_IWUSR
        ]


def _shared_inodes(pid: int) -> list[int]:
    with open(f"/proc/{pid}/maps", "rb") as mappings:
        return [int(fields[4]) for fields in map(bytes.split, mappings) if b"s" in fields[1]]
