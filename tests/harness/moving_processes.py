"""Moves a program by the process method on this machine, with the runner of `harvester verify`."""

import contextlib
import os
import random
import shutil
import sys
import textwrap
import threading

from harness.systems import CHECKOUT
from harvester.client.input_files import InputSelection
from harvester.membership.member import MemberFolder
from harvester.model import CheckpointMode, is_python
from harvester_agent.core.actions import AskToSave
from harvester_agent.verify import timed_moves, verdict
from harvester_agent.verify.local_runner import LocalRunner, MigrationTrace, Observer
from harvester_agent.verify.timed_moves import Move

CASES = CHECKOUT / "tests/processes/cases"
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


class Answering(Observer):
    """Saves a program whenever it asks through `asking.py`, and tells it the outcome."""

    def __init__(self, scratch, *, is_resumed=False):
        self.stats = []
        """There is one of these for each checkpoint that the job ran on from."""
        self._scratch = scratch
        self._attempt = None
        self._is_resumed = is_resumed
        self._is_over = threading.Event()
        self._listener = threading.Thread(target=self._listen)

    def __enter__(self):
        self._listener.start()
        return self

    def __exit__(self, *_):
        self._is_over.set()
        self._listener.join()

    def run(self, runner):
        with self:
            result = runner.run_to_end(self, trace := MigrationTrace())
        assert not trace.failure and result.exit_code == 0, (trace, result.stdout, result.stderr.decode())
        return result.stdout.decode()

    def on_started(self, attempt):
        self._attempt = attempt  # The program may ask again as soon as it is answered.
        if self._is_resumed:
            self._answer("done")
        self._is_resumed = True

    def on_checkpoint(self, attempt, stats):
        self.stats.append(stats)
        self._answer("done")

    def on_refusal(self, attempt, why):
        self._answer(why)

    def _listen(self):
        while not self._is_over.wait(0.005):
            with contextlib.suppress(FileNotFoundError):
                if self._attempt:
                    what = (self._scratch / "asked").read_text()
                    (self._scratch / "asked").unlink()
                    self._attempt.orders.put(AskToSave(self._attempt.key, what != "move", what == "round"))

    def _answer(self, text):
        (self._scratch / "answering").write_text(text)
        (self._scratch / "answering").rename(self._scratch / "answer")


def asking_program(tmp_path, script, *arguments):
    """Returns the runner and the observer for a program of `cases`, or for one given as text."""
    shutil.copytree(CASES, folder := tmp_path / "project")
    if not script.endswith(".py"):
        (folder / "job.py").write_text("from asking import *\n" + textwrap.dedent(script))
        script = "job.py"
    runner = runner_for([script, *map(str, arguments)], folder, tmp_path)
    return runner, Answering(runner.workspace.temporary)


def run_asking(tmp_path, script, *arguments):
    runner, observer = asking_program(tmp_path, script, *arguments)
    return observer.run(runner)
