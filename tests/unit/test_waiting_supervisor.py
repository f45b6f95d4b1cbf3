"""A supervisor that was started ahead of its guest gives it exactly its descriptors, or goes away unused."""

import os
import sys

import psutil
import pytest

from harvester_agent.isolation.sandbox import LaunchCommand
from harvester_agent.processes import new_tree
from harvester_agent.processes.tree import ProcessIO, ResourceLimits
from harvester_agent.runner.workspace import open_takeover_pipe

WRITES_EACH_NUMBER = """
import os, sys
for number in sys.argv[1:]:
    os.write(int(number), number.encode())
is_open = lambda number: os.path.exists(f"/proc/self/fd/{number}")
print(os.getcwd(), input(), *filter(is_open, range(3, 1024)))
"""


def test_a_guest_gets_its_folder_and_each_descriptor_at_the_agents_number(tmp_path):
    open_takeover_pipe(tmp_path / "bell")
    (tmp_path / "in").write_text("hello\n")
    tree = new_tree()
    with tree.expecting_launch(), open(tmp_path / "out", "wb") as out:
        # There are so many that some arrive at numbers which others must have.
        files = [os.open(tmp_path / f"file{index}", os.O_RDWR | os.O_CREAT) for index in range(60)]
        command = LaunchCommand([sys.executable, "-c", WRITES_EACH_NUMBER, *map(str, files)], {}, tmp_path)
        process_io = ProcessIO(tmp_path / "bell", tmp_path / "in", out.fileno(), out.fileno(), files)
        tree.launch(command, process_io, ResourceLimits(1 << 20, 0, {}, has_low_priority=False))
        assert tree.reap().status == 0
    assert (tmp_path / "out").read_text().split() == [str(tmp_path), "hello", *map(str, sorted(files))]
    for number in files:
        assert os.pread(number, 10, 0) == str(number).encode()
        os.close(number)


def test_a_supervisor_goes_away_if_its_attempt_fails_before_the_launch():
    before = set(psutil.Process().children())
    with pytest.raises(OSError, match="no room"), new_tree().expecting_launch():
        (waiting,) = set(psutil.Process().children()) - before
        raise OSError("no room")
    assert not waiting.is_running()


def test_a_supervisor_that_was_killed_while_it_waited_is_replaced(tmp_path):
    open_takeover_pipe(tmp_path / "bell")
    before = set(psutil.Process().children())
    tree = new_tree()
    with tree.expecting_launch(), open(tmp_path / "out", "wb") as out:
        (waiting,) = set(psutil.Process().children()) - before
        waiting.kill()
        os.waitid(os.P_PID, waiting.pid, os.WEXITED | os.WNOWAIT)
        process_io = ProcessIO(tmp_path / "bell", tmp_path / "out", out.fileno(), out.fileno())
        limits = ResourceLimits(1 << 20, 0, {}, has_low_priority=False)
        tree.launch(LaunchCommand(["/bin/sh", "-c", "exit 7"], {}, tmp_path), process_io, limits)
        assert tree.reap().status == 7
    assert set(psutil.Process().children()) <= before
