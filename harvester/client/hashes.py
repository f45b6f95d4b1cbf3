"""Remembers the hashes of a folder's files, so that the next submission reads only those that changed."""

import contextlib
import sys
import time
from pathlib import Path

import msgspec

from harvester.membership.member import MemberFolder
from harvester_checkpoint.store import disk, trees
from harvester_checkpoint.store.blobs import Blob, KeepChunk, digest_of
from harvester_checkpoint.store.manifest import Entry, File
from harvester_checkpoint.store.trees import ScannedFile, Stamp

_FORMAT = 1
_COARSE_TICK_NS = 2_000_000_000
_FINE_TICK_NS = 50_000_000


class KnownHashes:
    """A cache of one folder's hashes. If it is damaged or gone, the files are read again."""

    def __init__(self, member: MemberFolder, root: Path) -> None:
        self._member = member
        self._path = member.path / "hashes" / f"{digest_of(bytes(root))[:8].hex()}.{_FORMAT}"
        self._began_ns = time.time_ns()
        self._before: dict[Stamp, Blob] = {}
        self._after: dict[Stamp, Blob] = {}
        with contextlib.suppress(OSError, ValueError):
            self._before = msgspec.msgpack.decode(self._path.read_bytes(), type=dict[Stamp, Blob])

    def knows(self, found: ScannedFile) -> bool:
        return found.stamp in self._before

    def describe(self, found: ScannedFile, keep: KeepChunk) -> Entry:
        known = self._before.get(found.stamp) if found.is_file else None
        entry = trees.file_entry(found, known) if known else trees.describe(found, keep)
        if isinstance(entry, File) and self._has_settled(found):
            self._after[found.stamp] = entry.blob
        return entry

    def save(self) -> None:
        if self._after != self._before:
            with contextlib.suppress(OSError, OverflowError):
                self._member.make("hashes")
                disk.write_atomically(self._path, msgspec.msgpack.encode(self._after), durable=False)

    def forget(self) -> None:
        self._path.unlink(missing_ok=True)

    def _has_settled(self, found: ScannedFile) -> bool:
        """A file could change again within one tick of its disk's clock, and look the same."""
        status = found.status
        has_fine_times = status.st_ctime_ns % 10_000_000 != 0 and sys.platform != "win32"
        return status.st_ctime_ns < self._began_ns - (_FINE_TICK_NS if has_fine_times else _COARSE_TICK_NS)
