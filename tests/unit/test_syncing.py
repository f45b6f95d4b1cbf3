"""What is synced is also flushed from the drive's cache, where that takes `F_FULLFSYNC`."""

import errno
import fcntl
import os
from contextlib import closing

import pytest

from harvester_checkpoint.store import disk
from harvester_checkpoint.store.blobs import digest_of
from harvester_checkpoint.store.chunks import ChunkStore
from harvester_coordinator.storage import sqlite

F_FULLFSYNC = 51


@pytest.fixture
def calls(monkeypatch):
    made = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda _, command: made.append(command))
    monkeypatch.setattr(os, "fsync", lambda _: made.append("fsync"))
    return made


def test_a_file_and_then_its_folder_are_flushed(tmp_path, calls):
    disk.write_atomically(tmp_path / "file", b"data")
    assert calls == ["fsync", F_FULLFSYNC, "fsync", F_FULLFSYNC]


def test_a_batch_of_chunks_is_flushed_once(tmp_path, calls):
    ChunkStore(tmp_path, durable=True).add({digest_of(data): data for data in (b"a", b"b", b"c")})
    assert calls == ["fsync", "fsync", "fsync", F_FULLFSYNC]


def test_a_share_may_lack_the_command_but_a_failed_flush_is_an_error(tmp_path, calls, monkeypatch):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "fcntl", fail)
    code = errno.ENOTSUP
    disk.sync(tmp_path)
    code = errno.EIO
    with pytest.raises(OSError, match="Input/output"):
        disk.sync(tmp_path)


def test_sqlite_is_asked_to_flush_too(tmp_path):
    with closing(sqlite.connect(tmp_path / "pool.db")) as connection:
        assert connection.execute("PRAGMA fullfsync").fetchone() == (1,)
        assert connection.execute("PRAGMA synchronous").fetchone() == (2,)
