"""A resumed job has the very bytes of each library that it had mapped, whatever this machine has."""

import os

import pytest

from harness.moving_processes import asking_program
from harvester.model import EndReason, Snapshot
from harvester_agent.isolation.sandbox import Mount
from harvester_agent.runner import local_copies
from harvester_checkpoint.store.blobs import split_bytes
from harvester_checkpoint.store.manifest import Part

SCRIPT = """
    import mmap, sys
    with open(os.path.join(os.environ["PYTHONPATH"].split(":")[-1], "library"), "rb") as file:
        library = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
    print(ask(), ask(), library[:])
"""


def _run_while_the_library_changes(tmp_path, monkeypatch, change, *, is_shared, script=SCRIPT):
    (folder := tmp_path / "libraries").mkdir()
    (folder / "library").write_text("first version")
    monkeypatch.setenv("PYTHONPATH", str(folder))
    runner, observer = asking_program(tmp_path, script)
    runner.shares = [str(folder)] if is_shared else []
    runner.begin_run()
    with observer:
        end = runner.run_attempt(observer, None)
        change(folder / "library")
        while isinstance(end, Snapshot):
            end = runner.run_attempt(observer, end)
    return end, runner.result(end).stdout


@pytest.mark.parametrize(
    "change", [lambda path: path.write_text("other version"), pytest.param(os.remove, marks=pytest.mark.full)]
)
def test_a_library_that_differs_or_is_missing_travels(tmp_path, monkeypatch, change):
    _, output = _run_while_the_library_changes(tmp_path, monkeypatch, change, is_shared=False)
    assert output == b"done done b'first version'\n"


def test_a_shared_file_that_differs_fails_the_resume(tmp_path, monkeypatch):
    def change(path):
        path.write_text("other version")

    end, _ = _run_while_the_library_changes(tmp_path, monkeypatch, change, is_shared=True)
    assert end.by is EndReason.UNLOADABLE and "library open, which is not the same file here" in end.detail


def test_an_agent_takes_chunks_only_from_public_files_that_a_guest_sees(tmp_path):
    (shown := tmp_path / "shown").mkdir()
    for path in (shown / "public", shown / "closed", tmp_path / "hidden"):
        path.write_text("content")
    (shown / "closed").chmod(0o600)
    (shown / "link").symlink_to(tmp_path / "hidden")
    (shown / "changed").write_text("CONTENT")
    blob = split_bytes(b"content")

    def is_taken(origin):
        wanted = {blob.chunks[0]: blob.size}
        found = list(
            local_copies.find([Part(blob, origin=origin)], wanted, [Mount(shown, shown.with_name("seen"))])
        )
        return found == [(blob.chunks[0], b"content")] and not wanted

    names = (b"public", b"closed", b"link", b"changed", b"../hidden", b"missing", b"\0")
    assert [name for name in names if is_taken(os.fsencode(tmp_path / "seen") + b"/" + name)] == [b"public"]


@pytest.mark.full
def test_a_file_that_is_only_open_is_read_on_as_it_was_and_opened_again_as_it_is_here(tmp_path, monkeypatch):
    script = """
        path = os.path.join(os.environ["PYTHONPATH"].split(":")[-1], "library")
        with open(path) as file:
            print(ask(), file.read(), open(path).read())
    """
    _, output = _run_while_the_library_changes(
        tmp_path, monkeypatch, lambda path: path.write_text("other version"), is_shared=False, script=script
    )
    assert output == b"done first version other version\n"
