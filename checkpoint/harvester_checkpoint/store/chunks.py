"""Keeps chunks in a folder, each in a file that is named by its hash."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from harvester_checkpoint.store.blobs import Data, StoreError, digest_of
from harvester_checkpoint.store.disk import scratch_name, sync, sync_all

_DIGEST_HEX_LENGTH = 64


def _unlink(path: Path) -> None:
    path.unlink(missing_ok=True)


class ChunkStore:
    """A store of chunks that threads may share.

    A chunk appears whole or not at all, and is verified when read.

    In a durable store a chunk's data reaches the disk before its name does, and `sync` makes the names last.
    """

    def __init__(
        self, folder: Path, *, durable: bool = False, unlink: Callable[[Path], None] = _unlink
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._durable = durable
        self._unlink = unlink

    def __contains__(self, digest: bytes) -> bool:
        return os.path.exists(self.path_of(digest))

    def __iter__(self) -> Iterator[bytes]:
        names = os.listdir(self._folder)
        return (bytes.fromhex(name) for name in names if len(name) == _DIGEST_HEX_LENGTH)

    def put(self, data: Data) -> bytes:
        self.add({(digest := digest_of(data)): data})
        return digest

    def add(self, chunks: Mapping[bytes, Data]) -> None:
        """Stores chunks under digests that the caller has already worked out."""
        written: dict[bytes, str] = {}
        try:
            for digest, data in chunks.items():
                if digest not in self:
                    written[digest] = f"{self._folder}/{scratch_name()}"
                    with open(written[digest], "wb") as file:
                        file.write(data)
            # Syncing after all the writes lets the file system commit them together.
            if self._durable:
                sync_all(list(map(Path, written.values())))
            for digest in list(written):
                os.replace(written[digest], self.path_of(digest))
                del written[digest]
        finally:
            for scratch in written.values():
                _unlink(Path(scratch))

    def get(self, digest: bytes) -> bytes:
        data = self.get_unverified(digest)
        if digest_of(data) != digest:
            self.remove(digest)  # The next transfer that has it will put it right.
            raise StoreError(f"chunk {digest.hex()[:12]} is damaged")
        return data

    def get_unverified(self, digest: bytes, *, is_last_use: bool = False) -> bytes:
        """Reads a chunk that is only to be sent to another machine, which hashes whatever it receives.

        After its last use a chunk leaves the page cache, so that the next one can have its memory.
        """
        try:
            with open(self.path_of(digest), "rb", buffering=0) as file:
                data = file.readall()
                if is_last_use and sys.platform == "linux":
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                return data
        except FileNotFoundError:
            raise StoreError(f"chunk {digest.hex()[:12]} is missing") from None

    def remove(self, digest: bytes) -> None:
        self._unlink(Path(self.path_of(digest)))

    def size(self) -> int:
        return self.size_of(self)

    def size_of(self, digests: Iterable[bytes]) -> int:
        total = 0
        for digest in digests:
            with contextlib.suppress(FileNotFoundError):
                total += os.path.getsize(self.path_of(digest))
        return total

    def sync(self) -> None:
        sync(self._folder)

    def remove_scratch(self) -> None:
        """Clears away what a crash left half written. Call it only while nothing is being put."""
        for scratch in self._folder.glob(".*"):
            self._unlink(scratch)

    def path_of(self, digest: bytes) -> str:
        return f"{self._folder}/{digest.hex()}"
