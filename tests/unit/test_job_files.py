"""The agent's reader of a job's folder and the user's end of it, joined by a pair of sockets."""

import os
import socket
import struct
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from harvester.client import job_files, tail
from harvester.client.job_files import FileKind, LiveFiles, NoSuchFile, Unreadable
from harvester.model import AttemptKey
from harvester.model.streams import Files
from harvester.protocol.codec import Malformed
from harvester.protocol.messages import OpenStream, StreamPending
from harvester.protocol.stream import StreamBroken
from harvester_agent.runner.workspace import Workspace
from harvester_agent.streams import files as agents_files

KEY = AttemptKey("aaaaaaaa", "bbbbbbbb", 0, 1)
SEEN_AS = "/home/ada/project"


@pytest.fixture
def files_over(monkeypatch):
    opened = []

    def open_files(near):
        stream = SimpleNamespace(
            socket=near,
            place=StreamPending(KEY, "desk"),
            close=near.close,
            why_it_ended=lambda: StreamBroken("closed"),
        )
        monkeypatch.setattr(job_files, "JobSocket", lambda *_: stream)
        opened.append(LiveFiles(SimpleNamespace(endpoint=None), OpenStream(KEY.job, Files())))
        return opened[-1]

    yield open_files
    for each in opened:
        each.close()


@pytest.fixture
def runner(tmp_path):
    workspace = Workspace(KEY, root=tmp_path)
    workspace.create()
    (workspace.path / "secret").write_text("secret")
    tree = SimpleNamespace(is_owner_there=False)
    return SimpleNamespace(workspace=workspace, folder_as_seen=SEEN_AS, has_its_files=True, tree=tree)


@pytest.fixture
def work(runner):
    return runner.workspace.work


@pytest.fixture
def files(runner, files_over):
    return files_over(agents_files.connect(runner))


def read(files, path, *span):
    return b"".join(files.read(path, *span))


def test_files_are_listed_and_read_in_pages(runner, work, files):
    (work / "many").mkdir()
    names = sorted(f"{number}" for number in range(400))
    for name in names:
        (work / "many" / name).touch()
    (work / os.fsdecode(b"\xff")).write_bytes(data := os.urandom(5 << 19))
    runner.workspace.add_alias(Path(".venv"), work.parent / "packages")
    assert [each.name for each in files.list("many")] == names
    assert [(each.raw_name, each.size) for each in files.list()] == [(b"many", 0), (b"\xff", len(data))]
    assert read(files, "\udcff") == data
    assert read(files, "\udcff", 7, 2 << 20) == data[7 : 7 + (2 << 20)]
    assert read(files, "\udcff", 2**63 - 1) == b""

    (runner.workspace.home / "model").write_text("weights")
    assert f"home.harvester-{KEY.job}" in [each.name for each in files.list()]
    assert read(files, f"home.harvester-{KEY.job}/model") == b"weights"


def test_a_file_that_is_replaced_while_it_is_read_comes_whole(work, files):
    (work / "model").write_bytes(old := os.urandom(3 << 20))
    pages = files.read("model")
    first = next(pages)
    (work / "new").write_bytes(bytes(3 << 20))
    (work / "new").replace(work / "model")
    assert first + b"".join(pages) == old


def test_links_work_inside_the_folder_and_never_lead_out(work, files):
    (work / "runs" / "3").mkdir(parents=True)
    (work / "runs" / "3" / "log").write_text("inside")
    inside = {"latest": "runs/3", "full": f"{SEEN_AS}/latest/log", "runs/up": "../latest/../3/log"}
    outside = {
        "up": "..",
        "sly": "runs/../../secret",
        "real": work.parent / "secret",
        "root": "/",
        "loop": "loop",
    }
    for name, target in (inside | outside).items():
        (work / name).symlink_to(target)
    for path in ("latest/log", "full", "runs/up", f"{SEEN_AS}/full", "./runs//3/log"):
        assert read(files, path) == b"inside"
    home = f"home.harvester-{KEY.job}"
    ways_out = ("../secret", "up", "up/secret", "sly", "real", f"root{work.parent}", f"{home}/../../secret")
    for path in (*ways_out, str(work.parent / "secret"), f"{SEEN_AS}/../secret"):
        for look in (files.info, files.list, lambda path: read(files, path)):
            with pytest.raises(Unreadable, match="leads out of the job's folder"):
                look(path)
    for path, cause in (("loop", "symbolic links"), ("a\0b", "null"), ("a/" * 3000, "too long")):
        with pytest.raises(Unreadable, match=cause):
            files.info(path)
    with pytest.raises(NoSuchFile):
        files.info("full/more")


@pytest.mark.parametrize("swapped", ["folder", "folder/secret"])
def test_a_link_that_is_swapped_in_after_the_path_was_checked_leads_nowhere(
    work, files, monkeypatch, swapped
):
    (work / "folder").mkdir()
    (work / "folder" / "secret").write_text("harmless")
    resolve = agents_files.links.resolve

    def resolve_and_swap(*arguments):
        path = resolve(*arguments)
        (work / swapped).rename(work / "gone")
        (work / swapped).symlink_to(work.parent / swapped.removeprefix("folder").lstrip("/"))
        return path

    monkeypatch.setattr(agents_files.links, "resolve", resolve_and_swap)
    with pytest.raises(Unreadable):
        read(files, "folder/secret")
    assert (work / "folder" / "secret").read_text() == "secret"


def test_a_pipe_is_listed_and_never_opened(work, files):
    os.mkfifo(work / "pipe")
    assert files.info("pipe").kind is FileKind.OTHER
    with pytest.raises(Unreadable, match="not a regular file"):
        read(files, "pipe")
    with pytest.raises(NoSuchFile):
        files.list("pipe")


def test_a_folder_that_is_being_removed_is_not_taken_for_an_empty_one(runner, files):
    runner.has_its_files = False
    with pytest.raises(StreamBroken):
        files.list()


@pytest.mark.parametrize(
    "answer",
    [
        *({"files": [{"raw_name": name, "kind": "file"}]} for name in (b"..", b"../a", b"/a", b"", b"a\0")),
        {"files": [{"raw_name": b"a", "kind": "file", "mode": 0o4755}]},
        {"files": [{"raw_name": b"a", "kind": "link"}]},
        {"is_last": False},
        {"data": bytes(3 << 20)},
    ],
    ids=range(9),
)
def test_a_machines_bad_answer_is_refused(files_over, answer):
    near, far = socket.socketpair()
    body = msgspec.msgpack.encode({"type": "Page", **answer})
    with far:
        far.sendall(struct.pack(">I", len(body)) + body[:1000])
        with pytest.raises(Malformed):
            files_over(near).list()


class Followed:
    """A log, and all that a follower of it has printed and told."""

    def __init__(self, work, files, lines=10):
        self.out = bytearray()
        self.told = []
        self._log = work / "log"
        self._files = files
        self._follower = tail.FileFollower("log", lines, self.out.extend, self.told.append)
        self._dates = iter(range(1000))

    def becomes(self, content, attempt=1):
        """Returns what is printed when the log has this content."""
        self._log.write_bytes(content)
        os.utime(self._log, (0, next(self._dates)))
        self.out.clear()
        self._follower.catch_up(self._files, attempt)
        return self.out


@pytest.mark.parametrize(
    ("content", "lines", "printed"),
    [
        (b"", 2, b""),
        (b"\n\n\n", 2, b"\n\n"),
        (b"a\r\nb\r\nc", 2, b"b\r\nc"),
        (b"a\nb\n", 0, b""),
        (b"a\nb\n", 2, b"a\nb\n"),
        (b"a\nb\n" + b"c" * 200_000 + b"\n", 2, b"b\n" + b"c" * 200_000 + b"\n"),
    ],
    ids=range(6),
)
def test_tail_starts_with_the_last_lines(work, files, content, lines, printed):
    assert Followed(work, files, lines).becomes(content) == printed


def test_tail_prints_each_byte_once_and_says_when_the_file_goes_back(work, files):
    log = Followed(work, files, lines=1)
    assert log.becomes(b"1\n2\n") == b"2\n"
    assert log.becomes(b"1\n2\n3") == b"3"
    assert log.becomes(b"1\n2\n33\n4\n", attempt=2) == b"3\n4\n"
    assert not log.told

    assert log.becomes(b"1\n", attempt=3) == b""
    assert log.becomes(b"1\n2\n3", attempt=3) == b""
    assert log.becomes(b"1\n2\n33\n4\n5", attempt=3) == b"5"
    assert len(log.told) == 1 and "went back to a checkpoint" in log.told[0]

    assert log.becomes(b"1\n2\n3", attempt=4) == b""
    assert log.becomes(b"1\n2\n39\n", attempt=4) == b"\n39\n"
    assert "has changed" in log.told[-1]
    assert log.becomes(b"1\n7\n39\n8\n", attempt=4) == b"7\n39\n8\n"


def test_tail_starts_again_when_a_long_file_is_emptied(work, files):
    log = Followed(work, files, lines=1)
    assert log.becomes(b"old\n" * 400_000) == b"old\n"
    assert log.becomes(b"new\n") == b"new\n"
    assert "has shrunk" in log.told[0]
