"""Many tasks on two slots. The contestants take turns, and each has the median of its times."""

import subprocess
import sys
import time
from collections.abc import Callable

from benchmarks import hyperqueue_peer
from benchmarks.measuring import in_turns
from harness.lab import Lab

COMMANDS = 5000
CALLS = 5000
SPINS = 200
SPIN = """
    import time
    end = time.process_time() + 1
    while time.process_time() < end:
        sum(range(10_000))
"""
CALLER = """
    import concurrent.futures, sys, time

    def nothing(number):
        return number

    def on_dask(numbers):
        return client.gather(client.map(nothing, numbers, pure=False))

    def on_executor(numbers):
        return list(pool.map(nothing, numbers))

    if __name__ == "__main__":
        who, count, times, call_all = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), on_executor
        if who == "Dask":
            from distributed import Client
            pool = client = Client(n_workers=2, threads_per_worker=1, dashboard_address=None)
            call_all = on_dask
        elif who == "Harvester":
            import harvester
            pool = harvester.Executor(python=sys.executable)
        else:
            pool = concurrent.futures.ProcessPoolExecutor(2)
        with pool:
            for _ in range(10):
                call_all(range(100))
            began = time.perf_counter()
            for _ in range(times):
                assert call_all(range(count)) == list(range(count))
            print((time.perf_counter() - began) / times)
"""


def commands_s(lab: Lab) -> dict[str, float]:
    _start_pool(lab)
    server = hyperqueue_peer.Server(lab)
    return in_turns(
        5,
        {
            "Harvester": lambda: array_s(lab, COMMANDS, "true"),
            "HyperQueue": lambda: server.sweep_s(COMMANDS),
            "xargs": lambda: _xargs_s(lab, COMMANDS, "true"),
        },
    )


def spins_s(lab: Lab) -> dict[str, float]:
    _start_pool(lab)
    lab.write({"spin.py": SPIN})
    return in_turns(
        3,
        {
            "Harvester": lambda: array_s(lab, SPINS, "spin.py"),
            "xargs": lambda: _xargs_s(lab, SPINS, sys.executable, "spin.py"),
        },
    )


def calls_s(lab: Lab, count: int, times: int) -> dict[str, float]:
    """For that many calls at once, as the mean of that many times."""
    _start_pool(lab)
    lab.write({"caller.py": CALLER})

    def timed(who: str) -> Callable[[], float]:
        return lambda: float(lab.admin.start(sys.executable, "caller.py", who, count, times).finish().out)

    return in_turns(5, {who: timed(who) for who in ("Harvester", "Dask", "ProcessPoolExecutor")})


def _start_pool(lab: Lab) -> None:
    lab.coordinator()
    lab.server("server", "--cpus", "2")
    assert lab.machine("server").isolation == "bubblewrap"


def array_s(lab: Lab, count: int, *command: str) -> float:
    began = time.perf_counter()
    lab.admin.remote_run("--array", f"1-{count}", *command).process.wait()
    took_s = time.perf_counter() - began
    assert lab.job().tasks == {"done": count}
    return took_s


def _xargs_s(lab: Lab, count: int, *command: str) -> float:
    numbers = "\n".join(map(str, range(count))).encode()
    began = time.perf_counter()
    subprocess.run(["xargs", "-P2", "-n1", *command], input=numbers, check=True, cwd=lab.project)
    return time.perf_counter() - began
