"""Parsers against damaged input. Each either reads it or refuses it, in bounded time and memory.

Each runs in a process whose memory and processor time the kernel limits, so a busy machine changes nothing.
"""

import subprocess
import sys
from pathlib import Path

import pytest

from harness.fuzzing import PARSERS


@pytest.mark.parametrize(
    "rounds", [1000, pytest.param(150_000, marks=[pytest.mark.full, pytest.mark.timeout(900)])]
)
@pytest.mark.parametrize("parser", PARSERS)
def test_damaged_input_is_read_or_refused(parser, rounds, tmp_path):
    command = [sys.executable, "-m", "harness.fuzzing", parser, str(rounds), tmp_path]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    read, refused = map(int, run.stdout.split())
    assert read > 0 and refused > rounds // 10
