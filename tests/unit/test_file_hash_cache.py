"""Which files an agent takes to be unchanged."""

import os
import tempfile
from pathlib import Path

import pytest

from harness.waiting import until
from harvester_agent.runner.file_hash_cache import FileHashCache
from harvester_checkpoint.store import trees
from harvester_checkpoint.store.chunks import ChunkStore


@pytest.mark.parametrize(
    ("root", "mode", "is_trusted"),
    [("/var/tmp", "rb", True), ("/var/tmp", "r+b", False), ("/dev/shm", "rb", False)],
)
def test_times_are_not_trusted_while_a_file_may_be_written_nor_on_tmpfs(tmp_path, root, mode, is_trusted):
    known = FileHashCache()
    with tempfile.TemporaryDirectory(dir=root) as name:
        (file := Path(name, "file")).write_bytes(b"data")
        (found,) = trees.walk(Path(name))
        clock = Path(name, "clock")
        until(lambda: clock.touch() or clock.stat().st_ctime_ns > found.status.st_ctime_ns)
        with open(file, mode):
            known.learn([(found, entry := known.describe(found, ChunkStore(tmp_path)))], clock, [os.getpid()])
        assert known.holds(found, entry) == is_trusted
