"""An agent loads no more than a plain job needs, since modules take most of an idle agent's memory."""

import subprocess
import sys

import pytest

from harvester.cli import plain_flags
from harvester_agent.cli import agent

LIST_MODULES = """
import sys
before = set(sys.modules)
import harvester.cli.main
sys.argv = ["harvester", "agent", "--cpus", "1"]
try:
    harvester.cli.main.main()
except SystemExit:
    print(*set(sys.modules) - before)
"""
NEVER_NEEDED = (
    *("click", "rich", "nacl", "Xlib", "pynput", "rattler", "zstandard", "yaml", "ssl", "hashlib", "asyncio"),
    *("dataclasses", "inspect", "typing_extensions", "importlib.metadata", "email", "zipfile", "tarfile"),
    *("harvester.client", "harvester_agent.install", "harvester_agent.streams.server"),
    *("harvester_agent.environments.conda.provider", "harvester_agent.upgrade.follower"),
    *("harvester_agent.runner.batch.runner", "harvester.protocol.messages.jobs"),
    *("harvester.protocol.messages.records", "harvester.protocol.messages.site"),
)


def test_starting_an_agent_loads_nothing_needless(tmp_path):
    """It has joined no pool, so it ends as soon as its modules are loaded."""
    command = [sys.executable, "-c", LIST_MODULES]
    loaded = subprocess.check_output(command, env={"HARVESTER_HOME": str(tmp_path)}, text=True).split()
    assert "harvester_agent.daemon" in loaded
    assert not set(loaded).intersection(NEVER_NEEDED)


@pytest.mark.parametrize(
    "line",
    [
        "",
        "--cpus 2 --dedicated --idle-after=3s",
        "--sensors x11 --sensors=tty,logins",
        "--cpus 1 --cpus 2 --dedicated --dedicated",
        "--name --dedicated",
        "--name= --share=/a=b",
    ],
)
def test_plain_flags_mean_the_same_as_to_click(line):
    parsed = agent.make_context("agent", line.split()).params
    given = {key: value for key, value in parsed.items() if value not in (None, ())}
    assert plain_flags.read("agent", line.split()) == given


@pytest.mark.parametrize("line", ["--help", "-h", "--cpu 2", "--cpus", "--dedicated=no", "--cpus 1 2", "--"])
def test_anything_else_is_left_to_click(line):
    assert plain_flags.read("agent", line.split()) is None
