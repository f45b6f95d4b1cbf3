"""One job from start to end, against HyperQueue and against the least that it could take."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks import hyperqueue_peer
from benchmarks.measuring import in_turns
from harness.lab import BIN, Lab

_ROUNDS = 30
_LIBRARIES = """
import os, re
from harvester.cli.quick_imports import quick_imports
with quick_imports():
    import zmq
os._exit(0)
"""
"""No client can do with less than an interpreter, pip's script, msgspec and ZeroMQ."""
_SANDBOX = (
    *("bwrap", "--unshare-all", "--ro-bind", "/", "/", "--dev", "/dev"),
    *(sys.executable, "-I", "-S", "-c", "import ctypes, os; os._exit(0)"),
)
"""No guest that can be saved starts sooner than the simplest sandbox with an interpreter in it."""


def seconds(lab: Lab) -> dict[str, float]:
    lab.coordinator()
    lab.server("server")
    commands = {
        "Harvester": [BIN / "remote-run", "true"],
        "with an option": [BIN / "remote-run", "--cpus", "1", "true"],
        "HyperQueue": hyperqueue_peer.Server(lab).one_job,
        "libraries": [sys.executable, "-c", _LIBRARIES],
        "sandbox": _SANDBOX,
    }
    contestants = {who: partial(_run_s, lab, command) for who, command in commands.items()}
    in_turns(1, contestants)  # This warms the caches.
    return in_turns(_ROUNDS, contestants)


def _run_s(lab: Lab, command: Sequence[str | Path]) -> float:
    time.sleep(0.05)  # The last contestant's daemons may still be clearing up.
    began = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True, cwd=lab.project, env=os.environ | lab.admin.env)
    return time.perf_counter() - began
