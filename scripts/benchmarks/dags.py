"""Times DAGs of growing size, to show that each node costs the same however many there are."""

import time
from collections.abc import Callable

from harness.lab import Lab

SMALL = 250
LARGE = 1000
_SUBMIT_FILE = """
    executable = /bin/echo
    arguments = $(JOB)
    output = $(JOB).out
    should_transfer_files = {transfers}
    queue
"""


def chain(count: int) -> str:
    return _nodes(count) + "".join(f"PARENT n{n} CHILD n{n + 1}\n" for n in range(count - 1))


def two_layers(count: int) -> str:
    """Each node of the first half is a parent of each node of the second."""
    names = [f"n{n}" for n in range(count)]
    return f"{_nodes(count)}PARENT {' '.join(names[: count // 2])} CHILD {' '.join(names[count // 2 :])}\n"


def ms_per_node(lab: Lab, shape: Callable[[int], str], transfers: str) -> list[float]:
    """Times the whole of `harvester submit`. Each node is a job that brings back a file.

    If `transfers` is NO, each node gets the whole folder, which grows as the DAG runs.
    """
    lab.coordinator()
    lab.server("server", "--cpus", "2")
    samples = []
    for count in (SMALL, LARGE):
        lab.write(
            {f"{count}/x.dag": shape(count), f"{count}/n.sub": _SUBMIT_FILE.format(transfers=transfers)}
        )
        folder = lab.project / str(count)
        began = time.perf_counter()
        run = lab.admin.harvester("submit", "x.dag", cwd=folder)
        assert run.process.wait() == 0, run.err
        samples.append(1000 * (time.perf_counter() - began) / count)
        assert len(list(folder.glob("n*.out"))) == count
    return samples


def _nodes(count: int) -> str:
    return "".join(f"JOB n{n} n.sub\n" for n in range(count))
