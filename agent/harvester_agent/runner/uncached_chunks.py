"""Keeps the chunks that are saved and sent beside the owner from filling the page cache."""

import contextlib
import os
import sys
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

from harvester_checkpoint.store.blobs import Data
from harvester_checkpoint.store.chunks import ChunkStore

_CACHED_CHUNKS_MAX = 64
"""A chunk has the time in which this many more are written to reach the disk."""


class UncachedChunkStore(ChunkStore):
    """A store whose chunks leave the page cache after use, so that the owner's files can stay there.

    It never waits for the disk. A chunk that a slow disk has not taken in time stays until it has been read.
    """

    def __init__(self, folder: Path, is_owner_there: Callable[[], bool]) -> None:
        super().__init__(folder)
        self._is_owner_there = is_owner_there
        self._on_their_way: deque[bytes] = deque()

    def add(self, chunks: Mapping[bytes, Data]) -> None:
        super().add(chunks)
        if self._is_owner_there():
            for digest in chunks:
                # This only begins the writing, but at this thread's priority and not at the kernel's own.
                self._drop(digest)
                self._on_their_way.append(digest)
                if len(self._on_their_way) > _CACHED_CHUNKS_MAX:
                    self._drop(self._on_their_way.popleft())

    def get_unverified(self, digest: bytes, *, is_last_use: bool = False) -> bytes:
        return super().get_unverified(digest, is_last_use=is_last_use or self._is_owner_there())

    def _drop(self, digest: bytes) -> None:
        if sys.platform == "linux":
            with contextlib.suppress(OSError), open(self.path_of(digest), "rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
