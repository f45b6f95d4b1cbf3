"""What the process method costs a job: while it runs, at its start, and to be saved and resumed."""

import subprocess
import textwrap
import time
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

from benchmarks import criu_peer, frames
from harness.lab import Lab
from harness.moving_processes import Answering, runner_for
from harness.verifying import NUMERIC
from harness.waiting import until
from harvester.model import AttemptEnd, CheckpointMode, EndReason
from harvester_agent.core.actions import AskToSave, Kill
from harvester_agent.verify.local_runner import LocalAttempt, Observer

PROGRAMS = {name: frames.PROGRAMS[name] for name in ("tight loop", "NumPy", "objects", "random events")} | {
    "a large table": """
        import numpy as np
        table = np.arange(1 << 25)
        places = np.random.default_rng(1).integers(0, len(table), 1 << 20)
        def work():
            for _ in range(40):
                table[places].sum()
    """,
    "stat calls": """
        def work():
            for _ in range(400_000):
                os.stat("job.py")
    """,
}
_TIMING = """
if sys.argv[1] == "moved":
    open("/tmp/asking", "w").write("move")
    os.rename("/tmp/asking", "/tmp/asked")
    while not os.path.exists("/tmp/answer"):
        time.sleep(0.01)
began = time.process_time()
work()
print(time.process_time() - began)
"""
_HOLDS_MEMORY = """
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int count, char **arguments) {
    long words = atol(arguments[1]) / 8;
    volatile unsigned long *memory = malloc(8 * words), value = 1;
    for (long i = 0; i < words; i++)
        memory[i] = value = value * 6364136223846793005 + 1442695040888963407;
    fclose(fopen("filled", "w"));
    puts("filled");
    fflush(stdout);
    pause();
}
"""
_TRIALS = 11


class MoveTimes(NamedTuple):
    save_s: float
    resume_s: float


def slowdowns(lab: Lab, *, moved: bool) -> dict[str, float]:
    found = {}
    for name, program in PROGRAMS.items():
        lab.write({"job.py": "import os, sys, time\n" + textwrap.dedent(program) + _TIMING})
        runner = runner_for([str(NUMERIC), "job.py", "moved" if moved else "unmoved"], lab.project, lab.root)
        plain = [NUMERIC, "job.py", "unmoved"]
        found[name] = median(
            float(Answering(runner.workspace.temporary).run(runner))
            / float(subprocess.check_output(plain, cwd=lab.project))
            for _ in range(_TRIALS)
        )
    return found


def start_ms(lab: Lab, *command: str) -> float:
    """Returns what the engine adds to a job in a pool, from its submission to its result."""
    lab.coordinator()
    lab.server("a", "--share", NUMERIC.parents[1])

    def run_s(mode: CheckpointMode) -> float:
        began = time.perf_counter()
        lab.admin.remote_run("--checkpoint", mode, *command).process.wait()
        return time.perf_counter() - began

    return 1000 * median(run_s(CheckpointMode.PROCESS) - run_s(CheckpointMode.OFF) for _ in range(40))


def move_times(lab: Lab, size: int) -> MoveTimes:
    """Saves a C program to this machine's store of chunks, and resumes it from there."""
    runner = runner_for([_build(lab), str(size)], lab.project, lab.root)
    runner.shares = []
    times = []
    for _ in range(3):
        runner.begin_run()
        saver = _Timer(lambda: (runner.workspace.work / "filled").exists())
        snapshot = runner.run_attempt(saver, None)
        began = time.perf_counter()
        runner.run_attempt(resumer := _Timer(None), snapshot)
        times.append(MoveTimes(saver.took_s, resumer.started_at - began))
    return MoveTimes(*map(median, zip(*times, strict=True)))


def criu_times(lab: Lab, size: int) -> MoveTimes:
    command = ["env", "-C", lab.project, _build(lab), str(size)]
    return MoveTimes(
        *map(median, zip(*(criu_peer.dump_and_restore_s(command) for _ in range(3)), strict=True))
    )


def _build(lab: Lab) -> str:
    lab.write({"main.c": _HOLDS_MEMORY})
    subprocess.run(["cc", "-O2", "-o", "main", "main.c"], cwd=lab.project, check=True)
    return "./main"


class _Timer(Observer):
    """Times a save once a condition holds. Without a condition, it ends the job as soon as that runs."""

    def __init__(self, is_ready: Callable[[], bool] | None) -> None:
        self.started_at = 0.0
        self.took_s = 0.0
        self._is_ready = is_ready
        self._asked_at = 0.0

    def on_started(self, attempt: LocalAttempt) -> None:
        self.started_at = time.perf_counter()
        if self._is_ready is None:
            attempt.orders.put(Kill(attempt.key, AttemptEnd(EndReason.MIGRATE)))
            return
        until(self._is_ready, "the program to fill its memory")
        self._asked_at = time.perf_counter()
        attempt.orders.put(AskToSave(attempt.key))

    def on_saved(self) -> None:
        self.took_s = time.perf_counter() - self._asked_at
