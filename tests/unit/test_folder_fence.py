"""A deposed leader that wakes in the middle of its work harms nothing in the shared folder."""

import pytest

from harvester.host import log_file
from harvester.model import AttemptKey
from harvester_coordinator.leadership.folder_fence import FolderFence
from harvester_coordinator.storage.chunks import ChunkRepository, Scope
from harvester_coordinator.storage.output import OutputFiles

KEY = AttemptKey("0" * 16, "1" * 8, 0, 1)


def output_in(folder, epoch):
    return OutputFiles(folder / "output", FolderFence(folder, epoch))


def test_only_the_newest_leader_can_sweep_chunks(tmp_path):
    old = ChunkRepository(tmp_path / "chunks", 1000, FolderFence(tmp_path, 1))
    old.put(Scope("ada"), [b"first"], 0)
    new = ChunkRepository(tmp_path / "chunks", 1000, FolderFence(tmp_path, 2))
    new.put(Scope("ada"), [b"second"], 0)
    with pytest.raises(FileNotFoundError):
        old.sweep({})
    assert len(list(tmp_path.glob("chunks/ada/*"))) == 2
    new.sweep({})
    assert [path.read_bytes() for path in tmp_path.glob("chunks/ada/*")] == [b"second"]
    assert [path.name for path in tmp_path.glob("epochs/**/*")] == ["2"]


def test_a_deposed_leader_can_neither_delete_nor_truncate_output(tmp_path):
    old, new = output_in(tmp_path, 1), output_in(tmp_path, 2)
    new.append(KEY, "stdout", 0, b"abcdef")
    with pytest.raises(FileNotFoundError):
        old.sweep((), {})
    with pytest.raises(FileNotFoundError):
        old.drop_before(KEY, "stdout", 3)
    assert new.read(KEY, "stdout", 0, 6).data == b"abcdef"
    assert new.drop_before(KEY, "stdout", 3) == 3
    assert new.append(KEY, "stdout", 4, b"efgh") == 8
    assert new.read(KEY, "stdout", 0, 8) == (b"defgh", 3)


def test_a_leader_that_was_paused_before_it_began_is_shut_out_too(tmp_path):
    new, late = output_in(tmp_path, 2), output_in(tmp_path, 1)
    new.append(KEY, "stdout", 0, b"abc")
    with pytest.raises(FileNotFoundError):
        late.sweep((), {})
    assert new.read(KEY, "stdout", 0, 3).data == b"abc"


def test_an_append_that_is_overtaken_by_the_successor_repeats_nothing(tmp_path, monkeypatch):
    old = output_in(tmp_path, 1)
    old.append(KEY, "stdout", 0, b"ab")
    fstat = log_file.os.fstat

    def pause_after_measuring(descriptor):
        measured = fstat(descriptor)
        monkeypatch.undo()
        assert output_in(tmp_path, 2).append(KEY, "stdout", 2, b"cdef") == 6
        return measured

    monkeypatch.setattr(log_file.os, "fstat", pause_after_measuring)
    assert old.append(KEY, "stdout", 2, b"cd") == 4
    assert (tmp_path / "output" / f"{KEY}.stdout").read_bytes() == b"abcdef"
