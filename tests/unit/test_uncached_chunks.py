"""An attempt's chunks in the real page cache."""

import ctypes
import mmap
import os
import tempfile
from pathlib import Path

import pytest

from harness.waiting import until
from harvester_agent.runner import workspace
from harvester_agent.runner.uncached_chunks import UncachedChunkStore
from harvester_checkpoint.store import disk

SIZE = 4096


def is_cached(path):
    flags = ctypes.create_string_buffer(1)
    with open(path, "rb") as file, mmap.mmap(file.fileno(), SIZE, access=mmap.ACCESS_COPY) as mapped:
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapped))
        assert ctypes.CDLL(None).mincore(ctypes.c_void_p(address), ctypes.c_size_t(SIZE), flags) == 0
    return bool(flags.raw[0] & 1)


def count_cached(store, digests):
    return sum(is_cached(store.path_of(digest)) for digest in digests)


@pytest.mark.parametrize("is_owner_there", [True, False])
def test_chunks_leave_the_page_cache_only_beside_the_owner(is_owner_there):
    with tempfile.TemporaryDirectory(dir=workspace.ROOT) as folder:  # /tmp may be in memory.
        store = UncachedChunkStore(Path(folder), lambda: is_owner_there)
        chunks = {store.put(data): data for data in map(os.urandom, [SIZE] * 4)}
        disk.sync_all([Path(store.path_of(digest)) for digest in chunks])
        for _ in range(64):
            store.put(os.urandom(SIZE))
        until(lambda: (count_cached(store, chunks) == 0) == is_owner_there)

        assert all(store.get(digest) == data for digest, data in chunks.items())
        assert (count_cached(store, chunks) == 0) == is_owner_there
