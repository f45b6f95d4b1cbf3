"""Measures what the size of a project adds to the agent's work for an array."""

import random
import shutil
import time
from pathlib import Path
from statistics import median

import psutil

from harness.lab import Lab, Member
from harness.waiting import until

TASKS = 1000
FILES = 2000
COMMANDS = {"`true`": ("true",), "a script that writes a file": ("write.py", "{}")}
_WORKERS = 2
_FILES_A_FOLDER = 50
_FILE_BYTES = 1000
_SCRIPT = "import sys\nwith open(f'{sys.argv[1]}.out', 'w') as file:\n    file.write(sys.argv[1])\n"


def agent_cpu_s(lab: Lab, command: tuple[str, ...], rounds: int) -> tuple[float, float]:
    """Returns the medians for an empty project and for a large one, which take turns.

    Each large project has new contents, so the agent's cache holds none of its files.
    """
    lab.coordinator()
    agent = lab.server("server", "--cpus", str(_WORKERS))
    assert lab.machine("server").isolation == "bubblewrap"

    def measure(name: str, files: int, tasks: int = TASKS) -> float:
        folder = _write_project(lab, name, files)
        before_s = _cpu_s_once_quiet(agent)
        run = lab.admin.remote_run("--array", f"1-{tasks}", *command, cwd=folder)
        assert run.process.wait() == 0, run.err
        assert lab.job().tasks == {"done": tasks}
        return _cpu_s_once_quiet(agent) - before_s

    measure("first", 0, tasks=10)  # The agent imports some of its code with its first guest.
    pairs = [(measure(f"empty{each}", 0), measure(f"large{each}", FILES)) for each in range(rounds)]
    empty_s, large_s = map(median, zip(*pairs, strict=True))
    return empty_s, large_s


def bare_copies_cpu_s(lab: Lab) -> float:
    """Returns the cpu time of the least that a large project needs: one copy for each worker, then none."""
    folder = _write_project(lab, "bare", FILES)
    copies = [lab.root / f"copy{worker}" for worker in range(_WORKERS)]

    def measure() -> float:
        before_s = time.process_time()
        for copy in copies:
            shutil.copytree(folder, copy)
        for copy in copies:
            shutil.rmtree(copy)
        return time.process_time() - before_s

    return median(measure() for _ in range(5))


def _write_project(lab: Lab, name: str, files: int) -> Path:
    paths = (f"{name}/part{number // _FILES_A_FOLDER}/{number}.dat" for number in range(files))
    lab.write({f"{name}/write.py": _SCRIPT} | {path: random.randbytes(_FILE_BYTES) for path in paths})
    return lab.project / name


def _cpu_s_once_quiet(agent: Member) -> float:
    """Waits until the agent has cleared away its attempts. Its helpers count, whether alive or reaped."""
    until(lambda: not any(agent.folder.path.glob("**/runs/*")))
    process = psutil.Process(agent.daemon.process.pid)
    return sum(sum(each.cpu_times()[:4]) for each in (process, *process.children(recursive=True)))
