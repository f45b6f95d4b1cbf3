"""The system's own files in the coordinator's folders stop nothing, and are left alone."""

import pytest

from harvester.model import AttemptKey
from harvester_coordinator.storage.chunks import ChunkRepository
from harvester_coordinator.storage.output import OutputFiles

STRAYS = [".DS_Store", ".nfs0000000000000001", "lost+found"]


@pytest.mark.parametrize("name", STRAYS)
def test_output_is_swept_around_a_stray_file(tmp_path, name):
    (tmp_path / name).write_text("not ours")
    output = OutputFiles(tmp_path)
    for job in ("aaaaaaaa", "bbbbbbbb"):
        output.append(AttemptKey("home", job, 0, 1), "stdout", 0, b"text")
    output.sweep({"aaaaaaaa"}, {})
    assert output.bytes_by_job() == {"aaaaaaaa": 4} and (tmp_path / name).exists()


@pytest.mark.parametrize("name", STRAYS)
def test_the_chunks_open_and_are_swept_around_a_stray_file(tmp_path, name):
    (tmp_path / name).write_text("not ours")
    ChunkRepository(tmp_path, 1 << 20).sweep({})
    assert (tmp_path / name).read_text() == "not ours"
