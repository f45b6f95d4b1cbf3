"""Keeps the chunks that are saved and sent beside the owner from filling the page cache."""

import contextlib
import functools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from queue import SimpleQueue

from harvester_agent.processes import priority
from harvester_agent.runner.chunk_packs import PackedChunkStore
from harvester_checkpoint.store.blobs import Data

_CACHED_CHUNKS_MAX = 64
"""A chunk has the time in which this many more are written to reach the disk."""


class UncachedChunkStore(PackedChunkStore):
    """A store whose chunks leave the page cache after use, so that the owner's files can stay there.

    A chunk that a busy disk has not taken in time stays until it has been read.
    """

    def __init__(self, folder: Path, is_owner_there: Callable[[], bool]) -> None:
        super().__init__(folder)
        self._is_owner_there = is_owner_there

    def add(self, chunks: Mapping[bytes, Data]) -> None:
        super().add(chunks)
        if self._is_owner_there():
            for digest in chunks:
                _written().put(self.path_of(digest))

    def get_unverified(self, digest: bytes, *, is_last_use: bool = False) -> bytes:
        return super().get_unverified(digest, is_last_use=is_last_use or self._is_owner_there())


@functools.cache
def _written() -> "SimpleQueue[str]":
    """Returns the queue of a thread that waits for the disk, so that the owner's use of it delays no save."""
    paths: SimpleQueue[str] = SimpleQueue()
    threading.Thread(target=_drop_once_on_disk, args=(paths,), name="writing", daemon=True).start()
    return paths


def _drop_once_on_disk(paths: "SimpleQueue[str]") -> None:
    priority.lower_this_thread()
    on_their_way: deque[str] = deque()
    while True:
        on_their_way.append(paths.get())
        # This only begins the writing, but at this thread's priority and not at the kernel's own.
        _drop(on_their_way[-1])
        if len(on_their_way) > _CACHED_CHUNKS_MAX:
            _drop(on_their_way.popleft())


def _drop(path: str) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
