"""What being movable costs a script, against plain Python."""

import textwrap
import time
from collections.abc import Callable
from statistics import median

from harness.lab import Lab
from harness.verifying import NUMERIC, run_unmoved, runner_for
from harvester_agent.verify import counted_moves
from harvester_agent.verify.local_runner import LocalRunner, RunResult

TIGHT = ("tight loop", "NumPy")
PROGRAMS = {
    "tight loop": """
        def work():
            total = 0
            for i in range(5_000_000):
                total += i * i % 7
    """,
    "NumPy": """
        import numpy as np
        grid = np.ones((200, 200))
        def work():
            for _ in range(3000):
                grid[1:-1] = 0.5 * (grid[2:] + grid[:-2])
    """,
    "calls": """
        def add(a, b):
            return a + b
        def work():
            for i in range(5_000_000):
                add(i, 1)
    """,
    "recursion": """
        def work(n=32):
            return n if n < 2 else work(n - 1) + work(n - 2)
    """,
    "closures": """
        def adder(n):
            return lambda x: abs(x + n)
        def work():
            for i in range(1_500_000):
                adder(i)(1)
    """,
    "generators": """
        def work():
            for _ in range(500):
                sum(x * x for x in (y + 1 for y in range(8000)))
    """,
    "comprehensions": """
        def work():
            for _ in range(300):
                {str(x): [abs(y) for y in range(9)] for x in range(1500)}
    """,
    "objects": """
        class Body:
            def __init__(self):
                self.x, self.v = 1.0, 0.0
            def step(self):
                self.v -= self.x * 0.01
                self.x += self.v * 0.01
        bodies = [Body() for _ in range(500)]
        def work():
            for _ in range(7000):
                for body in bodies:
                    body.step()
    """,
    "exceptions": """
        import contextlib
        def work():
            for i in range(600_000):
                with contextlib.suppress(KeyError):
                    {}[i]
    """,
    "random events": """
        import heapq, random, time
        def work():
            queue = [0.0] * 100
            for _ in range(800_000):
                heapq.heapreplace(queue, queue[0] + random.expovariate(1))
                time.monotonic()
    """,
}
_TIMING = """
import time
for _ in range(5000):
    pass
began = time.perf_counter()
work()
print(time.perf_counter() - began)
"""
_BEFORE_THE_WORK = counted_moves.RunLength(points=10_000)
_TRIALS = 15


def slowdowns(lab: Lab, *, moved: bool) -> dict[str, float]:
    found = {}
    for name, program in PROGRAMS.items():
        runner = _runner(lab, textwrap.dedent(program) + _TIMING)
        other = _moved if moved else run_unmoved
        found[name] = median(
            float(other(runner).stdout) / float(runner.run_plainly().stdout) for _ in range(_TRIALS)
        )
    return found


def start_ms(lab: Lab, script: str) -> float:
    runner = _runner(lab, script)
    return 1000 * median(
        _seconds(lambda: run_unmoved(runner)) - _seconds(runner.run_plainly) for _ in range(50)
    )


def _runner(lab: Lab, script: str) -> LocalRunner:
    lab.write({"job.py": script})
    return runner_for(lab.project, lab.root, NUMERIC)


def _moved(runner: LocalRunner) -> RunResult:
    result, trace = counted_moves.move_about(runner, _BEFORE_THE_WORK, moves=1)
    assert trace.moves == 1, trace
    return result


def _seconds(run: Callable[[], object]) -> float:
    began = time.perf_counter()
    run()
    return time.perf_counter() - began
