"""The files that one attempt passes on to the next are as if they had been written afresh."""

import os

import pytest

from harvester_agent.runner.cache.spare_folders import SpareFolder
from harvester_agent.runner.file_hash_cache import FileHashCache
from harvester_checkpoint.store import trees

MARKS = {
    "an extended attribute": lambda path: os.setxattr(path, "user.done", b"yes"),
    "a special mode bit": lambda path: path.chmod(path.stat().st_mode | 0o2000),
    "another group": lambda path: os.chown(path, -1, path.stat().st_gid + 1),
    "holes": lambda path: (os.truncate(path, 0), os.truncate(path, 1 << 20), os.utime(path, (1, 1))),
}


@pytest.mark.parametrize("mark", MARKS)
def test_a_file_is_not_passed_on_with_a_mark_that_a_job_left_before_its_checkpoint(tmp_path, mark):
    old, new, clock = tmp_path / "old", tmp_path / "new", tmp_path / "clock"
    for folder in (old, new):
        folder.mkdir()
    for path in (old / "marked", old / "untouched", clock):
        path.write_bytes(bytes(1 << 20))
        os.utime(path, (1, 1))
    entries = {found.path: trees.describe(found) for found in trees.walk(old)}
    MARKS[mark](old / "marked")
    hashes = FileHashCache()
    hashes.learn(((found, trees.describe(found)) for found in trees.walk(old)), clock, (), all_of_them=True)
    SpareFolder("ada", old, hashes).move_into(new, entries)
    assert os.listdir(new) == ["untouched"]
