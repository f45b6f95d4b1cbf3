"""A coordinator answers an attempt's upload before it has written the chunks, and a commit after."""

import errno
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harvester.errors import ErrorCode, RequestError
from harvester.model import AttemptKey
from harvester_checkpoint.store import chunks, manifest
from harvester_checkpoint.store.blobs import CHUNK_BYTES, digest_of, split_bytes
from harvester_coordinator.storage.chunks import ChunkRepository, Scope

SCOPE = Scope("ada", AttemptKey("aaaaaaaa", "bbbbbbbb", 0, 1))
DATA = bytes(CHUNK_BYTES)


@pytest.fixture
def repository(tmp_path):
    return ChunkRepository(tmp_path, quota_bytes=1 << 30)


@pytest.fixture
def listing(repository):
    """This is a stored manifest that names `DATA`."""

    def keep(data):
        repository.put(SCOPE, [data], 0)
        return digest_of(data)

    return manifest.dump(manifest.Manifest((manifest.File(b"file", split_bytes(DATA)),)), keep)


def test_a_commit_waits_until_the_chunks_are_on_the_disk(repository, listing, monkeypatch):
    may_sync = threading.Event()
    monkeypatch.setattr(chunks, "sync_all", lambda _: may_sync.wait(60))
    repository.put(SCOPE, [DATA], 0)
    with ThreadPoolExecutor() as threads:
        commit = threads.submit(repository.commit, SCOPE, listing)
        with pytest.raises(TimeoutError):
            commit.result(0.1)
        may_sync.set()
        commit.result()
    assert repository.get(Scope("ada"), [digest_of(DATA)]) == [DATA]


def test_a_write_that_fails_stops_the_commit_and_the_next_try_hears_why(repository, listing, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(chunks, "sync_all", fail)
        repository.put(SCOPE, [DATA], 0)
        with pytest.raises(RequestError) as refusal:
            repository.commit(SCOPE, listing)
        assert refusal.value.cause is ErrorCode.INCOMPLETE
        with pytest.raises(OSError, match="No space"):
            repository.put(SCOPE, [DATA], 0)

    assert repository.missing(SCOPE, [digest_of(DATA)]) == [digest_of(DATA)]
    repository.put(SCOPE, [DATA], 0)
    repository.commit(SCOPE, listing)
