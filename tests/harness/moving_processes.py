"""Moves a program by the process method on this machine, with the runner of `harvester verify`."""

import contextlib
import os
import random
import sys

from harvester.client.input_files import InputSelection
from harvester.membership.member import MemberFolder
from harvester.model import CheckpointMode, is_python
from harvester_agent.verify import timed_moves, verdict
from harvester_agent.verify.local_runner import LocalRunner
from harvester_agent.verify.timed_moves import Move

SEED = int(os.environ.get("HARVESTER_TEST_SEED", 0))


def runner_for(command, folder, root, mode=CheckpointMode.PROCESS):
    with contextlib.chdir(folder):
        selection = InputSelection(folder, MemberFolder(root / "home"), command, [])
    python = (selection.interpreter or sys.executable) if is_python(selection.command) else None
    runner = LocalRunner(root / "stage", selection, python and str(python), mode)
    assert runner.has_engine, runner.why_no_engine
    return runner


def random_moves(name, length_s, count):
    """Returns moves at seeded moments that are likely to use up most of a run of this length."""
    rng = random.Random(f"{name} {SEED}")
    return [Move(rng.uniform(0, 1.6 * length_s / count), rng.random() < 0.4) for _ in range(count)]


def check_moves(runner, name, count):
    """Compares a plain run with one that is moved at random moments."""
    plain, length_s = timed_moves.measure(runner)
    assert plain.exit_code == 0 and plain.stdout, plain.stderr
    for share in (1, 0.3, 0.1):  # On a busy machine the plain run may have been much the slower.
        moved, trace = timed_moves.make(runner, random_moves(name, share * length_s, count))
        assert not trace.failure and not trace.refusal, trace
        assert not verdict.first_difference(plain, moved), moved.stderr.decode(errors="replace")[-3000:]
        if trace.moves >= count / 2:
            break
    assert trace.moves >= count / 2 and trace.method == "process"
