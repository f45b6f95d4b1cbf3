"""After a job, the folder and stdout are what a local run would have left, whatever it did to its files."""

import subprocess
import sys

import pytest

from harness import random_files

PROGRAM = random_files.__file__
THROUGH_AN_EXECUTOR = """
import runpy, sys
import harvester

def operate(seed):
    runpy.run_path("random_files.py")["operate"](seed, "files")

with harvester.Executor(max_workers=1) as executor:
    for seed in sys.argv[1:]:
        if seed.startswith("call"):
            executor.submit(operate, seed).result()
        else:
            operate(seed)
"""
FAILS_ONCE = """
import os, runpy, sys

marker, seed = sys.argv[1:]
operate = runpy.run_path("random_files.py")["operate"]
if not os.path.exists(marker):
    os.mkdir(marker)
    operate("failing " + seed, "files")
    sys.exit(1)
operate(seed, "files")
"""
SLOW = (pytest.mark.full, pytest.mark.timeout(900))
"""Twenty chains of jobs take 160 commands. Each command has a deadline of its own."""
SEEDS = [
    pytest.param(range(1), id="from-0"),
    *(pytest.param(range(n, n + 20), id=f"from-{n}", marks=SLOW) for n in (1, 21, 41)),
]


class Twins:
    """Two equal folders: one for local runs, and one for the pool."""

    def __init__(self, lab, seed, parts=("files",)):
        self.seed = seed
        self.local = lab.root / f"local-{seed}"
        self.pooled = lab.root / f"pooled-{seed}"
        self.printed = ""
        self._parts = parts
        for root in (self.local, self.pooled):
            for part in parts:
                random_files.populate(f"{seed} {part}", root / part)
        with open(PROGRAM, "rb") as program:
            (self.pooled / "random_files.py").write_bytes(program.read())
        self._start = self._describe(self.local)

    def run_locally(self, seed, part="files"):
        command = [sys.executable, PROGRAM, seed, part]
        self.printed += subprocess.check_output(command, cwd=self.local, text=True)

    def check(self, printed):
        assert self._describe(self.local) != self._start
        assert self._describe(self.pooled) == self._describe(self.local), f"seed {self.seed}"
        assert {path.name for path in self.pooled.iterdir()} == {*self._parts, "random_files.py"}
        assert printed == self.printed

    def _describe(self, root):
        described = random_files.describe(root)
        return {path: facts for path, facts in described.items() if path != "random_files.py"}


@pytest.mark.parametrize("seeds", SEEDS)
def test_a_single_job(pool, seeds):
    for seed in seeds:
        twins = Twins(pool, seed)
        twins.run_locally(f"job {seed}")
        run = pool.admin.remote_run("random_files.py", f"job {seed}", "files", cwd=twins.pooled)
        twins.check(run.finish().out)


@pytest.mark.parametrize("seeds", SEEDS)
def test_an_array_whose_tasks_each_have_a_folder(pool, seeds):
    tasks = range(1, 7)
    for seed in seeds:
        twins = Twins(pool, seed, [f"part-{task}" for task in tasks])
        for task in tasks:
            twins.run_locally(f"task {seed} {task}", f"part-{task}")
        command = ("random_files.py", f"task {seed} {{}}", "part-{}")
        twins.check(pool.admin.remote_run("--array", "1-6", *command, cwd=twins.pooled).finish().out)


@pytest.mark.parametrize("seeds", SEEDS)
def test_a_chain_of_jobs(pool, seeds):
    """By turns, the user waits for every job, and only for the last."""
    for seed in seeds:
        twins = Twins(pool, seed)
        jobs = []
        for step in range(3):
            twins.run_locally(f"step {seed} {step}")
            after = ("--after", jobs[-1]) if jobs else ()
            command = ("random_files.py", f"step {seed} {step}", "files")
            jobs.append(pool.admin.submit(*after, *command, cwd=twins.pooled))
        for job in jobs if seed % 2 else jobs[-1:]:
            pool.admin.do("wait", job, cwd=twins.pooled)
        twins.check("".join(pool.admin.do("logs", job) for job in jobs))


@pytest.mark.parametrize("seeds", SEEDS)
def test_a_job_whose_failed_run_was_brought_back_before_its_retry(lab, seeds):
    """The two runs do different things, so the second delivery must undo all of the first."""
    lab.server("a", "--share", f"{(shared := lab.shared_folder())}:rw")
    for seed in seeds:
        twins = Twins(lab, seed)
        twins.run_locally(f"job {seed}")
        command = ("python", "-c", FAILS_ONCE, shared / str(seed), f"job {seed}")
        job = lab.admin.submit(*command, cwd=twins.pooled)
        lab.admin.harvester("wait", job, cwd=twins.pooled).finish(1)
        lab.admin.do("retry", job)
        lab.admin.do("wait", job, cwd=twins.pooled)
        twins.check(lab.admin.do("logs", job))


@pytest.mark.parametrize("seeds", SEEDS)
def test_an_executors_calls(pool, seeds):
    """Between its calls, the program changes the folder itself."""
    for seed in seeds:
        twins = Twins(pool, seed)
        calls = [f"{who} {seed} {number}" for number, who in enumerate(("call", "call", "program", "call"))]
        for call in calls:
            twins.run_locally(call)
        run = pool.admin.start(sys.executable, "-c", THROUGH_AN_EXECUTOR, *calls, cwd=twins.pooled)
        twins.check(run.finish().out)
