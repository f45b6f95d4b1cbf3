"""Every `harvester forget` starts a sweep, so any number of them can come while an upload is committed."""

import pytest

from harvester.model import AttemptKey
from harvester_checkpoint.store import manifest
from harvester_checkpoint.store.blobs import digest_of, split_bytes
from harvester_checkpoint.store.chunks import ChunkStore
from harvester_coordinator.storage.chunks import ChunkRepository, Scope

SCOPE = Scope("ada", AttemptKey("aaaaaaaa", "bbbbbbbb", 0, 1))
DATA = b"the result"


@pytest.fixture
def repository(tmp_path):
    return ChunkRepository(tmp_path, quota_bytes=1 << 30)


def upload(repository):
    def keep(data):
        repository.put(SCOPE, [data], 0)
        return digest_of(data)

    keep(DATA)
    return manifest.dump(manifest.Manifest((manifest.File(b"file", split_bytes(DATA)),)), keep)


def sweep_often(repository):
    for _ in range(5):
        repository.begin_sweep()
        repository.sweep({})
        repository.end_sweep()


def test_sweeps_during_a_slow_commit_leave_its_chunks(repository, monkeypatch):
    listing = upload(repository)
    monkeypatch.setattr(ChunkStore, "sync", lambda _: sweep_often(repository))
    repository.commit(SCOPE, listing)
    assert repository.get(Scope("ada"), [digest_of(DATA)]) == [DATA]
    assert repository.read_manifest("ada", listing).entries


def test_an_upload_that_no_record_comes_to_name_is_swept_in_the_end(repository):
    repository.commit(SCOPE, upload(repository))
    sweep_often(repository)
    assert repository.missing(Scope("ada"), [digest_of(DATA)]) == [digest_of(DATA)]


def test_sweeps_during_a_merge_leave_the_chunks_that_it_has_made(repository):
    with repository.keeping_pins("ada"):
        digest = repository.add_chunk("ada", DATA)
        sweep_often(repository)
    assert repository.get(Scope("ada"), [digest]) == [DATA]
